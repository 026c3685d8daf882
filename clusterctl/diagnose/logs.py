"""A folder of benchmark logs as samples. What a log measured is read from the log, not from its name."""

import hashlib
import math
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from clusterctl.bench.logs import parse_log
from clusterctl.diagnose.judge import assess
from clusterctl.diagnose.levels import THRESHOLD, Sample, Side, sample_of, sides_in
from clusterctl.diagnose.results import store_diagnosis
from clusterctl.diagnose.switches import groups_in, with_fabric
from clusterctl.diagnose.words import listed, named
from clusterctl.model.errors import InputError
from clusterctl.model.records import Diagnosis, RunRecord
from clusterctl.model.result import Result
from clusterctl.model.units import plural

MAX_FILES = 100_000
_NEARLY_ALL = 0.8  # a sweep with this share of all pairs was probably meant to have the rest


def judge_folder(folder: Path, threshold: float = THRESHOLD, fabric_file: Path | None = None) -> Diagnosis:
    sweep = _Sweep(folder)
    for path in _files(folder):
        sweep.read(path)
    sweep.place_the_nameless()
    if not sweep.samples:
        raise InputError(
            "no log here holds a run over two hosts" + "".join(f"; {note}" for note in sweep.notes()),
            where=str(folder),
            hint="give nccl-tests or rccl-tests output with its 'Using devices' lines, a pair of hosts a run",
        )
    hosts, fabric = sorted({host for sample in sweep.samples for host in sample.pair}), None
    if fabric_file:
        from clusterctl.fabric.sources import read_fabric

        fabric = read_fabric(fabric_file).as_named_by(hosts, {})
    found = assess(sweep.samples, hosts, threshold, groups_in(fabric, hosts)).found
    return with_fabric(replace(found, notes=(*found.notes, *sweep.notes())), fabric, hosts)


def _files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read the folder of logs: {error.strerror}", where=error.filename)

    paths, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # is_file leaves out pipes, which would never end.
        paths += [path for name in sorted(names) if name[0] != "." and (path := Path(parent, name)).is_file()]
        if len(paths) > MAX_FILES:
            raise InputError(f"the folder passes the limit of {MAX_FILES} files", where=str(folder))
    return paths


class _Sweep:
    def __init__(self, folder: Path) -> None:
        self.samples: list[Sample] = []
        self._folder = folder
        self._seen: set[Hashable] = set()
        self._nameless: list[tuple[str, Result | str]] = []  # a failed run, or why the file is no log
        self._remarks: dict[str, dict[str, None]] = defaultdict(dict)

    def notes(self) -> Iterator[str]:
        for remark, names in self._remarks.items():
            yield f"{plural(len(names), 'file')} {remark}: {listed(names)}"
        measured = {sample.pair for sample in self.samples}
        hosts = sorted({host for pair in measured for host in pair})
        if _NEARLY_ALL * math.comb(len(hosts), 2) <= len(measured) < math.comb(len(hosts), 2):
            missing = (named(pair) for pair in combinations(hosts, 2) if pair not in measured)
            yield f"nearly every pair has a log, but not {listed(missing)}"

    def read(self, path: Path) -> None:
        name = str(path.relative_to(self._folder))
        try:
            results = parse_log(path)
        except InputError as error:
            self._nameless.append((name, error.message))
            return
        placed = [(result, sides_in(result)) for result in results]
        pairs = {frozenset(sides) for _, sides in placed if len(sides) == 2}
        for index, (result, sides) in enumerate(placed):
            died_early = result.verdict == "invalid" and len(sides) < 2 and not result.rows
            if died_early and len(pairs) == 1:  # an earlier run of the same job named them
                sides = sorted(Side(side.host) for side in next(iter(pairs)))
            if len(sides) == 2:
                sample = sample_of(result, (sides[0], sides[1]), name)
                self._add(replace(sample, like=(sample.like, _hardware(result, index))), path, index)
            elif died_early:
                self._nameless.append((name, result))
            else:
                why = "that are not over two hosts" if sides else "that name no hosts"
                self._remarks[f"with runs {why}, left out"][name] = None

    def place_the_nameless(self) -> None:
        """The last resort: a job that died before it named its hosts leaves them in its file's name alone."""
        measured = {sample.pair for sample in self.samples}
        hosts = {host for pair in measured for host in pair}
        suffixes = {Path(sample.source).suffix for sample in self.samples}
        for name, found in self._nameless:
            pair = _hosts_in(Path(name).name, hosts) or _hosts_in(name, hosts)
            if isinstance(found, str):  # such as an empty log, which looks just like a job's empty stderr
                reason, counts = found, pair not in measured and Path(name).suffix in suffixes
            else:
                reason, counts = found.reasons[-1], True
            if len(pair) == 2 and counts:
                self._add(
                    Sample((Side(pair[0]), Side(pair[1])), name, failure=reason), self._folder / name, 0
                )
                self._remarks["that died before naming hosts, so these were taken from the file name"][
                    name
                ] = None
            else:
                why = found if isinstance(found, str) else "it failed before naming its hosts"
                self._remarks[f"left out ({why})"][name] = None

    def _add(self, sample: Sample, path: Path, index: int) -> None:
        """A copy of a log is no second sample. Failures have no figures to tell them apart by."""
        content = tuple(sample.curve.items()) if sample.failure is None else (_digest(path), index)
        if (key := (frozenset(sample.sides), sample.like, content)) in self._seen:
            self._remarks["with copies of other runs, counted once"][sample.source] = None
        else:
            self._seen.add(key)
            self.samples.append(sample)


def _hardware(result: Result, index: int) -> Hashable:
    """Each side's count of each GPU model. An older log does not name its collective, which then shows
    only in its bus bandwidth's factor and in its place in the file."""
    ranks = Counter((device.host, device.model or "") for device in result.devices)
    models = tuple(sorted((model, count) for (_, model), count in ranks.items()))
    peak = result.peak
    if result.collective != "unknown" or not (peak and peak.busbw and peak.algbw):
        return models
    return models, index, round(2 * peak.busbw / peak.algbw)


def _hosts_in(name: str, hosts: Collection[str]) -> tuple[str, ...]:
    """The two hosts in a file's name, or none. No log knows a host on which every job died at its start,
    so failing two known ones, a name will do that differs from a known one in its numbers alone."""
    known = [re.escape(host) for host in sorted(hosts, key=len, reverse=True)]
    alike = dict.fromkeys(re.sub(r"\d+", r"\\d+", host) for host in known if re.search("[A-Za-z]", host))
    for patterns in filter(None, (known, list(alike))):
        found = set(re.findall(rf"(?<![A-Za-z0-9])(?:{'|'.join(patterns)})(?![A-Za-z0-9])", name))
        if len(found) == 2:
            return tuple(sorted(found))
    return ()


def _digest(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return os.fsencode(path)


def diagnose_logs(folder: Path, threshold: float, fabric_file: Path | None = None) -> RunRecord:
    """The run is named after the folder, so that a later sweep there replaces this one in the metrics."""
    started_at = time.time()
    found = judge_folder(folder, threshold, fabric_file)
    return store_diagnosis(folder.resolve().name or "logs", found, started_at)
