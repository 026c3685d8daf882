"""A host or a link is not confirmed while a slow switch would explain its runs as well."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from statistics import median_high
from typing import NamedTuple

from clusterctl.diagnose import words
from clusterctl.diagnose.cover import islands
from clusterctl.diagnose.levels import Pair, Trial, ordered
from clusterctl.diagnose.switches import Above, crossed
from clusterctl.model.records import Suspect

_MEETINGS = 3  # with other hosts that are as slow, to show that they do not share a switch
_COMMON = 3  # so many pairs of good hosts at one low speed are not each a fault of its own


class _Band(NamedTuple):
    """What the runs show around one level."""

    bar: float  # a run above this is clearly faster
    islands: dict[str, frozenset[str]]  # hosts that a chain of such runs joins
    hosts: set[str]  # as slow, and never faster
    pairs: set[Pair]  # as slow, although both hosts are healthy and have run faster
    apart: set[Pair]  # those of them that lie between two islands
    cut_off: set[str]  # as slow between two islands, and healthy or much faster inside their own


def _levels(trials: Sequence[Trial]) -> dict[Pair, float]:
    """Each pair's best run, of the kind in which it is slowest. One collective may hide a fault."""
    kinds: dict[Pair, dict[Hashable, float]] = defaultdict(dict)
    for trial in sorted(trials, key=lambda trial: trial.level):
        kinds[trial.sample.pair].update({} if trial.rating == "failed" else {trial.sample.like: trial.level})
    return {pair: min(own.values(), default=-math.inf) for pair, own in kinds.items()}


class Rivals:
    def __init__(
        self, trials: Sequence[Trial], judged: Sequence[Trial], above: Above, healthy: Collection[str]
    ) -> None:
        """`judged` are the runs that were held against hosts, which may have another normal than all."""
        self._above, self._healthy = above, healthy
        self._cut = max((trial.cut for trial in judged), default=0)
        self._slow = {trial.sample.pair for trial in judged if trial.rating == "slow"}
        self._bands: dict[tuple[float, float], _Band] = {}
        self._pairs = _levels(trials)
        self._levels: dict[str, dict[str, float]] = defaultdict(dict)
        for (first, second), level in self._pairs.items():
            self._levels[first][second] = self._levels[second][first] = level
        self.strangers: dict[str, list[str]] = {}  # slow hosts, and those that a run with would tell more

    def checked(self, suspect: Suspect) -> Suspect:
        first, doubt = suspect.hosts[0], None
        loss = -math.log1p(-suspect.slowdown) if suspect.slowdown < 1 else math.inf
        if suspect.kind == "link":
            pair = first, suspect.hosts[1]
            doubt = self._link(pair, self._band(self._pairs[pair], loss))
        elif suspect.kind == "host":
            rival = self._behind_a_leaf if self._above else self._in_a_group
            for level in self._slow_levels(first, loss):
                doubt = doubt or rival(first, self._band(level, loss))
        if doubt and suspect.confirmed:
            return replace(suspect, confirmed=False, evidence=(*suspect.evidence, f"unconfirmed: {doubt}"))
        return suspect

    def look_at(self, host: str) -> None:
        """A host with no verdict may belong to a group that looks like a switch."""
        if self._levels.get(host) and not self._above:
            best = max(self._levels[host].values())
            if (band := self._band(best, -best)).pairs:
                self._in_a_group(host, band)

    def _slow_levels(self, host: str, loss: float) -> list[float]:
        """Its usual slow level, and the one that it is accused of, if that is clearly lower."""
        slow = [level for other, level in self._levels[host].items() if ordered(host, other) in self._slow]
        if not slow or loss == math.inf:
            return [-loss]
        usual, accused = median_high(slow), min(slow, key=lambda level: abs(level + loss))
        return [usual, accused] if accused < usual - self._cut else [usual]

    def _band(self, level: float, loss: float) -> _Band:
        bar, floor = key = round(level + min(self._cut, loss / 2), 2), round(level - self._cut, 2)
        if key not in self._bands:
            joined = islands(pair for pair, found in self._pairs.items() if found > bar)
            slow = [pair for pair, found in self._pairs.items() if floor <= found <= bar]
            hosts = {host for pair in slow for host in pair if host not in joined}
            others = [pair for pair in slow if hosts.isdisjoint(pair) and self._pairs[pair] < -self._cut]
            pairs = {pair for pair in others if all(host in self._healthy for host in pair)}
            between = {pair for pair in others if pair[1] not in joined[pair[0]]}
            cut_off = [pair for pair in between if pair in pairs or self._both_faster(pair)]
            self._bands[key] = _Band(bar, joined, hosts, pairs, pairs & between, set().union(*cut_off))
        return self._bands[key]

    def _both_faster(self, pair: Pair) -> bool:
        """By more than noise could have lifted one run of a slow host."""
        return all(max(self._levels[host].values()) > self._pairs[pair] + 2 * self._cut for host in pair)

    def _link(self, pair: Pair, band: _Band) -> str | None:
        if self._above and not crossed(self._above, pair):
            return None
        if not self._above and pair[1] not in band.islands.get(pair[0], ()):
            return words.NOT_JOINED
        return words.as_slow(band.pairs - {pair}) if len(band.pairs) >= _COMMON else None

    def _witnesses(self, host: str, band: _Band) -> list[str]:
        """The partners that it was slow with, and that have run faster."""
        met = self._levels[host]
        return [other for other, level in met.items() if level <= band.bar and other in band.islands]

    def _behind_a_leaf(self, host: str, band: _Band) -> str | None:
        routes = [crossed(self._above, (host, other)) for other in self._witnesses(host, band)]
        mates = [
            each for leaf in self._above.get(host, ())[:1] for each in leaf.hosts if each in self._healthy
        ]
        for group in routes[0] if routes and mates else ():  # without mates, `whole_leaves` decides
            if all(group in route for route in routes) and not any(
                level > band.bar and other not in group.hosts
                for inside in group.hosts
                for other, level in self._levels[inside].items()
            ):
                self.strangers[host] = mates
                return words.all_crossed(group.switch)
        return None

    def _in_a_group(self, host: str, band: _Band) -> str | None:
        """Hosts behind one slow uplink are as slow as each other with everyone else, and fast together."""
        met, witnesses = self._levels[host], self._witnesses(host, band)
        own = band.islands.get(host)
        if witnesses and own and own.isdisjoint(witnesses):
            return words.faster_within(own - {host})
        tried = {own, *(band.islands[other] for other in witnesses)}
        groups = [other for other in sorted(band.cut_off) if band.islands[other] not in tried]
        enough = not band.apart and len(band.hosts & met.keys()) >= _MEETINGS
        alike = groups if enough else sorted(band.hosts - {host, *met}) + groups
        if alike:
            self.strangers[host] = alike
        if len(band.apart) > 1 or len(band.pairs) >= _COMMON:
            return words.as_slow(band.pairs)
        # A few slow hosts among very many are unlikely to have a switch to themselves.
        likely = band.apart or groups or 10 * (len(alike) + 1) > len(self._levels)
        return words.may_share_a_switch(alike) if alike and likely else None
