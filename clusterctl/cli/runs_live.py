"""`ps`, and `runs attach`, `wait` and `cancel`: the commands for runs that are still going."""

import time

import click

from clusterctl.cli import options
from clusterctl.cli.output import Styled, Terminal, json_option, print_json
from clusterctl.cli.show import print_step, print_summary
from clusterctl.export.documents import applied_json
from clusterctl.model.hosts import fold
from clusterctl.model.records import RunRecord
from clusterctl.model.units import format_duration
from clusterctl.run import control
from clusterctl.store import Store


@click.command()
@options.address_option
@json_option
def ps_command(address: str | None, as_json: bool) -> None:
    """List what runs on the cluster now, whoever started it and wherever.

    \b
    Examples:
      clusterctl ps
    """
    with Store() as store:
        found = control.list_active(store, address)
    if as_json:
        print_json({"runs": found})
    elif found:
        rows = (
            (
                each.run,
                each.playbook,
                each.user,
                each.controller,
                _state(each),
                format_duration(max(0, time.time() - each.started_at)),
                fold(each.hosts),
            )
            for each in found
        )
        Terminal().table(("run", "playbook", "user", "controller", "state", ">for", "hosts"), rows)
        if silent := fold({each.controller for each in found if each.unreachable}):
            Terminal(stderr=True).warn(
                f"clusterctl on {silent} does not answer. Its ranks stop when their lease runs out."
            )
    else:
        Terminal(stderr=True).line("nothing is running")


def _state(run: control.ActiveRun) -> Styled:
    if run.unreachable:
        return "unreachable", "red"
    return ("stopping", "yellow") if run.stopping else "running"


@click.command("attach")
@options.run_argument
@options.verbose_option
@json_option
def attach_command(ref: str, verbose: bool, as_json: bool) -> int:
    """Watch a run as `apply` shows it, and exit with its status. Ctrl-C leaves it running.

    \b
    Examples:
      clusterctl runs attach
    """
    from clusterctl.cli.live import Live
    from clusterctl.export.history import replay

    with Store() as store:
        run_id = control.find(store, ref).id
        try:
            with Live(Terminal(stderr=as_json), verbose=verbose) as live:
                replay(store, run_id, live)
        except KeyboardInterrupt:
            Terminal(stderr=True).line(f"\nrun {run_id} goes on; to stop it: clusterctl runs cancel {run_id}")
            raise
        return _report(store, control.wait(store, run_id), as_json)


@click.command("wait", short_help="Wait for a run to end, and exit with its status.")
@options.run_argument
@json_option
def wait_command(ref: str, as_json: bool) -> int:
    """Wait for a run to end, and exit with its status: 0, 1 if it failed or was lost, 130 if cancelled.

    \b
    Examples:
      clusterctl runs wait
    """
    with Store() as store:
        run = control.wait(store, ref)
        for step in run.steps:
            if step.status == "failed" and run.status == "failed":
                print_step(Terminal(stderr=as_json), step)
        return _report(store, run, as_json)


def _report(store: Store, run: RunRecord, as_json: bool) -> int:
    print_summary(Terminal(stderr=as_json), run)
    if as_json:
        print_json(applied_json(run))
    said, status = control.afterword(store, run)
    if said:
        Terminal(stderr=True).line(said)
    return status


@click.command("cancel")
@click.argument("ref", metavar="RUN", shell_complete=options.complete_run)
@click.option("--force", is_flag=True, help="As a second Ctrl-C: no grace, and no `always` steps.")
@options.address_option
@json_option
def cancel_command(ref: str, force: bool, address: str | None, as_json: bool) -> None:
    """Stop a run as Ctrl-C would, from any host of the cluster.

    Its ranks get their `stop` signal and grace, and then its `always` steps run.

    \b
    Examples:
      clusterctl runs cancel ww8v7rcztt
    """
    with Store() as store:
        answer = control.cancel(store, ref, address, force=force)
    if as_json:
        print_json(answer)
    else:
        words = "is stopping" if answer.state == "stopping" else f"had already ended: {answer.state}"
        Terminal().line(f"run {answer.run} {words}")
