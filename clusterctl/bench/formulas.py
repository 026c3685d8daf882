"""The collectives, and nccl-tests' conventions for their sizes and bandwidths."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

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
SHARE_ALIGN_BYTES = 16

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


def rounding_bytes(collective: str | None, ranks: int | None) -> int:
    """A tool's size lies less than this under the one asked for: whole elements, and aligned shares."""
    if collective in COLLECTIVES and collective not in SPLIT:
        return 8
    return SHARE_ALIGN_BYTES * (ranks or 1024)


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
