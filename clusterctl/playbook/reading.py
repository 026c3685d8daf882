"""From a node to a validated value, with a mistake reported at its own line."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from clusterctl.model.errors import InputError, suggest
from clusterctl.playbook.fields import NestedSteps
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.templates import Namespaces, split_hint

_SHAPES = {
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "model_attributes_type": "a mapping",
    "list_type": "a list",
    "tuple_type": "a list",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text",
    "words_type": "a list of words",
}
_CONTAINERS = ("dict_type", "model_type", "list_type", "tuple_type", "words_type")
_SHAPE_HINTS = {
    "words_type": "write it like [echo, hello]; for a command line, use `shell`",
    "bool_parsing": 'a condition is one whole template, such as "{{ vars.size == 8 }}"',
    "bool_type": 'a condition is one whole template, such as "{{ vars.names | length > 0 }}"',
}
_WHERE_SEEN = {
    "host": "this key is the same for every host, so it cannot use `host`",
    "rank": "this key is the same for every rank, so it cannot use `rank`",
    "build": "`build` exists only inside a build",
    "rollout": "`rollout` exists only in a rollout's gate, modifiers, python, compat and compare",
    "matrix": "`matrix` exists only in a step that has one, and not in the matrix itself",
}


def read(node: Node, kind: Any, namespaces: Namespaces) -> Any:
    """Render `node` and validate it as `kind`."""
    adapter, nested = _prepared(kind)
    try:
        return adapter.validate_python(_render(node, namespaces, nested))
    except ValidationError as error:
        raise _explain(node, error.errors()) from None


def check(node: Node, kind: Any) -> None:
    """Validate all that does not depend on a template."""
    try:
        _prepared(kind)[0].validate_python(node.plain())
    except ValidationError as error:
        found = [(each, _locate(node, each["loc"])[0]) for each in error.errors()]
        errors_at = Counter(at for _, at in found)
        sure = [
            each
            for each, at in found
            if _holds_once_rendered(each, at, sum(errors_at[inner] for inner in at.walk()) == 1)
        ]
        if sure:
            raise _explain(node, sure) from None


def _holds_once_rendered(error: ErrorDetails, at: Node, alone: bool) -> bool:
    """An error that is not alone is one union member's, and another member may take the rendered value."""
    if error["type"] in _CONTAINERS and alone:
        return not (at.template and at.template.keeps_type)
    return error["type"] in ("unknown_key", "missing") or not any(inner.template for inner in at.walk())


def missing_namespace(node: Node, name: str, known: Sequence[str]) -> InputError:
    return node.error(f"'{name}' is not defined here", _WHERE_SEEN.get(name) or suggest(name, known))


@cache
def _prepared(kind: Any) -> tuple[TypeAdapter[Any], frozenset[str]]:
    """Both in one look-up, since a deep type is slow to hash."""
    return TypeAdapter(kind), nested_keys(kind)


@cache
def nested_keys(kind: Any) -> frozenset[str]:
    """The keys under which `kind` holds steps."""
    keys: set[str] = set()
    for part in _parts(kind):
        if isinstance(part, type) and issubclass(part, BaseModel):
            for name, field in part.model_fields.items():
                annotation: Any = field.annotation
                if any(each is NestedSteps for each in (*field.metadata, *_parts(annotation))):
                    keys.add(field.alias or name)
                else:
                    keys |= nested_keys(annotation)
    return frozenset(keys)


def emptied(node: Node, nested: Collection[str]) -> Node:
    """Without its nested steps, whose shell text must not be taken for templates."""
    if not (nested and node.entries):
        return node
    changed: dict[str, Any] = {
        key: [] if key in nested and child.items else emptied(child, nested)
        for key, child in node.entries.items()
    }
    return node.having(**changed)


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for each in get_args(annotation):
        yield from _parts(each)


def _render(node: Node, namespaces: Namespaces, nested: frozenset[str]) -> Any:
    if isinstance(node.value, dict):
        return {
            key: [] if key in nested and child.items else _render(child, namespaces, nested)
            for key, child in node.value.items()
        }
    if isinstance(node.value, list):
        return [_render(child, namespaces, nested) for child in node.value]
    if not (template := node.template):
        return node.value
    for name in template.namespaces:
        if name not in namespaces:
            raise missing_namespace(node, name, list(namespaces))
    try:
        return template.render(namespaces)
    except InputError as error:
        raise node.error(error.message, error.hint) from None


def _locate(node: Node, path: Sequence[str | int]) -> tuple[Node, int]:
    """The deepest node on pydantic's path, which also holds the names of union members, and its depth."""
    depth = 0
    for part in path:
        if isinstance(part, int) and part < len(node.items):
            node, depth = node.items[part], depth + 1
        elif isinstance(part, str) and part in node.entries:
            node, depth = node[part], depth + 1
    return node, depth


def _explain(root: Node, errors: Sequence[ErrorDetails]) -> InputError:
    """The most telling error: a union reports one for each of its members."""

    def weight(error: ErrorDetails) -> tuple[int, bool]:
        depth = _locate(root, error["loc"])[1] + (error["type"] in ("unknown_key", "missing"))
        return depth, error["type"] not in _SHAPES

    error = max(errors, key=weight)
    node, kind, context = _locate(root, error["loc"])[0], error["type"], error.get("ctx", {})
    if kind == "unknown_key":
        return (node.get(context["key"]) or node).error(error["msg"], context["hint"])
    prefix = f"{node.key}: " if node.key else ""
    if kind == "missing":
        return node.error(f"{prefix}'{error['loc'][-1]}' is missing", f"add the key '{error['loc'][-1]}'")
    got = _shown(error["input"])
    if kind == "literal_error":
        choices = [each.strip("' ") for each in context["expected"].replace(" or ", ", ").split(",")]
        return node.error(
            f"{prefix}{got} is not one of {', '.join(choices)}", suggest(got.strip("'"), choices)
        )
    if kind in _SHAPES:
        return node.error(f"{prefix}expected {_SHAPES[kind]}, not {got}", _SHAPE_HINTS.get(kind))
    if kind == "value_error":
        message, hint = split_hint(str(context["error"]))
        return node.error(prefix + message, hint)
    if kind == "too_short":
        return node.error(f"{node.key} is empty", "give it at least one value")
    return node.error(f"{prefix}{error['msg'].replace('Input should', 'it should')}, not {got}")


def _shown(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    return f"'{value[:60]}'" if isinstance(value, str) else {None: "null"}.get(value, str(value).lower())
