"""Where the lines, points and tiles of a chart or a heat map go. The template only draws them."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clusterctl.export.names import figure, size_text, slowest_by_round
from clusterctl.model.hosts import natural_order
from clusterctl.model.records import Diagnosis, PairRecord
from clusterctl.model.result import Row

WIDTH, HEIGHT = 540, 300
LEFT, RIGHT, TOP, BOTTOM = 50, WIDTH - 18, 12, HEIGHT - 40

_Scale = Callable[[float], float]


@dataclass(frozen=True, slots=True)
class Curve:
    label: str
    rows: tuple[Row, ...]
    colour: int
    style: str  # valid, unchecked or baseline


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float
    text: str
    spread: tuple[float, float] | None


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    unit: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[tuple[Curve, list[Point]]]
    ceiling: tuple[float, str] | None = None


def bandwidth_chart(curves: Sequence[Curve], ceiling: float | None) -> Chart | None:
    values = [
        value for curve in curves for row in curve.rows for value in (row.busbw, *row.busbw_samples) if value
    ]
    top = max(filter(math.isfinite, values), default=0.0)
    if top <= 0:
        return None
    if ceiling and ceiling > 3 * top:  # it would flatten the curves; the table beside them gives it
        ceiling = None
    y, ticks = _linear(max(top, ceiling or 0))
    x, x_ticks = _sizes(curves)

    def point(row: Row, value: float) -> Point:
        spread = (y(min(row.busbw_samples)), y(max(row.busbw_samples))) if row.busbw_samples else None
        return Point(
            x(row.size_bytes), y(value), f"{size_text(row.size_bytes)}: {figure(value)} GB/s", spread
        )

    lines = [
        (each, [point(row, row.busbw) for row in _drawn(each) if row.busbw is not None]) for each in curves
    ]
    limit = (y(ceiling), f"link ceiling {figure(ceiling)} GB/s") if ceiling else None
    return Chart("Bus bandwidth", "GB/s, higher is better", x_ticks, ticks, lines, limit)


def latency_chart(curves: Sequence[Curve]) -> Chart | None:
    times = [row.time_us for curve in curves for row in _drawn(curve)]
    if not times:
        return None
    y, ticks = _decades(min(times), max(times))
    x, x_ticks = _sizes(curves)

    def point(row: Row) -> Point:
        text = f"{size_text(row.size_bytes)}: {figure(row.time_us)} µs"
        return Point(x(row.size_bytes), y(row.time_us), text, None)

    lines = [(each, [point(row) for row in _drawn(each)]) for each in curves]
    return Chart("Latency", "time for one operation, lower is better", x_ticks, ticks, lines)


def _drawn(curve: Curve) -> list[Row]:
    """A logarithmic axis has no place for the zero-byte rows that some tools print."""
    rows = (row for row in curve.rows if row.size_bytes > 0 and 0 < row.time_us < math.inf)
    return sorted(rows, key=lambda row: row.size_bytes)


def _between(start: float, end: float, low: float, high: float) -> _Scale:
    if low == high:
        return lambda _: (start + end) / 2
    return lambda value: round(start + (end - start) * (value - low) / (high - low), 1)


def _sizes(curves: Sequence[Curve]) -> tuple[_Scale, list[tuple[float, str]]]:
    powers = [math.log2(row.size_bytes) for curve in curves for row in _drawn(curve)] or [0.0]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    scale = _between(LEFT + 8, RIGHT - 4, low, high)
    gap = math.gcd(*(high - round(power) for power in powers)) or 1  # so that ticks fall on measured sizes
    ticks = range(high, low - 1, -gap * max(1, math.ceil((high - low) / gap / 9)))
    return lambda size: scale(math.log2(size)), [(scale(power), size_text(1 << power)) for power in ticks]


def _linear(top: float) -> tuple[_Scale, list[tuple[float, str]]]:
    unit = 10.0 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if top / (unit * factor) <= 6)
    count = math.ceil(top * 1.03 / step)
    scale = _between(BOTTOM, TOP, 0, count * step)
    return scale, [(scale(n * step), f"{n * step:g}") for n in range(count + 1)]


def _decades(least_us: float, most_us: float) -> tuple[_Scale, list[tuple[float, str]]]:
    low = math.floor(math.log10(least_us))
    high = max(math.ceil(math.log10(most_us)), low + 1)
    scale = _between(BOTTOM, TOP, low, high)
    ticks = []
    for power in range(low, high + 1):
        shift, unit = (6, "s") if power >= 6 else (3, "ms") if power >= 3 else (0, "µs")
        ticks.append((scale(power), f"{10.0 ** (power - shift):g} {unit}"))
    return lambda value: scale(math.log10(value)), ticks


# A pair is in the first band whose share of the median it reaches.
BANDS = ((0.95, "95% or more"), (0.85, "85-95%"), (0.7, "70-85%"), (0.5, "50-70%"), (0.0, "under 50%"))

_GRID_PX = 760
_SMALLEST_LABEL_PX = 10


@dataclass(frozen=True, slots=True)
class Tile:
    row: int
    column: int
    band: int | None  # None: the pair failed
    value: str
    text: str


@dataclass(frozen=True, slots=True)
class HeatMap:
    hosts: list[str]
    suspects: frozenset[str]
    tiles: list[Tile]
    median: float | None
    tile_px: float
    margin_px: int
    labelled: bool  # every host is named, and not the suspects alone


def heat_map(diagnosis: Diagnosis) -> HeatMap | None:
    """A pair's first round lies above the diagonal, and its last one below."""
    measured = slowest_by_round(diagnosis)
    for hosts in diagnosis.failed:
        measured.setdefault(tuple(sorted(hosts)), [PairRecord(hosts, 0, None)])
    if not measured:
        return None
    names = sorted({host for pair in measured for host in pair}, key=natural_order)
    place = {name: index for index, name in enumerate(names)}
    # Suspects are measured again and again, so later rounds would drag the median down.
    firsts = [pairs[0].busbw for pairs in measured.values() if pairs[0].busbw is not None]
    median = statistics.median(firsts) if firsts else None
    tiles = []
    for pairs in measured.values():
        low, high = sorted(place[host] for host in pairs[0].hosts)
        tiles += [_tile(low, high, pairs[0], median), _tile(high, low, pairs[-1], median)]
    tile_px = min(52.0, round(_GRID_PX / len(names), 2))
    suspects = frozenset(host for suspect in diagnosis.suspects for host in suspect.hosts)
    margin_px = 16 + 7 * max(map(len, names))
    return HeatMap(names, suspects, tiles, median, tile_px, margin_px, tile_px >= _SMALLEST_LABEL_PX)


def _tile(row: int, column: int, pair: PairRecord, median: float | None) -> Tile:
    who = " and ".join(pair.hosts)
    if pair.busbw is None:
        return Tile(row, column, None, "fail", f"{who}: failed")
    share = pair.busbw / median if median else 1.0
    band = next((index for index, (least, _) in enumerate(BANDS) if share >= least), len(BANDS) - 1)
    value = figure(pair.busbw)
    return Tile(row, column, band, value, f"{who}: {value} GB/s, {share:.0%} of the median")
