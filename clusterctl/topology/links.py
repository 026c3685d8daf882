"""The nodes and links that NCCL and RCCL build from a topology, with their bandwidths in GB/s."""

from __future__ import annotations

from collections import Counter
from itertools import permutations
from typing import TYPE_CHECKING, Any

from clusterctl.topology.element import Element, class_kind, normal_busid, parse_mask, pci_kind
from clusterctl.topology.machine import Machine

if TYPE_CHECKING:
    from networkx import MultiDiGraph

UNLIMITED = 5000.0  # the libraries' own stand-in for a link that they know no limit of
HCCS = 28.0  # nominal, one way; no library or measurement stands behind it
UNRATED = "unrated"

# Matched by prefix, so "32.0 GT/s" without " PCIe" is not Gen5.
_GENERATIONS = {
    **{f"{rate} GT/s": gen for gen, rate in enumerate(("2.5", "5", "8", "16", "32"), 1)},
    **{f"{rate}.0 GT/s PCIe": gen for gen, rate in enumerate((5, 8, 16, 32, 64), 2)},
}
_ZHAOXIN = ("CentaurHauls", "  Shanghai  ")


def pci_generation(speed: str) -> int | None:
    return next((gen for prefix, gen in _GENERATIONS.items() if speed.startswith(prefix)), None)


def pci_link(pci: Element) -> tuple[int, int]:
    """Generation and width. An unknown speed counts as Gen3, and no width as 16."""
    return pci_generation(pci.get("link_speed")) or 3, max(pci.number("link_width"), 0) or 16


def pci_bandwidth(pci: Element) -> float:
    generation, width = pci_link(pci)
    return (3 << generation) * width / 32


def pci_label(pci: Element) -> str:
    generation, width = pci_link(pci)
    return f"Gen{generation} x{width}" if pci_generation(pci.get("link_speed")) else UNRATED


def nvlink_bandwidth(sm: int) -> float:
    if sm >= 90:
        return 40.1 if sm >= 100 else 20.6
    return 12.0 if sm == 86 else 18.0 if 60 <= sm < 70 else 20.0


def gfx_name(gpu: Element) -> str:
    gcn = gpu.get("gcn")
    return "gfx90a" if gcn == "910" else f"gfx{gcn}" if gcn in ("906", "908", "940", "941", "942") else gcn


def xgmi_bandwidth(gpu: Element) -> float:
    name = gfx_name(gpu)
    return 36.0 if name.startswith("gfx90a") else 48.0 if name.startswith("gfx94") else 24.0


def cpu_maker(cpu: Element) -> str:
    arch, vendor = cpu.get("arch"), cpu.get("vendor")
    if arch.startswith(("arm64", "ppc64")):
        return "arm" if arch.startswith("arm64") else "power"
    if vendor.startswith(_ZHAOXIN):
        return "zhaoxin"
    return {"GenuineIntel": "intel", "AuthenticAMD": "amd"}.get(vendor[:12], "unknown")


def cpu_bandwidth(cpu: Element, *, rccl: bool) -> float:
    maker, family, model = cpu_maker(cpu), cpu.number("familyid"), cpu.number("modelid")
    if maker == "intel":
        steps = ((0x55, 10.0),) if rccl else ((0xCF, 40.0), (0x8F, 22.0), (0x55, 10.0))
        return next((bandwidth for first, bandwidth in steps if family == 6 and model >= first), 6.0)
    if maker == "zhaoxin":
        return 9.0 if (family, model) == (7, 0x5B) else 6.0
    return {"amd": 16.0, "arm": 6.0, "power": 32.0}.get(maker, UNLIMITED)


FABRIC_NAMES = {"nvlink": "NVLink", "xgmi": "XGMI", "hccs": "HCCS"}
FABRIC = tuple(FABRIC_NAMES)
NVSWITCH = "nvswitch"


def graph(machine: Machine) -> MultiDiGraph[str]:
    """A new directed multigraph.

    Nodes are named `KIND/ID`, with `#2`, `#3` on repeats, and have a `kind`: cpu, switch, gpu, nic, net or
    nvswitch. Edges are keyed by their `kind` (pci, cpu, net, nvlink, xgmi, hccs, c2c, pcilink) and have a
    `bandwidth` in GB/s.
    """
    return _GraphBuilder(machine).build()


def _broadcom(pci: Element, *, inner: bool) -> int | None:
    """Broadcom chips show as two levels of switches, although they are one. This gives the generation."""
    if (pci.number("vendor"), pci.number("subsystem_vendor")) != (0x1000, 0x1000):
        return None
    model = pci.number("device"), pci.number("subsystem_device") >> 12
    return {(0xC010, 0xA): 4, (0xC030, int(inner)): 5}.get(model)


