"""The collectives, and nccl-tests' conventions for their sizes and bandwidths."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from clusterctl.model.result import Result
from clusterctl.model.units import format_size

Collective = Literal[
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "alltoall",
    "gather",
    "scatter",
    "sendrecv",
]
COLLECTIVES: tuple[str, ...] = get_args(Collective)
# Their size is the whole buffer, of which each rank has one share.
SPLIT = frozenset({"all_gather", "reduce_scatter", "alltoall", "gather", "scatter"})
OSU_PER_RANK = ("all_gather", "alltoall", "gather", "scatter")  # OSU's size is one rank's share
SHARE_ALIGN_BYTES = 16
_WIDE_TYPES = ("double", "float64", "int64", "uint64")

_SPELLINGS = {name.replace("_", ""): name for name in COLLECTIVES} | {"bcast": "broadcast"}


def canonical(name: str) -> str | None:
    """all_reduce, for AllReduce, all-reduce, all_reduce_perf or osu_allreduce."""
    bare = re.sub(r"^osu_|_(perf|test)(_mpi)?$", "", name.lower())
    return _SPELLINGS.get(re.sub(r"[-_ ]", "", bare))


def bus_factor(collective: str | None, ranks: int | None) -> float | None:
    """busbw / algbw, which makes figures comparable with a link's speed whatever the number of ranks."""
    if collective in ("broadcast", "reduce", "sendrecv"):
        return 1.0
    if not ranks or collective not in COLLECTIVES:
        return None
    return (ranks - 1) / ranks * (2 if collective == "all_reduce" else 1)


def rounding_bytes(collective: str | None, ranks: int | None, dtype: str | None = None) -> int:
    """A tool's size lies less than this under the one asked for: whole elements, and aligned shares."""
    if collective in COLLECTIVES and collective not in SPLIT:
        return 8
    share = SHARE_ALIGN_BYTES
    if dtype in _WIDE_TYPES:  # older rccl-tests round to 4 elements
        share *= 2
    if collective in ("alltoallv", None):  # it rounds the share, and then each peer's part
        share *= 2
    return share * (ranks or 1024)


def size_at(result: Result, asked_bytes: int) -> int | None:
    """The size that the tool ran when it was asked for this one."""
    rows = [row for row in result.rows if row.size_bytes]
    below, above = max((rounding_bytes(result.collective, result.ranks, r.dtype) for r in rows), default=0), 0
    if rows and result.tool in ("hccl_test", "osu") and result.collective in SPLIT:
        # These round the first size alone, so the gap grows with each row.
        first = rows[0].size_bytes
        unit = (result.ranks or 1) * (512 if first > 16 << 20 else 4)
        below = above = max(below, min(asked_bytes // 2, asked_bytes * unit // first))
    near = (row.size_bytes for row in rows if -below < row.size_bytes - asked_bytes <= above)
    return min(near, key=lambda size: abs(size - asked_bytes), default=None)


@dataclass(frozen=True, slots=True)
class Rating:
    """The fastest member of a family of devices, in GB/s, from the vendors' data sheets."""

    models: str
    memory: float
    links: float | None  # all of a device's links to its peers, in one direction
    linked: bool = False  # every member has NVLink or xGMI to the others of its host


_RATINGS = (
    Rating(r"\bG?B[123]00\b", 8000, 900, linked=True),
    Rating(r"\bGH200\b|\bH(100|200|800)\b.*(NVL|PCIe)", 4900, 450),
    Rating(r"\bH(100|800)\b", 3350, 450, linked=True),
    Rating(r"\bH200?\b", 4900, 450, linked=True),
    Rating(r"\bA[18]00\b.SXM", 2040, 300, linked=True),
    Rating(r"\bA([18]00|30)\b", 2040, 300),
    Rating(r"\b[VP]100.SXM", 1140, 150, linked=True),
    Rating(r"\bMI35[05]X", 8000, 540, linked=True),
    Rating(r"\bMI(3(00|25)[XA]|250)", 6000, 450, linked=True),
    Rating(r"GeForce|RTX|Radeon (RX|PRO|AI)|\b(L40?S?|A10G?|A40|T4|V100S?.PCIE)\b", 1800, 100),
    Rating("", 25_000, None),  # more than any device or host so far
)


def rating(model: str | None) -> Rating:
    return next(each for each in _RATINGS if re.search(each.models, model or ""))


@dataclass(frozen=True, slots=True)
class Sweep:
    first_bytes: int
    last_bytes: int
    factor: int = 2
    step_bytes: int = 0  # when set, sizes grow by this and not by the factor

    def __iter__(self) -> Iterator[int]:
        size = self.first_bytes
        while size <= self.last_bytes:
            yield size
            after = size + self.step_bytes if self.step_bytes else size * self.factor
            if after <= size:
                return
            size = after

    @property
    def count(self) -> int:
        if self.step_bytes:
            return max(0, (self.last_bytes - self.first_bytes) // self.step_bytes + 1)
        return sum(1 for _ in self)

    def __str__(self) -> str:
        if self.count == 1:
            return format_size(self.first_bytes)
        growth = f"in steps of {format_size(self.step_bytes)}" if self.step_bytes else f"times {self.factor}"
        return f"{format_size(self.first_bytes)} to {format_size(self.last_bytes)}, {growth}"
