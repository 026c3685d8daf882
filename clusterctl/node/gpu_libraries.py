"""NCCL, RCCL and HCCL, and the device runtimes under them, through ctypes.

The tests check every signature and constant here against the vendors' headers.
"""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any, ClassVar

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # the kinds of copy, as HIP and ACL number them
_INT_OUT, _SIZE_OUT, _POINTER_OUT = POINTER(c_int), POINTER(c_size_t), POINTER(c_void_p)


class LibraryError(Exception):
    """A library is missing or too old, or a call to it failed."""


class Library:
    """A shared library whose functions return 0 for success."""

    FILES: ClassVar[tuple[str, ...]]
    FOLDERS: ClassVar[tuple[str, ...]]  # glob patterns; a relative one is a folder of a wheel
    SIGNATURES: ClassVar[dict[str, tuple[Any, ...]]]
    TEXTS: ClassVar[dict[str, tuple[Any, ...]]] = {}  # functions that return a string
    version = ""

    def __init__(self, file: str) -> None:
        self._handle = ctypes.CDLL(file)
        self.path = self._file_of(next(iter(self.SIGNATURES)), file)
        for name, kinds in {**self.SIGNATURES, **self.TEXTS}.items():
            if not hasattr(self._handle, name):
                raise LibraryError(f"{self.path} is too old: it has no {name}")
            function = getattr(self._handle, name)
            function.argtypes, function.restype = kinds, c_char_p if name in self.TEXTS else c_int

    @classmethod
    def find(cls, place: str | None = None, beside: Library | None = None) -> Any:
        """The library in `place`, a file or a folder. Else the loader's, a usual folder's or a wheel's."""
        place = place and os.path.expanduser(place)
        if place and not os.path.isdir(place):
            files = [os.path.abspath(place) if os.path.exists(place) else place]
        elif place:
            files = cls._files_in([glob.escape(os.path.abspath(place))])
        else:
            near = cls._files_in([glob.escape(os.path.dirname(beside.path))] if beside else [])
            roots = [glob.escape(root) for root in sys.path]
            folders = [os.path.join(root, os.path.expandvars(each)) for each in cls.FOLDERS for root in roots]
            files = [*near, *cls.FILES, *cls._files_in(folders)]
        problems = []
        for file in files:
            try:
                return cls(file)
            except (OSError, LibraryError) as error:
                if not str(error).startswith(f"{file}: cannot open shared object file: No such"):
                    problems.append(f"{file} cannot be used: {error}")
        where = f"at {place}" if place else "by the loader, in the usual folders or in a wheel"
        raise LibraryError("; ".join(problems) or f"{cls.FILES[0]} was not found {where}")

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self._handle, name)(*args):
            raise self.failure(name, status)

    def get(self, name: str, *args: Any) -> Any:
        """Call a function whose first argument receives its answer."""
        answer = self.SIGNATURES[name][0]._type_()
        self.call(name, answer, *args)
        return getattr(answer, "value", answer)

    def text(self, name: str, *args: Any) -> str:
        return bytes(getattr(self._handle, name)(*args) or b"").decode(errors="replace").strip()

    def prepared(self, name: str, *args: Any) -> partial[int]:
        """A call with its arguments converted beforehand, which takes a third of the time to make."""
        kinds = self.SIGNATURES[name]
        ready = [kinds[at](arg) if isinstance(arg, int) else arg for at, arg in enumerate(args)]
        function = self._handle[name]  # a new object, with no argtypes to check
        return partial(function, *ready)

    def failure(self, name: str, status: int) -> LibraryError:
        return LibraryError(f"{name} failed with error {status}: {self.explain(status)} ({self.path})")

    def explain(self, status: int) -> str:
        raise NotImplementedError

    @classmethod
    def _files_in(cls, folders: list[str]) -> list[str]:
        patterns = [f"{folder}/{file}" for folder in dict.fromkeys(folders) for file in cls.FILES]
        return [path for pattern in patterns for path in sorted(glob.glob(pattern), reverse=True)]

    def _file_of(self, symbol: str, otherwise: str) -> str:
        info = (c_char_p * 4)()  # Dl_info, which starts with the file's name
        if not hasattr(self._handle, symbol):
            return otherwise
        ctypes.CDLL("libdl.so.2").dladdr(self._handle[symbol], info)
        return os.path.realpath(os.fsdecode(info[0] or otherwise))


