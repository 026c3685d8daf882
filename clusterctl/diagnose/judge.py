"""From runs over pairs of hosts to a diagnosis. Live rounds and folders of logs both end here."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from clusterctl.diagnose import words
from clusterctl.diagnose.cover import (
    Charge,
    Cover,
    Part,
    by_part,
    islands,
    partners,
    parts_of,
    recurring_slots,
    sides_of,
)
from clusterctl.diagnose.levels import (
    THRESHOLD,
    TWOFOLD,
    Pair,
    Sample,
    Side,
    Trial,
    rate,
    scatter,
    stands_out,
)
from clusterctl.diagnose.rivals import Rivals
from clusterctl.diagnose.switches import Above, Uplinks, find_uplinks, whole_leaves
from clusterctl.model.records import Diagnosis, PairRecord, Suspect

_MANY_TIMES = math.log(3)


@dataclass(frozen=True, slots=True)
class Assessment:
    """A diagnosis so far, and what the next round needs to know of it."""

    found: Diagnosis
    uplinks: Uplinks
    fabric_known: bool
    islands: Mapping[str, frozenset[str]]  # hosts that a chain of fast pairs joins
    strangers: Mapping[str, Sequence[str]]  # slow hosts, and others that each may share a switch with
    settled: Collection[tuple[str, ...]]  # hosts and links whose own runs leave no doubt


def assess(
    samples: Sequence[Sample],
    hosts: Iterable[str] = (),
    threshold: float = THRESHOLD,
    above: Above | None = None,
) -> Assessment:
    """`hosts` adds those that may have no sample. `threshold` is the least loss that counts as slow."""
    names = list(dict.fromkeys([*hosts, *sorted({host for sample in samples for host in sample.pair})]))
    above = above or {}
    whole, uplinks = _settle(samples, len(names), threshold, lambda trials: find_uplinks(trials, above))
    case = whole
    if uplinks.slow or uplinks.notes:
        case, _ = _settle(
            uplinks.for_hosts(samples), len(names), threshold, lambda trials: Uplinks(trials, {})
        )
    suspects = case.suspects()
    settled = {each.hosts for each in suspects if each.confirmed}
    healthy = case.cleared() - {host for each in suspects if each.kind != "link" for host in each.hosts}
    joined = islands(trial.sample.pair for trial in case.rated("normal", "middling"))
    rivals = Rivals(whole.trials, case.trials, above, healthy)
    for host in sorted(set(names) - healthy - {each.hosts[0] for each in suspects if each.kind != "link"}):
        rivals.look_at(host)
    suspects = [rivals.checked(each) for each in whole_leaves(suspects, healthy, above)]
    suspects += uplinks.suspects.values()
    found = _diagnosis(samples, names, suspects, healthy, case, whole)
    notes = (*uplinks.notes, *words.paces(samples), *words.limits(samples, whole.trials, threshold))
    if not above and any(each.confirmed and each.kind == "host" for each in suspects):
        notes += (words.NO_FABRIC,)
    found = replace(found, notes=(*found.notes, *notes))
    return Assessment(found, uplinks, bool(above), joined, rivals.strangers, settled)


def _diagnosis(
    samples: Sequence[Sample],
    names: Sequence[str],
    suspects: Sequence[Suspect],
    healthy: set[str],
    case: "_Case",
    whole: "_Case",
) -> Diagnosis:
    """`case` lacks the runs that crossed a slow uplink, and `whole` has them all."""
    suspects = sorted(suspects, key=lambda each: (not each.confirmed, each.hosts, each.device or ""))
    blamed = {host for each in suspects if each.kind in ("host", "gpu") for host in each.hosts}
    unexplained = case.unexplained or ([] if suspects else _far_behind(whole.trials))
    if unexplained and not case.unexplained:
        behind = set(_pairs(unexplained))
        healthy = healthy & {host for each in samples if each.pair not in behind for host in each.pair}
    return Diagnosis(
        rounds=max((sample.round for sample in samples), default=0),
        suspects=tuple(suspects),
        failed=tuple(sorted({each.pair for each in samples if each.failure is not None})),
        pairs=tuple(
            PairRecord(each.pair, each.round, each.curve[max(each.curve)] if each.failure is None else None)
            for each in samples
        ),
        healthy=tuple(name for name in names if name in healthy),
        undecided=tuple(name for name in names if name not in healthy and name not in blamed),
        notes=(
            *words.shared_slots(suspects, case.normal),
            *words.shared_by_links(suspects),
            *words.unexplained(unexplained, case.lone_normal),
            *words.passing(case.passing),
            *words.mild(case.trials, healthy),
            *words.failures(case.trials, case.stray_failures, any(each.curve for each in samples)),
        ),
        unexplained=_pairs(unexplained),
    )


def _settle(
    samples: Sequence[Sample],
    host_count: int,
    threshold: float,
    switches: Callable[[Sequence[Trial]], Uplinks],
) -> tuple["_Case", Uplinks]:
    """Among a few noisy runs the fastest may agree by chance, and make the rest look slow. The scatter
    that such an explanation leaves over gives it away, and the runs are rated again with that noise."""
    noise: dict[Hashable, float] = {}
    for _ in range(5):
        case = _Case(rate(samples, threshold, noise), host_count)
        uplinks = switches(case.trials)
        if not (wider := case.unforeseen_noise(uplinks)):
            break
        noise |= wider
    return case, uplinks


def _far_behind(trials: Sequence[Trial]) -> list[Trial]:
    """Whatever was taken for normal or for noise, a pair that is always many times slower is not healthy."""
    best = {
        each.sample.pair: each
        for each in sorted(trials, key=lambda each: each.level)
        if each.rating != "failed"
    }
    bar = max((trial.level for trial in best.values()), default=0) - _MANY_TIMES
    return [
        replace(trial, level=trial.level - bar - _MANY_TIMES) for trial in best.values() if trial.level < bar
    ]


def _pairs(trials: Iterable[Trial]) -> tuple[Pair, ...]:
    return tuple(sorted({trial.sample.pair for trial in trials}))


def _runs(trials: Sequence[Trial]) -> int:
    """Independent samples. Different collectives in one file ran in one job, and count once."""
    sources = {(trial.sample.source, trial.sample.pair) for trial in trials}
    return max([len(sources), *Counter(trial.sample.like for trial in trials).values()])


@dataclass(slots=True, eq=False)
class _Finding:
    charge: Charge | None  # None: a link
    trials: list[Trial]  # those for which no other suspect could answer
    doubt: str | None


class _Case:
    """Every bad trial, put down to a host, a GPU, a link, a passing disturbance or nobody."""

    def __init__(self, trials: Sequence[Trial], host_count: int) -> None:
        self.trials = trials
        self.normal = by_part(self.rated("normal"))
        self._host_count = host_count
        self._good = self.rated("normal", "middling")
        self._middling = by_part(self.rated("middling"))
        self._links: list[list[Trial]] = []
        self.passing: list[Trial] = []

        self._slow = slow = Cover(self.rated("slow"), trials)
        self._charges = slow.charges
        sources = {(trial.sample.source, trial.sample.pair) for trial in self._good}
        self.lone_normal = len(sources) == 1 and 2 * len(slow.charges) > host_count
        if self.lone_normal:
            bar = median(trial.level for trial in self.rated("normal", "middling", "slow")) - TWOFOLD
            self._charges = [each for each in slow.charges if max(t.level for t in each.trials) < bar]
            self.unexplained = [
                trial for trial in self.rated("slow") if not self._charged(trial.sample.sides)
            ]
        else:
            self.unexplained = [trial for trial in slow.left if not slow.ends_clear(trial)]
            self.passing = self._find_links(filter(slow.ends_clear, slow.left), least_runs=1)

        # Jobs die for many reasons that are no part's, so one failure accuses nobody.
        failed = Cover([t for t in self.rated("failed") if not self._charged(t.sample.sides)], trials, 2)
        self._charges += failed.charges
        self._find_links(filter(failed.ends_clear, failed.left), least_runs=2)
        linked = {trial for link in self._links for trial in link}
        self.stray_failures = [trial for trial in failed.left if trial not in linked]
        self._slots = recurring_slots(self._charges, trials)
        self._findings = [
            *map(self._finding, self._charges),
            *(_Finding(None, link, words.ONE_RUN if _runs(link) < 2 else None) for link in self._links),
        ]

    def rated(self, *ratings: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.rating in ratings]

    def unforeseen_noise(self, uplinks: Uplinks) -> dict[Hashable, float]:
        """By kind of run, the scatter that this explanation leaves, where it is more than was assumed."""
        cause: dict[Trial, Hashable] = dict.fromkeys((*self._good, *self.passing), "none")
        for finding in self._findings:
            for trial in finding.charge.trials if finding.charge else ():
                cause.setdefault(trial, trial.sample.pair)
            cause |= dict.fromkeys(finding.trials, finding)
        levels: dict[Hashable, dict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
        assumed = {}
        for trial in self.rated("normal", "middling", "slow"):
            pair = trial.sample.pair
            levels[trial.sample.like][cause.get(trial, pair), uplinks.cause(pair)].append(trial.level)
            assumed[trial.sample.like] = trial.noise
        left = {like: scatter(groups.values()) for like, groups in levels.items()}
        return {like: found for like, found in left.items() if found > 1.1 * assumed[like]}

    def cleared(self) -> set[str]:
        doubtful = {host for host, count in words.failure_counts(self.stray_failures).items() if count > 1}
        for trial in self.unexplained:
            for side in trial.sample.sides:
                if any(part not in self.normal for part in parts_of(side)):
                    doubtful.add(side.host)
        seen = by_part(self._good)
        return {part.host for part in seen if part in self.normal or len(seen[part]) >= 3} - doubtful

    def suspects(self) -> list[Suspect]:
        # Leaving a suspect's runs out makes the rest look tighter, so those of each that falls are put back.
        kept = self._findings
        while kept:
            accused = {
                t for each in kept for t in (*each.trials, *(each.charge.trials if each.charge else ()))
            }
            accused.update(self.unexplained)
            others = [t.level for t in self.trials if t.rating != "failed" and t not in accused]
            tested = [each for each in kept if each.doubt is None]
            for each in tested:
                each.doubt = self._doubt(each, others)
            fallen = {each for each in tested if each.doubt}
            kept = [each for each in kept if fallen and each not in fallen]
        return [self._suspect(each) for each in self._findings]

    def _charged(self, sides: Iterable[Side]) -> bool:
        parts = {part for side in sides for part in parts_of(side)}
        return any(charge.part in parts for charge in self._charges)

    def _find_links(self, trials: Iterable[Trial], least_runs: int) -> list[Trial]:
        """Keep the pairs that were bad more often than not, and return the rest."""
        bad, good = defaultdict(list), defaultdict(list)
        for trial in trials:
            bad[trial.sample.pair].append(trial)
        for trial in self._good if bad else ():
            good[trial.sample.pair].append(trial)
        rest = []
        for pair, found in bad.items():
            setups = {(frozenset(trial.sample.sides), trial.sample.like) for trial in found}
            refuting = [
                trial
                for trial in good[pair]
                if found[0].rating == "failed" or (frozenset(trial.sample.sides), trial.sample.like) in setups
            ]
            if _runs(found) >= max(least_runs, _runs(refuting) + 1):
                self._links.append(found)
            else:
                rest += found
        return rest

    def _finding(self, charge: Charge) -> _Finding:
        host = charge.part.host

        def own(trial: Trial) -> bool:
            other = sides_of(trial, host)[1]
            return not self._charged([other]) or self._slow.outran(other, trial)

        trials = list(filter(own, charge.trials)) or list(charge.trials)
        # Leaving out its runs that fell just short of the cut would overstate its loss.
        kinds = {trial.sample.like for trial in charge.trials if trial.rating == "slow"}
        trials += [trial for trial in self._middling.get(charge.part, ()) if trial.sample.like in kinds]
        witnesses = partners(trials, host)
        enough = len(witnesses) >= (2 if charge.basis == "partner" else 3)
        return _Finding(charge, trials, None if enough else words.too_few(charge.basis, witnesses))

    def _doubt(self, finding: _Finding, others: Sequence[float]) -> str | None:
        trials = finding.trials
        if trials[0].rating == "failed":
            return None if self._good else words.NOTHING_PASSED
        if fmean(trial.level for trial in trials) > -trials[0].cut:
            return words.NEAR_THRESHOLD
        if len(others) < 4:  # too few to go by, so take in every run that is far faster, slow or not
            bar = max(trial.level for trial in trials) + TWOFOLD
            faster = [t.level for t in self.trials if t.rating != "failed" and t.level > bar]
            others = [*faster, *(level for level in others if level <= bar)]
        candidates = self._host_count if finding.charge else len(_pairs(self.trials))
        return None if stands_out(trials, others, candidates) else words.WITHIN_SCATTER

    def _suspect(self, finding: _Finding) -> Suspect:
        charge, trials, doubt = finding.charge, finding.trials, finding.doubt
        loss = round(median(trial.loss for trial in trials), 4)
        if charge is None:
            return Suspect(
                "link", trials[0].sample.pair, None, loss, not doubt, words.link_evidence(trials, doubt)
            )
        host, gpu = charge.part
        if slot := self._slots.get(charge):
            gpu, doubt = slot, doubt or words.same_slot(slot, list(self._slots.values()).count(slot))
        good_partners = sorted(name for name in partners(trials, host) if Part(name) in self.normal)
        evidence = words.part_evidence(charge, trials, good_partners, self.normal, doubt)
        return Suspect("gpu" if gpu else "host", (host,), gpu, loss, not doubt, evidence)
