"""The order of hosts in which a ring leaves each group once, and what the uplinks let a ring carry."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from clusterctl.fabric.model import Fabric, SwitchGroup
from clusterctl.fabric.sources import HOW_TO_TELL
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import fold
from clusterctl.model.units import plural


@dataclass(frozen=True, slots=True)
class RingOrder:
    hosts: tuple[str, ...]
    crossings: dict[str, int]  # how often the ring passes between leaf groups: before and after
    summary: str
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class UplinkLimit:
    busbw: float  # GB/s
    limit: str


def ring_order(fabric: Fabric | None, hosts: Sequence[str]) -> RingOrder:
    """Hosts are sorted by their groups from the top down, and otherwise keep their order.

    An NVLink domain stays together even where it spans leaf groups, since its hosts do not use the network.
    """
    if fabric is None:
        raise InputError("`order: fabric` needs a fabric, and none is known", hint=HOW_TO_TELL)
    place: dict[Hashable, int] = {}

    def path(host: str) -> list[int]:
        groups = fabric.above.get(host, (None,))
        return [place.setdefault(group, len(place)) for group in reversed(groups)]

    paths = {host: path(host) for host in hosts}
    units: dict[tuple[bool, str], list[str]] = {}
    for host in sorted(hosts, key=paths.__getitem__):
        units.setdefault((host in fabric.domains, fabric.domains.get(host, host)), []).append(host)
    ranked = sorted(units.values(), key=lambda unit: (paths[unit[0]], paths[unit[-1]]))
    ordered = tuple(host for unit in ranked for host in unit)

    def crossings(ring: Sequence[str]) -> int:
        return sum(paths[first] != paths[second] for first, second in _hops(ring))

    def exits(ring: Sequence[str]) -> int:
        return sum(fabric.domains.get(first) != fabric.domains.get(second) for first, second in _hops(ring))

    counts = {"before": crossings(hosts), "after": crossings(ordered)}
    summary = f"the ring crosses between leaves {plural(counts['after'], 'time')}"
    summary += f" ({counts['before']} in host order)"
    if before := exits(hosts):
        summary += f", and between NVLink domains {plural(exits(ordered), 'time')} ({before} in host order)"
    unknown = [host for host in hosts if host not in fabric.above and host not in fabric.domains]
    warnings = (f"the fabric from {fabric.source} does not have {fold(unknown)}; they are kept together",)
    return RingOrder(ordered, counts, summary, warnings if unknown else ())


def uplink_limit(fabric: Fabric, hosts: Sequence[str]) -> UplinkLimit | None:
    """A ring over hosts in this order sends its whole bus bandwidth up each time that it leaves a group."""
    if not set(hosts) <= fabric.above.keys():
        return None
    exits: Counter[SwitchGroup] = Counter()
    for first, second in _hops(hosts):
        if first not in fabric.domains or fabric.domains[first] != fabric.domains.get(second):
            exits.update(group for group in fabric.above[first] if group not in fabric.above[second])
    limits = [
        UplinkLimit(
            round(gbps / 8 / count, 1),
            f"the uplinks of {group.name} ({gbps / 8:g} GB/s), which the ring uses {plural(count, 'time')}",
        )
        for group, count in exits.items()
        if (gbps := fabric.uplink_gbps(group))
    ]
    return min(limits, key=lambda each: each.busbw, default=None)


def _hops(ring: Sequence[str]) -> Iterator[tuple[str, str]]:
    return pairwise([*ring, *ring[:1]])
