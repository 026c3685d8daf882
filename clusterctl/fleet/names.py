"""From a host selection to the hosts of a connected fleet."""

import socket
from collections.abc import Mapping, Sequence
from typing import Protocol

from clusterctl.fleet.fleet import Attached, Fleet
from clusterctl.model.errors import UnreachableError
from clusterctl.model.hosts import natural_order
from clusterctl.model.paths import short_hostname
from clusterctl.playbook.hosts import HostSelector, parse_hosts


class Listed(Protocol):
    @property
    def ip(self) -> str: ...

    @property
    def labels(self) -> Mapping[str, str]: ...


def choose_hosts(
    fleet: Fleet, selector: str | Sequence[str] | None, skip_unreachable: bool = False
) -> Attached:
    chosen = parse_hosts(selector) if selector else HostSelector()
    return fleet.attach(match(chosen, fleet.members), skip_unreachable=skip_unreachable)


def match(selector: HostSelector, members: Mapping[str, Listed]) -> list[str]:
    """The selected names, as the cluster spells them. An unknown one stays in, for `attach` to report."""
    names = [member_name(name, members) for name in selector.names] or sorted(members, key=natural_order)
    wanted = selector.labels.items()
    names = [name for name in names if name not in members or wanted <= members[name].labels.items()]
    if not names:
        labels = ", ".join(f"{key}={value}" for key, value in wanted)
        raise UnreachableError(
            f"no host has {labels}" if labels else "the cluster has no member hosts",
            hint="`clusterctl nodes` lists the hosts and their labels",
        )
    return list(dict.fromkeys(names))


def member_name(name: str, members: Mapping[str, Listed]) -> str:
    """Hostfiles also hold addresses, full domain names and localhost."""
    if name in members:
        return name
    if name in ("localhost", "127.0.0.1") and short_hostname() in members:
        return short_hostname()
    if _is_address(name):
        return next((known for known, member in members.items() if member.ip == name), name)
    short = short_name(name).lower()
    return next((known for known in members if known.lower() == short), name)


def short_name(name: str) -> str:
    return name.partition(".")[0] if "." in name and not _is_address(name) else name


def _is_address(name: str) -> bool:
    try:
        socket.inet_pton(socket.AF_INET, name)
    except OSError:
        return False
    return True
