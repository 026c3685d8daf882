"""NVIDIA's nccl-tests, and rccl-tests for AMD and Hygon, which has the same flags."""

import math
from collections.abc import Sequence
from dataclasses import replace

from clusterctl.bench.formulas import COLLECTIVES
from clusterctl.bench.tools.base import Request, Tool, common_flags, option
from clusterctl.model.launch import Launch, Rank
from clusterctl.model.units import format_size

_DTYPES = {"float16": "half", "float32": "float", "float64": "double"} | {
    name: name for name in ("bfloat16", "int8", "uint8", "int32", "int64")
}


def _flags(request: Request) -> list[str]:
    flags = common_flags(request, _DTYPES, format_size)
    if option(request.args, "-g", "--ngpus") is None:
        flags += ["-g", "1"]
    return flags if request.check else [*flags, "-c", "0"]


def _ranks_per_process(args: Sequence[str]) -> int:
    counts = (option(args, "-g", "--ngpus") or "", option(args, "-t", "--nthreads") or "")
    return math.prod(int(count) for count in counts if count.isdecimal() and len(count) < 6)


def _own_gpu(rank: Rank, _: Launch) -> dict[str, str]:
    """nccl-tests asks for the device of its local rank, which a rank that is shown one GPU does not have."""
    visible = rank.env.get("CUDA_VISIBLE_DEVICES")
    alone = isinstance(visible, str) and visible and "," not in visible
    return {"NCCL_TESTS_DEVICE": "0"} if rank.local_rank and alone else {}


NCCL_TESTS = Tool(
    "nccl-tests",
    "mpi",
    {name: f"{name}_perf" for name in COLLECTIVES},
    _DTYPES,
    _flags,
    ("-b", "--minbytes", "-e", "--maxbytes", "-f", "--stepfactor", "-i", "--stepbytes"),
    device="cuda",
    folders=("/opt/nccl-tests/build", "/opt/nccl_tests/build", "/usr/local/nccl-tests/build"),
    ranks_per_process=_ranks_per_process,
    environment=_own_gpu,
)
RCCL_TESTS = replace(
    NCCL_TESTS,
    name="rccl-tests",
    device="rocm",
    folders=("/opt/rccl-tests/build", "/opt/rocm/bin", "/opt/dtk/bin", "/usr/local/rccl-tests/build"),
)
