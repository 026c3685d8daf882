"""The cluster's hosts and how each is doing, asked of the head without starting anything."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from clusterctl.fleet import network
from clusterctl.fleet.cluster import connection, members
from clusterctl.fleet.cluster.members import Member
from clusterctl.fleet.ray import library as ray_library
from clusterctl.model.errors import InputError, UnreachableError, suggest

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


def take(address: str | None, *, forget: Sequence[str] = (), at_least: int = 0, wait_s: float = 0) -> Census:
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
    address = connection.choose_address(given)
    if not address:
        raise UnreachableError(
            "this host has joined no cluster, so playbooks run on it alone",
            hint="start one with `clusterctl up`, or name one with --address",
        )
    with connection.head_client(address) as client:
        nodes = ray_library.node_table(client, address)
        _forget(client, members.latest(nodes), forget)
        hosts = list(members.read(client, nodes).values())
        authenticated = ray_library.has_token()
    with ThreadPoolExecutor(64) as pool:
        return Census(address, tuple(zip(hosts, pool.map(_state, hosts), strict=True)), authenticated)


def _forget(client: Any, known: dict[str, Member], names: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"the cluster has no host '{name}'", where="--forget", hint=suggest(name, known))
        if known[name].alive:
            raise InputError(f"{name} is not dead", where="--forget", hint="run `clusterctl down` on it")
    for name in names:
        members.forget(client, known[name])


def _state(member: Member) -> State:
    """The head takes up to a minute to give up on a host, so each is dialled too."""
    if not member.alive:
        return "left" if member.left else "dead"
    return "unreachable" if network.dial(member.ip, member.port) else "alive"
