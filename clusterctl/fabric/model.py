"""A fabric as a graph of switches and NICs, and the leaves, spines and leaf groups that follow from it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any, Literal

import networkx
from networkx.utils import UnionFind

from clusterctl.model.hosts import HostNames, natural_order
from clusterctl.model.records import CablingFault
from clusterctl.model.units import plural

# Gb/s of data on one InfiniBand lane, after its encoding.
LANE_GBPS = {
    "SDR": 2,
    "DDR": 4,
    "QDR": 8,
    "FDR10": 10,
    "FDR": 13.64,
    "EDR": 25,
    "HDR": 50,
    "NDR": 100,
    "XDR": 200,
}
_MOST_RAILS = 64


@dataclass(frozen=True, slots=True)
class Rate:
    lanes: int
    speed: str  # a key of LANE_GBPS

    @property
    def gbps(self) -> float:
        return self.lanes * LANE_GBPS[self.speed]

    def __str__(self) -> str:
        return f"{self.lanes}x{self.speed}"


@dataclass(frozen=True, slots=True, eq=False)
class Switch:
    name: str
    guid: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class NicPort:
    """One cabled port of a host's NIC."""

    device: str
    host: str | None  # None: its description names no host
    guid: int | None = None  # the port's

    @property
    def name(self) -> str:
        return f"{self.host} {self.device}" if self.host else self.device

    @property
    def rail(self) -> str:
        """Its place in its host. One fabric may hold both `HCA-5` and `mlx5_4`, which mean the same."""
        found = re.fullmatch(r"(?:(HCA-)|mlx\d_)(\d{1,4})(:\d+)?", self.device, re.IGNORECASE)
        return f"mlx5_{int(found[2]) - bool(found[1])}{found[3] or ''}" if found else self.device


@dataclass(frozen=True, slots=True, eq=False)
class Cable:
    switch: Switch
    peer: Switch | NicPort
    port: str = ""  # empty where the source has no ports
    peer_port: str = ""
    rate: Rate | None = None
    could_be: Rate | None = None  # what both ends support, where the source says that it is more
    active: bool = True  # False: it is up, and the subnet manager has not put it to use

    def end(self, node: Switch | NicPort) -> str:
        return self.port if node is self.switch else self.peer_port

    def __str__(self) -> str:
        return f"{at_port(self.peer, self.peer_port)} to {at_port(self.switch, self.port)}"


@dataclass(frozen=True, slots=True, eq=False)
class SwitchGroup:
    """Switches that serve the same hosts: one leaf, a leaf for each rail, or the spines of a pod."""

    switches: tuple[Switch, ...]
    hosts: tuple[str, ...]

    @property
    def name(self) -> str:
        return ",".join(switch.name for switch in self.switches)


