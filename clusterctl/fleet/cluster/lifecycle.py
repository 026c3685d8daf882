"""This host's lasting node: `up`, `join` and `down`."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.fleet import network
from clusterctl.fleet.cluster import credentials, members, membership
from clusterctl.fleet.cluster.credentials import Token
from clusterctl.fleet.cluster.membership import Membership, Settings
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.commands import NodeSpec, Ports
from clusterctl.fleet.ray.head import Head
from clusterctl.fleet.ray.node import RayNode, describe_end
from clusterctl.model import paths
from clusterctl.model.errors import InputError, UnreachableError, WorkError

_LOCK_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 30
_TLS_MARK = "clusterctl-tls"  # in the head's state, which outlasts `down`
_DOWN_FIRST = "run `clusterctl down` first"


@dataclass(frozen=True, slots=True)
class NodeRequest:
    """What is left out is as it was before, when this host has a node that runs or that crashed."""

    ip: str | None = None
    settings: Settings | None = None
    token: Token | None = None
    foreground: bool = False


@dataclass(frozen=True, slots=True)
class Started:
    record: Membership
    node: RayNode | None = None  # None: it was running already
    remembered: tuple[str, ...] = ()  # the other hosts that a restarted head knows
    tls_dropped: bool = False  # the last head here had TLS, and this one has none

    def to_json(self) -> dict[str, Any]:
        return {
            "address": self.record.address,
            "status": "started" if self.node else "unchanged",
            "host": paths.short_hostname(),
            "ip": self.record.ip,
            "tls": self.record.tls,
        }


def up(
    request: NodeRequest,
    port: int | None = None,
    *,
    new_token: bool = False,
    tls: bool = False,
    fresh: bool = False,
) -> Started:
    with _only_one():
        last = membership.load()
        if last and last.running and not last.head:
            raise WorkError(f"this host has joined the cluster at {last.address}", hint=_DOWN_FIRST)
        like = last if last and last.head else None
        ip = like.ip if like and not request.ip and network.can_bind(like.ip) else network.own_ip(request.ip)
        port = port or (int(like.address.partition(":")[2]) if like else network.DEFAULT_PORT)
        address = f"{ip}:{port}"
        given = request.token or credentials.given_token()
        if given and new_token:
            raise InputError("--new-token makes a token, and one was given", hint="unset CLUSTERCTL_TOKEN")
        if last and last.running:
            if new_token or (given and given.word != running_token(last).word):
                raise WorkError("the cluster is running with another token", hint=_DOWN_FIRST)
            if fresh or (tls and not last.tls):
                raise WorkError("--fresh and --tls cannot change a running cluster", hint=_DOWN_FIRST)
            return _unchanged(last, request, address, ip)
        settings = request.settings or (like.settings if like else Settings())
        own_keys = (tls or bool(like and like.tls)) and not settings.tls_dir
        token = credentials.head_token(address, given, new=new_token, own_keys=own_keys)
        if settings.first_port <= port <= settings.last_port:
            raise InputError(f"the head's port, {port}, is inside the range of --ports")
        _check_free(ip, port, "--port")
        if fresh:
            shutil.rmtree(membership.state_folder(port), ignore_errors=True)
        return _start_head(last, ip, port, token, settings, request.foreground)


def _start_head(
    last: Membership | None, ip: str, port: int, token: Token, settings: Settings, foreground: bool
) -> Started:
    address, state = f"{ip}:{port}", membership.state_folder(port)
    restarted, had_tls = state.exists(), (state / _TLS_MARK).exists()
    with (
        credentials.host_keys(token, settings.tls_dir, ip) as keys,
        _starting(last, ip, token, settings, keys, state) as node,
    ):
        state.mkdir(0o700, parents=True, exist_ok=True)
        credentials.save_token(address, token)  # first, for hosts that are waiting to join
        node.start_gcs(port)
        try:
            with client.loaded(token.word, keys):
                known = members.read(node.start_raylet(node.await_gcs(port)))
        except UnreachableError as error:
            if restarted:
                error.hint = f"if {state} is damaged, `clusterctl up --fresh` starts without it"
            raise
        others = tuple(each.name for each in known.values() if not each.left and each.node_id != node.node_id)
        if keys:
            (state / _TLS_MARK).touch()
        else:
            (state / _TLS_MARK).unlink(missing_ok=True)
        record = _keep(node, address, settings, head=True, foreground=foreground)
        return Started(record, node, others, tls_dropped=had_tls and not keys)


def join(address: str, request: NodeRequest, wait_s: float = 0) -> Started:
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
        settings = request.settings or (like.settings if like else Settings())
        with credentials.host_keys(token, settings.tls_dir, ip) as keys:
            network.check_tls(address, keys)
            with client.loaded(token.word, keys):
                live = {name: each for name, each in members.read(Head(address)).items() if each.alive}
            listed = like and like.running and any(each.node_id == like.node_id for each in live.values())
            if like and listed and running_token(like) == token and like.tls == bool(keys):
                return _unchanged(like, request, address, ip)
            _check_name_is_free(live, ip, like)
            with _starting(last, ip, token, settings, keys) as node, client.loaded(token.word, keys):
                node.start_raylet(address)
                credentials.save_token(address, token)
                return Started(
                    _keep(node, address, settings, head=False, foreground=request.foreground), node
                )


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


def running_token(record: Membership) -> Token:
    folder = Path(record.folder)
    authority = (folder / "authority").read_text() if (folder / "authority").exists() else ""
    return credentials.parse_token((folder / "token").read_text() + authority, str(folder))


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


def _await_head(address: str, given: Token | None, wait_s: float) -> Token:
    """The token, once the head has taken it."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            network.check_listening(address)
            if token := given or credentials.find_token(address):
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


