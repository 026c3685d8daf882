"""Dumps of torch's flight recorder, read without torch and cut down to what tells who waits for whom."""

import io
import json
import math
import pickle
import pickletools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from clusterctl.model.units import format_size

LIMIT_BYTES = 128 << 20
_CALLS_KEPT = 16  # on each side of a group's first pending call
_PEER = re.compile(r"\d+(?:->|<-)(\d{1,7})")
# Their sizes rightly differ from rank to rank.
_UNEVEN = re.compile(r"all_?to_?all|coalesced|^(gather|scatter)$|barrier")
_PLAIN_OPCODES = re.compile(
    r"PROTO|FRAME|MARK|NONE|NEW(TRUE|FALSE)|BIN(INT.?|FLOAT|GET|PUT)|LONG(1|_BINGET)|MEMOIZE"
    r"|EMPTY_(LIST|DICT|TUPLE)|TUPLE.?|APPENDS?|SETITEMS?|SHORT_BIN(UNICODE|STRING)"
)


@dataclass(frozen=True, slots=True)
class Call:
    group: str
    number: int  # in the group; sends and receives are counted apart from collectives
    name: str
    data: str  # its size and type, where these must be the same on every rank
    point_to_point: bool
    peer: int | None  # its rank in the job
    started: bool
    source: str | None  # the innermost frame outside torch


@dataclass(frozen=True, slots=True)
class Group:
    title: str
    members: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Dump:
    groups: Mapping[str, Group]
    pending: tuple[Call, ...]  # oldest first
    calls: Mapping[tuple[str, int], Call]  # the collectives around each group's first pending one
    launched: Mapping[tuple[str, bool], int]  # the last number, by group and point_to_point
    last: Call | None


def read(data: bytes) -> Dump:
    """Raises ValueError for what is no whole dump."""
    if len(data) > LIMIT_BYTES:
        raise ValueError(f"it is over the size limit of {format_size(LIMIT_BYTES)}")
    try:
        return _summary(json.loads(data) if data.lstrip()[:1] == b"{" else _plain_values(data))
    except _RefusedError as error:
        raise ValueError(str(error)) from None
    except (
        pickle.UnpicklingError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ):
        raise ValueError("it is damaged, or is no flight recorder dump") from None


class _RefusedError(Exception):
    pass


@cache
def _plain_run() -> re.Pattern[bytes]:
    """A run of opcodes that only build plain values, up to a string of over 255 bytes."""
    short = b"(?:" + b"|".join(re.escape(bytes([n])) + b"%%s.{%d}" % n for n in range(256)) + b")"
    forms = [b"r..[\\0-\\x3f]\\0"]  # LONG_BINPUT: the unpickler makes room for every lower index
    for op in (each for each in pickletools.opcodes if _PLAIN_OPCODES.fullmatch(each.name)):
        length = op.arg.n if op.arg else 0
        forms.append(
            re.escape(op.code.encode("latin-1"))
            + (b".{%d}" % length if length >= 0 else short.replace(b"%s.", b"."))
        )
    forms.append(b"X" + short.replace(b"%s.", b"\\0\\0\\0."))
    forms.append(b"(?!)")  # before Python 3.11.5, `*+` keeps what a failed last choice has read
    return re.compile(b"(?:" + b"|".join(forms) + b")*+", re.DOTALL)


def _plain_values(data: bytes) -> Any:
    """A pickle can name code to run. Every opcode is checked first, and none that can do so gets through."""
    at = 0
    while (run := _plain_run().match(data, at)) and data[run.end() : run.end() + 1] == b"X":
        at = run.end() + 5 + int.from_bytes(data[run.end() + 1 : run.end() + 5], "little")
    rest = data[run.end() :] if run else b""
    if not rest.startswith(b"."):
        cut = len(rest) < 9 or not data.endswith(b".")
        raise _RefusedError(
            "it is cut short" if cut else "it holds more than plain values, so it was not loaded"
        )
    return _NoClasses(io.BytesIO(data)).load()


class _NoClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(name)


