"""A cluster that lasts for one command, on the nodes of the Slurm job in which it runs.

The head is the controller's own child. srun starts one task on each node, and each task a raylet:

    task to controller, on stdout    hello, with the address at which the node sees the controller; then ready
    controller to tasks, on stdin    the head's address and the token; closing it stops the nodes
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from clusterctl.fleet import network
from clusterctl.fleet.cluster import members
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.commands import NodeSpec
from clusterctl.fleet.ray.node import temporary_node
from clusterctl.model import paths
from clusterctl.model.errors import ClusterctlError, UnreachableError
from clusterctl.model.hosts import fold
from clusterctl.model.launch import Launch, Outcome
from clusterctl.playbook.hosts import parse_hosts

TASKS_LABEL = "slurm_tasks"  # how many tasks the job asked for on a host
START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 30
ASK_TIMEOUT_S = 10

_MARK = "clusterctl-node "
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # such as the shell that salloc starts on the first node
_HINT = "clusterctl must be at the same path on every node; CLUSTERCTL_SLURM=0 runs on this host alone"
_SRUN_FLAGS = (
    "--ntasks-per-node=1",
    "--whole",  # all that the job has on the node, for the ranks to divide
    "--cpu-bind=none",
    "--overlap",  # the job's own srun steps may run beside it
    "--export=ALL",
    "--mpi=none",
    "--input=all",
    "--no-kill",  # a lost node fails its ranks, and not the other nodes
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--job-name=clusterctl",
)
# srun would apply these to our one task a node, and give it a single rank's share or another's stdout.
_FOR_SRUN = re.compile(
    r"(SLURM|SRUN)_(\w+_PER_TASK|NTASKS_PER_\w+|\w+_BIND\w*|HINT|EXACT|EXCLUSIVE|DISTRIBUTION|LABELIO"
    r"|GPUS|GPUS_PER_SOCKET|STD\w+MODE|OUTPUT|ERROR|INPUT)"
)
_FOR_RANKS = re.compile(r"SLURM_(\w+_PER_TASK|JOB_NAME)")  # as the job has them, and not our step
_MPI_SHARED_MEMORY = re.compile(
    r"mpich_(shm|shar|vci)|vader_segment\.|sm_segment\.|nccl-|psm[23]?_shm|shm-col-"
)
_ENDINGS = {
    "TimeLimit": "it reached its time limit",
    "TIMEOUT": "it reached its time limit",
    "NodeDown": "Slurm lost one of its nodes",
    "NODE_FAIL": "Slurm lost one of its nodes",
    "PREEMPTED": "it was preempted",
}
_ALIVE = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED")
_warnings: list[str] = []  # for the first launch to report
_jobs_used: dict[str, str | None] = {}  # by this process, each with why Slurm ended it


def allocation() -> int:
    """The number of nodes to start: 0 outside a job, and in a task of srun, which stays on its own host."""
    env = os.environ
    step, nodes = env.get("SLURM_STEP_ID", ""), env.get("SLURM_JOB_NUM_NODES", "")
    if env.get("CLUSTERCTL_SLURM") == "0" or "SLURM_JOB_ID" not in env or "SLURM_SCRIPT_CONTEXT" in env:
        return 0
    if not nodes.isdecimal() or (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP):
        return 0
    if shutil.which("srun"):
        return int(nodes)
    if nodes == "1" and "SLURMD_NODENAME" in env:  # as in a container: this host is all of the job
        return 0
    raise UnreachableError(
        f"srun is not on PATH, so the nodes of Slurm job {env['SLURM_JOB_ID']} cannot be used",
        hint="add it to PATH, or set CLUSTERCTL_SLURM=0 to run on this host alone",
    )


class SrunStep:
    """The job step that holds the nodes. It ends when it is closed, or when this process dies."""

    def __init__(self, count: int) -> None:
        self._count, self._job = count, os.environ["SLURM_JOB_ID"]
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._complaints: list[str] = []
        flags = [f"--nodes={count}", f"--ntasks={count}", *_SRUN_FLAGS]
        details = _ask("scontrol", "--details", "--oneliner", "show", "job", self._job)
        if (gpus := gpu_counts(self._job, details)) and (fewest := min(gpus)):
            flags.append(f"--gpus-per-node={fewest}")  # Slurm refuses more than the smallest node has
        if len(gpus) > 1:
            _warnings[:] = [
                f"the Slurm job has {min(gpus)} to {max(gpus)} GPUs on each node, and not all can be used; "
                "ask for them with --gpus-per-node"
            ]
        program = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve()"
        self._srun = subprocess.Popen(
            ["srun", *flags, sys.executable, "-P", "-c", program, str(client.PACKAGE.parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={name: value for name, value in os.environ.items() if not _FOR_SRUN.fullmatch(name)},
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        assert self._srun.stdin
        self._orders = self._srun.stdin
        threading.Thread(target=self._read, args=[self._srun.stdout], name="srun", daemon=True).start()

    def head_ip(self) -> str:
        """This host's address as the nodes see it, whatever Slurm calls them."""
        seen = Counter(str(each["controller"]) for each in self._hear_all())
        _jobs_used.setdefault(self._job, None)
        usable = [
            ip for ip, _ in seen.most_common() if ip and not network.is_loopback(ip) and network.can_bind(ip)
        ]
        if usable:
            return usable[0]
        return "127.0.0.1" if self._count == 1 and network.is_loopback(*seen) else network.own_ip(None)

    def join(self, address: str, token: str, run_id: str = "") -> None:
        """Returns once every node is a member."""
        env = {name: value for name, value in os.environ.items() if _FOR_RANKS.fullmatch(name)}
        order = {"address": address, "token": token, "env": env, "tasks": tasks_per_node(os.environ)}
        order["run"] = run_id
        with contextlib.suppress(BrokenPipeError):  # what srun said tells why
            self._orders.write(json.dumps(order).encode() + b"\n")
            self._orders.flush()
        self._hear_all()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._orders.close()
        try:
            self._srun.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._srun.terminate()  # it then kills its tasks

    def _read(self, output: Iterable[bytes]) -> None:
        for line in output:
            self._lines.put(line.decode(errors="replace").rstrip())
        self._lines.put(None)

    def _hear_all(self) -> list[dict[str, Any]]:
        heard: list[dict[str, Any]] = []
        deadline = time.monotonic() + START_TIMEOUT_S
        while len(heard) < self._count:
            try:
                line = self._lines.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise self._failure(
                    f"{len(heard)} of {self._count} answered in {START_TIMEOUT_S} s"
                ) from None
            if line and _MARK in line:
                heard.append(json.loads(line.partition(_MARK)[2]))
                if error := heard[-1].get("error"):
                    raise self._failure(f"{heard[-1]['node']}: {error}")
                continue
            self._complaints += [line] if line else []
            if line is None or re.match(r"srun: error: .*\btasks? [\d,-]+:", line):
                raise self._failure("srun failed")
        return heard

    def _failure(self, what: str) -> UnreachableError:
        if why := ending():
            return UnreachableError(why)
        lines = [f"cannot start on the nodes of Slurm job {self._job}: {what}", *self._complaints[-6:]]
        return UnreachableError("\n  | ".join(lines), hint=_HINT)


