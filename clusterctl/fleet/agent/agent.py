"""The agent: one a host, shared by every run. It knows nothing of Ray, and does nothing unless asked."""

import asyncio
import concurrent.futures
import contextlib
import pickle
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clusterctl.fleet.agent import environment, facts
from clusterctl.fleet.agent.guards import Guards
from clusterctl.fleet.agent.job import Job, Site
from clusterctl.fleet.agent.mpi import MpiJob, remove_stale_folders
from clusterctl.fleet.events import Ended, Event, LeaseExpired, MpiPlan, NoLease, Order, Tunnel, TunnelClosed
from clusterctl.fleet.links import Transport
from clusterctl.fleet.locks import HeldLocks
from clusterctl.fleet.network import BEAT_S, TICK_S, Silence
from clusterctl.model import paths
from clusterctl.model.errors import ClusterctlError, WorkError
from clusterctl.model.hosts import Host
from clusterctl.model.launch import LEASE_S
from clusterctl.node.rendezvous import reserve_port

if TYPE_CHECKING:
    from clusterctl.topology import Machine


class Lease:
    """All that one controller has on this host. It ends when the controller detaches or falls silent."""

    def __init__(self, site: Site, holder: str, controller: tuple[str, int] | None) -> None:
        self.seconds = LEASE_S
        self.silence = Silence(controller)
        self.site = site
        self.locks = HeldLocks(holder)
        self.jobs: dict[str, Job] = {}  # until the controller has heard their last event
        self.running: dict[str, asyncio.Task[None]] = {}
        self.stopped_early: set[str] = set()  # calls may overtake each other
        self.ports: dict[str, socket.socket] = {}  # reserved, by job
        self.timer: asyncio.TimerHandle | None = None

    def release_port(self, job: str) -> None:
        if job in self.ports:
            self.ports.pop(job).close()


