"""Inside a slow host: which GPU or NIC, from runs that use one of each."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from queue import SimpleQueue
from typing import Literal, NamedTuple

from clusterctl import topology
from clusterctl.diagnose import words
from clusterctl.diagnose.levels import Pair, Sample, relative_speed
from clusterctl.diagnose.pairs import PairBench
from clusterctl.model.records import Diagnosis, Suspect
from clusterctl.plan.scope import HCA_VARIABLE
from clusterctl.run.listener import Listener
from clusterctl.topology import Machine


class Lane(NamedTuple):
    """A GPU and a NIC by their places in a host's lists, so that it means the same on a like host."""

    gpu: int
    nic: int | None  # None: the host has no verbs device


@dataclass(frozen=True, slots=True)
class Layout:
    gpus: tuple[str, ...]  # bus ids
    nics: tuple[str, ...]
    lanes: tuple[Lane, ...]  # each GPU with each NIC that is nearest to it

    def name(self, lane: Lane) -> str:
        return f"GPU {self.gpus[lane.gpu]}" + ("" if lane.nic is None else f" over {self.nics[lane.nic]}")


# The share of bandwidth that the slow host loses against healthy hosts on the same lane: 1 if it fails
# there, and None if they do.
Probe = Callable[[Lane], float | None]


def narrow(suspect: Suspect, layout: Layout, probe: Probe, threshold: float) -> list[Suspect]:
    """The GPUs and NICs that account for a slow host, or the host with what the lanes showed."""
    loss = cache(probe)
    known = {lane: found for lane in layout.lanes if (found := loss(lane)) is not None}
    fine = [lane for lane, found in known.items() if found <= threshold]
    if not known:
        return [_with(suspect, "not narrowed: single-GPU runs fail on healthy hosts too")]
    if not fine:
        return [_with(suspect, f"slow on every GPU and rail that was tried alone ({len(known)})")]
    slow = [lane for lane in known if lane not in fine and (probe(lane) or 0) > threshold]
    if not slow:
        return [_with(suspect, "each GPU and rail is normal alone, so look at what they share")]

    parts: dict[tuple[str, str], Suspect] = {}
    unsplit = []
    for lane in slow:
        seen = f"{layout.name(lane)} lost {known[lane]:.0%} alone, and was slow again on a retest"
        culprits = list(_split(lane, fine, layout, loss, threshold))
        for kind, device, why in culprits:
            evidence = (*suspect.evidence, seen, why)
            parts.setdefault(
                (kind, device), Suspect(kind, suspect.hosts, device, round(known[lane], 4), True, evidence)
            )
        if not culprits:
            unsplit.append(
                f"{seen}; the evidence cannot decide between the GPU, the NIC and the path between them"
            )
    return [*parts.values(), *([_with(suspect, *unsplit)] if unsplit else [])]


def _with(suspect: Suspect, *evidence: str) -> Suspect:
    return replace(suspect, evidence=(*suspect.evidence, *evidence))


def _split(
    lane: Lane, fine: Sequence[Lane], layout: Layout, loss: Probe, threshold: float
) -> Iterable[tuple[Literal["gpu", "nic"], str, str]]:
    """Cross a slow lane with a normal one, and see which half takes the loss with it."""
    gpu = layout.gpus[lane.gpu]
    for other in fine:
        if other.nic == lane.nic:
            return [("gpu", gpu, f"{layout.name(other)} is normal")]
    assert lane.nic is not None  # without NICs, all lanes have the same one
    nic = layout.nics[lane.nic]
    for other in fine:
        if other.gpu == lane.gpu:
            return [("nic", nic, f"{layout.name(other)} is normal")]
    near = min(fine, key=lambda other: abs(other.gpu - lane.gpu))
    halves: tuple[tuple[Literal["gpu", "nic"], str, Lane], ...] = (
        ("gpu", gpu, Lane(lane.gpu, near.nic)),
        ("nic", nic, Lane(near.gpu, lane.nic)),
    )
    return [
        (kind, device, f"{layout.name(crossed)} also lost {found:.0%}, while {layout.name(near)} is normal")
        for kind, device, crossed in halves
        if (found := loss(crossed)) is not None and found > threshold
    ]


class _Abandoned(Exception):
    """Why a host cannot be narrowed."""


def narrow_hosts(
    bench: PairBench,
    found: Diagnosis,
    groups: Sequence[Sequence[str]],
    threshold: float,
    parallel: int | None,
    listener: Listener,
) -> Diagnosis:
    parts: dict[Suspect, list[Suspect]] = {}
    for group in groups:
        healthy = [host for host in group if host in found.healthy]
        slow = [
            each
            for each in found.suspects
            if each.kind == "host" and each.confirmed and each.hosts[0] in group
        ]
        teams = list(zip(healthy[::2], healthy[1::2], strict=False))[:parallel]
        if slow and teams:
            parts |= zip(slow, _narrow_group(bench, slow, teams, threshold, listener), strict=True)
    suspects = tuple(part for each in found.suspects for part in parts.get(each, [each]))
    return replace(found, suspects=suspects, notes=(*words.shared_slots(suspects, ()), *found.notes))


