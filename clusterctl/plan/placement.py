"""How many ranks each host gets, and where each is bound."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clusterctl import topology
from clusterctl.fleet.cluster.slurm import TASKS_LABEL
from clusterctl.model.binding import Binding, BindPolicy, HostBinding, Pin
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Host, fold
from clusterctl.plan.reader import HostDependentError, Reader
from clusterctl.plan.verb import BoundRank
from clusterctl.playbook.modifiers import AutoBind, Bind, BindRule, RanksSpec
from clusterctl.playbook.nodes import Node

RANKS_WITHOUT_ACCELERATORS = 2
MAX_RANKS = 1 << 20
_RANKS, _BIND = RanksSpec | None, Bind | None

BindCache = dict[Hashable, HostBinding]  # like hosts are bound once


class RankPlacer:
    """The ranks of one cell, and by rank what the rule that each matched puts in its environment."""

    def __init__(
        self,
        reader: Reader,
        step: Node,
        slots: Mapping[str, int],
        cache: BindCache,
        warn: Callable[[str], None],
    ) -> None:
        self._reader = reader
        self._step = step
        self._slots = slots
        self._cache = cache
        self._warn = warn
        self._bind = reader.frame.modifier("bind")
        # A rule's env sees the bound rank, so it is rendered later than the rule.
        self._rules = self._bind and replace(
            self._bind, value=[each.without("env") for each in self._bind.items] or self._bind.value
        )
        self.rule_env: dict[int, Node] = {}
        self.pinned_hca: set[int] = set()

    def bound_ranks(self, hosts: Sequence[Host], *, ranked: bool) -> list[BoundRank]:
        if not ranked and not (self._bind and self._step.get("bind")):
            unbound = Binding()
            return [BoundRank(host, index, 0, 1, len(hosts), unbound) for index, host in enumerate(hosts)]
        counts = [self._count(host) if ranked else 1 for host in hosts]
        world = sum(counts)
        if world > MAX_RANKS:
            raise self._step.error(f"{world} ranks pass the limit of {MAX_RANKS}")
        bound_ranks: list[BoundRank] = []
        warned: dict[str, list[str]] = {}
        for host, count in zip(hosts, counts, strict=True):
            first = len(bound_ranks)
            bound = self._bind_host(host, first, count, world)
            bound_ranks += [
                BoundRank(host, first + local, local, count, world, each)
                for local, each in enumerate(bound.bindings)
            ]
            for warning in bound.warnings:
                warned.setdefault(warning, []).append(host.name)
        for warning, names in warned.items():
            self._warn(f"{fold(names)}: {warning}")
        return bound_ranks

    def _per_host(self, host: Host) -> int | str:
        ranks: Any = self._reader.modifier("ranks", _RANKS, host)
        return ranks.per_host if ranks else "auto"

    def _count(self, host: Host) -> int:
        per_host = self._per_host(host)
        if isinstance(per_host, int):
            return per_host
        label = host.labels.get(TASKS_LABEL, "")
        tasks = int(label) if label.isdecimal() else 0
        if per_host == "auto":
            return len(self._reader.machine(host).gpus) or tasks or RANKS_WITHOUT_ACCELERATORS
        if not (slots := self._slots.get(host.name) or tasks):
            raise HostDependentError(
                f"per_host is slots, but no hostfile gives {host.name} any",
                where=(self._reader.frame.modifier("ranks") or self._step).where,
                hint="choose the hosts with @FILE, or give a number",
            )
        return slots

    def _bind_host(self, host: Host, first: int, count: int, world: int) -> HostBinding:
        chosen = [
            self._choice(host, first + local, local, count, world)
            for local in range(count if self._rules else 1)
        ]
        if chosen[0] == "none":
            return HostBinding((Binding(),) * count)
        policy, pins = BindPolicy(), None
        if isinstance(auto := chosen[0], AutoBind):
            policy = BindPolicy(auto.cpus, auto.memory, auto.nics, auto.hide_gpus)
        elif isinstance(chosen[0], list):
            pins = tuple(self._pin(rules, host, first + local, local) for local, rules in enumerate(chosen))
        machine = self._reader.machine(host)
        key = machine.bind_key, count, policy, pins
        if key not in self._cache:
            try:
                self._cache[key] = topology.bind(machine, count, policy, pins)
            except InputError as error:
                where = (self._bind or self._step).where
                raise HostDependentError(
                    f"on {host.name}: {error.message}", where=where, hint=error.hint
                ) from None
        return self._cache[key]

    def _choice(self, host: Host, rank: int, local: int, count: int, world: int) -> Any:
        if self._rules is None:
            return "auto"
        if "rank" not in self._rules.uses:
            return self._reader.read(self._rules, _BIND, host)
        unplaced = {"rank": rank, "local": local, "local_size": count, "world_size": world}
        return self._reader.for_rank(self._rules, _BIND, host, unplaced)

    def _on_any_hosts(self, host: Host, rank: int, local: int) -> bool:
        """Whether this rank exists, and meets these rules, whatever the hosts turn out to be."""
        nodes = self._rules, self._reader.frame.modifier("ranks")
        if rank != local or any(node and node.uses & {"host", "rank"} for node in nodes):
            return False
        return local == 0 or isinstance(self._per_host(host), int)

    def _pin(self, rules: Sequence[BindRule], host: Host, rank: int, local: int) -> Pin:
        matched = [
            index
            for index, rule in enumerate(rules)
            if (rule.local is None or local in rule.local) and (rule.rank is None or rank in rule.rank)
        ]
        bind = self._bind or self._step
        if len(matched) != 1:
            found = (
                f"rules {' and '.join(str(index + 1) for index in matched)}" if matched else "no bind rule"
            )
            raise (InputError if self._on_any_hosts(host, rank, local) else HostDependentError)(
                f"rank {rank} (local rank {local} on {host.name}) matches {found}",
                where=(bind.items[matched[1]] if matched and bind.items else bind).where,
                hint="each rank must match exactly one rule",
            )
        rule = rules[matched[0]]
        if rule.env:  # the rule came out of a template, so its env is data
            data = rule.model_dump(include={"env"})
            self.rule_env[rank] = Node({}, bind.file, bind.line).having(**data)["env"]
        elif bind.items and (env := bind.items[matched[0]].get("env")):
            self.rule_env[rank] = env
        if rule.hca is not None:
            self.pinned_hca.add(rank)
        return Pin(rule.numa, rule.cpus, rule.memory, rule.gpu, rule.hca)
