"""Real libraries against this host's real loader. Devices, which this host lacks, are described."""

import struct
import subprocess
import sys
from dataclasses import replace

import pytest

from clusterctl.deploy.platform import Platform, parse_probe, probe_argv
from clusterctl.deploy.rollout import binaries, compat, releases
from clusterctl.deploy.rollout.binaries import Binary
from clusterctl.fleet.files import manifest
from tests.deploy.kit import library, tree
from tests.support import need_program, torch_python

OP = "int op(void) { return 1; }"
USES_DEP = "int dep(void); int op(void) { return dep(); }"
DEP = "int dep(void) { return 1; }"


def probe(python=sys.executable):
    return parse_probe(subprocess.check_output(probe_argv(str(python)), text=True))


@pytest.fixture(scope="module")
def host():
    return probe()


def judge(root, host, **keys):
    found = manifest.scan(root)
    needs = compat.Needs(binaries.survey(root, found), **keys)
    trace = subprocess.check_output(
        compat.trace_argv(needs, host, str(root), releases.library_dirs(found)), text=True
    )
    findings = compat.judge(needs, host, str(root), trace)
    return "\n".join(findings.problems), "\n".join(findings.unchecked)


def with_machine(path, number):
    data = bytearray(path.read_bytes())
    struct.pack_into("<H", data, 18, number)
    path.write_bytes(data)


def test_needed_libraries(tmp_path, host):
    root = tmp_path / "a release"
    dep = library(tmp_path / "libdep.so", DEP)
    library(root / "lib/libop.so", USES_DEP, f"-L{tmp_path}", "-ldep")
    assert judge(root, host) == ("lib/libop.so needs libraries that are not found: libdep.so", "")
    problems, unchecked = judge(root, host, allow_missing=("libd*",))
    assert not problems and "libdep.so" in unchecked
    dep.rename(root / "lib/libdep.so")
    assert judge(root, host) == ("", "")


def test_a_library_that_only_the_old_release_has_does_not_count(tmp_path, host, monkeypatch):
    library(tmp_path / "current/libdep.so", DEP)
    library(tmp_path / "releases/new/libop.so", USES_DEP, f"-L{tmp_path}/current", "-ldep")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "current"))
    assert "not found: libdep.so" in judge(tmp_path / "releases/new", host)[0]


def test_symbol_versions(tmp_path, host):
    for folder, version in (("builder", "DEP_2.38"), ("release/lib", "DEP_2.28")):
        (tmp_path / "map").write_text(f"{version} {{ dep; }};")
        library(tmp_path / folder / "libdep.so", DEP, f"-Wl,--version-script={tmp_path}/map")
    library(tmp_path / "release/libop.so", USES_DEP, f"-L{tmp_path}/builder", "-ldep")
    assert (
        judge(tmp_path / "release", host)[0] == "libop.so needs DEP_2.38 of libdep.so, which the host lacks"
    )


def test_undefined_symbols_and_no_code_is_run(tmp_path, host):
    runs = f'__attribute__((constructor)) void f(void) {{ fopen("{tmp_path}/ran", "w"); }}'
    code = f"#include <stdio.h>\n{USES_DEP} void Py_Exit(int); void g(void) {{ Py_Exit(0); }} {runs}"
    library(tmp_path / "r/op.so", code)
    assert judge(tmp_path / "r", host)[0] == "op.so has undefined symbols: dep"
    assert judge(tmp_path / "r", host, allow_undefined=("de?",)) == (
        "",
        "undefined symbols that `compat` allows",
    )
    assert not (tmp_path / "ran").exists()


def test_machines(tmp_path, host):
    other, number = ("aarch64", 183) if host.arch != "aarch64" else ("x86_64", 62)
    with_machine(library(tmp_path / f"r/{other}/op.so", OP), number)
    with_machine(library(tmp_path / "r/kernel/ascend910b/k.o", OP), 0x1029)
    assert (
        judge(tmp_path / "r", host)[0] == f"{other}/op.so is built for {other}, and the host is {host.arch}"
    )
    library(tmp_path / f"r/{host.arch}/op.so", OP)
    problems, unchecked = judge(tmp_path / "r", host)
    assert not problems and "device targets (ascend910b): no device is known" in unchecked
    assert "and none for ascend310p" in judge(tmp_path / "r", replace(host, targets=("ascend310p",)))[0]


@pytest.mark.parametrize("kept_bytes", [10, 64, 2000, 9000])
def test_a_cut_library(tmp_path, host, kept_bytes):
    data = library(tmp_path / "op.so", OP).read_bytes()
    assert "op.so is a damaged ELF file" in judge(tree(tmp_path / "r", {"op.so": data[:kept_bytes]}), host)[0]


