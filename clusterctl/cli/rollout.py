"""`clusterctl rollout`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.model.hosts import fold

if TYPE_CHECKING:
    from clusterctl.deploy.rollout.status import HostRelease

MAX_DRIFT_LINES = 10  # for each host; --json has them all


@click.group()
def rollout_command() -> None:
    """Show what is rolled out where, or go back. To roll out, apply a playbook with a `rollout` step.

    \b
    Examples:
      clusterctl rollout status
      clusterctl rollout undo /opt/ops
    """


@rollout_command.command("status")
@click.argument("target", required=False)
@click.option("--check", is_flag=True, help="Exit with 1 on drift, an unfinished rollout, or nothing live.")
@click.option("--same", is_flag=True, help="Exit with 1 if the hosts have different releases.")
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@json_option
def status_command(target: str | None, check: bool, same: bool, as_json: bool, **connection: Any) -> int:
    """Show each host's live and previous release, and whether its files are still those that were sent.

    TARGET is a destination folder or an artifact's name. Default: every destination.

    \b
    Examples:
      clusterctl rollout status
      clusterctl rollout status /opt/ops --hosts 'gpu[01-16]' --check --same
    """
    from clusterctl.deploy.rollout.status import status
    from clusterctl.fleet.names import left_out_lines
    from clusterctl.run.run import Options

    found = status(Options(**connection), target)
    for line in left_out_lines(found.left_out):
        Terminal(stderr=True).warn(line)
    if as_json:
        print_json(found)
    else:
        _print_status(Terminal(), found.deployments)
        for into in found.mixed:
            Terminal().line(f"{into}: the hosts have different releases", style="yellow")
    return int(not found.passes(check=check, same=same))


@rollout_command.command("undo")
@click.argument("target", required=False)
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@options.push_option
@options.textfile_option
@json_option
def undo_command(
    target: str | None, push: str | None, textfile: Path | None, as_json: bool, **connection: Any
) -> int:
    """Take back the last rollout, finished or not, on every host that it reached. No gate runs.

    TARGET is a destination folder or an artifact's name, and may be left out when there is only one.

    \b
    Examples:
      clusterctl rollout undo
      clusterctl rollout undo /opt/ops --hosts gpu07
    """
    from clusterctl.cli.live import Live
    from clusterctl.cli.show import print_summary
    from clusterctl.deploy.rollout.status import undo
    from clusterctl.export.documents import run_json
    from clusterctl.export.outputs import Exports
    from clusterctl.run.control import exit_status
    from clusterctl.run.run import Options

    exports = Exports(push, textfile)
    exports.check()
    with Live(Terminal(stderr=as_json)) as live:
        run = undo(Options(**connection), target, live)
        with live.printing() as terminal:
            print_summary(terminal, run)
    if as_json:
        print_json(run_json(run))
    for warning in exports.write(run):
        Terminal(stderr=True).warn(warning)
    return exit_status(run)


def _print_status(terminal: Terminal, rows: Sequence[HostRelease]) -> None:
    if not rows:
        terminal.line("nothing has been rolled out on these hosts")
        return
    alike, notes = defaultdict(list), defaultdict(list)
    for row in rows:
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(row.since)) if row.since else "-"
        releases = _named(row.release, row.version), _named(row.previous, row.previous_version)
        alike[row.into, row.name or "-", row.state, *releases, since].append(row.host)
        more = [f"and {len(row.drift) - MAX_DRIFT_LINES} more"] if row.drift[MAX_DRIFT_LINES:] else []
        for note in filter(None, (row.error, *row.drift[:MAX_DRIFT_LINES], *more)):
            notes[row.into, note].append(row.host)
    terminal.table(
        ("into", "name", "hosts", "state", "release", "previous", "since"),
        (
            (into, name, fold(hosts), (state, {"live": "green", "none": "dim"}.get(state, "red")), *rest)
            for (into, name, state, *rest), hosts in alike.items()
        ),
    )
    for (into, note), hosts in notes.items():
        terminal.line((f"{into} on {fold(hosts)}: ", "bold"), note)
    states = {row.state for row in rows}
    if states & {"unfinished", "halted"}:
        terminal.line(
            "unless it is still running, apply again to finish it, or `clusterctl rollout undo`", style="dim"
        )
    elif "drifted" in states:
        terminal.line("apply the playbook again to repair it", style="dim")


def _named(release: str | None, version: str | None) -> str:
    return f"{version} ({release})" if version else release or "-"
