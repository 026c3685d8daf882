"""`burn`: load every accelerator with checked matrix products, and watch its heat and slowdowns."""

import contextlib
import json
import posixpath
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from clusterctl.bench.tools import TOOLS, ToolQuery, look
from clusterctl.bench.tools.base import DEVICES
from clusterctl.checks import engine
from clusterctl.checks.gpu import Accelerators
from clusterctl.checks.policy import site_policy
from clusterctl.checks.preflight import before_benchmark
from clusterctl.model.hosts import Host, fold
from clusterctl.model.launch import Launch, Output, Rank
from clusterctl.model.records import HostOutcome
from clusterctl.model.result import Check
from clusterctl.model.units import format_duration, plural
from clusterctl.plan.failure import host_outcomes, summary
from clusterctl.plan.verb import BoundRank, Command, Done, Runner, Scope, Verb
from clusterctl.playbook.fields import Spec, Text, Whole
from clusterctl.playbook.modifiers import Timeout
from clusterctl.playbook.nodes import Node

START_S = 300  # added to the duration for the default timeout: torch may load from a slow file server
LISTED_DEVICES = 16  # beyond this many, only those that failed get a line
_HARMLESS = "software thermal"  # the driver holding its temperature target


class BurnSpec(Spec):
    """Load every accelerator, or the CPUs of a host without any, with matrix products that are checked."""

    duration: Timeout = Field(60, description="How long to keep up the load. Default: 1m.")
    python: Text | None = Field(
        None, description="An interpreter with torch. Default: python3 or clusterctl's, whichever has it."
    )
    dtype: Literal["float16", "bfloat16", "float32", "float64"] | None = Field(
        None, description="Default: float16 on accelerators, float32 on CPUs."
    )
    size: Annotated[Whole, Field(ge=16, le=65536)] | None = Field(
        None, description="Rows of the square matrices. Default: 8192 on accelerators, 512 on CPUs."
    )
    optional: bool = Field(False, description="Skip the step, and say so, if a host has no torch.")


@dataclass(slots=True)
class BurnedDevice:
    """One rank's totals so far."""

    host: str
    rank: int
    device: str  # a bus id, or cpu
    model: str = ""
    tflops: float = 0
    products: int = 0
    wrong: int = 0
    max_temperature_c: float | None = None  # None: it could not be read
    slowdowns: list[str] | None = None  # likewise

    @property
    def faults(self) -> list[str]:
        slowed = [f"{each} slowdown" for each in self.slowdowns or () if each != _HARMLESS]
        return [f"{plural(self.wrong, 'wrong result')}"] * bool(self.wrong) + slowed

    def check(self) -> Check:
        parts = [f"{self.tflops:.4g} TFLOP/s", f"{self.wrong} of {self.products} products wrong"]
        if self.device != "cpu":
            heat = self.max_temperature_c
            parts.append("temperature not read" if heat is None else f"up to {heat:.0f} C")
            slowed = ", ".join(f"{each} slowdown" for each in self.slowdowns or ()) or "no slowdown"
            parts.append("slowdowns not read" if self.slowdowns is None else slowed)
        name = f"rank {self.rank} (cpu)" if self.device == "cpu" else self.device
        return Check("burn", not self.faults, f"{self.host} {name}: {', '.join(parts)}", value=self.tflops)


@dataclass(frozen=True, slots=True)
class BurnAction:
    launch: Launch
    duration_s: float
    skip_reason: str = ""

    @property
    def ranks(self) -> Sequence[Rank]:
        return self.launch.ranks

    def describe(self) -> Mapping[str, Any]:
        skipped = {"will_skip": self.skip_reason} if self.skip_reason else {}
        return {"duration_s": self.duration_s, "timeout_s": self.launch.timeout_s, **skipped}

    def execute(self, runner: Runner) -> Done:
        if self.skip_reason:
            return Done("skipped", self.skip_reason)
        monitor = BurnMonitor(runner, self.launch)
        with runner.exclusive(self.launch.hosts):
            for note in before_benchmark(runner.fleet, self.launch.hosts, runner.force):
                runner.warn(note)
            runner.progress(f"burn: loading {plural(len(self.ranks), 'device')}")
            interval_s = min(max(self.duration_s / 20, 1), 10)
            threading.Thread(target=monitor.watch, args=(interval_s,), daemon=True).start()
            try:
                outcome = runner.launch(self.launch, monitor.hear, echo=False)
            finally:
                monitor.over.set()
        by_host: dict[str, list[BurnedDevice]] = {}
        for device in monitor.devices:
            by_host.setdefault(device.host, []).append(device)
        hosts = tuple(_judge(each, by_host[each.host]) for each in host_outcomes(self.launch, outcome))
        passed = all(each.status == "ok" for each in hosts)
        return Done(
            "ok" if passed else "failed",
            None if passed else summary(hosts) or next(each.error for each in hosts if each.error),
            checks=_checks([each for each in monitor.devices if each.products]),
            outcomes=hosts,
            details={"devices": [asdict(each) for each in monitor.devices]},
        )


