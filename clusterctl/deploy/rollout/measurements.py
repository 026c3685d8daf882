"""A gate's measurements, before and after the switch."""

import json
import math
import re
from typing import Any

from clusterctl.model.errors import WorkError, suggest
from clusterctl.model.result import Check, Result
from clusterctl.model.text import decode
from clusterctl.model.units import format_size

BENCH_METRICS = {"busbw": "busbw", "algbw": "algbw", "time": "time_us"}
OUTPUT_LIMIT_BYTES = 1 << 18


def from_output(stdout: bytes, key: str) -> float:
    """A number in the last JSON object that starts a line. Log lines may come before and after it."""
    text = decode(stdout[-OUTPUT_LIMIT_BYTES:])
    document, end, problem = None, 0, "it printed no JSON object"
    for start in re.finditer(r'^[ \t]*(?=\{\s*["}])', text, re.MULTILINE):
        if start.end() >= end:
            try:
                document, end = json.JSONDecoder().raw_decode(text, start.end())
            except (ValueError, RecursionError) as error:  # an earlier object must not stand in for it
                document, end = None, getattr(error, "pos", len(text))
                problem = f"its last JSON object is malformed: {error}"
    if document is None:
        raise WorkError(problem)
    value: Any = document
    for part in [key] if key in document else key.split("."):
        if not isinstance(value, dict) or part not in value:
            raise WorkError(
                f"its JSON has no '{key}'; {suggest(part, value if isinstance(value, dict) else ())}"
            )
        value = value[part]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e300:
        raise WorkError(f"'{key}' is {json.dumps(value)[:60]}, not a finite number from 0 up")
    return float(value)


def from_result(result: Result | None, metric: str, size_bytes: int | None) -> float:
    if result is None or result.verdict == "invalid" or not result.rows:
        raise WorkError("it gave no valid result")
    size_bytes = max(row.size_bytes for row in result.rows) if size_bytes is None else size_bytes
    values = [getattr(row, BENCH_METRICS[metric]) for row in result.rows if row.size_bytes == size_bytes]
    if len(values) != 1 or values[0] is None:
        raise WorkError(f"it did not give one {metric} at {format_size(size_bytes)}")
    return float(values[0])


def compare(metric: str, where: str, before: float, after: float, low: str | None, high: str | None) -> Check:
    """`low` and `high` are shares of `before`, such as 95%."""
    share = 100.0 if before == after else 100 * after / before if before else math.inf
    passed = (low is None or round(share, 9) >= float(low[:-1])) and (
        high is None or round(share, 9) <= float(high[:-1])
    )
    wanted = " and ".join(filter(None, [low and f"at least {low}", high and f"at most {high}"]))
    message = f"{metric} on {where} went from {before:g} to {after:g} ({share:.1f}%; wanted {wanted})"
    return Check(metric, passed, message, value=after)
