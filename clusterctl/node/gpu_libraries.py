"""NCCL, RCCL and HCCL through ctypes.

The tests check every signature and constant here against the vendors' headers.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from ctypes import POINTER, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from functools import partial

if TYPE_CHECKING or __package__:
    from clusterctl.node.gpu_runtimes import INT_OUT, POINTER_OUT, Acl, Cuda, Hip, Library, Runtime
else:
    from gpu_runtimes import INT_OUT, POINTER_OUT, Acl, Cuda, Hip, Library, Runtime


class Collectives(Library):
    """A communicator. The root of a collective is rank 0."""

    NAME: ClassVar[str]
    RUNTIME: ClassVar[type[Runtime]]
    UNIQUE_ID: ClassVar[str]
    ASYNC_ERROR: ClassVar[str]
    DESTROY: ClassVar[str]
    DTYPES: ClassVar[dict[str, int]]
    OPS: ClassVar = {"sum": 0, "prod": 1, "max": 2, "min": 3}
    runtime: Runtime
    comm: int

    def join(self, unique_id: bytes, rank: int, ranks: int) -> None:
        raise NotImplementedError

    def calls(
        self, name: str, source: int, target: int, count: int, dtype: str, op: str
    ) -> list[partial[int]]:
        """The calls that queue one collective, of blocks of `count` elements."""
        raise NotImplementedError

    def exchange(self, sends: Any, receives: Any, count: int, dtype: str) -> list[partial[int]]:
        """The calls that queue sends and receives together. Each is a list of (address, peer)."""
        raise NotImplementedError


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)  # c_char would stop at the first zero byte


class Nccl(Collectives):
    NAME = "nccl"
    RUNTIME: ClassVar[type[Runtime]] = Cuda
    FILES: ClassVar[tuple[str, ...]] = ("libnccl.so.2",)
    FOLDERS: ClassVar[tuple[str, ...]] = (
        *(
            "$NCCL_HOME/lib",
            "/usr/local/cuda*/lib64",
            "/usr/local/lib",
            "/opt/nccl/lib",
            "/opt/nccl/build/lib",
        ),
        *("/opt/nvidia/hpc_sdk/*/*/comm_libs/nccl/lib", f"{sys.prefix}/lib", "nvidia/nccl/lib"),
    )
    UNIQUE_ID, ASYNC_ERROR, DESTROY = "ncclGetUniqueId", "ncclCommGetAsyncError", "ncclCommDestroy"
    DTYPES: ClassVar = {
        "int8": 0,
        "uint8": 1,
        "int32": 2,
        "int64": 4,
        "float16": 6,
        "float32": 7,
        "float64": 8,
        "bfloat16": 9,
    }
    SIGNATURES: ClassVar = {
        "ncclGetVersion": (INT_OUT,),
        "ncclGetUniqueId": (POINTER(UniqueId),),
        "ncclCommInitRank": (POINTER_OUT, c_int, UniqueId, c_int),
        "ncclCommGetAsyncError": (c_void_p, INT_OUT),
        "ncclCommDestroy": (c_void_p,),
        "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
        "ncclReduceScatter": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
        "ncclReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_void_p, c_void_p),
        "ncclBroadcast": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
        "ncclAllGather": (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
        "ncclSend": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
        "ncclRecv": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
        "ncclGroupStart": (),
        "ncclGroupEnd": (),
    }
    TEXTS: ClassVar = {"ncclGetErrorString": (c_int,), "ncclGetLastError": (c_void_p,)}  # from NCCL 2.13

    def __init__(self, file: str) -> None:
        super().__init__(file)
        code = self.get("ncclGetVersion")
        self.version = f"{code // 10000}.{code // 100 % 100}.{code % 100}"

    def join(self, unique_id: bytes, rank: int, ranks: int) -> None:
        os.environ["NCCL_COMM_BLOCKING"] = "1"  # a site's 0 would make calls return "in progress"
        self.comm = self.get("ncclCommInitRank", ranks, UniqueId.from_buffer_copy(unique_id), rank)

    def calls(
        self, name: str, source: int, target: int, count: int, dtype: str, op: str
    ) -> list[partial[int]]:
        function, *more = {
            "all_reduce": ("ncclAllReduce", self.OPS[op]),
            "reduce_scatter": ("ncclReduceScatter", self.OPS[op]),
            "reduce": ("ncclReduce", self.OPS[op], 0),
            "broadcast": ("ncclBroadcast", 0),
            "all_gather": ("ncclAllGather",),
        }.get(name, ("",))
        args = source, target, count, self.DTYPES[dtype], *more, self.comm, self.runtime.stream
        return [self.prepared(str(function), *args)] if function else []

    def exchange(self, sends: Any, receives: Any, count: int, dtype: str) -> list[partial[int]]:
        calls = [
            self.prepared(name, address, count, self.DTYPES[dtype], peer, self.comm, self.runtime.stream)
            for name, moves in (("ncclSend", sends), ("ncclRecv", receives))
            for address, peer in moves
        ]
        return [self.prepared("ncclGroupStart"), *calls, self.prepared("ncclGroupEnd")]

    def explain(self, status: int) -> str:
        texts = self.text("ncclGetErrorString", status), self.text("ncclGetLastError", None)
        return ": ".join(filter(None, texts))


class Rccl(Nccl):
    NAME, RUNTIME = "rccl", Hip
    FILES = ("librccl.so.1", "librccl.so")
    FOLDERS = (
        "$ROCM_PATH/lib",
        "/opt/rocm/lib",
        "/opt/rocm-*/lib",
        "/opt/dtk/lib",
        "_rocm_sdk_*/lib",
        "torch/lib",
    )


class RootInfo(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 4108),)


class SendRecvItem(ctypes.Structure):
    _fields_ = (("kind", c_int), ("buf", c_void_p), ("count", c_uint64), ("dtype", c_int), ("peer", c_uint))


class Hccl(Collectives):
    NAME, RUNTIME = "hccl", Acl
    FILES, FOLDERS = ("libhccl.so",), Acl.FOLDERS
    UNIQUE_ID, ASYNC_ERROR, DESTROY = "HcclGetRootInfo", "HcclGetCommAsyncError", "HcclCommDestroy"
    DTYPES: ClassVar = {
        "int8": 0,
        "int32": 2,
        "float16": 3,
        "float32": 4,
        "int64": 5,
        "uint8": 7,
        "float64": 10,
        "bfloat16": 11,
    }
    SIGNATURES: ClassVar = {
        "HcclGetRootInfo": (POINTER(RootInfo),),
        "HcclCommInitRootInfo": (c_uint, POINTER(RootInfo), c_uint, POINTER_OUT),
        "HcclGetCommAsyncError": (c_void_p, INT_OUT),
        "HcclCommDestroy": (c_void_p,),
        "HcclAllReduce": (c_void_p, c_void_p, c_uint64, c_int, c_int, c_void_p, c_void_p),
        "HcclReduceScatter": (c_void_p, c_void_p, c_uint64, c_int, c_int, c_void_p, c_void_p),
        "HcclReduce": (c_void_p, c_void_p, c_uint64, c_int, c_int, c_uint, c_void_p, c_void_p),
        "HcclBroadcast": (c_void_p, c_uint64, c_int, c_uint, c_void_p, c_void_p),
        "HcclAllGather": (c_void_p, c_void_p, c_uint64, c_int, c_void_p, c_void_p),
        "HcclScatter": (c_void_p, c_void_p, c_uint64, c_int, c_uint, c_void_p, c_void_p),
        "HcclAlltoAll": (c_void_p, c_uint64, c_int, c_void_p, c_uint64, c_int, c_void_p, c_void_p),
        "HcclBatchSendRecv": (POINTER(SendRecvItem), c_uint, c_void_p, c_void_p),
    }
    TEXTS: ClassVar = {"HcclGetErrorString": (c_int,)}
    SEND, RECV = 0, 1

    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.version = "unknown"  # HCCL has no call for it, but CANN installs each release in its own folder
        if found := re.search(r"[/-](\d+\.\d+[\w.]*)/", self.path):
            self.version = found[1]

    def join(self, unique_id: bytes, rank: int, ranks: int) -> None:
        comm = c_void_p()
        self.call("HcclCommInitRootInfo", ranks, RootInfo.from_buffer_copy(unique_id), rank, comm)
        self.comm, self._is_root = comm.value or 0, rank == 0

    def calls(
        self, name: str, source: int, target: int, count: int, dtype: str, op: str
    ) -> list[partial[int]]:
        kind = self.DTYPES[dtype]
        function, *args = {
            "all_reduce": ("HcclAllReduce", source, target, count, kind, self.OPS[op]),
            "reduce_scatter": ("HcclReduceScatter", source, target, count, kind, self.OPS[op]),
            "reduce": ("HcclReduce", source, target, count, kind, self.OPS[op], 0),
            "broadcast": ("HcclBroadcast", source if self._is_root else target, count, kind, 0),
            "all_gather": ("HcclAllGather", source, target, count, kind),
            "scatter": ("HcclScatter", source, target, count, kind, 0),
            "alltoall": ("HcclAlltoAll", source, count, kind, target, count, kind),
        }.get(name, ("",))
        return [self.prepared(str(function), *args, self.comm, self.runtime.stream)] if function else []

    def exchange(self, sends: Any, receives: Any, count: int, dtype: str) -> list[partial[int]]:
        items = [
            SendRecvItem(kind, address, count, self.DTYPES[dtype], peer)
            for kind, moves in ((self.SEND, sends), (self.RECV, receives))
            for address, peer in moves
        ]
        array = (SendRecvItem * len(items))(*items)
        return [self.prepared("HcclBatchSendRecv", array, len(items), self.comm, self.runtime.stream)]

    def explain(self, status: int) -> str:
        return f"{self.text('HcclGetErrorString', status)}: {self.runtime.explain(status)}"


LIBRARIES: dict[str, type[Collectives]] = {"cuda": Nccl, "rocm": Rccl, "npu": Hccl}
