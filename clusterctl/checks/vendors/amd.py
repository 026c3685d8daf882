"""AMD and Hygon GPUs: sysfs, and the JSON of amd-smi and rocm-smi."""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clusterctl.checks.gpu import Accelerators, GpuState, Trouble, counts, require_one_host
from clusterctl.checks.host import Counters, LocalHost, NoAnswer, Unreadable
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Accelerator
from clusterctl.topology.element import normal_busid
from clusterctl.topology.sysfs import leading_number, read, trained_link

_JSON = re.compile(r'(?m)^[ \t]*(\{\s{0,99}"|\[\s{0,99}\{)')
_ABOUT_GPUS = re.compile(r'(?i)"(?:gpu|card\d+)"\s{0,9}:')
_NO_DRIVER = re.compile(r"(?i)Driver not (?:initialized|loaded) \(amdgpu not found in modules\)")
_NOT_GIVEN = (float(0xFFFF_FFFF), float(0xFFFF_FFFF_FFFF_FFFF))  # all bits set; 0xFFFF in a short field
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}  # by GT/s
# Each value's names in sysfs (ours), in amd-smi's releases and in rocm-smi, in lower case.
_NAMES = {
    "busid": ("bdf", "bus.bdf", "pci bus"),
    "model": ("asic.market_name", "card series", "device name", "board.product_name"),
    "serial": ("board.product_serial", "serial number", "asic.asic_serial", "unique id"),
    "firmware": ("vbios.part_number", "ifwi.part_number", "vbios.version", "vbios version"),
    "driver": ("driver.version", "driver.driver_version"),
    "memory_mib": ("vram.size", "mem_usage.total_vram"),
    "ecc_uncorrected": (
        *("ecc.total_uncorrectable_count", "ecc.total_uncorrectable", "ecc.uncorrectable"),
        *("ecc.uncorrectable_count", "double_bit_ecc"),
    ),
    "ecc_corrected": ("ecc.total_correctable_count", "ecc.total_correctable", "ecc.correctable"),
    "ecc_deferred": ("ecc.total_deferred_count",),
    "temperature_c": (
        *("temperature.hotspot", "hotspot_temperature", "temperature (sensor junction) (c)"),
        *("temperature_hotspot (c)", "temperature.edge", "temperature (sensor edge) (c)"),
    ),
    "temperature_limit_c": ("limit.slowdown_hotspot_temperature",),
    "memory_temperature_c": (
        *("temperature.mem", "memory_temperature", "temperature (sensor memory) (c)"),
        *("temperature (sensor mem) (c)", "temperature_mem (c)"),
    ),
    "memory_temperature_limit_c": ("limit.slowdown_vram_temperature",),
    "busy_percent": ("usage.gfx_activity", "gpu use (%)", "dcu use (%)"),
    "pcie_width": ("pcie.width", "pcie.current_lanes", "pcie_link_width (lanes)"),
    "pcie_max_width": ("bus.max_pcie_width",),
    "pcie_speed": ("pcie.speed",),
    "pcie_max_speed": ("bus.max_pcie_speed",),
    "pcie_replays": ("pcie.replay_count", "pcie replay count", "pcie_replay_count_acc (count)"),
    "pcie_recoveries": ("pcie.l0_to_recovery_count", "pcie_l0_to_recov_count_acc (count)"),
    "pcie_naks": ("pcie.nak_received_count", "pcie_nak_rcvd_count_acc (count)"),
    "xgmi": ("xgmi_err", "xgmi_error", "xgmi error count"),
}
_COUNTERS = ("ecc_corrected", "ecc_deferred", "pcie_replays", "pcie_recoveries", "pcie_naks")
_PLAIN = ("memory_mib", "busy_percent", "pcie_max_width")
_HEAT = ("temperature_c", "temperature_limit_c", "memory_temperature_c", "memory_temperature_limit_c")

Flat = dict[str, Any]  # one GPU's values, by their dotted paths


