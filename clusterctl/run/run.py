"""One run, whoever drives it: a connected fleet, a planner, and the record in the store.

with open_run(playbook, options, listener, kind="tune") as run:
    placed = run.planner.steps()[0]
    step = run.execute(run.planner.cell(placed, matrix, hosts))
    record = run.finish("ok")
"""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from clusterctl import __version__, topology
from clusterctl.fleet.files.transfer import put_files
from clusterctl.fleet.fleet import Fleet, open_fleet
from clusterctl.model.hosts import Host
from clusterctl.model.records import Diagnosis, HostRecord, RunKind, RunRecord, RunStatus, StepRecord
from clusterctl.model.secrets import Secrets
from clusterctl.plan.hosts import LiveInventory
from clusterctl.plan.planner import Planner
from clusterctl.plan.verb import Cell
from clusterctl.plan.verbs import VERBS
from clusterctl.playbook.hosts import HostSelector, parse_hosts
from clusterctl.playbook.loading import Playbook, load_playbook
from clusterctl.run.listener import Listener
from clusterctl.run.runner import Execution, learn_secrets
from clusterctl.run.signals import cancel_on_signals
from clusterctl.store import Store, StoreError, new_run_id

HEARTBEAT_S = 10


@dataclass(frozen=True, slots=True)
class Options:
    address: str | None = None
    hosts: str | None = None
    skip_unreachable: bool = False
    wait_s: float = 0
    force: bool = False
    monitoring: bool = False  # leave out hosts that are busy or do not answer


def load(path: Path, settings: Sequence[str] = ()) -> Playbook:
    """Read and check a playbook, with --set's VAR=VALUE settings."""
    return load_playbook(path, VERBS, settings)


def known_secrets(playbook: Playbook) -> Secrets:
    secrets = Secrets(os.environ, playbook.vars)
    for node in playbook.root.walk():
        if isinstance(node.value, str) and "{{" not in node.value:
            secrets.learn({node.key: node.value})
    return secrets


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
        self._planner = playbook and Planner(playbook, inventory, record.id)
        self._execution = execution
        self._lock = threading.Lock()
        self._shipped: set[tuple[str, str]] = set()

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
            learn_secrets(self._execution.secrets, cells)
            self._ship()
            if not self.began:
                self._save()
                self.began = True
                self.listener.run_began(self.id, len(cells))
        return self._execution.run(cells)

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
        status = "interrupted" if self.cancel.is_set() else status
        self._record = replace(
            self._record, status=status, ended_at=time.time(), diagnosis=diagnosis, error=error
        )
        return replace(self._save(), steps=tuple(self._execution.steps))

    def may_wait(self, earlier_signals: int) -> bool:
        """One signal stops the ranks and keeps the run. A second leaves at once, and the lease cleans up."""
        return self.began and not earlier_signals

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
        )
        self.store.save_run(record)
        return record

    def _ship(self) -> None:
        """Send the files that planning made, such as a topology for NCCL."""
        wanted = {
            host: ({target: path.read_bytes() for target, path in new},)
            for host, files in (self._planner.files if self._planner else {}).items()
            if (new := [each for each in files.items() if (host, each[0]) not in self._shipped])
        }
        self.fleet.each(put_files, wanted, cancel=self.cancel).all()
        self._shipped |= {(host, target) for host, (files,) in wanted.items() for target in files}


@contextmanager
def open_run(
    source: Playbook | str, options: Options, listener: Listener | None = None, kind: RunKind = "apply"
) -> Iterator[Run]:
    """`source` is the playbook, or the name of a run that has none and makes its own cells."""
    listener = listener or Listener()
    playbook = None if isinstance(source, str) else source
    record = _new_record(source, kind)
    only = parse_hosts(options.hosts) if options.hosts is not None else None
    with ExitStack() as stack:
        store = stack.enter_context(Store())
        listener.progress("connecting")
        fleet = stack.enter_context(
            open_fleet(options.address, run_id=record.id, purpose=f"{kind} {record.name}")
        )
        inventory = LiveInventory(
            fleet, only, skip_unreachable=options.skip_unreachable or options.monitoring
        )
        execution = Execution(
            fleet,
            store,
            record.id,
            record.name,
            listener,
            known_secrets(playbook) if playbook else Secrets(os.environ),
            threading.Event(),
            options.force,
            options.wait_s,
        )
        run = Run(record, playbook, options, inventory, execution)
        stack.enter_context(cancel_on_signals(run.cancel, run.may_wait))
        stack.enter_context(_heartbeat(run))
        listener.progress("planning")
        try:
            yield run
        except BaseException as error:
            if run.began and not run.ended:
                with suppress(StoreError):  # the first failure is the one to report
                    run.finish("failed", error=str(error) or None)
            raise


def _new_record(source: Playbook | str, kind: RunKind) -> RunRecord:
    name = source if isinstance(source, str) else source.name
    command = ("clusterctl", *sys.argv[1:])
    record = RunRecord(new_run_id(), name, kind, "running", time.time(), command=command, version=__version__)
    if isinstance(source, str):
        return record
    source.require_vars()
    return replace(record, playbook_path=str(source.path), playbook_text=source.text, vars=source.vars)


@contextmanager
def _heartbeat(run: Run) -> Iterator[None]:
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(HEARTBEAT_S):
            if run.began:
                with suppress(StoreError):  # the next step's save reports it
                    run.store.heartbeat(run.id)

    thread = threading.Thread(target=beat, name="store heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(HEARTBEAT_S)
