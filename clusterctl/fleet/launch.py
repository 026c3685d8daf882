"""One launch, seen from the controller: start each host's part, relay what it says, and judge the end."""

import dataclasses
import math
import queue
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from clusterctl.fleet import events
from clusterctl.fleet.links import CANCEL_CHECK_S, Link, by_reason
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.hosts import fold
from clusterctl.model.launch import FREE_PORT, Launch, Outcome, Output, Rank, RankExit

_STOP_S = 27.0  # with the grace, beyond every deadline of the guard's
_MPIRUN_EXIT_S = 15.0  # after its last rank
_MPIRUN_ABORT_S = 4.0  # to say why, once it has begun to kill ranks
_MPI_LINGER_S = 1.0


class RunningLaunch:
    def __init__(
        self,
        launch: Launch,
        job: str,
        links: Mapping[str, Link],
        addresses: Mapping[str, str],
        cancel: threading.Event,
        hurry: threading.Event,
    ) -> None:
        self._launch, self._job, self._links, self._addresses = launch, job, links, addresses
        self._cancel, self._hurry = cancel, hurry
        self._hurried = False
        self._ranks: dict[str, list[Rank]] = {host: [] for host in links}
        for rank in launch.ranks:
            self._ranks[rank.host].append(rank)
        self._inbox: queue.SimpleQueue[tuple[str, Future[Any]]] = queue.SimpleQueue()
        self._deadline = time.monotonic() + (math.inf if launch.timeout_s is None else launch.timeout_s)
        self._busy: set[str] = set()
        self._exits: dict[int, tuple[RankExit, float]] = {}
        self._warnings: list[tuple[str, str]] = []
        self._stopping = False
        self._stopped: Literal["timeout", "interrupted"] | None = None
        self._error: str | None = None
        self._port: int | None = None
        self._mpis: dict[str, events.Mpi] = {}
        self._done: set[str] = set()
        self._mpirun_deadline = math.inf
        self._mpirun_words = ""
        self._mpirun_error: str | None = None

    def run(self, on_output: Callable[[Output], None]) -> Outcome:
        try:
            if self._cancel.is_set():
                self._stopped = "interrupted"
            elif self._choose_port():
                self._start()
                self._relay(on_output)
        except BaseException:
            self._stop()
            self._relay(lambda output: None)
            raise
        return self._outcome()

    def watch(self) -> None:
        """Stop the job if it is time to. The heartbeat calls this too, in case `on_output` is blocked."""
        if self._stopping and self._hurry.is_set() and not self._hurried:
            self._hurried = True
            for host in list(self._busy):
                self._links[host].send("hurry", self._job)
        if self._stopping or not self._busy:
            return
        if self._cancel.is_set() or time.monotonic() >= self._deadline:
            self._stopped = "interrupted" if self._cancel.is_set() else "timeout"
            self._stop()
        elif time.monotonic() >= self._mpirun_deadline:
            self._mpirun_error = "mpirun hung after ranks had ended"
            self._stop()

    def _choose_port(self) -> bool:
        if any(FREE_PORT in text for rank in self._launch.ranks for text in _texts(rank)):
            first = self._launch.ranks[0].host
            try:
                self._port = self._links[first].send("free_port", self._job).result()
            except ClusterctlError as error:
                self._host_failed(first, error.message)
                return False
        return True

    def _start(self) -> None:
        launch, alone = self._launch, len(self._ranks) == 1
        for host, ranks in self._ranks.items():
            mine = tuple(ranks if self._port is None else (_with_port(rank, self._port) for rank in ranks))
            order = events.Order(
                self._job,
                mine,
                launch.launcher,
                launch.mpirun,
                alone,
                launch.stop,
                launch.lease_s,
                launch.keep_port,
            )
            self._links[host].lease_s = max(self._links[host].lease_s, launch.lease_s)
            self._ask(host, "start", order)
            self._busy.add(host)
        if self._stopping:  # the heartbeat saw only some of the hosts
            self._tell_all_to_stop(0)

    def _ask(self, host: str, method: str, argument: object) -> None:
        self._links[host].send(method, argument).add_done_callback(lambda done: self._inbox.put((host, done)))

    def _relay(self, on_output: Callable[[Output], None]) -> None:
        overdue_s, limit_s = 0.0, _STOP_S + self._launch.stop.grace_s
        while self._busy:
            self.watch()
            left_s = math.inf if self._stopping else self._deadline - time.monotonic()
            try:
                host, answer = self._inbox.get(timeout=max(0, min(left_s, CANCEL_CHECK_S)))
            except queue.Empty:
                overdue_s += CANCEL_CHECK_S if self._stopping else 0
                for host in list(self._busy) if overdue_s > limit_s else ():
                    self._host_failed(host, f"its agent did not end the job in {limit_s:.0f} s")
                continue
            for output in self._hear(host, answer):
                on_output(output)

    def _hear(self, host: str, answer: Future[Any]) -> list[Output]:
        """Act on a batch, and ask for the next one before this one's output is handed on."""
        try:
            batch: list[events.Event] = answer.result()
        except events.LeaseExpired as error:  # no fault of the host's
            self._error = error.message
            self._busy.discard(host)
            self._stop()
            return []
        except ClusterctlError as error:
            self._host_failed(host, error.message)
            return []
        if not (batch and isinstance(batch[-1], events.Ended)):
            self._ask(host, "poll", self._job)
        for event in batch:
            self._handle(host, event)
        shift = self._links[host].local_time(time.time() - time.monotonic())
        outputs = (event for event in batch if isinstance(event, Output))
        return [dataclasses.replace(each, at=shift + (each.at or 0)) for each in outputs]

    def _handle(self, host: str, event: events.Event) -> None:
        match event:
            case Output(rank=None):
                self._mpirun_words = (self._mpirun_words + event.data.decode(errors="replace"))[-8192:]
            case events.Failed() if self._launch.launcher:
                self._stop()
            case events.Ended():
                self._ended(host, event)
            case events.Ready():
                self._mpis[host] = event.mpi
                if len(self._mpis) == len(self._links) and not self._stopping:
                    self._start_mpirun()
            case events.Tunnel():
                self._tunnel(event)
            case events.TunnelClosed():
                self._tell_first_host(event)
            case events.RanksDone():
                self._done.add(host)
                if event.killed or len(self._done) == len(self._links):
                    wait_s = _MPIRUN_ABORT_S if event.killed else _MPIRUN_EXIT_S
                    self._mpirun_deadline = min(self._mpirun_deadline, time.monotonic() + wait_s)
            case events.LauncherEnded():
                if not self._stopping:
                    self._mpirun_error = event.error
                self._stop(0 if event.error else _MPI_LINGER_S)

    def _ended(self, host: str, ended: events.Ended) -> None:
        self._busy.discard(host)
        for each, at in ended.exits:
            self._exits[each.rank] = each, self._links[host].local_time(at)
        self._warnings += [(host, warning) for warning in ended.warnings]
        if ended.error:
            self._error = f"{host}: {ended.error}"
            if self._launch.launcher:
                self._stop()

    def _host_failed(self, host: str, why: str) -> None:
        """Dated from when the host last answered, since its peers' failures since then follow from it."""
        self._links[host].send("stop", self._job)
        self._busy.discard(host)
        for rank in self._ranks[host]:
            self._exits[rank.rank] = RankExit(rank.rank, host, error=why), self._links[host].silence.heard_at
        if self._launch.launcher:
            self._stop()

    def _start_mpirun(self) -> None:
        kinds = by_reason(
            (host, f"{mpi.family} {mpi.major}, {mpi.mpirun}") for host, mpi in self._mpis.items()
        )
        if len(kinds) > 1:
            self._error = f"the hosts must have the same MPI at the same path ({'; '.join(sorted(kinds))})"
            self._stop()
            return
        slots = tuple((self._addresses[host], len(ranks)) for host, ranks in self._ranks.items())
        self._tell_first_host(events.MpiPlan(slots, self._launch.mpirun_args))

    def _tell_first_host(self, message: events.MpiPlan | events.TunnelClosed) -> None:
        self._links[self._launch.ranks[0].host].send("relay", self._job, message)

    def _tunnel(self, tunnel: events.Tunnel) -> None:
        for host, address in self._addresses.items():
            if tunnel.address in (address, host):
                self._links[host].send("relay", self._job, tunnel)
                return
        self._error = f"mpirun asked for {tunnel.address}, which is not one of this step's hosts"
        self._stop()

    def _stop(self, linger_s: float = 0) -> None:
        if not self._stopping:
            self._stopping = True
            self._tell_all_to_stop(linger_s)

    def _tell_all_to_stop(self, linger_s: float) -> None:
        for host in list(self._busy):
            self._links[host].send("stop", self._job, linger_s)

    def _outcome(self) -> Outcome:
        for rank in self._launch.ranks:
            self._exits.setdefault(rank.rank, (RankExit(rank.rank, rank.host, stopped=True), math.inf))
        ends = list(self._exits.values())
        if self._launch.launcher == "mpi" and not self._stopped:
            ends = under_mpi(ends, self._mpirun_words, mpirun_failed=bool(self._mpirun_error))
        by_rank = {each.rank: each for each, _ in ends}
        exits = tuple(by_rank[rank.rank] for rank in self._launch.ranks)
        cause = earliest(ends)
        unfinished = [each.host for each in exits if each.stopped]
        error = self._error or (None if cause else self._mpirun_error)  # mpirun echoes a rank's failure
        if unfinished and not (cause or error or self._stopped):
            error = f"the job ended while its ranks on {fold(unfinished)} were still running"
        return Outcome(
            exits,
            cause=cause,
            stopped=self._stopped if unfinished else None,
            error=error,
            port=self._port,
            warnings=tuple(by_reason(self._warnings)),
            ended_at={each.host: at for each, at in sorted(ends, key=lambda end: end[1])},
        )


