"""The acceptance playbook on four test-bed hosts: ten runs as they are, and one with a host throttled.

python -m tests.benchmarks.acceptance [ROUNDS]
"""

import sys
import time

from tests.bed import Bed
from tests.benchmarks.measure import spread, verdict
from tests.support import ROOT


def accept(bed):
    started = time.perf_counter()
    done = bed.clusterctl("apply", ROOT / "playbooks/acceptance.yaml", expect=None)
    return done, time.perf_counter() - started


def main(rounds=10):
    with Bed(4) as bed:
        bed.up()
        runs = [accept(bed) for _ in range(rounds)]
        for done in (done for done, _ in runs if done.returncode):
            print(done.stdout[-2000:])
        passed = sum(done.returncode == 0 for done, _ in runs)
        print(f"like hosts: {passed} of {rounds} runs passed, in {spread([took for _, took in runs])}")
        print(f"  false failures: {rounds - passed}{verdict(rounds - passed, 0)}")
        print(*(f"  {line}" for line in runs[0][0].stdout.splitlines() if "Could not run" in line), sep="\n")
        bed.throttle("n3")
        done, took = accept(bed)
        last = done.stdout.splitlines()[-1]
        print(f"n3 at 100 Mbit/s: exit {done.returncode} in {took:.0f} s; last line: {last}")
        named = (done.returncode, last) == (1, "FAILED: n3")
        print(f"  it fails and names n3 alone: {'met' if named else 'MISSED'}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
