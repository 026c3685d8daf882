"""RDMA ports as sysfs and ibstat show them."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.checks.host import Counters
from clusterctl.topology import hca, sysfs
from clusterctl.topology.machine import TrainedLink
from clusterctl.topology.sysfs import leading_number, listing, read

_IBSTAT_CARD = re.compile(r"(?im)^[ \t]*CA:? '([^'\n]+)'|^[ \t]*Infiniband device '([^'\n]+)' port (\d{1,3})")
_IBSTAT_PORT = re.compile(r"(?im)^[ \t]*Port (\d{1,3}):")
_IBSTAT_FIELD = re.compile(r"(?m)^[ \t]*(\w[\w ]{0,30}):[ \t]*(\S.*)")
IBSTAT_PANIC = re.compile(r"(?i)ibpanic: .{0,80}?stat of IB device '([^'\n]+)' failed:? ?(.*)")


@dataclass(frozen=True, slots=True)
class RdmaPort:
    device: str
    number: int
    active: bool
    state: str  # such as "DOWN, Polling"
    rate: str = ""  # such as "200 Gb/sec (4X HDR)"
    link_layer: str = ""
    model: str = ""
    firmware: str = ""
    card: str = ""  # the system image GUID, which the ports of a card share
    busid: str = ""
    pcie: TrainedLink | None = None
    virtual: bool = False  # an SR-IOV function
    openable: bool = True
    needed: str = ""  # why it is known to be in use
    counters: Counters = field(default_factory=Counters)
    flaps_in_a_day: int | None = None  # where the device keeps such a history
    complaint: str = ""  # about its optics, or from its own network test

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def label(self) -> str:
        return self.device if self.number == 1 else self.name


def read_ports(root: Path) -> Iterator[RdmaPort]:
    nodes = {read(each / "ibdev"): each.name for each in listing(root / "sys/class/infiniband_verbs")}
    for card in listing(root / "sys/class/infiniband"):
        function = (card / "device").resolve()
        for folder in (each for each in listing(card / "ports") if each.name.isdecimal()):
            state, physical = (read(folder / name).rpartition(": ")[2] for name in ("state", "phys_state"))
            yield RdmaPort(
                card.name,
                int(folder.name),
                state == "ACTIVE",
                ", ".join(filter(None, (state, physical))),
                read(folder / "rate"),
                read(folder / "link_layer"),
                model=read(card / "hca_type"),
                firmware=read(card / "fw_ver"),
                card=read(card / "sys_image_guid"),
                busid=function.name if function.exists() else "",
                pcie=sysfs.trained_link(function),
                virtual=(function / "physfn").exists(),
                needed=_was_up(read(folder / "sm_lid"), physical),
                openable=card.name not in nodes
                or os.access(root / "dev/infiniband" / nodes[card.name], os.R_OK | os.W_OK),
            )


def _was_up(sm_lid: str, physical: str) -> str:
    """A port that has lost its link still shows its subnet manager's address."""
    known = re.fullmatch(r"(?i)(?!65535|0xffff)(?:0x)?0*[1-9a-f][0-9a-f]*", sm_lid)
    return "a subnet manager had set it up before" if known and physical.lower() == "polling" else ""


def named_by(hca_list: str, port: RdmaPort) -> bool:
    """Whether this value of NCCL_IB_HCA asks for the port."""
    listed = hca.parse(hca_list)
    return bool(listed.entries and not listed.exclude and listed.select({port.device: (port.number,)}))


def parse_ibstat(text: str) -> Iterator[RdmaPort]:
    """The output of ibstat, or of ibstatus. A port that was cut off before its state is left out."""
    starts = list(_IBSTAT_CARD.finditer(text))
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
        head, *rest = _IBSTAT_PORT.split(text[start.end() : end])
        for number, body in [(start[3], head)] if start[3] else zip(rest[::2], rest[1::2], strict=True):
            if "state" in (fields := _fields(head) | _fields(body)):
                yield _port(start[1] or start[2], int(number), fields)


def _fields(text: str) -> dict[str, str]:
    """The first of each, as other output may follow."""
    return {
        name.lower().replace("_", " "): value.strip() for name, value in _IBSTAT_FIELD.findall(text)[::-1]
    }


def _port(device: str, number: int, fields: Mapping[str, str]) -> RdmaPort:
    state = fields["state"].rpartition(": ")[2].upper()
    physical = (fields.get("physical state") or fields.get("phys state", "")).rpartition(": ")[2]
    rate, guid = fields.get("rate", ""), fields.get("system image guid", "")
    return RdmaPort(
        device,
        number,
        state == "ACTIVE",
        ", ".join(filter(None, (state, physical))),
        rate if "gb" in rate.lower() or not rate else f"{leading_number(rate):g} Gb/sec",
        fields.get("link layer", ""),
        model=fields.get("ca type", ""),
        firmware=fields.get("firmware version", ""),
        card=guid if re.fullmatch(r"(?i)(?:0x)?0*[1-9a-f][0-9a-f]*", guid) else "",  # people mask it
        needed=_was_up(fields.get("sm lid", ""), physical),
    )
