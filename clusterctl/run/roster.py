"""The hosts that a run has dropped or replaced so far, and its steps planned anew for them."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from clusterctl.model.errors import ClusterctlError
from clusterctl.model.hosts import Host, fold
from clusterctl.model.records import Replacement, StepRecord
from clusterctl.plan.hosts import LiveInventory
from clusterctl.plan.planner import Planner
from clusterctl.plan.reader import Frame
from clusterctl.plan.verb import Cell, Done, Runner
from clusterctl.playbook.nodes import Node


@dataclass(frozen=True, slots=True)
class _Swap:
    host: str
    spare: Host
    selection: Node | None  # it holds for the steps that have their hosts from this line


@dataclass(frozen=True, slots=True)
class _Unplanned:
    """The action of a cell that could not be planned anew."""

    error: str
    ranks: tuple[()] = ()

    def describe(self) -> Mapping[str, object]:
        return {}

    def execute(self, runner: Runner) -> Done:
        return Done("failed", self.error)


class Roster:
    def __init__(self, planner: Planner, inventory: LiveInventory) -> None:
        self.dropped: set[str] = set()
        self.files = planner.files
        self._planner = planner
        self._inventory = inventory
        self._swaps: list[_Swap] = []
        self._lock = threading.Lock()

    def current(self, cell: Cell, *, always: bool, silent: Collection[str] = ()) -> Cell:
        """The cell for the hosts that are left. An `always` step keeps every host that is not `silent`."""
        if cell.index is None or not (self.dropped or self._swaps or silent):
            return cell
        gone: dict[str, None] = {}

        def change(hosts: Sequence[Host], frame: Frame) -> list[Host]:
            swapped = self._swapped(hosts, frame, keep=always)
            left = [each for each in swapped if each.name not in (silent if always else self.dropped)]
            gone.update(dict.fromkeys({each.name for each in hosts} - {each.name for each in left}))
            return left

        try:
            with self._lock:
                planned = self._planner.again(cell.index, change)
        except ClusterctlError as error:
            return replace(cell, action=_Unplanned(f"cannot plan it for the hosts that are left: {error}"))
        if planned.action or not gone:
            return planned
        return replace(planned, skipped=f"its hosts failed earlier: {fold(gone)}")

    def silent(self, hosts: Sequence[str]) -> dict[str, str]:
        """Contact the hosts again, lost ones too, and return those that do not answer, with the reason."""
        with suppress(ClusterctlError):  # without the head, the hosts are as we last knew them
            self._inventory.fleet.refresh()
        return self._inventory.attach(hosts)

    def replace_hosts(
        self,
        cell: Cell,
        reasons: Mapping[str, str],
        spares: Sequence[str],
        attempt: int,
        warn: Callable[[str], None],
    ) -> list[Replacement]:
        """Put a spare in the place of each host in `reasons`, from `cell` on."""
        assert cell.index is not None
        made = []
        for host, reason in reasons.items():
            used = {name for swap in self._swaps for name in (swap.host, swap.spare.name)} | self.dropped
            spare = next((name for name in spares if name not in used and self._is_free(name, warn)), None)
            if spare is None:
                warn(f"no spare is left to replace {host}: {reason}")
                continue
            if host in self._inventory.slots:
                self._inventory.slots.setdefault(spare, self._inventory.slots[host])
            self._swaps.append(_Swap(host, self._inventory.hosts[spare], self._planner.selection(cell.index)))
            made.append(Replacement(attempt, host, spare, reason))
            warn(f"{spare} replaces {host}: {reason}")
        return made

    def _is_free(self, spare: str, warn: Callable[[str], None]) -> bool:
        fleet = self._inventory.fleet
        drained = spare in fleet.members and fleet.members[spare].drained
        why = f"drained ({drained})" if drained else self._inventory.attach([spare]).get(spare)
        if why is None:
            try:
                with fleet.exclusive([spare]):
                    return True
            except ClusterctlError as error:
                why = error.message.removeprefix(f"{spare}: ")
        warn(f"the spare {spare} cannot be used: {why}")
        return False

    def _swapped(self, hosts: Sequence[Host], frame: Frame, *, keep: bool) -> Sequence[Host]:
        for swap in self._swaps:
            names = [each.name for each in hosts]
            if swap.selection is not frame.selection or swap.host not in names:
                continue
            at = names.index(swap.host)
            has_its_turn = swap.spare.name in names or swap.spare.name in frame.peers
            spare = [] if has_its_turn or (keep and frame.peers) else [swap.spare]
            hosts = [*hosts[: at + keep], *spare, *hosts[at + 1 :]]
        return hosts


def to_replace(failed: Sequence[StepRecord], before: Collection[str]) -> dict[str, str]:
    """Hosts that a hang was traced to, and those that failed `before` too, while other hosts did not.

    One crash is more often the program's doing than the host's.
    """
    reasons: dict[str, str] = {}
    for step in failed:
        own = {each.host: each.error for each in step.outcomes if each.status == "failed"}
        if len(own) == len(step.hosts) > 1:
            continue
        if step.error_kind in ("stall", "timeout"):
            reasons |= {host: f"the job hung on it: {why}" for host, why in own.items()}
        else:
            reasons |= {
                host: f"it failed twice in a row: {why}" for host, why in own.items() if host in before
            }
    return reasons
