"""From what a verb reports to how the step ended on each host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from clusterctl.model.explanation import Explanation
from clusterctl.model.launch import Launch, Outcome
from clusterctl.model.records import HostOutcome
from clusterctl.model.result import Result
from clusterctl.model.units import format_duration
from clusterctl.plan.failure import STALLED, host_outcomes, summary
from clusterctl.plan.verb import Cell, Done, FigureBound
from clusterctl.run.figures import judge, with_outputs

Warn = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Launched:
    """An attempt's last launch."""

    launch: Launch
    outcome: Outcome
    explanation: Explanation | None


def with_hosts(cell: Cell, done: Done, last: Launched | None, warn: Warn) -> Done:
    """With each host's outcome, outputs and figures, all the bounds to judge, and why a launch failed."""
    if done.error_kind == "busy":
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
    shared = [each.figure for each in done.bounds if each.of_median and each.figure in figures]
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
