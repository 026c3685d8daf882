"""Find what would spoil a run, on a fleet or on this host alone."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from clusterctl.checks import engine
from clusterctl.checks.policy import DEADLINE_S, Mute, site_policy
from clusterctl.checks.setup import HostSetup
from clusterctl.model.health import HostFinding, Severity
from clusterctl.model.paths import short_hostname

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

_CHECKS = ("setup", "accelerators")
_SAID_BY_SETUP = (Mute("versions"), Mute("gpu-missing"))


@dataclass(frozen=True, slots=True)
class FoldedFinding:
    rule: str
    severity: Severity
    message: str
    fix: str
    hosts: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Examination:
    versions: Mapping[str, Mapping[str, str]]  # of each host that was read
    findings: tuple[FoldedFinding, ...]  # errors first

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def document(self) -> dict[str, Any]:
        return {"hosts": list(self.versions), "findings": self.findings, "versions": self.versions}


def examine_here() -> Examination:
    """Without Ray, and with this process's own limits and environment, so it suits a playbook's step."""
    return conclude({short_hostname(): engine.collect_here(_CHECKS, os.environ, DEADLINE_S)})


def examine(fleet: Fleet, selector: str | None) -> Examination:
    from clusterctl.fleet.names import choose_hosts

    attached = choose_hosts(fleet, selector, skip_unreachable=True)
    fix = "see `clusterctl nodes`; on the host, `clusterctl join` brings it back"
    more = [
        (host, HostFinding("unreachable", "error", why, fix=fix)) for host, why in attached.left_out.items()
    ]
    answers = engine.collect_from(fleet, [host.name for host in attached.hosts], _CHECKS, DEADLINE_S)
    for host, error in answers.errors.items():
        fix = error.hint or "run `clusterctl doctor --local` there"
        more.append((host, HostFinding("unexamined", "error", f"not examined: {error.message}", fix=fix)))
    for host, users in fleet.gpu_users([each for each in answers.values if fleet.machine(each).gpus]).items():
        message = f"other processes are on its GPUs: {', '.join(users)}"
        more.append((host, HostFinding("gpus-busy", "warning", message, fix="wait for them to end")))
    return conclude(answers.values, more)


def conclude(
    hosts: Mapping[str, engine.Collected], more: Iterable[tuple[str, HostFinding]] = ()
) -> Examination:
    policy = site_policy()
    alike: dict[tuple[str, Severity, str, str], list[str]] = defaultdict(list)
    for health in engine.judge(hosts, replace(policy, mutes=(*policy.mutes, *_SAID_BY_SETUP)), more):
        for each in health.findings:
            alike[each.check, each.severity, engine.describe(each), engine.advice(each)].append(health.host)
        if why := health.why_unread.get("setup"):
            alike["unexamined", "error", f"not examined: {why}", "remove that cause"].append(health.host)
        elif health.status == "unknown":
            message = (
                f"its accelerators were not read: {'; '.join(dict.fromkeys(health.why_unread.values()))}"
            )
            alike["unexamined", "warning", message, "see `clusterctl health`"].append(health.host)
    folded = [FoldedFinding(*finding, tuple(names)) for finding, names in alike.items()]
    setups = {host: collected.get("setup") for host, collected in hosts.items()}
    return Examination(
        {host: setup.versions for host, setup in setups.items() if isinstance(setup, HostSetup)},
        tuple(sorted(folded, key=lambda finding: finding.severity != "error")),
    )
