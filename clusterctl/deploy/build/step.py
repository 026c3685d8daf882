"""`build`: compile once for each platform, and keep the artifact under the key of what went in."""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clusterctl.deploy import artifacts
from clusterctl.deploy.artifacts import Artifact
from clusterctl.deploy.build import recipe as build_recipe
from clusterctl.deploy.build.builder import BuildGroup, compile_on_builder, script_digests
from clusterctl.deploy.build.recipe import BuildSpec
from clusterctl.deploy.hostwork import (
    Asker,
    Prober,
    look_at,
    own_keys,
    read_each,
)
from clusterctl.deploy.platform import Platform
from clusterctl.fleet.files import disk, manifest, transfer
from clusterctl.fleet.files.manifest import Manifest
from clusterctl.fleet.names import match
from clusterctl.model.errors import ClusterctlError, InputError, UnreachableError, WorkError
from clusterctl.model.hosts import Host, fold
from clusterctl.model.launch import Rank
from clusterctl.model.records import BuildRecord
from clusterctl.plan.verb import Cell, Done, Runner, Scope, Verb
from clusterctl.playbook.hosts import parse_hosts
from clusterctl.playbook.nodes import Node

ALWAYS_EXCLUDED = (".git", "__pycache__")
LOCK_WAIT_S = 6 * 3600  # for another run's build of the same thing


@dataclass(frozen=True, slots=True)
class Built:
    group: BuildGroup
    artifact: Artifact


