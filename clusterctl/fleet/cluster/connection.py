"""Choose a cluster, or start an embedded one, and make this process a driver of it."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.fleet import network, shipping
from clusterctl.fleet.cluster import members, membership
from clusterctl.fleet.cluster.members import Member
from clusterctl.fleet.ray import library as ray_library
from clusterctl.fleet.ray.commands import NodeSpec
from clusterctl.fleet.ray.node import RayNode, describe_end
from clusterctl.model import paths
from clusterctl.model.errors import UnreachableError

NAMESPACE = "clusterctl"
_GREETING_TIMEOUT_S = 20
_DISCONNECT_TIMEOUT_S = 5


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
    with ray_library.loaded(token):
        yield ray_library.gcs_client(address)


def _is_open(address: str) -> bool:
    with ray_library.loaded(None), contextlib.suppress(UnreachableError):
        ray_library.gcs_client(address)
        return True
    return False


@contextlib.contextmanager
def _attached(address: str) -> Iterator[Cluster]:
    with head_client(address) as client:
        ray_library.check_versions(client, address)
        nodes = ray_library.node_table(client, address)
        workers = _workers(members.read(client, nodes))
        with _driver(address, _local_node(nodes, address), code_path=[]):
            yield Cluster(False, address, workers)


@contextlib.contextmanager
def _embedded() -> Iterator[Cluster]:
    _sweep(paths.runtime_dir())
    folder = Path(tempfile.mkdtemp(prefix="embedded-", dir=paths.runtime_dir()))
    token = secrets.token_hex(32)
    with contextlib.closing(RayNode(folder, token, NodeSpec("127.0.0.1", temporary=True))) as node:
        node.start_gcs()
        with ray_library.loaded(token):
            address = node.await_gcs()
            nodes = ray_library.node_table(node.start_raylet(address), address)
            with _driver(address, nodes[0], code_path=[str(shipping.PACKAGE.parent)]):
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


@contextlib.contextmanager
def _driver(address: str, node: Any, code_path: list[str]) -> Iterator[None]:
    import ray

    if not network.greets(node.node_manager_address, node.node_manager_port, _GREETING_TIMEOUT_S):
        raise UnreachableError(  # Ray would wait for it without end, deaf to Ctrl-C
            "this host's node does not answer", where=address, hint="stop it and start it again"
        )
    private: Any = ray._private
    # Ray would search every process on the host for a raylet, a second at a time.
    private.services.get_node_to_connect_for_driver = lambda *_, **__: node
    # Ray would store our command line, --set values included, and cannot read one that is not UTF-8.
    private.utils.get_entrypoint_name = lambda: "clusterctl"
    config: Any = ray.job_config.JobConfig()
    serialize = config._serialize

    def serialize_without_cwd() -> Any:  # or a stray random.py in the current folder breaks the agents
        config._py_driver_sys_path = code_path
        return serialize()

    config._serialize = serialize_without_cwd
    try:
        try:
            with ray_library.hushed():
                ray.init(
                    address,
                    namespace=NAMESPACE,
                    job_config=config,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                )
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise UnreachableError(f"cannot attach to the cluster: {error}", where=address) from None
        yield
    finally:
        leaving = threading.Thread(target=ray.shutdown, name="ray-shutdown", daemon=True)
        leaving.start()
        leaving.join(_DISCONNECT_TIMEOUT_S)  # it waits for the head, which may be gone
        if leaving.is_alive():
            atexit.unregister(ray.shutdown)
