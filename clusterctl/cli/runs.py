"""`runs`: the history. Listing, showing and reporting are here, and the rest in runs_*.py."""

import sys
from pathlib import Path
from shlex import join
from typing import Any, get_args

import click

from clusterctl.cli import runs_compare, runs_keep, runs_live, runs_logs
from clusterctl.cli.options import Parsed, run_argument, step_option, verbose_option
from clusterctl.cli.output import Styled, Terminal, json_option, print_json, status
from clusterctl.cli.show import print_step, print_summary, sums_up
from clusterctl.export.documents import Document, list_entry, run_json
from clusterctl.export.history import any_of, named_baselines, only_steps
from clusterctl.export.names import figure
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import fold
from clusterctl.model.records import RunKind, RunRecord, RunStatus
from clusterctl.model.result import ONE_RANK
from clusterctl.model.units import format_duration, plural
from clusterctl.run.control import find
from clusterctl.store import Store
from clusterctl.store.runs import local_time, parse_moment

_FINDINGS = {"suspects": "suspect", "failed": "failed pair", "unexplained": "slow pair"}


@click.group("runs")
def runs_command() -> None:
    """List, show, follow, cancel, compare and export runs.

    RUN is a run's id, the first letters of one, `last` (the default), or `last~1` for the run before.
    PLAYBOOK@7d and PLAYBOOK@2026-03-01 name the run that was that playbook's newest at the time.

    \b
    Examples:
      clusterctl runs list
      clusterctl runs compare last~1 last
      clusterctl runs report -o report.html
    """


@runs_command.command("list")
@click.option("--playbook", "name", metavar="NAME", help="Only this playbook's runs.")
@click.option("--kind", type=click.Choice(get_args(RunKind)), help="Only runs of this kind.")
@click.option("--status", type=click.Choice(get_args(RunStatus)), help="Only runs in this state.")
@click.option(
    "--since", type=Parsed("when", parse_moment), help="Only runs since then: an age such as 7d, or a date."
)
@click.option("--host", "hosts", metavar="HOSTS", help="Only runs on this host, or on any of these.")
@click.option(
    "--limit", type=click.IntRange(0, 10**9), default=20, show_default=True, help="0 lists them all."
)
@json_option
def list_command(hosts: str | None, limit: int, as_json: bool, **filters: Any) -> None:
    """List runs, newest first.

    \b
    Examples:
      clusterctl runs list
      clusterctl runs list --playbook allreduce --status failed --limit 0
      clusterctl runs list --since 7d --host gpu07
    """
    with Store() as store:
        found = store.runs(
            **filters, having=None if hosts is None else any_of(hosts), limit=limit + 1 if limit else None
        )
        held = {each.run_id for each in store.baselines()}
        entries = [list_entry(store.get(run.id), run.id in held) for run in found[: limit or None]]
    notice = Terminal(stderr=True)
    if as_json:
        print_json({"runs": entries})
    elif entries:
        headers = ("run", "started", "kind", "playbook", "status", ">took", "hosts", ">peak busbw", "results")
        Terminal().table(headers, map(_row, entries))
    else:
        notice.line("no run matches" if hosts or any(filters.values()) else "no run is stored yet")
    if len(found) > len(entries):
        notice.line("there are older runs; --limit 0 lists them all", style="dim")


def _row(entry: Document) -> list[Styled]:
    results = ", ".join(f"{count} {verdict}" for verdict, count in entry["verdicts"].items())
    results += f" on {', '.join(entry['devices'])}" if results else ""
    if found := entry["findings"]:
        results = ", ".join(plural(count, _FINDINGS[name]) for name, count in found.items() if count)
        results = results or "nothing found"
    peak = ONE_RANK if entry["withheld"] == ONE_RANK else "-"
    peak = peak if entry["peak_busbw"] is None else f"{figure(entry['peak_busbw'])} GB/s"
    return [
        entry["run"],
        local_time(entry["started_at"]),
        entry["kind"],
        entry["name"],
        status(entry["status"]),
        format_duration(entry["ended_at"] - entry["started_at"]) if entry["ended_at"] else "-",
        fold(entry["hosts"]) or "-",
        peak,
        (results + " (baseline)" * entry["baseline"], "red" if "invalid" in entry["verdicts"] else ""),
    ]


