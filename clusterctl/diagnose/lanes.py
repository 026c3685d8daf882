"""Inside a slow host or leaf group: which GPU, NIC or leaf, and whether perftest is slow there too."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from clusterctl import topology
from clusterctl.diagnose import words
from clusterctl.diagnose.levels import Pair, Sample, relative_speed
from clusterctl.diagnose.pairs import PairBench
from clusterctl.diagnose.switches import Above, crossed, switches_of
from clusterctl.fabric.model import Fabric
from clusterctl.model.records import Diagnosis, Suspect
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
        (kind, device, f"{layout.name(mixed)} also lost {found:.0%}, while {layout.name(near)} is normal")
        for kind, device, mixed in halves
        if (found := loss(mixed)) is not None and found > threshold
    ]


class _Abandoned(Exception):
    """Why a host cannot be narrowed."""


def teams(
    suspects: Sequence[Suspect], healthy: Sequence[str], above: Above, slow: Collection[str]
) -> Iterator[dict[Suspect, Pair]]:
    """Waves in which each suspect has two healthy hosts of its own, as near as can be.

    `slow` has the hosts behind slow uplinks, which serve only the suspects of their own leaf.
    """
    waiting = list(suspects)
    while waiting:
        wave: dict[Suspect, Pair] = {}
        free = [host for host in healthy if not any(host in each.hosts[:2] for each in waiting)]
        for suspect in list(waiting):
            host = suspect.hosts[0]
            distance = {other: len(crossed(above, (host, other))) for other in free}
            if suspect.kind == "switch":
                fit = [other for other in free if other not in slow and other not in suspect.hosts]
            else:
                fit = [other for other in free if not distance[other] or not (host in slow or other in slow)]
            if len(team := sorted(fit, key=distance.__getitem__)[:2]) == 2:
                wave[suspect] = team[0], team[1]
                free = [other for other in free if other not in team]
                waiting.remove(suspect)
        if not wave:
            return
        yield wave


@dataclass(frozen=True, slots=True)
class Narrowing:
    bench: PairBench
    fabric: Fabric | None
    threshold: float

    def of(
        self, found: Diagnosis, groups: Sequence[Sequence[str]], above: Above, parallel: int | None
    ) -> Diagnosis:
        parts: dict[Suspect, list[Suspect]] = {}
        behind = {host for each in found.suspects if each.kind == "switch" for host in each.hosts}
        for group in groups:
            healthy = [host for host in group if host in found.healthy]
            slow = [each for each in found.suspects if each.confirmed and each.hosts[0] in group]
            for wave in teams(slow, healthy, above, behind):
                with ThreadPoolExecutor(parallel or len(wave), "lane") as pool:
                    parts |= zip(wave, pool.map(self._one, wave, wave.values()), strict=True)
        suspects = tuple(part for each in found.suspects for part in parts.get(each, [each]))
        return replace(found, suspects=suspects, notes=(*words.shared_slots(suspects, ()), *found.notes))

    def _one(self, suspect: Suspect, team: Pair) -> list[Suspect]:
        bench, host = self.bench, suspect.hosts[0]
        pair = (host, suspect.hosts[1] if suspect.kind == "link" else team[0])
        try:
            layout = _layout(bench, host, team)
            parts = [suspect]
            if len(layout.lanes) > 1 and (suspect.kind == "host" or switches_of(suspect, self.fabric)[1:]):
                bench.say(f"{host}: trying each GPU and rail alone, with {team[0]}")
                bench.progress(f"inside {host}")
                parts = narrow(suspect, layout, lambda lane: _loss(bench, pair, team, lane), self.threshold)
            parts = [self._on_the_wire(part, layout, pair, team) for part in parts]
        except _Abandoned as why:
            return [_with(suspect, f"not narrowed to a GPU or NIC: {why}")]
        return self._leaves(suspect, parts) if suspect.kind == "switch" else parts

    def _leaves(self, group: Suspect, parts: Sequence[Suspect]) -> list[Suspect]:
        """What is slow on one rail of a whole leaf group is that rail's leaf."""
        cables = self.fabric.hosts.get(group.hosts[0], {}) if self.fabric else {}
        leaf_of = {nic.device: cable.switch.name for nic, cable in cables.items()}
        leaves = [
            replace(part, kind="switch", device=leaf_of[part.device])
            for part in parts
            if part.kind == "nic"
            and part.device
            and leaf_of.get(part.device) in switches_of(group, self.fabric)
        ]
        return leaves or [part for part in parts if part.kind == "switch"] or [group]

    def _on_the_wire(self, part: Suspect, layout: Layout, pair: Pair, team: Pair) -> Suspect:
        """perftest uses the NICs without NCCL, and so tells the two apart."""
        bench = self.bench
        if not layout.nics or part.kind == "gpu" or (bench.action and bench.action.tool == "perftest"):
            return part
        own = [lane for lane in layout.lanes if lane.nic is not None and layout.nics[lane.nic] == part.device]
        loss = _loss(bench, pair, team, own[0] if own else None, wire=True)
        return _with(part, words.on_the_wire(loss, self.threshold))