class Agent:
    """Lives on one event loop. `on_retired` is called when it has been replaced and its last run is over."""

    def __init__(
        self, find: Callable[[str], Transport], on_retired: Callable[[], None] | None = None
    ) -> None:
        self._find = find
        self._peers: dict[str, asyncio.Task[Transport]] = {}
        self._on_retired = on_retired
        self._warnings = environment.shed_ray_priority()
        self._env = environment.host_environment()
        self._guards = Guards(self._env)
        self._leases: dict[str, Lease] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._ports: deque[int] = deque(maxlen=256)
        self._retiring = self._retired = False
        remove_stale_folders()

    async def do(self, method: str, *args: object) -> tuple[float, Any]:
        """The way in. Returns this host's clock and the answer, which may be a ClusterctlError."""
        try:
            answer = await getattr(self, method)(*args)
        except ClusterctlError as error:
            answer = error.with_traceback(None)
        return time.monotonic(), answer

    async def attach(
        self,
        lease: str,
        run_id: str,
        holder: str,
        name: str,
        ip: str,
        labels: Mapping[str, str],
        controller: tuple[str, int] | None,
    ) -> "tuple[Host, Machine, list[str]]":
        """Take a lease, and look at the host afresh."""
        if self._retired:
            raise NoLease("its agent is being replaced")
        self._retiring = False
        run_dir = Host(name, ip, state_dir=str(paths.host_dir())).run_dir(run_id)
        self._leases[lease] = Lease(Site(name, self._env, Path(run_dir)), holder, controller)
        try:
            host, machine = await _in_thread(facts.gather, name, ip, labels, self._env)
        finally:
            self._tick(lease)
        return host, machine, self._warnings

    async def renew(self, lease: str, lease_s: float, others: Sequence[tuple[str, str]] = ()) -> list[bool]:
        """Pass the renewal on to other agents, each with its lease, and say which of them took it in time."""
        held = self._lease(lease)
        held.seconds = lease_s
        held.silence.heard()
        passed = [asyncio.create_task(self._pass_on(*other, lease_s)) for other in others]
        if passed:
            await asyncio.wait(passed, timeout=BEAT_S / 2)
        return [each.done() and each.result() for each in passed]

    async def detach(self, lease: str) -> None:
        if lease in self._leases:
            await self._close(lease)

    async def retire(self) -> None:
        self._retiring = True
        self._when_idle()

    async def start(self, lease: str, order: Order) -> list[Event]:
        held = self._lease(lease)
        held.seconds = max(held.seconds, order.lease_s)
        kind = MpiJob if order.launcher == "mpi" else Job
        job = held.jobs[order.job] = kind(order, held.site, self._guards.take(held.seconds))
        if not order.keep_port:
            held.release_port(order.job)
        if order.job in held.stopped_early:
            job.stop()
        held.running[order.job] = asyncio.create_task(self._run(held, job))
        return await self.poll(lease, order.job)

    async def poll(self, lease: str, job: str) -> list[Event]:
        """Wait for the job's next events."""
        jobs = self._lease(lease).jobs
        events = await jobs[job].outbox.take()
        self._lease(lease)  # if it expired meanwhile, that is why the ranks ended
        if events and isinstance(events[-1], Ended):
            del jobs[job]
        return events

    async def stop(self, lease: str, job: str, linger_s: float = 0) -> None:
        held = self._lease(lease)
        if job in held.jobs:
            held.jobs[job].stop(linger_s)
        else:
            held.stopped_early.add(job)

    async def hurry(self, lease: str, job: str) -> None:
        if found := self._lease(lease).jobs.get(job):
            found.hurry()

    async def relay(self, lease: str, job: str, message: MpiPlan | Tunnel | TunnelClosed) -> None:
        if isinstance(found := self._lease(lease).jobs.get(job), MpiJob):
            found.receive(message)

    async def free_port(self, lease: str, job: str) -> int:
        """Reserve a port for the job, but none given to a recent job, which may not have bound it yet."""
        ports = self._lease(lease).ports
        with contextlib.ExitStack() as passed_over:
            while (reserved := reserve_port()).getsockname()[1] in self._ports:
                passed_over.enter_context(reserved)
        ports[job] = reserved
        self._ports.append(reserved.getsockname()[1])
        return self._ports[-1]

    async def lock(self, lease: str, name: str, wait_s: float) -> str | None:
        """None once the lock is held; otherwise who holds it."""
        deadline = time.monotonic() + wait_s
        # A blocking flock could not be called off.
        while (holder := self._lease(lease).locks.take(name)) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return holder

    async def unlock(self, lease: str, name: str) -> None:
        self._lease(lease).locks.give_back(name)

    async def call(self, lease: str, function: bytes, *args: object) -> Any:
        self._lease(lease)
        return await _in_thread(_call, function, args)

    async def _run(self, held: Lease, job: Job) -> None:
        try:
            await job.run()
        except Exception as error:
            job.guard.close()
            job.outbox.put(Ended((), error=f"the agent failed: {error!r}"))
        del held.running[job.order.job]
        held.release_port(job.order.job)
        self._guards.give_back(job.guard)

    async def _pass_on(self, agent: str, lease: str, lease_s: float) -> bool:
        if agent not in self._peers:
            self._peers[agent] = asyncio.create_task(_in_thread(self._find, agent))
        try:
            send = await self._peers[agent]
            _, answer = await asyncio.wrap_future(send("renew", lease, lease_s))
        except Exception:  # the controller then asks that agent itself, and learns why
            self._peers.pop(agent, None)
            return False
        return not isinstance(answer, ClusterctlError)

    def _tick(self, lease: str) -> None:
        if not (held := self._leases.get(lease)):
            return
        if held.silence.outlasts(held.seconds):
            self._close(lease)
            return
        for job in held.running:
            held.jobs[job].guard.renew(held.seconds)
        held.timer = asyncio.get_running_loop().call_later(TICK_S, self._tick, lease)

    def _lease(self, lease: str) -> Lease:
        if lease not in self._leases:
            raise LeaseExpired("the lease has expired")
        return self._leases[lease]

    def _close(self, lease: str) -> asyncio.Task[None]:
        task = asyncio.create_task(_wind_up(self._leases.pop(lease)))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        task.add_done_callback(lambda _: self._when_idle())
        return task

    def _when_idle(self) -> None:
        if self._leases or self._closing:
            return
        self._guards.trim(keep=0 if self._retiring else 1)
        if self._retiring and self._on_retired:
            self._retired = True
            self._on_retired()


async def _wind_up(held: Lease) -> None:
    if held.timer:
        held.timer.cancel()
    held.silence.close()
    for job in held.jobs.values():
        job.stop()
    await asyncio.gather(*held.running.values())
    for reserved in held.ports.values():
        reserved.close()
    held.locks.give_back_all()  # only now, so that the next benchmark finds the host quiet
    held.site.remove_empty_folders()


def _call(function: bytes, args: tuple[object, ...]) -> Any:
    try:
        return pickle.loads(function)(*args)
    except ModuleNotFoundError as error:
        raise WorkError(
            f"the Python module {error.name} is missing here", hint="install clusterctl on this host"
        ) from None


async def _in_thread(function: Callable[..., Any], *args: object) -> Any:
    """A thread of its own: in a pool, calls that hang would in time block all others."""
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        try:
            result.set_result(function(*args))
        except ClusterctlError as error:
            result.set_exception(error)
        except BaseException as error:
            traceback.print_exc()  # to the agent's log
            result.set_exception(WorkError(f"{type(error).__name__}: {error}"))

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)
