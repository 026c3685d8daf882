"""`bench`: one declaration, lowered to a benchmark tool's flags, launcher and environment."""

import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from clusterctl.bench.action import BenchAction
from clusterctl.bench.choice import Choice, Chooser, collective_at, program_path
from clusterctl.bench.expect import Bound, Share
from clusterctl.bench.formulas import SHARE_ALIGN_BYTES, SPLIT, Sweep
from clusterctl.bench.logs.verdict import Planned
from clusterctl.bench.lookup import Installed
from clusterctl.bench.spec import BenchSpec, Program, Sizes
from clusterctl.bench.tools.base import Request, Tool, option
from clusterctl.model.errors import suggest
from clusterctl.model.launch import EnvValue, Launch, Rank
from clusterctl.model.units import format_size
from clusterctl.plan.verb import BoundRank, Command, Scope, Verb
from clusterctl.playbook.nodes import Node
from clusterctl.topology import ceiling

DEFAULT_TIMEOUT_S = 3600  # a hung collective never ends by itself
HOST_LAST_BYTES, DEVICE_LAST_BYTES = 16 << 20, 1 << 30
MAX_SIZES = 10_000
RING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


def lower(node: Node, scope: Scope) -> BenchAction:
    spec = scope.read(node.without(*Program.model_fields), BenchSpec)
    programs = _programs(node, scope, spec)
    firsts = {rank.host: (rank, programs[rank.rank]) for rank in scope.first_ranks(ranked=True)}
    choice = Chooser(node, scope, spec, firsts).choose()
    tool = choice.tool
    _check_keys(node, spec, tool, programs)

    ranks = sum(tool.ranks_per_process(each.args) for each in programs.values())
    sweep = _sweep(node, spec, choice.device, ranks)
    request = Request(
        spec.collective, sweep, ranks, 0, choice.device, spec.dtype, spec.iters, spec.warmup, spec.check
    )
    try:
        sweep = tool.sweep(request)
    except ValueError as error:
        raise node.error(*str(error).split("; ", 1)) from None

    @cache
    def arguments(local_ranks: int, args: tuple[str, ...]) -> tuple[str, ...]:
        return *tool.flags(replace(request, local_ranks=local_ranks, args=args)), *args

    def command(bound: BoundRank) -> Command:
        program = programs[bound.rank]
        start = _start(choice, spec.collective, bound, program)
        return Command(start + arguments(bound.local_size, program.args), _environment(choice, bound))

    launch = scope.launch(command, ranked=True, launcher=tool.launcher)
    if tool.name == "nccl-tests":
        launch = replace(launch, ranks=tuple(map(_with_own_gpu, launch.ranks)))
    if tool.name == "hccl_test" and len(set(Counter(rank.host for rank in launch.ranks).values())) > 1:
        raise node.error("hccl_test needs the same number of ranks on every host", "set ranks: {per_host: N}")
    if ranks != len(launch.ranks) and any(rank.binding.gpu for rank in launch.ranks):
        scope.warn(
            "each process drives several GPUs, and is bound to the CPUs and NICs of one; set bind: none"
        )
    bounds = spec.expect.bounds() if spec.expect else ()
    busbw, limit = _ceiling(scope, launch, request)
    _warn_of_sure_misses(scope, bounds, sweep, None if busbw else limit)
    return BenchAction(
        launch=replace(launch, timeout_s=launch.timeout_s or DEFAULT_TIMEOUT_S),
        choice=choice,
        planned=Planned(spec.collective, ranks, sweep, len(launch.hosts)),
        collective=spec.collective,
        sizes=sweep,
        repeat=spec.repeat,
        bounds=bounds,
        step=scope.name,
        matrix=scope.matrix,
        baseline=spec.expect.baseline if spec.expect else "default",
        ceiling=busbw,
        ceiling_limit=limit,
    )


def _programs(node: Node, scope: Scope, spec: BenchSpec) -> dict[int, Program]:
    """By rank. A `bench` that is one template has no keys of its own to render for each."""
    bound_ranks = scope.bound_ranks(ranked=True)
    own = node.without(*(node.entries.keys() - Program.model_fields.keys()))
    if node.entries and own.uses & {"host", "rank"}:
        return {bound.rank: scope.read(own, Program, bound) for bound in bound_ranks}
    shared = scope.read(own, Program) if node.entries else spec
    return {bound.rank: shared for bound in bound_ranks}


