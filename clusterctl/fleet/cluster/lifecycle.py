"""This host's lasting node: `up`, `join` and `down`."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.fleet import network
from clusterctl.fleet.cluster import members, membership
from clusterctl.fleet.cluster.membership import Membership, Settings
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.head import Head
from clusterctl.fleet.ray.node import NodeSpec, Ports, RayNode, describe_end
from clusterctl.model import paths
from clusterctl.model.errors import InputError, UnreachableError, WorkError

_LOCK_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 30
_DOWN_FIRST = "run `clusterctl down` first"


@dataclass(frozen=True, slots=True)
class Request:
    """What is left out is as it was before, when this host has a node that runs or that crashed."""

    ip: str | None = None
    settings: Settings | None = None
    token: str | None = None
    foreground: bool = False


@dataclass(frozen=True, slots=True)
class Started:
    record: Membership
    node: RayNode | None = None  # None: it was running already


def up(request: Request, port: int | None = None, *, new_token: bool = False) -> Started:
    with _only_one():
        last = membership.load()
        if last and last.running and not last.head:
            raise WorkError(f"this host has joined the cluster at {last.address}", hint=_DOWN_FIRST)
        like = last if last and last.head else None
        ip = like.ip if like and not request.ip and network.can_bind(like.ip) else network.own_ip(request.ip)
        port = port or (int(like.address.partition(":")[2]) if like else network.DEFAULT_PORT)
        address = f"{ip}:{port}"
        given = request.token or membership.given_token()
        if given and new_token:
            raise InputError("--new-token makes a token, and one was given", hint="unset CLUSTERCTL_TOKEN")
        if last and last.running:
            if new_token or given not in (None, running_token(last)):
                raise WorkError("the cluster is running with another token", hint=_DOWN_FIRST)
            return _unchanged(last, request, address, ip)
        token = given or (None if new_token else membership.find_token(address)) or secrets.token_hex(32)
        settings = request.settings or (like.settings if like else Settings())
        if settings.first_port <= port <= settings.last_port:
            raise InputError(f"the head's port, {port}, is inside the range of --ports")
        _check_free(ip, port, "--port")
        with _starting(last, ip, token, settings) as node:
            membership.save_token(address, token)  # first, for hosts that are waiting to join
            node.start_gcs(port)
            with client.loaded(token):
                node.start_raylet(node.await_gcs(port))
            return _keep(node, address, settings, head=True, foreground=request.foreground)


def join(address: str, request: Request, wait_s: float = 0) -> Started:
    address = network.resolve(address)
    token = _await_head(address, request.token, wait_s)
    with _only_one():
        last = membership.load()
        like = last if last and last.address == address else None
        if last and last.running and not like:
            raise WorkError(f"this host is in the cluster at {last.address}", hint=_DOWN_FIRST)
        head_ip = address.partition(":")[0]
        reuse = like and not request.ip and network.can_bind(like.ip)
        ip = like.ip if like and reuse else network.own_ip(request.ip, head_ip)
        if network.is_loopback(ip) and not network.is_loopback(head_ip):
            raise InputError(f"the head cannot reach this host at {ip}", where="--ip")
        with client.loaded(token):
            nodes = Head(address).nodes()
        live = [node for node in nodes if node.state == node.ALIVE]
        if like and like.running and any(node.node_id.hex() == like.node_id for node in live):
            return _unchanged(like, request, address, ip)
        _check_name_is_free(live, ip, like)
        settings = request.settings or (like.settings if like else Settings())
        with _starting(last, ip, token, settings) as node, client.loaded(token):
            node.start_raylet(address)
            membership.save_token(address, token)
            return _keep(node, address, settings, head=False, foreground=request.foreground)


def down() -> Membership | None:
    """Stop this host's node and forget it. Returns what there was."""
    with _only_one():
        try:
            record = membership.load()
        except membership.DamagedRecord:
            record = None
        _clear(record)
        return record


def stay(started: Started) -> None:
    """Keep a foreground node until a signal or `down` stops it. Raises if it fails instead."""
    assert started.node
    keeper = started.node.keeper
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: keeper.terminate())
    if keeper.wait():
        reason = describe_end(started.node.folder)
        raise UnreachableError(f"the node has stopped: {reason}", where=started.record.address)
    with _only_one():
        if membership.load() == started.record:
            _clear(started.record)


