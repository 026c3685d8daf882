"""`fabric lint` on made-up dumps beside `import ray`; and, on the test bed, a ring in fabric order."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks.measure import interleaved, report, spread, timed, verdict
from tests.fabric.leaves import LEAVES, LeafBed
from tests.fabric.trees import FatTree, nic
from tests.support import CLUSTERCTL

# A small parent, since a child's peak memory starts at that of the process that forks it.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def dump(folder, pods):
    """Each pod has 1,024 hosts of 8 NICs, 256 leaves with 32 uplinks each, and two faults."""
    tree = FatTree(groups=32 * pods, size=32, rails=8, spines=32, parallel=1, pods=pods)
    for host in range(0, 1024 * pods, 1024):
        tree.swap(nic(host, 0), nic(host, 1)).slow(nic(host + 40, 3), "2xHDR")
    (folder / str(pods)).write_text(tree.text())
    return [*CLUSTERCTL, "fabric", "lint", folder / str(pods)]


def run(argv, expect):
    assert subprocess.run(argv, stdout=subprocess.DEVNULL).returncode == expect


def lint():
    with tempfile.TemporaryDirectory() as name:
        os.environ["CLUSTERCTL_HOME"] = name
        small, large = dump(Path(name), 1), dump(Path(name), 10)
        ours, ray = (
            timed(partial(run, small, 1)),
            timed(partial(run, [sys.executable, "-c", "import ray"], 0)),
        )
        report("fabric lint on 8,192 NICs", interleaved({"lint": ours, "import ray": ray}), {"import ray": 5})
        peak_mb = int(subprocess.check_output([sys.executable, "-c", PEAK, *small])) / 1000
        print(f"  peak memory: {peak_mb:.0f} MB{verdict(peak_mb, 300)}")
        sizes = {"81,920 NICs": timed(partial(run, large, 1)), "8,192 NICs": ours}
        report("ten times the fabric", interleaved(sizes, rounds=3, warm_up=False), {"8,192 NICs": 12})


def ring():
    with LeafBed() as bed:
        bed.start().shape(hosts="10gbit", **dict.fromkeys(LEAVES, "40mbit"))
        orders = {order: partial(bed.ring_busbw, order) for order in ("fabric", "hosts")}
        samples = interleaved(orders, rounds=3, warm_up=False)
    print("ring all-reduce of 1 MiB on six hosts under three leaves, uplinks of 40 Mbit/s")
    for order, figures in samples.items():
        print(f"  {order} order: {spread(figures, 'GB/s')}")
    print(f"  ratio {statistics.median(samples['fabric']) / statistics.median(samples['hosts']):.2f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("lint", "ring"):
        {"lint": lint, "ring": ring}[part]()