class _Unseen(dict[str, str]):
    """Labels in an offline plan. Like the platform they are placeholders, so the artifact is still known."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> str:
        return f"<{key}>"


class BuildAction:
    ranks: Sequence[Rank] = ()

    def __init__(self, node: Node, scope: Scope) -> None:
        if scope.fleet is None:
            scope = scope.narrow([replace(host, labels=_Unseen(host.labels)) for host in scope.hosts])
        self._node, self._scope = node, scope
        keys = own_keys(node, "steps")
        unknown = build_recipe.namespace("<name>", "<python>")
        first = scope.narrow(scope.hosts[:1], build=unknown).read(keys, BuildSpec, scope.hosts[0])
        self.name = first.name
        self._builders = _named_builders(node, scope, first)
        everyone = list({host.name: host for host in (*scope.hosts, *self._builders)}.values())
        wide = scope.narrow(everyone, build=build_recipe.namespace(self.name, first.python))
        self.specs = read_each(keys, wide, BuildSpec, same=("name", "source", "exclude", "builder"))
        self._prober = Prober(wide)
        self._exclude = (*ALWAYS_EXCLUDED, *first.exclude)
        self._source = look_at(
            node["source"], scope, first.source, lambda path: manifest.listing(path, self._exclude)
        )
        # Any host's commands may hold a mistake; the first one's are shown.
        self._preview, *_ = (self._plan(host) for host in self._builders or scope.hosts)
        self.built: list[Built] = []

    def describe(self) -> Mapping[str, Any]:
        return {
            "artifact": self.name,
            "source": str(self._source),
            "builder": fold(host.name for host in self._builders) or "one host of each platform",
            "outputs": list(self.specs[self._scope.hosts[0].name].outputs),
            "steps": list(self._preview),
        }

    def execute(self, runner: Runner) -> Done:
        self.built = []
        runner.progress("finding each host's platform")
        source, groups = self._survey(Asker(runner.fleet, runner.cancel))
        with ThreadPoolExecutor(len(groups)) as pool:
            futures = [pool.submit(self._converge, group, source, runner) for group in groups]
        records, errors = [], []
        for future in futures:
            try:
                built, record = future.result()
                self.built.append(built)
                records.append(record)
            except ClusterctlError as error:
                errors.append(str(error))
        if errors:
            self.built = []
            return Done("failed", "\n".join(errors), builds=tuple(records))
        return Done("unchanged" if all(each.cached for each in records) else "ok", builds=tuple(records))

    def cached(self, ask: Asker) -> list[Built]:
        """What `execute` would find in the cache now: every group's artifact, or none."""
        _, groups = self._survey(ask)
        found = [Built(group, artifact) for group in groups if (artifact := artifacts.find(group.key))]
        return found if len(found) == len(groups) else []

    def _survey(self, ask: Asker) -> tuple[Manifest, list[BuildGroup]]:
        platforms = self._prober.platforms(ask, {host: spec.python for host, spec in self.specs.items()})
        with disk.explained():
            source = manifest.scan(self._source, self._exclude)
        return source, self._groups(source, platforms, ask)

    def _plan(self, host: Host, **known: Any) -> tuple[Cell, ...]:
        build = build_recipe.namespace(self.name, self.specs[host.name].python, **known)
        return build_recipe.plan(self._node, self._scope, host, build)

    def _groups(self, source: Manifest, platforms: Mapping[str, Platform], ask: Asker) -> list[BuildGroup]:
        run_id = self._scope.run_id
        members: dict[tuple[Platform, str], list[Host]] = defaultdict(list)
        for host in self._scope.hosts:
            platform = platforms[host.name]
            builder = self._builder(host, platforms)
            recipe = build_recipe.fingerprint(self._plan(builder, platform=platform), builder, run_id)
            members[platform, recipe].append(host)
        groups = []
        for (platform, recipe), hosts in members.items():
            builder = self._builder(hosts[0], platforms)
            own = platforms[builder.name]
            slot = hashlib.sha256(json.dumps([self.name, platform.identity, recipe]).encode()).hexdigest()[
                :16
            ]
            folder = f"{builder.state_dir}/builds/{slot}"
            cells = self._plan(builder, folder=folder, platform=platform, builder=own)
            setting = [own.flags.replace(run_id, ""), script_digests(ask, builder, cells, folder)]
            key = artifacts.build_key(source, [self.name, recipe, setting], platform, own)
            groups.append(
                BuildGroup(
                    tuple(host.name for host in hosts), platform, builder, own.torch, key, Path(folder), cells
                )
            )
        return groups

    def _builder(self, host: Host, platforms: Mapping[str, Platform]) -> Host:
        wanted = platforms[host.name]
        able = [each for each in self._builders if platforms[each.name].arch == wanted.arch]
        if self._builders and not able:
            raise WorkError(
                f"{host.name} is {wanted.arch}, and no `builder` host is",
                hint="name a builder for each CPU type",
            )
        likeness = {
            each.name: sum(
                value == wanted.identity[key] for key, value in platforms[each.name].identity.items()
            )
            for each in able
        }
        return max(able, key=lambda each: likeness[each.name], default=host)

    def _converge(self, group: BuildGroup, source: Manifest, runner: Runner) -> tuple[Built, BuildRecord]:
        started = time.monotonic()
        artifact = _cached(group, runner)
        cached = artifact is not None
        if artifact is None:
            lock = f"build-{group.folder.name}"
            ask, what = Asker(runner.fleet, runner.cancel), f"another build of {self.name}"
            with ask.holding([group.builder.name], lock, LOCK_WAIT_S, what, runner.say):
                artifact = _cached(group, runner)  # that other build may have been this very one
                cached = artifact is not None
                artifact = artifact or self._build(group, source, runner)
        self._check_outputs(group, artifact.manifest)
        took_s = time.monotonic() - started
        record = BuildRecord(
            self.name,
            artifact.manifest.release,
            str(group.platform),
            artifact.builder,
            group.hosts,
            cached,
            took_s,
        )
        return Built(group, artifact), record

    def _build(self, group: BuildGroup, source: Manifest, runner: Runner) -> Artifact:
        host, folder = group.builder.name, group.folder
        made = compile_on_builder(group, self._source, source, runner)
        self._check_outputs(group, made)
        with artifacts.workspace() as workspace:
            pieces = transfer.prepare(workspace / "files", made.entries)
            transfer.fetch(runner.fleet, host, folder / "out", pieces, workspace / "files", runner.cancel)
            transfer.verify(workspace / "files", made.entries)
            artifact = Artifact(self.name, workspace / "files", made, group.torch, host)
            artifact = artifacts.keep(group.key, artifact, group.platform)
        Asker(runner.fleet, runner.cancel)(disk.remove, [host], folder)
        return artifact

    def _check_outputs(self, group: BuildGroup, made: Manifest) -> None:
        built = f"the build on {group.builder.name} succeeded, but"
        if not made.files:
            how = (
                "add install() rules, or name {{ build.out }} as an output folder in `defines`"
                if self.specs[group.hosts[0]].cmake
                else "put the files into {{ build.out }}"
            )
            raise WorkError(f"{built} its artifact is empty", hint=how)
        patterns = dict.fromkeys(each for host in group.hosts for each in self.specs[host].outputs)
        if absent := [pattern for pattern in patterns if not made.has(pattern)]:
            raise WorkError(
                f"{built} its artifact lacks these outputs: {', '.join(absent)}",
                hint="a stage or a device target may have been skipped silently",
            )


def _cached(group: BuildGroup, runner: Runner) -> Artifact | None:
    try:
        return artifacts.find(group.key)
    except disk.DamagedDocument as error:
        runner.warn(f"{error.message}, so it is built again")
        return None


def _named_builders(node: Node, scope: Scope, spec: BuildSpec) -> Sequence[Host]:
    if spec.builder is None:
        return ()
    try:
        selector = parse_hosts(spec.builder, scope.folder)
    except InputError as error:
        raise node["builder"].error(error.message, error.hint) from None
    if scope.fleet is None:
        known = {host.name: host for host in scope.hosts}
        names = match(selector, known) if selector.names else ()
        return [known.get(name) or Host(name, "<ip>") for name in names] or scope.hosts[:1]
    hosts = scope.fleet.attach(
        match(selector, scope.fleet.members), skip_unreachable=not selector.names
    ).hosts
    if not hosts:
        raise UnreachableError("no `builder` host answers", hint="see `clusterctl nodes`")
    return hosts


VERB = Verb(BuildSpec, BuildAction, "Build an artifact once for each platform among the hosts.")
