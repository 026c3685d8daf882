"""The table of nccl-tests, in every generation. rccl-tests and the built-in tools print it too."""

import re
import sys
from collections.abc import Callable
from itertools import groupby

from clusterctl.bench.formulas import Sweep, canonical
from clusterctl.bench.logs.reading import Log, Reading
from clusterctl.bench.logs.table_rows import RowReader
from clusterctl.model.result import Device

_N = r"(\d{1,20})"
_BANNER = re.compile(r"#\s*(nccl-tests|rccl-tests|clusterctl-bench) version (\S+)(.*)")
_STARTING = re.compile(r"Collective test starting:\s*(\S+)")
_CONCLUDED = re.compile(r"Collective test concluded:\s*(\S+)")
_SWEEP = re.compile(rf"nThread\s+\d+\s+nGpus.*?minBytes\s+{_N}\s+maxBytes\s+{_N}\s+step:\s*{_N}\((\w+)\)(.*)")
_RANK = re.compile(
    r"Rank\s+(\d{1,7})\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s+\S+\s*(?:\[(\S*)\])?(.*)"
)
# A paste into Markdown, or a filter, may have taken the # off.
_HEADER = re.compile(r"(?:#\s*|\b)((?:size|bytes)\s+(?:count|N)\s.*busbw.*)")
_FITTED = re.compile(rf"Reducing maxBytes to {_N}")
_FOOTER = re.compile(rf"Out of bounds values\s*:\s*{_N}\s*(OK|FAILED)")
_AVERAGE = re.compile(r"Avg bus bandwidth\s*:\s*\S+\s+FAILED")
_VERSION = re.compile(r"(NCCL|RCCL|HIP|ROCm|rccl-tests):? [vV]ersion\s*:?\s*(\w\S{0,60})")
_ROCM_MODEL = re.compile(r"AMD|Instinct|Radeon|Hygon|DCU|Vega|gfx\d|\b[ZK]100|\bBW\d*\b")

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
        run, facts = self.run, dict(re.findall(r"(?<!\S)([\w-]{1,40})=(\S{1,80})", found[3])[:8])
        if found[1] == "clusterctl-bench":
            run.tool, run.device = facts.pop("tool", "unknown"), facts.pop("device", "unknown")
        else:
            run.versions[found[1]] = found[2][:80]
        run.versions.update(facts)
        if found[1] == "rccl-tests":
            self._is_rocm()
        built, loaded = facts.get("nccl-headers"), facts.get("nccl-library")
        if built and loaded and built != loaded:
            run.notes[f"the tool was built against NCCL {built} and loaded {loaded}"] = None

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
        rank, host, model = int(found[1]), sys.intern(found[3][:80]), sys.intern(found[5].strip()[:80])
        self.log.add(self.run, Device(rank, host, _busid(found[4] or ""), model or None))
        self.run.ranks = max(self.run.ranks or 0, rank + 1)
        self.rows.hosts.add(host)
        if _ROCM_MODEL.search(model):
            self._is_rocm()
        if (found[2] or "0").strip("0"):
            self.run.notes["the ranks ran as separate groups (NCCL_TESTS_SPLIT): figures are per group"] = (
                None
            )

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

    def _too_slow(self, _: re.Match[str]) -> None:
        self.run.faults["the tool's own check failed: bandwidth is under NCCL_TESTS_MIN_BW"] = None


def _busid(text: str) -> str | None:
    """The full form where the domain is printed. Older builds give only the bus, as 0x07."""
    text = text.lower()[:20]
    return f"{text}.0" if re.fullmatch(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}", text) else text or None


def join_lone(runs: list[Reading]) -> list[Reading]:
    """Processes that each ran alone, at the same time, interleave their output: make one run of them."""
    stretches: list[list[Reading]] = []
    for lone, group in groupby(runs, lambda run: run.footers is not None and (run.ranks or 1) == 1):
        overlapping = False
        for run in group:
            if overlapping:
                stretches[-1].append(run)
            else:
                stretches.append([run])
            overlapping = lone and not run.footers
    joined = []
    for first, *rest in stretches:
        if sum(len(run.devices) for run in (first, *rest)) < 2:
            joined += [first, *rest]
            continue
        for run in rest:
            first.devices += run.devices
            first.rows += run.rows
            first.unread = (first.unread + run.unread)[: len(first.unread) or len(run.unread)]
            first.unread_count += run.unread_count
            first.signs = run.signs | first.signs
            first.notes |= run.notes
            first.faults |= run.faults
            first.versions |= run.versions
            first.collective = first.collective or run.collective
            first.ranks, first.footers = 1, run.footers
        joined.append(first)
    return joined
