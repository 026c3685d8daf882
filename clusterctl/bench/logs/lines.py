"""A log as lines of bounded length, without what terminals and launchers add to them."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from clusterctl.model.errors import InputError
from clusterctl.model.text import reading, sniff_encoding
from clusterctl.model.units import format_size

LINE_CHARS = 4096  # the rest of a longer line is passed over: no tool's row comes near
ENDLESS_CHARS = 512 << 20
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04")

# Open MPI tags each write, not each line, so its tags land inside rows too.
_OMPI_TAG = re.compile(
    r"(?:[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d [\d:]{8} \d{4})?"
    r"(?:\[[^\[\]]{1,120}\]){0,2}<std(?:out|err|diag)>:"
)


def read_lines(path: Path) -> Iterator[str]:
    with reading(path, "log"), path.open("rb") as raw:
        head = raw.peek(64)
        if head.startswith(_COMPRESSED):
            raise InputError(
                "the log is compressed", where=str(path), hint="unpack it first, for example with zcat"
            )
        text = io.TextIOWrapper(raw, sniff_encoding(head), errors="replace")
        while line := text.readline(LINE_CHARS):
            rest, passed = line, 0
            while rest and rest[-1] != "\n":
                rest = text.readline(1 << 20)
                passed += len(rest)
                if passed > ENDLESS_CHARS:
                    limit = format_size(ENDLESS_CHARS)
                    raise InputError(f"a line of the log is over the size limit of {limit}", where=str(path))
            yield line


class LineJoiner:
    """Whole lines from the pieces of one process's stream."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[str]:
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[:LINE_CHARS]
        return [line[:LINE_CHARS].decode(errors="replace") for line in lines]

    def close(self) -> list[str]:
        return self.feed(b"\n") if self._rest else []


def untag(line: str) -> str:
    if "<std" in line and (first := _OMPI_TAG.match(line)):  # the usual place, and far cheaper than a search
        line = line[first.end() :]
    return _OMPI_TAG.sub(" ", line) if "<std" in line else line


def prefix_like(sample: str) -> re.Pattern[str] | None:
    """A pattern for whatever stood before a table's header: a rank, a host, a pod or a time stamp."""
    parts = re.findall(r"\d+|[^\W\d]+|\S", sample)
    if not parts or len(parts) > 60:
        return None
    shapes = [r"\d++" if p.isdecimal() else r"[^\W\d]++" if p.isidentifier() else re.escape(p) for p in parts]
    return re.compile("".join(rf"\s*+{shape}" for shape in shapes))
