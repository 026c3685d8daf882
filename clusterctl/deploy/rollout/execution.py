"""One execution of a rollout: stage everywhere, switch wave by wave, then commit or go back."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from clusterctl.deploy.hostwork import Setting, stop_if_interrupted
from clusterctl.deploy.rollout import releases, staging, waves
from clusterctl.deploy.rollout.gate import Gate
from clusterctl.deploy.rollout.journal import Destination, Mark, link_to, release_of
from clusterctl.deploy.rollout.spec import RolloutSpec
from clusterctl.deploy.rollout.staging import Target
from clusterctl.fleet.files.transfer import DISK_TIMEOUT_S, list_reasons, on_hosts
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.hosts import fold
from clusterctl.model.records import Deployment, StepStatus
from clusterctl.model.units import format_duration
from clusterctl.plan.verb import Done, Runner

T = TypeVar("T")
SWITCH_TIMEOUT_S = 120


class Rollout:
    """Its caller holds the destination's lock on every host."""

    def __init__(self, runner: Runner, spec: RolloutSpec, targets: Mapping[str, Target]) -> None:
        self._runner, self._spec, self._targets = runner, spec, targets
        runner.progress("reading what each host has")
        self._found: dict[str, Destination] = on_hosts(runner.fleet, releases.inspect, self._args(targets))
        self._todo = [host for host, target in targets.items() if not self._found[host].holds(target.release)]
        self._live = {host: each.release for host, each in self._found.items()}
        self._states: dict[str, Any] = dict.fromkeys(targets, "live") | dict.fromkeys(self._todo, "pending")
        self._sent_bytes: Counter[str] = Counter()
        self._gates: list[Gate] = []
        self._touched: list[str] = []
        self._wave: Sequence[str] = ()  # switched, and not yet through its gate

    def run(self, setting: Setting, plan_gate: Callable[[Sequence[str], Sequence[str]], Gate]) -> Done:
        if not self._todo:
            return self._done("unchanged")
        ungated = [host for host in self._todo if not self._found[host].passed(self._targets[host].release)]
        groups = waves.split(ungated, self._spec.waves)
        try:
            self._gates = [
                plan_gate(hosts, [host for host in hosts if self._has_older(host)]) for hosts in groups
            ]
            self._stage(ungated, setting)
            marks = self._marks()
            for number, (hosts, gate) in enumerate(zip(groups, self._gates, strict=True), 1):
                self._run_wave(
                    f"wave {number} of {len(groups)}", hosts, gate, marks, last=number == len(groups)
                )
            stop_if_interrupted(self._runner)
        except ClusterctlError as error:
            cause = f"{error.where}: {error.message}" if error.where else error.message
            hint = [f"  hint: {error.hint}"] if error.hint else []
            ending = self._abandon()
            self._drop_unused()
            return self._done("failed", "\n".join([cause, *ending, *hint]))
        except BaseException:
            self._abandon()
            raise
        return self._commit()

    def _args(self, hosts: Iterable[str], *more: Any) -> dict[str, tuple[Any, ...]]:
        return {host: (self._targets[host].into, *more) for host in hosts}

    def _try(
        self,
        function: Callable[..., T],
        hosts: Iterable[str],
        *more: Any,
        timeout_s: float = SWITCH_TIMEOUT_S,
    ) -> tuple[dict[str, T], dict[str, list[str]]]:
        """What the hosts that answered said, and why the others did not."""
        answers = self._runner.fleet.call(function, self._args(hosts, *more), timeout_s=timeout_s)
        return (
            {host: each for host, each in answers.items() if not isinstance(each, ClusterctlError)},
            {host: [each.message] for host, each in answers.items() if isinstance(each, ClusterctlError)},
        )

    def _has_older(self, host: str) -> bool:
        found = self._found[host]
        before = found.journal.pending.previous if found.journal.pending else found.link
        return before not in (None, link_to(self._targets[host].release))

    def _to_mend(self, hosts: Iterable[str]) -> dict[str, Target]:
        """Hosts whose live release is the wanted one, changed. A mend is gated like any other change."""
        return {
            host: self._targets[host]
            for host in hosts
            if self._found[host].changes and self._found[host].release == self._targets[host].release
        }

    def _stage(self, hosts: Sequence[str], setting: Setting) -> None:
        for host in self._todo:
            found = self._found[host]
            if found.drift:
                more = f" and {len(found.drift) - 1} more" if found.drift[1:] else ""
                self._runner.warn(f"{found.into} on {host} has drifted: {found.drift[0]}{more}")
        if resumed := [host for host in self._todo if self._found[host].journal.pending]:
            self._runner.say(f"taking over the rollout that did not finish on {fold(resumed)}")
        staging.refuse_shared_folders(self._runner, self._targets)
        targets, mended = {host: self._targets[host] for host in hosts}, self._to_mend(hosts)
        fresh = {host: target for host, target in targets.items() if host not in mended}
        staging.deliver(self._runner, targets, self._sent_bytes)
        staging.install(self._runner, fresh)
        staging.check_compatibility(self._runner, setting, fresh)

    def _marks(self) -> dict[str, Mark]:
        """A resumed rollout keeps its id, so that one undo takes back all of it."""
        earlier = [each.journal.latest for each in self._found.values() if each.journal.latest]
        at = max([time.time(), *(mark.at + 0.001 for mark in earlier)])
        rollout = self._runner.run_id
        if any(mark.run == rollout for mark in earlier):  # an undo must tell one run's rollouts apart
            rollout += f"/{at}"
        for host, target in self._targets.items():
            if (pending := self._found[host].journal.pending) and pending.mark.release == target.release:
                rollout = pending.mark.rollout
        return {
            host: Mark(each.release, rollout, at, each.artifact.name) for host, each in self._targets.items()
        }

    def _run_wave(
        self, label: str, hosts: Sequence[str], gate: Gate, marks: Mapping[str, Mark], *, last: bool
    ) -> None:
        runner, fleet = self._runner, self._runner.fleet
        stop_if_interrupted(runner)
        if self._spec.compare:  # a host that an earlier run switched has no measurement from before
            switched = [host for host in hosts if self._found[host].journal.pending and self._has_older(host)]
            links = on_hosts(fleet, releases.restore, self._args(switched), SWITCH_TIMEOUT_S)
            self._live |= {host: release_of(link) for host, link in links.items()}
            gate.measure_before(runner)
        self._touched += hosts
        self._wave = hosts
        wanted = ", ".join(sorted({marks[host].release for host in hosts}))
        runner.say(f"{label}: switching {fold(hosts)} to {wanted}")
        on_hosts(
            fleet,
            releases.switch,
            {host: (self._targets[host].into, marks[host]) for host in hosts},
            SWITCH_TIMEOUT_S,
        )
        self._live |= {host: marks[host].release for host in hosts}
        staging.install(runner, self._to_mend(hosts))
        if self._spec.soak and (gate.cells or not last):
            runner.progress(f"{label}: soaking for {format_duration(self._spec.soak)}")
            runner.sleep(self._spec.soak)
            stop_if_interrupted(runner)
        gate.run(runner)
        on_hosts(fleet, releases.note, self._args(hosts, "gated"), SWITCH_TIMEOUT_S)
        self._wave = ()

    def _abandon(self) -> list[str]:
        """Go back, or halt, and say where that leaves the hosts."""
        if not self._touched:
            self._states |= {host: "failed" for host in self._todo if not self._found[host].journal.pending}
            return ["no host was switched"]
        touched = [host for host in self._todo if host in self._touched or self._found[host].journal.pending]
        if self._spec.on_failure == "halt":
            self._try(releases.note, self._wave, "failed")
            self._states |= {
                host: "failed" if host in self._wave else "live"
                for host in touched
                if self._live[host] == self._targets[host].release or host in self._wave
            }
            return [
                f"halted with {fold(touched)} switched; apply again to go on, or `clusterctl rollout undo`"
            ]
        self._runner.progress(f"rolling back {fold(touched)}")
        with suppress(ClusterctlError):  # a host whose agent was lost may answer again
            self._runner.fleet.attach(touched, skip_unreachable=True)
        links, lost = self._try(releases.restore, touched)
        self._live |= {host: release_of(link) for host, link in links.items()}
        self._states |= dict.fromkeys(links, "rolled_back") | dict.fromkeys(lost, "unrestored")
        ends = {host: [f"rolled back to {self._live[host] or 'no release'}"] for host in links}
        ends |= {
            host: [f"COULD NOT BE RESTORED: {why[0]}; run `clusterctl rollout undo` once it is mended"]
            for host, why in lost.items()
        }
        return [list_reasons(dict(sorted(ends.items(), key=lambda pair: pair[0] not in lost)))]

    def _drop_unused(self) -> None:
        """A host that cannot do this has been named already, or is tried again by the next rollout."""
        args = {host: (self._targets[host].into, self._targets[host].release) for host in self._todo}
        self._runner.fleet.call(releases.drop_unused, args, timeout_s=SWITCH_TIMEOUT_S)

    def _commit(self) -> Done:
        committed, lost = self._try(releases.commit, self._todo)
        self._states |= dict.fromkeys(committed, "live")
        if lost:
            return self._done(
                "failed",
                f"every gate passed, but not every host could record it; apply again\n{list_reasons(lost)}",
            )
        _, unpruned = self._try(releases.prune, self._todo, self._spec.keep, timeout_s=DISK_TIMEOUT_S)
        if unpruned:
            self._runner.warn(f"old releases were not pruned: {list_reasons(unpruned)}")
        return self._done("ok")

    def _done(self, status: StepStatus, error: str | None = None) -> Done:
        deployments = tuple(
            Deployment(
                name=target.artifact.name,
                into=str(target.into),
                host=host,
                state=self._states[host],
                release=self._live[host],
                wanted=target.release,
                sent_bytes=self._sent_bytes[host],
            )
            for host, target in self._targets.items()
        )
        checks = tuple(check for gate in self._gates for check in gate.checks)
        return Done(status, error, checks=checks, deployments=deployments)
