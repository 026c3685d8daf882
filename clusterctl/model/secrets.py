"""Keeping secret-looking values out of everything that is stored or shown."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, TypeVar

T = TypeVar("T")

HIDDEN = "<redacted>"
MIN_SOUGHT_LENGTH = 6  # a shorter value is hidden beside its name only: "1" is in every log

_SECRET_NAME = re.compile(
    r"(?:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|(?:API|ACCESS|SECRET|PRIVATE)KEY"
    r"|(?:^|_)(?:KEY|PASS|AUTH|AUTHORIZATION|CREDENTIALS?|CREDS))(?:_|$)|_(?:PWD|PAT)$"
)
_NOT_ITSELF_SECRET = re.compile(
    r"_(?:FILE|PATH|DIR|MODE|SOCK|LEN|LENGTH|SIZE|COUNT|LIMIT|TYPE)$|^(?:MAX|NUM)_"
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{3,80})=("[^"\n]+"|'[^'\n]+'|[^\s"'$][^\s"']*)""")
_YAML_ENTRY = re.compile(
    r"""(?<![\w-])([\w-]{3,80})(["']?:[ \t]+)"""
    r"""("(?:[^"\\\n]|\\.)+"|'(?:[^'\n]|'')+'|[^\s,{}\[\]|>"'][^\n,{}]*)"""
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)([^\s/@]{1,400})@")
_TELLTALES = (b"TOKEN", b"SECRET", b"PASS", b"KEY", b"AUTH", b"CRED", b"_PWD", b"_PAT=")
# These fields hold our own words and the names that records are found by.
_KEPT_FIELDS = frozenset(
    {"id", "kind", "status", "verb", "verdict", "state", "host", "hosts", "topologies", "tool"}
    | {"error_kind", "dropped", "spare", "figures", "minimum"}
)
_IDENTITY_FIELDS = ("name", "groups", "matrix")  # two records that differ in these must stay apart
_PLAIN_AXES = ("pass", "key")  # as a matrix key, far more often an ordinary word


@lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).upper().strip("_")
    return bool(_SECRET_NAME.search(words)) and not _NOT_ITSELF_SECRET.search(words)


class Secrets:
    """Learns values from secret-looking names, and then hides them wherever they turn up."""

    def __init__(self, *sources: Mapping[str, Any]) -> None:
        self._values: tuple[str, ...] = ()
        self._text = lru_cache(maxsize=4096)(self.text)  # ranks and steps repeat the same few texts
        for source in sources:
            self.learn(source)

    def learn(self, named: Mapping[str, Any]) -> None:
        for name, value in named.items():
            if isinstance(value, str | int) and looks_secret(name):
                self.add(str(value))
            elif isinstance(value, list | tuple):
                for each in value:
                    self.learn({name: each})
            elif isinstance(value, dict):
                self.learn({name: list(value.values())} if looks_secret(name) else value)

    def learn_cell(self, matrix: Mapping[str, Any], environments: Iterable[Mapping[str, Any]]) -> None:
        """The values of `pass: [forward, backward]` are no secrets, even where `env` calls them PASS."""
        plain = [value for key, value in matrix.items() if key.lower() in _PLAIN_AXES]
        for named in (matrix, *environments):
            self.learn({key: value for key, value in named.items() if value not in plain} if plain else named)

    def add(self, value: str) -> None:
        # Line by line too: output is scrubbed in pieces, and YAML indents a block.
        parts = {
            part for part in (value, *map(str.strip, value.splitlines())) if len(part) >= MIN_SOUGHT_LENGTH
        }
        if not parts.issubset(self._values):
            self._values = tuple(sorted(parts.union(self._values), key=len, reverse=True))
            self._text.cache_clear()

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        if "=" in text:
            text = _ASSIGNMENT.sub(lambda m: f"{m[1]}={HIDDEN}" if looks_secret(m[1]) else m[0], text)
        return _URL_PASSWORD.sub(rf"\1{HIDDEN}@", text) if "://" in text else text

    def yaml(self, text: str) -> str:
        """A playbook's text. Templates and null stay, since they hold no value."""

        def hide(match: re.Match[str]) -> str:
            kept = not looks_secret(match[1]) or "{{" in match[3] or match[3].split()[0] == "null"
            return match[1] + match[2] + (_YAML_ENTRY.sub(hide, match[3]) if kept else HIDDEN)

        return _YAML_ENTRY.sub(hide, self.text(text))

    def data(self, data: bytes) -> bytes:
        """A process's output, which may be gigabytes: patterns are tried only where a telltale is."""
        capitals = data.upper() if b"=" in data else b""
        if b"://" in data or any(each in capitals for each in _TELLTALES):
            return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        for value in self._values:
            data = data.replace(value.encode(errors="surrogateescape"), HIDDEN.encode())
        return data

    def scrub(self, value: T) -> T:
        """A copy of text, or of any nest of dataclasses, mappings and sequences, with secrets hidden."""
        scrubbed: T = self._scrub(value)
        return scrubbed

    def _scrub(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, tuple | list):
            return type(value)(map(self._scrub, value))
        if isinstance(value, Mapping):
            return {
                key: HIDDEN if each not in (None, "") and looks_secret(str(key)) else self._scrub(each)
                for key, each in value.items()
            }
        changes = {
            name: self.identity(own) if name in _IDENTITY_FIELDS else scrubbed
            for name in _scrubbed_fields(value.__class__)
            if (own := getattr(value, name)) and (scrubbed := self._scrub(own)) != own
        }
        return dataclasses.replace(value, **changes) if changes else value

    def identity(self, value: Any, key: str = "") -> Any:
        """A name or a matrix, scrubbed so that different ones stay different, and the same in every run."""
        if isinstance(value, Mapping) and not key:
            return {name: self.identity(each, name) for name, each in value.items()}
        if isinstance(value, tuple) and not key:
            return tuple(map(self.identity, value))
        if (key and len(str(value)) < MIN_SOUGHT_LENGTH) or HIDDEN in str(value):
            return value
        secret = looks_secret(key) and key.lower() not in _PLAIN_AXES
        scrubbed = HIDDEN if secret else self._scrub(value)
        return value if scrubbed == value else f"{scrubbed}#{_digest(str(value))}"


def stands_for(stored: Any, value: Any, *, loosely: bool = False) -> bool:
    """Whether `Secrets.identity` made `stored` of `value`. Older stores have no digests, so there a hidden
    part matches only `loosely`: it could have been any text."""
    if isinstance(stored, tuple):
        return all(stands_for(*pair, loosely=loosely) for pair in zip(stored, value, strict=True))
    if isinstance(stored, Mapping) and isinstance(value, Mapping) and stored.keys() == value.keys():
        return all(stands_for(stored[key], value[key], loosely=loosely) for key in stored)
    if not isinstance(stored, str) or HIDDEN not in stored:
        return bool(stored == value)
    if re.search(r"#[0-9a-f]{8}$", stored):
        return stored.endswith(_digest(str(value)))
    return loosely and bool(re.fullmatch(".+".join(map(re.escape, stored.split(HIDDEN))), str(value)))


@cache
def _scrubbed_fields(kind: Any) -> tuple[str, ...]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return tuple(each.name for each in fields if each.name not in _KEPT_FIELDS)


@lru_cache(maxsize=4096)
def _digest(text: str) -> str:
    """Short and slow, so that it is of little use for guessing the secret."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(errors="replace"), b"clusterctl", 20_000, 4).hex()
