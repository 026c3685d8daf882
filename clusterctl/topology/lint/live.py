"""A topology file against the host that it is meant for."""

from collections.abc import Iterator

from clusterctl.model.units import format_cpulist
from clusterctl.topology import links
from clusterctl.topology.element import UNNAMED, parse_mask, pci_kind
from clusterctl.topology.lint.rules import Fault
from clusterctl.topology.machine import Machine


def check(file: Machine, host: Machine) -> Iterator[Fault]:
    if host.accelerator and file.rccl != host.rccl:
        yield (
            "version",
            file.root.line,
            f"the file is for {file.library}, and this host's GPUs need {host.library}",
        )
    yield from _masks(file, host)
    yield from _cards(file, host)
    yield from _nics(file, host)


def _masks(file: Machine, host: Machine) -> Iterator[Fault]:
    nodes = {node.id: set(node.cpus) for node in (host.state.nodes if host.state else host.nodes)}
    everything = set().union(*nodes.values())
    for cpu in file.tree.children:
        numa, mask = cpu.number("numaid"), set(parse_mask(cpu.get("affinity")))
        claim = f"the file gives NUMA node {numa} CPUs {format_cpulist(mask)}"
        if len(nodes) == 1:  # a VM may hide its nodes, which is what such a file is for
            if mask - everything:
                yield "live-mask", cpu.line, f"{claim}; this host has only {format_cpulist(everything)}"
        elif numa >= 0 and numa not in nodes:
            yield "live-numa", cpu.line, f"this host has no NUMA node {numa}"
        elif mask and numa >= 0 and mask != nodes[numa]:
            yield (
                "live-mask",
                cpu.line,
                f"{claim}; on this host it has {format_cpulist(nodes[numa]) or 'none'}",
            )


def _cards(file: Machine, host: Machine) -> Iterator[Fault]:
    real = {
        pci.busid: (pci, above[1].number("numaid")) for pci, above in host.tree.walk() if pci.tag == "pci"
    }
    several = len(host.state.nodes if host.state else host.nodes) > 1
    listed = set()
    for pci, above in file.tree.walk():
        if pci.tag != "pci" or pci.first("pci"):  # switches may be invented
            continue
        listed.add(pci.busid)
        kind, numa = pci_kind(pci, rccl=file.rccl), above[1].number("numaid")
        name = {"gpu": "GPU", "nic": "NIC"}.get(kind, "device") + f" {pci.busid}"
        named = any(not net.get("name").startswith(UNNAMED) for net in pci.find("net"))
        found = real.get(pci.busid) or (real.get(pci.busid[:-1] + "0") if kind == "nic" else None)
        if found is None or (kind in ("gpu", "nic") and not found[0].first(kind)):
            if not named:  # a named NIC is found by its name
                yield "live-busid", pci.line, f"this host has no {name}"
            continue
        twin, real_numa = found
        if several and real_numa >= 0 and real_numa != numa:
            yield (
                "live-numa",
                pci.line,
                f"{name} is under NUMA node {numa}; on this host it is on {real_numa}",
            )
        rated = all(links.pci_generation(each.get("link_speed")) for each in (pci, twin))
        if rated and links.pci_link(pci) != links.pci_link(twin):
            labels = links.pci_label(pci), links.pci_label(twin)
            yield "live-speed", pci.line, f"{name} has a {labels[0]} link; on this host it is {labels[1]}"
    for gpu in host.all_gpus:
        if gpu.busid not in listed:
            yield "live-unlisted", file.root.line, f"this host's GPU {gpu.busid} is not in the file"


def _nics(file: Machine, host: Machine) -> Iterator[Fault]:
    real = {nic.name: nic for nic in host.nics}
    for nic in file.nics:
        if nic.name.startswith(UNNAMED) or not (nic.verbs or nic.busid):
            continue
        for name in nic.name.split("+"):
            twin, line = real.get(name), nic.element.line
            if twin is None:
                there = [each.name for each in host.nics if nic.busid and each.busid == nic.busid]
                instead = f"; {nic.busid} is {', '.join(there)}" if there else ""
                yield "live-nic-name", line, f"this host has no NIC called {name}{instead}"
            elif nic.busid and twin.busid and nic.busid[:-4] != twin.busid[:-4]:  # NCCL zeroes a VF's slot
                yield "live-nic-name", line, f"{name} is at {nic.busid}; on this host it is at {twin.busid}"
            elif (
                name == nic.name
                and nic.speed_known
                and twin.speed_known
                and nic.speed_mbps != twin.speed_mbps
            ):
                speeds = f"{nic.speed_mbps / 1000:g} Gb/s; on this host it runs at {twin.speed_mbps / 1000:g}"
                yield "live-speed", line, f"{name} has {speeds}"
