"""Student's t test for two small samples. SciPy would be a large dependency for one function."""

import math
from collections.abc import Sequence
from statistics import fmean

_MAX_DEGREES = 200  # past this the distribution is normal for our purposes, and fewer degrees err safely


def tail(t: float, degrees: int) -> float:
    """The chance of a value above `t`, by the finite series that holds for whole degrees of freedom."""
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
