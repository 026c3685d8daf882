"""Cabling faults, found by comparing each host, leaf and cable with its like."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from clusterctl.fabric.model import Cable, Fabric, NicPort, Rate, Switch, at_port, fault
from clusterctl.fabric.rails import check_rails
from clusterctl.model.hosts import natural_order
from clusterctl.model.records import CablingFault
from clusterctl.model.units import plural

_CHECK_CABLE = "Reseat the cable at both ends, and replace it if that does not help."
_CHECK_RATING = "Check the cable's rating, and the speeds that the ports allow."
_SEVERAL = 3


def lint(fabric: Fabric, older: Fabric | None = None) -> list[CablingFault]:
    faults = [each for rule in _RULES for each in rule(fabric)]
    faults += _changes(fabric, older) if older else ()
    return sorted(faults, key=lambda each: (each.severity, each.rule, natural_order(each.message)))


def not_checked(fabric: Fabric) -> Iterator[str]:
    """What this source cannot show, so that no findings is not taken for no faults."""
    if not any(cable.rate for cable in fabric.cables):
        yield "the source gives no link speeds, so slow links were not looked for"
    if not any(cable.port and isinstance(cable.peer, Switch) for cable in fabric.cables):
        yield "the source lists no cables between switches, so uplinks were not checked"
    if _unmanaged(fabric):
        yield "most links are up but not active; check that a subnet manager is running"
    meant = Counter((each.rate, each.usual) for each in _compared(fabric) if each.usual and each.by_design)
    for (rate, usual), count in meant.items():
        yield f"{plural(count, 'cable')} at {rate} among others at {usual}: this is taken for the design"
    if unnamed := sum(nic.host is None for nic in fabric.nics):
        yield (
            f"the rails of {plural(unnamed, 'NIC')} with no host name were not checked; "
            "add --hosts all to find them by GUID"
        )


def _usual_count(counts: Iterable[int]) -> int:
    """Of two counts that are equally common the larger is right, since cables fail and do not appear."""
    return max(Counter(counts).items(), key=lambda each: each[::-1])[0]


def _inactive(fabric: Fabric) -> Iterator[CablingFault]:
    for cable in () if _unmanaged(fabric) else map(fabric.upward, fabric.cables):
        if not cable.active:
            message = f"{cable} is up but not active, so it carries no data. Read the subnet manager's log."
            yield fault("inactive-link", "error", [cable.peer, cable.switch], message)


def _unmanaged(fabric: Fabric) -> bool:
    return 2 * sum(not cable.active for cable in fabric.cables) > len(fabric.cables)


class _Compared(NamedTuple):
    cable: Cable
    rate: Rate
    usual: Rate | None  # that of its like, where they are faster
    by_design: bool


def _compared(fabric: Fabric) -> Iterator[_Compared]:
    """A host's cable is compared with those of its leaf, and an uplink with all of its tier."""
    pools: dict[Hashable, list[tuple[Cable, Rate]]] = defaultdict(list)
    rates: dict[Switch | NicPort, list[float]] = defaultdict(list)
    for cable in map(fabric.upward, fabric.cables):
        if cable.rate and cable.peer is not cable.switch:
            key = fabric.tiers[cable.switch] if isinstance(cable.peer, Switch) else cable.switch
            pools[key].append((cable, cable.rate))
            for end in (cable.switch, cable.peer):
                rates[end].append(cable.rate.gbps)
    limits = {end: max(own) for end, own in rates.items() if len(own) >= _SEVERAL}
    for pool in pools.values():
        counts = Counter(rate for _, rate in pool)
        usual = max(counts, key=lambda rate: (counts[rate], rate.gbps))
        for cable, rate in pool:
            if isinstance(cable.peer, Switch):  # an older switch has no faster cable at all
                by_design = rate.gbps in (limits.get(cable.switch), limits.get(cable.peer))
            else:  # older NICs, or split cables
                by_design = counts[rate] >= _SEVERAL and 4 * counts[rate] >= len(pool)
            slower = rate.gbps < usual.gbps and counts[usual] > 1
            yield _Compared(cable, rate, usual if slower else None, by_design and rate.lanes > 1)


