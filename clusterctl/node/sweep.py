"""What the built-in benchmarks share: their flags, their test data, the sweep and its table.

The table has the shape, sizes and formulas of nccl-tests'. This file needs Python 3.7 or later, and a
worker imports it from its own folder, since the worker's interpreter may not have clusterctl.
"""

from __future__ import annotations

import argparse
import math
import operator
import os
import random
import socket
import struct
import sys
from array import array
from functools import reduce
from typing import Any
from urllib.parse import quote

# name: (struct code, the largest whole number up to which the type is exact)
DTYPES = {
    "float16": ("e", 2048),
    "bfloat16": ("H", 256),
    "float32": ("f", 1 << 24),
    "float64": ("d", 1 << 30),
    "int8": ("b", 127),
    "uint8": ("B", 254),
    "int32": ("i", 1 << 30),
    "int64": ("q", 1 << 30),
}
OPS: dict[str, Any] = {"sum": operator.add, "prod": operator.mul, "min": min, "max": max}
SPLIT = ("all_gather", "reduce_scatter", "alltoall", "gather", "scatter")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
PERIOD = 1021  # elements; prime, so that data which is off by a power of two never lines up
POISON = b"\xff"  # NaN, -1 or 255: never a right answer
EVERYONE = -1  # as the source of a block: all ranks' data, reduced
HOST = socket.gethostname().partition(".")[0]


class BenchError(Exception):
    """A failure that needs no traceback."""


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("collective", choices=("all_reduce", "broadcast", "reduce", "sendrecv", *SPLIT))
    flags.add_argument("-b", dest="first", type=int, default=8, help="first size in bytes")
    flags.add_argument("-e", dest="last", type=int, default=16 << 20, help="last size in bytes")
    flags.add_argument("-f", dest="factor", type=int, default=2, help="multiply the size by this")
    flags.add_argument("-i", dest="step", type=int, default=0, help="or add this many bytes")
    flags.add_argument("-n", dest="iters", type=int, default=20, help="timed calls at each size")
    flags.add_argument("-w", dest="warmup", type=int, default=5, help="calls before those")
    flags.add_argument("-d", dest="dtype", choices=DTYPES, default="float32", help="the elements' type")
    flags.add_argument("-o", dest="op", choices=OPS, default="sum", help="the reduction")
    return flags


