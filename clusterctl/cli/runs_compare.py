"""`runs compare`: what changed from one run to another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from clusterctl.bench.compare import Change
from clusterctl.cli.output import Styled, Terminal, json_option, print_json, status
from clusterctl.cli.runs_options import choose_steps, complete_run, is_named, local_time, step_option
from clusterctl.cli.show import INDENT, fields, print_heading
from clusterctl.export.comparison import (
    Comparison,
    Difference,
    StepComparison,
    baseline_for,
    compare_runs,
    compare_steps,
    judgement,
    run_differences,
)
from clusterctl.export.names import figure, step_label
from clusterctl.model.errors import InputError, suggest
from clusterctl.model.records import RunRecord
from clusterctl.model.units import format_duration, format_size
from clusterctl.store import Baseline, Store

_VALUE_CHARS = 200
_STYLES = {"faster": "green", "slower": "red", "perhaps faster": "yellow", "perhaps slower": "yellow"}


@click.command("compare", short_help="Show what changed from one run to another.")
@click.argument("refs", metavar="[BEFORE [AFTER]]", nargs=-1, shell_complete=complete_run)
@click.option(
    "--baseline", "name", metavar="NAME", help="Compare one run with this baseline, such as default."
)
@step_option
@json_option
def compare_command(refs: Sequence[str], name: str | None, step: str | None, as_json: bool) -> None:
    """Show the change at each size, whether it exceeds the noise, and what else differed.

    AFTER defaults to the last run, and BEFORE to the same playbook's run before that.

    \b
    Examples:
      clusterctl runs compare
      clusterctl runs compare last~3 last --step allreduce
      clusterctl runs compare last --baseline default
    """
    if len(refs) > (2 if name is None else 1):
        raise click.UsageError("give at most two runs, or one with --baseline")
    with Store() as store:
        if name is not None:
            after = store.get(refs[0] if refs else "last")
            befores, comparison = _with_baselines(store, after, name)
        else:
            after = store.get(refs[1] if len(refs) > 1 else "last")
            befores = [store.get(refs[0] if refs else _previous(store, after))]
            if befores[0].id == after.id:
                raise InputError(
                    f"both runs are {after.id}", hint="name two, as in `runs compare last~1 last`"
                )
            comparison = compare_runs(befores[0], after)
    if step is not None:
        choose_steps(dict(enumerate(after.steps)), step)
        chosen = [each for each in comparison.steps if is_named(each.after, step)]
        unpaired = [each for each in comparison.only_after if is_named(each, step)]
        comparison = replace(comparison, steps=chosen, only_before=[], only_after=unpaired)
    if as_json:
        print_json(_document(after, comparison))
    else:
        _print(Terminal(), befores, after, comparison)


def named_baselines(store: Store, run: RunRecord, name: str | None) -> list[Baseline]:
    """Those of the run's playbook. Only the default one may be missing."""
    own = [each for each in store.baselines() if each.playbook == run.name]
    found = [each for each in own if each.name == (name or "default")]
    if name is not None and not found:
        hint = suggest(name, (each.name for each in own)) if own else "save one with `runs baseline RUN`"
        raise InputError(f"'{run.name}' has no baseline named '{name}'", hint=hint)
    return found


def _previous(store: Store, run: RunRecord) -> str:
    newest = store.runs(name=run.name, kind=run.kind, limit=2)
    if len(newest) < 2:
        raise InputError(f"'{run.name}' has run only once", hint="name two runs; `runs list` shows them")
    return newest[1].id


def _with_baselines(store: Store, run: RunRecord, name: str) -> tuple[list[RunRecord], Comparison]:
    saved = named_baselines(store, run, name)
    pairs = [(baseline_for(step, saved), step) for step in run.steps if step.verb == "bench"]
    steps = [compare_steps(old.run_id, old.step, run.id, step) for old, step in pairs if old]
    befores = [store.get(run_id) for run_id in dict.fromkeys(each.before_run for each in steps)]
    differences = dict.fromkeys(each for before in befores for each in run_differences(before, run))
    return befores, Comparison(steps, list(differences), [], [step for old, step in pairs if old is None])


