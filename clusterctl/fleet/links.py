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
from clusterctl.fleet.events import NoLease
from clusterctl.model.errors import ClusterctlError, InputError, UnreachableError, WorkError
from clusterctl.model.hosts import fold
from clusterctl.node.guard import LEASE_S

T = TypeVar("T")

CANCEL_CHECK_S = 0.25  # a threading.Event cannot be waited for together with something else
_MOST_REASONS = 8
BEAT_S = 2.0
# Counted in beats and not by the clock, so that a controller that was itself held up blames no host.
_BEATS_TO_LOSS = int(LEASE_S / BEAT_S)

Transport = Callable[..., Future[Any]]  # its future raises ConnectionError when the agent is gone


class Link:
    """One lease on one host. Every future that it returns ends: with an answer, or a ClusterctlError."""

    def __init__(self, host: str, transport: Transport, lease: str) -> None:
        self.host = host
        self.lost: str | None = None
        self.refused = False  # lost by an answer, not by silence
        self.heard_at = time.monotonic()
        self._transport = transport
        self._lease = f"{lease}.{secrets.token_hex(3)}"
        self._lock = threading.Lock()
        self._pending: set[Future[Any]] = set()
        self._offsets: deque[float] = deque(maxlen=32)
        self._silent_beats = 0

    def send(self, method: str, *args: object) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            if lost := self.lost:
                answer.set_exception(self._error(lost))
                return answer
            self._pending.add(answer)
        try:
            sent = self._transport(method, self._lease, *args)
        except BaseException:
            with self._lock:
                self._pending.discard(answer)
            raise
        sent.add_done_callback(lambda done: self._settle(answer, done))
        return answer

    def beat(self) -> None:
        if self._silent_beats >= _BEATS_TO_LOSS:
            self.lose(f"it has not answered for {LEASE_S:.0f} s")
            return
        self._silent_beats += 1
        try:
            self.send("renew")
        except Exception as error:  # every wait on every host relies on the next beat
            self.lose(f"cannot send to its agent: {error}")

    def lose(self, why: str, *, detach: bool = False) -> None:
        with self._lock:
            detach = detach and not self.lost
            self.lost = self.lost or why
            pending, self._pending = self._pending, set()
        if detach:
            with contextlib.suppress(Exception):  # the lease then expires by itself
                self._transport("detach", self._lease)
        for answer in pending:
            answer.set_exception(self._error(self.lost))

    def local_time(self, theirs: float) -> float:
        """A reading of the host's clock, on ours. The quickest recent answer gives the offset."""
        return theirs + min(self._offsets.copy(), default=0)

    def _settle(self, answer: Future[Any], done: Future[Any]) -> None:
        value = error = done.exception()
        if error is None:
            clock, value = done.result()
            self._offsets.append(time.monotonic() - clock)
        if isinstance(error, ConnectionError) or isinstance(value, NoLease):
            self.refused = True
            self.lose(str(value))
            return
        self.heard_at, self._silent_beats = time.monotonic(), 0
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

    def _error(self, why: str) -> UnreachableError:
        return UnreachableError(f"lost the host: {why}", where=self.host)


class HeadWatch:
    """Agents answer without the head, until their nodes give up on it a minute later. So it is dialled."""

    def __init__(self, address: str, on_lost: Callable[[], None]) -> None:
        self.lost: str | None = None
        self._address, self._on_lost = address, on_lost
        self._over = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="head-watch", daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def _run(self) -> None:
        ip, _, port = self._address.partition(":")
        missed = False
        while not self._over.wait(BEAT_S):
            problem = network.dial(ip, int(port))
            if problem and missed:
                self.lost = f"the cluster's head at {self._address} does not answer ({problem})"
                self._on_lost()
                return
            missed = bool(problem)


class Heartbeat:
    """One thread for all of a fleet's hosts. `watchers` are called on each beat too."""

    def __init__(self) -> None:
        self.links: dict[str, Link] = {}
        self.watchers: set[Callable[[], None]] = set()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._over.set()
        self._thread.join(BEAT_S)

    def _run(self) -> None:
        while not self._over.wait(BEAT_S):
            for link in list(self.links.values()):
                link.beat()
            for watcher in list(self.watchers):
                watcher()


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
