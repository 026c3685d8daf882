"""Print what NVML says of each GPU, as JSON lines. It is a program so that a stuck call can be ended.

    python nvml_status.py SECONDS

A line is [gpu, name, outcome, value]. `gpu` is an index, or null for the driver. `outcome` is "asking"
before a call, and then "value", or NVML's error code with its text as the value.
"""

import ctypes
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import pynvml as nvml

# Field ids of nvml.h. Older releases of nvidia-ml-py lack their names.
_MEMORY_TEMP, _RETIRED_SINGLE, _RETIRED_DOUBLE = 82, 29, 30
_RECOVERY_ACTION, _THERMAL_NS, _BRAKE_NS = 230, 270, 271
_UNSUPPORTED = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_INVALID_ARGUMENT)


def say(*line: Any) -> None:
    os.write(1, json.dumps(line, default=os.fsdecode).encode() + b"\n")


def ask(gpu: int | None, name: str, call: Callable[[], Any]) -> Any:
    say(gpu, name, "asking", None)
    try:
        value = call()
    except nvml.NVMLError as error:
        say(gpu, name, error.value, str(error))
        return None
    except AttributeError:
        say(gpu, name, nvml.NVML_ERROR_FUNCTION_NOT_FOUND, "nvidia-ml-py is too old")
        return None
    say(gpu, name, "value", value if name != "handle" else None)
    return value


def field(handle: Any, number: int) -> int:
    [answer] = nvml.nvmlDeviceGetFieldValues(handle, [number])
    if answer.nvmlReturn:
        raise nvml.NVMLError(answer.nvmlReturn)
    return int(answer.value.ullVal if answer.valueType in (2, 3, 4) else answer.value.uiVal)


def active_links(handle: Any) -> list[int]:
    links = []
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        try:
            links += [link] if nvml.nvmlDeviceGetNvLinkState(handle, link) else []
        except nvml.NVMLError as error:
            if error.value not in _UNSUPPORTED:
                raise
    return links


def sram_threshold(handle: Any) -> bool:
    status = nvml.c_nvmlEccSramErrorStatus_v1_t()
    status.version = nvml.nvmlEccSramErrorStatus_v1
    nvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def fabric(handle: Any) -> tuple[int, str]:
    info = nvml.c_nvmlGpuFabricInfo_t()
    nvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    return info.state, str(nvml.NVMLError(info.status)) if info.status else ""


def fabric_health(handle: Any) -> int:
    info = nvml.c_nvmlGpuFabricInfo_v2_t()
    info.version = nvml.nvmlGpuFabricInfo_v2
    nvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))
    return int(info.healthMask)


QUERIES: dict[str, Callable[[Any], Any]] = {
    "busid": lambda gpu: nvml.nvmlDeviceGetPciInfo(gpu).busId,
    "model": nvml.nvmlDeviceGetName,
    "serial": nvml.nvmlDeviceGetSerial,
    "uuid": nvml.nvmlDeviceGetUUID,
    "firmware": nvml.nvmlDeviceGetVbiosVersion,
    "memory_mib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total >> 20,
    "partitioned": lambda gpu: bool(nvml.nvmlDeviceGetMigMode(gpu)[0]),
    "recovery": lambda gpu: field(gpu, _RECOVERY_ACTION),
    "remapped": nvml.nvmlDeviceGetRemappedRows,
    "retired_pages": lambda gpu: field(gpu, _RETIRED_SINGLE) + field(gpu, _RETIRED_DOUBLE),
    "retirement_pending": lambda gpu: bool(nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu)),
    "repair_pending": lambda gpu: any(nvml.nvmlDeviceGetRepairStatus(gpu)),
    "unrepairable": lambda gpu: bool(nvml.nvmlDeviceGetUnrepairableMemoryFlag_v1(gpu)),
    "ecc_corrected": lambda gpu: nvml.nvmlDeviceGetTotalEccErrors(gpu, 0, nvml.NVML_VOLATILE_ECC),
    "ecc_uncorrected": lambda gpu: nvml.nvmlDeviceGetTotalEccErrors(gpu, 1, nvml.NVML_VOLATILE_ECC),
    "sram_worn": sram_threshold,
    "slowdowns": nvml.nvmlDeviceGetCurrentClocksThrottleReasons,  # the name that every driver has
    "thermal_ns": lambda gpu: field(gpu, _THERMAL_NS),
    "brake_ns": lambda gpu: field(gpu, _BRAKE_NS),
    "temperature_c": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    "temperature_limit_c": lambda gpu: nvml.nvmlDeviceGetTemperatureThreshold(gpu, 1),
    "memory_temperature_c": lambda gpu: field(gpu, _MEMORY_TEMP) or None,
    "memory_temperature_limit_c": lambda gpu: nvml.nvmlDeviceGetTemperatureThreshold(gpu, 2),
    "busy_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "pcie_width": nvml.nvmlDeviceGetCurrPcieLinkWidth,
    "pcie_max_width": nvml.nvmlDeviceGetMaxPcieLinkWidth,
    "pcie_generation": nvml.nvmlDeviceGetCurrPcieLinkGeneration,
    "pcie_max_generation": nvml.nvmlDeviceGetMaxPcieLinkGeneration,
    "pcie_replays": nvml.nvmlDeviceGetPcieReplayCounter,
    "fabric": fabric,
    "fabric_health": fabric_health,
}


def read_gpu(index: int) -> None:
    handle = ask(index, "handle", lambda: nvml.nvmlDeviceGetHandleByIndex(index))
    if handle is None:
        return
    for name, query in QUERIES.items():
        ask(index, name, lambda query=query: query(handle))  # type: ignore[misc]
    links = ask(index, "links", lambda: active_links(handle)) or ()
    for name, kinds in (("nvlink_replays", [0]), ("nvlink_recoveries", [1]), ("nvlink_crc", [2, 3])):
        pairs = [(link, kind) for link in links for kind in kinds]
        counts = (nvml.nvmlDeviceGetNvLinkErrorCounter(handle, *pair) for pair in pairs)
        ask(index, name, lambda counts=counts: sum(counts))  # type: ignore[misc]


def main() -> None:
    signal.alarm(int(float(sys.argv[1])) + 5)  # in case the parent has died
    if not ask(None, "start", lambda: nvml.nvmlInit() or True):
        return
    ask(None, "driver", nvml.nvmlSystemGetDriverVersion)
    count = ask(None, "count", nvml.nvmlDeviceGetCount) or 0
    threads = [threading.Thread(target=read_gpu, args=(index,)) for index in range(count)]
    for thread in threads:  # so that one stuck GPU does not hide the others
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main()
