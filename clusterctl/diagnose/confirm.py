"""Whether a suspect's loss is more than noise."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean, median

from clusterctl.bench.student import pooled_deviation, tail
from clusterctl.diagnose.levels import TWOFOLD, Trial, robust_deviation

FALSE_CONFIRMATIONS = (
    0.01  # the chance, over all suspects that there could have been, that noise confirms one
)
_LEAST_DEVIATION = 0.005  # a few runs that happen to agree do not prove that there is no noise
_MANY = 10  # from this many values on, a median tells their scatter well enough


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
