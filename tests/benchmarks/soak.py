"""Apply again and again on two hosts, and see whether anything grows. The argument is the count: 200.

Each apply has a command that leaves a daemon, ranks, an MPI job and a step that fails.
"""

import sys
from pathlib import Path

from tests.bed import Bed
from tests.fleet.on_bed import agents, guards, memory_mb, playbook

WARM_UP = 10
NOISE = {"agent MB": 5, "guard MB": 1, "raylet MB": 10, "agent descriptors": 2, "agent threads": 2}
STEPS = (
    {"shell": "seq 1000; setsid sleep 600 &"},
    {"ranks": {"per_host": 2}, "run": ["printenv", "RANK"]},
    {"ranks": {"per_host": 1, "launcher": "mpi"}, "run": [sys.executable, "-c", "from mpi4py import MPI"]},
    {"run": ["false"]},
)


def census(bed, host):
    (agent,) = agents(bed, host)
    (raylet,) = (each.pid for each in bed.processes(host) if each.name == "raylet")
    return {
        "processes": len(bed.processes(host)),
        "agent descriptors": len(list(Path(f"/proc/{agent}/fd").iterdir())),
        "agent threads": len(list(Path(f"/proc/{agent}/task").iterdir())),
        "agent MB": memory_mb(agent, "VmRSS"),
        "guard descriptors": sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in guards(bed, host)),
        "guard MB": sum(memory_mb(pid, "VmRSS") for pid in guards(bed, host)),
        "raylet MB": memory_mb(raylet, "VmRSS"),
        "runtime entries": len(list(bed.path(host, bed.runtime_dir).iterdir())),
        "run folders": len(list(bed.home.glob(f"hosts/{host}/runs/*"))),
    }


def main(count):
    with Bed(2) as bed:
        path = playbook(bed.up(), *STEPS, hosts="n[1-2]")

        def apply(times):
            for _ in range(times):
                steps = bed.clusterctl_json("apply", path, expect=1)["steps"]
                assert [step["status"] for step in steps] == ["ok", "ok", "ok", "failed"], steps
            return {host: census(bed, host) for host in bed.hosts}

        before, midway, after = apply(WARM_UP), apply(count // 2), apply(count - count // 2)
    print(f"{count} applies after {WARM_UP} to warm up: before, midway and after")
    for host in after:
        for name, last in after[host].items():
            first, most = before[host][name], NOISE.get(name, 0)
            met = "met" if last - first <= most else "MISSED"
            print(
                f"  {host} {name}: {first:.4g}, {midway[host][name]:.4g}, {last:.4g}; target +{most}: {met}"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
