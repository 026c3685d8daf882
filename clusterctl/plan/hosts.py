"""The hosts that a plan may use: a connected fleet's, or ones imagined for an offline plan."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

from clusterctl import topology
from clusterctl.fleet.fleet import Fleet
from clusterctl.fleet.names import match, member_name, short_name
from clusterctl.model.hosts import Host
from clusterctl.model.paths import short_hostname
from clusterctl.playbook.hosts import HostSelector
from clusterctl.topology import Machine


class Inventory(ABC):
    fleet: Fleet | None = None
    given: Machine | None = None  # --topology: it outranks the playbook's, which then need not exist

    def __init__(self, only: HostSelector | None) -> None:
        self.only = only  # --hosts: it replaces the playbook's `hosts`, and no step reaches past it
        self.slots: dict[str, int] = {}
        self.left_out: dict[str, str] = {}
        self._files: dict[Path, Machine] = {}

    @abstractmethod
    def select(self, selector: HostSelector) -> tuple[Host, ...]: ...

    @abstractmethod
    def machine(self, host: Host, file: Path | None) -> Machine: ...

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
        self._allowed = set(match(only, fleet.members)) if only else None
        self._combined: dict[tuple[Path, object], Machine] = {}

    def select(self, selector: HostSelector) -> tuple[Host, ...]:
        members = self.fleet.members
        self.slots |= {member_name(name, members): count for name, count in selector.slots.items()}
        names = _within(match(selector, members), self._allowed)
        if new := [name for name in names if name not in self.hosts and name not in self.left_out]:
            attached = self.fleet.attach(new, skip_unreachable=self._skip_unreachable)
            self.hosts |= {host.name: host for host in attached.hosts}
            self.left_out |= attached.left_out
        return tuple(self.hosts[name] for name in names if name not in self.left_out)

    def machine(self, host: Host, file: Path | None) -> Machine:
        live = self.fleet.machine(host.name)
        if file is None:
            return live
        key = file, live.bind_key
        if key not in self._combined:
            self._combined[key] = topology.combine(self._load(file), live)
        return self._combined[key]


class OfflineInventory(Inventory):
    """Named hosts are taken on trust. Labels cannot be known, so they select every host."""

    def __init__(self, only: HostSelector | None = None, file: Path | None = None) -> None:
        super().__init__(only)
        self.given = self._load(file) if file else None
        self._unknown = Machine.unknown()
        self._all = only.names if only else ()
        self._allowed = set(map(short_name, self._all)) or None

    def select(self, selector: HostSelector) -> tuple[Host, ...]:
        self.slots |= {short_name(name): count for name, count in selector.slots.items()}
        self._all = self._all or selector.names or (short_hostname(),)
        accelerator = self.given.accelerator if self.given else None
        names = list(dict.fromkeys(map(short_name, selector.names or self._all)))
        return tuple(
            Host(name, ip=name, labels=selector.labels, accelerator=accelerator)
            for name in _within(names, self._allowed)
        )

    def machine(self, host: Host, file: Path | None) -> Machine:
        return self.given or (self._load(file) if file else self._unknown)


def _within(names: Sequence[str], allowed: Collection[str] | None) -> Sequence[str]:
    return names if allowed is None else [name for name in names if name in allowed]