def _rails(machine: Machine) -> tuple[str, ...]:
    """Verbs devices in bus order. Those that are down count, or they would shift the others."""
    verbs = sorted((nic for nic in machine.nics if nic.verbs), key=lambda nic: (nic.busid or "", nic.name))
    names = (name for nic in verbs for name in nic.name.split("+"))
    return () if machine.accelerator == "ascend" else tuple(dict.fromkeys(names))  # HCCL ignores NCCL_IB_HCA


def _layout(bench: PairBench, host: str, team: Pair) -> Layout:
    """The lanes are a healthy host's, since the slow one's binding would steer round a dead port."""
    own, healthy = bench.machines[host], bench.machines[team[0]]
    rails = _rails(healthy)
    for name in (host, team[1]):
        if (count := len(_rails(bench.machines[name]))) != len(rails):
            raise _Abandoned(f"{name} has {count} RDMA devices and {team[0]} has {len(rails)}")
    bindings = topology.bind(healthy, len(healthy.gpus)).bindings if healthy.gpus else ()
    near = [[rails.index(name) for name in binding.nics if name in rails] for binding in bindings]
    lanes = [Lane(gpu, nics[0] if nics else None) for gpu, nics in enumerate(near)]
    for gpu, nics in enumerate(near):
        lanes += [Lane(gpu, nic) for nic in nics if all(lane.nic != nic for lane in lanes)]
    return Layout(tuple(gpu.busid for gpu in own.gpus), _rails(own), tuple(lanes))


def _loss(bench: PairBench, pair: Pair, team: Pair, lane: Lane | None, *, wire: bool = False) -> float | None:
    """Without a lane, all NICs run at once."""
    changes: dict[str, object] = {"ranks": bench.one_rank()}
    if wire:
        changes = {"bench": {"tool": "perftest"}, "ranks": {"per_host": 1 if lane else "auto"}}
    control = _run(bench, (team[1], team[0]), lane, changes)
    if control.failure is not None:
        return None
    probe = _run(bench, pair, lane, changes)
    usual = {point: figure for point, figure in control.curve.items() if point in probe.curve}
    return 1 - relative_speed(probe.curve, usual) if usual else 1.0


def _run(bench: PairBench, pair: Pair, lane: Lane | None, changes: Mapping[str, object]) -> Sample:
    """Both ends use the same lane: on a rail-only fabric, different rails cannot reach each other."""
    gpus = []
    if lane:
        machines = [bench.machines[host] for host in pair]
        gpus = [machine.gpus[lane.gpu].busid for machine in machines]
        rules = [
            {"rank": rank, "gpu": gpu}
            | ({} if lane.nic is None else {"hca": f"={_rails(machine)[lane.nic]}"})
            for rank, (machine, gpu) in enumerate(zip(machines, gpus, strict=True))
        ]
        changes = {**changes, "bind": rules}
    cell = bench.plan(pair, **changes)
    sample = bench.run(pair, cell, "one lane", with_gpus=True)
    if sample is None:
        raise _Abandoned("interrupted")
    for side, gpu in zip(sample.sides, gpus, strict=False):
        # A tool may print no more of a bus id than its bus.
        if side.gpus and {_bus(each) for each in side.gpus} != {_bus(gpu)}:
            raise _Abandoned(f"asked for {gpu} alone, the benchmark used {', '.join(sorted(side.gpus))}")
    return sample


def _bus(busid: str) -> int:
    fields = busid.split(":")
    return int(fields[-2] if len(fields) > 1 else busid, 16)
