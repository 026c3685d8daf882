"""Which pairs to measure next, until every host and uplink has a verdict."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from clusterctl.diagnose.controls import Controls
from clusterctl.diagnose.judge import Assessment, assess
from clusterctl.diagnose.levels import THRESHOLD, Pair, Sample
from clusterctl.diagnose.switches import Above, HostGroup, crossed
from clusterctl.model.hosts import fold
from clusterctl.model.records import Diagnosis
from clusterctl.model.units import plural

USUAL_ROUNDS = 3
MAX_ROUNDS = 10
_BESIDE = 4  # healthy pairs run beside the retests, to show what is normal at that moment
_SMALL_GROUP = 8
_CROSSINGS = 4  # runs out of a group, after which another will not decide more
_NEARBY = 64  # any host that has not been met will do, and a full search is quadratic

# Given a round's name and its disjoint pairs. Fewer samples than pairs means that it was interrupted.
Measure = Callable[[str, Sequence[Pair]], Iterable[Sample]]


def investigate(
    groups: Sequence[Sequence[str]],
    measure: Measure,
    *,
    above: Above | None = None,
    all_pairs: bool = False,
    threshold: float = THRESHOLD,
    max_rounds: int | None = None,
) -> Diagnosis:
    """Diagnose groups of like hosts, pairing each only within its group. `above` has their switches.

    `max_rounds` counts the rounds that follow the sweep of `all_pairs`. Without it, a small cluster,
    whose few runs tell little of its noise, does not go past the third for doubts that are small beside
    what has been confirmed.
    """
    hosts = [host for group in groups for host in group]
    group_of = {host: number for number, group in enumerate(groups) for host in group}
    samples: list[Sample] = []
    controls = [Controls(threshold) for _ in groups]

    def of(group: int, measured: Sequence[Sample]) -> list[Sample]:
        return [each for each in measured if group_of[each.pair[0]] == group]

    def run(number: int, pairs: Sequence[Pair]) -> bool:
        ran = list(measure(f"round {number}", pairs))
        again = [pair for group, own in enumerate(controls) for pair in own.needed(of(group, ran))]
        finished = len(ran) == len(pairs)
        repeats = list(measure(f"round {number}, controls", again)) if again and finished else []
        for group, own in enumerate(controls):
            paced = own.paced(of(group, ran), of(group, repeats))
            samples.extend(replace(each, round=number, like=(group, each.like)) for each in paced)
        return finished and len(repeats) == len(again)

    sweeps = [list(round_robin(group)) for group in groups] if all_pairs else []
    swept = max(map(len, sweeps), default=0)
    going = all(
        run(index + 1, [pair for sweep in sweeps if index < len(sweep) for pair in sweep[index]])
        for index in range(swept)
    )
    state = assess(samples, hosts, threshold, above)
    notes = [f"{fold(group)} has no like host to be paired with" for group in groups if len(group) == 1]
    while going and any(plans := [_Round(group, state) for group in groups]):
        done, switches_open = state.found.rounds - swept, any(plan.asks_of_switches for plan in plans)
        small = not max_rounds and done >= USUAL_ROUNDS and len(hosts) <= _SMALL_GROUP
        enough = small and not switches_open and _lesser_doubts(state.found)
        if enough or done >= (max_rounds or MAX_ROUNDS):
            notes.append(
                f"stopped after {plural(done, 'round')} with questions open; --max-rounds allows more"
            )
            state = replace(state, found=_set_aside(state.found)) if enough else state
            break
        going = run(state.found.rounds + 1, [pair for plan in plans for pair in plan.pairs])
        state = assess(samples, hosts, threshold, above)
    if not going:
        notes.append("interrupted: only the runs that had finished were judged")
    return replace(state.found, notes=(*state.found.notes, *notes))


def _lesser_doubts(found: Diagnosis) -> bool:
    """Whether every host has run, and all that no confirmed suspect explains is nearer to the fastest pair
    than to the slowest."""
    culprits = [each for each in found.suspects if each.confirmed]

    def explained(pair: Pair) -> bool:
        return any(sum(host in each.hosts for host in pair) == 1 + (each.kind == "link") for each in culprits)

    rest = [each for each in found.pairs if not explained(each.hosts)]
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
        notes=(*found.notes, *(f"not tested again, and may be noise: {each.evidence[0]}" for each in doubts)),
    )


def round_robin(hosts: Sequence[str]) -> Iterator[list[Pair]]:
    """Every pair once, in rounds of disjoint pairs: one host stays put while the others circle it."""
    circle: list[str | None] = [*hosts, None] if len(hosts) % 2 else list(hosts)
    for _ in range(len(circle) - 1 if len(hosts) > 1 else 0):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        yield [(first, second) for first, second in facing if first and second]
        circle.insert(1, circle.pop())


class _Round:
    """One group's next round. It is false if nothing is left to ask."""

    def __init__(self, group: Sequence[str], state: Assessment) -> None:
        self._state, self._found = state, state.found
        self._above = state.uplinks.above
        self._known = state.fabric_known
        self._place = {host: index for index, host in enumerate(group)}
        self._records = [record for record in state.found.pairs if record.hosts[0] in self._place]
        self._met: dict[str, Counter[str]] = defaultdict(Counter)
        self._best: dict[str, float] = {}
        for record in self._records:
            self._best |= {host: max(self._best.get(host, 0), record.busbw or 0) for host in record.hosts}
            first, second = record.hosts
            self._met[first][second] += 1
            self._met[second][first] += 1
        self._free = dict.fromkeys(group)
        self._healthy = set(state.found.healthy)
        self._blamed = {each.hosts[0] for each in state.found.suspects if each.kind == "host"}
        self._load: Counter[HostGroup] = Counter()  # this round's pairs on each uplink
        self._joined: dict[Hashable, Hashable] = {}  # islands that this round's pairs may join
        self.pairs: list[Pair] = []
        self.asks_of_switches = False
        if len(group) > 1 and not self._hopeless():
            self._choose()

    def __bool__(self) -> bool:
        return bool(self.pairs)

    def _choose(self) -> None:
        doubtful = self._open_hosts()
        for first, second in self._open_links():
            if first in self._free and second in self._free:
                self._take(first, second)
        if doubtful and self._needs_healthy_pair():
            self._pair_up(self._free_healthy(), 1)
        if self._found.rounds > USUAL_ROUNDS:  # or retests that decide nothing keep the strangers busy
            self._meet_strangers()
        for host in doubtful:
            self._pair(host, [each for each in self._free_strangers(host) if each in self._healthy])
            self._pair(host, self._witnesses(host))
        # With too few good partners to go round, two doubtful hosts may yet clear each other.
        self._pair_up([host for host in doubtful if host in self._found.undecided], None, repeats=2)
        self._meet_strangers()
        self._cross(uplinks := self._open_uplinks())
        self.asks_of_switches = bool(self._state.strangers or uplinks)
        if (opening := self._opening()) or self.pairs:
            for host in sorted(self._blamed):
                self._pair(host, self._free_healthy())
            self._pair_up(self._free_healthy(), None if opening or self._scattered() else _BESIDE)

    def _opening(self) -> bool:
        """Pairs that each hold one slow host all look alike, so everyone changes partners once; in a small
        group, where two pairings can both be unlucky, twice."""
        size, rounds = len(self._place), self._found.rounds
        if size <= _SMALL_GROUP and rounds == USUAL_ROUNDS and not self._found.faulty:  # retests took a turn
            partners = min(size - 1, USUAL_ROUNDS) - size % 2
            return any(len(self._met[host]) < partners for host in self._place)
        return rounds < (1 if size == 2 else 3 if size <= _SMALL_GROUP else 2)

    def _meet_strangers(self) -> None:
        strangers = self._state.strangers
        for host in sorted(strangers, key=lambda host: -len(strangers[host])):
            self._pair(host, self._free_strangers(host))

    def _free_strangers(self, host: str) -> list[str]:
        return [other for other in self._state.strangers.get(host, ()) if other in self._free]

    def _free_healthy(self) -> list[str]:
        return [host for host in self._free if host in self._healthy]

    def _witnesses(self, host: str) -> list[str]:
        """Healthy hosts. If it has met them all, a stranger that has run twice as fast tells more."""
        healthy = self._free_healthy()
        if any(not self._met[host][other] for other in healthy) or host not in self._best:
            return healthy
        strangers = (other for other in self._free if not self._met[host][other])
        return [other for other in strangers if self._best.get(other, 0) > 2 * self._best[host]] or healthy

    def _needs_healthy_pair(self) -> bool:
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
            if each.kind == "link" and not each.confirmed and each.hosts not in self._state.settled
        ]
        failed = [
            (first, second)
            for first, second in self._found.failed
            if {first, second} <= self._healthy
            and self._met[first][second] < 2
            and self._usable(first, second)
        ]
        return [pair for pair in (*slow, *failed) if pair[0] in self._place]

    def _open_hosts(self) -> list[str]:
        unconfirmed = [
            each.hosts[0] for each in self._found.suspects if each.kind == "host" and not each.confirmed
        ]
        doubtful = {*self._found.undecided, *unconfirmed}

        def turns(host: str) -> tuple[int, float]:
            met = self._met[host].items()
            return sum(count for other, count in met if other in self._healthy), self._best.get(host, 0)

        return sorted(
            (host for host in self._place if host in doubtful and (host,) not in self._state.settled),
            key=turns,
        )

    def _scattered(self) -> bool:
        """Whether healthy hosts are not all joined by fast pairs yet, so that a switch may lie between."""
        return (
            not self._known and len({self._island(host) for host in self._healthy if host in self._place}) > 1
        )

    def _open_uplinks(self) -> dict[tuple[str, ...], Counter[Hashable]]:
        """Groups whose way out is not known to be fast or slow, with whom each has been tried."""
        uplinks = self._state.uplinks
        healthy = [host for host in self._place if host in self._healthy]
        members: dict[Hashable, list[str]] = defaultdict(list)
        for host in healthy:
            for group in self._above.get(host, ()) if self._known else [self._state.islands.get(host, host)]:
                members[group].append(host)
        done: set[Hashable] = {group for group, suspect in uplinks.suspects.items() if suspect.confirmed}
        done |= set() if uplinks.notes else uplinks.cleared  # a few slow uplinks could pass for the design
        leaves = {self._leaf(host) for host in healthy}
        found = {}
        for key, hosts in members.items():
            inside = set(hosts)
            tried = Counter(
                self._leaf(other)
                for host in hosts
                for other in self._met[host].elements()
                if other in self._healthy and other not in inside
            )
            others = len(leaves - set(map(self._leaf, hosts)))
            most = _CROSSINGS * (1 if len(tried) >= min(others, _CROSSINGS - 1) else 2)
            if key not in done and others and tried.total() < most:
                found[tuple(hosts)] = tried
        return found

    def _cross(self, waiting: Mapping[tuple[str, ...], Counter[Hashable]]) -> None:
        """One pair out of each group a round, since two would slow each other on a thin uplink."""
        busy: set[Hashable] = set()
        untried = {self._leaf(hosts[0]) for hosts, tried in waiting.items() if not tried}
        for hosts, tried in sorted(waiting.items(), key=lambda each: each[1].total()):
            inside = set(hosts)
            free = [host for host in self._free_healthy() if self._leaf(host) not in busy]
            free.sort(key=lambda host: self._met[host].total())
            own = next((host for host in free if host in inside), None)
            costs = {
                host: (tried[leaf], self._met[own][host], self._behind_slow(host), leaf not in untried)
                for host, leaf in zip(free, map(self._leaf, free), strict=True)
                if own and host not in inside and self._island(host) != self._island(own)
            }
            if own and costs:
                other = min(costs, key=costs.__getitem__)
                busy |= {self._leaf(own), self._leaf(other)} if self._known else set()
                self._take(own, other)

    def _leaf(self, host: str) -> Hashable:
        return self._above.get(host, (host,))[0] if self._known else self._state.islands.get(host, host)

    def _island(self, host: str) -> Hashable:
        if self._known:
            return host
        island: Hashable = self._state.islands.get(host, host)
        while island in self._joined:
            island = self._joined[island]
        return island

    def _has_neighbours(self, host: str) -> bool:
        return any(len(leaf.hosts) > 1 for leaf in self._above.get(host, ())[:1])

    def _behind_slow(self, host: str) -> bool:
        return not self._state.uplinks.slow.isdisjoint(self._above.get(host, ()))

    def _usable(self, first: str, second: str) -> bool:
        """A run through a slow uplink says nothing of its hosts."""
        slow = self._state.uplinks.accused
        return not slow or slow.isdisjoint(crossed(self._above, (first, second)))

    def _pair_up(self, hosts: Sequence[str], most: int | None, repeats: int = _CROSSINGS) -> None:
        """Where leaves are known, each host stays inside its own."""
        by_leaf = defaultdict(list)
        for host in sorted(hosts, key=lambda host: self._met[host].total()):
            if host in self._free:
                by_leaf[self._above.get(host, ())[:1] if self._known else ()].append(host)
        stop = math.inf if most is None else len(self.pairs) + most
        alone = [waiting.pop() for waiting in by_leaf.values() if len(waiting) == 1 and self._known]
        alone = [host for host in alone if host not in self._healthy or not self._has_neighbours(host)]
        for waiting in [*by_leaf.values(), alone]:
            while waiting and len(self.pairs) < stop:
                if partner := self._pair(waiting.pop(0), waiting[:_NEARBY], repeats):
                    waiting.remove(partner)

    def _pair(self, host: str, choices: Sequence[str], repeats: int = _CROSSINGS) -> str | None:
        """Prefer a new partner, on the same leaf or else with a near name, and one that joins two islands."""
        if host not in self._free:
            return None
        met, place, island = self._met[host], self._place[host], self._island(host)

        def cost(other: str) -> tuple[int, ...]:
            route = crossed(self._above, (host, other)) if self._known else ()
            load = sum(self._load[group] for group in route)
            return (
                met[other],
                len(route),
                load,
                self._island(other) == island,
                abs(self._place[other] - place),
            )

        usable = (other for other in choices if self._usable(host, other) and met[other] < repeats)
        if partner := min(usable, key=cost, default=None):
            self._take(host, partner)
        return partner

    def _take(self, first: str, second: str) -> None:
        del self._free[first], self._free[second]
        self.pairs.append((first, second))
        self._load.update(crossed(self._above, (first, second)))
        ends = self._island(first), self._island(second)
        if ends[0] != ends[1] and {first, second} <= self._healthy and not self._met[first][second]:
            self._joined[ends[1]] = ends[0]