def _ask(*argv: str) -> str:
    """What one of Slurm's commands prints, without the user's settings for it. Empty if it fails."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(f"{argv[0].upper()}_")}
    try:
        done = subprocess.run(argv, capture_output=True, env=env, timeout=ASK_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def gpu_counts(job: str, details: str) -> set[int]:
    """How many GPUs the job's nodes have, from scontrol. Empty where a step gets them all by default.

    It gets only some if the job asked for them by the task or in total.
    """
    line = next((each for each in details.splitlines() if each.startswith(f"JobId={job} ")), "")
    if not re.search(r" TresPer(Job|Task|Socket)=\S*gpu| NtasksPerTRES=[1-9]", line):
        return set()
    return {
        sum(map(int, re.findall(r"\bgpu:(?:[^:(,]+:)?(\d+)\(", gres)))
        for gres in re.findall(r"\sNodes=\S+ CPU_IDs=\S+ Mem=\S+ GRES=(\S*)", line)
    }


def tasks_per_node(env: Mapping[str, str]) -> dict[str, int]:
    """From a list such as 8(x3),4. Empty unless the job asked for tasks: Slurm would count its CPUs."""
    if not ("SLURM_NTASKS" in env or "SLURM_NTASKS_PER_NODE" in env):
        return {}
    runs = re.findall(r"(\d{1,6})(?:\(x(\d{1,6})\))?", env.get("SLURM_TASKS_PER_NODE", ""))
    counts = (int(count) for count, times in runs for _ in range(int(times or 1)))
    return dict(zip(parse_hosts(env["SLURM_JOB_NODELIST"]).names, counts, strict=False))


def serve() -> None:
    """srun's task: keep a raylet until stdin closes or Slurm ends the job, and leave nothing behind."""
    name, started_at = os.environ["SLURMD_NODENAME"], time.time()

    def tell(**message: str) -> None:
        os.write(1, f"{_MARK}{json.dumps({'node': name, **message})}\n".encode())

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(0)

    signal.signal(signal.SIGTERM, stop)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # `sbatch --signal` means the ranks
        signal.signal(number, lambda *_: None)
    tell(controller=os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""))
    if not (line := sys.stdin.readline()):
        return
    order = json.loads(line)
    os.environ.update(order["env"])
    labels = {members.CODE_LABEL: client.code_digest(), "slurm_node": name}
    if name in order["tasks"]:
        labels[TASKS_LABEL] = str(order["tasks"][name])
    try:
        ip = network.own_ip(None, order["address"].partition(":")[0])
        with temporary_node(order["token"], NodeSpec(ip, labels, temporary=True)) as node:
            with client.loaded(order["token"]):
                node.start_raylet(order["address"])
            tell()
            sys.stdin.read()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except (ClusterctlError, OSError) as error:
        tell(error=str(error))
    finally:
        _remove_shared_memory(started_at)
        _remove_empty_folders(order["run"])
        remove_idle_runtime_dir()


