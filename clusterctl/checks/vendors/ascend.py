"""Ascend NPUs. A live host and a saved file both give a transcript of npu-smi and hccn_tool."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from clusterctl.checks.gpu import Accelerators, GpuState, Trouble, counts
from clusterctl.checks.host import Counters, LocalHost, NoAnswer
from clusterctl.checks.ports import RdmaPort
from clusterctl.model.hosts import natural_order
from clusterctl.topology.sysfs import read, trained_link

_LEVELS = ("ok", "warning", "alarm", "critical", "unknown")
# A chip takes two lines: its NPU, model, health and heat, and then its number, bus id and memory.
_ROW = re.compile(
    rf"(?im)^[ \t]*\|[ \t]*(\d{{1,5}})[ \t|]+([^|\s]+(?: [^|\s]+)?)[ \t]*\|"
    rf"[ \t]*({'|'.join(_LEVELS)})[ \t]*\|"
    r"(?:[ \t]*[^|\s]+[ \t]+(\d{1,3}))?.*(?:\s{1,99}\|([ \t\d]*\|[ \t|]*(?:[\da-f]{4}:|NA\b).*))?"
)
_BUSID = re.compile(r"[\da-f]{4}:[\da-f]{2}:[\da-f]{2}\.\d")
_COMMAND = re.compile(
    r"(?im)^.{0,200}?\b(?:npu-smi[ \t]+info|hccn_tool)\b(.*)|^[ \t]*NPU ID[ \t]*:(?= *(\d+))"
)
_FIELD = re.compile(r"(?m)^[ \t]*(?:\[dev\w{1,4} \d+\])?([A-Za-z][\w ()-]{0,60}):[ \t]*(\S.*)")
_LINK_RECORD = re.compile(
    r"(?im)(?:\[dev\w{1,4} (\d+)\][ \t]*)(\w{3} \w{3} [ \d:]{14,17})[ \t]+LINK (UP|DOWN)"
)
_ON_THE_BUS = re.compile(r"(?im)^[ \t]*(\S+) Processing accelerators.{0,60}Huawei")
_VERSION = re.compile(r"(?i)\| npu-smi \S+[ \t]+Version: (\S+)")
_FAILURE = re.compile(r"(?i)dcmi mod(?:ule|el) initiali[sz]ed? failed.*")
_LOOP = re.compile(r"(?i)\bfor \w+ in (?:\{|(?:\$\(|`)seq )(\d{1,3})(?:\.\.| )(\d{1,3})")
_ANSWER = re.compile(r"(?im)^[ \t]*(link status|net health status|health status)[ \t]*:")
_MODEL = "Ascend"


class _Chip(NamedTuple):
    npu: str
    number: str
    busid: str  # some models give none
    state: GpuState


def collect(host: LocalHost, cards: Sequence[Path]) -> Accelerators:
    driver = re.search(r"(?m)^Version=(\S+)", read(host.root / "usr/local/Ascend/driver/version.info"))
    version = driver[1] if driver else ""
    try:
        text = _transcript(host, [["npu-smi", "info"]])
        chips = list(_chips(text))
        asked = [["-i", npu, "-t", what] for npu in {each.npu for each in chips} for what in ("ecc", "board")]
        asked += [
            ["-i", each.npu, "-c", each.number, "-t", "health"] for each in chips if each.state.alarm != "ok"
        ]
        text += _transcript(host, [["npu-smi", "info", *each] for each in asked])
    except NoAnswer as late:
        return Accelerators("ascend", (), version, ("no-answer", str(late)), len(cards))
    found = parse(text) or Accelerators("ascend", ())
    if not found.gpus:
        why = " ".join(text.split()[2:])[:200]
        return Accelerators(
            "ascend", (), version, found.trouble or ("unread", f"npu-smi lists no NPU: {why}")
        )
    names = {each.busid: each.state.device for each in reversed(chips)}
    links = {names.get(card.name): trained_link(card) for card in cards}
    gpus = [replace(gpu, counters=host.counters(gpu.device, gpu.counters.now)) for gpu in found.gpus]
    for at, gpu in enumerate(gpus):
        if link := links.get(gpu.device):
            gpus[at] = replace(gpu, pcie_width=link.width, pcie_max_width=link.max_width)
    # In a container, which sees no kernel threads, npu-smi lists only the cards that were passed in.
    kind: Trouble = "lost" if read(host.root / "proc/2/comm") == "kthreadd" else "withheld"
    absent = [card.name for card in cards if card.name not in names and "" not in names]
    gpus += [GpuState(name, (kind, "it is on the PCI bus, but npu-smi lacks it")) for name in absent]
    return Accelerators("ascend", tuple(gpus), version or found.driver, attached=len(cards))


def collect_ports(host: LocalHost) -> list[RdmaPort]:
    numbers = [each.name.removeprefix("davinci") for each in host.root.glob("dev/davinci[0-9]*")]
    if not numbers or not host.find("hccn_tool"):  # cards for inference have neither ports nor the tool
        return []
    queries = ("-link", "-link_stat", "-net_health", "-optical", "-stat")
    asked = [["hccn_tool", "-i", each, query, "-g"] for each in sorted(numbers, key=int) for query in queries]
    return list(parse_ports(_transcript(host, asked)))


def _transcript(host: LocalHost, commands: Sequence[list[str]]) -> str:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        return "".join(f"{' '.join(done.args)}\n{done.stdout}\n" for done in pool.map(host.run, commands))


def _name(npu: str, chip: str | None) -> str:
    return f"NPU{npu}" + (f".{chip}" if chip and chip != "0" else "")


def _outputs(text: str) -> dict[str, str]:
    """What was printed of each NPU. The command line, or the output's first line, says which it is."""
    starts = list(_COMMAND.finditer(text))
    bodies: dict[str, list[str]] = defaultdict(list)
    parts = list(_unnumbered("", text[: starts[0].start() if starts else None]))
    name = "NPU"
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
        flags = dict(re.findall(r"(?i)-([ic]) ?(\d{1,5})", (start[1] or "").lower()))
        if start[2] is None:
            name = _name(flags.get("i", ""), flags.get("c"))
        elif name.partition(".")[0] != f"NPU{start[2]}":
            name = f"NPU{start[2]}"
        body = text[start.end() : end]
        parts += [(name, body)] if flags.get("i") or start[2] else _unnumbered(start[0], body)
    for name, body in parts:
        bodies[name].append(body)
    return {name: "\n".join(own) for name, own in bodies.items()}


