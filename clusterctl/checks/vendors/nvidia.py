"""NVIDIA GPUs of the live host, through NVML."""

import dataclasses
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from clusterctl import node
from clusterctl.checks.gpu import Accelerators, GpuState, Trouble, counts
from clusterctl.checks.host import LocalHost, NoAnswer, Unreadable
from clusterctl.topology.element import normal_busid
from clusterctl.topology.sysfs import listing, read

# By NVML's error code. Any other error leaves a value unread.
_TROUBLE: dict[int, Trouble] = {4: "withheld", 8: "lost", 9: "no-driver", 10: "no-answer", 11: "lost"}
_TROUBLE |= {15: "lost", 16: "needs-reset", 17: "withheld", 18: "no-driver"}
_UNSUPPORTED = (2, 3, 13, 25)  # by this card, or by this driver
_NOT_INSTALLED = (9, 12)  # the driver, or the library
_RECOVERY = ("None", "Reset", "Reboot", "Drain P2P", "Drain and Reset", "Recover IMEX domain", "Bus reset")
_SLOWDOWNS = {0x8: "hardware", 0x40: "hardware thermal", 0x80: "power brake", 0x20: "software thermal"}
_FABRIC_STATES = {1: "its fabric state is Not Started", 2: "its fabric state is In Progress"}
_FABRIC_HEALTH = {0: "its fabric bandwidth is degraded", 4: "a route of its fabric is unhealthy"}  # by shift
_COUNTERS = (
    "ecc_corrected",
    "pcie_replays",
    "thermal_ns",
    "brake_ns",
    "nvlink_replays",
    "nvlink_recoveries",
    "nvlink_crc",
)
_FIELDS = {each.name for each in dataclasses.fields(GpuState)}
_FIELD_OF = {"remapped": "remap_pending", "links": "nvlinks"}

Replies = Mapping[str, tuple[str | int, Any]]  # by query: the outcome and the value


def may_be_present(host: LocalHost) -> bool:
    """For where sysfs shows no cards, as in a sandbox or under WSL."""
    folders = [Path(each) for each in host.env.get("LD_LIBRARY_PATH", "").split(":") if each]
    signs = [host.root / "dev/nvidiactl", host.root / "dev/dxg"]
    return any(map(os.path.exists, (*signs, *(each / "libnvidia-ml.so.1" for each in folders))))


def collect(host: LocalHost, cards: Sequence[Path]) -> Accelerators | None:
    replies = _ask(host)
    driver = replies.pop(None)
    version = _values(driver).get("driver", "")
    if "count" not in _values(driver):
        trouble = _trouble(driver, host) or ("unread", f"NVML does not start: {[*driver.values()][-1][1]}")
        if not cards and driver["start"][0] in _NOT_INSTALLED:
            return None
        return Accelerators("nvidia", (), version, trouble, len(cards) or None)
    busids = {index: normal_busid(_values(each).get("busid", "")) for index, each in replies.items()}
    others = [card for card in cards if card.name not in busids.values()]
    withheld = [card for card in others if _withheld(host, card)]
    unnamed = [card for card in others if card not in withheld]
    gpus = []
    for index in sorted(replies, key=lambda index: index or 0):  # NVML numbers them in bus order
        device = busids[index] or (unnamed.pop(0).name if unnamed else f"GPU{index}")
        gpus.append(_gpu(host, device, replies[index]))
    gpus += [GpuState(card.name, ("lost", "it is on the PCI bus, but NVML lacks it")) for card in unnamed]
    gpus += [GpuState(card.name, ("withheld", "this process may not use it")) for card in withheld]
    return (
        Accelerators("nvidia", tuple(gpus), version, fabric_manager=_fabric_manager(host)) if gpus else None
    )


