"""A log as lines, and what those lines say before it is judged."""

import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.bench.formulas import Sweep
from clusterctl.bench.logs.causes import Signs, quote
from clusterctl.model.errors import InputError
from clusterctl.model.result import Device, Row
from clusterctl.model.text import reading, sniff_encoding
from clusterctl.model.units import format_size

MAX_RUNS = 10_000
MAX_ENTRIES = 200_000  # rows and listed ranks, over all runs
QUOTED_LINES = 3
LINE_CHARS = 4096  # the rest of a longer line is passed over: no tool's row comes near
ENDLESS_CHARS = 512 << 20
COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04")

# Open MPI tags each write, not each line, so its tags land inside rows too.
_OMPI_TAG = re.compile(
    r"(?:[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d [\d:]{8} \d{4})?"
    r"(?:\[[^\[\]]{1,120}\]){0,2}<std(?:out|err|diag)>:"
)


def read_lines(path: Path) -> Iterator[str]:
    with reading(path, "log"), path.open("rb") as raw:
        yield from lines_of(raw, str(path))


def lines_of(raw: io.BufferedReader, name: str) -> Iterator[str]:
    head = raw.peek(64)
    if head.startswith(COMPRESSED):
        raise InputError("the log is compressed", where=name, hint="unpack it first, for example with zcat")
    text = io.TextIOWrapper(raw, sniff_encoding(head), errors="replace")
    while line := text.readline(LINE_CHARS):
        rest, passed = line, 0
        while rest and rest[-1] != "\n":
            rest = text.readline(1 << 20)
            passed += len(rest)
            if line[0] == "\0":  # logrotate's copytruncate leaves zeros before the next line
                line = (line + rest).lstrip("\0")[:LINE_CHARS] or "\0"
            if passed > ENDLESS_CHARS:
                limit = format_size(ENDLESS_CHARS)
                raise InputError(f"a line of the log is over the size limit of {limit}", where=name)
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


@dataclass(slots=True)
class Reading:
    """One run of one tool."""

    tool: str
    device: str = "unknown"
    collective: str | None = None  # as the tool itself names it
    commanded: str | None = None  # as a command line before the run names it
    ranks: int | None = None
    devices: list[Device] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    sweep: Sweep | None = None
    fitted_bytes: int | None = None  # the largest size, if the tool lowered it to fit memory
    footers: int | None = None  # None: the format has none
    ends_unseen: bool = False  # only a plan can show that the run finished
    per_rank_sizes: bool = False  # a size is one rank's share, not the whole buffer
    checked_by_footer: bool = False  # rows hold no count of wrong elements, yet the data was checked
    unread: list[str] = field(default_factory=list)
    unread_count: int = 0
    faults: dict[str, None] = field(default_factory=dict)  # an ordered set, like notes
    notes: dict[str, None] = field(default_factory=dict)
    signs: Signs = field(default_factory=dict)
    rows_before_error: int | None = None  # how many rows there were at the latest error line
    processes: dict[tuple[str, str, str], int] = field(default_factory=dict)  # host, pid and GPU, to rank
    versions: dict[str, str] = field(default_factory=dict)


class Log:
    """The runs found so far, and the place in the text. The reader of each format writes here."""

    def __init__(self) -> None:
        self.runs: list[Reading] = []
        self.line_number = 0
        self.commanded: str | None = None
        self.early_signs: Signs = {}  # seen between runs
        self.prefix: re.Pattern[str] | None = None
        self._entries = 0

    def begin(self, run: Reading) -> Reading:
        if len(self.runs) >= MAX_RUNS:
            raise InputError(f"the log is over the limit of {MAX_RUNS} runs", hint="split it")
        run.commanded, self.commanded = self.commanded, None
        run.signs, self.early_signs = self.early_signs, {}
        self.runs.append(run)
        return run

    def is_current(self, run: Reading | None) -> bool:
        return bool(self.runs) and self.runs[-1] is run

    def add(self, run: Reading, entry: Row | Device) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise InputError(f"the log is over the limit of {MAX_ENTRIES} rows", hint="split it")
        if isinstance(entry, Row):
            run.rows.append(entry)
        else:
            run.devices.append(entry)

    def unread(self, run: Reading, text: str, line_number: int | None = None) -> None:
        run.unread_count += 1
        if len(run.unread) < QUOTED_LINES:
            run.unread.append(quote(text, line_number or self.line_number))

    def learn_prefix(self, sample: str) -> None:
        """`sample` stood before a table's header: a rank, a host, a pod or a time stamp."""
        parts = re.findall(r"\d+|[^\W\d]+|\S", sample)
        shapes = [
            r"\d++" if p.isdecimal() else r"[^\W\d]++" if p.isidentifier() else re.escape(p) for p in parts
        ]
        self.prefix = re.compile(r"\s*+".join(["", *shapes])) if 0 < len(parts) <= 60 else None

    def bare(self, line: str) -> str:
        """The line without the prefix that the table's header had."""
        found = self.prefix.match(line) if self.prefix else None
        return line[found.end() :] if found else line


def figure(text: object) -> float:
    """A measured number. Raises ValueError for what is not one."""
    value = float(str(text))
    if not (math.isfinite(value) and 0 <= value < 1e20) or "_" in str(text):
        raise ValueError(text)
    return value
