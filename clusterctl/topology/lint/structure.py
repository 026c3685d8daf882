"""Faults in the elements and attributes of a topology file, or of a graph file (NCCL_GRAPH_FILE)."""

import re
from collections.abc import Iterable, Iterator

from clusterctl.model.errors import suggest
from clusterctl.model.units import format_cpulist
from clusterctl.topology import links
from clusterctl.topology.element import BUSID, CHILDREN, INTEGER, Element, parse_mask, pci_kind
from clusterctl.topology.lint.rules import Fault
from clusterctl.topology.lint.syntax import read_elements
from clusterctl.topology.machine import VENDORS, Machine
from clusterctl.topology.paths import PathType

_LINK = ("target", "count", "tclass")
_REQUIRED = {
    "cpu": ("numaid",),
    "pci": ("busid",),
    "net": ("name",),
    "nvlink": _LINK,
    "xgmi": _LINK,
    "c2c": ("bw", "count"),
    "pcilink": ("target",),
}
_NUMBERS = {
    "cpu": ("numaid", "familyid", "modelid"),
    "pci": ("link_width",),
    "gpu": ("dev", "sm", "rank", "gdr"),
    "net": ("dev", "speed", "port", "gdr"),
    "nvlink": ("count",),
    "xgmi": ("count",),
    "c2c": ("bw", "count"),
}
_MASK = re.compile(r"[0-9a-fA-F]{1,8}(,[0-9a-fA-F]{1,8})*")


def check(machine: Machine) -> Iterator[Fault]:
    root = machine.root
    yield from _version(machine)
    for element in read_elements(root):
        yield from unknown_children(element)
        yield from _attributes(element)
        if element.tag == "pci":
            yield from _pci(element, machine.rccl)
    hosts: dict[str, list[Element]] = {}
    several = len({cpu.get("host_hash") for cpu in root.all("cpu")} - {""}) > 1
    for cpu in root.all("cpu"):
        hosts.setdefault(cpu.get("host_hash") if several else "", []).append(cpu)
        yield from _cpu(cpu, machine.rccl, alone=len(root.all("cpu")) == 1)
    if several:
        yield "several-hosts", root.line, f"the cpu elements have {len(hosts)} values of host_hash"
    for cpus in hosts.values():
        yield from _duplicates(Element("system", children=cpus))
        yield from _overlaps(cpus)
        yield from _swapped(cpus)
    classless = [pci for pci in root.find("pci") if not pci.children and "class" not in pci.attrs]
    if classless:
        yield (
            "no-class",
            classless[0].line,
            f"{len(classless)} pci leaves have no class, from {classless[0].busid} on",
        )


def _version(machine: Machine) -> Iterator[Fault]:
    root = machine.root
    if root.number("version") not in (1, 2):
        yield "version", root.line, f"the version is '{root.get('version')}'"
        return
    cards = [pci for pci in root.find("pci") if pci_kind(pci, rccl=True) == "gpu"]
    vendors = {VENDORS.get(pci.get("vendor").lower()) for pci in cards}
    if machine.rccl and ("nvidia" in vendors or root.find("nvlink")):
        yield "version", root.line, "version 2 is RCCL's, but the GPUs are NVIDIA's"
    elif not machine.rccl and (vendors & {"amd", "hygon"} or root.find("xgmi")):
        yield "version", root.line, "version 1 is NCCL's, but the GPUs need RCCL"


def unknown_children(element: Element) -> Iterator[Fault]:
    known = CHILDREN.get(element.tag, ())
    for child in element.children:
        if child.tag not in known:
            hint = f"; {suggest(child.tag, known)}" if known else ""
            yield "unknown-element", child.line, f"<{child.tag}> is not read inside <{element.tag}>{hint}"


def missing(element: Element, names: Iterable[str], rule: str = "missing-attribute") -> Iterator[Fault]:
    if absent := [name for name in names if not element.get(name)]:
        yield rule, element.line, f"<{element.tag}> has no {', '.join(absent)}"


def _attributes(element: Element) -> Iterator[Fault]:
    yield from missing(element, _REQUIRED.get(element.tag, ()))
    for name in _NUMBERS.get(element.tag, ()):
        if (value := element.get(name)) and not INTEGER.fullmatch(value):
            yield "bad-number", element.line, f'{name}="{value}" is not an integer'
    for name in ("dev", "count"):
        if element.number(name) < 0:
            yield "bad-number", element.line, f'{name}="{element.get(name)}" is negative'


