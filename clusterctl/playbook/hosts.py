"""Host selections as people write them: names, ranges, labels and hostfiles."""

import csv
import itertools
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.model.errors import InputError
from clusterctl.model.hosts import HostNames, check_host_count, expand_hosts
from clusterctl.model.text import read_text, resolve

MAX_HOSTFILE_BYTES = 8 << 20
MAX_HOSTFILE_NAMES = 1 << 20

_TERM = re.compile(r"(?:\[[^\][]*\]|[^\s,])+")
_UNEQUAL = re.compile(r"(?<![^\s,])([^\s,!=]+)!=([^\s,!]*)")  # rack!=a is !rack=a
_HOSTFILE_LINE = re.compile(r"(?:[\w.-]+@)?(?P<hosts>[^\s:=]+)(?::(?P<slots>[0-9]{1,9}))?(?P<rest>(?:\s.*)?)")
_OPTION = re.compile(r"\s+(?:([\w-]+)\s*=\s*(\S+)|([0-9]{1,9})(?!\S))")
_SECTION = re.compile(r"\[\s*[A-Za-z_][\w.-]*(?::(\w+))?\s*\]")
_PROMPT = re.compile(r"(?:\(\S+\) )?(?:\[[\w.-]+@[^\]]*\]|[\w.-]+@[\w.-]+:[~/][^\s$#]*)?[$#](?: |$)")
_HOST_COLUMNS = (
    "hostname",
    "hostnames",
    "nodename",
    "nodelist",
    "host",
    "hosts",
    "node",
    "nodes",
    "name",
    "fqdn",
    "server",
    "machine",
    "ip",
)
_SLOT_COLUMNS = ("slots", "gpus", "count", "cpu")
_LINE_HINT = "write one host a line, as in 'gpu01 slots=8', or give a table the header 'hostname,slots'"
_MAX_LINE_CHARS = 1 << 20


@dataclass(frozen=True, slots=True)
class HostSelector:
    names: tuple[str, ...] = ()  # in the order given; empty: every host that has the labels
    labels: Mapping[str, str] = field(default_factory=dict)  # a host must have them all
    slots: Mapping[str, int] = field(default_factory=dict)  # from a hostfile
    without: Mapping[str, "HostSelector"] = field(default_factory=dict)  # each exclusion, by its text
    relative: bool = False  # nothing but exclusions: they apply to the hosts that would be used without it


def parse_hosts(selector: str | Sequence[str], folder: Path = Path()) -> HostSelector:
    names: dict[str, None] = {}
    labels: dict[str, str] = {}
    slots: dict[str, int] = {}
    without: dict[str, HostSelector] = {}
    texts = [selector] if isinstance(selector, str) else selector
    if not (terms := [term for text in texts for term in _terms(text, folder)]):
        raise InputError("the list of hosts is empty", hint="for every host, write all")
    for term in terms:
        if isinstance(term, Path):
            slots |= _read_hostfile(term)
            names |= dict.fromkeys(slots)
        elif term.startswith("!"):
            if term in ("!", "!all"):
                raise InputError(f"'{term}' must name the hosts to leave out", hint="write it like all!gpu07")
            without[term] = parse_hosts(term[1:], folder)
        elif "=" in term:
            if without:
                raise _unclear(term)
            key, _, value = term.partition("=")
            if not key or labels.setdefault(key, value) != value:
                raise InputError(
                    f"no host can match '{term}'", hint="a host must have every label=value given"
                )
        elif term != "all":
            new = expand_hosts(term)
            if without and (not names or "all" in terms or all(map(HostNames(list(names)).find, new))):
                raise _unclear(term)
            names |= dict.fromkeys(new)
        check_host_count(len(names) + sum(len(each.names) for each in without.values()))
    relative = not (names or labels or "all" in terms)
    return HostSelector(() if "all" in terms else tuple(names), labels, slots, without, relative)


