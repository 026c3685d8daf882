"""Results together: repeats as one result, and whether the change between two is more than noise."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from clusterctl.model.result import Result, Row

NOISE_FLOOR = 0.01
# Without repeats the noise is not known. These stand in for it, and a change says that they did.
ASSUMED_NOISE, ASSUMED_NOISE_SMALL, SMALL_BYTES = 0.05, 0.15, 1 << 20
CHANCE = 0.01  # of flagging an unchanged size; at 5%, most sweeps would have one flagged
_MAX_DEGREES = 200  # past this the distribution is normal for our purposes, and fewer degrees err safely

# Size, type and operation, and then a count: rounding, several roots and cycles all repeat the first three.
Key = tuple[int, str | None, str | None, int]


@dataclass(frozen=True, slots=True)
class Change:
    size_bytes: int
    dtype: str | None
    op: str | None
    before: Row | None  # None: that result has no such row
    after: Row | None
    change: float | None  # in speed, as a fraction: -0.1 is 10% slower. None: it cannot be told
    noise: float | None  # the largest such fraction that chance explains
    noise_measured: bool  # from repeats; otherwise it is assumed
    exceeds_noise: bool


def by_key(rows: Sequence[Row]) -> dict[Key, Row]:
    seen: Counter[tuple[int, str | None, str | None]] = Counter()
    keyed = {}
    for row in rows:
        kind = row.size_bytes, row.dtype, row.op
        keyed[(*kind, seen[kind])] = row
        seen[kind] += 1
    return keyed


def spread(row: Row) -> float | None:
    """The range of the repeats, as a fraction of their median."""
    samples = row.busbw_samples
    return (max(samples) - min(samples)) / row.busbw if len(samples) > 1 and row.busbw else None


def merge(results: Sequence[Result], wanted: int) -> Result:
    """One invalid run makes the whole invalid: a median must not hide it."""
    if wanted == 1:
        return results[0]
    for number, result in enumerate(results, 1):
        if result.verdict == "invalid":
            return replace(
                result, reasons=tuple(f"run {number} of {wanted}: {each}" for each in result.reasons)
            )
    tables = [by_key(result.rows) for result in results]
    rows = tuple(
        _median([table[key] for table in tables]) for key in tables[0] if all(key in t for t in tables)
    )
    notes = dict.fromkeys(note for result in results for note in result.notes)
    if any(len(table) != len(rows) for table in tables):
        notes["sizes that some of the runs did not reach are left out"] = None
    worst = next((result for result in results if result.verdict == "unchecked"), results[0])
    merged = replace(worst, rows=rows, notes=tuple(notes))
    if len(results) < wanted:
        return replace(
            merged, verdict="invalid", reasons=(f"only {len(results)} of {wanted} runs were made",)
        )
    return merged


def _median(rows: Sequence[Row]) -> Row:
    algbw = [row.algbw for row in rows if row.algbw is not None]
    busbw = [row.busbw for row in rows if row.busbw is not None]
    wrong = [row.wrong for row in rows if row.wrong is not None]
    return replace(
        rows[0],
        time_us=median(row.time_us for row in rows),
        algbw=median(algbw) if algbw else None,
        busbw=median(busbw) if busbw else None,
        wrong=sum(wrong) if len(wrong) == len(rows) else None,
        busbw_samples=tuple(busbw),
    )


def unlike(before: Result, after: Result) -> list[str]:
    """What keeps two results from measuring the same thing, as in "ranks: 8, then 16"."""
    pairs = {
        key: (getattr(before, key), getattr(after, key)) for key in ("tool", "device", "collective", "ranks")
    }
    hosts = [len({device.host for device in each.devices}) for each in (before, after)]
    if all(hosts):
        pairs["hosts"] = hosts[0], hosts[1]
    return [
        f"{key}: {old or 'unknown'}, then {new or 'unknown'}"
        for key, (old, new) in pairs.items()
        if old != new
    ]


def compare(before: Result, after: Result) -> list[Change]:
    """One entry for each row of either. Rows that are no figures show no change."""
    old, new = by_key(before.rows), by_key(after.rows)
    sound = not (before.withheld or after.withheld)
    changes = []
    for key in {**new, **old}:
        a, b = old.get(key), new.get(key)
        change = _speedup(a, b) if a and b and sound else None
        noise, measured = _noise(a, b) if a and b and change is not None else (None, False)
        exceeds = change is not None and noise is not None and abs(change) > noise
        changes.append(Change(*key[:3], a, b, change, noise, measured, exceeds))
    return sorted(
        (each for each in changes if each.size_bytes), key=lambda c: (c.dtype or "", c.op or "", c.size_bytes)
    )


def _precise(figures: Sequence[float | None]) -> bool:
    """nccl-tests prints two decimals, which say little about a small bandwidth."""
    return all(each and (each >= 1 or round(each, 2) != each) for each in figures)


def _speedup(before: Row, after: Row) -> float | None:
    if before.busbw and after.busbw and _precise((before.busbw, after.busbw)):
        return after.busbw / before.busbw - 1
    return before.time_us / after.time_us - 1 if before.time_us and after.time_us else None


def _noise(before: Row, after: Row) -> tuple[float, bool]:
    sides = [row.busbw_samples for row in (before, after)]
    known = [each for each in sides if len(each) > 1 and all(each) and any(_precise([s]) for s in each)]
    if not known:
        return ASSUMED_NOISE if before.size_bytes >= SMALL_BYTES else ASSUMED_NOISE_SMALL, False
    freedom = sum(len(each) - 1 for each in known)
    deviation = pooled_deviation(*([math.log(figure) for figure in each] for each in known))
    error = deviation * math.sqrt(sum(1 / max(len(each), 1) for each in sides))
    return max(NOISE_FLOOR, critical(CHANCE / 2, freedom) * error), True


def tail(t: float, degrees: int) -> float:
    """The chance of a value above `t` in Student's distribution. SciPy is too large a dependency."""
    degrees = min(degrees, _MAX_DEGREES)
    angle = math.atan(t / math.sqrt(degrees))
    odd = degrees % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    if odd:
        inside = (inside + angle) * 2 / math.pi
    return max(0.0, (1 - inside) / 2)


def critical(chance: float, degrees: int) -> float:
    """The t that is exceeded with this chance, which is below a half."""
    low, high = 0.0, 1e6
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if tail(middle, degrees) > chance else (low, middle)
    return high


def pooled_deviation(*samples: Sequence[float]) -> float:
    """The standard deviation that the samples share. One of them must have two values."""
    squares = 0.0
    for sample in samples:
        mean = fmean(sample)
        squares += sum((value - mean) ** 2 for value in sample)
    return math.sqrt(squares / sum(len(sample) - 1 for sample in samples))
