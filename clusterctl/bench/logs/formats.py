"""The formats other than nccl-tests' table: hccl_test, OSU, and rccl-tests' JSON."""

import json
import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from clusterctl.bench.formulas import OSU_PER_RANK, Sweep, canonical
from clusterctl.bench.logs.reading import Log, Reading, figure
from clusterctl.model.result import Row
from clusterctl.model.units import format_size

_OPENING = re.compile(r"the minbytes is (\d{1,20}), maxbytes is (\d{1,20})")
_UNRULED_ROW = re.compile(r"\s*\d+(?:\s*$|\s+\d)")
_PRINTED_DTYPES = {"MPI_FLOAT": "float32", "MPI_INT": "int32", "MPI_CHAR": "int8", "MPI_DOUBLE": "float64"}
_TITLE = re.compile(r"#\s*OSU (?:MPI|NCCL|RCCL)?(-\w+)?\s*(.{0,60}?)\s*Test(?: v(\S{1,20}))?")
_TITLES = {"All-to-All Personalized Exchange": "alltoall", "Reduce_scatter_block": "reduce_scatter"}
_COLUMN = re.compile(r"(?:(?:Avg|Min|Max|P\d+)\s+)?(?:Tail\s+)?\w+(?:\s?\([^)]*\))?")
# Neither tool counts wrong elements: 1 stands for "some".
_CHECKS = {"success": 0, "Pass": 0, "failed": 1, "Fail": 1, "NULL": None}


class HcclReader:
    """hccl_test lists no ranks, prints no footer, and can exit 0 after a failure."""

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
        if sizes and first / 2 < sizes[0] < first:  # rounded down to a multiple of the ranks
            first = sizes[0]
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
        return _timed_row(
            int(figure(named["size"])), figure(named["time"]), _CHECKS[named.get("check", "NULL")]
        )


