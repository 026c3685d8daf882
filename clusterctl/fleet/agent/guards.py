"""The agent's side of its guards (node/guard.py)."""

import asyncio
import itertools
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clusterctl.model.launch import LEASE_S, Stop
from clusterctl.node import child, processes
from clusterctl.node import guard as program

Ending = dict[str, Any]  # the fields of a RankExit that a guard or a shim knows, and `at`: when

LOST = "the guard of this job was killed, or clusterctl on this host was paused for longer than the lease"


@dataclass(frozen=True, slots=True)
class Leftovers:
    """The names of the processes that were still there when a job was ended."""

    stopped: Sequence[str] = ()
    killed: Sequence[str] = ()  # those of them that outlasted the grace
    stuck: Sequence[str] = ()  # and those that outlasted SIGKILL


class GuardProcess:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", program.__file__],
                stdin=theirs.fileno(),
                cwd="/",
                env=env,
                start_new_session=True,  # Ray kills a dead worker's process group
            )
        threading.Thread(target=process.wait, daemon=True).start()
        self._socket.settimeout(LEASE_S)
        self._keys = itertools.count()
        self._running: dict[int, Callable[[Ending], None]] = {}
        self._clean: asyncio.Future[Leftovers] | None = None
        self.alive = True
        self._loop.add_reader(self._socket, self._receive)

    def spawn(self, spec: dict[str, Any], pipes: tuple[int, int], on_exit: Callable[[Ending], None]) -> None:
        key = next(self._keys)
        self._running[key] = on_exit
        self._send(("spawn", key, spec), pipes)

    def renew(self, lease_s: float) -> None:
        if not self._clean:  # while a guard ends a job, any message cuts the grace short
            self._send(("renew", lease_s))

    def hurry(self) -> None:
        if self._clean:
            self._send(("hurry",))

    async def end(self, job: str, linger_s: float, stop: Stop) -> Leftovers:
        """End the job's processes."""
        self._clean = self._loop.create_future()
        self._send(("end", linger_s, signal.Signals[f"SIG{stop.signal}"].value, stop.grace_s))
        overdue = self._loop.call_later(linger_s + stop.grace_s + program.KILL_WAIT_S + LEASE_S, self.close)
        left = await self._clean
        self._clean = None
        overdue.cancel()
        if not self.alive:
            return replace(left, stuck=await asyncio.to_thread(_kill_marked, job))
        if left.stuck:
            self._running.clear()
            self.close()  # they would count as the next job's
        return left

    def close(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._socket)
            self._socket.close()
        while self._running:
            self._running.popitem()[1]({"code": None, "error": LOST, "at": time.monotonic()})
        if self._clean and not self._clean.done():
            self._clean.set_result(Leftovers())

    def _send(self, message: object, descriptors: tuple[int, ...] = ()) -> None:
        try:
            child.send(self._socket, message, descriptors)
        except OSError:
            self.close()

    def _receive(self) -> None:
        match child.receive(self._socket)[0]:
            case ("exit", key, ending):
                self._running.pop(key)(ending)
            case ("clean", *names) if self._clean:
                self._clean.set_result(Leftovers(*names))
            case _:
                self.close()


class Guards:
    """One guard is resident. Jobs that overlap get one each, kept until the host falls idle."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._idle = [GuardProcess(env)]

    def take(self, lease_s: float) -> GuardProcess:
        self._idle = [guard for guard in self._idle if guard.alive]
        guard = self._idle.pop() if self._idle else GuardProcess(self._env)
        guard.renew(lease_s)
        return guard

    def give_back(self, guard: GuardProcess) -> None:
        self._idle.append(guard)

    def trim(self, keep: int = 1) -> None:
        self._idle = [guard for guard in self._idle if guard.alive]
        while len(self._idle) > keep:
            self._idle.pop().close()


def _kill_marked(job: str) -> list[str]:
    """The last resort, for when both of a guard's processes were killed at once."""
    deadline = time.monotonic() + program.KILL_WAIT_S
    while (pids := processes.marked(job)) and time.monotonic() < deadline:
        processes.signal_all(pids, signal.SIGKILL)
        time.sleep(0.05)
    return [f"{processes.name_of(pid)} (pid {pid})" for pid in pids]