def _texts(rank: Rank) -> list[str]:
    return [*rank.wrap, *rank.argv, *(value for value in rank.env.values() if isinstance(value, str))]


def _with_port(rank: Rank, port: int) -> Rank:
    def put(text: str) -> str:
        return text.replace(FREE_PORT, str(port))

    env = {name: put(value) if isinstance(value, str) else value for name, value in rank.env.items()}
    return dataclasses.replace(
        rank, argv=tuple(map(put, rank.argv)), wrap=tuple(map(put, rank.wrap)), env=env
    )


End = tuple[RankExit, float]  # with its time on the controller's clock

# Open MPI's mpirun says the first, and an MPICH rank the second.
_ABORTS = (
    re.compile(r"(?is)MPI_ABORT was invoked on rank (?P<rank>\d+).*?errorcode:? (?P<code>-?\d+)"),
    re.compile(r"Abort\((?P<code>-?\d+)\) on node (?P<rank>\d+) .*application called MPI_Abort"),
)
_MPI_ERROR = re.compile(r"An error occurred in|Fatal error in|peer process has unexpectedly disconnected")


def earliest(ends: Sequence[End]) -> RankExit | None:
    failed = [end for end in ends if not (end[0].ok or end[0].stopped)]
    return min(failed, key=lambda end: (end[1], end[0].rank))[0] if failed else None