def _unnumbered(command: str, body: str) -> Iterator[tuple[str, str]]:
    """A shell loop asks each NPU in turn, and the answers do not say whose they are."""
    answers = list(_ANSWER.finditer(body))
    cuts = [0, *[each.start() for each in answers if each[1] == answers[0][1]][1:], len(body)]
    loop = _LOOP.search(command)
    numbers = range(int(loop[1]), int(loop[2]) + 1) if loop else range(0)
    for at, (start, end) in enumerate(itertools.pairwise(cuts)):
        unnamed = f"unnamed NPU {at + 1}" if cuts[2:] else "NPU"
        yield f"NPU{numbers[at]}" if len(numbers) == len(cuts) - 1 else unnamed, body[start:end]


def _fields(body: str) -> dict[str, list[str]]:
    fields = defaultdict(list)
    for name, value in _FIELD.findall(body):
        if value.strip().upper() != "NA":
            fields[name.strip().lower()].append(value.strip())
    return fields


def _total(fields: dict[str, list[str]], ending: str) -> int | None:
    values = [each for name in fields if name.endswith(ending) for each in fields[name]]
    numbers = [int(each) for each in values if re.fullmatch("[0-9]{1,20}", each)]
    return sum(numbers) if numbers else None


def _chips(text: str) -> Iterator[_Chip]:
    for npu, model, level, heat, second in _ROW.findall(text):
        number = re.match(r"[ \t]*(\d*)", second)
        chip, busid = (number and number[1]) or "0", _BUSID.search(second.lower())
        sizes = [int(each) for each in re.findall(r"/[ \t]*(\d{1,9})", second)]
        state = GpuState(
            _name(npu, chip),
            model=model,
            memory_mib=sizes[-1] if sizes else None,
            alarm=level.lower(),
            temperature_c=int(heat) if heat else None,
        )
        yield _Chip(npu, chip, busid[0] if busid else "", state)


