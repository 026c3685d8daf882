"""Sizes, durations, bandwidths and CPU lists, as people write them. Parsers raise ValueError."""

import re
from collections.abc import Iterable
from fractions import Fraction

MAX_LIST_INDEX = 1 << 20

_NUMBER = r"([0-9]{1,24}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(?:i?b|i)?|b)?", re.IGNORECASE | re.ASCII)
_DURATION_PART = re.compile(_NUMBER + r"\s*(us|ms|s|min|m|h|d|w)\s*", re.IGNORECASE | re.ASCII)
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_BANDWIDTH = re.compile(_NUMBER + r"\s*([kKmMgGtT])(i?)(B|b|bit)(?:/s|ps)")
_RANGE = re.compile(r"([0-9]{1,12})(?:\s*-\s*([0-9]{1,12}))?")


def parse_number(text: str) -> float | None:
    """A finite decimal number, or None for any other text."""
    is_number = re.fullmatch(
        r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?", text.strip()
    )
    return float(text) if is_number else None


def parse_size(text: str | int) -> int:
    """Bytes. K, M, G and T are powers of 1024 in either case, as in nccl-tests."""
    match = _SIZE.fullmatch(str(text).strip())
    if not match:
        raise ValueError(f"'{text}' is not a size; write bytes, or a number with K, M, G or T")
    power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * (1 << 10 * power))


def format_size(size_bytes: int) -> str:
    """The shortest exact form, which `parse_size` and nccl-tests both read back."""
    for suffix, shift in (("G", 30), ("M", 20), ("K", 10)):
        if size_bytes and size_bytes % (1 << shift) == 0:
            return f"{size_bytes >> shift}{suffix}"
    return str(size_bytes)


def parse_duration(text: str | int) -> float:
    """Seconds, from a bare number of seconds or from parts such as 1h30m."""
    rest = str(text).strip()
    if re.fullmatch(_NUMBER, rest):
        return float(rest)
    if not rest or _DURATION_PART.sub("", rest):
        raise ValueError(f"'{text}' is not a duration; write it like 500ms, 30s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in _DURATION_PART.findall(rest))


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 119.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 120:
        return f"{minutes} min {rest} s".removesuffix(" 0 s")
    return f"{minutes // 60} h {minutes % 60} min".removesuffix(" 0 min")


def parse_bandwidth(text: str | int) -> float:
    """GB/s (10^9 bytes). The unit is required, and its B or b tells bytes from bits."""
    match = _BANDWIDTH.fullmatch(str(text).strip())
    if not match:
        raise ValueError(f"'{text}' is not a bandwidth; write it with a unit, like 200GB/s or 400Gb/s")
    if match[2] in "gmt" and match[4] == "b":
        raise ValueError(
            f"'{text}' could be bits or bytes; write {match[2].upper()}B/s or {match[2].upper()}b/s"
        )
    scale: int = (1024 if match[3] else 1000) ** ("KMGT".index(match[2].upper()) + 1)
    return float(match[1]) * scale / (1 if match[4] == "B" else 8) / 1e9


def parse_cpulist(text: str | int) -> tuple[int, ...]:
    """The sorted numbers of the kernel's list form, such as 0-3,8. Rank selectors use it too."""
    numbers: set[int] = set()
    for part in filter(None, map(str.strip, str(text).split(","))):
        match = _RANGE.fullmatch(part)
        if not match:
            raise ValueError(f"'{part}' is not a number or a range; write a list like 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the range '{part}' runs backwards")
        if last >= MAX_LIST_INDEX:
            raise ValueError(f"'{part}' is past the limit of {MAX_LIST_INDEX - 1}")
        numbers.update(range(first, last + 1))
    return tuple(sorted(numbers))


def format_cpulist(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")