def running_token(record: Membership) -> str:
    return membership.read_token(Path(record.folder) / "token")


@contextlib.contextmanager
def _only_one() -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(f"{membership.node_folder()}.lock", timeout=_LOCK_TIMEOUT_S)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise WorkError("another `up`, `join` or `down` is still at work on this host") from None
    try:
        yield
    finally:
        lock.release()


def _await_head(address: str, given: str | None, wait_s: float) -> str:
    """The token, once the head has taken it."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            network.check_listening(address)
            if token := given or membership.find_token(address):
                return token
            raise UnreachableError(
                "this host has no token for the cluster",
                where=address,
                hint="copy the token file that `up` named, and give --token-file or CLUSTERCTL_TOKEN",
            )
        except UnreachableError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.5)


def _unchanged(record: Membership, request: Request, address: str, ip: str) -> Started:
    if request.foreground:
        raise WorkError("this host's node is running already", where=record.address, hint=_DOWN_FIRST)
    if (address, ip) != (record.address, record.ip) or request.settings not in (None, record.settings):
        raise WorkError(
            "this host's node is running already, with another address, labels, ports or role",
            where=record.address,
            hint=_DOWN_FIRST,
        )
    membership.save(record)
    if not membership.token_path(address).exists():
        membership.save_token(address, running_token(record))
    return Started(record)


def _check_name_is_free(live: list[Any], ip: str, last: Membership | None) -> None:
    twin = members.latest(live).get(paths.short_hostname())
    if twin and twin.ip != ip and not (last and last.node_id == twin.node_id):
        raise WorkError(
            f"the cluster has a host named '{twin.name}' already, at {twin.ip}",
            hint="hosts go by their short hostnames, so these must differ",
        )


def _check_free(ip: str, port: int, flag: str) -> None:
    if not network.can_bind(ip if network.is_loopback(ip) else "", port):  # Ray listens on every address
        raise WorkError(f"port {port} is in use on this host", hint=f"choose another with {flag}")


@contextlib.contextmanager
def _starting(last: Membership | None, ip: str, token: str, settings: Settings) -> Iterator[RayNode]:
    """Call it outside `client.loaded`, for the node saves this process's environment."""
    _stop(last)
    ports = Ports()
    if first := settings.first_port:
        ports = Ports(first, first + 1, first + 2, settings.last_port)
        for port in (ports.raylet, ports.objects):
            _check_free(ip, port, "--ports")
    labels = settings.labels | {members.CODE_LABEL: client.code_digest()}
    if settings.controller_only:
        labels[members.ROLE_LABEL] = "controller"
    folder = membership.node_folder()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    node = RayNode(folder, token, NodeSpec(ip, labels, ports))
    try:
        yield node
    except BaseException:
        node.close()
        raise


def _keep(node: RayNode, address: str, settings: Settings, *, head: bool, foreground: bool) -> Started:
    pid = node.keeper.pid
    started = membership.process_start(pid)
    if not started:
        raise UnreachableError(f"Ray did not start: {describe_end(node.folder)}")
    record = Membership(address, node.spec.ip, head, node.node_id, str(node.folder), pid, started, settings)
    membership.save(record)
    if not foreground:
        node.detach()
    return Started(record, node)


def _stop(record: Membership | None) -> None:
    """By pid and start time, so never a process that is not ours. The keeper ends the rest."""
    if not record:
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        if record.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(record.pid, number)
                os.kill(record.pid, signal.SIGCONT)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while record.running and time.monotonic() < deadline:
            time.sleep(0.02)
    if record.running:
        raise WorkError(f"process {record.pid}, which keeps this host's node, does not end")


def _clear(record: Membership | None) -> None:
    _stop(record)
    shutil.rmtree(membership.node_folder(), ignore_errors=True)
    if record and Path(record.folder).name == membership.node_folder().name:  # under another runtime folder
        shutil.rmtree(record.folder, ignore_errors=True)
    membership.record_path().unlink(missing_ok=True)
