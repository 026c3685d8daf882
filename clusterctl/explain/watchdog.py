"""What torch's own lines say of a hang. A rank that times out is a waiter."""

import re
from collections.abc import Mapping

from clusterctl.explain import words
from clusterctl.model.explanation import Culprit, Explanation

_N, _RANKS = r"(-?\d{1,12})", r"(\d{1,7}(?:, ?\d{1,7})*)"
_TIMEOUT = re.compile(rf"Rank {_N}\] Watchdog caught.*?SeqNum={_N}(?:, OpType=(\w+))?(?:, NumelIn={_N})?")
_PROGRESS = re.compile(
    rf"(?i)\[PG (?:ID \d+ PG GUID )?(\w+)(?: ?\(\w*\))? Rank {_N}\].*last enqueued (?:NCCL )?work: {_N},"
    rf"(?: last started NCCL work: -?\d+,)? last completed (?:NCCL )?work: {_N}"
)
_STUCK = re.compile(rf"Rank {_N}\].*(watchdog got stuck|Heartbeat monitor timed out)")
# Here torch names the late ranks itself, by their numbers in the group.
_NO_ID = re.compile(rf"\[{_N}\] is setting up NCCL communicator.* from \[0\] .* by key '\d+'")
_BARRIER = re.compile(rf"Ranks? {_RANKS} failed to pass monitoredBarrier")
_DESYNC = re.compile(rf"\[{_RANKS}\] (?:finished collective #\d+, but didn't join|are the lagging ranks)")
_UNMATCHED_CALLS = ("SEND", "RECV", "COALESCED")


class Watchdog:
    def __init__(self) -> None:
        self.waiters: set[int] = set()
        self.aborted: set[int] = set()  # torch ends these because of the hang, whoever caused it
        self._timeouts: dict[int, tuple[int, str]] = {}  # by rank: the call's number and name
        self._progress: dict[str, dict[int, tuple[int, int]]] = {}  # by group and rank: launched, completed
        self._locked: set[int] = set()
        self._stuck: set[int] = set()
        self._late: dict[int, str] = {}
        self._unsure = False  # some numbers are those of a smaller group, so calls cannot be compared

    def feed(self, line: str, label: int | None) -> None:
        """`label` is the speaker's rank in the job, if known."""
        if found := _TIMEOUT.search(line):
            size = f" on {found[4]} values" if found[4] and "ALLTOALL" not in (found[3] or "") else ""
            rank = self._speaker(int(found[1]), label)
            self._timeouts.setdefault(rank, (int(found[2]), f"{found[3] or 'a collective'}{size}"))
            self.waiters.add(rank)
        elif found := _PROGRESS.search(line):
            rank = self._speaker(int(found[2]), label)
            self._progress.setdefault(found[1], {})[rank] = int(found[3]), int(found[4])
            if "dump signal" in line or "timeout signal" in line:
                self.aborted.add(rank)
        elif found := _STUCK.search(line):
            self._stuck.add(rank := self._speaker(int(found[1]), label))
            self.aborted.add(rank)
        elif "Could not acquire GIL" in line and label is not None:
            self._locked.add(label)
        elif found := _NO_ID.search(line):
            self.waiters.add(self._speaker(int(found[1]), label))
            self._name("0", "has not started a communicator that other ranks wait to join")
        elif found := _BARRIER.search(line):
            self.waiters.add(self._speaker(0, label))
            self._name(found[1], "did not reach monitored_barrier in time")
        elif "joined but didn't finish" in line:  # then those that finished are not the last
            self._unsure = True
        elif found := _DESYNC.search(line):
            self._name(found[1], "has not joined the collective, says torch's desync report")

    def _speaker(self, in_group: int, label: int | None) -> int:
        self._unsure |= label not in (None, in_group)
        return in_group if label is None else label

    def _name(self, ranks: str, what: str) -> None:
        self._late |= dict.fromkeys(map(int, ranks.split(",")), what)

    def verdict(self, size: int, hosts: Mapping[int, str]) -> Explanation | None:
        """`size` is the job's number of ranks, or 0."""
        if not (self.waiters or self._progress or self._stuck):
            return None
        locked = dict.fromkeys(sorted(self._locked), "held Python's GIL, so it could not join the collective")
        blamed = ({} if self._unsure else self._late) | self._idle() | locked
        said, together = [], list[int]()
        if self._timeouts:
            (number, call), together = words.sides(self._timeouts)[0]
            said.append(words.sentence(f"{words.ranks(together)} timed out in {call} (call {number})"))
            if not (blamed or self._unsure) and all(each == number for each, _ in self._timeouts.values()):
                blamed = self._odd(call, size)
        if self._stuck:
            stuck = f"torch's watchdog got stuck on {words.ranks(self._stuck)}"
            said.append(f"{stuck}, usually in a CUDA or NCCL call that does not return.")
        if not blamed and 0 < size == len(together):
            said.append(words.NETWORK)
        elif not blamed:
            said.append(
                "A rank that times out is waiting for another, and this output cannot tell for which."
                " Give `explain` the flight recorder's dumps too."
            )
        culprits = tuple(Culprit(rank, hosts.get(rank), what) for rank, what in blamed.items())
        return Explanation("hung", culprits, tuple(said))

    def _idle(self) -> dict[int, str]:
        """Ranks with nothing pending in a group whose other members wait in a later call."""
        idle = {}
        for counts in self._progress.values():
            awaited = [max(done, 0) + 1 for launched, done in counts.values() if launched > done]
            if len(self._progress) == 1 and not self._unsure:
                awaited += [number for number, _ in self._timeouts.values()]
            first = min(awaited, default=-1)
            for rank, (launched, done) in counts.items():
                if launched == done < first and awaited and rank not in self._timeouts:
                    idle[rank] = f"never launched call {first}, in which others wait"
        return idle

    def _odd(self, usual: str, size: int) -> dict[int, str]:
        """When all timeouts are in the same call: those that made another, or the few that printed none."""
        calls = {
            rank: call for rank, (_, call) in self._timeouts.items() if not call.startswith(_UNMATCHED_CALLS)
        }
        if calls and (odd := words.odd_ones(calls)):
            return odd
        pending = {r for each in self._progress.values() for r, (made, done) in each.items() if made > done}
        silent = sorted(set(range(size)) - self._timeouts.keys() - pending)
        few = len(silent) <= max(1, size // 4)
        return dict.fromkeys(
            silent if few else (), f"printed no timeout, while the others timed out in {usual}"
        )
