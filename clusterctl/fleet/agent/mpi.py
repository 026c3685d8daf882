"""One host's part of an MPI launch.

mpirun runs on the first host. In place of ssh it is given a tunnel, and in place of the
program the shim (node/shim.py). mpirun and its daemons run under the guard like any rank.
"""

import asyncio
import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clusterctl.fleet.agent import facts, mpirun
from clusterctl.fleet.agent.guards import Ending, GuardProcess, Leftovers
from clusterctl.fleet.agent.job import Job, Site, Spec, unbound
from clusterctl.fleet.agent.outbox import Pipe
from clusterctl.fleet.events import (
    Event,
    Failed,
    LauncherEnded,
    Mpi,
    MpiPlan,
    Order,
    RanksDone,
    Ready,
    Tunnel,
    TunnelClosed,
)
from clusterctl.model import paths
from clusterctl.model.errors import WorkError
from clusterctl.model.launch import Stop
from clusterctl.node import child, processes

START_TIMEOUT_S = 120.0
_FOLDER_PREFIX = "mpi-"
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_SET_ON_THE_WAY = ("PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE")  # by sh, and by the shim's Python
_SHIM_VARIABLE = "CLUSTERCTL_SHIM"
# The same words on every host, though each has its own interpreter and socket.
_SHIM = ("/bin/sh", "-c", f'eval "${_SHIM_VARIABLE}"')


