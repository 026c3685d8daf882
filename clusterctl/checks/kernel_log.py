"""The kernel log, folded line by line into a few events, so that its size does not matter."""

import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from clusterctl.checks import kernel_lines as table
from clusterctl.checks.host import LocalHost, Unreadable
from clusterctl.checks.kernel_lines import BUS, FAMILIES, Meaning
from clusterctl.topology.element import normal_busid

MAX_EVENTS = 1024  # kinds of event, each on one device

# People mask the bus id, and a terminal may break the line before the number.
_XID = re.compile(rf"\b(s?)xid \((?=pci:|\d{{4}}:)(?:pci:)?({BUS})?[^)]{{0,40}}\): ?(\d{{1,6}}\b)?(.*)")
_ASKED = re.compile(r"\bto 0x\w+ \(([^()]*)")
_OFF_THE_BUS = re.compile(rf"nvrm: (?:gpu (?:at )?(?:pci:)?({BUS}).{{0,9}} has )?fallen off the bus")
_BUS = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NAMED_GPU = re.compile(rf"nvrm: the nvidia gpu ({BUS})")
_BOOT = re.compile(r"(?:\]|kernel:|;|[+-]\d\d:?\d\d) ?linux version \d")
_JOURNAL_MARK = re.compile(r"-- (?:boot [0-9a-f]+|reboot) --")
_SINCE_BOOT = re.compile(r"\[ *(\d{1,10}\.\d+)\]")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = re.compile(rf"({'|'.join(_MONTHS)}) +(\d\d?) (\d\d:\d\d:\d\d)(?: (\d{{4}}))?")
_ISO_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)[t ](\d\d:\d\d:\d\d)")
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
_NVIDIA = ("xid", "sxid", "driver")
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


@dataclass(slots=True)
class _Burst:
    event: KernelEvent
    first_line: str
    last_line: str = ""
    count: int = 0


