"""Choose a cluster, or start an embedded one, and make this process a driver of it."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.fleet import network
from clusterctl.fleet.cluster import credentials, members, membership, slurm
from clusterctl.fleet.cluster.members import Member
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.commands import NodeSpec
from clusterctl.fleet.ray.head import Head
from clusterctl.fleet.ray.node import describe_end, temporary_node
from clusterctl.model import paths
from clusterctl.model.errors import UnreachableError


@dataclass(frozen=True, slots=True)
class Cluster:
    embedded: bool
    address: str
    # Those that take work, in natural order: with the dead, without those that left or only control.
    members: Mapping[str, Member]
    shared: Head | None = None  # None when the cluster ends with this command
    local: Member | None = None  # this host


@contextlib.contextmanager
def connect(address: str | None, run_id: str = "") -> Iterator[Cluster]:
    chosen = choose_address(address)
    nodes = 0 if chosen else slurm.allocation()
    with _attached(chosen) if chosen else _in_slurm_job(nodes, run_id) if nodes else _embedded() as cluster:
        yield cluster


def choose_address(address: str | None) -> str | None:
    """The argument, else CLUSTERCTL_ADDRESS, else the cluster that this host has joined, else None."""
    if given := address or os.environ.get("CLUSTERCTL_ADDRESS"):
        return network.resolve(given)
    record = membership.load()
    if record and not record.running:  # running on this host alone would pass for the fleet's result
        again = "up" if record.head else f"join {record.address}"
        raise UnreachableError(
            f"this host's node of the cluster has stopped: {describe_end(Path(record.folder))}",
            where=record.address,
            hint=f"start it again with `clusterctl {again}`, or leave the cluster with `clusterctl down`",
        )
    return record.address if record else None


@contextlib.contextmanager
def shared_state(given: str | None) -> Iterator[Head]:
    """The head of the chosen cluster. Unlike `connect`, it needs no node on this host."""
    if not (address := choose_address(given)):
        raise UnreachableError(
            "this host has joined no cluster, so playbooks run on it alone",
            hint="start one with `clusterctl up`, or name one with --address",
        )
    token = credentials.find_token(address)
    network.check_listening(address)
    with credentials.client_keys(address, token) as keys:
        network.check_tls(address, keys)
        # Any bare ray.init() leaves a token of Ray's behind, and a head that asks for none refuses one.
        if not token and (rays := credentials.find_ray_token()) and not _is_open(address, keys):
            token = rays
        with client.loaded(token.word if token else None, keys):
            yield Head(address)


def _is_open(address: str, keys: network.Keys | None) -> bool:
    with client.loaded(None, keys), contextlib.suppress(UnreachableError):
        Head(address)
        return True
    return False


@contextlib.contextmanager
def _attached(address: str) -> Iterator[Cluster]:
    with shared_state(address) as head:
        head.check_versions()
        nodes = head.nodes()
        hosts, node = members.read(head, nodes), _local_node(nodes, address)
        with client.driver(address, node, code_path=[]):
            yield Cluster(False, address, members.workers(hosts), head, *members.latest([node]).values())


@contextlib.contextmanager
def _embedded() -> Iterator[Cluster]:
    token = secrets.token_hex(32)
    with temporary_node(token, NodeSpec("127.0.0.1", temporary=True)) as node:
        node.start_gcs()
        with client.loaded(token):
            address = node.await_gcs()
            nodes = node.start_raylet(address).nodes()
            with client.driver(address, nodes[0], code_path=[str(client.PACKAGE.parent)]):
                yield Cluster(True, address, members.latest(nodes))


@contextlib.contextmanager
def _in_slurm_job(count: int, run_id: str) -> Iterator[Cluster]:
    """The head's own raylet takes no work: this host may be a login node, or have only part of the job."""
    token = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        stack.callback(slurm.remove_idle_runtime_dir)
        step = stack.enter_context(contextlib.closing(slurm.SrunStep(count)))
        node = stack.enter_context(temporary_node(token, NodeSpec(step.head_ip(), temporary=True)))
        stack.callback(step.close)  # the nodes go before their head
        node.start_gcs()
        stack.enter_context(client.loaded(token))
        address = node.await_gcs()
        head = node.start_raylet(address)
        step.join(address, token, run_id)
        own, *others = sorted(head.nodes(), key=lambda each: not each.is_head_node)
        stack.enter_context(client.driver(address, own, code_path=[str(client.PACKAGE.parent)]))
        yield Cluster(False, address, members.latest(others))


def _local_node(nodes: list[Any], address: str) -> Any:
    """The raylet on this host. Without one, Ray would abort with a C++ stack trace."""
    for node in reversed(nodes):
        if node.state == node.ALIVE and network.can_bind(node.node_manager_address):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.connect(node.raylet_socket_name)
                return node
    raise UnreachableError(
        f"this host ({paths.short_hostname()}) runs no node of the cluster, and Ray needs one to take part",
        where=address,
        hint=f"run this on a host of the cluster, or first `clusterctl join {address} --controller-only`",
    )
