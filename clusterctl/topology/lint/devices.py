"""Faults in the links and devices of a machine, read or discovered."""

from collections import Counter
from collections.abc import Iterator

from clusterctl.model.units import plural
from clusterctl.topology import links
from clusterctl.topology.element import BUSID, UNNAMED, Element, class_kind, normal_busid, was_assumed
from clusterctl.topology.links import FABRIC, FABRIC_NAMES
from clusterctl.topology.lint.rules import Fault
from clusterctl.topology.machine import Gpu, Machine

_FASTEST_MBPS = 6_400_000


def check(machine: Machine) -> Iterator[Fault]:
    yield from _placement(machine)
    yield from _pci_links(machine)
    yield from _fabric(machine)
    yield from uneven_links(machine)
    yield from _switch_links(machine)
    if machine.state:
        yield from _host(machine)
    else:
        yield from _entries(machine)


def data_path(machine: Machine) -> list[tuple[Element, tuple[Element, ...]]]:
    """The pci elements that a job's traffic crosses: not those of a host's management NIC."""
    devices = {id(gpu.element) for gpu in machine.all_gpus}
    devices |= {id(nic.element) for nic in machine.nics if nic.verbs or nic.name.startswith(UNNAMED)}
    crossed = {id(each) for device, above in machine.tree.walk() if id(device) in devices for each in above}
    return [(each, above) for each, above in machine.tree.walk() if each.tag == "pci" and id(each) in crossed]


def _placement(machine: Machine) -> Iterator[Fault]:
    for cpu in machine.tree.children:
        if cpu.number("numaid") < 0 and (gpus := cpu.find("gpu")):
            yield (
                "numa-unknown",
                cpu.line,
                f"{plural(len(gpus), 'GPU')} under numaid -1, where the kernel named no node",
            )
    cards = [(pci, above) for pci, above in data_path(machine) if not pci.first("pci")]
    gpus = [pci for pci, _ in cards if pci.first("gpu")]
    crowded = max(Counter(gpu.numa for gpu in machine.all_gpus).values(), default=0) >= 4
    unplaced = len(gpus) > 1 and all(gpu.numa < 0 for gpu in machine.all_gpus)
    flat = all(above[-1].tag == "cpu" for _, above in cards)
    if flat and (unplaced or (crowded and len(cards) > len(gpus) + 1)):
        yield (
            "flat-tree",
            gpus[0].line,
            f"all {len(gpus)} GPUs and the NICs hang on the CPU, with no PCIe switch",
        )


def _pci_links(machine: Machine) -> Iterator[Fault]:
    path = data_path(machine)
    unread: dict[str, list[Element]] = {}
    for pci in [each for each, _ in path] or ([] if machine.nics else machine.tree.find("pci")):
        speed = pci.get("link_speed")
        if "link_speed" in pci.attrs and not links.pci_generation(speed):
            unread.setdefault(speed, []).append(pci)
    for speed, found in unread.items():
        others = f" and {len(found) - 1} more" if found[1:] else ""
        yield (
            "link-speed",
            found[0].line,
            f"link_speed '{speed}' of {found[0].busid}{others} is no speed it knows",
        )
    rated = [pci for pci, _ in path if links.pci_generation(pci.get("link_speed"))]
    ids = set(map(id, rated))
    best_gpu = max((links.pci_bandwidth(pci) for pci in rated if pci.first("gpu")), default=0)
    for pci in rated:
        below = max((links.pci_bandwidth(each) for each in pci.all("pci") if id(each) in ids), default=0)
        label, bandwidth = links.pci_label(pci), links.pci_bandwidth(pci)
        if gpu := pci.first("gpu"):
            if not gpu.first("c2c") and (bandwidth < best_gpu or label.startswith("Gen1")):
                yield (
                    "link-narrow",
                    pci.line,
                    f"GPU {pci.busid} has a {label} link, less than such a GPU should",
                )
        elif bandwidth * 4 < below:
            yield (
                "link-narrow",
                pci.line,
                f"switch {pci.busid} has a {label} uplink for a {below:g} GB/s device",
            )


def _fabric_links(gpu: Gpu) -> list[Element]:
    return [link for link in gpu.element.children if link.tag in FABRIC]


def _fabric(machine: Machine) -> Iterator[Fault]:
    targets = {
        gpu.busid: {normal_busid(link.get("target")) for link in _fabric_links(gpu)}
        for gpu in machine.all_gpus
    }
    # A VM hides all of its switches behind one junk id. Only an odd one out is a fault.
    real_switches = any(
        _is_real(target) and target not in targets for each in targets.values() for target in each
    )
    for gpu in machine.all_gpus:
        for link in _fabric_links(gpu):
            target = normal_busid(link.get("target"))
            name = f"GPU {gpu.dev}'s {FABRIC_NAMES[link.tag]}"
            if link.tag != "hccs" and class_kind(link.get("tclass"), rccl=machine.rccl) != "gpu":
                if target in targets:
                    yield "fabric-target", link.line, f"{name} to GPU {target} has a switch's tclass"
                elif real_switches and not _is_real(target):
                    yield (
                        "fabric-target",
                        link.line,
                        f"{name} has the junk target '{target}', unlike its peers'",
                    )
            elif target == gpu.busid:
                yield "fabric-target", link.line, f"{name} names the GPU itself as its target"
            elif target not in targets:
                if not machine.state:
                    yield "fabric-target", link.line, f"{name} leads to '{target}', which is not in the file"
            elif gpu.busid not in targets[target] and (targets[target] or not _left_open(machine, target)):
                yield "fabric-one-way", link.line, f"{name} leads to {target}, which has none back"


