"""The most bus bandwidth that a ring all-reduce can reach over a machine's links.

Every ring leaves every set of GPUs at least once, so the rings together cannot beat the narrowest cut.
The libraries' figures are for planning, and real machines beat some of them: see `link_capacity`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clusterctl.model.errors import InputError
from clusterctl.model.units import plural
from clusterctl.topology import links
from clusterctl.topology.element import Element, class_kind, normal_busid, was_assumed
from clusterctl.topology.links import FABRIC, FABRIC_NAMES, NVSWITCH
from clusterctl.topology.machine import Gpu, Machine
from clusterctl.topology.paths import Hop, Paths

if TYPE_CHECKING:
    from networkx import DiGraph

_SCALE = 1000  # flows are whole MB/s: networkx's cuts go wrong on rounded floats
_RATED_GFX = ("gfx906", "gfx908", "gfx90a", "gfx94")
_PCIE_PAYLOAD = 1.2  # packets of 256 bytes, a GPU's largest, carry this much more than the libraries plan for
_DOUBTFUL_LINKS = (links.UNRATED, "Gen1", "Gen2")  # an idle GPU's, or what a hypervisor made up


@dataclass(frozen=True, slots=True)
class Ceiling:
    busbw: float | None  # GB/s; None where it cannot be known
    limit: str  # the limiting link, or why there is no figure
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _Bound:
    busbw: float
    hops: tuple[Hop, ...]
    how: str = ""  # where the figure is not the sum of the hops


def ceiling(machine: Machine, gpus: Sequence[str], hosts: int = 1) -> Ceiling:
    """For a job that uses the GPUs with these bus ids on each of `hosts` like hosts."""
    return ceilings(machine, gpus, [hosts])[0]


def ceilings(
    machine: Machine, gpus: Sequence[str], hosts: Sequence[int], paths: Paths | None = None
) -> list[Ceiling]:
    """One for each count of hosts. `paths` are the machine's effective ones, where they are at hand."""
    known = {gpu.busid: gpu for gpu in machine.all_gpus}
    wanted = list(dict.fromkeys(map(normal_busid, gpus)))
    if missing := [busid for busid in wanted if busid not in known]:
        raise InputError(f"the topology has no GPU {missing[0]}", where=machine.source)
    chosen = [known[busid] for busid in wanted]
    found, cuts = [], None
    for count in hosts:
        if reason := _unknowable(machine, chosen, count):
            found.append(Ceiling(None, reason))
        else:
            cuts = cuts or _Cuts(paths or Paths(machine), [f"gpu/{busid}" for busid in wanted])
            found.append(_narrowest(machine, cuts, chosen, count))
    return found


def _narrowest(machine: Machine, cuts: _Cuts, chosen: list[Gpu], hosts: int) -> Ceiling:
    if hosts > 1 and not cuts.nets:
        return Ceiling(None, "no NIC is known to be up")
    if hosts > 1 and not all(cuts.paths.nic(net).speed_known for net in cuts.nets):
        return Ceiling(None, "the NICs' speed is not stated")
    bound = min(cuts.between_hosts() if hosts > 1 else [cuts.inside()], key=lambda each: each.busbw)
    limit = cuts.describe(bound)
    if any(cuts.guessed(hop) for hop in bound.hops):
        return Ceiling(None, f"the limit is {limit}, whose true speed is not stated")
    busbw = round(bound.busbw, 1 if bound.busbw >= 10 else 3)
    return Ceiling(busbw, limit, tuple(_notes(cuts, chosen, bound, hosts)))


def _unknowable(machine: Machine, gpus: list[Gpu], hosts: int) -> str | None:
    if not gpus:
        return "no GPU is known"
    if machine.from_matrix:
        return "nvidia-smi's table gives no speeds"
    if hosts > 1 and any(map(_may_leave_by_nvlink, gpus)):
        return "such hosts may share one NVLink domain, and a host's topology does not say which do"
    if len(gpus) == 1:
        return "one GPU has no ring" if hosts == 1 else None
    if machine.accelerator == "ascend":
        return "no rated figure for HCCS is known, and HCCL does not plan as NCCL does"
    if any(was_assumed(gpu.element, "sm") for gpu in gpus):
        if machine.state:
            return "the GPUs' links are unknown without their driver"
        return "a skeleton does not say how its GPUs are linked"
    for gpu in gpus:
        if any(normal_busid(link.get("target")) == gpu.busid for link in gpu.element.children):
            return f"GPU {gpu.dev}'s links name itself as their target, so their peer is unknown"
        if gpu.element.first("xgmi") and not links.gfx_name(gpu.element).startswith(_RATED_GFX):
            return f"no rated XGMI speed is known for gcn '{gpu.element.get('gcn')}'"
    return None


