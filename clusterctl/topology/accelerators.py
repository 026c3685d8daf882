"""What the vendors' drivers add to sysfs: device numbers, GPU-to-GPU links, and which GPUs a job may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.model.hosts import Accelerator
from clusterctl.topology.element import Element
from clusterctl.topology.machine import VENDORS
from clusterctl.topology.sysfs import read

VISIBLE_VARIABLES: dict[Accelerator, str] = {
    "nvidia": "CUDA_VISIBLE_DEVICES",
    "amd": "HIP_VISIBLE_DEVICES",
    "hygon": "HIP_VISIBLE_DEVICES",
    "ascend": "ASCEND_RT_VISIBLE_DEVICES",
}
# The same vendors make audio functions, switches, NICs and a BMC's VGA.
_CLASSES: dict[Accelerator, tuple[str, ...]] = {
    "nvidia": ("0x03",),
    "ascend": ("0x12",),
    "hygon": ("0x03", "0x0b40", "0x12"),
    "amd": ("0x03", "0x12"),
}
_NO_COMPUTE = ("vfio-pci", "pci-stub", "nouveau", "radeon")


@dataclass(frozen=True, slots=True)
class UsableGpu:
    """A GPU that the driver lets this process use."""

    busid: str
    uuid: str = ""
    attrs: Mapping[str, str] = field(default_factory=dict)
    links: tuple[Element, ...] = ()


@dataclass(frozen=True, slots=True)
class DriverView:
    devices: tuple[UsableGpu, ...]  # in the runtime's order
    notes: tuple[str, ...] = ()


def find_cards(devices: list[Path]) -> tuple[Accelerator | None, list[Path]]:
    """The cards of the vendor that has most, so that a display adapter does not count."""
    found: dict[Accelerator, list[Path]] = {vendor: [] for vendor in _CLASSES}
    for device in devices:
        vendor = VENDORS.get(read(device / "vendor"))
        if (
            vendor
            and read(device / "class").startswith(_CLASSES[vendor])
            and (device / "driver").resolve().name not in _NO_COMPUTE
        ):
            found[vendor].append(device)
    most = max(found, key=lambda vendor: len(found[vendor]))
    return (most, found[most]) if found[most] else (None, [])


def in_bus_order(busids: list[str], note: str) -> DriverView:
    return DriverView(tuple(map(UsableGpu, busids)), (note,))


def allocate(
    vendor: Accelerator, devices: tuple[UsableGpu, ...], environ: Mapping[str, str]
) -> tuple[tuple[tuple[str, str], ...], list[str]]:
    """The GPUs that the visible-device variables leave, each with its name there; and warnings."""
    warnings: list[str] = []
    variable = VISIBLE_VARIABLES[vendor]
    if variable == "HIP_VISIBLE_DEVICES":
        # HIP counts within what ROCr leaves, by its own variable or else by CUDA's. Slurm sets CUDA's to
        # the same text as ROCr's and means the same devices; the binding then sets HIP's to say so.
        left = _select(devices, "ROCR_VISIBLE_DEVICES", environ, warnings)
        devices = tuple(UsableGpu(each.busid, each.uuid) for each, _ in left)
        if variable not in environ and environ.get("CUDA_VISIBLE_DEVICES") != environ.get(
            "ROCR_VISIBLE_DEVICES"
        ):
            variable = "CUDA_VISIBLE_DEVICES"
    return tuple((each.busid, name) for each, name in _select(devices, variable, environ, warnings)), warnings


def _select(
    devices: tuple[UsableGpu, ...], variable: str, environ: Mapping[str, str], warnings: list[str]
) -> list[tuple[UsableGpu, str]]:
    numbered = {each.attrs.get("dev", str(index)): each for index, each in enumerate(devices)}
    if variable not in environ:
        return [(each, name) for name, each in numbered.items()]
    if environ[variable].startswith("MIG-"):
        warnings.append(
            f"{variable} names MIG devices, which are not modelled; ranks are bound without a GPU"
        )
        return []
    chosen: dict[str, tuple[UsableGpu, str]] = {}
    for name in filter(None, map(str.strip, environ[variable].split(","))):
        by_uuid = [each for each in devices if name.startswith("GPU-") and each.uuid.startswith(name)]
        device = numbered.get(name) or (by_uuid[0] if len(by_uuid) == 1 else None)
        if device is None or device.busid in chosen:  # the runtimes stop at the first bad entry too
            warnings.append(f"'{name}' in {variable} names no further GPU here, so the list ends there")
            break
        chosen[device.busid] = device, name
    if not chosen:
        warnings.append(f"{variable}={environ[variable]} hides every GPU")
    return list(chosen.values())
