"""Cells and their ranks as the records that are stored and shown."""

from collections.abc import Sequence

from clusterctl.model.launch import FREE_PORT, Outcome, PathEdit, Rank, RankExit
from clusterctl.model.records import RankRecord, StepRecord, StepStatus
from clusterctl.model.units import format_cpulist
from clusterctl.plan.verb import Cell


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
