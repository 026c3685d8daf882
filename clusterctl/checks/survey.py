"""What `doctor` reads on one host. It judges nothing, and changes nothing."""

import importlib.util
import os
import re
import resource
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.fleet.agent import facts
from clusterctl.fleet.agent.environment import user_environ
from clusterctl.fleet.agent.facts import read_or_empty
from clusterctl.model import paths
from clusterctl.model.launch import UNLIMITED
from clusterctl.topology.settings import ENVIRONMENT, ignored_lines, nccl_settings

LIBRARIES = {
    "NCCL": "libnccl.so.2",
    "RCCL": "librccl.so.1",
    "libcuda": "libcuda.so.1",
    "libibverbs": "libibverbs.so.1",
}
# What an agent may import beside Ray and our own code, by the name that pip knows it by.
_PACKAGES = {
    "ClusterShell": "ClusterShell",
    "elftools": "pyelftools",
    "filelock": "filelock",
    "jinja2": "jinja2",
    "mpi4py": "mpi4py",
    "pydantic": "pydantic",
    "yaml": "pyyaml",
}
_PROGRAM_TIMEOUT_S = 15


@dataclass(frozen=True, slots=True)
class Port:
    device: str
    number: int
    active: bool
    state: str  # such as "DOWN, Polling"
    rate: str  # such as "200 Gb/sec (4X HDR)"

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


@dataclass(frozen=True, slots=True)
class Setting:
    name: str
    value: str
    origin: str = ENVIRONMENT  # or FILE:LINE
    missing_file: bool = False  # it names a file to read, which is not there


@dataclass(frozen=True, slots=True)
class Survey:
    accelerator: str | None = None
    gpus: int = 0
    memlock: tuple[int, int] = (UNLIMITED, UNLIMITED)  # soft and hard
    nofile: tuple[int, int] = (1 << 20, 1 << 20)
    shm_free_bytes: int | None = 1 << 40  # None: missing, or not writable
    disk_free_bytes: Mapping[str, int] = field(default_factory=dict)  # by the variable that moves the folder
    ports: tuple[Port, ...] = ()
    verbs_usable: bool = True
    interfaces: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    settings: tuple[Setting, ...] = ()  # those in force
    unread_lines: tuple[str, ...] = ()  # FILE:LINE of each that NCCL will not take as a setting
    numa_balancing: bool = False
    missing_packages: tuple[str, ...] = ()


def survey_in_agent() -> Survey:
    return survey(user_environ())


def survey(env: Mapping[str, str], root: Path = Path("/")) -> Survey:
    """`env` is what ranks start from, and `root` holds sys, proc, dev and etc."""
    from clusterctl.topology import discover

    machine = discover(root, env)
    shm = root / "dev/shm"
    several_nodes = len(list(root.glob("sys/devices/system/node/node[0-9]*"))) > 1
    return Survey(
        accelerator=machine.accelerator,
        gpus=len(machine.gpus),
        memlock=_limit(resource.RLIMIT_MEMLOCK),
        nofile=_limit(resource.RLIMIT_NOFILE),
        shm_free_bytes=shutil.disk_usage(shm).free if os.access(shm, os.W_OK) else None,
        disk_free_bytes={
            "CLUSTERCTL_HOME": _free_bytes(paths.host_dir()),
            "CLUSTERCTL_RUNTIME_DIR": _free_bytes(paths.runtime_dir()),
        },
        ports=tuple(_ports(root)),
        verbs_usable=any(os.access(path, os.R_OK | os.W_OK) for path in root.glob("dev/infiniband/uverbs*")),
        interfaces=tuple(name for _, name in socket.if_nameindex()),
        versions=facts.versions() | _library_versions(env) | _toolkit_versions(env, root) | _mpi(env),
        settings=tuple(_settings(env, root)),
        unread_lines=tuple(ignored_lines(env, root)),
        numa_balancing=several_nodes and _word(root / "proc/sys/kernel/numa_balancing") not in ("", "0"),
        missing_packages=tuple(
            name for module, name in _PACKAGES.items() if not importlib.util.find_spec(module)
        ),
    )


def _word(path: Path) -> str:
    return read_or_empty(path).strip()


def _limit(which: int) -> tuple[int, int]:
    soft, hard = (UNLIMITED if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(which))
    return soft, hard


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def _ports(root: Path) -> Iterator[Port]:
    for folder in sorted(root.glob("sys/class/infiniband/*/ports/[0-9]*")):
        state, physical = (_word(folder / name).rpartition(": ")[2] for name in ("state", "phys_state"))
        both = ", ".join(filter(None, (state, physical)))
        yield Port(
            folder.parent.parent.name, int(folder.name), state == "ACTIVE", both, _word(folder / "rate")
        )


def _settings(env: Mapping[str, str], root: Path) -> Iterator[Setting]:
    for name, each in sorted(nccl_settings(env, root).items()):
        origin = each.source if each.line is None else f"{each.source}:{each.line}"
        missing = name in ("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE") and not os.access(each.value, os.R_OK)
        yield Setting(name, each.value, origin, missing)


def _output(argv: list[str], env: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROGRAM_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def _library_versions(env: Mapping[str, str]) -> dict[str, str]:
    """Of the file that the loader would take. Its real name carries the version, so none is loaded."""
    cached = re.findall(r"=> (/\S+)", _output([shutil.which("ldconfig") or "/sbin/ldconfig", "-p"], env))
    folders = list(filter(None, env.get("LD_LIBRARY_PATH", "").split(":")))
    found = {}
    for name, soname in LIBRARIES.items():
        candidates = [f"{folder}/{soname}" for folder in folders] + [
            each for each in cached if each.endswith(f"/{soname}")
        ]
        if path := next((each for each in candidates if os.access(each, os.R_OK)), None):
            found[name] = Path(path).resolve().name.partition(".so.")[2] or "unknown"
    return found


def _toolkit_versions(env: Mapping[str, str], root: Path) -> dict[str, str]:
    ascend = Path(env.get("ASCEND_HOME_PATH") or root / "usr/local/Ascend/ascend-toolkit/latest")
    sources = (
        ("ROCm", Path(env.get("ROCM_PATH") or root / "opt/rocm") / ".info/version", r"(\S+)"),
        ("CANN", ascend / "runtime/version.info", r"(?m)^Version=(\S+)"),
        ("mlx5 driver", root / "sys/module/mlx5_core/version", r"(\S+)"),
    )
    return {
        name: match[1]
        for name, path, pattern in sources
        if (match := re.search(pattern, read_or_empty(path)))
    }


def _mpi(env: Mapping[str, str]) -> dict[str, str]:
    if not (mpirun := shutil.which("mpirun", path=env.get("PATH", os.defpath))):
        return {}
    text = _output([mpirun, "--version"], env)
    version = re.search(r"[0-9]+(?:\.[0-9]+)+\w*", text)
    families = (("Intel", "Intel MPI"), ("HYDRA", "MPICH"), ("Open", "Open MPI"))
    family = next((name for mark, name in families if mark in text), "an unknown MPI")
    return {"MPI": f"{family} {version[0]}" if version else family, "mpirun's path": mpirun}
