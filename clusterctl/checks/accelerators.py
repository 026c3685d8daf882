"""The check of GPUs and NPUs. One set of rules judges every vendor's."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from clusterctl.checks.engine import Collected, HostCheck, Judgement, Unread, differences, usual
from clusterctl.checks.gpu import Accelerators, GpuState, Trouble
from clusterctl.checks.host import LocalHost
from clusterctl.checks.policy import Policy
from clusterctl.model.health import Component, DeviceCheck, HostFinding, Repair, Severity
from clusterctl.model.units import plural
from clusterctl.topology.accelerators import find_cards
from clusterctl.topology.sysfs import Sysfs

Faults = Iterator[tuple[Severity, Repair, str]]

_TROUBLE: dict[Trouble, tuple[str, Repair]] = {
    "lost": ("gpu-lost", "reboot"),
    "needs-reset": ("recovery", "reset"),
    "no-answer": ("driver", "reset"),
    "no-driver": ("driver", "reboot"),
}
_ALARMS: dict[str, tuple[Severity, Repair]] = {
    "warning": ("warning", "watch"),
    "alarm": ("error", "reset"),
    "critical": ("error", "reboot"),
    "unknown": ("error", "reboot"),
}
_FIXES = {
    ("slowdown", "inspect"): "check the power supplies, their cables and the cooling",
    ("temperature", "inspect"): "check the fans, the air flow and the heat sink",
    ("pcie", "inspect"): "reboot; if it stays, reseat the card and its riser",
    ("fabric", "inspect"): "see `systemctl status nvidia-fabricmanager`; start it, then reset the GPUs",
}


def collect(host: LocalHost) -> Accelerators | None:
    from clusterctl.checks.vendors import nvidia

    vendor, cards = find_cards(Sysfs(host.root).pci_devices())
    if vendor == "ascend":
        from clusterctl.checks.vendors import ascend

        return ascend.collect(host, cards)
    if vendor in ("amd", "hygon"):
        from clusterctl.checks.vendors import amd

        return amd.collect(host, vendor, cards)
    return nvidia.collect(host, cards) if cards or nvidia.may_be_present(host) else None


def _recovery(gpu: GpuState, policy: Policy) -> Faults:
    if gpu.recovery and (asked := gpu.recovery.lower()) != "none":
        action: Repair = "reboot" if "reboot" in asked else "inspect" if "imex" in asked else "reset"
        yield "error", action, f"the driver asks for this recovery: {gpu.recovery}"


def _alarm(gpu: GpuState, policy: Policy) -> Faults:
    if gpu.alarm in _ALARMS:
        detail = f" ({gpu.alarm_detail})" if gpu.alarm_detail else ""
        yield *_ALARMS[gpu.alarm], f"npu-smi gives its health as {gpu.alarm.capitalize()}{detail}"


def _remapping(gpu: GpuState, policy: Policy) -> Faults:
    if gpu.remap_failed:
        yield "error", "replace", "faulty memory could not be remapped or retired"
    elif (gpu.remapped_rows or 0) > policy["remapped_rows"]:
        yield "error", "replace", f"{gpu.remapped_rows:.0f} rows were remapped after uncorrectable errors"
    elif (gpu.retired_pages or 0) > policy["retired_pages"]:
        yield "error", "replace", f"{gpu.retired_pages:.0f} memory pages are retired"
    elif gpu.remap_pending:
        yield "error", "reset", "faulty memory stays in use until a reset remaps or retires it"


def _ecc(gpu: GpuState, policy: Policy) -> Faults:
    counters = gpu.counters
    if gpu.sram_worn:
        yield "error", "replace", "its uncorrectable SRAM errors have passed the vendor's limit"
    if count := int(gpu.ecc_uncorrected or 0):
        text = plural(count, "uncorrectable ECC error")
        # AMD's driver resets the GPU by itself, and the count stays.
        if "ecc_uncorrected" in counters.before and not counters.growth("ecc_uncorrected"):
            yield "warning", "watch", f"{text} since the driver was loaded, and none since the last reading"
        else:
            yield "error", "reset", f"{text} since the driver was loaded"
    if (deferred := counters.now.get("ecc_deferred", 0) - counters.before.get("ecc_deferred", 0)) > 0:
        yield "warning", "watch", f"{plural(deferred, 'deferred ECC error')} in memory that was not yet read"
    if counters.rate("ecc_corrected", 3600) > policy["ecc_corrected_per_hour"]:
        count = counters.growth("ecc_corrected")
        yield "warning", "watch", f"{count} corrected ECC errors since the last reading"
    elif not counters.before and counters.now.get("ecc_corrected", 0) > policy["ecc_corrected"]:
        yield "warning", "watch", f"{counters.now['ecc_corrected']} corrected ECC errors"


def _slowdown(gpu: GpuState, policy: Policy) -> Faults:
    reasons = [each for each in gpu.slowdowns or () if each != "hardware"] or list(gpu.slowdowns or ())
    if set(gpu.slowdowns or ()) - {"software thermal"}:
        yield "error", "inspect", f"its clocks are slowed down now: {', '.join(reasons)} slowdown"
        return
    if reasons:
        yield "warning", "watch", "the driver has lowered its clocks to keep it cool"
    for name, cause in (("thermal_ns", "heat"), ("brake_ns", "the power brake")):
        if (seconds := gpu.counters.growth(name) / 1e9) > policy["slowdown_s"]:
            yield "error", "inspect", f"{cause} slowed it down for {seconds:.0f} s since the last reading"


def _temperature(gpu: GpuState, policy: Policy) -> Faults:
    sensors = (
        ("it", gpu.temperature_c, gpu.temperature_limit_c),
        ("its memory", gpu.memory_temperature_c, gpu.memory_temperature_limit_c),
    )
    for what, now, limit in sensors:
        if limit and limit > 50 and now and now >= limit:  # a lower limit is a margin, not a temperature
            yield "error", "inspect", f"{what} is at {now:g} C, and its limit is {limit:g} C"
        elif now and now > policy["temperature_c"] and (not limit or "temperature_c" in policy.thresholds):
            yield "warning", "inspect", f"{what} is at {now:g} C"
    if (margin := gpu.temperature_margin_c or 0) < 0 and (gpu.temperature_c or 0) > 70:
        yield "error", "inspect", f"it is at {gpu.temperature_c:g} C, which is {-margin:g} C over its limit"


def _pcie(gpu: GpuState, policy: Policy) -> Faults:
    now, best = gpu.pcie_generation, gpu.pcie_max_generation
    if now and best and now < best and (gpu.busy_percent or 0) >= 50:  # an idle link slows down to save power
        yield "warning", "inspect", f"its PCIe link runs at generation {now:g} of {best:g} under load"
    if gpu.counters.rate("pcie_replays", 60) > policy["pcie_replays_per_minute"]:
        yield "warning", "watch", f"{gpu.counters.growth('pcie_replays')} PCIe replays since the last reading"
    for name, what in (("pcie_recoveries", "recoveries"), ("pcie_naks", "NAKs")):
        if (count := gpu.counters.growth(name)) > policy["pcie_recoveries"]:
            yield "warning", "watch", f"{count} PCIe {what} since the last reading"


def _nvlink(gpu: GpuState, policy: Policy) -> Faults:
    if count := gpu.counters.growth("nvlink_recoveries"):
        yield "error", "reset", f"{plural(count, 'NVLink recovery error')} since the last reading"
    if count := gpu.counters.growth("nvlink_replays"):
        yield "warning", "watch", f"{plural(count, 'NVLink replay')} since the last reading"
    if gpu.counters.rate("nvlink_crc", 1) > policy["nvlink_crc_per_second"]:
        count = gpu.counters.growth("nvlink_crc")
        yield "error", "reset", f"{count} NVLink CRC errors since the last reading"


def _xgmi(gpu: GpuState, policy: Policy) -> Faults:
    if gpu.xgmi_error:
        yield "error", "reset", "it reports errors on its XGMI links"


def _fabric(gpu: GpuState, policy: Policy) -> Faults:
    if gpu.fabric:
        yield "error", "inspect", gpu.fabric


_ALL = ("nvidia", "amd", "hygon", "ascend")
# The check, its rule, the field without which it cannot be made, and the vendors whose cards should give it.
_RULES: tuple[tuple[str, Callable[[GpuState, Policy], Faults], str, tuple[str, ...]], ...] = (
    ("recovery", _recovery, "recovery", ("nvidia",)),
    ("npu-health", _alarm, "alarm", ("ascend",)),
    ("row-remap", _remapping, "remap_pending", ("nvidia", "amd", "hygon")),
    ("ecc", _ecc, "ecc_uncorrected", _ALL),
    ("slowdown", _slowdown, "slowdowns", ("nvidia",)),
    ("temperature", _temperature, "temperature_c", _ALL),
    ("pcie", _pcie, "pcie_width", _ALL),
    ("nvlink", _nvlink, "nvlinks", ("nvidia",)),
    ("xgmi", _xgmi, "xgmi_error", ()),
    ("fabric", _fabric, "fabric", ()),
)


def _judge(found: Accelerators, policy: Policy, collected: Collected) -> Iterator[Judgement]:
    if found.trouble:
        yield from _troubled(found.trouble, None)
    else:
        yield DeviceCheck("driver", None)
    if found.trouble and not found.gpus:
        yield Unread("accelerators", found.trouble[1])
    elif (attached := found.attached or 0) > len(found.gpus) or not found.gpus:
        why = f"only {len(found.gpus)} of the {attached} are shown"
        yield Unread(
            "accelerators", why, at_best="unknown" if not found.gpus else "ok" if found.picked else "warning"
        )
    if found.fabric_manager is False and not any(gpu.fabric == "" for gpu in found.gpus):
        message = "this host has NVSwitches, and the fabric manager is not running"
        yield HostFinding("fabric", "error", message, None, "inspect", _FIXES["fabric", "inspect"])
    for gpu in found.gpus:
        yield from (
            _troubled(gpu.trouble, gpu.device) if gpu.trouble else [DeviceCheck("gpu-lost", gpu.device)]
        )
        yield from _judge_gpu(gpu, found.vendor, policy)


def _troubled(trouble: tuple[Trouble, str], device: str | None) -> Iterator[Judgement]:
    kind, text = trouble
    if kind in _TROUBLE:
        check, action = _TROUBLE[kind]
        yield HostFinding(check, "error", text, device, action if device else "reboot")
    else:
        yield Unread(
            "accelerators",
            f"{device}: {text}" if device else text,
            device,
            "warning" if kind == "withheld" and device else "unknown",
        )


def _judge_gpu(gpu: GpuState, vendor: str, policy: Policy) -> Iterator[Judgement]:
    nothing_read = all(getattr(gpu, needs) is None for _, _, needs, _ in _RULES)
    for check, rule, needs, vendors in _RULES:
        for severity, action, message in rule(gpu, policy):
            yield HostFinding(check, severity, message, gpu.device, action, _FIXES.get((check, action), ""))
        if needs in gpu.failed_reads:
            yield Unread(check, f"{gpu.device}: {gpu.failed_reads[needs]}", gpu.device)
        elif getattr(gpu, needs) is not None:
            yield DeviceCheck(check, gpu.device)
        elif vendor in vendors and gpu.trouble:
            yield Unread(check, f"{gpu.device} could not be asked", gpu.device, "ok")
        elif vendor in vendors:
            yield Unread(check, "no value is given", gpu.device, "unknown" if nothing_read else "ok")


def _compare(hosts: Mapping[str, Accelerators], policy: Policy) -> Iterator[tuple[str, Judgement]]:
    """Like hosts are those with the same model."""
    groups: dict[tuple[str, str], dict[str, Accelerators]] = defaultdict(dict)
    for host, found in hosts.items():
        groups[found.vendor, max(gpu.model for gpu in found.gpus) if found.gpus else ""][host] = found
    for (_, model), alike in groups.items():
        for group in [alike] if model else [{host: found} for host, found in alike.items()]:
            yield from _counts(group)
            yield from _versions(group)
            yield from _links(group, "pcie", "pcie_width")
            yield from _links(group, "nvlink", "nvlinks")


def _counts(hosts: Mapping[str, Accelerators]) -> Iterator[tuple[str, Judgement]]:
    counts = {host: max(found.attached or 0, len(found.gpus)) for host, found in hosts.items()}
    most = usual(counts.values()) or max(counts.values())
    example = next(host for host in counts if counts[host] == most)
    for host, count in counts.items():
        if count < most:
            # With half as many or fewer, it is more likely another kind of host.
            severity: Severity = "error" if count * 2 > most else "warning"
            message = f"it has {plural(count, 'accelerator')}, and like hosts such as {example} have {most}"
            action: Repair = "reboot" if severity == "error" else "inspect"
            yield host, HostFinding("gpu-missing", severity, message, None, action)
        elif count in (7, 15) and len(hosts) == 1:
            message = f"it has {count} accelerators; hosts are built with {count + 1}, so one may be lost"
            yield host, HostFinding("gpu-missing", "warning", message, None, "inspect")
        elif len(hosts) > 1:
            yield host, DeviceCheck("gpu-missing", None)


def _versions(hosts: Mapping[str, Accelerators]) -> Iterator[tuple[str, Judgement]]:
    drivers = {host: found.driver for host, found in hosts.items() if found.driver}
    firmware = {
        host: " and ".join(sorted({gpu.firmware for gpu in found.gpus} - {""}))
        for host, found in hosts.items()
    }
    for what, values in (("the driver", drivers), ("the GPUs' firmware", firmware)):
        yield from differences(what, {host: value for host, value in values.items() if value})


def _links(hosts: Mapping[str, Accelerators], check: str, name: str) -> Iterator[tuple[str, Judgement]]:
    """A link can be narrow by design. The same slot of like hosts tells, or else the host's other cards."""
    read = [
        (host, gpu, int(value))
        for host, found in hosts.items()
        for gpu in found.gpus
        if (value := getattr(gpu, name)) is not None and not gpu.trouble
        if not (gpu.partitioned and check == "nvlink")
    ]
    slots, cards = defaultdict(list), defaultdict(list)
    for host, gpu, value in read:
        slots[gpu.device].append(value)
        cards[host, gpu.model].append(value)
    in_slot = {slot: usual(values) if len(values) > 1 else None for slot, values in slots.items()}
    overall, best = usual(value for _, _, value in read), max((value for _, _, value in read), default=0)
    for host, gpu, value in read:
        own = usual(cards[host, gpu.model])
        normal = in_slot[gpu.device] or max(own or 0, overall or 0 if len(hosts) > 1 else 0)
        if value < normal and check == "nvlink":
            message = f"{value} of its NVLinks are up, and {normal} on like GPUs"
            yield host, HostFinding(check, "error", message, gpu.device, "reset")
        elif check == "pcie" and (value < normal or _suspect(gpu, value, best, in_slot[gpu.device])):
            others = (
                f"x{normal} on like cards" if value < normal else f"can be x{gpu.pcie_max_width or best:g}"
            )
            severity: Severity = "error" if value < normal else "warning"
            message = f"its PCIe link is x{value}, and {others}"
            yield host, HostFinding(check, severity, message, gpu.device, "inspect", _FIXES[check, "inspect"])


def _suspect(gpu: GpuState, width: int, best: int, in_slot: int | None) -> bool:
    """Where no majority tells: a like card is wider, or the link has a quarter of its lanes or fewer."""
    widest = gpu.pcie_max_width or best
    return in_slot is None and (width < min(best, widest) or width * 4 <= widest)


def _components(found: Accelerators) -> Iterator[Component]:
    for gpu in found.gpus:
        size = f"{gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else ""
        model = gpu.model or f"unread {found.vendor} card"
        yield Component("accelerator", gpu.device, model, size, gpu.serial, found.driver, gpu.firmware)


_NAMES = ("driver", "gpu-lost", "gpu-missing", "versions", *(rule[0] for rule in _RULES))
CHECK = HostCheck(collect, _judge, _NAMES, _compare, _components)