def _remove_shared_memory(since: float) -> None:
    """What killed MPI ranks left: our user's files, made during this step, that no process has open."""
    left = set()
    for path in Path("/dev/shm").glob("*"):
        with contextlib.suppress(OSError):
            status = path.lstat()
            if (
                _MPI_SHARED_MEMORY.match(path.name)
                and status.st_uid == os.getuid()
                and status.st_ctime >= since
            ):
                left.add(path)
    for process in Path("/proc").glob("[0-9]*") if left else ():
        with contextlib.suppress(OSError):
            left -= set(
                map(Path, re.findall(r"/dev/shm/\S+", (process / "maps").read_text(errors="replace")))
            )
            left -= {Path(os.path.realpath(each)) for each in (process / "fd").iterdir()}
    for path in left:
        with contextlib.suppress(OSError):
            path.unlink()


def _remove_empty_folders(run_id: str) -> None:
    """An agent does this when a step ends, unless Slurm has ended the agent first."""
    for root in paths.host_dir().glob(f"runs/{run_id}*") if run_id else ():
        for folder, _, _ in os.walk(root, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()


def remove_idle_runtime_dir() -> None:
    """With no node's folder in it, no agent is alive to hold one of its locks."""
    from clusterctl.fleet.agent.mpi import remove_stale_folders

    with contextlib.suppress(OSError, ClusterctlError):
        remove_stale_folders()
        folder = paths.runtime_dir()
        if all(path.name.startswith("lock-") for path in folder.iterdir()):
            for path in folder.glob("lock-*"):
                path.unlink()
            if not os.environ.get("CLUSTERCTL_RUNTIME_DIR"):
                folder.rmdir()


def with_rank_variables(launch: Launch) -> Launch:
    """Inside a job, each rank gets the variables that srun would give it. The playbook's own `env` wins."""
    if "SLURM_JOB_ID" not in os.environ or not launch.ranks:
        return launch
    counts = Counter(rank.host for rank in launch.ranks)
    index = {host: number for number, host in enumerate(counts)}
    runs = [(count, len(list(same))) for count, same in itertools.groupby(counts.values())]
    layout = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
    first, *others = counts
    common = dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(len(launch.ranks)))
    common |= dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), layout)
    common |= dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), str(len(counts)))
    common |= {"SLURM_STEP_NODELIST": ",".join(filter(None, (first, fold(others))))}
    common |= {} if runs[1:] else {"SLURM_NTASKS_PER_NODE": str(counts[first])}
    ranks = []
    for rank in launch.ranks:
        own = {"SLURM_PROCID": rank.rank, "SLURM_LOCALID": rank.local_rank, "SLURM_NODEID": index[rank.host]}
        ranks.append(replace(rank, env={**common, **{name: str(n) for name, n in own.items()}, **rank.env}))
    return replace(launch, ranks=tuple(ranks))


def judged(outcome: Outcome, cancel: threading.Event) -> Outcome:
    """Slurm signals ranks, agents and the controller in any order. No host is to blame for what follows."""
    while _warnings:
        outcome = replace(outcome, warnings=(*outcome.warnings, _warnings.pop()))
    if outcome.ok or not (why := ending()):
        return outcome
    cancel.set()
    exits = tuple(each if each.ok else replace(each, stopped=True, error=None) for each in outcome.exits)
    return replace(outcome, exits=exits, cause=None, stopped="interrupted", error=why)


def ending() -> str | None:
    """Why Slurm has ended the job in which this runs; None while it goes on, and outside a job."""
    if not (job := os.environ.get("SLURM_JOB_ID")) or _jobs_used.get(job):
        return _jobs_used.get(job or "")
    if not (said := _ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %T %r")):
        return None
    rows = (line.split(maxsplit=2) for line in said.splitlines())  # an array's first id lists all of its jobs
    _, state, reason = next((row for row in rows if row[:1] == [job] and row[2:]), (job, "RUNNING", ""))
    # A shell may have kept the variables of a job that ended long ago.
    if state == "COMPLETING" or (job in _jobs_used and state not in _ALIVE):
        why = _ENDINGS.get(reason) or _ENDINGS.get(state) or "it was cancelled"
        _jobs_used[job] = f"Slurm ended job {job}: {why}"
    return _jobs_used.get(job)
