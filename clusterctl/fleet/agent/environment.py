"""The environment that a node saves, and that its ranks start from."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from clusterctl.model import paths
from clusterctl.model.launch import EnvValue, PathEdit

_SAVED = "CLUSTERCTL_SAVED_ENVIRON"
_PRIVATE = ("RAY_", "CLUSTERCTL_")


def user_environ() -> dict[str, str]:
    """In an agent: the environment that `up`, `join` or the embedded controller was started with.

    On a cluster that someone else started it is the raylet's, which is what `ray start` was given.
    No RAY_ or CLUSTERCTL_ variable is in it, so neither is the token.
    """
    if path := os.environ.get(_SAVED):
        saved: dict[str, str] = json.loads(Path(path).read_text())
        return saved
    found = _of_raylet() or dict(os.environ)
    if "libjemalloc" in found.get("LD_PRELOAD", "") and "/ray/" in found["LD_PRELOAD"]:
        del found["LD_PRELOAD"]  # `ray start` sets it only when the user had none
    return _without_private(found)


def for_node(folder: Path) -> dict[str, str]:
    """Save this process's environment in a node's folder, and return the one to start the node with."""
    saved = _without_private(os.environ)
    if saved.get("LC_CTYPE") == "C.UTF-8" and "LC_CTYPE" not in _initial("self"):
        del saved["LC_CTYPE"]  # Python's doing, when it starts in the C locale
    path = folder / "environ.json"
    path.touch(0o600)
    path.write_text(json.dumps(saved))
    ours = {_SAVED: path, "CLUSTERCTL_HOME": paths.home(), "CLUSTERCTL_RUNTIME_DIR": paths.runtime_dir()}
    env = saved | {name: str(value) for name, value in ours.items()}
    if entries := env.get("PYTHONPATH"):  # the node runs in another folder
        env["PYTHONPATH"] = ":".join(str(Path(entry).absolute()) for entry in entries.split(":"))
    return env


def _without_private(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_PRIVATE)}


def _initial(pid: str) -> dict[str, str]:
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return {}


def _of_raylet() -> dict[str, str]:
    return _initial(os.environ["RAY_RAYLET_PID"]) if "RAY_RAYLET_PID" in os.environ else {}


# These are there when srun or mpirun started the node, and would misplace our ranks.
_OUTER_JOB = (
    *("PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_URI", "OMPI_COMM_WORLD_"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_TASK_PID", "SLURM_CPU_BIND", "SLURM_NPROCS"),
    *("SLURM_NTASKS", "SLURM_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)

# Each script's own output goes to stderr, so that stdout is the environment alone.
SOURCE_SCRIPT = """
__scripts=("$@"); set --
for __script in "${__scripts[@]}"; do
    source "$__script" >&2 </dev/null || { builtin echo "$__script ended with status $?" >&2; exit 1; }
done
exec /usr/bin/env -0
"""
_SHELL_OWN = ("_", "SHLVL", "OLDPWD")


def host_environment() -> dict[str, str]:
    return {name: value for name, value in user_environ().items() if not name.startswith(_OUTER_JOB)}


def shed_ray_priority() -> list[str]:
    """Go back to the raylet's niceness and OOM score. Returns a warning for each that the kernel refuses."""
    if "RAY_RAYLET_PID" not in os.environ:
        return []
    raylet, warnings = int(os.environ["RAY_RAYLET_PID"]), []
    try:
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, raylet))
    except OSError:
        warnings.append(
            f"ranks run at niceness {os.getpriority(os.PRIO_PROCESS, 0)}, which Ray gave its workers; "
            "start Ray with RAY_worker_niceness=0"
        )
    try:
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{raylet}/oom_score_adj").read_text())
    except OSError:
        warnings.append("ranks keep the OOM score of Ray's workers; set RAY_worker_oom_score_adjustment=0")
    return warnings


def sourced(block: bytes) -> dict[str, str]:
    entries = (os.fsdecode(entry).partition("=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals and name not in _SHELL_OWN}


def edited(base: Mapping[str, str], edits: Mapping[str, EnvValue]) -> dict[str, str]:
    env = dict(base)
    for name, value in edits.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value.around(env.get(name)) if isinstance(value, PathEdit) else value
    return env
