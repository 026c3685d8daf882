"""One run, whoever drives it: a connected fleet, a planner, and the record in the store.

with open_run(playbook, options, listener, kind="tune") as run:
    placed = run.planner.steps()[0]
    step = run.execute(run.planner.cell(placed, matrix, hosts))
    record = run.finish("ok")
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from clusterctl import __version__, topology
from clusterctl.fleet.cluster import Member, slurm
from clusterctl.fleet.fleet import Fleet, open_fleet
from clusterctl.model.hosts import Host
from clusterctl.model.paths import short_hostname
from clusterctl.model.records import (
    Diagnosis,
    HostRecord,
    MemberRecord,
    RunKind,
    RunRecord,
    RunStatus,
    StepRecord,
)
from clusterctl.model.secrets import Secrets
from clusterctl.plan.hosts import LiveInventory
from clusterctl.plan.planner import Planner
from clusterctl.plan.records import known_secrets
from clusterctl.plan.verb import Cell
from clusterctl.plan.verbs import VERBS
from clusterctl.playbook.hosts import HostSelector, parse_hosts
from clusterctl.playbook.loading import Playbook, load_playbook
from clusterctl.run import control
from clusterctl.run.execution import Execution
from clusterctl.run.listener import Listener
from clusterctl.run.roster import Roster
from clusterctl.run.sequence import run_cells
from clusterctl.run.signals import cancel_on_signals
from clusterctl.store import Store, StoreError, new_run_id


@dataclass(frozen=True, slots=True)
class Options:
    address: str | None = None
    hosts: str | None = None
    skip_unreachable: bool = False
    wait_s: float = 0
    force: bool = False
    fabric: Path | None = None
    monitoring: bool = False  # leave out hosts that are busy or do not answer
    detached: bool = False  # this process has no terminal, and nobody sees it die


def load(path: Path, settings: Sequence[str] = ()) -> Playbook:
    """Read and check a playbook, with --set's VAR=VALUE settings."""
    return load_playbook(path, VERBS, settings)


