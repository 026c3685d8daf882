"""The real `apply` against simulated agents: 16, then 1,024.

    python -m tests.benchmarks.scale [SECONDS]      (how long to hold the leases; default 600)

Each of the controller's calls is a real Ray call. The simulated agents all live in one actor. They keep
and pass on leases with the real agent's code, and they start no process. They have no port of their own,
so neither end dials a silent peer, and no lease is ever extended.
"""

import asyncio
import dataclasses
import functools
import json
import os
import pickle
import sys
import threading
import time

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, verdict
from tests.fleet.on_bed import memory_mb, playbook
from tests.support import ROOT

MANY, FEW = 1024, 16
_NO_OP_FIGURES = {
    "an apply of one no-op step, simulated": "seconds",
    "the controller's CPU time in it": "cpu_s",
    "the step alone, in which one simulator answers for every host in turn": "step_s",
}


class Simulator:
    def __init__(self, root):
        sys.path.insert(0, root)
        self._agents = {}

    async def do(self, packed):
        name, *call = pickle.loads(packed)
        return pickle.dumps(await self._agent(name).do(*call))

    def _agent(self, name):
        from tests.benchmarks.simulated_agent import SimulatedAgent

        if name not in self._agents:
            self._agents[name] = SimulatedAgent(self._find)
        return self._agents[name]

    def _find(self, name):
        agent = self._agents[name]
        return lambda *call: asyncio.ensure_future(agent.do(*call))


def controller(count, path, hold_s):
    """On n1: `clusterctl apply`, with the cluster's members and the way to them replaced."""
    from clusterctl.cli import main
    from clusterctl.fleet import fleet

    calls, real_init = [0], fleet.Fleet.__init__

    def init(self, cluster, agents, *rest):
        import ray

        from clusterctl.fleet.ray.actor import _send

        options = {"name": "simulator", "lifetime": "detached", "get_if_exists": True}
        actor = ray.remote(Simulator).options(num_cpus=0, max_concurrency=9999, **options).remote(str(ROOT))

        def send(*args):
            calls[0] += 1
            return _send(actor, args)

        agents.name = lambda member: member.name
        agents.reach = lambda member: lambda *call: send(member.name, *call)
        agents.retire_others = lambda _: None
        members = {f"h{n}": dataclasses.replace(cluster.local, name=f"h{n}", port=0) for n in range(count)}
        real_init(self, dataclasses.replace(cluster, members=members), agents, *rest)

    def sample():
        """From when every host has its job until shortly before the jobs end."""
        while calls[0] < 2 * count:
            time.sleep(0.1)
        time.sleep(3)
        first = time.process_time(), calls[0]
        time.sleep(window_s := hold_s - 10)
        figures["core_percent"] = 100 * (time.process_time() - first[0]) / window_s
        figures["calls_per_s"] = (calls[0] - first[1]) / window_s

    figures, fleet.Fleet.__init__ = {}, init
    if hold_s:
        threading.Thread(target=sample, daemon=True).start()
    sys.argv = ["clusterctl", "apply", path]
    try:
        main.main()
    finally:
        print(json.dumps(figures | {"cpu_s": time.process_time(), "mb": memory_mb(os.getpid())}))


def apply(bed, count, steps, hold_s=0):
    path = playbook(bed, *steps, hosts="all")
    started = time.perf_counter()
    argv = [sys.executable, "-m", "tests.benchmarks.scale", "controller", count, path, hold_s]
    done = bed.run("n1", argv, cwd=ROOT, timeout=hold_s + 240)
    figures = json.loads(done.stdout.splitlines()[-1])
    seconds = time.perf_counter() - started
    (step,) = bed.clusterctl_json("runs", "show", "last")["steps"]
    assert (step["status"], len(step["ranks"])) == ("ok", count), done.stdout
    return figures | {"seconds": seconds, "step_s": step["duration_s"]}


def main(hold_s):
    with Bed(1) as bed:
        bed.up()

        held = apply(bed, MANY, [{"run": ["sleep", str(hold_s)]}], hold_s)
        print(f"a job of {hold_s} s on {MANY} simulated hosts: no lease ran out")
        print(f"  the controller: {held['core_percent']:.1f}% of a core{verdict(held['core_percent'], 10)}")
        print(f"  {held['calls_per_s']:.1f} calls a second; {held['mb']:.0f} MB{verdict(held['mb'], 500)}")

        no_op = [{"run": ["true"]}]
        turns = {f"{count} hosts": functools.partial(apply, bed, count, no_op) for count in (MANY, FEW)}
        samples = interleaved(turns, rounds=3)
        for title, figure in _NO_OP_FIGURES.items():
            chosen = {name: [each[figure] for each in found] for name, found in samples.items()}
            report(title, chosen, {f"{FEW} hosts": 10})


if __name__ == "__main__":
    if sys.argv[1:2] == ["controller"]:
        controller(int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 600)
