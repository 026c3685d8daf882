"""Who waits for whom, from every rank's flight recorder.

A rank's oldest pending call says whom it waits for. The guilty ranks are waited for, and wait for nobody.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from clusterctl.explain import words
from clusterctl.explain.recorder import Call, Dump
from clusterctl.model.explanation import Culprit, Explanation

_NEEDS_ALL = re.compile("all|reduce_scatter")  # no rank can finish these before every rank has sent its part


@dataclass(frozen=True, slots=True)
class _Attendance:
    """Where each member of a group is, seen from one of its collectives."""

    inside: list[int]  # it is their oldest pending call
    late: list[int]  # they have not launched it, or must first finish an older call
    past: list[int]
    unknown: list[int]  # they left no dump


def judge(dumps: Mapping[int, Dump], damaged: Collection[int] = ()) -> Explanation | None:
    """None: no call is pending. `damaged` ranks wrote a dump that cannot be read."""
    return _Job(dumps, damaged).verdict() if any(dump.pending for dump in dumps.values()) else None


def everyone(dumps: Mapping[int, Dump]) -> set[int]:
    lists = {id(group.members): group.members for dump in dumps.values() for group in dump.groups.values()}
    return set(dumps).union(*lists.values())


class _Job:
    def __init__(self, dumps: Mapping[int, Dump], damaged: Collection[int]) -> None:
        self.dumps, self.damaged = dumps, damaged
        self.groups = {name: group for dump in dumps.values() for name, group in dump.groups.items()}
        self.oldest = {rank: dump.pending[0] for rank, dump in sorted(dumps.items()) if dump.pending}
        self.attendance = cache(self._attendance)
        self.blamed: dict[int, str] = {}
        self.causes: list[str] = []

    def verdict(self) -> Explanation:
        collectives = {(c.group, c.number): c for c in self.oldest.values() if not c.point_to_point}
        for call in collectives.values():
            self._judge_call(call)
        for rank in self.oldest:
            self._judge_queue(rank)
        waited_for = self._waited_for()
        for rank, (call, waiters) in waited_for.items():
            if rank in self.dumps and rank not in self.oldest:
                last = self.dumps[rank].last
                after = f"; its last call was {last.name} from {last.source}" if last and last.source else ""
                what = f"has not joined {self._title(call)}, where {words.wait(waiters)}{after}"
                self.blamed.setdefault(rank, what)
        self._judge_absent({rank: pair for rank, pair in waited_for.items() if rank not in self.dumps})
        if not self.blamed and not self.causes:
            places = words.sides({rank: self._title(call) for rank, call in self.oldest.items()})
            listed = "; ".join(f"{words.wait(numbers)} in {title}" for title, numbers in places[:4])
            self.causes = [
                f"The ranks wait for each other: {listed}.",
                "The evidence names no rank. Look for calls made in different orders, then at the network.",
            ]
        culprits = tuple(Culprit(rank, None, what) for rank, what in sorted(self.blamed.items()))
        # Beside a culprit, a group that waits as one may only be held up by it, in a way that no dump shows.
        causes = dict.fromkeys(each for each in self.causes if not (culprits and each == words.NETWORK))
        return Explanation("hung", culprits, tuple(causes)[:8])

    def _judge_call(self, call: Call) -> None:
        """A collective can be stuck though nobody is late for it."""
        found, key = self.attendance(call.group, call.number), (call.group, call.number)
        made = {
            r: self.dumps[r].calls[key]
            for r in self._members(call.group)
            if r in self.dumps and key in self.dumps[r].calls
        }
        calls = {rank: each.name for rank, each in made.items()}
        if len(set(calls.values())) == 1:
            calls = {rank: f"{each.name} on {each.data}" for rank, each in made.items()}
        unstarted = [rank for rank in found.inside if not self.oldest[rank].started]
        if len(set(calls.values())) > 1:
            odd = words.odd_ones(calls)
            self.blamed |= {
                rank: f"{what} (call {call.number} of {self._group(call)})" for rank, what in odd.items()
            }
            self.causes += [] if odd else [words.disagreement(calls)]
        elif found.late or (found.unknown and len(found.inside) > len(found.past)):
            return
        elif len(found.inside) <= len(found.past):
            self.blamed |= dict.fromkeys(found.inside, self._overtaken(call, found.past))
        elif 0 < len(unstarted) <= len(found.inside) / 2:
            what = f"has launched {self._title(call)}, but its GPU has not started it as its peers' have"
            self.blamed |= dict.fromkeys(unstarted, what)
        else:
            who = "All ranks wait" if len(found.inside) == len(self.dumps) else words.wait(found.inside)
            self.causes += [words.sentence(f"{who} in {self._title(call)}"), words.NETWORK]

    def _judge_queue(self, rank: int) -> None:
        """A stopped GPU shows in any of its groups: most peers have finished a call that it has not."""
        for call in self.dumps[rank].pending:
            if call.point_to_point or not _NEEDS_ALL.match(call.name):
                continue
            found = self.attendance(call.group, call.number)
            if found.past and len(found.inside) + len(found.late) <= len(found.past) + len(found.unknown):
                theirs = self.dumps[found.past[0]].calls.get((call.group, call.number), call)
                if (theirs.name, theirs.data) == (call.name, call.data):
                    self.blamed.setdefault(rank, self._overtaken(call, found.past))

    def _overtaken(self, call: Call, past: list[int]) -> str:
        what = f"is still in {self._title(call)}, which {words.ranks(past)} finished"
        return f"{what}, so its GPU has probably stopped"

    def _judge_absent(self, absent: Mapping[int, tuple[Call, list[int]]]) -> None:
        """Dumps get lost, so a rank without one is named only when nothing else explains the hang."""
        if not absent:
            return
        few = len(absent) <= max(1, len(self.dumps) // 3)
        if few and not (self.blamed or self.causes or set(absent) & set(self.damaged)):
            for rank, (call, waiters) in absent.items():
                self.blamed[rank] = f"left no dump, and {words.wait(waiters)} in {self._title(call)}"
        else:
            call, waiters = next(iter(absent.values()))
            if not self.blamed:
                self.causes.append(words.sentence(f"{words.wait(waiters)} in {self._title(call)}"))
            self.causes.append(f"The evidence cannot clear {words.ranks(absent)}, for want of a dump.")

    def _waited_for(self) -> dict[int, tuple[Call, list[int]]]:
        """Each such rank, with the call that says most: one at the front of its waiters' queues."""
        waiters: dict[tuple[bool, str, int, int | None], tuple[Call, list[int]]] = {}
        for rank, dump in sorted(self.dumps.items()):
            firsts = {(call.group, call.point_to_point, call.peer): call for call in reversed(dump.pending)}
            for call in firsts.values():
                key = call is not dump.pending[0], call.group, call.number, call.peer
                waiters.setdefault(key, (call, []))[1].append(rank)
        found: dict[int, tuple[Call, list[int]]] = {}
        for _, (call, numbers) in sorted(
            waiters.items(), key=lambda pair: (pair[0][0], pair[1][0].point_to_point)
        ):
            for rank in self._awaited(call):
                found.setdefault(rank, (call, numbers))
        return found

    def _awaited(self, call: Call) -> Iterator[int]:
        if not call.point_to_point:
            found = self.attendance(call.group, call.number)
            yield from (*found.late, *found.unknown)
        elif call.peer is not None:
            yield call.peer
        elif not any(each.peer is not None for dump in self.dumps.values() for each in dump.pending[:1]):
            yield from self._members(call.group)

    def _attendance(self, group: str, number: int) -> _Attendance:
        places = defaultdict(list)
        for rank in self._members(group):
            dump = self.dumps.get(rank)
            pending = [c for c in dump.pending if c.group == group and not c.point_to_point] if dump else []
            if dump is None:
                place = "unknown"
            elif not pending:
                place = "past" if dump.launched.get((group, False), -1) >= number else "late"
            elif pending[0].number != number:
                place = "past" if pending[0].number > number else "late"
            else:
                place = "inside" if pending[0] is dump.pending[0] else "late"
            places[place].append(rank)
        return _Attendance(*(places[name] for name in ("inside", "late", "past", "unknown")))

    def _members(self, group: str) -> Collection[int]:
        """torch lists no ranks for the group of the whole job, in some versions."""
        listed = self.groups[group].members if group in self.groups else ()
        if listed or (group != "0" and group not in self.groups):
            return listed or [rank for rank, dump in self.dumps.items() if (group, False) in dump.launched]
        return range(max(self.dumps) + 1) if max(self.dumps) < 1 << 20 else self.dumps.keys()

    def _group(self, call: Call) -> str:
        title = self.groups[call.group].title if call.group in self.groups else ""
        return f"group {call.group}" + (f" ({title})" if title not in ("", "undefined") else "")

    def _title(self, call: Call) -> str:
        return f"{call.name} {call.number} of {self._group(call)}"
