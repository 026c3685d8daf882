"""What runs on a host: ask a job's ranks, NCCL and torch what they are doing."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.explain import ras, recorder, stacks
from clusterctl.explain.processes import (
    COMMUNICATES,
    GAP_S,
    Process,
    count_sleeps,
    main_process,
    ranks_in_turn,
)
from clusterctl.fleet.agent import evidence
from clusterctl.model import paths
from clusterctl.model.hosts import Host
from clusterctl.node.processes import read_proc

_DUMP_WAIT_S = 10  # torch looks at its pipe once a second, and a rank's first dump can take over 3 s
_SPY_TIMEOUT_S, _NATIVE_TRIES = 10, 4
_RAS_TRIES, _RAS_TIMEOUT_S = 6, 5


@dataclass
class RankProcess:
    rank: int
    pid: int
    state: str
    frames: tuple[str, ...] = ()  # of the main thread, innermost first
    working: bool = False  # its stack changed between the two looks
    woke: bool = False  # its main thread slept and woke between them
    unclear: bool = False  # it may be waiting in native code, whose frames could not be read


@dataclass
class HostEvidence:
    processes: list[RankProcess] = field(default_factory=list)
    ras: list[str] = field(default_factory=list)
    dumps: dict[int, bytes] = field(default_factory=dict)  # compressed
    gloo_moved: bool | None = None  # None: no rank uses gloo
    missing: list[str] = field(default_factory=list)


def inspect(ask_ras: bool, run_id: str) -> HostEvidence:
    """Look at the run's ranks twice. Only a rank that has not moved is paused, for its native frames."""
    with ranks_in_turn(run_id) as ranks:
        return _inspect(ask_ras, ranks) if ranks else HostEvidence()


def _inspect(ask_ras: bool, ranks: Mapping[int, Sequence[Process]]) -> HostEvidence:
    found = HostEvidence()
    mains = {rank: main_process(family) for rank, family in ranks.items()}
    env, asked_at = next(iter(mains.values())).env, time.time()
    asked = _ask_for_dumps(env)
    with ThreadPoolExecutor(min(len(ranks), 16) + 1) as pool:
        reports = pool.submit(_ras_twice, env, found.missing) if ask_ras else None
        sent = _gloo_bytes(mains)
        looks = pool.map(lambda rank: _look(rank, mains[rank], ranks[rank], found.missing), ranks)
        found.processes = list(looks)
        found.gloo_moved = None if sent is None else sent != _gloo_bytes(mains)
        found.ras = reports.result() if reports else []
    stopped = {rank for rank, main in mains.items() if main.state == "stopped"}
    found.dumps = _await_dumps(env, [rank for rank in asked if rank not in stopped], asked_at)
    if not asked:
        found.missing.append("flight recorder: no rank has a dump pipe, which torch makes only for NCCL")
    elif stopped.issuperset(asked):
        found.missing.append("flight recorder: a stopped rank cannot write its dump")
    elif not found.dumps:
        found.missing.append(f"flight recorder: no rank wrote its dump within {_DUMP_WAIT_S} s")
    return found


def counts(ask_ras: bool, run_id: str) -> dict[str, object]:
    """Values that change while collectives run, by their source."""
    with ranks_in_turn(run_id) as ranks:
        mains = {rank: main_process(family) for rank, family in ranks.items()}
        found: dict[str, object] = {"gloo": _gloo_bytes(mains)}
        if ask_ras and mains:
            env, asked_at = next(iter(mains.values())).env, time.time()
            with contextlib.suppress(OSError, ValueError):
                found["ras"] = ras.read(_ask_ras(env))[0].launched or None
            # RAS counts no send or receive, and before NCCL 2.28.7 it prints counts only where they differ.
            for data in _await_dumps(env, _ask_for_dumps(env, most=1), asked_at).values():
                with contextlib.suppress(ValueError):
                    found["recorder"] = recorder.read(zlib.decompress(data)).launched
    return {source: value for source, value in found.items() if value is not None}


