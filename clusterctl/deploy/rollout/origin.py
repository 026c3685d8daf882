"""Where a rollout's bytes come from: an earlier build, a folder or an archive."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clusterctl.deploy import artifacts
from clusterctl.deploy.artifacts import Artifact
from clusterctl.deploy.build.step import BuildAction, Built
from clusterctl.deploy.hostwork import Asker, Prober, look_at
from clusterctl.deploy.platform import Platform
from clusterctl.deploy.rollout import archives, releases
from clusterctl.deploy.rollout.spec import RolloutSpec
from clusterctl.fleet.files import disk, manifest
from clusterctl.model.errors import InputError, WorkError, suggest
from clusterctl.plan.verb import Scope
from clusterctl.playbook.nodes import Node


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


class FromBuild:
    def __init__(self, node: Node, scope: Scope, specs: Mapping[str, RolloutSpec]) -> None:
        self._specs = specs
        self._name = next(iter(specs.values())).artifact or ""
        builds = [
            (cell, cell.action)
            for cell in scope.earlier
            if isinstance(cell.action, BuildAction)
            and all(scope.matrix.get(key, value) == value for key, value in cell.matrix.items())
        ]
        named = [(cell, action) for cell, action in builds if action.name == self._name]
        if (
            not named
            and scope.fleet is None
            and any(cell.verb == "build" and not cell.action for cell in scope.earlier)
        ):
            scope.warn(f"no planned step builds '{self._name}'; a skipped one may, on the real hosts")
            return
        if not named:
            hint = (
                suggest(self._name, [action.name for _, action in builds])
                if builds
                else "add one, or use `from`"
            )
            raise node["artifact"].error(f"no earlier step builds '{self._name}'", hint)
        last = named[-1][0]
        if any(
            (cell.name, cell.groups) == (last.name, last.groups) and cell.matrix != last.matrix
            for cell, _ in named
        ):
            raise node["artifact"].error(
                f"each cell of the matrix of '{last.name}' builds a '{self._name}'",
                "put the matrix value in the build's name",
            )
        # A host takes the last build that was for it, and any other host the last build of all.
        self._builds = {
            host: next((action for cell, action in reversed(named) if host in cell.hosts), named[-1][1])
            for host in specs
        }

    def python(self, host: str) -> str | None:
        specs = self._builds[host].specs
        return self._specs[host].python or specs.get(host, next(iter(specs.values()))).python

    def open(self, ask: Asker, prober: Prober, stack: ExitStack, *, planning: bool) -> dict[str, Artifact]:
        """Each host's artifact. While planning, the build has not run, and only its cache can tell."""
        built = {each: each.cached(ask) if planning else each.built for each in set(self._builds.values())}
        if not all(built.values()):
            raise WorkError(f"the build of '{self._name}' did not succeed, so there is nothing to roll out")
        choices = {host: built[action] for host, action in self._builds.items()}
        made = {
            host: each.artifact
            for host, forms in choices.items()
            for each in forms
            if host in each.group.hosts or len(forms) == 1
        }
        others = prober.platforms(ask, {host: self.python(host) for host in self._specs if host not in made})
        return made | {host: self._alike(host, each, choices[host]) for host, each in others.items()}

    def _alike(self, host: str, platform: Platform, forms: list[Built]) -> Artifact:
        alike = [each.artifact for each in forms if each.group.platform == platform]
        if len(alike) != 1:
            raise WorkError(
                f"'{self._name}' has several builds, and none clearly fits {host} ({platform})",
                hint="add this host to the build's `hosts`",
            )
        return alike[0]


class FromPath:
    def __init__(self, node: Node, scope: Scope, specs: Mapping[str, RolloutSpec]) -> None:
        self._specs = specs
        self._paths: dict[tuple[str | None, ...], Path] = {}
        for spec in specs.values():
            if _identity(spec) not in self._paths:
                path = look_at(node["from"], scope, spec.from_ or "", partial(_inspect, spec=spec))
                self._paths[_identity(spec)] = path

    def python(self, host: str) -> str | None:
        return self._specs[host].python

    def open(self, ask: Asker, prober: Prober, stack: ExitStack, *, planning: bool) -> dict[str, Artifact]:
        """Each host's artifact, which lasts as long as `stack`."""
        distinct = {_identity(spec): spec for spec in self._specs.values()}
        opened = {key: _open(self._paths[key], spec, stack) for key, spec in distinct.items()}
        return {host: opened[_identity(spec)] for host, spec in self._specs.items()}


def _identity(spec: RolloutSpec) -> tuple[str | None, ...]:
    return spec.from_, spec.subdir, spec.sha256, spec.compat.torch


def _inspect(path: Path, spec: RolloutSpec) -> None:
    if not path.is_dir():
        if not path.is_file():
            raise InputError("it is neither a folder nor a file")
        entries = archives.inspect(path, spec.sha256)
        prefix = "" if spec.subdir in (None, ".") else f"{spec.subdir}/"
        entries = [entry for entry in entries if entry.path.startswith(prefix)]
    elif spec.sha256:
        raise InputError("`sha256` is for an archive, and this is a folder")
    else:
        entries = manifest.listing(path / (spec.subdir or ""))
    if not any(entry.kind == "file" for entry in entries):
        raise InputError("it holds no files" + (f" under {spec.subdir}" if spec.subdir else ""))


def _open(path: Path, spec: RolloutSpec, stack: ExitStack) -> Artifact:
    root = path
    if not path.is_dir():
        root = stack.enter_context(artifacts.workspace())
        archives.unpack(path, spec.sha256, root)
    root /= spec.subdir or ""
    with disk.explained():
        found = manifest.scan(root)
    if not found.files:
        raise WorkError(f"{path} holds no files any more")
    return Artifact(path.resolve().name, root, found, spec.compat.torch or "")