def parse(text: str) -> Accelerators | None:
    # Two tables may be of two hosts, which nothing in them tells. So the worse state counts.
    chips = sorted(_chips(text), key=lambda each: _LEVELS.index(each.state.alarm or "ok"))
    gpus = {each.state.device: each.state for each in chips}
    for name, body in _outputs(text).items():
        known = gpus.get(name, GpuState(name))
        gpu = _with_details(known, body)
        if gpu.alarm or gpu.trouble or gpu.ecc_uncorrected is not None:
            gpus[name] = gpu
    failure, version = _FAILURE.search(text), _VERSION.search(text)
    if not gpus and not failure:
        return None
    kind: Trouble = "withheld" if failure and "device is used" in failure[0].lower() else "no-driver"
    return Accelerators(
        "ascend",
        tuple(gpus[name] for name in sorted(gpus, key=natural_order)),
        version[1] if version else "",
        (kind, f"npu-smi says: {failure[0].strip()}") if failure and not gpus else None,
        len(set(_ON_THE_BUS.findall(text))) or None,
    )


def _with_details(gpu: GpuState, body: str) -> GpuState:
    fields = _fields(body)
    levels = [each.lower() for each in (gpu.alarm or "", *fields["health status"], *fields["health"])]
    codes = " ".join(fields["error code"][-1:]) if "error information" in body.lower() else ""
    pending = _total(fields, "double bit next-isolated pages count")
    return replace(
        gpu,
        trouble=("lost", "npu-smi says: Invalid card id") if "invalid card id" in body.lower() else None,
        serial="".join(fields["serial number"][-1:]),
        firmware="".join(fields["firmware version"][-1:]),
        alarm=max((each for each in levels if each in _LEVELS), key=_LEVELS.index, default=None),
        alarm_detail=": ".join(filter(None, (codes, *fields["error information"][-1:]))),
        remap_pending=None if pending is None else pending > 0,
        retired_pages=_total(fields, "double bit isolated pages count"),
        ecc_uncorrected=_total(fields, "double bit error count"),
        counters=Counters(counts(ecc_corrected=_total(fields, "single bit error count"))),
    )


def parse_ports(text: str) -> Iterator[RdmaPort]:
    records: dict[str, list[tuple[datetime, str]]] = defaultdict(list)
    for npu, when, state in _LINK_RECORD.findall(text):
        if at := _time(when):
            records[f"NPU{npu}"].append((at, state.upper()))
    bodies = _outputs(text)
    for name in dict.fromkeys((*bodies, *records)):
        fields, history = _fields(bodies.get(name, "")), list(dict.fromkeys(records[name]))
        newest = max(history, key=lambda record: record[0], default=None)  # of a tie, the first printed
        state = "".join(fields["link status"][-1:]).upper() or (newest[1] if newest else "")
        now = _time("".join(fields["current time"][-1:])) or (newest[0] if newest else datetime.min)
        if state in ("UP", "DOWN"):
            yield RdmaPort(
                name,
                1,
                state == "UP",
                state,
                model=_MODEL,
                card=name,
                needed="it was up before" if any(each == "UP" for _, each in history) else "",
                counters=Counters(counts(port_rcv_errors=_total(fields, "roce_rx_err_pkt_num"))),
                flaps_in_a_day=sum(each == "DOWN" and now - at < timedelta(days=1) for at, each in history),
                complaint=_complaint(fields),
            )


def _time(text: str) -> datetime | None:
    with contextlib.suppress(ValueError):
        return datetime.strptime(text.strip(), "%a %b %d %H:%M:%S %Y")
    return None


def _complaint(fields: dict[str, list[str]]) -> str:
    powers = [each for name in fields if re.fullmatch(r"rx power\d?", name) for each in fields[name]]
    received, least = (
        [float(match[0]) for each in values if (match := re.match(r"[0-9]+\.[0-9]+", each))]
        for values in (powers, fields["rxpower low thres"])
    )
    if received and least and 0 < min(received) < least[0]:  # a lane that is not used reads 0
        return f"it receives {min(received):g} mW of light, and needs {least[0]:g} mW"
    network = "".join(fields["net health status"][-1:])
    return "" if network.lower() in ("", "success", "init") else f"its network test says: {network}"
