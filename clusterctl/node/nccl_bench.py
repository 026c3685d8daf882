"""The built-in NCCL, RCCL and HCCL benchmark: one collective over a sweep of sizes, with its data checked.

It needs only the vendor's libraries, Python 3.8 or later, and the files beside it. It reads RANK,
WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT; without them it runs as one rank. Calls are timed as
nccl-tests times them: queued together on one stream, each on another part of the buffers, with the mean of
the ranks reported. Every element of one call is checked, for each size and placement.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import partial

    from clusterctl.node import gpu_libraries, gpu_runtimes, rendezvous, sweep
else:
    sys.path.insert(0, os.path.dirname(__file__))
    import gpu_libraries
    import gpu_runtimes
    import rendezvous
    import sweep

CHECK_BYTES = 1 << 20  # copied to the host and compared at a time; it stays in the CPU's cache
MOST_PREPARED = 16384  # calls that are made ready beforehand, which bounds the host memory of a large job
MOST_COUNTED = 1 << 22  # wrong elements; counting more would take minutes
ADVICE = " If it only needs longer, raise the limit with args: [-T, SECONDS]."
memcmp = ctypes.CDLL(None).memcmp
memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def load(device: str, place: str | None) -> gpu_libraries.Collectives:
    kind = gpu_libraries.LIBRARIES[device]
    library: gpu_libraries.Collectives = kind.find(place)
    library.runtime = kind.RUNTIME.find(beside=library)
    return library


class NcclWorker(sweep.Worker):
    placements = 2

    def __init__(self, asked: argparse.Namespace, peers: rendezvous.Rendezvous) -> None:
        super().__init__(asked, peers.rank, peers.ranks)
        self.peers, self.device, self.tool = peers, asked.device, "hccl" if asked.device == "npu" else "nccl"
        peers.stage("loading the libraries and opening its device")
        library = self.library = load(asked.device, asked.library)
        runtime = self.runtime = library.runtime
        self.place = runtime.start(int(os.environ.get("LOCAL_RANK", 0)))
        self.versions = {library.NAME: library.version, "library": library.path}
        self.versions.update({runtime.NAME: runtime.version, "driver": runtime.driver()})
        if self.collective == "broadcast" and self.tool == "nccl":
            self.pattern.wanted = [(0, 0)]  # NCCL fills the root's own buffer too

    def connect(self) -> None:
        unique_id = self.announce("" if self.rank else bytes(self.library.get(self.library.UNIQUE_ID)).hex())
        self.peers.stage("making the communicator")
        self.library.join(bytes.fromhex(unique_id), self.rank, self.ranks)
        self._asking = threading.Lock()
        self.peers.find_fault = self._async_error

    def close(self) -> None:
        self.announce(None)  # a rank that left early would look like a failure to those still working
        self._asking.acquire()
        self.peers.stage("closing the communicator")
        self.library.call(self.library.DESTROY, self.library.comm)

    def collect(self, value: Any) -> list[Any]:
        return self.peers.collect(value)

    def announce(self, value: Any) -> Any:
        return self.peers.announce(value)

    def combine(self, seconds: list[float]) -> float:
        return sum(seconds) / len(seconds)

    def room_bytes(self) -> int:
        return self.runtime.free_bytes() // 3

    def allocate(self, count: int) -> None:
        self.peers.stage("allocating its buffers")
        self._shares = self.ranks if self.collective in sweep.SPLIT else 1
        self._buffer_bytes = max(count * self.pattern.width * self._shares, 16)
        self._source, self._target = (self.runtime.allocate(self._buffer_bytes) for _ in range(2))
        self._pinned = self.runtime.allocate(CHECK_BYTES, pinned=True)
        scratch = self.runtime.allocate(1024)
        self._barrier = self.library.calls("all_reduce", scratch, scratch + 512, 1, "int32", "max")

    def measure(self, count: int) -> list[tuple[float, int]]:
        # In place, one rank's call does nothing, and NCCL does not define these two.
        has_in_place = self.ranks > 1 and self.collective not in ("alltoall", "sendrecv")
        return [self._measure(count, in_place) for in_place in (False, True)[: 1 + has_in_place]]

    def _measure(self, count: int, in_place: bool) -> tuple[float, int]:
        share, iters = count * self.pattern.width, self.asked.iters
        size = share * self._shares
        what = f"{self.asked.collective} of {size} bytes"
        source, target = self._addresses(share, in_place)
        shifts = range(0, self._buffer_bytes - size + 1, size)
        most = min(iters, max(1, MOST_PREPARED // (2 * self._shares)))
        slots = [self._calls(source + shift, target + shift, count) for shift in shifts[:most]]
        self._time(slots, 1, what)  # connections are made on first use
        once_s = self._time(slots, 1, what)
        self._time(slots, max(self.asked.warmup - 2, 0), what, once_s)
        self._refill(source, target, share)
        self._time([self._barrier], 1, f"the barrier before {what}")
        seconds = self._time(slots, iters, what, once_s) / iters
        if in_place:  # the timed calls worked on their own results, so one more is checked
            self._refill(source, target, share)
            self._time(slots, 1, what)
        self.peers.stage(f"checking the result of {what}")
        wrong = 0
        for at, block in enumerate(self.pattern.wanted):
            wrong += self._wrong(target + at * share, share, self.pattern.period(block), MOST_COUNTED - wrong)
        return seconds, wrong

    def _addresses(self, share: int, in_place: bool) -> tuple[int, int]:
        if not in_place:
            return self._source, self._target
        own = self._target + self.rank * share
        return (
            own if "gather" in self.collective else self._target,
            own if "scatter" in self.collective else self._target,
        )

    def _calls(self, source: int, target: int, count: int) -> list[partial[int]]:
        name, dtype, share = self.collective, self.asked.dtype, count * self.pattern.width
        if calls := self.library.calls(name, source, target, count, dtype, self.asked.op):
            return calls
        only_peer = {"gather": 0, "sendrecv": (self.rank + 1) % self.ranks}
        sends = [(source + at * share, only_peer.get(name, at)) for at in range(len(self.pattern.sent))]
        receives = [(target + at * share, peer) for at, (peer, _) in enumerate(self.pattern.wanted)]
        return self.library.exchange(sends, receives, count, dtype)

    def _time(self, slots: list[list[partial[int]]], times: int, what: str, once_s: float = 0) -> float:
        """Queue the collective this many times and wait for it. `once_s` stretches the deadline."""
        extra_s, waiting = 4 * times * once_s, f"waiting for {what}"
        calls = itertools.islice(itertools.cycle(list(itertools.chain(*slots))), times * len(slots[0]))
        wait = self.runtime.prepared(self.runtime.WAIT_FOR_STREAM, self.runtime.stream)
        self.peers.stage(f"starting {what}", extra_s)
        began = time.perf_counter()
        for call in calls:
            if status := call():
                raise self.library.failure(call.func.__name__, status)
        self.peers.stage(waiting, extra_s)
        if status := wait():
            raise self.runtime.failure(self.runtime.WAIT_FOR_STREAM, status)
        return time.perf_counter() - began

    def _refill(self, source: int, target: int, share: int) -> None:
        self.peers.stage("filling its buffers")
        self.pattern.round += 1
        self._fill(target, share * len(self.pattern.wanted), sweep.POISON * 4096)
        for at, block in enumerate(self.pattern.sent):
            self._fill(source + at * share, share, self.pattern.period(block))
        self.runtime.call(self.runtime.WAIT_FOR_DEVICE)  # our stream does not wait for copies

    def _fill(self, address: int, size: int, period: bytes) -> None:
        """Upload a few periods, then double them on the device."""
        start = period * min(64, size // len(period) + 1)
        if done := min(size, len(start)):
            self.runtime.copy(address, start, done, gpu_runtimes.TO_DEVICE)
        while done < size:
            self.runtime.copy(address + done, address, min(done, size - done), gpu_runtimes.ON_DEVICE)
            done *= 2

    def _wrong(self, address: int, size: int, period: bytes, most: int) -> int:
        wrong, got, step = 0, self._pinned, CHECK_BYTES // len(period) * len(period)
        for at in range(0, size, step):
            if wrong >= most:
                break
            length = min(step, size - at)
            self.runtime.copy(got, address + at, length, gpu_runtimes.TO_HOST)
            # It is right if it starts with the period and then repeats itself.
            first = min(length, len(period))
            if memcmp(got, period, first) or memcmp(got, got + first, length - first):
                wanted = (period * (length // first + 1))[:length]
                wrong += self.pattern.differences(ctypes.string_at(got, length), wanted)
        return wrong

    def _async_error(self) -> str | None:
        """A failure in the network does not end the call that waits for it: the library must be asked."""
        if not self._asking.acquire(blocking=False):  # the communicator is being closed
            return None
        status = ctypes.c_int()
        self.library.prepared(self.library.ASYNC_ERROR, self.library.comm, ctypes.byref(status))()
        fault = str(self.library.failure(self.asked.collective, status.value)) if status.value else None
        self._asking.release()
        return fault


def main() -> int:
    flags = sweep.parser(__doc__)
    flags.add_argument("--device", choices=gpu_libraries.LIBRARIES, default="cuda")
    flags.add_argument("--library", help="the library's file or folder")
    flags.add_argument("--find", action="store_true", help="only load the libraries, and print the path")
    flags.add_argument(
        "-T",
        dest="timeout_s",
        type=rendezvous.seconds,
        default=rendezvous.TIMEOUT_S,
        help="seconds for a wait",
    )
    asked = flags.parse_args()
    if asked.find:
        try:
            print("loaded", load(asked.device, asked.library).path)
        except gpu_runtimes.LibraryError as error:
            sys.exit(str(error))
        return 0
    peers, context = rendezvous.Rendezvous(asked.timeout_s, ADVICE), ""
    try:
        worker = NcclWorker(asked, peers)
        context = " [{}]".format(", ".join(f"{k} {v}" for k, v in worker.versions.items() if k != "library"))
        worker.connect()
        status = worker.run()
        worker.close()
    except (gpu_runtimes.LibraryError, sweep.BenchError) as error:
        peers.fail(f"{error}{context}")
    return status


if __name__ == "__main__":
    sys.exit(main())
