"""Ascend's hccl_test. It lists no ranks, prints no footer, and can exit 0 after a failure."""

import re
from itertools import pairwise

from clusterctl.bench.formulas import COLLECTIVES, Sweep
from clusterctl.bench.logs.reading import Log, Reading, figure, timed_row
from clusterctl.bench.tools.base import Request, Tool, common_flags
from clusterctl.model.result import Row
from clusterctl.model.units import format_size

_DTYPES = {"float16": "fp16", "bfloat16": "bfp16", "float32": "fp32", "float64": "fp64"} | {
    name: name for name in ("int8", "uint8", "int32", "int64")
}
_OPENING = re.compile(r"the minbytes is (\d{1,20}), maxbytes is (\d{1,20})")
_UNRULED_ROW = re.compile(r"\s*\d+(?:\s*$|\s+\d)")
_CHECKS = {"success": 0, "failed": 1, "NULL": None}  # it does not count: 1 stands for "some"


def _flags(request: Request) -> list[str]:
    flags = common_flags(request, _DTYPES, format_size)
    return [*flags, "-p", str(request.local_ranks), "-c", str(int(request.check))]


TOOL = Tool(
    "hccl_test",
    "mpi",
    {name: f"{name}_test" for name in COLLECTIVES if name not in ("gather", "sendrecv")},
    _DTYPES,
    _flags,
    ("-b", "--minbytes", "-e", "--maxbytes", "-f", "--stepfactor", "-i", "--stepbytes"),
    device="npu",
    folders=(
        "/usr/local/Ascend/ascend-toolkit/latest/tools/hccl_test/bin",
        "/usr/local/Ascend/cann/tools/hccl_test/bin",
    ),
)


def _cells(line: str) -> list[str]:
    """Some copies of the table have no rules between the columns."""
    return [cell.strip() for cell in line.split("|")] if "|" in line else line.split()


class HcclReader:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.run = Reading("hccl_test")
        self._columns: list[str] = []
        self._span: tuple[int, int] | None = None

    def take(self, line: str) -> bool:
        if "minbytes" in line and (opening := _OPENING.search(line)):
            self._begin((int(opening[1]), int(opening[2])))
        elif (at := line.find("data_size")) >= 0 and ("|" in line or "alg_bandwidth" in line):
            if not self.log.is_current(self.run) or self._columns:
                self._begin(None)
            self.log.learn_prefix(line[:at])
            self._columns = _cells(line[at:])
        elif (
            self._columns
            and self.log.is_current(self.run)
            and re.match(r"\s*\d", bare := self.log.bare(line))
        ):
            if "|" not in bare and not _UNRULED_ROW.match(bare):
                return False
            try:
                self.log.add(self.run, self._row(bare))
            except (ValueError, KeyError):
                self.log.unread(self.run, bare)
        else:
            return False
        return True

    def close(self) -> None:
        """The step is not printed, so the sweep is worked out from the bounds and the closest rows."""
        sizes = [row.size_bytes for row in self.run.rows]
        if 1 < len(set(sizes)) < len(sizes):
            self.run.faults["sizes are repeated, as when several processes each run alone"] = None
        if self._span is None:
            return
        first, last = self._span
        pairs = [(a, b) for a, b in pairwise(sizes) if 0 < a < b]
        step = min((b - a for a, b in pairs), default=max(last - first, 1))
        factor = min((b // a for a, b in pairs), default=1)
        if factor > 1 and all(b % a == 0 for a, b in pairs):
            self.run.sweep = Sweep(first, last, factor)
        elif all((b - a) % step == 0 for a, b in pairs):
            self.run.sweep = Sweep(first, last, 1, step)
        elif pairs[-1][1] ** 2 <= last * pairs[-1][0]:  # a fractional factor: only the end can be told
            self.run.faults[f"the sweep did not finish: it stops short of {format_size(last)}"] = None

    def _begin(self, span: tuple[int, int] | None) -> None:
        self.close()
        self.run = self.log.begin(Reading("hccl_test", "npu"))
        self._columns, self._span = [], span

    def _row(self, line: str) -> Row:
        cells = dict(zip(self._columns, _cells(line), strict=True))
        named = {
            key: cell for name, cell in cells.items() for key in ("size", "time", "check") if key in name
        }
        # The printed bandwidth is GiB/s in some releases and GB/s in others, so it is worked out again.
        return timed_row(
            int(figure(named["size"])), figure(named["time"]), _CHECKS[named.get("check", "NULL")]
        )
