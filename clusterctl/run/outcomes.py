"""How a step ended on each host: its outputs, and the limits on them."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from clusterctl.model.explanation import Explanation
from clusterctl.model.hosts import fold
from clusterctl.model.launch import OUTPUT_LIMIT_BYTES, OUTPUT_VARIABLE, Launch, Outcome, RankExit
from clusterctl.model.records import HostOutcome
from clusterctl.model.result import Check, Result
from clusterctl.model.secrets import MIN_SOUGHT_LENGTH, looks_secret
from clusterctl.model.text import decode
from clusterctl.model.units import format_duration, format_size, parse_number
from clusterctl.plan.failure import STALLED, host_outcomes, summary
from clusterctl.plan.verb import Cell, Done, FigureBound

OUTPUT_PREFIX = "CLUSTERCTL_OUT_"
DURATION = "duration_s"  # the figure that `repeat_for` adds
_LINE = re.compile(r"(?:export\s+)?([A-Za-z_][\w.-]{0,127})\s*=\s*([^\0]*)", re.ASCII)


Warn = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Launched:
    """An attempt's last launch."""

    launch: Launch
    outcome: Outcome
    explanation: Explanation | None

    @property
    def early_s(self) -> dict[str, float]:
        """How long before the last host each one was done. The hosts of a job of ranks share its time."""
        ended_at = {} if self.launch.launcher else self.outcome.ended_at
        last = max(filter(math.isfinite, ended_at.values()), default=0)
        return {host: max(0, last - at) for host, at in ended_at.items()}


def with_hosts(cell: Cell, done: Done, last: Launched | None, warn: Warn) -> Done:
    """With each host's outcome, outputs and figures, all the bounds to judge, and why a launch failed."""
    if done.error_kind == "busy" or done.status == "skipped":
        return done
    if last and done.status == "failed" and not last.outcome.ok:
        done = _explained(done, last, cell.stall_s)
    hosts = done.outcomes or _hosts(cell, done, last)
    if last:
        hosts, warnings = with_outputs(hosts, last.outcome.exits)
        for warning in warnings:
            warn(warning)
    figures = {**(_figures(done.result) if cell.repeat_for_s or cell.expect else {}), **done.figures}
    if figures:
        hosts = tuple(replace(each, figures={**figures, **each.figures}) for each in hosts)
    done = replace(done, outcomes=hosts, bounds=(*done.bounds, *cell.expect))
    timed = [DURATION] if cell.repeat_for_s and not (last and last.early_s) else []
    shared = [each.figure for each in done.bounds if each.of_median and each.figure in (*figures, *timed)]
    if shared and len(cell.hosts) > 1 and done.status != "failed":
        error = f"{shared[0]} is one figure for all hosts, so there is no median host; add `each_host: true`"
        return replace(done, status="failed", error=error, outcomes=())
    return _failing(done) if done.status != "failed" else done


def judged(done: Done, bounds: Sequence[FigureBound], warn: Warn) -> Done:
    if not bounds:
        return done
    verdict = judge(bounds, done.outcomes)
    for warning in verdict.warnings:
        warn(warning)
    changed = replace(done, outcomes=verdict.hosts, checks=(*done.checks, *verdict.checks))
    return changed if verdict.hosts == done.outcomes else _failing(changed)


def as_one_run(done: Done) -> Done:
    """One of many runs. The median host is known only after the last, but a missing figure fails this one."""
    needed = [each.figure for each in done.bounds if each.of_median and each.figure != DURATION]
    hosts = tuple(
        replace(each, status="failed", error=_lacking(missing[0], each))
        if each.status == "ok" and (missing := [name for name in needed if name not in each.figures])
        else each
        for each in done.outcomes
    )
    return done if hosts == done.outcomes else _failing(replace(done, outcomes=hosts))


def _failing(done: Done) -> Done:
    """Failed, if one of its hosts has."""
    if all(each.status != "failed" for each in done.outcomes):
        return done
    return replace(done, status="failed", error=summary(done.outcomes))


def _hosts(cell: Cell, done: Done, last: Launched | None) -> tuple[HostOutcome, ...]:
    """None where a step of several hosts failed as a whole."""
    if done.status != "failed":
        return tuple(HostOutcome(host, "ok") for host in cell.hosts)
    hosts = host_outcomes(last.launch, last.outcome) if last and not last.outcome.ok else ()
    if done.error_kind == "interrupted":
        return hosts
    if len(cell.hosts) == 1 and all(each.status != "failed" for each in hosts):
        return (HostOutcome(cell.hosts[0], "failed", (done.error or "failed").partition("\n")[0]),)
    hung = done.explanation.culprits if done.explanation and done.error_kind else ()
    evidence = {each.host: f"rank {each.rank} {each.evidence}" for each in reversed(hung)}
    return tuple(
        HostOutcome(each.host, "failed", evidence[each.host]) if each.host in evidence else each
        for each in hosts
    )


def _explained(done: Done, last: Launched, stall_s: float | None) -> Done:
    found = last.explanation
    idle = found and found.state == "unknown" and last.outcome.stopped == "timeout"  # it adds nothing
    causes = found.causes if found and not idle else ()
    said = (done.error or "").replace(STALLED, f"{STALLED} for {format_duration(stall_s or 0)}")
    own_causes = done.result is not None and not last.outcome.stopped  # a benchmark reads its own log
    error = "\n".join([said, *(each for each in causes if each not in said and not own_causes)])
    return replace(
        done, error=error, error_kind=done.error_kind or last.outcome.stopped, explanation=last.explanation
    )


def _figures(result: Result | None) -> dict[str, float]:
    """A benchmark's bus bandwidth at its largest size."""
    rows = [row for row in result.figures if row.busbw is not None] if result else []
    largest = max(rows, key=lambda row: (row.size_bytes, -(row.busbw or 0)), default=None)
    return {"busbw": largest.busbw or 0} if largest else {}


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
            if name not in disputed.get(key, ())
            and not _is_password(key, value)
            and (number := parse_number(value)) is not None
        }
        by_host[name] = replace(host, figures={**numbers, **host.figures}) if numbers else host
    return tuple(by_host.values()), [
        f"{fold(names)}: ranks wrote different values for {key}, so it is not judged; give each its own key"
        for key, names in disputed.items()
    ]


def _is_password(key: str, value: str) -> bool:
    """Figures are stored and exported in the clear, so a password of digits must not become one."""
    return looks_secret(key) and value.isdecimal() and len(value) >= MIN_SOUGHT_LENGTH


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
        if bound.of_median and bound.side == "min" and len(values) > 1 and not median:
            warnings.append(f"{bound.figure} is 0 on the median host, so comparing with it shows nothing")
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
        wanted += f", which is {shown(limit, bound.unit)}"
    margin = value - limit if bound.side == "min" else limit - value
    passed = margin >= -abs(limit) * 1e-12  # a figure equal to its limit passes, whatever rounding did
    return Check(
        bound.figure, passed, f"{bound.figure}: {shown(value, bound.unit)} (must be {wanted})", value=value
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
    if _is_password(figure, host.outputs[figure]):
        return f"{figure} looks like a secret, so it is not judged; give it another name"
    if parse_number(host.outputs[figure]) is None:
        return f"{figure} is '{host.outputs[figure][:80]}', which is not a plain number"
    return f"its ranks wrote different values for {figure}"


def shown(value: float, unit: str = "") -> str:
    return (f"{value:.0f} {unit}" if abs(value) >= 1e5 else f"{value:.5g} {unit}").rstrip()
