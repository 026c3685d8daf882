"""The OSU micro-benchmarks' blocking collectives."""

from dataclasses import replace

from clusterctl.bench.formulas import OSU_PER_RANK, Sweep
from clusterctl.bench.tools.base import Request, Tool
from clusterctl.model.launch import Launch

_DTYPES = {"float32": "mpi_float", "int32": "mpi_int", "int8": "mpi_char"}
_DEFAULT_MEMORY_BYTES = 512 << 20  # up to 7.4, OSU cuts the sweep there unless -M allows more


def _shares(request: Request) -> int:
    return request.ranks if request.collective in OSU_PER_RANK else 1


def _sweep(request: Request) -> Sweep:
    asked, shares = request.sweep, _shares(request)
    if asked.count > 1 and (asked.step_bytes or asked.factor != 2):
        raise ValueError("osu can only double the size; leave out `step` and `factor`")
    if request.warmup == 0:
        raise ValueError("osu refuses a warm-up of 0; use 1 or more")
    if asked.first_bytes < 4 * shares:
        raise ValueError(f"with {request.ranks} ranks, osu needs sizes from {4 * shares} bytes")
    first = asked.first_bytes // shares // 4 * 4 * shares
    return Sweep(first, first << asked.count - 1)


def _flags(request: Request) -> list[str]:
    sweep, shares = _sweep(request), _shares(request)
    flags = ["-m", f"{sweep.first_bytes // shares}:{sweep.last_bytes // shares}"]
    if sweep.last_bytes > _DEFAULT_MEMORY_BYTES:
        flags += ["-M", str(sweep.last_bytes)]
    for flag, value in (
        ("-i", request.iters),
        ("-x", request.warmup),
        ("-T", _DTYPES.get(request.dtype or "")),
    ):
        if value is not None:
            flags += [flag, str(value)]
    return [*flags, "-c"] if request.check else flags


def without_memory_limit(launch: Launch, failure: str) -> Launch | None:
    """OSU 7.5 has no memory limit, and refuses -M. Only a run tells which OSU a host has."""
    argv = launch.ranks[0].argv
    if "Invalid option [-M]" not in failure or "-M" not in argv:
        return None
    at = argv.index("-M")
    ranks = (replace(rank, argv=rank.argv[:at] + rank.argv[at + 2 :]) for rank in launch.ranks)
    return replace(launch, ranks=tuple(ranks))


TOOL = Tool(
    "osu",
    "mpi",
    {
        name: "osu_" + name.replace("all_", "all")
        for name in ("all_reduce", "reduce", "reduce_scatter", *OSU_PER_RANK)
    }
    | {"broadcast": "osu_bcast"},
    _DTYPES,
    _flags,
    ("-m", "--message-size"),
    folders=tuple(
        f"{prefix}/libexec/osu-micro-benchmarks/mpi/collective" for prefix in ("/usr/local", "/usr")
    ),
    sweep=_sweep,
)
