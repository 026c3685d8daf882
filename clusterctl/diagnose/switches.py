"""Pairs that are slow although both hosts run well elsewhere: whose uplink is it?

A run is as fast as its slowest part: a host, or the uplink of a group that it leaves. A part that has run
clearly faster did not set that pace. With no fabric known, the groups are the hosts that are fast together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median
from typing import TYPE_CHECKING

from clusterctl.diagnose import words
from clusterctl.diagnose.cover import islands
from clusterctl.diagnose.levels import TWOFOLD, Pair, Sample, Trial, rating_of, stands_out
from clusterctl.model.hosts import fold, natural_order
from clusterctl.model.records import Diagnosis, Suspect
from clusterctl.model.units import plural

if TYPE_CHECKING:
    from clusterctl.fabric.model import Fabric

_MOST_UNDECIDED = 3  # more groups than this that are all slow with each other are one finding
_WHOLE_LEAF = 4  # so many hosts of one leaf, and all of it, are not slow by chance


@dataclass(frozen=True, slots=True, eq=False)
class HostGroup:
    """Hosts that reach all others through the same uplinks."""

    hosts: tuple[str, ...]
    switch: str | None = None  # None: found by speed alone


Above = Mapping[str, tuple[HostGroup, ...]]  # each host's groups, from its leaf upward


def groups_in(fabric: Fabric | None, hosts: Collection[str]) -> Above:
    """The fabric's groups, with these hosts only. A fabric that lacks most of them is not theirs."""
    placed = {host: fabric.above[host] for host in hosts if host in fabric.above} if fabric else {}
    members = defaultdict(list)
    for host, groups in placed.items() if 2 * len(placed) > len(hosts) else ():
        for group in groups:
            members[group].append(host)
    own = {group: HostGroup(tuple(found), group.name) for group, found in members.items()}
    return {host: tuple(own[group] for group in groups) for host, groups in placed.items() if own}


def with_fabric(found: Diagnosis, fabric: Fabric | None, hosts: Collection[str]) -> Diagnosis:
    """With each cabling fault beside the suspect that it may explain."""
    if fabric is None or not fabric.cables:
        return found
    from clusterctl.fabric.lint import lint

    faults = lint(fabric)

    def explained(suspect: Suspect) -> Suspect:
        parts = switches_of(suspect, fabric) if suspect.kind == "switch" else suspect.hosts
        lines = [f"in the fabric: {each.message}" for each in faults if each.parts[0] in parts]
        return replace(suspect, evidence=(*suspect.evidence, *lines[:4]))

    unknown = [host for host in hosts if host not in fabric.above]
    notes = [f"the fabric from {fabric.source} does not have {fold(unknown)}"] * bool(unknown)
    notes += [f"`clusterctl fabric lint` has {plural(len(faults), 'finding')} for this fabric"] * bool(faults)
    return replace(found, suspects=tuple(map(explained, found.suspects)), notes=(*found.notes, *notes))


def switches_of(suspect: Suspect, fabric: Fabric | None) -> list[str]:
    """The one switch that a suspect names, or each of its group."""
    groups = fabric.above.get(suspect.hosts[0], ()) if fabric else ()
    names = [switch.name for group in groups if group.name == suspect.device for switch in group.switches]
    return names or [suspect.device or ""]


def crossed(above: Above, pair: Pair) -> list[HostGroup]:
    first, second = above.get(pair[0], ()), above.get(pair[1], ())
    return [group for group in (*first, *second) if (group in first) != (group in second)]


def find_uplinks(trials: Sequence[Trial], above: Above) -> Uplinks:
    """With no fabric known, the groups that account for the most slow runs."""
    if above:
        return Uplinks(trials, above)
    guesses = [Uplinks(trials, {})]
    for fast in _fast_runs(trials):
        groups = {each for each in islands(trial.sample.pair for trial in fast).values() if len(each) > 1}
        found = [HostGroup(tuple(sorted(each, key=natural_order))) for each in sorted(groups, key=min)]
        if len(found) > 1:
            guesses.append(Uplinks(trials, {host: (group,) for group in found for host in group.hosts}))
    samples = [trial.sample for trial in trials]
    return min(guesses, key=lambda guess: (len(guess.for_hosts(samples)), not guess.notes))


