"""The hosts that a plan may use: a connected fleet's, or ones imagined for an offline plan."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from clusterctl import topology
from clusterctl.fleet.fleet import Fleet
from clusterctl.fleet.names import drained_hosts, excluded, host_names, match
from clusterctl.model.errors import UnreachableError
from clusterctl.model.hosts import Host, HostNames, short_name
from clusterctl.model.paths import short_hostname
from clusterctl.playbook.hosts import HostSelector
from clusterctl.topology import Machine


class Inventory(ABC):
    fleet: Fleet | None = None
    given: Machine | None = None  # --topology: it outranks the playbook's, which then need not exist

    def __init__(self, only: HostSelector | None) -> None:
        self.only = only  # --hosts: it replaces the playbook's `hosts`, and no step reaches past it
        self.slots: dict[str, int] = {}
        self.left_out: dict[str, str] = {}  # each with the reason: unreachable, or busy
        self.drained: dict[str, str] = {}  # those that a selection passed over
        self._allowed: Collection[str] | None = None  # by --hosts; None: any host that is not excluded
        self._excluded: set[str] = set()
        self._files: dict[Path, Machine] = {}

    @abstractmethod
    def select(self, selector: HostSelector) -> tuple[Host, ...]: ...

    @abstractmethod
    def spares(self, selector: HostSelector) -> tuple[str, ...]:
        """Hosts that may replace a failed one. They are not contacted. Of --hosts, only exclusions count."""

    @abstractmethod
    def machine(self, host: Host, file: Path | None) -> Machine: ...

    def only_left_out(self, selector: HostSelector) -> Sequence[str]:
        """The selected hosts, if all of them were left out."""
        return ()

    def _within(self, names: Sequence[str]) -> list[str]:
        allowed = self._allowed
        return [name for name in names if name not in self._excluded and (allowed is None or name in allowed)]

    def _load(self, file: Path) -> Machine:
        if file not in self._files:
            self._files[file] = topology.load(file)
        return self._files[file]


class LiveInventory(Inventory):
    fleet: Fleet

    def __init__(
        self, fleet: Fleet, only: HostSelector | None = None, *, skip_unreachable: bool = False
    ) -> None:
        super().__init__(only)
        self.fleet = fleet
        self.hosts: dict[str, Host] = {}
        self._skip_unreachable = skip_unreachable
        self.unreachable: dict[str, str] = {}
        self._excluded = excluded(only, fleet.members) if only else set()
        allowed = match(only, fleet.members, drained=True) if only else ()  # it refuses a bad exclusion
        self._allowed = set(allowed) if only and not only.relative else None
        self._combined: dict[tuple[Path, object], Machine] = {}

    def select(self, selector: HostSelector) -> tuple[Host, ...]:
        members = self.fleet.members
        known = host_names(members)
        self.slots |= {known.find(name) or name: count for name, count in selector.slots.items()}
        named = bool(self.only and self.only.names)  # --hosts names every host that a step can reach
        names = self._within(match(selector, members, drained=named))
        drained = {} if named else drained_hosts(selector, members)
        self.drained |= {name: drained[name] for name in self._within(list(drained))}
        if new := [name for name in names if name not in self.hosts and name not in self.left_out]:
            self.left_out |= self.attach(new, skip_unreachable=self._skip_unreachable)
        return tuple(self.hosts[name] for name in names if name not in self.left_out)

    def spares(self, selector: HostSelector) -> tuple[str, ...]:
        members = self.fleet.members
        try:
            names = match(selector, members)
        except UnreachableError:  # the job can start without spares, and the plan warns of it
            return ()
        free = {name for name, member in members.items() if not member.drained} - self._excluded
        return tuple(name for name in names if name in free)

    def only_left_out(self, selector: HostSelector) -> Sequence[str]:
        names = self._within(match(selector, self.fleet.members))
        return names if all(name in self.left_out for name in names) else ()

    def attach(self, names: Sequence[str], *, skip_unreachable: bool = True) -> dict[str, str]:
        """Contact hosts, lost ones too. Returns those that do not answer, each with the reason."""
        attached = self.fleet.attach(names, skip_unreachable=skip_unreachable)
        self.hosts |= {host.name: host for host in attached.hosts}
        silent = dict(attached.left_out)
        self.unreachable = {name: why for name, why in self.unreachable.items() if name not in names} | silent
        return silent

    def machine(self, host: Host, file: Path | None) -> Machine:
        live = self.fleet.machine(host.name)
        if file is None:
            return live
        key = file, live.bind_key
        if key not in self._combined:
            self._combined[key] = topology.combine(self._load(file), live)
        return self._combined[key]


class OfflineInventory(Inventory):
    """Named hosts are taken on trust. Labels cannot be known, so they select every host and exclude none."""

    def __init__(self, only: HostSelector | None = None, file: Path | None = None) -> None:
        super().__init__(only)
        self.given = self._load(file) if file else None
        self._unknown = Machine.unknown()
        self._hosts: dict[str, Host] = {}
        self._spelling: dict[str, str] = {}
        self._all: Sequence[str] = ()
        if only and only.names:
            self._allowed = {host.name for host in self.select(only)}

    def select(self, selector: HostSelector) -> tuple[Host, ...]:
        self._learn(selector.names or (() if self._all else (short_hostname(),)))
        self.slots |= {
            self._spelling[name]: count for name, count in selector.slots.items() if selector.names
        }
        names = (
            list(dict.fromkeys(self._spelling[name] for name in selector.names))
            or self._all
            or list(self._hosts)
        )
        by_name = {text: each for text, each in selector.without.items() if each.names}
        if by_name and selector.names:
            names = match(HostSelector(tuple(names), without=by_name), self._hosts)
        elif by_name:  # the cluster may have hosts that we have not heard of
            out = excluded(selector, self._hosts)
            names = [name for name in names if name not in out]
        self._all = self._all or names
        self._excluded = excluded(self.only, self._hosts) if self.only else set()
        hosts = (self._hosts[name] for name in self._within(names))
        return tuple(replace(host, labels=selector.labels) if selector.labels else host for host in hosts)

    def spares(self, selector: HostSelector) -> tuple[str, ...]:
        known = host_names(self._hosts)
        names = [known.find(name) or name for name in selector.names]
        hosts = {name: Host(name, name) for name in names}
        out = excluded(selector, hosts) | excluded(self.only or selector, hosts)
        return tuple(name for name in names if name not in out)

    def _learn(self, names: Sequence[str]) -> None:
        """A host goes by its short name, as in a cluster, unless one in another domain shares that."""
        if self._spelling.keys() >= set(names):
            return
        full = Counter(short_name(name) for name in {name.lower() for name in names if "." in name})
        known, new = HostNames(list(self._spelling)), dict[str, str]()
        for name in names:
            if name in self._spelling:
                continue
            short = short_name(name)
            shared = full[short.lower()] > 1 or (short in self._hosts and short.lower() not in new)
            own = name if shared else short
            own = self._spelling.get(known.find(name) or "") or new.setdefault(own.lower(), own)
            self._spelling[name] = own
            self._hosts.setdefault(
                own, Host(own, own, accelerator=self.given.accelerator if self.given else None)
            )

    def machine(self, host: Host, file: Path | None) -> Machine:
        return self.given or (self._load(file) if file else self._unknown)
