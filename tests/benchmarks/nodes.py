"""Real Ray nodes, one to a host of the test bed: the time of up, attach and a fan-out, and what idling costs.

python -m tests.benchmarks.nodes [HOSTS ...]      (default: 4 8 16 32)
"""

import json
import statistics
import sys
import time

from tests.bed import Bed
from tests.benchmarks.measure import spread, timed, verdict
from tests.benchmarks.usage import alone_mb, idle_percent, pss_mb
from tests.fleet.on_bed import playbook

CONTROLLER = """
import json, os, time
from clusterctl.fleet.fleet import open_fleet
from tests.benchmarks.measure import timed
with open_fleet(None, run_id="nodes") as fleet:
    hosts = list(fleet.members)
    attach = timed(lambda: fleet.attach(hosts))()
    calls = [1000 * timed(lambda: fleet.each(os.getpid, hosts).all())() for _ in range(40)]
print(json.dumps([len(hosts), attach, calls]))
"""


def attach_and_call(bed):
    count, attach_s, calls_ms = json.loads(bed.run("n1", [sys.executable, "-c", CONTROLLER]).stdout)
    assert count == len(bed.hosts)
    return attach_s, calls_ms


def measure(count):
    with Bed(count) as bed:
        head_s = timed(lambda: bed.up(["n1"]))()
        joins_s = timed(bed.up)()
        (first_s, _), (again_s, calls_ms) = attach_and_call(bed), attach_and_call(bed)
        time.sleep(2)
        cpu = idle_percent(bed, 6)
        memory = {host: alone_mb(bed, host) for host in bed.hosts}
        worker_cpu, worker_mb = (
            statistics.median(each[host] for host in bed.hosts[1:]) for each in (cpu, memory)
        )
        print(f"{count} hosts")
        print(f"  up: {head_s:.2f} s; {count - 1} joins at once on this one machine: {joins_s:.1f} s")
        print(f"  attach: {first_s:.2f} s with new agents, {again_s:.3f} s to running ones")
        print(f"  a call on every host: {spread(calls_ms, 'ms')}")
        print(f"  an idle host with its agent: {worker_cpu:.2f}% of a core{verdict(worker_cpu, 2)}")
        print(f"  its memory, sharing with no other host: {worker_mb:.0f} MB{verdict(worker_mb, 200)}")
        print(f"  the head: {cpu['n1']:.2f}% of a core, {memory['n1']:.0f} MB")
        total_mb = sum(pss_mb(bed, host) for host in bed.hosts)
        job = playbook(bed, {"ranks": {"per_host": 1}, "run": ["sleep", "12"]}, hosts="all")
        print(f"  an apply of a 12 s job: {timed(lambda: bed.clusterctl('apply', job))():.1f} s")
        print(f"  all: {sum(cpu.values()):.1f}% of a core, {total_mb:.0f} MB PSS", flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:] or (4, 8, 16, 32):
        measure(int(argument))
