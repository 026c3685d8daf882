"""Binding this very process, as one rank of somebody else's launcher."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clusterctl.model.binding import Binding, BindPolicy
from clusterctl.model.errors import InputError, WorkError
from clusterctl.model.units import format_cpulist
from clusterctl.node.enforce import Refused, enforce
from clusterctl.topology.binding import bind
from clusterctl.topology.discovery import combine, discover
from clusterctl.topology.machine import Machine
from clusterctl.topology.settings import nccl_settings
from clusterctl.topology.sysfs import read

# Innermost first: torchrun may run under mpirun, and either under srun.
VARIABLES = {
    "torchrun": ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "MPICH": ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "MVAPICH": ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    "Slurm": ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
_MPI_DAEMONS = ("mpirun", "mpiexec", "orterun", "orted", "prte", "hydra_pmi_proxy")


@dataclass(frozen=True, slots=True)
class LaunchedRank:
    launcher: str | None
    local: int
    size: int


def local_rank(environ: Mapping[str, str], size: int | None = None) -> LaunchedRank:
    """`size` overrides the launcher's count of ranks on this host."""
    launcher = next((name for name, (rank, _) in VARIABLES.items() if rank in environ), None)
    if launcher is None:
        return LaunchedRank(None, 0, size or 1)
    rank_name, size_name = VARIABLES[launcher]
    local = _whole(environ, rank_name)
    if size is None and launcher == "Slurm":
        size = _slurm_size(environ)
    elif size is None:  # a script may copy only the rank from the launcher around it
        names = [count for rank, count in VARIABLES.values() if environ.get(rank) == environ[rank_name]]
        name = next((each for each in names if each in environ and not each.startswith("SLURM")), None)
        size = _whole(environ, name) if name else None
    if size is None:
        raise InputError(
            f"{rank_name} is set but {size_name} is not", hint="give the ranks a host with --ranks"
        )
    if local >= size:
        raise InputError(f"{rank_name} is {local}, but this host has only {size} ranks")
    return LaunchedRank(launcher, local, size)


def _whole(environ: Mapping[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", environ[name].strip()):
        raise InputError(f"{name} is '{environ[name]}', not a whole number")
    return int(environ[name])


def _slurm_size(environ: Mapping[str, str]) -> int | None:
    """Slurm lists every host's count, as in 8(x3),4."""
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    runs = re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", next(filter(None, map(environ.get, names)), ""))
    node = _whole(environ, "SLURM_NODEID") if "SLURM_NODEID" in environ and runs[1:] else 0
    for count, times in runs:
        node -= int(times or 1)
        if node < 0:
            return int(count)
    return None


def job_cpus(rank: LaunchedRank, environ: Mapping[str, str]) -> set[int] | None:
    """The CPUs that all of the host's ranks have between them, where the launcher has bound each apart.

    Ranks that each saw only their own would not agree on the shares.
    """
    if rank.launcher == "Slurm":
        masks = re.findall(r"0[xX]([0-9a-fA-F]+)", environ.get("SLURM_CPU_BIND_LIST", ""))
        if not masks or "mask_cpu" not in environ.get("SLURM_CPU_BIND_TYPE", ""):
            return None
        return {cpu for mask in masks for cpu in range(4 * len(mask)) if int(mask, 16) >> cpu & 1}
    pid = os.getppid()
    variable = f"\0{VARIABLES[rank.launcher][0]}=" if rank.launcher else ""
    while variable and pid > 1 and variable in "\0" + read(Path(f"/proc/{pid}/environ")):  # a wrapper script
        parent = re.search(r"^PPid:\s*(\d+)", read(Path(f"/proc/{pid}/status")), re.MULTILINE)
        pid = int(parent[1]) if parent else 0
    if variable and read(Path(f"/proc/{pid}/comm")).startswith(_MPI_DAEMONS):
        return os.sched_getaffinity(pid)
    return None


@dataclass(frozen=True, slots=True)
class Wrapped:
    env: dict[str, str]
    summary: str  # as the kernel reports it
    warnings: tuple[str, ...]  # only local rank 0 has any, so that each shows once a host


def wrap(file: Machine | None, policy: BindPolicy, size: int | None = None) -> Wrapped:
    """Apply this rank's CPUs and memory policy, and return the environment to exec with."""
    environ = _first_environment()
    rank = local_rank(environ, size)
    if policy.cpus != "none" and (cpus := job_cpus(rank, environ)):
        with suppress(OSError):  # the kernel trims them to the cpuset, which discovery then reads
            os.sched_setaffinity(0, cpus)
    machine = combine(file, discover()) if file else discover()
    binding, warnings = rank_binding(machine, rank, policy)
    env = dict(binding.env)
    if rank.launcher is None:
        warnings.append("no launcher's rank variables are set, so this process is bound as local rank 0")
    if "NCCL_IB_HCA" in nccl_settings(environ):
        env.pop("NCCL_IB_HCA", None)
    if len(machine.gpus) < min(rank.size, len(machine.all_gpus)) and "NCCL_IB_HCA" in env:
        del env["NCCL_IB_HCA"]
        warnings.append("ranks may each see other GPUs, so NCCL_IB_HCA is left unset: their lists must agree")
    try:
        granted, memory, _ = enforce(binding.cpus, binding.memory, binding.memory_node)
    except Refused as refusal:
        raise WorkError(str(refusal), where=f"local rank {rank.local}") from None
    words = [f"GPU {binding.gpu}"] * bool(binding.gpu) + [
        f"CPUs {format_cpulist(granted)}",
        f"memory {memory}",
    ]
    words += [f"NICs {','.join(binding.nics)}"] * bool(binding.nics)
    summary = f"local rank {rank.local} of {rank.size}: {', '.join(words)}"
    return Wrapped(environ | env, summary, tuple(warnings) if rank.local == 0 else ())


def rank_binding(machine: Machine, rank: LaunchedRank, policy: BindPolicy) -> tuple[Binding, list[str]]:
    if not len(machine.gpus) == 1 < rank.size <= len(machine.all_gpus):
        bound = bind(machine, rank.size, policy)
        return bound.bindings[rank.local], list(bound.warnings)
    # The launcher shows each rank a GPU of its own. Only the GPUs of one NUMA node share its CPUs.
    own = machine.gpus[0]
    near = [gpu for gpu in machine.all_gpus if gpu.numa == own.numa]
    index = rank.local if rank.size <= len(near) else near.index(own)
    shares = bind(machine, min(rank.size, len(near)), policy)
    return shares.bindings[index], [each for each in shares.warnings if "share 1 GPU" not in each]


def _first_environment() -> dict[str, str]:
    """As the launcher gave it: in a C locale Python adds LC_CTYPE, which the command should not inherit."""
    environ = dict(os.environ)
    with suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environ.pop("LC_CTYPE", None)
    return environ
