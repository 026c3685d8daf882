"""Records to JSON and back. A field that a stored record lacks takes its default, and one that
this version does not know is ignored, so records can grow without a new store format."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")


class BadRecord(Exception):
    """Stored text is not the record that it should be."""


def dumps(value: object) -> str:
    # ASCII output also carries the lone surrogates of undecodable file names, which SQLite refuses.
    return json.dumps(value, default=_plain, separators=(",", ":"))


def loads(kind: type[T], text: str | bytes) -> T:
    try:
        record: T = _reader(kind)(json.loads(text))  # type: ignore[arg-type]
    except (ValueError, TypeError, AttributeError) as error:
        raise BadRecord(f"a stored {kind.__name__} cannot be read: {error}") from None
    return record


def key(*parts: object) -> str:
    """A short name for these values, whatever the order of their mappings' keys."""
    canonical = json.dumps(json.loads(dumps(parts)), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def column(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _plain(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    return dict(value) if isinstance(value, Mapping) else str(value)


def _same(value: Any) -> Any:
    return value


def _read_record(kind: type, data: Any) -> Any:
    fields = _field_readers(kind)
    return kind(**{name: fields[name](data[name]) for name in data.keys() & fields})


@cache
def _field_readers(kind: type) -> dict[str, Callable[[Any], Any]]:
    return {name: _reader(hint) for name, hint in get_type_hints(kind).items()}


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, args = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return partial(_read_record, kind)
    if origin in (Union, UnionType) and len(args) == 2 and args[1] is NoneType:
        present = _reader(args[0])
        return _same if present is _same else lambda value: None if value is None else present(value)
    if origin is tuple and args[-1] is not Ellipsis:
        return lambda items: tuple(_reader(arg)(item) for arg, item in zip(args, items, strict=True))
    if origin is tuple:
        each = _reader(args[0])
        return tuple if each is _same else lambda items: tuple(map(each, items))
    if origin is Mapping:
        each = _reader(args[1])
        return dict if each is _same else lambda data: {name: each(item) for name, item in data.items()}
    return _same
