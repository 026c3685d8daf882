"""A playbook and its hosts' facts to the very cells that `apply` executes."""

import gc
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clusterctl.fleet.names import left_out_lines
from clusterctl.model.errors import InputError, UnreachableError
from clusterctl.model.hosts import Host
from clusterctl.plan.hosts import Inventory
from clusterctl.plan.placement import BindCache
from clusterctl.plan.reader import Frame, HostDependentError, Reader
from clusterctl.plan.scope import CellScope
from clusterctl.plan.verb import Block, Cell
from clusterctl.plan.verbs import VERBS
from clusterctl.playbook.fields import Texts
from clusterctl.playbook.hosts import HostSelector, parse_hosts
from clusterctl.playbook.loading import GROUP, Playbook, verb_of
from clusterctl.playbook.modifiers import Matrix, Retries
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.reading import read
from clusterctl.playbook.templates import as_text

MAX_CELLS = 10_000
HOST_KEY = "host"  # the matrix key that `each_host` adds


@dataclass(frozen=True, slots=True)
class Plan:
    cells: tuple[Cell, ...]
    warnings: tuple[str, ...]  # those of no one cell


@dataclass(frozen=True, slots=True)
class Placed:
    """A step that is no group, with all that it inherits: `Planner.cell` can plan it again and again.

    To vary it, replace `step` (see `Node.having` and `Node.without`) or `frame`.
    """

    step: Node
    frame: Frame  # before the step's own modifiers and matrix

    @property
    def name(self) -> str:
        return as_text(self.step["name"].value)

    @property
    def verb(self) -> str:
        return verb_of(self.step)


