"""`runs baseline`, `import`, `prune` and `repair`: the subcommands that change the store."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from clusterctl.cli.options import DURATION, complete_run, step_option
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.cli.show import print_heading, print_result
from clusterctl.export import documents, history
from clusterctl.export.names import figure, size_text, step_label
from clusterctl.model.errors import WorkError
from clusterctl.model.units import format_size, plural
from clusterctl.store import Baseline, Store
from clusterctl.store.runs import local_time
from clusterctl.store.upkeep import Pruned, outdated, prune, repair


@click.command("baseline")
@click.argument("ref", metavar="[RUN]", required=False, shell_complete=complete_run)
@click.option("--name", metavar="NAME", help="The baseline's name. Default: default.")
@step_option
@click.option("--remove", is_flag=True, help="Drop the baselines that RUN holds. The run stays.")
@json_option
def baseline_command(
    ref: str | None, name: str | None, step: str | None, remove: bool, as_json: bool
) -> None:
    """Save a run's results as baselines, or without RUN list them.

    There is one baseline for each playbook, step, matrix cell and name. An invalid result is never saved.

    \b
    Examples:
      clusterctl runs baseline last
      clusterctl runs baseline last --name accepted --step allreduce
      clusterctl runs baseline
    """
    if remove and ref is None:
        raise click.UsageError("--remove needs the RUN whose baselines to drop")
    terminal = Terminal(stderr=as_json)
    left_out: list[str] = []
    with Store() as store:
        if ref is None:
            chosen = history.list_baselines(store, name, step)
        elif remove:
            chosen = history.remove_baselines(store, ref, name, step)
        else:
            chosen, left_out = history.save_baselines(store, ref, name or "default", step)
    for reason in left_out:
        terminal.warn(f"left out {reason}")
    if as_json:
        print_json(documents.baselines_json(chosen, left_out))
        return
    _print_baselines(terminal, chosen)
    if ref is not None:
        terminal.line(f"{'removed' if remove else 'saved'} {plural(len(chosen), 'baseline')}")


def _print_baselines(terminal: Terminal, baselines: Sequence[Baseline]) -> None:
    if not baselines:
        terminal.line("there is no baseline; save one with `clusterctl runs baseline RUN`")
        return
    rows = []
    for each in baselines:
        result = each.step.result
        assert result is not None
        peak = f"{figure(row.busbw)} GB/s at {format_size(row.size_bytes)}" if (row := result.peak) else "-"
        names = (each.name, each.playbook, step_label(each.step))
        rows.append((*names, status(result.verdict), peak, each.run_id, local_time(each.saved_at)))
    terminal.table(("name", "playbook", "step", "verdict", ">peak busbw", "run", "saved"), rows)


@click.command("import")
@click.argument("log", type=click.Path(path_type=Path, readable=False))
@click.option("--name", metavar="PLAYBOOK", help="The playbook to file it under. Default: the log's name.")
@click.option("--step", metavar="STEP", help="The step to file it under. Default: the collective.")
@click.option("--collective", metavar="NAME", help="For a log that does not name its collective.")
@click.option("--ranks", type=click.IntRange(min=1), help="How many ranks should have taken part.")
@json_option
def import_command(log: Path, as_json: bool, **options: Any) -> int:
    """Judge a benchmark log from anywhere, and store it as a run.

    A log with an invalid result is stored too, and the exit status is 1.

    \b
    Examples:
      clusterctl runs import all_reduce.log --ranks 16
      clusterctl runs import vendor.log --name allreduce --step allreduce
    """
    from clusterctl.bench.logs.importing import import_log

    with Store() as store:
        run = import_log(store, log, command=("clusterctl", *sys.argv[1:]), **options)
    if as_json:
        print_json(documents.run_json(run))
    else:
        terminal = Terminal()
        for step in run.steps:
            assert step.result is not None
            print_heading(terminal, step)
            print_result(terminal, step.result)
        terminal.line()
        terminal.line(status(run.status), f": {run.name}", (f"; stored as {run.id}", "dim"))
    return int(run.status != "ok")


@click.command("prune")
@click.argument("refs", metavar="[RUN]...", nargs=-1, shell_complete=complete_run)
@click.option("--keep", type=click.IntRange(min=0), metavar="N", help="Keep each playbook's newest N runs.")
@click.option("--older-than", "age_s", type=DURATION, help="Keep runs that started less than this long ago.")
@click.option("--playbook", metavar="NAME", help="Only this playbook's runs.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
@json_option
def prune_command(
    refs: Sequence[str],
    keep: int | None,
    age_s: float | None,
    playbook: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove old runs, or the named ones, with their logs.

    A running run and one that holds a baseline always stay. A host's newest rollout stays unless it is named.

    \b
    Examples:
      clusterctl runs prune --older-than 30d --keep 5 --dry-run
      clusterctl runs prune last
    """
    by_rule = keep is not None or age_s is not None
    if by_rule == bool(refs) or (refs and playbook is not None):
        raise click.UsageError("either name the runs to remove, or give --keep, --older-than or both")
    with Store() as store:
        if by_rule:
            before = None if age_s is None else time.time() - age_s
            chosen = outdated(store.runs(name=playbook), keep or 0, before)
        else:
            chosen = list({run.id: run for run in map(store.header, refs)}.values())
        outcome = prune(store, chosen, dry_run=dry_run, spare_rollouts=by_rule)
    document = documents.pruned_json(outcome, dry_run)
    if as_json:
        print_json(document)
    else:
        verb = "would remove" if dry_run else "removed"
        _print_pruned(outcome, verb)
        count, size = plural(len(document["removed"]), "run"), size_text(document["freed_bytes"])
        Terminal().line(f"{verb} {count} and {size} of files")
    if refs and document["kept"]:
        raise WorkError("a named run was kept", hint="`runs baseline RUN --remove` drops a run's baselines")


def _print_pruned(outcome: Sequence[Pruned], verb: str) -> None:
    rows = [
        (
            each.run.id,
            local_time(each.run.started_at),
            each.run.name,
            (f"kept: {each.kept_because}", "yellow") if each.kept_because else verb,
        )
        for each in outcome
    ]
    if rows:
        Terminal().table(("run", "started", "playbook", "outcome"), rows)


@click.command("repair", short_help="Rebuild a damaged or missing store.")
@json_option
def repair_command(as_json: bool) -> int:
    """Rebuild a damaged or missing store from each finished run's own copy.

    The damaged file is set aside, and nothing is deleted. Run it while no apply is running.

    \b
    Examples:
      clusterctl runs repair
    """
    with Store() as store:
        done = repair(store)
    terminal = Terminal(stderr=as_json)
    if done.set_aside:
        terminal.line(f"the damaged database is now {done.set_aside}")
    for path, reason in done.lost.items():
        terminal.warn(f"{path}: {reason}")
    if done.set_aside or done.runs or done.baselines or done.lost:
        terminal.line(f"restored {plural(len(done.runs), 'run')} and {plural(done.baselines, 'baseline')}")
    else:
        terminal.line("the store is not damaged")
    if as_json:
        print_json(documents.repair_json(done))
    return int(bool(done.lost))
