"""Hosts: what an agent knows of its own, and sets of names as people write them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from clusterctl.model.errors import InputError
from clusterctl.model.paths import short_hostname

MAX_HOSTS = 65_536
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_RANGE_HINT = "write names and ranges like gpu[01-16],gpu20"

Accelerator = Literal["nvidia", "amd", "hygon", "ascend"]


@dataclass(frozen=True, slots=True)
class Host:
    """A host's facts. Templates see them as `host`."""

    name: str
    ip: str
    labels: Mapping[str, str] = field(default_factory=dict)
    arch: str = ""
    accelerator: Accelerator | None = None
    python: str = "python3"  # the agent's interpreter
    node_dir: str = "<clusterctl>/node"  # where the programs of clusterctl.node lie on this host
    state_dir: str = "<state>"  # `paths.host_dir()` as the agent sees it
    # NCCL_, RCCL_, HCCL_, UCX_ and visible-device settings that ranks get unless the playbook says
    # otherwise, from the agent's environment and from nccl.conf.
    site_env: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)  # kernel, glibc, driver, python, ...

    def run_dir(self, run_id: str) -> str:
        return f"{self.state_dir}/runs/{run_id}"


class HostNames:
    """The one way to tell which known host a name means. Give it names, or names with their addresses.

    Letter case does not count, an address or localhost stands for its host, and a domain may be on one side
    alone. Names in two different domains are two hosts.
    """

    def __init__(
        self, known: Iterable[str] | Mapping[str, str], aliases: Mapping[str, str] | None = None
    ) -> None:
        addresses: Mapping[str, str] = known if isinstance(known, Mapping) else dict.fromkeys(known, "")
        self._exact = {ip: name for name, ip in reversed(list(addresses.items())) if ip}
        self._exact |= {**(aliases or {}), **{name: name for name in addresses}}
        self._by_short: dict[str, list[str]] = {}
        for name in addresses:
            self._by_short.setdefault(short_name(name).lower(), []).append(name)

    def find(self, name: str) -> str | None:
        """None if the name means no known host, or could mean several."""
        if name in self._exact:
            return self._exact[name]
        full = name.lower().removesuffix(".")
        if full in ("localhost", "localhost.localdomain", "127.0.0.1"):
            full = short_hostname().lower()
        alike = self._by_short.get(short_name(full), [])
        found = [each for each in alike if each.lower() == full] or [
            each for each in alike if "." not in each or "." not in full
        ]
        return found[0] if len(found) == 1 else None


def short_name(name: str) -> str:
    """Without its domain. An address stays whole."""
    return name.partition(".")[0] if name.strip("0123456789.") else name


def check_host_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise InputError(f"the selection passes the limit of {MAX_HOSTS} hosts")


def expand_hosts(term: str) -> list[str]:
    """gpu[01-03] as gpu01, gpu02 and gpu03."""
    if _NAME.fullmatch(term):
        return [term]
    if not re.fullmatch(r"[A-Za-z0-9_.,/\[\] -]+", term):
        raise InputError(f"'{term[:80]}' is not a host name or range", hint=_RANGE_HINT)
    # NodeSet builds the whole set before it can be asked its size.
    check_host_count(math.prod(map(_range_size, re.findall(r"\[([^\][]*)\]", term))))
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
    from ClusterShell.RangeSet import RangeSetException

    try:
        names = list(NodeSet(term.replace(" ", ""), resolver=RESOLVER_NOGROUP))
    except (NodeSetException, RangeSetException, ValueError, AssertionError) as error:  # it asserts sizes
        raise InputError(f"'{term[:80]}' is not a host range ({error})", hint=_RANGE_HINT) from None
    if not names or not all(map(_NAME.fullmatch, names)):
        raise InputError(f"'{term[:80]}' names no valid host", hint=_RANGE_HINT)
    return names


def _range_size(ranges: str) -> int:
    pairs = re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges.replace(" ", ""))
    return sum(abs(int((last or first)[:18]) - int(first[:18])) + 1 for first, last in pairs)


def fold(names: Iterable[str]) -> str:
    """gpu01, gpu02 and gpu03 as gpu[01-03]."""
    return _fold(tuple(dict.fromkeys(names)))


@lru_cache(maxsize=256)
def _fold(unique: tuple[str, ...]) -> str:
    if len(unique) < 2:
        return "".join(unique)
    from ClusterShell.NodeSet import NodeSet, NodeSetException

    try:
        return str(NodeSet.fromlist(unique, resolver=-1))  # -1: never read the site's group files
    except NodeSetException:
        return ",".join(unique)


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts gpu2 before gpu10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]
