"""The built-in torch.distributed benchmark: one collective over a sweep of sizes, with its data checked.

It needs only torch, Python 3.7 or later, and sweep.py beside it. It reads RANK, WORLD_SIZE, LOCAL_RANK,
LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, so torchrun can start it too. The check covers one call at
each size.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import importlib
import itertools
import json
import os
import socket
import sys
import time
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from clusterctl.node import sweep
else:
    sys.path.insert(0, os.path.dirname(__file__))
    import sweep

IN_PLACE = ("all_reduce", "reduce")  # torch has no other form of these
CHUNK = 4096 * sweep.PERIOD  # elements written or compared at a time
SIOCGIFADDR = 0x8915


def take_device(kind: str) -> tuple[Any, str | None, str]:
    """This rank's cuda or npu device, with its bus id (if torch knows it) and its model."""
    if kind == "npu":
        importlib.import_module("torch_npu")
    api = getattr(torch, kind)
    if not api.is_available():
        raise sweep.BenchError(f"torch {torch.__version__} in {sys.executable} sees no {kind} device")
    index = int(os.environ.get("LOCAL_RANK", "0")) % api.device_count()  # a rank may be shown one alone
    api.set_device(index)
    facts, busid = api.get_device_properties(index), None
    if hasattr(facts, "pci_bus_id"):
        busid = f"{facts.pci_domain_id:04x}:{facts.pci_bus_id:02x}:{facts.pci_device_id:02x}.0"
    return torch.device(kind, index), busid, facts.name


