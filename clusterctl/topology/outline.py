"""The PCI tree as the library holds it, in words: what the terminal's tree and the drawing share."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from clusterctl.model.units import format_cpulist
from clusterctl.topology import links
from clusterctl.topology.element import was_assumed
from clusterctl.topology.links import FABRIC_NAMES
from clusterctl.topology.machine import Gpu, Machine, Nic

if TYPE_CHECKING:
    from networkx import MultiDiGraph


@dataclass(frozen=True, slots=True)
class Branch:
    node: str
    kind: str  # cpu, switch, gpu, nic or net
    title: str
    detail: str = ""
    link: str = ""  # to its parent, such as Gen4 x16
    bandwidth: float = 0.0
    children: tuple[Branch, ...] = ()
    faulty: bool = False


def outline(machine: Machine, graph: MultiDiGraph[str]) -> list[Branch]:
    """One branch for each NUMA node, by id."""
    gpus = {gpu.busid: gpu for gpu in machine.all_gpus}
    noun = {"ascend": "NPU", "hygon": "DCU"}.get(machine.accelerator or "", "GPU")

    def grow(name: str, parent: str | None) -> Branch:
        node = graph.nodes[name]
        below = [
            each for each, kinds in graph[name].items() if each != parent and {"pci", "net"} & set(kinds)
        ]
        children = tuple(grow(each, name) for each in below)
        if parent is None:
            return Branch(name, "cpu", *_node_words(machine, node["numa"], node["cpus"]), children=children)
        if node["kind"] == "net":
            nic = node["nic"]
            return Branch(name, "net", nic.name, _speed(nic), faulty=not nic.active)
        link = node.get("link", ""), graph.edges[name, parent, "pci"]["bandwidth"]
        if node["kind"] == "gpu":
            gpu = gpus[node["busid"]]
            return Branch(name, "gpu", f"{noun} {gpu.dev}", gpu.busid, *link)
        title = "switch" if node["kind"] == "switch" else "NIC"
        if node["kind"] == "switch" and not children:
            title = "device"
        return Branch(name, node["kind"], title, node["busid"] or "virtual", *link, children)

    cpus = [name for name in graph if graph.nodes[name]["kind"] == "cpu"]
    return [grow(name, None) for name in sorted(cpus, key=lambda name: graph.nodes[name]["numa"])]


def _node_words(machine: Machine, numa: int, cpus: tuple[int, ...]) -> tuple[str, str]:
    detail = f"CPUs {brief_cpulist(cpus)}" if cpus else "no CPUs"
    if machine.state and any(node.id == numa and not node.has_memory for node in machine.state.nodes):
        detail += ", no memory"
    return f"NUMA {numa if numa >= 0 else 'unknown'}", detail


def _speed(nic: Nic) -> str:
    if not nic.active:
        return "down"
    return f"{nic.speed_mbps / 1000:g} Gb/s" if nic.speed_known else "speed unknown"


def brief_cpulist(cpus: tuple[int, ...]) -> str:
    """For people only: every second CPU, as some firmware numbers them, would fill a line."""
    parts = format_cpulist(cpus).split(",")
    return ",".join(parts if len(parts) <= 4 else chain(parts[:2], ["..."], parts[-1:]))


def gpu_summary(machine: Machine, gpu: Gpu) -> str:
    """Such as "sm90, 18 NVLink"."""
    element = gpu.element
    model = links.gfx_name(element) if machine.rccl else ""
    if not machine.rccl and not was_assumed(element, "sm"):
        model = f"sm{element.number('sm')}"
    words = [model] if model and not model.isdecimal() else []
    for tag, name in {**FABRIC_NAMES, "c2c": "C2C"}.items():
        if count := sum(link.number("count") for link in element.all(tag)):
            words.append(f"{count} {name}")
    if gpu not in machine.gpus:
        words.append("not in this job")
    return ", ".join(words)