class Runtime(Library):
    """One rank's device. Addresses are plain numbers."""

    NAME: ClassVar[str]
    DRIVER_FILE: ClassVar[str]
    WAIT_FOR_STREAM: ClassVar[str]
    WAIT_FOR_DEVICE: ClassVar[str]
    stream: int

    def start(self, local_rank: int) -> str:
        """Take a device and make a stream. Returns the device's number, bus id and model."""
        raise NotImplementedError

    def free_bytes(self) -> int:
        raise NotImplementedError

    def allocate(self, size: int, *, pinned: bool = False) -> int:
        raise NotImplementedError

    def copy(self, target: int, source: int | bytes, size: int, kind: int) -> None:
        raise NotImplementedError

    def driver(self) -> str:
        """The kernel driver's version, or else the version of its interface."""
        text = ""
        if os.access(self.DRIVER_FILE, os.R_OK):
            with open(self.DRIVER_FILE) as file:
                text = file.read()
        found = re.search(r"\d+\.\w+(\.\w+)*", text)
        return found[0] if found else f"{self.NAME}-{self.version}"

    def _number(self, local_rank: int, count: int) -> int:
        if not count:
            raise LibraryError(f"{self.path} sees no device")
        return local_rank % count  # a rank may be shown its own device alone

    def _describe(self, number: int, device: int, *getters: str) -> str:
        texts = [ctypes.create_string_buffer(256) for _ in getters]
        for at, name in enumerate(getters):
            self.call(name, texts[at], 256, device)
        return f"{number} [{texts[0].value.decode().lower()}] {texts[1].value.decode(errors='replace')}"


class Cuda(Runtime):
    NAME, DRIVER_FILE = "cuda", "/proc/driver/nvidia/version"
    FILES = ("libcuda.so.1",)
    FOLDERS = ("/usr/local/nvidia/lib64", "/run/nvidia/driver/usr/lib/*-linux-gnu", "/usr/lib/wsl/lib")
    OLDEST = 11070
    WAIT_FOR_STREAM, WAIT_FOR_DEVICE = "cuStreamSynchronize", "cuCtxSynchronize"
    SIGNATURES: ClassVar = {  # the names without _v2 are an older interface, with 32-bit sizes
        "cuDriverGetVersion": (_INT_OUT,),
        "cuGetErrorString": (c_int, POINTER(c_char_p)),
        "cuInit": (c_uint,),
        "cuDeviceGetCount": (_INT_OUT,),
        "cuDeviceGet": (_INT_OUT, c_int),
        "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
        "cuDeviceGetName": (c_char_p, c_int, c_int),
        "cuDevicePrimaryCtxRetain": (_POINTER_OUT, c_int),
        "cuCtxSetCurrent": (c_void_p,),
        "cuCtxSynchronize": (),
        "cuMemGetInfo_v2": (_SIZE_OUT, _SIZE_OUT),
        "cuMemAlloc_v2": (_POINTER_OUT, c_size_t),
        "cuMemHostAlloc": (_POINTER_OUT, c_size_t, c_uint),
        "cuMemcpy": (c_void_p, c_void_p, c_size_t),
        "cuStreamCreate": (_POINTER_OUT, c_uint),
        "cuStreamSynchronize": (c_void_p,),
    }
    NON_BLOCKING = 1

    def start(self, local_rank: int) -> str:
        code = self.get("cuDriverGetVersion")
        self.version = f"{code // 1000}.{code % 1000 // 10}"
        if code < self.OLDEST:
            raise LibraryError(f"the driver is too old: {self.path} has CUDA {self.version}; 11.7 is needed")
        self.call("cuInit", 0)
        number = self._number(local_rank, self.get("cuDeviceGetCount"))
        device = self.get("cuDeviceGet", number)
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", device))  # NCCL adopts it
        self.stream = self.get("cuStreamCreate", self.NON_BLOCKING)
        return self._describe(number, device, "cuDeviceGetPCIBusId", "cuDeviceGetName")

    def free_bytes(self) -> int:
        return int(self.get("cuMemGetInfo_v2", c_size_t()))

    def allocate(self, size: int, *, pinned: bool = False) -> int:
        return int(self.get("cuMemHostAlloc", size, 0) if pinned else self.get("cuMemAlloc_v2", size))

    def copy(self, target: int, source: int | bytes, size: int, kind: int) -> None:
        self.call("cuMemcpy", target, source, size)

    def explain(self, status: int) -> str:
        text = c_char_p()
        self._handle.cuGetErrorString(status, text)
        return (text.value or b"unknown error").decode(errors="replace")