@dataclass(frozen=True)
class Fabric:
    source: str
    cables: Sequence[Cable]
    domains: Mapping[str, str] = field(default_factory=dict)  # each host's NVLink domain, where known
    notes: tuple[str, ...] = ()  # what the source lacks

    @cached_property
    def graph(self) -> networkx.MultiGraph[Switch | NicPort]:
        """Each edge's key is its cable."""
        graph: networkx.MultiGraph[Switch | NicPort] = networkx.MultiGraph()
        for cable in self.cables:
            graph.add_edge(cable.switch, cable.peer, cable)
        return graph

    @cached_property
    def switches(self) -> list[Switch]:
        return by_name(node for node in self.graph if isinstance(node, Switch))

    @cached_property
    def nics(self) -> dict[NicPort, Cable]:
        return {cable.peer: cable for cable in self.cables if isinstance(cable.peer, NicPort)}

    @cached_property
    def hosts(self) -> dict[str, dict[NicPort, Cable]]:
        hosts: dict[str, dict[NicPort, Cable]] = defaultdict(dict)
        for nic in sorted(self.nics, key=lambda nic: natural_order(nic.name)):
            if nic.host:
                hosts[nic.host][nic] = self.nics[nic]
        return dict(hosts)

    @property
    def summary(self) -> str:
        leaves = "1 leaf" if len(self.leaves) == 1 else f"{len(self.leaves)} leaves"
        counts = (len(self.spines), "spine"), (len(self.hosts), "host"), (len(self.nics), "NIC")
        return ", ".join([leaves, *(plural(*each) for each in counts)])

    def nics_on(self, switch: Switch) -> list[NicPort]:
        return [node for node in self.graph[switch] if isinstance(node, NicPort)]

    def between(self, first: Switch, second: Switch | NicPort) -> list[Cable]:
        cables: Iterable[Any] = self.graph.get_edge_data(first, second) or ()
        return list(cables)

    def ports_of(self, switch: Switch) -> dict[str, Switch | NicPort]:
        """What each cabled port leads to."""
        return {
            cable.end(switch): peer for peer in self.graph[switch] for cable in self.between(switch, peer)
        }

    def neighbours(self, switch: Switch) -> set[Switch]:
        return {node for node in self.graph[switch] if isinstance(node, Switch) and node is not switch}

    @cached_property
    def tiers(self) -> dict[Switch, int]:
        """0 for a leaf, 1 for a spine, and so on upward."""
        load = Counter(cable.switch for cable in self.nics.values())
        near = {switch: self.neighbours(switch) for switch in self.switches}

        def above_leaves(switch: Switch) -> bool:  # a spine may carry a management host or two
            fuller = sum(load[other] >= max(4, 2 * load[switch]) for other in near[switch])
            return fuller >= 2 and 2 * fuller > len(near[switch]) and fuller >= load[switch]

        leaves = [switch for switch in load if not above_leaves(switch)]
        uplinks = {frozenset(near[leaf]) for leaf in leaves}
        leaves += [each for each in near if not load[each] and len(near[each]) > 1 and near[each] in uplinks]
        layers = networkx.bfs_layers(networkx.Graph(near), leaves)
        return dict.fromkeys(near, 1) | {each: tier for tier, layer in enumerate(layers) for each in layer}

    @cached_property
    def leaves(self) -> list[Switch]:
        return [switch for switch in self.switches if not self.tiers[switch]]

    @cached_property
    def spines(self) -> list[Switch]:
        """Every switch above the leaves."""
        return [switch for switch in self.switches if self.tiers[switch]]

    def upward(self, cable: Cable) -> Cable:
        """The cable with its lower end as the peer, whichever end the source listed first."""
        peer = cable.peer
        if isinstance(peer, NicPort) or self._place(peer) <= self._place(cable.switch):
            return cable
        return replace(cable, switch=peer, peer=cable.switch, port=cable.peer_port, peer_port=cable.port)

    def _place(self, switch: Switch) -> tuple[int, str]:
        return self.tiers[switch], switch.name

    def uppers(self, switch: Switch) -> list[Switch]:
        return by_name(other for other in self.neighbours(switch) if self.tiers[other] > self.tiers[switch])

    @cached_property
    def leaf_groups(self) -> list[SwitchGroup]:
        """Leaves that share most of their hosts are one group. A host belongs where most of its NICs are."""
        used = {host: {cable.switch for cable in nics.values()} for host, nics in self.hosts.items()}
        size = Counter(leaf for leaves in used.values() for leaf in leaves)
        shared: Counter[tuple[Switch, Switch]] = Counter()
        for leaves, count in Counter(map(frozenset, used.values())).items():
            shared.update(dict.fromkeys(combinations(sorted(leaves, key=id)[:_MOST_RAILS], 2), count))
        joined = UnionFind(self.leaves)
        for (first, second), count in shared.items():
            if 2 * count > max(size[first], size[second]):
                joined.union(first, second)
        hosts = defaultdict(list)
        for host, nics in self.hosts.items():
            votes = Counter(joined[cable.switch] for cable in nics.values())
            hosts[max(votes, key=lambda root: (votes[root], -size[root]))].append(host)
        groups = [by_name(members) for members in joined.to_sets()]
        groups.sort(key=lambda members: natural_order(members[0].name))
        return [SwitchGroup(tuple(members), tuple(hosts[joined[members[0]]])) for members in groups]

    @cached_property
    def above(self) -> dict[str, tuple[SwitchGroup, ...]]:
        """For each host its leaf group, then each larger group that holds it but not every host."""
        above: dict[str, tuple[SwitchGroup, ...]]
        above = {host: (group,) for group in self.leaf_groups for host in group.hosts}
        joined = UnionFind(self.switches)
        for group in self.leaf_groups:
            joined.union(*group.switches)
        for tier in range(1, max(self.tiers.values(), default=0) + 1):
            tops = [switch for switch in self.spines if self.tiers[switch] == tier]
            for switch in tops:
                joined.union(switch, *(each for each in self.neighbours(switch) if self.tiers[each] < tier))
            hosts = defaultdict(list)
            for host, groups in above.items():
                hosts[joined[groups[0].switches[0]]].append(host)
            for root, members in hosts.items():
                if len(above[members[0]][-1].hosts) < len(members) < len(above):
                    pod = SwitchGroup(tuple(each for each in tops if joined[each] is root), tuple(members))
                    above |= {host: (*above[host], pod) for host in members}
        return above

    def uplink_gbps(self, group: SwitchGroup) -> float | None:
        """None where the source gives no speeds. Without spines, any cable to another switch leads out."""
        rates = [
            cable.rate
            for switch in group.switches
            for other in self.neighbours(switch).difference(group.switches)
            if self.tiers[other] >= self.tiers[switch]
            for cable in self.between(switch, other)
        ]
        return sum(rate.gbps for rate in rates if rate) if rates and all(rates) else None

    def as_named_by(self, hosts: Collection[str], owners: Mapping[int, NicPort]) -> Fabric:
        """With a cluster's own names. `owners` has its NICs by GUID, which beats a dump's description."""
        known = HostNames(hosts)
        names = {name: known.find(name) or name for name in (*self.hosts, *self.domains)}

        def renamed(cable: Cable) -> Cable:
            nic = cable.peer
            if isinstance(nic, Switch):
                return cable
            owner = owners.get(nic.guid or 0)
            return replace(cable, peer=owner or replace(nic, host=nic.host and names[nic.host]))

        domains = {names[host]: domain for host, domain in self.domains.items()}
        return replace(self, cables=list(map(renamed, self.cables)), domains=domains)

    def joined(self, host: str, inside: networkx.MultiDiGraph[str]) -> networkx.Graph[Any]:
        """A host's own graph (see `topology.graph`), with its NICs cabled to their leaves."""
        graph: networkx.Graph[Any] = networkx.Graph()
        graph.add_nodes_from(inside.nodes(data=True))
        graph.add_edges_from(edge[:2] for edge in inside.edges(keys=True) if edge[2] in ("pci", "cpu", "net"))
        for nic, cable in self.hosts.get(host, {}).items():
            if (port := f"net/{nic.device}") in graph:
                graph.add_edge(port, cable.switch)
        return graph

    def gpu_leaves(self, host: str, inside: networkx.MultiDiGraph[str]) -> dict[str, str]:
        """By bus id, the leaf that is nearest to each of a host's GPUs."""
        graph = self.joined(host, inside)
        leaves = [node for node in graph if isinstance(node, Switch)]
        paths = networkx.multi_source_dijkstra_path(graph, leaves) if leaves else {}
        gpus = [node for node in inside if inside.nodes[node]["kind"] == "gpu" and node in paths]
        return {gpu.removeprefix("gpu/"): paths[gpu][0].name for gpu in gpus}

    def document(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "leaves": [switch.name for switch in self.leaves],
            "spines": [switch.name for switch in self.spines],
            "hosts": {
                host: {nic.device: cable.switch.name for nic, cable in nics.items()}
                for host, nics in self.hosts.items()
            },
            "unnamed_nics": {nic.name: cable.switch.name for nic, cable in self.nics.items() if not nic.host},
            "groups": [
                {"leaves": [switch.name for switch in group.switches], "hosts": group.hosts}
                for group in self.leaf_groups
            ],
            "rails": {leaf.name: rail for leaf in self.leaves if (rail := self.rail_of(leaf))},
            "nvlink_domains": self.domains,
        }

    def rail_of(self, leaf: Switch) -> str | None:
        """The NIC that most of a leaf's hosts connect to it, where a host uses several leaves."""
        nics = [nic for nic in self.nics_on(leaf) if nic.host]
        spread = [nic for nic in nics if len(self.above[nic.host or ""][0].switches) > 1]
        for rail, count in Counter(nic.rail for nic in spread).most_common(1):
            if 2 * count > len(nics):
                return Counter(nic.device for nic in spread if nic.rail == rail).most_common(1)[0][0]
        return None


def by_name(switches: Iterable[Switch]) -> list[Switch]:
    return sorted(switches, key=lambda switch: natural_order(switch.name))


def at_port(node: Switch | NicPort, port: str) -> str:
    return f"{node.name} port {port}" if port else node.name


def fault(
    rule: str, severity: Literal["error", "warning"], parts: Iterable[Switch | NicPort | str], message: str
) -> CablingFault:
    """A NIC goes by its host's name."""
    names = (each if isinstance(each, str) else getattr(each, "host", None) or each.name for each in parts)
    return CablingFault(rule, severity, tuple(dict.fromkeys(names)), message)
