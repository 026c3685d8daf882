"""Runs seen from outside their process: what runs now, waiting for one, and cancelling it.

A request to cancel goes two ways: as a file in the run's folder, for whoever shares the store, and as a
key at the cluster's head, for every other host. The controller removes it to show that it has heard.
"""

from __future__ import annotations

import fcntl
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from clusterctl.model.errors import ClusterctlError, InputError, UnreachableError
from clusterctl.model.paths import short_hostname, user_name, write_file
from clusterctl.model.records import RunRecord, RunStatus
from clusterctl.store import Store, StoreError, codec

if TYPE_CHECKING:
    from clusterctl.fleet.ray.head import Head

INTERRUPTED = 130
HEARTBEAT_S = 10
POLL_S = 0.2
CLUSTER_POLL_S = 1.0
ANSWER_S = 30  # how long a controller may take to hear a cancel, or to exit after its run

CANCEL_FILE = "cancel"
CONTROLLER_LOG = "controller.txt"  # a detached controller's own messages; locked while it lives
_RUNS, _CANCELS = "runs/", "cancel/"


@dataclass(frozen=True, slots=True)
class ActiveRun:
    run: str
    playbook: str
    user: str
    controller: str  # the host that drives it
    hosts: tuple[str, ...]
    started_at: float
    stopping: bool = False
    unreachable: bool = False  # its controller does not answer, so it may be over


@dataclass(frozen=True, slots=True)
class CancelRequest:
    by: str
    force: bool  # as a second Ctrl-C: no grace, and no `always` steps


@dataclass(frozen=True, slots=True)
class Cancelled:
    run: str
    state: RunStatus | Literal["stopping"] = "stopping"  # or how it had already ended


@dataclass(frozen=True, slots=True)
class _Entry:
    job: str  # the controller's connection to the cluster, which ends when it dies
    active: ActiveRun


def exit_status(run: RunRecord) -> int:
    return {"ok": 0, "interrupted": INTERRUPTED}.get(run.status, 1)


def active_run(run: RunRecord, controller: str, hosts: Iterable[str], *, stopping: bool = False) -> ActiveRun:
    return ActiveRun(run.id, run.name, user_name(), controller, tuple(hosts), run.started_at, stopping)


def list_active(store: Store, address: str | None) -> list[ActiveRun]:
    """The cluster's runs and this store's, oldest first."""
    with _cluster(address) as shared:
        found = _on_cluster(shared, dial=True) if shared else {}
    for run, host in store.running():
        # Of another host's process the cluster knows at once that it died, and the store only in time.
        if run.id not in found and (host == short_hostname() or not shared or run.address != shared.address):
            found[run.id] = active_run(run, host, (each.name for each in run.hosts))
    return sorted(found.values(), key=lambda each: each.started_at)


def cancel(store: Store, ref: str, address: str | None = None, *, force: bool = False) -> Cancelled:
    """Ask a run to stop, and return once it has heard."""
    request = codec.dumps(CancelRequest(f"{user_name()}@{short_hostname()}", force))
    try:
        run = store.header(ref)
    except InputError:
        with _cluster(address) as shared:
            if not (shared and (active := _named(shared, ref))):
                raise
            return _cancel_on_cluster(shared, active.run, request)
    if run.status != "running":
        return Cancelled(run.id, run.status)
    if run.address and (run, short_hostname()) not in store.running():
        # A new file can take a minute to show on another host's NFS mount.
        with ExitStack() as stack:
            shared = None
            with suppress(UnreachableError):
                shared = stack.enter_context(_cluster(address or run.address))
            if shared and run.id in _on_cluster(shared):
                return _cancel_on_cluster(shared, run.id, request)
    path = store.folder(run.id, make=True) / CANCEL_FILE
    write_file(draft := path.with_suffix(f".{os.getpid()}"), request)
    draft.replace(path)
    _await_answer(run.id, lambda: not path.exists() or store.header(run.id).status != "running")
    return Cancelled(run.id)


def find(store: Store, ref: str) -> RunRecord:
    """A run's header. If the run is only in another store, the error says where."""
    try:
        return store.header(ref)
    except InputError as error:
        with suppress(ClusterctlError), _cluster(None) as shared:
            if shared and (run := _named(shared, ref)):
                error.message = f"run {run.run} is not in this host's store"
                error.hint = f"{run.user} started it on {run.controller}; run this command there"
        raise


def wait(store: Store, ref: str, timeout_s: float = math.inf) -> RunRecord:
    """The run once it is over, and once a detached controller has written its files. Raises TimeoutError."""
    run_id = find(store, ref).id
    if not _until(lambda: store.header(run_id).status != "running", timeout_s):
        raise TimeoutError(f"run {run_id} is still running after {timeout_s:g} s")
    _until(lambda: not _locked(store.folder(run_id) / CONTROLLER_LOG), ANSWER_S)
    return store.get(run_id)