def _ask(host: LocalHost) -> dict[int | None, Replies]:
    program = Path(node.__file__).with_name("nvml_status.py")
    try:
        done = host.run([sys.executable, "-P", str(program), str(host.deadline_s)], "NVML")
        output = done.stdout
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2]
            raise Unreadable(f"asking NVML failed with status {done.returncode}: {last}")
    except NoAnswer as late:
        if not (output := late.output):
            raise
    replies: dict[int | None, dict[str, tuple[str | int, Any]]] = defaultdict(dict)
    for gpu, name, outcome, value in map(json.loads, re.findall(r"(?m)^\[(?:null|\d+), .*\]$", output)):
        replies[gpu][name] = outcome, value
    return dict(replies)


def _values(replies: Replies) -> dict[str, Any]:
    return {name: value for name, (outcome, value) in replies.items() if outcome == "value"}


def _trouble(replies: Replies, host: LocalHost) -> tuple[Trouble, str] | None:
    for name, (outcome, value) in replies.items():
        if outcome == "asking":
            return "no-answer", f"NVML did not answer in {host.deadline_s:g} s when asked for '{name}'"
        kind = _TROUBLE.get(outcome) if isinstance(outcome, int) else None
        if name == "handle" and outcome != "value":
            return kind or "lost", f"NVML says: {value}"
        if kind and (kind != "withheld" or name == "start"):
            return kind, f"NVML says: {value}"
    return None


def _gpu(host: LocalHost, device: str, replies: Replies) -> GpuState:
    values = _values(replies)
    fields = {name: value for name, value in values.items() if name in _FIELDS} | dict(_derived(values))
    fields["failed_reads"] = {
        _FIELD_OF.get(name, name): f"NVML says: {text}"
        for name, (outcome, text) in replies.items()
        if isinstance(outcome, int) and outcome not in _UNSUPPORTED
    }
    counters = host.counters(
        values.get("uuid", device), counts(**{name: values.get(name) for name in _COUNTERS})
    )
    return GpuState(device, _trouble(replies, host), counters=counters, **fields)


def _derived(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    _, rows, pending, failed = values.get("remapped") or (None,) * 4
    pendings = [pending, values.get("retirement_pending"), values.get("repair_pending")]
    yield "serial", values.get("serial") or values.get("uuid", "")
    yield "remapped_rows", rows
    yield "remap_pending", None if pendings == [None] * 3 else any(pendings)
    yield "remap_failed", bool(failed or values.get("unrepairable"))
    if "recovery" in values:
        yield "recovery", dict(enumerate(_RECOVERY)).get(values["recovery"], "Reboot")
    if "slowdowns" in values:
        yield "slowdowns", tuple(name for bit, name in _SLOWDOWNS.items() if values["slowdowns"] & bit)
    if "links" in values:
        yield "nvlinks", len(values["links"])
    state, error = values.get("fabric") or (0, "")
    mask = values.get("fabric_health", 0)
    faults = [_FABRIC_STATES.get(state), error and f"its fabric status is: {error}"]
    faults += [text for shift, text in _FABRIC_HEALTH.items() if mask >> shift & 3 == 1]
    yield "fabric", next(filter(None, faults), "") if state else None


def _withheld(host: LocalHost, card: Path) -> bool:
    """A container or a job sees every card in sysfs, but can open only its own."""
    if (card / "driver").resolve().name != "nvidia":
        return False
    minor = re.search(
        r"Device Minor:\s*(\d+)", read(host.root / "proc/driver/nvidia/gpus" / card.name / "information")
    )
    return not minor or not os.access(host.root / f"dev/nvidia{minor[1]}", os.R_OK)


def _fabric_manager(host: LocalHost) -> bool | None:
    devices = listing(host.root / "sys/bus/pci/devices")
    if not any(read(each / "class") == "0x068000" and read(each / "vendor") == "0x10de" for each in devices):
        return None
    names = {read(each / "comm") for each in listing(host.root / "proc") if each.name.isdecimal()}
    # In a container, which sees no kernel threads, it would be out of sight too.
    return "nv-fabricmanage" in names if "kthreadd" in names else None
