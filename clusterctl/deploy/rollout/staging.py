"""All that a rollout does before the first switch. None of it touches what is live."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from clusterctl.deploy.artifacts import Artifact
from clusterctl.deploy.hostwork import Asker, Prober
from clusterctl.deploy.rollout import binaries, compat, envscript, releases
from clusterctl.deploy.rollout.spec import RolloutSpec
from clusterctl.fleet.files import disk, transfer
from clusterctl.fleet.files.manifest import Manifest
from clusterctl.fleet.links import list_reasons
from clusterctl.model.errors import WorkError
from clusterctl.model.hosts import fold
from clusterctl.plan.verb import Runner

COMPAT_HINT = (
    "the check sees this step's `source`, `env` and `python`; `compat.allow_missing` and "
    "`compat.allow_undefined` allow what is there only when a job runs"
)


@dataclass(frozen=True, slots=True)
class Target:
    """What one host is to get."""

    into: Path
    artifact: Artifact
    python: str | None
    spec: RolloutSpec

    @property
    def release(self) -> str:
        return self.artifact.manifest.release

    @property
    def folder(self) -> str:
        return str(releases.release_dir(self.into, self.release))


def refuse_shared_folders(ask: Asker, targets: Mapping[str, Target]) -> None:
    ask(releases.claim, {host: (target.into, host) for host, target in targets.items()})
    owners = ask(releases.claimant, {host: (target.into,) for host, target in targets.items()})
    for host, owner in owners.items():
        if owner != host:
            sharing = fold(name for name in owners if owners[name] == owner)
            raise WorkError(
                f"{sharing} share the folder {targets[host].into}, so they cannot be switched one by one",
                hint="use a local disk, put {{ host.name }} in `into`, or roll out to one of them",
            )


def deliver(runner: Runner, targets: Mapping[str, Target], sent_bytes: Counter[str]) -> None:
    """Send each host what it lacks. What arrives before a failure is kept for the next try."""
    runner.progress("finding what each host lacks")
    lacking = Asker(runner.fleet, runner.cancel)(releases.begin, _manifests(targets))
    for root in dict.fromkeys(target.artifact.root for target in targets.values()):
        wanted = {
            host: (releases.incoming_dir(target.into, target.release), lacking[host])
            for host, target in targets.items()
            if target.artifact.root == root
        }
        sent = transfer.send(runner.fleet, root, wanted, runner.progress, runner.cancel)
        sent_bytes.update(sent.values)
        sent.all()


def install(ask: Asker, targets: Mapping[str, Target]) -> None:
    ask(releases.install, _manifests(targets))


def _manifests(targets: Mapping[str, Target]) -> dict[str, tuple[Path, Manifest]]:
    return {host: (each.into, each.artifact.manifest) for host, each in targets.items()}


def check_compatibility(runner: Runner, prober: Prober, targets: Mapping[str, Target]) -> None:
    ask = Asker(runner.fleet, runner.cancel)
    surveys: dict[tuple[Path, tuple[str, ...]], tuple[binaries.Binary, ...]] = {}
    needs = {}
    for host, target in targets.items():
        artifact, allowed = target.artifact, target.spec.compat
        if (artifact.root, allowed.skip) not in surveys:
            with disk.explained():
                surveys[artifact.root, allowed.skip] = binaries.survey(
                    artifact.root, artifact.manifest, allowed.skip
                )
            if allowed.skip:
                runner.warn(f"not checked: {', '.join(allowed.skip)}, which `compat` skips")
        if found := surveys[artifact.root, allowed.skip]:
            needs[host] = compat.Needs(found, artifact.torch, allowed.allow_missing, allowed.allow_undefined)
    runner.progress("checking compatibility")
    platforms = prober.platforms(ask, {host: targets[host].python for host in needs})
    commands = {
        host: compat.trace_argv(
            each,
            platforms[host],
            targets[host].folder,
            envscript.library_dirs(targets[host].artifact.manifest),
        )
        for host, each in needs.items()
    }
    traces = prober.stdout(ask, commands, "check the libraries")
    findings = {
        host: compat.judge(each, platforms[host], targets[host].folder, traces[host])
        for host, each in needs.items()
    }
    if any(each.problems for each in findings.values()):
        reasons = list_reasons({host: each.problems for host, each in findings.items()})
        raise WorkError(f"the release is not compatible\n{reasons}", hint=COMPAT_HINT)
    unchecked = defaultdict(list)
    for host, each in findings.items():
        for what in each.unchecked:
            unchecked[what].append(host)
    for what, hosts in unchecked.items():
        runner.warn(f"not checked on {fold(hosts)}: {what}")
