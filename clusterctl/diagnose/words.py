"""A diagnosis's evidence and notes, in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from clusterctl.diagnose.cover import Charge, Part, partners, sides_of
from clusterctl.diagnose.levels import Sample, Trial, mild_hosts
from clusterctl.model.hosts import fold
from clusterctl.model.records import Suspect
from clusterctl.model.units import format_size, plural

ONE_RUN = "There is only one run. Run this pair again."
WITHIN_SCATTER = "With so few runs, the loss could be noise."
NEAR_THRESHOLD = "Some of its runs are above the threshold, and some below."
NOTHING_PASSED = "No pair ran normally, so the fault may be in the job."
ONE_LEAF = "It was tested against only one other leaf."
ONE_ROUND = "It was bad in only one round, and so was every other pair then."
NOT_JOINED = "No chain of fast pairs joins these hosts, so a switch between them could be slow."
NO_FABRIC = "no fabric is known: if a slow host is the only working one on its switch, check that switch too"
_SHOWN = 4


def listed(items: Iterable[str], between: str = ", ") -> str:
    every = list(items)
    return between.join(every[:_SHOWN]) + (f" and {len(every) - _SHOWN} more" if every[_SHOWN:] else "")


def named(pair: Sequence[str]) -> str:
    return " + ".join(pair)


def on_the_wire(loss: float | None, threshold: float) -> str:
    if loss is None:
        return "perftest did not run on healthy hosts; install it to tell the network from the library"
    if loss <= threshold:
        return "perftest is normal here, so look at the GPUs and the library's settings, not at the network"
    how = "fails" if loss == 1 else f"is {loss:.0%} slower"
    return f"perftest {how} here too, so look at the NIC, its PCIe slot and the cables"


def too_few(basis: str, witnesses: Collection[str]) -> str:
    if len(witnesses) > 1:
        return "None of its partners has a normal run."
    if basis == "slot":
        return "Either end could be slow. This GPU is suspected because the same slot is slow on other hosts."
    return "There is only one run, and a bad link to that partner would explain it too."


def same_slot(slot: str, hosts: int) -> str:
    return f"Any GPU in these runs could be slow. {slot} is suspected because {hosts} slow hosts used it."


def may_share_a_switch(others: Sequence[str]) -> str:
    return f"It has not run with {fold(others)}. They could share a slow switch."


def faster_within(others: Collection[str]) -> str:
    return f"It ran faster with {fold(others)}. They could share a slow switch."


def as_slow(pairs: Collection[Sequence[str]]) -> str:
    which = listed(sorted(map(named, pairs)))
    return f"Pairs of healthy hosts are as slow ({which}). Look at the switches."


def all_crossed(switch: str | None) -> str:
    return f"Each of its slow runs crossed the uplinks of {switch}, which could be slow instead."


def host_or_leaf(switch: str | None) -> str:
    return f"unconfirmed: No host under {switch} ran normally, so that switch could be slow instead."


def whose_uplink(switches: Sequence[str]) -> str:
    return (
        f"Cannot tell whose uplink is slow: {listed(switches)}, or a switch above them. "
        "Add hosts under another leaf, or run `clusterctl fabric lint` on a dump."
    )


def look_like_switches(groups: Sequence[str]) -> str:
    return (
        f"Pairs are fast within {listed(groups, ' and within ')}, but slow between. These groups look like "
        "switches, so no host is blamed. Name the fabric with --fabric FILE to find the switch."
    )


def slower_across(gap: float, groups: Sequence[str]) -> str:
    loss = f"{-math.expm1(-gap):.0%} slower"
    where = f"between {listed(groups)}, which look like switches," if groups else "between leaves"
    return f"all pairs {where} are {loss} than pairs inside. That is taken for the fabric's design"


def uplink_evidence(trials: Sequence[Trial], doubt: str | None) -> tuple[str, ...]:
    lines = [*_runs(trials), "the hosts at both ends ran faster with other partners, so look at the uplinks"]
    return (*lines, f"unconfirmed: {doubt}") if doubt else tuple(lines)


def leaf_evidence(slow: Sequence[Suspect], confirmed: bool) -> tuple[str, ...]:
    hosts = fold(each.hosts[0] for each in slow)
    lines = [
        *(each.evidence[0] for each in slow[:_SHOWN]),
        "no host under this switch ran normally, even inside it",
    ]
    return (*lines, *[f"unconfirmed: {hosts} could each be slow instead."] * (not confirmed))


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
        lines.append(f"only with the GPUs {', '.join(charge.among)}, which always ran together")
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
    sizes = " to ".join(
        dict.fromkeys(format_size(point[0]) for point in (min(trial.usual), max(trial.usual)))
    )
    speed = fmean(sample.curve[point] for point in trial.usual)
    where = f"at {sizes}" if len(trial.usual) == 1 else f"on average over {sizes}"
    return (
        f"{named(sample.pair)} was {min(trial.loss, 0.99):.0%} slower in {sample.collective} "
        f"({sample.source}): {speed:.3g} GB/s {where}, where {speed / math.exp(trial.level):.3g} is normal"
    )


def shared_slots(suspects: Sequence[Suspect], normal: Collection[Part]) -> Iterator[str]:
    """Faults at the same bus id or NIC name on several hosts."""
    hosts = defaultdict(list)
    for each in suspects:
        if each.device and each.kind != "switch":
            hosts[each.device].append(each.hosts[0])
    for device, slow in hosts.items():
        if len(slow) > 1:
            fine = sorted({part.host for part in normal if part.gpu == device} - set(slow))
            yield (
                f"{len(slow)} hosts are slow at the same slot, {device}: {fold(slow)}"
                + (f". It runs normally on {fold(fine)}" if fine else "")
                + ". Look for a shared cause, such as that rail's switch, cabling or settings"
            )


def shared_by_links(suspects: Sequence[Suspect]) -> Iterator[str]:
    ends = Counter(host for each in suspects if each.kind == "link" for host in each.hosts)
    yield from (f"{count} of the suspect links end at {host}" for host, count in ends.items() if count > 1)


def unexplained(trials: Sequence[Trial], lone_normal: bool) -> Iterator[str]:
    if lone_normal:
        yield "one pair is faster than all others. The runs cannot decide if the others are slow; test again"
    elif trials:
        yield "the runs cannot decide which end of these pairs is slow: " + "; ".join(_runs(trials))


def passing(trials: Sequence[Trial]) -> Iterator[str]:
    if pairs := sorted({trial.sample.pair for trial in trials}):
        yield f"slow in one run and normal in another, so not blamed: {listed(map(named, pairs))}"


def mild(trials: Sequence[Trial], healthy: Collection[str]) -> Iterator[str]:
    losses = {host: -math.expm1(level) for (host, _), level in mild_hosts(trials).items() if host in healthy}
    if losses:
        yield f"up to {max(losses.values()):.0%} slower, which is under the threshold: {fold(losses)}"


def failure_counts(trials: Iterable[Trial]) -> Counter[str]:
    return Counter(host for pair in sorted({trial.sample.pair for trial in trials}) for host in pair)


def failures(trials: Sequence[Trial], stray: Sequence[Trial], any_ran: bool) -> Iterator[str]:
    failed = [trial for trial in trials if trial.rating == "failed"]
    if failed and not any_ran:
        yield f"every run failed, so the fault is likely the job's. The first: {_run(failed[0])}"
        return
    total = len({trial.sample.pair for trial in failed})
    for host, count in failure_counts(stray).most_common(_SHOWN):
        if count > 1:
            yield f"{host} is in {count} of the {total} failed pairs. That is not proof; test it again."
    yield from _runs(stray, most=12)


def paces(samples: Sequence[Sample]) -> Iterator[str]:
    """What happened to the whole cluster, and is held against no part."""

    def rounds(found: Iterable[Sample]) -> str:
        numbers = sorted({each.round for each in found})
        return f"round{'s' * (len(numbers) > 1)} {listed(map(str, numbers))}"

    if down := [each for each in samples if not each.pace]:
        yield (
            f"every pair failed in {rounds(down)}, and so did pairs that had run before. No part is blamed "
            f"for that. The first: {named(down[0].pair)}: {down[0].failure}"
        )
    if changed := [each for each in samples if each.pace not in (0, 1)]:
        known = [1, *(each.pace for each in changed)]
        yield (
            f"pairs that were run again had changed speed by up to {1 - min(known) / max(known):.0%}, like "
            f"the others. No part is blamed for that in {rounds(changed)}. Check for other jobs"
        )


def limits(samples: Sequence[Sample], trials: Sequence[Trial], threshold: float) -> Iterator[str]:
    """What the comparison could not see."""
    rated = {trial.sample.pair for trial in trials}
    if alone := sorted({sample.pair for sample in samples if sample.pace} - rated):
        yield f"no other pair ran the same benchmark on like hardware as {listed(map(named, alone))}"
    seen = {host for trial in trials for host in trial.sample.pair if host not in trial.blind}
    if hubs := sorted({host for pair in rated for host in pair} - seen):
        yield f"{fold(hubs)} took part in every run of its kind, so nothing shows how fast it should be"
    if fast := sorted({trial.sample.pair for trial in trials if trial.level > 1.5 * trial.cut}):
        yield f"much faster than the other pairs: {listed(map(named, fast))}"
    widest = -math.expm1(-max((trial.cut for trial in trials), default=0))
    if widest > 1.25 * threshold:
        yield f"the runs are noisy, so a loss under {widest:.0%} cannot be seen"
