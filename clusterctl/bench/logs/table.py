"""The table of nccl-tests, in every generation. rccl-tests and the built-in tools print it too."""

import re
import sys
from collections.abc import Callable
from urllib.parse import unquote

from clusterctl.bench.formulas import Sweep, canonical
from clusterctl.bench.logs.reading import Log, Reading, figure
from clusterctl.model.result import Device, Row
from clusterctl.model.text import printable

_N = r"(\d{1,20})"
_BANNER = re.compile(r"#\s*(nccl-tests|rccl-tests|clusterctl-bench) version (\S+)(.*)")
_STARTING = re.compile(r"Collective test starting:\s*(\S+)")
_CONCLUDED = re.compile(r"Collective test concluded:\s*(\S+)")
_SWEEP = re.compile(
    rf"nThreads?:?\s+\d+\s+nGpus.*?minBytes:?\s+{_N}\s+maxBytes:?\s+{_N}\s+step:\s*{_N}\((\w+)\)(.*)"
)
_RANK = re.compile(
    r"Rank\s+(\d{1,7})\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+(\d+)\s+)?on\s+(\S+)"
    r"\s+device\s+(\S+)\s*(?:\[(\S*)\])?(.*)"
)
# A paste into Markdown, or a filter, may have taken the # off.
_HEADER = re.compile(r"(?:#\s*|\b)((?:size|bytes)\s+(?:count|N)\s.*busbw.*)")
_FITTED = re.compile(rf"Reducing maxBytes to {_N}")
_FOOTER = re.compile(rf"Out of bounds values\s*:\s*{_N}\s*(OK|FAILED)(?![`'\"])")  # not as prose quotes it
_AVERAGE = re.compile(r"Avg bus bandwidth\s*:\s*\S+\s+FAILED")
_VERSION = re.compile(r"(NCCL|RCCL|HIP|ROCm|rccl-tests):? [vV]ersion\s*:?\s*(\w\S{0,60})")
_ROCM_MODEL = re.compile(r"AMD|Instinct|Radeon|Hygon|DCU|Vega|gfx\d|\b[ZK]100|\bBW\d*\b")
_ALIASES = {"bytes": "size", "N": "count", "op": "redop", "res": "error", "cputime": "time"}
_START = re.compile(r"(?<![^\s:\]>|])\d{1,20}\s+\d{1,20}\s+([a-z]\w*)")
_DTYPE = re.compile(r"u?int\d*|half|b?float\d*|double|char|f8\w+|[bf][fp]\d\w*")
_CELL = re.compile(r"-?(?:\d[\d.]*(?:e[-+]?\d+)?|inf|nan)\*?|N/A")
_HYDRA_LABEL = re.compile(r"\[\d+\](?: |$)")  # put before each write, so inside rows too
_NOT_A_CELL = re.compile(r"\d+:|\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d")  # rank labels, and -S 1's stamp
_ORIGIN = re.compile(r":\d+:\d+ \[-?\d+\] ")  # after the host's name, in each of NCCL's messages
_GLUED = re.compile(r"(?:-1|N/A|sum|prod|min|max|avg|none)(?=[A-Za-z])")
_STAMP = re.compile(r"\[[\d:./T +-]{8,40}\]$")  # NCCL_DEBUG_TIMESTAMP_FORMAT, before the host's name

# The order of a run's opening lines. One that comes out of turn starts another run.
_BANNER_AT, _NAME_AT, _SWEEP_AT, _DEVICES_AT, _HEADER_AT = range(5)