class MpiJob(Job):
    def __init__(self, order: Order, site: Site, guard: GuardProcess) -> None:
        super().__init__(order, site, guard)
        self._loop = asyncio.get_running_loop()
        self._folder: Path | None = None
        self._mpi: Mpi | None = None
        self._specs: dict[int, Spec] = {}
        self._launcher_env: dict[str, str] = {}
        self._listener: socket.socket | None = None
        self._tunnels: Tunnels | None = None
        self._shims: dict[socket.socket, int | None] = {}
        self._bound: dict[int, Ending] = {}  # every rank that has started
        self._stopped_at: float | None = None
        self._overdue: asyncio.TimerHandle | None = None
        self._launchers: list[asyncio.Future[None]] = []  # mpirun and its daemons; done once they end

    async def start(self) -> None:
        self._specs = await self.specs()
        found = {
            await mpirun.find(self, rank.argv[0], self._specs[rank.rank], self.order.mpirun)
            for rank in self.order.ranks
        }
        if len(found) > 1:
            raise WorkError(
                f"the ranks need different launchers: {', '.join(sorted(mpi.mpirun for mpi in found))}"
            )
        self._mpi = found.pop()
        self._folder = _make_folder()
        self._listener = listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._folder / "shim"))
        listener.listen(len(self._specs))
        self._loop.add_reader(listener, self._accept, listener)
        shim = sys.executable, "-I", "-S", str(facts.NODE_DIR / "shim.py"), listener.getsockname()
        first = self._specs[self.order.ranks[0].rank]
        self._launcher_env = {**first["env"], _SHIM_VARIABLE: f"exec {shlex.join(shim)}"}
        self._overdue = self._loop.call_later(START_TIMEOUT_S, self._never_started)
        self.outbox.put(Ready(self._mpi))

    def receive(self, message: MpiPlan | Tunnel | TunnelClosed) -> None:
        if self._stopped_at is not None and not isinstance(message, TunnelClosed):
            return
        try:
            match message:
                case MpiPlan():
                    self._start_mpirun(message)
                case Tunnel():
                    argv = mpirun.shell_for(message.command), "-c", message.command
                    self._start_launcher("mpirun's daemon", argv, {}, TunnelClosed(message.number))
                case TunnelClosed() if self._tunnels:
                    self._tunnels.close_one(message.number)
        except OSError as error:
            self.outbox.put(LauncherEnded(f"cannot start MPI on {self.site.host}: {error}"))

    def stop(self, linger_s: float = 0) -> None:
        self._stopped_at = self._stopped_at or time.monotonic() + linger_s
        super().stop(linger_s)

    def rank_ended(self, rank: int, ending: Ending) -> None:
        if self._stopped_at is not None and ending["at"] >= self._stopped_at:
            ending["stopped"] = True
        self.endings[rank] = ending
        if ending["code"] != 0 and not ending["stopped"]:
            self.outbox.put(Failed())
        elif ending["stopped"] or len(self.endings) == len(self._specs):
            self.outbox.put(RanksDone(killed=ending["stopped"]))

    async def end(self, stop: Stop) -> Leftovers:
        """A step's own signal and grace are for the ranks alone: mpirun would kill them at once."""
        late: list[str] = []
        if stop != Stop() and self._launchers and self._bound:
            processes.signal_all(self._rank_pids(), signal.Signals[f"SIG{stop.signal}"])
            # Not only until this host's ranks end: ending a daemon would end those of the other hosts.
            ended, hurried = asyncio.gather(*self._launchers), asyncio.create_task(self._after_hurry())
            waits: list[asyncio.Future[Any]] = [ended, hurried]
            await asyncio.wait(waits, timeout=stop.grace_s, return_when=asyncio.FIRST_COMPLETED)
            hurried.cancel()
            late = [processes.name_of(pid) for pid in self._rank_pids()]
            processes.signal_all(self._rank_pids(), signal.SIGKILL)
        left = await super().end(Stop())
        self._release()
        return dataclasses.replace(left, killed=late or left.killed)

    async def _after_hurry(self) -> None:
        await self.hurried.wait()
        await asyncio.sleep(Stop().grace_s)

    def _rank_pids(self) -> list[int]:
        credentials = (shim.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12) for shim in self._shims)
        return [pid for each in credentials for pid in processes.descendants(struct.unpack("3i", each)[0])]

    def _release(self) -> None:
        for shim in list(self._shims):
            shim.settimeout(0)
            while shim in self._shims:
                self._hear(shim)
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener.close()
        if self._tunnels:
            self._tunnels.close()
            self._tunnels = None
        if self._overdue:
            self._overdue.cancel()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start_mpirun(self, plan: MpiPlan) -> None:
        assert self._mpi and self._folder
        self._tunnels = Tunnels(self._folder, self.outbox.put, wait=self._mpi.family != mpirun.OPEN_MPI)
        argv, settings = mpirun.command(
            self._mpi, plan, self._tunnels.script, self._folder, self._launcher_env
        )
        self._start_launcher("mpirun", (*argv, *_SHIM), settings, LauncherEnded(None))

    def _start_launcher(
        self, what: str, argv: tuple[str, ...], settings: dict[str, str], then: Event
    ) -> None:
        pipes = self.pipes(None)
        cwd = self._specs[self.order.ranks[0].rank]["cwd"]
        spec = unbound(argv, self._launcher_env | settings, cwd)
        self._launchers.append(ended := self._loop.create_future())

        def on_exit(ending: Ending) -> None:
            self._launcher_ended(what, pipes, then, ending)
            ended.set_result(None)

        self.spawn(spec, pipes, on_exit)

    def _launcher_ended(self, what: str, pipes: tuple[Pipe, Pipe], then: Event, ending: Ending) -> None:
        if ending["code"] == 0 or ending.get("stopped"):
            self.outbox.put(then)
            return
        for pipe in pipes:
            pipe.drain()
        said = [line for line in (pipes[1].tail or pipes[0].tail).splitlines() if line.strip("-= ")]
        how = (
            f"failed: {ending['error']}" if ending["code"] is None else f"exited with status {ending['code']}"
        )
        self.outbox.put(LauncherEnded("\n  | ".join([f"{what} {how} on {self.site.host}", *said[:12]])))

    def _never_started(self) -> None:
        if len(self._bound) < len(self._specs):
            why = f"mpirun did not start the ranks of {self.site.host} in {START_TIMEOUT_S:.0f} s"
            self.outbox.put(LauncherEnded(f"{why}; is a firewall between the hosts?"))

    def _accept(self, listener: socket.socket) -> None:
        shim = listener.accept()[0]
        shim.settimeout(5)
        self._shims[shim] = None
        self._loop.add_reader(shim, self._hear, shim)

    def _hear(self, shim: socket.socket) -> None:
        rank = self._shims[shim]
        match child.receive(shim)[0]:
            case ("hello", claimed, env):
                self._greet(shim, claimed, env)
            case ("bound", granted) if rank is not None:
                self._bound[rank] = granted
            case ("exit", ending) if rank is not None:
                self.rank_ended(rank, ending)
            case _:
                del self._shims[shim]
                self._loop.remove_reader(shim)
                shim.close()
                if rank is not None and rank not in self.endings:  # the rank dies with its shim
                    killed = {"code": -signal.SIGKILL, "at": time.monotonic(), "stopped": True}
                    self.rank_ended(rank, killed | self._bound[rank])

    def _greet(self, shim: socket.socket, rank: int | None, env: dict[str, str]) -> None:
        if rank not in self._specs or rank in self._bound:
            why = f"mpirun started rank {rank} on {self.site.host}, which is not where the plan has it"
            self.outbox.put(LauncherEnded(f"{why}; take flags that place ranks out of `mpirun_args`"))
            return
        assert rank is not None
        self._shims[shim], self._bound[rank] = rank, {}
        writers = tuple(pipe.writer for pipe in self.pipes(rank))
        with contextlib.suppress(OSError):  # it has been killed, as we will hear next
            child.send(shim, {**self._specs[rank], "env": self._rank_env(rank, env)}, writers)
        for writer in writers:
            os.close(writer)

    def _rank_env(self, rank: int, given: dict[str, str]) -> dict[str, str]:
        """The rank's own environment, with whatever mpirun added for it, unless the playbook set that."""
        assert self._mpi
        own: dict[str, str] = self._specs[rank]["env"]
        planned, wrap = next((each.env, each.wrap) for each in self.order.ranks if each.rank == rank)
        added = {name: value for name, value in given.items() if self._launcher_env.get(name) != value}
        for name in (name for name in _SEARCH_PATHS if name in added):  # it puts its own folders first
            before = self._launcher_env.get(name, "").split(":")
            extra = [entry for entry in added[name].split(":") if entry not in before]
            added[name] = ":".join(dict.fromkeys(filter(None, [*own.get(name, "").split(":"), *extra])))
        kept = {*_SET_ON_THE_WAY, *planned}
        crowded = len(self._specs) > len(os.sched_getaffinity(0))
        defaults = mpirun.rank_defaults(self._mpi, alone=self.order.alone, crowded=crowded)
        if not wrap:  # a container has parameter files of its own
            defaults |= mpirun.without_absent_adapters(self._mpi, own | added)
        return (
            {name: value for name, value in defaults.items() if name not in planned}
            | own
            | {name: value for name, value in added.items() if name not in kept}
        )


