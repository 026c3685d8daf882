"""What each vendor's driver knows of its devices beyond sysfs: their numbers, and the links between them."""

import os
import re
import shutil
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from clusterctl.model.hosts import Accelerator
from clusterctl.topology.accelerators import DriverView, UsableGpu, in_bus_order
from clusterctl.topology.element import Element, normal_busid
from clusterctl.topology.sysfs import listing, read

TIMEOUT_S = 20

_HIDDEN_SWITCH = "fffffff:ff:ff.0"  # what NCCL writes for a switch that a VM cannot see
_SWITCH_CLASS = "0x068000"


def ask_driver(vendor: Accelerator | None, root: Path, busids: list[str]) -> DriverView:
    if vendor is None:
        return DriverView(())
    return {"nvidia": _ask_nvml, "ascend": _ask_npu_smi}.get(vendor, _ask_kfd)(root, busids)


def _ask_nvml(root: Path, busids: list[str]) -> DriverView:
    """NVIDIA GPUs: numbers, compute capability, NVLink and C2C."""
    answers: list[DriverView] = []
    # A broken GPU can block NVML for good, and the host must still answer so that it can be examined.
    thread = threading.Thread(target=lambda: answers.append(_read_nvml(root, busids)), daemon=True)
    thread.start()
    thread.join(TIMEOUT_S)
    return answers[0] if answers else _from_proc(root, busids, f"NVML gave no answer in {TIMEOUT_S} s")


def _read_nvml(root: Path, busids: list[str]) -> DriverView:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return _from_proc(root, busids, f"NVML does not start: {error}")
    devices, notes = [], []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                devices.append(_device(pynvml, root, index))
            except pynvml.NVMLError as error:
                notes.append(f"GPU {index} is left out, since NVML cannot read it: {error}")
    except pynvml.NVMLError as error:
        return _from_proc(root, busids, f"NVML cannot count the GPUs: {error}")
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
    return DriverView(tuple(devices), tuple(notes))


def _device(nvml: Any, root: Path, index: int) -> UsableGpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    links = []
    for target, count in Counter(_nvlink_targets(nvml, handle)).items():
        tclass = read(root / "sys/bus/pci/devices" / target / "class") or _SWITCH_CLASS
        links.append(Element("nvlink", {"target": target, "count": str(count), "tclass": tclass}))
    return UsableGpu(
        normal_busid(nvml.nvmlDeviceGetPciInfo(handle).busId),
        nvml.nvmlDeviceGetUUID(handle),
        {"dev": str(index), "sm": str(major * 10 + minor)},
        (*links, *_c2c(nvml, handle)),
    )


def _nvlink_targets(nvml: Any, handle: Any) -> Iterator[str]:
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        try:
            if not nvml.nvmlDeviceGetNvLinkState(handle, link):
                continue
            target = normal_busid(nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId)
        except nvml.NVMLError:  # no such link, or its peer cannot be read; NCCL leaves out both
            continue
        yield _HIDDEN_SWITCH if not target or target.startswith("ffff") else target


def _c2c(nvml: Any, handle: Any) -> Iterator[Element]:
    def field(name: str, link: int = 0) -> int:
        try:
            value = nvml.nvmlDeviceGetFieldValues(handle, [(getattr(nvml, name), link)])[0]
        except (nvml.NVMLError, AttributeError):  # an older driver or binding
            return 0
        return int(value.value.uiVal) if value.nvmlReturn == 0 else 0

    up = [
        link
        for link in range(field("NVML_FI_DEV_C2C_LINK_COUNT"))
        if field("NVML_FI_DEV_C2C_LINK_GET_STATUS", link)
    ]
    if up:
        yield Element(
            "c2c", {"bw": str(field("NVML_FI_DEV_C2C_LINK_GET_MAX_BW", up[0])), "count": str(len(up))}
        )


def _from_proc(root: Path, busids: list[str], why: str) -> DriverView:
    """NVML numbers the GPUs that a process may open, in bus order; the driver's files say which those are."""
    devices = []
    for busid in busids:
        text = read(root / "proc/driver/nvidia/gpus" / busid / "information")
        info = dict(re.findall(r"^(GPU UUID|Device Minor):\s*(\S+)", text, re.MULTILINE))
        if "Device Minor" not in info or os.access(root / f"dev/nvidia{info['Device Minor']}", os.R_OK):
            devices.append(UsableGpu(busid, info.get("GPU UUID", "")))
    return DriverView(tuple(devices), (f"the GPUs' generation and NVLinks are unknown: {why}",))


_XGMI = 11
_ONE_HOP = 15  # the weight of a direct link; peers farther off in a hive weigh a multiple
_FEATURES = "38911"  # HIP's architecture bits, the same on every model that RCCL supports