def left_dumps(host: str, run_id: str) -> dict[int, bytes]:
    """Take the dumps that torch wrote as the run's job ended."""
    folder = evidence.run_folder(Path(Host(host, "", state_dir=str(paths.host_dir())).run_dir(run_id)))
    files = sorted(folder.glob(f"*/{evidence.DUMP_PREFIX}[0-9]*"), key=lambda file: file.stat().st_mtime)
    dumps = {int(file.name.removeprefix(evidence.DUMP_PREFIX)): _packed(file) for file in files}
    shutil.rmtree(folder, ignore_errors=True)
    return dumps


def _look(rank: int, main: Process, family: Sequence[Process], missing: list[str]) -> RankProcess:
    stopped = main.state == "stopped"
    helper = next((each.pid for each in family if each.state == "stopped"), None)
    state = main.state if stopped or helper is None else f"{main.state}; its process {helper} is stopped"
    process, maps = RankProcess(rank, main.pid, state), read_proc(main.pid, "maps")
    if b"python" not in maps:
        missing.append("stacks: the program is not Python")
        return process
    until, sleeps = time.monotonic() + GAP_S, count_sleeps(main.pid)
    try:
        first = _stack(main.pid, "--nonblocking")
        time.sleep(max(0.0, until - time.monotonic()))
        process.frames = _stack(main.pid, "--nonblocking")
        process.woke = sleeps != count_sleeps(main.pid)
        process.working = stacks.functions(first) != stacks.functions(process.frames)
        needs_native = not (process.working or stopped or stacks.waits_in(process.frames))
        if needs_native and COMMUNICATES.search(maps) and not _asleep(main.pid):
            process.frames = _native_stack(main)
    except OSError as error:
        process.unclear = True
        missing.append(f"{'native frames' if process.frames else 'stacks'}: {error}")
    return process


def _native_stack(main: Process) -> tuple[str, ...]:
    """py-spy loses the callers of some native code, such as UCX's. A rank that spins is soon elsewhere."""
    seen = []
    for _ in range(_NATIVE_TRIES if main.state == "running" else 1):
        seen.append(_stack(main.pid, "--native"))
        if stacks.outermost_call(seen[-1]):
            return seen[-1]
    return next(filter(stacks.waits_in, seen), seen[-1])


def _asleep(pid: int) -> bool:
    """In a timed sleep of its own for some time, which native frames would only confirm."""
    before = count_sleeps(pid)
    time.sleep(0.05)
    return b"nanosleep" in read_proc(pid, "wchan") and before == count_sleeps(pid)


