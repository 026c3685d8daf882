"""One execution of a rollout: stage everywhere, switch wave by wave, then commit or go back."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from clusterctl.deploy.hostwork import Asker, Prober, stop_if_interrupted
from clusterctl.deploy.rollout import compat, journal, releases
from clusterctl.deploy.rollout.gate import Gate, Wave
from clusterctl.deploy.rollout.journal import Mark, link_to, release_of
from clusterctl.deploy.rollout.origin import Target
from clusterctl.deploy.rollout.spec import RolloutSpec
from clusterctl.fleet.files import transfer
from clusterctl.fleet.files.manifest import Manifest
from clusterctl.fleet.files.transfer import DISK_TIMEOUT_S
from clusterctl.fleet.links import list_reasons
from clusterctl.model.errors import ClusterctlError, WorkError
from clusterctl.model.hosts import fold
from clusterctl.model.launch import LEASE_S
from clusterctl.model.records import Deployment, StepStatus
from clusterctl.model.units import format_duration
from clusterctl.plan.verb import Done, Runner

LOCK_WAIT_S = LEASE_S + 5  # long enough for the locks of a killed controller to lapse
SWITCH_TIMEOUT_S = 120


@contextmanager
def lock_destinations(ask: Asker, intos: Mapping[str, Path], say: Callable[[str], None]) -> Iterator[None]:
    names = ask(releases.lock_name, {host: (intos[host],) for host in intos})
    with ExitStack() as stack:
        for name in sorted(set(names.values())):
            hosts = [host for host in names if names[host] == name]
            what = f"another rollout into {intos[hosts[0]]}"
            stack.enter_context(ask.holding(hosts, name, LOCK_WAIT_S, what, say))
        yield


class Rollout:
    """Its caller holds the destination's lock on every host.

    A call that changes what is live is never cancelled, or it could land after the rollback.
    """

    def __init__(self, runner: Runner, spec: RolloutSpec, targets: Mapping[str, Target]) -> None:
        self._runner, self._spec, self._targets = runner, spec, targets
        self._ask = Asker(runner.fleet, runner.cancel)
        self._each = partial(runner.fleet.each, timeout_s=SWITCH_TIMEOUT_S)
        runner.progress("reading what each host has")
        self._found = self._ask(releases.inspect, self._args(targets))
        self._live = {host: each.release for host, each in self._found.items()}
        self._todo = [host for host, target in targets.items() if not self._found[host].holds(target.release)]
        self.ungated = [
            host
            for host in self._todo
            if self._live[host] != targets[host].release or not self._found[host].gated
        ]
        self._states: dict[str, Any] = dict.fromkeys(targets, "live") | dict.fromkeys(self._todo, "pending")
        self._sent_bytes: Counter[str] = Counter()
        self._gates: list[Gate] = []
        self._touched: list[str] = []
        self._wave: Sequence[str] = ()  # switched, and not yet through its gate

    def run(self, waves: Sequence[Wave], prober: Prober) -> Done:
        if not self._todo:
            return self._done("ok" if self._name_versions() else "unchanged")
        with self._runner.must_finish(
            "wait: the rollout is stopping, and will say which release each host has"
        ):
            return self._roll(waves, prober)

    def _roll(self, waves: Sequence[Wave], prober: Prober) -> Done:
        try:
            older = {host for host in self.ungated if self._has_older(host)}
            self._gates = [Gate(wave, older) for wave in waves]
            self._stage(prober)
            marks = self._marks()
            for gate in self._gates:
                self._run_wave(gate, marks)
            stop_if_interrupted(self._runner)
        except ClusterctlError as error:
            cause = f"{error.where}: {error.message}" if error.where else error.message
            hint = [f"  hint: {error.hint}"] if error.hint else []
            ending = self._abandon()
            # A host that fails here has been named already, or is tried again by the next rollout.
            self._each(releases.drop_unused, {host: self._release_of(host) for host in self._todo})
            return self._done("failed", "\n".join([cause, *ending, *hint]))
        except BaseException:
            for line in self._abandon():
                self._runner.say(line)
            raise
        return self._commit()

    def _args(self, hosts: Iterable[str]) -> dict[str, tuple[Path]]:
        return {host: (self._targets[host].into,) for host in hosts}

    def _release_of(self, host: str) -> tuple[Path, str]:
        return self._targets[host].into, self._targets[host].release

    def _name_versions(self) -> bool:
        """Give the releases their version names, and say whether any was new."""
        new = {
            host: (*self._release_of(host), version)
            for host, target in self._targets.items()
            if (version := target.spec.version) and self._found[host].versions.get(target.release) != version
        }
        if taken := [host for host in new if new[host][-1] in self._found[host].versions.values()]:
            self._runner.warn(f"{fold(taken)}: another release has the version {new[taken[0]][-1]} too")
        return bool(self._ask(releases.name_version, new))

    def _has_older(self, host: str) -> bool:
        found = self._found[host]
        before = found.journal.pending.previous if found.journal.pending else found.link
        return before not in (None, link_to(self._targets[host].release))

    def _to_repair(self, hosts: Iterable[str]) -> dict[str, Target]:
        """Hosts whose live release is the wanted one, changed. A repair is gated like any other change."""
        return {
            host: self._targets[host]
            for host in hosts
            if self._found[host].changes and self._found[host].release == self._targets[host].release
        }

    def _stage(self, prober: Prober) -> None:
        for host in self._todo:
            found = self._found[host]
            if found.drift:
                more = f" and {len(found.drift) - 1} more" if found.drift[1:] else ""
                self._runner.warn(f"{found.into} on {host} has drifted: {found.drift[0]}{more}")
        if resumed := [host for host in self._todo if self._found[host].journal.pending]:
            self._runner.say(f"taking over the rollout that did not finish on {fold(resumed)}")
        _refuse_shared_folders(self._ask, self._targets)
        targets, repaired = (
            {host: self._targets[host] for host in self.ungated},
            self._to_repair(self.ungated),
        )
        fresh = {host: target for host, target in targets.items() if host not in repaired}
        self._deliver(targets)
        self._runner.progress("verifying")
        self._ask(releases.install, _manifests(fresh))
        compat.check_hosts(self._runner, prober, fresh)
        self._name_versions()

    def _deliver(self, targets: Mapping[str, Target]) -> None:
        """Send each host what it lacks. What arrives before a failure is kept for the next try."""
        self._runner.progress("finding what each host lacks")
        lacking = self._ask(releases.begin, _manifests(targets))
        for root in dict.fromkeys(target.artifact.root for target in targets.values()):
            wanted = {
                host: (releases.incoming_dir(target.into, target.release), lacking[host])
                for host, target in targets.items()
                if target.artifact.root == root
            }
            sent = transfer.send(self._runner.fleet, root, wanted, self._runner.progress, self._runner.cancel)
            self._sent_bytes.update(sent.values)
            sent.all()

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

    def _run_wave(self, gate: Gate, marks: Mapping[str, Mark]) -> None:
        runner, hosts, label = self._runner, gate.wave.hosts, gate.wave.label
        stop_if_interrupted(runner)
        if self._spec.compare:  # a host that an earlier run switched has no measurement from before
            switched = [host for host in hosts if self._found[host].journal.pending and self._has_older(host)]
            links = self._each(journal.restore, self._args(switched)).all()
            self._live |= {host: release_of(link) for host, link in links.items()}
            gate.measure_before(runner)
        self._touched += hosts
        self._wave = hosts
        wanted = ", ".join(sorted({self._name(host, marks[host].release) for host in hosts}))
        runner.say(f"{label}: switching {fold(hosts)} to {wanted}")
        moved = self._each(releases.switch, {host: (self._targets[host].into, marks[host]) for host in hosts})
        self._live |= {host: marks[host].release for host in moved.values}
        moved.all()
        Asker(runner.fleet)(releases.install, _manifests(self._to_repair(hosts)))
        if self._spec.soak and (gate.wave.cells or gate is not self._gates[-1]):
            runner.progress(f"{label}: soaking for {format_duration(self._spec.soak)}")
            runner.sleep(self._spec.soak)
            stop_if_interrupted(runner)
        gate.run(runner)
        self._each(journal.note, self._args(hosts), "gated").all()
        self._wave = ()

    def _abandon(self) -> list[str]:
        """Go back, or halt. Say where that leaves the hosts, and what to run next."""
        undo = f"`clusterctl rollout undo {shlex.quote(str(next(iter(self._targets.values())).into))}`"
        if not self._touched:
            self._states |= {host: "failed" for host in self._todo if not self._found[host].journal.pending}
            return ["no host was switched; apply again to retry"]
        touched = [host for host in self._todo if host in self._touched or self._found[host].journal.pending]
        if self._spec.on_failure == "halt":
            self._each(journal.note, self._args(self._wave), "failed")
            self._states |= {
                host: "failed" if host in self._wave else "live"
                for host in touched
                if self._live[host] == self._targets[host].release or host in self._wave
            }
            return [f"halted with {fold(touched)} switched; apply again to go on, or {undo} to go back"]
        self._runner.say(f"rolling back {fold(touched)}")
        with suppress(ClusterctlError):  # a host whose agent was lost may answer again
            self._runner.fleet.attach(touched, skip_unreachable=True)
        restored = self._each(journal.restore, self._args(touched))
        self._live |= {host: release_of(link) for host, link in restored.values.items()}
        self._states |= dict.fromkeys(restored.values, "rolled_back")
        self._states |= dict.fromkeys(restored.errors, "unrestored")
        ends = {host: [f"COULD NOT BE RESTORED: {each.message}"] for host, each in restored.errors.items()}
        ends |= {host: [f"rolled back to {self._name(host, self._live[host])}"] for host in restored.values}
        fix = f"fix {fold(restored.errors)}, then run {undo}" if restored.errors else "apply again to retry"
        return [list_reasons(ends), fix]

    def _commit(self) -> Done:
        committed = self._each(releases.commit, self._args(self._todo))
        self._states |= dict.fromkeys(committed.values, "live")
        if committed.errors:
            problem = "every gate passed, but not every host could record it; apply again"
            return self._done("failed", f"{problem}\n{list_reasons(committed.reasons)}")
        pruned = self._each(releases.prune, self._args(self._todo), self._spec.keep, timeout_s=DISK_TIMEOUT_S)
        if pruned.errors:
            self._runner.warn(f"old releases were not removed: {list_reasons(pruned.reasons)}")
        return self._done("ok")

    def _version(self, host: str, release: str | None) -> str | None:
        target = self._targets[host]
        given = target.spec.version if release == target.release else None
        return given or self._found[host].versions.get(release or "")

    def _name(self, host: str, release: str | None) -> str:
        version = self._version(host, release)
        return f"{version} ({release})" if version else release or "no release"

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
                version=self._version(host, self._live[host]),
            )
            for host, target in self._targets.items()
        )
        checks = tuple(check for gate in self._gates for check in gate.checks)
        return Done(status, error, checks=checks, deployments=deployments)


def _manifests(targets: Mapping[str, Target]) -> dict[str, tuple[Path, Manifest]]:
    return {host: (each.into, each.artifact.manifest) for host, each in targets.items()}


def _refuse_shared_folders(ask: Asker, targets: Mapping[str, Target]) -> None:
    ask(releases.claim, {host: (target.into, host) for host, target in targets.items()})
    owners = ask(releases.claimant, {host: (target.into,) for host, target in targets.items()})
    for host, owner in owners.items():
        if owner != host:
            sharing = fold(name for name in owners if owners[name] == owner)
            raise WorkError(
                f"{sharing} share the folder {targets[host].into}, so they cannot be switched one by one",
                hint="use a local disk, put {{ host.name }} in `into`, or roll out to one of them",
            )
