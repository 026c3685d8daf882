"""How steps, pairs, figures and times are written in files that leave clusterctl."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from clusterctl.model.hosts import fold
from clusterctl.model.records import Diagnosis, PairRecord, StepRecord, Suspect


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def matrix_text(matrix: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value_text(value)}" for name, value in matrix.items())


def step_path(step: StepRecord) -> str:
    return " / ".join((*step.groups, step.name))


def step_label(step: StepRecord) -> str:
    return f"{step_path(step)} [{matrix_text(step.matrix)}]" if step.matrix else step_path(step)


def suspect_text(suspect: Suspect) -> str:
    hosts = " and ".join(suspect.hosts)
    if suspect.kind == "switch":
        return f"switch {suspect.device}" if suspect.device else f"the switch above {fold(suspect.hosts)}"
    if suspect.device:
        return f"{suspect.kind.upper()} {suspect.device} on {hosts}"
    return f"link between {hosts}" if suspect.kind == "link" else f"{suspect.kind} {hosts}"


def utc(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def figure(value: float | None) -> str:
    """Three digits, or all those before the point, and never an exponent."""
    if value is None or not math.isfinite(value):
        return "-"
    places = 2 - math.floor(math.log10(abs(value))) if value else 2
    if round(value, 2) == value:  # all that nccl-tests prints: more zeros would claim more precision
        places = min(places, 2)
    return f"{value:,.{min(max(places, 0), 6)}f}"


def size_text(size_bytes: int) -> str:
    """Rounded for reading; `format_size` is the exact form."""
    shift = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / (1 << 10 * shift):.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[shift]}"


def slowest_by_round(diagnosis: Diagnosis) -> dict[tuple[str, ...], list[PairRecord]]:
    """For each pair, its worst run of each round, in order. A folder of logs is a single round, which may
    hold several collectives or GPUs of one pair, and a good one must not hide a slow or failed one."""
    rounds: dict[tuple[str, ...], dict[int, PairRecord]] = {}
    for each in sorted(diagnosis.pairs, key=lambda each: (each.round, each.busbw is not None, each.busbw)):
        rounds.setdefault(tuple(sorted(each.hosts)), {}).setdefault(each.round, each)
    return {pair: list(worst.values()) for pair, worst in rounds.items()}
