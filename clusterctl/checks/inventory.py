"""`inventory`: what each host holds. It shows the readings of the health checks, and judges nothing."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from clusterctl.checks import engine
from clusterctl.checks.gpu import Accelerators
from clusterctl.checks.policy import DEADLINE_S
from clusterctl.model.health import Component, HostFinding, HostInventory
from clusterctl.model.paths import short_hostname

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

COLUMNS = ("host", *(each.name for each in dataclasses.fields(Component)), "unread")
_CHECKS = ("system", "accelerators", "rdma")


def inventory_here() -> tuple[HostInventory, ...]:
    return (_listed(short_hostname(), engine.collect_here(_CHECKS, os.environ, DEADLINE_S)),)


def inventory_of(
    fleet: Fleet, hosts: Sequence[str], cancel: threading.Event | None = None
) -> tuple[HostInventory, ...]:
    answers = engine.collect_from(fleet, hosts, _CHECKS, DEADLINE_S, cancel=cancel)
    return tuple(
        _listed(host, answers.values[host])
        if host in answers.values
        else HostInventory(host, (), {"host": answers.errors[host].message})
        for host in hosts
    )


def inventory_of_cluster(address: str | None, selector: str | None) -> tuple[HostInventory, ...]:
    from clusterctl.fleet.fleet import open_fleet
    from clusterctl.fleet.names import match
    from clusterctl.playbook.hosts import HostSelector, parse_hosts
    from clusterctl.store import new_run_id

    chosen = parse_hosts(selector) if selector is not None else HostSelector()
    with open_fleet(address, run_id=new_run_id(), purpose="inventory") as fleet:
        attached = fleet.attach(match(chosen, fleet.members, drained=True), skip_unreachable=True)
        silent = (HostInventory(host, (), {"host": why}) for host, why in attached.left_out.items())
        return (*inventory_of(fleet, [host.name for host in attached.hosts]), *silent)


def _listed(host: str, collected: engine.Collected) -> HostInventory:
    components: list[Component] = []
    unread = {}
    for name, data in collected.items():
        if isinstance(data, engine.Unread | HostFinding):
            unread[name] = data.why if isinstance(data, engine.Unread) else data.message
        elif isinstance(data, Accelerators) and data.trouble and not data.gpus:
            unread[name] = data.trouble[1]
        elif listing := engine.CHECKS[name].components:
            components += listing(data)
        gpus = data.gpus if isinstance(data, Accelerators) else ()
        for gpu in (gpu for gpu in gpus if not gpu.serial):
            if gpu.trouble and gpu.trouble[0] != "withheld":
                unread[gpu.device] = gpu.trouble[1]
    return HostInventory(host, tuple(components), unread)


def rows(hosts: Iterable[HostInventory]) -> list[tuple[str, ...]]:
    """Under COLUMNS: one for each component, and one for each thing that was not read."""
    found: list[tuple[str, ...]] = []
    for each in hosts:
        found += [(each.host, *dataclasses.astuple(component), "") for component in each.components]
        found += [(each.host, name, *[""] * (len(COLUMNS) - 3), why) for name, why in each.why_unread.items()]
    return found


def like_hosts(hosts: Iterable[HostInventory]) -> list[tuple[list[str], Counter[Component]]]:
    """Hosts that hold the same, the largest group first, with how many they have of each component."""
    groups = defaultdict(list)
    counts = {}
    for each in hosts:
        own = each.counted()
        key = frozenset(own.items())
        groups[key].append(each.host)
        counts[key] = own
    return sorted(
        ((names, counts[key]) for key, names in groups.items() if key), key=lambda group: -len(group[0])
    )
