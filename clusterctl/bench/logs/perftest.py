"""perftest's own output: the bandwidth and latency tables of ib_write_bw and its kin."""

import re

from clusterctl.bench.formulas import Sweep
from clusterctl.bench.logs.causes import quote
from clusterctl.bench.logs.reading import Log, Reading, figure
from clusterctl.model.result import Row

_TITLE = re.compile(r"(?i)\b(?:RDMA_\w{1,20}|Send|Atomic \w{1,20}) +(Bidirectional +)?(?:BW|Latency) +Test")
_HEADER = re.compile(r"(?i)#? ?bytes +#? ?iterations\b(.*)")
_COLUMN = re.compile(r"(?i)tps average|(\w[\w.% ]{0,30}?) ?\[([^\]]{1,12})\]")
_FACT = re.compile(r"(Device|Connection type|Number of qps|Link type) +: +(\w{1,40})")
_GPU = re.compile(r"(?i)\b(cuMemAlloc|initializing CUDA|Using ROCm Device)")
_FAILURE = re.compile(r"Completion with error|Failed status \d|Couldn't \w|Failed to \w|Unable to \w")
# In GB/s. Until 2024 perftest wrote MB for MiB; letter case cannot tell, since it has no GB and no Mb.
_BANDWIDTH_UNITS = {"gb/sec": 1 / 8, "mib/sec": 2**20 / 1e9, "mb/sec": 2**20 / 1e9}
_FIGURES = ("bw average", "t_avg", "t_typical")  # best first
_ALL_SIZES = Sweep(2, 8 << 20)  # -a


class PerftestReader:
    """Each end prints the same table, so a log of both holds two runs."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.run = Reading("perftest")
        self._columns: list[tuple[str, str]] = []  # name and unit, after the size and the count
        self._device = "cpu"  # of the next table
        self._ended = False

    def take(self, line: str) -> bool:
        lower = line.lower()
        if " test" in lower and (title := _TITLE.search(line)):
            if self._columns or self.run.faults or not self.log.is_current(self.run):
                self._begin()  # else it is the other end's title, printed to the same terminal
            self.run.versions["test"] = " ".join(title[0].split())
            if title[1]:
                self.run.notes["the figures are the sum of both directions"] = None
        elif "iterations" in lower and (header := _HEADER.search(line)):
            if self.run.rows or not self.log.is_current(self.run):
                self._begin()
            if not self._columns:
                self.run.device, self._device = self._device, "cpu"
            self.log.learn_prefix(line[: header.start()])
            found = _COLUMN.findall(header[1][:400].lower())
            self._columns = [(" ".join(name.split()), unit) for name, unit in found]
        elif ("cu" in lower or "rocm" in lower) and (gpu := _GPU.search(line)):
            self._device = "rocm" if "rocm" in gpu[1].lower() else "cuda"
            return False
        else:
            return self.log.is_current(self.run) and self._take_in_run(self.log.bare(line))
        return True

    def close(self) -> None:
        sizes = sorted({row.size_bytes for row in self.run.rows})
        if len(sizes) == 1 and sizes[0]:
            self.run.sweep = Sweep(sizes[0], sizes[0])
        elif sizes[:1] == [2] and self.run.versions.get("connection_type") != "UD":  # UD stops at the MTU
            self.run.sweep = _ALL_SIZES

    def _begin(self) -> None:
        self.close()
        self.run = self.log.begin(Reading("perftest", "cpu", "sendrecv", ranks=2))
        self._columns, self._ended = [], False

    def _take_in_run(self, line: str) -> bool:
        cells = line.split()
        if not self._columns:
            self.run.versions |= {
                name.lower().replace(" ", "_"): value for name, value in _FACT.findall(line)
            }
        if _FAILURE.search(line) and not self._ended and len(self.run.faults) < 3:
            self.run.faults[f"perftest failed ({quote(line, self.log.line_number)})"] = None
        elif self.run.rows and "-----" in line:
            self._ended = True
        elif self._columns and not self._ended and cells and all(map(str.isdecimal, cells[:2])):
            try:
                self.log.add(self.run, self._row(cells))
            except (ValueError, KeyError, ZeroDivisionError):
                self.log.unread(self.run, line)
            return True
        return False

    def _row(self, cells: list[str]) -> Row:
        size = int(figure(cells[0]))
        named = dict(
            reversed(
                [(name, (cell, unit)) for (name, unit), cell in zip(self._columns, cells[2:], strict=True)]
            )
        )
        cell, unit = named[next((name for name in _FIGURES if name in named), "")]
        if not re.fullmatch(r"\d+\.\d{2,}", cell):  # with fewer decimals, the line was cut
            raise ValueError(cell)
        if not figure(cell):
            return Row(size, 0, 0, 0, None)
        gbs = size / figure(cell) / 1e3 if unit == "usec" else figure(cell) * _BANDWIDTH_UNITS[unit]
        return Row(size, figure(cell) if unit == "usec" else size / gbs / 1e3, gbs, gbs, None)
