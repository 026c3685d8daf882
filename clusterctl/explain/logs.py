"""A job's output: the first failure rather than its echoes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from clusterctl.bench.logs import causes
from clusterctl.bench.logs.reading import untag
from clusterctl.explain.watchdog import Watchdog
from clusterctl.model.explanation import Explanation
from clusterctl.model.hosts import short_name
from clusterctl.model.text import strip_colour

Speaker = tuple[str | None, int | None]  # a host and a rank
# own: an exception or a known cause. killed, ended: its launcher's word, for a signal or any other end.
# warning: NCCL's complaint that no row knows; it may be an echo or harmless. vague: it looks like an error.
Kind = Literal["own", "killed", "ended", "warning", "vague"]

_WEIGHTS = {"own": 2, "killed": 2, "ended": 1, "warning": 1, "vague": 0}
_RANK = r"(?P<rank>\d{1,7})"
_MEMBER = re.compile(r"(?i)\brank (\d{1,6}) nranks (\d{1,6})\b")
_LISTED = re.compile(r"Rank +(\d{1,7}) .*Pid +(\d+) on +(\S+) device +(\d+)")  # by nccl-tests
_ENDINGS = tuple(  # as Open MPI, Slurm, Cray's PALS, Lightning and MPI_Abort report them
    map(
        re.compile,
        (
            rf"process rank {_RANK} with PID \d+ on node (?P<host>\S+) exited on ?(?P<how>signal \d+|\s*$)",
            rf"srun: error: (?P<host>\S+): task {_RANK}: "
            r"(?P<how>Killed|Segm\w+ fault|Bus error|Aborted|Out Of Memory)",
            rf"(?<!\S)(?P<host>\S+): rank {_RANK} died from (?P<how>signal \d+)",
            rf"\[rank: {_RANK}\] Child process with PID \d+ terminated with code (?P<code>-?\d+)",
            rf"(?P<how>MPI_ABORT) was invoked on rank {_RANK} in communicator MPI_COMM_WORLD",
        ),
    )
)
_ASKED_TO_END = ("signal 15", "signal 2", "signal 1")
_GAVE_UP = ("exit code", "signal 6", "Aborted", "MPI_ABORT", "a signal")  # as ranks do after an echo too
# Errors that follow from another rank's end, besides those that the table of signatures knows.
_ECHO = re.compile(
    r"SignalException|KeyboardInterrupt|DistNetworkError|DistStoreError|Broken ?[Pp]ipe"
    r"|communicator was aborted|TCPStore|dump signal|failure detected by watchdog"
)
_FROM_NCCL = re.compile(r"CCL WARN|\d WARN |NCCL [Ee]rror|NCCL failure|nccl[A-Z]\w+Error")
_LAUNCHER = re.compile(r"elastic|exitcode|ChildFailedError|ProcessExitedException|Terminated")
_ONLY_A_WARNING = re.compile(r"\[W[\d ]|\bW\d{4} \d\d:|\bWARNING\b")  # as glog and Python's logging mark it
_WORTH_READING = re.compile(
    r"Ranks? |ranks |\[rank: |Traceback|GIL|Root Cause|collective #|Exception ignored"
)
_MOST_SPEAKERS = 1 << 17


@dataclass(frozen=True, slots=True)
class Failure:
    host: str | None
    rank: int | None
    quote: str
    kind: Kind


class Scan:
    """Feed it lines in order."""

    def __init__(self) -> None:
        self.size = 0  # the job's ranks, if known
        self.signs: causes.Signs = {}
        self._echoed: set[Speaker] = set()  # their first error was an echo
        self._failures: dict[tuple[Speaker, Kind], Failure] = {}
        self._watchdog = Watchdog()
        self._members: dict[tuple[str, ...], tuple[int, int]] = {}  # by host, pid and GPU: ranks, and its own
        self._listed: dict[tuple[str, ...], int] = {}
        self._tracebacks: dict[Speaker, bool] = {}  # those under way; False if Python said that it ignores it
        self._threw = False
        self._root_cause: dict[str, str] | None = None

    def feed(
        self, text: str, number: int | None = None, host: str | None = None, rank: int | None = None
    ) -> None:
        text = strip_colour(text).replace("\t", " ").replace("\xa0", " ").replace("\0", "")
        signs = causes.match(line := untag(text))
        if not (signs or self._root_cause is not None or _WORTH_READING.search(line)):
            return
        if max(map(len, (self._failures, self._echoed, self._members, self._tracebacks))) >= _MOST_SPEAKERS:
            return
        named, labelled = causes.speaker(text)
        # Under torchrun, the rank that we started is a launcher, and torch's own label is the true one.
        rank = labelled if rank is None or causes.TORCH_LABEL.search(text) else rank
        self._watchdog.feed(line, rank)
        member = self._member(line)
        who = host or named, member if rank is None else rank
        if self._ending(line) or not _ONLY_A_WARNING.search(line):
            for sign in signs:
                self.signs.setdefault(sign, causes.Sighting(causes.quote(line, number), *who))
            self._error(line, number, who, signs)

    def _member(self, line: str) -> int | None:
        """The rank that printed a message of NCCL's, by what it said on joining its largest communicator."""
        origin, joined = causes.ORIGIN.search(line), _MEMBER.search(line)
        if (listed := _LISTED.search(line)) and len(self._listed) < _MOST_SPEAKERS:
            self._listed[listed[3], listed[2], listed[4]] = int(listed[1])
        if origin and origin.groups() in self._listed and not joined:
            return self._listed[origin.groups()]
        if joined:
            self.size = max(self.size, int(joined[2]))
            if origin and int(joined[2]) == self.size:
                self._members[origin.groups()] = self.size, int(joined[1])
            return None
        size, rank = self._members.get(origin.groups(), (0, 0)) if origin else (0, 0)
        return rank if 0 < size == self.size >= len(self._members) else None

    @property
    def hosts(self) -> dict[int, str]:
        """Empty when NCCL's communicators are smaller than the job, so that their ranks are not the job's."""
        known = {rank: origin[0] for origin, (size, rank) in self._members.items() if size == self.size}
        return known if len(known) == len(self._members) else {}

    def _error(self, line: str, number: int | None, who: Speaker, signs: Sequence[causes.Signature]) -> None:
        errors = [each for each in signs if each.kind == "cause" or each.tag in ("error", "crash")]
        thrown = False
        if "Traceback (most recent call last)" in line or "Exception ignored" in line:
            self._tracebacks.setdefault(who, "Traceback" in line)
            return
        if who in self._tracebacks and re.search(r"\w(Error|Exception)(:|\s*$)", line):
            if not (thrown := self._tracebacks.pop(who)):
                return
            self._threw = True
        if any(each.tag == "echo" for each in signs) or (errors and _ECHO.search(line)):
            if (who, "own") not in self._failures:
                self._echoed.add(who)
        elif (errors or thrown) and not (_LAUNCHER.search(line) or self._waits(who) or "srun: " in line):
            known = any(each.kind == "cause" and each.tag != "peer" for each in errors)
            kind: Kind = "own" if known or thrown or ": Test " in line else "vague"
            kind = "warning" if not known and _FROM_NCCL.search(line) else kind
            self._failures.setdefault((who, kind), Failure(*who, causes.quote(line, number), kind))

    def _waits(self, who: Speaker) -> bool:
        return (any(who) and who in self._echoed) or who[1] in self._watchdog.waiters

    def _ending(self, line: str) -> bool:
        """A launcher's word that a rank died. torchrun spreads it over several lines."""
        found = next((each.groupdict() for each in (p.search(line) for p in _ENDINGS) if each), None)
        if "Root Cause (first observed failure)" in line:
            self._root_cause = {}
        elif self._root_cause is not None and (
            pair := re.search(r"\b(host|rank|exitcode) +: +(\S{1,80})", line)
        ):
            self._root_cause[pair[1].removeprefix("exit")] = pair[2]
            if pair[1] == "exitcode":
                found, self._root_cause = self._root_cause, None
        if not (found and re.fullmatch(r"\d{1,7}", found.get("rank", ""))):
            return False
        how = found.get("how", "").strip() or "a signal"
        if code := found.get("code"):
            how = f"signal {code[1:]}" if code[0] == "-" else f"exit code {code}"
        if how not in _ASKED_TO_END:
            who = found.get("host"), int(found["rank"])
            kind: Kind = "ended" if how.startswith(_GAVE_UP) else "killed"
            self._failures.setdefault((who, kind), Failure(*who, f"it ended with {how}", kind))
        return True

    @property
    def bystanders(self) -> set[int | None]:
        """Ranks whose failure follows from another's. None stands for those of unknown rank."""
        return {*(rank for _, rank in self._echoed), *self._watchdog.waiters, *self._watchdog.aborted}

    @property
    def shows_failure(self) -> bool:
        """A job that passed can print warnings and errors too."""
        ended = any(kind in ("killed", "ended") for _, kind in self._failures)
        fatal = any(each.kind in ("fatal", "cause") for each in self.signs)
        return bool(self._threw or ended or fatal or self.bystanders)

    def failure_of(self, host: str, rank: int | None, kind: Kind = "own") -> Failure | None:
        return self._failures.get(((host, rank), kind))

    def first_failure(self) -> Failure | None:
        bystanders = self.bystanders
        found = [each for each in self._failures.values() if self._counts(each, bystanders)]
        first = max(found, key=lambda each: _WEIGHTS[each.kind], default=None)
        if first is None:
            return None
        # A rank's own line may lack the host or the rank, which its launcher gives later.
        for later in (each for each in self._failures.values() if each.kind in ("killed", "ended")):
            apart = first.host and later.host and short_name(first.host) != short_name(later.host)
            if first.rank in (None, later.rank) and later.rank not in bystanders and not apart:
                first = replace(first, host=first.host or later.host, rank=later.rank)
        return replace(first, host=first.host or (None if first.rank is None else self.hosts.get(first.rank)))

    def _counts(self, failure: Failure, bystanders: set[int | None]) -> bool:
        """Whether it can be the first, given who only waited."""
        hung = bool(self._watchdog.waiters)
        if failure.kind == "own":  # a waiter's end has many forms, so it must be known whose this is
            return not hung or failure.rank is not None or bool(failure.host)
        if failure.kind == "vague":
            return not bystanders
        if failure.rank is not None and failure.rank in bystanders:
            return False
        if failure.kind == "warning":
            return not hung and (failure.host, failure.rank) not in self._echoed
        return failure.kind == "killed" or not (hung or None in bystanders)

    def advice(self) -> list[str]:
        """What the table of signatures knows. An echo says nothing once what it follows from is known."""
        signs, first = causes.applicable(self.signs), self.first_failure()
        explained = self._watchdog.waiters or (first and first.kind in ("own", "killed"))
        guesses = {sign: seen for sign, seen in signs.items() if not (explained and sign.tag == "echo")}
        warnings = [
            f"NCCL's first warning{f', from {each.host}' if each.host else ''}: {each.quote}"
            for each in self._failures.values()
            if first is None and "CCL WARN" in each.quote
        ]
        return causes.sentences(signs, "cause") or [*warnings[:1], *causes.sentences(guesses, "guess")]

    def hang(self) -> Explanation | None:
        return self._watchdog.verdict(self.size, self.hosts)
