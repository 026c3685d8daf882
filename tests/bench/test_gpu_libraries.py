"""The ctypes declarations against the vendors' headers, and the search for a library."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest

from clusterctl.node import gpu_libraries as ours
from clusterctl.node import gpu_runtimes
from tests.bench.vendor.build import include_flags, libraries
from tests.support import ROOT, need_program

pytestmark = pytest.mark.slow

# The compiler describes each of the header's types in the words that `shape` uses for ctypes'.
DESCRIBE = """
#include <cstddef>
#include <iostream>
#include <string>
#include <type_traits>
template <class T> std::string shape() {
    if constexpr (std::is_pointer_v<T>) return "8";
    else if constexpr (std::is_class_v<T>) return "struct" + std::to_string(sizeof(T));
    else return (std::is_floating_point_v<T> ? "real" : "") + std::to_string(sizeof(T));
}
template <class T, class = void> constexpr bool complete = false;
template <class T> constexpr bool complete<T, std::void_t<decltype(sizeof(T))>> = true;
template <class T> std::string argument() {
    using To = std::remove_pointer_t<T>;
    if constexpr (std::is_pointer_v<T> && complete<To>) return "to" + shape<To>();
    else return shape<T>();
}
template <class R, class... A> void show(R (*)(A...)) {
    std::cout << argument<R>();
    ((std::cout << " " << argument<A>()), ...);
    std::cout << "\\n";
}
"""
NCCL_CONSTANTS = {
    **{f"nccl{name.capitalize()}": value for name, value in (ours.Nccl.DTYPES | ours.Nccl.OPS).items()},
    "sizeof(ncclUniqueId)": ctypes.sizeof(ours.UniqueId),
}
HCCL_CONSTANTS = {
    **{
        "HCCL_DATA_TYPE_" + name.replace("float", "fp").upper(): value
        for name, value in ours.Hccl.DTYPES.items()
    },
    **{f"HCCL_REDUCE_{name.upper()}": value for name, value in ours.Hccl.OPS.items()},
    **{
        f"offsetof(HcclSendRecvItem, {theirs})": getattr(ours.SendRecvItem, name).offset
        for theirs, (name, _) in zip(
            ("sendRecvType", "buf", "count", "dataType", "remoteRank"),
            ours.SendRecvItem._fields_,
            strict=True,
        )
    },
    "HCCL_SEND": ours.Hccl.SEND,
    "HCCL_RECV": ours.Hccl.RECV,
}
COPIES = (gpu_runtimes.TO_DEVICE, gpu_runtimes.TO_HOST, gpu_runtimes.ON_DEVICE)
HIP_CONSTANTS = {"hipStreamNonBlocking": gpu_runtimes.Hip.NON_BLOCKING} | dict(
    zip(("hipMemcpyHostToDevice", "hipMemcpyDeviceToHost", "hipMemcpyDeviceToDevice"), COPIES, strict=True)
)
ACL_CONSTANTS = {
    "ACL_HBM_MEM": gpu_runtimes.Acl.HBM_MEM,
    "ACL_MEM_MALLOC_HUGE_FIRST": gpu_runtimes.Acl.HUGE_FIRST,
} | {
    f"ACL_MEMCPY_{name}": value
    for name, value in zip(("HOST_TO_DEVICE", "DEVICE_TO_HOST", "DEVICE_TO_DEVICE"), COPIES, strict=True)
}
HEADERS = {
    "cuda": (gpu_runtimes.Cuda, "cuda.h", {"CU_STREAM_NON_BLOCKING": gpu_runtimes.Cuda.NON_BLOCKING}),
    "nccl": (ours.Nccl, "nccl.h", NCCL_CONSTANTS),
    "hip": (gpu_runtimes.Hip, "hip/hip_runtime_api.h", HIP_CONSTANTS),
    "acl": (gpu_runtimes.Acl, "ascend.h", ACL_CONSTANTS),
    "hccl": (ours.Hccl, "ascend.h", HCCL_CONSTANTS),
}


def shape(kind):
    if kind is ctypes.c_char_p:
        return "to1"
    if issubclass(kind, ctypes._Pointer):
        return "to" + shape(kind._type_).replace("to1", "8")
    return "struct" * issubclass(kind, ctypes.Structure) + str(ctypes.sizeof(kind))


@pytest.mark.parametrize(
    ("name", "age"),
    [(name, age) for name in ("cuda", "nccl", "hip") for age in ("oldest", "newest")]
    + [("acl", "own"), ("hccl", "own")],
)
def test_every_signature_and_constant_is_the_header_s(tmp_path, name, age):
    need_program("g++")
    library, header, constants = HEADERS[name]
    wanted = {each: (ctypes.c_int, *kinds) for each, kinds in library.SIGNATURES.items()}
    wanted |= {each: (ctypes.c_char_p, *kinds) for each, kinds in library.TEXTS.items()}
    lines = [f"#ifdef {each}\n#error the header renames {each}\n#endif" for each in wanted]
    lines += [f'static_assert({theirs} == {value}, "");' for theirs, value in constants.items()]
    lines += ["int main() {", *(f"show((decltype(only(&{each})))0);" for each in wanted), "}"]
    # HIP has templates of the same names, which this leaves aside.
    only = "template <class R, class... A> auto only(R (*)(A...)) -> R (*)(A...);\n"
    source = tmp_path / "describe.cpp"
    opening = f"#define __HIP_DISABLE_CPP_FUNCTIONS__\n#include <{header}>\n{DESCRIBE}{only}"
    source.write_text(opening + "\n".join(lines))
    subprocess.run(["g++", "-std=c++17", *include_flags(name, age), source, "-o", tmp_path / "a"], check=True)
    shown = subprocess.check_output(tmp_path / "a", text=True).splitlines()
    assert dict(zip(wanted, shown, strict=True)) == {
        each: " ".join(map(shape, kinds)) for each, kinds in wanted.items()
    }


def find(*flags, **env):
    worker = [
        sys.executable,
        ROOT / "clusterctl/node/nccl_bench.py",
        "all_reduce",
        "--find",
        *map(str, flags),
    ]
    done = subprocess.run(worker, env=os.environ | env, capture_output=True, text=True, timeout=60)
    return (done.stdout + done.stderr).strip()


@pytest.fixture
def installed(tmp_path):
    def install(folder, *defines):
        return shutil.copytree(libraries("cuda", "newest", *defines), tmp_path / folder)

    return install


def test_the_order_is_library_then_the_loader_then_usual_folders_then_wheels(installed, tmp_path):
    if find().startswith("loaded"):
        pytest.skip("this machine has an NCCL of its own")
    wheel, home, loader = installed("site/nvidia/nccl/lib"), installed("home/lib"), installed("loader")
    named, env = installed("a [named] folder"), {"PYTHONPATH": f"{tmp_path}/site"}
    assert find() == "libnccl.so.2 was not found by the loader, in the usual folders or in a wheel"
    assert find(**env) == f"loaded {wheel}/libnccl.so.2"
    env["NCCL_HOME"] = str(home.parent)
    assert find(**env) == f"loaded {home}/libnccl.so.2"
    env["LD_LIBRARY_PATH"] = str(loader)
    assert find(**env) == f"loaded {loader}/libnccl.so.2"
    assert find("--library", named, **env) == f"loaded {named}/libnccl.so.2"
    assert find("--library", named / "libnccl.so.2", **env) == f"loaded {named}/libnccl.so.2"
    assert find("--library", tmp_path / "none", **env) == f"libnccl.so.2 was not found at {tmp_path}/none"


def test_a_library_that_cannot_be_used_is_named_with_the_reason_or_passed_over(installed, tmp_path):
    old, good = installed("old", "WITHOUT_LAST_ERROR"), installed("home/lib")
    (tmp_path / "text.so").write_text("not a library\n" * 10)
    assert "is too old: it has no ncclGetLastError" in find("--library", old)
    assert "invalid ELF header" in find("--library", tmp_path / "text.so")
    assert "it has no ncclGetVersion" in find("--library", good / "libcuda.so.1")
    assert find(LD_LIBRARY_PATH=str(old), NCCL_HOME=str(good.parent)) == f"loaded {good}/libnccl.so.2"
