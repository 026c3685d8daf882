"""What a benchmark's output says, before it is judged."""

import math
from dataclasses import dataclass, field

from clusterctl.bench.formulas import Sweep
from clusterctl.bench.logs.lines import prefix_like
from clusterctl.bench.logs.signatures import Signature
from clusterctl.model.errors import InputError
from clusterctl.model.result import Device, Row
from clusterctl.model.text import printable

MAX_RUNS = 10_000
MAX_ENTRIES = 200_000  # rows and listed ranks, over all runs
QUOTED_LINES = 3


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
    signs: dict[Signature, str] = field(default_factory=dict)  # each with the first line to show it
    versions: dict[str, str] = field(default_factory=dict)


class Log:
    """The runs found so far, and the place in the text. The reader of each format writes here."""

    def __init__(self) -> None:
        self.runs: list[Reading] = []
        self.line_number = 0
        self.commanded: str | None = None
        self.early_signs: dict[Signature, str] = {}  # seen between runs
        self.prefix = prefix_like("")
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
            run.unread.append(self.quote(text, line_number))

    def quote(self, text: str, line_number: int | None = None) -> str:
        text = printable(" ".join(text.split()))
        return f"line {line_number or self.line_number}: {text[:160]}{'...' if len(text) > 160 else ''}"

    def learn_prefix(self, sample: str) -> None:
        self.prefix = prefix_like(sample)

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


def timed_row(size_bytes: int, time_us: float, wrong: int | None, dtype: str | None = None) -> Row:
    """A row from a tool that gives only a time. Its bus bandwidth waits for the number of ranks."""
    algbw = size_bytes / time_us / 1e3 if time_us > 1e-6 else None
    return Row(size_bytes, time_us, algbw, None, wrong, dtype)
