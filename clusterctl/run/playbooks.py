"""Work on playbook files that needs no cluster: checking them, and writing the examples."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import clusterctl
from clusterctl.model.errors import InputError

EXAMPLE_FOLDERS = ("playbooks", "topology", "dashboards")


@dataclass(frozen=True, slots=True)
class ValidatedPlaybook:
    path: str
    ok: bool
    error: str | None = None
    required_vars: Sequence[str] = ()  # those without a value, which keep it from being planned


@dataclass(frozen=True, slots=True)
class Validation:
    playbooks: Sequence[ValidatedPlaybook]

    @property
    def exit_code(self) -> int:
        return 0 if all(each.ok for each in self.playbooks) else InputError.exit_code


@dataclass(frozen=True, slots=True)
class Examples:
    written: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # there already, and different


def validate(paths: Sequence[Path], settings: Sequence[str]) -> Validation:
    return Validation([_validate(path, settings) for path in paths])


def _validate(path: Path, settings: Sequence[str]) -> ValidatedPlaybook:
    from clusterctl.run.apply import rehearse
    from clusterctl.run.run import load

    try:
        playbook = load(path, settings)
        if not playbook.unset_vars:
            rehearse(playbook)
    except InputError as error:
        return ValidatedPlaybook(str(path), False, str(error))
    return ValidatedPlaybook(str(path), True, required_vars=playbook.unset_vars)


def write_examples(folder: Path, *, force: bool) -> Examples:
    package = Path(clusterctl.__file__).parent
    in_wheel = package / "examples"
    examples, done = in_wheel if in_wheel.is_dir() else package.parent, Examples()
    for source in sorted(path for name in EXAMPLE_FOLDERS for path in (examples / name).rglob("*")):
        target = folder / source.relative_to(examples)
        if not source.is_file() or "__pycache__" in source.parts:
            continue
        if not target.exists() or (force and target.read_bytes() != source.read_bytes()):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
            done.written.append(str(target))
        elif target.read_bytes() != source.read_bytes():
            done.kept.append(str(target))
    return done
