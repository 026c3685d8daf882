"""The built-in torch.distributed benchmark. It needs no MPI and no compiler."""

from clusterctl.bench.formulas import COLLECTIVES
from clusterctl.bench.tools import mpi
from clusterctl.bench.tools.base import Request, Tool, common_flags, option

BACKENDS = {"cuda": "nccl", "rocm": "nccl", "npu": "hccl", "cpu": "gloo"}

_DTYPES = {**mpi.TOOL.dtypes, "float16": "float16", "bfloat16": "bfloat16"}


def _flags(request: Request) -> list[str]:
    backend = [] if option(request.args, None, "--backend") else ["--backend", BACKENDS[request.device]]
    return [request.collective, *common_flags(request, _DTYPES), *backend]


TOOL = Tool(
    "torch",
    "env",
    dict.fromkeys(COLLECTIVES, "torch_bench.py"),
    _DTYPES,
    _flags,
    mpi.TOOL.sweep_flags,
    builtin=True,
)
