"""What `health`, `inventory` and `signoff` say of a host. Runs store these, and JSON shows them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

Severity = Literal["error", "warning"]
Repair = Literal["none", "watch", "reset", "reboot", "inspect", "replace"]  # from the least to the most
HealthStatus = Literal["ok", "warning", "failed", "unknown"]


@dataclass(frozen=True, slots=True)
class HostFinding:
    check: str
    severity: Severity
    message: str
    device: str | None = None  # a bus id, or a NIC's, NPU's or disk's name; None for the whole host
    action: Repair = "none"  # the least repair that works
    fix: str = ""  # what to do, in words


@dataclass(frozen=True, slots=True)
class DeviceCheck:
    """How one check came out on one device."""

    check: str
    device: str | None
    status: Literal["ok", "warning", "failed", "unread", "muted"] = "ok"


@dataclass(frozen=True, slots=True)
class HostHealth:
    host: str
    status: HealthStatus
    findings: tuple[HostFinding, ...] = ()  # errors first
    unread: tuple[str, ...] = ()  # names of checks
    why_unread: Mapping[str, str] = field(default_factory=dict)
    checked: tuple[DeviceCheck, ...] = ()
    notes: tuple[str, ...] = ()  # changed thresholds, muted checks, faults that are over


@dataclass(frozen=True, slots=True)
class Component:
    kind: Literal["system", "cpu", "memory", "accelerator", "nic", "disk"]
    device: str = ""
    model: str = ""
    size: str = ""  # cores, bytes or a link's rate, with the unit
    serial: str = ""
    driver: str = ""
    firmware: str = ""

    def text(self, count: int = 1) -> str:
        """Such as "8 x NVIDIA H100 (80 GiB)"."""
        name = f"{self.model} ({self.size})" if self.model and self.size else self.model
        name = name or f"{self.size} {self.kind}".strip()
        return f"{count} x {name}" if count > 1 else name


@dataclass(frozen=True, slots=True)
class HostInventory:
    host: str
    components: tuple[Component, ...] = ()
    why_unread: Mapping[str, str] = field(default_factory=dict)

    def counted(self) -> Counter[Component]:
        """How many it has of each, leaving aside their names and serial numbers."""
        return Counter(replace(each, device="", serial="") for each in self.components)


@dataclass(frozen=True, slots=True)
class Evidence:
    """What one step showed of one host."""

    step: str
    status: Literal["pass", "fail", "not judged", "not run"]
    text: str


@dataclass(frozen=True, slots=True)
class HostSignoff:
    host: str
    verdict: Literal["pass", "fail", "incomplete"]
    evidence: tuple[Evidence, ...] = ()
