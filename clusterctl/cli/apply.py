"""`clusterctl apply`."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.model.errors import InputError, UnreachableError, WorkError
from clusterctl.model.records import RunRecord
from clusterctl.model.units import format_duration

_FILE = click.Path(dir_okay=False, path_type=Path)
_EXIT = {"ok": 0, "interrupted": 130}


@click.command()
@click.argument("playbook", type=_FILE)
@options.set_option
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@options.wait_option
@options.force_option
@click.option(
    "--every", "every_s", type=options.DURATION, help="Repeat at this interval, leaving out busy hosts."
)
@click.option("--rounds", type=click.IntRange(1), help="With --every, stop after this many rounds.")
@click.option(
    "--push", metavar="URL", envvar="CLUSTERCTL_PUSHGATEWAY", help="Then push metrics to a Pushgateway."
)
@click.option(
    "--textfile", type=_FILE, envvar="CLUSTERCTL_TEXTFILE", help="Then write metrics for node_exporter."
)
@click.option("--junit", type=_FILE, help="Write the run as JUnit XML.")
@click.option("--csv", type=_FILE, help="Write the measurements as CSV.")
@json_option
def apply_command(
    playbook: Path,
    settings: tuple[str, ...],
    every_s: float | None,
    rounds: int | None,
    push: str | None,
    textfile: Path | None,
    junit: Path | None,
    csv: Path | None,
    as_json: bool,
    **connection: Any,
) -> int:
    """Run a playbook: on the cluster that this host has joined, or else on this host alone.

    \b
    Examples:
      clusterctl apply playbooks/allreduce.yaml
      clusterctl apply sweep.yaml --hosts 'gpu[01-16]' --set max_size=8G --junit sweep.xml
      clusterctl apply playbooks/health.yaml --every 1h --push http://127.0.0.1:9091
    """
    if every_s is None and rounds is not None:
        raise click.UsageError("--rounds goes with --every")
    if every_s is not None and (as_json or every_s <= 0):
        raise click.UsageError(
            "--every takes a time above zero, and cannot go with --json, which prints one run"
        )
    if push:
        from clusterctl.export.publish import parse_gateway

        parse_gateway(push)
    for path in filter(None, (junit, csv)):
        if not path.parent.is_dir():
            raise InputError("its folder does not exist", where=str(path))

    from clusterctl.cli.live import Live
    from clusterctl.cli.show import print_summary, run_json
    from clusterctl.run.apply import apply
    from clusterctl.run.run import Options, load

    loaded = load(playbook, settings)
    terminal = Terminal(stderr=as_json)
    outputs = _Outputs(push, textfile, junit, csv)

    def once() -> int:
        with Live(terminal) as live:
            run = apply(loaded, Options(**connection), live, skip_busy=every_s is not None)
            with live.printing():
                print_summary(terminal, run)
        if as_json:
            print_json(
                run_json(run) | {"status": "ok" if run.status == "ok" else "failed", "state": run.status}
            )
        outputs.write(run, terminal)
        return _EXIT.get(run.status, 1)

    return once() if every_s is None else _repeat(once, every_s, rounds, terminal)


@dataclass(frozen=True, slots=True)
class _Outputs:
    push: str | None
    textfile: Path | None
    junit: Path | None
    csv: Path | None

    def write(self, run: RunRecord, terminal: Terminal) -> None:
        if self.push or self.textfile:
            from clusterctl.export.publish import publish
            from clusterctl.store import Store

            with Store() as store:
                for warning in publish(store, push=self.push, textfile=self.textfile):
                    terminal.warn(warning)
        if self.junit:
            from clusterctl.export.junit import to_junit

            self.junit.write_text(to_junit(run), encoding="utf-8")
        if self.csv:
            from clusterctl.export.csv import to_csv

            self.csv.write_text(to_csv(run), encoding="utf-8", newline="")


def _repeat(once: Callable[[], int], every_s: float, rounds: int | None, terminal: Terminal) -> int:
    """A round that fails or finds the cluster away does not end the others. Gives the worst status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    worst = done = 0
    while True:
        due = time.monotonic() + every_s
        try:
            status = once()
        except (UnreachableError, WorkError) as error:
            terminal.warn(f"this round did not finish: {error}")
            status = error.exit_code
        worst, done = max(worst, status), done + 1
        if status == _EXIT["interrupted"] or done == rounds:
            return worst
        pause_s = max(0.0, due - time.monotonic())
        terminal.line(f"next round in {format_duration(pause_s)}", style="dim")
        time.sleep(pause_s)