def _may_leave_by_nvlink(gpu: Gpu) -> bool:
    """A Grace host has no NVSwitch of its own: the switches that its GPUs name are the rack's."""
    kinds = {class_kind(link.get("tclass"), rccl=False) for link in gpu.element.all("nvlink")}
    return bool(gpu.element.first("c2c") and kinds - {"gpu", "cpu"})


def link_capacity(link: dict[str, Any], gpu: Element) -> float:
    """The most that a link of the graph carries, in a host with this model of GPU."""
    kind, planned = link["kind"], float(link["bandwidth"])
    if kind == "cpu":  # one guess for a vendor, whether or not the two nodes share a socket
        return links.UNLIMITED
    if kind == "pci":
        return planned * _PCIE_PAYLOAD
    if kind == "xgmi" and links.gfx_name(gpu).startswith(("gfx906", "gfx908")):
        return planned * 36 / 24  # RCCL's figure is its fallback; an MI100's link measures 35
    if kind == "nvlink" and gpu.number("sm") == 70:
        return planned * 22 / 20  # as NCCL itself rated a V100's links in earlier releases
    return planned


def _notes(cuts: _Cuts, gpus: list[Gpu], bound: _Bound, hosts: int) -> Iterator[str]:
    if len(gpus) > 2 and NVSWITCH in cuts.paths.graph and gpus[0].element.number("sm") >= 90:
        yield "NVLink SHARP reduces inside the switch and can exceed this; compare with NCCL_ALGO=Ring"
    if hosts == 2 and len(gpus) > 1:
        yield "on exactly two hosts a tree sends less over the network than a ring, and can report more"
    nodes, library = cuts.paths.graph.nodes, cuts.paths.machine.library
    if planned := cuts.across_nodes(hosts):
        guess = f"; {library} plans for {planned:g} GB/s" * (planned < links.UNLIMITED)
        yield f"the link between NUMA nodes, whose speed no topology states, may be a tighter limit{guess}"
    if any(hop.kind == "pci" for hop in bound.hops):
        yield f"PCIe counts at its full payload rate; {library} plans for five sixths of that"
        if hosts == 1:
            yield "where peer-to-peer is off, as on GeForce, traffic goes through host memory and gets less"
    if hosts > 1 and not all(nodes[each]["gdr"] for each in (*cuts.gpus, *cuts.nets)):
        yield "without GPUDirect RDMA, traffic goes through host memory and gets less"


