"""What known lines say about a run. The lines themselves are listed in signatures.toml."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from clusterctl.model.text import printable

QUOTE_CHARS = 240
# What opens each of NCCL's messages: the host, the process and thread, and the GPU.
ORIGIN = re.compile(r"(?<![\w.-])([\w.-]{1,80}):(\d+):\d+ \[(-?\d+)\] ")
_SPEAKER = re.compile(r"(?<![\w.-])([\w.-]{1,80}): Test \w+ failure|\[([\w.-]{1,80}):\d+(?::\d+)*\] ")
TORCH_LABEL = re.compile(r"\[rank(\d{1,7})\]:")  # a launcher's label beside it counts torchruns, not ranks
_RANK_LABEL = re.compile(r"\[[^\[\]]{1,80},(\d{1,7})\](?:\[[^\[\]]*\])?<std|^\s*(\d{1,7}): |^\[(\d{1,7})\] ")
_NUMERALS = b"0123456789abcdef"


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    kind: Literal["fatal", "cause", "guess", "slow", "context", "error"]
    text: Sequence[str]
    source: str
    advice: str = ""
    pattern: str = ""
    tag: str = ""
    needs: Sequence[str] = ()
    unless: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Sighting:
    """The first line that matched a signature."""

    quote: str
    host: str | None = None
    rank: int | None = None

    @property
    def place(self) -> str:
        rank = f"rank {self.rank}" if self.rank is not None else None
        return " on ".join(filter(None, (rank, self.host)))


Signs = dict[Signature, Sighting]

_TABLE = tomllib.loads(Path(__file__).with_name("signatures.toml").read_text())
SIGNATURES = tuple(Signature(**row) for row in _TABLE["row"])
_SHAPES = tuple(
    (text.encode().translate(None, _NUMERALS).decode(), text, sign)
    for sign in SIGNATURES
    for text in sign.text
)


def match(line: str) -> list[Signature]:
    """A line that some row knows is never also an unknown error."""
    if not (candidates := _candidates(line.encode(errors="replace").translate(None, _NUMERALS))):
        return []
    found = [sign for text, sign in candidates if text in line and re.search(sign.pattern, line)]
    return [sign for sign in found if sign.kind != "error"] or found[:1]


@lru_cache(maxsize=2048)
def _candidates(shape: bytes) -> tuple[tuple[str, Signature], ...]:
    """A long log repeats a few lines with other numbers, so the table is searched once for each."""
    line = shape.decode()
    return tuple((text, sign) for part, text, sign in _SHAPES if part in line)


def speaker(line: str) -> tuple[str | None, int | None]:
    """The host and the rank that printed a line, as far as it or its launcher's label tells."""
    named = ORIGIN.search(line) or _SPEAKER.search(line)
    label = TORCH_LABEL.search(line) or _RANK_LABEL.search(line)
    host = next(filter(None, named.groups())) if named else None
    return host, int(label[label.lastindex or 0]) if label else None


def quote(text: str, line_number: int | None = None) -> str:
    if origin := ORIGIN.search(text):  # stamps and a build's paths can push the message out of sight
        text = re.sub(r"^/\S*/", "", text[origin.end() :])
    text = printable(" ".join(text.split()))
    text = text[:QUOTE_CHARS] + "..." * (len(text) > QUOTE_CHARS)
    return f"line {line_number}: {text}" if line_number else text


def applicable(signs: Mapping[Signature, Sighting], facts: Iterable[str] = ()) -> Signs:
    """The signs whose conditions hold, with one for each piece of advice."""
    tags = {*facts, *(sign.tag for sign in signs)}
    first: dict[tuple[str, str], Signature] = {}
    for sign in signs:
        if tags.issuperset(sign.needs) and tags.isdisjoint(sign.unless):
            first.setdefault((sign.kind, sign.advice), sign)
    return {sign: signs[sign] for sign in first.values()}


def sentences(signs: Signs, kind: str) -> list[str]:
    return [
        sign.advice
        + (f"; seen by {seen.place}" if seen.place and kind != "slow" else "")
        + f" ({seen.quote})"
        for sign, seen in signs.items()
        if sign.kind == kind
    ]


def why_failed(signs: Signs) -> Iterator[str]:
    """The known causes. Without one: the first line that looks like an error, and then the guesses."""
    if known := sentences(signs, "cause"):
        yield from known
        return
    for seen in (seen for sign, seen in signs.items() if sign.kind == "error"):
        yield f"the first error{f' came from {seen.place}' if seen.place else ''} ({seen.quote})"
    yield from sentences(signs, "guess")
