"""Each host's outputs and figures: reading them, judging them, and summing up repeated runs."""

import re
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from clusterctl.model.hosts import fold
from clusterctl.model.launch import OUTPUT_LIMIT_BYTES, OUTPUT_VARIABLE, RankExit
from clusterctl.model.records import HostOutcome
from clusterctl.model.result import Check
from clusterctl.model.text import decode
from clusterctl.model.units import format_size, parse_number, plural
from clusterctl.plan.failure import summary
from clusterctl.plan.verb import Done, FigureBound

OUTPUT_PREFIX = "CLUSTERCTL_OUT_"
MAX_LISTED_HOSTS = 32  # lines of a summary; the record has every host
_LINE = re.compile(r"(?:export\s+)?([A-Za-z_][\w.-]{0,127})\s*=\s*([^\0]*)", re.ASCII)


def parse_outputs(written: bytes) -> dict[str, str]:
    """`KEY=value` lines, of which the last for a key counts. Raises ValueError."""
    if len(written) > OUTPUT_LIMIT_BYTES:
        raise ValueError(f"${OUTPUT_VARIABLE} is over the size limit of {format_size(OUTPUT_LIMIT_BYTES)}")
    outputs = {}
    for number, line in enumerate(map(str.strip, decode(written).split("\n")), 1):
        if found := _LINE.fullmatch(line):
            outputs[found[1]] = found[2]
        elif line and not line.startswith("#"):
            raise ValueError(f"line {number} of ${OUTPUT_VARIABLE} is not name=value: {line[:80]!r}")
    return outputs


def output_variables(outputs: Mapping[str, str]) -> dict[str, str]:
    """Each key as it was written, and in capitals."""
    named = {OUTPUT_PREFIX + re.sub(r"[.-]", "_", key): value for key, value in outputs.items()}
    return {name.upper(): value for name, value in named.items()} | named


def with_outputs(
    hosts: Sequence[HostOutcome], exits: Sequence[RankExit]
) -> tuple[tuple[HostOutcome, ...], list[str]]:
    """The outcomes with what their ranks wrote, and warnings."""
    by_host = {each.host: each for each in hosts}
    disputed: dict[str, dict[str, None]] = defaultdict(dict)
    for ended in (each for each in exits if each.written and each.host in by_host):
        host = by_host[ended.host]
        try:
            own = parse_outputs(ended.written)
        except ValueError as error:
            by_host[host.host] = (
                replace(host, status="failed", error=str(error)) if host.status == "ok" else host
            )
            continue
        for key in (key for key, value in own.items() if host.outputs.get(key, value) != value):
            disputed[key][host.host] = None
        by_host[host.host] = replace(host, outputs={**own, **host.outputs})
    for name, host in by_host.items():
        numbers = {
            key: number
            for key, value in host.outputs.items()
            if name not in disputed.get(key, ()) and (number := parse_number(value)) is not None
        }
        by_host[name] = replace(host, figures={**numbers, **host.figures}) if numbers else host
    return tuple(by_host.values()), [
        f"{fold(names)}: ranks wrote different values for {key}, so it is not judged; give each its own key"
        for key, names in disputed.items()
    ]


@dataclass(frozen=True, slots=True)
class Judged:
    hosts: tuple[HostOutcome, ...]
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]
    by_host: Mapping[str, Sequence[Check]]  # each host's own checks

    def for_host(self, name: str) -> "Judged":
        own = tuple(each for each in self.hosts if each.host == name)
        return Judged(own, tuple(self.by_host.get(name, ())), self.warnings, {})


def judge(bounds: Sequence[FigureBound], hosts: Sequence[HostOutcome]) -> Judged:
    """Fail each host that misses a bound or lacks its figure. One that failed already is not judged."""
    judged = [each for each in hosts if each.status == "ok"]
    by_host: dict[str, list[Check]] = defaultdict(list)
    worst, warnings = [], []
    for bound in bounds if judged else ():
        values = [each.figures[bound.figure] for each in judged if bound.figure in each.figures]
        alone = bound.of_median and len(values) == 1
        if alone:
            warnings.append(f"{bound.figure} was not compared with the median host: only one host has it")
        median = statistics.median(values or [0])
        checks = {
            each.host: _check(bound, median, each)
            for each in judged
            if not (alone and bound.figure in each.figures)
        }
        for host, check in checks.items():
            by_host[host].append(check)
        if checks:
            worst.append(_worst(bound, checks))
    misses = {
        host: "; ".join(dict.fromkeys(each.message for each in checks if not each.passed))
        for host, checks in by_host.items()
    }
    outcomes = (
        replace(each, status="failed", error=why) if (why := misses.get(each.host)) else each
        for each in hosts
    )
    return Judged(tuple(outcomes), tuple(worst), tuple(warnings), by_host)