@dataclass(slots=True)
class BurnMonitor:
    """What the ranks print, and what the health check reads of their devices meanwhile."""

    runner: Runner
    launch: Launch
    over: threading.Event = field(default_factory=threading.Event)
    devices: list[BurnedDevice] = field(init=False)

    def __post_init__(self) -> None:
        self.devices = [
            BurnedDevice(each.host, each.rank, each.binding.gpu or "cpu") for each in self.launch.ranks
        ]

    def hear(self, output: Output) -> None:
        for line in output.data.splitlines() if output.rank is not None else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a library's own message
                totals, device = json.loads(line)["burn"], self.devices[output.rank or 0]
                device.model, device.tflops = totals["model"], totals["tflops"]
                device.products, device.wrong = totals["products"], totals["wrong"]
                if device.device == "cpu" and device.model != "CPU":  # a rank that is not bound
                    device.device = totals["busid"] or f"device {self.launch.ranks[device.rank].local_rank}"
                self.runner.progress(f"burn: {device.check().message}")

    def watch(self, interval_s: float) -> None:
        fleet, deadline_s = self.runner.fleet, site_policy().deadline_s
        hosts = [host for host in self.launch.hosts if fleet.host(host).accelerator]
        while hosts and not self.over.wait(interval_s):
            read = engine.collect_from(fleet, hosts, ["accelerators"], deadline_s).values
            for rank, device in zip(self.launch.ranks, self.devices, strict=True):
                if isinstance(found := read.get(rank.host, {}).get("accelerators"), Accelerators):
                    _note(device, found, rank.local_rank)


def _note(device: BurnedDevice, found: Accelerators, local_rank: int) -> None:
    # npu-smi names a device by its number, and not by its bus id.
    by_place = found.gpus[local_rank : local_rank + 1] if found.vendor == "ascend" else ()
    for gpu in [each for each in found.gpus if each.device == device.device] or by_place:
        if gpu.temperature_c is not None:
            device.max_temperature_c = max(gpu.temperature_c, device.max_temperature_c or 0)
        if gpu.slowdowns is not None:
            device.slowdowns = sorted({*gpu.slowdowns, *(device.slowdowns or ())})


def _judge(host: HostOutcome, devices: Sequence[BurnedDevice]) -> HostOutcome:
    faults = [f"{each.device}: {', '.join(each.faults)}" for each in devices if each.faults]
    if host.status == "ok":
        faults += [f"rank {each.rank} reported no product" for each in devices if not each.products]
        figures = {"tflops": min(each.tflops for each in devices)}
        if heats := [each.max_temperature_c for each in devices if each.max_temperature_c is not None]:
            figures["max_temperature_c"] = max(heats)
        host = replace(host, figures=figures)
    error = "; ".join(filter(None, [*faults, host.error]))
    return replace(host, status="failed", error=error) if faults else host


def _checks(devices: Sequence[BurnedDevice]) -> tuple[Check, ...]:
    """A line for each device; of many, the faulty ones and the slowest of the others."""
    sound = sorted((each for each in devices if not each.faults), key=lambda each: each.tflops)
    if len(sound) <= LISTED_DEVICES:
        return tuple(each.check() for each in devices)
    slowest = sound[0].check()
    rest = replace(slowest, message=f"{len(sound)} devices; the slowest is {slowest.message}")
    return (*(each.check() for each in devices if each.faults), rest)


def _lower(node: Node, scope: Scope) -> BurnAction:
    spec = scope.read(node.without("python"), BurnSpec)
    if scope.timeout_s and scope.timeout_s <= spec.duration:
        raise node.error(
            f"the step's timeout ends it before its duration of {format_duration(spec.duration)}",
            "raise `timeout`, or leave it out",
        )
    asked = {host.name: scope.read(node, BurnSpec, host).python for host in scope.hosts}
    found = _find_torch(scope, asked)
    lacking = ""
    # An earlier step may install it, so only a host that is known to lack it stops the plan.
    if missing := [name for name, python in found.items() if not python]:
        lacking = f"there is no Python with a torch for its devices on {fold(missing)}"
        if not spec.optional and not any(cell.verb in ("run", "shell", "script") for cell in scope.earlier):
            raise node.error(lacking, "name an interpreter that has it with `python`")

    def command(bound: BoundRank) -> Command:
        host, on_cpu = bound.host, _device(bound.host) == "cpu"
        python = asked[host.name] or found.get(host.name) or "python3"
        flags = {
            "--device": _device(host).replace("rocm", "cuda"),
            "--seconds": spec.duration,
            "--size": spec.size or (512 if on_cpu else 8192),
            "--dtype": spec.dtype or ("float32" if on_cpu else "float16"),
        }
        return Command((python, f"{host.node_dir}/burn.py", *(f"{k}={v}" for k, v in flags.items())))

    launch = scope.launch(command, ranked=True, launcher="env")
    # With no launcher, a device that fails does not stop the others.
    launch = replace(launch, launcher=None, timeout_s=launch.timeout_s or spec.duration + START_S)
    return BurnAction(launch, spec.duration, lacking if spec.optional else "")


def _device(host: Host) -> str:
    return DEVICES.get(host.accelerator or "", "cpu")


def _find_torch(scope: Scope, asked: Mapping[str, str | None]) -> dict[str, str | None]:
    """By host, an interpreter with torch. A host that cannot be asked is left out."""
    probe, queries = TOOLS["torch"].probe, {}
    assert probe is not None
    for host, rank in zip(scope.hosts, scope.first_ranks(ranked=True), strict=True):
        if not (rank.wrap or rank.source):
            pythons = (python,) if (python := asked[host.name]) else ("python3", host.python)
            cwd = posixpath.join(host.run_dir(scope.run_id), rank.cwd)
            queries[host.name] = (ToolQuery(pythons, probe("", _device(host), None), dict(rank.env), cwd),)
    answers = scope.fleet.each(look, queries).all() if scope.fleet else {}
    return {name: each.found for name, each in answers.items()}


VERB = Verb(BurnSpec, _lower, "Load every accelerator with checked matrix products, and watch its heat.")
