"""What an agent reports of its host each time that a run attaches."""

import os
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import clusterctl
from clusterctl.model import paths
from clusterctl.model.hosts import Host
from clusterctl.topology.settings import nccl_settings

if TYPE_CHECKING:
    from clusterctl.topology import Machine

NODE_DIR = Path(clusterctl.__file__).parent / "node"

_SITE_SETTING = re.compile(r"(NCCL|RCCL|HCCL|UCX)_\w+|\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER")
_DRIVERS = (
    ("/proc/driver/nvidia/version", r"\s(\d+\.\d+(?:\.\d+)?)\s"),
    ("/sys/module/amdgpu/version", r"(\S+)"),
    ("/sys/module/hydcu/version", r"(\S+)"),
    ("/usr/local/Ascend/driver/version.info", r"(?m)^Version=(\S+)"),
)


def gather(name: str, ip: str, labels: Mapping[str, str], env: Mapping[str, str]) -> "tuple[Host, Machine]":
    from clusterctl.topology import discover

    machine = discover()
    _ = machine.fingerprint  # it is kept, which spares the controller this work for each host
    host = Host(
        name=name,
        ip=ip,
        labels=dict(labels),
        arch=os.uname().machine,
        accelerator=machine.accelerator,
        python=sys.executable,
        node_dir=str(NODE_DIR),
        state_dir=str(paths.host_dir()),
        site_env=site_env(env),
        versions=versions(),
    )
    return host, machine


def site_env(env: Mapping[str, str], root: Path = Path("/")) -> dict[str, str]:
    filed = {name: setting.value for name, setting in nccl_settings(env, root).items()}
    return {name: value for name, value in {**filed, **env}.items() if _SITE_SETTING.fullmatch(name)}


def versions() -> dict[str, str]:
    found = {
        "clusterctl": clusterctl.__version__,
        "python": platform.python_version(),
        "kernel": os.uname().release,
    }
    if glibc := platform.libc_ver()[1]:
        found["glibc"] = glibc
    for file, pattern in _DRIVERS:
        if match := re.search(pattern, read_or_empty(file)):
            found.setdefault("driver", match[1])
    return found


def read_or_empty(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
