"""The check of RDMA ports: state, rate, flaps and error counters."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from clusterctl.checks.engine import Collected, HostCheck, Judgement, Unread, differences, usual
from clusterctl.checks.host import LocalHost
from clusterctl.checks.policy import Policy
from clusterctl.checks.ports import RdmaPort, named_by, read_ports
from clusterctl.model.health import Component, DeviceCheck, HostFinding, Repair, Severity
from clusterctl.model.units import plural
from clusterctl.topology.settings import nccl_settings
from clusterctl.topology.sysfs import leading_number, read

_CABLE = "reseat the cable at both ends; if it stays, replace the cable or its optics"
# From NVSentinel's NIC monitor. The counter: its severity, and the threshold with its period in seconds.
_COUNTERS: dict[str, tuple[Severity, str | None, float]] = {
    "local_link_integrity_errors": ("error", None, 1),
    "excessive_buffer_overrun_errors": ("error", None, 1),
    "symbol_error": ("error", "symbol_errors_per_hour", 3600),
    "link_error_recovery": ("warning", "link_recoveries_per_minute", 60),
    "port_rcv_errors": ("warning", "receive_errors_per_second", 1),
    "port_xmit_discards": ("warning", "discards_per_second", 1),
    "local_ack_timeout_err": ("warning", "ack_timeouts_per_second", 1),
    "roce_slow_restart": ("warning", "slow_restarts_per_second", 1),
    "rnr_nak_retry_err": ("warning", None, 1),  # a slow receiver causes it too
}
_CEILINGS = {"link_downed": 255, "link_error_recovery": 255, "symbol_error": 65535}


@dataclass(frozen=True, slots=True)
class RdmaPorts:
    ports: tuple[RdmaPort, ...]
    unread: Mapping[str, str] = field(default_factory=dict)  # why, by device
    driver: str = ""


def collect(host: LocalHost) -> RdmaPorts | None:
    setting = nccl_settings(host.env, host.root).get("NCCL_IB_HCA")
    ports = []
    for port in read_ports(host.root):
        folder = host.root / "sys/class/infiniband" / port.device / "ports" / str(port.number)
        # Asking a port that the firmware owns fills the kernel log, so idle ports are left alone.
        values = {"was_active": 1, **dict(_counters(folder))} if port.active else {}
        counters = host.counters(port.name, values)
        needed = "it was active at an earlier reading" if "was_active" in counters.before else port.needed
        needed = "NCCL_IB_HCA names it" if setting and named_by(setting.value, port) else needed
        ports.append(replace(port, counters=counters, needed=needed))
    if any(host.root.glob("dev/davinci[0-9]*")):
        from clusterctl.checks.vendors.ascend import collect_ports

        ports += [
            replace(each, counters=host.counters(each.name, each.counters.now))
            for each in collect_ports(host)
        ]
    unread = {port.label: "sysfs does not give its state" for port in ports if not port.state}
    driver = read(host.root / "sys/module/mlx5_core/version")
    return RdmaPorts(tuple(port for port in ports if port.state), unread, driver) if ports else None


def _counters(folder: Path) -> Iterator[tuple[str, int]]:
    for name in ("link_downed", *_COUNTERS):
        if (text := read(folder / "counters" / name) or read(folder / "hw_counters" / name)).isdecimal():
            yield name, int(text)


def _judge(found: RdmaPorts, policy: Policy, collected: Collected) -> Iterator[Judgement]:
    for device, why in found.unread.items():
        yield Unread("port-state", f"{device}: {why}", device, "warning" if found.ports else "unknown")
    for port in found.ports:
        yield from _flaps(port, policy)
        if port.active:
            yield from _errors(port, policy)
        if port.active and (link := port.pcie) and not port.virtual:
            yield DeviceCheck("pcie", port.label)
            if link.width < link.max_width or link.speed < link.max_speed:
                now, best = f"{link.speed:g} GT/s x{link.width}", f"{link.max_speed:g} GT/s x{link.max_width}"
                message = f"its PCIe link runs at {now}, and both ends can do {best}"
                yield HostFinding(
                    "pcie", "error", message, port.label, "inspect", "reboot; then reseat the card"
                )


def _flaps(port: RdmaPort, policy: Policy) -> Iterator[Judgement]:
    if (count := port.counters.growth("link_downed")) > policy["link_flaps"]:
        message = f"its link went down {plural(count, 'time')} since the last reading"
        yield HostFinding("port-flaps", "error", message, port.label, "inspect", _CABLE)
    elif (port.flaps_in_a_day or 0) > policy["link_flaps_per_day"]:
        message = f"its link went down {port.flaps_in_a_day} times in a day"
        yield HostFinding("port-flaps", "error", message, port.label, "inspect", _CABLE)
    elif "link_downed" in port.counters.now or port.flaps_in_a_day is not None:
        yield DeviceCheck("port-flaps", port.label)
    elif port.active:
        yield Unread("port-flaps", "no counter is given", port.label, "ok")


def _errors(port: RdmaPort, policy: Policy) -> Iterator[Judgement]:
    counters = port.counters
    given = counters.now.keys() & _COUNTERS
    yield (
        DeviceCheck("port-errors", port.label)
        if given
        else Unread("port-errors", "no counter is given", port.label, "ok")
    )
    for name, (severity, threshold, period_s) in _COUNTERS.items():
        if counters.rate(name, period_s) > (policy[threshold] if threshold else 0):
            message = f"{name} grew by {counters.growth(name)} since the last reading"
            action: Repair = "inspect" if severity == "error" else "watch"
            yield HostFinding(
                "port-errors", severity, message, port.label, action, _CABLE * (severity == "error")
            )
    for name in (name for name, ceiling in _CEILINGS.items() if counters.now.get(name) == ceiling):
        why = f"{name} of {port.label} is stuck at its highest value; clear it with `perfquery -R`"
        yield Unread("port-flaps" if name == "link_downed" else "port-errors", why, port.label, "ok")
    if port.complaint:
        yield HostFinding("port-errors", "warning", port.complaint, port.label, "inspect", _CABLE)


def _compare(hosts: Mapping[str, RdmaPorts], policy: Policy) -> Iterator[tuple[str, Judgement]]:
    """A port is judged by the same port of like hosts and, where that does not tell, by its siblings."""
    twins: dict[tuple[str, str], dict[str, RdmaPort]] = defaultdict(dict)
    for host, found in hosts.items():
        for port in found.ports:
            twins[port.name, port.model][host] = port
    rates = {
        key: usual(map(_gbps, ports.values())) if len(ports) > 1 else None for key, ports in twins.items()
    }
    for host, found in hosts.items():
        for port, siblings in _with_siblings(found.ports):
            elsewhere = rates[port.name, port.model]
            yield from ((host, each) for each in _state(port, siblings, elsewhere))
            yield from ((host, each) for each in _rate(port, siblings, elsewhere))
    yield from _cards(hosts)


def _gbps(port: RdmaPort) -> float:
    """0 for a port that is down, and 1 for one that is up and gives no rate."""
    return (leading_number(port.rate) or 1) if port.active else 0


def _with_siblings(ports: Sequence[RdmaPort]) -> Iterator[tuple[RdmaPort, list[RdmaPort]]]:
    """Siblings, the port itself among them, are on the same kind of card and the same kind of network."""
    real = [port for port in ports if not port.virtual or port.active]
    on_card = Counter(port.card for port in real if port.card and not port.virtual)
    kinds = defaultdict(list)
    for port in real:
        kinds[port.model, port.link_layer.lower(), on_card[port.card] > 1].append(port)
    return ((port, siblings) for siblings in kinds.values() for port in siblings)


def _full_set(count: int) -> bool:
    """A host has 2, 4, 8 or 16 rails. A port beyond those serves something else, or nothing."""
    return count > 1 and count.bit_count() == 1


def _state(port: RdmaPort, siblings: Sequence[RdmaPort], elsewhere: float | None) -> Iterator[Judgement]:
    yield DeviceCheck("port-state", port.label)
    if port.active:
        return
    severity: Severity | None = "error"
    fix = _CABLE
    if "linkup" in port.state.lower() and port.link_layer.lower() != "ethernet":
        why, fix = "it has a link but no address", "see that a subnet manager runs, and knows this port"
    elif port.needed or elsewhere:
        why = port.needed or "it is active on like hosts"
    else:
        severity = _by_siblings(port, siblings) if elsewhere is None else None
        why = f"{sum(each.active for each in siblings)} of the {len(siblings)} ports of its kind are active"
    if severity:
        yield HostFinding(
            "port-state", severity, f"the port is {port.state}, and {why}", port.label, "inspect", fix
        )
    else:
        yield f"{port.label} is down, and taken as unused"


def _by_siblings(port: RdmaPort, siblings: Sequence[RdmaPort]) -> Severity | None:
    """How sure it is that a port should be up. Second ports and Ethernet ports are often left empty."""
    up, total = sum(each.active for each in siblings), len(siblings)
    cards = len({each.card or each.device for each in siblings})
    infiniband, one_a_card = port.link_layer.lower() != "ethernet", cards == total
    if not up:
        if infiniband:
            return "error" if cards > 1 else "warning"
        return "warning" if cards >= 4 else None
    if one_a_card and up * 2 == total >= 8:
        return "error"
    if _full_set(up) and (up * 2 > total or not one_a_card):
        return None
    if up * 2 > total:
        return "error" if infiniband or one_a_card or total >= 8 else "warning"
    return "warning" if one_a_card and (infiniband or total >= 4) else None


def _rate(port: RdmaPort, siblings: Sequence[RdmaPort], elsewhere: float | None) -> Iterator[Judgement]:
    if not port.active or not port.rate:
        return
    yield DeviceCheck("port-rate", port.label)
    rates = [_gbps(each) for each in siblings if each.active]
    normal = elsewhere or max(rates)
    if _gbps(port) < normal:
        sure = elsewhere or (usual(rates) == normal and not _full_set(rates.count(normal)))
        message = f"it runs at {port.rate}, and like ports at {normal:g} Gb/sec"
        yield HostFinding("port-rate", "error" if sure else "warning", message, port.label, "inspect", _CABLE)


def _cards(hosts: Mapping[str, RdmaPorts]) -> Iterator[tuple[str, Judgement]]:
    by_model: dict[str, dict[str, list[RdmaPort]]] = defaultdict(lambda: defaultdict(list))
    for host, found in hosts.items():
        for port in (port for port in found.ports if port.model and not port.virtual):
            by_model[port.model][host].append(port)
    for model, alike in by_model.items():
        firmware = {
            host: " and ".join(sorted({each.firmware for each in own})) for host, own in alike.items()
        }
        yield from differences(f"the firmware of {model}", firmware)
        normal = usual(map(len, alike.values())) or max(map(len, alike.values()))
        for host in (host for host, own in alike.items() if len(own) < normal and not hosts[host].unread):
            message = f"it has {plural(len(alike[host]), f'{model} port')}, and like hosts have {normal}"
            severity: Severity = "error" if len(alike[host]) * 2 > normal else "warning"
            yield host, HostFinding("port-state", severity, message, None, "reboot")


def _components(found: RdmaPorts) -> Iterator[Component]:
    for port in (port for port in found.ports if not port.virtual or port.active):
        rate = (f"{_gbps(port):g} Gb/s" if port.rate else "up") if port.active else "down"
        model = f"{port.model} {port.link_layer}".strip()
        driver = found.driver if port.device.startswith("mlx5") else ""
        yield Component("nic", port.label, model, rate, port.card, driver, port.firmware)


_NAMES = ("port-state", "port-rate", "port-flaps", "port-errors", "pcie", "versions")
CHECK = HostCheck(collect, _judge, _NAMES, _compare, _components)