def _document(after: RunRecord, comparison: Comparison) -> dict[str, Any]:
    steps = [
        {
            "name": each.after.name,
            "matrix": each.after.matrix,
            "before": {"run": each.before_run, "status": each.before.status},
            "after": {"run": after.id, "status": each.after.status},
            "changes": [fields(change) | {"judgement": judgement(change)} for change in each.changes],
            "cautions": each.cautions,
            "differences": each.differences,
        }
        for each in comparison.steps
    ]
    unpaired = {
        side: [{"name": step.name, "matrix": step.matrix} for step in getattr(comparison, side)]
        for side in ("only_before", "only_after")
    }
    return {"steps": steps, "differences": comparison.differences, **unpaired}


def _print(
    terminal: Terminal, befores: Sequence[RunRecord], after: RunRecord, comparison: Comparison
) -> None:
    for side, run in (*(("before", each) for each in befores), ("after ", after)):
        terminal.line(f"{side}  {run.id}  {local_time(run.started_at)}  {run.name}  ", status(run.status))
    # What differs in every step is said once.
    lists = [each.differences for each in comparison.steps]
    common = [each for each in (lists or [[]])[0] if all(each in other for other in lists)]
    for each in comparison.steps:
        _print_step(terminal, each)
        _print_differences(
            terminal, [difference for difference in each.differences if difference not in common]
        )
    for side, steps in (("before", comparison.only_before), ("after", comparison.only_after)):
        if steps:
            terminal.warn(f"only {side}: {', '.join(map(step_label, steps))}")
    terminal.line()
    if shared := [*comparison.differences, *common]:
        terminal.line(("== ", "blue"), ("what differed", "bold"))
        _print_differences(terminal, shared)
    elif lists and not any(lists):
        terminal.line("no recorded setting, binding, version or topology differs")


def _print_step(terminal: Terminal, step: StepComparison) -> None:
    terminal.line()
    print_heading(terminal, step.after)
    if step.changes:
        kinds = len({(each.dtype, each.op) for each in step.changes}) > 1
        headers = (
            ">size",
            *["type"] * kinds,
            ">time before (us)",
            ">after",
            ">busbw before (GB/s)",
            ">after",
        )
        rows = (_row(each, kinds) for each in step.changes)
        terminal.table((*headers, ">speed", ">noise", ""), rows, indent=INDENT)
    if not step.changes or step.before.status != step.after.status:
        before, after = (
            (status(s.status), f" in {format_duration(s.duration_s)}") for s in (step.before, step.after)
        )
        terminal.line(" " * INDENT, *before, ", then ", *after)
    for caution in step.cautions:
        terminal.line(" " * INDENT, "note: ", caution, style="yellow")


def _row(change: Change, kinds: bool) -> list[Styled]:
    word, sides = judgement(change), (change.before, change.after)
    style = _STYLES.get(word, "dim")
    return [
        format_size(change.size_bytes),
        *[" ".join(filter(None, (change.dtype, change.op)))] * kinds,
        *(figure(row.time_us if row else None) for row in sides),
        *(figure(row.busbw if row else None) for row in sides),
        ("-" if change.change is None else f"{change.change:+.1%}", style),
        "-" if change.noise is None else f"{'' if change.noise_measured else '~'}{change.noise:.1%}",
        (word, style),
    ]


def _print_differences(terminal: Terminal, differences: Sequence[Difference]) -> None:
    for each in differences:
        before, after = _short(each.before), _short(each.after)
        head: tuple[Styled, ...] = (" " * INDENT, (f"{each.area} ", "dim"), (each.name, "bold"), ": ")
        if len(before) + len(after) < 60:
            terminal.line(*head, before, (" -> ", "dim"), after)
        else:
            terminal.line(*head, ("\n      before: ", "dim"), before, ("\n      after:  ", "dim"), after)


def _short(value: str | None) -> str:
    text = "(none)" if value is None else value.replace("\n", " | ") or '""'
    return text if len(text) <= _VALUE_CHARS else f"{text[:_VALUE_CHARS]}... (--json has it all)"
