"""Which hosts switch together."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction

_WAVE = re.compile(r"([0-9]{1,9})|([0-9]{1,3}(?:\.[0-9]{1,6})?) ?%")


def check_waves(waves: tuple[str, ...]) -> tuple[str, ...]:
    if not waves:
        raise ValueError("there must be at least one wave; [100%] switches all hosts at once")
    reached = {False: Fraction(0), True: Fraction(0)}
    for wave in waves:
        amount, is_percent = _parse(wave)
        if amount <= reached[is_percent]:
            raise ValueError(f"'{wave}' adds no host: waves are cumulative, as in [1, 25%, 100%]")
        reached[is_percent] = amount
    return waves


def split(hosts: Sequence[str], waves: Sequence[str]) -> list[tuple[str, ...]]:
    """Percentages round up, a wave that adds nobody is dropped, and those left over go last."""
    groups, done = [], 0
    for wave in (*waves, "100%"):
        amount, is_percent = _parse(wave)
        end = min(math.ceil(amount * len(hosts) / 100 if is_percent else amount), len(hosts))
        if end > done:
            groups.append(tuple(hosts[done:end]))
            done = end
    return groups


def _parse(wave: str) -> tuple[Fraction, bool]:
    match = _WAVE.fullmatch(wave)
    if not match or Fraction(match[2] or 0) > 100:
        raise ValueError(f"'{wave}' is not a wave; write a number of hosts, or a percentage up to 100%")
    return Fraction(match[1] or match[2]), match[2] is not None