def _summary(document: Any) -> Dump:
    groups = {
        _text(name): Group(_text(config.get("desc", "")), _members(config["ranks"]))
        for name, config in document.get("pg_config", {}).items()
    }
    entries = document["entries"] if "entries" in document or not groups else []
    by_group: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    for place, entry in enumerate(entries):
        by_group[_text(entry["process_group"][0])].append((place, entry))
    statuses = _statuses(document.get("pg_status", {}), groups, by_group)
    launched = {(name, False): int(each["last_enqueued_collective"]) for name, each in statuses.items()}
    pending, calls = [], {}
    for name, placed in by_group.items():
        launched.pop((name, False), None)  # the status does not say which of the two counts it gives
        launched |= {(name, bool(entry.get("is_p2p"))): _number(entry) for _, entry in placed}
        waiting = list(_unfinished(placed, statuses.get(name, {})))[::-1][:_CALLS_KEPT]
        pending += waiting
        end = waiting[-1][0] if waiting else len(entries)
        for _, entry in [each for each in placed if each[0] <= end][-2 * _CALLS_KEPT :]:
            if not entry.get("is_p2p"):
                calls[name, _number(entry)] = _call(entry, groups)
    oldest_first = tuple(_call(entry, groups) for _, entry in sorted(pending, key=lambda pair: pair[0]))
    return Dump(groups, oldest_first, calls, launched, _call(entries[-1], groups) if entries else None)


def _statuses(statuses: Any, groups: Mapping[str, Group], by_group: Mapping[str, Any]) -> dict[str, Any]:
    """A status is filed under the rank's own number for the group. Entries give that number. For a group
    without entries, the order does: both numbers and names are given out as groups are made."""
    ids = {name: str(int(placed[0][1].get("pg_id", -1))) for name, placed in by_group.items()}
    if len(statuses) == len(groups) and all(map(str.isdecimal, groups)):
        in_order = dict(zip(sorted(groups, key=int), sorted(statuses, key=int), strict=True))
        ids = in_order if in_order.items() >= ids.items() else ids
    return {name: statuses[number] for name, number in ids.items() if number in statuses}


def _unfinished(placed: Sequence[tuple[int, Any]], status: Any) -> Iterator[tuple[int, Any]]:
    """Newest first. The parts of a batch are never marked as completed, and neither are gloo's calls."""
    completed = int(status.get("last_completed_collective", -1))
    last = {bool(entry.get("is_p2p")): _number(entry) for _, entry in placed}
    batch = None
    for place, entry in reversed(placed):
        number, point_to_point = _number(entry), bool(entry.get("is_p2p"))
        if entry["state"] == "completed" or (
            entry.get("retired") and entry["profiling_name"].startswith("gloo")
        ):
            if not point_to_point:
                return
            batch = number
        elif not (number <= completed <= last[point_to_point] or (point_to_point and number == batch)):
            yield place, entry


def _number(entry: Any) -> int:
    key = "p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"
    return int(entry[key] if key in entry else entry["seq_id"])


def _call(entry: Any, groups: Mapping[str, Group]) -> Call:
    group, title = _text(entry["process_group"][0]), _text(entry["profiling_name"]).rpartition(":")[2]
    name, members = title.partition(" ")[0].strip("_").removesuffix("_base"), groups.get(group)
    data = ""
    if not _UNEVEN.search(name) and (sizes := entry.get("input_sizes")):
        count = math.prod(int(length) for length in sizes[0][:32])
        data = f"{count} x {_text((entry.get('input_dtypes') or ['values'])[0])}"
    found = _PEER.search(title)
    peer = (
        members.members[int(found[1])] if found and members and int(found[1]) < len(members.members) else None
    )
    own = (
        each
        for each in entry.get("frames") or ()
        if not re.search(r"/torch/|^\?|\.(cpp|h)$", each["filename"])
    )
    frame = next((each for each in own if each["filename"]), None)
    source = frame and f"{_text(frame['name'])} ({_text(frame['filename'][-120:])}:{int(frame['line'])})"
    started, point_to_point = entry["state"] == "started", bool(entry.get("is_p2p"))
    return Call(
        group,
        _number(entry),
        sys.intern(name),
        sys.intern(data),
        point_to_point,
        peer,
        started,
        source and sys.intern(source),
    )


def _text(value: Any) -> str:
    return sys.intern(value[:200])


def _members(ranks: Any) -> tuple[int, ...]:
    return _listed(ranks) if isinstance(ranks, str) else tuple(map(int, ranks))


@lru_cache(maxsize=4096)  # every rank lists the whole job
def _listed(ranks: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,7}", ranks)))
