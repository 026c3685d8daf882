"""YAML text to nodes: values that remember their file and line.

PyYAML's own loaders guess types, turning 0000:17:00.0 into 1020.0 and OFF into False. Here only true,
false, null and plain integers get one. The tree is built from parser events, so that depth and alias
growth are refused as they are met.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import yaml

from clusterctl.model.errors import InputError
from clusterctl.playbook.templates import is_template

if TYPE_CHECKING:
    from clusterctl.playbook.jinja import Template

MAX_DEPTH = 64
MAX_VALUES = 200_000  # with every alias expanded
MAX_EXPANDED_CHARS = 64 << 20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_WORDS = {"true": True, "false": False, "null": None, "": None}
_TAKEN_FOR_TEXT = re.compile(r"```|[ -]*[\w-]+(?::[\u00a0\u3000]|\uff1a)")
_TEXT_TAG = "tag:yaml.org,2002:str"
_QUOTE_HINT = 'a value that starts with {{ needs quotes: "{{ vars.name }}"'
_ESC_HINT = "this is ESC, as in a colour code; write it as \\e in double quotes, or as $'\\e' in shell text"
_NO_VALUE_HINT = "inside { }, quote a value that holds a comma, and put a space after each colon"


@dataclass(frozen=True, eq=False)
class Node:
    value: str | int | bool | list[Node] | dict[str, Node] | None
    file: str
    line: int  # of the key, for a mapping's value
    key: str = ""  # the nearest key above, to name the value in messages
    literal: bool = False  # data: its text is never a template

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def items(self) -> list[Node]:
        return self.value if isinstance(self.value, list) else []

    @property
    def entries(self) -> dict[str, Node]:
        return self.value if isinstance(self.value, dict) else {}

    def get(self, key: str) -> Node | None:
        return self.value.get(key) if isinstance(self.value, dict) else None

    def __getitem__(self, key: str) -> Node:
        return self.entries[key]

    def error(self, message: str, hint: str | None = None) -> InputError:
        return InputError(message, where=self.where, hint=hint)

    def plain(self) -> Any:
        """The value as written, with nothing rendered."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.items or self.entries.values():
            yield from child.walk()

    @cached_property
    def template(self) -> Template | None:
        if self.literal or not isinstance(self.value, str) or not is_template(self.value):
            return None
        from clusterctl.playbook.jinja import compile_template

        try:
            return compile_template(self.value)
        except InputError as error:
            raise self.error(error.message, error.hint) from None

    @cached_property
    def reads(self) -> frozenset[tuple[str, str]]:
        """The namespaces and names that the templates in this value read."""
        return frozenset(each for node in self.walk() if node.template for each in node.template.reads)

    @cached_property
    def uses(self) -> frozenset[str]:
        """Those namespaces alone."""
        return frozenset(space for space, _ in self.reads)

    def having(self, **entries: Any) -> Node:
        """This mapping with these keys set, to nodes or to plain data."""
        return replace(
            self, value=self.entries | {key: self._adopt(data, key) for key, data in entries.items()}
        )

    def as_data(self) -> Node:
        """The same value, with no text in it taken for a template."""
        return self._adopt(self.plain(), self.key)

    def without(self, *keys: str) -> Node:
        if not any(key in self.entries for key in keys):
            return self
        return replace(self, value={key: child for key, child in self.entries.items() if key not in keys})

    def _adopt(self, data: Any, key: str) -> Node:
        if isinstance(data, Node):
            return data
        if isinstance(data, Mapping):
            data = {name: self._adopt(child, name) for name, child in data.items()}
        elif isinstance(data, list | tuple):
            data = [self._adopt(child, key) for child in data]
        return Node(data, self.file, self.line, key, literal=True)


def parse_yaml(text: str, file: str) -> Node:
    if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(
            f"the control character {ord(found[0]):#04x} cannot be in YAML",
            where=f"{file}:{line}",
            hint=_ESC_HINT if found[0] == "\x1b" else "is this a text file?",
        )
    try:
        return _TreeBuilder(yaml.parse(text, Loader=_LOADER), text, file).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), file) from None


