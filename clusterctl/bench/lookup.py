"""Where a benchmark tool is installed. `look` runs in each host's agent, and changes nothing there."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterctl.fleet.agent.environment import user_environ
from clusterctl.model.launch import EnvValue, PathEdit

PROBE_TIMEOUT_S = 20
# Importing torch takes seconds, so its files are asked which devices it was built for.
_PROBE = """
import importlib.util, os
torch = importlib.util.find_spec("torch")
if torch and torch.origin:
    has = lambda name: os.path.exists(os.path.join(os.path.dirname(torch.origin), "lib", name))
    print("cpu", "cuda" * has("libtorch_cuda.so"), "rocm" * has("libtorch_hip.so"))
    print("npu" * bool(importlib.util.find_spec("torch_npu")))
"""


@dataclass(frozen=True, slots=True)
class Query:
    programs: tuple[str, ...]  # candidates, best first: names to find on PATH, or paths
    pythons: tuple[str, ...]
    device: str
    env: Mapping[str, EnvValue]  # what the step sets
    cwd: str


@dataclass(frozen=True, slots=True)
class Installed:
    program: str | None = None  # the first candidate that exists, as it was written
    python: str | None = None  # the first interpreter whose torch is built for the device


def look(query: Query) -> Installed:
    env = user_environ()
    for name, value in query.env.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value.around(env.get(name)) if isinstance(value, PathEdit) else value
    if program := next((each for each in query.programs if _resolve(each, query.cwd, env)), None):
        return Installed(program)
    for python in query.pythons:
        if (path := _resolve(python, query.cwd, env)) and query.device in _torch_devices(path, env):
            return Installed(python=python)
    return Installed()


def _resolve(name: str, cwd: str, env: Mapping[str, str]) -> str | None:
    # normpath, since the run's own folder does not exist until the run starts.
    path = os.path.normpath(Path(cwd, name)) if "/" in name else name
    return shutil.which(path, path=env.get("PATH", os.defpath)) or shutil.which(
        Path(cwd, name) if "/" in name else ""
    )


def _torch_devices(python: str, env: Mapping[str, str]) -> Sequence[str]:
    try:
        done = subprocess.run(
            [python, "-c", _PROBE],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return done.stdout.decode(errors="replace").split()
