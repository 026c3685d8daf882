"""The one way in which a host is checked: collect plain data on it, then judge that with pure functions."""

from __future__ import annotations

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from clusterctl.checks.host import LocalHost, Unreadable
from clusterctl.checks.policy import Policy
from clusterctl.model import paths
from clusterctl.model.health import (
    Component,
    DeviceCheck,
    HealthStatus,
    HostFinding,
    HostHealth,
    Repair,
    Severity,
)
from clusterctl.model.hosts import fold
from clusterctl.model.plugins import PluginTable

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet
    from clusterctl.fleet.links import Answers

T = TypeVar("T")
V = TypeVar("V", bound=Hashable)

_GRACE_S = 2.0  # after the deadline, for a check to say which of its programs did not answer
_STATUSES: tuple[HealthStatus, ...] = ("ok", "warning", "unknown", "failed")

_ADVICE: dict[Repair, str] = {
    "none": "the host needs no repair",
    "watch": "no repair yet; check again later",
    "reset": "stop its jobs, and reset the device",
    "reboot": "stop its jobs, and reboot the host",
    "inspect": "have someone look at the hardware",
    "replace": "replace the part",
}

Collected = Mapping[str, Any]  # what each check read on one host, by the check's name


@dataclass(frozen=True, slots=True)
class Unread:
    check: str
    why: str
    device: str | None = None
    at_best: HealthStatus = "unknown"  # the host's status; `ok` where the hardware has no such reading


# A DeviceCheck says that the check was made, and a string is a note.
Judgement = HostFinding | DeviceCheck | Unread | str


@dataclass(frozen=True, slots=True)
class HostCheck(Generic[T]):
    """`collect` runs on the host, and returns None if the host has nothing of the kind."""

    collect: Callable[[LocalHost], T | None]
    judge: Callable[[T, Policy, Collected], Iterable[Judgement]]
    names: tuple[str, ...] = ()  # the `check` of its findings, where that is not its own name
    compare: Callable[[Mapping[str, T], Policy], Iterable[tuple[str, Judgement]]] | None = None  # by host
    components: Callable[[T], Iterable[Component]] | None = None


CHECKS = PluginTable[HostCheck[Any]](
    "clusterctl.checks",
    {
        "setup": "clusterctl.checks.setup_rules:CHECK",
        "accelerators": "clusterctl.checks.accelerators:CHECK",
        "rdma": "clusterctl.checks.rdma:CHECK",
        "kernel-log": "clusterctl.checks.kernel:CHECK",
        "system": "clusterctl.checks.system:CHECK",
    },
)


