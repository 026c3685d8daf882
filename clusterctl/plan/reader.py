"""A step's own and inherited values, for a host or a rank, each rendered only as often as needed."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Host
from clusterctl.model.text import resolve
from clusterctl.model.units import format_cpulist
from clusterctl.plan.hosts import Inventory
from clusterctl.plan.verb import Block, BoundRank, ByHost, FigureBound
from clusterctl.playbook.fields import Text
from clusterctl.playbook.modifiers import Expectations, Modifiers, OfMedian, Retries, RetrySpec, Timeout
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.reading import emptied, nested_keys, read
from clusterctl.playbook.templates import Namespaces
from clusterctl.topology import Machine

_MODIFIERS = frozenset(Modifiers.model_fields)
_SWITCHES = ("keep_going", "drop_failed", "always", "exclusive")
_SIDES: tuple[Literal["min", "max"], ...] = ("min", "max")
_EXPECT, _DURATION = Expectations | None, Timeout | None
_NO_RETRY = RetrySpec.model_construct(count=0, delay=0, spares=None)


@dataclass(frozen=True, slots=True)
class Frame:
    namespaces: Mapping[str, Mapping[str, Any]]  # those that are the same on every host
    layers: Mapping[str, tuple[Node, ...]] = field(default_factory=dict)  # by modifier, outermost first
    conditions: tuple[Node, ...] = ()  # every `when` on the way here
    hosts: tuple[Host, ...] = ()  # used when no `hosts` modifier applies
    confined: bool = False  # no `hosts` modifier may reach past `hosts`
    groups: tuple[str, ...] = ()
    within: tuple[Block, ...] = ()
    selection: Node | None = None  # the innermost `hosts`, even where the frame is confined
    peers: Collection[str] = ()  # under `each_host`, all of its hosts
    reserved: Collection[str] = ()  # spares, which wait until a host fails
    nested: bool = False  # inside a build or a gate

    @property
    def matrix(self) -> Mapping[str, Any]:
        return self.namespaces.get("matrix", {})

    def modifier(self, key: str) -> Node | None:
        """The innermost value of a modifier that replaces what it inherits."""
        nodes = self.layers.get(key)
        return nodes[-1] if nodes else None

    def entering(self, node: Node) -> Self:
        """With the modifiers of a playbook, group or step."""
        layers = dict(self.layers)
        for key, own in node.entries.items():
            if key in _MODIFIERS:
                layers[key] = () if own.value is None else (*layers.get(key, ()), own)
        when = node.get("when")
        conditions = (*self.conditions, when) if when else self.conditions
        return replace(
            self, layers=layers, conditions=conditions, selection=node.get("hosts") or self.selection
        )

    def without(self, *keys: str) -> Self:
        return replace(self, layers={key: nodes for key, nodes in self.layers.items() if key not in keys})

    def seeing(self, **namespaces: Mapping[str, Any]) -> Self:
        return replace(self, namespaces={**self.namespaces, **namespaces})

    def on(self, hosts: tuple[Host, ...]) -> Self:
        """Confined to these hosts."""
        return replace(self.without("hosts"), hosts=hosts, confined=True)


T = TypeVar("T")

_PER_HOST = frozenset({"host", "run"})  # run.dir differs by host
_RANK_FIELDS = {
    "rank": "rank",
    "local": "local_rank",
    "local_size": "local_size",
    "world_size": "world_size",
    "gpu": "binding.gpu",
    "numa": "binding.numa",
    "cpus": "binding.cpus",
    "nics": "binding.nics",
}
_rank_values = attrgetter(*_RANK_FIELDS.values())


class HostDependentError(InputError):
    """A mistake for these hosts, which other hosts might not show."""


class _Memo:
    """A value's renderings, by just what its templates read: `rank.numa` has few, however many ranks."""

    def __init__(self, node: Node, kind: Any, by_host: frozenset[str]) -> None:
        self.kind = kind
        self.node = node = emptied(node, nested_keys(kind)) if node.entries else node
        self.per_host = not by_host.isdisjoint(node.uses)
        paths = [_RANK_FIELDS.get(name, "rank") for space, name in node.reads if space == "rank"]
        self.rank_key = attrgetter(*paths) if paths else None
        self.values: dict[tuple[Any, Any], Any] = {}


