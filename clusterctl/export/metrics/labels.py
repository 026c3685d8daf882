"""The rules that keep labels readable and their number bounded."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from clusterctl.model.hosts import fold
from clusterctl.model.records import StepRecord
from clusterctl.model.result import Row
from clusterctl.model.text import printable
from clusterctl.store import Latest

MAX_LABEL_CHARS = 128
MAX_MATRIX_CELLS = 64  # of one step
MAX_OUTPUTS = 32  # of one step on one host
MAX_SIZES = 48  # of one result; past it, one for each power of two


@dataclass(frozen=True, slots=True)
class LabelledCell:
    labels: Mapping[str, str]
    playbook: str
    step: StepRecord
    at: float


@lru_cache(maxsize=1 << 14)
def bounded(text: str) -> str:
    """The text itself. One that is too long or unprintable ends in a digest, which keeps it distinct."""
    shown = printable(text)
    if shown == text and len(text) <= MAX_LABEL_CHARS:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{shown[: MAX_LABEL_CHARS - len(digest) - 1]}~{digest}"


@lru_cache(maxsize=256)  # folding a thousand names is slow, and every cell of a sweep has the same
def hosts_label(hosts: tuple[str, ...]) -> str:
    return fold(sorted(hosts))


def matrix_label(matrix: Mapping[str, Any]) -> str:
    return ",".join(f"{_part(key, ',=')}={_part(matrix[key], ',=')}" for key in sorted(matrix))


def _part(value: Any, separators: str) -> str:
    """Text as it is, and in JSON whatever could be taken for several parts."""
    if isinstance(value, str) and value and not any(each in value for each in separators + '"'):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def current_cells(steps: Iterable[Latest[StepRecord]]) -> tuple[list[LabelledCell], int]:
    """The cells to export, oldest first, and how many the limit on matrix cells left out.

    A cell retires every older one of its step and matrix values with which it shares a host. So hosts
    that come and go add no series, and an old figure cannot outlive a newer failure on its hosts.
    """
    taken: defaultdict[tuple[str, ...], dict[str, set[str]]] = defaultdict(dict)
    cells: list[LabelledCell] = []
    omitted = 0
    for each in sorted(steps, key=lambda each: each.at)[::-1]:
        step = each.value
        group = "/".join(_part(name, "/") for name in step.groups)
        matrix = matrix_label(_without_own_host(step))
        by_matrix = taken[each.run.name, group, step.name]
        if matrix not in by_matrix and len(by_matrix) == MAX_MATRIX_CELLS:
            omitted += 1
            continue
        hosts = step.hosts or ("",)
        seen = by_matrix.setdefault(matrix, set())
        if seen.isdisjoint(hosts):
            labels = {"playbook": each.run.name, "group": group, "step": step.name, "matrix": matrix}
            labels["hosts"] = hosts_label(step.hosts)
            cells.append(LabelledCell(labels, each.run.name, step, each.at))
        seen.update(hosts)
    return cells[::-1], omitted


def _without_own_host(step: StepRecord) -> Mapping[str, Any]:
    """`each_host` puts the host in the matrix, where a large fleet would pass the limit on cells."""
    own = step.hosts == (step.matrix.get("host"),)
    return {key: value for key, value in step.matrix.items() if not (own and key == "host")}


def row_labels(row: Row) -> dict[str, str]:
    return {"size_bytes": str(row.size_bytes), "dtype": row.dtype or "", "op": row.op or ""}


def exported_sizes(rows: Iterable[Row]) -> set[int]:
    """Every size of an ordinary sweep. Of a finer one, the largest up to each power of two."""
    sizes = sorted({row.size_bytes for row in rows})
    if len(sizes) <= MAX_SIZES:
        return set(sizes)
    return set({(size - 1).bit_length(): size for size in sizes}.values())
