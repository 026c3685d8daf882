"""A fleet whose agents are plain objects in this process: real guards and ranks, and no Ray."""

import asyncio
import contextlib
import re
import threading
from dataclasses import dataclass
from pathlib import Path

from clusterctl.fleet.agent.agent import Agent
from clusterctl.fleet.cluster import Cluster, Member
from clusterctl.fleet.fleet import Fleet
from clusterctl.model.launch import LEASE_S, Launch, Outcome, Rank, Stop


class LocalAgents:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._agents = {}
        self._fleets = []

    def fleet(self, *names, run_id="r1", dead=()):
        members = {name: Member(name, "127.0.0.1", name, alive=name not in dead) for name in names}
        self._fleets.append(Fleet(Cluster(False, "", members), self, run_id, "a test"))
        return self._fleets[-1]

    share = staticmethod(bytes)

    def name(self, member):
        return member.name

    def reach(self, member):
        return self.find(member.name)

    def find(self, name):
        return lambda *args: asyncio.run_coroutine_threadsafe(self._do(name, *args), self._loop)

    def retire_others(self, members):
        pass

    def close(self):
        for fleet in self._fleets:
            fleet.close()
        for agent in self._agents.values():
            asyncio.run_coroutine_threadsafe(agent.retire(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _do(self, name, *args):
        if name not in self._agents:
            self._agents[name] = Agent(self.find)
        return await self._agents[name].do(*args)


@dataclass
class Ran:
    outcome: Outcome
    outputs: list

    def text(self, rank=0, stream="stdout"):
        return b"".join(
            each.data for each in self.outputs if (each.rank, each.stream) == (rank, stream)
        ).decode()


def launch_of(
    *commands,
    hosts=None,
    launcher=None,
    timeout_s=120,
    mpirun=None,
    mpirun_args=(),
    stop=None,
    lease_s=LEASE_S,
    keep_port=False,
    **settings,
):
    """A rank for each command: bash text, or an argv."""
    argvs = [("bash", "-c", each) if isinstance(each, str) else tuple(map(str, each)) for each in commands]
    hosts = hosts or "a" * len(argvs)
    ranks = [
        Rank(index, hosts[:index].count(hosts[index]), hosts[index], argv, **settings)
        for index, argv in enumerate(argvs)
    ]
    return Launch(tuple(ranks), launcher, timeout_s, mpirun, mpirun_args, stop or Stop(), lease_s, keep_port)


def run(fleet, *commands, cancel=None, **settings):
    outputs = []
    return Ran(
        fleet.launch(launch_of(*commands, **settings), outputs.append, cancel or threading.Event()), outputs
    )


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def signal_masks(status):
    """Blocked and ignored, but for 32 and 33: glibc keeps those to itself, and make leaves them ignored."""
    return [int(mask, 16) & ~(0b11 << 31) for mask in re.findall(r"Sig(?:Blk|Ign):\s+(\w+)", status)]
