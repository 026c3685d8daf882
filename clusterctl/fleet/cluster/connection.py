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
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from clusterctl.fleet import network
from clusterctl.fleet.cluster import members, membership
from clusterctl.fleet.cluster.members import Member
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.node import NodeSpec, RayNode, describe_end
from clusterctl.model import paths
from clusterctl.model.errors import InputError, UnreachableError, suggest


@dataclass(frozen=True, slots=True)
class Cluster:
    embedded: bool
    address: str
    # Those that take work, in natural order: with the dead, without those that left or only control.
    members: Mapping[str, Member]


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
def head_client(address: str) -> Iterator[Any]:
    """Ray's client of a running head. Unlike `connect`, it needs no node on this host."""
    token = membership.find_token(address)
    network.check_listening(address)
    # Any bare ray.init() leaves a token of Ray's behind, and a head that asks for none refuses one.
    if not token and (rays := membership.find_ray_token()) and not _is_open(address):
        token = rays
    with client.loaded(token):
        yield client.gcs_client(address)


def _is_open(address: str) -> bool:
    with client.loaded(None), contextlib.suppress(UnreachableError):
        client.gcs_client(address)
        return True
    return False


@contextlib.contextmanager
def _attached(address: str) -> Iterator[Cluster]:
    with head_client(address) as gcs:
        client.check_versions(gcs, address)
        nodes = client.node_table(gcs, address)
        workers = _workers(members.read(gcs, nodes))
        with client.driver(address, _local_node(nodes, address), code_path=[]):
            yield Cluster(False, address, workers)


@contextlib.contextmanager
def _embedded() -> Iterator[Cluster]:
    _sweep(paths.runtime_dir())
    folder = Path(tempfile.mkdtemp(prefix="embedded-", dir=paths.runtime_dir()))
    token = secrets.token_hex(32)
    with contextlib.closing(RayNode(folder, token, NodeSpec("127.0.0.1", temporary=True))) as node:
        node.start_gcs()
        with client.loaded(token):
            address = node.await_gcs()
            nodes = client.node_table(node.start_raylet(address), address)
            with client.driver(address, nodes[0], code_path=[str(client.PACKAGE.parent)]):
                yield Cluster(True, address, members.latest(nodes))


def _workers(hosts: Mapping[str, Member]) -> dict[str, Member]:
    return {name: each for name, each in hosts.items() if not (each.left or each.controller_only)}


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


State = Literal["alive", "unreachable", "dead", "left"]


@dataclass(frozen=True, slots=True)
class Census:
    address: str
    hosts: tuple[tuple[Member, State], ...]
    authenticated: bool

    @property
    def ready(self) -> int:
        """How many hosts could take work now."""
        return sum(state == "alive" and not member.controller_only for member, state in self.hosts)


def take_census(
    address: str | None, *, forget: Sequence[str] = (), at_least: int = 0, wait_s: float = 0
) -> Census:
    """Tries again for `wait_s`, while there is no cluster or it has fewer ready hosts than `at_least`."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            census = _take(address, forget)
            if census.ready >= at_least or time.monotonic() >= deadline:
                return census
        except UnreachableError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.5)


def _take(given: str | None, forget: Sequence[str]) -> Census:
    address = choose_address(given)
    if not address:
        raise UnreachableError(
            "this host has joined no cluster, so playbooks run on it alone",
            hint="start one with `clusterctl up`, or name one with --address",
        )
    with head_client(address) as gcs:
        nodes = client.node_table(gcs, address)
        _forget(gcs, members.latest(nodes), forget)
        hosts = list(members.read(gcs, nodes).values())
        authenticated = client.has_token()
    with ThreadPoolExecutor(64) as pool:
        return Census(address, tuple(zip(hosts, pool.map(_state, hosts), strict=True)), authenticated)


def _forget(gcs: Any, known: dict[str, Member], names: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"the cluster has no host '{name}'", where="--forget", hint=suggest(name, known))
        if known[name].alive:
            raise InputError(f"{name} is not dead", where="--forget", hint="run `clusterctl down` on it")
    for name in names:
        members.forget(gcs, known[name])


def _state(member: Member) -> State:
    """The head takes up to a minute to give up on a host, so each is dialled too."""
    if not member.alive:
        return "left" if member.left else "dead"
    return "unreachable" if network.dial(member.ip, member.port) else "alive"
