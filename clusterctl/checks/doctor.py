"""Find what would spoil a run, on a fleet or on this host alone."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from clusterctl.checks.rules import Finding, judge
from clusterctl.checks.survey import Survey, survey, survey_in_agent
from clusterctl.model.paths import short_hostname

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet


@dataclass(frozen=True, slots=True)
class Examination:
    surveys: Mapping[str, Survey]
    findings: tuple[Finding, ...]  # errors first; like ones of several hosts are one

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)


def examine_here() -> Examination:
    """Without Ray, and with this process's own limits and environment, so it suits a playbook's step."""
    return conclude({short_hostname(): survey(os.environ)})


def examine(fleet: Fleet, selector: str | None) -> Examination:
    from clusterctl.fleet.names import choose_hosts

    attached = choose_hosts(fleet, selector, skip_unreachable=True)
    fix = "see `clusterctl nodes`; on the host, `clusterctl join` brings it back"
    findings = [Finding("unreachable", "error", why, fix, (host,)) for host, why in attached.left_out.items()]
    surveys = {}
    for host, answer in fleet.call(survey_in_agent, {host.name: () for host in attached.hosts}).items():
        if isinstance(answer, Survey):
            surveys[host] = answer
        else:
            fix = answer.hint or "run `clusterctl doctor --local` there"
            findings.append(Finding("unexamined", "error", f"not examined: {answer.message}", fix, (host,)))
    for host, users in fleet.gpu_users([host for host, each in surveys.items() if each.gpus]).items():
        message = f"other processes are on its GPUs: {', '.join(users)}"
        findings.append(Finding("gpus-busy", "warning", message, "wait for them to end", (host,)))
    return conclude(surveys, findings)


def conclude(surveys: Mapping[str, Survey], more: Iterable[Finding] = ()) -> Examination:
    hosts_of: dict[Finding, tuple[str, ...]] = {}
    for finding in (*more, *judge(surveys)):
        alike = replace(finding, hosts=())
        hosts_of[alike] = hosts_of.get(alike, ()) + finding.hosts
    merged = [replace(finding, hosts=hosts) for finding, hosts in hosts_of.items()]
    return Examination(surveys, tuple(sorted(merged, key=lambda finding: finding.severity != "error")))
