"""The hosts of one run: attach to their agents, launch on them, call into them, lock them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from clusterctl.fleet import locks
from clusterctl.fleet.agent import gpu_users
from clusterctl.fleet.cluster import Cluster, Member, connect, members, slurm
from clusterctl.fleet.launch import RunningLaunch
from clusterctl.fleet.links import Answers, Heartbeat, Link, Transport, by_reason, gather
from clusterctl.fleet.network import Silence, dial_all
from clusterctl.model.errors import UnreachableError, suggest
from clusterctl.model.hosts import Host, fold
from clusterctl.model.launch import Launch, Outcome, Output

if TYPE_CHECKING:
    from clusterctl.topology import Machine

T = TypeVar("T")

_ATTACH_S = 90.0  # a first agent imports Ray, perhaps from a busy file server
_PROMPT_S = 1.0  # a host that has not answered by then is dialled, to tell a slow one from a dead one
_DETACH_S = 15.0


class Agents(Protocol):
    """How agents are reached: as Ray actors (fleet.ray.actor)."""

    def name(self, member: Member) -> str: ...

    def reach(self, member: Member) -> Transport: ...

    def retire_others(self, members: list[Member]) -> None: ...

    @staticmethod
    def share(data: bytes) -> object: ...


@dataclass(frozen=True, slots=True)
class Attached:
    hosts: tuple[Host, ...]
    left_out: Mapping[str, str]  # each with the reason


@contextlib.contextmanager
def open_fleet(address: str | None, *, run_id: str, purpose: str = "") -> Iterator[Fleet]:
    with connect(address, run_id) as cluster:
        from clusterctl.fleet.ray.actor import Actors

        with contextlib.closing(Fleet(cluster, Actors(cluster), run_id, purpose)) as fleet:
            yield fleet


class Fleet:
    """Every method may be called from several threads at once."""

    def __init__(self, cluster: Cluster, agents: Agents, run_id: str, purpose: str = "") -> None:
        self.embedded = cluster.embedded
        self.members = cluster.members
        self.shared = cluster.shared
        # Makes an argument for `each`, not nested in another, that arrives as a buffer, once a host.
        # It can be sent to an agent, and called there.
        self.share: Callable[[bytes], Any] = agents.share
        self.hurry = threading.Event()  # once set, no job gets more than the default grace
        self._agents = agents
        self._here = (cluster.local.ip, cluster.local.port) if cluster.local else None
        self._run_id = run_id
        self._holder = _describe(run_id, purpose)
        self._mark = secrets.token_hex(6)  # begins the name of each of our leases and jobs
        self._jobs = itertools.count()
        self._hosts: dict[str, Host] = {}
        self._machines: dict[str, Machine] = {}
        self._warnings: dict[str, list[str]] = {}
        self._attaching = threading.Lock()
        self._heartbeat = Heartbeat()
        self._links = self._heartbeat.links
        self._leases_s: dict[str, float] = {}  # of the jobs that run
        if not cluster.embedded:
            self._heartbeat.watch_head(cluster.address)

    def refresh(self) -> None:
        """Learn of hosts that have joined, left or been drained since the fleet was opened."""
        if self.shared and not self._heartbeat.head_lost:
            self.members = members.workers(members.read(self.shared))

    def attach(self, names: Iterable[str], *, skip_unreachable: bool = False) -> Attached:
        """Start or find each host's agent, take a lease and gather facts. A lost host is tried anew."""
        wanted = list(dict.fromkeys(names))
        with self._attaching:
            left_out = {name: why for name in wanted if (why := self._absent(name))}
            if skip_unreachable or not left_out:
                fresh = [name for name in wanted if name not in left_out and not self._attached(name)]
                left_out |= self._attach([self.members[name] for name in fresh])
        if left_out and not skip_unreachable:
            raise self._unreachable(left_out)
        return Attached(tuple(self._hosts[name] for name in wanted if name not in left_out), left_out)

    def host(self, name: str) -> Host:
        self._link(name)
        return self._hosts[name]

    def machine(self, name: str) -> Machine:
        self._link(name)
        return self._machines[name]

    def launch(self, launch: Launch, on_output: Callable[[Output], None], cancel: threading.Event) -> Outcome:
        """Returns when every process is gone; those of a lost host are left to its guard."""
        links = {name: self._link(name) for name in launch.hosts}
        addresses = {name: self._hosts[name].ip for name in links}
        job = f"{self._mark}.{next(self._jobs)}"
        launch = launch if self.shared else slurm.with_rank_variables(launch)
        running = RunningLaunch(launch, job, links, addresses, cancel, self.hurry)
        self._leases_s[job] = launch.lease_s
        self._heartbeat.lease_s = max(self._leases_s.copy().values())  # it holds until the next launch
        self._heartbeat.watchers.add(running.watch)
        try:
            outcome = running.run(on_output)
        finally:
            self._heartbeat.watchers.discard(running.watch)
            del self._leases_s[job]
        outcome = slurm.judged(outcome, cancel)
        once = by_reason((name, text) for name in links for text in self._warnings.pop(name, ()))
        return dataclasses.replace(outcome, warnings=(*outcome.warnings, *once))

    def each(
        self,
        function: Callable[..., T],
        hosts: Iterable[str] | Mapping[str, tuple[Any, ...]],
        *args: Any,
        timeout_s: float = 60,
        cancel: threading.Event | None = None,
    ) -> Answers[T]:
        """Run a module-level function on all these hosts at once, in their agents.

        A mapping gives each host its own arguments, which come before `args`. At the deadline or the
        cancel we stop waiting; a function that has begun runs on.
        """
        pickled = pickle.dumps(function)
        own = hosts if isinstance(hosts, Mapping) else dict.fromkeys(hosts, ())
        sent = {name: self._link(name).send("call", pickled, *own[name], *args) for name in own}
        return gather(sent, timeout_s, cancel)

    @contextlib.contextmanager
    def exclusive(
        self,
        hosts: Iterable[str],
        *,
        wait_s: float = 0,
        cancel: threading.Event | None = None,
        on_wait: Callable[[str], None] | None = None,
        name: str = "bench",
    ) -> Iterator[None]:
        """Hold the lock `name` on these hosts. `on_wait` is told, in words, whom it waits for."""
        links = {host: self._link(host) for host in hosts}
        locks.acquire(links, name, wait_s, cancel, on_wait)
        try:
            yield
        finally:
            locks.release(links.values(), name)

    def gpu_users(self, hosts: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Processes other than this run's on each host's GPUs. Only hosts that have some are in it."""
        args = {
            name: (self.host(name).accelerator, [gpu.busid for gpu in self.machine(name).gpus], self._mark)
            for name in hosts
        }
        return {name: users for name, users in self.each(gpu_users.find, args).all().items() if users}

    def close(self) -> None:
        """Give the leases back. A host that does not answer finds out when its own expires."""
        gather({name: link.send("detach") for name, link in list(self._links.items())}, _DETACH_S)
        self._heartbeat.stop()
        for link in self._links.values():
            link.lose("the run is over")

    def _link(self, name: str) -> Link:
        if name not in self._links:
            self.attach([name])
        return self._links[name]

    def _attached(self, name: str) -> bool:
        return name in self._links and not self._links[name].lost

    def _absent(self, name: str) -> str | None:
        if name not in self.members:
            return "not a member of the cluster"
        if name in self._links and self._links[name].lost and (why := slurm.ending()):
            return why
        return self._heartbeat.head_lost if self.members[name].alive else "its Ray node is dead"

    def _attach(self, fresh: list[Member], again: bool = True) -> dict[str, str]:
        """Returns those that failed, with the reason."""
        if fresh and (why := self._heartbeat.dial_head()):  # Ray would wait for the head without end
            return {member.name: why for member in fresh}
        links, answers = {}, {}
        for member in fresh:
            silence = Silence((member.ip, member.port) if member.port else None)
            link = Link(
                member.name, self._agents.name(member), self._agents.reach(member), self._mark, silence
            )
            links[member.name] = link
            answers[member.name] = self._greet(link, member)
        if fresh:
            self._agents.retire_others(fresh)
        gather(answers, _PROMPT_S)
        undialled = self._dial([member for member in fresh if not answers[member.name].done()], links)
        failed = {}
        for name, error in gather(answers, _ATTACH_S).errors.items():
            links[name].lose(error.message)
            failed[name] = links[name].lost or error.message
        # An agent that had just died, or was just being replaced, is started anew.
        retried = [self.members[name] for name in failed if links[name].refused and name not in undialled]
        if again and retried:
            time.sleep(0.5)
            failed = {name: why for name, why in failed.items() if self.members[name] not in retried}
            failed |= self._attach(retried, again=False)
        return failed

    def _greet(self, link: Link, member: Member) -> Future[None]:
        """The lease is kept up from the moment of the answer, however long other hosts take."""
        attached: Future[None] = Future()

        def note(answer: Future[Any]) -> None:
            if error := answer.exception():
                attached.set_exception(error)
                return
            name = member.name
            self._hosts[name], self._machines[name], self._warnings[name] = answer.result()
            self._links[name] = link
            attached.set_result(None)

        about = self._run_id, self._holder, member.name, member.ip, dict(member.labels), self._here
        link.send("attach", *about).add_done_callback(note)
        return attached

    def _dial(self, fresh: list[Member], links: Mapping[str, Link]) -> set[str]:
        """Give up at once on those whose raylet takes no connection: Ray would wait a minute."""
        peers = {each.name: (each.ip, each.port) for each in fresh if each.port and not self.embedded}
        problems = dial_all(peers) if peers else {}
        for name, problem in problems.items():
            links[name].lose(f"its Ray node does not answer ({problem})")
        return set(problems)

    def _unreachable(self, left_out: Mapping[str, str]) -> UnreachableError:
        unknown = [name for name in left_out if name not in self.members]
        if unknown and self.embedded:
            hint = (
                f"this host has joined no cluster, so there is only {fold(self.members)}; see `clusterctl up`"
            )
        elif unknown:
            hint = suggest(unknown[0], self.members)
        else:
            hint = f"See `clusterctl nodes`. Add --skip-unreachable to run without {fold(left_out)}."
        return UnreachableError("; ".join(by_reason(left_out.items())), hint=hint)


def _describe(run_id: str, purpose: str) -> str:
    what = f"run {run_id} ({purpose})" if purpose else f"run {run_id}"
    return f"{what} of {members.user_at_host()}, pid {os.getpid()}"
