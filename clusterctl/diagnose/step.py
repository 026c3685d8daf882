"""`diagnose`: a benchmark over pairs of the step's hosts, which names the slow part."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import Field

from clusterctl.bench.spec import BenchSpec
from clusterctl.bench.trials import TIMEOUT_S, preflight
from clusterctl.diagnose.words import named
from clusterctl.model.hosts import Host, fold
from clusterctl.model.launch import Rank
from clusterctl.model.records import Diagnosis, HostOutcome
from clusterctl.plan.verb import Cell, Done, Runner, Scope, Verb
from clusterctl.playbook.nodes import Node

if TYPE_CHECKING:
    from clusterctl.fabric.model import Fabric


class DiagnoseSpec(BenchSpec):
    """Run a benchmark over pairs of hosts, and name the slow host, GPU, NIC, link or switch."""

    all_pairs: bool = Field(False, description="Measure every pair, which finds every slow link.")


@dataclass(frozen=True, slots=True)
class DiagnoseAction:
    scope: Scope
    bench: Node
    all_pairs: bool
    fabric: "Fabric | None"
    ranks: Sequence[Rank] = ()

    def cell(self, hosts: Sequence[Host], changes: Mapping[str, Any]) -> Cell:
        """A hang must end and count, so each run has a timeout."""
        step = Node({}, self.bench.file, self.bench.line).having(
            name=" + ".join(host.name for host in hosts),
            timeout=f"{self.scope.timeout_s or TIMEOUT_S:.3f}",
            **{"bench": self.bench, **changes},
        )
        return self.scope.narrow(hosts).nested(Node([step], step.file, step.line))[0]

    def describe(self) -> Mapping[str, Any]:
        return {"all_pairs": self.all_pairs, "first_pair": self.cell(self.scope.hosts[:2], {})}

    def execute(self, runner: Runner) -> Done:
        from clusterctl.diagnose.live import DiagnoseOptions, bad_hosts, examine, like_hosts
        from clusterctl.diagnose.pairs import PairBench

        hosts = {host.name: host for host in self.scope.hosts}
        machines = {name: self.scope.machine(host) for name, host in hosts.items()}
        bench = PairBench(
            hosts,
            machines,
            self.cell,
            lambda cell: runner.run([cell])[0],
            runner.cancel,
            runner.say,
            runner.progress,
        )
        groups = like_hosts(bench, None)
        if all(len(group) == 1 for group in groups):
            return Done("skipped", "there are no two like hosts to pair")
        with runner.exclusive(list(hosts)):
            preflight(runner.fleet, list(hosts), force=runner.force)
            found = examine(bench, groups, self.fabric, DiagnoseOptions(all_pairs=self.all_pairs))
        for note in found.notes:
            runner.say(f"note: {note}")
        lines = _findings(found)
        if runner.cancel.is_set():
            return Done("failed", "interrupted", diagnosis=found)
        if not _fails(found) and not bench.missed:
            for line in lines:
                runner.warn(line)
            return Done("ok", diagnosis=found, outcomes=tuple(HostOutcome(host, "ok") for host in hosts))
        outcomes = host_outcomes(found, bad_hosts(found), list(hosts), bench.passed)
        return Done("failed", "\n".join([*lines, *bench.missed[:1]]), diagnosis=found, outcomes=outcomes)


def host_outcomes(
    found: Diagnosis, bad: Mapping[str, str], hosts: Sequence[str], passed: Collection[str]
) -> tuple[HostOutcome, ...]:
    """A host fails only on evidence against it. One that was merely not cleared has stopped."""
    own = [each for each in found.suspects if each.kind in ("host", "gpu", "nic") and each.serious]
    reasons = {each.hosts[0]: each.reason for each in own} | dict(bad)

    def outcome(host: str) -> HostOutcome:
        if host in reasons:
            return HostOutcome(host, "failed", reasons[host])
        if host not in found.healthy:
            return HostOutcome(
                host, "stopped", "its runs with other hosts did not show whether it is healthy"
            )
        if host not in passed:
            return HostOutcome(host, "stopped", "each of its runs missed the step's `expect`")
        return HostOutcome(host, "ok")

    return tuple(map(outcome, hosts))


def _findings(found: Diagnosis) -> list[str]:
    lines = [f"{each.reason}." for each in found.suspects]
    for label, pairs in (
        ("Failed pairs", found.failed),
        ("Slow pairs with no known cause", found.unexplained),
    ):
        lines += [f"{label}: {', '.join(map(named, pairs))}."] * bool(pairs)
    return lines + [f"Not compared: {fold(found.undecided)}."] * bool(found.undecided)


def _fails(found: Diagnosis) -> bool:
    best = [
        max((run.busbw or 0 for run in found.pairs if run.hosts == pair), default=0)
        for pair in found.unexplained
    ]
    fastest = max((run.busbw or 0 for run in found.pairs), default=0)
    serious = any(each.serious for each in found.suspects)
    return serious or bool(found.failed) or any(2 * each < fastest for each in best)


def lower(node: Node, scope: Scope) -> DiagnoseAction:
    all_pairs = scope.read(node["all_pairs"], bool) if node.get("all_pairs") else False
    action = DiagnoseAction(scope, node.without("all_pairs"), all_pairs, scope.fabric)
    # Mistakes show now, and each host is sent the files that its runs will need.
    for start in range(0, len(scope.hosts), 2):
        action.cell(scope.hosts[start : start + 2], {})
    return action


VERB = Verb(DiagnoseSpec, lower, "A benchmark over pairs of hosts, which names the slow part.")
