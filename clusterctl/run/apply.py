"""Plan a playbook, or plan and run it."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack

from clusterctl.fleet.locks import HostsBusy
from clusterctl.fleet.names import left_out_lines
from clusterctl.model.errors import UnreachableError, WorkError
from clusterctl.model.records import RunRecord
from clusterctl.model.units import format_duration
from clusterctl.plan.planner import Plan
from clusterctl.playbook.loading import Playbook
from clusterctl.run.control import INTERRUPTED
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, Run, open_run


def plan(playbook: Playbook, options: Options, listener: Listener | None = None) -> Plan:
    with open_run(playbook, options, listener) as run:
        return run.planner.plan()


def apply(playbook: Playbook, options: Options, listener: Listener | None = None) -> RunRecord:
    with open_run(playbook, options, listener) as run, ExitStack() as locks:
        planned = _plan_round(run, locks) if options.monitoring else run.planner.plan()
        for warning in planned.warnings:
            run.warn(warning)
        records = run.run(planned.cells)
        if all(each.status == "skipped" for each in records) and not run.cancel.is_set():
            run.warn("every step was skipped: nothing ran")
        return run.finish("failed" if any(each.status == "failed" for each in records) else "ok")


def repeat(once: Callable[[], int], every_s: float, rounds: int | None, listener: Listener) -> int:
    """A round that fails or finds the cluster away does not end the others. Gives the worst exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    worst = done = 0
    while True:
        due = time.monotonic() + every_s
        try:
            status = once()
        except (UnreachableError, WorkError) as error:
            listener.warn(f"this round did not finish: {error}")
            status = error.exit_code
        worst, done = max(worst, status), done + 1
        if status == INTERRUPTED or done == rounds:
            return worst
        pause_s = max(0.0, due - time.monotonic())
        listener.progress("")
        listener.say(f"next round in {format_duration(pause_s)}")
        time.sleep(pause_s)


def _plan_round(run: Run, locks: ExitStack) -> Plan:
    """A round in which no host answers is stored too, or the hosts would still be shown as up."""
    try:
        _take_free_hosts(run, locks)
        if not run.inventory.hosts and (silent := run.inventory.unreachable):
            raise UnreachableError("; ".join(left_out_lines(silent)), hint="see `clusterctl nodes`")
        return run.planner.plan()
    except UnreachableError as error:
        run.finish("failed", error=str(error))
        raise


def _take_free_hosts(run: Run, locks: ExitStack) -> None:
    planner, left_out = run.planner, run.inventory.left_out
    names = {
        host.name: None
        for placed in planner.steps()
        for matrix in planner.matrix(placed)
        for host in planner.hosts(placed, matrix)
    }
    while free := [name for name in names if name not in left_out]:
        try:
            locks.enter_context(run.fleet.exclusive(free))
            break
        except HostsBusy as busy:
            left_out |= {name: f"busy, held by {holder}" for name, holder in busy.holders.items()}
    if free and not run.options.force:
        left_out |= dict.fromkeys(run.fleet.gpu_users(free), "busy, its GPUs run other processes")
