"""NICs that are on the wrong leaf or on none, found by comparing each host with those of its leaf group."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from clusterctl.fabric.model import Fabric, NicPort, Switch, SwitchGroup, at_port, fault
from clusterctl.model.records import CablingFault

T = TypeVar("T", bound=Hashable)


def check_rails(fabric: Fabric) -> Iterator[CablingFault]:
    if not any(cable.port for cable in fabric.cables):
        return  # a list of hosts under switches, which knows no NICs
    homes = {group: _homes(fabric, group) for group in fabric.leaf_groups}
    for group, home in homes.items():
        hosts = _like_hosts(fabric, group, home)
        crossed = [each for host in hosts for each in _crossed(fabric, host, home)]
        if 3 * len(crossed) <= len(hosts):  # or the group was never meant to have rails
            yield from crossed
        for host in hosts:
            yield from _missing_nics(fabric, host, home)
    railed = {group: frozenset(home) for group, home in homes.items() if len(set(home.values())) > 1}
    usual = max(
        Counter(railed.values()).items(),
        key=lambda each: (each[1], len(each[0])),
        default=(frozenset[str](), 0),
    )[0]
    for group, rails in railed.items():
        if rails < usual and len(usual - rails) <= max(1, len(usual) // 4):
            yield fault(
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
        yield fault("crossed-rails", "error", [host, *leaves], f"{found}. {advice}.")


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
        there = fabric.ports_of(leaf).get(port)
        if isinstance(there, NicPort) and not there.host:
            continue  # it is cabled, and has lost its name
        like = [nic.device for nic in fabric.nics_on(leaf) if nic.rail == rail]
        if len(like) < 3 and len(set(home.values())) == 1:
            continue  # two hosts with a second NIC make no rule
        expected = at_port(leaf, "" if there else port)
        yield fault(
            "missing-link",
            "error",
            [host, leaf],
            f"{host} {_most(like)} has no link; it belongs on {expected}. "
            f"Check the cable, and `ibstat` on {host}.",
        )


def _most(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]
