"""`bench`: one declaration, lowered to a benchmark tool's flags, launcher and environment."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

from clusterctl.bench.action import BenchAction
from clusterctl.bench.choice import LIBRARY_TOOLS, Choice, Chooser, collective_at
from clusterctl.bench.expect import Bound, Share
from clusterctl.bench.formulas import SHARE_ALIGN_BYTES, SPLIT, Sweep
from clusterctl.bench.logs.verdict import Planned
from clusterctl.bench.spec import BenchSpec, Program, Sizes
from clusterctl.bench.tools.base import Request, option
from clusterctl.fabric.order import uplink_limit
from clusterctl.model.errors import suggest
from clusterctl.model.launch import Launch
from clusterctl.model.units import format_size
from clusterctl.plan.verb import BoundRank, Command, Scope, Verb
from clusterctl.playbook.nodes import Node
from clusterctl.topology import Machine, ceiling
from clusterctl.topology.limits import Ceiling

DEFAULT_TIMEOUT_S = 3600  # a hung collective never ends by itself
HOST_LAST_BYTES, DEVICE_LAST_BYTES = 16 << 20, 1 << 30
MAX_SIZES = 10_000
RING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


def lower(node: Node, scope: Scope) -> BenchAction:
    spec = scope.read(node.without(*Program.model_fields), BenchSpec)
    programs = _programs(node, scope, spec)
    firsts = {rank.host: (rank, programs[rank.rank]) for rank in scope.first_ranks(ranked=True)}
    choice = Chooser(node, scope, spec, firsts).choose()
    tool, collective = choice.tool, choice.collective
    _check_keys(node, spec, choice, programs)

    ranks = sum(tool.ranks_per_process(each.args) for each in programs.values())
    asked = _sweep(node, spec.sizes or Sizes.model_validate({}), choice, ranks)
    if tool.default_bytes and not spec.sizes:
        asked = Sweep(*[tool.default_bytes(programs[0].path or "")] * 2)
    keys = spec.model_dump(include={"dtype", "iters", "warmup", "check"})
    request = Request(collective, asked, ranks, 0, choice.device, **keys)
    request = replace(request, timeout_s=scope.timeout_s, hosts=len(scope.hosts))
    try:
        sweep = tool.sweep(request)
    except ValueError as error:
        raise node.error(*str(error).split("; ", 1)) from None
    launch = _launch(scope, choice, request, programs)
    if tool.name == "hccl_test" and len(set(Counter(rank.host for rank in launch.ranks).values())) > 1:
        raise node.error("hccl_test needs the same number of ranks on every host", "set ranks: {per_host: N}")
    if ranks != len(launch.ranks) and any(rank.binding.gpu for rank in launch.ranks):
        scope.warn(
            "each process drives several GPUs, and is bound to the CPUs and NICs of one; set bind: none"
        )
    limit, is_certain = _ceiling(scope, launch, request)
    saved = scope.baseline(spec.baseline) if spec.expect else None
    return BenchAction(
        launch=launch,
        choice=choice,
        planned=Planned(collective, ranks, sweep, len(launch.hosts), limit.busbw if is_certain else None),
        collective=collective,
        sizes=sweep,
        repeat=spec.repeat,
        bounds=_bounds(node, scope, spec, {*asked, *sweep}, limit),
        baseline=saved.result if saved else None,
        baseline_name=spec.baseline,
        ceiling=limit.busbw,
        ceiling_limit=limit.limit,
    )


def _launch(scope: Scope, choice: Choice, request: Request, programs: Mapping[int, Program]) -> Launch:
    tool = choice.tool

    @cache
    def flags(**own: Any) -> tuple[str, ...]:
        return *tool.flags(replace(request, **own)), *own["args"]

    def command(bound: BoundRank) -> Command:
        program = programs[bound.rank]
        hidden = any("_VISIBLE_" in name and "," not in value for name, value in bound.binding.env.items())
        own = flags(
            local_ranks=bound.local_size, args=program.args, library=program.library, hidden_gpus=hidden
        )
        # Only NCCL's start-up lines show a fallback to TCP, or that GPUDirect is off.
        debug = (
            len(scope.hosts) > 1
            and choice.device in ("cuda", "rocm")
            and "NCCL_DEBUG" not in bound.host.site_env
        )
        return Command(choice.start(bound.host, program) + own, {"NCCL_DEBUG": "INFO"} if debug else {})

    launch = scope.launch(command, ranked=True, launcher=tool.launcher)
    ranks = tuple(
        replace(rank, env={**env, **rank.env}) if (env := tool.environment(rank, launch)) else rank
        for rank in launch.ranks
    )
    timeout_s = launch.timeout_s or DEFAULT_TIMEOUT_S
    return replace(launch, ranks=ranks, timeout_s=timeout_s, keep_port=tool.worker is not None)


def _programs(node: Node, scope: Scope, spec: BenchSpec) -> dict[int, Program]:
    """By rank. A `bench` that is one template has no keys of its own to render for each."""
    bound_ranks = scope.bound_ranks(ranked=True)
    own = node.without(*(node.entries.keys() - Program.model_fields.keys()))
    if node.entries and own.uses & {"host", "rank"}:
        return {bound.rank: scope.read(own, Program, bound) for bound in bound_ranks}
    shared = scope.read(own, Program) if node.entries else spec
    return {bound.rank: shared for bound in bound_ranks}


def _check_keys(node: Node, spec: BenchSpec, choice: Choice, programs: Mapping[int, Program]) -> None:
    tool = choice.tool

    def refuse(key: str, message: str, hint: str) -> NoReturn:
        raise (node.get(key) or node).error(message, hint)

    if spec.dtype and spec.dtype not in tool.dtypes:
        refuse("dtype", f"the {tool.name} tool has no {spec.dtype}", suggest("", tool.dtypes))
    if tool.builtin and not spec.check:
        refuse("check", f"the {tool.name} tool always checks its data", "it does so outside the timed calls")
    for program in {id(each): each for each in programs.values()}.values():
        if tool.builtin and program.path:
            hint = "`python` names its interpreter" + ", and `library` its library" * (
                tool.name in LIBRARY_TOOLS
            )
            refuse("path", f"the {tool.name} tool is built in, and has no `path`", hint)
        if (named := collective_at(program.path)) not in (None, choice.collective):
            hint = f"write collective: {named}, or give the program's folder"
            refuse("path", f"this program measures {named}, and the collective is {choice.collective}", hint)
        if program.python and not tool.worker:
            refuse("python", f"{tool.name} does not run under `python`", "remove it, or use tool: torch")
        if program.library and tool.name not in LIBRARY_TOOLS:
            hint = "use tool: nccl or hccl, or set LD_LIBRARY_PATH in `env`"
            refuse("library", f"the {tool.name} tool takes no `library`", hint)
        for flag in tool.sweep_flags:
            if option(program.args, flag if len(flag) == 2 else None, flag) is not None:
                hint = "write sizes: {from: 8, to: 1G}, with `factor` or `step`"
                refuse("args", f"`args` cannot hold {flag}: the result is judged against `sizes`", hint)


def _sweep(node: Node, sizes: Sizes, choice: Choice, ranks: int) -> Sweep:
    least = 1 << (SHARE_ALIGN_BYTES * ranks - 1).bit_length() if choice.collective in SPLIT else 8
    most = HOST_LAST_BYTES if choice.device == "cpu" else DEVICE_LAST_BYTES
    last = sizes.to or max(sizes.first or least, most)
    sweep = Sweep(sizes.first or min(least, last), last, sizes.factor or 2, sizes.step or 0)
    if sweep.count > MAX_SIZES:
        raise (node.get("sizes") or node).error(
            f"this sweep has {sweep.count} sizes, over the limit of {MAX_SIZES}", "use a larger `step`"
        )
    return sweep


def _ceiling(scope: Scope, launch: Launch, request: Request) -> tuple[Ceiling, bool]:
    """The lowest of the hosts' ceilings, and whether it is certain enough to call a higher figure false."""
    if request.device not in ("cuda", "rocm"):
        return Ceiling(None, "the topology gives a ceiling only for NVIDIA and ROCm GPUs"), False
    if request.collective not in RING_COLLECTIVES:
        return Ceiling(
            None, f"the ceiling is that of a ring, and {request.collective} does not use one"
        ), False
    if request.ranks != len(launch.ranks) or not all(rank.binding.gpu for rank in launch.ranks):
        return Ceiling(None, "a ceiling needs every rank bound to one GPU"), False
    gpus: dict[str, list[str]] = {}
    for rank in launch.ranks:
        gpus.setdefault(rank.host, []).append(rank.binding.gpu or "")
    machines = {host.name: scope.machine(host) for host in scope.hosts}
    kinds = {(machines[name].bind_key, tuple(used)): machines[name] for name, used in gpus.items()}
    ceilings = [ceiling(machine, used, len(gpus)) for (_, used), machine in kinds.items()]
    lowest = min(ceilings, key=lambda each: each.busbw or 0)
    is_certain = all(_links_are_known(machine, len(gpus)) for machine in kinds.values())
    if lowest.busbw and len(gpus) > 1 and scope.fabric:
        uplinks = uplink_limit(scope.fabric, launch.hosts)
        if uplinks and uplinks.busbw < lowest.busbw:  # a description of the fabric may be out of date
            return Ceiling(uplinks.busbw, uplinks.limit), False
    return lowest, is_certain


