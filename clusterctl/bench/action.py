"""A planned benchmark, and how it is run and judged."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from clusterctl.bench.choice import Choice
from clusterctl.bench.compare import merge
from clusterctl.bench.expect import Bound, References, between_hosts, evaluate
from clusterctl.bench.formulas import Sweep
from clusterctl.bench.logs.verdict import Planned
from clusterctl.bench.logs.watch import Watch
from clusterctl.bench.tools import builtin, osu
from clusterctl.model.launch import Launch, Outcome, Output, Rank
from clusterctl.model.records import HostOutcome
from clusterctl.model.result import Result
from clusterctl.model.units import format_size
from clusterctl.plan.failure import explain, host_outcomes
from clusterctl.plan.verb import Done, Runner

PREFLIGHT = "clusterctl.checks.preflight:before_benchmark"  # by name, since checks/ imports bench/


@dataclass(frozen=True, slots=True)
class BenchAction:
    launch: Launch
    choice: Choice
    planned: Planned
    collective: str
    sizes: Sweep
    repeat: int
    bounds: tuple[Bound, ...]
    baseline: Result | None
    baseline_name: str
    ceiling: float | None
    ceiling_limit: str  # what sets the ceiling, or why there is none

    @property
    def ranks(self) -> Sequence[Rank]:
        return self.launch.ranks

    @property
    def tool(self) -> str:
        return self.choice.tool.name

    @property
    def device(self) -> str:
        return self.choice.device

    def describe(self) -> Mapping[str, Any]:
        optional = {
            "why": self.choice.why,
            "repeat": self.repeat if self.repeat > 1 else None,
            "expect": [str(bound) for bound in self.bounds],
            "ceiling": self.ceiling,
            "ceiling_limit": self.ceiling and self.ceiling_limit,
        }
        return {
            "collective": self.collective,
            "tool": self.tool,
            "device": self.device,
            "sizes": str(self.sizes),
            "launcher": self.launch.launcher,
            "timeout_s": self.launch.timeout_s,
            **{key: value for key, value in optional.items() if value},
        }

    def execute(self, runner: Runner) -> Done:
        if self.choice.why:
            runner.say(f"tool: {self.tool}, since {self.choice.why}")
        results: list[Result] = []
        with runner.exclusive(self.launch.hosts):
            notes = pkgutil.resolve_name(PREFLIGHT)(runner.fleet, self.launch.hosts, runner.force)
            if self.choice.fallback:
                notes.insert(0, f"host memory was measured, not the accelerators: {self.choice.why}")
            while len(results) < self.repeat and (not results or runner.sleep(0)):
                result, outcome = self._measure(runner, len(results) + 1)
                results.append(result)
                if result.verdict == "invalid":
                    break
        result = merge(results, self.repeat)
        result = replace(result, notes=(*notes, *result.notes, *self._misplaced(result)))
        checks = evaluate(self.bounds, result, self._references())
        figures, bounds = between_hosts(self.bounds, result)
        done = Done("ok", None, result, checks, self.ceiling, figures=figures, bounds=bounds)
        if result.verdict == "invalid":
            error, hosts = self._why_invalid(result, outcome)
            return replace(done, status="failed", error=error, outcomes=hosts)
        missed = "\n".join(check.message for check in checks if not check.passed)
        return replace(done, status="failed", error=missed) if missed else done

    def _why_invalid(self, result: Result, outcome: Outcome) -> tuple[str, tuple[HostOutcome, ...]]:
        """The error, and how each host ended. Without the latter, the runner works it out."""
        own = f"the result is invalid: {result.reasons[0]}"
        if any(row.wrong for row in result.rows):
            # Rank 0 exits with a failure for wrong data from anywhere, so that says nothing of its host.
            status: Literal["failed", "stopped"] = "failed" if len(self.launch.hosts) == 1 else "stopped"
            return own, tuple(HostOutcome(host, status, own) for host in self.launch.hosts)
        if outcome.ok or outcome.stopped:
            return explain(self.launch, outcome) or own, ()
        return explain(self.launch, outcome) or own, host_outcomes(self.launch, outcome)

    def _measure(self, runner: Runner, number: int) -> tuple[Result, Outcome]:
        watch = Watch(self.tool, self.device, self.planned)
        title = self.collective + (f", run {number} of {self.repeat}" if self.repeat > 1 else "")
        count = self.sizes.count

        def on_output(output: Output) -> None:
            if so_far := watch.feed(output):
                row = so_far.rows[-1]
                speed = "" if row.busbw is None else f", {row.busbw:.3g} GB/s"
                done = (len(so_far.rows) - 1) % count + 1
                runner.partial(so_far)
                runner.progress(f"{title}: size {done} of {count}, {format_size(row.size_bytes)}{speed}")

        runner.progress(f"{title}: starting {len(self.ranks)} ranks of {self.tool}")
        outcome = builtin.blame_stuck_rank(runner.launch(self.launch, on_output, echo=False))
        failure = explain(self.launch, outcome)
        if failure and (plain := osu.without_memory_limit(self.launch, outcome.exits[0].stderr_tail)):
            return replace(self, launch=plain)._measure(runner, number)
        return watch.finish(failure and failure.partition("\n")[0]), outcome

    def _misplaced(self, result: Result) -> Iterator[str]:
        """A rank on another GPU than the one it was bound for has the wrong CPUs, memory and NIC."""
        bound = (
            {rank.rank: rank.binding.gpu for rank in self.ranks} if result.ranks == len(self.ranks) else {}
        )
        moved = [
            (device, gpu)
            for device in result.devices
            if (gpu := bound.get(device.rank)) and device.busid and not _same_bus(device.busid, gpu)
        ]
        for device, gpu in moved[:1]:
            more = f", and so did {len(moved) - 1} more" if len(moved) > 1 else ""
            yield f"rank {device.rank} ran on GPU {device.busid}, not on {gpu} for which it was bound{more}"

    def _references(self) -> References:
        named = "" if self.baseline_name == "default" else f" named '{self.baseline_name}'"
        return References(
            self.baseline,
            self.ceiling,
            f"this step has no baseline{named}; save one from a good run with `clusterctl runs baseline`",
            self.ceiling_limit,
        )


def _same_bus(printed: str, busid: str) -> bool:
    if printed.startswith("0x"):
        return printed[2:] == busid.split(":")[-2]
    return printed.rpartition(".")[0].lstrip("0") == busid.rpartition(".")[0].lstrip("0")