def _pci(pci: Element, rccl: bool) -> Iterator[Fault]:
    busid, kind = pci.get("busid"), pci_kind(pci, rccl=rccl)
    # A switch is never looked up, so its id may be anything.
    if busid and (busid != pci.busid or not BUSID.fullmatch(busid)) and not pci.first("pci"):
        yield "busid-format", pci.line, f"'{busid}' is not a bus id as sysfs writes it, in lower case"
    for child in pci.children if kind != "switch" else ():
        if child.tag == "pci" or (child.tag, kind) == ("nic", "gpu"):
            name = child.busid or f"<{child.tag}>"
            lost = ", and links to its GPUs then fail the load" if child.find("nvlink") else ""
            yield (
                "hidden-device",
                child.line,
                f"{name} lies inside {busid}, which is a {kind} and no switch{lost}",
            )


def _cpu(cpu: Element, rccl: bool, *, alone: bool) -> Iterator[Fault]:
    name, mask = f"NUMA node {cpu.get('numaid') or '?'}", cpu.get("affinity")
    x86 = ("vendor", "familyid", "modelid") if cpu.get("arch").startswith("x86_64") else ()
    yield from missing(cpu, ("arch", *x86), "cpu-arch")
    if cpu.get("arch") and not cpu.get("arch").startswith(("x86_64", "arm64", "ppc64")):
        yield "cpu-arch", cpu.line, f"arch '{cpu.get('arch')}' is none of x86_64, arm64 and ppc64"
    elif cpu.get("vendor") and links.cpu_maker(cpu) == "unknown" and not alone:
        yield "cpu-vendor", cpu.line, f"the library does not know the CPU vendor '{cpu.get('vendor')}'"
    if mask and not _MASK.fullmatch(mask):
        seen = format_cpulist(parse_mask(mask)) or "none"
        yield "mask-format", cpu.line, f"affinity '{mask[:80]}' is not 32-bit hex words; CPUs read: {seen}"
    elif not mask and cpu.number("numaid") >= 0 and cpu.first("pci"):
        yield "mask-missing", cpu.line, f"{name} has no affinity"
    elif mask and not parse_mask(mask) and any(pci_kind(pci, rccl=rccl) == "gpu" for pci in cpu.find("pci")):
        yield "mask-missing", cpu.line, f"{name} has GPUs and an affinity of no CPUs"


def _overlaps(cpus: list[Element]) -> Iterator[Fault]:
    masks = [(cpu, set(parse_mask(cpu.get("affinity")))) for cpu in cpus]
    for index, (cpu, mask) in enumerate(masks):
        for other, earlier in masks[:index]:
            if (both := mask & earlier) and cpu.get("numaid") != other.get("numaid"):
                nodes = f"NUMA nodes {other.get('numaid')} and {cpu.get('numaid')}"
                yield "mask-overlap", cpu.line, f"{nodes} both claim CPUs {format_cpulist(both)}"
                break


def _swapped(cpus: list[Element]) -> Iterator[Fault]:
    """Only the host can prove a swap, but the CPU that boots it is nearly always on node 0."""
    masks = [(cpu, parse_mask(cpu.get("affinity"))) for cpu in cpus]
    holders = [cpu for cpu, mask in masks if 0 in mask and cpu.number("numaid") > 0]
    for cpu, mask in masks if holders else ():
        if cpu.get("numaid") == "0" and mask and 0 not in mask:
            other = holders[0].get("numaid")
            yield (
                "mask-order",
                cpu.line,
                f"NUMA node 0 has CPUs {format_cpulist(mask)}, and node {other} CPU 0",
            )


def _duplicates(host: Element) -> Iterator[Fault]:
    seen: dict[tuple[str, str, object], Element] = {}
    names = {"cpu": ("numaid",), "pci": ("busid",), "gpu": ("dev", "rank"), "net": ("name", "dev")}
    virtual = {id(net) for cpu in host.children for nic in cpu.all("nic") for net in nic.children}
    echoes = []
    for element in read_elements(host):
        # The partitions of a GPU share its number, and another plugin's NICs are numbered apart.
        apart = "mlopart" in element.attrs or element.get("net") == "0"
        for name in filter(element.get, names.get(element.tag, ())):
            if apart and name == "dev":
                continue
            value = {"busid": element.busid, "name": element.get(name)}.get(name, element.number(name, -2))
            first = seen.setdefault((element.tag, name, value), element)
            if first is element or value == -2:
                continue
            if id(element) in virtual and first.get("name") == element.get("name"):
                echoes += [element] * (name == "name")
                continue
            harmless = element.tag == "pci" and all(each.first("pci") for each in (first, element))
            message = f'<{element.tag}> {name}="{element.get(name)}" is also on line {first.line}'
            yield "repeated-id" if harmless else "duplicate-id", element.line, message
    if echoes:
        message = (
            f"{len(echoes)} virtual NICs repeat under several NUMA nodes, from {echoes[0].get('name')} on"
        )
        yield "repeated-id", echoes[0].line, message


