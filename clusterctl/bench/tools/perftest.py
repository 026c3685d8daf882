"""perftest measures RDMA between two NICs with no collective library, and so tells the network from NCCL."""

from dataclasses import replace

from clusterctl.bench.formulas import Sweep
from clusterctl.bench.tools.base import Request, Tool
from clusterctl.bench.tools.builtin import deadline_flags, rank_hosts, sweep_flags
from clusterctl.model.launch import Launch, Rank
from clusterctl.model.units import plural
from clusterctl.topology import hca

_LEAST_ITERS = 5


def _sweep(request: Request) -> Sweep:
    if request.hosts > 1 and request.hosts % 2:
        raise ValueError(
            f"perftest pairs the hosts, and this step has {request.hosts}; leave one out, or use `diagnose`"
        )
    if request.ranks % 2:
        raise ValueError(
            f"perftest runs in pairs, and this step has {plural(request.ranks, 'rank')}; set ranks.per_host"
        )
    if request.iters is not None and request.iters < _LEAST_ITERS:
        raise ValueError(f"perftest refuses fewer than {_LEAST_ITERS} iterations; raise `iters`")
    return request.sweep


def _flags(request: Request) -> list[str]:
    device = request.device if request.device in ("cuda", "rocm") else "cpu"
    own = ["--device", device, *["--hidden-gpus"] * request.hidden_gpus, *deadline_flags(request)]
    return [
        *sweep_flags(replace(request, warmup=None)),
        *own,
        "--",
        *["--perform_warm_up"] * bool(request.warmup),
    ]


def _environment(rank: Rank, launch: Launch) -> dict[str, str]:
    """The one NIC that NCCL_IB_HCA names, or else the nearest. Ranks with the same NICs take them in turn."""
    nics = [name for nic in rank.binding.nics for name in nic.split("+")]
    value = rank.env.get("NCCL_IB_HCA")
    if isinstance(value, str) and len((named := hca.parse(value)).entries) == 1 and not named.exclude:
        [entry] = named.entries
        nics = [each for each in nics if each.startswith(entry.name) and not named.exact] or [entry.name]
        nics = [f"{each}:{entry.port}" if entry.port else each for each in nics]
    before = launch.ranks[rank.rank - rank.local_rank : rank.rank]
    turn = sum(each.binding.nics == rank.binding.nics for each in before)
    return {**rank_hosts(rank, launch), **({"CLUSTERCTL_NIC": nics[turn % len(nics)]} if nics else {})}


TOOL = Tool(
    "perftest",
    "env",
    {"sendrecv": "ib_write_bw"},
    {"uint8": "uint8"},
    _flags,
    ("-s", "--size", "-a", "--all"),
    worker="perftest_bench.py",
    folders=("/opt/perftest/bin", "/usr/local/bin"),
    sweep=_sweep,
    default_bytes=lambda path: 8 if path.endswith("_lat") else 8 << 20,
    environment=_environment,
)
