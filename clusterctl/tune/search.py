"""The search for the fastest setting at each message size.

A search that picks the best of many noisy figures always finds a gain, so it only nominates. What is
claimed comes from fresh runs of the nominees and the defaults.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from statistics import fmean, median, stdev
from typing import Literal

from clusterctl.bench.compare import critical, pooled_deviation, tail
from clusterctl.model.errors import WorkError

DEFAULTS = -1  # settings are numbered from 0
REPEATS = 6
MIN_GAIN = 0.01
FALSE_CLAIMS = 0.01  # the chance, over all ranges, that noise alone is called a gain
_SEARCH_ROUNDS = 3
_LEAST_DEVIATION = 0.002  # times are printed to few digits, so equal runs do not prove that there is no noise

Phase = Literal["search", "confirm"]
Times = Mapping[int, float]  # by size in bytes
Measure = Callable[[int, Phase], Times | str]  # one run of a setting: its times, or why it does not count
# For each setting its runs, and for each run the logarithm of its speed by size: noise is proportional.
Speeds = dict[int, list[dict[int, float]]]

_FIRST_GUESS = 0.05  # the noise assumed until some setting has run twice
_CLEARLY_BEHIND = 2.5  # standard errors


@dataclass(frozen=True, slots=True)
class Gain:
    """Bandwidth over that of the defaults, less one, from confirmation runs alone."""

    value: float
    low: float  # the bounds hold for all ranges at once
    high: float
    spread: float  # the standard deviation between the setting's runs, as a fraction
    runs: int  # of the setting, and as many of the defaults


@dataclass(frozen=True, slots=True)
class Range:
    sizes: tuple[int, ...]
    setting: int
    gain: Gain | None = None  # None: the defaults stay


@dataclass(frozen=True, slots=True)
class Tuning:
    ranges: tuple[Range, ...]
    runs: int
    unconfirmed: tuple[Range, ...] = ()  # led the search, and did not beat the defaults on fresh runs
    rejected: Mapping[int, str] = field(default_factory=dict)
    # Each winner's gain at every size that it ran, in confirmation: what one setting for all sizes costs.
    profiles: Mapping[int, Mapping[int, float]] = field(default_factory=dict)


def search(
    settings: Sequence[int],
    measure: Measure,
    *,
    repeats: int = REPEATS,
    min_gain: float = MIN_GAIN,
    seed: int = 0,
) -> Tuning:
    bench = _Rounds(measure, random.Random(seed))
    margin = math.log1p(min_gain)
    searched: Speeds = {}
    alive = list(settings)
    for number in range(1, _SEARCH_ROUNDS + 1):
        bench.round(alive, "search", searched)
        alive = _contenders(searched, alive, margin, room=max(3, len(settings) // (2 * number + 1)))
        if not alive:
            break
    # Half of a full grid, but a small matrix needs room to confirm in.
    budget = repeats * max((len(settings) + 1) // 2, 12)
    while True:
        spans = _choose_ranges({each: searched[each] for each in (DEFAULTS, *alive)}, margin)
        if found := _confirm(spans, bench, repeats, margin, budget):
            return found
        # A nominee failed. Those that it pushed out get their turn, on runs that are fresh again.
        alive = [each for each in searched if each != DEFAULTS and each not in bench.rejected]


class _Rounds:
    def __init__(self, measure: Measure, order: random.Random) -> None:
        self._measure = measure
        self._order = order
        self._sizes: set[int] = set()
        self.rejected: dict[int, str] = {}
        self.runs = 0

    def round(self, settings: Iterable[int], phase: Phase, into: Speeds) -> None:
        """Each setting and the defaults once, in a new order, so that drift favours none."""
        batch = [each for each in settings if each not in self.rejected]
        self._order.shuffle(batch)
        # The very first run is the defaults': without them there is no point in going on.
        batch.insert(self._order.randint(0, len(batch)) if self.runs else 0, DEFAULTS)
        for setting in batch:
            times = self._defaults(phase) if setting == DEFAULTS else self._once(setting, phase)
            if isinstance(times, str):
                self.rejected[setting] = times
                into.pop(setting, None)
            else:
                into.setdefault(setting, []).append({size: -math.log(times[size]) for size in times})

    def _defaults(self, phase: Phase) -> Times:
        times = self._once(DEFAULTS, phase)
        if isinstance(times, str) and self._sizes:
            times = self._once(DEFAULTS, phase)  # one mishap should not cost a long search
        if isinstance(times, str):
            raise WorkError(
                f"the defaults gave no valid result, so there is nothing to beat: {times}",
                hint="fix the step, or compare with one cell of the matrix: --default KEY=VALUE",
            )
        self._sizes = self._sizes or set(times)
        return times

    def _once(self, setting: int, phase: Phase) -> Times | str:
        self.runs += 1
        times = self._measure(setting, phase)
        if isinstance(times, str) or not self._sizes:
            return times
        if setting == DEFAULTS and self._sizes - set(times):
            return "their runs do not all have the same sizes"
        return {
            size: times[size] for size in times if size in self._sizes
        } or "it ran none of the defaults' sizes"


def _confirm(
    spans: Sequence[Range], bench: _Rounds, repeats: int, margin: float, budget: int
) -> Tuning | None:
    """Test each nominee on fresh runs, and once more on as many again if that leaves it in doubt."""
    nominated = [span for span in spans if span.setting != DEFAULTS]
    chance = FALSE_CLAIMS / (2 * max(1, len(nominated)))  # shared between the ranges and the two looks
    fresh: Speeds = {}
    gains: dict[Range, Gain] = {}
    won: set[Range] = set()
    doubtful = nominated
    for _ in range(2):
        for _ in range(repeats if doubtful else 0):
            bench.round(dict.fromkeys(span.setting for span in doubtful), "confirm", fresh)
            for span in doubtful:
                if any(set(span.sizes) - set(run) for run in fresh.get(span.setting, ())):
                    bench.rejected[span.setting] = "its runs do not all have the same sizes"
            if any(span.setting in bench.rejected for span in doubtful):
                return None
        promising = []
        for span in doubtful:
            gains[span], luck = _gain(fresh, span, chance)
            if math.log1p(gains[span].value) >= margin:
                if luck <= chance:
                    won.add(span)
                elif luck <= 0.1:
                    promising.append(span)
        affordable = max(0, (budget - bench.runs) // repeats - 1)
        doubtful = sorted(promising, key=lambda span: -gains[span].value * len(span.sizes))[:affordable]
    kept = _merged(span if span in won else replace(span, setting=DEFAULTS) for span in spans)
    return Tuning(
        ranges=tuple(replace(span, gain=gains.get(span)) for span in kept),
        runs=bench.runs,
        unconfirmed=tuple(replace(span, gain=gains[span]) for span in nominated if span not in won),
        rejected=bench.rejected,
        profiles={span.setting: _profile(fresh, span.setting) for span in kept if span in won},
    )


def _gain(fresh: Speeds, span: Range, chance: float) -> tuple[Gain, float]:
    """The gain over a range, and the chance of one as large from noise. A run is one sample: its sizes
    share their luck."""
    ours = [fmean(run[size] for size in span.sizes) for run in fresh[span.setting]]
    theirs = [fmean(run[size] for size in span.sizes) for run in fresh[DEFAULTS][: len(ours)]]
    difference, degrees = fmean(ours) - fmean(theirs), 2 * len(ours) - 2
    error = max(pooled_deviation(ours, theirs), _LEAST_DEVIATION) * math.sqrt(2 / len(ours))
    reach = critical(chance, degrees) * error
    low, high = math.expm1(difference - reach), math.expm1(min(difference + reach, 50))
    gain = Gain(math.expm1(difference), low, high, math.expm1(stdev(ours)), len(ours))
    return gain, tail(difference / error, degrees)


def _profile(fresh: Speeds, setting: int) -> dict[int, float]:
    pairs = list(zip(fresh[setting], fresh[DEFAULTS], strict=False))
    sizes = set.intersection(*(set(run) for pair in pairs for run in pair))
    return {
        size: math.expm1(fmean(ours[size] - theirs[size] for ours, theirs in pairs)) for size in sorted(sizes)
    }


def _contenders(speeds: Speeds, alive: Sequence[int], margin: float, room: int) -> list[int]:
    """The settings that may still be best at some size: every leader, and the nearest others while there
    is room."""
    means = _means({each: speeds[each] for each in (DEFAULTS, *alive) if each in speeds})
    noise = _noise(speeds)
    runs = len(speeds[DEFAULTS])
    bar = {size: speed + margin for size, speed in means[DEFAULTS].items()}
    del means[DEFAULTS]
    best = {size: max([bar[size], *(mean.get(size, -math.inf) for mean in means.values())]) for size in bar}
    behind = {}
    for setting, mean in means.items():
        gaps = [(best[size] - mean[size]) / noise[size] for size in bar if size in mean]
        behind[setting] = min(gaps, default=math.inf) / math.sqrt(2 / runs)
    near = sorted((each for each in behind if behind[each] <= _CLEARLY_BEHIND), key=behind.__getitem__)
    return [each for place, each in enumerate(near) if place < room or behind[each] == 0]


def _choose_ranges(speeds: Speeds, margin: float) -> list[Range]:
    """The fastest path through the sizes, where each change of setting must earn more than noise could."""
    means, noise = _means(speeds), _noise(speeds)
    sizes = sorted(means[DEFAULTS])
    paths: dict[int, tuple[float, tuple[int, ...]]] = {DEFAULTS: (0.0, ())}
    for size in sizes:
        toll = max(2 * margin, 2 * noise[size] / math.sqrt(len(speeds[DEFAULTS])))
        leader = max(paths.values())
        switched = leader[0] - (toll if size != sizes[0] else 0), leader[1]
        extended = {}
        for setting, mean in means.items():
            if size in mean:
                score, path = max(paths.get(setting, switched), switched)
                extended[setting] = (
                    score + mean[size] + (margin if setting == DEFAULTS else 0),
                    (*path, setting),
                )
        paths = extended
    return _merged(
        Range((size,), setting) for size, setting in zip(sizes, max(paths.values())[1], strict=True)
    )


def _merged(spans: Iterable[Range]) -> list[Range]:
    return [
        Range(tuple(size for span in group for size in span.sizes), setting)
        for setting, group in groupby(spans, key=lambda span: span.setting)
    ]


def _means(speeds: Speeds) -> dict[int, dict[int, float]]:
    return {
        setting: {
            size: fmean(run[size] for run in runs) for size in runs[0] if all(size in run for run in runs)
        }
        for setting, runs in speeds.items()
    }


def _noise(speeds: Speeds) -> Mapping[int, float]:
    """The deviation between runs at each size, from the changes there and at the sizes on either side."""
    sizes = sorted({size for runs in speeds.values() for run in runs for size in run})
    changes = [
        [
            abs(after[size] - before[size])
            for runs in speeds.values()
            for before, after in pairwise(runs)
            if size in before and size in after
        ]
        for size in sizes
    ]
    noise = {}
    for index, size in enumerate(sizes):
        around = [change for near in changes[max(0, index - 1) : index + 2] for change in near]
        # The median change between two normal draws is 0.954 deviations.
        noise[size] = max(median(around) / 0.954, 0.002) if around else _FIRST_GUESS
    return noise
