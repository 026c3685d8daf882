"""A playbook file, checked as far as that is possible without hosts."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.model.errors import InputError, suggest
from clusterctl.model.text import decode, read_bytes, strip_colour
from clusterctl.playbook.fields import suggest_key
from clusterctl.playbook.modifiers import Modifiers, PlaybookKeys, StepKeys
from clusterctl.playbook.nodes import Node, parse_yaml, typed
from clusterctl.playbook.reading import check, emptied, missing_namespace, nested_keys
from clusterctl.playbook.templates import as_text

MAX_PLAYBOOK_BYTES = 4 << 20
GROUP = "steps"
SHELL = "shell"
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# The names in each template namespace. None: they cannot be known before planning.
Names = Mapping[str, Collection[str] | None]
HOST_NAMES = (
    "name",
    "ip",
    "index",
    "labels",
    "arch",
    "accelerator",
    "gpus",
    "python",
    "versions",
    "topology_file",
)
RANK_NAMES = ("rank", "local", "local_size", "world_size", "gpu", "numa", "cpus", "nics")
_VERB_NAMES: dict[str, Collection[str] | None] = {"build": None, "rollout": None}  # seen inside those verbs

# Coloured keys show that the file was saved from a terminal. Any other colour code is part of a value.
_COLOURED_KEY = re.compile(r"(?m)^[ -]*(?:\x1b\[[0-9;]*m[ -]*)+(?:name|steps)(?:\x1b\[[0-9;]*m)*:")

VerbSpecs = Mapping[str, Any]  # by name, each with the type of its value as `spec`


@dataclass(frozen=True, slots=True)
class Playbook:
    name: str
    path: Path
    text: str
    root: Node
    vars: Mapping[str, Any]

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def unset_vars(self) -> list[str]:
        return [name for name, value in self.vars.items() if value is None]

    def require_vars(self) -> None:
        for name in self.unset_vars:
            raise self.root["vars"][name].error(f"the var '{name}' is required", f"pass --set {name}=VALUE")


def load_playbook(path: Path, verbs: VerbSpecs, settings: Sequence[str] = ()) -> Playbook:
    text = _read(path)
    root = parse_yaml(text, str(path))
    if not root.entries:
        raise root.error("a playbook is a mapping with `steps`", "`clusterctl init` writes examples")
    if (version := root.get("version")) and version.value not in (1, "1"):
        raise version.error(f"this clusterctl reads playbooks of version 1, not {version.plain()}")
    check(emptied(root.without("version"), [GROUP]).having(**_data_keys(root)), PlaybookKeys)
    declared = root["vars"].plain() or {} if root.get("vars") else {}
    names = {"vars": declared, "run": ("id", "dir"), "host": HOST_NAMES, "rank": RANK_NAMES}
    for key in Modifiers.model_fields.keys() & root.entries.keys():
        _check_names(root[key], names | _VERB_NAMES | {"matrix": None})
    _check_steps(root["steps"], verbs, names)
    name = root.get("name")
    return Playbook(
        name=path.stem if name is None or name.value is None else as_text(name.value),
        path=path.absolute(),
        text=text,
        root=root,
        vars=_override(declared, settings),
    )


def _read(path: Path) -> str:
    text = decode(read_bytes(path, "playbook", MAX_PLAYBOOK_BYTES), keep_colour=True)
    return strip_colour(text) if _COLOURED_KEY.search(text) else text


def verb_of(step: Node) -> str:
    """The verb of a step that has been checked."""
    return next(key for key in step.entries if key not in StepKeys.model_fields)


def _data_keys(node: Node) -> dict[str, Node]:
    return {key: node[key].as_data() for key in ("name", "description", "vars") if node.get(key)}


def _check_steps(steps: Node, verbs: VerbSpecs, names: Names) -> None:
    if not steps.items:
        raise steps.error(
            f"{steps.key}: expected a list of at least one step", "each step starts with '- name:'"
        )
    for step in steps.items:
        verb = _find_verb(step, verbs)
        keys = step.without(verb)
        check(keys.having(**_data_keys(keys)), StepKeys)
        inner = _with_matrix(step.get("matrix"), names) | ({verb: None} if verb in _VERB_NAMES else {})
        handed_down = _inner_names(step[verb]) if verb == GROUP else {}
        for node in keys.without("name", "matrix").entries.values():
            _check_names(node, inner | handed_down)
        if verb == GROUP:
            _check_steps(step[verb], verbs, inner)
        else:
            _check_verb(step, verb, verbs, inner)


def _inner_names(steps: Node) -> dict[str, Collection[str] | None]:
    """A group's modifiers are rendered inside its steps, so they may read what only those have."""
    return _VERB_NAMES | ({"matrix": None} if any(each.get("matrix") for each in steps.walk()) else {})