class Run:
    """It is first stored when something is executed, so a playbook mistake leaves no record."""

    def __init__(
        self,
        record: RunRecord,
        playbook: Playbook | None,
        options: Options,
        inventory: LiveInventory,
        execution: Execution,
    ) -> None:
        self.id = record.id
        self.options = options
        self.inventory = inventory
        self.fleet: Fleet = execution.fleet
        self.store = execution.store
        self.listener = execution.listener
        self.cancel = execution.cancel  # set by Ctrl-C, SIGTERM or `runs cancel`
        self.began = self.ended = False
        self._record = record
        self._planner = None
        if playbook:
            self._planner = Planner(playbook, inventory, record.id, store=self.store, fabric=options.fabric)
            execution.roster = Roster(self._planner, inventory)
        self._execution = execution
        self._lock = threading.Lock()
        self._reachable = ExitStack()
        self._cancelled_by: str | None = None
        self._protected: str | None = None  # why no signal may end this process
        self._said: str | None = None
        self._hurried = False

    @property
    def planner(self) -> Planner:
        assert self._planner, "this run has no playbook"
        return self._planner

    def hosts(self) -> tuple[Host, ...]:
        """Those that --hosts chose, or all, attached. `inventory.left_out` has the others."""
        return self.inventory.select(self.inventory.only or HostSelector())

    def run(self, cells: Sequence[Cell]) -> tuple[StepRecord, ...]:
        """Execute cells in order. Of a group that was retried, the last attempt's records are returned."""
        with self._lock:
            self._execution.prepare(cells)
            if not self.began:
                self._save()
                self.began = True
                self._reachable.enter_context(
                    control.reachable(self.store, self.fleet.shared, self._describe, self._stop)
                )
                self.listener.run_began(self.id, len(cells))
        return run_cells(self._execution, cells)

    def execute(self, cell: Cell) -> StepRecord:
        """Execute one cell. Several threads may do so at once, on cells that were planned beforehand."""
        return self.run([replace(cell, within=())])[0]

    def warn(self, message: str) -> None:
        self._record = replace(self._record, warnings=(*self._record.warnings, message))
        self.listener.warn(self._execution.secrets.text(message))

    def finish(
        self, status: RunStatus, *, diagnosis: Diagnosis | None = None, error: str | None = None
    ) -> RunRecord:
        """Store the run's end. If it was interrupted, that is its status."""
        self.ended = True
        if self.cancel.is_set():
            status = "interrupted"
            if self._cancelled_by and not error:
                error = f"cancelled by {self._cancelled_by}"
        if status != "ok" and (why := slurm.ending()):
            status, error = "interrupted", why
        self._record = replace(
            self._record, status=status, ended_at=time.time(), diagnosis=diagnosis, error=error
        )
        return replace(self._save(), steps=tuple(self._execution.steps))

    def may_wait(self, number: int, earlier_signals: int) -> bool:
        """One signal stops the ranks and keeps the run. A second leaves at once, unless a step forbids it."""
        self._protected = self._execution.must_finish or self._protected
        if number == signal.SIGTERM and self.began and "SLURM_JOB_ID" in os.environ:
            return True  # Slurm may repeat it, and sends KILL when its own grace is over
        if earlier_signals or self._execution.abort.is_set():
            self._hurry()
        elif self.began and not self.ended:
            if number == signal.SIGINT and not self._protected:
                self.listener.say("stopping; press Ctrl-C again to stop without waiting")
            return True
        return bool(self._protected)

    def _hurry(self) -> None:
        """Each thing only once: signals that come faster than it is done would pile their handlers up."""
        if not self._hurried:
            self._hurried = True
            self._execution.abort.set()
            self.fleet.hurry.set()
        if self._protected and self._protected != self._said:
            self._said = self._protected
            self.listener.warn(self._protected)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and self.began and not self.ended:
            with suppress(StoreError):  # the first failure is the one to report
                self.finish("failed", error=str(error) or None)
        self._reachable.close()

    def protect_the_report(self) -> None:
        """After an interrupted rollout, more Ctrl-C must not cost the user the state of each host."""
        if self._protected:
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def _stop(self, request: control.CancelRequest) -> None:
        if not self.cancel.is_set():
            self._cancelled_by = request.by
            self.listener.warn(f"{request.by} cancelled this run")
            self.cancel.set()
        if request.force and not self._execution.abort.is_set() and not self.ended:
            self._execution.abort.set()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _describe(self) -> control.ActiveRun:
        hosts = list(self.inventory.hosts)
        return control.active_run(self._record, short_hostname(), hosts, stopping=self.cancel.is_set())

    def _members(self) -> tuple[MemberRecord, ...]:
        def up(member: Member) -> bool | None:
            if not member.alive or member.name in self.inventory.unreachable:
                return False
            return member.name in self.inventory.hosts or None

        if self.fleet.embedded and not self.options.monitoring:  # it says nothing of a cluster's members
            return ()
        return tuple(MemberRecord(each.name, up(each), each.drained) for each in self.fleet.members.values())

    def _save(self) -> RunRecord:
        hosts, topologies = [], {}
        for host in self.inventory.hosts.values():
            machine = self.fleet.machine(host.name)
            if machine.fingerprint not in topologies:
                topologies[machine.fingerprint] = topology.to_xml(machine)
            hosts.append(
                HostRecord(
                    host.name, host.ip, host.accelerator, host.versions, host.site_env, machine.fingerprint
                )
            )
        secrets = self._execution.secrets
        record = replace(
            secrets.scrub(replace(self._record, playbook_text=None)),
            playbook_text=self._record.playbook_text and secrets.yaml(self._record.playbook_text),
            hosts=secrets.scrub(tuple(hosts)),
            topologies=topologies,
            members=self._members(),
            address=self.fleet.shared.address if self.fleet.shared else None,
            detached=self.options.detached,
        )
        self.store.save_run(record)
        return record


@contextmanager
def open_run(
    source: Playbook | str, options: Options, listener: Listener | None = None, kind: RunKind = "apply"
) -> Iterator[Run]:
    """`source` is the playbook, or the name of a run that has none and makes its own cells."""
    listener = listener or Listener()
    playbook = None if isinstance(source, str) else source
    record = _new_record(source, kind)
    only = parse_hosts(options.hosts) if options.hosts is not None else None
    skip_unreachable = options.skip_unreachable or options.monitoring
    listener.progress("connecting")
    with (
        ExitStack() as signals,  # our handlers stay while the fleet closes
        Store() as store,
        open_fleet(options.address, run_id=record.id, purpose=f"{kind} {record.name}") as fleet,
    ):
        inventory = LiveInventory(fleet, only, skip_unreachable=skip_unreachable)
        secrets = known_secrets(playbook) if playbook else Secrets(os.environ)
        cancel = threading.Event()
        execution = Execution(
            fleet, store, record.id, listener, secrets, cancel, options.force, options.wait_s
        )
        run = Run(record, playbook, options, inventory, execution)
        signals.callback(run.protect_the_report)
        signals.enter_context(cancel_on_signals(cancel, run.may_wait))
        listener.progress("planning")
        with run:
            yield run


def _new_record(source: Playbook | str, kind: RunKind) -> RunRecord:
    name = source if isinstance(source, str) else source.name
    command = ("clusterctl", *sys.argv[1:])
    record = RunRecord(new_run_id(), name, kind, "running", time.time(), command=command, version=__version__)
    if isinstance(source, str):
        return record
    source.require_vars()
    return replace(record, playbook_path=str(source.path), playbook_text=source.text, vars=source.vars)
