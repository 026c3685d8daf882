"""Cabling faults, found by comparing each host, leaf and cable with its like."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

from clusterctl.fabric.model import Cable, Fabric, NicPort, Switch, SwitchGroup, at_port
from clusterctl.model.hosts import natural_order
from clusterctl.model.records import CablingFault
from clusterctl.model.units import plural

T = TypeVar("T", bound=Hashable)
Severity = Literal["error", "warning"]
_CHECK_CABLE = "Reseat the cable at both ends, and replace it if that does not help."


def lint(fabric: Fabric, older: Fabric | None = None) -> list[CablingFault]:
    faults = [fault for rule in _RULES for fault in rule(fabric)]
    faults += _changes(fabric, older) if older else ()
    return sorted(faults, key=lambda each: (each.severity, each.rule, natural_order(each.message)))


def not_checked(fabric: Fabric) -> Iterator[str]:
    """What this source cannot show, so that no findings is not taken for no faults."""
    if not any(cable.rate for cable in fabric.cables):
        yield "the source gives no link speeds, so slow links were not looked for"
    if not any(cable.port and isinstance(cable.peer, Switch) for cable in fabric.cables):
        yield "the source lists no cables between switches, so uplinks were not checked"
    if unnamed := sum(nic.host is None for nic in fabric.nics):
        yield (
            f"the rails of {plural(unnamed, 'NIC')} with no host name were not checked; "
            "add --hosts all to find them by GUID"
        )


def _fault(
    rule: str, severity: Severity, nodes: Iterable[Switch | NicPort | str], message: str
) -> CablingFault:
    names = (each if isinstance(each, str) else getattr(each, "host", None) or each.name for each in nodes)
    return CablingFault(rule, severity, tuple(dict.fromkeys(names)), message)


def _most(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def _usual_count(counts: Iterable[int]) -> int:
    """Of two counts that are equally common the larger is right, since cables fail and do not appear."""
    return max(Counter(counts).items(), key=lambda each: each[::-1])[0]


def _taken(fabric: Fabric, switch: Switch) -> dict[str, Switch | NicPort]:
    return {
        cable.end(switch): peer for peer in fabric.graph[switch] for cable in fabric.between(switch, peer)
    }


def _rails(fabric: Fabric) -> Iterator[CablingFault]:
    if not any(cable.port for cable in fabric.cables):
        return  # a list of hosts under switches, which knows no NICs
    homes = {group: _homes(fabric, group) for group in fabric.leaf_groups}
    for group, home in homes.items():
        hosts = _like_hosts(fabric, group, home)
        crossed = [fault for host in hosts for fault in _crossed(fabric, host, home)]
        if 3 * len(crossed) <= len(hosts):  # or the group was never meant to have rails
            yield from crossed
        missing = [list(_missing_nics(fabric, host, home)) for host in hosts]
        yield from (fault for faults in missing for fault in faults)
    railed = {group: frozenset(home) for group, home in homes.items() if len(set(home.values())) > 1}
    usual = max(
        Counter(railed.values()).items(),
        key=lambda each: (each[1], len(each[0])),
        default=(frozenset[str](), 0),
    )[0]
    for group, rails in railed.items():
        if rails < usual and len(usual - rails) <= max(1, len(usual) // 4):
            yield _fault(
                "missing-link",
                "warning",
                group.switches,
                f"The hosts under {group.switches[0].name} have {len(rails)} rails, "
                f"and other hosts have {len(usual)}: "
                f"no leaf has their {', '.join(sorted(usual - rails))}. "
                "Check whether a leaf is off, or has lost all its uplinks.",
            )


def _homes(fabric: Fabric, group: SwitchGroup) -> dict[str, Switch]:
    """For each rail that most of a group's hosts have, the leaf that most of them connect it to."""
    leaves = defaultdict(list)
    for host in group.hosts:
        for nic, cable in fabric.hosts[host].items():
            leaves[nic.rail].append(cable.switch)
    return {
        rail: home
        for rail, found in leaves.items()
        if found.count(home := _most(found)) >= max(2, 2 * len(group.hosts) / 3 - 1e-9)
    }


def _like_hosts(fabric: Fabric, group: SwitchGroup, home: Mapping[str, Switch]) -> list[str]:
    """A management or storage host on a compute leaf has fewer NICs, and another kind of name."""
    kinds = {host: re.sub(r"\d+", "", host.lower()) for host in group.hosts}
    usual = _most(kinds.values()) if kinds else ""
    least = len(home) - len(home) // 4
    return [host for host in group.hosts if kinds[host] == usual or len(fabric.hosts[host]) >= least]


def _crossed(fabric: Fabric, host: str, home: Mapping[str, Switch]) -> Iterator[CablingFault]:
    nics = fabric.hosts[host]
    wrong = {
        nic: cable for nic, cable in nics.items() if home.get(nic.rail, cable.switch) is not cable.switch
    }
    renumbered = any(nic.rail not in home for nic in nics) and not home.keys() <= {nic.rail for nic in nics}
    if wrong and not renumbered:
        found = "; ".join(
            f"{at_port(nic, cable.peer_port)} is on {at_port(cable.switch, cable.port)}, "
            f"but its rail is on {home[nic.rail].name}"
            for nic, cable in wrong.items()
        )
        swapped = len(wrong) == 2 and {home[nic.rail] for nic in wrong} == {
            each.switch for each in wrong.values()
        }
        advice = (
            "Swap the two cables, unless the NICs' names are swapped in the host"
            if swapped
            else "Move each cable to its rail's leaf"
        )
        leaves = [each for nic, cable in wrong.items() for each in (cable.switch, home[nic.rail])]
        yield _fault("crossed-rails", "error", [host, *leaves], f"{found}. {advice}.")