def _narrow_group(
    bench: PairBench, slow: Sequence[Suspect], teams: Sequence[Pair], threshold: float, listener: Listener
) -> list[list[Suspect]]:
    """Each slow host borrows a team of two healthy ones, so that as many are narrowed at once as can be."""
    free: SimpleQueue[Pair] = SimpleQueue()
    for team in teams:
        free.put(team)

    def one(suspect: Suspect) -> list[Suspect]:
        host, team = suspect.hosts[0], free.get_nowait()
        try:
            layout = _layout(bench, host, team)
            if len(layout.lanes) < 2:
                return [suspect]
            listener.say(f"{host}: trying each GPU and rail alone, with {team[0]}")
            listener.progress(f"inside {host}")
            return narrow(suspect, layout, lambda lane: _loss(bench, host, team, lane), threshold)
        except _Abandoned as why:
            return [replace(suspect, evidence=(*suspect.evidence, f"not narrowed to a GPU or NIC: {why}"))]
        finally:
            free.put(team)

    with ThreadPoolExecutor(len(teams), "lane") as pool:
        return list(pool.map(one, slow))


def _rails(machine: Machine) -> tuple[str, ...]:
    """Verbs devices in bus order. Those that are down count, or they would shift the others."""
    verbs = sorted((nic for nic in machine.nics if nic.verbs), key=lambda nic: (nic.busid or "", nic.name))
    names = (name for nic in verbs for name in nic.name.split("+"))
    return () if machine.accelerator == "ascend" else tuple(dict.fromkeys(names))  # HCCL ignores NCCL_IB_HCA


def _layout(bench: PairBench, host: str, team: Pair) -> Layout:
    """The lanes are a healthy host's, since the slow one's binding would steer round a dead port."""
    own, healthy = bench.machine(host), bench.machine(team[0])
    rails = _rails(healthy)
    for name in (host, team[1]):
        if (count := len(_rails(bench.machine(name)))) != len(rails):
            raise _Abandoned(f"{name} has {count} RDMA devices and {team[0]} has {len(rails)}")
    bindings = topology.bind(healthy, len(healthy.gpus)).bindings if healthy.gpus else ()
    near = [[rails.index(name) for name in binding.nics if name in rails] for binding in bindings]
    lanes = [Lane(gpu, nics[0] if nics else None) for gpu, nics in enumerate(near)]
    for gpu, nics in enumerate(near):
        lanes += [Lane(gpu, nic) for nic in nics if all(lane.nic != nic for lane in lanes)]
    return Layout(tuple(gpu.busid for gpu in own.gpus), _rails(own), tuple(lanes))


def _loss(bench: PairBench, host: str, team: Pair, lane: Lane) -> float | None:
    control = _run(bench, (team[1], team[0]), lane)
    if control.failure is not None:
        return None
    probe = _run(bench, (host, team[0]), lane)
    usual = {point: figure for point, figure in control.curve.items() if point in probe.curve}
    return 1 - relative_speed(probe.curve, usual) if usual else 1.0


def _run(bench: PairBench, pair: Pair, lane: Lane) -> Sample:
    """Both ends use the same lane: on a rail-only fabric, different rails cannot reach each other."""
    machines = [bench.machine(host) for host in pair]
    gpus = [machine.gpus[lane.gpu].busid for machine in machines]
    rules = [
        {
            "rank": rank,
            "gpu": gpu,
            "env": {} if lane.nic is None else {HCA_VARIABLE: f"={_rails(machine)[lane.nic]}"},
        }
        for rank, (machine, gpu) in enumerate(zip(machines, gpus, strict=True))
    ]
    ranks = bench.frame.modifier("ranks")
    cell = bench.plan(pair, ranks=ranks.having(per_host=1) if ranks else {"per_host": 1}, bind=rules)
    sample = bench.run(pair, cell, "one lane", with_gpus=True)
    if sample is None:
        raise _Abandoned("interrupted")
    for side, gpu in zip(sample.sides, gpus, strict=True):
        # A tool may print no more of a bus id than its bus.
        if side.gpus and {_bus(each) for each in side.gpus} != {_bus(gpu)}:
            raise _Abandoned(f"asked for {gpu} alone, the benchmark used {', '.join(sorted(side.gpus))}")
    return sample


def _bus(busid: str) -> int:
    fields = busid.split(":")
    return int(fields[-2] if len(fields) > 1 else busid, 16)