def _switch_links(machine: Machine) -> Iterator[Fault]:
    switches = {pci.busid: pci for pci in machine.tree.find("pci")}
    for busid, pci in switches.items():
        for link in pci.all("pcilink"):
            peer = switches.get(normal_busid(link.get("target")))
            if peer and busid not in {normal_busid(each.get("target")) for each in peer.all("pcilink")}:
                yield (
                    "fabric-one-way",
                    link.line,
                    f"switch {busid} links to {peer.busid}, which has none back",
                )


def _is_real(busid: str) -> bool:
    return bool(BUSID.fullmatch(busid)) and not busid.startswith("ffff")


def _left_open(machine: Machine, busid: str) -> bool:
    return any(gpu.busid == busid and was_assumed(gpu.element, "sm") for gpu in machine.all_gpus)


def uneven_links(machine: Machine) -> Iterator[Fault]:
    """Over all the hosts of a multi-node NVLink dump: one GPU without its links slows them all."""
    first = {cpu.get("host_hash") for cpu in machine.tree.children}
    names = [
        (gpu.element, "")
        for gpu in machine.all_gpus
        if machine.from_matrix or not was_assumed(gpu.element, "sm")
    ]
    for cpu in machine.root.all("cpu"):
        if cpu.get("host_hash") not in first:
            names += [
                (gpu, f" of host {cpu.get('host_hash')} (rank {gpu.get('rank')})") for gpu in cpu.find("gpu")
            ]
    counts = [sum(link.number("count") for link in gpu.children if link.tag in FABRIC) for gpu, _ in names]
    switched = any(link.get("tclass") == "0x068000" for gpu, _ in names for link in gpu.children)
    for (gpu, host), count in zip(names, counts, strict=True):
        peers = [
            total for (each, _), total in zip(names, counts, strict=True) if each.get("sm") == gpu.get("sm")
        ]
        usual, times = max(Counter(peers).items(), key=lambda each: each[::-1])
        # Direct links to GPUs that a dump left out are missing too, so only a clear majority counts there.
        if count < usual and (switched or times >= 0.75 * len(peers)):
            yield (
                "fabric-uneven",
                gpu.line,
                f"GPU {gpu.get('dev')}{host} has {plural(count, 'link')}; most have {usual}",
            )


def _entries(machine: Machine) -> Iterator[Fault]:
    for gpu in machine.root.find("gpu") if machine.rccl else ():
        if gpu.children and not (gpu.get("gcn") and gpu.get("arch")):
            yield "gpu-model", gpu.line, "<gpu> has links but lacks gcn or arch"
    for net in machine.root.find("net"):
        name, speed = net.get("name"), net.number("speed", -1)
        if "dev" not in net.attrs:
            yield "net-no-dev", net.line, f"{name} has no dev"
        if net.get("state") or (net.get("port"), speed) == ("0", 0):
            continue  # a dead port or a virtual interface, as discovery writes them
        if "speed" not in net.attrs:
            yield (
                "net-speed",
                net.line,
                f"{name} has no speed; unless the host gives one, it counts as 10 Gb/s",
            )
        elif speed <= 0:
            yield "net-speed", net.line, f"{name} has speed '{net.get('speed')}', which counts as 10 Gb/s"
        elif not 1000 <= speed <= _FASTEST_MBPS:
            yield "net-speed", net.line, f"{name} has speed {speed}, which is {speed / 1000:g} Gb/s"
        if "+" in name:
            yield "net-fused", net.line, f"{name} is ports that NCCL fused at run time"


def _host(machine: Machine) -> Iterator[Fault]:
    assert machine.state
    for port in machine.state.ports:
        if port.verbs and not port.active:
            yield "port-down", None, f"{port.name} is {port.state or 'without a port'}"
        elif not port.opens:
            yield "port-closed", None, f"this process may not open {port.name}"
    layers = {port.link_layer: port.name for port in machine.state.ports[::-1] if port.active and port.opens}
    if {"InfiniBand", "Ethernet"} <= layers.keys():
        yield "port-mixed", None, f"{layers['InfiniBand']} is InfiniBand and {layers['Ethernet']} is RoCE"
    path = {pci.busid: pci for pci, _ in data_path(machine)}
    for link in machine.state.links:
        if link.busid not in path:
            continue
        # An idle GPU lowers its link's speed to save power, but keeps its width.
        pci = path[link.busid]
        idles = len(pci.find("gpu")) == 1 and not pci.find("net")
        if link.width < link.max_width or (link.speed < link.max_speed and not idles):
            now, best = f"{link.speed:g} GT/s x{link.width}", f"{link.max_speed:g} GT/s x{link.max_width}"
            yield "link-degraded", None, f"{link.busid} trained at {now}; both ends can do {best}"
    yield from (("not-discovered", None, note) for note in machine.state.notes)