class OsuReader:
    """OSU prints a latency, and neither ranks nor a footer."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.run = Reading("osu")
        self._columns: list[str] = []
        self._dtype: str | None = None

    def take(self, line: str) -> bool:
        if "OSU" in line and (title := _TITLE.search(line)):
            self._begin(title)
        elif not self.log.is_current(self.run):
            return False
        elif dtype := re.search(r"#\s*Datatype: (\w{1,24})", line):
            self._dtype = _PRINTED_DTYPES.get(dtype[1], dtype[1])
        elif header := re.search(r"#\s*(Size\s.*Latency.*)", line):
            self.log.learn_prefix(line[: header.start()])
            self._columns = [" ".join(name.split()) for name in _COLUMN.findall(header[1][:400])]
        elif self._columns and _resembles_row(cells := self.log.bare(line).split()):
            try:
                self.log.add(self.run, self._row(cells))
            except (ValueError, KeyError):
                self.log.unread(self.run, line)
        else:
            return False
        return True

    def close(self) -> None:
        """OSU multiplies the size by one factor from row to row, so any other step is a lost row."""
        pairs = [(a, b) for a, b in pairwise(self.run.rows) if a.dtype == b.dtype and a.size_bytes]
        factors = {b.size_bytes / a.size_bytes for a, b in pairs}
        if len(factors) > 1 or min(factors, default=2) < 2:
            self.run.faults["the sizes do not grow by one factor: a row is lost or repeated"] = None

    def _begin(self, title: re.Match[str]) -> None:
        self.close()
        self._columns, self._dtype = [], None
        name = title[2].removesuffix("Latency").strip()
        collective = _TITLES.get(name) or canonical(name)
        device = (title[1] or "-cpu")[1:].lower()
        self.run = Reading("osu", device if device in ("cpu", "cuda", "rocm") else "unknown", collective)
        self.run.per_rank_sizes = collective in OSU_PER_RANK
        self.run.versions = {"osu": title[3]} if title[3] else {}
        if collective:  # the point-to-point and non-blocking tests measure something else
            self.log.begin(self.run)

    def _row(self, cells: list[str]) -> Row:
        named = dict(zip(self._columns, cells, strict=True))
        time = next((cell for name, cell in named.items() if name.startswith(("Avg Lat", "Latency"))), "")
        if not re.fullmatch(r"\d+\.\d{2,}", time):  # with fewer decimals, the line was cut
            raise ValueError(time)
        wrong = _CHECKS[named.get("Validation", "NULL")]
        return _timed_row(int(figure(named["Size"])), figure(time), wrong, self._dtype)


class JsonReader:
    """What `-Z json` writes: a line for each size and placement, in newer builds inside one array."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.run = Reading("rccl-tests")
        self._awaits_in_place = False
        self._unclosed: list[Reading] = []

    def take(self, line: str) -> bool:
        taken = self._take_record(line)
        if self._unclosed and self.log.is_current(self.run) and re.search(r"(^|[\s}:])\]\s*$", line):
            for run in self._unclosed:
                run.ends_unseen, run.footers = False, 1
            self._unclosed = []
        return taken

    def _take_record(self, line: str) -> bool:
        start = line.find('{"')
        if start < 0 or not (self.log.is_current(self.run) or '"busBw"' in line):
            return False
        if self.log.runs and self.log.runs[-1].footers == 0 and self.log.runs[-1].rows:
            return True  # written beside a table, which says the same
        try:
            self._add(json.loads(line[start : line.rfind("}") + 1]))
        except (ValueError, KeyError, TypeError, RecursionError):
            if not self.log.is_current(self.run):
                self._begin(None, None)
            self.log.unread(self.run, line)
        return True

    def close(self) -> None:
        pass

    def _begin(self, collective: str | None, ranks: int | None) -> None:
        self.run = self.log.begin(Reading("rccl-tests", "rocm", collective, ranks=ranks, ends_unseen=True))
        self._unclosed.append(self.run)
        self._awaits_in_place = False

    def _add(self, record: dict[str, Any]) -> None:
        name = str(record["name"])[:60]
        collective = canonical(name) or name.lower()
        ranks = int(figure(record["gpus"] if "gpus" in record else record["ranks"]))
        ranks *= int(figure(record.get("gpusPerRank", 1)))
        count = record.get("#wrong", record.get("wrong", "N/A"))
        op = str(record.get("redop") or "none")[:24]
        row = Row(
            int(figure(record["size"])),
            figure(record["time"]),
            figure(record["algBw"]),
            figure(record["busBw"]),
            None if count == "N/A" else round(figure(count)),
            str(record["type"])[:24],
            None if op == "none" else op,
        )
        in_place = record["inPlace"] in (1, "1")
        same = (collective, ranks) == (self.run.collective, self.run.ranks) and not self.run.footers
        if not (same and self.log.is_current(self.run)):
            self._begin(collective, ranks)
        last = self.run.rows[-1] if self._awaits_in_place else None
        if (
            in_place
            and last
            and (last.size_bytes, last.dtype, last.op) == (row.size_bytes, row.dtype, row.op)
        ):
            if row.wrong is not None:
                self.run.rows[-1] = replace(last, wrong=(last.wrong or 0) + row.wrong)
        else:
            self.log.add(self.run, row)
            if in_place:
                self.run.notes["some figures are in-place, for lack of an out-of-place line"] = None
        self._awaits_in_place = not in_place


def _cells(line: str) -> list[str]:
    """Some copies of the table have no rules between the columns."""
    return [cell.strip() for cell in line.split("|")] if "|" in line else line.split()


def _resembles_row(cells: list[str]) -> bool:
    return bool(cells) and cells[0].isdecimal() and (len(cells) == 1 or cells[1][0].isdecimal())


def _timed_row(size_bytes: int, time_us: float, wrong: int | None, dtype: str | None = None) -> Row:
    """A row from a tool that gives only a time. Its bus bandwidth waits for the number of ranks."""
    algbw = size_bytes / time_us / 1e3 if time_us > 1e-6 else None
    return Row(size_bytes, time_us, algbw, None, wrong, dtype)
