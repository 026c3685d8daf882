"""What is known of a host's GPUs or NPUs, whatever their vendor. None is a value that was not given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from clusterctl.checks.host import Counters
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Accelerator

# no-answer: a call hung. withheld: a container or a scheduler keeps it from this process.
Trouble = Literal["lost", "needs-reset", "no-answer", "no-driver", "withheld", "unread"]


@dataclass(frozen=True, slots=True)
class GpuState:
    device: str
    trouble: tuple[Trouble, str] | None = None
    failed_reads: Mapping[str, str] = field(default_factory=dict)  # by field; not those it does not support
    model: str = ""
    serial: str = ""
    firmware: str = ""
    memory_mib: float | None = None
    partitioned: bool = False  # MIG, which switches NVLink off
    recovery: str | None = None  # what the driver asks for, in nvidia-smi's words
    alarm: str | None = None  # Ascend's health status
    alarm_detail: str = ""
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    remapped_rows: float | None = None  # for uncorrectable errors
    retired_pages: float | None = None
    sram_worn: bool | None = None
    ecc_uncorrected: float | None = None  # since the driver was loaded
    slowdowns: tuple[str, ...] | None = None
    temperature_c: float | None = None
    temperature_limit_c: float | None = None
    temperature_margin_c: float | None = None  # newer cards give the degrees that are left
    memory_temperature_c: float | None = None
    memory_temperature_limit_c: float | None = None
    busy_percent: float | None = None
    pcie_width: float | None = None
    pcie_max_width: float | None = None
    pcie_generation: float | None = None
    pcie_max_generation: float | None = None
    nvlinks: int | None = None  # those that are up
    xgmi_error: bool | None = None
    fabric: str | None = None  # what is wrong with its place in the NVLink fabric; empty if nothing is
    counters: Counters = field(default_factory=Counters)


@dataclass(frozen=True, slots=True)
class Accelerators:
    vendor: Accelerator
    gpus: tuple[GpuState, ...]
    driver: str = ""
    trouble: tuple[Trouble, str] | None = None  # of the driver as a whole
    attached: int | None = None  # how many the host has, where `gpus` may be only some of them
    picked: bool = False  # and the others were left out on purpose, as by `nvidia-smi -i`
    fabric_manager: bool | None = None  # whether it runs, on a host with NVSwitches


def require_one_host(device: str, before: str, now: str) -> None:
    """A file may hold two dumps of a device, and then the later one counts. These are its serial numbers."""
    if before and now and before != now:
        hint = "give each host's output as a file of its own, or with the host's name before each line"
        raise InputError(
            f"it holds two different devices called {device}, so it is of several hosts", hint=hint
        )


def counts(**values: float | None) -> dict[str, int]:
    return {name: int(value) for name, value in values.items() if value is not None}
