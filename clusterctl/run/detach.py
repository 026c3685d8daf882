"""A run driven by a process of its own, which outlives the terminal or the program that started it.

As a program, it starts the run that stdin describes. That is how the Python API leaves its caller's Ray,
signals and environment alone.
"""

import fcntl
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from clusterctl.model.errors import ClusterctlError, InputError, UnreachableError, WorkError, file_error
from clusterctl.run.control import CONTROLLER_LOG
from clusterctl.run.listener import Listener
from clusterctl.store import Store

RELEASE = b"\n"  # from the API's caller: the run may outlive me
_ERRORS = {each.kind: each for each in (InputError, UnreachableError)}


class _Reporter(Listener):
    """Tells the starter what happens until the run begins, as a JSON pair a line, and later its own log."""

    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe

    def warn(self, text: str) -> None:
        if self._pipe is not None:  # later ones are in the run's record
            self.tell("warning", text)

    def run_began(self, run_id: str, steps: int) -> None:
        with suppress(OSError):  # the run does not depend on this file
            path = Store().folder(run_id, make=True) / CONTROLLER_LOG
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            os.dup2(os.open(path, flags, 0o600), 2)
            fcntl.flock(os.open(path, flags), fcntl.LOCK_EX)  # not through stderr, which children inherit
        self.tell("run", run_id)
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            os.close(pipe)

    def tell(self, kind: str, text: str) -> None:
        with suppress(OSError):
            if self._pipe is None:
                sys.stderr.write(f"error: {text}\n")
            else:
                with os.fdopen(self._pipe, "w", closefd=False) as file:
                    file.write(json.dumps([kind, text]) + "\n")


def detach(work: Callable[[Listener], object], warn: Callable[[str], None]) -> str:
    """Do the work in a new session, and return its run's id once that has begun. Call it before any thread.

    What fails earlier, such as a wrong playbook or a dead host, is raised here.
    """
    reading, writing = os.pipe()
    sys.stdout.flush()
    if not (pid := os.fork()):
        os.close(reading)
        _drive(work, writing)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            run_id = await_start(pipe, warn)
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGTERM)
        raise
    if job := os.environ.get("SLURM_JOB_ID"):
        warn(
            f"this run ends with Slurm job {job}; to keep the job going, run `clusterctl runs wait {run_id}`"
        )
    return run_id


def await_start(lines: Iterable[bytes], warn: Callable[[str], None]) -> str:
    for line in lines:
        kind, text = json.loads(line)
        if kind == "run":
            return str(text)
        if kind != "warning":
            raise _ERRORS.get(kind, WorkError)(text)
        warn(text)
    raise WorkError("the run's process ended before the run began")


def _drive(work: Callable[[Listener], object], pipe: int) -> NoReturn:
    reporter = _Reporter(pipe)
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(null, descriptor)
        work(reporter)
    except ClusterctlError as error:
        reporter.tell(error.kind, str(error))
    except OSError as error:
        reporter.tell(WorkError.kind, str(file_error(error)))
    except Exception:
        reporter.tell(WorkError.kind, traceback.format_exc())
    finally:
        os._exit(0)


def _serve() -> None:
    request = json.loads(sys.stdin.readline())  # nothing follows until the run has begun
    caller, answers = os.dup(0), os.dup(1)
    sys.argv[1:] = ["apply", request["playbook"]]  # the run's record shows it

    def stop_with_the_caller() -> None:
        if os.read(caller, 1) != RELEASE:
            os.kill(os.getpid(), signal.SIGTERM)

    def work(listener: Listener) -> None:
        from clusterctl.run.apply import apply
        from clusterctl.run.run import Options, load

        threading.Thread(target=stop_with_the_caller, daemon=True).start()
        values = request["vars"]  # text is read as --set reads it, and other values keep their types
        typed = {name: value for name, value in values.items() if not isinstance(value, str)}
        settings = [
            f"{name}={json.dumps(value) if name in typed else value}" for name, value in values.items()
        ]
        playbook = load(Path(request["playbook"]), settings)
        playbook = replace(playbook, vars={**playbook.vars, **typed})
        apply(playbook, Options(**request["options"], detached=True), listener)

    if not os.fork():  # so that the caller has no child left to wait for
        _drive(work, answers)


if __name__ == "__main__":
    _serve()
