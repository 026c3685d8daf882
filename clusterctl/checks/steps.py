"""The `health` and `inventory` steps. `clusterctl health` is a stored run of one such step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from clusterctl.checks import engine, health, inventory
from clusterctl.checks.policy import Policy, site_policy
from clusterctl.fleet.cluster.members import drain_automatically
from clusterctl.fleet.fleet import Fleet
from clusterctl.fleet.names import drained_hosts, left_out_lines, match
from clusterctl.model.errors import InputError, WorkError
from clusterctl.model.health import HostHealth
from clusterctl.model.hosts import fold
from clusterctl.model.launch import Rank
from clusterctl.model.records import HostOutcome
from clusterctl.plan.verb import Cell, Done, Runner, Scope, Verb
from clusterctl.playbook.fields import Duration, Spec, Texts
from clusterctl.playbook.hosts import HostSelector
from clusterctl.playbook.nodes import Node
from clusterctl.run.run import Options, open_run


class HealthSpec(Spec):
    """Check each host's hardware."""

    mute: Texts = Field((), description="Checks that do not count, as CHECK or CHECK:DEVICE.")
    thresholds: dict[str, float] = Field({}, description="Thresholds to change, by name.")
    deadline: Duration | None = Field(None, description="How long a vendor's tool may take. Default: 20s.")


class InventorySpec(Spec):
    """Record each host's hardware. It has no keys."""


@dataclass(frozen=True, slots=True)
class HealthAction:
    hosts: tuple[str, ...]
    policy: Policy
    unreachable: Mapping[str, str] = field(default_factory=dict)
    ranks: Sequence[Rank] = ()

    def describe(self) -> Mapping[str, Any]:
        return {"changes": changes} if (changes := list(self.policy.changes())) else {}

    def execute(self, runner: Runner) -> Done:
        found = health.check_hosts(runner.fleet, self.hosts, self.policy, True, runner.cancel)
        found += health.unanswered(self.unreachable)
        remarks: dict[str, list[str]] = {}
        for each in found:
            unread = (
                f"not read: {', '.join(names)} ({why})"
                for why, names in health.unread_by_reason(each).items()
            )
            for text in (*map(engine.describe, each.findings), *unread) if not health.is_bad(each) else ():
                remarks.setdefault(text, []).append(each.host)
        for line in (*self.policy.changes(), *(f"{fold(hosts)}: {text}" for text, hosts in remarks.items())):
            runner.say(line)
        outcomes = tuple(
            HostOutcome(each.host, "failed", health.reason(each))
            if health.is_bad(each)
            else HostOutcome(each.host, "ok")
            for each in found
        )
        error = "\n".join(health.bad_hosts(found))
        return Done("failed" if error else "ok", error or None, outcomes=outcomes, health=found)


@dataclass(frozen=True, slots=True)
class InventoryAction:
    hosts: tuple[str, ...]
    ranks: Sequence[Rank] = ()

    def describe(self) -> Mapping[str, Any]:
        return {}

    def execute(self, runner: Runner) -> Done:
        found = inventory.inventory_of(runner.fleet, self.hosts, runner.cancel)
        for hosts, counts in inventory.like_hosts(found):
            runner.say(f"{fold(hosts)}: " + "; ".join(each.text(count) for each, count in counts.items()))
        errors = {
            each.host: "not read: " + "; ".join(each.why_unread.values()) for each in found if each.why_unread
        }
        outcomes = tuple(
            HostOutcome(host, "failed" if host in errors else "ok", errors.get(host)) for host in self.hosts
        )
        error = "\n".join(f"{host}: {text}" for host, text in errors.items())
        return Done("failed" if error else "ok", error or None, outcomes=outcomes, inventory=found)


def _health(node: Node, scope: Scope) -> HealthAction:
    spec = scope.read(node, HealthSpec)
    try:
        policy = health.check_mutes(site_policy(spec.thresholds, spec.mute, spec.deadline))
    except InputError as error:
        raise InputError(error.message, where=error.where or node.where, hint=error.hint) from None
    return HealthAction(tuple(host.name for host in scope.hosts), policy)


def _inventory(node: Node, scope: Scope) -> InventoryAction:
    scope.read(node, InventorySpec)
    return InventoryAction(tuple(host.name for host in scope.hosts))


HEALTH = Verb(
    HealthSpec, _health, "Check each host's GPUs, NPUs, NICs and kernel log, as `clusterctl health` does."
)
INVENTORY = Verb(InventorySpec, _inventory, "Record each host's hardware, as `clusterctl inventory` does.")


def check_cluster(
    address: str | None, selector: str | None, policy: Policy, drain: bool, say: Callable[[str], None]
) -> tuple[HostHealth, ...]:
    """A host that cannot be reached is unknown, and does not stop the others from being checked."""
    with open_run("health", Options(address, selector, skip_unreachable=True), kind="health") as run:
        if drain and run.fleet.shared is None:
            raise InputError(
                "--drain needs a cluster, and this host has joined none", hint="see `clusterctl up`"
            )
        chosen = run.inventory.only or HostSelector()
        names = match(chosen, run.fleet.members)
        unreachable = run.inventory.attach(names, skip_unreachable=True)
        for line in left_out_lines(drained_hosts(chosen, run.fleet.members)):
            say(line)
        action = HealthAction(tuple(name for name in names if name not in unreachable), policy, unreachable)
        step = run.execute(Cell("health", "health", {}, (), action.hosts, action))
        run.finish("ok" if step.status == "ok" else "failed")
        if run.cancel.is_set():
            raise KeyboardInterrupt
        if not step.health:
            raise WorkError(step.error or "no host was checked")
        for line in _drain(run.fleet, step.health) if drain else ():
            say(line)
        return step.health


def _drain(fleet: Fleet, hosts: Sequence[HostHealth]) -> Sequence[str]:
    """Only hosts with a fault that was seen, those that need the most repair first."""
    assert fleet.shared is not None
    failed = sorted(
        (each for each in hosts if each.status == "failed"), key=lambda each: -engine.weight(each.findings[0])
    )
    return list(
        drain_automatically(fleet.shared, {each.host: health.reason(each) for each in failed}, "health").lines
    )
