"""Rows of an nccl-tests table, read by its header and put together again where other text split them."""

import re
import sys

from clusterctl.bench.logs.reading import Log, Reading, figure
from clusterctl.model.result import Row

_ALIASES = {"bytes": "size", "N": "count", "op": "redop", "res": "error", "cputime": "time"}
_START = re.compile(r"(?<![^\s:\]>|])\d{1,20}\s+\d{1,20}\s+([a-z]\w*)")
_DTYPE = re.compile(r"u?int\d*|half|b?float\d*|double|char|f8\w+|[bf][fp]\d\w*")
_CELL = re.compile(r"-?(?:\d[\d.]*(?:e[-+]?\d+)?|inf|nan)\*?|N/A")
_HYDRA_LABEL = re.compile(r"\[\d+\](?: |$)")  # put before each write, so inside rows too
_NOT_A_CELL = re.compile(r"\d+:|\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d")  # rank labels, and -S 1's stamp
_ORIGIN = re.compile(r":\d+:\d+ \[-?\d+\] ")  # after the host's name, in each of NCCL's messages
_GLUED = re.compile(r"(?:-1|N/A|sum|prod|min|max|avg|none)(?=[A-Za-z])")


class RowReader:
    """The tool writes a row in three pieces, so anything else that prints can land between them."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.columns: list[str] = []
        self.hosts: set[str] = set()
        self.checking = True
        self._time_scale = 1
        self._spare = 0
        self._cells: list[str] = []  # of a row that is not whole yet
        self._began_at = 0

    def begin(self) -> None:
        self.hosts, self.checking = set(), True

    def header(self, run: Reading, names: list[str]) -> None:
        self._time_scale = 1000 if "res" in names else 1  # the first generation printed milliseconds
        self.columns = [_ALIASES.get(name, name) for name in names]
        # What follows the last figure (a time stamp, RCCL's algorithm) is not needed, nor always printed.
        while self.columns and self.columns[-1] not in ("busbw", "#wrong", "error"):
            self.columns.pop()
        self._spare = len(names) - len(self.columns)
        if "cputime" in names:
            run.notes["times are the CPU's time to launch (-C 1), not the collective's"] = None

    def take(self, run: Reading, line: str) -> bool:
        line = _HYDRA_LABEL.sub(" ", self.log.bare(line))
        start = _START.search(line)
        cells = [
            cell for cell in line[start.start() if start else 0 :].split() if not _NOT_A_CELL.fullmatch(cell)
        ]
        if start and (_DTYPE.fullmatch(start[1]) or 0 <= len(cells) - len(self.columns) <= self._spare):
            self.give_up(run)
            self._cells, self._began_at = cells, self.log.line_number
            if "redop" in self.columns[: len(cells)] and _CELL.fullmatch(cells[self.columns.index("redop")]):
                cells.insert(self.columns.index("redop"), "")  # old alltoall builds leave it blank
        elif self._cells and cells and all(map(_CELL.fullmatch, cells)):
            self._cells += cells
        elif self.columns and not run.footers and _resembles_row(cells):
            self.log.unread(run, line)
        else:
            return False
        if self._cells and len(self._cells) >= len(self.columns):
            self._finish(run)
        return True

    def take_before_message(self, run: Reading, text: str) -> None:
        """`text` ends with the host's name and the process ids that open one of NCCL's messages."""
        origin = _ORIGIN.search(text)
        before, _, last = text[: origin.start() if origin else 0].rpartition(" ")
        if not before.strip():
            return
        # A cell and the name are written with nothing between them: "sum" and "node01" as "sumnode01".
        cut = next((at for at in range(min(len(last), 24)) if last[at:] in self.hosts), None)
        if cut is None:
            cut = glued.end() if (glued := _GLUED.match(last)) else 0
        self.take(run, f"{before} {last[:cut]}")

    def give_up(self, run: Reading) -> None:
        if self._cells:
            self.log.unread(run, " ".join(self._cells), self._began_at)
            self._cells = []

    def _finish(self, run: Reading) -> None:
        try:
            row = self._row(run)
        except (ValueError, KeyError):
            self.give_up(run)
        else:
            self._cells = []
            self.log.add(run, row)

    def _row(self, run: Reading) -> Row:
        if len(self._cells) > len(self.columns) + self._spare:
            raise ValueError("more cells than columns")
        pairs = list(zip(self.columns, self._cells, strict=False))
        first = dict(reversed(pairs))  # the out-of-place half comes first
        for name, cell in pairs:
            if name in ("time", "algbw", "busbw", "error") and not _CELL.fullmatch(cell):
                raise ValueError(cell)
        size, time_us = int(first["size"]), figure(first["time"]) * self._time_scale
        algbw, busbw = (
            None if first[key].endswith(("nan", "inf")) else figure(first[key]) for key in ("algbw", "busbw")
        )
        if size < int(first["count"]) or (size and time_us and None in (algbw, busbw)):
            raise ValueError(size)
        if self._began_at != self.log.line_number and not _agree(size, time_us, algbw):
            raise ValueError("pieces of different rows")
        counts = [figure(cell) for name, cell in pairs if name == "#wrong" and cell != "N/A"]
        wrong = round(sum(counts)) if counts and (self.checking or any(counts)) else None
        if self.checking and first.get("error", "N/A") != "N/A":
            run.checked_by_footer = True  # `error` is a magnitude, and its tolerance is not printed
        # Old builds ask whether the error is over the tolerance, which NaN is not, so their footer says OK.
        if any(name == "error" and cell.endswith(("*", "nan", "inf")) for name, cell in pairs):
            wrong = 1
        dtype, op = sys.intern(first["type"][:24]), sys.intern(first.get("redop", "")[:24])
        return Row(size, time_us, algbw, busbw, wrong, dtype, op if op not in ("", "none") else None)


def _agree(size_bytes: int, time_us: float, algbw: float | None) -> bool:
    """Loosely, since some builds fold (n-1)/n into algbw and long times keep two digits."""
    moved = size_bytes / 1e3
    return algbw is not None and (algbw - 0.01) * time_us <= 1.1 * moved <= (algbw + 0.01) * time_us * 2.4


def _resembles_row(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if _CELL.fullmatch(cell)]
    if len(numbers) < 4 or cells[0].startswith("#"):
        return False
    if len(numbers) == len(cells):
        return sum("." in cell for cell in numbers) >= 2
    return any(map(_DTYPE.fullmatch, cells)) or sum("." in cell for cell in numbers) >= 4