class _TreeBuilder:
    def __init__(self, events: Iterator[Any], text: str, file: str) -> None:
        self._lines = text.splitlines()
        self._events = events
        self._file = file
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}  # and its values, characters and height
        self._values = self._chars = self._deepest = 0

    def document(self) -> Node:
        documents = [
            self._node(next(self._events), "", 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        filled = [each for each in documents if each.value is not None]
        if len(filled) > 1:
            raise filled[1].error("a second YAML document starts here", "a file holds one playbook")
        return filled[0] if filled else Node(None, self._file, 1)

    def _node(self, event: Any, key: str, depth: int) -> Node:
        here = Node(None, self._file, event.start_mark.line + 1, key)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(
                    f"no anchor &{event.anchor} comes before this alias", "quote text that starts with *"
                )
            node, values, chars, height = self._anchors[event.anchor]
            self._count(here, values, chars, depth + height)
            return node
        if event.tag not in (None, _TEXT_TAG):
            raise here.error(f"the tag {event.tag} is not supported", "quote text that starts with !")
        values, chars, deepest = self._values, self._chars, self._deepest
        self._deepest = depth
        self._count(here, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            value: Any = _scalar(event, here)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(each, key, depth + 1) for each in self._children()]
        else:
            value = self._entries(depth + 1)
        node = Node(value, self._file, here.line, key)
        if event.anchor:
            self._anchors[event.anchor] = (
                node,
                self._values - values,
                self._chars - chars,
                self._deepest - depth,
            )
        self._deepest = max(self._deepest, deepest)
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _entries(self, depth: int) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for event in self._children():
            here = Node(None, self._file, event.start_mark.line + 1)
            if not isinstance(event, yaml.ScalarEvent):
                raise here.error("a key must be plain text", _QUOTE_HINT)
            key = _text(event, here)
            if key in own:
                raise here.error(
                    f"'{key}' is given twice, first on line {own[key].line}", "remove one of them"
                )
            own[key] = Node(self._node(next(self._events), key, depth).value, self._file, here.line, key)
            if own[key].value is None and not self._has_colon(event):
                raise here.error(f"'{key}' has no value", _NO_VALUE_HINT)
        if merge := own.pop("<<", None):
            for source in reversed(merge.items or [merge]):
                if not isinstance(source.value, dict):
                    raise merge.error("<< merges mappings only")
                merged |= source.value
        return merged | own

    def _has_colon(self, key: Any) -> bool:
        """YAML reads {A: 0,1} as A: 0 and a key 1 that is null, and {A:1} as the null key A:1."""
        rest = "".join(self._lines[key.end_mark.line : key.end_mark.line + 1])[key.end_mark.column :]
        return rest.lstrip().startswith(":")

    def _count(self, here: Node, values: int, chars: int, depth: int) -> None:
        self._values += values
        self._chars += chars
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise here.error(f"nesting passes the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES or self._chars > MAX_EXPANDED_CHARS:
            raise here.error(
                f"with its aliases expanded, the file passes the limit of {MAX_VALUES} values "
                f"or {MAX_EXPANDED_CHARS >> 20}M of text"
            )


def _text(event: yaml.ScalarEvent, here: Node) -> str:
    if "\ufffd" in event.value:
        raise here.error("this value is not valid UTF-8", "save the file as UTF-8")
    return event.value


def _scalar(event: yaml.ScalarEvent, here: Node) -> str | int | bool | None:
    text = _text(event, here)
    return text if event.style or event.tag else typed(text)


def typed(text: str) -> str | int | bool | None:
    """The value of unquoted text."""
    return int(text) if _INTEGER.fullmatch(text) else _WORDS.get(text, text)


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str], file: str) -> InputError:
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark] or [0]
    if "quoted scalar" in (error.context or "") or "simple key" in (error.context or ""):
        marks.reverse()  # the parser notices these far from where they start
    numbers = [min(mark, len(lines) - 1) for mark in marks]
    message = " ".join(filter(None, (error.problem, error.context)))
    if numbers[-1] < numbers[0]:
        message += f" that starts on line {numbers[-1] + 1}"
    if numbers[0] and _TAKEN_FOR_TEXT.match(lines[numbers[0] - 1]):
        numbers = [numbers[0] - 1]  # the parser stumbles only on the line after it
    near = "\n".join(lines[number] for number in numbers)
    hint = None
    if "nesting depth" in message:  # libyaml looks far ahead, and meets its own limit before we meet ours
        message = f"nesting passes the limit of {MAX_DEPTH} levels"
    elif re.search(r"^ *\t", near, re.MULTILINE):
        message, hint = "this line is indented with a tab", "YAML allows only spaces there"
    elif near.startswith("```"):
        hint = "remove this Markdown fence"
    elif found := re.search("[\u00a0\u3000\uff1a\uff0c\u201c\u201d]", near):
        hint = f"replace the look-alike character U+{ord(found[0]):04X} with plain ASCII"
    elif re.search(r"[:\[,-]\s*\{\{", near):
        hint = _QUOTE_HINT
    elif "flow sequence" in message:
        hint = "inside [ ], quote any item that holds [ ] { } or a comma, and close the list"
    else:
        hint = "check the indentation, and quote text that holds ': ' or ' #'"
    return InputError(f"not valid YAML: {message}", where=f"{file}:{numbers[0] + 1}", hint=hint)
