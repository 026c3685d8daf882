"""The OSU micro-benchmarks' blocking collectives. They print a latency, and neither ranks nor a footer."""

import re
from itertools import pairwise

from clusterctl.bench.formulas import Sweep, canonical
from clusterctl.bench.logs.reading import Log, Reading, figure, timed_row
from clusterctl.bench.tools.base import Request, Tool
from clusterctl.model.result import Row

_PER_RANK = ("all_gather", "alltoall", "gather", "scatter")  # OSU's size is one rank's share
_DTYPES = {"float32": "mpi_float", "int32": "mpi_int", "int8": "mpi_char"}
_PRINTED_DTYPES = {"MPI_FLOAT": "float32", "MPI_INT": "int32", "MPI_CHAR": "int8", "MPI_DOUBLE": "float64"}
_TITLE = re.compile(r"#\s*OSU (?:MPI|NCCL|RCCL)?(-\w+)?\s*(.{0,60}?)\s*Test(?: v(\S{1,20}))?")
_TITLES = {"All-to-All Personalized Exchange": "alltoall", "Reduce_scatter_block": "reduce_scatter"}
_COLUMN = re.compile(r"(?:(?:Avg|Min|Max|P\d+)\s+)?(?:Tail\s+)?\w+(?:\s?\([^)]*\))?")
_CHECKS = {"Pass": 0, "Fail": 1, "": None}


def _shares(request: Request) -> int:
    return request.ranks if request.collective in _PER_RANK else 1


def _sweep(request: Request) -> Sweep:
    asked, shares = request.sweep, _shares(request)
    if asked.count > 1 and (asked.step_bytes or asked.factor != 2):
        raise ValueError("osu can only double the size; leave out `step` and `factor`")
    if request.warmup == 0:
        raise ValueError("osu refuses a warm-up of 0; use 1 or more")
    if asked.first_bytes < 4 * shares:
        raise ValueError(f"with {request.ranks} ranks, osu needs sizes from {4 * shares} bytes")
    first = asked.first_bytes // shares // 4 * 4 * shares
    return Sweep(first, first << asked.count - 1)


def _flags(request: Request) -> list[str]:
    sweep, shares = _sweep(request), _shares(request)
    flags = ["-m", f"{sweep.first_bytes // shares}:{sweep.last_bytes // shares}"]
    for flag, value in (
        ("-i", request.iters),
        ("-x", request.warmup),
        ("-T", _DTYPES.get(request.dtype or "")),
    ):
        if value is not None:
            flags += [flag, str(value)]
    return [*flags, "-c"] if request.check else flags


TOOL = Tool(
    "osu",
    "mpi",
    {
        name: "osu_" + name.replace("all_", "all")
        for name in ("all_reduce", "reduce", "reduce_scatter", *_PER_RANK)
    }
    | {"broadcast": "osu_bcast"},
    _DTYPES,
    _flags,
    ("-m", "--message-size"),
    folders=tuple(
        f"{prefix}/libexec/osu-micro-benchmarks/mpi/collective" for prefix in ("/usr/local", "/usr")
    ),
    sweep=_sweep,
)


class OsuReader:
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
        self.run.per_rank_sizes = collective in _PER_RANK
        self.run.versions = {"osu": title[3]} if title[3] else {}
        if collective:  # the point-to-point and non-blocking tests measure something else
            self.log.begin(self.run)

    def _row(self, cells: list[str]) -> Row:
        named = dict(zip(self._columns, cells, strict=True))
        time = next((cell for name, cell in named.items() if name.startswith(("Avg Lat", "Latency"))), "")
        if not re.fullmatch(r"\d+\.\d{2,}", time):  # with fewer decimals, the line was cut
            raise ValueError(time)
        wrong = _CHECKS[named.get("Validation", "")]
        return timed_row(int(figure(named["Size"])), figure(time), wrong, self._dtype)


def _resembles_row(cells: list[str]) -> bool:
    return bool(cells) and cells[0].isdecimal() and (len(cells) == 1 or cells[1][0].isdecimal())
