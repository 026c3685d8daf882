"""A run as CSV: a line for each measured size, and one for each step that measured nothing."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clusterctl.export.names import step_path, utc, value_text
from clusterctl.model.hosts import fold
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.model.text import printable

COLUMNS = (
    *("run", "playbook", "step", "status", "hosts", "started_at", "duration_s"),
    *("tool", "device", "collective", "ranks", "verdict"),
    *("size_bytes", "dtype", "op", "time_us", "algbw", "busbw", "busbw_min", "busbw_max", "wrong", "error"),
)


def to_csv(*runs: RunRecord) -> str:
    """Matrix values follow as `matrix.NAME` columns, and hosts' outputs come last. Bandwidths are GB/s."""
    matrix_columns = dict.fromkeys(
        f"matrix.{name}" for run in runs for step in run.steps for name in step.matrix
    )
    outputs = any(
        each.outputs or each.figures
        for run in runs
        for step in run.steps
        if not step.result
        for each in step.outcomes
    )
    columns = (*COLUMNS, *matrix_columns, *(("output", "value") if outputs else ()))
    lines = (line for run in runs for step in run.steps for line in _lines(run, step))
    return table_to_csv(columns, ([line.get(name) for name in columns] for line in lines))


def table_to_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in (columns, *rows))
    return text.getvalue()


def _lines(run: RunRecord, step: StepRecord) -> Iterator[dict[str, Any]]:
    line: dict[str, Any] = {
        "run": run.id,
        "playbook": run.name,
        "step": step_path(step),
        "status": step.status,
        "hosts": fold(step.hosts),
        "started_at": None if step.started_at is None else utc(step.started_at),
        "duration_s": round(step.duration_s, 3),
        "error": step.error,
        **{f"matrix.{name}": value for name, value in step.matrix.items()},
    }
    for outcome in step.outcomes if step.result is None else ():
        for name, value in {**outcome.outputs, **outcome.figures}.items():
            yield line | {"hosts": outcome.host, "status": outcome.status, "output": name, "value": value}
    result = step.result
    if result is not None:
        line |= {name: getattr(result, name) for name in ("tool", "device", "collective", "ranks", "verdict")}
        line["error"] = step.error or "; ".join(result.reasons) or result.withheld
    if result is None or not result.rows:
        yield line
        return
    for row in result.rows:
        figures = {
            "time_us": row.time_us,
            "algbw": row.algbw,
            "busbw": row.busbw,
            "busbw_min": min(row.busbw_samples, default=None),
            "busbw_max": max(row.busbw_samples, default=None),
        }
        facts = {"size_bytes": row.size_bytes, "dtype": row.dtype, "op": row.op, "wrong": row.wrong}
        # A chart made from a column never looks at the verdict beside it.
        yield line | facts | ({} if result.withheld else figures)


def _cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = printable(value_text(value))
    # Spreadsheets run a cell that starts like a formula, some of them in its full-width form too.
    start = unicodedata.normalize("NFKC", text.lstrip()[:1])
    return f"'{text}" if start in ("=", "+", "-", "@") or text.startswith("\t") else text
