"""Apply a playbook from Python.

    result = clusterctl.apply("allreduce.yaml", hosts="gpu[01-04]", vars={"max_size": "8G"})
    print(result.status, result.steps[0].result.peak.busbw)

The run is driven by another process, so the caller's Ray, signal handlers and environment stay as they are.
"""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypedDict, Unpack

from clusterctl.export.documents import Document, applied_json, line_json
from clusterctl.export.history import LogQuery, choose_steps, read_logs
from clusterctl.model.launch import Output, Stream
from clusterctl.model.paths import home
from clusterctl.model.records import RunRecord, RunStatus, StepRecord
from clusterctl.run import control, detach
from clusterctl.store import Store


class ApplyOptions(TypedDict, total=False):
    """As the flags of `clusterctl apply`."""

    address: str | None
    skip_unreachable: bool
    wait_s: float
    force: bool


class LogFilter(TypedDict, total=False):
    """As the flags of `clusterctl runs logs`."""

    step: str | None
    host: str | None
    rank: int | None
    stream: Stream | None
    tail: int | None
    last: int | None


@dataclass(frozen=True, slots=True)
class LogLine:
    step: str
    matrix: Mapping[str, Any]
    host: str
    rank: int | None  # None: the launcher itself
    stream: Stream
    at: float | None  # Unix time
    text: str  # without its newline


@dataclass(frozen=True, slots=True)
class StepResult(StepRecord):
    steps: tuple[StepResult, ...] = ()  # of a build or a gate


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult(RunRecord):
    """What `apply --json` prints. `status` is ok or failed, and `state` may also be interrupted or lost."""

    run: str
    state: RunStatus
    steps: tuple[StepResult, ...] = ()
    _handle: RunHandle = field(repr=False, compare=False)

    def logs(self, **filters: Unpack[LogFilter]) -> Iterator[LogLine]:
        return self._handle.logs(**filters)

    def output(self, **filters: Unpack[LogFilter]) -> str:
        """The chosen lines as one text, as in `output(step="train", rank=0, stream="stdout")`."""
        lines = self._handle._read(LogQuery(**filters), follow=False)
        return b"".join(line.data for _, line in lines).decode(errors="replace")


class RunHandle:
    """A stored run, which may still be running. `RunHandle(id)` finds one that another program started."""

    def __init__(self, run: str) -> None:
        self._home = home()
        with Store(self._home) as store:
            self.run = store.header(run).id

    def __repr__(self) -> str:
        return f"RunHandle({self.run!r})"

    @property
    def state(self) -> RunStatus:
        with Store(self._home) as store:
            return store.header(self.run).status

    def wait(self, timeout: float | None = None) -> RunResult:
        """Raises TimeoutError after `timeout` seconds, and the run goes on."""
        with Store(self._home) as store:
            record = control.wait(store, self.run, math.inf if timeout is None else timeout)
        document = applied_json(record)
        document["steps"] = tuple(map(_step, document["steps"]))
        return RunResult(**document, id=record.id, _handle=self)

    def cancel(self) -> None:
        """Stop the run as Ctrl-C would. `wait` returns when it has stopped."""
        with Store(self._home) as store:
            control.cancel(store, self.run)

    def logs(self, *, follow: bool = False, **filters: Unpack[LogFilter]) -> Iterator[LogLine]:
        """The lines so far, or with `follow` until the run ends."""
        return (LogLine(**line_json(step, line)) for step, line in self._read(LogQuery(**filters), follow))

    def _read(self, query: LogQuery, follow: bool) -> Iterator[tuple[StepRecord, Output]]:
        with Store(self._home) as store:
            run, steps = store.get_steps(self.run)
            if run.status != "running":
                choose_steps(steps, query.step)
            for _, step, lines in read_logs(store, self.run, query, follow=follow):
                yield from ((step, line) for line in lines)


def apply(
    playbook: str | os.PathLike[str],
    hosts: str | Sequence[str] | None = None,
    vars: Mapping[str, Any] | None = None,
    **options: Unpack[ApplyOptions],
) -> RunResult:
    """Run a playbook to its end. If the caller is interrupted or dies, the run is cancelled.

    A run that fails is returned. One that cannot begin raises InputError or UnreachableError.
    """
    with _started(playbook, hosts, vars, options) as (handle, _):
        return handle.wait()


def start(
    playbook: str | os.PathLike[str],
    hosts: str | Sequence[str] | None = None,
    vars: Mapping[str, Any] | None = None,
    **options: Unpack[ApplyOptions],
) -> RunHandle:
    """Like `apply`, but it returns once the run has begun, and the run outlives the caller."""
    with _started(playbook, hosts, vars, options) as (handle, requests):
        with suppress(BrokenPipeError):  # it is over already
            requests.write(detach.RELEASE)
        return handle


@contextmanager
def _started(
    playbook: str | os.PathLike[str],
    hosts: str | Sequence[str] | None,
    values: Mapping[str, Any] | None,
    options: ApplyOptions,
) -> Iterator[tuple[RunHandle, IO[bytes]]]:
    if unknown := options.keys() - ApplyOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    request = {
        "playbook": str(Path(playbook)),
        "vars": dict(values or {}),
        "options": {
            "hosts": hosts if hosts is None or isinstance(hosts, str) else ",".join(hosts),
            **options,
        },
    }
    text = json.dumps(request, default=_plain)
    # -P: a random.py in the current folder must not be imported. Vars go by pipe, where `ps` cannot see them.
    argv, pipe = [sys.executable, "-P", "-m", detach.__name__], subprocess.PIPE
    with subprocess.Popen(argv, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        assert process.stdin
        assert process.stdout
        with os.fdopen(process.stdin.fileno(), "w", closefd=False) as file:
            file.write(text + "\n")
        run_id = detach.await_start(process.stdout, lambda warning: None)  # the result has them too
        yield RunHandle(run_id), process.stdin


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a var must be text, a number, a path, a list or a mapping, not {type(value).__name__}")


def _step(entry: Document) -> StepResult:
    entry["steps"] = tuple(map(_step, entry["steps"]))
    return StepResult(**entry)