def _unclear(term: str) -> InputError:
    return InputError(
        f"it is not clear whether '{term[:80]}' is to be used or left out",
        hint="write the hosts to use first, then ! before each one to leave out: all!gpu01!gpu07",
    )


def _terms(text: str, folder: Path) -> Sequence[str | Path]:
    """Each exclusion is a term of its own, which starts with !."""
    text = text.strip()
    if "\0" in text:
        raise InputError("the list of hosts holds a NUL character")
    first, mark, rest = (text, "", "") if _is_file(folder, text.removeprefix("@")) else text.partition("!")
    # A file that is named like gpu01 is far more likely to be that host's log than a hostfile.
    is_file = not first[-1:].isdigit() and first != "all" and _is_file(folder, first)
    if first.startswith("@") or is_file or ("/" in first and not re.search(r"[=\[]", first)):
        name = first.removeprefix("@").rstrip(", ") if mark else first.removeprefix("@")
        return [resolve(folder, name), *_terms(mark + rest, folder)]
    text = re.sub(r"!\s+", "!", text)
    unequal = [f"!{key}={value}" for key, value in _UNEQUAL.findall(text)]
    return [*_TERM.findall(_UNEQUAL.sub("", text).replace("!", " !")), *unequal]


def _is_file(folder: Path, name: str) -> bool:
    return os.path.isfile(resolve(folder, name))  # noqa: PTH113 (Path's raises for a name that is too long)


def _read_hostfile(path: Path) -> dict[str, int]:
    """Each host with its slots, from an MPI hostfile, a table with a header, or an Ansible INI inventory."""
    text = read_text(path, "hostfile", MAX_HOSTFILE_BYTES).replace("\u00a0", " ")
    lines = {
        number: line
        for number, whole in enumerate(text.split("\n"), 1)
        if (line := whole.partition("#")[0].strip(" ")).strip(',;"\t |:+=-').strip()
        and not _PROMPT.match(whole)
        and not line.startswith(("\x1a", "```"))
    }
    ansible = any(_SECTION.fullmatch(line) or " ansible_" in line for line in lines.values())
    slots: dict[str, int] = {}
    listed = 0
    for number, hosts, count in _ansible_entries(lines) if ansible else _entries(lines, path):
        try:
            if len(hosts) > _MAX_LINE_CHARS:
                raise InputError(f"the line passes the limit of {_MAX_LINE_CHARS} characters")
            names, given = _hostfile_line(" ".join(hosts.split()), count)
            if (listed := listed + len(names)) > MAX_HOSTFILE_NAMES:
                raise InputError(
                    f"with its repeats, the hostfile passes the limit of {MAX_HOSTFILE_NAMES} names"
                )
            # A repeat adds a slot, but in an inventory it only puts the host in another group.
            slots.update(
                {name: (max if ansible else operator.add)(given, slots.get(name, 0)) for name in names}
            )
            check_host_count(len(slots))
        except InputError as error:
            raise InputError(error.message, where=f"{path}:{number}", hint=error.hint) from None
    if not slots:
        raise InputError("the hostfile names no host", where=str(path))
    return slots


def _ansible_entries(lines: Mapping[int, str]) -> Iterator[tuple[int, str, str]]:
    """The hosts of every group. Ansible writes a range as [01:16], and a port after a colon."""
    of_hosts = True
    for number, line in lines.items():
        if section := _SECTION.fullmatch(line.strip()):
            of_hosts = section[1] not in ("vars", "children")
        elif of_hosts and not line.startswith(";"):
            hosts = re.sub(r"\[([0-9]+):([0-9]+)(?::([0-9]+))?\]", _as_range, line.split()[0])
            slots = re.search(r"\sslots=(\S+)", line)
            yield number, re.sub(r":[0-9]+$", "", hosts), slots[1] if slots else ""


def _as_range(ansible: re.Match[str]) -> str:
    return f"[{ansible[1]}-{ansible[2]}/{ansible[3] or 1}]"