def test_an_extension_for_another_python(tmp_path, host):
    library(tmp_path / "r/_C.cpython-38-x86_64-linux-gnu.so", OP)
    assert "is for Python 3.8" in judge(tmp_path / "r", host)[0]


@pytest.mark.slow
def test_the_cxx_abi_is_read_from_imports(tmp_path, host):
    need_program("c++")
    code = """#include <string>
        namespace c10 { void f(const std::string&); }
        void op(std::string& s) { c10::f(s); }"""
    for abi in "01":
        library(tmp_path / f"r/abi{abi}.so", code, f"-D_GLIBCXX_USE_CXX11_ABI={abi}", language="c++")
    problems, unchecked = judge(
        tmp_path / "r", replace(host, torch="2.9.0", cxx11_abi="1"), allow_undefined=("*",)
    )
    assert problems.startswith("abi0.so has the wrong C++ ABI") and "abi1.so" not in problems
    assert "the torch version that it was built against" in unchecked


@pytest.mark.slow
def test_cuda_targets_are_read_from_what_nvcc_wrote(tmp_path):
    need_program("nvcc")
    tree(tmp_path, {"k.cu": "__global__ void k(int *x) { *x = 1; }", "r/README": ""})
    codes = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"]
    subprocess.run(
        ["nvcc", "-shared", "-Xcompiler=-fPIC", *codes, "k.cu", "-o", "r/k.so"], cwd=tmp_path, check=True
    )
    assert binaries.survey(tmp_path / "r", manifest.scan(tmp_path / "r"))[0].targets == (
        "compute_90",
        "sm_80",
    )


@pytest.mark.parametrize(
    ("built", "devices", "runs"),
    [
        ("sm_80", "sm_86", True),
        ("sm_86", "sm_80", False),
        ("sm_80", "sm_90", False),
        ("compute_80", "sm_120", True),
        ("sm_80 compute_90", "sm_75", False),
        ("sm_90", "sm_80 sm_90", False),
        ("gfx906 gfx90a", "gfx90a", True),
        ("gfx90a", "gfx942", False),
        ("gfx90a", "sm_90", False),
    ],
)
def test_device_targets(built, devices, runs):
    needs = compat.Needs((Binary("op.so", "x86_64", targets=tuple(built.split())),))
    assert (
        not compat.judge(needs, Platform("x86_64", targets=tuple(devices.split())), "/r", "").problems
    ) == runs


@pytest.mark.parametrize(
    ("built", "stable", "found", "loads"),
    [
        ("2.6.0+cu124", False, "2.6.0+cu124", True),
        ("2.6.0+cu124", False, "2.6.0+cu126", False),
        ("2.6.0", False, "2.6.0+cu126", True),
        ("2.6.0", False, "2.7.0", False),
        ("2.9.1", True, "2.10.0", True),
        ("2.10.0", True, "2.9.1", False),
    ],
)
def test_torch_versions(built, stable, found, loads):
    needs = compat.Needs((Binary("op.so", "x86_64", dynamic=True, torch=True, torch_cxx=not stable),), built)
    assert (not compat.judge(needs, Platform("x86_64", torch=found), "/r", "@file 0\n").problems) == loads


def test_a_host_without_ldd_says_so():
    needs = compat.Needs((Binary("op.so", "x86_64", dynamic=True),))
    assert "no ldd" in compat.judge(needs, Platform("x86_64"), "/r", "").unchecked[0]


@pytest.mark.slow
def test_the_probe_agrees_with_torch_itself():
    program = "import torch; print(torch.__version__, int(torch.compiled_with_cxx11_abi()))"
    found = probe(torch_python())
    assert [found.torch, found.cxx11_abi] == subprocess.check_output(
        [torch_python(), "-c", program], text=True
    ).split()


@pytest.mark.parametrize(
    ("text", "label", "targets"),
    [
        ("nvidia=9.0\nnvidia=9.0\nnvidia=12.0", "", ("sm_120", "sm_90")),
        ("nvidia=NVIDIA-SMI has failed", "", ()),
        ("amd=0\namd=90010\namd=110000", "", ("gfx1100", "gfx90a")),
        ("ascend=\t0  0  0  Ascend 910B3\nascend=\t0  1  -  Mcu", "", ("ascend910b",)),
        ("ascend=\t0  0  0  Ascend910", "", ()),
        ("ascend=\t0  0  0  Ascend910", "ascend910_93", ("ascend910_93",)),
    ],
)
def test_devices(text, label, targets):
    assert parse_probe(text, None, label).targets == targets
