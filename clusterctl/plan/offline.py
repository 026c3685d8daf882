"""Work on playbook files that needs no cluster: planning them, checking them, and writing the examples."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import clusterctl
from clusterctl.model.errors import InputError
from clusterctl.plan.hosts import OfflineInventory
from clusterctl.plan.planner import Plan, Planner
from clusterctl.plan.verbs import VERBS
from clusterctl.playbook.hosts import parse_hosts
from clusterctl.playbook.loading import Playbook, load_playbook

PLANNED_RUN_ID = "<run>"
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


def plan_offline(
    playbook: Playbook, hosts: str | None = None, topology: Path | None = None, fabric: Path | None = None
) -> Plan:
    only = parse_hosts(hosts) if hosts is not None else None
    return Planner(playbook, OfflineInventory(only, topology), PLANNED_RUN_ID, fabric=fabric).plan()


def rehearse(playbook: Playbook) -> None:
    """Raise whatever mistake shows without knowing the hosts."""
    Planner(playbook, OfflineInventory(), PLANNED_RUN_ID, rehearsal=True).plan()


def validate(paths: Sequence[Path], settings: Sequence[str]) -> Validation:
    return Validation([_validate(path, settings) for path in paths])


def _validate(path: Path, settings: Sequence[str]) -> ValidatedPlaybook:
    try:
        playbook = load_playbook(path, VERBS, settings)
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