def collect(host: LocalHost, vendor: Accelerator, cards: Sequence[Path]) -> Accelerators:
    trouble: tuple[Trouble, str] | None = None
    tool: dict[str, Flat] = {}
    try:
        if vendor == "amd" and host.find("amd-smi"):  # it adds the PCIe counters that sysfs lacks
            text = "\n".join(host.run(["amd-smi", what, "--json"]).stdout for what in ("list", "metric"))
            tool = {normal_busid(_text(each, "busid")): each for each in _documents(text)[0].values()}
    except NoAnswer as late:
        trouble = "no-answer", str(late)
    except (Unreadable, InputError) as error:
        trouble = "unread", f"amd-smi: {error}"
    gpus = []
    for card in cards:
        if not (card / "driver").exists():
            gpus.append(GpuState(card.name, ("no-driver", "no driver has taken it")))
            continue
        gpu = _gpu(card.name, tool.get(card.name, {}) | dict(_sysfs(card)))
        gpus.append(replace(gpu, counters=host.counters(card.name, gpu.counters.now)))
    driver = read(host.root / "sys/module" / ("hydcu" if vendor == "hygon" else "amdgpu") / "version")
    return Accelerators(vendor, tuple(gpus), driver, trouble)


def _sysfs(card: Path) -> Iterator[tuple[str, Any]]:
    """Under amd-smi's names. What a card does not have is left out."""
    files = {"product_name": "asic.market_name", "serial_number": "board.product_serial"}
    files |= {"unique_id": "unique id", "vbios_version": "vbios.part_number"}
    files |= {"gpu_busy_percent": "usage.gfx_activity", "pcie_replay_count": "pcie.replay_count"}
    yield from ((name, text) for file, name in files.items() if (text := read(card / file)))
    if total := leading_number(read(card / "mem_info_vram_total")[:-3]):
        yield "vram.size", round(total * 1000 / (1 << 20))
    for block in card.glob("ras/*_err_count"):
        for kind, count in re.findall(r"(?m)^(ue|ce|de): (\d+)", read(block)):
            name = {"ue": "uncorrectable", "ce": "correctable", "de": "deferred"}[kind]
            yield f"ecc_blocks.{block.name.removesuffix('_err_count')}.{name}_count", int(count)
    if (pages := card / "ras/gpu_vram_bad_pages").exists():
        flags = re.findall(r"(?m): ([RPF])$", read(pages))
        for flag, name in (("R", "retired"), ("P", "pending"), ("F", "un_res")):
            yield name, [flag] * flags.count(flag)
    for label in card.glob("hwmon/hwmon*/temp*_label"):
        sensor = {"junction": "hotspot"}.get(read(label), read(label))
        limit = f"limit.slowdown_{'vram' if sensor == 'mem' else sensor}_temperature"
        for suffix, name in (("input", f"temperature.{sensor}"), ("crit", limit)):
            if value := leading_number(read(label.with_name(label.name.replace("label", suffix)))):
                yield name, value / 1000
    # The card's own switch lies between the GPU and the slot, and its upper port has the real link.
    upper = card.parent.parent
    if link := trained_link(upper if read(upper / "vendor") == "0x1002" else card):
        yield from {"pcie.width": link.width, "bus.max_pcie_width": link.max_width}.items()
        yield from {"pcie.speed": link.speed, "bus.max_pcie_speed": link.max_speed}.items()


def parse(text: str) -> Accelerators | None:
    """One or more documents, such as those of `amd-smi static` and `amd-smi metric`."""
    cards, driver = _documents(text) if _ABOUT_GPUS.search(text) else ({}, "")
    if not cards and (failure := _NO_DRIVER.search(text)):
        return Accelerators("amd", (), trouble=("no-driver", failure[0]))
    gpus = [_gpu(normal_busid(_text(flat, "busid")) or name, flat) for name, flat in cards.items()]
    driver = driver or next((_text(flat, "driver") for flat in cards.values()), "")
    hygon = any(
        re.search("(?i)hygon|haiguang|c-3000", str(flat.get("card vendor"))) for flat in cards.values()
    )
    return Accelerators("hygon" if hygon else "amd", tuple(gpus), driver) if gpus else None


