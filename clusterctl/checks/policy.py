"""The thresholds, and what a site has changed or muted."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterctl.model.errors import InputError, suggest
from clusterctl.model.text import read_text
from clusterctl.topology.element import normal_busid

SITE_FILE = "/etc/clusterctl/health.yaml"
DEADLINE_S = 20.0

# The sources are DCGM's health watches, NVSentinel's NIC monitor, Azure's node health checks, gpud,
# ROCm's CVS and Ascend's MindCluster.
THRESHOLDS = {
    "ecc_corrected": 20_000_000,  # Azure
    "ecc_corrected_per_hour": 10_000,  # ours; Azure's limit for SRAM, taken as a rate
    "remapped_rows": 512,  # DCGM
    "retired_pages": 62,  # DCGM fails at 63
    "temperature_c": 100,  # ours, for a card that gives no limit
    "slowdown_s": 1,  # ours
    "pcie_replays_per_minute": 31,  # DCGM, for generation 5 x16
    "pcie_recoveries": 100,  # CVS
    "nvlink_crc_per_second": 100,  # DCGM
    "link_flaps": 0,  # NVSentinel
    "link_flaps_per_day": 4,  # MindCluster isolates at 5
    "symbol_errors_per_hour": 120,  # NVSentinel, like the next five
    "link_recoveries_per_minute": 5,
    "receive_errors_per_second": 10,
    "ack_timeouts_per_second": 1,
    "discards_per_second": 100,
    "slow_restarts_per_second": 10,
    "kernel_log_hours": 72,  # gpud
    "memory_percent": 5,  # Azure
}


@dataclass(frozen=True, slots=True)
class Mute:
    check: str
    device: str | None = None  # None: on every device

    @classmethod
    def parse(cls, text: str) -> "Mute":
        check, _, device = text.partition(":")
        return cls(check.strip(), device.strip() or None)


@dataclass(frozen=True, slots=True)
class Policy:
    thresholds: Mapping[str, float] = field(default_factory=dict)  # only those that were changed
    mutes: tuple[Mute, ...] = ()
    deadline_s: float = DEADLINE_S

    def __getitem__(self, name: str) -> float:
        return self.thresholds.get(name, THRESHOLDS[name])

    def muted(self, check: str, device: str | None) -> bool:
        here = normal_busid(device or "")
        return any(each.check == check and normal_busid(each.device or here) == here for each in self.mutes)

    def changes(self) -> Iterator[str]:
        for name, value in self.thresholds.items():
            yield f"the threshold {name} is set to {value:.12g} (default {THRESHOLDS[name]})"
        for each in self.mutes:
            yield f"the check {each.check} is muted" + (f" on {each.device}" if each.device else "")


def site_policy(
    thresholds: Mapping[str, Any] | None = None, mute: Sequence[str] = (), deadline_s: float | None = None
) -> Policy:
    """The site's file, and these changes on top of it."""
    named = os.environ.get("CLUSTERCTL_HEALTH_CONFIG")
    path = Path(named or SITE_FILE)
    site = _read(path) if named or path.exists() else {}
    if deadline_s is not None and not 0 < deadline_s <= 3600:
        raise InputError("the deadline must be more than 0 s and at most 1 h")
    return Policy(
        _checked(site.get("thresholds") or {}, str(path)) | _checked(thresholds or {}, None),
        tuple(Mute.parse(str(each)) for each in dict.fromkeys((*(site.get("mute") or ()), *mute))),
        deadline_s or DEADLINE_S,
    )


def _read(path: Path) -> dict[str, Any]:
    import yaml

    try:
        site = yaml.load(read_text(path, "health settings file", 1 << 20), yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise InputError(f"this is not YAML: {' '.join(str(error).split())}", where=str(path)) from None
    kinds = {"thresholds": dict, "mute": list}
    if not (
        isinstance(site, dict)
        and all(key in kinds and isinstance(value or kinds[key](), kinds[key]) for key, value in site.items())
        and all(isinstance(each, str) for each in site.get("mute", ()))
    ):
        hint = "write `thresholds: {NAME: NUMBER}` and `mute: [CHECK, CHECK:DEVICE]`"
        raise InputError(
            "only a mapping `thresholds` and a list `mute` can be set", where=str(path), hint=hint
        )
    return site


def _checked(thresholds: Mapping[str, Any], where: str | None) -> dict[str, float]:
    checked = {}
    for name, value in thresholds.items():
        if name not in THRESHOLDS:
            raise InputError(f"there is no threshold '{name}'", where=where, hint=suggest(name, THRESHOLDS))
        try:
            checked[name] = float(value)
        except (TypeError, ValueError):
            checked[name] = math.nan
        if not 0 <= checked[name] < math.inf:
            raise InputError(f"the threshold {name} must be a number, 0 or more, not '{value}'", where=where)
    return checked