def _unchanged(record: Membership, request: NodeRequest, address: str, ip: str) -> Started:
    if request.foreground:
        raise WorkError("this host's node is running already", where=record.address, hint=_DOWN_FIRST)
    if (address, ip) != (record.address, record.ip) or request.settings not in (None, record.settings):
        raise WorkError(
            "this host's node is running already, with another address, labels, ports, keys or role",
            where=record.address,
            hint=_DOWN_FIRST,
        )
    membership.save(record)
    if not credentials.token_path(address).exists():
        credentials.save_token(address, running_token(record))
    return Started(record)


def _check_name_is_free(live: dict[str, members.Member], ip: str, last: Membership | None) -> None:
    twin = live.get(paths.short_hostname())
    if twin and twin.ip != ip and not (last and last.node_id == twin.node_id):
        raise WorkError(
            f"the cluster has a host named '{twin.name}' already, at {twin.ip}",
            hint=f"short hostnames must differ; if it is gone, run `clusterctl nodes --forget {twin.name}`",
        )


def _check_free(ip: str, port: int, flag: str) -> None:
    if not network.can_bind(ip if network.is_loopback(ip) else "", port):  # Ray listens on every address
        raise WorkError(f"port {port} is in use on this host", hint=f"choose another with {flag}")


@contextlib.contextmanager
def _starting(
    last: Membership | None,
    ip: str,
    token: Token,
    settings: Settings,
    keys: network.Keys | None,
    state: Path | None = None,
) -> Iterator[RayNode]:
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
    if token.authority:
        membership.write_private(folder / "authority", token.authority)
    node = RayNode(folder, token.word, NodeSpec(ip, labels, ports, keys=keys, state=state))
    try:
        yield node
    except BaseException:
        node.close()
        raise


def _keep(node: RayNode, address: str, settings: Settings, *, head: bool, foreground: bool) -> Membership:
    pid = node.keeper.pid
    started = membership.process_start(pid)
    if not started:
        raise UnreachableError(f"Ray did not start: {describe_end(node.folder)}")
    record = Membership(
        address,
        node.spec.ip,
        head,
        node.node_id,
        str(node.folder),
        pid,
        started,
        settings,
        bool(node.spec.keys),
    )
    membership.save(record)
    if not foreground:
        node.detach()
    return record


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