def afterword(store: Store, run: RunRecord) -> tuple[str, int]:
    """What a detached controller said, such as that it could not write --junit, and the exit status."""
    path = store.folder(run.id) / CONTROLLER_LOG
    text = path.read_text(errors="replace").strip() if path.exists() else ""
    return text, exit_status(run) or int("\nerror: " in f"\n{text}")


@contextmanager
def reachable(
    store: Store,
    shared: Head | None,
    describe: Callable[[], ActiveRun],
    stop: Callable[[CancelRequest], None],
) -> Iterator[None]:
    """In the controller: show that the run is alive, and call `stop` for each request to cancel it."""
    over = threading.Event()
    # Two threads, so that neither a hung disk nor a silent head keeps the other from being heard.
    threads = [threading.Thread(target=_watch_store, args=(store, describe().run, stop, over), daemon=True)]
    if shared:
        about = shared, shared.job, describe, stop, over
        threads.append(threading.Thread(target=_watch_cluster, args=about, daemon=True))
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for thread in threads:
            thread.join(2 * CLUSTER_POLL_S)


def _watch_store(
    store: Store, run_id: str, stop: Callable[[CancelRequest], None], over: threading.Event
) -> None:
    request, beat_at = store.folder(run_id) / CANCEL_FILE, time.monotonic()
    while not over.wait(POLL_S):
        with suppress(OSError, codec.BadRecord):
            stop(codec.loads(CancelRequest, request.read_bytes()))
            request.unlink()
        if time.monotonic() - beat_at >= HEARTBEAT_S:
            beat_at = time.monotonic()
            with suppress(StoreError):  # the next step's save reports it
                store.heartbeat(run_id)


def _watch_cluster(
    shared: Head,
    job: str,
    describe: Callable[[], ActiveRun],
    stop: Callable[[CancelRequest], None],
    over: threading.Event,
) -> None:
    run_id, told = describe().run, None
    while True:
        with suppress(ClusterctlError):  # a head that is gone ends the run by another way
            if request := told and shared.get(_CANCELS + run_id):
                stop(codec.loads(CancelRequest, request))
            if (now := describe()) != told:
                shared.put(_RUNS + run_id, codec.dumps(_Entry(job, now)).encode())
                told = now
            if request:
                shared.delete(_CANCELS + run_id)
        if over.wait(CLUSTER_POLL_S):
            break
    with suppress(ClusterctlError):
        shared.delete(_RUNS + run_id)


@contextmanager
def _cluster(address: str | None) -> Iterator[Head | None]:
    from clusterctl.fleet.cluster.connection import choose_address, shared_state

    with shared_state(chosen) if (chosen := choose_address(address)) else nullcontext() as shared:
        yield shared


def _on_cluster(shared: Head, *, dial: bool = False) -> dict[str, ActiveRun]:
    """The head takes minutes to give up on a host that lost power. `dial` asks each controller itself."""
    from clusterctl.fleet.network import dial_all

    found, addresses = {}, {}
    for key, value in shared.items(_RUNS).items():
        entry = codec.loads(_Entry, value)
        if address := shared.job_address(entry.job):
            found[entry.active.run], addresses[entry.active.run] = entry.active, address
        else:
            shared.delete(_CANCELS + entry.active.run)
            shared.delete(key)
    silent = dial_all(addresses) if dial else {}
    return {run_id: replace(each, unreachable=run_id in silent) for run_id, each in found.items()}


def _named(shared: Head, start: str) -> ActiveRun | None:
    found = [each for run_id, each in _on_cluster(shared).items() if start and run_id.startswith(start)]
    return found[0] if len(found) == 1 else None


def _cancel_on_cluster(shared: Head, run_id: str, request: str) -> Cancelled:
    shared.put(_CANCELS + run_id, request.encode())

    def heard() -> bool:
        return not shared.get(_CANCELS + run_id) or run_id not in _on_cluster(shared)

    if not _until(heard, 2 * CLUSTER_POLL_S):
        active = _on_cluster(shared, dial=True).get(run_id)
        if active and active.unreachable and not heard():
            raise UnreachableError(
                f"run {run_id} cannot be told to stop: clusterctl on {active.controller} does not answer",
                hint="its ranks stop when their lease runs out. If that host comes back first, the run stops",
            )
        _await_answer(run_id, heard)
    shared.delete(_CANCELS + run_id)
    return Cancelled(run_id)


def _await_answer(run_id: str, heard: Callable[[], bool]) -> None:
    if not _until(heard, ANSWER_S):
        raise UnreachableError(
            f"run {run_id} has not answered in {ANSWER_S} s; its clusterctl process may be paused or cut off",
            hint="the run stops when that process goes on; `clusterctl ps` shows its host",
        )


def _until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline, pause_s = time.monotonic() + timeout_s, 0.01
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause_s := min(POLL_S, pause_s * 1.5))
    return True


def _locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
