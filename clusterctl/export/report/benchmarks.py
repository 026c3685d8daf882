"""A run's benchmarks, arranged for the page: the cells of one step share charts and a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from clusterctl.bench.compare import merge
from clusterctl.export.comparison import StepComparison, baseline_for, compare_steps
from clusterctl.export.names import matrix_text, step_path
from clusterctl.export.report.chart import Chart, Curve, bandwidth_chart, latency_chart
from clusterctl.model.hosts import fold
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.model.result import Result, Row
from clusterctl.store import Baseline

CURVES_A_CHART = 8  # as many colours as stay apart
_BASELINES_DRAWN_UP_TO = 3


@dataclass(frozen=True, slots=True)
class ShownCell:
    label: str
    step: StepRecord
    result: Result
    baseline: Baseline | None  # it may be this very step
    versus: StepComparison | None


@dataclass(frozen=True, slots=True)
class TableEntry:
    row: Row
    share: float | None  # of the speed of the fastest comparable curve at this size


@dataclass(frozen=True, slots=True)
class Panel:
    curves: list[Curve]
    baselines: list[Curve]
    charts: list[Chart]
    table: list[tuple[int, list[TableEntry | None]]]  # by size, an entry for each curve


@dataclass(frozen=True, slots=True)
class ShownBenchmark:
    title: str
    cells: list[ShownCell]
    panels: list[Panel]


@dataclass(frozen=True, slots=True)
class _Series:
    label: str
    cell: ShownCell
    rows: tuple[Row, ...]

    @property
    def work(self) -> tuple[object, ...]:
        """Only curves that do the same work are ranked against each other."""
        return self.cell.result.collective, self.cell.result.device, self.cell.result.ranks


def benchmarks(run: RunRecord, baselines: Sequence[Baseline]) -> list[ShownBenchmark]:
    by_name: dict[str, list[StepRecord]] = {}
    for step in run.steps:
        if step.result is not None and (step.parent is None or not run.steps[step.parent].diagnosis):
            by_name.setdefault(step_path(step), []).append(step)
    found = []
    for title, steps in by_name.items():
        cells = list(_cells(run, steps, baselines))
        series = [each for cell in cells for each in _series(cell)]
        starts = range(0, len(series), CURVES_A_CHART)
        panels = [_panel(series[start : start + CURVES_A_CHART], series) for start in starts]
        found.append(ShownBenchmark(title, cells, panels))
    return found


def _cells(run: RunRecord, steps: Sequence[StepRecord], baselines: Sequence[Baseline]) -> Iterator[ShownCell]:
    moved = len({step.hosts for step in steps}) > 1
    for step in _merge_repeats(steps) if run.kind == "tune" else steps:
        assert step.result is not None
        label = " on ".join(filter(None, (matrix_text(step.matrix), fold(step.hosts) if moved else "")))
        baseline, versus = baseline_for(step, baselines), None
        if baseline and baseline.run_id != run.id:
            versus = compare_steps(baseline.run_id, baseline.step, run.id, step)
        yield ShownCell(label or step.name, step, step.result, baseline, versus)


def _merge_repeats(steps: Sequence[StepRecord]) -> Iterator[StepRecord]:
    """A search runs each setting several times. Its runs make one curve, with their spread."""
    repeats: dict[str, list[StepRecord]] = {}
    for step in steps:
        repeats.setdefault(matrix_text(step.matrix), []).append(step)
    for same in repeats.values():
        yield replace(same[-1], result=merge([each.result for each in same if each.result], len(same)))


def _series(cell: ShownCell) -> Iterator[_Series]:
    kinds = dict.fromkeys((row.dtype, row.op) for row in cell.result.figures)
    for kind in kinds:
        label = " ".join(filter(None, (cell.label, *kind))) if len(kinds) > 1 else cell.label
        yield _Series(label, cell, tuple(row for row in cell.result.rows if (row.dtype, row.op) == kind))


def _panel(shown: Sequence[_Series], everything: Sequence[_Series]) -> Panel:
    curves = [Curve(each.label, each.rows, n, each.cell.result.verdict) for n, each in enumerate(shown)]
    baselines = [
        Curve(f"baseline of {each.label}", rows, n, "baseline")
        for n, each in enumerate(shown)
        if len(shown) <= _BASELINES_DRAWN_UP_TO and (rows := _baseline_rows(each))
    ]
    ceilings = {each.cell.step.ceiling for each in shown}
    drawn = baselines + curves
    charts = (bandwidth_chart(drawn, ceilings.pop() if len(ceilings) == 1 else None), latency_chart(drawn))
    columns = [_entries(each, everything) for each in shown]
    sizes = sorted({size for column in columns for size in column})
    table = [(size, [column.get(size) for column in columns]) for size in sizes]
    return Panel(curves, baselines, [chart for chart in charts if chart], table)


def _baseline_rows(series: _Series) -> tuple[Row, ...]:
    changes = series.cell.versus.changes if series.cell.versus else ()
    kind = series.rows[0].dtype, series.rows[0].op
    return tuple(each.before for each in changes if each.before and (each.dtype, each.op) == kind)


def _entries(series: _Series, everything: Sequence[_Series]) -> dict[int, TableEntry]:
    # By time, since some tools print the bandwidth of small sizes as 0.00.
    times: dict[int, list[float]] = {}
    for rival in everything:
        for row in rival.rows if rival.work == series.work else ():
            if row.time_us > 0:
                times.setdefault(row.size_bytes, []).append(row.time_us)
    return {
        row.size_bytes: TableEntry(
            row,
            min(times[row.size_bytes]) / row.time_us
            if row.time_us > 0 and times[row.size_bytes][1:]
            else None,
        )
        for row in series.rows
        if row.size_bytes
    }