def _check_keys(node: Node, spec: BenchSpec, tool: Tool, programs: Mapping[int, Program]) -> None:
    if spec.dtype and spec.dtype not in tool.dtypes:
        raise (node.get("dtype") or node).error(
            f"the {tool.name} tool has no {spec.dtype}", suggest("", tool.dtypes)
        )
    if tool.builtin and not spec.check:
        raise (node.get("check") or node).error(
            f"the {tool.name} tool always checks its data", "it does so outside the timed calls"
        )
    for program in {id(each): each for each in programs.values()}.values():
        if tool.builtin and program.path:
            raise (node.get("path") or node).error(
                f"the {tool.name} tool is built in, and has no `path`", "`python` names its interpreter"
            )
        if (named := collective_at(program.path)) not in (None, spec.collective):
            raise (node.get("path") or node).error(
                f"this program measures {named}, and the collective is {spec.collective}",
                f"write collective: {named}, or give the program's folder",
            )
        if program.python and not tool.builtin:
            raise (node.get("python") or node).error(
                f"{tool.name} does not run under `python`", "remove it, or use tool: torch"
            )
        for flag in tool.sweep_flags:
            if option(program.args, flag if len(flag) == 2 else None, flag) is not None:
                raise (node.get("args") or node).error(
                    f"`args` cannot hold {flag}: the result is judged against `sizes`",
                    "write sizes: {from: 8, to: 1G}, with `factor` or `step`",
                )


def _sweep(node: Node, spec: BenchSpec, device: str, ranks: int) -> Sweep:
    sizes = spec.sizes or Sizes.model_validate({})
    least = 1 << (SHARE_ALIGN_BYTES * ranks - 1).bit_length() if spec.collective in SPLIT else 8
    last = sizes.to or max(sizes.first or least, HOST_LAST_BYTES if device == "cpu" else DEVICE_LAST_BYTES)
    sweep = Sweep(sizes.first or min(least, last), last, sizes.factor or 2, sizes.step or 0)
    if sweep.count > MAX_SIZES:
        raise (node.get("sizes") or node).error(
            f"this sweep has {sweep.count} sizes, over the limit of {MAX_SIZES}", "use a larger `step`"
        )
    return sweep


def _start(choice: Choice, collective: str, bound: BoundRank, program: Program) -> tuple[str, ...]:
    tool, host = choice.tool, bound.host
    found = choice.installed.get(host.name, Installed())
    if tool.builtin:
        python = program.python or found.python or (host.python if tool.name == "mpi" else "python3")
        return python, posixpath.join(host.node_dir, tool.programs[collective])
    if program.path and program.path == found.program:
        return (program.path,)
    return (
        program_path(tool, collective, program.path)
        if program.path
        else found.program or tool.programs[collective],
    )


def _environment(choice: Choice, bound: BoundRank) -> dict[str, EnvValue]:
    spans_hosts = bound.world_size > bound.local_size
    if spans_hosts and choice.device in ("cuda", "rocm") and "NCCL_DEBUG" not in bound.host.site_env:
        return {"NCCL_DEBUG": "INFO"}  # only its start-up lines show a fallback to TCP, or GPUDirect off
    return {}


def _with_own_gpu(rank: Rank) -> Rank:
    """nccl-tests asks for the device of its local rank, which a rank that is shown one GPU does not have."""
    visible = rank.env.get("CUDA_VISIBLE_DEVICES")
    if rank.local_rank and isinstance(visible, str) and visible and "," not in visible:
        return replace(rank, env={"NCCL_TESTS_DEVICE": "0", **rank.env})
    return rank


def _ceiling(scope: Scope, launch: Launch, request: Request) -> tuple[float | None, str]:
    """The lowest of the hosts' ceilings, and what sets it; or None, and why there is none."""
    if request.device not in ("cuda", "rocm"):
        return None, "the topology gives a ceiling only for NVIDIA and ROCm GPUs"
    if request.collective not in RING_COLLECTIVES:
        return None, f"the ceiling is that of a ring, and {request.collective} does not use one"
    if request.ranks != len(launch.ranks) or not all(rank.binding.gpu for rank in launch.ranks):
        return None, "a ceiling needs every rank bound to one GPU"
    gpus: dict[str, list[str]] = {}
    for rank in launch.ranks:
        gpus.setdefault(rank.host, []).append(rank.binding.gpu or "")
    machines = {host.name: scope.machine(host) for host in scope.hosts}
    kinds = {(machines[name].bind_key, tuple(used)): machines[name] for name, used in gpus.items()}
    ceilings = [ceiling(machine, used, len(gpus)) for (_, used), machine in kinds.items()]
    lowest = min(ceilings, key=lambda each: each.busbw or 0)
    return lowest.busbw, lowest.limit


def _warn_of_sure_misses(
    scope: Scope, bounds: tuple[Bound, ...], sweep: Sweep, no_ceiling: str | None
) -> None:
    for bound in bounds:
        if bound.at_bytes is not None and bound.at_bytes not in sweep:
            scope.warn(
                f"`expect` looks at {format_size(bound.at_bytes)}, which is not in the sweep ({sweep})"
            )
        if scope.fleet and no_ceiling and isinstance(bound.limit, Share) and bound.limit.of == "ceiling":
            scope.warn(f"`expect` will fail for want of a ceiling: {no_ceiling}")


VERB = Verb(BenchSpec, lower, "A collective benchmark, with a verdict on whether its figures hold.")
