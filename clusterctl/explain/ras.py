"""Reports of NCCL's RAS service, in text or JSON: who does not answer, and who has launched less."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from clusterctl.explain import words
from clusterctl.model.explanation import Culprit, Explanation
from clusterctl.model.units import format_size, plural

LIMIT_BYTES = 64 << 20
LOOKS_LIKE = re.compile(
    r'"communicators(_count)?"|(^|\s)(Job\s+summary\s*$|Communicators\.\.\.|#\d+-\d+\s+\([0-9a-f]+\)\s+[A-Z]'
    r"|Group\s+Comms\s+Nodes|PEER_DEAD: Process)",
    re.MULTILINE,
)
MARKS = ("summary", "Communicators", "Comms", "#", "PEER_DEAD")  # far cheaper to look for
# The lines of a text report that say something, among those of a job that goes on printing.
OWN_LINE = re.compile(
    r"(\s+[\d-]+){3}(\s+[A-Z]{4,}\s+[A-Z,]+)?\s*$|rocess\s+\d+\s+on\s+node\s|\d\s+ranks\s+(have|reported)"
    r"|have\s+different|missing\s+rank:|information\s+not\s+found"
)
_REMOTE_ERROR, _IN_PROGRESS = 6, 7  # of ncclResult_t
_LEFT = ("abort_flag", "finalize_called", "destroy_flag")
_UNNAMED = {
    "INCOMPLETE": "Some ranks do not answer RAS, and the report does not name them. Ask with `ncclras -v`.",
    "ERROR": "Ranks have NCCL errors, and RAS cannot tell whose came first. Give `explain` the log too.",
    "MISMATCH": "The ranks of a communicator differ in state, as they do while a job starts or ends.",
}
_N = r"(\d{1,12})"
_TABLE_ROW = re.compile(rf"{_N} +\d+ +[\d-]+ +[\d-]+ +{_N} +\d+ +[A-Z]{{4,}} +([A-Z,]+)")
_TOTALS = re.compile(rf"\d+ +[\d-]+ +(?:[\d-]+ +\d+ +)?{_N}$")  # the summary's last row ends with its GPUs
_SECTION = re.compile(rf"#{_N}-\d+ \(([0-9a-f]+)\) ([A-Z]+)")
_LAUNCHED = re.compile(rf"(?:{_N} ranks have|Rank \d+ has) (?:launched up to operation {_N}|not launched)")
_PROCESS = re.compile(rf"Process {_N} on node (\S+) managing")
_MEMBER = re.compile(rf"(?:Rank|The missing rank:) {_N}(?:.* managed by process {_N} on node (\S+))?")


@dataclass(frozen=True, slots=True)
class Peer:
    """A rank of one communicator. Across communicators, the same GPU of a process is the same peer."""

    host: str | None
    pid: int | None
    gpu: str | None
    rank: int | None = field(default=None, compare=False)


@dataclass
class Level:
    """The ranks that have launched a collective equally often. Text names only those of small levels."""

    launched: int
    size: int
    peers: list[Peer] = field(default_factory=list)


@dataclass
class Communicator:
    size: int = 0
    levels: dict[str, list[Level]] = field(default_factory=dict)  # by collective
    silent: list[Peer] = field(default_factory=list)
    failed: list[Peer] = field(default_factory=list)
    outside: list[Peer] = field(default_factory=list)  # they answer, but have left it or never joined
    left: int = 0  # how many are outside, named or not
    numbers: dict[Peer, int] = field(default_factory=dict)


@dataclass
class Report:
    size: int = 0  # the job's GPUs
    communicators: dict[str, Communicator] = field(default_factory=dict)
    silent: list[Peer] = field(default_factory=list)  # processes, whatever their communicators
    faults: set[str] = field(
        default_factory=set
    )  # INCOMPLETE, ERROR or MISMATCH, whether or not ranks are named

    @property
    def launched(self) -> dict[tuple[str, str], int]:
        return {
            (name, collective): max(level.launched for level in levels)
            for name, each in self.communicators.items()
            for collective, levels in each.levels.items()
            if levels
        }

    @property
    def incomplete(self) -> bool:
        return (
            bool(self.silent)
            or "INCOMPLETE" in self.faults
            or any(each.silent for each in self.communicators.values())
        )

    def rank_of(self, peer: Peer) -> int | None:
        """Its rank in the job, which only a communicator of all GPUs tells."""
        whole = (each for each in self.communicators.values() if each.size >= self.size)
        return next((each.numbers[peer] for each in whole if peer in each.numbers), None)


def read(text: str) -> list[Report]:
    """Each report in the text. Raises ValueError if there is none, or one is cut or damaged."""
    if len(text) > LIMIT_BYTES:
        raise ValueError(f"the report is over the size limit of {format_size(LIMIT_BYTES)}")
    if not LOOKS_LIKE.search(text):
        raise ValueError(f"this is no RAS report: {text.strip()[:80]!r}")
    if '"communicators' not in text:
        parts = re.split(r"Job\s+summary", text)
        return [_from_text(part) for part in parts[1:] or parts]
    # NCCL 2.28.7 to 2.28.9 leave out this comma for a missing rank.
    text = re.sub(r'("nvml_dev": *-?\d+)(\s*"status")', r"\1,\2", text)
    try:
        starts = [found.start() for found in re.finditer(r'\{\s*"(nccl|rccl)_version', text)] or [
            text.index("{")
        ]
        return [_from_json(json.JSONDecoder().raw_decode(text, start)[0]) for start in starts]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("the report's JSON is cut or damaged") from None


def _from_json(document: Any) -> Report:
    report, everyone = Report(), set[Peer]()
    for number, entry in enumerate(document["communicators"]):
        each = report.communicators[f"{entry.get('hash', number)}{entry.get('secondary_hash')}"] = (
            Communicator()
        )
        each.size = int(entry["size"])
        launched: dict[str, dict[int, list[Peer]]] = defaultdict(lambda: defaultdict(list))
        for rank in (*entry["ranks"], *entry.get("missing_ranks", ())):
            peer = Peer(str(rank["host"]), int(rank["pid"]), str(rank.get("nvml_dev")), int(rank["rank"]))
            each.numbers[peer], status = int(rank["rank"]), rank.get("status", {})
            if status.get("unresponsive") or status.get("considered_dead"):
                each.silent.append(peer)
            elif "collective_counts" not in rank or any(map(status.get, _LEFT)):
                each.outside.append(peer)
                each.left += 1
            if {status.get("async_error", 0), status.get("init_state", 0)} - {0, _REMOTE_ERROR, _IN_PROGRESS}:
                each.failed.append(peer)
            if status.get("async_error") not in (None, 0, _IN_PROGRESS) or peer in each.failed[-1:]:
                report.faults.add("ERROR")
            for collective, count in rank.get("collective_counts", {}).items():
                launched[collective][int(count)].append(peer)
        for collective, by_count in launched.items():
            each.levels[collective] = [Level(count, len(peers), peers) for count, peers in by_count.items()]
        if 0 < each.left < each.size:
            report.faults.add("MISMATCH")
        everyone |= each.numbers.keys()
    report.size = len(everyone)
    return report


def _from_text(text: str) -> Report:
    report, sizes = Report(), dict[str, int]()
    each, levels = Communicator(), list[Level]()
    listing: list[Peer] = []  # where the ranks that are named next belong
    for line in (" ".join(line[:500].split()) for line in text.splitlines()):
        if section := _SECTION.search(line):
            each = report.communicators.setdefault(
                section[2], Communicator(sizes.get(section[1], report.size))
            )
            listing = {"INCOMPLETE": each.silent, "ERROR": each.failed}.get(section[3], [])
            report.faults.add(section[3])
        elif row := _TABLE_ROW.search(line):
            sizes[row[1]] = int(row[2])
            report.size = max(report.size, int(row[2]))
            report.faults.update(row[3].split(","))
        elif not (sizes or report.communicators) and (totals := _TOTALS.search(line)):
            report.size = int(totals[1])
        elif kind := re.search(r"have different (\w+) (operation counts)?", f"{line} "):
            levels, listing = each.levels.setdefault(kind[1], []) if kind[2] else [], []
        elif status := re.search(rf"(?:has|{_N} ranks have) status ([A-Z]+)", line):
            outside = status[2] not in ("INIT", "RUNNING")
            listing = each.outside if outside else []
            each.left += int(status[1] or 1) * outside
        elif " reported " in line:
            listing = [] if "remote process exited" in line.lower() else each.failed
        elif level := _LAUNCHED.search(line):
            levels.append(Level(int(level[2] or 0), int(level[1] or 1)))
            listing = levels[-1].peers
        elif process := _PROCESS.search(line):
            report.silent.append(Peer(process[2], int(process[1]), None))
        # NCCL 2.27.3 can list communicators and ranks that do not exist.
        if (member := _MEMBER.search(line)) and int(member[1]) < (each.size or 1 << 20):
            gpu = re.search(r"GPU (\d+)", line)
            pid = int(member[2]) if member[2] else None
            peer = Peer(member[3], pid, gpu[1] if gpu else f"of rank {member[1]}", int(member[1]))
            listing.append(peer)
            each.numbers[peer] = int(member[1])
    for each in report.communicators.values():  # before NCCL 2.26, ranks and processes are listed apart
        if len(report.silent) == len(each.silent) == 1 and each.silent[0].pid is None:
            each.silent = [replace(report.silent[0], rank=each.silent[0].rank)]
            each.numbers[each.silent[0]] = each.silent[0].rank or 0
    if not (sizes or report.communicators or report.silent):
        raise ValueError("the report is cut before its communicators")
    return report


def moved(reports: Sequence[Report]) -> bool | None:
    """None when the reports cannot tell."""
    if len(reports) < 2:
        return None
    before, after = reports[-2].launched, reports[-1].launched
    return before != after if before or after else None


def judge(report: Report, rank_of: Callable[[Peer], int | None]) -> Explanation | None:
    """None: every rank answers, and has launched as much as its peers."""
    blamed, causes = dict(_broken(report)), list[str]()
    if not blamed:
        blamed, causes = _by_counts(report) if not report.incomplete else ({}, [])
    if not (blamed or causes):
        causes = [text for fault, text in _UNNAMED.items() if fault in report.faults][:1]
    culprits = []
    for peer, what in blamed.items():
        rank = rank_of(peer)
        member = f", rank {peer.rank} of its communicator" if rank is None and peer.rank is not None else ""
        culprits.append(
            Culprit(rank, peer.host, what + (f" (process {peer.pid}{member})" if peer.pid else ""))
        )
    return Explanation("hung", tuple(culprits), tuple(causes)) if culprits or causes else None


def _broken(report: Report) -> Iterator[tuple[Peer, str]]:
    silent = [peer for each in report.communicators.values() for peer in each.silent]
    named = {peer.pid for peer in silent}
    for peer in [*silent, *(each for each in report.silent if named.isdisjoint((each.pid, None)))]:
        yield peer, "does not answer NCCL's RAS, so it is stopped, dead or cut off"
    for each in () if report.incomplete else report.communicators.values():
        if 2 * len(each.failed) <= each.size:
            yield from ((peer, "has an NCCL error") for peer in each.failed)
        if not each.failed and 2 * each.left <= each.size:
            yield from ((peer, "has left a communicator, or never joined it") for peer in each.outside)


def _by_counts(report: Report) -> tuple[dict[Peer, str], list[str]]:
    """A rank that is behind in one communicator is not to blame if it waits in another."""
    behind: dict[Peer, tuple[int, str]] = {}
    waiting: set[Peer] = set()
    causes = []
    for each in sorted(report.communicators.values(), key=lambda each: each.size):
        uneven = {name: levels for name, levels in each.levels.items() if len(levels) > 1}
        if odd := _other_collective(uneven):
            return odd, []
        for collective, levels in uneven.items():
            usual = max(levels, key=lambda level: (level.size, level.launched))
            late = [
                (p, lower.launched)
                for lower in levels
                if lower.launched < usual.launched
                for p in lower.peers
            ]
            waiting.update(p for level in levels if level.launched >= usual.launched for p in level.peers)
            if len(uneven) > 1 and _crossed(uneven):
                causes = ["The ranks called different collectives. RAS cannot tell which side is wrong."]
            elif not late:
                causes = [_undecided(collective, levels)]
            else:
                for peer, count in late:
                    what = f"has launched {count} {collective} calls, and its peers {usual.launched}"
                    behind.setdefault(peer, (each.size, what))
    if not behind:
        return {}, causes
    free = {peer: pair for peer, pair in behind.items() if peer not in waiting}
    if not free:
        return {}, ["Every rank that is behind in one communicator waits in another. RAS cannot tell more."]
    # RAS counts no send or receive, so a rank that waits for another pipeline stage looks late too.
    smallest = min(size for size, _ in free.values())
    return {peer: what for peer, (size, what) in free.items() if size == smallest}, []


def _undecided(collective: str, levels: Sequence[Level]) -> str:
    top = max(levels, key=lambda level: level.launched)
    ahead = words.ranks(peer.rank or 0 for peer in top.peers) if top.peers else plural(top.size, "rank")
    return (
        f"In one communicator, {ahead} launched more {collective} calls than the rest. RAS cannot tell why."
    )


def _crossed(uneven: dict[str, list[Level]]) -> bool:
    """Some rank leads in one collective and trails in another."""
    ordered = [sorted(levels, key=lambda level: level.launched) for levels in uneven.values()]
    return not {p for levels in ordered for p in levels[-1].peers}.isdisjoint(
        p for levels in ordered for p in levels[0].peers
    )


def _other_collective(uneven: dict[str, list[Level]]) -> dict[Peer, str]:
    """Ranks that lead most of their peers in one collective, and trail them in another."""
    more: dict[Peer, str] = {}
    fewer: dict[Peer, str] = {}
    for collective, levels in uneven.items():
        usual, *others = sorted(levels, key=lambda level: -level.size)
        for level in (each for each in others if each.size < usual.size):
            (more if level.launched > usual.launched else fewer).update(
                dict.fromkeys(level.peers, collective)
            )
    return {
        peer: f"called {more[peer]}, where its peers called {fewer[peer]}" for peer in more if peer in fewer
    }
