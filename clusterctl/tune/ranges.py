"""From a search's noisy figures to the settings worth another run, and the size ranges that they lead."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean, median

# For each setting its runs, and for each run the logarithm of its speed by size: noise is proportional.
Speeds = dict[int, list[dict[int, float]]]

_FIRST_GUESS = 0.05  # the noise assumed until some setting has run twice
_CLEARLY_BEHIND = 2.5  # standard errors


@dataclass(frozen=True, slots=True)
class Span:
    sizes: tuple[int, ...]
    setting: int


def contenders(speeds: Speeds, alive: Sequence[int], defaults: int, margin: float, room: int) -> list[int]:
    """The settings that may still be best at some size: every leader, and the nearest others while there
    is room."""
    means = _means({each: speeds[each] for each in (defaults, *alive) if each in speeds})
    noise = _noise(speeds)
    runs = len(speeds[defaults])
    bar = {size: speed + margin for size, speed in means[defaults].items()}
    del means[defaults]
    best = {size: max([bar[size], *(mean.get(size, -math.inf) for mean in means.values())]) for size in bar}
    behind = {}
    for setting, mean in means.items():
        gaps = [(best[size] - mean[size]) / noise[size] for size in bar if size in mean]
        behind[setting] = min(gaps, default=math.inf) / math.sqrt(2 / runs)
    near = sorted((each for each in behind if behind[each] <= _CLEARLY_BEHIND), key=behind.__getitem__)
    return [each for place, each in enumerate(near) if place < room or behind[each] == 0]


def choose_spans(speeds: Speeds, defaults: int, margin: float) -> list[Span]:
    """The fastest path through the sizes, where each change of setting must earn more than noise could."""
    means, noise = _means(speeds), _noise(speeds)
    sizes = sorted(means[defaults])
    paths: dict[int, tuple[float, tuple[int, ...]]] = {defaults: (0.0, ())}
    for size in sizes:
        toll = max(2 * margin, 2 * noise[size] / math.sqrt(len(speeds[defaults])))
        leader = max(paths.values())
        switched = leader[0] - (toll if size != sizes[0] else 0), leader[1]
        extended = {}
        for setting, mean in means.items():
            if size in mean:
                score, path = max(paths.get(setting, switched), switched)
                extended[setting] = (
                    score + mean[size] + (margin if setting == defaults else 0),
                    (*path, setting),
                )
        paths = extended
    return merged(Span((size,), setting) for size, setting in zip(sizes, max(paths.values())[1], strict=True))


def merged(spans: Iterable[Span]) -> list[Span]:
    return [
        Span(tuple(size for span in group for size in span.sizes), setting)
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
