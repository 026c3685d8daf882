"""One host's part of a launch, inside the agent."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from clusterctl.fleet.agent import environment
from clusterctl.fleet.agent.evidence import JobEvidence
from clusterctl.fleet.agent.guards import LOST, Ending, GuardProcess, Leftovers
from clusterctl.fleet.agent.outbox import Outbox, Pipe
from clusterctl.fleet.events import Ended, Failed, Order
from clusterctl.model.errors import ClusterctlError, WorkError
from clusterctl.model.launch import OUTPUT_LIMIT_BYTES, OUTPUT_VARIABLE, Rank, RankExit, Stop
from clusterctl.model.text import resolve
from clusterctl.model.units import format_duration
from clusterctl.node.processes import JOB_VARIABLE

LINGER_S = 0.25  # for what a rank leaves to finish by itself, such as the tee of a process substitution
HELPER_TIMEOUT_S = 120.0
_MOST_CAPTURED_BYTES = 8 << 20

Spec = dict[str, Any]  # what node.child.Child takes


@dataclass
class Site:
    """What the jobs of one run share on a host."""

    host: str
    env: Mapping[str, str]
    run_dir: Path
    folders: set[Path] = field(default_factory=set)  # made for this run
    libraries: dict[object, str | None] = field(default_factory=dict)  # what mpirun.find has looked up

    def folder(self, cwd: str) -> str:
        path = resolve(self.run_dir, cwd)
        inside = Path(os.path.normpath(path)).is_relative_to(self.run_dir)
        for made in {self.run_dir, path if inside else self.run_dir}:
            if not made.is_dir():
                self.folders.update(
                    each for each in (made, *made.parents) if each.is_relative_to(self.run_dir)
                )
                try:
                    made.mkdir(parents=True, exist_ok=True)
                except OSError as error:
                    raise WorkError(f"cannot make the folder {made}: {error.strerror}") from None
        return str(path)

    def remove_empty_folders(self) -> None:
        for folder in sorted(self.folders | {self.run_dir}, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()


@dataclass(frozen=True, slots=True)
class Captured:
    ok: bool
    stdout: bytes
    complaint: str


class Job:
    """Starts each rank under the guard, and ends when all have exited or `stop` is called."""

    def __init__(self, order: Order, site: Site, guard: GuardProcess) -> None:
        self.order, self.site, self.guard = order, site, guard
        self.outbox = Outbox(site.host)
        self.endings: dict[int, Ending] = {}
        self.error: str | None = None
        self._stderr: dict[int, Pipe] = {}
        self._sourced: dict[tuple[tuple[str, ...], str], Mapping[str, str]] = {}
        self._over = asyncio.Event()
        self.hurried = asyncio.Event()
        self.linger_s = 0.0  # above zero when the ranks have ended by themselves
        self._evidence = JobEvidence(site.run_dir, order.job)

    async def run(self) -> None:
        starting = asyncio.create_task(self._start_or_explain())
        await self._over.wait()
        starting.cancel()
        stop = Stop() if self.linger_s else self.order.stop
        left = await self.end(stop)
        self._evidence.release()
        self.outbox.drain()
        if left.stuck:
            self.error = f"still there after SIGKILL, probably stuck in a driver: {', '.join(left.stuck)}"
        elif not self.guard.alive:  # MPI ranks took the guard's parting signal for mpirun's
            for rank in self.order.ranks:
                ending = self.endings.setdefault(rank.rank, {"stopped": True})
                if ending.get("stopped"):
                    ending.update(code=None, error=LOST, stopped=False)
        warnings = []
        if left.stopped and self.linger_s:
            warnings.append(f"stopped what the step left running: {_counted(left.stopped)}")
        elif left.killed and self.hurried.is_set():
            warnings.append(f"sent SIGKILL to {_counted(left.killed)}, since the grace was cut short")
        elif left.killed:
            warnings.append(
                f"sent SIGKILL to {_counted(left.killed)}, still running {format_duration(stop.grace_s)} "
                f"after SIG{stop.signal}. To allow more time, set `stop: {{grace: ...}}`."
            )
        self.outbox.put(Ended(tuple(map(self._exit, self.order.ranks)), tuple(warnings), self.error))

    def stop(self, linger_s: float = 0) -> None:
        if not self._over.is_set():
            self.linger_s = linger_s
            self._over.set()

    def hurry(self) -> None:
        """Cut a long grace down to the default."""
        self.hurried.set()
        self.guard.hurry()

    async def start(self) -> None:
        for rank, spec in (await self.specs()).items():
            self.spawn(spec, self.pipes(rank), partial(self.rank_ended, rank))
            await asyncio.sleep(0)  # hear the guard out, or with many ranks both of us could block writing

    async def end(self, stop: Stop) -> Leftovers:
        if self.hurried.is_set():
            stop = Stop(stop.signal, min(stop.grace_s, Stop().grace_s))
        return await self.guard.end(self.order.job, self.linger_s, stop)

    def rank_ended(self, rank: int, ending: Ending) -> None:
        self.endings[rank] = ending
        if len(self.endings) == len(self.order.ranks):
            self.stop(LINGER_S)
        if ending["code"] != 0 and not ending.get("stopped"):
            self.outbox.put(Failed())

    def pipes(self, rank: int | None) -> tuple[Pipe, Pipe]:
        stdout, stderr = self.outbox.open(rank, "stdout"), self.outbox.open(rank, "stderr")
        if rank is not None:
            self._stderr[rank] = stderr
        return stdout, stderr

    def spawn(self, spec: Spec, pipes: tuple[Pipe, Pipe], on_exit: Callable[[Ending], None]) -> None:
        writers = pipes[0].writer, pipes[1].writer
        self.guard.spawn(spec, writers, on_exit)
        for writer in writers:
            os.close(writer)

    async def specs(self) -> dict[int, Spec]:
        return {rank.rank: await self._spec(rank) for rank in self.order.ranks}

    async def capture(self, argv: tuple[str, ...], env: Mapping[str, str], cwd: str) -> Captured:
        """Run a helper under the guard, so that it too ends with the job."""
        stdout = bytearray()
        ended: asyncio.Queue[Ending] = asyncio.Queue()
        pipes = (
            Pipe(self.outbox, lambda data: stdout.extend(data[: _MOST_CAPTURED_BYTES - len(stdout)])),
            Pipe(self.outbox, lambda data: None),
        )
        self.spawn(unbound(argv, {**env, JOB_VARIABLE: self.order.job}, cwd), pipes, ended.put_nowait)
        try:
            ending = await asyncio.wait_for(ended.get(), HELPER_TIMEOUT_S)
        except TimeoutError:
            ending = {"code": None, "error": f"it did not finish in {HELPER_TIMEOUT_S:.0f} s"}
        for pipe in pipes:
            pipe.drain()
        complaint = ending.get("error") or "\n".join(pipes[1].tail.strip().splitlines()[-6:])
        return Captured(ending["code"] == 0, bytes(stdout), complaint)

    async def _start_or_explain(self) -> None:
        try:
            await self.start()
        except Exception as error:
            why = str(error) if isinstance(error, ClusterctlError | OSError) else repr(error)
            for rank in self.order.ranks:
                self.endings.setdefault(rank.rank, {"code": None, "error": why, "at": time.monotonic()})
            self.outbox.put(Failed())
            self.stop()

    async def _spec(self, rank: Rank) -> Spec:
        cwd = self.site.folder(rank.cwd)
        base = await self._base(rank.source, cwd)
        ours = self._evidence.defaults(rank.rank, environment.edited(base, rank.env), wrapped=bool(rank.wrap))
        env = environment.edited({**ours, **base}, rank.env)
        env.update({"PWD": cwd, JOB_VARIABLE: self.order.job, OUTPUT_VARIABLE: str(self._output_file(rank))})
        bound = rank.binding
        node = bound.numa if bound.memory_node is None else bound.memory_node
        bind = tuple(bound.cpus), bound.memory, node, dict(rank.limits)
        spec = unbound((*rank.wrap, *rank.argv), env, cwd) | {"traceable": bool(self.order.launcher)}
        return {**spec, "bind": bind} if bound.cpus or bound.memory != "none" or rank.limits else spec

    async def _base(self, scripts: tuple[str, ...], cwd: str) -> Mapping[str, str]:
        if not scripts:
            return self.site.env
        if (scripts, cwd) not in self._sourced:
            paths = (str(resolve(Path(), script)) for script in scripts)
            done = await self.capture(
                ("bash", "-c", environment.SOURCE_SCRIPT, "bash", *paths), self.site.env, cwd
            )
            if not done.ok or not done.stdout:
                why = "the script exits the shell" if done.ok or not done.complaint else done.complaint
                raise WorkError(f"cannot source {', '.join(scripts)}: {why}")
            self._sourced[scripts, cwd] = environment.sourced(done.stdout)
        return self._sourced[scripts, cwd]

    def _exit(self, rank: Rank) -> tuple[RankExit, float]:
        ending: Ending = dict(self.endings.get(rank.rank) or {"stopped": True})
        at = ending.pop("at", time.monotonic())
        tail = self._stderr[rank.rank].tail if rank.rank in self._stderr else ""
        return RankExit(
            rank.rank, rank.host, stderr_tail=tail, written=_take(self._output_file(rank)), **ending
        ), at

    def _output_file(self, rank: Rank) -> Path:
        return self.site.run_dir / f".output-{self.order.job}-{rank.rank}"


def _take(path: Path) -> bytes:
    """Read and remove it. Most ranks never make it, and one might make a pipe of it."""
    data = b""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                data = file.read(OUTPUT_LIMIT_BYTES + 1)
        path.unlink()
    return data


def _counted(names: Sequence[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in Counter(names).items())


def unbound(argv: tuple[str, ...], env: Mapping[str, str], cwd: str) -> Spec:
    return {"argv": tuple(map(str, argv)), "env": dict(env), "cwd": cwd, "bind": (), "traceable": False}