def _fast_runs(trials: Sequence[Trial]) -> Iterator[list[Trial]]:
    """Those above a wide gap in speed, which holds even where the fast ones differ; then those not slow."""
    ran = sorted((each for each in trials if each.rating != "failed"), key=lambda each: -each.level)
    gaps = [(fast.level - slow.level, index) for index, (fast, slow) in enumerate(pairwise(ran), 1)]
    yield from (ran[:index] for gap, index in sorted(gaps, reverse=True)[:3] if gap > TWOFOLD)
    yield [each for each in ran if each.rating != "slow"]


class Uplinks:
    def __init__(self, trials: Sequence[Trial], above: Above) -> None:
        self.above = above
        self._named = any(groups[0].switch for groups in above.values())
        self.accused: set[HostGroup] = set()  # those that are slow whatever the others turn out to be
        self.notes: list[str] = []
        self.suspects: dict[HostGroup, Suspect] = {}
        self.slow: set[HostGroup] = set()  # what crosses these says nothing of its hosts
        self._crossed = {trial.sample.pair: crossed(above, trial.sample.pair) for trial in trials}
        self._apart: set[int] = set()  # the counts of uplinks at which all runs are slower
        self._best: dict[Hashable, float] = defaultdict(lambda: -math.inf)
        self.cleared: set[Hashable] = set()  # hosts and groups with a normal run
        self._trials = self._rated_by_distance(trials) if above else []
        self._good = [trial for trial in self._trials if trial.rating in ("normal", "middling")]
        for trial in self._trials:
            for part in (*trial.sample.pair, *self._crossed[trial.sample.pair]):
                self._best[part] = max(self._best[part], trial.height)
                self.cleared.update([part] * (trial.rating == "normal"))
        self._blame()

    def for_hosts(self, samples: Iterable[Sample]) -> list[Sample]:
        """The samples that can be held against a host, each to be compared only with those as far apart."""
        kept = []
        for each in samples:
            route = crossed(self.above, each.pair)
            ungrouped = not self._named and len(route) < 2  # it may belong to either group
            if ungrouped or self.slow.isdisjoint(route):
                kept.append(
                    replace(each, like=(each.like, len(route))) if len(route) in self._apart else each
                )
        return kept

    def cause(self, pair: Pair) -> Hashable:
        """Equal for pairs that the switches slow alike, and None where they do not."""
        route = crossed(self.above, pair)
        if slow := self.slow.intersection(route):
            return frozenset(slow), frozenset(pair) - self.cleared
        return len(route) if len(route) in self._apart else None

    def _rated_by_distance(self, trials: Sequence[Trial]) -> list[Trial]:
        """More hops or oversubscription slow every crossing alike. Up to half is taken for the design."""
        by_distance = defaultdict(list)
        sound = {host for trial in trials if trial.rating == "normal" for host in trial.sample.pair}
        for trial in trials:
            if trial.rating != "failed" and sound.issuperset(trial.sample.pair):
                by_distance[len(self._crossed[trial.sample.pair])].append(trial)
        inside = by_distance.pop(0, None)
        base = median(trial.level for trial in inside) if inside else 0.0
        base = base if inside and base > inside[0].cut else 0.0  # so few were inside that across was normal
        usual = defaultdict(lambda: base)
        for distance, found in by_distance.items():
            best = max(trial.level for trial in found)
            top = [trial for trial in found if trial.level > best - trial.cut]
            routes = [set(self._crossed[trial.sample.pair]) for trial in top]
            level = median(trial.level for trial in top)
            if top[0].cut / 2 < base - level < TWOFOLD and not set.intersection(*routes):
                usual[distance] = level
                self._apart.add(distance)
                self.notes.append(words.slower_across(base - level, self._unnamed(set.union(*routes))))
        levels = ((each, each.level - usual[len(self._crossed[each.sample.pair])]) for each in trials)
        return [
            trial
            if trial.rating == "failed"
            else replace(trial, level=level, rating=rating_of(level, trial.cut))
            for trial, level in levels
        ]

    def _unnamed(self, groups: Iterable[HostGroup]) -> list[str]:
        return sorted(fold(group.hosts) for group in groups if group.switch is None)

    def _outran(self, part: Hashable, trial: Trial) -> bool:
        return part in self.cleared or self._best[part] > trial.height + TWOFOLD

    def _blame(self) -> None:
        against: dict[Trial, list[HostGroup]] = {}  # runs that no host explains, and the uplinks that could
        for trial in self._trials:
            pair = trial.sample.pair
            if trial.rating != "normal" and all(self._outran(host, trial) for host in pair):
                against[trial] = [group for group in self._crossed[pair] if not self._outran(group, trial)]
        sole = defaultdict(list)
        for trial, groups in against.items():
            if len(groups) == 1 and self._named:
                sole[groups[0]].append(trial)
        for group, trials in sole.items():
            if any(trial.rating != "middling" for trial in trials):
                self._accuse(group, trials, self._doubt(group, trials))
                self.accused.add(group)
        shared = defaultdict(list)
        for trial, groups in against.items():
            if trial.rating != "middling" and self.suspects.keys().isdisjoint(groups):
                for group in groups:
                    shared[group].append(trial)
        self._undecided(shared if self._named else dict(filter(self._looks_like_a_switch, shared.items())))

    def _looks_like_a_switch(self, entry: tuple[HostGroup, list[Trial]]) -> bool:
        """One host at either end of all the slow runs could be a matter of its links."""
        group, trials = entry
        hosts = {host for trial in trials for host in trial.sample.pair}
        return 2 <= len(hosts.intersection(group.hosts)) <= len(hosts) - 2 and self._stand_out(trials)

    def _undecided(self, shared: Mapping[HostGroup, list[Trial]]) -> None:
        """Groups that are slow with each other, and that no third one tells apart."""
        groups = list(shared)
        if not groups:
            return
        unnamed = self._unnamed(groups)
        doubt = (
            words.look_like_switches(unnamed)
            if unnamed
            else words.whose_uplink([each.switch or "" for each in groups])
        )
        largest, *rest = sorted(groups, key=lambda group: -len(group.hosts))
        if unnamed and rest and len(largest.hosts) > len(rest[0].hosts):
            groups = rest  # the main body of the cluster
        if len(groups) > _MOST_UNDECIDED:
            every = HostGroup(tuple(dict.fromkeys(host for group in groups for host in group.hosts)))
            self._accuse(
                every, list(dict.fromkeys(trial for group in groups for trial in shared[group])), doubt
            )
        else:
            for group in groups:
                self._accuse(group, shared[group], doubt)
        self.slow.update(groups)

    def _doubt(self, group: HostGroup, trials: Sequence[Trial]) -> str | None:
        inside = set(group.hosts)
        outside = [host for trial in trials for host in trial.sample.pair if host not in inside]
        if len({self.above.get(host, (host,))[0] for host in outside}) < 2:
            return words.ONE_LEAF
        rounds = {trial.sample.round for trial in trials}
        if len(rounds) == 1 and not any(each.sample.round in rounds for each in self._good):
            return words.ONE_ROUND
        if fmean(trial.height for trial in trials) > -trials[0].cut:
            return words.NEAR_THRESHOLD
        return None if self._stand_out(trials) else words.WITHIN_SCATTER

    def _stand_out(self, trials: Sequence[Trial]) -> bool:
        ran = [trial for trial in trials if trial.rating != "failed"]
        others = [trial.level for trial in self._good]
        return not ran or stands_out(ran, others, len({groups[0] for groups in self.above.values()}))

    def _accuse(self, group: HostGroup, trials: Sequence[Trial], doubt: str | None) -> None:
        loss = round(median(trial.loss for trial in trials), 4)
        evidence = words.uplink_evidence(trials, doubt)
        self.suspects[group] = Suspect("switch", group.hosts, group.switch, loss, not doubt, evidence)
        self.slow.add(group)


def whole_leaves(suspects: Sequence[Suspect], healthy: Collection[str], above: Above) -> list[Suspect]:
    """Where no host of a leaf ran normally, the leaf itself could be what is slow."""
    by_leaf = defaultdict(list)
    for each in suspects:
        leaf = above.get(each.hosts[0], ())[:1] if each.kind == "host" else ()
        by_leaf[leaf[0] if leaf and not any(host in healthy for host in leaf[0].hosts) else None].append(each)
    kept = by_leaf.pop(None, [])
    for group, found in by_leaf.items():
        assert group
        fastest = 1 - min(each.slowdown for each in found)
        alike = [each for each in found if 2 * (1 - each.slowdown) >= fastest]
        kept += [each for each in found if each not in alike]
        if len(alike) == 1:
            doubt = words.host_or_leaf(group.switch)
            kept.append(replace(alike[0], confirmed=False, evidence=(*alike[0].evidence, doubt)))
            continue
        sure = len(found) == len(group.hosts) and sum(each.confirmed for each in alike) >= _WHOLE_LEAF
        loss = median(each.slowdown for each in alike)
        kept.append(
            Suspect("switch", group.hosts, group.switch, loss, sure, words.leaf_evidence(alike, sure))
        )
    return kept
