"""Planning for many like hosts, in this process, beside the time of `import ray`."""

import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

from clusterctl.plan.offline import plan_offline
from clusterctl.run.run import load
from tests.benchmarks.measure import interleaved, report, spread, timed, verdict
from tests.support import ROOT

PLAYBOOK = """
limits: {nofile: 16384}
env: {LD_LIBRARY_PATH: {prepend: /opt/nccl/lib}, NCCL_DEBUG: WARN}
steps:
  - name: allreduce
    ranks: {per_host: 8}
    env: {UCX_NET_DEVICES: "{{ rank.nics[0] }}:1", NCCL_DEBUG_FILE: "{{ host.name }}.log"}
    bench: {collective: all_reduce, tool: nccl-tests}
"""
IMPORT_RAY = "import time; at = time.perf_counter(); import ray; print(time.perf_counter() - at)"


def main():
    machine = ROOT / "topology/nvlink-8gpu.xml"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "playbook.yaml")
        path.write_text(PLAYBOOK)

        def plan(hosts):
            (cell,) = plan_offline(load(path), f"gpu[00001-{hosts:05}]", machine).cells
            assert len(cell.action.ranks) == 8 * hosts

        def peak_mb(hosts):
            tracemalloc.start()
            plan(hosts)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return peak / 1e6

        samples = interleaved(
            {
                "1,024 hosts": timed(lambda: plan(1024)),
                "import ray": lambda: float(subprocess.check_output([sys.executable, "-c", IMPORT_RAY])),
                "10,240 hosts": timed(lambda: plan(10240)),
            }
        )
        large = samples.pop("10,240 hosts")
        report("planning a benchmark with 8 ranks a host", samples, {"import ray": 1})
        growth = statistics.median(large) / statistics.median(samples["1,024 hosts"])
        print(f"ten times the hosts\n  time: {spread(large)}; ratio {growth:.2f}{verdict(growth, 11)}")
        small, big = peak_mb(1024), peak_mb(10240)
        print(f"  memory: {small:.1f} MB to {big:.1f} MB; ratio {big / small:.2f}{verdict(big / small, 11)}")


if __name__ == "__main__":
    main()
