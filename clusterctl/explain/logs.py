"""A job's output: the first failure rather than its echoes, and what torch's watchdog says of a hang."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from clusterctl.bench.logs import causes
from clusterctl.bench.logs.reading import untag
from clusterctl.explain import words
from clusterctl.model.explanation import Culprit, Explanation
from clusterctl.model.hosts import short_name
from clusterctl.model.text import strip_colour

Speaker = tuple[str | None, int | None]  # a host and a rank

_N, _RANK = r"(-?\d{1,12})", r"(?P<rank>\d{1,7})"
_TIMEOUT = re.compile(rf"Rank {_N}\] Watchdog caught.*?SeqNum={_N}(?:, OpType=(\w+))?(?:, NumelIn={_N})?")
_PROGRESS = re.compile(
    rf"(?i)\[PG (?:ID \d+ PG GUID )?(\w+)\S* Rank {_N}\].*last enqueued (?:NCCL )?work: {_N},"
    rf"(?: last started NCCL work: -?\d+,)? last completed (?:NCCL )?work: {_N}"
)
_SIZE = re.compile(r"(?i)\bnranks (\d{1,6})\b")
_ENDINGS = (  # as Open MPI, Slurm and Cray's PALS report them
    re.compile(rf"process rank {_RANK} with PID \d+ on node (?P<host>\S+) exited on (?P<how>signal \d+)"),
    re.compile(
        rf"srun: error: (?P<host>\S+): task {_RANK}: "
        r"(?P<how>Killed|Segm\w+ fault|Bus error|Aborted|Out Of Memory)"
    ),
    re.compile(rf"(?<!\S)(?P<host>\S+): rank {_RANK} died from (?P<how>signal \d+)"),
)
_ASKED_TO_END = ("signal 15", "signal 2", "signal 1")
# Errors that follow from another rank's end, besides those that the table of signatures knows.
_ECHO = re.compile(
    r"SignalException|KeyboardInterrupt|DistNetworkError|DistStoreError|Broken ?[Pp]ipe"
    r"|communicator was aborted|TCPStore|dump signal|failure detected by watchdog"
)
_LAUNCHER = re.compile(r"elastic|exitcode|ChildFailedError|Terminated")
_WORTH_READING = re.compile(r"Rank |Traceback|[nN][rR]anks |GIL|Root Cause")
_UNMATCHED_CALLS = ("SEND", "RECV", "COALESCED")
_MOST_SPEAKERS = 1 << 17


@dataclass(frozen=True, slots=True)
class Failure:
    host: str | None
    rank: int | None
    quote: str
    # own: an exception or a known cause. ending: its launcher's word. vague: it looks like an error.
    kind: Literal["own", "ending", "vague"]


class Scan:
    """Feed it lines in order."""

    def __init__(self) -> None:
        self.size = 0  # the job's ranks, if known
        self.signs: causes.Signs = {}
        self.bystanders: set[Speaker] = set()  # their first error was an echo
        self._failures: dict[tuple[Speaker, str], Failure] = {}
        self._timeouts: dict[int, tuple[int, str]] = {}  # by rank: the call's number and name
        self._progress: dict[str, dict[int, tuple[int, int]]] = {}  # by group and rank: launched, completed
        self._locked: set[int] = set()
        self._in_traceback: set[Speaker] = set()
        self._threw = False
        self._root_cause: dict[str, str] | None = None

    def feed(
        self, text: str, number: int | None = None, host: str | None = None, rank: int | None = None
    ) -> None:
        text = strip_colour(text).replace("\t", " ").replace("\xa0", " ").replace("\0", "")
        signs = causes.match(line := untag(text))
        if not (signs or self._root_cause is not None or _WORTH_READING.search(line)):
            return
        named, labelled = causes.speaker(text)
        # Under torchrun, the rank that we started is a launcher, and torch's own label is the true one.
        who = host or named, labelled if rank is None or "[rank" in text[:200] else rank
        for sign in signs:
            self.signs.setdefault(sign, causes.Sighting(causes.quote(line, number), *who))
        if (
            max(map(len, (self._failures, self.bystanders, self._progress, self._in_traceback)))
            < _MOST_SPEAKERS
        ):
            self._watchdog(line, who[1])
            if not self._ending(line):
                self._error(line, number, who, signs)

    def _error(self, line: str, number: int | None, who: Speaker, signs: Sequence[causes.Signature]) -> None:
        errors = [each for each in signs if each.kind == "cause" or each.tag in ("error", "crash")]
        thrown = who in self._in_traceback and bool(signs) and re.search(r"\w(Error|Exception)(:|\s*$)", line)
        if "Traceback (most recent call last)" in line:
            self._in_traceback.add(who)
        elif thrown:
            self._in_traceback.discard(who)
            self._threw = True
        if any(each.tag == "echo" for each in signs) or (errors and _ECHO.search(line)):
            if (who, "own") not in self._failures:
                self.bystanders.add(who)
        elif errors and not _LAUNCHER.search(line) and not (any(who) and who in self.bystanders):
            own = (
                thrown
                or "CCL WARN" in line
                or ": Test " in line
                or any(each.kind == "cause" for each in errors)
            )
            failure = Failure(*who, causes.quote(line, number), "own" if own else "vague")
            self._failures.setdefault((who, failure.kind), failure)

    def _ending(self, line: str) -> bool:
        """A launcher's word that a rank died. torchrun spreads it over several lines."""
        found = next((each.groupdict() for each in (p.search(line) for p in _ENDINGS) if each), None)
        if "Root Cause (first observed failure)" in line:
            self._root_cause = {}
        elif self._root_cause is not None and (
            pair := re.search(r"\b(host|rank|exitcode) +: +(\S{1,80})", line)
        ):
            self._root_cause[pair[1]] = pair[2]
            if pair[1] == "exitcode":
                how = f"signal {pair[2][1:]}" if pair[2][0] == "-" else f"exit code {pair[2]}"
                found, self._root_cause = {**self._root_cause, "how": how}, None
        if found and found["how"] not in _ASKED_TO_END and re.fullmatch(r"\d{1,7}", found.get("rank", "")):
            who = found.get("host"), int(found["rank"])
            self._failures.setdefault(
                (who, "ending"), Failure(*who, f"it ended with {found['how']}", "ending")
            )
        return found is not None

    def _watchdog(self, line: str, rank: int | None) -> None:
        if timeout := _TIMEOUT.search(line):
            size = f" on {timeout[4]} values" if timeout[4] and "ALLTOALL" not in (timeout[3] or "") else ""
            rank = int(timeout[1]) if rank is None else rank
            self._timeouts.setdefault(rank, (int(timeout[2]), f"{timeout[3] or 'a collective'}{size}"))
            self.bystanders.add((None, rank))
        elif progress := _PROGRESS.search(line):
            rank = int(progress[2]) if rank is None else rank
            self._progress.setdefault(progress[1], {})[rank] = int(progress[3]), int(progress[4])
        elif "Could not acquire GIL" in line and rank is not None:
            self._locked.add(rank)
        elif size_found := _SIZE.search(line):
            self.size = max(self.size, int(size_found[1]))

    @property
    def shows_failure(self) -> bool:
        """A job that passed can print warnings and errors too."""
        ended = any(kind == "ending" for _, kind in self._failures)
        return bool(self._threw or ended or self.bystanders) or any(
            each.kind in ("fatal", "cause") for each in self.signs
        )

    def failure_of(self, host: str, rank: int | None) -> Failure | None:
        return self._failures.get(((host, rank), "own"))

    def first_failure(self) -> Failure | None:
        echoing = {rank for _, rank in self.bystanders} - {None}
        found = [
            each
            for each in self._failures.values()
            if each.kind == "own"
            or (each.rank not in echoing and (each.kind == "ending" or not self.bystanders))
        ]
        if self._timeouts:  # a waiter's end has many forms, so an error of no known rank proves nothing
            found = [each for each in found if each.rank is not None or each.host]
        first = min(found, key=lambda each: each.kind == "vague", default=None)
        # A rank's own line may lack the host or the rank, which its launcher gives later.
        for later in (each for each in found if each.kind == "ending"):
            same_host = not (first and first.host and later.host) or short_name(first.host) == short_name(
                later.host
            )
            if first and first.rank in (None, later.rank) and same_host:
                return replace(first, host=first.host or later.host, rank=later.rank)
        return first

    def advice(self) -> list[str]:
        """What the table of signatures knows. An echo says nothing once what it follows from is known."""
        signs, first = causes.applicable(self.signs), self.first_failure()
        explained = self._timeouts or (first and first.kind != "vague" and "CCL WARN" not in first.quote)
        guesses = {sign: seen for sign, seen in signs.items() if not (explained and sign.tag == "echo")}
        return causes.sentences(signs, "cause") or causes.sentences(guesses, "guess")

    def hang(self) -> Explanation | None:
        """What the watchdog's lines tell. A rank that times out is a waiter."""
        if not (self._timeouts or self._progress):
            return None
        blamed = dict.fromkeys(sorted(self._locked), "held Python's GIL, so it could not join the collective")
        blamed = self._idle() | blamed
        said, waiters = [], list[int]()
        if self._timeouts:
            (number, call), waiters = words.sides(self._timeouts)[0]
            said.append(words.sentence(f"{words.ranks(waiters)} timed out in {call} (call {number})"))
            if not blamed and all(each == number for each, _ in self._timeouts.values()):
                blamed = self._odd(call)
        if not blamed and 0 < self.size == len(waiters):
            said.append(words.NETWORK)
        elif not blamed:
            said.append(
                "A rank that times out is waiting for another, and this output cannot tell for which."
                " Give `explain` the flight recorder's dumps too."
            )
        return Explanation(
            "hung", tuple(Culprit(rank, None, what) for rank, what in blamed.items()), tuple(said)
        )

    def _idle(self) -> dict[int, str]:
        """Ranks with nothing pending in a group whose other members wait in a later call."""
        idle = {}
        for counts in self._progress.values():
            awaited = [max(done, 0) + 1 for launched, done in counts.values() if launched > done]
            if len(self._progress) == 1:
                awaited += [number for number, _ in self._timeouts.values()]
            for rank, (launched, done) in counts.items():
                if launched == done < min(awaited, default=done) and rank not in self._timeouts:
                    idle[rank] = f"never launched call {min(awaited)}, in which others wait"
        return idle

    def _odd(self, usual: str) -> dict[int, str]:
        """When all timeouts are in the same call: those that made another, or the few that printed none."""
        calls = {
            rank: call for rank, (_, call) in self._timeouts.items() if not call.startswith(_UNMATCHED_CALLS)
        }
        if calls and (odd := words.odd_ones(calls)):
            return odd
        silent = sorted(set(range(self.size)) - self._timeouts.keys())
        few = len(silent) <= max(1, self.size // 4)
        return dict.fromkeys(
            silent if few else (), f"printed no timeout, while the others timed out in {usual}"
        )