class _Cuts:
    def __init__(self, paths: Paths, gpus: list[str]) -> None:
        self.paths, self.gpus = paths, gpus
        self.nets = list(dict.fromkeys(net for gpu in gpus for net in paths.best(gpu, paths.nets)))
        self._nodes = paths.graph.nodes
        model = next(each.element for each in paths.machine.all_gpus if f"gpu/{each.busid}" == gpus[0])
        self._edges = {
            Hop(source, target, link["kind"]): round(link_capacity(link, model) * _SCALE)
            for source, target, link in paths.graph.edges(data=True)
        }
        # The library never adds PCIe to a ring that fits on the GPUs' own fabric.
        fabric = self._cut(self._hops(fabric_only=True), gpus[:1], gpus[1:], each=True) if gpus[1:] else None
        self._fabric = fabric if fabric and fabric.busbw else None

    def _hops(self, *, fabric_only: bool = False, nets: Collection[str] = ()) -> list[Hop]:
        used = {*self.gpus, *nets}
        numas = {self._nodes[each]["numa"] for each in used}

        def takes_part(name: str) -> bool:
            node = self._nodes[name]
            if node["kind"] == "cpu":
                return not fabric_only and node["numa"] in numas
            return name in used or node["kind"] not in ("gpu", "net")

        kept = set(filter(takes_part, self._nodes))
        hops = [hop for hop in self._edges if hop.source in kept and hop.target in kept]
        return [hop for hop in hops if hop.kind in FABRIC or not fabric_only]

    def _cut(self, hops: list[Hop], sources: list[str], sinks: list[str], *, each: bool = False) -> _Bound:
        """The narrowest cut between the sources and all sinks or, with `each`, any one of them."""
        import networkx
        from networkx.algorithms.flow import build_residual_network, edmonds_karp

        capacity: Counter[tuple[str, str]] = Counter()
        for hop in hops:
            capacity[hop.source, hop.target] += self._edges[hop]
        # Edges are turned round, so that of equal cuts networkx gives the one nearest the sources.
        network: DiGraph[str] = networkx.DiGraph()
        network.add_edges_from((far, near, {"capacity": value}) for (near, far), value in capacity.items())
        network.add_nodes_from(sinks)
        network.add_edges_from((source, "from") for source in sources)
        network.add_edges_from(("to", sink) for sink in ([] if each else sinks))
        residual = build_residual_network(network, "capacity")

        def flow(start: str) -> int:
            return int(edmonds_karp(network, start, "from", residual=residual).graph["flow_value"])

        worst = min(sinks, key=flow) if each else "to"
        value, (_, near) = networkx.minimum_cut(
            network, worst, "from", flow_func=edmonds_karp, residual=residual
        )
        crossing = [hop for hop in hops if hop.source in near and hop.target not in near]
        return _Bound(value / _SCALE, tuple(crossing))

    def inside(self) -> _Bound:
        return self._fabric or self._cut(self._hops(), self.gpus[:1], self.gpus[1:], each=True)

    def between_hosts(self) -> Iterator[_Bound]:
        hops = self._hops(nets=self.nets)
        yield self._cut(hops, self.gpus, self.nets)
        if len(self.gpus) == 1:
            return
        # A ring that enters and leaves by NICs crosses each cut inside the host once, in either direction.
        inside = self.inside()
        yield _Bound(2 * inside.busbw, inside.hops, ", used in both directions")
        if self._fabric:  # and makes one hop fewer on the fabric than there are GPUs
            out = [hop for hop in self._hops(fabric_only=True) if hop.source in self.gpus]
            total = sum(self._edges[hop] for hop in out) / _SCALE
            steps = len(self.gpus) - 1
            yield _Bound(total / steps, tuple(out), f", over the {plural(steps, 'hop')} of a ring in a host")
            return
        for gpu in self.gpus:
            out = [hop for hop in hops if hop.source == gpu]
            yield _Bound(sum(self._edges[hop] for hop in out) / _SCALE, tuple(out))

    def across_nodes(self, hosts: int) -> float | None:
        """The library's figure for the narrowest link between CPUs that the rings must cross."""
        paths = self.paths
        routes = [] if self._fabric else [paths[self.gpus[0], gpu] for gpu in self.gpus]
        if hosts > 1:
            routes += [paths[net, paths.best(net, self.gpus)[0]] for net in self.nets]
        crossed = [hop for route in routes for hop in route.hops if hop.kind == "cpu"]
        return min((paths.graph.edges[hop]["bandwidth"] for hop in crossed), default=None)

    def _lower_end(self, hop: Hop) -> str:
        """A PCIe link belongs to the device below it, which the graph always lists after its parent."""
        order = list(self._nodes)
        return max(hop.source, hop.target, key=order.index)

    def guessed(self, hop: Hop) -> bool:
        if hop.kind == "pci":
            return bool(
                self._nodes[self._lower_end(hop)].get("link", links.UNRATED).startswith(_DOUBTFUL_LINKS)
            )
        return bool(self._edges[hop] >= links.UNLIMITED * _SCALE)

    def describe(self, bound: _Bound) -> str:
        groups: dict[str, list[tuple[str, int]]] = {}
        for hop in bound.hops:
            kind, owner = self._name(hop)
            groups.setdefault(kind, []).append((owner, self._edges[hop]))
        parts = []
        for kind, members in groups.items():
            names = list(dict.fromkeys(owner for owner, _ in members))
            who = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
            widths = Counter(width for _, width in members).items()
            terms = [f"{count} x " * (count > 1) + f"{width / _SCALE:g}" for width, count in widths]
            figure = "" if any(map(self.guessed, bound.hops)) else f" ({' + '.join(terms)} GB/s)"
            parts.append(f"{kind} {who}{figure}")
        return " + ".join(parts) + bound.how

    def _name(self, hop: Hop) -> tuple[str, str]:
        if hop.kind == "net":
            return "the port of", self.paths.nic(hop.target).name
        if hop.kind == "cpu":
            return "the CPU link from", f"NUMA node {self._nodes[hop.source]['numa']}"
        if hop.kind == "pci":
            node = self._nodes[self._lower_end(hop)]
            kind = f"the {node.get('link', 'virtual')} PCIe link of"
        else:
            node = self._nodes[hop.source if hop.source in self.gpus or hop.kind == "pcilink" else hop.target]
            kind = f"the {FABRIC_NAMES.get(hop.kind, hop.kind.upper())} of"
        if node["kind"] == "gpu":
            return kind, f"GPU {node['dev']}"
        return kind, f"{'NIC' if node['kind'] == 'nic' else 'switch'} {node['busid']}"