def _check(bound: FigureBound, median: float, host: HostOutcome) -> Check:
    if (value := host.figures.get(bound.figure)) is None:
        return Check(bound.figure, False, _lacking(bound.figure, host))
    limit, wanted = bound.limit, str(bound)
    if bound.of_median:
        limit = median + abs(median) * (bound.limit - 100) / 100
        wanted += f", which is {_shown(limit, bound.unit)}"
    margin = value - limit if bound.side == "min" else limit - value
    passed = margin >= -abs(limit) * 1e-12  # a figure equal to its limit passes, whatever rounding did
    return Check(
        bound.figure, passed, f"{bound.figure}: {_shown(value, bound.unit)} (must be {wanted})", value=value
    )


def _worst(bound: FigureBound, checks: Mapping[str, Check]) -> Check:
    sign = 1 if bound.side == "min" else -1
    host = min(checks, key=lambda name: (checks[name].passed, sign * (checks[name].value or 0)))
    among = f", the worst of {len(checks)} hosts" if len(checks) > 1 else ""
    return replace(checks[host], message=f"{checks[host].message} on {host}{among}")


def _lacking(figure: str, host: HostOutcome) -> str:
    if figure not in host.outputs:
        known = ", ".join([*{**host.outputs, **host.figures}][:8])
        return f"{figure} was not written to ${OUTPUT_VARIABLE}" + (
            f" (the step gave {known})" if known else ""
        )
    if parse_number(host.outputs[figure]) is None:
        return f"{figure} is '{host.outputs[figure][:80]}', which is not a plain number"
    return f"its ranks wrote different values for {figure}"


def _shown(value: float, unit: str = "") -> str:
    return (f"{value:.0f} {unit}" if abs(value) >= 1e5 else f"{value:.5g} {unit}").rstrip()


@dataclass
class _HostRuns:
    last: HostOutcome
    first_failure: HostOutcome | None = None
    statuses: Counter[str] = field(default_factory=Counter)
    figures: dict[str, "array[float]"] = field(default_factory=dict)


class Repeats:
    """Each host's runs under `repeat_for`."""

    def __init__(self) -> None:
        self._hosts: dict[str, _HostRuns] = {}

    def add(self, hosts: Sequence[HostOutcome], duration_s: float) -> None:
        for each in hosts:
            runs = self._hosts.setdefault(each.host, _HostRuns(each))
            runs.last = each
            runs.statuses[each.status] += 1
            if each.status == "failed":
                runs.first_failure = runs.first_failure or each
            timed = {"duration_s": duration_s} if each.status == "ok" else {}
            for name, value in {**timed, **each.figures}.items():
                runs.figures.setdefault(name, array("d")).append(value)

    def outcomes(self) -> tuple[HostOutcome, ...]:
        return tuple(map(_summed, self._hosts.values()))

    def summed(self, run: Done) -> Done:
        """`run` with each host's sum of all runs."""
        hosts = self.outcomes() or run.outcomes
        blamed = not run.error_kind and any(each.status == "failed" for each in hosts)
        return replace(run, outcomes=hosts, error=summary(hosts) if blamed else run.error)

    def lines(self) -> Iterator[str]:
        hosts = sorted(self.outcomes(), key=lambda each: -each.failures)
        for each in hosts[:MAX_LISTED_HOSTS]:
            figures = (
                f"; {name}: minimum {_shown(each.minimum[name])}, median {_shown(median)}"
                for name, median in sorted(each.figures.items(), key=lambda item: item[0] == "duration_s")
            )
            yield f"{each.host}: {plural(each.runs, 'run')}, {each.failures} failed{''.join(figures)}"
        if rest := hosts[MAX_LISTED_HOSTS:]:
            yield f"{fold(each.host for each in rest)}: see --json"


def _summed(runs: _HostRuns) -> HostOutcome:
    count, failures = runs.statuses.total(), runs.statuses["failed"]
    outcome = replace(
        runs.last,
        figures={name: statistics.median(values) for name, values in runs.figures.items()},
        minimum={name: min(values) for name, values in runs.figures.items()},
        runs=count,
        failures=failures,
    )
    if runs.first_failure:
        return replace(
            outcome,
            status="failed",
            error=f"{failures} of {plural(count, 'run')} failed, first with: {runs.first_failure.error}",
        )
    return outcome
