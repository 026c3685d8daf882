"""What the kernel says of this host's NUMA nodes, PCI tree and network ports."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from clusterctl.model.hosts import natural_order
from clusterctl.model.units import parse_cpulist
from clusterctl.topology.element import BUSID, Element
from clusterctl.topology.machine import NumaNode, Port, TrainedLink

_IDENTITY = ("class", "vendor", "device", "subsystem_vendor", "subsystem_device")
_ARCHES = {"aarch64": "arm64", "ppc64le": "ppc64"}


def read(path: Path) -> str:
    """A kernel file's text. One that is absent or refuses (the speed of a dead link) reads as empty."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def listing(folder: Path) -> list[Path]:
    """A folder's entries, with mlx5_2 before mlx5_10."""
    try:
        return sorted(folder.iterdir(), key=lambda path: natural_order(path.name))
    except OSError:
        return []


def leading_number(text: str) -> float:
    match = re.match(r"-?[0-9]{1,12}(\.[0-9]+)?", text)
    return float(match[0]) if match else 0.0


@dataclass(frozen=True, slots=True)
class Adapter:
    port: Port
    device: Path | None  # its PCI function
    attrs: dict[str, str]  # of its net element


class Sysfs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._system = root / "sys/devices/system"

    def nodes(self) -> tuple[NumaNode, ...]:
        base = self._system / "node"
        ids = [int(each.name[4:]) for each in listing(base) if re.fullmatch(r"node[0-9]+", each.name)]
        memory = parse_cpulist(read(base / "has_memory")) or ids
        return tuple(
            NumaNode(
                numa,
                parse_cpulist(read(base / f"node{numa}/cpulist")),
                numa in memory,
                tuple(zip(ids, map(int, read(base / f"node{numa}/distance").split()), strict=False)),
            )
            for numa in ids
        )

    def allowed(self, what: str) -> tuple[int, ...]:
        """The Cpus or Mems that this process may use."""
        match = re.search(rf"^{what}_allowed_list:(.*)", read(self.root / "proc/self/status"), re.MULTILINE)
        return parse_cpulist(match[1]) if match else ()

    def allowed_cpus(self) -> tuple[int, ...]:
        allowed = self.allowed("Cpus") or tuple(sorted(os.sched_getaffinity(0)))
        online = set(parse_cpulist(read(self._system / "cpu/online")) or allowed)
        return tuple(cpu for cpu in allowed if cpu in online)

    def cores(self, cpus: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        core_of: dict[int, tuple[int, ...]] = {}
        for cpu in cpus:
            if cpu not in core_of:
                siblings = parse_cpulist(read(self._system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
                core = tuple(sorted({cpu, *siblings} - core_of.keys()))
                core_of.update(dict.fromkeys(core, core))
        return tuple(dict.fromkeys(core_of.values()))

    def cpu_identity(self) -> dict[str, str]:
        arch = _ARCHES.get(platform.machine(), platform.machine())
        first = read(self.root / "proc/cpuinfo").split("\n\n")[0]
        info = dict(re.findall(r"^(vendor_id|cpu family|model)\s*: (.*)$", first, re.MULTILINE))
        if len(info) < 3:
            return {"arch": arch}
        family = int(leading_number(info["cpu family"]))
        if family > 15:  # the kernel adds the extended family; NCCL shifts it first
            family = 15 + ((family - 15) << 4)
        return {
            "arch": "x86_64",
            "vendor": info["vendor_id"],
            "familyid": str(family),
            "modelid": info["model"],
        }

    def hyperv(self) -> bool:
        return read(self.root / "sys/class/dmi/id/bios_version").startswith("Hyper-V UEFI")

    def pci_devices(self) -> list[Path]:
        found = listing(self.root / "sys/bus/pci/devices")
        return [each.resolve() for each in sorted(found)]

    def adapters(self) -> list[Adapter]:
        """Verbs devices, then the PCI network interfaces that have none."""
        verbs = [self._verbs_device(each) for each in listing(self.root / "sys/class/infiniband")]
        taken = {each.device for each in verbs}
        others = [_interface(each) for each in listing(self.root / "sys/class/net")]
        return verbs + [each for each in others if each.device and each.device not in taken]

    def _verbs_device(self, folder: Path) -> Adapter:
        ports = [each for each in listing(folder / "ports") if each.name.isdecimal()]
        states = {port: read(port / "state").rpartition(" ")[2] for port in ports}
        chosen = next((port for port in ports if states[port] == "ACTIVE"), ports[0] if ports else None)
        state = states[chosen] if chosen else ""
        device = _pci_function(folder)
        if device is None and (parent := read(folder / "parent")):  # soft-RoCE rides on an interface
            device = _pci_function(self.root / "sys/class/net" / parent)
        attrs = {"state": state or "DOWN"}  # NCCL passes over an attribute that it does not know
        if chosen and state == "ACTIVE":
            attrs = {"speed": str(int(leading_number(read(chosen / "rate")) * 1000))}
        numbers, layer = (
            tuple(int(each.name) for each in ports),
            read(chosen / "link_layer") if chosen else "",
        )
        port = Port(folder.name, True, state == "ACTIVE", state, numbers, layer, self._opens(folder.name))
        return Adapter(port, device, attrs)

    def _opens(self, name: str) -> bool:
        """A container sees every device in sysfs, but has only the nodes in /dev that it was given."""
        nodes = [
            each.name
            for each in listing(self.root / "sys/class/infiniband_verbs")
            if read(each / "ibdev") == name
        ]
        return all(os.access(self.root / "dev/infiniband" / node, os.R_OK | os.W_OK) for node in nodes)


def _interface(folder: Path) -> Adapter:
    state = read(folder / "operstate")
    speed = max(int(leading_number(read(folder / "speed"))), 0)
    port = Port(folder.name, False, state in ("up", "unknown"), state.upper())
    return Adapter(port, _pci_function(folder), {"speed": str(speed), "port": "0", "gdr": "0"})


def _pci_function(folder: Path) -> Path | None:
    """A virtio or USB device lies some levels below its PCI function."""
    if not (folder / "device").exists():
        return None
    path = (folder / "device").resolve()
    return next((each for each in (path, *path.parents) if BUSID.fullmatch(each.name)), None)


def pci_chain(device: Path) -> list[Path]:
    """From the top switch down to the device. A switch's two ports count as one; root ports as none."""
    chain = [device]
    while BUSID.fullmatch(chain[0].parent.name) and BUSID.fullmatch(chain[0].parent.parent.name):
        chain.insert(0, chain[0].parent.parent)
    return chain


def numa_of(device: Path) -> int:
    return int(leading_number(read(device / "numa_node") or "-1"))


def pci_element(device: Path) -> Element:
    attrs = {"busid": device.name} | {name: value for name in _IDENTITY if (value := read(device / name))}
    for name in ("speed", "width"):
        attrs[f"link_{name}"] = _shared_maximum(device, name) or ("" if name == "speed" else "0")
    return Element("pci", attrs)


def _shared_maximum(device: Path, name: str) -> str:
    ends = [read(each / f"max_link_{name}") for each in (device, device.parent)]
    # A width of 255 and a speed of "Unknown" are how a virtual function says that it has no link.
    return min((end for end in ends if 0 < leading_number(end) < 255), key=leading_number, default="")


def trained_link(device: Path) -> TrainedLink | None:
    now = [leading_number(read(device / f"current_link_{name}")) for name in ("speed", "width")]
    best = [leading_number(_shared_maximum(device, name)) for name in ("speed", "width")]
    if not all((*now, *best)):
        return None
    return TrainedLink(device.name, now[0], int(now[1]), best[0], int(best[1]))