def _stack(pid: int, mode: str) -> tuple[str, ...]:
    spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}")
    if spy is None:
        raise OSError("py-spy is not installed on this host")
    argv = [spy, "dump", "--json", mode, "--pid", str(pid)]
    for _ in range(3):  # a stack that is read without a pause can change under the reader
        try:
            done = subprocess.run(
                argv, capture_output=True, text=True, errors="replace", timeout=_SPY_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise OSError(f"py-spy did not finish in {_SPY_TIMEOUT_S} s") from None
        if done.returncode == 0:
            return stacks.main_thread(json.loads(done.stdout), pid)
        if "ermission" in done.stderr:
            raise OSError(
                "the kernel does not let py-spy read the ranks; start Python itself as the rank (with `exec`"
                " in a script), or set the sysctl kernel.yama.ptrace_scope to 0"
            )
    raise OSError(f"py-spy failed: {done.stderr.strip().partition(chr(10))[0][:200]}")


def _gloo_bytes(mains: Mapping[int, Process]) -> int | None:
    """gloo keeps no count that another process can ask for, but the kernel counts what its threads write."""
    written = [
        int(count)
        for each in mains.values()
        for task in Path(f"/proc/{each.pid}/task").glob("*")
        if b"gloo" in read_proc(each.pid, f"task/{task.name}/comm")
        for count in re.findall(rb"wchar: (\d+)", read_proc(each.pid, f"task/{task.name}/io"))
    ]
    return sum(written) if written else None


def _ras_twice(env: Mapping[str, str], missing: list[str]) -> list[str]:
    reports = []
    try:
        reports.append(_ask_ras(env))
        time.sleep(2 * GAP_S)
        reports.append(_ask_ras(env))
    except ConnectionRefusedError:
        missing.append("RAS: nothing listens at its address; it needs a job on NCCL 2.24 or later")
    except (OSError, ValueError) as error:
        missing.append(f"RAS: {error}")
    return reports


def _ask_ras(env: Mapping[str, str]) -> str:
    """The ranks of a host share the port, so a connection can land on one that is stopped: try again."""
    host, _, port = env.get("NCCL_RAS_ADDR", "localhost:28028").rpartition(":")
    for _ in range(_RAS_TRIES):
        with (
            contextlib.suppress(TimeoutError, ConnectionResetError),
            socket.create_connection((host.strip("[]"), int(port)), timeout=1) as server,
            server.makefile("rwb", buffering=0) as stream,
        ):
            for line in ("CLIENT PROTOCOL 2", f"TIMEOUT {_RAS_TIMEOUT_S}", "SET FORMAT json"):
                stream.write(f"{line}\n".encode())
                stream.readline(1024)  # an older NCCL refuses the format, and reports in text
            server.settimeout(2 * _RAS_TIMEOUT_S + 2)
            stream.write(b"VERBOSE STATUS\n")
            report = bytearray()
            with contextlib.suppress(ConnectionResetError, TimeoutError):
                while len(report) <= ras.LIMIT_BYTES and (data := server.recv(1 << 20)):
                    report += data
            return report.decode(errors="replace")
    raise OSError(f"no answer in {_RAS_TRIES} tries")


def _ask_for_dumps(env: Mapping[str, str], most: int | None = None) -> list[int]:
    """Any write to a rank's pipe makes it dump its record and go on. Returns the ranks that were asked."""
    asked: list[int] = []
    for rank, pipe in _numbered(env, (evidence.PIPE_VARIABLE,), ".pipe").items():
        with contextlib.suppress(OSError):
            if pipe.is_fifo() and len(asked) != most:
                with os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as writer:
                    writer.write(b"1")
                asked.append(rank)
    return asked


def _await_dumps(env: Mapping[str, str], asked: Sequence[int], asked_at: float) -> dict[int, bytes]:
    """A dump is whole once it is new and ends with pickle's stop mark. A cut one is taken at the end."""
    dumps: dict[int, bytes] = {}
    while waiting := set(asked) - dumps.keys():
        late = time.time() > asked_at + _DUMP_WAIT_S
        for rank, file in _numbered(env, evidence.DUMP_VARIABLES, "").items():
            with contextlib.suppress(OSError):
                fresh = rank in waiting and file.stat().st_mtime > asked_at - 0.1
                if fresh and (late or file.read_bytes().endswith(b".")):
                    dumps[rank] = _packed(file)
                    if file.parent == Path(env[evidence.FOLDER_VARIABLE]):
                        file.unlink()
        if late:
            break
        time.sleep(0.1)
    return dumps


def _numbered(env: Mapping[str, str], variables: Sequence[str], suffix: str) -> dict[int, Path]:
    """torch names each rank's file with a prefix and the rank."""
    prefix = next((env[name] for name in variables if env.get(name)), None)
    if prefix is None:
        return {}
    folder, _, start = os.path.join(env.get("PWD", "/"), prefix).rpartition("/")  # noqa: PTH118
    name = re.compile(rf"{re.escape(start)}(\d+){re.escape(suffix)}")
    return {
        int(found[1]): file for file in Path(f"{folder}/").glob("*") if (found := name.fullmatch(file.name))
    }


def _packed(file: Path) -> bytes:
    with file.open("rb") as dump:
        return zlib.compress(dump.read(recorder.LIMIT_BYTES + 1), 1)
