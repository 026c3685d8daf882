"""A diagnosis's evidence and notes, in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from clusterctl.diagnose.cover import Charge, Part, islands, partners, sides_of
from clusterctl.diagnose.levels import Pair, Sample, Trial, mild_hosts
from clusterctl.model.hosts import fold
from clusterctl.model.records import Suspect
from clusterctl.model.units import format_size, plural

ONE_RUN = "it rests on one sample; run the pair again"
WITHIN_SCATTER = "the loss does not stand out from the scatter of so few runs"
NEAR_THRESHOLD = "its runs lie on both sides of the threshold"
NOTHING_PASSED = "no pair ran normally, so the fault may be in the job"
_SHOWN = 4


def listed(items: Iterable[str]) -> str:
    every = list(items)
    return ", ".join(every[:_SHOWN]) + (f" and {len(every) - _SHOWN} more" if len(every) > _SHOWN else "")


def named(pair: Pair) -> str:
    return " + ".join(pair)


def too_few(basis: str, witnesses: Collection[str]) -> str:
    if len(witnesses) > 1:
        return "no run shows that its partners are sound"
    if basis == "slot":
        return "it rests on one sample, and only the slot shared with other hosts tells it from its partner"
    return "it rests on one sample, which a bad link to that partner would also explain"


def part_evidence(
    charge: Charge,
    trials: Sequence[Trial],
    good_partners: Sequence[str],
    normal: Mapping[Part, Sequence[Trial]],
    doubt: str | None,
) -> tuple[str, ...]:
    host = charge.part.host
    lines = _runs(trials)
    if good_partners:
        lines.append(f"{fold(good_partners)} ran normally with other hosts")
    used = {sides_of(trial, host)[0].gpus for trial in charge.trials}
    if charge.among:
        lines.append(f"only with the GPUs {', '.join(charge.among)}, which no run separates")
    elif charge.part in normal:
        count = len(partners(normal[charge.part], host))
        lines.append(f"not in every run: it has normal ones with {plural(count, 'partner')}")
    elif charge.part.gpu and Part(host) in normal:
        lines.append(f"{host} ran normally without this GPU")
    elif len(used) == 1 and len(gpus := used.pop()) == 1 and not charge.part.gpu:
        lines.append(f"every run used the GPU {min(gpus)}, so the fault may be that GPU's or its NIC's alone")
    return (*lines, f"unconfirmed: {doubt}") if doubt else tuple(lines)


def link_evidence(trials: Sequence[Trial], doubt: str | None) -> tuple[str, ...]:
    lines = [*_runs(trials), "both hosts ran normally with other partners"]
    return (*lines, f"unconfirmed: {doubt}") if doubt else tuple(lines)


def _runs(trials: Sequence[Trial], most: int = _SHOWN) -> list[str]:
    more = [f"and {plural(len(trials) - most, 'more such run')}"] if len(trials) > most else []
    return [*map(_run, trials[:most]), *more]


def _run(trial: Trial) -> str:
    sample = trial.sample
    if sample.failure is not None:
        return f"{named(sample.pair)} failed ({sample.source}): {sample.failure}"
    top = max(trial.usual)
    return (
        f"{named(sample.pair)} lost {trial.loss:.0%} in {sample.collective} ({sample.source}): "
        f"{sample.curve[top]:.3g} GB/s at {format_size(top[0])}, against a normal {trial.usual[top]:.3g}"
    )


def shared_slots(suspects: Sequence[Suspect], normal: Collection[Part]) -> Iterator[str]:
    """Faults at the same bus id or NIC name on several hosts."""
    hosts = defaultdict(list)
    for each in suspects:
        if each.device:
            hosts[each.device].append(each.hosts[0])
    for device, slow in hosts.items():
        if len(slow) > 1:
            fine = sorted({part.host for part in normal if part.gpu == device} - set(slow))
            yield (
                f"{len(slow)} hosts are slow at the same slot, {device}: {fold(slow)}"
                + (f". It runs normally on {fold(fine)}" if fine else "")
                + ". Look for a shared cause, such as that rail's switch, cabling or settings"
            )


def shared_by_links(suspects: Sequence[Suspect], trials: Sequence[Trial]) -> Iterator[str]:
    links = [each.hosts for each in suspects if each.kind == "link"]
    if len(links) < 2:
        return
    island = islands(trial for trial in trials if trial.rating == "normal")
    across = Counter(frozenset(island.get(host, frozenset([host])) for host in link) for link in links)
    divides = [groups for groups, count in across.items() if len(groups) == 2 and count >= 4]
    for groups in divides:
        first, second = sorted(fold(sorted(group)) for group in groups)
        yield f"pairs are fast within {first} and within {second} but not across: look at what joins the two"
    for host, count in Counter(host for link in links for host in link).items():
        if count > 1 and not divides:
            yield f"{count} of the suspect links end at {host}"


def unexplained(trials: Sequence[Trial], lone_normal: bool) -> Iterator[str]:
    if lone_normal:
        yield "one pair outruns all others: the evidence cannot decide if they are slow or it is lucky"
    elif trials:
        yield "the evidence cannot decide which end of these slow pairs is at fault: " + "; ".join(
            _runs(trials)
        )


def passing(trials: Sequence[Trial]) -> Iterator[str]:
    if pairs := sorted({trial.sample.pair for trial in trials}):
        yield f"slow in one run and normal in another, so not blamed: {listed(map(named, pairs))}"


def mild(trials: Sequence[Trial], healthy: Collection[str]) -> Iterator[str]:
    losses = {host: -math.expm1(level) for (host, _), level in mild_hosts(trials).items() if host in healthy}
    if losses:
        yield f"steadily a little slow, by up to {max(losses.values()):.0%}, and not blamed: {fold(losses)}"


def failure_counts(trials: Iterable[Trial]) -> Counter[str]:
    return Counter(host for pair in sorted({trial.sample.pair for trial in trials}) for host in pair)


def failures(trials: Sequence[Trial], stray: Sequence[Trial], any_ran: bool) -> Iterator[str]:
    failed = [trial for trial in trials if trial.rating == "failed"]
    if failed and not any_ran:
        yield f"every run failed, so the fault is likely the job's. The first: {_run(failed[0])}"
        return
    total = len({trial.sample.pair for trial in failed})
    repeated = [f"{host} in {count}" for host, count in failure_counts(stray).most_common() if count > 1]
    if repeated:
        yield f"some hosts recur in the {total} failed pairs, too weakly to be blamed: {listed(repeated)}"
    yield from _runs(stray, most=12)


def limits(samples: Sequence[Sample], trials: Sequence[Trial], threshold: float) -> Iterator[str]:
    """What the comparison could not see."""
    rated = {trial.sample.pair for trial in trials}
    if alone := sorted({sample.pair for sample in samples} - rated):
        yield f"no other pair ran the same benchmark on like hardware as {listed(map(named, alone))}"
    seen = {host for trial in trials for host in trial.sample.pair if host not in trial.blind}
    if hubs := sorted({host for pair in rated for host in pair} - seen):
        yield f"{fold(hubs)} took part in every run of its kind, so nothing shows how fast it should be"
    if fast := sorted({trial.sample.pair for trial in trials if trial.level > 1.5 * trial.cut}):
        yield f"well above the speed that was taken as normal: {listed(map(named, fast))}"
    widest = -math.expm1(-max((trial.cut for trial in trials), default=0))
    if widest > 1.25 * threshold:
        yield f"like pairs scatter so widely that a loss under {widest:.0%} cannot be seen"