class KernelLogReader:
    def __init__(self, uptime_s: float | None = None) -> None:
        self.recognised = False
        self._uptime_s = uptime_s
        self._bursts: dict[tuple[object, ...], _Burst] = {}
        self._named_gpu: str | None = None
        self._overflow = False
        self._probe_failed = False  # in the load of NVIDIA's driver that is under way
        self._after_mark = False  # the journal's mark of a reboot has no date, so the next line's counts

    def feed(self, line: str) -> bool:
        """Returns whether it is plainly a line of the kernel's."""
        line = line[:2000].lower()
        stamped = bool(_STAMP.match(line)) or " kernel: " in line or "nvrm: " in line or _JOURNAL_JSON in line
        self.recognised |= stamped
        if self._after_mark and stamped:
            self._after_mark = False
            self._end("reboot", line, lambda event: True)
        if _JOURNAL_MARK.match(line):
            self._after_mark = True
        elif _OF_INTEREST.search(line):
            self._read(line)
        return stamped

    def close(self) -> KernelLog:
        events = []
        for burst in self._bursts.values():
            at = _since_boot(burst.last_line)
            age_s = self._uptime_s - at if at is not None and self._uptime_s else None
            events.append(replace(burst.event, count=burst.count, age_s=age_s))
        return KernelLog(tuple(events), self._overflow)

    def _read(self, line: str) -> None:
        if named := _NAMED_GPU.search(line):
            self._named_gpu = _device(named[1])
        if xid := _XID.search(line):
            device = _device(xid[2]) if xid[2] else None
            if xid[3]:
                self._xid(bool(xid[1]), device, int(xid[3]), xid[4], line)
            else:
                self._add(f"{xid[1]}xid", device, None, table.CUT_XID, line)
        elif fallen := _OFF_THE_BUS.search(line):
            device = _device(fallen[1]) if fallen[1] else self._named_gpu
            self._add("xid", device, table.OFF_THE_BUS, table.XIDS[table.OFF_THE_BUS], line, 0)
        elif _BOOT.search(line):
            self._end("reboot", line, lambda event: True)
        elif "nvrm: loading nvidia" in line:
            self._driver_loaded(line)
        elif "nvrm: none of the nvidia" in line:  # the load has failed as a whole
            self._probe_failed = False
        elif recovery := next((each for each in table.RECOVERIES if re.search(each.pattern, line)), None):
            self._recovered(recovery, line)
        else:
            self._other(line)

    def _other(self, line: str) -> None:
        for family in (each for each in FAMILIES if any(word in line for word in each.words)):
            for pattern, meaning in family.meanings.items():
                if match := re.search(pattern, line):
                    bus = _BUS.search(line)
                    device = match.groupdict().get("device") or (_device(bus[0]) if bus else None)
                    self._probe_failed |= meaning is table.PROBE_FAILED
                    self._add(family.check, device, None, meaning, line)
                    return

    def _xid(self, switch: bool, device: str | None, code: int, rest: str, line: str) -> None:
        fatal = bool(re.search(r"(?<!non-)\bfatal", rest))
        by_word = table.FATAL_LINK if fatal else table.MINOR_LINK
        if switch:
            if not rest.startswith((", severity", ", data")):  # these go on from the line before
                self._add("sxid", device, code, table.SXIDS.get(code, by_word), line)
        elif code == table.RECOVERY_ACTION:
            asked = (_ASKED.findall(rest) or ["reset"])[-1]
            if asked == "none":
                self._end("reset", line, lambda event: event.check == "xid" and event.device == device)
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
        burst = self._bursts.get(key)
        if burst is None and len(self._bursts) >= MAX_EVENTS:
            self._overflow = True
            return
        if burst is None or burst.event.ended_by:
            boots = burst.event.boots + (burst.event.ended_by == "reboot") if burst else 1
            burst = self._bursts[key] = _Burst(KernelEvent(check, device, code, meaning, boots=boots), line)
        burst.count += count
        burst.last_line = line

    def _driver_loaded(self, line: str) -> None:
        """The driver says so after it has probed the GPUs, also if it could take only some of them."""
        if self._probe_failed:
            self._probe_failed = False
            return
        # Where the clock has run on, there was no reboot, which a GPU that fell off the bus needs.
        now = _since_boot(line) or 0
        lost = {
            burst.event.device
            for burst in self._bursts.values()
            if burst.event.code == table.OFF_THE_BUS and not burst.event.ended_by
            if (_since_boot(burst.last_line) or now) < now
        }
        self._end("driver load", line, lambda event: event.check in _NVIDIA and event.device not in lost)

    def _recovered(self, recovery: table.Recovery, line: str) -> None:
        bus = _BUS.search(line)

        def concerns(event: KernelEvent) -> bool:
            own = not bus or event.device in (None, _device(bus[0]))
            kind = event.check, event.meaning.severity, event.meaning.action
            return own and kind == (recovery.check, "error", recovery.action)

        self._end(recovery.cause, line, concerns)

    def _end(self, cause: str, line: str, concerns: Callable[[KernelEvent], bool]) -> None:
        """Rotated logs and `journalctl -r` put older lines after newer ones, and those end nothing."""
        self._probe_failed &= cause != "reboot"
        for burst in self._bursts.values():
            if burst.event.ended_by in (cause, "reboot") or not concerns(burst.event):
                continue
            if not (_is_later(burst.first_line, line) or _is_later(burst.last_line, line)):
                burst.event = replace(burst.event, ended_by=cause)


def _since_boot(line: str) -> float | None:
    return float(at[1]) if (at := _SINCE_BOOT.search(line)) else None


def _is_later(line: str, other: str) -> bool:
    """By their dates, if both have one. With no year, they are taken as under half a year apart."""
    first, second = _date(line), _date(other)
    if not (first and second):
        return False
    if first[0] and second[0]:
        return first > second
    return (first[1:] > second[1:]) != (abs(int(first[1]) - int(second[1])) > 6)


def _date(line: str) -> tuple[str, ...] | None:
    if iso := _ISO_DATE.search(line):
        return iso.groups()
    if dated := _DATE.search(line):
        return dated[4] or "", f"{_MONTHS.index(dated[1]) + 1:02}", dated[2].zfill(2), dated[3]
    return None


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
