"""Outages shorter than the lease, one after another, under one job. It must end well.
Then the head is away for longer than Ray would wait by itself, and the other hosts must come back.

python -m tests.benchmarks.outages [COUNT [SECONDS [LEASE]]]      (default: 20 outages of 5 s)
"""

import random
import sys
import time

from tests.bed import Bed
from tests.fleet.on_bed import playbook
from tests.fleet.test_leases import holding

HEAD_AWAY_S = 80


def main(count="20", seconds="5", lease=None):
    gaps = random.Random(0)
    with Bed(3) as bed:
        applying, go = holding(bed.up(), **{"lease": lease} if lease else {})
        for number in range(int(count)):
            host = ("n3", "n1")[number % 2]  # a worker, then the controller and head
            bed.cut(host)
            time.sleep(float(seconds))
            bed.mend(host)
            time.sleep(gaps.uniform(2, 5))
            assert applying.process.poll() is None, f"outage {number + 1}: {applying.said[-500:]}"
        go.touch()
        applying.process.wait(240)
        applying.ends(0)
        print(f"{count} outages of {seconds} s in a row ended no job", flush=True)
        bed.clusterctl("down")
        time.sleep(HEAD_AWAY_S)
        bed.clusterctl("up")
        bed.clusterctl("apply", playbook(bed, {"run": ["true"]}))
        print(f"after {HEAD_AWAY_S} s without a head, every host came back by itself")


if __name__ == "__main__":
    main(*sys.argv[1:])