def under_mpi(ends: Sequence[End], mpirun_words: str, *, mpirun_failed: bool) -> list[End]:
    """Mark the rank that brought the job down, where its exit status alone does not show it."""
    ends = sorted(ends, key=lambda end: end[1])
    cause = earliest(ends)
    if cause and (cause.code is None or cause.code < 0):  # a lost host, a refusal or a crash needs no more
        return ends
    if not cause and not mpirun_failed:
        return ends
    # A rank that calls MPI_Abort is killed with the rest, often after its peers have failed.
    for words in (mpirun_words, *(each.stderr_tail for each, _ in ends)):
        for said in filter(None, (pattern.search(words) for pattern in _ABORTS)):
            return _blame(ends, int(said["rank"]), f"it called MPI_Abort with code {said['code']}")
    # Nothing else explains the failure, or only a peer's broken connection does.
    unexplained = not cause or _MPI_ERROR.search(mpirun_words + cause.stderr_tail)
    if unexplained and ends[0][0].ok and len(ends) > 1 and not any(each.ok for each, _ in ends[1:]):
        return _blame(ends, ends[0][0].rank, "it exited with status 0 while the others still needed it")
    return ends


def _blame(ends: list[End], rank: int, why: str) -> list[End]:
    first = ends[0][1] - 1
    return [
        (dataclasses.replace(each, stopped=False, error=why), first) if each.rank == rank else (each, at)
        for each, at in ends
    ]
