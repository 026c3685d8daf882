"""Two runs step by step: how the figures changed, and what else did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from statistics import median

from clusterctl.bench.compare import Change, compare, unlike
from clusterctl.export.differences import RunDifference, run_differences, step_differences
from clusterctl.export.documents import Document, fields
from clusterctl.export.history import named_baselines, only_steps
from clusterctl.export.names import step_label
from clusterctl.model.errors import InputError
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.store import Baseline, Store

ONE_SAMPLE = "one sample cannot tell a change from noise, so the noise is a guess; add `repeat` to measure it"


@dataclass(frozen=True, slots=True)
class OutputChange:
    """A number that a step wrote to $CLUSTERCTL_OUTPUT. Whether more is better is not known."""

    name: str
    host: str | None  # None: the runs have no host in common, and these are their medians
    before: float | None
    after: float | None
    change: float | None  # as a fraction of `before`


@dataclass(frozen=True, slots=True)
class StepComparison:
    before_run: str
    before: StepRecord
    after: StepRecord
    changes: list[Change]
    cautions: list[str]
    differences: list[RunDifference]
    outputs: list[OutputChange]


@dataclass(frozen=True, slots=True)
class Comparison:
    befores: list[RunRecord]  # several when baselines come from several runs
    after: RunRecord
    steps: list[StepComparison]
    differences: list[RunDifference]  # of the runs and their hosts
    only_before: list[StepRecord]
    only_after: list[StepRecord]


def compare_stored(store: Store, refs: Sequence[str], baseline: str | None, step: str | None) -> Comparison:
    """`refs` is BEFORE and AFTER, and the rest has defaults. With a baseline it is AFTER alone."""
    if baseline is not None:
        after = store.get(refs[0] if refs else "last")
        found = _with_baselines(store, after, baseline)
    else:
        found = compare_runs(*_pair(store, refs))
    if step is None:
        return found
    named = only_steps(found.after, step).steps
    steps = [each for each in found.steps if each.after in named]
    return replace(found, steps=steps, only_before=[], only_after=[s for s in found.only_after if s in named])


def _pair(store: Store, refs: Sequence[str]) -> tuple[RunRecord, RunRecord]:
    if not refs:
        after = store.get("last")
        newest = store.runs(name=after.name, kind=after.kind, limit=2)
        if len(newest) < 2:
            raise InputError(
                f"'{after.name}' has run only once", hint="name two runs; `runs list` shows them"
            )
        return store.get(newest[1].id), after
    before = store.get(refs[0])
    after = store.get(refs[1] if refs[1:] else f"{before.name}@last" if "@" in refs[0] else "last")
    if before.id == after.id:
        raise InputError(f"both runs are {after.id}", hint="name two, as in `runs compare last~1 last`")
    return before, after


def _with_baselines(store: Store, run: RunRecord, name: str) -> Comparison:
    saved = named_baselines(store, run, name)
    pairs = [(baseline_for(step, saved), step) for step in run.steps if step.verb == "bench"]
    steps = [compare_steps(old.run_id, old.step, run.id, step) for old, step in pairs if old]
    befores = [store.get(run_id) for run_id in dict.fromkeys(each.before_run for each in steps)]
    differences = dict.fromkeys(each for before in befores for each in run_differences(before, run))
    return Comparison(befores, run, steps, list(differences), [], [step for old, step in pairs if not old])


def comparison_json(comparison: Comparison) -> Document:
    steps = [
        {
            "name": each.after.name,
            "matrix": each.after.matrix,
            "before": {"run": each.before_run, "status": each.before.status},
            "after": {"run": comparison.after.id, "status": each.after.status},
            "changes": [fields(change) | {"judgement": judgement(change)} for change in each.changes],
            "cautions": each.cautions,
            "differences": each.differences,
            "outputs": each.outputs,
        }
        for each in comparison.steps
    ]
    unpaired = {
        side: [{"name": step.name, "matrix": step.matrix} for step in getattr(comparison, side)]
        for side in ("only_before", "only_after")
    }
    return {"steps": steps, "differences": comparison.differences, **unpaired}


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
    differences = run_differences(before, after)
    return Comparison([before], after, steps, differences, list(old.values()), list(new.values()))


def compare_steps(before_run: str, before: StepRecord, after_run: str, after: StepRecord) -> StepComparison:
    changes: list[Change] = []
    cautions = [
        f"{side}: {reason}"
        for side, step in (("before", before), ("after", after))
        if (reason := _doubt(step))
    ]
    if before.result and after.result and not (before.result.withheld or after.result.withheld):
        changes = compare(before.result, after.result)
        if other := unlike(before.result, after.result):
            cautions.append(f"they did not measure the same thing ({'; '.join(other)})")
            changes = [
                replace(each, noise=None, noise_measured=False, exceeds_noise=False) for each in changes
            ]
        if all(each.change is None for each in changes):
            cautions.append("they have no message size and data type in common")
        elif any(each.noise is not None and not each.noise_measured for each in changes):
            cautions.append(ONE_SAMPLE)
    if bool(before.ranks) != bool(after.ranks):
        cautions.append("one of them recorded no ranks, so environment and bindings are not compared")
    differences = step_differences((before_run, before), (after_run, after))
    return StepComparison(before_run, before, after, changes, cautions, differences, _outputs(before, after))


def _outputs(before: StepRecord, after: StepRecord) -> list[OutputChange]:
    by_host = not set(before.hosts).isdisjoint(after.hosts)
    old, new = _figures(before, by_host), _figures(after, by_host)
    pairs = ((key, old.get(key), new.get(key)) for key in sorted(new | old, key=itemgetter(0)))
    return [
        OutputChange(*key, a, b, (b - a) / abs(a) if a and b is not None else None) for key, a, b in pairs
    ]


def _figures(step: StepRecord, by_host: bool) -> dict[tuple[str, str | None], float]:
    found: dict[tuple[str, str | None], list[float]] = {}
    for outcome in step.outcomes:
        for name, value in outcome.figures.items():
            found.setdefault((name, outcome.host if by_host else None), []).append(value)
    return {key: median(values) for key, values in found.items()}


def baseline_for(step: StepRecord, baselines: Sequence[Baseline]) -> Baseline | None:
    same = (each for each in baselines if (each.step.name, each.step.matrix) == (step.name, step.matrix))
    return next(same, None) if step.verb == "bench" else None


def judgement(change: Change) -> str:
    if change.before is None or change.after is None:
        return "only after" if change.before is None else "only before"
    if change.change is None:
        return "cannot tell"
    if change.noise is None:
        return "not comparable"
    if not change.exceeds_noise:
        return "within noise" if change.noise_measured else "cannot tell"
    return ("" if change.noise_measured else "perhaps ") + ("faster" if change.change > 0 else "slower")


def _doubt(step: StepRecord) -> str | None:
    if step.status == "running":
        return "it is still running"
    if step.result is None:
        return "it measured nothing" if step.verb == "bench" else None
    if step.result.verdict != "invalid" and step.result.withheld:
        return f"{step.result.withheld}, so no figure is compared"
    if step.result.verdict == "valid":
        return None
    outcome = "invalid, so no figure is compared" if step.result.withheld else "unchecked"
    return f"the result is {outcome} ({'; '.join(step.result.reasons)})"
