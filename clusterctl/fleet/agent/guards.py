"""The agent's end of its guards."""

import asyncio
import itertools
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from clusterctl.node import guard as program
from clusterctl.node import processes, wire

Ending = dict[str, Any]  # the fields of a RankExit that a guard or a shim knows, and `at`: when

LOST = "the guard of this job was killed, or the agent stalled for longer than the lease"


class Guard:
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
        self._socket.settimeout(program.LEASE_S)
        self._keys = itertools.count()
        self._running: dict[int, Callable[[Ending], None]] = {}
        self._clean: asyncio.Future[tuple[list[str], list[str]]] | None = None
        self.alive = True
        self._loop.add_reader(self._socket, self._receive)

    def spawn(self, spec: dict[str, Any], pipes: tuple[int, int], on_exit: Callable[[Ending], None]) -> None:
        key = next(self._keys)
        self._running[key] = on_exit
        self._send(("spawn", key, spec), pipes)

    def renew(self) -> None:
        self._send(("renew",))

    async def end(self, job: str, linger_s: float) -> tuple[list[str], list[str]]:
        """End the job's processes. Returns the names of those it had to stop, and of any that stay."""
        self._clean = clean = self._loop.create_future()
        self._send(("end", linger_s))
        limit_s = linger_s + program.GRACE_S + program.KILL_WAIT_S + program.LEASE_S
        overdue = self._loop.call_later(limit_s, self.close)
        stopped, stuck = await clean
        overdue.cancel()
        if not self.alive:
            stuck = await asyncio.to_thread(_kill_marked, job)
        elif stuck:
            self._running.clear()
            self.close()  # they would count as the next job's
        return stopped, stuck

    def close(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._socket)
            self._socket.close()
        while self._running:
            self._running.popitem()[1]({"code": None, "error": LOST, "at": time.monotonic()})
        if self._clean and not self._clean.done():
            self._clean.set_result(([], []))

    def _send(self, message: object, descriptors: tuple[int, ...] = ()) -> None:
        try:
            wire.send(self._socket, message, descriptors)
        except OSError:
            self.close()

    def _receive(self) -> None:
        match wire.receive(self._socket)[0]:
            case ("exit", key, ending):
                self._running.pop(key)(ending)
            case ("clean", stopped, stuck) if self._clean:
                self._clean.set_result((stopped, stuck))
            case _:
                self.close()


class Guards:
    """One guard is resident. Jobs that overlap get one each, kept until the host falls idle."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._idle = [Guard(env)]

    def take(self) -> Guard:
        while self._idle:
            if (guard := self._idle.pop()).alive:
                return guard
        return Guard(self._env)

    def give_back(self, guard: Guard) -> None:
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
