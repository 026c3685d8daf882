"""How fast each pair of hosts ran beside like pairs, and whether a loss is more than noise."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist, fmean, median
from typing import Literal

from clusterctl.bench.compare import pooled_deviation, tail
from clusterctl.bench.formulas import bus_factor
from clusterctl.model.result import Result

THRESHOLD = 0.12  # healthy pairs of a real cluster differ by up to 10%, depending on where they sit
_FASTEST_SHARE = 0.05  # normal is sought from the top down, so that it holds when most pairs are slow
TWOFOLD = math.log(2)
_WIDEST_CUT = -math.log(0.6)  # past a loss of 40%, what looks like scatter is more likely a mix of faults
_WIDEST_KNOWN_CUT = math.log(3)
_STRAY_FLAGS = 0.02  # how many healthy pairs of a group may be flagged by chance
_COARSE = 0.5  # GB/s; tools print two decimals, so below this the time is the finer figure

Point = tuple[int, str, str]  # a row's size in bytes, data type and operation
Pair = tuple[str, str]
FALSE_CONFIRMATIONS = 0.01  # the chance, over all possible suspects, that noise confirms one
_LEAST_DEVIATION = 0.005  # a few runs that happen to agree do not prove that there is no noise
_MANY = 10  # from this many values on, a median tells their scatter well enough


@dataclass(frozen=True, slots=True, order=True)
class Side:
    """One host of a pair, with the bus ids of the GPUs that took part, where they are known."""

    host: str
    gpus: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Sample:
    """One benchmark run over two hosts."""

    sides: tuple[Side, Side]
    source: str  # its file, or its round
    curve: Mapping[Point, float] = field(default_factory=dict)  # GB/s
    failure: str | None = None
    like: Hashable = None  # only samples with equal values are compared
    round: int = 0
    collective: str = "its run"
    pace: float = 1.0  # the speed of the whole cluster then, over that at first. 0: nothing could run

    @property
    def pair(self) -> Pair:
        return ordered(self.sides[0].host, self.sides[1].host)


@dataclass(frozen=True, slots=True, eq=False)
class Trial:
    """A sample, rated. A middling one is too near the cut to accuse a part or to refute an accusation."""

    sample: Sample
    rating: Literal["normal", "middling", "slow", "failed"]
    level: float = 0.0  # the logarithm of its speed over the normal speed
    usual: Mapping[Point, float] = field(default_factory=dict)  # the normal curve, at the sample's sizes
    # A host that took part in every run compared could be slowing them all, so this one does not clear it.
    blind: frozenset[str] = frozenset()
    cut: float = 0.0  # how far below zero a level is slow
    noise: float = 0.0  # the deviation between like runs that the cut allows for

    @property
    def height(self) -> float:
        """Its level, with a failure below every other."""
        return -math.inf if self.rating == "failed" else self.level

    @property
    def loss(self) -> float:
        return 1.0 if self.rating == "failed" else -math.expm1(self.level)


def ordered(first: str, second: str) -> Pair:
    return (first, second) if first < second else (second, first)


def sides_in(result: Result) -> list[Side]:
    """The hosts and GPUs that the tool itself reported, in rank order."""
    gpus: dict[str, set[str]] = {}
    for device in result.devices:
        gpus.setdefault(device.host, set()).update([device.busid] if device.busid else [])
    return [Side(host, frozenset(busids)) for host, busids in gpus.items()]


def sample_of(result: Result, sides: tuple[Side, Side], source: str) -> Sample:
    """Where a table repeats a row, the median stands for it."""
    figures = defaultdict(list)
    factor = bus_factor(result.collective, result.ranks) or 1
    for row in result.figures:
        if row.size_bytes and row.time_us > 0:
            printed = row.busbw or 0
            figure = printed if printed >= _COARSE else row.size_bytes / row.time_us / 1e3 * factor
            figures[row.size_bytes, row.dtype or "", row.op or ""].append(figure)
    like = result.tool, result.device, result.collective, result.ranks
    if not figures:
        why = "; ".join(result.reasons[:2]) or result.withheld or "nothing was timed"
        return Sample(sides, source, failure=why, like=like)
    curve = {point: median(values) for point, values in figures.items()}
    sample = Sample(sides, source, curve, like=like)
    return sample if result.collective == "unknown" else replace(sample, collective=result.collective)


def relative_speed(curve: Mapping[Point, float], usual: Mapping[Point, float]) -> float:
    """The ratio of two curves. Each size counts by its usual bandwidth, since small ones measure latency,
    and in a sweep the worst counts as the second worst, since one row may have met a hiccup."""
    rows = sorted((curve[point] / usual[point], usual[point]) for point in usual)
    if len(rows) >= 4:
        rows[0] = rows[1][0], rows[0][1]
    return sum(ratio * weight for ratio, weight in rows) / sum(weight for _, weight in rows)


def robust_deviation(values: Sequence[float]) -> float:
    centre = median(values)
    return 1.4826 * median(abs(value - centre) for value in values)


def rate(samples: Iterable[Sample], threshold: float, noise: Mapping[Hashable, float]) -> list[Trial]:
    """Every sample that failed or has a like one to be compared with. `noise` is the deviation between
    runs of each kind, where more is known than their levels show."""
    trials = []
    groups = defaultdict(list)
    for sample in samples:
        if sample.failure is not None:
            trials += [Trial(sample, "failed")] if sample.pace else []
        else:
            groups[sample.like].append(sample)
    for like, group in groups.items():
        known = min(_deviations(len(group)) * noise.get(like, 0), _WIDEST_KNOWN_CUT)
        trials += _rate_group(group, max(-math.log1p(-threshold), known))
    mild = mild_hosts(trials)
    return [replace(trial, rating="middling") if _is_noise(trial, mild) else trial for trial in trials]


def mild_hosts(trials: Iterable[Trial]) -> dict[tuple[str, Hashable], float]:
    """The mean level of each host that, in one kind of run, is steadily slow but short of the cut."""
    near = defaultdict(list)
    for trial in trials:
        if trial.rating != "failed" and trial.level > -2 * trial.cut:
            for host in trial.sample.pair:
                near[host, trial.sample.like].append(trial)
    means = {key: fmean(trial.level for trial in found) for key, found in near.items() if len(found) >= 3}
    return {key: mean for key, mean in means.items() if 0.5 < -mean / near[key][0].cut < 1}


def _is_noise(trial: Trial, mild: Mapping[tuple[str, Hashable], float]) -> bool:
    """Noise takes some runs of a mildly slow host past the cut, and they must not pass for bad links."""
    means = (mild.get((host, trial.sample.like)) for host in trial.sample.pair)
    return trial.rating == "slow" and any(mean and trial.level > mean - trial.cut / 2 for mean in means)


def _rate_group(group: Sequence[Sample], least_cut: float) -> list[Trial]:
    levels = defaultdict(list)
    always: dict[Point, frozenset[str]] = {}
    for sample in group:
        hosts = frozenset(sample.pair)
        for point, figure in sample.curve.items():
            levels[point].append(math.log(figure / sample.pace))
            always[point] = always.get(point, hosts) & hosts
    reference = {
        point: math.exp(normal(values, least_cut)[0])
        for point, values in levels.items()
        if len(always[point]) < 2
    }
    rated = []
    for sample in group:
        if usual := {point: reference[point] for point in sample.curve if point in reference}:
            rated.append((sample, usual, math.log(relative_speed(sample.curve, usual) / sample.pace)))
    if not rated:
        return []
    centre, cut = normal([level for _, _, level in rated], least_cut)
    return [
        Trial(
            sample,
            rating_of(level - centre, cut),
            level - centre,
            usual,
            always[max(usual)],
            cut,
            cut / _deviations(len(group)) if cut < _WIDEST_KNOWN_CUT else math.inf,
        )
        for sample, usual, level in rated
    ]


def rating_of(level: float, cut: float) -> Literal["normal", "middling", "slow"]:
    return "slow" if level < -cut else "middling" if level < -cut / 2 else "normal"


def _deviations(count: int) -> float:
    return NormalDist().inv_cdf(1 - _STRAY_FLAGS / count)


def normal(levels: Sequence[float], least_cut: float) -> tuple[float, float]:
    """The centre of the fastest cluster of levels, and how far from it a level is out of the ordinary."""
    falling = sorted(levels, reverse=True)
    deviations = _deviations(len(falling))
    centre, cut = falling[math.ceil(len(falling) * _FASTEST_SHARE) - 1], least_cut
    band: list[float] = []
    for _ in range(20):
        near = [level for level in falling if abs(level - centre) <= cut]
        if near == band or not near:
            break
        band = near
        centre = median(band)
        cut = max(least_cut, min(deviations * robust_deviation(band), _WIDEST_CUT))
    return centre, cut


def stands_out(trials: Sequence[Trial], others: Sequence[float], candidates: int) -> bool:
    """`others` are the levels of the runs that no suspect accounts for."""
    low = [trial.level for trial in trials]
    if not others:
        return False
    if len(others) > 1 and max(low) < min(others) - TWOFOLD:
        return True
    gap = (median(others) - fmean(low)) / math.sqrt(1 / len(low) + 1 / len(others))
    # The suspect's own scatter helps when there are few other runs, and hinders when a fault is erratic.
    estimates = [(pooled_deviation(low, others), len(low) + len(others) - 2)]
    if len(others) > 1:
        deviation = robust_deviation(others) if len(others) >= _MANY else pooled_deviation(others)
        estimates.append((deviation, len(others) - 1))
    chance = min(tail(gap / max(each, _LEAST_DEVIATION), degrees) for each, degrees in estimates)
    return chance * len(estimates) * candidates <= FALSE_CONFIRMATIONS


def scatter(groups: Collection[Sequence[float]]) -> float:
    """The deviation within groups of levels that an explanation holds to be equal."""
    residuals = [
        (level - centre) * math.sqrt(len(group) / (len(group) - 1))
        for group, centre in (
            (group, fmean(group) if len(group) < _MANY else median(group)) for group in groups
        )
        if len(group) > 1
        for level in group
    ]
    if len(residuals) >= 2 * _MANY:
        return robust_deviation(residuals)
    return math.sqrt(fmean(each**2 for each in residuals)) if len(residuals) >= 4 else 0.0
