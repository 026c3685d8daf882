"""`runs compare`: what changed from one run to another."""

from collections.abc import Sequence

import click

from clusterctl.bench.compare import Change
from clusterctl.cli.options import complete_run, step_option
from clusterctl.cli.output import Styled, Terminal, json_option, print_json, status
from clusterctl.cli.show import INDENT, MAX_ROWS, print_heading, shorten
from clusterctl.export.comparison import (
    Comparison,
    OutputChange,
    StepComparison,
    compare_stored,
    comparison_json,
    judgement,
)
from clusterctl.export.differences import RunDifference
from clusterctl.export.names import figure, step_label
from clusterctl.model.units import format_duration, format_size
from clusterctl.store import Store
from clusterctl.store.runs import local_time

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

    AFTER defaults to the last run, and BEFORE to the same playbook's run before that. A playbook's run of a
    week ago is PLAYBOOK@7d; given alone, it is compared with that playbook's last run.

    \b
    Examples:
      clusterctl runs compare
      clusterctl runs compare last~3 last --step allreduce
      clusterctl runs compare allreduce@7d
      clusterctl runs compare last --baseline default
    """
    if len(refs) > (2 if name is None else 1):
        raise click.UsageError("give at most two runs, or one with --baseline")
    with Store() as store:
        comparison = compare_stored(store, refs, name, step)
    if as_json:
        print_json(comparison_json(comparison))
    else:
        _print(Terminal(), comparison)


def _print(terminal: Terminal, comparison: Comparison) -> None:
    for side, run in (*(("before", each) for each in comparison.befores), ("after ", comparison.after)):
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
        terminal.line("no difference in settings, bindings, versions or topology")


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
    if step.outputs:
        _print_outputs(terminal, step.outputs)
    if not step.changes or step.before.status != step.after.status:
        before, after = (
            (status(s.status), f" in {format_duration(s.duration_s)}") for s in (step.before, step.after)
        )
        terminal.line(" " * INDENT, *before, ", then ", *after)
    for caution in step.cautions:
        terminal.line(" " * INDENT, "note: ", caution, style="yellow")


def _print_outputs(terminal: Terminal, outputs: Sequence[OutputChange]) -> None:
    if left_out := max(0, len(outputs) - MAX_ROWS):
        outputs = sorted(outputs, key=lambda each: -abs(each.change or 0))[:MAX_ROWS]
    rows = (
        (each.name, each.host or "(median)", figure(each.before), figure(each.after), _percent(each.change))
        for each in outputs
    )
    terminal.table(("output", "host", ">before", ">after", ">change"), rows, indent=INDENT)
    if left_out:
        terminal.line(" " * INDENT, f"{left_out} more changed less; --json has all", style="dim")


def _percent(change: float | None) -> str:
    return "-" if change is None else f"{change:+.1%}"


def _row(change: Change, kinds: bool) -> list[Styled]:
    word, sides = judgement(change), (change.before, change.after)
    style = _STYLES.get(word, "dim")
    return [
        format_size(change.size_bytes),
        *[" ".join(filter(None, (change.dtype, change.op)))] * kinds,
        *(figure(row.time_us if row else None) for row in sides),
        *(figure(row.busbw if row else None) for row in sides),
        (_percent(change.change), style),
        "-" if change.noise is None else f"{'' if change.noise_measured else '~'}{change.noise:.1%}",
        (word, style),
    ]


def _print_differences(terminal: Terminal, differences: Sequence[RunDifference]) -> None:
    for each in differences:
        before, after = _short(each.before), _short(each.after)
        head: tuple[Styled, ...] = (" " * INDENT, (f"{each.area} ", "dim"), (each.name, "bold"), ": ")
        if len(before) + len(after) < 60:
            terminal.line(*head, before, (" -> ", "dim"), after)
        else:
            terminal.line(*head, ("\n      before: ", "dim"), before, ("\n      after:  ", "dim"), after)


def _short(value: str | None) -> str:
    return shorten("(none)" if value is None else value.replace("\n", " | ") or '""', _VALUE_CHARS)
