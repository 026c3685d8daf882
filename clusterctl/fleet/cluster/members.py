"""The cluster's hosts, with the drains and labels that the head keeps for them by name."""

from __future__ import annotations

import dataclasses
import json
import re
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clusterctl.fleet.ray.head import Head
from clusterctl.model import paths
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import fold, natural_order

# Labels of our own on a node.
CODE_LABEL = "clusterctl.io/code"
ROLE_LABEL = "clusterctl.io/role"
AUTOMATIC_SHARE = 0.25
REASON_LIMIT = 500
_RESERVED_PREFIXES = ("clusterctl.io/", "ray.io/")
_FORGOTTEN = b"clusterctl-forgotten"
_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"((?:[a-z0-9.-]{{1,253}}/)?{_WORD})=({_WORD})?")


@dataclass(frozen=True, slots=True)
class Drain:
    reason: str
    by: str  # USER@HOST
    at: float  # Unix time
    source: str | None = None  # the command that decided, such as "health"; None: a person did


@dataclass(frozen=True, slots=True)
class Member:
    name: str  # the short hostname
    ip: str
    node_id: str
    labels: Mapping[str, str] = field(default_factory=dict)
    alive: bool = True
    head: bool = False
    controller_only: bool = False
    left: bool = False  # stopped in good order, as by `down`, or dead and forgotten
    port: int = 0  # the raylet's
    code: str | None = None  # the digest of the clusterctl that it joined with
    drain: Drain | None = None

    @property
    def drained(self) -> str | None:
        """The reason."""
        return self.drain.reason if self.drain else None


def latest(nodes: Iterable[Any], forgotten: Container[str] = ()) -> dict[str, Member]:
    """Each host's live node, or else its last one. `nodes` is oldest first.

    Should two live hosts share a short name, the later goes by its address.
    """
    found: dict[str, Member] = {}
    for node in nodes:
        name = node.node_manager_hostname.partition(".")[0]
        alive = node.state == node.ALIVE and node.node_id.hex() not in forgotten
        if (earlier := found.get(name)) and earlier.alive:
            if not alive:
                continue
            if earlier.ip != node.node_manager_address:
                name = node.node_manager_address
        labels = dict(node.labels)
        stopped = not alive and node.death_info.reason == node.death_info.EXPECTED_TERMINATION
        found[name] = Member(
            name=name,
            ip=node.node_manager_address,
            node_id=node.node_id.hex(),
            labels={key: labels[key] for key in sorted(labels) if not key.startswith(_RESERVED_PREFIXES)},
            alive=alive,
            head=node.is_head_node,
            controller_only=labels.get(ROLE_LABEL) == "controller",
            left=stopped or node.node_id.hex() in forgotten,
            port=node.node_manager_port,
            code=labels.get(CODE_LABEL),
        )
    return dict(sorted(found.items(), key=lambda item: natural_order(item[0])))


def read(head: Head, nodes: list[Any] | None = None) -> dict[str, Member]:
    """`latest`, with each host's drain and labels, and without those that left before the head started."""
    nodes = nodes or head.nodes()
    started_ms = max((node.start_time_ms for node in nodes if node.is_head_node), default=0)
    old = {node.node_id.hex() for node in nodes if 0 < node.end_time_ms < started_ms}
    hosts = latest(nodes, head.items("", space=_FORGOTTEN))
    found = {name: each for name, each in hosts.items() if not (each.left and each.node_id in old)}
    for key, value in head.items("host/").items():
        _, kind, name, label = key.split("/", 3)
        if name in found and kind == "drain":
            found[name] = dataclasses.replace(found[name], drain=Drain(**json.loads(value)))
        elif name in found and kind == "label":
            labels = {**found[name].labels, label: json.loads(value)}
            kept = {each: labels[each] for each in sorted(labels) if labels[each]}
            found[name] = dataclasses.replace(found[name], labels=kept)
    return found


def workers(hosts: Mapping[str, Member]) -> dict[str, Member]:
    return {name: each for name, each in hosts.items() if not (each.left or each.controller_only)}