def _entries(lines: Mapping[int, str], path: Path) -> Iterator[tuple[int, str, str]]:
    """Each line whole, or under a header its host and slots cells. What is above a header is a title."""
    first = list(itertools.islice(lines.items(), 11))
    for place, (start, header) in enumerate(first[:10]):
        separator = next((each for each in "\t;,|" if each in header), " ")
        columns = [re.sub(r"[\s_-]", "", cell).lower() for cell in _cells(header, separator)]
        host = next((columns.index(name) for name in _HOST_COLUMNS if name in columns), None)
        if host is None or "=" in header or any(cell[-1:].isdigit() for cell in columns):
            continue
        if len(columns) == 1 and (
            place or columns[0] in ("host", "node", "server", "machine")
        ):  # a host's real name
            continue
        below = first[place + 1][1] if first[place + 1 :] else header
        if separator == " " and len(columns) > 1 and ("=" in below or len(below.split()) < 2):
            continue  # a title, such as "GPU nodes"
        slots = next((columns.index(name) for name in _SLOT_COLUMNS if name in columns), None)
        for number, line in lines.items():
            if number > start and line != header:
                cells = _cells(line, separator) + [""] * len(columns)
                if cells[host].lower() not in ("total", "sum"):
                    yield number, cells[host], "" if slots is None else cells[slots].removesuffix(".0") or "0"
        return
    rows = {
        number: re.sub(r"^([^,;]+)[,;]\s*([0-9]+)[,;]*$", r"\1 \2", line.replace('"', "").strip())
        for number, line in lines.items()
        if number != first[0][0] or not _is_title(line)
    }
    if _is_table(list(rows.values())[:10]):
        raise InputError(
            "this table has no header that names its column of hosts", where=str(path), hint=_LINE_HINT
        )
    yield from ((number, row, "") for number, row in rows.items())


def _is_title(line: str) -> bool:
    """Plain words about hosts, such as "GPU nodes in rack A"."""
    words = line.lower().rstrip(":").split()
    return len(words) > 1 and all(map(str.isalpha, words)) and bool({"hosts", "nodes"} & {*words})


def _is_table(rows: Sequence[str]) -> bool:
    """Rows such as "gpu01,10.0.0.1" or "gpu01,spare", whose cells are not all hosts."""
    cells = [[cell.strip() for cell in row.split(",")] for row in rows if "[" not in row]
    kinds = [[(cell[:1].isdigit(), any(map(str.isdigit, cell))) for cell in row if cell] for row in cells]
    return len(cells) == len(rows) > 1 and kinds[-1] == kinds[-2] and len(set(kinds[-1])) > 1


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _hostfile_line(line: str, count: str) -> tuple[list[str], int]:
    """Open MPI's `host slots=8`, MPICH's `host:8`, `host 8`, or a bare name, which is one slot."""
    match = _HOSTFILE_LINE.fullmatch(line)
    terms = _TERM.findall(match["hosts"]) if match else []
    if not match or _OPTION.sub("", match["rest"]) or any(term.isdigit() for term in terms):
        hint = _LINE_HINT
        if line.endswith(":"):
            hint = "a YAML inventory is not read; use the INI form, or one host a line"
        raise InputError(f"cannot read '{line[:80]}'" if line else "this row has no host name", hint=hint)
    count = count or match["slots"] or "1"
    for key, value, bare in _OPTION.findall(match["rest"]):
        if bare or key.lower() in ("slots", "cpu", "count"):
            count = bare or value
    if not re.fullmatch("[0-9]{1,9}", count):
        raise InputError(f"'{count[:80]}' is not a number of slots", hint="write it as in 'gpu01 slots=8'")
    chosen = [name for term in terms for name in expand_hosts(term.partition("!")[0])]
    if "!" in match["hosts"]:
        others = parse_hosts(match["hosts"]).without.values()
        if not (out := {name for each in others for name in each.names}) <= set(chosen):
            raise InputError(f"'{line[:80]}' leaves out a host that is not in its range")
        chosen = [name for name in chosen if name not in out]
    return chosen, int(count)
