"""One cell while it is planned: the `Scope` that a verb is given."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from clusterctl.fleet.fleet import Fleet
from clusterctl.model.hosts import Host, fold
from clusterctl.model.launch import FREE_PORT, LEASE_S, EnvValue, Launch, Launcher, PathEdit, Rank, Stop
from clusterctl.model.records import StepRecord
from clusterctl.model.secrets import HIDDEN, stands_for
from clusterctl.plan.hosts import Inventory
from clusterctl.plan.placement import BindCache, RankPlacer
from clusterctl.plan.reader import Frame, Reader
from clusterctl.plan.verb import BoundRank, Cell, Command
from clusterctl.playbook.fields import Text, Texts, Words
from clusterctl.playbook.loading import Playbook
from clusterctl.playbook.modifiers import (
    Env,
    Lease,
    Limits,
    PathEditSpec,
    Ranks,
    RanksSpec,
    StopSpec,
    Timeout,
)
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.templates import as_text
from clusterctl.topology import Machine

if TYPE_CHECKING:
    from clusterctl.fabric.model import Fabric
    from clusterctl.store import Store
    from clusterctl.store.baselines import Baseline

T = TypeVar("T")

HCA_VARIABLE = "NCCL_IB_HCA"
_SHELL_PATH = re.compile(r"\$\{?(?:\w*PATH|\w*HOME|LD_PRELOAD|PWD|USER)\b\}?")
_WITHOUT_A_SHELL = {
    "env": "to add to a variable, write {prepend: ...} or {append: ...}",
    "cwd": "for the home folder, write ~",
}
_HOSTS_OWN = PathEdit()
# Made once: the reader's cache is keyed by type, and building a union is slow.
_ENV, _LIMITS, _RANKS, _TIMEOUT = Env | None, Limits | None, RanksSpec | None, Timeout | None
_STOP, _LEASE = StopSpec | None, Lease | None
_PLACE = {"cwd": Text | None, "source": Texts | None, "wrap": Words | None}


@dataclass
class Planning:
    """All that the cells of one plan share."""

    playbook: Playbook
    inventory: Inventory
    run_id: str
    expand: Callable[[Node, Frame], Iterable[Cell]]
    store: Store | None
    fabric_file: Path | None
    bindings: BindCache = field(default_factory=dict)
    files: dict[str, dict[str, Path]] = field(default_factory=dict)  # by host: where to put which of ours
    _fabrics: dict[frozenset[str], Fabric | None] = field(default_factory=dict)

    def reader(self, frame: Frame, hosts: Sequence[Host]) -> Reader:
        return Reader(frame, hosts, self.inventory, self.playbook.folder_of, self._ship)

    def fabric(self, hosts: Sequence[Host]) -> Fabric | None:
        from clusterctl.plan.switches import find_fabric

        wanted = frozenset(host.name for host in hosts)
        key = next((each for each in list(self._fabrics) if wanted <= each), wanted)
        if key not in self._fabrics:
            self._fabrics[key] = find_fabric(self.fabric_file, hosts, self.inventory.fleet)
        return self._fabrics[key]

    @cached_property
    def redacted_baselines(self) -> list[Baseline]:
        """Those that the store cannot find by name, newest first."""
        saved = sorted(self.store.baselines() if self.store else (), key=lambda each: -each.saved_at)
        return [each for each in saved if HIDDEN in str((each.playbook, each.step.name, each.step.matrix))]

    def _ship(self, host: Host, path: Path) -> str:
        files = self.files.setdefault(host.name, {})
        for target, source in files.items():
            if source == path:
                return target
        target = f"{host.run_dir(self.run_id)}/topology-{len(files)}.xml"
        files[target] = path
        return target


class CellScope:
    def __init__(
        self,
        planning: Planning,
        step: Node,
        frame: Frame,
        hosts: Sequence[Host],
        earlier: Sequence[Cell],
        warnings: dict[str, None],
    ) -> None:
        self.name = as_text(step["name"].value)
        self.run_id = planning.run_id
        self.matrix = frame.matrix
        self.hosts = tuple(hosts)
        self.folder = planning.playbook.folder_of(step)
        self.fleet: Fleet | None = planning.inventory.fleet
        self.earlier = earlier
        self._planning = planning
        self._step = step
        self._frame = frame
        self._warnings = warnings
        self._reader = planning.reader(frame, hosts)
        self._placement = RankPlacer(
            self._reader, step, planning.inventory.slots, planning.bindings, self.warn
        )
        self._bound: dict[bool, list[BoundRank]] = {}
        self._env_parts: dict[Node, tuple[Node, ...]] = {}

    @property
    def timeout_s(self) -> float | None:
        return self._reader.modifier("timeout", _TIMEOUT)

    @property
    def stall_s(self) -> float | None:
        return self._reader.modifier("stall", _TIMEOUT)

    @property
    def fabric(self) -> Fabric | None:
        return self._planning.fabric(self.hosts)

    @property
    def wants_fabric_order(self) -> bool:
        asked = self._ranks()
        return asked is not None and asked.order == "fabric"

    def baseline(self, name: str = "default") -> StepRecord | None:
        store, cell = self._planning.store, (self._planning.playbook.name, self.name, self.matrix)
        if found := store and store.baseline(*cell, name):
            return found
        for each in self._planning.redacted_baselines:
            stored = each.playbook, each.step.name, each.step.matrix
            if each.name == name and stands_for(stored, cell):
                return each.step
            if (
                each.name == name
                and each.index == len(self.earlier)
                and stands_for(stored, cell, loosely=True)
            ):
                self.warn(
                    f"the baseline from run {each.run_id} has a hidden name or matrix value, so it was "
                    "matched by its place in the playbook; save it again with `clusterctl runs baseline`"
                )
                return each.step
        return None

    def machine(self, host: Host) -> Machine:
        return self._reader.machine(host)

    def read(self, node: Node, kind: type[T], at: Host | BoundRank | None = None) -> T:
        alone = self.hosts[0] if self._frame.peers and len(self.hosts) == 1 else None  # under `each_host`
        return self._reader.read(node, kind, at or alone)

    def warn(self, message: str) -> None:
        self._warnings[message] = None

    def narrow(self, hosts: Sequence[Host], **namespaces: Mapping[str, Any]) -> CellScope:
        return CellScope(
            self._planning, self._step, self._frame.seeing(**namespaces), hosts, self.earlier, self._warnings
        )

    def nested(self, steps: Node, *, cwd: str | None = None) -> tuple[Cell, ...]:
        frame = replace(
            self._frame.on(self.hosts),
            conditions=(),
            groups=(*self._frame.groups, self.name),
            within=(),
            reserved=(),
            nested=True,
        )
        if cwd is not None:
            frame = frame.entering(Node({}, steps.file, steps.line).having(cwd=cwd))
        return tuple(cell for step in steps.items for cell in self._planning.expand(step, frame))

    def bound_ranks(self, *, ranked: bool = False) -> Sequence[BoundRank]:
        ranked = ranked or self._ranks() is not None
        if ranked not in self._bound:
            self._bound[ranked] = self._placement.bound_ranks(self.hosts, ranked=ranked)
        return self._bound[ranked]

    def launch(
        self,
        command: Callable[[BoundRank], Command],
        *,
        ranked: bool = False,
        launcher: Launcher | None = None,
    ) -> Launch:
        asked = self._ranks()
        if asked and launcher and asked.launcher not in (None, launcher):
            raise (self._frame.modifier("ranks") or self._step).error(
                f"step '{self.name}' needs the {launcher} launcher, not {asked.launcher}",
                "remove `launcher`: the step picks its own",
            )
        launcher = launcher or (asked and asked.launcher) or ("env" if asked or ranked else None)
        bound_ranks = self.bound_ranks(ranked=ranked)
        if self._frame.modifier("topology"):
            self.machine(self.hosts[0])  # a bad file is a mistake even in a step that binds nothing
        ranks = self._filled(bound_ranks, command, launcher)
        self._warn_of_site_hcas(bound_ranks)
        self._warn_of_shell_syntax()
        mpirun, mpirun_args = (asked.mpirun, asked.mpirun_args) if asked else (None, ())
        given: StopSpec | None = self._reader.modifier("stop", _STOP)
        stop = Stop(given.signal, given.grace) if given else Stop()
        lease_s = self._reader.modifier("lease", _LEASE) or LEASE_S
        return Launch(tuple(ranks), launcher, self.timeout_s, mpirun, mpirun_args, stop, lease_s)

    def first_ranks(self, *, ranked: bool = False) -> Sequence[Rank]:
        firsts = [bound for bound in self.bound_ranks(ranked=ranked) if bound.local_rank == 0]
        return self._filled(firsts, lambda _: Command(()), None)

    def _filled(
        self,
        bound_ranks: Sequence[BoundRank],
        command: Callable[[BoundRank], Command],
        launcher: Launcher | None,
    ) -> list[Rank]:
        # Unless a template reads `rank`, a host's ranks share their folder, scripts, wrapper and limits.
        nodes = [node for key in (*_PLACE, "limits") for node in self._frame.layers.get(key, ())]
        per_rank = any("rank" in node.uses for node in nodes)
        ranks, place = [], dict[str, Any]()
        for bound in bound_ranks:
            if per_rank or (nodes and bound.local_rank == 0):
                place = self._place(bound)
            own = command(bound)
            env = self._env(bound, own, launcher)
            ranks.append(
                Rank(bound.rank, bound.local_rank, bound.host.name, own.argv, env, bound.binding, **place)
            )
        return ranks

    def _ranks(self) -> Ranks | None:
        return self._reader.modifier("ranks", _RANKS, self.hosts[0])

    def _place(self, bound: BoundRank) -> dict[str, Any]:
        place: dict[str, Any] = {}
        for key, kind in _PLACE.items():
            if value := self._reader.modifier(key, kind, bound):
                place[key] = value
        limits: dict[str, int | None] = {}
        for node in self._frame.layers.get("limits", ()):
            limits |= self._reader.read(node, _LIMITS, bound) or {}
        return place | {"limits": {name: value for name, value in limits.items() if value is not None}}

    def _env(self, bound: BoundRank, command: Command, launcher: Launcher | None) -> dict[str, EnvValue]:
        env: dict[str, EnvValue] = dict(bound.binding.env)
        pinned_hca = env.get(HCA_VARIABLE) if bound.rank in self._placement.pinned_hca else None
        if HCA_VARIABLE in bound.host.site_env:
            env.pop(HCA_VARIABLE, None)
        if launcher == "env":
            env |= {
                "RANK": str(bound.rank),
                "WORLD_SIZE": str(bound.world_size),
                "LOCAL_RANK": str(bound.local_rank),
                "LOCAL_WORLD_SIZE": str(bound.local_size),
                "MASTER_ADDR": self.hosts[0].ip,
                "MASTER_PORT": FREE_PORT,
            }
        env |= command.env
        for node in self._frame.layers.get("env", ()):
            self._merge_env(env, node, bound)
        if pinned_hca is not None:
            env[HCA_VARIABLE] = pinned_hca
        if rule_env := self._placement.rule_env.get(bound.rank):
            self._merge_env(env, rule_env, bound)
        return env

    def _merge_env(self, env: dict[str, EnvValue], node: Node, bound: BoundRank) -> None:
        if node not in self._env_parts:
            self._env_parts[node] = _split(node)
        for part in self._env_parts[node]:
            values: Env = self._reader.read(part, _ENV, bound) or {}
            for name, value in values.items():
                env[name] = (
                    value
                    if value is None or isinstance(value, str)
                    else _edited(env.get(name, _HOSTS_OWN), value)
                )

    def _warn_of_shell_syntax(self) -> None:
        for key, advice in _WITHOUT_A_SHELL.items():
            for node in (each for layer in self._frame.layers.get(key, ()) for each in layer.walk()):
                if isinstance(node.value, str) and (found := _SHELL_PATH.search(node.value)):
                    self.warn(
                        f"{node.where}: no shell reads `{key}`, so {found[0]} stays as written; {advice}"
                    )

    def _warn_of_site_hcas(self, bound_ranks: Sequence[BoundRank]) -> None:
        kept = [
            bound.host.name
            for bound in bound_ranks
            if bound.binding.env.get(HCA_VARIABLE, site := bound.host.site_env.get(HCA_VARIABLE)) != site
            and site is not None
            and bound.rank not in self._placement.pinned_hca
        ]
        if kept and not any(node.get(HCA_VARIABLE) for node in self._frame.layers.get("env", ())):
            self.warn(f"{fold(kept)}: the site's own {HCA_VARIABLE} is kept in place of the automatic list")


def _split(env: Node) -> tuple[Node, ...]:
    """Entries grouped by what they read, so that one that differs by rank does not slow the rest."""
    groups: dict[frozenset[tuple[str, str]], dict[str, Node]] = {}
    for name, child in env.entries.items():
        varying = frozenset(each for each in child.reads if each[0] in ("host", "run", "rank"))
        groups.setdefault(varying, {})[name] = child
    return tuple(replace(env, value=entries) for entries in groups.values()) if len(groups) > 1 else (env,)


def _edited(inherited: EnvValue, edit: PathEditSpec) -> EnvValue:
    if isinstance(inherited, PathEdit):
        return PathEdit((*edit.prepend, *inherited.prepend), (*inherited.append, *edit.append))
    return PathEdit(edit.prepend, edit.append).around(inherited)
