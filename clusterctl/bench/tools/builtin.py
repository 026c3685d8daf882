"""The built-in tools, whose workers are in clusterctl/node. None needs a compiler on the hosts."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from clusterctl.bench.formulas import COLLECTIVES
from clusterctl.bench.tools.base import Probe, Request, Tool, common_flags, option
from clusterctl.model.launch import Launch, Outcome, Rank
from clusterctl.node.rendezvous import HOSTS_VARIABLE, TIMEOUT_S
from clusterctl.node.sweep import DTYPES

_DTYPES = {name: name for name in DTYPES}
_BACKENDS = {"cuda": "nccl", "rocm": "nccl", "npu": "hccl", "cpu": "gloo"}
_LIBRARIES = {"cuda": "libnccl.so.2", "rocm": "librccl.so.1", "npu": "libhccl.so"}
# What node/rendezvous.py prints when it gives up on another rank, or on all of them.
_GAVE_UP = re.compile(r"(?m)^rank \d+ on \S+: ((?:no progress for \d+ s: )?(?:rank (\d+) |every rank ).*)")
# Importing torch takes seconds, so its files are asked which devices it was built for.
_TORCH_DEVICES = """
import importlib.util, os
torch = importlib.util.find_spec("torch")
if torch and torch.origin:
    has = lambda name: os.path.exists(os.path.join(os.path.dirname(torch.origin), "lib", name))
    print("cpu", "cuda" * has("libtorch_cuda.so"), "rocm" * has("libtorch_hip.so"))
    print("npu" * bool(importlib.util.find_spec("torch_npu")))
"""


def sweep_flags(request: Request) -> list[str]:
    return [request.collective, *common_flags(request, _DTYPES)]


def deadline_flags(request: Request) -> list[str]:
    """A worker knows which rank is stuck, so it must give up before the step's timeout ends it."""
    wait_s = 0.6 * (request.timeout_s or 2 * TIMEOUT_S)
    return ["-T", f"{wait_s:.3g}"] if wait_s < TIMEOUT_S else []


def rank_hosts(rank: Rank, launch: Launch) -> Mapping[str, str]:
    """Rank 0 names the host of a rank that does not arrive."""
    return {} if rank.rank else {HOSTS_VARIABLE: json.dumps(Counter(each.host for each in launch.ranks))}


def blame_stuck_rank(outcome: Outcome) -> Outcome:
    """The rank that gives up waiting exits first, but the fault is that of the rank that it names."""
    if not outcome.cause or not (said := _GAVE_UP.search(outcome.cause.stderr_tail)):
        return outcome
    exits = [each if each.ok else replace(each, stopped=True) for each in outcome.exits]
    if said[2] is None or int(said[2]) >= len(exits):
        return replace(outcome, exits=tuple(exits), cause=None, error=said[1])
    cause = exits[int(said[2])] = replace(exits[int(said[2])], stopped=False, error=said[1])
    return replace(outcome, exits=tuple(exits), cause=cause)


def _torch_flags(request: Request) -> list[str]:
    backend = [] if option(request.args, None, "--backend") else ["--backend", _BACKENDS[request.device]]
    return [*sweep_flags(request), *backend]


def _library_flags(device: str, library: str | None) -> list[str]:
    return ["--device", device, *([f"--library={library}"] if library else [])]


def _nccl_flags(request: Request) -> list[str]:
    return [*sweep_flags(request), *_library_flags(request.device, request.library), *deadline_flags(request)]


def _library_probe(worker: str, device: str, library: str | None) -> Probe:
    args = worker, "all_reduce", "--find", *_library_flags(device, library)
    return Probe(args, "loaded", f"usable {_LIBRARIES[device]}")


MPI = Tool(
    "mpi",
    "mpi",
    dict.fromkeys(COLLECTIVES, ""),
    {name: name for name in DTYPES if not name.endswith("float16")},
    sweep_flags,
    ("-b", "-e", "-f", "-i"),
    device="cpu",
    worker="mpi_bench.py",
)
TORCH = replace(
    MPI,
    name="torch",
    launcher="env",
    dtypes=_DTYPES,
    flags=_torch_flags,
    device=None,
    worker="torch_bench.py",
    probe=lambda worker, device, library: Probe(("-c", _TORCH_DEVICES), device, f"torch for {device}"),
)
NCCL = replace(
    TORCH,
    name="nccl",
    flags=_nccl_flags,
    worker="nccl_bench.py",
    probe=_library_probe,
    environment=rank_hosts,
)
HCCL = replace(NCCL, name="hccl", device="npu")
