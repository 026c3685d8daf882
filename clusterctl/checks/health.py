"""`health`: the hardware checks of a fleet or of this host, and what to say of them."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from clusterctl.checks import engine
from clusterctl.checks.policy import Policy, site_policy
from clusterctl.checks.system import absent_parts
from clusterctl.model.errors import InputError, suggest
from clusterctl.model.health import HostFinding, HostHealth
from clusterctl.model.paths import short_hostname

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

_MOST_REASONS = 10


def hardware_checks() -> list[str]:
    return [name for name in engine.CHECKS if name != "setup"]


def check_mutes(policy: Policy) -> Policy:
    """A misspelt name would mute nothing, and the result would say that it did."""
    if policy.mutes:
        names = {each for name in hardware_checks() for each in (name, *engine.CHECKS[name].names)}
        for mute in (mute for mute in policy.mutes if mute.check not in names):
            raise InputError(f"there is no check '{mute.check}' to mute", hint=suggest(mute.check, names))
    return policy


def check_here(policy: Policy | None = None, remember: bool = False) -> tuple[HostHealth, ...]:
    """With `remember`, the next reading counts errors from this one."""
    policy = policy or site_policy()
    collected = engine.collect_here(hardware_checks(), os.environ, policy.deadline_s, remember)
    return engine.judge({short_hostname(): collected}, policy)


def check_hosts(
    fleet: Fleet,
    hosts: Sequence[str],
    policy: Policy | None = None,
    remember: bool = False,
    cancel: threading.Event | None = None,
) -> tuple[HostHealth, ...]:
    policy = policy or site_policy()
    answers = engine.collect_from(fleet, hosts, hardware_checks(), policy.deadline_s, remember, cancel)
    silent = unanswered({host: error.message for host, error in answers.errors.items()})
    judged = engine.judge(answers.values, policy, absent_parts(answers.values))
    found = {each.host: each for each in (*judged, *silent)}
    return tuple(found[host] for host in hosts)


def unanswered(reasons: Mapping[str, str]) -> tuple[HostHealth, ...]:
    unread = {
        host: {name: engine.Unread(name, why) for name in hardware_checks()} for host, why in reasons.items()
    }
    return engine.judge(unread, Policy())


def is_bad(health: HostHealth) -> bool:
    return health.status in ("failed", "unknown")


def reason(health: HostHealth) -> str:
    """Its gravest finding in one line, or else what was not read."""
    if health.findings and health.status != "unknown":
        first = health.findings[0]
        more = f" (and {len(health.findings) - 1} more)" if health.findings[1:] else ""
        return f"{engine.describe(first)} [{first.check}: {first.action}]{more}"
    return "; ".join(
        f"not read: {', '.join(names)} ({why})" for why, names in unread_by_reason(health).items()
    )


def unread_by_reason(health: HostHealth) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, why in health.why_unread.items():
        names[why].append(name)
    return names


def folded_findings(hosts: Iterable[HostHealth]) -> dict[HostFinding, list[str]]:
    """Each with its hosts, errors first. What is said alike of several devices is said once."""
    folded = defaultdict(list)
    for health in hosts:
        devices = defaultdict(list)
        for finding in health.findings:
            devices[replace(finding, device=None)].append(finding.device or "")
        for finding, names in devices.items():
            folded[replace(finding, device=", ".join(filter(None, names)) or None)].append(health.host)
    return dict(sorted(folded.items(), key=lambda item: item[0].severity != "error"))


def bad_hosts(hosts: Iterable[HostHealth]) -> list[str]:
    """A line for each set of hosts that are bad for the same reason."""
    alike = defaultdict(list)
    for health in filter(is_bad, hosts):
        alike[health.status, reason(health)].append(health.host)
    lines = [f"{engine.fold_names(names)} {status}: {why}" for (status, why), names in alike.items()]
    rest = [host for names in list(alike.values())[_MOST_REASONS:] for host in names]
    return lines[:_MOST_REASONS] + [f"for other reasons: {engine.fold_names(rest)}"] * bool(rest)
