"""Host locks: each a flock in the host's runtime folder, so it spans clusters and dies with its agent."""

import fcntl
import hashlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from clusterctl.fleet.links import Link, by_reason, gather
from clusterctl.model import paths
from clusterctl.model.errors import WorkError

_ANSWER_S = 30.0
_ROUND_S = 1.0  # how long one request waits on the host, and so how soon a cancel is noticed
_TIE_S = 0.5  # two runs that start together each get some hosts; the one with the first host waits this long


class HostsBusy(WorkError):
    kind = "busy"

    def __init__(self, holders: Mapping[str, str], waited_s: float = 0) -> None:
        super().__init__(
            _describe(holders) + (f" (waited {waited_s:.0f} s)" if waited_s >= 1 else ""),
            hint="wait for that run with --wait, or choose other hosts with --hosts",
        )
        self.holders = holders


class HeldLocks:
    """In the agent: the locks of one lease. Each may be taken again, and is counted."""

    def __init__(self, holder: str) -> None:
        self._holder = holder
        self._files: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def take(self, name: str) -> str | None:
        if name not in self._files:
            path = paths.runtime_dir() / f"lock-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
            try:
                file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                raise WorkError(f"cannot open the lock {path}: {error.strerror}") from None
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with os.fdopen(file, errors="replace") as held:
                    return held.read() or "another run"
            self._files[name] = file
            self._counts[name] = 0
            try:
                os.ftruncate(file, 0)
                os.write(file, self._holder.encode(errors="replace"))
            except OSError:  # a full disk costs only the holder's name
                pass
        self._counts[name] += 1
        return None

    def give_back(self, name: str) -> None:
        self._counts[name] -= 1
        if self._counts[name] <= 0 and name in self._files:
            os.close(self._files.pop(name))

    def give_back_all(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def acquire(
    links: Mapping[str, Link],
    name: str,
    wait_s: float,
    cancel: threading.Event | None,
    on_wait: Callable[[str], None] | None,
) -> None:
    """Take all, or none. A run waits only while all that it holds sorts before what it wants: no deadlock."""
    started = time.monotonic()
    order, held = sorted(links), set[str]()
    told: Mapping[str, str] = {}
    patience_s = 0.0
    try:
        while wanted := [host for host in order if host not in held]:
            if patience_s:  # on the first alone, so that no later one is held meanwhile
                _try(links, wanted[:1], name, patience_s, held)
            if not (holders := _try(links, [host for host in wanted if host not in held], name, 0, held)):
                return
            later = {host for host in held if host > min(holders)}
            held -= later
            release((links[host] for host in later), name)
            waited_s = time.monotonic() - started
            patience_s = min(_ROUND_S, max(wait_s, _TIE_S if held else 0) - waited_s)
            if patience_s <= 0 or (cancel and cancel.is_set()):
                raise HostsBusy(holders, waited_s)
            if on_wait and wait_s and holders != told:
                told = holders
                on_wait(f"waiting for {_describe(holders)}")
    except BaseException:
        release((links[host] for host in held), name)
        raise


def release(links: Iterable[Link], name: str) -> None:
    gather({link.host: link.send("unlock", name) for link in links}, _ANSWER_S)


def _describe(holders: Mapping[str, str]) -> str:
    return "; ".join(by_reason((host, f"in use by {holder}") for host, holder in holders.items()))


def _try(
    links: Mapping[str, Link], hosts: list[str], name: str, wait_s: float, held: set[str]
) -> dict[str, str]:
    answers = gather({host: links[host].send("lock", name, wait_s) for host in hosts}, _ANSWER_S)
    held.update(host for host, holder in answers.values.items() if holder is None)
    return {host: holder for host, holder in answers.all().items() if holder}
