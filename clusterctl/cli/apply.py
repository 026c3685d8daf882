"""`clusterctl apply`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json

if TYPE_CHECKING:
    from clusterctl.export.outputs import Exports
    from clusterctl.playbook.loading import Playbook
    from clusterctl.run.listener import Listener
    from clusterctl.run.run import Options


class _Reported(click.Command):
    """However it fails, the JUnit file says so."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            from clusterctl.export.outputs import Exports

            lenient = self.make_context("", given, resilient_parsing=True, ignore_unknown_options=True)
            Exports(junit=lenient.params.get("junit")).write_failure("apply", error.format_message())
            raise


@click.command(cls=_Reported)
@click.argument("playbook", type=options.FILE)
@options.set_option
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@options.wait_option
@options.force_option
@options.fabric_option
@click.option("--detach", is_flag=True, help="Print the run's id, and let it go on without this terminal.")
@click.option(
    "--every",
    "every_s",
    type=options.DURATION,
    help="Repeat at this interval, on the hosts that answer and are not busy.",
)
@click.option("--rounds", type=click.IntRange(1), help="With --every, stop after this many rounds.")
@options.push_option
@options.textfile_option
@click.option("--junit", type=options.FILE, help="Write the run as JUnit XML.")
@click.option("--csv", type=options.FILE, help="Write the measurements as CSV.")
@options.verbose_option
@json_option
def apply_command(
    playbook: Path,
    settings: tuple[str, ...],
    every_s: float | None,
    rounds: int | None,
    detach: bool,
    verbose: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Run a playbook: on the cluster that this host has joined, or else on this host alone.

    \b
    Examples:
      clusterctl apply playbooks/allreduce.yaml
      clusterctl apply sweep.yaml --hosts 'gpu[01-16]' --set max_size=8G --junit sweep.xml
      clusterctl apply train.yaml --detach
      clusterctl apply playbooks/health.yaml --every 1h --push http://127.0.0.1:9091
    """
    from clusterctl.export.outputs import Exports
    from clusterctl.run.run import Options, load

    exports = Exports(*(flags.pop(name) for name in ("push", "textfile", "junit", "csv")))
    with exports.reporting_failure(playbook.stem):
        if every_s is None and rounds is not None:
            raise click.UsageError("--rounds goes with --every")
        if every_s is not None and (as_json or every_s <= 0):
            raise click.UsageError("--every takes a time above zero, and cannot go with --json")
        if every_s is not None and detach:
            raise click.UsageError(
                "--every cannot go with --detach, since each round is a run; use a service"
            )
        exports.check()
        loaded = load(playbook, settings)
    chosen = Options(**flags, monitoring=every_s is not None, detached=detach)
    if detach:
        return _detach(loaded, chosen, exports, as_json)
    return _watch(loaded, chosen, exports, every_s, rounds, verbose, as_json)


def _detach(playbook: Playbook, chosen: Options, exports: Exports, as_json: bool) -> int:
    from clusterctl.run.apply import apply
    from clusterctl.run.detach import detach

    def work(listener: Listener) -> None:
        with exports.reporting_failure(playbook.name):
            run = apply(playbook, chosen, listener)
        for warning in exports.write(run):
            notices.warn(warning)

    notices = Terminal(stderr=True)
    exports.write_unfinished(playbook.name)
    run_id = detach(work, notices.warn)
    notices.line(f"started {playbook.name}; to watch it: clusterctl runs attach {run_id}", style="dim")
    if as_json:
        print_json({"run": run_id})
    else:
        Terminal().line(run_id)
    return 0


def _watch(
    playbook: Playbook,
    chosen: Options,
    exports: Exports,
    every_s: float | None,
    rounds: int | None,
    verbose: bool,
    as_json: bool,
) -> int:
    from clusterctl.cli.live import Live
    from clusterctl.cli.show import print_summary
    from clusterctl.run.apply import apply, repeat
    from clusterctl.run.control import exit_status

    def once() -> int:
        with exports.reporting_failure(playbook.name, live.warn if every_s else None):
            run = apply(playbook, chosen, live)
        with live.printing() as terminal:
            print_summary(terminal, run)
        if as_json:
            from clusterctl.export.documents import applied_json

            documents.append(applied_json(run))
        for warning in exports.write(run):
            live.warn(warning)
        return exit_status(run)

    documents: list[object] = []  # printed last, so that on a terminal it is not mixed with the rest
    try:
        with Live(Terminal(stderr=as_json), verbose=verbose) as live:
            return once() if every_s is None else repeat(once, every_s, rounds, live)
    finally:
        for document in documents:
            print_json(document)
