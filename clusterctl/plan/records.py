"""Cells and their ranks as the records that are stored and shown, and a plan as JSON."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from clusterctl.model.launch import FREE_PORT, Outcome, PathEdit, Rank, RankExit
from clusterctl.model.records import RankRecord, StepRecord, StepStatus
from clusterctl.model.secrets import Secrets
from clusterctl.model.units import format_cpulist
from clusterctl.plan.planner import Plan
from clusterctl.plan.verb import Cell, Control
from clusterctl.playbook.loading import Playbook
from clusterctl.playbook.modifiers import ALL

MAX_FULL_RANKS = 256


def step_record(
    cell: Cell, status: StepStatus, *, error: str | None = None, parent: int | None = None
) -> StepRecord:
    return StepRecord(
        cell.name,
        cell.verb,
        status,
        cell.matrix,
        cell.groups,
        cell.hosts,
        error=error,
        warnings=cell.warnings,
        parent=parent,
    )


def rank_records(ranks: Sequence[Rank], outcome: Outcome | None = None) -> tuple[RankRecord, ...]:
    """As planned, or with an outcome as the kernel reported them."""
    if outcome is None:
        return tuple(_rank_record(rank, None, None) for rank in ranks)
    return tuple(
        _rank_record(rank, ended, outcome.port) for rank, ended in zip(ranks, outcome.exits, strict=True)
    )


def started_ranks(ranks: Sequence[Rank]) -> tuple[RankRecord, ...]:
    """While they run: their commands, and nothing of what the kernel has yet to report."""
    return tuple(_rank_record(rank, RankExit(rank.rank, rank.host), None) for rank in ranks)


def thinned(ranks: tuple[RankRecord, ...]) -> tuple[RankRecord, ...]:
    """In a large job, a rank keeps of its command and environment only what differs from the rank with the
    same local number on the first host. Its place, binding and exit code always stay."""
    if len(ranks) <= MAX_FULL_RANKS:
        return ranks
    first = {rank.local_rank: rank for rank in ranks if rank.host == ranks[0].host}
    return tuple(
        rank if rank.host == ranks[0].host else _difference(rank, first.get(rank.local_rank))
        for rank in ranks
    )


def _difference(rank: RankRecord, model: RankRecord | None) -> RankRecord:
    if model is None:
        return rank
    same: dict[str, Any] = {
        key: type(own)()
        for key in ("argv", "unset", "limits", "source", "wrap")
        if (own := getattr(rank, key)) == getattr(model, key)
    }
    env = {name: value for name, value in rank.env.items() if value != model.env.get(name) and name != "RANK"}
    return replace(rank, env=env, **same)


def _rank_record(rank: Rank, ended: RankExit | None, port: int | None) -> RankRecord:
    binding = rank.binding
    env = {
        name: value.around(f"${name}") if isinstance(value, PathEdit) else value
        for name, value in rank.env.items()
        if value is not None
    }
    if port is not None:
        env |= {name: str(port) for name, value in env.items() if value == FREE_PORT}
    planned_memory = "default" if binding.memory == "none" else f"{binding.memory}:{binding.memory_node}"
    return RankRecord(
        rank.rank,
        rank.local_rank,
        rank.host,
        binding.gpu,
        binding.numa,
        cpus=format_cpulist(ended.cpus if ended else binding.cpus),
        nics=binding.nics,
        argv=rank.argv,
        env=env,
        unset=tuple(name for name, value in rank.env.items() if value is None),
        memory=ended.memory if ended else planned_memory,
        limits=ended.limits if ended else rank.limits,
        cwd=rank.cwd,
        source=rank.source,
        wrap=rank.wrap,
        exit_code=ended.code if ended else None,
    )


def known_secrets(playbook: Playbook) -> Secrets:
    secrets = Secrets(os.environ, playbook.vars)
    pending = [playbook.root, *playbook.included.values()]
    while pending:
        node = pending.pop()
        if node.key == "matrix":
            continue  # its values are learnt from the cells
        if isinstance(node.value, str) and "{{" not in node.value:
            secrets.learn({node.key: node.value})
        else:
            pending += node.items or node.entries.values()
    return secrets


def learn_secrets(secrets: Secrets, cells: Sequence[Cell]) -> None:
    for cell in cells:
        secrets.learn_cell(cell.matrix, (rank.env for rank in (cell.action.ranks if cell.action else ())))


class ShownPlan:
    """A plan as `plan` prints it, with its secrets hidden."""

    def __init__(self, playbook: Playbook, plan: Plan) -> None:
        self.cells = list(_with_nested(plan.cells))
        self._name, self._plan = playbook.name, plan
        self._secrets = known_secrets(playbook)
        learn_secrets(self._secrets, self.cells)

    def record(self, cell: Cell) -> StepRecord:
        ranks = rank_records(cell.action.ranks) if cell.action else ()
        return self._secrets.scrub(replace(step_record(cell, "skipped"), ranks=ranks))

    def details(self, cell: Cell) -> dict[str, Any]:
        """What is set besides the ranks, with nested steps by name."""
        own: dict[str, Any] = self._secrets.scrub(_converted(_described(cell), lambda inner: inner.name))
        return own | _controls(cell)

    def as_json(self) -> dict[str, Any]:
        warnings = dict.fromkeys(
            (*self._plan.warnings, *(each for cell in self.cells for each in cell.warnings))
        )
        steps = [self._cell_json(cell) for cell in self._plan.cells]
        return {"name": self._name, "steps": steps, "warnings": self._secrets.scrub(list(warnings))}

    def _cell_json(self, cell: Cell) -> dict[str, Any]:
        record = self.record(cell)
        return {
            **{
                key: getattr(record, key)
                for key in ("name", "verb", "matrix", "groups", "hosts", "warnings", "ranks")
            },
            "skipped": cell.action is None,
            **_controls(cell),
            "details": self._secrets.scrub(_converted(_described(cell), self._cell_json)),
        }


def _controls(cell: Cell) -> dict[str, Any]:
    own = {each.name: getattr(cell, each.name) for each in fields(Control)}
    inherited = {
        key: True
        for key in ("always", "drop_failed", "exclusive")
        for block in cell.within
        if getattr(block, key)
    }
    return {
        **own,
        **inherited,
        "parallel": next(
            ("all" if each.parallel == ALL else each.parallel for each in cell.within if each.parallel), 1
        ),
        "stall_s": cell.stall_s,
        "expect_outputs": [f"{each.figure}: {each}" for each in cell.expect],
    }


def _described(cell: Cell) -> Mapping[str, Any]:
    return {**cell.action.describe(), **cell.notes} if cell.action else {}


def _cells_in(value: Any) -> Iterator[Cell]:
    if isinstance(value, Cell):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _cells_in(each)


def _with_nested(cells: Sequence[Cell]) -> Iterator[Cell]:
    for cell in cells:
        yield cell
        yield from _with_nested(list(_cells_in(_described(cell))))


def _converted(value: Any, convert: Callable[[Cell], Any]) -> Any:
    if isinstance(value, Cell):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _converted(each, convert) for key, each in value.items()}
    return [_converted(each, convert) for each in value] if isinstance(value, list | tuple) else value
