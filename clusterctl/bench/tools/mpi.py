"""The built-in MPI benchmark, in host memory. It needs nothing but clusterctl on the hosts."""

from clusterctl.bench.formulas import COLLECTIVES
from clusterctl.bench.tools.base import Request, Tool, common_flags

_DTYPES = {name: name for name in ("float32", "float64", "int8", "uint8", "int32", "int64")}


def _flags(request: Request) -> list[str]:
    return [request.collective, *common_flags(request, _DTYPES)]


TOOL = Tool(
    "mpi",
    "mpi",
    dict.fromkeys(COLLECTIVES, "mpi_bench.py"),
    _DTYPES,
    _flags,
    ("-b", "-e", "-f", "-i"),
    device="cpu",
    builtin=True,
)