def forget(head: Head, member: Member) -> None:
    head.put(member.node_id, b"", space=_FORGOTTEN)


def parse_labels(texts: Sequence[str], *, removing: bool = False) -> dict[str, str]:
    """With `removing`, KEY= is accepted, and gives an empty value."""
    labels: dict[str, str] = {}
    where = None if removing else "--label"
    for text in texts:
        if not (match := _LABEL.fullmatch(text)) or not (match[2] or removing):
            hint = "write KEY=VALUE, each up to 63 letters and digits, with - _ or . inside"
            raise InputError(f"'{text}' is not a label", where=where, hint=hint)
        if text.startswith(_RESERVED_PREFIXES):
            raise InputError(f"'{match[1]}' has a reserved prefix", where=where)
        if labels.setdefault(match[1], match[2] or "") != (match[2] or ""):
            raise InputError(f"'{match[1]}' is given two values", where=where)
    return labels


def label(head: Head, names: Iterable[str], labels: Mapping[str, str]) -> None:
    """These outrank the labels that a host joins with. An empty value removes the label."""
    for name in names:
        for key, value in labels.items():
            head.put(f"host/label/{name}/{key}", json.dumps(value).encode())


def drain(head: Head, name: str, reason: str, source: str | None = None) -> bool:
    """A person's drain replaces any other, and an automatic one replaces none. Returns whether it is new."""
    record = Drain(" ".join(reason.split())[:REASON_LIMIT], user_at_host(), time.time(), source)
    return head.put(_drain_key(name), json.dumps(dataclasses.asdict(record)).encode(), replace=not source)


def resume(head: Head, name: str) -> None:
    head.delete(_drain_key(name))


@dataclass(frozen=True, slots=True)
class AutomaticDrains:
    drained: tuple[str, ...]
    already: tuple[str, ...]  # left as they were, whoever drained them
    refused: tuple[str, ...]  # over the limit
    limit: int

    @property
    def lines(self) -> list[str]:
        why = (
            f"Automatic drains are limited to {self.limit} in this cluster. "
            "Check the cause, then use `clusterctl nodes drain`."
        )
        lines = [f"Drained {fold(self.drained)}."] if self.drained else []
        lines += [f"Already drained: {fold(self.already)}."] if self.already else []
        return lines + ([f"Did not drain {fold(self.refused)}. {why}"] if self.refused else [])


def drain_automatically(head: Head, reasons: Mapping[str, str], source: str) -> AutomaticDrains:
    """Drain hosts in the order given, until automatic drains hold AUTOMATIC_SHARE of the cluster.

    A cluster of two or three hosts may lose one, and a cluster of one never does.
    """
    hosts = workers(read(head))
    limit = max(int(len(hosts) * AUTOMATIC_SHARE), int(len(hosts) > 1))

    def count() -> int:
        drains = head.items("host/drain/")
        return sum(bool(json.loads(drains.get(_drain_key(name), "{}")).get("source")) for name in hosts)

    drained, already, refused = [], [], []
    for name, reason in reasons.items():
        if head.get(_drain_key(name)):
            already.append(name)
        elif name not in hosts or count() >= limit:
            refused.append(name)
        elif not drain(head, name, reason, source):  # another command drained it at the same moment
            already.append(name)
        elif count() > limit:  # or took the last place
            resume_automatically(head, [name], source)
            refused.append(name)
        else:
            drained.append(name)
    return AutomaticDrains(tuple(drained), tuple(already), tuple(refused), limit)


def resume_automatically(head: Head, names: Iterable[str], source: str) -> list[str]:
    """Resume only the hosts that `source` drained, and return them."""
    ours = [name for name in names if json.loads(head.get(_drain_key(name)) or "{}").get("source") == source]
    for name in ours:
        resume(head, name)
    return ours


def user_at_host() -> str:
    return f"{paths.user_name()}@{paths.short_hostname()}"


def _drain_key(name: str) -> str:
    return f"host/drain/{name}/"
