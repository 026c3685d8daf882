"""Two runs step by step: how the figures changed, and what else did."""

from collections.abc import Sequence
from dataclasses import dataclass

from clusterctl.bench.compare import Change, compare, unlike
from clusterctl.export.differences import Difference, run_differences, step_differences
from clusterctl.export.names import step_label
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.store import Baseline

ONE_SAMPLE = "one sample cannot tell a change from noise, so the noise is assumed; `repeat` measures it"


@dataclass(frozen=True, slots=True)
class StepComparison:
    before_run: str
    before: StepRecord
    after: StepRecord
    changes: list[Change]
    cautions: list[str]
    differences: list[Difference]


@dataclass(frozen=True, slots=True)
class Comparison:
    steps: list[StepComparison]
    differences: list[Difference]  # of the runs and their hosts
    only_before: list[StepRecord]
    only_after: list[StepRecord]


def compare_runs(before: RunRecord, after: RunRecord) -> Comparison:
    """Steps pair up by name and matrix values. Two lone benchmarks pair up whatever they are called."""
    by_hosts = "diagnose" in (before.kind, after.kind)  # it runs one step on many sets of hosts
    old, new = (
        {
            (step_label(step), step.hosts if by_hosts else ()): step
            for step in run.steps
            if step.parent is None
        }
        for run in (before, after)
    )
    pairs = [(key, key) for key in new if key in old]
    measured = [[key for key, step in steps.items() if step.result] for steps in (old, new)]
    if [len(keys) for keys in measured] == [1, 1] and measured[0][0] not in new and measured[1][0] not in old:
        pairs.append((measured[0][0], measured[1][0]))
    steps = [compare_steps(before.id, old.pop(first), after.id, new.pop(second)) for first, second in pairs]
    return Comparison(steps, run_differences(before, after), list(old.values()), list(new.values()))


def compare_steps(before_run: str, before: StepRecord, after_run: str, after: StepRecord) -> StepComparison:
    changes: list[Change] = []
    cautions = [
        f"{side}: {reason}"
        for side, step in (("before", before), ("after", after))
        if (reason := _doubt(step))
    ]
    if before.result and after.result and is_trusted(before) and is_trusted(after):
        changes = compare(before.result, after.result)
        if other := unlike(before.result, after.result):
            cautions.append(f"they did not measure the same thing ({'; '.join(other)})")
        if all(each.change is None for each in changes):
            cautions.append("they have no message size and data type in common")
        elif any(each.change is not None and not each.noise_measured for each in changes):
            cautions.append(ONE_SAMPLE)
    if bool(before.ranks) != bool(after.ranks):
        cautions.append("one of them recorded no ranks, so environment and bindings are not compared")
    differences = step_differences((before_run, before), (after_run, after))
    return StepComparison(before_run, before, after, changes, cautions, differences)


def baseline_for(step: StepRecord, baselines: Sequence[Baseline]) -> Baseline | None:
    same = (each for each in baselines if (each.step.name, each.step.matrix) == (step.name, step.matrix))
    return next(same, None) if step.verb == "bench" else None


def is_trusted(step: StepRecord) -> bool:
    """Whether its figures may be shown as measurements."""
    return step.result is not None and step.result.verdict != "invalid" and step.status != "running"


def judgement(change: Change) -> str:
    if change.before is None or change.after is None:
        return "only after" if change.before is None else "only before"
    if change.change is None:
        return "cannot tell"
    if not change.exceeds_noise:
        return "within noise" if change.noise_measured else "cannot tell"
    return ("" if change.noise_measured else "perhaps ") + ("faster" if change.change > 0 else "slower")


def _doubt(step: StepRecord) -> str | None:
    if step.status == "running":
        return "it is still running"
    if step.result is None:
        return "it measured nothing" if step.verb == "bench" else None
    if step.result.verdict == "valid":
        return None
    outcome = "unchecked" if is_trusted(step) else "invalid, so no figure is compared"
    return f"the result is {outcome} ({'; '.join(step.result.reasons)})"
