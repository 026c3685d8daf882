"""The benchmark tools, and where one is installed. `look` runs in each host's agent, and changes nothing."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from clusterctl.bench.tools.base import Probe, Tool
from clusterctl.fleet.agent.environment import edited, user_environ
from clusterctl.model.launch import EnvValue
from clusterctl.model.plugins import PluginTable

TOOLS = PluginTable[Tool](
    "clusterctl.tools",
    {
        "nccl-tests": "clusterctl.bench.tools.nccl_tests:NCCL_TESTS",
        "rccl-tests": "clusterctl.bench.tools.nccl_tests:RCCL_TESTS",
        "hccl_test": "clusterctl.bench.tools.hccl_test:TOOL",
        "osu": "clusterctl.bench.tools.osu:TOOL",
        "perftest": "clusterctl.bench.tools.perftest:TOOL",
        "nccl": "clusterctl.bench.tools.builtin:NCCL",
        "hccl": "clusterctl.bench.tools.builtin:HCCL",
        "torch": "clusterctl.bench.tools.builtin:TORCH",
        "mpi": "clusterctl.bench.tools.builtin:MPI",
    },
)
PROBE_TIMEOUT_S = 20


@dataclass(frozen=True, slots=True)
class ToolQuery:
    candidates: tuple[str, ...]  # best first: names to find on PATH, or paths
    probe: Probe | None  # with one, the candidates are interpreters
    env: Mapping[str, EnvValue]  # what the step sets
    cwd: str


@dataclass(frozen=True, slots=True)
class Installed:
    found: str | None = None  # the first candidate that will do, as it was written
    problem: str = ""  # what the first probe that failed said


def look(query: ToolQuery) -> Installed:
    env, problem = edited(user_environ(), query.env), ""
    for name in query.candidates:
        # normpath as well, since the run's own folder does not exist until the run starts.
        joined = os.path.join(query.cwd, name) if "/" in name else name  # noqa: PTH118
        places = (os.path.normpath(joined), joined)
        if not (path := next(filter(None, (shutil.which(p, path=env.get("PATH")) for p in places)), None)):
            continue
        if query.probe is None:
            return Installed(name)
        try:
            done = subprocess.run(
                [path, *query.probe.args],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=PROBE_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = problem or f"{name} did not answer ({type(error).__name__})"
            continue
        if query.probe.answer in done.stdout.split():
            return Installed(name)
        problem = problem or done.stderr.strip().rpartition("\n")[2][:500]
    return Installed(problem=problem)
