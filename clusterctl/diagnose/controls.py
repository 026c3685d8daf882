"""A slow part, or a time when the whole cluster was slow? Running the same pairs again tells them apart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from clusterctl.diagnose.levels import TWOFOLD, Pair, Sample, normal


class Controls:
    """The fastest round so far of one group of like hosts, and how fast the group is running now."""

    def __init__(self, threshold: float) -> None:
        self._cut = -math.log1p(-threshold)
        self._pace = 0.0  # a logarithm, like the levels
        self._fastest: Mapping[Pair, float] = {}
        self._down = False

    def needed(self, samples: Sequence[Sample]) -> list[Pair]:
        """The pairs to run again, if the best of this round are unlike the best so far. A few would not do:
        they would load the uplinks less than they did at first."""
        if not samples or not self._fastest or abs(self._gap(samples)) <= self._cut:
            return []
        top = self._top(self._fastest)
        return [pair for pair, level in self._fastest.items() if level > top - TWOFOLD]

    def paced(self, samples: Sequence[Sample], repeats: Sequence[Sample]) -> list[Sample]:
        """The gap is the cluster's only if the repeated pairs show it too. Noise would not agree so well."""
        levels, again = self._levels(samples), self._levels(repeats)
        was_down, self._down = self._down, bool(repeats) and not levels and not again
        if not levels:
            return [replace(each, pace=0.0 if self._down or was_down else 1.0) for each in samples]
        if again:
            changes = sorted(level - self._fastest[pair] for pair, level in again.items())
            odd = len(changes) // 5
            changes = [self._gap(samples), *changes[odd : len(changes) - odd]]
            if max(changes) - min(changes) < abs(median(changes)) / 2:
                self._pace += median(changes)
        if self._gap(samples) > self._cut / 2:
            self._fastest = self._levels(samples)
        return [replace(each, pace=math.exp(self._pace)) for each in samples]

    def _levels(self, samples: Sequence[Sample]) -> dict[Pair, float]:
        ran = (each for each in samples if each.failure is None)
        return {each.pair: math.log(fmean(each.curve.values())) - self._pace for each in ran}

    def _top(self, levels: Mapping[Pair, float]) -> float:
        return normal(list(levels.values()), self._cut)[0] if levels else -math.inf

    def _gap(self, samples: Sequence[Sample]) -> float:
        return self._top(self._levels(samples)) - self._top(self._fastest)
