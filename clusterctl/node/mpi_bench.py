"""The built-in MPI benchmark: one collective over a sweep of sizes in host memory, with its data checked.

Run it under mpirun. The check covers the last warm-up call and the last timed call at each size.
"""

import argparse
import ctypes
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

# As MPI_Init in a C program. With mpi4py's default, MPICH gives up its shared-memory collectives.
os.environ.setdefault("MPI4PY_RC_THREAD_LEVEL", "single")

from mpi4py import MPI

if TYPE_CHECKING:
    from clusterctl.node import sweep
else:
    sys.path.insert(0, os.path.dirname(__file__))
    import sweep

RUN = 64  # periods written or compared at a time
WORLD = MPI.COMM_WORLD


class MpiWorker(sweep.Worker):
    tool = "mpi"

    def __init__(self, asked: argparse.Namespace) -> None:
        super().__init__(asked, WORLD.rank, WORLD.size)
        library, version = MPI.get_vendor()
        self.versions = {"mpi": f"{library.replace(' ', '')}-{'.'.join(map(str, version))}"}

    def collect(self, value: Any) -> list[Any]:
        if self.rank:
            WORLD.send(value, 0)
            return []
        return [value, *(WORLD.recv(source=peer) for peer in range(1, self.ranks))]

    def announce(self, value: Any) -> Any:
        if self.rank:
            return WORLD.recv(source=0)
        for peer in range(1, self.ranks):
            WORLD.send(value, peer)
        return value

    def allocate(self, count: int) -> None:
        self.send = bytearray(count * self.pattern.width * len(self.pattern.sent))
        self.receive = bytearray(count * self.pattern.width * len(self.pattern.wanted))
        if self._cpus_are_shared() and avoid_spinning():
            self.say("# Ranks share CPUs, so MPICH's shared-memory collectives are off")

    def measure(self, count: int) -> list[tuple[float, int]]:
        """New data goes in between the warm-up and the timed calls."""
        share = count * self.pattern.width
        call, wrong, seconds = self._call(share), 0, 0.0
        for calls in filter(None, (self.asked.warmup, self.asked.iters)):
            self._refill(share)
            WORLD.Barrier()
            started = time.perf_counter()
            for _ in range(calls):
                call()
            seconds = (time.perf_counter() - started) / calls
            WORLD.Barrier()  # checking must not take a shared core from a rank that is still being timed
            wrong = max(wrong, self._wrong(share))
        return [(seconds, wrong)]

    def _call(self, share: int) -> Callable[[], object]:
        kind = MPI.Datatype.fromcode(sweep.DTYPES[self.asked.dtype][0])
        send = [memoryview(self.send)[: share * len(self.pattern.sent)], kind]
        receive = [memoryview(self.receive)[: share * len(self.pattern.wanted)], kind]
        op, root = getattr(MPI, self.asked.op.upper()), self.rank == 0
        after, before = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": partial(WORLD.Allreduce, send, receive, op),
            "reduce": partial(WORLD.Reduce, send, receive if root else None, op),
            "reduce_scatter": partial(WORLD.Reduce_scatter_block, send, receive, op),
            "broadcast": partial(WORLD.Bcast, send if root else receive),
            "all_gather": partial(WORLD.Allgather, send, receive),
            "gather": partial(WORLD.Gather, send, receive),
            "scatter": partial(WORLD.Scatter, send, receive),
            "alltoall": partial(WORLD.Alltoall, send, receive),
            "sendrecv": partial(WORLD.Sendrecv, send, after, 1, receive, before, 1),
        }
        return calls[self.collective]

    def _refill(self, share: int) -> None:
        self.pattern.round += 1
        for at, data in self._pieces(self.pattern.sent, share):
            memoryview(self.send)[at : at + len(data)] = data
        for at, data in self._pieces(self.pattern.wanted, share):
            memoryview(self.receive)[at : at + len(data)] = sweep.POISON * len(data)

    def _wrong(self, share: int) -> int:
        return sum(
            self.pattern.differences(self.receive[at : at + len(data)], data)
            for at, data in self._pieces(self.pattern.wanted, share)
            if not self.receive.startswith(data, at)
        )

    def _pieces(self, blocks: list[tuple[int, int]], share: int) -> Iterator[tuple[int, bytes]]:
        for index, block in enumerate(blocks):
            period = self.pattern.period(block)
            run = period * min(RUN, share // len(period) + 1)
            for at in range(0, share, len(run)):
                yield index * share + at, run[: share - at]

    def _cpus_are_shared(self) -> bool:
        """By kernel and not by host name, since containers and namespaces on one machine share its CPUs."""
        with open("/proc/sys/kernel/random/boot_id") as file:
            places = self.collect((file.read(), os.sched_getaffinity(0)))
        load: Counter[tuple[str, int]] = Counter()
        for kernel, cpus in places:
            load.update({(kernel, cpu): 1 / len(cpus) for cpu in cpus})
        return bool(self.announce(any(each > 1.001 for each in load.values())))


def avoid_spinning() -> bool:
    """MPICH's shared-memory collectives never yield, and take a thousand times as long on a shared CPU.

    They begin after a number of calls, which this puts out of reach. False under any other MPI.
    """
    library, handle, number = ctypes.CDLL(MPI.__file__), ctypes.c_void_p(), ctypes.c_int()
    at = ctypes.byref
    return not (
        MPI.get_vendor()[0] == "Open MPI"  # which would load every component in order to answer
        or library.MPI_T_init_thread(MPI.THREAD_SINGLE, at(number))
        or library.MPI_T_cvar_get_index(b"MPIR_CVAR_POSIX_NUM_COLLS_THRESHOLD", at(number))
        or library.MPI_T_cvar_handle_alloc(number, None, at(handle), at(number))
        or library.MPI_T_cvar_write(handle, at(ctypes.c_int(2**31 - 1)))
    )


def main() -> int:
    flags = sweep.parser(__doc__)
    asked = flags.parse_args()
    if asked.dtype.endswith("float16"):
        flags.error(f"MPI has no {asked.dtype}")
    try:
        return MpiWorker(asked).run()
    except (MPI.Exception, MemoryError, sweep.BenchError) as error:
        print(f"rank {WORLD.rank} on {sweep.HOST}: {str(error) or 'out of memory'}", file=sys.stderr)
        WORLD.Abort(1)  # a plain exit would wait in MPI_Finalize for ranks that wait for this one


if __name__ == "__main__":
    sys.exit(main())
