"""The `signoff` step: a verdict for each host, from the steps before it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clusterctl.checks import engine, health
from clusterctl.model.health import Evidence, HostHealth, HostSignoff
from clusterctl.model.hosts import fold
from clusterctl.model.launch import Rank
from clusterctl.model.records import HostOutcome, StepRecord
from clusterctl.model.result import Result
from clusterctl.model.units import format_size, plural
from clusterctl.plan.verb import Done, Runner, Scope, Verb
from clusterctl.playbook.fields import Spec
from clusterctl.playbook.nodes import Node

_STOPPED = ("an earlier step failed", "interrupted")  # why the runner skips a step
_LEFT_OUT = "its hosts failed earlier"  # such a step names no hosts, and concerns none of those that are left


class SignoffSpec(Spec):
    """Pass or fail each host. It has no keys."""


@dataclass(frozen=True, slots=True)
class SignoffAction:
    hosts: tuple[str, ...]
    ranks: Sequence[Rank] = ()

    def describe(self) -> Mapping[str, Any]:
        return {}

    def execute(self, runner: Runner) -> Done:
        sheet = sign_off(self.hosts, runner.records)
        outcomes = tuple(
            HostOutcome(each.host, "ok")
            if each.verdict == "pass"
            else HostOutcome(each.host, "failed", _why(each))
            for each in sheet
        )
        if any(each.verdict != "pass" for each in sheet):
            return Done("failed", "\n".join(summary(sheet)), outcomes=outcomes, signoff=sheet)
        for line in summary(sheet):
            runner.say(line)
        return Done("ok", outcomes=outcomes, signoff=sheet)


def sign_off(hosts: Sequence[str], records: Sequence[StepRecord]) -> tuple[HostSignoff, ...]:
    steps = [each for each in records if each.parent is None and each.verb != "signoff"]
    evidence: dict[str, list[Evidence]] = {host: [] for host in hosts}
    undecided = set()
    for step in (each for each in steps if not (each.error or "").startswith(_LEFT_OUT)):
        outcomes = {each.host: each for each in step.outcomes}
        for host in (host for host in step.hosts or hosts if host in evidence):
            evidence[host] += _evidence(step, host, outcomes)
            if host in step.dropped:
                evidence[host].append(Evidence("later steps", "not run", f"left out after {step.name}"))
            if step.status == "failed" and (host not in outcomes or outcomes[host].status != "ok"):
                undecided.add(host)
    stopped_early = any(step.error_kind == "interrupted" or step.error in _STOPPED for step in steps)
    sheet = []
    for host, own in evidence.items():
        statuses = {each.status for each in own}
        unsure = host in undecided or stopped_early or "pass" not in statuses
        verdict: Any = "fail" if "fail" in statuses else "incomplete" if unsure else "pass"
        sheet.append(HostSignoff(host, verdict, tuple(dict.fromkeys(own))))
    return tuple(sheet)


def _evidence(step: StepRecord, host: str, outcomes: Mapping[str, HostOutcome]) -> Iterator[Evidence]:
    outcome, reason = outcomes.get(host), (step.error or "").partition("\n")[0]
    blamed = any(each.status == "failed" for each in outcomes.values())
    suspects = step.diagnosis.suspects if step.diagnosis and step.status == "failed" else ()
    network = [each for each in suspects if each.kind in ("link", "switch") and each.serious]
    blamed |= any(each.confirmed for each in network)
    if step.status == "skipped" or step.error_kind in ("busy", "interrupted"):
        yield Evidence(step.name, "not run", reason.removesuffix(f" on {host}") or "skipped")
    elif outcome and outcome.status == "failed":
        yield Evidence(step.name, "fail", outcome.error or reason)
    elif cause := next((each for each in network if host in each.hosts), None):
        yield Evidence(step.name, "fail", cause.reason)
    elif step.status == "failed" and not blamed:
        yield Evidence(step.name, "fail", reason)
    elif step.status == "failed" and (not outcome or outcome.status == "stopped"):
        yield Evidence(
            step.name, "not judged", (outcome and outcome.error) or "the job failed on another host"
        )
    elif step.health:
        yield from _of_health(step.name, next(each for each in step.health if each.host == host))
    elif step.diagnosis:
        yield _of_pairs(step, host)
    elif step.result:
        yield from _of_benchmark(step, step.result)
    elif step.verb == "burn":
        yield _of_burn(step, host)
    elif step.verb != "inventory":
        figures = outcome.figures.items() if outcome else ()
        yield Evidence(step.name, "pass", ", ".join(f"{name} {value:.4g}" for name, value in figures) or "ok")


def _of_health(name: str, found: HostHealth) -> Iterator[Evidence]:
    made = sum(each.status in ("ok", "warning") for each in found.checked)
    warnings = [f"warning: {engine.describe(each)}" for each in found.findings]
    yield Evidence(name, "pass", "; ".join((f"no fault in {plural(made, 'check')}", *warnings, *found.notes)))
    for why, checks in health.unread_by_reason(found).items():
        yield Evidence(name, "not judged", f"{', '.join(checks)}: {why}")


def _of_pairs(step: StepRecord, host: str) -> Evidence:
    assert step.diagnosis
    healthy = set(step.diagnosis.healthy)
    figures = [
        each.busbw
        for each in step.diagnosis.pairs
        if host in each.hosts and each.busbw and healthy.issuperset(each.hosts)
    ]
    if len({each.hosts for each in step.diagnosis.pairs}) < 2:
        return Evidence(step.name, "not judged", "speed, as there is no other pair to compare with")
    if not figures:
        return Evidence(step.name, "not judged", "the pairs did not tell whether it is slow")
    return Evidence(step.name, "pass", f"{_span(figures)} GB/s in {plural(len(figures), 'pair')}")


def _of_burn(step: StepRecord, host: str) -> Evidence:
    devices = [each for each in step.details["devices"] if each["host"] == host]
    rates, heat = ([each[name] for each in devices if each[name]] for name in ("tflops", "max_temperature_c"))
    parts = [
        f"{_span(rates)} TFLOP/s",
        f"none of {sum(each['products'] for each in devices)} products wrong",
        *([f"up to {max(heat):.0f} C"] if heat else []),
    ]
    return Evidence(step.name, "pass", "; ".join(parts))


def _span(figures: Sequence[float]) -> str:
    return " to ".join(
        dict.fromkeys(f"{each:.3g}" for each in (min(figures, default=0), max(figures, default=0)))
    )


def _of_benchmark(step: StepRecord, result: Result) -> Iterator[Evidence]:
    speed = [each.message for each in step.checks if each.metric != "wrong"]
    data = "no wrong values" if result.verdict == "valid" else "values not checked"
    peak = result.peak
    figure = f"{peak.busbw:.3g} GB/s at {format_size(peak.size_bytes)}" if peak and peak.busbw else ""
    where = "in host memory, not on accelerators" if result.device == "cpu" else ""
    yield Evidence(step.name, "pass", "; ".join(filter(None, (*(speed or [figure]), where, data))))
    if not speed:
        yield Evidence(step.name, "not judged", f"speed: {result.withheld or 'it has no threshold'}")
    elif all("median host" in each for each in speed):
        yield Evidence(step.name, "not judged", "speed, except against the other hosts: it has no threshold")


def _why(host: HostSignoff) -> str:
    wanted = ("fail",) if host.verdict == "fail" else ("not run", "not judged")
    return next(
        (f"{each.step}: {each.text}" for each in host.evidence if each.status in wanted), "no step ran"
    )


def summary(sheet: Sequence[HostSignoff]) -> Iterator[str]:
    """What was left open comes first, so that the last line names the hosts that failed."""
    gaps, failures = defaultdict(list), defaultdict(list)
    verdicts: dict[str, list[str]] = defaultdict(list)
    for host in sheet:
        verdicts[host.verdict].append(host.host)
        for each in host.evidence:
            if each.status == "fail":
                failures[f"{each.step}: {each.text}"].append(host.host)
            elif each.status != "pass" and host.verdict != "fail":
                gaps[each.status, each.step, each.text].append(host.host)
    yield f"{len(verdicts['pass'])} of {plural(len(sheet), 'host')} passed" + (
        f": {fold(verdicts['pass'])}" if verdicts["pass"] else ""
    )
    for (status, step, text), hosts in gaps.items():
        yield f"{'Could not run' if status == 'not run' else 'Not judged'} on {fold(hosts)}: {step}: {text}"
    yield from (f"{fold(hosts)}: {text}" for text, hosts in failures.items())
    for verdict, words in (("incomplete", "Not fully tested"), ("fail", "FAILED")):
        if verdicts[verdict]:
            yield f"{words}: {fold(verdicts[verdict])}"


def _lower(node: Node, scope: Scope) -> SignoffAction:
    scope.read(node, SignoffSpec)
    return SignoffAction(tuple(host.name for host in scope.hosts))


VERB = Verb(SignoffSpec, _lower, "Pass or fail each host by the steps before, and say what was not judged.")
