"""Each rank's GPU, CPUs, memory, NICs and environment. Applying them is `clusterctl.node`'s job."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import cycle

from clusterctl.model.binding import Binding, BindPolicy, HostBinding, Pin
from clusterctl.model.errors import InputError, suggest
from clusterctl.model.hosts import natural_order
from clusterctl.model.units import plural
from clusterctl.topology import hca
from clusterctl.topology.accelerators import VISIBLE_VARIABLES
from clusterctl.topology.element import normal_busid
from clusterctl.topology.machine import MAX_RANKS, Gpu, Machine, Nic
from clusterctl.topology.paths import Paths
from clusterctl.topology.placement import LocalRank, Placer

_AUTOMATIC = BindPolicy()


def bind(
    machine: Machine, count: int, policy: BindPolicy = _AUTOMATIC, pins: Sequence[Pin] | None = None
) -> HostBinding:
    """The bindings of `count` ranks on one host. `pins`, by local rank, fix what explicit rules say."""
    if not 1 <= count <= MAX_RANKS:
        raise InputError(f"cannot bind {count} ranks on a host; the limit is 1 to {MAX_RANKS}")
    given = list(pins or ())[:count]
    ranks = [LocalRank(local, pin, None) for local, pin in enumerate(given + [Pin()] * (count - len(given)))]
    warnings = list(machine.state.warnings if machine.state else ())
    _give_gpus(machine, ranks, warnings)
    placer = Placer(machine, policy)
    placer.place(ranks)
    warnings += placer.warnings
    nics = _nearest_nics(machine, ranks, policy, warnings)
    shared = None if policy.nics == () else _hca_list(machine, nics, warnings)
    visible = _visible(machine, ranks, policy, warnings)
    bindings = []
    for rank, near, env in zip(ranks, nics, visible, strict=True):
        names = tuple(dict.fromkeys(name for nic in near for name in nic.devices))
        if rank.pin.hca is not None:
            names = _pinned_nics(machine, rank.pin.hca, names, warnings)
        chosen = shared if rank.pin.hca is None else rank.pin.hca
        env |= {} if chosen is None else {"NCCL_IB_HCA": chosen}
        busid = (
            rank.gpu.busid
            if rank.gpu
            else normal_busid(rank.pin.gpu)
            if isinstance(rank.pin.gpu, str)
            else None
        )
        reason = "; ".join(rank.reasons) or ("" if machine.known else "chosen on the host")
        bindings.append(
            Binding(busid, rank.numa, rank.cpus, rank.memory, rank.memory_node, names, env, reason)
        )
    return HostBinding(tuple(bindings), tuple(dict.fromkeys(warnings)))


def _give_gpus(machine: Machine, ranks: list[LocalRank], warnings: list[str]) -> None:
    if not machine.known:
        return
    for rank in ranks:
        if rank.pin.gpu is not None:
            rank.gpu = _pinned_gpu(machine, rank, rank.pin.gpu)
            rank.reasons.append(f"GPU {rank.gpu.dev} by rule")
    taken = {rank.gpu for rank in ranks}
    spare = [gpu for gpu in machine.gpus if gpu not in taken]
    turns = cycle(machine.gpus)
    for rank in ranks if machine.gpus else ():
        rank.gpu = rank.gpu or (spare.pop(0) if spare else next(turns))
    used = len({rank.gpu for rank in ranks})
    if machine.gpus and used < len(ranks):
        warnings.append(
            f"{len(ranks)} ranks share {plural(used, 'GPU')}; NCCL refuses that within one communicator"
        )


def _pinned_gpu(machine: Machine, rank: LocalRank, wanted: int | str) -> Gpu:
    text = normal_busid(str(wanted))
    for gpu in machine.gpus:
        if text in (gpu.busid, str(gpu.dev)):
            return gpu
    if any(text in (gpu.busid, str(gpu.dev)) for gpu in machine.all_gpus):
        raise rank.error(f"GPU {wanted} is outside this job's allocation")
    known = [gpu.busid if ":" in text else str(gpu.dev) for gpu in machine.gpus]
    raise rank.error(f"there is no GPU {wanted}", suggest("", known))


def _visible(
    machine: Machine, ranks: list[LocalRank], policy: BindPolicy, warnings: list[str]
) -> list[dict[str, str]]:
    if machine.accelerator is None or not machine.gpus:
        return [{} for _ in ranks]
    names = dict(machine.state.allocation) if machine.state else {}
    usable = {gpu.busid: names.get(gpu.busid, str(gpu.dev)) for gpu in machine.gpus}
    if len({name for name in usable.values() if not name.startswith("-")}) < len(usable):
        warnings.append("the topology file's GPU numbers repeat or are negative, so bus-id order is assumed")
        usable = {busid: str(number) for number, busid in enumerate(sorted(usable))}
    own = [usable[rank.gpu.busid] for rank in ranks if rank.gpu]
    order = list(dict.fromkeys(own))
    rest = [name for name in usable.values() if name not in order]  # a rank may drive more than its own
    if machine.accelerator == "ascend":  # CANN refuses a list that does not ascend
        order.sort(key=natural_order)
        rest = sorted(
            (name for name in rest if natural_order(name) > natural_order(order[-1])), key=natural_order
        )
    if not policy.hide_gpus and any(order[local % len(order)] != name for local, name in enumerate(own)):
        warnings.append("with these rules a rank cannot select its GPU by local rank; set hide_gpus")
    variable = VISIBLE_VARIABLES[machine.accelerator]
    common = {} if machine.accelerator == "ascend" else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if policy.hide_gpus:  # nccl-tests would ask for the device of its local rank
        return [{**common, variable: name, "NCCL_TESTS_DEVICE": "0"} for name in own]
    order += rest
    as_it_is = order == list(usable.values()) == [str(number) for number in range(len(order))]
    as_it_is &= not (machine.state and machine.state.name_gpus)
    return [common | ({} if as_it_is else {variable: ",".join(order)}) for _ in own]


def _wanted(name: str, patterns: tuple[str, ...] | None) -> bool:
    if not patterns:
        return True
    include = [each for each in patterns if not each.startswith("^")] or ["*"]
    exclude = [each[1:] for each in patterns if each.startswith("^")]
    return any(fnmatchcase(name, each) for each in include) and not any(
        fnmatchcase(name, each) for each in exclude
    )


def _nearest_nics(
    machine: Machine, ranks: list[LocalRank], policy: BindPolicy, warnings: list[str]
) -> list[list[Nic]]:
    usable = [nic for nic in machine.nics if nic.active]
    kept = [nic for nic in usable if all(_wanted(name, policy.nics) for name in nic.devices)]
    if policy.nics and machine.known and not kept:
        hint = suggest("", [nic.name for nic in usable])
        raise InputError(f"nics: {', '.join(policy.nics)} leaves no active NIC", hint=hint)
    kept = _one_link_layer(machine, [nic for nic in kept if nic.verbs], warnings) or kept
    if not kept or not machine.gpus:
        return [
            sorted((nic for nic in kept if nic.numa == rank.numa), key=lambda nic: -nic.speed_mbps)
            for rank in ranks
        ]
    paths = Paths(machine, keep=set(kept).__contains__)
    nearest = {}
    for gpu in {rank.gpu.busid for rank in ranks if rank.gpu}:
        node = f"gpu/{gpu}"
        nearest[gpu] = list(dict.fromkeys(paths.local_nets(node) + paths.best(node, paths.nets)))
    for rank in ranks:
        if rank.gpu:
            net = nearest[rank.gpu.busid][0]
            rank.reasons.append(
                f"{paths.nic(net).name} is {paths.type_name(paths[f'gpu/{rank.gpu.busid}', net])} away"
            )
    return [[paths.nic(net) for net in nearest[rank.gpu.busid]] if rank.gpu else [] for rank in ranks]


def _one_link_layer(machine: Machine, nics: list[Nic], warnings: list[str]) -> list[Nic]:
    """NCCL fails on a mix of InfiniBand and RoCE, so keep the kind that has the most bandwidth."""
    layers = {port.name: port.link_layer for port in machine.state.ports} if machine.state else {}
    kinds: dict[str, list[Nic]] = {}
    for nic in nics:
        kinds.setdefault(layers.get(nic.devices[0], ""), []).append(nic)
    if len(kinds.keys() - {""}) < 2:
        return nics
    best = max(kinds, key=lambda kind: (sum(nic.speed_mbps for nic in kinds[kind]), kind == "InfiniBand"))
    others = ", ".join(nic.name for nic in nics if nic not in kinds[best])
    warnings.append(
        f"NCCL cannot mix InfiniBand and RoCE, so only the {best} ports are used, and not {others}. "
        "To choose others, set nics"
    )
    return kinds[best]


def _hca_list(machine: Machine, nics: list[list[Nic]], warnings: list[str]) -> str | None:
    """One exact list for the host: ranks exchange NICs by number, so their lists must agree."""
    names = {name for near in nics for nic in near if nic.verbs for name in nic.devices}
    if not names or not machine.gpus or machine.accelerator == "ascend":
        return None
    if any("_dma" in nic.name for near in nics for nic in near):
        warnings.append("the file has data-direct NICs (NAME_dma), whose path discovery does not model")
    if len(names) > hca.MAX_ENTRIES:
        warnings.append(
            f"NCCL_IB_HCA is left unset: it holds {hca.MAX_ENTRIES} names, and {len(names)} are local"
        )
        return None
    return "=" + ",".join(sorted(names, key=natural_order))


def _pinned_nics(
    machine: Machine, value: str, nearest: tuple[str, ...], warnings: list[str]
) -> tuple[str, ...]:
    warnings.append(
        "a rule sets NCCL_IB_HCA per rank; ranks exchange NICs by number, so lists that differ can break "
        "or slow NCCL's rings. Prefer one list for the host"
    )
    selection = hca.parse(value)
    verbs = hca.verbs_devices(machine)
    if not verbs:
        return () if selection.exclude else tuple(entry.name for entry in selection.entries)
    warnings.extend(message for _, message in hca.faults(value, verbs))
    chosen = selection.select(verbs)
    if nearest and chosen and not set(chosen) & set(nearest):
        warnings.append(f"a rule gives {value} to a rank whose nearest NICs are {', '.join(nearest)}")
    return tuple(sorted(chosen, key=lambda name: name not in nearest))
