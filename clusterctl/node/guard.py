"""The guard: starts a job's processes on this host, and sees to it that none outlives the job.

It is a subreaper, so whatever a rank leaves behind becomes its child, and it serves one job at a time, so
every child is that job's. It is two processes, each of which ends the job if the other is killed.

    from the agent   ("spawn", key, spec) with stdout and stderr;  ("renew", lease_s);
                     ("end", linger_s, signal, grace_s);  ("hurry",)
    to the agent     ("exit", key, ending);  ("clean", names of what it stopped, killed, could not kill)
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any

if __name__ == "__main__":
    sys.path.insert(0, __file__.rsplit("/", 3)[0])

from clusterctl.node.child import Child, receive, send, signal_when_orphaned
from clusterctl.node.enforce import enforce, libc
from clusterctl.node.processes import descendants, name_of, signal_all

GRACE_S = 3.0  # from TERM to KILL, when the agent has gone
KILL_WAIT_S = 5.0  # a process that hangs in a driver can outlive KILL
_PR_SET_CHILD_SUBREAPER = 36
_FATAL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Unbound:
    """A process that needs nothing done before exec can come from vfork, at a third of the cost."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self.pid = process, process.pid

    @classmethod
    def start(cls, spec: dict[str, Any], stdout: int, stderr: int) -> Unbound | None:
        """None when it is bound, or would not start: `Child` then finds out why."""
        if spec["bind"] or spec["traceable"]:
            return None
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        try:
            return cls(
                subprocess.Popen(spec["argv"], env=spec["env"], cwd=spec["cwd"], process_group=0, **streams)
            )
        except (OSError, ValueError):
            return None

    def ending(self, status: int) -> dict[str, Any]:
        self._process.returncode = os.waitstatus_to_exitcode(status)
        cpus, memory, _ = enforce()  # what it inherited
        return {"code": self._process.returncode, "cpus": cpus, "memory": memory}


class Guard:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._children: dict[int, tuple[int, Child | Unbound]] = {}
        self._stopping = False
        self._dismissed = False
        self._wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _FATAL:
            signal.signal(number, self._dismiss)
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def serve(self) -> None:
        """Until the agent goes, or stays silent during a job for longer than a lease: it may be frozen."""
        expiry = None
        while not self._dismissed:
            if self._sleep(expiry, self._agent.fileno()):
                message, descriptors = receive(self._agent)
                if message is None:
                    return
                if message[0] == "spawn":
                    self._spawn(message[1], message[2], descriptors)
                elif message[0] == "end":
                    self._tell("clean", *self.end(*message[1:]))
                    expiry = None
                elif message[0] == "renew":
                    expiry = time.monotonic() + message[1] + 1
            elif expiry is not None and time.monotonic() >= expiry:
                return
            self._reap()

    def end(
        self, linger_s: float = 0, number: int = signal.SIGTERM, grace_s: float = GRACE_S
    ) -> tuple[list[str], list[str], list[str]]:
        """Leave no process. Those that end by themselves within `linger_s` are not signalled."""
        if self._empty_within(linger_s):
            return [], [], []
        me = os.getpid()
        self._stopping = True
        victims = descendants(me)
        stopped = [name_of(pid) for pid in victims]
        signal_all(victims, number)
        signal_all(victims, signal.SIGCONT)
        empty = self._empty_within(grace_s, self._agent.fileno())
        killed = [] if empty else [name_of(pid) for pid in descendants(me)]
        deadline = time.monotonic() + KILL_WAIT_S
        while not empty and time.monotonic() < deadline:
            signal_all(descendants(me), signal.SIGKILL)  # again and again: they may be forking
            empty = self._empty_within(0.05)
        self._stopping = False
        return stopped, killed, [] if empty else [f"{name_of(pid)} (pid {pid})" for pid in descendants(me)]

    def _spawn(self, key: int, spec: dict[str, Any], descriptors: list[int]) -> None:
        try:
            stdout, stderr = descriptors
            child = Unbound.start(spec, stdout, stderr) or Child(spec, stdout, stderr, own_group=True)
            self._children[child.pid] = key, child
        except (OSError, ValueError) as error:
            self._exited(key, {"code": None, "error": f"cannot start a process: {error}"})
        for descriptor in descriptors:
            os.close(descriptor)

    def _reap(self) -> bool:
        """True when no child is left, which for a subreaper means no descendant."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if pid == 0:
                return False
            if pid in self._children:
                key, child = self._children.pop(pid)
                self._exited(key, child.ending(status))

    def _exited(self, key: int, ending: dict[str, Any]) -> None:
        # Ranks that end because the guard was dismissed are the agent's to explain.
        if not self._dismissed:
            self._tell("exit", key, {**ending, "at": time.monotonic(), "stopped": self._stopping})

    def _empty_within(self, seconds: float, *hurry: int) -> bool:
        """Once there is something to read on `hurry`, the wait lasts GRACE_S more at most."""
        deadline = time.monotonic() + seconds
        while not (empty := self._reap()) and time.monotonic() < deadline:
            if self._sleep(deadline, *hurry):
                deadline, hurry = min(deadline, time.monotonic() + GRACE_S), ()
        return empty

    def _sleep(self, until: float | None, *others: int) -> bool:
        """Wait for a signal, the deadline or one of `others`; True for the last."""
        timeout = None if until is None else max(0, until - time.monotonic())
        ready = select.select([self._wake, *others], [], [], timeout)[0]
        if self._wake in ready:
            os.read(self._wake, 4096)
        return any(each in ready for each in others)

    def _tell(self, *message: object) -> None:
        try:
            send(self._agent, message)
        except OSError:
            self._dismissed = True

    def _dismiss(self, *_: object) -> None:
        self._dismissed = True

    def leave(self) -> None:
        self._dismiss()
        self.end()
        os._exit(0)


def main() -> None:
    # Ray blocks or ignores some signals in its workers, and both survive exec.
    for number in signal.valid_signals() - {signal.SIGPIPE}:
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    agent = socket.socket(fileno=0)
    agent.settimeout(2)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    outer = os.getpid()
    if inner := os.fork():
        # It keeps the socket open, so that the agent hears of a killed guard only when the host is clean.
        os.waitpid(inner, 0)
        Guard(agent).leave()
    os.setsid()
    guard = Guard(agent)
    try:
        signal_when_orphaned(signal.SIGTERM, outer)
        guard.serve()
    finally:
        guard.leave()


if __name__ == "__main__":
    main()
