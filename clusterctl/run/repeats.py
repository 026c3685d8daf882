"""`repeat_for`: the sum of a step's runs on each host."""

import statistics
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from clusterctl.model.hosts import fold
from clusterctl.model.records import HostOutcome, StepRecord
from clusterctl.model.units import plural
from clusterctl.plan.failure import summary
from clusterctl.plan.verb import Done
from clusterctl.run.outcomes import DURATION, shown

MAX_FAILURES_IN_A_ROW = 10  # of every host, after which there is nothing more to learn
MAX_LINES = 32  # of a summary; the record has every host


T = TypeVar("T", Done, StepRecord)


@dataclass
class _HostRuns:
    last: HostOutcome
    count: int = 0
    failures: int = 0
    first_failure: HostOutcome | None = None
    unblamed: HostOutcome | None = None  # from the first run that failed with no host to blame
    figures: dict[str, "array[float]"] = field(default_factory=dict)


class Repeats:
    def __init__(self) -> None:
        self._hosts: dict[str, _HostRuns] = {}
        self._count = self._unblamed = 0

    def add(self, run: Done | StepRecord, hosts: Sequence[str]) -> None:
        if run.status == "skipped" or run.error_kind in ("busy", "interrupted"):
            return
        unblamed = run.status == "failed" and all(each.status != "failed" for each in run.outcomes)
        self._count += 1
        self._unblamed += unblamed
        why = (run.error or "").partition("\n")[0]
        for each in run.outcomes or [HostOutcome(host, "stopped", why) for host in hosts]:
            runs = self._hosts.setdefault(each.host, _HostRuns(each))
            runs.last = each
            runs.count += 1
            if each.status == "failed":
                runs.failures += 1
                runs.first_failure = runs.first_failure or each
            elif unblamed and each.status == "stopped":
                runs.unblamed = runs.unblamed or each
            for name, value in each.figures.items():
                runs.figures.setdefault(name, array("d")).append(value)

    def outcomes(self) -> tuple[HostOutcome, ...]:
        return tuple(map(_summed, self._hosts.values()))

    def summed(self, run: Done) -> Done:
        """`run` with each host's sum of all runs."""
        hosts = self.outcomes() or run.outcomes
        blamed = not run.error_kind and any(each.status == "failed" for each in hosts)
        return replace(run, outcomes=hosts, error=summary(hosts) if blamed else run.error)

    def lines(self) -> Iterator[str]:
        alike: dict[str, list[str]] = defaultdict(list)
        for each in sorted(self.outcomes(), key=lambda each: -each.failures):
            figures = (
                f"; {name}: minimum {shown(each.minimum[name])}, median {shown(median)}"
                for name, median in sorted(each.figures.items(), key=lambda item: item[0] == DURATION)
            )
            alike[f"{plural(each.runs, 'run')}, {each.failures} failed{''.join(figures)}"].append(each.host)
        for text, hosts in list(alike.items())[:MAX_LINES]:
            yield f"{fold(hosts)}: {text}"
        if rest := [host for hosts in list(alike.values())[MAX_LINES:] for host in hosts]:
            yield f"{fold(rest)}: see --json"
        if self._unblamed:
            runs = plural(self._count, "run")
            yield f"{fold(self._hosts)}: {self._unblamed} of {runs} failed with no one host to blame"


def timed(run: T, duration_s: float, early_s: Mapping[str, float]) -> T:
    """With the time of each host that passed. `early_s` is how much sooner than the run it was done."""
    hosts = (
        replace(each, figures={DURATION: max(0, duration_s - early_s.get(each.host, 0)), **each.figures})
        if each.status == "ok"
        else each
        for each in run.outcomes
    )
    return replace(run, outcomes=tuple(hosts))


def _summed(runs: _HostRuns) -> HostOutcome:
    outcome = replace(
        runs.last,
        figures={name: statistics.median(values) for name, values in runs.figures.items()},
        minimum={name: min(values) for name, values in runs.figures.items()},
        runs=runs.count,
        failures=runs.failures,
    )
    if first := runs.first_failure:
        error = f"{runs.failures} of {plural(runs.count, 'run')} failed, first with: {first.error}"
        return replace(outcome, status="failed", error=error)
    return replace(outcome, status="stopped", error=runs.unblamed.error) if runs.unblamed else outcome
