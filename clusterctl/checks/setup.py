"""What `doctor` reads on one host. It judges nothing, and changes nothing."""

import importlib.util
import os
import re
import resource
import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from clusterctl.checks.host import LocalHost, Unreadable
from clusterctl.checks.ports import RdmaPort, read_ports
from clusterctl.fleet.agent import facts
from clusterctl.model import paths
from clusterctl.model.launch import UNLIMITED
from clusterctl.topology.lint.environment import FILE_SETTINGS
from clusterctl.topology.settings import Setting, ignored_lines, nccl_settings
from clusterctl.topology.sysfs import read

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


@dataclass(frozen=True, slots=True)
class HostSetup:
    accelerator: str | None = None
    gpus: int = 0
    memlock: tuple[int, int] = (UNLIMITED, UNLIMITED)  # soft and hard
    nofile: tuple[int, int] = (1 << 20, 1 << 20)
    shm_free_bytes: int | None = 1 << 40  # None: missing, or not writable
    disk_free_bytes: Mapping[str, int] = field(default_factory=dict)  # by the variable that moves the folder
    ports: tuple[RdmaPort, ...] = ()
    verbs_usable: bool = True
    interfaces: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Setting] = field(default_factory=dict)  # those in force
    missing_files: tuple[str, ...] = ()  # the settings that name a file which cannot be read
    unread_lines: tuple[str, ...] = ()  # FILE:LINE of each that NCCL will not take as a setting
    numa_balancing: bool = False
    missing_packages: tuple[str, ...] = ()


def collect(host: LocalHost) -> HostSetup:
    from clusterctl.topology import discover

    env, root = host.env, host.root
    machine = discover(root, env)
    versions = facts.versions() | _library_versions(host) | _toolkit_versions(env, root) | _mpi(host)
    settings = as_read_by(versions.get("NCCL", ""), nccl_settings(env, root))
    shm = root / "dev/shm"
    several_nodes = len(list(root.glob("sys/devices/system/node/node[0-9]*"))) > 1
    return HostSetup(
        accelerator=machine.accelerator,
        gpus=len(machine.gpus),
        memlock=_limit(resource.RLIMIT_MEMLOCK),
        nofile=_limit(resource.RLIMIT_NOFILE),
        shm_free_bytes=shutil.disk_usage(shm).free if os.access(shm, os.W_OK) else None,
        disk_free_bytes={
            "CLUSTERCTL_HOME": _free_bytes(paths.host_dir()),
            "CLUSTERCTL_RUNTIME_DIR": _free_bytes(paths.runtime_dir()),
        },
        ports=tuple(read_ports(root)),
        verbs_usable=any(os.access(path, os.R_OK | os.W_OK) for path in root.glob("dev/infiniband/uverbs*")),
        interfaces=tuple(name for _, name in socket.if_nameindex()),
        versions=versions,
        settings=settings,
        missing_files=tuple(name for name in FILE_SETTINGS if _names_no_file(settings.get(name))),
        unread_lines=tuple(ignored_lines(env, root)),
        numa_balancing=several_nodes and read(root / "proc/sys/kernel/numa_balancing") not in ("", "0"),
        missing_packages=tuple(
            name for module, name in _PACKAGES.items() if not importlib.util.find_spec(module)
        ),
    )


def as_read_by(nccl_version: str, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """From 2.30.3 on, NCCL drops the carriage return that ends a line of nccl.conf."""
    strips = tuple(map(int, re.findall(r"[0-9]+", nccl_version))) >= (2, 30, 3)
    return {
        name: replace(each, value=each.value.removesuffix("\r")) if strips and each.line else each
        for name, each in sorted(settings.items())
    }


def _names_no_file(setting: Setting | None) -> bool:
    return setting is not None and not os.access(setting.value, os.R_OK)


def _limit(which: int) -> tuple[int, int]:
    soft, hard = (UNLIMITED if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(which))
    return soft, hard


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def _output(host: LocalHost, *argv: str) -> str:
    try:
        return host.run(argv).stdout
    except (OSError, Unreadable):
        return ""


def _library_versions(host: LocalHost) -> dict[str, str]:
    """Of the file that the loader would take. Its real name carries the version, so none is loaded."""
    cached = re.findall(r"=> (/\S+)", _output(host, shutil.which("ldconfig") or "/sbin/ldconfig", "-p"))
    folders = list(filter(None, host.env.get("LD_LIBRARY_PATH", "").split(":")))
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
    return {name: match[1] for name, path, pattern in sources if (match := re.search(pattern, read(path)))}


def _mpi(host: LocalHost) -> dict[str, str]:
    if not (mpirun := shutil.which("mpirun", path=host.env.get("PATH", os.defpath))):
        return {}
    text = _output(host, mpirun, "--version")
    version = re.search(r"[0-9]+(?:\.[0-9]+)+\w*", text)
    families = (("Intel", "Intel MPI"), ("HYDRA", "MPICH"), ("Open", "Open MPI"))
    family = next((name for mark, name in families if mark in text), "an unknown MPI")
    return {"MPI": f"{family} {version[0]}" if version else family, "mpirun's path": mpirun}
