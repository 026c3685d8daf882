"""What a rank inherits: the host's environment and priority, without what Ray or we added."""

import os
from collections.abc import Mapping
from pathlib import Path

from clusterctl.fleet.agent.environment import user_environ
from clusterctl.model.launch import EnvValue, PathEdit

# PMI and Open MPI variables are there when srun or mpirun started the node, and would misplace our ranks.
_OUTER_JOB = ("PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_URI", "OMPI_COMM_WORLD_")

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
