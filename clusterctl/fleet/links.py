"""A controller's line to each agent, and the heartbeat that keeps its leases and notices a lost host."""

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from clusterctl.fleet import network
from clusterctl.fleet.events import LeaseExpired, NoLease
from clusterctl.fleet.network import BEAT_S, TICK_S, Silence
from clusterctl.model import paths
from clusterctl.model.errors import ClusterctlError, InputError, UnreachableError, WorkError
from clusterctl.model.hosts import fold
from clusterctl.model.launch import LEASE_S

T = TypeVar("T")

CANCEL_CHECK_S = 0.25  # a threading.Event cannot be waited for together with something else
GROUP_SIZE = 64  # hosts whose leases one call renews
FEW_HOSTS = 8  # so few are renewed directly
_CHECK_S = 60.0  # how long a host may go without a call of its own
_BACKLOG_S = 30.0
_MOST_REASONS = 8

Transport = Callable[..., Future[Any]]  # its future raises ConnectionError when the agent is gone


class Link:
    """One lease on one host. Every future that it returns ends: with an answer, or a ClusterctlError."""

    def __init__(self, host: str, agent: str, transport: Transport, mark: str, silence: Silence) -> None:
        self.host = host
        self.agent = agent  # the name by which other agents reach it
        self.lease = f"{mark}.{secrets.token_hex(3)}"
        self.lease_s = LEASE_S
        self.silence = silence
        self.lost: str | None = None
        self.refused = False  # lost by an answer, not by silence
        self.expired = False  # lost through our own silence
        self.answered_at = time.monotonic()  # to a call of ours, not a relay's
        self.renewed_at = time.monotonic()  # when we sent the last renewal that it answered
        self._transport = transport
        self._lock = threading.Lock()
        self._pending: set[Future[Any]] = set()
        self._offsets: deque[float] = deque(maxlen=32)
        self._renewal: Future[Any] | None = None

    def send(self, method: str, *args: object) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            if self.lost:
                answer.set_exception(self._error())
                return answer
            self._pending.add(answer)
        try:
            sent = self._transport(method, self.lease, *args)
        except BaseException:
            with self._lock:
                self._pending.discard(answer)
            raise
        sent.add_done_callback(lambda done: self._settle(answer, done))
        return answer

    @property
    def renewing(self) -> bool:
        return bool(self._renewal and not self._renewal.done())

    def renew(self, lease_s: float, others: "list[Link]") -> None:
        """Renew this lease, and through this host's agent those of `others`."""
        for link in (self, *others):
            link.lease_s = lease_s

        sent_at = time.monotonic()

        def note(answer: Future[list[bool]]) -> None:
            if answer.exception():
                return
            self.renewed_at = sent_at
            for link, renewed in zip(others, answer.result(), strict=True):
                if renewed:
                    link.silence.heard()

        try:
            self._renewal = self.send("renew", lease_s, [(link.agent, link.lease) for link in others])
            self._renewal.add_done_callback(note)
        except Exception as error:  # every wait on every host relies on the next beat
            self.lose(f"cannot send to its agent: {error}")

    def lose(self, why: str, *, detach: bool = False) -> None:
        with self._lock:
            detach = detach and not self.lost
            self.lost = self.lost or why
            pending, self._pending = self._pending, set()
        if detach:
            with contextlib.suppress(Exception):  # the lease then expires by itself
                self._transport("detach", self.lease)
        for answer in pending:
            answer.set_exception(self._error())

    def local_time(self, theirs: float) -> float:
        """A reading of the host's clock, on ours. The quickest recent answer gives the offset."""
        return theirs + min(self._offsets.copy(), default=0)

    def _settle(self, answer: Future[Any], done: Future[Any]) -> None:
        value = error = done.exception()
        if error is None:
            clock, value = done.result()
            self._offsets.append(time.monotonic() - clock)
        if isinstance(value, LeaseExpired) and not self.lost:
            self.expired = True
            here = paths.short_hostname()
            value = NoLease(f"clusterctl on {here} was paused or disconnected for over {self.lease_s:g} s")
        if isinstance(error, ConnectionError) or isinstance(value, NoLease):
            self.refused = True
            self.lose(str(value))
            return
        self.silence.heard()
        self.answered_at = time.monotonic()
        with self._lock:
            if answer not in self._pending:
                return
            self._pending.remove(answer)
        if error is not None:
            answer.set_exception(WorkError(f"the agent failed: {error}", where=self.host))
        elif isinstance(value, ClusterctlError):
            value.where = value.where or self.host
            answer.set_exception(value)
        else:
            answer.set_result(value)

    def _error(self) -> UnreachableError:
        if self.expired:
            return LeaseExpired(f"The job was stopped: {self.lost}.")
        return UnreachableError(f"lost the host: {self.lost}", where=self.host)