class TableReader:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.run = Reading("nccl-tests")
        self.stage = _HEADER_AT
        self.rows = RowReader(log)
        self._early_versions: dict[str, str] = {}
        self._markers: tuple[tuple[str, re.Pattern[str], Callable[[re.Match[str]], None]], ...] = (
            (" version ", _BANNER, self._banner),
            ("starting:", _STARTING, self._starting),
            ("concluded:", _CONCLUDED, self._name),
            ("nThread", _SWEEP, self._sweep),
            ("Using devices", re.compile("Using devices"), lambda _: self._reach(_DEVICES_AT)),
            ("Rank", _RANK, self._rank),
            ("busbw", _HEADER, self._header),
            ("Reducing", _FITTED, self._fitted),
            ("Out of bounds", _FOOTER, self._footer),
            ("Avg bus", _AVERAGE, self._too_slow),
            ("Note: ", re.compile(r"# Note: (.+)"), self._note),
            ("ersion", _VERSION, self.version),
        )

    def take(self, line: str) -> bool:
        for needle, pattern, handle in self._markers:
            if needle in line and (found := pattern.search(line)):
                if pattern is _VERSION and self.log.is_current(self.run):
                    self.rows.take(self.run, line[: found.start()])
                handle(found)
                return True
        return self.log.is_current(self.run) and self.rows.take(self.run, line)

    def debug(self, line: str, at: int) -> None:
        """A line with NCCL's own message at `at`, which may have landed in the middle of a row."""
        if "CCL version" in line and (found := _VERSION.search(line, at)):
            self.version(found)
        if self.log.is_current(self.run):
            self.rows.take_before_message(self.run, line[:at])

    def close(self) -> None:
        self.rows.give_up(self.run)

    def version(self, found: re.Match[str]) -> None:
        if self.log.is_current(self.run) and not self.run.footers:
            self._add_version(found[1], found[2])
        else:
            self._early_versions[found[1]] = found[2]

    def _add_version(self, library: str, value: str) -> None:
        name = library.lower()
        if name in ("rccl", "rccl-tests"):
            self._is_rocm()
        known = self.run.versions.setdefault(name, value)
        if known != value and len(self.run.notes) < 8:
            self.run.notes[f"ranks loaded different versions of {library}: {known} and {value}"] = None

    def _reach(self, stage: int) -> None:
        again = self.run.footers if stage == _HEADER_AT else stage <= self.stage
        if again or not self.log.is_current(self.run):
            self.close()
            self.run = self.log.begin(Reading("nccl-tests", "cuda", footers=0))
            self.rows.begin()
            while self._early_versions:
                self._add_version(*self._early_versions.popitem())
        self.stage = stage

    def _is_rocm(self) -> None:
        if self.run.tool == "nccl-tests":
            self.run.tool, self.run.device = "rccl-tests", "rocm"

    def _banner(self, found: re.Match[str]) -> None:
        self._reach(_BANNER_AT)
        pairs = re.findall(r"(?<!\S)([\w-]{1,40})=(\S{1,1000})", found[3])[:16]
        run, facts = self.run, {key: printable(unquote(value)) for key, value in pairs}
        if found[1] == "clusterctl-bench":
            run.tool, run.device = facts.pop("tool", "unknown"), facts.pop("device", "unknown")
        else:
            run.versions[found[1]] = found[2][:80]
        run.versions.update(facts)
        if found[1] == "rccl-tests":
            self._is_rocm()
        for name in ("nccl", "rccl"):
            built, loaded = facts.get(f"{name}-headers"), facts.get(f"{name}-library")
            if built and loaded and built != loaded:
                run.notes[f"the tool was built against {name.upper()} {built} and loaded {loaded}"] = None

    def _starting(self, found: re.Match[str]) -> None:
        self._reach(_NAME_AT)
        self._name(found)

    def _name(self, found: re.Match[str]) -> None:
        program = found[1].rpartition("/")[2][:60]
        self.run.collective = self.run.collective or canonical(program) or program.removesuffix("_perf")

    def _sweep(self, found: re.Match[str]) -> None:
        self._reach(_SWEEP_AT)
        first, last, step = map(int, found.groups()[:3])
        self.run.sweep = Sweep(first, last, step) if found[4] == "factor" else Sweep(first, last, 1, step)
        self.rows.checking = not re.search(r"validation:\s*0\b", found[5])

    def _rank(self, found: re.Match[str]) -> None:
        if not self.log.is_current(self.run) or self.run.footers:
            self._reach(_DEVICES_AT)
        self.stage = max(self.stage, _DEVICES_AT)
        rank, host, model = int(found[1]), sys.intern(found[4][:80]), sys.intern(found[7].strip()[:80])
        self.log.add(self.run, Device(rank, host, _busid(found[6] or ""), model or None))
        self.run.processes[host, (found[3] or "")[:20], found[5][:20]] = rank
        self.run.ranks = max(self.run.ranks or 0, rank + 1)
        self.rows.hosts.add(host)
        if _ROCM_MODEL.search(model):
            self._is_rocm()
        if (found[2] or "0").strip("0"):
            self.run.notes["the ranks ran in groups (NCCL_TESTS_SPLIT): figures are per group"] = None

    def _header(self, found: re.Match[str]) -> None:
        self._reach(_HEADER_AT)
        self.log.learn_prefix(found.string[: found.start()])
        self.rows.header(self.run, found[1].split())

    def _fitted(self, found: re.Match[str]) -> None:
        self.run.fitted_bytes = int(found[1])

    def _footer(self, found: re.Match[str]) -> None:
        self.close()
        self.run.footers = (self.run.footers or 0) + 1
        if int(found[1]) or found[2] == "FAILED":
            self.run.faults[f"the tool's own check failed: its footer counts {found[1]} out of bounds"] = None

    def _note(self, found: re.Match[str]) -> None:
        if "tests" not in self.run.tool and len(self.run.notes) < 16:
            self.run.notes[printable(found[1].strip())] = None

    def _too_slow(self, _: re.Match[str]) -> None:
        self.run.faults["the tool's own check failed: bandwidth is under NCCL_TESTS_MIN_BW"] = None


def _busid(text: str) -> str | None:
    """The full form where the domain is printed. Older builds give only the bus, as 0x07."""
    text = text.lower()[:20]
    return f"{text}.0" if re.fullmatch(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}", text) else text or None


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
        if stamp := _STAMP.search(before):
            before, last = before[: stamp.start()], ""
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
            quoted_again = run.footers and (run.ranks or 1) > 1 and row in run.rows[-1000:]
            if not quoted_again:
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
