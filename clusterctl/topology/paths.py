"""Paths between GPUs, NICs and CPUs, before and after the library reroutes them, and each GPU's NICs."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, NamedTuple

from clusterctl.topology import links
from clusterctl.topology.links import FABRIC, UNLIMITED, graph
from clusterctl.topology.machine import Machine, Nic

if TYPE_CHECKING:
    from networkx import MultiDiGraph


class PathType(IntEnum):
    """Best to worst. A path has the type of its worst hop."""

    LOC = 0
    NVL = 1
    NVB = 2
    C2C = 3
    PIX = 4
    PXB = 5
    P2C = 6
    PXN = 7
    PHB = 8
    SYS = 9
    DIS = 10


class Hop(NamedTuple):
    source: str
    target: str
    kind: str


class Path(NamedTuple):
    type: PathType
    bandwidth: float  # GB/s, of the narrowest hop
    hops: tuple[Hop, ...] = ()


DISCONNECTED = Path(PathType.DIS, 0.0)

_TYPES = {
    **dict.fromkeys(("nvlink", "xgmi", "hccs"), PathType.NVL),
    "c2c": PathType.C2C,
    "cpu": PathType.SYS,
    "net": PathType.LOC,
    "pcilink": PathType.PXB,
}


class _PathSearch:
    """A path's cost is not a sum, so no weighted shortest-path call can stand in for this."""

    def __init__(self, graph: MultiDiGraph[str], *, rccl: bool, without: Collection[str] = ()) -> None:
        self._rccl = rccl
        kinds = {node: graph.nodes[node]["kind"] for node in graph}
        self._gpus = {node for node, kind in kinds.items() if kind == "gpu"}
        self._steps: dict[str, list[tuple[Hop, PathType, float]]] = {node: [] for node in graph}
        for near, far, link in graph.edges(data=True):
            kind = link["kind"]
            # The library spreads along a link, then needs its reverse to travel by.
            if kind not in without and graph.has_edge(far, near, kind):
                step = Hop(far, near, kind), _hop_type(kind, {kinds[near], kinds[far]}), link["bandwidth"]
                self._steps[near].append(step)

    def towards(self, destination: str) -> dict[str, Path]:
        paths = {destination: Path(PathType.LOC, UNLIMITED)}
        level = [destination]
        while level:
            improved: dict[str, None] = {}
            for node in level:
                path = paths[node]
                relay = node != destination and node in self._gpus
                if relay and (self._rccl or len(path.hops) > 1):
                    continue
                for hop, hop_type, bandwidth in self._steps[node]:
                    if relay and (hop.kind != "nvlink" or hop.source not in self._gpus):
                        continue
                    worst = PathType.NVB if relay and path.type == PathType.NVL else max(path.type, hop_type)
                    narrowest = min(path.bandwidth, bandwidth)
                    held = paths.get(hop.source)
                    if held is None or self._beats(worst, narrowest, len(path.hops) + 1, held):
                        paths[hop.source] = Path(worst, narrowest, (hop, *path.hops))
                        improved[hop.source] = None
            level = list(improved)
        return paths

    def _beats(self, path_type: PathType, bandwidth: float, hops: int, held: Path) -> bool:
        if self._rccl:
            return (hops, -bandwidth) < (len(held.hops), -held.bandwidth)
        return (path_type, -bandwidth, hops) < (held.type, -held.bandwidth, len(held.hops))


def _hop_type(kind: str, ends: set[str]) -> PathType:
    if kind != "pci":
        return _TYPES[kind]
    return PathType.PHB if "cpu" in ends else PathType.PXB if ends == {"switch"} else PathType.PIX


View = Literal["pci", "raw", "effective"]

_HYPERV_GAPS = (0x100000, 0x1000, 0xFF00000)


def in_use(machine: Machine) -> Callable[[Nic], bool]:
    """On a live host the library skips dead ports, and takes sockets only where it finds no verbs device."""
    if machine.state is None:
        return lambda nic: nic.active
    verbs = any(nic.verbs and nic.active for nic in machine.nics)
    return lambda nic: nic.active and nic.verbs == verbs


