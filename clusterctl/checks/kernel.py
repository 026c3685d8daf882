"""The check of the kernel log: which of its events still count, and which only follow from another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from clusterctl.checks import kernel_lines as table
from clusterctl.checks.engine import Collected, HostCheck, Judgement, Unread
from clusterctl.checks.gpu import Accelerators
from clusterctl.checks.kernel_log import MAX_EVENTS, KernelEvent, KernelLog, collect
from clusterctl.checks.policy import Policy
from clusterctl.model.health import DeviceCheck, HostFinding, Repair

_SETTLED_S = 60  # by then the driver has decided whether a GPU needs a reset
_NVLINK_XIDS = (74, *table.NVLINK_5)


def _judge(log: KernelLog | str, policy: Policy, collected: Collected) -> Iterator[Judgement]:
    if isinstance(log, str):
        yield Unread("kernel-log", log, at_best="warning")
        return
    yield DeviceCheck("kernel-log", None)
    if log.overflow:
        yield Unread("kernel-log", f"it holds over {MAX_EVENTS} kinds of event, and the rest were left out")
    found = collected.get("accelerators")
    gpus = found.gpus if isinstance(found, Accelerators) else ()
    if isinstance(found, Accelerators) and found.vendor != "ascend":
        yield from (DeviceCheck("xid" if found.vendor == "nvidia" else "amdgpu", gpu.device) for gpu in gpus)
    recovered = {gpu.device for gpu in gpus if gpu.recovery == "None" and not gpu.trouble}
    events = [replace(event, ended_by=_ended_by(event, recovered, policy)) for event in log.events]
    few = policy["link_flaps_per_day"]
    events = [event for event in events if event.meaning != table.LINK_DOWN or event.count > few]
    current = [event for event in events if not event.ended_by]
    causes = [each for each in current if each.check == "xid" and _is_cause(each)]
    followers = [event for event in current if _follows(event, causes)]
    for (check, device), own in _by_device([each for each in current if not _follows(each, causes)]).items():
        yield _finding(check, device, own)
    for (_, device), own in _by_device(followers).items():
        yield f"{device}: {_name(own[0])} only follows from the fault of {causes[0].device}"
    for (check, device), own in _by_device([event for event in events if event.ended_by]).items():
        text = f"{_finding(check, device, own).message}; that was before the last {own[0].ended_by}"
        if check in ("amdgpu", "mlx5") and own[0].ended_by == "reset":  # the driver had to do it, unasked
            yield HostFinding(check, "warning", f"{text}, which worked", device, "watch")
        elif own[0].meaning.action != "none":
            yield f"{device}: {text}" if device else text


def _ended_by(event: KernelEvent, recovered: set[str], policy: Policy) -> str:
    if event.ended_by or event.age_s is None:
        return event.ended_by
    needs_reset = event.meaning.action == "reset" or event.check == "driver"
    if needs_reset and event.device in recovered and event.age_s > _SETTLED_S:
        return "reset, as the driver asks for none now"
    lasts = event.meaning.severity == "error" and event.meaning.action in ("reboot", "replace")
    if event.age_s > policy["kernel_log_hours"] * 3600 and not lasts:
        return f"{policy['kernel_log_hours']:g} hours"
    return ""


def _is_cause(event: KernelEvent) -> bool:
    return event.meaning.severity == "error" and event.code not in (table.RECOVERY_ACTION, *_NVLINK_XIDS)


def _follows(event: KernelEvent, causes: Sequence[KernelEvent]) -> bool:
    """When a GPU falls off the bus, its NVLinks' far ends report it, and every GPU asks for a reboot."""
    if not causes or any(cause.device == event.device for cause in causes):
        return False
    if event.check == "xid" and event.code in (table.RECOVERY_ACTION, 45):
        return any(cause.meaning.action == "reboot" for cause in causes) or event.code == 45
    on_a_link = event.code in _NVLINK_XIDS if event.check == "xid" else event.code not in table.SXIDS
    return event.code is not None and on_a_link and any(cause.code == table.OFF_THE_BUS for cause in causes)


def _by_device(events: Sequence[KernelEvent]) -> dict[tuple[str, str | None], list[KernelEvent]]:
    """Each device's events, the gravest first."""
    groups = defaultdict(list)
    for event in sorted(events, key=_gravity, reverse=True):
        groups[event.check, event.device].append(event)
    return groups


def _gravity(event: KernelEvent) -> tuple[bool, int]:
    return event.meaning.severity == "error", get_args(Repair).index(event.meaning.action)


def _name(event: KernelEvent) -> str:
    name = event.meaning.text if event.code is None else f"{event.check[:-2].upper()}id {event.code}"
    return f"{name} ({event.count} times)" if event.count > 1 else name


def _finding(check: str, device: str | None, events: Sequence[KernelEvent]) -> HostFinding:
    first, *others = sorted(events, key=lambda event: event.code == table.RECOVERY_ACTION and len(events) > 1)
    message = _name(first) + ("" if first.code is None else f": {first.meaning.text}")
    if others:
        message += "; also " + ", ".join(map(_name, others[:5])) + ", and more" * (len(others) > 5)
    severity, action = events[0].meaning.severity, events[0].meaning.action
    if first.boots > 2 and severity == "error" and action in ("reset", "reboot"):
        message, action = f"{message}; it came back after {first.boots - 1} reboots", "inspect"
    return HostFinding(check, severity, message, device, action)


CHECK = HostCheck(collect, _judge, ("xid", "sxid", *(each.check for each in table.FAMILIES)))