def remove_stale_folders() -> None:
    """Those of agents that were killed."""
    for folder in paths.runtime_dir().glob(f"{_FOLDER_PREFIX}*-*"):
        if not Path("/proc", folder.name.split("-")[1]).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _make_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix=f"{_FOLDER_PREFIX}{os.getpid()}-", dir=paths.runtime_dir()))


# A command line can be longer than a pipe writes in one piece, so only a file's name goes through it.
_HAND_OVER = """printf '%s\\0' "$@" > $$ && echo $$ > requests"""
_AND_WAIT = f"mkfifo $$.end && {_HAND_OVER} && read -r _ < $$.end"


class Tunnels:
    """With `wait`, each script stays until its command has ended, as Hydra needs.

    Open MPI must do without: it keeps at most 128 running, and would never reach the 129th host.
    """

    def __init__(self, folder: Path, on_request: Callable[[Tunnel], None], *, wait: bool) -> None:
        self._folder, self._on_request, self._wait = folder, on_request, wait
        os.mkfifo(folder / "requests")
        self.script = _write_script(folder, _AND_WAIT if wait else _HAND_OVER)
        # Open for writing too, so that it never reads as ended.
        self._requests = os.open(folder / "requests", os.O_RDWR | os.O_NONBLOCK)
        self._ends: list[int] = []
        asyncio.get_running_loop().add_reader(self._requests, self._forward)

    def close_one(self, number: int) -> None:
        if self._wait:
            # Kept open, since the script may not be reading yet.
            self._ends.append(os.open(self._folder / f"{number}.end", os.O_RDWR | os.O_NONBLOCK))
            os.write(self._ends[-1], b"\n")

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._requests)
        for descriptor in (self._requests, *self._ends):
            os.close(descriptor)
        Path(self.script).unlink(missing_ok=True)

    def _forward(self) -> None:
        for name in os.read(self._requests, 1 << 16).decode().split():
            address, *words = os.fsdecode((self._folder / name).read_bytes()).split("\0")
            # Open MPI's daemons look for the script too, though they start nothing.
            command = " ".join(words).replace(self.script, "/bin/false")
            self._on_request(Tunnel(address, command, int(name)))


def _write_script(folder: Path, body: str) -> str:
    """Hardened hosts mount /tmp noexec, and Open MPI splits the script's path at spaces and colons."""
    for place in (folder, paths.host_dir(), Path("/dev/shm"), Path("/var/tmp"), Path("/tmp")):
        usable = os.access(place, os.W_OK) and not os.statvfs(place).f_flag & os.ST_NOEXEC
        if usable and not set(str(place)) & set(" \t:"):
            descriptor, script = tempfile.mkstemp(prefix="tunnel-", dir=place)
            with os.fdopen(descriptor, "w") as file:
                file.write(f"#!/bin/sh\nPATH=$PATH:{os.defpath}\ncd {shlex.quote(str(folder))} && {body}\n")
                os.fchmod(descriptor, 0o700)
            return script
    raise OSError("no folder allows a script to run; set CLUSTERCTL_RUNTIME_DIR to one that is not noexec")
