"""What one no-op step costs on four hosts once attached, beside ssh over open connections."""

import json
import statistics
import sys
import threading
import time

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, spread, timed, verdict
from tests.fleet.on_bed import playbook

STEPS = 100
TARGET_MS = 25


def inside():
    """On n1: the fleet alone, without the planner, the store or the terminal."""
    from clusterctl.fleet.fleet import open_fleet
    from clusterctl.model.launch import Launch, Rank

    with open_fleet(None, run_id="steps") as fleet:
        attach_s = timed(lambda: fleet.attach(fleet.members))()
        launch = Launch(tuple(Rank(rank, 0, host, ("/bin/true",)) for rank, host in enumerate(fleet.members)))

        def step():
            assert fleet.launch(launch, print, threading.Event()).ok

        launches_s = [timed(step)() for _ in range(STEPS)]
        leaving = time.perf_counter()
    json.dump([attach_s, launches_s, time.perf_counter() - leaving], sys.stdout)


def main():
    with Bed(4) as bed:
        bed.up().start_sshd()
        one, many = (playbook(bed, *[{"run": ["/bin/true"]}] * n, hosts="n[1-4]") for n in (1, STEPS + 1))
        ssh = f"ssh -o ControlMaster=auto -o ControlPersist=60 -o ControlPath={bed.folder}/ssh-%h"
        each = "".join(f"{ssh} {host} /bin/true & " for host in bed.hosts)
        loop = ["sh", "-c", f"for _ in $(seq 20); do {each} wait; done"]

        def ours():
            short_s, long_s = (
                timed(lambda path=path: bed.clusterctl("apply", path))() for path in (one, many)
            )
            return (long_s - short_s) / STEPS * 1000

        samples = interleaved({"clusterctl": ours, "ssh": lambda: timed(lambda: bed.run("n1", loop))() * 50})
        report("one more no-op step in an apply, on four hosts", samples, {}, "ms")
        median_ms = statistics.median(samples["clusterctl"])
        print(f"  ours: {median_ms:.1f} ms{verdict(median_ms, TARGET_MS)}")
        alone = bed.run("n1", [sys.executable, "-c", "from tests.benchmarks.steps import inside; inside()"])
        attach_s, launches_s, leave_s = json.loads(alone.stdout)
        print(f"the fleet alone\n  a launch: {spread([each * 1000 for each in launches_s], 'ms')}")
        print(f"  attaching: {attach_s * 1000:.0f} ms; detaching and leaving Ray: {leave_s * 1000:.0f} ms")


if __name__ == "__main__":
    main()
