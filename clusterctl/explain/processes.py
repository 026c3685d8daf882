"""Find the processes of a job's ranks on this host, through /proc."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterctl.fleet.agent import evidence
from clusterctl.node.processes import all_pids, read_proc, read_stat

GAP_S = 0.5  # between the two looks that tell a job that moves from one that does not
_TURN_S = 15  # how long to wait for another look at the same job
_STATES = {"R": "running", "S": "sleeping", "D": "blocked in the kernel", "T": "stopped", "t": "stopped"}
COMMUNICATES = re.compile(rb"/lib(torch_cpu|[nrh]ccl|mpi)[^/]*$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent: int
    state: str
    env: Mapping[str, str]


@contextlib.contextmanager
def ranks_in_turn(run_id: str) -> Iterator[dict[int, list[Process]]]:
    """The ranks, once nobody else looks at them. Two looks would take each other's dumps and stacks.

    The lock is on the first rank's folder in /proc, so it leaves no file behind.
    """
    deadline = time.monotonic() + _TURN_S
    with contextlib.ExitStack() as held:
        while (ranks := _ranks(run_id)) and time.monotonic() < deadline:
            try:
                folder = os.open(f"/proc/{ranks[min(ranks)][0].pid}", os.O_RDONLY)
                held.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError:  # locked, or that rank has just ended
                held.close()
                time.sleep(0.1)
        yield ranks


def _ranks(run_id: str) -> dict[int, list[Process]]:
    """The processes of each rank of the run's latest job here, parents first."""
    found = {each.pid: each for each in _processes(run_id)}

    def depth(each: Process) -> int:
        return 1 + depth(found[each.parent]) if each.parent in found else 0

    jobs = {each.env[evidence.FOLDER_VARIABLE] for each in found.values()}
    latest = max(jobs, key=lambda folder: (len(folder), folder), default=None)
    families: dict[str, list[Process]] = {}
    for each in sorted(found.values(), key=depth):
        if each.env[evidence.FOLDER_VARIABLE] == latest:
            families.setdefault(each.env.get(evidence.RANK_VARIABLE, "0"), []).append(each)
    ranks: dict[int, list[Process]] = {}
    for ours, family in families.items():
        # A launcher such as torchrun gives its workers ranks of their own.
        places = [(each.env.get("RANK", ""), each.env.get("WORLD_SIZE")) for each in family]
        workers = [(p[0], each) for p, each in zip(places, family, strict=True) if p != places[0]]
        for rank, each in [pair for pair in workers if pair[0].isdecimal()] or [(ours, e) for e in family]:
            ranks.setdefault(int(rank), []).append(each)
    return dict(sorted(ranks.items()))


def main_process(family: Sequence[Process]) -> Process:
    """The process that communicates: not the shell above it, nor a data loader below."""
    for pattern in (COMMUNICATES, re.compile(rb"/(lib)?python")) if len(family) > 1 else ():
        for each in family:
            if pattern.search(read_proc(each.pid, "maps")):
                return each
    return family[-1]


def count_sleeps(pid: int) -> list[bytes]:
    return re.findall(rb"\nvoluntary_ctxt_switches:\s*(\d+)", read_proc(pid, "status"))


def _processes(run_id: str) -> Iterator[Process]:
    mark = f"/{evidence.run_folder(Path(run_id))}/"
    for pid in all_pids():
        block = os.fsdecode(read_proc(pid, "environ"))
        if mark in block and (stat := read_stat(pid)):
            env = dict(entry.partition("=")[::2] for entry in block.split("\0"))
            if mark in env.get(evidence.FOLDER_VARIABLE, ""):
                yield Process(pid, int(stat[1]), _state(pid, stat[0]), env)


def _state(pid: int, letter: bytes) -> str:
    """A debugger holds a process. py-spy and strace only pause it, and it is soon running or paused anew."""
    if letter == b"t":
        before = count_sleeps(pid)
        time.sleep(GAP_S)
        if read_stat(pid)[:1] != [letter] or count_sleeps(pid) != before:
            return "running"
    return _STATES.get(letter.decode(), "running")