def free_host_bytes() -> int:
    """This rank's share of the host's free memory."""
    names = ("LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
    sharers = max(int(os.environ.get(name, 1)) for name in names)
    with open("/proc/meminfo") as file:
        return next(int(line.split()[1]) << 10 for line in file if "MemAvailable" in line) // sharers


class Pattern:
    """The test data. It differs by rank, share, position and round, so that none passes for another.

    A buffer is a row of blocks. A block is named by the rank that it comes from and by which of that rank's
    shares it is, and repeats one period of whole numbers whose reduction is exact in any order.
    """

    def __init__(self, collective: str, dtype: str, op: str, rank: int, ranks: int) -> None:
        self.dtype, self.op, self.ranks = dtype, op if "reduce" in collective else "none", ranks
        self.width = struct.calcsize(DTYPES[dtype][0])
        self.round = 0
        self._periods: dict[int, array[int]] = {}
        mine, shares = [(rank, 0)], [(rank, peer) for peer in range(ranks)]
        gathered, root = [(peer, 0) for peer in range(ranks)], rank == 0
        layouts: dict[str, tuple[list[tuple[int, int]], list[tuple[int, int]]]] = {
            "all_reduce": (mine, [(EVERYONE, 0)]),
            "reduce": (mine, [(EVERYONE, 0)] if root else []),
            "reduce_scatter": (shares, [(EVERYONE, rank)]),
            "broadcast": (mine, []) if root else ([], [(0, 0)]),
            "all_gather": (mine, gathered),
            "gather": (mine, gathered if root else []),
            "scatter": (shares if root else [], [(0, rank)]),
            "alltoall": (shares, [(peer, rank) for peer in range(ranks)]),
            "sendrecv": (mine, [((rank - 1) % ranks, 0)]),
        }
        self.sent, self.wanted = layouts[collective]

    def values(self, block: tuple[int, int]) -> list[int]:
        source, share = block
        if source not in self._periods:
            self._periods[source] = array("i", self._reduced() if source == EVERYONE else self._own(source))
        period, shift = self._periods[source], (self.round * 389 + share * 97) % PERIOD
        return (period[shift:] + period[:shift]).tolist()

    def period(self, block: tuple[int, int]) -> bytes:
        if self.dtype == "bfloat16":  # the upper half of a float32
            return memoryview(struct.pack(f"{PERIOD}f", *self.values(block))).cast("H")[1::2].tobytes()
        return struct.pack(f"{PERIOD}{DTYPES[self.dtype][0]}", *self.values(block))

    def differences(self, got: bytes | bytearray, wanted: bytes) -> int:
        """How many elements differ."""
        code: Any = {1: "B", 2: "H", 4: "I", 8: "Q"}[self.width]
        return sum(map(operator.ne, memoryview(got).cast(code), memoryview(wanted).cast(code)))

    def _reduced(self) -> list[int]:
        return reduce(lambda a, b: list(map(OPS[self.op], a, b)), map(self._own, range(self.ranks)))

    def _own(self, source: int) -> list[int]:
        """Where the type is too narrow for every rank to take part, ranks take turns by position."""
        top, at_once = DTYPES[self.dtype][1], self.ranks
        if self.op == "sum":
            at_once = min(self.ranks, top // 7)
            top //= at_once
        elif self.op == "prod":
            at_once, top = 2, int(math.sqrt(top))
        turns, neutral = math.ceil(self.ranks / at_once), int(self.op == "prod")
        values = random.Random(source).choices(range(1, top + 1), k=PERIOD)
        return [neutral if (source + at) % turns else value for at, value in enumerate(values)]


class Worker:
    """One rank of a benchmark. A subclass moves the data, and `run` does the rest."""

    tool: str
    device = "cpu"
    place = "cpu"  # the device's number, bus id and model
    versions: dict[str, str]
    placements = 1  # 2: out of place, and then in place
    checks_data = True

    def __init__(self, asked: argparse.Namespace, rank: int, ranks: int) -> None:
        self.asked, self.rank, self.ranks = asked, rank, ranks
        # With one rank most calls do nothing. An all-gather is then a local copy, which can be timed.
        self.collective: str = asked.collective if ranks > 1 else "all_gather"
        self.pattern = Pattern(self.collective, asked.dtype, asked.op, rank, ranks)

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value, on rank 0. It must not use the collectives, since they are what is tested."""
        raise NotImplementedError

    def announce(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        raise NotImplementedError

    def room_bytes(self) -> int:
        """The largest size that leaves space for two buffers and for the library's own."""
        return free_host_bytes() // 5

    def allocate(self, count: int) -> None:
        """Make buffers for blocks of up to `count` elements."""

    def measure(self, count: int) -> list[tuple[float, int]]:
        """For each placement that exists: seconds a call, and wrong elements."""
        raise NotImplementedError

    def combine(self, seconds: list[float]) -> float:
        """The time to report, from every rank's."""
        return max(seconds)

    def say(self, text: str) -> None:
        if self.rank == 0:
            os.write(1, f"{text}\n".encode())

    def run(self) -> int:
        """Returns the exit status."""
        asked = self.asked
        if min(asked.first, asked.iters, asked.factor - 1) < 1 or min(asked.step, asked.warmup) < 0:
            raise BenchError("sizes must start above 0 and grow, and there must be a timed call")
        last = self._introduce()
        self.allocate(self._count(last))
        size, total_wrong, own_wrong = asked.first, 0, 0
        while size <= last:
            count = self._count(size)
            own = self.measure(count) if count else [(0.0, 0)]  # an empty call does nothing
            if not own_wrong and any(wrong for _, wrong in own):
                own_wrong = 1
                sys.stderr.write(f"rank {self.rank} on {HOST} received wrong data, first at {size} bytes\n")
            reports = self.collect(own)
            total_wrong += self._row(count, reports) if reports else 0
            size = size + asked.step if asked.step else size * asked.factor
        self.say(f"# Out of bounds values : {total_wrong} {'FAILED' if total_wrong else 'OK'}")
        return 1 if total_wrong else 0

    def _count(self, size_bytes: int) -> int:
        """Elements in a block. Shares are rounded down to 16 bytes, as in nccl-tests."""
        share = size_bytes // self.ranks // 16 * 16 if self.asked.collective in SPLIT else size_bytes
        return share // self.pattern.width

    def _introduce(self) -> int:
        """Print the header, and return the largest size that fits on every rank."""
        asked, room = self.asked, self.room_bytes()
        if room < asked.first:
            raise BenchError(f"too little memory: the first size is {asked.first} bytes, and {room} fit")
        reports = self.collect([f"Pid {os.getpid():6} on {HOST} device {self.place}", room, self.versions])
        facts = "".join(f" {name}={quote(value, safe='/+')}" for name, value in self.versions.items())
        step = f"{asked.step}(bytes)" if asked.step else f"{asked.factor}(factor)"
        self.say(f"# clusterctl-bench version 1 tool={self.tool} device={self.device}{facts}")
        self.say(f"# Collective test starting: {asked.collective}")
        self.say(
            f"# nThread 1 nGpus {int(self.device != 'cpu')} minBytes {asked.first} maxBytes {asked.last}"
            f" step: {step} warmup iters: {asked.warmup} iters: {asked.iters}"
            f" validation: {int(self.checks_data)}"
        )
        for rank, (place, _, _) in enumerate(reports):
            self.say(f"#  Rank {rank:2} {place}")
        for name in self.versions:
            seen = sorted({str(versions.get(name)) for _, _, versions in reports})
            if len(seen) > 1:
                self.say(f"# Note: the ranks differ in {name}: {', '.join(seen[:4])}")
        last: int = self.announce(min([asked.last, *(room for _, room, _ in reports)]))
        if last < asked.last:
            self.say(f"# Reducing maxBytes to {last} due to memory limitation")
        names, units = ["time", "algbw", "busbw", "#wrong"], ["(us)", "(GB/s)", "(GB/s)", ""]
        self.say("#" + _line(["size", "count", "type", "redop", "root", *names * self.placements])[1:])
        self.say("#" + _line(["(B)", "(elements)", "", "", "", *units * self.placements])[1:])
        return last

    def _row(self, count: int, reports: list[Any]) -> int:
        """Print one size's row, and return its wrong elements."""
        name, ranks = self.asked.collective, self.ranks
        size = count * self.pattern.width * (ranks if name in SPLIT else 1)
        bus_factor = (ranks - 1) / ranks if name in SPLIT else float(ranks > 1)
        bus_factor *= 2 * (ranks - 1) / ranks if name == "all_reduce" else 1
        op = self.asked.op if "reduce" in name else "none"
        cells, total_wrong = [size, count, self.asked.dtype, op, 0 if name in ROOTED else -1], 0
        for at in range(len(reports[0])):
            seconds = self.combine([each[at][0] for each in reports])
            wrong = sum(each[at][1] for each in reports)
            algbw = size / seconds / 1e9 if size else 0
            cells += [f"{seconds * 1e6:.3f}", f"{algbw:.5g}", f"{algbw * bus_factor:.5g}"]
            cells.append(wrong if self.checks_data else "N/A")
            total_wrong += wrong
        self.say(_line(cells + ["N/A"] * 4 * (self.placements - len(reports[0]))))
        return total_wrong


def _line(cells: list[Any]) -> str:
    widths = (12, 12, 8, 6, 5, *(12, 10, 10, 7) * 2)
    return " ".join(str(cell).rjust(widths[at]) for at, cell in enumerate(cells))
