"""Ascend's hccl_test."""

from dataclasses import replace

from clusterctl.bench.formulas import COLLECTIVES, SPLIT, Sweep
from clusterctl.bench.tools.base import Request, Tool, common_flags

_DTYPES = {"float16": "fp16", "bfloat16": "bfp16", "float32": "fp32", "float64": "fp64"} | {
    name: name for name in ("int8", "uint8", "int32", "int64")
}
_LARGE_BYTES, _LARGE_SHARE_BYTES = 16 << 20, 512


def _sweep(request: Request) -> Sweep:
    """Where each rank has a share, hccl_test rounds the first and last sizes down and the step up
    (check_data_count in hccl_test_common.cc). Sizes that it leaves alone run alike in every release."""
    asked, ranks = request.sweep, request.ranks
    if request.collective not in SPLIT:
        return asked

    def unit(size: int) -> int:
        return ranks * _LARGE_SHARE_BYTES if size > _LARGE_BYTES else ranks

    first = max(ranks, asked.first_bytes - asked.first_bytes % unit(asked.first_bytes))
    step = asked.step_bytes + -asked.step_bytes % ranks
    *_, last = Sweep(first, max(first, asked.last_bytes), asked.factor, step)
    return Sweep(first, last + -last % unit(last), asked.factor, step)


def _flags(request: Request) -> list[str]:
    flags = common_flags(replace(request, sweep=_sweep(request)), _DTYPES, _size)
    return [
        *flags,
        "-p",
        str(1 if request.hidden_gpus else request.local_ranks),
        "-c",
        str(int(request.check)),
    ]


def _size(size_bytes: int) -> str:
    """It takes whole numbers only."""
    for suffix, shift in (("G", 30), ("M", 20), ("K", 10)):
        if size_bytes % (1 << shift) == 0:
            return f"{size_bytes >> shift}{suffix}"
    return str(size_bytes)


TOOL = Tool(
    "hccl_test",
    "mpi",
    {name: f"{name}_test" for name in COLLECTIVES if name not in ("gather", "sendrecv")},
    _DTYPES,
    _flags,
    ("-b", "--minbytes", "-e", "--maxbytes", "-f", "--stepfactor", "-i", "--stepbytes"),
    device="npu",
    sweep=_sweep,
    folders=(
        "/usr/local/Ascend/ascend-toolkit/latest/tools/hccl_test/bin",
        "/usr/local/Ascend/cann/tools/hccl_test/bin",
    ),
)