class TorchWorker(sweep.Worker):
    tool = "torch"

    def __init__(self, asked: argparse.Namespace) -> None:
        self.kind = {"nccl": "cuda", "hccl": "npu", "gloo": "cpu"}[asked.backend]
        self.device = "rocm" if self.kind == "cuda" and getattr(torch.version, "hip", None) else self.kind
        self.versions = {"backend": asked.backend, "torch": torch.__version__}
        self.memory, self.dtype = torch.device("cpu"), getattr(torch, asked.dtype)
        if self.kind == "cpu":
            choose_interface()
        else:
            self.memory, busid, model = take_device(self.kind)
            self.place = f"{self.memory.index} [{busid or ''}] {model}"
        if self.kind == "npu":
            self.versions["torch_npu"] = sys.modules["torch_npu"].__version__
        if self.kind == "cuda":
            version = torch.cuda.nccl.version()
            self.versions["nccl"] = ".".join(map(str, version if isinstance(version, tuple) else [version]))
        self.store, rank, ranks = next(dist.rendezvous("env://"))
        group_store = dist.PrefixStore("group", self.store)
        dist.init_process_group(asked.backend, store=group_store, rank=rank, world_size=ranks)
        self._turn = itertools.count()
        super().__init__(asked, rank, ranks)

    def collect(self, value: Any) -> list[Any]:
        key = f"report/{next(self._turn)}/"
        self.store.set(f"{key}{self.rank}", json.dumps(value))
        return [] if self.rank else [json.loads(self.store.get(f"{key}{each}")) for each in range(self.ranks)]

    def announce(self, value: Any) -> Any:
        key = f"news/{next(self._turn)}"
        if self.rank == 0:
            self.store.set(key, json.dumps(value))
        return json.loads(self.store.get(key))

    def room_bytes(self) -> int:
        if self.kind == "cpu":
            return super().room_bytes()
        api = getattr(torch, self.kind)
        total = api.get_device_properties(self.memory.index).total_memory
        return int(api.mem_get_info()[0] if hasattr(api, "mem_get_info") else total) // 3

    def allocate(self, count: int) -> None:
        self.source = torch.empty(count * len(self.pattern.sent), dtype=self.dtype, device=self.memory)
        in_place = self.collective in IN_PLACE
        self.target = self.source if in_place else self.source.new_empty(count * len(self.pattern.wanted))
        if count:
            self._call(count)()  # connections are made on first use, which must never be timed

    def measure(self, count: int) -> list[tuple[float, int]]:
        call = self._call(count)
        self._refill(count)
        for _ in range(self.asked.warmup):
            call()
        self._refill(count)
        self.barrier()
        began = time.perf_counter()
        for _ in range(self.asked.iters):
            call()
        self._synchronize()
        seconds = (time.perf_counter() - began) / self.asked.iters
        self.barrier()
        if self.collective in IN_PLACE:  # the timed calls reduced their own results, so one more is checked
            self._refill(count)
            call()
        pieces = self._chunks(self.target, self.pattern.wanted, count)
        return [(seconds, sum(int(piece.ne(data).sum()) for piece, data in pieces))]

    def barrier(self) -> None:
        dist.barrier()
        self._synchronize()

    def _synchronize(self) -> None:
        if self.kind != "cpu":  # until then, a call has only been queued
            getattr(torch, self.kind).synchronize()

    def _call(self, count: int) -> Callable[[], object]:
        source = self.source[: count * len(self.pattern.sent)]
        target = self.target[: count * len(self.pattern.wanted)]
        me, ranks = self.rank, self.ranks
        sources, targets = list(source.split(count)), list(target.split(count))
        op = getattr(dist.ReduceOp, self.asked.op.replace("prod", "product").upper())
        gather = newest("all_gather_single", "all_gather_into_tensor", "_all_gather_base")
        scatter = newest("reduce_scatter_single", "reduce_scatter_tensor", "_reduce_scatter_base")

        def ring() -> None:
            send = dist.P2POp(dist.isend, source, (me + 1) % ranks)
            for request in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, target, (me - 1) % ranks)]):
                request.wait()

        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: dist.all_reduce(source, op),
            "reduce": lambda: dist.reduce(source, 0, op),
            "broadcast": lambda: dist.broadcast(target if me else source, 0),
            "all_gather": lambda: gather(target, source),
            "reduce_scatter": lambda: scatter(target, source, op),
            "alltoall": lambda: dist.all_to_all_single(target, source),
            "gather": lambda: dist.gather(source, None if me else targets, 0),
            "scatter": lambda: dist.scatter(target, None if me else sources, 0),
            "sendrecv": ring,
        }
        return calls[self.collective]

    def _refill(self, count: int) -> None:
        self.pattern.round += 1
        poison = 255 if self.dtype == torch.uint8 else -1
        self.target[: count * len(self.pattern.wanted)].fill_(poison)
        for piece, data in self._chunks(self.source, self.pattern.sent, count):
            piece.copy_(data)

    def _chunks(self, tensor: Any, blocks: list[tuple[int, int]], count: int) -> Iterator[tuple[Any, Any]]:
        for index, block in enumerate(blocks):
            period = torch.tensor(self.pattern.values(block)).to(self.dtype).to(self.memory)
            data = period.repeat(min(count, CHUNK) // sweep.PERIOD + 1)
            for piece in tensor[index * count : (index + 1) * count].split(CHUNK):
                yield piece, data[: len(piece)]


def choose_interface() -> None:
    """Gloo goes by the host's name, which often resolves to loopback. Use the route to rank 0 instead."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # sends nothing
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(64, b"\0"))[20:24] == own:
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def newest(*names: str) -> Any:
    """torch has renamed these twice."""
    return next((getattr(dist, name) for name in names if hasattr(dist, name)), None)


def main() -> int:
    flags = sweep.parser(__doc__)
    flags.add_argument("--backend", choices=("nccl", "hccl", "gloo"), required=True)
    torch.set_num_threads(1)  # idle OpenMP threads spin, on cores that the timed calls need
    try:
        worker = TorchWorker(flags.parse_args())
        status = worker.run()
    except sweep.BenchError as error:
        sys.exit(str(error))
    worker.barrier()  # rank 0 holds the store, and must not leave before the others are done with it
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