def _slow_links(fabric: Fabric) -> Iterator[CablingFault]:
    for cable, rate, usual, by_design in _compared(fabric):
        if usual and not by_design:
            like = f"like links run at {usual} ({usual.gbps:.0f} Gb/s). {_CHECK_CABLE}"
        elif cable.could_be:
            like = f"both ends support {cable.could_be}. {_CHECK_RATING}"
        else:
            continue
        message = f"{cable} runs at {rate} ({rate.gbps:.0f} Gb/s), and {like}"
        sure = usual and not by_design
        yield fault("slow-link", "error" if sure else "warning", [cable.peer, cable.switch], message)


def _uplinks(fabric: Fabric) -> Iterator[CablingFault]:
    for pod in _pods(fabric):
        counts = {
            lower: Counter({upper: len(fabric.between(lower, upper)) for upper in uppers})
            for lower, uppers in pod.items()
        }
        total = _usual_count(each.total() for each in counts.values())
        uppers = dict.fromkeys(upper for each in pod.values() for upper in each)
        usual = Counter({upper: _usual_count(each[upper] for each in counts.values()) for upper in uppers})
        for lower, own in counts.items():
            lacking = usual - own
            lopsided = _spread(own) > 1 >= _spread(+usual)
            if own.total() < total or any(lopsided or not own[upper] for upper in lacking):
                # Half the uplinks to every spine is how a storage leaf is built, not how cables fail.
                by_design = 2 * own.total() <= total and len(set(own.values())) == 1 and len(own) > 1
                differs = f"and like switches have {total}" if own.total() != total else "spread unevenly"
                missing = "; ".join(
                    _missing_uplinks(fabric, lower, upper, count, pod)
                    for upper, count in list(lacking.items())[:8]
                )
                yield fault(
                    "uneven-uplinks",
                    "warning" if by_design or own.total() >= total else "error",
                    [lower, *lacking],
                    f"{lower.name} has {plural(own.total(), 'uplink')}, {differs}. "
                    + (f"Missing: {missing}. " if missing else "")
                    + "Check those cables and ports.",
                )


def _spread(counts: Counter[Switch]) -> int:
    return max(counts.values(), default=0) - min(counts.values(), default=0)


def _pods(fabric: Fabric) -> list[dict[Switch, list[Switch]]]:
    """Switches that go up to mostly the same switches, each with those."""
    pods: dict[frozenset[Switch], dict[Switch, list[Switch]]] = {}
    found = {switch: uppers for switch in fabric.switches if (uppers := fabric.uppers(switch))}
    shapes = Counter(map(frozenset, found.values()))
    pod_of = {}
    for shape in sorted(shapes, key=lambda each: (-shapes[each], -len(each))):
        pod_of[shape] = next((each for each in pods if 2 * len(each & shape) > len(shape)), shape)
        pods.setdefault(pod_of[shape], {})
    for switch, uppers in found.items():
        pods[pod_of[frozenset(uppers)]][switch] = uppers
    return list(pods.values())


def _missing_uplinks(
    fabric: Fabric, lower: Switch, upper: Switch, count: int, pod: Mapping[Switch, Sequence[Switch]]
) -> str:
    near, far = _free_ports(fabric, lower, upper, pod), _free_ports(fabric, upper, lower, pod[lower])
    ends = (
        at_port(switch, " and ".join(ports) if len(ports) == count else "")
        for switch, ports in ((lower, near), (upper, far))
    )
    return f"{count} from " + " to ".join(ends)


def _free_ports(fabric: Fabric, switch: Switch, toward: Switch, like: Collection[Switch]) -> list[str]:
    """The ports that are free here, and that most like switches use toward the other."""
    others = [each for each in like if each is not switch]
    used = Counter(cable.end(each) for each in others for cable in fabric.between(each, toward))
    taken = fabric.ports_of(switch)
    return sorted(
        (port for port in used if 2 * used[port] > len(others) and port not in taken), key=natural_order
    )


