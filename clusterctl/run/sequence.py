"""The order in which cells run: groups, hosts in parallel, and what follows a failure."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from clusterctl.fleet.names import left_out_lines
from clusterctl.model.records import StepRecord
from clusterctl.plan.failure import summary
from clusterctl.plan.records import step_record
from clusterctl.plan.verb import Block, Cell, FigureBound
from clusterctl.playbook.loading import HOST_KEY
from clusterctl.run.execution import Execution, Retrying
from clusterctl.run.outcomes import judge
from clusterctl.run.repeats import MAX_FAILURES_IN_A_ROW, Repeats, timed
from clusterctl.run.runner import CellRunner, Surroundings

ABORT_WAIT_S = 3.0  # after a second Ctrl-C, for parallel hosts to kill their ranks and store their records


def run_cells(execution: Execution, cells: Sequence[Cell]) -> tuple[StepRecord, ...]:
    """Run cells in order. Those never reached are recorded as skipped. Of a group that was retried, the last
    attempt's records are returned."""
    return _run_all(execution, cells, Surroundings(execution.cancel, _run_all))


def _run_all(execution: Execution, cells: Sequence[Cell], around: Surroundings) -> tuple[StepRecord, ...]:
    return tuple(each.record for each in _Sequence(execution, around).run(cells, 0, False)[0])


@dataclass(slots=True)
class _Ran:
    cell: Cell
    record: StepRecord
    index: int | None = None
    unjudged: tuple[FigureBound, ...] = ()  # against the median host, once every host has run
    early_s: Mapping[str, float] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return self.record.status == "failed"

    @property
    def stops(self) -> bool:
        return self.failed and not (self.cell.keep_going or self.record.dropped)


_Part = tuple[list[_Ran], bool]  # what ran, and whether a failure stops what follows