def collect(names: Sequence[str], host: LocalHost, remember: bool = False) -> Collected:
    """All at once, each in a thread that is left behind if the kernel holds it past the deadline."""
    late = f"it did not finish in {host.deadline_s:g} s"
    collected: dict[str, Any] = {name: HostFinding(name, "error", late, action="inspect") for name in names}

    def read(name: str) -> None:
        try:
            if name not in CHECKS:
                raise Unreadable("the package that adds this check is not installed on the host")
            collected[name] = CHECKS[name].collect(host)
        except Unreadable as why:
            collected[name] = Unread(name, str(why))
        except Exception as error:  # one check's failure must not hide what the others find
            collected[name] = Unread(name, f"{type(error).__name__}: {error}")

    threads = [threading.Thread(target=read, args=(name,), daemon=True) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(host.left_s + _GRACE_S)
    try:
        if remember:
            host.remember()
    except OSError as error:
        collected["counters"] = Unread("counters", f"this reading was not saved: {error}", at_best="warning")
    return {name: data for name, data in collected.items() if data is not None}


def collect_here(
    names: Sequence[str], env: Mapping[str, str] | None, deadline_s: float, remember: bool = False
) -> Collected:
    """Without `env`, this is an agent, and looks at what its ranks would get."""
    if env is None:
        from clusterctl.fleet.agent.environment import user_environ

        env = user_environ()
    return collect(names, LocalHost(env, deadline_s, history=paths.host_dir() / "counters.json"), remember)


def collect_from(
    fleet: Fleet,
    hosts: Iterable[str],
    names: Sequence[str],
    deadline_s: float,
    remember: bool = False,
    cancel: threading.Event | None = None,
) -> Answers[Collected]:
    limit_s = deadline_s + _GRACE_S * len(names) + 30
    return fleet.each(
        collect_here, hosts, names, None, deadline_s, remember, timeout_s=limit_s, cancel=cancel
    )


def judge(
    hosts: Mapping[str, Collected], policy: Policy, more: Iterable[tuple[str, Judgement]] = ()
) -> tuple[HostHealth, ...]:
    said: dict[str, list[Judgement]] = defaultdict(list, {host: [] for host in hosts})
    read: dict[str, dict[str, Any]] = defaultdict(dict)
    for host, collected in hosts.items():
        for name, data in collected.items():
            if isinstance(data, HostFinding):
                said[host] += [data, Unread(name, data.message)]
            elif isinstance(data, Unread):
                said[host].append(data)
            else:
                read[name][host] = data
                said[host] += CHECKS[name].judge(data, policy, collected)
                said[host] += [] if CHECKS[name].names else [DeviceCheck(name, None)]
    for name, by_host in read.items():
        if compare := CHECKS[name].compare:
            more = [*more, *compare(by_host, policy)]
    for host, judgement in more:
        said[host].append(judgement)
    return tuple(_conclude(host, judgements, policy) for host, judgements in said.items())


def _conclude(host: str, judgements: Sequence[Judgement], policy: Policy) -> HostHealth:
    notes = [each for each in judgements if isinstance(each, str)]
    findings, unread = [], []
    checked: dict[tuple[str, str | None], DeviceCheck] = {}
    for each in sorted((each for each in judgements if not isinstance(each, str)), key=weight):
        result = each if isinstance(each, DeviceCheck) else DeviceCheck(each.check, each.device)
        if policy.muted(each.check, each.device):
            result = replace(result, status="muted")
            notes += [f"muted: {describe(each)}"] if isinstance(each, HostFinding) else []
        elif isinstance(each, Unread):
            result = replace(result, status="unread")
            unread.append(each)
        elif isinstance(each, HostFinding):
            result = replace(result, status="failed" if each.severity == "error" else "warning")
            findings.append(each)
        checked[each.check, each.device] = result
    statuses: list[HealthStatus] = ["ok", *(each.at_best for each in unread)]
    statuses += ["failed" if each.severity == "error" else "warning" for each in findings]
    why = _reasons(unread)
    return HostHealth(
        host,
        max(statuses, key=_STATUSES.index),
        tuple(sorted(dict.fromkeys(findings), key=lambda each: -weight(each))),
        tuple(why),
        why,
        tuple(checked.values()),
        tuple(dict.fromkeys((*policy.changes(), *notes))),
    )


def weight(judgement: Judgement) -> int:
    if isinstance(judgement, HostFinding):
        return (20 if judgement.severity == "error" else 10) + get_args(Repair).index(judgement.action)
    return int(isinstance(judgement, Unread))


def _reasons(unread: Sequence[Unread]) -> dict[str, str]:
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for each in unread:
        reasons[each.check][each.why] = None
    return {name: "; ".join(texts) for name, texts in reasons.items()}


def describe(finding: HostFinding) -> str:
    return f"{finding.device}: {finding.message}" if finding.device else finding.message


def advice(finding: HostFinding) -> str:
    return finding.fix or _ADVICE[finding.action]


def fold_names(names: Iterable[str]) -> str:
    """A saved file stands for its host, and a path must not be read as a range."""
    names = list(names)
    return fold(names) if all(re.fullmatch(r"[\w.-]+", name) for name in names) else ", ".join(names)


def usual(values: Iterable[V]) -> V | None:
    """The value that more than half have."""
    counts = Counter(values)
    return next((value for value, count in counts.items() if count * 2 > counts.total()), None)


def differences(
    what: str,
    values: Mapping[str, str],
    check: str = "versions",
    severity: Severity = "warning",
    fix: str = "install the same on all",
) -> Iterator[tuple[str, HostFinding]]:
    """A finding for each host whose value is not the commonest."""
    for commonest, _ in Counter(values.values()).most_common(1):
        others = fold_names(host for host, value in values.items() if value == commonest)
        for host in (host for host, value in values.items() if value != commonest):
            message = f"{what} is {values[host]} here, and {commonest} on {others}"
            yield host, HostFinding(check, severity, message, None, "inspect", fix)