def _loops(fabric: Fabric) -> Iterator[CablingFault]:
    """Leaves that are cabled to each other as a rule are a mesh or a ring, and no fault."""
    level = [
        cable
        for cable in map(fabric.upward, fabric.cables)
        if isinstance(cable.peer, Switch)
        and cable.port
        and fabric.tiers[cable.peer] == fabric.tiers[cable.switch]
    ]
    sideways = {
        end for cable in level if cable.peer is not cable.switch for end in (cable.switch, cable.peer)
    }
    rare = len(sideways) <= 2 or 2 * len(sideways) < len(fabric.leaves)
    for cable in level:
        if cable.peer is cable.switch:
            yield fault(
                "loop", "warning", [cable.switch], f"{cable} joins a switch to itself. Remove the cable."
            )
        elif rare and fabric.spines:
            message = f"{cable} joins two switches of one tier. Unless that is meant, remove the cable."
            yield fault("loop", "warning", [cable.peer, cable.switch], message)


def _two_leaves(fabric: Fabric) -> Iterator[CablingFault]:
    """In a list that people write, such as topology.conf, this is usually a slip."""
    twice = {host: nics for host, nics in fabric.hosts.items() if len(nics) > 1}
    if not any(cable.port for cable in fabric.cables) and 2 * len(twice) < len(fabric.hosts):
        for host, nics in twice.items():
            leaves = [cable.switch.name for cable in nics.values()]
            message = (
                f"{host} is listed under {' and '.join(leaves)}, and most hosts under one. Correct the list."
            )
            yield fault("two-leaves", "warning", [host, *leaves], message)


def _by_ends(fabrics: Sequence[Fabric]) -> list[dict[frozenset[Hashable], Cable]]:
    """Each one's cables. Ends are known by GUID where all have one, so that a new name is no change."""
    nodes = [node for fabric in fabrics for node in fabric.graph]
    by_guid = {kind: all(each.guid for each in nodes if isinstance(each, kind)) for kind in (Switch, NicPort)}

    def identity(node: Switch | NicPort, cable: Cable) -> Hashable:
        if by_guid[type(node)]:
            return node.guid
        if isinstance(node, Switch):
            return node.name
        return (node.host, node.rail) if node.host else (cable.switch.name, cable.port)

    def ends(cable: Cable) -> frozenset[Hashable]:
        far, near = identity(cable.peer, cable), identity(cable.switch, cable)
        return frozenset({(far, cable.peer_port), (near, cable.port)})

    return [{ends(cable): fabric.upward(cable) for cable in fabric.cables} for fabric in fabrics]


def _changes(fabric: Fabric, older: Fabric) -> Iterator[CablingFault]:
    now, then = _by_ends([fabric, older])
    added = {key: cable for key, cable in now.items() if key not in then}
    by_end = {end: key for key in added for end in key}
    for key, old in then.items():
        parts = old.peer, old.switch
        if new := now.get(key):
            if old.rate and new.rate and old.rate != new.rate:
                slower = new.rate.gbps < old.rate.gbps
                message = (
                    f"{new} ran at {old.rate}, and now runs at {new.rate}." + f" {_CHECK_CABLE}" * slower
                )
                yield fault("changed", "error" if slower else "warning", parts, message)
        elif moved := [by_end[end] for end in key if by_end.get(end) in added]:
            new = added.pop(min(moved, key=lambda each: added[each].peer.name != old.peer.name))
            yield fault(
                "changed",
                "warning",
                [*parts, new.peer, new.switch],
                f"{old} is now {new}. Check that this is meant.",
            )
        else:
            yield fault(
                "changed", "error", parts, f"{old} is gone. Check the cable, and that both ends are on."
            )
    for new in added.values():
        yield fault("changed", "warning", [new.peer, new.switch], f"{new} is new. Check that this is meant.")


_RULES: tuple[Callable[[Fabric], Iterable[CablingFault]], ...] = (
    check_rails,
    _inactive,
    _slow_links,
    _uplinks,
    _loops,
    _two_leaves,
)
