"""What an artifact's ELF files ask of a host."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from clusterctl.fleet.files.manifest import Manifest, matches

# (machine, bits) as `uname -m` spells it.
HOST_MACHINES = {
    (3, 32): "i686",
    (21, 64): "ppc64le",
    (22, 64): "s390x",
    (40, 32): "armv7l",
    (62, 64): "x86_64",
    (183, 64): "aarch64",
    (243, 64): "riscv64",
    (258, 64): "loongarch64",
}
_ASCEND, _CUDA, _AMDGPU, _BPF = 0x1029, 190, 224, 247
_EXECUTABLE, _SHARED = 2, 3
_FATBIN_MAGIC = 0xBA55ED50
_TORCH_CXX = re.compile(r"_Z[A-Z]{0,4}(?:3c10|2at|5torch|6caffe2|4c10d)")
_OLD_STRING = re.compile(r"(?:RK|[RO])Ss")  # std::string before the C++11 ABI, as an argument
_NEW_STRING = re.compile(r"St7__cxx11|B5cxx11")


@dataclass(frozen=True, slots=True)
class Binary:
    path: str
    machine: str | None  # None: code for a device
    dynamic: bool = False  # the loader has something to resolve
    torch: bool = False
    torch_cxx: bool = False  # it imports C++ symbols of torch, which change from version to version
    cxx11_abi: str = ""  # where its imports from torch tell
    targets: tuple[str, ...] = ()  # compute_NN is PTX, which newer devices compile for themselves
    broken: str = ""


def survey(root: Path, manifest: Manifest, skip: Sequence[str] = ()) -> tuple[Binary, ...]:
    found = []
    for entry in manifest.files:
        if any(matches(entry.path, pattern) for pattern in skip):
            continue
        with (root / entry.path).open("rb") as file:
            head = file.read(64)
            if head.startswith(b"\x7fELF"):
                found.append(_binary(entry.path, head, file, entry.size_bytes))
    return tuple(found)


def _binary(path: str, head: bytes, file: IO[bytes], size_bytes: int) -> Binary:
    if len(head) < 52:
        return Binary(path, None, broken="its header is cut short")
    kind, machine = struct.unpack_from(">HH" if head[5] == 2 else "<HH", head, 16)
    if machine == _ASCEND:  # the object does not name its SoC; its folder does
        return Binary(path, None, targets=tuple(re.findall(r"(?:^|/)(ascend[0-9]\w*)(?=/)", path)[-1:]))
    if machine in (_CUDA, _AMDGPU, _BPF):
        return Binary(path, None)
    name = HOST_MACHINES.get((machine, 32 * head[4]), f"ELF machine {machine:#x}")
    if kind not in (_EXECUTABLE, _SHARED):
        return Binary(path, name)
    try:
        return _linked(path, name, file, size_bytes)
    except Exception as error:  # pyelftools raises many kinds on a damaged file
        return Binary(path, name, broken=str(error) or type(error).__name__)


def _linked(path: str, machine: str, file: IO[bytes], size_bytes: int) -> Binary:
    from elftools.elf.elffile import ELFFile

    elf: Any = ELFFile(file)
    segments = list(elf.iter_segments())
    if any(
        each["p_offset"] + each["p_filesz"] > size_bytes for each in segments if each["p_type"] == "PT_LOAD"
    ):
        return Binary(path, machine, broken="it is cut short")
    dynamic = [each for each in segments if each["p_type"] == "PT_DYNAMIC" and each["p_filesz"]]
    needed = [tag.needed for each in dynamic for tag in each.iter_tags("DT_NEEDED")]
    imports = _imports(elf)
    from_torch = [name for name in imports if _TORCH_CXX.match(name)]
    text = " ".join(from_torch)
    return Binary(
        path,
        machine,
        dynamic=bool(needed or imports),
        torch=bool(from_torch) or any(name.startswith(("libtorch", "libc10")) for name in needed),
        torch_cxx=bool(from_torch),
        cxx11_abi="1" if _NEW_STRING.search(text) else "0" if _OLD_STRING.search(text) else "",
        targets=_targets(elf),
    )


def _imports(elf: Any) -> list[str]:
    """Read in bulk: pyelftools takes seconds over the table of a large library."""
    table = elf.get_section_by_name(".dynsym")
    if table is None or table["sh_type"] != "SHT_DYNSYM":
        return []
    names = table.stringtable.data()
    layout = ("<" if elf.little_endian else ">") + ("I2xH16x" if elf.elfclass == 64 else "I10xH")
    return [
        names[start : names.index(0, start)].decode(errors="replace")
        for start, section in struct.iter_unpack(layout, table.data())
        if start and not section
    ]


def _targets(elf: Any) -> tuple[str, ...]:
    targets: set[str] = set()
    if section := elf.get_section_by_name(".nv_fatbin"):
        targets |= _cuda_targets(elf.stream, section["sh_offset"], section["sh_size"])
    if section := elf.get_section_by_name(".hip_fatbin"):
        elf.stream.seek(section["sh_offset"])
        head = elf.stream.read(min(section["sh_size"], 1 << 16))  # the first bundle's table of contents
        names = re.findall(rb"amdgcn-amd-amdhsa-+(gfx[0-9a-f]{3,4})(?![0-9]*-)", head)
        targets |= {name.decode() for name in names} or {"gfx?"}
    return tuple(sorted(targets))


def _cuda_targets(file: IO[bytes], offset: int, size_bytes: int) -> set[str]:
    """Each translation unit gives one container, with an entry for each architecture."""

    def fields(layout: str, at: int) -> tuple[int, ...]:
        file.seek(at)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    targets, end = set(), offset + size_bytes
    while offset + 16 <= end:
        magic, header_bytes, body_bytes = fields("<I2xHQ", offset)
        if magic != _FATBIN_MAGIC or not header_bytes:
            break
        entry, offset = offset + header_bytes, offset + header_bytes + body_bytes
        while entry + 32 <= min(offset, end):
            kind, header_bytes, body_bytes, arch = fields("<H2xIQ12xI", entry)
            if kind in (1, 2):
                targets.add(f"{'compute' if kind == 1 else 'sm'}_{arch}")
            entry += max(header_bytes, 32) + body_bytes
        offset += -offset % 8
    return targets or {"sm_?"}
