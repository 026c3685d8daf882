"""Two results side by side: the change at each size, and whether it is more than noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from clusterctl.bench.repeat import by_key
from clusterctl.model.result import Result, Row

NOISE_FLOOR = 0.01
# Without repeats the noise is not known. These stand in for it, and a change says that they did.
ASSUMED_NOISE, ASSUMED_NOISE_SMALL, SMALL_BYTES = 0.05, 0.15, 1 << 20
CHANCE = 0.01  # of flagging an unchanged size; at 5%, most sweeps would have one flagged
_MAX_DEGREES = 200  # past this the distribution is normal for our purposes, and fewer degrees err safely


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
