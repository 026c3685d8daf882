"""The fewest hosts and GPUs that account for a set of bad pairs, without contradicting the good ones."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from clusterctl.diagnose.levels import TWOFOLD, Pair, Side, Trial

_PATTERN_CHANCE = 0.02
_SLOT_CHANCE = 0.05  # over all slots; a GPU that is named this way stays unconfirmed


class Part(NamedTuple):
    host: str
    gpu: str | None = None  # None: the whole host


@dataclass(frozen=True, slots=True)
class Charge:
    part: Part
    trials: tuple[Trial, ...]  # every bad one in which it took part
    # partner: it was bad beside a part that is good elsewhere. fewest: nothing smaller explains as much.
    # slot: only the same slot on other hosts tells it from its partner.
    basis: Literal["partner", "fewest", "slot"]
    among: tuple[str, ...] = ()  # GPUs that always ran together, of which one or more is at fault


def parts_of(side: Side) -> list[Part]:
    return [Part(side.host), *(Part(side.host, gpu) for gpu in sorted(side.gpus))]


def sides_of(trial: Trial, host: str) -> tuple[Side, Side]:
    """This host's side, then its partner's."""
    first, second = trial.sample.sides
    return (first, second) if first.host == host else (second, first)


def partners(trials: Iterable[Trial], host: str) -> set[str]:
    return {sides_of(trial, host)[1].host for trial in trials}


def by_part(trials: Iterable[Trial]) -> dict[Part, list[Trial]]:
    index = defaultdict(list)
    for trial in trials:
        for side in trial.sample.sides:
            if trial.rating in ("slow", "failed") or side.host not in trial.blind:
                for part in parts_of(side):
                    index[part].append(trial)
    return dict(index)


def islands(pairs: Iterable[Pair]) -> dict[str, frozenset[str]]:
    """For each host, those that a chain of these pairs joins it to."""
    joined: dict[str, set[str]] = {}
    for pair in pairs:
        small, large = sorted((joined.setdefault(host, {host}) for host in pair), key=len)
        if small is not large:
            large |= small
            joined.update(dict.fromkeys(small, large))
    frozen = {id(group): frozenset(group) for group in {id(each): each for each in joined.values()}.values()}
    return {host: frozen[id(group)] for host, group in joined.items()}


class Cover:
    """Charges parts until no more can be told from their partners. `left` is what they do not explain."""

    def __init__(self, bad: Sequence[Trial], everything: Sequence[Trial], least_partners: int = 1) -> None:
        self._everything = everything
        self._least_partners = least_partners
        self._normal = by_part(trial for trial in everything if trial.rating == "normal")
        self._bad = by_part(bad)
        ran = by_part(trial for trial in everything if trial.rating != "failed")
        self._best = {part: max(trial.level for trial in trials) for part, trials in ran.items()}
        self._possible = {part for part in self._bad if not self._refuted(part)}
        self._possible |= set(self._intermittent())
        self._possible -= self._hubs()
        self.left = dict.fromkeys(bad)
        self.charges: list[Charge] = []
        self._charged: set[Part] = set()
        while self._charge_next():
            pass

    def ends_clear(self, trial: Trial) -> bool:
        return not any(self._candidates(side) for side in trial.sample.sides)

    def outran(self, side: Side, trial: Trial) -> bool:
        """Whether it has run twice as fast. If so it did not set this pace, even if it is slow too."""
        bar = trial.height + TWOFOLD
        return all(self._best.get(part, -math.inf) > bar for part in parts_of(side))

    def _pins(self, trial: Trial, part: Part) -> bool:
        own, other = sides_of(trial, part.host)
        return not self._candidates(other) or (self.outran(other, trial) and not self.outran(own, trial))

    def _candidates(self, side: Side) -> list[Part]:
        return [part for part in parts_of(side) if part in self._possible]

    def _refuted(self, part: Part) -> bool:
        """Whether it has a normal run of a kind in which it was bad. One collective may show a fault that
        another hides, but it takes two partners to believe so."""
        bad, normal = self._bad[part], self._normal.get(part, [])
        if bad[0].rating == "failed" or len(partners(bad, part.host)) < 2:
            return bool(normal)
        kinds = {trial.sample.like for trial in bad}
        return any(trial.sample.like in kinds for trial in normal)

    def _hubs(self) -> set[Part]:
        """A part that was in all the runs compared may slow them all, but not some against the others."""
        shared = defaultdict(set)
        for trial in self._everything:
            for side in trial.sample.sides if trial.rating == "normal" else ():
                if side.host in trial.blind:
                    shared[trial.sample.like].update(parts_of(side))
        return {
            part
            for part, bad in self._bad.items()
            if all(t.rating == "slow" and part in shared[t.sample.like] for t in bad)
        }

    def _intermittent(self) -> Iterator[Part]:
        """Parts that were bad with most partners: one such fault is likelier than so many bad links.
        A group of hosts that is only fast within itself has a bad uplink instead."""
        island = None
        for part in self._bad.keys() - self._possible:
            own = (t for t in self._bad[part] if not self._candidates(sides_of(t, part.host)[0]))
            accusers = {host for host in partners(own, part.host) if Part(host) in self._normal}
            if len(accusers) >= max(3, len(partners(self._normal[part], part.host))):
                island = island or islands(t.sample.pair for t in self._everything if t.rating == "normal")
                if accusers & island[part.host]:
                    yield part

    def _charge_next(self) -> bool:
        open_trials = {part: found for part, found in by_part(self.left).items() if part in self._possible}
        reach = {part: len(partners(trials, part.host)) for part, trials in open_trials.items()}
        ranked = sorted(
            (part for part in reach if reach[part] >= self._least_partners and part not in self._charged),
            key=lambda part: (-reach[part], len(self._normal.get(part, ())), part.host, part.gpu or ""),
        )
        for part in ranked:
            if any(self._pins(trial, part) for trial in open_trials[part]):
                self._charge(part, "partner")
                return True
        slot = self._shared_slot() if self._least_partners == 1 else []
        for part in ranked:
            if reach[part] < max(2, len(slot)):
                break
            rivals = (self._candidates(sides_of(trial, part.host)[1]) for trial in open_trials[part])
            if all(2 * reach[rival] <= reach[part] for side in rivals for rival in side):
                self._charge(part, "fewest")
                return True
        for part in slot:
            self._charge(part, "slot")
        return bool(slot)

    def _charge(self, part: Part, basis: Literal["partner", "fewest", "slot"]) -> None:
        trials = self._bad[part]
        alike = [
            other.gpu
            for other in self._candidates(sides_of(trials[0], part.host)[0])
            if other.gpu and self._bad[other] == trials
        ]
        if part.gpu and len(alike) > 1 and basis != "slot":
            self.charges.append(Charge(Part(part.host), tuple(trials), basis, tuple(alike)))
        else:
            self.charges.append(Charge(part, tuple(trials), basis))
        for trial in trials:
            own, other = sides_of(trial, part.host)
            # A run far below its others stays open while its partner could be the cause.
            if not (self.outran(own, trial) and self._candidates(other) and not self.outran(other, trial)):
                self.left.pop(trial, None)
        self._charged.add(part)

    def _shared_slot(self) -> list[Part]:
        """The GPUs of the one slot that recurs in the open pairs, on several hosts, beyond chance."""
        known = [charge.part for charge in self.charges if charge.part.gpu]
        found: dict[str, set[Part]] = defaultdict(set)
        for trial in self.left:
            first, second = trial.sample.sides
            for side, other in ((first, second), (second, first)):
                for part in self._candidates(side):
                    if part.gpu and part.gpu not in other.gpus:
                        found[part.gpu].add(part)
        counts = Counter({slot: len(parts) for slot, parts in found.items()})
        counts.update(part.gpu for part in known if part.gpu in found)
        if not counts:
            return []
        (slot, count), *others = counts.most_common(2)
        if count < 3 or any(rival == count for _, rival in others):
            return []
        cases = len({trial.sample.sides for trial in self.left}) + len(known)
        chance = _at_least(count, cases, _slot_shares(self._everything)[slot])
        return sorted(found[slot]) if chance <= _PATTERN_CHANCE else []


def recurring_slots(charges: Sequence[Charge], trials: Sequence[Trial]) -> dict[Charge, str]:
    """For hosts whose runs used several GPUs: the slot that their slow runs have in common beyond chance.

    A host that is slow as a whole would have used each slot as often as the normal runs did, which is
    what Fisher's exact test checks. Runs of one host on the same GPUs count once.
    """
    normal = {side for trial in trials if trial.rating == "normal" for side in trial.sample.sides}
    sound = {part for side in normal for part in parts_of(side)}
    slow: set[Side] = set()
    possible: dict[Charge, set[str]] = {}
    for each in charges:
        sides = {sides_of(trial, each.part.host)[0] for trial in each.trials}
        if each.trials[0].rating == "slow" and any(len(side.gpus) > 1 for side in sides):
            slow |= sides
            always = frozenset.intersection(*(side.gpus for side in sides))
            possible[each] = {gpu for gpu in always if Part(each.part.host, gpu) not in sound}
    counts = Counter(gpu for gpus in possible.values() for gpu in gpus)
    every = slow | normal
    uses = Counter(gpu for side in every for gpu in side.gpus)

    def chance(slot: str) -> float:
        hits = range(sum(slot in side.gpus for side in slow), len(slow) + 1)
        ways = (math.comb(uses[slot], n) * math.comb(len(every) - uses[slot], len(slow) - n) for n in hits)
        return sum(ways) / math.comb(len(every), len(slow))

    ranked = sorted((chance(slot), slot) for slot in counts if counts[slot] >= 3)
    if not ranked or ranked[0][0] * len(uses) > _SLOT_CHANCE:
        return {}
    (least, slot), *rivals = ranked
    if any(other <= 3 * least and counts[rival] >= counts[slot] for other, rival in rivals):
        return {}  # slots that always ran together
    return {each: slot for each, gpus in possible.items() if slot in gpus and not each.part.gpu}


def _slot_shares(trials: Sequence[Trial]) -> Mapping[str, float]:
    uses = Counter(gpu for t in trials for gpu in t.sample.sides[0].gpus | t.sample.sides[1].gpus)
    return {gpu: count / len(trials) for gpu, count in uses.items()}


def _at_least(count: int, cases: int, share: float) -> float:
    """The binomial distribution's upper tail, in logarithms because the coefficients overflow a float."""
    if not 0 < share < 1:
        return min(share, 1.0)
    return sum(
        math.exp(
            math.log(math.comb(cases, hits)) + hits * math.log(share) + (cases - hits) * math.log1p(-share)
        )
        for hits in range(count, cases + 1)
    )