@dataclass(frozen=True, slots=True)
class _Sequence:
    execution: Execution
    around: Surroundings

    def run(self, cells: Sequence[Cell], depth: int, stopped: bool) -> _Part:
        ran: list[_Ran] = []
        for unit in _units(cells, depth):
            own, stops = self._unit(unit, depth, stopped)
            ran += own
            stopped = stopped or stops
        return ran, stopped

    def _with(self, **changes: object) -> _Sequence:
        return replace(self, around=replace(self.around, **changes))  # type: ignore[arg-type]

    def _unit(self, cells: Sequence[Cell], depth: int, stopped: bool) -> _Part:
        """One cell, or those of one block."""
        block = cells[0].within[depth] if len(cells[0].within) > depth else None
        if (block or cells[0]).always:
            self, stopped = self._with(cancel=self.execution.abort, always=True), False
        if block is None:
            ran = self._cell(cells[0], stopped)
            return ran, any(each.stops for each in ran)
        if block.parallel:
            return self._each_host(cells, depth + 1, stopped, block.parallel)
        if stopped or self.around.cancel.is_set():
            return self.run(cells, depth + 1, stopped)
        ran, stops = self._group(block, cells, depth + 1)
        return ran, stops and not block.keep_going

    def _cell(self, cell: Cell, stopped: bool) -> list[_Ran]:
        if stopped or self.around.cancel.is_set():
            reason = "interrupted" if self.around.cancel.is_set() else "an earlier step failed"
            if self.around.parent is None:
                return [self._skipped(cell, reason)]
            # A gate that was cut short must not pass for want of a failure.
            return [] if stopped else [_Ran(cell, step_record(cell, "failed", error=reason))]
        cell = self._current(cell)
        if cell.action is None:
            return [self._skipped(cell, cell.skipped)]
        runner = CellRunner(self.execution, cell, self.around)
        return [_Ran(cell, runner.execute(), runner.index, runner.unjudged, runner.early_s)]

    def _current(self, cell: Cell) -> Cell:
        execution, always = self.execution, self.around.always
        planned = execution.current(cell, always=always)
        troubled = always and any(step.status == "failed" or step.attempts > 1 for step in execution.steps)
        if troubled and execution.roster and (silent := execution.roster.silent(planned.hosts)):
            planned = execution.current(cell, always=True, silent=silent)
            return replace(planned, warnings=(*planned.warnings, *left_out_lines(silent)))
        return planned

    def _skipped(self, cell: Cell, reason: str) -> _Ran:
        record = step_record(cell, "skipped", error=reason, parent=self.around.parent)
        index = self.execution.add(record)
        record = self.execution.save(index, record)
        self.execution.listener.step_ended(index, record)
        return _Ran(cell, record)

    def _group(self, block: Block, cells: Sequence[Cell], depth: int) -> _Part:
        execution, outer = self.execution, self.around.attempt
        retrying = Retrying(execution, block, self.around.cancel, execution.warn)
        dropped = set(execution.roster.dropped if execution.roster else ())
        while True:
            ran, stops = self._with(attempt=retrying.attempt(outer))._repeated(block, cells, depth)
            failed = [each.record for each in ran if each.failed]
            if not failed or not retrying.has_more:
                return ran, stops
            execution.warn(
                f"group '{block.name}' failed; attempt {retrying.number + 1} of {block.retries + 1}"
            )
            if not retrying.prepare(next(each.cell for each in ran if each.failed), failed):
                return ran, stops
            if execution.roster:  # the new attempt decides anew
                execution.roster.dropped -= {host for step in failed for host in step.dropped} - dropped

    def _repeated(self, block: Block, cells: Sequence[Cell], depth: int) -> _Part:
        deadline = time.monotonic() + (block.repeat_for_s or 0)
        ran, stopped, in_a_row = list[_Ran](), False, 0
        while True:
            with ExitStack() as locks:
                own, stops = (self._with(locks=locks) if block.exclusive else self).run(cells, depth, False)
            ran += own
            stopped = stopped or stops
            in_a_row = in_a_row + 1 if any(each.failed for each in own) else 0
            idle = all(each.record.status == "skipped" for each in own)
            if time.monotonic() >= deadline or self.around.cancel.is_set() or idle:
                break
            if in_a_row == MAX_FAILURES_IN_A_ROW:
                self.execution.warn(
                    f"group '{block.name}' failed {in_a_row} times in a row, so it is not repeated further"
                )
                break
        for same in _by_step(ran) if block.repeat_for_s else ():
            self._sum_up(same)
        return ran, stopped

    def _sum_up(self, same: Sequence[_Ran]) -> None:
        """Say how a step of a repeated group did on each host, and store that with its last run."""
        lines = [f"{same[0].cell.name} on {line}" for line in _repeats(same).lines()]
        for line in lines:
            self.execution.say(line)
        if last := next((each for each in reversed(same) if each.index is not None), None):
            assert last.index is not None
            record = replace(last.record, messages=(*last.record.messages, *lines))
            last.record = self.execution.save(last.index, record)

    def _each_host(self, cells: Sequence[Cell], depth: int, stopped: bool, parallel: int) -> _Part:
        units, halt = _units(cells, depth), threading.Event()

        def run(unit: Sequence[Cell]) -> list[_Ran]:
            try:
                ran, stops = self._unit(unit, depth, stopped or (halt.is_set() and parallel < len(units)))
            except BaseException:
                halt.set()
                raise
            if stops:
                halt.set()
            return ran

        parts = map(run, units) if parallel == 1 else _in_parallel(run, units, parallel)
        ran = [each for part in parts for each in part]
        late = [each for same in _by_step(ran, alike=True) for each in self._compare_hosts(same)]
        forgiven = (
            any(block.keep_going for block in each.cell.within[depth:]) for each in late if each.stops
        )
        return ran, halt.is_set() or not all(forgiven)

    def _compare_hosts(self, same: Sequence[_Ran]) -> list[_Ran]:
        """Judge one step's hosts against their median. Returns those that now fail."""
        ran = [each for each in same if each.unjudged and not each.failed and each.record.outcomes]
        if not ran:
            return []
        # A repeated group ran the step several times on each host.
        judged = judge(ran[0].unjudged, _repeats(ran).outcomes())
        misses = {each.host: each.error for each in judged.hosts if each.status == "failed"}
        for check in judged.checks:
            self.execution.say(f"{'PASS' if check.passed else 'FAIL'} {ran[0].cell.name}: {check.message}")
        if misses:
            self.execution.say(summary(judged.hosts))
        for warning in judged.warnings:
            self.execution.warn(warning)
        last = {each.record.hosts[0]: each for each in ran}
        for host, each in last.items():
            assert each.index is not None
            each.record = self.execution.amend(each.index, each.cell, each.record, judged.for_host(host))
        return [last[host] for host in misses]


def _in_parallel(
    run: Callable[[Sequence[Cell]], list[_Ran]], units: Sequence[Sequence[Cell]], parallel: int
) -> list[list[_Ran]]:
    pool = ThreadPoolExecutor(min(parallel, len(units)), "each_host")
    futures = [pool.submit(run, unit) for unit in units]
    try:
        return [each.result() for each in futures]
    except BaseException as error:
        started = [each for each in futures if not each.cancel()]
        wait(started, None if isinstance(error, Exception) else ABORT_WAIT_S)
        raise
    finally:
        pool.shutdown(wait=False)


def _units(cells: Sequence[Cell], depth: int) -> list[list[Cell]]:
    """The cells of each block at this depth together, and each other cell alone."""
    units: list[list[Cell]] = []
    for block, run in itertools.groupby(cells, lambda cell: cell.within[depth : depth + 1]):
        same = list(run)
        units += [same] if block else [[cell] for cell in same]
    return units


def _repeats(ran: Sequence[_Ran]) -> Repeats:
    repeats = Repeats()
    for each in ran:
        repeats.add(timed(each.record, each.record.duration_s, each.early_s), each.record.hosts)
    return repeats


def _by_step(ran: Sequence[_Ran], *, alike: bool = False) -> list[list[_Ran]]:
    """The runs of one step and matrix cell on all hosts together; with `alike`, if they share limits."""
    same: dict[object, list[_Ran]] = defaultdict(list)
    for each in ran:
        cell = each.cell
        matrix = repr({key: value for key, value in cell.matrix.items() if key != HOST_KEY})
        same[cell.groups, cell.name, cell.where, matrix, each.unjudged if alike else ()].append(each)
    return list(same.values())