_GRAPH_NEEDS = ("id", "pattern", "crossnic", "nchannels", "samechannels")
_GRAPH_PAIRS = ("speedintra", "speedinter", "typeintra", "typeinter")
_TYPES = {*PathType.__members__, "NET", "XGMI"}
_HEADS_ONLY = (5, 6)  # the NVLS and CollNet-direct patterns, whose channels need not visit each GPU once
_HEX = re.compile(r"(?:0[xX])?[0-9a-fA-F]{1,16}")
_HOST_SHIFT = 56  # the bits above number the host in a multi-node NVLink domain


def _dev(element: Element) -> int | None:
    text = element.get("dev")
    return int(text, 16) if _HEX.fullmatch(text) else None


def _orders(graph: Element) -> list[tuple[Element, list[int | None]]]:
    return [(channel, [_dev(gpu) for gpu in channel.all("gpu")]) for channel in graph.all("channel")]


def check_graphs(root: Element) -> Iterator[Fault]:
    if root.number("version") != 1:
        yield "version", root.line, f"the version is '{root.get('version')}'"
    for element in read_elements(root):
        yield from unknown_children(element)
        if element.tag in ("gpu", "net"):
            text = element.get("dev")
            if _dev(element) is None:
                yield "bad-number", element.line, f'dev="{text}" is not a hexadecimal number'
            elif re.fullmatch("[1-9][0-9]+", text):
                yield (
                    "graph-hex",
                    element.line,
                    f'dev="{text}" is read as hexadecimal: device {int(text, 16)}',
                )
    ids: dict[str, Element] = {}
    for graph in root.all("graph"):
        if (first := ids.setdefault(graph.get("id"), graph)) is not graph:
            yield "duplicate-id", graph.line, f'<graph> id="{graph.get("id")}" is also on line {first.line}'
        yield from missing(graph, _GRAPH_NEEDS + _GRAPH_PAIRS)
        yield from _channels(graph)


def _channels(graph: Element) -> Iterator[Fault]:
    orders = _orders(graph)
    if graph.number("nchannels", len(orders)) != len(orders):
        yield (
            "graph-channels",
            graph.line,
            f"nchannels is {graph.get('nchannels')}, but {len(orders)} are listed",
        )
    for name in ("typeintra", "typeinter"):
        if graph.get(name) and graph.get(name) not in _TYPES:
            yield "graph-channels", graph.line, f"{name} '{graph.get(name)}' is not a path type"
    for channel, order in orders if graph.number("pattern") not in _HEADS_ONLY else ():
        if len(set(order)) < len(order):
            yield "graph-channels", channel.line, "the channel visits a GPU twice"
        elif set(order) != set(orders[0][1]):
            yield "graph-channels", channel.line, "the channel visits other GPUs than the graph's first does"


def check_graphs_against(root: Element, machine: Machine, gpus: int) -> Iterator[Fault]:
    """`gpus` is how many of the machine's the job uses."""
    rings = [each for each in root.all("graph") if each.number("pattern") not in _HEADS_ONLY]
    for channel, order in [each for graph in rings for each in _orders(graph)][:1]:
        if (count := sum((dev or 0) >> _HOST_SHIFT == 0 for dev in order)) != gpus:
            yield (
                "graph-gpu-count",
                channel.line,
                f"the graph is for {count} GPUs a host, and the job has {gpus}",
            )
            return
    known = {"gpu": {gpu.dev for gpu in machine.all_gpus}, "net": {nic.dev for nic in machine.nics}}
    for element in read_elements(root) if machine.known else ():
        dev = _dev(element)
        if (
            element.tag in known
            and dev is not None
            and not dev >> _HOST_SHIFT
            and dev not in known[element.tag]
        ):
            known[element.tag].add(dev)  # once is enough
            yield "graph-device", element.line, f"{machine.source} has no {element.tag} with dev {dev}"