class Heartbeat:
    """One thread keeps all of a fleet's leases. `watchers` are called on each tick too."""

    def __init__(self) -> None:
        self.links: dict[str, Link] = {}
        self.watchers: set[Callable[[], None]] = set()
        self.lease_s = LEASE_S
        self.head_lost: str | None = None
        self._head: str | None = None
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def watch_head(self, address: str) -> None:
        """Agents answer without the head, so it is dialled. Once it is gone for a lease, the jobs end."""
        self._head = address
        threading.Thread(target=self._watch_head, name="head-watch", daemon=True).start()

    def dial_head(self, timeout_s: float = LEASE_S) -> str | None:
        """What is wrong with a head that is watched."""
        ip, _, port = (self._head or "").partition(":")
        problem = ip and network.dial(ip, int(port), timeout_s)
        return f"the cluster's head at {self._head} does not answer ({problem})" if problem else None

    def stop(self) -> None:
        self._over.set()
        self._thread.join(BEAT_S)

    def _run(self) -> None:
        since_beat_s = 0.0
        while not self._over.wait(TICK_S):
            self._count_silence(list(self.links.values()))
            if not (since_beat_s := (since_beat_s + TICK_S) % BEAT_S):
                self._renew([link for link in list(self.links.values()) if not link.lost])
            for watcher in list(self.watchers):
                watcher()
        for link in list(self.links.values()):
            link.silence.close()

    def _count_silence(self, links: list[Link]) -> None:
        """While answers come in, but only to old calls, we are the slow one, and hosts get more time."""
        now = time.monotonic()
        busy = any(now - link.answered_at < BEAT_S for link in links)
        behind = busy and all(now - link.renewed_at > 3 * BEAT_S for link in links)
        for link in links:
            if link.lost:
                link.silence.close()
            elif link.silence.outlasts(self.lease_s + _BACKLOG_S * behind):
                link.lose(f"it has not answered for {self.lease_s:g} s", detach=True)

    def _renew(self, links: list[Link]) -> None:
        size = GROUP_SIZE if len(links) > FEW_HOSTS else 1
        for start in range(0, len(links), size):
            if free := [link for link in links[start : start + size] if not link.renewing]:
                self._renew_group(free)

    def _renew_group(self, links: list[Link]) -> None:
        """One call, to a host that has answered its last: no dead relay or backlog of answers holds it up."""
        relay = min(links, key=lambda link: link.silence.seconds > BEAT_S)
        others = [link for link in links if link is not relay]
        relay.renew(self.lease_s, others)
        # Not sooner, since a thousand such calls would add to a backlog.
        silent = [link for link in others if link.silence.seconds >= min(self.lease_s, LEASE_S) / 2]
        # A relay may reach a host that we no longer do, whose job we would wait for without end.
        unchecked = [link for link in others if time.monotonic() - link.answered_at > _CHECK_S]
        for link in silent or unchecked[:1]:
            link.renew(self.lease_s, [])

    def _watch_head(self) -> None:
        failing_since = None
        while not self._over.wait(BEAT_S):
            dialled = time.monotonic()
            if not (problem := self.dial_head(BEAT_S)):
                failing_since = self.head_lost = None
                continue
            failing_since = failing_since or dialled
            if dialled - failing_since > self.lease_s:
                self.head_lost = problem
                for link in list(self.links.values()):
                    link.lose(problem, detach=True)


def by_reason(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """One line for each reason, with the hosts that it holds for."""
    hosts: dict[str, list[str]] = {}
    for host, reason in pairs:
        hosts.setdefault(reason, []).append(host)
    return [f"{fold(names)}: {reason}" for reason, names in hosts.items()]


def list_reasons(reasons: Mapping[str, Iterable[str]]) -> str:
    """The first few reasons, each on a line with the hosts that gave it."""
    lines = by_reason((host, reason) for host, each in reasons.items() for reason in each)
    more = [f"and {len(lines) - _MOST_REASONS} more"] if lines[_MOST_REASONS:] else []
    return "\n".join(lines[:_MOST_REASONS] + more)


@dataclass(frozen=True)
class Answers(Generic[T]):
    """Each host that was asked is in one of the two, in the order of asking."""

    values: dict[str, T]
    errors: dict[str, ClusterctlError]

    @property
    def reasons(self) -> dict[str, list[str]]:
        return {host: [error.message] for host, error in self.errors.items()}

    def all(self) -> dict[str, T]:
        """The values. If any host failed, all failures are raised as one, of the first one's kind."""
        errors = list(self.errors.values())
        if len(errors) > 1:
            hint = next((error.hint for error in errors if error.hint), None)
            kinds = (kind for kind in (InputError, UnreachableError) if isinstance(errors[0], kind))
            raise next(kinds, WorkError)(list_reasons(self.reasons), hint=hint)
        if errors:
            raise errors[0]
        return self.values


def gather(
    sent: Mapping[str, Future[T]], timeout_s: float, cancel: threading.Event | None = None
) -> Answers[T]:
    """Wait for every host, until the deadline or the cancel."""
    deadline = time.monotonic() + timeout_s
    cancel = cancel or threading.Event()
    answers: Answers[T] = Answers({}, {})
    for host, answer in sent.items():
        while not (answer.done() or cancel.is_set()) and (left_s := deadline - time.monotonic()) > 0:
            wait([answer], min(left_s, CANCEL_CHECK_S))
        if not answer.done():
            why = "interrupted" if cancel.is_set() else f"no answer in {timeout_s:g} s"
            answers.errors[host] = WorkError(why, where=host)
        elif isinstance(error := answer.exception(), ClusterctlError):
            answers.errors[host] = error
        else:
            answers.values[host] = answer.result()
    return answers