class Reader:
    def __init__(
        self,
        frame: Frame,
        hosts: Sequence[Host],
        inventory: Inventory,
        folder_of: Callable[[Node], Path],
        ship: Callable[[Host, Path], str],
    ) -> None:
        self.frame = frame
        self._index = {host.name: index for index, host in enumerate(hosts)}
        self._varying = {name: space for name, space in frame.namespaces.items() if isinstance(space, ByHost)}
        self._by_host = _PER_HOST.union(self._varying)
        self._inventory = inventory
        self._folder_of = folder_of
        self._ship = ship
        self._memos: dict[tuple[Node, int], _Memo] = {}
        self._spaces: dict[str, Namespaces] = {}
        self._machines: dict[str, tuple[Machine, Path | None]] = {}

    def read(self, node: Node, kind: type[T] | Any, at: Host | BoundRank | None = None) -> T:
        # By id, since a deep type is slow to hash. The memo keeps the type alive.
        memo = self._memos.get((node, id(kind))) or self._memos.setdefault(
            (node, id(kind)), _Memo(node, kind, self._by_host)
        )
        bound, host = (at, at.host) if isinstance(at, BoundRank) else (None, at)
        key = (
            host.name if host and memo.per_host else None,
            (memo.rank_key(bound),) if bound and memo.rank_key else None,
        )
        if key not in memo.values:
            if bound and memo.rank_key:
                memo.values[key] = self.for_rank(memo.node, kind, bound.host, _rank_space(bound))
            elif host and memo.per_host:
                memo.values[key] = _for_host(memo.node, kind, self._host_spaces(host))
            else:
                memo.values[key] = read(node, kind, self.frame.namespaces)
        value: T = memo.values[key]
        return value

    def for_rank(self, node: Node, kind: type[T] | Any, host: Host, rank: Mapping[str, Any]) -> T:
        spaces = self.frame.namespaces if self._by_host.isdisjoint(node.uses) else self._host_spaces(host)
        value: T = _for_host(node, kind, {**spaces, "rank": rank})
        return value

    def modifier(self, key: str, kind: type[T] | Any, at: Host | BoundRank | None = None) -> T | None:
        node = self.frame.modifier(key)
        return None if node is None else self.read(node, kind, at)

    def machine(self, host: Host) -> Machine:
        return self._topology(host)[0]

    def _topology(self, host: Host) -> tuple[Machine, Path | None]:
        if host.name not in self._machines:
            node, path = self.frame.modifier("topology"), None
            if node is not None:
                spaces = {**self.frame.namespaces, "host": self._facts(host)}
                name: str | None = (_for_host if "host" in node.uses else read)(node, Text | None, spaces)
                path = resolve(self._folder_of(node), name) if name else None
                # Path.exists raises for a name that is too long.
                if path and not (self._inventory.given or os.path.exists(path)):  # noqa: PTH110
                    raise node.error(
                        f"the topology file {path} does not exist", "it is relative to the playbook"
                    )
            self._machines[host.name] = self._inventory.machine(host, path), path
        return self._machines[host.name]

    def _facts(self, host: Host) -> dict[str, Any]:
        return {
            "name": host.name,
            "ip": host.ip,
            "index": self._index.get(host.name, 0),
            "labels": host.labels,
            "arch": host.arch,
            "accelerator": host.accelerator,
            "python": host.python,
            "versions": host.versions,
        }

    def _host_spaces(self, host: Host) -> Namespaces:
        if host.name not in self._spaces:
            machine, path = self._topology(host)
            facts = self._facts(host) | {
                "accelerator": host.accelerator or machine.accelerator,
                "gpus": len(machine.gpus),
                "topology_file": self._ship(host, path) if path else None,
            }
            run = self.frame.namespaces["run"]
            self._spaces[host.name] = {
                **self.frame.namespaces,
                **{name: space.each.get(host.name, space) for name, space in self._varying.items()},
                "host": facts,
                "run": {**run, "dir": host.run_dir(run["id"])},
            }
        return self._spaces[host.name]


def _for_host(node: Node, kind: Any, spaces: Namespaces) -> Any:
    try:
        return read(node, kind, spaces)
    except InputError as error:
        whose = f" (on {spaces['host']['name']})" if "host" in spaces else ""
        raise HostDependentError(error.message + whose, where=error.where, hint=error.hint) from None


def _rank_space(bound: BoundRank) -> dict[str, Any]:
    return dict(zip(_RANK_FIELDS, _rank_values(bound), strict=True)) | {
        "cpus": format_cpulist(bound.binding.cpus)
    }


def own(step: Node, key: str, kind: Any, frame: Frame, default: Any) -> Any:
    """A key that no other step inherits."""
    node = step.get(key)
    return default if node is None else read(node, kind, frame.namespaces)


def retry_spec(step: Node, frame: Frame) -> RetrySpec:
    given: int | RetrySpec = own(step, "retries", Retries, frame, _NO_RETRY)
    return RetrySpec.model_construct(count=given, delay=0, spares=None) if isinstance(given, int) else given


def control_keys(step: Node, frame: Frame) -> dict[str, Any]:
    """The fields of `Control`, but for `spares`, which are hosts."""
    retry = retry_spec(step, frame)
    keys = {key: own(step, key, bool, frame, False) for key in _SWITCHES}
    if frame.nested and (keys["drop_failed"] or retry.spares):
        key = "spares" if retry.spares else "drop_failed"
        raise step.error(f"`{key}` cannot be used inside a build or a gate", "its hosts are fixed")
    repeat_for_s = own(step, "repeat_for", _DURATION, frame, None)
    return keys | {"retries": retry.count, "retry_delay_s": retry.delay, "repeat_for_s": repeat_for_s}


def expectations(step: Node, read: Callable[[Node, Any], Any]) -> tuple[FigureBound, ...]:
    given = read(step["expect"], _EXPECT) if step.get("expect") else None
    return tuple(
        FigureBound(figure, side, limit.percent, True)
        if isinstance(limit, OfMedian)
        else FigureBound(figure, side, limit)
        for figure, limits in (given or {}).items()
        for side in _SIDES
        if (limit := getattr(limits, side)) is not None
    )
