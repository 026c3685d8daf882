"""NCCL_IB_HCA, matched as NCCL matches it: [^][=]name[:port],..."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from clusterctl.topology.machine import Machine

MAX_ENTRIES = 32

Devices = Mapping[str, tuple[int, ...]]  # name: port numbers; none where only a file is known


@dataclass(frozen=True, slots=True)
class HcaEntry:
    name: str
    port: int | None


@dataclass(frozen=True, slots=True)
class Selection:
    exclude: bool
    exact: bool
    entries: tuple[HcaEntry, ...]

    def matches(self, entry: HcaEntry, devices: Devices) -> list[str]:
        return [
            name
            for name, ports in devices.items()
            if (name == entry.name if self.exact else name.startswith(entry.name))
            and (entry.port is None or not ports or entry.port in ports)
        ]

    def select(self, devices: Devices) -> list[str]:
        named = {name for entry in self.entries[:MAX_ENTRIES] for name in self.matches(entry, devices)}
        return [name for name in devices if (name in named or not self.entries) != self.exclude]


def parse(value: str) -> Selection:
    rest = value.removeprefix("^")
    entries = []
    for name, port, *_ in (f"{part}:".split(":") for part in rest.removeprefix("=").split(",")):
        if name:
            entries.append(HcaEntry(name, int(port[:9]) if port.isdecimal() else None))
    return Selection(value.startswith("^"), rest.startswith("="), tuple(entries))


def verbs_devices(machine: Machine) -> Devices:
    ports = {port.name: port.numbers for port in machine.state.ports} if machine.state else {}
    return {name: ports.get(name, ()) for nic in machine.nics if nic.verbs for name in nic.devices}


def faults(value: str, devices: Devices) -> Iterator[tuple[str, str]]:
    """What NCCL would do with this value without a word: (lint rule, message)."""
    selection = parse(value)
    if len(selection.entries) > MAX_ENTRIES:
        yield (
            "hca-too-many",
            f"NCCL_IB_HCA has {len(selection.entries)} entries, of which {MAX_ENTRIES} are read",
        )
    named = {entry.name for entry in selection.entries}
    for entry in selection.entries[:MAX_ENTRIES]:
        found = selection.matches(entry, devices)
        written = entry.name + ("" if entry.port is None else f":{entry.port}")
        if not found:
            yield "hca-no-match", f"'{written}' in NCCL_IB_HCA matches no verbs device"
        elif entry.name in devices and (extra := [name for name in found if name not in named]):
            yield "hca-prefix", f"'{written}' in NCCL_IB_HCA is a prefix, and also matches {', '.join(extra)}"
