"""What hosts know of their own switches: LLDP, and the GUIDs that place them in a dump."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_DEADLINE_S = 10


class Neighbour(NamedTuple):
    device: str  # the host's NIC
    chassis: str  # the switch's id, since two switches may share a name
    switch: str
    port: str


@dataclass(frozen=True, slots=True)
class HostCabling:
    guids: Mapping[int, str]  # each InfiniBand port's GUID, and its device
    neighbours: tuple[Neighbour, ...]


def collect(root: Path = Path("/")) -> HostCabling:
    """Runs on a host. Where there is RDMA, the other interfaces lead to the management network."""
    guids: dict[int, str] = {}
    verbs: dict[str, str] = {}  # by network interface
    for device in sorted((root / "sys/class/infiniband").glob("*")):
        verbs |= {each.name: device.name for each in device.glob("device/net/*")}
        for port in device.glob("ports/*"):
            with suppress(OSError, ValueError):
                if (port / "link_layer").read_text().strip() == "InfiniBand":
                    guid = int("".join((port / "gids/0").read_text().strip().split(":")[4:]), 16)
                    guids[guid] = device.name if port.name == "1" else f"{device.name}:{port.name}"
    try:
        seen = list(read_lldp(json.loads(output_of("lldpctl", "-f", "json0") or "{}")))
    except ValueError:
        seen = []
    if verbs or guids:
        seen = [each._replace(device=verbs[each.device]) for each in seen if each.device in verbs]
    return HostCabling(guids, tuple(_npu_neighbours(root)) or tuple(seen))


def output_of(*argv: str) -> str:
    """Empty if the program is missing, fails or hangs: then there is no such source."""
    for program in (argv[0], f"/usr/sbin/{argv[0]}"):
        with suppress(OSError, subprocess.SubprocessError):
            pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            return str(
                subprocess.check_output([program, *argv[1:]], errors="replace", timeout=_DEADLINE_S, **pipes)
            )
    return ""


def _npu_neighbours(root: Path) -> Iterator[Neighbour]:
    """An Ascend NPU has a NIC of its own, which the kernel does not see."""
    for device in sorted((root / "dev").glob("davinci[0-9]*")):
        number = device.name.removeprefix("davinci")
        text = output_of("hccn_tool", "-i", number, "-lldp", "-g")
        if name := re.search(r"System Name TLV\s+(\S+)", text):
            port = re.search(r"Port ID TLV\s+\w+: (\S+)", text)
            yield Neighbour(f"npu{number}", name[1], name[1], port[1] if port else "")


def read_lldp(document: Any) -> Iterator[Neighbour]:
    """`lldpctl -f json0`, or `-f json`, where a name is a key and a list of one is its only member."""
    for lldp in _members(document, "lldp"):
        for device, interface in _named(lldp, "interface"):
            for name, chassis in _named(interface, "chassis"):
                identity = _text(chassis, "id")
                ports = _members(interface, "port") or [{}]
                is_address = any(each.get("type") == "mac" for each in _members(ports[0], "id"))
                port = (is_address and _text(ports[0], "descr")) or _text(ports[0], "id")
                if device and (name or identity):
                    yield Neighbour(device, identity or name, name or identity, port)


def _members(parent: Any, key: str) -> list[dict[str, Any]]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _named(parent: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for member in _members(parent, key):
        if member.keys() & {"name", "id", "chassis"}:
            yield _text(member, "name"), member
        else:
            yield from ((name, each) for name in member for each in _members(member, name))


def _text(parent: dict[str, Any], key: str) -> str:
    value = next((each.get("value") for each in _members(parent, key)), parent.get(key))
    return value if isinstance(value, str) else ""
