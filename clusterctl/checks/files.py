"""Judge what people paste into tickets. A file is one host, unless its lines name several."""

import gzip
import html
import io
import itertools
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from clusterctl.checks import engine
from clusterctl.checks.gpu import require_one_host
from clusterctl.checks.kernel_log import KernelLogReader
from clusterctl.checks.policy import Policy
from clusterctl.checks.ports import IBSTAT_PANIC, RdmaPort, parse_ibstat
from clusterctl.checks.rdma import RdmaPorts
from clusterctl.checks.vendors import amd, ascend, nvidia_smi
from clusterctl.model.errors import InputError
from clusterctl.model.health import HostHealth
from clusterctl.model.text import reading, sniff_encoding, strip_colour

MAX_TOOL_OUTPUT = 16 << 20  # characters of a file or folder; a kernel log may be of any length
MAX_HOSTS = 4096
MAX_PORTS = 1024
_LONGEST_LINE = 1 << 20
_KINDS = (
    "it reads `nvidia-smi -q` as text or XML, dmesg and journalctl, ibstat and ibstatus, "
    "the JSON of amd-smi and rocm-smi, and npu-smi and hccn_tool"
)
# pdsh and clush put the host's name before each line. Drivers do the same with their own or a device's,
# so a name counts if it has a digit, or if a kernel's time stamp follows it.
_PREFIX = re.compile(
    r"(?!nvidia-|mlx\d|nvme|pcieport|kernel:|\d+:)"
    r"(?=[\w.-]{0,63}\d|\S{1,254} \[[ \d]{1,10}\.)(\w[\w.-]{0,253}):(?: |$)",
    re.I,
)
# dshbak and `clush -b` put the hosts between two rules.
_RULE = re.compile(r"-{15,16}")
_HEADING = re.compile(r"(\w[\w.,\[\]-]{0,253})(?: \(\d+\))?")
_SYSLOG_HOST = re.compile(r"[\d\]] (?![\d.:]{1,8} )(\w[\w.-]{0,253}) kernel: ")
_QUOTED = re.compile(r"(?:> ?)+")
_ENTITY = re.compile(r"&#?\w{2,6};")
_TYPESET = str.maketrans("\xa0\u2018\u2019\u201c\u201d", " ''\"\"")


class _Pasted:
    """What one host printed."""

    def __init__(self) -> None:
        self.kernel = KernelLogReader()
        self.text = io.StringIO()

    def read(self) -> dict[str, Any]:
        text = self.text.getvalue()
        by_name: dict[str, RdmaPort] = {}
        for port in (*parse_ibstat(text), *ascend.parse_ports(text)):
            require_one_host(port.label, by_name.get(port.name, port).card, port.card)
            by_name[port.name] = port
        ports = tuple(by_name.values())
        if len(ports) > MAX_PORTS:
            raise InputError(f"it has more than {MAX_PORTS} ports for one host")
        unread = {device: f"ibstat failed: {why.strip()}" for device, why in IBSTAT_PANIC.findall(text)}
        found = {
            "accelerators": nvidia_smi.parse(text) or amd.parse(text) or ascend.parse(text),
            "rdma": RdmaPorts(ports, unread) if ports or unread else None,
            "kernel-log": self.kernel.close() if self.kernel.recognised else None,
        }
        return {name: data for name, data in found.items() if data is not None}


def judge_files(paths: Sequence[Path], policy: Policy | None = None) -> tuple[HostHealth, ...]:
    """A folder is one host too, and `-` is standard input."""
    hosts: dict[str, engine.Collected] = {}
    for path in dict.fromkeys(paths):
        for host, collected in _read(path).items():
            known = hosts.get(host, {})
            if known.keys() & collected.keys():  # a second dump of the same kind
                host, known = f"{host} in {path}", {}
            hosts[host] = {**known, **collected}
    return engine.judge(hosts, policy or Policy())


def _read(path: Path) -> dict[str, engine.Collected]:
    with reading(path, "folder"):
        files = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
    pasted: dict[str | None, _Pasted] = defaultdict(_Pasted)
    size = 0
    for host, line in itertools.chain.from_iterable(_by_host(_lines(file)) for file in files):
        own = pasted[host]
        if len(pasted) > MAX_HOSTS:
            raise InputError(f"it names more than {MAX_HOSTS} hosts", where=str(path), hint="split it")
        if own.kernel.feed(line):
            continue
        if (size := size + len(line) + 1) <= MAX_TOOL_OUTPUT:
            own.text.write(f"{line}\n")
        elif not any(each.kernel.recognised for each in pasted.values()):
            limit = f"it is over the limit of {MAX_TOOL_OUTPUT >> 20} MiB, and is not a kernel log"
            raise InputError(limit, where=str(path), hint=_KINDS)
    try:
        found = {host: collected for host, own in pasted.items() if (collected := own.read())}
    except InputError as error:
        raise InputError(error.message, where=str(path), hint=error.hint) from None
    if not found:
        what = "this is not output that `health` knows" if size else "it is empty"
        raise InputError(what, where=str(path), hint=_KINDS)
    if len(found) == 2 and None in found and not set.intersection(*map(set, found.values())):
        unnamed = found.pop(None)  # a tool's output beside a journal
        found = {host: collected | unnamed for host, collected in found.items()}
    if size > MAX_TOOL_OUTPUT:
        cut = engine.Unread(
            "file", f"past {MAX_TOOL_OUTPUT >> 20} MiB, only kernel lines were read", None, "ok"
        )
        found = {host: {**collected, "file": cut} for host, collected in found.items()}
    return {host or str(path): collected for host, collected in found.items()}


def _lines(path: Path) -> Iterator[str]:
    with reading(path, "file"), nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as raw:
        file: Any = raw
        try:
            file = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
            text = io.TextIOWrapper(file, sniff_encoding(file.peek(4)[:4]), errors="replace")
            while line := text.readline(_LONGEST_LINE):
                yield _as_printed(line)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"the compressed file is damaged: {error}", where=str(path)) from None


def _as_printed(line: str) -> str:
    """Undo what a terminal, a web page, a mail program or a truncated log did to a line."""
    line = strip_colour(line.lstrip("\0"))
    if "&" in line:
        line = _ENTITY.sub(lambda entity: html.unescape(entity[0]), line)
    line = (line if line.isascii() else line.translate(_TYPESET)).rstrip()
    return _QUOTED.sub("", line, 1) if line.startswith(">") else line


def _by_host(lines: Iterator[str]) -> Iterator[tuple[str | None, str]]:
    head = list(itertools.islice(filter(None, lines), 40))
    prefixed = sum(bool(_PREFIX.match(line)) for line in head) > 0.75 * len(head)
    heading = host = None  # the hosts above this part of the file, and the host of the journal's last line
    before = last = ""
    for line in itertools.chain(head, filter(None, lines)):
        if _RULE.fullmatch(line) and _RULE.fullmatch(before) and (match := _HEADING.fullmatch(last)):
            heading, host = match[1], None
        before, last = last, line
        if prefixed and (match := _PREFIX.match(line)):
            yield match[1], line[match.end() :]
        elif " kernel: " in line and (match := _SYSLOG_HOST.search(line, 0, 320)):
            host = match[1]
            yield heading or host, line
        else:  # the journal names no host in its mark of a reboot, nor where a message goes on
            goes_on = line.startswith("-- ") or line.lstrip()[:5].upper() == "NVRM:"
            yield heading or (host if goes_on else None), line