def _documents(text: str) -> tuple[dict[str, Flat], str]:
    cards: dict[str, Flat] = defaultdict(dict)
    driver, end = "", 0
    while start := _JSON.search(text, end):
        try:
            document, end = json.JSONDecoder().raw_decode(text, start.start(1))
            if isinstance(document, dict):
                document = {key.lower(): value for key, value in document.items()}
                document = document.get("gpu_data", [document] if "gpu" in document else document)
            if isinstance(document, list):
                gpus = [dict(_flatten(each)) for each in document if isinstance(each, dict)]
                document = {f"GPU{_number(each['gpu']) or 0:.0f}": each for each in gpus if "gpu" in each}
            for name, value in document.items() if isinstance(document, dict) else ():
                if re.fullmatch(r"(card|GPU)\d+", name) and isinstance(value, dict):
                    flat = dict(_flatten(value))
                    require_one_host(name, _text(cards[name], "serial"), _text(flat, "serial"))
                    cards[name] |= flat
                elif name == "system" and isinstance(value, dict):
                    driver = str(dict(_flatten(value)).get("driver version", ""))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the JSON is cut off or damaged: {error}") from None
    return cards, driver


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and "value" not in value:
            yield from _flatten(value, f"{prefix}{key.lower()}.")
        else:
            yield prefix + key.lower(), value["value"] if isinstance(value, dict) else value


def _text(flat: Flat, name: str) -> str:
    texts = (str(flat[each]).strip() for each in _NAMES[name] if flat.get(each) is not None)
    return next((text for text in texts if text.upper() not in ("", "N/A")), "")


def _number(value: object) -> float | None:
    with contextlib.suppress(ValueError):
        number = float(re.sub(r"^x|\s.*|[^0-9]+$", "", str(value)))
        return number if math.isfinite(number) and number not in _NOT_GIVEN else None
    return None


def _errors(flat: Flat, name: str, kind: str) -> float | None:
    """The total, or the sum over the card's blocks."""
    blocks = [_number(flat[key]) for key in flat if re.fullmatch(rf"ecc_blocks?\.\w+\.{kind}(_count)?", key)]
    known = [each for each in blocks if each is not None]
    sums = [each for each in (_number(_text(flat, name)), sum(known) if known else None) if each is not None]
    return max(sums, default=None)


def _pages(flat: Flat, name: str) -> int | None:
    pages = flat.get(name)
    return len(pages) if isinstance(pages, list) else 0 if "no bad" in str(pages).lower() else None


def _gpu(device: str, flat: Flat) -> GpuState:
    number: dict[str, Any] = {name: _number(_text(flat, name)) for name in _NAMES}
    for name, kind in (("corrected", "correctable"), ("uncorrected", "uncorrectable"), ("deferred",) * 2):
        number[f"ecc_{name}"] = _errors(flat, f"ecc_{name}", kind)
    stacks = [_number(flat[key]) or 0 for key in flat if key.startswith("temperature (sensor hbm")]
    number["memory_temperature_c"] = max([number["memory_temperature_c"] or 0, *stacks]) or None
    for name in (name for name in (*_HEAT, "pcie_width", "busy_percent") if number[name] == 0xFFFF):
        number[name] = None
    # An idle card lowers its link to 2.5 GT/s, and may narrow it too.
    level = re.search(r"(?<!2\.5GT/s )x(\d\d?)\b", str(flat.get("pcie clock level", "")))
    pending, xgmi = _pages(flat, "pending"), _text(flat, "xgmi").lower()
    return GpuState(
        device,
        model=_text(flat, "model"),
        serial=_text(flat, "serial"),
        firmware=_text(flat, "firmware"),
        remap_pending=None if pending is None else pending > 0,
        remap_failed=bool(_pages(flat, "un_res")),
        ecc_uncorrected=number["ecc_uncorrected"],
        pcie_width=number["pcie_width"] or (int(level[1]) if level else None),
        pcie_generation=_GENERATIONS.get(number["pcie_speed"]),
        pcie_max_generation=_GENERATIONS.get(number["pcie_max_speed"]),
        xgmi_error=not re.search(r"^0$|no.errors", xgmi) if xgmi else None,
        counters=Counters(counts(**{name: number[name] for name in (*_COUNTERS, "ecc_uncorrected")})),
        **{name: number[name] for name in (*_PLAIN, *_HEAT)},
    )
