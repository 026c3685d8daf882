"""A playbook and its hosts' facts to the very cells that `apply` executes."""

from __future__ import annotations

import gc
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clusterctl.fleet.names import left_out_lines
from clusterctl.model.errors import UnreachableError
from clusterctl.model.hosts import Host, fold
from clusterctl.model.text import resolve
from clusterctl.plan.hosts import Inventory
from clusterctl.plan.reader import Frame, HostDependentError, control_keys, expectations, own, retry_spec
from clusterctl.plan.scope import CellScope, Planning
from clusterctl.plan.selections import Selections, reported_at
from clusterctl.plan.verb import Block, Cell
from clusterctl.plan.verbs import VERBS
from clusterctl.playbook.fields import Text
from clusterctl.playbook.loading import GROUP, HOST_KEY, INCLUDE, Playbook, declared_vars, verb_of
from clusterctl.playbook.modifiers import Matrix, Parallel
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.reading import read
from clusterctl.playbook.templates import as_text

if TYPE_CHECKING:
    from clusterctl.store import Store

MAX_CELLS = 10_000

HostChange = Callable[[Sequence[Host], Frame], Sequence[Host]]  # from a step's hosts to those that it has now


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
        self,
        playbook: Playbook,
        inventory: Inventory,
        run_id: str,
        *,
        rehearsal: bool = False,
        store: Store | None = None,
        fabric: Path | None = None,
    ) -> None:
        """In a rehearsal the hosts are placeholders, so what is wrong only for them is let pass."""
        playbook.require_vars()
        self.playbook = playbook
        self.inventory = inventory
        self.run_id = run_id
        self.planned: list[Cell] = []
        self._rehearsal = rehearsal
        self._selections = Selections(playbook, inventory)
        self._origins: list[tuple[Placed, Frame]] = []  # of each planned cell
        self._root = Frame({"vars": playbook.vars, "run": {"id": run_id}}).entering(playbook.root)
        if inventory.only and not inventory.only.relative:
            self._root = self._root.without("hosts")
        if not fabric and (name := own(playbook.root, "fabric", Text | None, self._root, None)):
            fabric = resolve(playbook.folder, name)
            if not os.path.exists(fabric):  # noqa: PTH110 (Path's raises for a name that is too long)
                raise playbook.root["fabric"].error(
                    f"the fabric file {fabric} does not exist", "it is relative to the playbook"
                )
        self._planning = Planning(playbook, inventory, run_id, self._nested, store, fabric)
        self.files = self._planning.files
        self.reader = self._planning.reader
        self.fabric = self._planning.fabric

    @_without_collection()
    def plan(self) -> Plan:
        self.planned.clear()
        self._origins.clear()
        self._selections = Selections(self.playbook, self.inventory)  # hosts may have been left out since
        for step in self.playbook.root["steps"].items:
            for cell, placed, frame in self._expand(step, self._root):
                self.planned.append(replace(cell, index=len(self.planned)))
                self._origins.append((placed, frame))
                _check_count(step, len(self.planned))
        warnings = left_out_lines(self.inventory.left_out)
        if warnings and not any(cell.hosts for cell in self.planned):
            raise UnreachableError("no host is left to run on; " + "; ".join(warnings))
        return Plan(tuple(self.planned), (*warnings, *left_out_lines(self.inventory.drained)))

    def again(self, index: int, change: HostChange) -> Cell:
        """Plan a cell of the plan anew, after hosts were dropped or replaced in mid-run."""
        placed, frame = self._origins[index]
        hosts = self._hosts(frame, change)
        if frame.peers and hosts:
            frame = frame.on(hosts).seeing(matrix={**frame.matrix, HOST_KEY: hosts[0].name})
        self.planned[index] = replace(self._cell(placed, frame, hosts, self.planned[:index]), index=index)
        return self.planned[index]

    def selection(self, index: int) -> Node | None:
        """The `hosts` line that a cell of the plan has its hosts from."""
        return self._origins[index][1].selection

    def steps(self) -> list[Placed]:
        """Every step but groups, in order: inside a group with a matrix, once for each of its cells."""
        return list(self._leaves(self.playbook.root["steps"].items, self._root))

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
        return self._hosts(self._inside(placed, matrix or {}))

    def cell(
        self, placed: Placed, matrix: Mapping[str, Any] | None = None, hosts: Sequence[Host] | None = None
    ) -> Cell:
        """Plan a step for one combination of matrix values, on its own hosts or on these."""
        frame = self._inside(placed, matrix or {})
        return self._cell(placed, frame, self._hosts(frame) if hosts is None else tuple(hosts), self.planned)

    def _nested(self, step: Node, outer: Frame) -> Iterator[Cell]:
        return (cell for cell, _, _ in self._expand(step, outer))

    def _expand(self, step: Node, outer: Frame) -> Iterator[tuple[Cell, Placed, Frame]]:
        placed = Placed(step, outer)
        for matrix in self.matrix(placed):
            try:
                for frame in self._frames(placed, matrix):
                    if children := self._children(placed):
                        inner = self._grouped(placed, frame)
                        yield from (each for child in children for each in self._expand(child, inner))
                    else:
                        yield self._cell(placed, frame, self._hosts(frame), self.planned), placed, frame
            except HostDependentError:
                if not self._rehearsal:
                    raise
                return

    def _children(self, placed: Placed) -> Sequence[Node]:
        group = self.playbook.include(placed.step) if placed.verb == INCLUDE else placed.step
        return group[GROUP].items if group.get(GROUP) else ()

    def _leaves(self, steps: Sequence[Node], outer: Frame) -> Iterator[Placed]:
        for placed in (Placed(step, outer) for step in steps):
            if not (children := self._children(placed)):
                yield placed
                continue
            for matrix in self.matrix(placed):
                yield from self._leaves(children, self._grouped(placed, self._inside(placed, matrix)))

    def _inside(self, placed: Placed, matrix: Mapping[str, Any]) -> Frame:
        frame = placed.frame.seeing(matrix={**placed.frame.matrix, **matrix}) if matrix else placed.frame
        if placed.verb == INCLUDE:
            root = self.playbook.include(placed.step)
            given = own(placed.step[INCLUDE], "vars", dict[str, Any], frame, {})
            frame = frame.entering(root).seeing(
                vars={**declared_vars(root), **frame.namespaces["vars"], **given}
            )
        return frame.entering(placed.step)

    def _grouped(self, placed: Placed, frame: Frame) -> Frame:
        group = Block(placed.name, **control_keys(placed.step, frame), spares=self._spares(placed, frame))
        return replace(frame, groups=(*frame.groups, placed.name), within=(*frame.within, group))

    def _frames(self, placed: Placed, matrix: Mapping[str, Any]) -> list[Frame]:
        step, frame = placed.step, self._inside(placed, matrix)
        # Spares that are all among the step's own hosts, as with `hosts: all`, wait until they are needed.
        spares = {*self._spares(placed, frame)}
        names = {host.name for host in self._hosts(frame)} if spares else set()
        if spares - self.inventory.left_out.keys() < names:
            frame = replace(frame, reserved={*frame.reserved, *spares})
        if not own(step, "each_host", bool, frame, False) or not (hosts := self._hosts(frame)):
            return [frame]
        if HOST_KEY in frame.matrix:
            raise step["each_host"].error(f"each_host sets matrix.{HOST_KEY}, which is set already")
        block = Block(placed.name, own(step, "parallel", Parallel, frame, 1))
        frame = replace(
            frame, conditions=(), within=(*frame.within, block), peers={host.name for host in hosts}
        )
        return [frame.on((host,)).seeing(matrix={**frame.matrix, HOST_KEY: host.name}) for host in hosts]

    def _cell(self, placed: Placed, frame: Frame, hosts: tuple[Host, ...], earlier: Sequence[Cell]) -> Cell:
        step, verb, warnings = placed.step, placed.verb, dict[str, None]()
        cell = Cell(
            placed.name,
            verb,
            frame.matrix,
            frame.groups,
            (),
            None,
            within=frame.within,
            where=step.where,
            **control_keys(step, frame),
        )
        if not hosts:
            gone = self._selections.only_left_out(frame)
            return replace(cell, skipped=f"its hosts were left out: {fold(gone)}") if gone else cell
        scope, notes = CellScope(self._planning, step, frame, hosts, earlier, warnings), dict[str, Any]()
        if scope.wants_fabric_order and len(hosts) > 1:
            hosts, notes = _in_fabric_order(scope, frame.modifier("ranks") or step)
            scope = scope.narrow(hosts)
        names = tuple(host.name for host in hosts)
        spares = tuple(name for name in self._spares(placed, frame) if name not in names)
        if self.inventory.fleet and retry_spec(step, frame).spares and not spares:
            scope.warn("`spares` selects no host that is free to replace another")
        action = VERBS[verb].lower(step[verb], scope)
        return replace(
            cell,
            hosts=names,
            action=action,
            warnings=tuple(warnings),
            spares=spares,
            stall_s=scope.stall_s,
            expect=expectations(step, scope.read),
            notes=notes,
        )

    def _spares(self, placed: Placed, frame: Frame) -> tuple[str, ...]:
        terms = retry_spec(placed.step, frame).spares
        return self._selections.spares(placed.step["retries"], terms) if terms else ()

    def _hosts(self, frame: Frame, change: HostChange | None = None) -> tuple[Host, ...]:
        hosts = self._selections.hosts(frame)
        hosts = [host for host in hosts if host.name not in frame.reserved] if frame.reserved else hosts
        hosts = change(hosts, frame) if change else hosts
        if not frame.conditions:
            return tuple(hosts)
        reader = self.reader(frame, hosts)
        return tuple(
            host for host in hosts if all(reader.read(when, bool, host) for when in frame.conditions)
        )


def _in_fabric_order(scope: CellScope, node: Node) -> tuple[tuple[Host, ...], dict[str, Any]]:
    from clusterctl.fabric.order import ring_order

    if not (scope.fleet or scope.fabric):
        scope.warn("`order: fabric` is not shown: an offline plan knows the switches only from --fabric FILE")
        return scope.hosts, {}
    by_name = {host.name: host for host in scope.hosts}
    with reported_at(node.where):
        order = ring_order(scope.fabric, list(by_name))
    for warning in order.warnings:
        scope.warn(warning)
    return tuple(by_name[name] for name in order.hosts), {
        "order": order.summary,
        "crossings": order.crossings,
    }


def _check_count(node: Node, cells: int) -> None:
    if cells > MAX_CELLS:
        raise node.error(
            f"this makes at least {cells} cells, past the limit of {MAX_CELLS}", "use fewer matrix values"
        )