@contextmanager
def _without_collection() -> Iterator[None]:
    """A large plan is many objects that all stay, so looking among them for garbage is wasted."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Planner:
    def __init__(
        self, playbook: Playbook, inventory: Inventory, run_id: str, *, rehearsal: bool = False
    ) -> None:
        """In a rehearsal the hosts are placeholders, so what is wrong only for them is let pass."""
        playbook.require_vars()
        self.playbook = playbook
        self.inventory = inventory
        self.run_id = run_id
        self.planned: list[Cell] = []
        self.bindings: BindCache = {}
        self.files: dict[str, dict[str, Path]] = {}  # by host: where to put which of the controller's files
        self._rehearsal = rehearsal
        self._selections: dict[tuple[str, ...], tuple[Host, ...]] = {}
        self._root = Frame({"vars": playbook.vars, "run": {"id": run_id}}).entering(playbook.root)
        if inventory.only is not None:
            self._root = self._root.without("hosts")

    @_without_collection()
    def plan(self) -> Plan:
        self.planned.clear()
        self._selections.clear()  # hosts may have been left out since
        for step in self.playbook.root["steps"].items:
            for cell in self.expand(step, self._root):
                self.planned.append(cell)
                _check_count(step, len(self.planned))
        warnings = tuple(left_out_lines(self.inventory.left_out))
        if warnings and not any(cell.hosts for cell in self.planned):
            raise UnreachableError("no host is left to run on; " + "; ".join(warnings))
        warnings += tuple(left_out_lines(self.inventory.drained))
        return Plan(tuple(self.planned), warnings)

    def steps(self) -> list[Placed]:
        """Every step but groups, in order: inside a group with a matrix, once for each of its cells."""
        return list(self._leaves(self.playbook.root["steps"], self._root))

    def matrix(self, placed: Placed) -> list[dict[str, Any]]:
        """The combinations of a step's matrix values: one empty one when it has no matrix."""
        node = placed.step.get("matrix")
        axes: dict[str, list[Any]] | None = (
            read(node, Matrix | None, placed.frame.namespaces) if node else None
        )
        if not node or not axes:
            return [{}]
        _check_count(node, math.prod(map(len, axes.values())))
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def hosts(self, placed: Placed, matrix: Mapping[str, Any] | None = None) -> tuple[Host, ...]:
        """The hosts that a step runs on."""
        return self._hosts(_inside(placed, matrix or {}))

    def cell(
        self, placed: Placed, matrix: Mapping[str, Any] | None = None, hosts: Sequence[Host] | None = None
    ) -> Cell:
        """Plan a step for one combination of matrix values, on its own hosts or on these."""
        frame = _inside(placed, matrix or {})
        return self._cell(placed, frame, self._hosts(frame) if hosts is None else tuple(hosts))

    def expand(self, step: Node, outer: Frame) -> Iterator[Cell]:
        placed = Placed(step, outer)
        for matrix in self.matrix(placed):
            try:
                for frame in self._frames(placed, matrix):
                    if placed.verb == GROUP:
                        inner = _grouped(placed, frame)
                        yield from (cell for child in step[GROUP].items for cell in self.expand(child, inner))
                    else:
                        yield self._cell(placed, frame, self._hosts(frame))
            except HostDependentError:
                if not self._rehearsal:
                    raise
                return

    def reader(self, frame: Frame, hosts: Sequence[Host]) -> Reader:
        return Reader(frame, hosts, self.inventory, self.playbook.folder, self._ship)

    def _leaves(self, steps: Node, outer: Frame) -> Iterator[Placed]:
        for placed in (Placed(step, outer) for step in steps.items):
            if placed.verb != GROUP:
                yield placed
                continue
            for matrix in self.matrix(placed):
                yield from self._leaves(placed.step[GROUP], _grouped(placed, _inside(placed, matrix)))

    def _frames(self, placed: Placed, matrix: Mapping[str, Any]) -> list[Frame]:
        frame = _inside(placed, matrix)
        if not _own(placed.step, "each_host", bool, frame, False) or not (hosts := self._hosts(frame)):
            return [frame]
        if HOST_KEY in frame.matrix:
            raise placed.step["each_host"].error(f"each_host sets matrix.{HOST_KEY}, which is set already")
        return [
            replace(frame.on((host,)), conditions=()).seeing(matrix={**frame.matrix, HOST_KEY: host.name})
            for host in hosts
        ]

    def _cell(self, placed: Placed, frame: Frame, hosts: tuple[Host, ...]) -> Cell:
        step, verb, warnings = placed.step, placed.verb, dict[str, None]()
        action = (
            VERBS[verb].lower(step[verb], CellScope(self, step, frame, hosts, warnings)) if hosts else None
        )
        return Cell(
            placed.name,
            verb,
            frame.matrix,
            frame.groups,
            tuple(host.name for host in hosts),
            action,
            retries=_own(step, "retries", Retries, frame, 0),
            keep_going=_own(step, "keep_going", bool, frame, False),
            warnings=tuple(warnings),
            within=frame.within,
        )

    def _hosts(self, frame: Frame) -> tuple[Host, ...]:
        node = frame.modifier("hosts")
        terms: tuple[str, ...] | None = read(node, Texts | None, frame.namespaces) if node else None
        if node and terms is not None:
            hosts = self._select(node, terms)
            if frame.confined:
                names = {host.name for host in hosts}
                hosts = tuple(host for host in frame.hosts if host.name in names)
        else:
            hosts = frame.hosts if frame.confined else self._select(self.playbook.root, None)
        if not frame.conditions:
            return hosts
        reader = self.reader(frame, hosts)
        return tuple(
            host for host in hosts if all(reader.read(when, bool, host) for when in frame.conditions)
        )

    def _select(self, node: Node, terms: tuple[str, ...] | None) -> tuple[Host, ...]:
        key = ("",) if terms is None else terms
        if key not in self._selections:
            try:
                selector = self.inventory.only if terms is None else parse_hosts(terms, self.playbook.folder)
            except InputError as error:
                raise InputError(error.message, where=error.where or node.where, hint=error.hint) from None
            try:
                self._selections[key] = self.inventory.select(selector or HostSelector())
            except InputError as error:
                where = "--hosts" if terms is None else node.where
                raise HostDependentError(error.message, where=where, hint=error.hint) from None
        return self._selections[key]

    def _ship(self, host: Host, path: Path) -> str:
        files = self.files.setdefault(host.name, {})
        for target, source in files.items():
            if source == path:
                return target
        target = f"{host.run_dir(self.run_id)}/topology-{len(files)}.xml"
        files[target] = path
        return target


def _inside(placed: Placed, matrix: Mapping[str, Any]) -> Frame:
    frame = placed.frame.entering(placed.step)
    return frame.seeing(matrix={**frame.matrix, **matrix}) if matrix else frame


def _grouped(placed: Placed, frame: Frame) -> Frame:
    step = placed.step
    group = Block(
        placed.name, _own(step, "retries", Retries, frame, 0), _own(step, "keep_going", bool, frame, False)
    )
    return replace(frame, groups=(*frame.groups, placed.name), within=(*frame.within, group))


def _own(step: Node, key: str, kind: Any, frame: Frame, default: Any) -> Any:
    node = step.get(key)
    return default if node is None else read(node, kind, frame.namespaces)


def _check_count(node: Node, cells: int) -> None:
    if cells > MAX_CELLS:
        raise node.error(
            f"this makes at least {cells} cells, past the limit of {MAX_CELLS}", "use fewer matrix values"
        )
