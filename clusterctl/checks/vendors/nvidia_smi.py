"""The saved output of `nvidia-smi -q`, as text or as XML.

Both become a flat list of names and values, in which a value is found by the heading that it follows.
So a paste that has lost its indentation, or its end, still reads.
"""

import re
from collections.abc import Iterable, Iterator

from clusterctl.checks.gpu import Accelerators, GpuState, Trouble, counts, require_one_host
from clusterctl.checks.host import Counters
from clusterctl.topology.element import normal_busid

_BUS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_GPU = re.compile(rf"""(?im)^[ \t]*GPU ({_BUS})[ \t]*$|<gpu id=["']([\w:.]{{1,40}})["']>""")
_TAG = re.compile(r"<(\w+)>([^<]*)")
_PREFIX = re.compile(r"^clocks_(?:event|throttle)_reason_")
_NO_HANDLE = re.compile(
    rf"(?i)Unable to determine the device handle for GPU ?(?:(\d{{1,3}}): )?({_BUS})?:? *(.*)"
)
_FAILURE = re.compile(
    r"(?i)Failed to initialize NVML: .*|NVIDIA-SMI has failed because [^.\n]*|No devices were found"
)
_NOT_ALLOWED = re.compile(r"(?i)permission|blocked|unknown error")  # as in a container that has lost its GPUs
# Where a paste may begin that lacks the GPU's own line, as after grep.
_PART = re.compile(
    r"(?im)^[ \t]*(GPU Reset Status|Clocks \w+ Reasons|ECC Errors|Retired Pages|Remapped Rows|Fabric"
    r"|GPU Recovery Action|HW Slowdown|Remapping Failure Occurred)[ \t]*(?::|$)"
)
_DRIVER = re.compile(r"(?i)(?:Driver Version[ \t]*:[ \t]*|<driver_version>)(\d[\d.]*)")
_ATTACHED = re.compile(r"(?i)(?:Attached GPUs[ \t]*:[ \t]*|<attached_gpus>)(\d{1,4})")
_SLOWDOWNS = {
    "hw_slowdown": "hardware",
    "hw_thermal_slowdown": "hardware thermal",
    "hw_power_brake_slowdown": "power brake",
    "sw_thermal_slowdown": "software thermal",
}
_MOST_VALUES = 2000
_MOST_UNNAMED = 1024
_NO_VALUE = ("", "n/a", "[n/a]", "not supported", "requested functionality has been deprecated")


class _Values(list[tuple[str, str]]):
    def under(self, *headings: str, until: str = "", most: int = 12) -> "_Values":
        start = next((at + 1 for at, (name, _) in enumerate(self) if name in headings), len(self))
        part = self[start : start + most]
        return _Values(part[: next((at for at, (name, _) in enumerate(part) if name == until), most)])

    def text(self, *names: str) -> str:
        value = next((value for name, value in self if name in names), "")
        return "" if value.lower() in _NO_VALUE else value

    def number(self, *names: str) -> float | None:
        return _number(self.text(*names))

    def total(self, pattern: str) -> float | None:
        numbers = [_number(value) for name, value in self if re.fullmatch(pattern, name)]
        return sum(filter(None, numbers)) if any(each is not None for each in numbers) else None

    def flag(self, *names: str) -> bool | None:
        words = {value.lower() for name, value in self if name in names}
        return True if words & {"yes", "active", "true"} else False if words & {"no", "not active"} else None


def _number(text: str) -> float | None:
    return float(match[0]) if (match := re.match(r"-?[0-9]{1,20}", text)) else None


def parse(text: str) -> Accelerators | None:
    starts = list(_GPU.finditer(text))
    parts: dict[str, _Values] = {}
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
        body = text[start.end() : end]
        pairs = _TAG.findall(body.partition("</gpu>")[0]) if start[2] else _lines(body)
        busid = normal_busid(start[1] or start[2])
        named = _values(pairs)
        earlier = parts.get(busid, _Values())
        require_one_host(busid, *(each.text("gpu_uuid", "uuid") for each in (earlier, named)))
        # Parts that `nvidia-smi -q -d` printed one by one add up.
        parts[busid] = named if named.text("product_name") else _Values(named + earlier[:_MOST_VALUES])
    gpus = {busid: _gpu(busid, values) for busid, values in parts.items()}
    if not _ATTACHED.search(text):
        gpus = {gpu.device: gpu for gpu in _unnamed(text[: starts[0].start() if starts else None])} | gpus
    for index, busid, why in _NO_HANDLE.findall(text):
        device = normal_busid(busid) or f"GPU{index}"
        gpus[device] = GpuState(device, ("lost", f"nvidia-smi cannot reach it: {why.strip()}"))
    failure, driver, attached = (each.search(text) for each in (_FAILURE, _DRIVER, _ATTACHED))
    if not (gpus or failure or attached):
        return None
    kind: Trouble = "unread" if failure and _NOT_ALLOWED.search(failure[0]) else "no-driver"
    return Accelerators(
        "nvidia",
        tuple(gpus.values()),
        driver[1] if driver else "",
        (kind, failure[0].strip()) if failure and not gpus else None,
        int(attached[1]) if attached else None,
        picked="</nvidia_smi_log>" in text,
    )


