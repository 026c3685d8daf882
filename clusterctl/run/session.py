"""A connected fleet and one recorded run: what apply, diagnose and tune all stand on.

with open_session(playbook, options, listener, kind="tune") as session:
    placed = session.planner.steps()[0]
    record = session.execute(session.planner.cell(placed, matrix, hosts))
    run = session.finish("ok")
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
from types import FrameType

from clusterctl import __version__, topology
from clusterctl.fleet.files.receive import put_files
from clusterctl.fleet.fleet import Fleet, open_fleet
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.records import Diagnosis, HostRecord, RunKind, RunRecord, RunStatus, StepRecord
from clusterctl.model.secrets import Secrets
from clusterctl.plan import verbs
from clusterctl.plan.hosts import LiveInventory
from clusterctl.plan.planner import Planner
from clusterctl.plan.verb import Cell
from clusterctl.playbook.hosts import parse_hosts
from clusterctl.playbook.loading import Playbook, load_playbook
from clusterctl.run.listener import Listener
from clusterctl.run.runner import Execution, learn_secrets
from clusterctl.store import Store, StoreError, new_run_id

HEARTBEAT_S = 10


@dataclass(frozen=True, slots=True)
class Options:
    address: str | None = None
    hosts: str | None = None
    skip_unreachable: bool = False
    wait_s: float = 0
    force: bool = False


def load(path: Path, settings: Sequence[str] = ()) -> Playbook:
    """Read and check a playbook, with --set's VAR=VALUE settings."""
    return load_playbook(path, verbs.SPECS, settings)


def known_secrets(playbook: Playbook) -> Secrets:
    secrets = Secrets(os.environ, playbook.vars)
    for node in playbook.root.walk():
        if isinstance(node.value, str) and "{{" not in node.value:
            secrets.learn({node.key: node.value})
    return secrets


class Session:
    """The run is first stored when something is executed, so a playbook mistake leaves no record."""

    def __init__(
        self, planner: Planner, inventory: LiveInventory, execution: Execution, kind: RunKind
    ) -> None:
        self.planner = planner
        self.inventory = inventory
        self.fleet: Fleet = execution.fleet
        self.store = execution.store
        self.cancel = execution.cancel  # set by Ctrl-C or SIGTERM, once the run has begun
        self.began = self.ended = False
        self._execution = execution
        self._lock = threading.Lock()
        self._shipped: set[tuple[str, str]] = set()
        playbook = planner.playbook
        self._run = RunRecord(
            planner.run_id,
            playbook.name,
            kind,
            "running",
            time.time(),
            command=("clusterctl", *sys.argv[1:]),
            playbook_path=str(playbook.path),
            playbook_text=playbook.text,
            vars=playbook.vars,
            version=__version__,
        )

    def run(self, cells: Sequence[Cell]) -> tuple[StepRecord, ...]:
        """Execute cells in order. Of a group that was retried, the last attempt's records are returned."""
        with self._lock:
            learn_secrets(self._execution.secrets, cells)
            self._ship()
            if not self.began:
                self._save()
                self.began = True
        return self._execution.run(cells)

    def execute(self, cell: Cell) -> StepRecord:
        """Execute one cell. Several threads may do so at once, on cells that were planned beforehand."""
        return self.run([replace(cell, within=())])[0]

    def warn(self, message: str) -> None:
        self._run = replace(self._run, warnings=(*self._run.warnings, message))
        self._execution.listener.warn(self._execution.secrets.text(message))

    def finish(
        self, status: RunStatus, *, diagnosis: Diagnosis | None = None, error: str | None = None
    ) -> RunRecord:
        """Store the run's end. If it was interrupted, that is its status."""
        self.ended = True
        status = "interrupted" if self.cancel.is_set() else status
        self._run = replace(self._run, status=status, ended_at=time.time(), diagnosis=diagnosis, error=error)
        return replace(self._save(), steps=tuple(self._execution.steps))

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
        run = replace(
            secrets.scrub(replace(self._run, playbook_text=None)),
            playbook_text=secrets.yaml(self.planner.playbook.text),
            hosts=secrets.scrub(tuple(hosts)),
            topologies=topologies,
        )
        self.store.save_run(run)
        return run

    def _ship(self) -> None:
        wanted = {
            host: ({target: path.read_bytes() for target, path in new},)
            for host, files in self.planner.files.items()
            if (new := [each for each in files.items() if (host, each[0]) not in self._shipped])
        }
        for host, answer in self.fleet.call(put_files, wanted).items() if wanted else ():
            if isinstance(answer, ClusterctlError):
                raise answer
            self._shipped |= {(host, target) for target in wanted[host][0]}


@contextmanager
def open_session(
    playbook: Playbook, options: Options, listener: Listener | None = None, kind: RunKind = "apply"
) -> Iterator[Session]:
    listener = listener or Listener()
    playbook.require_vars()
    only = parse_hosts(options.hosts) if options.hosts is not None else None
    run_id = new_run_id()
    with ExitStack() as stack:
        store = stack.enter_context(Store())
        listener.progress("connecting")
        fleet = stack.enter_context(
            open_fleet(options.address, run_id=run_id, purpose=f"{kind} {playbook.name}")
        )
        inventory = LiveInventory(fleet, only, skip_unreachable=options.skip_unreachable)
        execution = Execution(
            fleet,
            store,
            run_id,
            playbook.name,
            listener,
            known_secrets(playbook),
            threading.Event(),
            options.force,
            options.wait_s,
        )
        session = Session(Planner(playbook, inventory, run_id), inventory, execution, kind)
        stack.enter_context(_cancel_on_signals(session))
        stack.enter_context(_heartbeat(session, run_id))
        listener.progress("planning")
        try:
            yield session
        except BaseException as error:
            if session.began and not session.ended:
                with suppress(StoreError):  # the first failure is the one to report
                    session.finish("failed", error=str(error) or None)
            raise


@contextmanager
def _cancel_on_signals(session: Session) -> Iterator[None]:
    """One signal stops the ranks and keeps the run. A second leaves at once, and the lease cleans up."""

    def handle(number: int, frame: FrameType | None) -> None:
        orderly = session.began and not session.cancel.is_set()
        session.cancel.set()
        if not orderly:
            raise KeyboardInterrupt

    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it must stay ignored
        wanted.append(signal.SIGHUP)
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in wanted if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def _heartbeat(session: Session, run_id: str) -> Iterator[None]:
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(HEARTBEAT_S):
            if session.began:
                with suppress(StoreError):  # the next step's save reports it
                    session.store.heartbeat(run_id)

    thread = threading.Thread(target=beat, name="store heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(HEARTBEAT_S)
