"""What `clusterctl nodes` does: list the hosts, drain, resume, label and forget them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from clusterctl.fleet import network
from clusterctl.fleet.cluster import members
from clusterctl.fleet.cluster.connection import shared_state
from clusterctl.fleet.cluster.members import Member
from clusterctl.fleet.names import match
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.head import Head
from clusterctl.model.errors import InputError, UnreachableError, suggest
from clusterctl.playbook.hosts import parse_hosts

State = Literal["alive", "unreachable", "dead", "left"]


@dataclass(frozen=True, slots=True)
class Census:
    address: str
    hosts: tuple[tuple[Member, State], ...]
    authenticated: bool

    @property
    def ready(self) -> int:
        """How many hosts could take work now."""
        return sum(
            state == "alive" and not (each.controller_only or each.drain) for each, state in self.hosts
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "address": self.address,
            "nodes": [_to_json(each) | {"state": state} for each, state in self.hosts],
        }


@dataclass(frozen=True, slots=True)
class Changed:
    """The hosts that a command named, as they are now."""

    changed: tuple[Member, ...]
    unchanged: tuple[Member, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "nodes": [
                _to_json(each) | {"changed": each in self.changed} for each in self.changed + self.unchanged
            ]
        }


def census(address: str | None, *, at_least: int = 0, wait_s: float = 0) -> Census:
    """Tries again for `wait_s`, while there is no cluster or it has fewer ready hosts than `at_least`."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            found = _census(address)
            if found.ready >= at_least or time.monotonic() >= deadline:
                return found
        except UnreachableError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.5)


def drain(address: str | None, hosts: str, reason: str) -> Changed:
    if not 0 < len(reason.strip()) <= members.REASON_LIMIT:
        raise InputError(f"give a reason of 1 to {members.REASON_LIMIT} characters", where="--reason")
    with shared_state(address) as head:
        chosen = select(members.read(head), hosts)
        for each in chosen:
            members.drain(head, each.name, reason)
        return _changed(head, chosen)


def resume(address: str | None, hosts: str) -> Changed:
    with shared_state(address) as head:
        chosen = select(members.read(head), hosts)
        for each in chosen:
            members.resume(head, each.name)
        return _changed(head, chosen)


def label(address: str | None, hosts: str, texts: Sequence[str]) -> Changed:
    labels = members.parse_labels(texts, removing=True)
    with shared_state(address) as head:
        chosen = select(members.read(head), hosts)
        members.label(head, (each.name for each in chosen), labels)
        return _changed(head, chosen)


def forget(address: str | None, hosts: str) -> None:
    with shared_state(address) as head:
        chosen = select(members.read(head), hosts)
        states = _states(chosen)
        if alive := next((each.name for each in chosen if states[each.name] == "alive"), None):
            raise InputError(f"{alive} is not dead", where="--forget", hint="run `clusterctl down` on it")
        for each in chosen:
            members.forget(head, each)


def select(known: Mapping[str, Member], hosts: str) -> list[Member]:
    """Drained hosts are matched too, and a host that has left only by its name."""
    selector = parse_hosts(hosts)
    listed = {name: each for name, each in known.items() if selector.names or not each.left}
    names = match(selector, listed, drained=True)
    if unknown := next((name for name in names if name not in known), None):
        raise InputError(f"the cluster has no host '{unknown}'", hint=suggest(unknown, known))
    return [known[name] for name in names]


def ssh_names(hosts: str, *, joined: bool) -> list[str]:
    """Names stay as typed, for ssh. Only hosts that have `joined` can be chosen by label or `all`."""
    selector = parse_hosts(hosts)
    if selector.names and not any(each.labels for each in (selector, *selector.without.values())):
        return match(selector, {})
    if not joined:
        raise InputError("up needs hosts by name, range or hostfile", hint="write it like 'gpu[01-16]'")
    with shared_state(None) as head:
        return [each.name for each in select(members.read(head), hosts)]


def _changed(head: Head, before: list[Member]) -> Changed:
    now = members.read(head)
    changed = tuple(now[each.name] for each in before if each != now[each.name])
    return Changed(changed, tuple(each for each in before if each == now[each.name]))


def _census(address: str | None) -> Census:
    with shared_state(address) as head:
        hosts = list(members.read(head).values())
        authenticated = client.has_token()
    return Census(head.address, tuple(zip(hosts, _states(hosts).values(), strict=True)), authenticated)


def _states(hosts: Sequence[Member]) -> dict[str, State]:
    """The head takes minutes to give up on a silent host, so each is dialled too."""
    silent = network.dial_all({each.name: (each.ip, each.port) for each in hosts if each.alive})

    def state(member: Member) -> State:
        if not member.alive:
            return "left" if member.left else "dead"
        return "unreachable" if member.name in silent else "alive"

    return {each.name: state(each) for each in hosts}


def _to_json(member: Member) -> dict[str, Any]:
    keys = ("name", "ip", "labels", "head", "controller_only", "drained")
    found = {key: getattr(member, key) for key in keys}
    if record := member.drain:
        at = datetime.fromtimestamp(record.at, UTC).isoformat(timespec="seconds")
        found |= {"drained_by": record.by, "drained_at": at, "drain_source": record.source}
    return found