class Paths:
    """`paths[source, destination]` by graph node. Only NICs that `keep` accepts take part."""

    def __init__(
        self, machine: Machine, view: View = "effective", keep: Callable[[Nic], bool] | None = None
    ) -> None:
        self.machine = machine
        self.graph = graph(machine)
        nodes, keep = self.graph.nodes, keep or in_use(machine)
        self.cpus = [node for node in nodes if nodes[node]["kind"] == "cpu"]
        self.gpus = [node for node in nodes if nodes[node]["kind"] == "gpu"]
        self.nets = [node for node in nodes if nodes[node]["kind"] == "net" and keep(nodes[node]["nic"])]
        search = _PathSearch(self.graph, rccl=machine.rccl, without=(*FABRIC, "c2c") if view == "pci" else ())
        self._towards = {node: search.towards(node) for node in (*self.cpus, *self.gpus, *self.nets)}
        if view == "effective":
            self._reroute()

    def rerouted(self) -> Paths:
        """The effective view of raw paths, without searching again."""
        other = copy.copy(self)
        other._towards = {node: dict(paths) for node, paths in self._towards.items()}
        other._reroute()
        return other

    def _reroute(self) -> None:
        if not self.gpus:
            return
        self._limit_p2p()
        if self.machine.rccl:
            self._pair_under_hyperv()
        else:
            self._promote_c2c()
        self._reroute_nets()

    def __getitem__(self, ends: tuple[str, str]) -> Path:
        return self._towards[ends[1]].get(ends[0], DISCONNECTED)

    def nic(self, net: str) -> Nic:
        nic: Nic = self.graph.nodes[net]["nic"]
        return nic

    def type_name(self, path: Path) -> str:
        if path.type != PathType.NVL:
            return path.type.name
        return "XGMI" if self.machine.rccl else "HCCS" if path.hops[0].kind == "hccs" else "NVL"

    def best(self, source: str, targets: Sequence[str]) -> list[str]:
        """The widest paths win; the type only breaks ties."""
        paths = ((target, self[source, target]) for target in targets)
        ranks = {target: (-path.bandwidth, path.type) for target, path in paths}
        top = min(ranks.values(), default=None)
        return [target for target, rank in ranks.items() if rank == top]

    def local_nets(self, gpu: str) -> list[str]:
        """The NICs that the library gives this GPU, from channel 0 up."""
        nets = self.best(gpu, self.nets)
        if not nets:
            return []
        peers = self.best(nets[0], self.gpus)
        if self.machine.rccl:
            start = peers.index(gpu) if gpu in peers else 0
        else:
            start = self.graph.nodes[gpu]["dev"] % len(peers)
        if len(nets).bit_count() == 1:
            bits = len(nets).bit_length() - 1
            start = sum(1 << (bits - 1 - bit) for bit in range(bits) if start >> bit & 1)
        share = -(-len(nets) // len(peers))
        return [nets[(start + channel) % len(nets)] for channel in range(share)]

    def _home(self, gpu: str) -> str:
        cpu: str = self.graph.nodes[gpu]["cpu"]
        return cpu

    def _detour(self, source: str, via: str, target: str, path_type: PathType | None = None) -> None:
        first, second = self[source, via], self[via, target]
        if {first.type, second.type} == {PathType.C2C, PathType.PHB}:
            path_type = PathType.P2C
        self._towards[target][source] = Path(
            path_type or max(first.type, second.type),
            min(first.bandwidth, second.bandwidth),
            first.hops + second.hops,
        )

    def _retype(self, source: str, target: str, path_type: PathType) -> None:
        self._towards[target][source] = self[source, target]._replace(type=path_type)

    def _limit_p2p(self) -> None:
        maker = links.cpu_maker(self.machine.tree.children[0])
        if self.machine.rccl:
            anywhere = maker not in ("intel", "arm", "zhaoxin")
        else:
            anywhere = maker == "amd" and len(self.gpus) <= 2
        for target in () if anywhere else self.gpus:
            for source in self.gpus:
                if self[source, target].type > PathType.PXB:
                    self._detour(source, self._home(target), target)

    def _promote_c2c(self) -> None:
        for gpu in self.gpus:
            cpu = self._home(gpu)
            for net in self.best(gpu, self.nets) if self[gpu, cpu].type == PathType.C2C else ():
                if self[cpu, net].type == PathType.PHB and self[gpu, net].type > PathType.P2C:
                    self._retype(gpu, net, PathType.P2C)
                    self._retype(net, gpu, PathType.P2C)

    def _pair_under_hyperv(self) -> None:
        """Hyper-V hides the switches, so RCCL pairs gfx94x GPUs with NICs by the gap between bus ids."""
        machine = self.machine
        if (
            (machine.state and not machine.state.hyperv)
            or links.cpu_maker(machine.tree.children[0]) != "intel"
            or not links.gfx_name(machine.all_gpus[0].element).startswith("gfx94")
        ):
            return
        cards = {net: _bus_number(busid) & ~0xF for net in self.nets if (busid := self.nic(net).busid)}
        numbers = {gpu: _bus_number(self.graph.nodes[gpu]["busid"]) for gpu in self.gpus}
        for gap in _HYPERV_GAPS:
            pairs = [(gpu, net) for gpu in numbers for net in cards if abs(numbers[gpu] - cards[net]) == gap]
            if {gpu for gpu, _ in pairs} == set(self.gpus):
                for gpu, net in pairs:
                    self._retype(gpu, net, PathType.PXB)
                return

    def _reroute_nets(self) -> None:
        nodes = self.graph.nodes
        for net in self.nets:
            relay = self._relay(net)
            for gpu in self.gpus:
                if relay and self._pxn_helps(gpu, relay, net):
                    self._detour(gpu, relay, net, PathType.PXN)
                if self[gpu, net].type < PathType.PHB and not (nodes[gpu]["gdr"] and nodes[net]["gdr"]):
                    self._detour(net, self._home(gpu), gpu)
                    self._detour(gpu, self._home(gpu), net)
                    relay = self._relay(net)

    def _relay(self, net: str) -> str | None:
        """For PXN: of the GPUs best placed for this NIC, the one that takes it on the lowest channel."""
        if self.machine.rccl or not self.graph.nodes[net]["gdr"]:
            return None
        nearest = self.best(net, self.gpus)
        if all(self[gpu, net].type > PathType.P2C for gpu in nearest):
            return None
        channels: dict[str, int] = {}
        for gpu in nearest:
            if net in (nets := self.local_nets(gpu)):
                channels[gpu] = nets.index(net)
                if not channels[gpu]:
                    break
        return min(channels, key=channels.__getitem__, default=None)

    def _pxn_helps(self, gpu: str, relay: str, net: str) -> bool:
        own, onward, link = self[gpu, net], self[relay, net], self[relay, gpu]
        return (
            link.type == PathType.NVL
            and link.hops[0].kind == "nvlink"
            and onward.type <= PathType.P2C
            and self.graph.nodes[relay]["gdr"]
            and (onward.bandwidth > own.bandwidth or own.type > PathType.PXN)
        )


def _bus_number(busid: str) -> int:
    return int(re.sub(r"[^0-9a-f]", "", busid)[:16] or "0", 16)
