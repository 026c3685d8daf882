"""The check of the host itself: its CPUs, memory, disks and plain network links."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from clusterctl.checks.engine import Collected, HostCheck, Judgement, differences, usual
from clusterctl.checks.host import Counters, LocalHost
from clusterctl.checks.policy import Policy
from clusterctl.model.health import Component, DeviceCheck, HostFinding
from clusterctl.model.units import plural
from clusterctl.topology.sysfs import leading_number, listing, read

_PARTS = {
    "accelerators": ("gpu-missing", "accelerators", "look for them in `lspci`, and check their power"),
    "rdma": ("port-state", "RDMA ports", "see that the NICs' RDMA driver, such as mlx5_ib, is loaded"),
}


@dataclass(frozen=True, slots=True)
class System:
    board: Component
    cpu: str
    cpus: int
    memory_kib: int
    memory_errors: Counters
    disks: tuple[Component, ...]
    dead_disks: tuple[str, ...]
    nics: tuple[Component, ...]  # those without RDMA
    speeds_mbps: Mapping[str, int]  # of those that are up


def collect(host: LocalHost) -> System:
    root = host.root
    cpuinfo, dmi = read(root / "proc/cpuinfo"), root / "sys/class/dmi/id"
    model = re.search(r"(?m)^(?:model name|cpu)\s*: (.*)", cpuinfo)
    memory = re.search(r"MemTotal:\s*(\d+)", read(root / "proc/meminfo"))
    controllers = list(root.glob("sys/devices/system/edac/mc/mc[0-9]*"))
    errors = {
        name: int(sum(leading_number(read(each / name)) for each in controllers))
        for name in (("ue_count", "ce_count") if controllers else ())
    }
    disks = [each for each in listing(root / "sys/class/nvme") if read(each / "transport") in ("pcie", "")]
    nics = list(_nics(host))
    return System(
        Component(
            "system",
            model=f"{read(dmi / 'sys_vendor')} {read(dmi / 'product_name')}".strip() or os.uname().machine,
            serial=read(dmi / "product_serial"),
            driver=f"Linux {os.uname().release}",
            firmware=read(dmi / "bios_version"),
        ),
        " ".join(model[1].split()) if model else os.uname().machine,
        len(re.findall(r"(?m)^processor\s*:", cpuinfo)),
        int(memory[1]) if memory else 0,
        host.counters("memory", errors),
        tuple(map(_disk, disks)),
        tuple(each.name for each in disks if read(each / "state") == "dead"),
        tuple(nic for nic, _ in nics),
        {nic.device: mbps for nic, mbps in nics if mbps > 0},
    )


def _disk(folder: Path) -> Component:
    model, serial, firmware = (read(folder / name) for name in ("model", "serial", "firmware_rev"))
    return Component("disk", folder.name, model, serial=serial, firmware=firmware)


def _nics(host: LocalHost) -> Iterator[tuple[Component, int]]:
    for folder in listing(host.root / "sys/class/net"):
        card = (folder / "device").resolve()
        # A BMC shows itself as a USB NIC.
        if card.exists() and not (card / "infiniband").exists() and "/usb" not in str(card):
            up = read(folder / "operstate") in ("up", "unknown")
            mbps = int(leading_number(read(folder / "speed"))) if up else 0
            rate = f"{mbps / 1000:g} Gb/s" if mbps > 0 else "up" if up else "down"
            driver = (card / "driver").resolve().name if (card / "driver").exists() else ""
            yield Component("nic", folder.name, "Ethernet", rate, read(folder / "address"), driver), mbps


def _judge(system: System, policy: Policy, collected: Collected) -> Iterator[Judgement]:
    errors = system.memory_errors
    yield from [DeviceCheck("memory", None)] if errors.now else ()
    if (count := errors.now.get("ue_count", 0) - errors.before.get("ue_count", 0)) > 0:
        message = f"{plural(count, 'uncorrectable error')} in the host's memory"
        yield HostFinding("memory", "error", message, None, "replace", "find the DIMM in the BMC's log")
    if errors.rate("ce_count", 3600) > policy["ecc_corrected_per_hour"]:
        message = f"{errors.growth('ce_count')} corrected errors in the host's memory since the last reading"
        yield HostFinding("memory", "warning", message, None, "watch")
    yield from (DeviceCheck("disk", each.device) for each in system.disks)
    for name in system.dead_disks:
        yield HostFinding("disk", "error", "the kernel has given this disk up", name, "reboot")
    for name, mbps in system.speeds_mbps.items():
        yield DeviceCheck("port-rate", name)
        if mbps < 1000:
            yield HostFinding("port-rate", "warning", f"it runs at only {mbps} Mb/s", name, "inspect")


def _like_hosts(hosts: Mapping[str, System]) -> list[dict[str, System]]:
    groups: dict[tuple[str, str], dict[str, System]] = defaultdict(dict)
    for host, system in hosts.items():
        groups[system.board.model, system.cpu][host] = system
    return [each for each in groups.values() if len(each) > 1]


def absent_parts(hosts: Mapping[str, Collected]) -> Iterator[tuple[str, Judgement]]:
    """A host with no accelerator or no RDMA port at all gives those checks nothing to compare."""
    systems = {host: each["system"] for host, each in hosts.items() if isinstance(each.get("system"), System)}
    for alike in _like_hosts(systems):
        for name, (check, what, fix) in _PARTS.items():
            equipped = [host for host in alike if name in hosts[host]]
            message = f"it has no {what}, and like hosts such as {min(equipped, default='')} do"
            for host in alike.keys() - equipped if len(equipped) * 2 > len(alike) else ():
                yield host, HostFinding(check, "warning", message, None, "inspect", fix)


def _compare(hosts: Mapping[str, System], policy: Policy) -> Iterator[tuple[str, Judgement]]:
    for alike in _like_hosts(hosts):
        yield from _sizes(alike, policy)
        yield from differences("the kernel", {host: each.board.driver for host, each in alike.items()})
        yield from differences("the BIOS", {host: each.board.firmware for host, each in alike.items()})
        for name in sorted({name for system in alike.values() for name in system.speeds_mbps}):
            speeds = {
                host: each.speeds_mbps[name] for host, each in alike.items() if name in each.speeds_mbps
            }
            normal = usual(speeds.values()) or max(speeds.values())
            for host in (host for host, mbps in speeds.items() if mbps < normal):
                message = f"it runs at {speeds[host]} Mb/s, and on like hosts at {normal} Mb/s"
                yield host, HostFinding("port-rate", "error", message, name, "inspect", "check its cable")


def _sizes(hosts: Mapping[str, System], policy: Policy) -> Iterator[tuple[str, Judgement]]:
    sizes = (
        ("cpu", "CPUs", {host: each.cpus for host, each in hosts.items()}, 0.0),
        (
            "memory",
            "MiB of memory",
            {host: each.memory_kib >> 10 for host, each in hosts.items()},
            policy["memory_percent"],
        ),
        ("disk", "NVMe disks", {host: len(each.disks) for host, each in hosts.items()}, 0.0),
    )
    for check, unit, values, percent in sizes:
        normal = sorted(values.values())[len(values) // 2]
        for host, value in values.items():
            yield host, DeviceCheck(check, None)
            if value < normal * (1 - percent / 100):
                message = f"it has {value} {unit}, and like hosts have {normal}"
                # With half as much or less, it was more likely built so.
                yield (
                    host,
                    HostFinding(
                        check, "error" if value * 2 > normal else "warning", message, None, "inspect"
                    ),
                )


def _components(system: System) -> Iterator[Component]:
    yield system.board
    yield Component("cpu", model=system.cpu, size=plural(system.cpus, "CPU"))
    yield Component("memory", size=f"{system.memory_kib / (1 << 20):.0f} GiB")
    yield from (*system.disks, *system.nics)


CHECK = HostCheck(collect, _judge, ("cpu", "memory", "disk", "port-rate", "versions"), _compare, _components)