def _links_are_known(machine: Machine, hosts: int) -> bool:
    """Between hosts NCCL may have links that we do not see: a network plugin's, or multi-node NVLink."""
    if machine.state is None or machine.state.notes:
        return False
    has_c2c = any(element.tag == "c2c" for element, _ in machine.root.walk())
    return hosts == 1 or (any(nic.verbs and nic.active for nic in machine.nics) and not has_c2c)


def _bounds(node: Node, scope: Scope, spec: BenchSpec, sizes: set[int], limit: Ceiling) -> tuple[Bound, ...]:
    bounds = spec.expect.bounds() if spec.expect else ()
    for bound in bounds:
        if bound.median_percent is not None and len(scope.hosts) > 1:
            raise node.error("the median host needs a figure for each host", "add `each_host: true`")
        if bound.at_bytes and bound.at_bytes not in sizes:
            scope.warn(f"`expect` looks at {format_size(bound.at_bytes)}, which is not in the sweep")
        if scope.fleet and not limit.busbw and isinstance(bound.limit, Share) and bound.limit.of == "ceiling":
            scope.warn(f"`expect` will fail, because there is no ceiling: {limit.limit}")
    return bounds


VERB = Verb(BenchSpec, lower, "A collective benchmark, with a verdict on whether its figures hold.")
