"""What must be equal for two hosts to share a build, and the script that finds it out.

The probe is a command like any other, so it sees the step's `source`, `env` and `wrap`. It is bash and
not a function of the agent because a container may have no clusterctl in it.
"""

import re
from dataclasses import dataclass, field, fields

TARGET_LABEL = "device_target"

# Reads torch's files instead of importing it, which takes seconds and may want a device.
_PYTHON = r"""
import importlib.util, os, re, sys
print("python=%d.%d" % sys.version_info[:2])
sys.path = [path for path in sys.path if path]
def package(name):
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        return None
    folder = os.path.dirname(spec.origin)
    text = open(os.path.join(folder, "version.py")).read()
    print("%s=%s" % (name, re.search(r"^__version__\b.*?=\s*.([^'\x22]+)", text, re.M).group(1)))
    print("%s_dir=%s" % (name, folder))
    return folder
folder = package("torch")
if folder:
    with open(os.path.join(folder, "lib", "libc10.so"), "rb") as file:
        print("cxx11_abi=%d" % (b"NSt7__cxx1112basic_string" in file.read()))
    package("torch_npu")
"""

_SCRIPT = r"""
has() { command -v "$1" >/dev/null; }
echo "arch=$(uname -m)"
echo "glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null)"
echo "jobs=$(env -u OMP_NUM_THREADS nproc)"
echo "compiler=$( (${CXX:-c++} --version || ${CC:-cc} --version) 2>/dev/null | head -n 1)"
echo "flags=$(declare -p CC CXX {C,CXX,CPP,LD,CUDA,HIP}FLAGS CUDACXX CUDAHOSTCXX NVCC_{PRE,AP}PEND_FLAGS \
    CUDAARCHS TORCH_CUDA_ARCH_LIST PYTORCH_ROCM_ARCH CPATH {C,CPLUS}_INCLUDE_PATH LIBRARY_PATH \
    PKG_CONFIG_PATH CMAKE_PREFIX_PATH CMAKE_TOOLCHAIN_FILE 2>/dev/null | tr '\n' ' ')"
has nvcc && echo "toolkit=cuda $(nvcc --version | sed -n 's/.*, V//p')"
rocm=${ROCM_PATH:-/opt/rocm}/.info/version
[ -r "$rocm" ] && echo "toolkit=rocm $(head -n 1 "$rocm")"
cann=${ASCEND_HOME_PATH:-${ASCEND_TOOLKIT_HOME:-}}
[ -n "$cann" ] && echo "toolkit=cann $(cat "$cann"/{compiler,opp}/version.info 2>/dev/null |
    sed -n 's/^Version=//p' | head -n 1)"
has nvidia-smi && timeout 30 nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sed 's/^/nvidia=/'
cat /sys/class/kfd/kfd/topology/nodes/*/properties 2>/dev/null | sed -n 's/^gfx_target_version /amd=/p'
has npu-smi && timeout 30 npu-smi info -m | sed 's/^/ascend=/'
if [ -n "$1" ]; then "$1" -c "$2"; elif has python3; then python3 -c "$2" || true; fi
"""


@dataclass(frozen=True, slots=True)
class Platform:
    arch: str = ""
    glibc: str = ""
    compiler: str = ""
    python: str = ""
    torch: str = ""
    cxx11_abi: str = ""
    torch_npu: str = ""
    accelerator: str = ""
    toolkit: str = ""
    targets: tuple[str, ...] = ()  # its devices: sm_90, gfx90a, ascend910b
    torch_dir: str = field(default="", compare=False)
    torch_npu_dir: str = field(default="", compare=False)
    jobs: str = field(default="1", compare=False)
    flags: str = field(default="", compare=False)  # the variables that compilers and CMake read

    @property
    def identity(self) -> dict[str, str]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return {**values, "targets": ",".join(self.targets)}

    def __str__(self) -> str:
        parts = [self.arch, self.glibc and f"glibc {self.glibc}", self.compiler]
        parts += [self.torch and f"torch {self.torch} (C++11 ABI {self.cxx11_abi})"]
        parts += [self.torch_npu and f"torch_npu {self.torch_npu}", self.accelerator, self.toolkit]
        return ", ".join(filter(None, [*parts, *self.targets]))


def probe_argv(python: str | None) -> tuple[str, ...]:
    return ("bash", "-c", _SCRIPT, "clusterctl-platform", python or "", _PYTHON)


def parse_probe(text: str, accelerator: str | None = None, declared_targets: str = "") -> Platform:
    found: dict[str, list[str]] = {}
    for line in text.splitlines():
        key, _, value = line.partition("=")
        found.setdefault(key, []).append(value.strip())
    values = {each.name: found[each.name][-1] for each in fields(Platform) if each.name in found}
    values["glibc"] = values.get("glibc", "").removeprefix("glibc ")
    values["toolkit"] = " + ".join(found.get("toolkit", []))
    values["accelerator"] = accelerator or ""
    values.pop("targets", None)
    targets = re.findall(r"[a-z0-9_]+", declared_targets.lower()) or _devices(found)
    return Platform(**values, targets=tuple(sorted(set(targets))))


def _devices(found: dict[str, list[str]]) -> list[str]:
    targets = [
        f"sm_{cap.replace('.', '')}" for cap in found.get("nvidia", []) if re.fullmatch(r"\d+\.\d", cap)
    ]
    for number in (int(text) for text in found.get("amd", []) if text.isdecimal()):
        if number:  # CPUs are listed too, with 0
            targets.append(f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}")
    for line in found.get("ascend", []):
        # A bare "Ascend910" names more than one SoC, so it stays unknown.
        if chip := re.search(r"Ascend ?(910_93|910B(?=\d)|310P|310B|950)", line):
            targets.append(f"ascend{chip[1].lower()}")
    return targets
