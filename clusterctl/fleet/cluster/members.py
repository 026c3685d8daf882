"""The cluster's hosts, as the head knows them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from clusterctl.fleet.ray.client import REQUEST_TIMEOUT_S
from clusterctl.model.hosts import natural_order

_FORGOTTEN = b"clusterctl-forgotten"  # a namespace of the head's key-value store
# Labels of our own on a node.
CODE_LABEL = "clusterctl.io/code"
ROLE_LABEL = "clusterctl.io/role"
RESERVED_PREFIXES = ("clusterctl.io/", "ray.io/")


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


def latest(nodes: Iterable[Any], forgotten: Container[bytes] = ()) -> dict[str, Member]:
    """Each host's live node, or else its last one. `nodes` is oldest first.

    Should two live hosts share a short name, the later goes by its address.
    """
    found: dict[str, Member] = {}
    for node in nodes:
        name = node.node_manager_hostname.partition(".")[0]
        alive = node.state == node.ALIVE
        if (earlier := found.get(name)) and earlier.alive:
            if not alive:
                continue
            if earlier.ip != node.node_manager_address:
                name = node.node_manager_address
        labels = dict(node.labels)
        found[name] = Member(
            name=name,
            ip=node.node_manager_address,
            node_id=node.node_id.hex(),
            labels={key: labels[key] for key in sorted(labels) if not key.startswith(RESERVED_PREFIXES)},
            alive=alive,
            head=node.is_head_node,
            controller_only=labels.get(ROLE_LABEL) == "controller",
            left=not alive
            and (
                node.death_info.reason == node.death_info.EXPECTED_TERMINATION
                or node.node_id.hex().encode() in forgotten
            ),
            port=node.node_manager_port,
            code=labels.get(CODE_LABEL),
        )
    return dict(sorted(found.items(), key=lambda item: natural_order(item[0])))


def read(client: Any, nodes: list[Any]) -> dict[str, Member]:
    """`latest`, once the head has said which dead nodes it was told to forget."""
    if all(node.state == node.ALIVE for node in nodes):
        return latest(nodes)
    return latest(nodes, client.internal_kv_keys(b"", _FORGOTTEN, timeout=REQUEST_TIMEOUT_S))


def forget(client: Any, member: Member) -> None:
    client.internal_kv_put(member.node_id.encode(), b"", True, _FORGOTTEN, timeout=REQUEST_TIMEOUT_S)
