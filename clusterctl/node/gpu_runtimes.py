"""The CUDA driver, HIP and Ascend's ACL through ctypes, and how a vendor's library is found.

The tests check every signature and constant here against the vendors' headers.
"""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import partial
from typing import Any, ClassVar

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # the kinds of copy, as HIP and ACL number them
INT_OUT, SIZE_OUT, POINTER_OUT = POINTER(c_int), POINTER(c_size_t), POINTER(c_void_p)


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
        "cuDriverGetVersion": (INT_OUT,),
        "cuGetErrorString": (c_int, POINTER(c_char_p)),
        "cuInit": (c_uint,),
        "cuDeviceGetCount": (INT_OUT,),
        "cuDeviceGet": (INT_OUT, c_int),
        "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
        "cuDeviceGetName": (c_char_p, c_int, c_int),
        "cuDevicePrimaryCtxRetain": (POINTER_OUT, c_int),
        "cuCtxSetCurrent": (c_void_p,),
        "cuCtxSynchronize": (),
        "cuMemGetInfo_v2": (SIZE_OUT, SIZE_OUT),
        "cuMemAlloc_v2": (POINTER_OUT, c_size_t),
        "cuMemHostAlloc": (POINTER_OUT, c_size_t, c_uint),
        "cuMemcpy": (c_void_p, c_void_p, c_size_t),
        "cuStreamCreate": (POINTER_OUT, c_uint),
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
        "hipRuntimeGetVersion": (INT_OUT,),
        "hipGetDeviceCount": (INT_OUT,),
        "hipSetDevice": (c_int,),
        "hipDeviceGetPCIBusId": (c_char_p, c_int, c_int),
        "hipDeviceGetName": (c_char_p, c_int, c_int),
        "hipDeviceSynchronize": (),
        "hipMemGetInfo": (SIZE_OUT, SIZE_OUT),
        "hipMalloc": (POINTER_OUT, c_size_t),
        "hipHostMalloc": (POINTER_OUT, c_size_t, c_uint),
        "hipMemcpy": (c_void_p, c_void_p, c_size_t, c_int),
        "hipStreamCreateWithFlags": (POINTER_OUT, c_uint),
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
        "aclrtGetVersion": (INT_OUT, INT_OUT, INT_OUT),
        "aclrtGetDeviceCount": (POINTER(c_uint),),
        "aclrtSetDevice": (c_int,),
        "aclrtSynchronizeDevice": (),
        "aclrtGetMemInfo": (c_int, SIZE_OUT, SIZE_OUT),
        "aclrtMalloc": (POINTER_OUT, c_size_t, c_int),
        "aclrtMallocHost": (POINTER_OUT, c_size_t),
        "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int),
        "aclrtCreateStream": (POINTER_OUT,),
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
