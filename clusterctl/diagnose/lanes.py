"""Inside a slow host: which GPU or NIC, from runs that use one of each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from clusterctl.model.records import Suspect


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