def _ask_kfd(root: Path, busids: list[str]) -> DriverView:
    """AMD GPUs and Hygon DCUs: HIP's order, the model and XGMI, from the kernel's KFD topology."""
    folders = listing(root / "sys/class/kfd/kfd/topology/nodes")
    if not folders:
        return in_bus_order(busids, "XGMI links and HIP's order are unknown: the KFD driver is not loaded")
    nodes = {folder.name: _properties(folder) for folder in folders}
    places = {name: _busid(node) for name, node in nodes.items() if node.get("simd_count")}
    devices, notes = [], []
    # The runtime counts the nodes whose render device it can open, in this order.
    usable = [folder for folder in folders if folder.name in places and _may_open(root, nodes[folder.name])]
    for dev, folder in enumerate(usable):
        node, busid = nodes[folder.name], places[folder.name]
        if busid not in busids:
            notes.append("partitioned GPUs are modelled by their first partition alone")
        attrs = {
            "dev": str(dev),
            "sm": str(node["simd_count"] // (node.get("simd_per_cu") or 4)),
            **(
                {"gcn": _gfx(version), "arch": _FEATURES}
                if (version := node.get("gfx_target_version"))
                else {}
            ),
        }
        links = tuple(_xgmi(root, folder, places))
        devices.append(UsableGpu(busid, f"GPU-{node.get('unique_id', 0):016x}", attrs, links))
    if places and not usable:
        notes.append("no GPU's /dev/dri render device can be opened; is this user in the render group?")
    return DriverView(tuple(devices), tuple(dict.fromkeys(notes)))


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in read(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


def _busid(node: Mapping[str, int]) -> str:
    location = node.get("location_id", 0)
    return f"{node.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"


def _gfx(version: int) -> str:
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def _may_open(root: Path, node: Mapping[str, int]) -> bool:
    minor = node.get("drm_render_minor")
    return not minor or os.access(root / f"dev/dri/renderD{minor}", os.R_OK | os.W_OK)


def _xgmi(root: Path, folder: Path, places: Mapping[str, str]) -> Iterator[Element]:
    counts: Counter[str] = Counter()
    for link in map(_properties, listing(folder / "io_links")):
        target = places.get(str(link.get("node_to")))
        if target and link.get("type") == _XGMI and link.get("weight", _ONE_HOP) <= _ONE_HOP:
            # The kernel gives one lane's bandwidth as the minimum, and all lanes' as the maximum.
            counts[target] += max(link.get("max_bandwidth", 0) // (link.get("min_bandwidth") or 1 << 62), 1)
    for target, count in counts.items():
        tclass = read(root / "sys/bus/pci/devices" / target / "class")
        if tclass:  # RCCL takes any class but a GPU's for a switch, and a DCU calls itself a co-processor
            tclass = tclass if tclass.startswith(("0x03", "0x12")) else "0x038000"
            yield Element("xgmi", {"target": target, "count": str(count), "tclass": tclass})


_LINKED = ("HCCS", "HCCS_SW", "SIO")
_CHIP = re.compile(
    r"^\|\s*(?P<npu>\d+)\s[^\n]*\n\|\s*(?P<chip>\d+)(?:\s+(?P<physical>\d+))?\s*\|\s*(?P<busid>[\da-fA-F:.]{12})\s",
    re.MULTILINE,
)


def _ask_npu_smi(root: Path, busids: list[str]) -> DriverView:
    """Ascend NPUs: logical ids and HCCS, from npu-smi's tables."""
    try:
        chips = parse_chips(_run("info"))
        logical = parse_logical_ids(_run("info", "-m"))
    except (OSError, subprocess.SubprocessError) as error:
        return in_bus_order(busids, f"HCCS links and the NPUs' numbers are unknown: {_why(error)}")
    if not chips:
        return in_bus_order(busids, "HCCS links and the NPUs' numbers are unknown: npu-smi lists no bus id")
    notes: tuple[str, ...] = ()
    try:
        matrix = parse_matrix(_run("info", "-t", "topo"))
    except (OSError, subprocess.SubprocessError) as error:
        matrix, notes = {}, (f"HCCS links are unknown: {_why(error)}",)
    places = {physical: busid for _, physical, busid in chips}
    devices: dict[str, UsableGpu] = {}
    for index, (key, physical, busid) in enumerate(chips):
        links = tuple(
            Element("hccs", {"target": places[peer], "count": "1", "kind": kind})
            for peer, kind in matrix.get(physical, {}).items()
            if kind in _LINKED and peer in places
        )
        if busid in devices:
            notes = (*notes, f"the card {busid} is modelled by its first chip alone")
        devices.setdefault(busid, UsableGpu(busid, attrs={"dev": str(logical.get(key, index))}, links=links))
    return DriverView(tuple(sorted(devices.values(), key=lambda each: int(each.attrs["dev"]))), notes)


def _run(*args: str) -> str:
    program = shutil.which("npu-smi") or "/usr/local/sbin/npu-smi"
    done = subprocess.run(
        [program, *args],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_S,
        check=True,
    )
    return done.stdout


def _why(error: Exception) -> str:
    return "npu-smi is not installed" if isinstance(error, FileNotFoundError) else f"npu-smi failed: {error}"


def parse_chips(text: str) -> list[tuple[tuple[int, int], int, str]]:
    """From `npu-smi info`: ((NPU id, chip id), physical id, bus id). One-chip cards print no physical id."""
    return [
        (
            (int(each["npu"]), int(each["chip"])),
            int(each["physical"] or each["npu"]),
            normal_busid(each["busid"]),
        )
        for each in _CHIP.finditer(text)
    ]


def parse_logical_ids(text: str) -> dict[tuple[int, int], int]:
    """From `npu-smi info -m`, whose columns vary by release. A card's MCU has no logical id."""
    rows = [re.split(r"\s{2,}|\t+", line.strip()) for line in text.splitlines() if line.strip()]
    found = {}
    for row in rows[1:]:
        cells = dict(zip(rows[0], row, strict=False))
        ids = [cells.get(name, "") for name in ("NPU ID", "Chip ID", "Chip Logic ID")]
        if all(each.isdecimal() for each in ids):
            found[int(ids[0]), int(ids[1])] = int(ids[2])
    return found


def parse_matrix(text: str) -> dict[int, dict[int, str]]:
    """From `npu-smi info -t topo`: the kind of link between each two physical ids."""
    columns: list[int] = []
    matrix = {}
    for line in text.splitlines():
        ids = [int(each) for each in re.findall(r"(?:NPU|Phy-ID)(\d+)", line)]
        if ids and not columns:
            columns = ids
        elif ids:
            matrix[ids[0]] = dict(zip(columns, line.split()[1:], strict=False))
    return matrix
