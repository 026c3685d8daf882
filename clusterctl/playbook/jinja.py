"""Jinja templates in a playbook's scalars: sandboxed, strict, and rendered once."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from clusterctl.model.errors import InputError, suggest
from clusterctl.playbook.templates import Namespaces, as_text, split_hint

MAX_RESULT = 1 << 20  # characters or items from one template
_BRACES_HINT = "to keep {{ as text, write {{ '{{' }}"
_EXISTENCE = ("defined", "undefined")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Keys first, or a var named `items` or `values` would be the dict's method.
        if isinstance(obj, Mapping):
            if attribute in obj:
                return obj[attribute]
            if attribute not in ("get", "items", "keys", "values"):
                return self._absent(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Mapping) and isinstance(argument, str) and argument not in obj:
            return self._absent(obj, argument)
        return super().getitem(obj, argument)

    def _absent(self, mapping: Mapping[Any, Any], name: str) -> jinja2.Undefined:
        return self.undefined(f"'{name}' is not defined; {suggest(name, map(str, mapping))}")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            size = abs(right) * left.bit_length() * 64 if isinstance(left, int) else 0
        else:
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            size = count * len(repeated) if isinstance(repeated, str | list | tuple) else 0
        if size > MAX_RESULT:
            raise ValueError(f"the result of {operator} passes the limit of {MAX_RESULT}")
        return super().call_binop(context, operator, left, right)


def _written(value: Any) -> str:
    return str(value) if isinstance(value, jinja2.Undefined) else as_text(value)


# No comments: ${#array[@]} is common in commands.
_JINJA = _Sandbox(
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    finalize=_written,
    optimized=False,
    comment_start_string="\0#",
    comment_end_string="#\0",
)
del _JINJA.globals["lipsum"], _JINJA.filters["random"]  # the plan must be what apply runs


class Template:
    def __init__(self, text: str) -> None:
        tree = _JINJA.parse(text)
        self.namespaces = frozenset(meta.find_undeclared_variables(tree))
        tested = {_reference(each.node) for each in tree.find_all(nodes.Test) if each.name in _EXISTENCE}
        self.references = tuple(
            each for each in _references(tree) if each[0] in self.namespaces and each not in tested
        )
        self.reads = frozenset(each for each in _reads(tree) if each[0] in self.namespaces)
        lone = _lone_expression(tree)
        self.keeps_type = lone is not None
        self._path = _reference(lone) if lone is not None else None
        if lone is not None:
            tree = nodes.Template([nodes.Assign(nodes.Name("value", "store"), lone, lineno=1)], lineno=1)
        self._compiled = _JINJA.from_string(tree)

    def render(self, namespaces: Namespaces) -> Any:
        """Text, or for a lone {{ x }} whatever x is."""
        if self._path:  # by far the commonest form, and met once a rank
            space, name = self._path
            if name in namespaces.get(space, ()):
                return namespaces[space][name]
        try:
            if self.keeps_type:
                return _data(vars(self._compiled.make_module(dict(namespaces)))["value"])
            return _joined(self._compiled.generate(namespaces))
        except Exception as error:  # the user's expression can raise anything
            message, hint = split_hint(str(error))
            raise InputError(f"cannot render the template: {message}", hint=hint) from None


@lru_cache(maxsize=4096)
def compile_template(text: str) -> Template:
    try:
        return Template(text)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"bad template: {error.message}", hint=_BRACES_HINT) from None
    except (RecursionError, SyntaxError, ValueError, MemoryError):
        raise InputError("bad template: it is too large or too deeply nested") from None


def _lone_expression(tree: nodes.Template) -> nodes.Expr | None:
    match tree.body:
        case [nodes.Output(nodes=[only])] if not isinstance(only, nodes.TemplateData):
            return only
    return None


def _reference(node: nodes.Node) -> tuple[str, str] | None:
    match node:
        case nodes.Getattr(node=nodes.Name(name=space), attr=name):
            return space, name
        case nodes.Getitem(node=nodes.Name(name=space), arg=nodes.Const(value=str() as name)):
            return space, name
    return None


def _references(node: nodes.Node) -> Iterator[tuple[str, str]]:
    """Each `namespace.name` that must exist, so not the target of `default` or a call."""
    if found := _reference(node):
        yield found
        return
    guarded = isinstance(node, nodes.Call) or (
        isinstance(node, nodes.Filter) and node.name in ("default", "d")
    )
    for child in node.iter_child_nodes():
        if not (guarded and _reference(child) and child is getattr(node, "node", None)):
            yield from _references(child)


def _reads(node: nodes.Node) -> Iterator[tuple[str, str]]:
    """Each `namespace.name` that may be read; an empty name where a namespace is used whole."""
    if found := _reference(node):
        yield found
    elif isinstance(node, nodes.Name):
        yield node.name, ""
    else:
        for child in node.iter_child_nodes():
            yield from _reads(child)


def _data(value: Any) -> Any:
    if isinstance(value, str | list | tuple) and len(value) > MAX_RESULT:
        raise ValueError(f"its result passes the limit of {MAX_RESULT}")
    if isinstance(value, str | jinja2.Undefined):
        return str(value)  # raises for an undefined name; `x if y` without an else gives ""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {_written(key): _data(each) for key, each in value.items()}
    if isinstance(value, Iterable):
        return [_data(each) for each in value]
    raise ValueError("it gives a function, not a value")


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece) or 1
        if size > MAX_RESULT:
            raise ValueError(f"its text passes the limit of {MAX_RESULT} characters")
    return "".join(kept)