@runs_command.command("show")
@run_argument
@step_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV: a line for each step and message size.")
@click.option("--junit", "as_junit", is_flag=True, help="Print JUnit XML: a test case for each step.")
@click.option("--playbook", "as_playbook", is_flag=True, help="Print the playbook as it was then.")
@verbose_option
@json_option
def show_command(
    ref: str, step: str | None, as_csv: bool, as_junit: bool, as_playbook: bool, verbose: bool, as_json: bool
) -> None:
    """Show a run's steps and results.

    \b
    Examples:
      clusterctl runs show
      clusterctl runs show last~1 --step allreduce
      clusterctl runs show --csv > results.csv
    """
    from clusterctl.export.csv import to_csv
    from clusterctl.export.junit import to_junit

    if as_csv + as_junit + as_playbook + as_json > 1:
        raise click.UsageError("choose one of --csv, --junit, --playbook and --json")
    with Store() as store:
        whole = store.get(find(store, ref).id)
    run = only_steps(whole, step)
    if as_json:
        print_json(run_json(run))
    elif as_csv or as_junit:
        sys.stdout.buffer.write((to_csv if as_csv else to_junit)(run).encode())
    elif as_playbook:
        if run.playbook_text is None:
            raise InputError(f"run {run.id} did not come from a playbook")
        Terminal().line(run.playbook_text.removesuffix("\n"))
    else:
        _print_run(terminal := Terminal(), run, verbose)
        print_summary(terminal, whole)


def _print_run(terminal: Terminal, run: RunRecord, verbose: bool) -> None:
    terminal.line(
        (" ".join(dict.fromkeys((run.kind, run.name))), "bold"), f", started {local_time(run.started_at)}"
    )
    if run.command:
        terminal.line(f"$ {join(run.command)}", style="dim")
    for warning in run.warnings:
        terminal.warn(warning)
    for step in run.steps:
        if verbose or step.parent is None or not sums_up(run.steps[step.parent]):
            print_step(terminal, step, verbose=verbose)
    if run.diagnosis is not None:
        from clusterctl.cli.diagnose import print_diagnosis

        print_diagnosis(terminal, run.diagnosis)
    if (fetched := Store().files_dir(run.id)).exists():
        terminal.line(f"fetched files are in {fetched}")


@runs_command.command("report")
@run_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="The file to write, or - for stdout. Default: report-RUN.html.",
)
@click.option("--baseline", "name", metavar="NAME", help="The baseline to compare with. Default: default.")
@json_option
def report_command(ref: str, output: Path | None, name: str | None, as_json: bool) -> None:
    """Write a run as one HTML file that opens offline.

    \b
    Examples:
      clusterctl runs report
      clusterctl runs report last~1 --baseline accepted -o acceptance.html
    """
    from clusterctl.export.report import to_html

    if as_json and output == Path("-"):
        raise click.UsageError("--json and the report cannot both go to stdout")
    with Store() as store:
        run = store.get(ref)
        baselines = named_baselines(store, run, name)
        earlier = [store.get(run_id) for run_id in sorted({each.run_id for each in baselines} - {run.id})]
    page = to_html(run, baselines, earlier).encode()
    output = output or Path(f"report-{run.id}.html")
    if output == Path("-"):
        sys.stdout.buffer.write(page)
        return
    try:
        output.write_bytes(page)
    except OSError as error:
        raise InputError(f"cannot write the report: {error.strerror}", where=str(output)) from None
    Terminal(stderr=as_json).line(f"wrote {output}")
    if as_json:
        print_json({"run": run.id, "path": str(output.absolute())})


runs_command.add_command(runs_logs.logs_command)
runs_command.add_command(runs_live.attach_command)
runs_command.add_command(runs_live.wait_command)
runs_command.add_command(runs_live.cancel_command)
runs_command.add_command(runs_compare.compare_command)
runs_command.add_command(runs_keep.baseline_command)
runs_command.add_command(runs_keep.import_command)
runs_command.add_command(runs_keep.prune_command)
runs_command.add_command(runs_keep.repair_command)
