"""An agent with the real one's leases, whose ranks only take time. See scale.py."""

import asyncio
import dataclasses
import functools
import os
import time
from pathlib import Path

from clusterctl.fleet.agent import facts
from clusterctl.fleet.agent.agent import Agent, Lease
from clusterctl.fleet.agent.job import Site
from clusterctl.fleet.events import Ended
from clusterctl.model.launch import RankExit


@functools.cache
def _facts():
    return facts.gather("", "", {}, os.environ)


class SimulatedAgent(Agent):
    def __init__(self, find):
        self._find, self._peers, self._leases, self._closing = find, {}, {}, set()

    async def attach(self, lease, run_id, holder, name, ip, labels, controller):
        self._leases[lease] = Lease(Site(name, {}, Path("/nonexistent")), holder, None)
        self._tick(lease)
        host, machine = _facts()
        return dataclasses.replace(host, name=name, ip=ip), machine, []

    async def start(self, lease, order):
        if (argv := order.ranks[0].argv)[0] == "sleep":
            await asyncio.sleep(float(argv[1]))
        self._lease(lease)  # raises if it ran out meanwhile
        return [Ended(tuple((RankExit(each.rank, each.host, 0), time.monotonic()) for each in order.ranks))]

    def _when_idle(self):
        pass
