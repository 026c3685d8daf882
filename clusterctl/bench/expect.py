"""Bounds on a result's figures. Whatever is missing fails: a check that could not be made is not a pass."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from clusterctl.bench.compare import unlike
from clusterctl.bench.formulas import bus_factor, size_at
from clusterctl.model.result import Check, Result, Row
from clusterctl.model.units import format_size
from clusterctl.plan.verb import FigureBound

Metric = Literal["busbw", "algbw", "time", "wrong"]
_UNITS = {"busbw": "GB/s", "algbw": "GB/s", "time": "us", "wrong": ""}


@dataclass(frozen=True, slots=True)
class Share:
    percent: float
    of: Literal["baseline", "ceiling", "median host"]


@dataclass(frozen=True, slots=True)
class Bound:
    metric: Metric
    side: Literal["min", "max"]
    limit: float | Share  # GB/s, microseconds or a count
    at_bytes: int | None = None  # None: the largest size, and for `wrong` all sizes together

    def __str__(self) -> str:
        return f"{self.figure}: {self.wanted}"

    @property
    def figure(self) -> str:
        return self.metric + ("" if self.at_bytes is None else f" at {format_size(self.at_bytes)}")

    @property
    def median_percent(self) -> float | None:
        return (
            self.limit.percent if isinstance(self.limit, Share) and self.limit.of == "median host" else None
        )

    @property
    def wanted(self) -> str:
        limit = self.limit
        text = (
            f"{limit.percent:g}% of the {limit.of}"
            if isinstance(limit, Share)
            else _shown(self.metric, limit)
        )
        return f"{'at least' if self.side == 'min' else 'at most'} {text}"


@dataclass(frozen=True, slots=True)
class References:
    baseline: Result | None = None
    ceiling: float | None = None  # bus bandwidth
    no_baseline: str = "no baseline is saved"
    no_ceiling: str = "the topology gives no ceiling"


class _MissingError(Exception):
    pass


def evaluate(bounds: Sequence[Bound], result: Result, references: References) -> tuple[Check, ...]:
    """A bound against the median host gives a check only if the figure is missing: see `between_hosts`."""
    checks = []
    for bound in bounds:
        try:
            if bound.median_percent is not None:
                _worst_value(bound, result)
            else:
                checks.append(
                    _wrong(bound, result) if bound.metric == "wrong" else _figure(bound, result, references)
                )
        except _MissingError as missing:
            checks.append(
                Check(bound.metric, False, f"Cannot check {bound.figure}: {missing}", bound.at_bytes)
            )
    return tuple(checks)


def between_hosts(
    bounds: Sequence[Bound], result: Result
) -> tuple[dict[str, float], tuple[FigureBound, ...]]:
    """The figures and bounds for the runner, which judges them once every host has run."""
    figures, theirs = {}, []
    for bound in bounds:
        if (percent := bound.median_percent) is not None:
            with suppress(_MissingError):
                figures[bound.figure] = _worst_value(bound, result)
                theirs.append(FigureBound(bound.figure, bound.side, percent, True, _UNITS[bound.metric]))
    return figures, tuple(theirs)


def _worst_value(bound: Bound, result: Result) -> float:
    values = [_value(bound.metric, row) for row in _figure_rows(bound, result)]
    return max(values) if bound.metric == "time" else min(values)


def _figure_rows(bound: Bound, result: Result) -> list[Row]:
    if result.verdict == "invalid":
        raise _MissingError("the result is invalid")
    if result.withheld:
        raise _MissingError(result.withheld)
    return _rows_at(result, bound.at_bytes, "the result")


def _rows_at(result: Result, at_bytes: int | None, whose: str) -> list[Row]:
    """One row for each type, operation and root."""
    largest = max((row.size_bytes for row in result.rows), default=0)
    if not (size := largest if at_bytes is None else size_at(result, at_bytes)):
        raise _MissingError(f"{whose} has no row" + (f" at {format_size(at_bytes)}" if at_bytes else "s"))
    return [row for row in result.rows if row.size_bytes == size]


def _wrong(bound: Bound, result: Result) -> Check:
    rows = result.rows if bound.at_bytes is None else _rows_at(result, bound.at_bytes, "the result")
    total = sum(row.wrong or 0 for row in rows)
    assert not isinstance(bound.limit, Share)
    passed = _holds(bound, total, bound.limit)
    if passed and result.verdict != "valid":
        raise _MissingError(
            "the data was not checked" if result.verdict == "unchecked" else "the result is invalid"
        )
    at = "" if bound.at_bytes is None else f" at {format_size(bound.at_bytes)}"
    wanted = f"limit {bound.limit:g}" if bound.side == "max" else f"must be {bound.wanted}"
    return Check("wrong", passed, f"data errors{at}: {total} ({wanted})", bound.at_bytes, total)


def _figure(bound: Bound, result: Result, references: References) -> Check:
    rows = _figure_rows(bound, result)
    judged = [(_value(bound.metric, row), _limit(bound, result, row, references), row) for row in rows]
    worst = min if bound.side == "min" else max
    value, limit, row = worst(judged, key=lambda each: each[0] - each[1])
    kind = f" ({row.dtype})" if len({each.dtype for each in rows}) > 1 else ""
    which = f", which is {_shown(bound.metric, limit)}" if isinstance(bound.limit, Share) else ""
    message = f"{bound.metric} at {format_size(row.size_bytes)}{kind}: {_shown(bound.metric, value)}"
    message += f" (must be {bound.wanted}{which})"
    return Check(bound.metric, _holds(bound, value, limit), message, row.size_bytes, value)


def _limit(bound: Bound, result: Result, row: Row, references: References) -> float:
    if not isinstance(bound.limit, Share):
        return bound.limit
    if bound.limit.of == "ceiling":
        factor = 1.0 if bound.metric == "busbw" else bus_factor(result.collective, result.ranks)
        if not references.ceiling or not factor:
            raise _MissingError(references.no_ceiling)
        return references.ceiling / factor * bound.limit.percent / 100
    if (baseline := references.baseline) is None:
        raise _MissingError(references.no_baseline)
    if differences := unlike(baseline, result):
        raise _MissingError(f"the baseline cannot be compared ({'; '.join(differences)})")
    for old in _rows_at(baseline, row.size_bytes, "the baseline"):
        if (old.dtype, old.op) == (row.dtype, row.op):
            if not (value := _value(bound.metric, old)):
                raise _MissingError(f"the baseline's {bound.metric} there is 0; choose a larger size")
            return value * bound.limit.percent / 100
    raise _MissingError(f"the baseline has no such row for {row.dtype}")


def _value(metric: Metric, row: Row) -> float:
    value = {"busbw": row.busbw, "algbw": row.algbw}.get(metric, row.time_us)
    if value is None:
        raise _MissingError(f"there is no {metric} at {format_size(row.size_bytes)}")
    return value


def _holds(bound: Bound, value: float, limit: float) -> bool:
    slip = abs(limit) * 1e-12  # a figure equal to its bound passes, whatever converting units did to it
    return value >= limit - slip if bound.side == "min" else value <= limit + slip


def _shown(metric: Metric, value: float) -> str:
    number = f"{value:.0f}" if value >= 1e5 else f"{value:.5g}"
    return f"{number} {_UNITS[metric]}".rstrip()