def _find_verb(step: Node, verbs: VerbSpecs) -> str:
    if not isinstance(step.value, dict):
        raise step.error(
            "a step is a mapping with a name and a verb", "write '- name: ...' and, below it, 'run: [...]'"
        )
    found = [key for key in step.entries if key not in StepKeys.model_fields]
    for key in found:
        if key != GROUP and key not in verbs:
            known = [*verbs, GROUP, *StepKeys.model_fields]
            raise step[key].error(f"unknown key '{key}'", suggest_key(key, known))
    if not found:
        raise step.error("this step has no verb", f"add one of {', '.join([*verbs, GROUP])}")
    if len(found) > 1:
        raise step[found[1]].error(
            f"this step has both '{found[0]}' and '{found[1]}'",
            "a step has one verb; start another with '- name:'",
        )
    return found[0]


def _check_verb(step: Node, verb: str, verbs: VerbSpecs, names: Names) -> None:
    spec = verbs[verb].spec
    if verb == SHELL:
        check(step[verb].as_data(), spec)
        return
    nested = nested_keys(spec)
    check(emptied(step[verb], nested), spec)
    pending = [step[verb]]
    while pending:
        node = pending.pop()
        if node.key in nested and node.items:
            _check_steps(node, verbs, names)
        elif children := node.items or list(node.entries.values()):
            pending += reversed(children)
        else:
            _check_names(node, names)


def _with_matrix(matrix: Node | None, names: Names) -> dict[str, Collection[str] | None]:
    if matrix is None or matrix.value is None:
        return dict(names)
    _check_names(matrix, names)
    outer = names.get("matrix", ())
    return {**names, "matrix": None if outer is None or matrix.template else [*outer, *matrix.entries]}


def _check_names(root: Node, names: Names) -> None:
    for node in root.walk():
        if not node.template:
            continue
        for space in sorted(node.template.namespaces - names.keys()):
            if space in (names["vars"] or ()):
                raise node.error(f"'{space}' is not defined here", f"did you mean 'vars.{space}'?")
            raise missing_namespace(node, space, list(names))
        for space, name in node.template.references:
            if (known := names[space]) is not None and name not in known:
                raise node.error(f"'{space}.{name}' is not defined", suggest(name, known))


def _override(declared: Mapping[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    values = dict(declared)
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError("expected VAR=VALUE", where=f"--set {name}")
        if name not in declared:
            raise InputError(
                "the playbook declares no such var", where=f"--set {name}", hint=suggest(name, declared)
            )
        values[name] = _setting(name, text, declared[name])
    return values


def _setting(name: str, text: str, default: Any) -> Any:
    """Text stays text, unless the var's default shows that it is a switch, a list or a mapping."""
    if isinstance(default, bool) and text.lower() in _SWITCH:
        return _SWITCH[text.lower()]  # as text, "False" and "no" would be true in a template
    if not isinstance(default, list | dict):
        return typed(text) if text else ""
    if isinstance(default, list) and not text.lstrip().startswith("["):
        return [typed(each) for each in map(str.strip, text.split(",")) if each]
    return parse_yaml(text, f"--set {name}").plain()
