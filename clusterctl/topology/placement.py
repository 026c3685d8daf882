"""Which NUMA node, CPUs and memory each rank of a host gets."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from clusterctl.model.binding import BindPolicy, MemoryPolicy, Pin
from clusterctl.model.errors import InputError
from clusterctl.model.units import format_cpulist, plural
from clusterctl.topology.machine import Gpu, Machine

Cpus = tuple[int, ...]


@dataclass(slots=True)
class LocalRank:
    """One rank's place, while it is being decided."""

    local: int
    pin: Pin
    gpu: Gpu | None
    numa: int | None = None
    cpu_node: int | None = None  # differs from `numa` when that node has no CPU to give
    cpus: Cpus = ()
    memory: MemoryPolicy = "none"
    memory_node: int | None = None
    reasons: list[str] = field(default_factory=list)

    def error(self, message: str, hint: str | None = None) -> InputError:
        return InputError(f"local rank {self.local}: {message}", hint=hint)


class Placer:
    def __init__(self, machine: Machine, policy: BindPolicy) -> None:
        self._machine, self._state, self._policy = machine, machine.state, policy
        self.warnings: list[str] = []
        self._masks = self._node_masks()
        allowed = set(self._state.allowed_cpus) if self._state else None
        self._usable = {
            numa: tuple(cpu for cpu in cpus if allowed is None or cpu in allowed)
            for numa, cpus in self._masks.items()
        }
        self._core_of = {cpu: core[0] for core in self._state.cores for cpu in core} if self._state else {}

    def place(self, ranks: Sequence[LocalRank]) -> None:
        for rank in ranks:
            self._choose_node(rank)
        self._spread(ranks)
        self._give_cpus(ranks)
        for rank in ranks:
            self._give_memory(rank)

    def _node_masks(self) -> dict[int, Cpus]:
        masks = {node.id: node.cpus for node in self._machine.nodes if node.id >= 0}
        live = {node.id: node.cpus for node in self._state.nodes} if self._state else {}
        if len(live) == 1:  # a VM that hides its nodes: the file knows better, if it knows any allowed CPU
            allowed = set(self._state.allowed_cpus if self._state else ())
            return masks | ({} if allowed & {cpu for cpus in masks.values() for cpu in cpus} else live)
        for numa in sorted(masks.keys() & live.keys()):
            if masks[numa] != live[numa]:
                written, real = (format_cpulist(each[numa]) or "none" for each in (masks, live))
                self.warnings.append(
                    f"the topology file gives NUMA node {numa} CPUs {written} and the kernel {real}; "
                    "binding follows the kernel"
                )
        return live or masks

    def _choose_node(self, rank: LocalRank) -> None:
        pin, gpu = rank.pin, rank.gpu
        if pin.numa is not None:
            self._check_pinned_node(rank, pin.numa)
            rank.numa = pin.numa
            rank.reasons.append(f"node {pin.numa} by rule")
        elif isinstance(pin.cpus, tuple):
            rank.numa = self._node_of(pin.cpus, self._masks)
        elif gpu and gpu.numa >= 0:
            rank.numa = gpu.numa
            rank.reasons.append(f"GPU {gpu.dev} is on node {gpu.numa}")
        elif gpu:
            rank.reasons.append(f"GPU {gpu.dev} has no NUMA node")
            if not self._state or len(self._state.nodes) > 1:
                self.warnings.append(
                    "the GPUs' NUMA node is unknown (numaid -1), so no rank can be put near its GPU"
                )
        if gpu and gpu.numa >= 0 and rank.numa not in (None, gpu.numa):
            self.warnings.append(
                f"a rule puts local rank {rank.local} on NUMA node {rank.numa}, "
                f"but its GPU {gpu.busid} is on node {gpu.numa}"
            )

    def _check_pinned_node(self, rank: LocalRank, numa: int) -> None:
        if numa < 0:
            raise rank.error(
                f"{numa} is not a NUMA node", "-1 means that the kernel named none; leave numa out"
            )
        if not self._state:
            return
        hint = f"nodes with allowed CPUs: {format_cpulist(n for n, cpus in self._usable.items() if cpus)}"
        if numa not in self._masks:
            raise rank.error(f"this host has no NUMA node {numa}", hint)
        if self._masks[numa] and not self._usable[numa] and self._mode(rank) in ("share", "node"):
            raise rank.error(f"none of NUMA node {numa}'s CPUs is allowed on this host", hint)

    @staticmethod
    def _node_of(cpus: Cpus, masks: dict[int, Cpus]) -> int | None:
        held = {numa: len(set(cpus).intersection(mask)) for numa, mask in masks.items()}
        return max(held, key=held.__getitem__) if any(held.values()) else None

    def _spread(self, ranks: Sequence[LocalRank]) -> None:
        """Ranks that nothing ties to a node go where cores are least crowded, neighbours together."""
        free = [each for each in ranks if each.numa is None and not isinstance(each.pin.cpus, tuple)]
        free = [each for each in free if self._state or not each.gpu]
        cores = {numa: len(self._cores(cpus)) for numa, cpus in self._usable.items() if cpus}
        load, chosen = Counter(each.numa for each in ranks), []
        for _ in free if cores else ():
            chosen.append(min(cores, key=lambda numa: (load[numa] + 1) / cores[numa]))
            load[chosen[-1]] += 1
        for rank, numa in zip(free, sorted(chosen), strict=False):
            rank.cpu_node, rank.numa = numa, numa if numa >= 0 else None
            rank.reasons.append(f"spread over {plural(len(cores), 'NUMA node')}")

    def _nearest(self, numa: int, candidates: Sequence[int]) -> int:
        nodes = self._state.nodes if self._state else ()
        distances = dict(next((node.distances for node in nodes if node.id == numa), ()))
        return min(candidates, key=lambda each: (each != numa, distances.get(each, 255), abs(each - numa)))

    def _cores(self, cpus: Cpus) -> list[Cpus]:
        if not self._state:
            # A file has no SMT map. Linux numbers the second threads after all the first ones,
            # which shows as two runs of equal length.
            half = len(cpus) // 2
            runs = sum(1 for cpu, after in pairwise(cpus) if after != cpu + 1) + 1
            if runs == 2 and len(cpus) > 2 and len(cpus) % 2 == 0 and cpus[half] != cpus[half - 1] + 1:
                return list(zip(cpus[:half], cpus[half:], strict=True))
        grouped = defaultdict(list)
        for cpu in cpus:
            grouped[self._core_of.get(cpu, cpu)].append(cpu)
        return [tuple(core) for core in grouped.values()]

    def _mode(self, rank: LocalRank) -> str | Cpus:
        return self._policy.cpus if rank.pin.cpus is None else rank.pin.cpus

    def _give_cpus(self, ranks: Sequence[LocalRank]) -> None:
        sharing: dict[int, list[LocalRank]] = defaultdict(list)
        pinned: set[int] = set()
        for rank in ranks:
            mode = self._mode(rank)
            if isinstance(mode, tuple):
                self._give_pinned(rank, mode)
                pinned.update(mode)
            elif mode != "none" and (numa := self._cpu_node(rank)) is not None:
                if mode == "share":
                    sharing[numa].append(rank)
                else:
                    rank.cpus = self._usable[numa]
                    rank.reasons.append("all of the node's CPUs")
        for pool, members in self._pools(sharing):
            rest = tuple(cpu for cpu in pool if cpu not in pinned)
            if not rest:
                self.warnings.append(
                    f"rules take all of CPUs {format_cpulist(pool)}, so other ranks share them"
                )
            self._divide(rest or pool, members)

    def _give_pinned(self, rank: LocalRank, cpus: Cpus) -> None:
        if self._state and (outside := set(cpus) - set(self._state.allowed_cpus)):
            hint = f"the allowed CPUs are {format_cpulist(self._state.allowed_cpus)}"
            raise rank.error(f"CPUs {format_cpulist(outside)} are not allowed on this host", hint)
        mask = self._masks.get(rank.numa) if rank.numa is not None else None
        if mask and (outside := set(cpus) - set(mask)):
            self.warnings.append(
                f"a rule gives local rank {rank.local} CPUs {format_cpulist(outside)}, "
                f"outside its NUMA node {rank.numa}"
            )
        rank.cpus = tuple(sorted(set(cpus)))
        rank.reasons.append("CPUs by rule")

    def _cpu_node(self, rank: LocalRank) -> int | None:
        if rank.cpu_node is not None or rank.numa is None:
            return rank.cpu_node
        if self._usable.get(rank.numa):
            return rank.numa
        if not self._state:
            if self._machine.known:
                self.warnings.append(f"the topology file gives no CPUs for NUMA node {rank.numa}")
            return None
        nearest = self._nearest(rank.numa, [numa for numa, cpus in self._usable.items() if cpus])
        self.warnings.append(f"NUMA node {rank.numa} has no allowed CPU, so its ranks run on node {nearest}")
        rank.reasons.append(f"CPUs of node {nearest}, the nearest with any allowed")
        return nearest

    def _pools(self, sharing: dict[int, list[LocalRank]]) -> list[tuple[Cpus, list[LocalRank]]]:
        """Nodes whose masks overlap, as in a faulty file, divide their CPUs together."""
        pools: list[tuple[set[int], list[LocalRank]]] = []
        for numa, members in sharing.items():
            cpus = set(self._usable[numa])
            for other in [pool for pool in pools if pool[0] & cpus]:
                self.warnings.append("NUMA nodes in the topology file share CPUs; see `clusterctl topo lint`")
                pools.remove(other)
                cpus, members = cpus | other[0], other[1] + members
            pools.append((cpus, members))
        return [(tuple(sorted(cpus)), members) for cpus, members in pools]

    def _divide(self, pool: Cpus, ranks: list[LocalRank]) -> None:
        units, noun = self._cores(pool), "core"
        if len(units) < len(ranks):
            self.warnings.append(
                f"{len(ranks)} ranks share {plural(len(units), 'core')} (CPUs {format_cpulist(pool)})"
            )
            units, noun = [(cpu,) for core in units for cpu in core], "CPU"
        for index, rank in enumerate(ranks):
            first, end = (len(units) * each // len(ranks) for each in (index, index + 1))
            mine = units[first : max(end, first + 1)]
            rank.cpus = tuple(sorted(cpu for unit in mine for cpu in unit))
            shared = ", shared" if len(units) < len(ranks) else ""
            rank.reasons.append(f"{len(mine)} of {plural(len(units), noun)}{shared}")

    def _give_memory(self, rank: LocalRank) -> None:
        policy = rank.pin.memory or self._policy.memory
        if policy == "none":
            return
        if rank.numa is None or (self._state and not self._state.memory_nodes):
            if policy == "bind" and self._state:
                raise rank.error("memory cannot be bound: this host allows no NUMA memory policy")
            if policy == "bind" and self._machine.known:
                self.warnings.append("memory cannot be bound where the NUMA node is unknown")
            return
        rank.memory, rank.memory_node = policy, rank.numa
        if self._state and rank.numa not in self._state.memory_nodes:
            rank.memory_node = self._nearest(rank.numa, self._state.memory_nodes)
            rank.reasons.append(f"memory of node {rank.memory_node}, the nearest with any")
            if policy == "bind":
                self.warnings.append(
                    f"NUMA node {rank.numa} has no memory to bind to; its ranks use node {rank.memory_node}"
                )
