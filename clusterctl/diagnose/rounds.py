"""Which pairs to measure next, until every host has a verdict."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from clusterctl.diagnose.judge import judge
from clusterctl.diagnose.levels import THRESHOLD, Pair, Sample
from clusterctl.model.hosts import fold
from clusterctl.model.records import Diagnosis
from clusterctl.model.units import plural

USUAL_ROUNDS = 3
MAX_ROUNDS = 8
_CONTROLS = 4  # healthy pairs run beside the retests, to show what is normal at that moment
_SMALL_GROUP = 8

# Given a round's number and its disjoint pairs. Fewer samples than pairs means that it was interrupted.
Measure = Callable[[int, Sequence[Pair]], Iterable[Sample]]


def investigate(
    groups: Sequence[Sequence[str]],
    measure: Measure,
    *,
    all_pairs: bool = False,
    threshold: float = THRESHOLD,
    max_rounds: int | None = None,
) -> Diagnosis:
    """Diagnose groups of like hosts, pairing each only within its group.

    `max_rounds` counts the rounds that follow the sweep of `all_pairs`. Without it, a small cluster,
    whose few runs tell little of its noise, does not go past the third for doubts that are small beside
    what has been confirmed.
    """
    hosts = [host for group in groups for host in group]
    group_of = {host: number for number, group in enumerate(groups) for host in group}
    samples: list[Sample] = []

    def run(number: int, pairs: Sequence[Pair]) -> bool:
        measured = list(measure(number, pairs))
        samples.extend(
            replace(each, round=number, like=(group_of[each.pair[0]], each.like)) for each in measured
        )
        return len(measured) == len(pairs)

    sweeps = [list(round_robin(group)) for group in groups] if all_pairs else []
    swept = max(map(len, sweeps), default=0)
    going = all(
        run(index + 1, [pair for sweep in sweeps if index < len(sweep) for pair in sweep[index]])
        for index in range(swept)
    )
    found = judge(samples, hosts, threshold)
    notes = [f"{fold(group)} has no like host to be paired with" for group in groups if len(group) == 1]
    while going and (pairs := [pair for group in groups for pair in _Round(group, found).pairs()]):
        done = found.rounds - swept
        enough = (
            not max_rounds and done >= USUAL_ROUNDS and len(hosts) <= _SMALL_GROUP and _lesser_doubts(found)
        )
        if enough or done >= (max_rounds or MAX_ROUNDS):
            notes.append(
                f"stopped after {plural(done, 'round')} with questions open; --max-rounds allows more"
            )
            found = _set_aside(found) if enough else found
            break
        going = run(found.rounds + 1, pairs)
        found = judge(samples, hosts, threshold)
    if not going:
        notes.append("interrupted: the findings rest on the runs that had finished")
    return replace(found, notes=(*found.notes, *notes))


def _lesser_doubts(found: Diagnosis) -> bool:
    """Whether every host has run, and all that no confirmed suspect explains is nearer to the fastest pair
    than to the slowest."""
    culprits = [set(each.hosts) for each in found.suspects if each.confirmed]
    rest = [each for each in found.pairs if not any(hosts <= set(each.hosts) for hosts in culprits)]
    figures = [each.busbw for each in found.pairs if each.busbw]
    if not figures or not set(found.undecided) <= {host for each in rest for host in each.hosts}:
        return False
    middle = math.sqrt(min(figures) * max(figures))
    return bool(culprits) and all((each.busbw or 0) > middle for each in rest)


def _set_aside(found: Diagnosis) -> Diagnosis:
    """What was not retested is not named as a suspect."""
    doubts = [each for each in found.suspects if not each.confirmed]
    return replace(
        found,
        suspects=tuple(each for each in found.suspects if each.confirmed),
        undecided=(*found.undecided, *(each.hosts[0] for each in doubts if each.kind == "host")),
        notes=(*found.notes, *(f"left open, as it may be noise: {each.evidence[0]}" for each in doubts)),
    )


def round_robin(hosts: Sequence[str]) -> Iterator[list[Pair]]:
    """Every pair once, in rounds of disjoint pairs: one host stays put while the others circle it."""
    circle: list[str | None] = [*hosts, None] if len(hosts) % 2 else list(hosts)
    for _ in range(len(circle) - 1 if len(hosts) > 1 else 0):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        yield [(first, second) for first, second in facing if first and second]
        circle.insert(1, circle.pop())


class _Round:
    """One group's next round."""

    def __init__(self, group: Sequence[str], found: Diagnosis) -> None:
        self._found = found
        self._place = {host: index for index, host in enumerate(group)}
        self._records = [record for record in found.pairs if record.hosts[0] in self._place]
        self._met: dict[str, Counter[str]] = defaultdict(Counter)
        self._best: dict[str, float] = {}
        for record in self._records:
            self._best |= {host: max(self._best.get(host, 0), record.busbw or 0) for host in record.hosts}
            first, second = record.hosts
            self._met[first][second] += 1
            self._met[second][first] += 1
        self._free = dict.fromkeys(group)
        self._healthy = set(found.healthy)
        self._blamed = {each.hosts[0] for each in found.suspects if each.kind == "host"}
        self._chosen: list[Pair] = []

    def pairs(self) -> list[Pair]:
        # Pairs that each hold one slow host all look alike, so everyone changes partners once; in a small
        # group, where two pairings can both be unlucky, twice.
        size = len(self._place)
        opening = self._found.rounds < (1 if size == 2 else 3 if size <= _SMALL_GROUP else 2)
        links, doubtful = self._open_links(), self._open_hosts()
        if size < 2 or not (opening or links or doubtful) or self._hopeless():
            return []
        for first, second in links:
            if first in self._free and second in self._free:
                self._take(first, second)
        if self._needs_controls():
            self._pair_up(self._free_healthy(), 1)
        for host in doubtful:
            self._pair(host, self._witnesses(host))
        # With too few good partners to go round, two doubtful hosts may yet clear each other.
        self._pair_up([host for host in doubtful if host in self._found.undecided], None)
        for suspect in self._found.suspects:
            if suspect.kind == "host":
                self._pair(suspect.hosts[0], self._free_healthy())
        self._pair_up(self._free_healthy(), None if opening else _CONTROLS)
        return self._chosen

    def _free_healthy(self) -> list[str]:
        return [host for host in self._free if host in self._healthy]

    def _witnesses(self, host: str) -> list[str]:
        """Healthy hosts. If it has met them all, a stranger that has run twice as fast tells more."""
        healthy = self._free_healthy()
        if any(not self._met[host][other] for other in healthy) or host not in self._best:
            return healthy
        strangers = (other for other in self._free if not self._met[host][other])
        return [other for other in strangers if self._best.get(other, 0) > 2 * self._best[host]] or healthy

    def _needs_controls(self) -> bool:
        """One host has been in every run and could be slowing them all, or normal rests on one run."""
        ran = {record.hosts for record in self._records if record.busbw}
        if len(ran) > 1 and set.intersection(*map(set, ran)) - self._healthy - self._blamed:
            return True
        normal = sum(self._healthy.issuperset(record.hosts) for record in self._records)
        return self._found.rounds >= USUAL_ROUNDS and normal < 2

    def _hopeless(self) -> bool:
        """More rounds cannot help: there is one pair, or nothing at all has run."""
        if len(self._place) == 2:
            return len(self._records) >= 2 or any(record.busbw for record in self._records)
        return self._found.rounds >= 3 and not any(record.busbw for record in self._records)

    def _open_links(self) -> list[Pair]:
        slow = [
            (each.hosts[0], each.hosts[1])
            for each in self._found.suspects
            if each.kind == "link" and not each.confirmed
        ]
        failed = [
            (first, second)
            for first, second in self._found.failed
            if {first, second} <= self._healthy and self._met[first][second] < 2
        ]
        return [pair for pair in (*slow, *failed) if pair[0] in self._place]

    def _open_hosts(self) -> list[str]:
        unconfirmed = [
            each.hosts[0] for each in self._found.suspects if each.kind == "host" and not each.confirmed
        ]
        doubtful = [host for host in (*self._found.undecided, *unconfirmed) if host in self._place]

        def turns(host: str) -> tuple[int, float]:
            met = self._met[host]
            return sum(count for other, count in met.items() if other in self._healthy), self._best.get(
                host, 0
            )

        return sorted(sorted(doubtful, key=self._place.__getitem__), key=turns)

    def _pair_up(self, hosts: Sequence[str], most: int | None) -> None:
        waiting = [host for host in hosts if host in self._free]
        waiting.sort(key=lambda host: self._met[host].total())
        for _ in range(len(waiting) // 2 if most is None else min(most, len(waiting) // 2)):
            host = waiting.pop(0)
            self._pair(host, waiting[:64])  # any unmet host will do, and a full search is quadratic
            waiting.remove(self._chosen[-1][1])

    def _pair(self, host: str, choices: Sequence[str]) -> None:
        """Prefer a new partner, then a near name, which is likely to be on the same switch."""
        if host in self._free and choices:
            met, place = self._met[host], self._place[host]
            self._take(host, min(choices, key=lambda other: (met[other], abs(self._place[other] - place))))

    def _take(self, first: str, second: str) -> None:
        del self._free[first], self._free[second]
        self._chosen.append((first, second))