class _GraphBuilder:
    def __init__(self, machine: Machine) -> None:
        import networkx

        self._machine = machine
        self._graph: MultiDiGraph[str] = networkx.MultiDiGraph(library=machine.library)
        self._seen: Counter[str] = Counter()
        self._nics = {id(nic.element): nic for nic in machine.nics}
        self._cards: dict[str, str] = {}
        self._switches: dict[str, str] = {}
        self._pcilinks: list[tuple[str, str]] = []
        self._gpus: list[tuple[str, Element, str]] = []

    def build(self) -> MultiDiGraph[str]:
        cpus = []
        for cpu in self._machine.tree.children:
            numa = cpu.number("numaid")
            node = self._node("cpu", str(numa), cpu, numa=numa, cpus=parse_mask(cpu.get("affinity")))
            cpus.append((node, cpu_bandwidth(cpu, rccl=self._machine.rccl)))
            for child in cpu.children:
                if child.tag == "pci":
                    self._add_pci(child, node, node)
                else:
                    card = "virtual" if self._machine.rccl else node
                    self._add_nets(child, self._card(card, child, node, UNLIMITED, numa=numa, busid=None))
        for (source, bandwidth), (target, _) in permutations(cpus, 2):
            self._link(source, target, "cpu", bandwidth)
        for source, busid in self._pcilinks:
            if self._switches.get(busid, source) != source:
                self._link(source, self._switches[busid], "pcilink", UNLIMITED)
        for node, gpu, home in self._gpus:
            self._add_fabric(node, gpu, home)
        return self._graph

    def _node(self, kind: str, key: str, element: Element, **values: Any) -> str:
        name = f"{kind}/{key}"
        self._seen[name] += 1
        if self._seen[name] > 1:
            name += f"#{self._seen[name]}"
        self._graph.add_node(name, kind=kind, line=element.line, **values)
        return name

    def _link(self, source: str, target: str, kind: str, bandwidth: float) -> None:
        if self._graph.has_edge(source, target, kind):
            bandwidth += self._graph.edges[source, target, kind]["bandwidth"]
        if bandwidth > 0:
            self._graph.add_edge(source, target, kind, kind=kind, bandwidth=bandwidth)

    def _join(self, one: str, other: str, kind: str, bandwidth: float) -> None:
        self._link(one, other, kind, bandwidth)
        self._link(other, one, kind, bandwidth)

    def _add_pci(self, pci: Element, parent: str, cpu: str) -> None:
        kind, bandwidth = pci_kind(pci, rccl=self._machine.rccl), pci_bandwidth(pci)
        place = {"busid": pci.busid, "numa": self._graph.nodes[cpu]["numa"], "link": pci_label(pci)}
        if kind == "nic":
            key = pci.busid[:-1] if self._machine.rccl else str(id(pci))  # RCCL: functions are one card
            for holder in pci.children:
                self._add_nets(holder, self._card(key, pci, parent, bandwidth, **place))
        elif kind == "gpu":
            gpu = pci.children[0]
            node = self._node(
                kind, pci.busid, pci, dev=gpu.number("dev"), gdr=gpu.number("gdr") > 0, cpu=cpu, **place
            )
            self._gpus.append((node, gpu, cpu))
            self._join(node, parent, "pci", bandwidth)
        elif kind == "switch":
            node = self._node(kind, pci.busid, pci, **place)
            self._join(node, parent, "pci", bandwidth)
            self._fill_switch(pci, node, cpu, _broadcom(pci, inner=False))

    def _fill_switch(self, pci: Element, node: str, cpu: str, absorbs: int | None) -> None:
        self._switches.setdefault(pci.busid, node)
        for child in pci.children:
            if child.tag == "pcilink":
                self._pcilinks.append((node, normal_busid(child.get("target"))))
            elif (
                absorbs
                and _broadcom(child, inner=True) == absorbs
                and pci_kind(child, rccl=self._machine.rccl) == "switch"
            ):
                self._fill_switch(child, node, cpu, None)
            else:
                self._add_pci(child, node, cpu)

    def _card(self, key: str, element: Element, parent: str, bandwidth: float, **place: Any) -> str:
        if key not in self._cards:
            self._cards[key] = self._node("nic", element.busid or "virtual", element, **place)
            self._join(self._cards[key], parent, "pci", bandwidth)
        return self._cards[key]

    def _add_nets(self, holder: Element, card: str) -> None:
        for net in holder.all("net"):
            nic = self._nics[id(net)]
            node = self._node("net", nic.name, net, nic=nic, numa=nic.numa, gdr=net.number("gdr") > 0)
            self._join(card, node, "net", nic.speed_mbps / 8000)

    def _add_fabric(self, node: str, gpu: Element, cpu: str) -> None:
        each = {
            "nvlink": nvlink_bandwidth(gpu.number("sm")),
            "xgmi": xgmi_bandwidth(gpu),
            "hccs": HCCS,
        }
        for link in gpu.children:
            count = max(link.number("count"), 0)
            if link.tag == "c2c":
                self._join(node, cpu, "c2c", max(link.number("bw"), 0) * count / 1000)
                continue
            kind = "gpu" if link.tag == "hccs" else class_kind(link.get("tclass"), rccl=self._machine.rccl)
            target = f"gpu/{normal_busid(link.get('target'))}"
            if kind == "cpu":
                self._join(node, cpu, link.tag, count * each[link.tag])
            elif kind != "gpu":
                self._graph.add_node(NVSWITCH, kind=NVSWITCH, line=None)
                self._join(node, NVSWITCH, link.tag, count * each[link.tag])
            elif target != node and target in self._graph:
                self._link(node, target, link.tag, count * each[link.tag])
