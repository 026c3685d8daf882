"""The kernel log, folded line by line into a few events, so that its size does not matter."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from clusterctl.checks import kernel_lines as table
from clusterctl.checks.host import LocalHost, Unreadable
from clusterctl.checks.kernel_lines import BUS, FAMILIES, Meaning
from clusterctl.topology.element import normal_busid

MAX_EVENTS = 4096  # kinds of event, each on one device

_XID = re.compile(rf"\b(s?)xid \((?:pci:)?({BUS})[^)]{{0,40}}\): ?(\d{{1,6}})\b(.*)")
_OFF_THE_BUS = re.compile(rf"nvrm: (?:gpu (?:at )?(?:pci:)?({BUS}).{{0,9}} has )?fallen off the bus")
_BUS = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NAMED_GPU = re.compile(rf"nvrm: the nvidia gpu ({BUS})")
_BOOT = re.compile(r"(?:\]|kernel:|;|[+-]\d\d:?\d\d) ?linux version \d|^-- (?:boot [0-9a-f]+|reboot) --")
_AMD_RESET = re.compile(
    rf"(?:({BUS}): .{{0,40}})?(?:gpu reset(?:\(\d+\))? succeeded|recovered through reset)"
)
_SINCE_BOOT = re.compile(r"\[ *(\d{1,10}\.\d+)\]")
_WORDS = (
    "xid (",
    "linux version",
    "-- boot",
    "-- reboot",
    *(word for each in FAMILIES for word in each.words),
)
_OF_INTEREST = re.compile("|".join(map(re.escape, _WORDS)))
# How dmesg, in its formats, and /dev/kmsg begin a line.
_STAMP = re.compile(
    r"\s*(?:<\d+>)?(?:\[ *\+?\d+\.\d{6}[\] ]|\[\S{1,4} +\S{2,5} +\d+ [\d:]{8} \d{4}\]|kern *:"
    r"|\[\w{3} ?\d+ \d\d:\d\d\]|kernel: |\d+,\d+,\d+,[-c+]|[\d-]{10}t[\d:]{8},\d{6}[+-]|linux version \d)"
)
_JOURNAL_JSON = '"_transport":"kernel"'


@dataclass(frozen=True, slots=True)
class KernelEvent:
    check: str
    device: str | None
    code: int | None  # of an Xid or an SXid
    meaning: Meaning
    count: int = 1
    age_s: float | None = None  # of the last one; only a live host tells
    ended_by: str = ""  # a later reboot or reset
    boots: int = 1  # in how many it came


@dataclass(frozen=True, slots=True)
class KernelLog:
    events: tuple[KernelEvent, ...]  # in the order of their first lines
    overflow: bool = False


class KernelLogReader:
    def __init__(self, uptime_s: float | None = None) -> None:
        self.recognised = False
        self._uptime_s = uptime_s
        self._events: dict[tuple[object, ...], KernelEvent] = {}
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._last_lines: dict[tuple[object, ...], str] = {}
        self._previous = ""
        self._named_gpu: str | None = None
        self._older = False  # the log runs backwards, and has passed the last boot
        self._overflow = False

    def feed(self, line: str) -> bool:
        """Returns whether it is plainly a line of the kernel's."""
        line = line[:2000].lower()
        stamped = bool(_STAMP.match(line)) or " kernel: " in line or "nvrm: " in line or _JOURNAL_JSON in line
        self.recognised |= stamped
        if _OF_INTEREST.search(line):
            self._read(line)
        self._previous = line or self._previous
        return stamped

    def close(self) -> KernelLog:
        events = []
        for key, event in self._events.items():
            at = _SINCE_BOOT.match(self._last_lines[key])
            age_s = self._uptime_s - float(at[1]) if at and self._uptime_s else None
            events.append(replace(event, count=self._counts[key], age_s=age_s))
        return KernelLog(tuple(events), self._overflow)

    def _read(self, line: str) -> None:
        if xid := _XID.search(line):
            self._xid(bool(xid[1]), _device(xid[2]), int(xid[3]), xid[4], line)
        elif fallen := _OFF_THE_BUS.search(line):
            device = _device(fallen[1]) if fallen[1] else self._named_gpu
            self._add("xid", device, table.OFF_THE_BUS, table.XIDS[table.OFF_THE_BUS], line, 0)
        elif named := _NAMED_GPU.search(line):
            self._named_gpu = _device(named[1])
        elif _BOOT.search(line):
            self._older = self._older or "command line: " in self._previous  # as `journalctl -r` prints
            self._end("reboot", lambda event: not self._older)
        elif "nvrm: loading nvidia" in line:
            self._end("driver load", lambda event: event.check in ("xid", "sxid", "driver"))
        elif reset := _AMD_RESET.search(line):
            own = (None, _device(reset[1])) if reset[1] else None
            self._end(
                "reset",
                lambda event: (
                    event.check == "amdgpu"
                    and event.meaning.action == "reset"
                    and (not own or event.device in own)
                ),
            )
        else:
            self._other(line)

    def _other(self, line: str) -> None:
        for family in (each for each in FAMILIES if any(word in line for word in each.words)):
            for pattern, meaning in family.meanings.items():
                if match := re.search(pattern, line):
                    bus = _BUS.search(line)
                    device = match.groupdict().get("device") or (_device(bus[0]) if bus else None)
                    self._add(family.check, device, None, meaning, line)
                    return

    def _xid(self, switch: bool, device: str, code: int, rest: str, line: str) -> None:
        fatal = bool(re.search(r"(?<!non-)\bfatal", rest))
        by_word = table.FATAL_LINK if fatal else table.MINOR_LINK
        if switch:
            if not rest.startswith((", severity", ", data")):  # these go on from the line before
                self._add("sxid", device, code, table.SXIDS.get(code, by_word), line)
        elif code == table.RECOVERY_ACTION:
            asked = (re.findall(r"\(([^()]*)\)", rest) or ["reset"])[-1]
            if asked == "none":
                self._end("reset", lambda event: event.check == "xid" and event.device == device)
            else:
                meaning = Meaning(
                    "error", "reboot" if "reboot" in asked else "reset", f"the driver says: {asked[:40]}"
                )
                self._add("xid", device, code, meaning, line)
        else:
            meaning = by_word if code in table.NVLINK_5 else table.XIDS.get(code, table.UNKNOWN_XID)
            self._add("xid", device, code, meaning, line)

    def _add(
        self, check: str, device: str | None, code: int | None, meaning: Meaning, line: str, count: int = 1
    ) -> None:
        self.recognised = True
        key = check, device, code, meaning.text
        known = self._events.get(key)
        if known is None and len(self._events) >= MAX_EVENTS:
            self._overflow = True
            return
        if known and self._older:
            return
        if known is None or known.ended_by:
            boots = known.boots + (known.ended_by == "reboot") if known else 1
            self._events[key] = KernelEvent(
                check, device, code, meaning, ended_by="reboot" * self._older, boots=boots
            )
            self._counts[key] = 0
        self._counts[key] += count
        self._last_lines[key] = line

    def _end(self, cause: str, concerns: Callable[[KernelEvent], bool]) -> None:
        for key, event in self._events.items():
            if event.ended_by not in (cause, "reboot") and concerns(event):
                self._events[key] = replace(event, ended_by=cause)