def _unnamed(text: str) -> Iterator[GpuState]:
    """Each time the first heading comes again, another GPU begins."""
    found = list(_PART.finditer(text))
    starts = [each.start() for each in found if each[1] == found[0][1]][:_MOST_UNNAMED]
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], len(text)], strict=False), 1):
        gpu = _gpu(f"unnamed GPU {number}", _values(_lines(text[start:end])))
        if gpu != _gpu(gpu.device, _Values()):
            yield gpu


def _values(pairs: Iterable[tuple[str, str]]) -> _Values:
    return _Values((_name(name), value.strip()) for name, value in pairs)


def _lines(body: str) -> Iterator[tuple[str, str]]:
    for name, _, value in (line.partition(":") for line in body.splitlines() if line.strip()):
        yield name, value


def _name(text: str) -> str:
    return _PREFIX.sub("", "_".join(re.findall(r"[a-z0-9]+", text.lower())))


def _gpu(busid: str, values: _Values) -> GpuState:
    generation, width = values.under("pcie_generation", "pcie_gen"), values.under("link_width", "link_widths")
    remapped = values.under("remapped_rows", until="temperature")
    retired = values.under("retired_pages", until="remapped_rows", most=200)  # XML lists each page
    pending = [
        remapped.flag("pending", "remapped_row_pending"),
        retired.flag("pending", "pending_page_blacklist", "pending_blacklist", "pending_retirement"),
        values.flag("channel_repair_pending", "tpc_repair_pending") or None,
    ]
    flags = {word: values.flag(name) for name, word in _SLOWDOWNS.items()}
    corrected, uncorrected = _ecc(values.under("volatile", until="aggregate", most=24))
    return GpuState(
        busid,
        _trouble(values),
        model=values.text("product_name"),
        serial=values.text("serial_number", "serial"),
        firmware=values.text("vbios_version"),
        recovery=_recovery(values),
        remap_pending=None if pending == [None] * 3 else any(pending),
        remap_failed=values.flag("remapping_failure_occurred", "remapped_row_failure", "unrepairable_memory"),
        remapped_rows=remapped.number("uncorrectable_error", "remapped_row_unc"),
        retired_pages=retired.total("(single|double)_bit_ecc|retired_count"),
        sram_worn=values.flag("sram_threshold_exceeded"),
        ecc_uncorrected=uncorrected,
        slowdowns=None if set(flags.values()) == {None} else tuple(word for word in flags if flags[word]),
        temperature_c=values.number("gpu_current_temp", "gpu_temp"),
        temperature_limit_c=values.number("gpu_slowdown_temp", "gpu_temp_slow_threshold"),
        temperature_margin_c=values.number("gpu_t_limit_temp", "gpu_current_t_limit_temp", "gpu_temp_tlimit"),
        memory_temperature_c=values.number("memory_current_temp", "memory_temp"),
        memory_temperature_limit_c=values.number("memory_max_operating_temp", "gpu_temp_max_mem_threshold"),
        busy_percent=values.under("utilization").number("gpu", "gpu_util"),
        pcie_width=width.number("current", "current_link_width"),
        pcie_max_width=width.number("max", "max_link_width"),
        pcie_generation=generation.number("current", "current_link_gen"),
        pcie_max_generation=generation.number("max", "max_link_gen"),
        fabric=_fabric(values.under("fabric", until="processes")),
        counters=Counters(counts(ecc_corrected=corrected)),
    )


def _ecc(volatile: _Values) -> tuple[float | None, float | None]:
    """Before Turing, the counts are headed Single Bit and Double Bit."""
    if double := volatile.under("double_bit"):
        return volatile.under("single_bit").number("total"), double.number("total")
    return volatile.total("[sd]ram_correctable"), volatile.total("[sd]ram_uncorrectable.*")


def _trouble(values: _Values) -> tuple[Trouble, str] | None:
    words = [value.lower().strip("[]") for _, value in values]
    if "gpu is lost" in words:
        return "lost", "nvidia-smi says: GPU is lost"
    if "gpu requires reset" in words:
        return "needs-reset", "nvidia-smi says: GPU requires reset"
    if (errors := words.count("unknown error") + words.count("err!")) > 2:  # one may be only the fan
        return "needs-reset", f"nvidia-smi gives an error for {errors} of its values"
    return None


def _recovery(values: _Values) -> str | None:
    if values.flag("drain_and_reset_recommended"):
        return "Drain and Reset"
    required = values.flag("reset_required")
    older = None if required is None else "Reset" if required else "None"
    action = values.text("gpu_recovery_action")
    return action if re.search("(?i)none|reset|reboot|drain|recover", action) else older


def _fabric(fabric: _Values) -> str | None:
    state, status, summary = (fabric.text(name) for name in ("state", "status", "summary"))
    if state.lower() in ("not started", "in progress"):
        return f"its fabric state is {state}"
    if state.lower() != "completed":
        return None
    if status and "success" not in status.lower():
        return f"its fabric status is: {status}"
    if fabric.text("bandwidth").lower() == "degraded":
        return "its fabric bandwidth is degraded"
    if fabric.flag("route_unhealthy"):
        return "a route of its fabric is unhealthy"
    return "" if summary.lower() in ("", "healthy") else f"its fabric health is {summary}"