def _missing_nics(fabric: Fabric, host: str, home: Mapping[str, Switch]) -> Iterator[CablingFault]:
    """A host's cables usually have the same port number on every leaf, which tells where one is missing."""
    nics = fabric.hosts[host]
    if len(nics) >= len(home):
        return
    lacking = Counter(home.values()) - Counter(cable.switch for cable in nics.values())
    port, rails = _most(cable.port for cable in nics.values()), {nic.rail for nic in nics}
    for rail, leaf in home.items():
        if rail in rails or not lacking[leaf]:
            continue
        there = _taken(fabric, leaf).get(port)
        if isinstance(there, NicPort) and not there.host:
            continue  # it is cabled, and has lost its name
        like = [nic.device for nic in fabric.nics_on(leaf) if nic.rail == rail]
        if len(like) < 3 and len(set(home.values())) == 1:
            continue  # two hosts with a second NIC make no rule
        expected = at_port(leaf, "" if there else port)
        yield _fault(
            "missing-link",
            "error",
            [host, leaf],
            f"{host} {_most(like)} has no link; it belongs on {expected}. "
            f"Check the cable, and `ibstat` on {host}.",
        )


def _slow_links(fabric: Fabric) -> Iterator[CablingFault]:
    """A host's cable is compared with those of its leaf, and an uplink with all of its tier."""
    pools: dict[Hashable, list[Cable]] = defaultdict(list)
    for cable in map(fabric.upward, fabric.cables):
        if cable.rate and cable.peer is not cable.switch:
            tier = (
                max(fabric.tiers[cable.switch], fabric.tiers[cable.peer])
                if isinstance(cable.peer, Switch)
                else None
            )
            pools[cable.switch if tier is None else tier].append(cable)
    for pool in pools.values():
        counts = Counter(cable.rate for cable in pool if cable.rate)
        usual = max(counts, key=lambda rate: (counts[rate], rate.gbps))
        for cable in pool:
            assert cable.rate
            count = counts[cable.rate]
            by_design = count >= 3 and 4 * count >= len(pool)
            ends = cable.peer, cable.switch
            runs = f"{cable} runs at {cable.rate} ({cable.rate.gbps:.0f} Gb/s)"
            if cable.rate.gbps < usual.gbps and counts[usual] > 1 and not by_design:
                like = f"like links run at {usual} ({usual.gbps:.0f} Gb/s)"
                yield _fault("slow-link", "error", ends, f"{runs}, and {like}. {_CHECK_CABLE}")
            elif cable.could_be:
                advice = "Check the cable's rating, and the speeds that the ports allow."
                yield _fault(
                    "slow-link", "warning", ends, f"{runs}, and both ends support {cable.could_be}. {advice}"
                )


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
            if own.total() < total or any(not own[upper] for upper in lacking):
                # Half the uplinks to every spine is how a storage leaf is built, not how cables fail.
                by_design = 2 * own.total() <= total and len(set(own.values())) == 1 and len(own) > 1
                missing = "; ".join(
                    _missing_uplinks(fabric, lower, upper, count, pod)
                    for upper, count in list(lacking.items())[:8]
                )
                yield _fault(
                    "uneven-uplinks",
                    "warning" if by_design or own.total() >= total else "error",
                    [lower, *lacking],
                    f"{lower.name} has {plural(own.total(), 'uplink')}, and like switches have {total}. "
                    + (f"Missing: {missing}. " if missing else "")
                    + "Check those cables and ports.",
                )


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
    taken = _taken(fabric, switch)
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
            yield _fault(
                "loop", "warning", [cable.switch], f"{cable} joins a switch to itself. Remove the cable."
            )
        elif rare and fabric.spines:
            message = f"{cable} joins two switches of one tier. Unless that is meant, remove the cable."
            yield _fault("loop", "warning", [cable.peer, cable.switch], message)


def _two_leaves(fabric: Fabric) -> Iterator[CablingFault]:
    """In a list that people write, such as topology.conf, this is usually a slip."""
    twice = {host: nics for host, nics in fabric.hosts.items() if len(nics) > 1}
    if not any(cable.port for cable in fabric.cables) and 2 * len(twice) < len(fabric.hosts):
        for host, nics in twice.items():
            leaves = [cable.switch.name for cable in nics.values()]
            message = (
                f"{host} is listed under {' and '.join(leaves)}, and most hosts under one. Correct the list."
            )
            yield _fault("two-leaves", "warning", [host, *leaves], message)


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
                yield _fault("changed", "error" if slower else "warning", parts, message)
        elif moved := [by_end[end] for end in key if by_end.get(end) in added]:
            new = added.pop(min(moved, key=lambda each: added[each].peer.name != old.peer.name))
            yield _fault(
                "changed",
                "warning",
                [*parts, new.peer, new.switch],
                f"{old} is now {new}. Check that this is meant.",
            )
        else:
            yield _fault(
                "changed", "error", parts, f"{old} is gone. Check the cable, and that both ends are on."
            )
    for new in added.values():
        yield _fault("changed", "warning", [new.peer, new.switch], f"{new} is new. Check that this is meant.")


_RULES: tuple[Callable[[Fabric], Iterable[CablingFault]], ...] = (
    _rails,
    _slow_links,
    _uplinks,
    _loops,
    _two_leaves,
)