class Hip(Runtime):
    NAME, DRIVER_FILE = "hip", "/sys/module/amdgpu/version"
    WAIT_FOR_STREAM, WAIT_FOR_DEVICE = "hipStreamSynchronize", "hipDeviceSynchronize"
    SIGNATURES: ClassVar = {
        "hipRuntimeGetVersion": (_INT_OUT,),
        "hipGetDeviceCount": (_INT_OUT,),
        "hipSetDevice": (c_int,),
        "hipDeviceGetPCIBusId": (c_char_p, c_int, c_int),
        "hipDeviceGetName": (c_char_p, c_int, c_int),
        "hipDeviceSynchronize": (),
        "hipMemGetInfo": (_SIZE_OUT, _SIZE_OUT),
        "hipMalloc": (_POINTER_OUT, c_size_t),
        "hipHostMalloc": (_POINTER_OUT, c_size_t, c_uint),
        "hipMemcpy": (c_void_p, c_void_p, c_size_t, c_int),
        "hipStreamCreateWithFlags": (_POINTER_OUT, c_uint),
        "hipStreamSynchronize": (c_void_p,),
    }
    TEXTS: ClassVar = {"hipGetErrorString": (c_int,)}
    NON_BLOCKING = 1

    @classmethod
    def find(cls, place: str | None = None, beside: Library | None = None) -> Any:
        """It must be the very copy that RCCL is linked to, and a search from RCCL's handle finds that one."""
        assert beside is not None
        return cls(beside.path)

    def start(self, local_rank: int) -> str:
        code = self.get("hipRuntimeGetVersion")
        self.version = f"{code // 10_000_000}.{code // 100_000 % 100}"
        number = self._number(local_rank, self.get("hipGetDeviceCount"))
        self.call("hipSetDevice", number)
        self.stream = self.get("hipStreamCreateWithFlags", self.NON_BLOCKING)
        return self._describe(number, number, "hipDeviceGetPCIBusId", "hipDeviceGetName")

    def free_bytes(self) -> int:
        return int(self.get("hipMemGetInfo", c_size_t()))

    def allocate(self, size: int, *, pinned: bool = False) -> int:
        return int(self.get("hipHostMalloc", size, 0) if pinned else self.get("hipMalloc", size))

    def copy(self, target: int, source: int | bytes, size: int, kind: int) -> None:
        self.call("hipMemcpy", target, source, size, kind)

    def explain(self, status: int) -> str:
        return self.text("hipGetErrorString", status)


class Acl(Runtime):
    NAME, DRIVER_FILE = "acl", "/usr/local/Ascend/driver/version.info"
    FILES = ("libascendcl.so",)
    FOLDERS = ("$ASCEND_HOME_PATH/lib64", "/usr/local/Ascend/cann/lib64", "/usr/local/Ascend/*/latest/lib64")
    WAIT_FOR_STREAM, WAIT_FOR_DEVICE = "aclrtSynchronizeStream", "aclrtSynchronizeDevice"
    SIGNATURES: ClassVar = {
        "aclInit": (c_char_p,),
        "aclrtGetVersion": (_INT_OUT, _INT_OUT, _INT_OUT),
        "aclrtGetDeviceCount": (POINTER(c_uint),),
        "aclrtSetDevice": (c_int,),
        "aclrtSynchronizeDevice": (),
        "aclrtGetMemInfo": (c_int, _SIZE_OUT, _SIZE_OUT),
        "aclrtMalloc": (_POINTER_OUT, c_size_t, c_int),
        "aclrtMallocHost": (_POINTER_OUT, c_size_t),
        "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int),
        "aclrtCreateStream": (_POINTER_OUT,),
        "aclrtSynchronizeStream": (c_void_p,),
    }
    TEXTS: ClassVar = {"aclrtGetSocName": (), "aclGetRecentErrMsg": ()}
    HBM_MEM, HUGE_FIRST = 1, 0

    def start(self, local_rank: int) -> str:
        self.call("aclInit", None)
        parts = c_int(), c_int(), c_int()
        self.call("aclrtGetVersion", *parts)
        self.version = ".".join(str(part.value) for part in parts)
        number = self._number(local_rank, self.get("aclrtGetDeviceCount"))
        self.call("aclrtSetDevice", number)
        self.stream = self.get("aclrtCreateStream")
        return f"{number} [] {self.text('aclrtGetSocName')}"

    def free_bytes(self) -> int:
        free = c_size_t()
        self.call("aclrtGetMemInfo", self.HBM_MEM, free, c_size_t())
        return free.value

    def allocate(self, size: int, *, pinned: bool = False) -> int:
        return int(
            self.get("aclrtMallocHost", size) if pinned else self.get("aclrtMalloc", size, self.HUGE_FIRST)
        )

    def copy(self, target: int, source: int | bytes, size: int, kind: int) -> None:
        self.call("aclrtMemcpy", target, size, source, size, kind)

    def explain(self, status: int) -> str:
        return " ".join(self.text("aclGetRecentErrMsg").split()) or "no message"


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
        "ncclGetVersion": (_INT_OUT,),
        "ncclGetUniqueId": (POINTER(UniqueId),),
        "ncclCommInitRank": (_POINTER_OUT, c_int, UniqueId, c_int),
        "ncclCommGetAsyncError": (c_void_p, _INT_OUT),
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
        "HcclCommInitRootInfo": (c_uint, POINTER(RootInfo), c_uint, _POINTER_OUT),
        "HcclGetCommAsyncError": (c_void_p, _INT_OUT),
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