def _device(text: str) -> str:
    """An Xid leaves the function out of a bus id."""
    return normal_busid(text if "." in text else f"{text}.0")


def collect(host: LocalHost) -> KernelLog | str:
    """The log since the last boot, or why it cannot be read."""
    reader = KernelLogReader(time.monotonic())
    try:
        for line in _kmsg(host):
            reader.feed(line)
    except OSError as error:
        try:  # members of the journal's group may read it there
            journal = host.run(["journalctl", "-k", "-b", "-q", "--no-pager", "-o", "short-monotonic"]).stdout
        except Unreadable:
            journal = ""
        for line in journal.splitlines():
            reader.feed(line)
        if not reader.recognised:
            return f"/dev/kmsg: {error.strerror}; run as root, or as a member of the group systemd-journal"
    return reader.close() if reader.recognised else "it is empty"


def _kmsg(host: LocalHost) -> Iterator[str]:
    """Its records as dmesg would print them."""
    descriptor = os.open(host.root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    try:
        while host.left_s:
            try:
                records = os.read(descriptor, 1 << 16).decode(errors="replace")
            except BrokenPipeError:  # the record was overwritten meanwhile
                continue
            except BlockingIOError:
                return
            if not records:
                return
            for at, text in re.findall(r"(?m)^\d+,\d+,(\d+),[^;]*;(.*)", records):
                yield from (f"[{int(at) / 1e6:.6f}] {part.strip()}" for part in text.split("\\x0a"))
        raise Unreadable(f"it was not read to its end in {host.deadline_s:g} s")
    finally:
        os.close(descriptor)
