"""Bounds on a result's figures. Whatever is missing fails: a check that could not be made is not a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from clusterctl.bench.compare import unlike
from clusterctl.bench.formulas import bus_factor, rounding_bytes
from clusterctl.model.result import Check, Result, Row
from clusterctl.model.units import format_size

Metric = Literal["busbw", "algbw", "time", "wrong"]


@dataclass(frozen=True, slots=True)
class Share:
    percent: float
    of: Literal["baseline", "ceiling"]


@dataclass(frozen=True, slots=True)
class Bound:
    metric: Metric
    side: Literal["min", "max"]
    limit: float | Share  # GB/s, microseconds or a count
    at_bytes: int | None = None  # None: the largest size, and for `wrong` all sizes together

    def __str__(self) -> str:
        at = "" if self.at_bytes is None else f" at {format_size(self.at_bytes)}"
        return f"{self.metric}{at}: {self.wanted}"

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
    checks = []
    for bound in bounds:
        try:
            checks.append(
                _wrong(bound, result) if bound.metric == "wrong" else _figure(bound, result, references)
            )
        except _MissingError as missing:
            message = f"{bound}, which cannot be checked: {missing}"
            checks.append(Check(bound.metric, False, message, bound.at_bytes))
    return tuple(checks)


def _rows_at(result: Result, at_bytes: int | None, whose: str) -> list[Row]:
    """One row for each type, operation and root. A tool rounds the size that it is asked for down."""
    sizes = {row.size_bytes for row in result.rows if row.size_bytes}
    if at_bytes is not None:
        slack = rounding_bytes(result.collective, result.ranks)
        sizes = {size for size in sizes if at_bytes - slack < size <= at_bytes}
    if not sizes:
        raise _MissingError(f"{whose} has no row" + (f" at {format_size(at_bytes)}" if at_bytes else "s"))
    size = max(sizes)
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
    return Check("wrong", passed, f"wrong{at} is {total}; wanted {bound.wanted}", bound.at_bytes, total)


def _figure(bound: Bound, result: Result, references: References) -> Check:
    if result.verdict == "invalid":
        raise _MissingError("the result is invalid")
    rows = _rows_at(result, bound.at_bytes, "the result")
    judged = [(_value(bound.metric, row), _limit(bound, result, row, references), row) for row in rows]
    worst = min if bound.side == "min" else max
    value, limit, row = worst(judged, key=lambda each: each[0] - each[1])
    kind = f" ({row.dtype})" if len({each.dtype for each in rows}) > 1 else ""
    message = f"{bound.metric} at {format_size(row.size_bytes)}{kind} is {_shown(bound.metric, value)}"
    message += f"; wanted {bound.wanted}"
    if isinstance(bound.limit, Share):
        message += f", which is {_shown(bound.metric, limit)}"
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
        raise _MissingError(f"the baseline measured something else ({'; '.join(differences)})")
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
    return number + {"time": " us", "wrong": ""}.get(metric, " GB/s")
