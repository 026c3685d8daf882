"""A host's topology: the tree that NCCL would see, and what only the live host can tell."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Accelerator
from clusterctl.topology.element import FROM_MATRIX, UNNAMED, Element, complete, parse_mask, was_assumed

MAX_RANKS = 4096  # on one host
VENDORS: dict[str, Accelerator] = {"0x10de": "nvidia", "0x1002": "amd", "0x1d94": "hygon", "0x19e5": "ascend"}

# Values that differ between like hosts, or between two jobs on one host.
INCIDENTAL = frozenset({"guid", "host_hash", "rank", "latency", "maxconn", "keep"})

# ib0 is IPoIB, but ibp26s0 is what rdma-core calls a verbs device.
_NOT_VERBS = re.compile(r"eth|en[opsxP]|ib[0-9]|bond|cxi|lo$|veth|docker|br-|cali|tun|" + UNNAMED)


@dataclass(frozen=True, slots=True)
class NumaNode:
    id: int  # -1: the kernel named no node
    cpus: tuple[int, ...] = ()
    has_memory: bool = True
    distances: tuple[tuple[int, int], ...] = ()  # (node, distance)


@dataclass(frozen=True, slots=True)
class Port:
    """A verbs device, or a network interface that has none."""

    name: str
    verbs: bool
    active: bool
    state: str = ""
    numbers: tuple[int, ...] = ()
    link_layer: str = ""  # InfiniBand or Ethernet
    opens: bool = True  # False: this process may not open the device, so NCCL skips it


@dataclass(frozen=True, slots=True)
class TrainedLink:
    """A PCIe link as it runs now, beside the best that its two ends share. Speeds are GT/s."""

    busid: str
    speed: float
    width: int
    max_speed: float
    max_width: int


@dataclass(frozen=True, slots=True)
class HostState:
    nodes: tuple[NumaNode, ...]
    allowed_cpus: tuple[int, ...]
    memory_nodes: tuple[int, ...]  # those a memory policy may name; none where policies are refused
    cores: tuple[tuple[int, ...], ...] = ()  # SMT siblings
    # The GPUs a job may use, in order: (bus id, its name in the visible-devices variable).
    allocation: tuple[tuple[str, str], ...] = ()
    ports: tuple[Port, ...] = ()
    links: tuple[TrainedLink, ...] = ()
    hyperv: bool = False
    warnings: tuple[str, ...] = ()  # what bears on a binding
    notes: tuple[str, ...] = ()  # what discovery could not see
    name_gpus: bool = False  # HIP would apply CUDA's variable unless its own is set


@dataclass(frozen=True, slots=True)
class Gpu:
    busid: str
    dev: int
    numa: int
    cpus: tuple[int, ...]  # the mask of its cpu element
    element: Element = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Nic:
    name: str
    busid: str | None
    numa: int
    dev: int
    speed_mbps: int
    verbs: bool
    active: bool  # from a file alone, True unless `topo discover` wrote otherwise
    element: Element = field(compare=False, repr=False)

    @property
    def devices(self) -> list[str]:
        """Its names for NCCL_IB_HCA. A dump joins fused ports with +, and adds _dma for data-direct."""
        return [name.removesuffix("_dma") for name in self.name.split("+")]

    @property
    def speed_known(self) -> bool:
        return self.element.number("speed") > 0 and not was_assumed(self.element, "speed")


@dataclass(frozen=True)
class Machine:
    root: Element = field(repr=False)  # as written or discovered
    source: str = field(default="this host", compare=False)
    state: HostState | None = field(default=None, repr=False)  # None: from a file alone

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @staticmethod
    def unknown() -> Machine:
        """A host that nothing is known of. Binding echoes explicit pins and chooses nothing."""
        return Machine(Element("system"), "an unknown host")

    @property
    def known(self) -> bool:
        return bool(self.root.attrs or self.root.children)

    @property
    def rccl(self) -> bool:
        return self.root.number("version") == 2

    @property
    def library(self) -> str:
        return "RCCL" if self.rccl else "NCCL"

    @cached_property
    def _completed(self) -> tuple[Element, tuple[str, ...]]:
        return complete(self.root, rccl=self.rccl)

    @property
    def tree(self) -> Element:
        """The tree with its gaps filled, and without what the library would skip."""
        return self._completed[0]

    @property
    def assumed(self) -> tuple[str, ...]:
        if self.from_matrix:
            return ("nvidia-smi's table has no bus ids, speeds or GPU generation; the bus ids are made up",)
        return self._completed[1]

    @property
    def from_matrix(self) -> bool:
        return FROM_MATRIX in self.root.attrs

    def need_busids(self) -> None:
        if self.from_matrix:
            message = "nvidia-smi's table has no bus ids, so it cannot be matched with a host or an XML file"
            raise InputError(message, where=self.source, hint="run `clusterctl topo discover` on that host")

    @cached_property
    def all_gpus(self) -> tuple[Gpu, ...]:
        """Every GPU, in file order."""
        return tuple(
            Gpu(above[-1].busid, gpu.number("dev"), _numa(above), parse_mask(above[1].get("affinity")), gpu)
            for gpu, above in self.tree.walk()
            if gpu.tag == "gpu"
        )

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """Those that a job may use, in the order in which ranks take them."""
        if self.state is None:
            return tuple(sorted(self.all_gpus, key=lambda gpu: (gpu.dev, gpu.busid)))
        by_busid = {gpu.busid: gpu for gpu in self.all_gpus}
        return tuple(by_busid[busid] for busid, _ in self.state.allocation if busid in by_busid)

    @cached_property
    def nics(self) -> tuple[Nic, ...]:
        """In file order. A dump may repeat a virtual interface under several NUMA nodes."""
        ports = {port.name: port for port in self.state.ports} if self.state else {}
        return tuple(_nic(net, above, ports) for net, above in self.tree.walk() if net.tag == "net")

    @cached_property
    def nodes(self) -> tuple[NumaNode, ...]:
        """The tree's NUMA nodes, by id."""
        found = {cpu.number("numaid"): parse_mask(cpu.get("affinity")) for cpu in self.tree.children[::-1]}
        return tuple(NumaNode(numa, cpus) for numa, cpus in sorted(found.items()))

    @cached_property
    def accelerator(self) -> Accelerator | None:
        cards = [pci for pci in self.tree.find("pci") if pci.first("gpu")]
        if not cards:
            return None
        return VENDORS.get(cards[0].get("vendor").lower(), "amd" if self.rccl else "nvidia")

    @cached_property
    def fingerprint(self) -> str:
        """Equal for like hosts, in whatever order their files list things."""
        return _digest(_canonical(self.root))

    @cached_property
    def bind_key(self) -> str:
        """Machines with equal keys get equal bindings."""
        state = self.state
        live = state and (
            *(state.nodes, state.allowed_cpus, state.memory_nodes, state.cores, state.allocation),
            *(state.ports, state.hyperv, state.warnings, state.name_gpus),
        )
        order = [gpu.busid for gpu in self.all_gpus], [nic.name for nic in self.nics]
        return _digest((self.fingerprint, order, live))


def _numa(above: tuple[Element, ...]) -> int:
    return above[1].number("numaid")


def _nic(net: Element, above: tuple[Element, ...], ports: dict[str, Port]) -> Nic:
    name = net.get("name")
    port = ports.get(name.split("+")[0].removesuffix("_dma"))
    # NCCL's socket transport writes port="0"; a verbs port counts from 1.
    verbs = port.verbs if port else net.number("port", 1) > 0 and not _NOT_VERBS.match(name)
    speed = net.number("speed")
    busid = above[-2].busid or None
    active = port.active and port.opens if port else net.get("state") in ("", "ACTIVE")
    return Nic(
        name, busid, _numa(above), net.number("dev"), speed if speed > 0 else 10000, verbs, active, net
    )


def telling_values(element: Element) -> Iterator[tuple[str, str]]:
    """The attributes by which two hosts' elements differ in earnest."""
    for name, value in sorted(element.attrs.items()):
        if name == "affinity":
            yield name, repr(parse_mask(value))
        elif name not in INCIDENTAL and (element.tag, name) != ("system", "name"):
            yield name, value


def _canonical(element: Element) -> str:
    return repr((element.tag, list(telling_values(element)))) + _digest(
        sorted(map(_canonical, element.children))
    )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]
