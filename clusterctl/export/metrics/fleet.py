"""Metrics of hosts, their health and topologies, and what a diagnosis made of them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import lru_cache
from typing import get_args

from clusterctl.export.metrics.families import BYTES_PER_GB, Sheet
from clusterctl.export.metrics.labels import hosts_label
from clusterctl.export.metrics.results import measured_with
from clusterctl.export.names import slowest_by_round
from clusterctl.model.errors import InputError
from clusterctl.model.health import HealthStatus, HostHealth
from clusterctl.model.records import Diagnosis, HostRecord, MemberRecord, RunRecord
from clusterctl.store import HostTopology, Latest


def add_hosts(sheet: Sheet, hosts: Iterable[Latest[HostRecord]]) -> None:
    for each in hosts:
        host = each.value
        labels = {name: host.versions.get(name, "") for name in ("driver", "kernel", "glibc")}
        labels.update(host=host.name, accelerator=host.accelerator or "none")
        sheet.set("host_info", labels, 1)
        sheet.set("host_timestamp_seconds", labels, each.at)


def add_members(sheet: Sheet, members: Iterable[Latest[MemberRecord]]) -> None:
    for member in (each.value for each in members):
        sheet.set("host_up", {"host": member.name}, member.up)
        sheet.set("host_drained", {"host": member.name}, member.drained is not None)


def add_health(sheet: Sheet, readings: Iterable[Latest[HostHealth]]) -> None:
    for each in readings:
        health, host = each.value, {"host": each.value.host}
        sheet.choose("health_status", host, health.status, get_args(HealthStatus))
        sheet.set("health_timestamp_seconds", host, each.at)
        for check in health.checked:
            sheet.set("health_check", {**asdict(check), **host, "device": check.device or ""}, 1)
        for finding in health.findings:
            sheet.set("health_finding", {**asdict(finding), **host, "device": finding.device or ""}, 1)


def add_topologies(sheet: Sheet, topologies: Iterable[Latest[HostTopology]]) -> None:
    for each in topologies:
        labels = {"host": each.value.host, "fingerprint": each.value.fingerprint}
        sheet.set("topology_info", labels, 1)
        findings = _findings(each.value.xml)
        for severity in ("error", "warning"):
            total = sum(found == severity for found, _ in findings)
            sheet.set("topology_lint_findings", {**labels, "severity": severity}, total)
        for (severity, rule), count in Counter(findings).items():
            sheet.set("topology_lint_rule_findings", {**labels, "severity": severity, "rule": rule}, count)


@lru_cache(maxsize=256)
def _findings(xml: str) -> tuple[tuple[str, str], ...]:
    """(severity, rule) of each. A run stores one XML for each fingerprint, so like hosts cost one lint."""
    from clusterctl import topology

    try:
        return tuple((each.severity, each.rule) for each in topology.lint_machine(topology.from_xml(xml)))
    except InputError:
        return (("error", "unreadable"),)


def add_diagnosis(sheet: Sheet, run: RunRecord, diagnosis: Diagnosis, at: float) -> None:
    """`run` has its steps, from which the pairs' figures get their tool and device."""
    labels = {"playbook": run.name}
    sheet.set("diagnosis_timestamp_seconds", labels, at)
    sheet.set("diagnosis_undecided_hosts", labels, len(diagnosis.undecided))
    for fault in diagnosis.cabling:
        parts = ", ".join(fault.parts)
        sheet.set(
            "fabric_fault", {**labels, "rule": fault.rule, "severity": fault.severity, "parts": parts}, 1
        )
    for confirmed in (True, False):
        suspects = [each for each in diagnosis.suspects if each.confirmed == confirmed]
        judged = {**labels, "confirmed": str(confirmed).lower()}
        sheet.set("diagnosis_suspects", judged, len(suspects))
        for each in suspects:
            named = {"kind": each.kind, "hosts": hosts_label(each.hosts), "part": each.device or ""}
            sheet.set("diagnosis_suspect_slowdown_ratio", {**judged, **named}, each.slowdown)
    results = (step.result for step in run.steps if step.result and not step.result.withheld)
    labels |= next(map(measured_with, results), dict.fromkeys(("collective", "tool", "device"), "unknown"))
    unexplained = set(map(frozenset, diagnosis.unexplained))
    for (host, peer), rounds in slowest_by_round(diagnosis).items():
        pair, busbw = {**labels, "host": host, "peer": peer}, rounds[-1].busbw
        sheet.set("diagnosis_pair_unexplained", pair, {host, peer} in unexplained)
        sheet.set("diagnosis_pair_failed", pair, busbw is None)
        sheet.set("diagnosis_pair_bus_bandwidth_bytes_per_second", pair, busbw, BYTES_PER_GB)
