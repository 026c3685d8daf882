"""Choose a cluster, or start an embedded one, and make this process a driver of it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.fleet import network
from clusterctl.fleet.cluster import credentials, members, membership
from clusterctl.fleet.cluster.members import Member
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.head import Head
from clusterctl.fleet.ray.node import NodeSpec, RayNode, describe_end
from clusterctl.model import paths
from clusterctl.model.errors import UnreachableError


@dataclass(frozen=True, slots=True)
class Cluster:
    embedded: bool
    address: str
    # Those that take work, in natural order: with the dead, without those that left or only control.
    members: Mapping[str, Member]
    shared: Head | None = None  # None when embedded
    local: Member | None = None  # this host


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[Cluster]:
    chosen = choose_address(address)
    with _attached(chosen) if chosen else _embedded() as cluster:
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
    _sweep(paths.runtime_dir())
    folder = Path(tempfile.mkdtemp(prefix="embedded-", dir=paths.runtime_dir()))
    token = secrets.token_hex(32)
    with contextlib.closing(RayNode(folder, token, NodeSpec("127.0.0.1", temporary=True))) as node:
        node.start_gcs()
        with client.loaded(token):
            address = node.await_gcs()
            nodes = node.start_raylet(address).nodes()
            with client.driver(address, nodes[0], code_path=[str(client.PACKAGE.parent)]):
                yield Cluster(True, address, members.latest(nodes))


def _sweep(runtime_dir: Path) -> None:
    """Remove folders whose keeper was killed along with its controller, as a scheduler does it."""
    for folder in runtime_dir.glob("embedded-*"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                if time.time() - folder.stat().st_mtime > 600:  # a new one is not locked yet
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)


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
