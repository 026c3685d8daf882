"""A playbook file, checked as far as that is possible without hosts."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterctl.model.errors import InputError, suggest
from clusterctl.model.text import decode, read_bytes, resolve, strip_colour
from clusterctl.playbook.fields import suggest_key
from clusterctl.playbook.modifiers import Include, Modifiers, PlaybookKeys, StepKeys
from clusterctl.playbook.nodes import Node, parse_yaml, typed
from clusterctl.playbook.reading import check, emptied, missing_namespace, nested_keys
from clusterctl.playbook.templates import as_text

MAX_PLAYBOOK_BYTES = 4 << 20
MAX_INCLUDES = 1000
MAX_INCLUDE_DEPTH = 16
GROUP = "steps"
INCLUDE = "include"
SHELL = "shell"
HOST_KEY = "host"  # the matrix key that `each_host` adds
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
    text: str  # to store with a run: the included files follow it, as comments
    root: Node
    vars: Mapping[str, Any]
    included: Mapping[str, Node] = field(default_factory=dict)  # each included file, as a playbook
    folders: Mapping[str, Path] = field(default_factory=dict)  # of those files

    @property
    def folder(self) -> Path:
        return self.path.parent

    def folder_of(self, node: Node) -> Path:
        """What the files that `node` names are relative to."""
        return self.folders.get(node.file, self.folder)

    def include(self, step: Node) -> Node:
        return self.included[_included_file(step[INCLUDE])]

    @property
    def unset_vars(self) -> list[str]:
        return [name for name, value in self.vars.items() if value is None]

    def require_vars(self) -> None:
        for name in self.unset_vars:
            raise self.root["vars"][name].error(f"the var '{name}' is required", f"pass --set {name}=VALUE")


def load_playbook(path: Path, verbs: VerbSpecs, settings: Sequence[str] = ()) -> Playbook:
    text = _read(path)
    root = parse_yaml(text, str(path))
    checker = _Checker(verbs)
    checker.file(root, {"vars": (), "run": ("id", "dir"), "host": HOST_NAMES, "rank": RANK_NAMES})
    name = root.get("name")
    return Playbook(
        name=path.stem if name is None or name.value is None else as_text(name.value),
        path=path.absolute(),
        text=text + "".join(_as_comment(path, *each) for each in checker.texts.items()),
        root=root,
        vars=_override(declared_vars(root), settings),
        included=checker.included,
        folders={file: Path(file).absolute().parent for file in checker.included},
    )


def _as_comment(playbook: Path, file: str, text: str) -> str:
    lines = f"Included from {os.path.relpath(file, playbook.parent)}:", *text.splitlines()
    return "\n" + "".join(f"# {line}".rstrip() + "\n" for line in lines)


def declared_vars(root: Node) -> dict[str, Any]:
    return root["vars"].plain() or {} if root.get("vars") else {}


def _read(path: Path) -> str:
    text = decode(read_bytes(path, "playbook", MAX_PLAYBOOK_BYTES), keep_colour=True)
    return strip_colour(text) if _COLOURED_KEY.search(text) else text


def verb_of(step: Node) -> str:
    """The verb of a step that has been checked."""
    return next(key for key in step.entries if key not in StepKeys.model_fields)


def _data_keys(node: Node) -> dict[str, Node]:
    return {key: node[key].as_data() for key in ("name", "description", "vars") if node.get(key)}


def _included_file(include: Node) -> str:
    return str(resolve(Path(include.file).parent, as_text((include.get("file") or include).value)))


class _Checker:
    """Checks a playbook, and reads and checks the files that it includes."""

    def __init__(self, verbs: VerbSpecs) -> None:
        self.included: dict[str, Node] = {}
        self.texts: dict[str, str] = {}
        self._verbs = verbs
        self._chain: list[str] = []
        self._includes = self._bytes = 0

    def file(self, root: Node, outer: Names) -> None:
        if not root.entries:
            raise root.error("a playbook is a mapping with `steps`", "`clusterctl init` writes examples")
        if (version := root.get("version")) and version.value not in (1, "1"):
            raise version.error(f"this clusterctl reads playbooks of version 1, not {version.plain()}")
        check(emptied(root.without("version"), [GROUP]).having(**_data_keys(root)), PlaybookKeys)
        names = {**outer, "vars": [*(outer["vars"] or ()), *declared_vars(root)]}
        for key in {*Modifiers.model_fields, "fabric"} & root.entries.keys():
            _check_names(root[key], names | _VERB_NAMES | {"matrix": None})
        self._chain.append(root.file)
        self._steps(root[GROUP], names)
        self._chain.pop()

    def _steps(self, steps: Node, names: Names) -> None:
        if not steps.items:
            raise steps.error(
                f"{steps.key}: expected a list of at least one step", "each step starts with '- name:'"
            )
        for step in steps.items:
            verb = _find_verb(step, self._verbs)
            keys = step.without(verb)
            check(keys.having(**_data_keys(keys)), StepKeys)
            _check_combination(step, verb)
            inner = _with_matrix(step, names) | ({verb: None} if verb in _VERB_NAMES else {})
            handed_down = _inner_names(step[verb]) if verb in (GROUP, INCLUDE) else {}
            for node in keys.without("name", "matrix").entries.values():
                _check_names(node, inner | handed_down)
            if verb == GROUP:
                self._steps(step[verb], inner)
            elif verb == INCLUDE:
                self._include(step[verb], inner)
            else:
                self._verb(step[verb], verb, inner)

    def _verb(self, value: Node, verb: str, names: Names) -> None:
        spec = self._verbs[verb].spec
        if verb == SHELL:
            check(value.as_data(), spec)
            return
        nested = nested_keys(spec)
        check(emptied(value, nested), spec)
        pending = [value]
        while pending:
            node = pending.pop()
            if node.key in nested and node.items:
                self._steps(node, names)
            elif children := node.items or list(node.entries.values()):
                pending += reversed(children)
            else:
                _check_names(node, names)

    def _include(self, node: Node, names: Names) -> None:
        check(node.as_data(), Include)
        _check_names(node, names)
        if (node.get("file") or node).template:
            raise node.error("an included file's name cannot be a template", "include each file, with `when`")
        root = self._read(node)
        given = node["vars"].entries if node.get("vars") else {}
        declared, outer = declared_vars(root), list(names["vars"] or ())
        for name, value in given.items():
            if declared and name not in (*declared, *outer):
                raise value.error(f"{root.file} has no var '{name}'", suggest(name, declared))
        for name, value in declared.items():
            if value is None and name not in (*given, *outer):
                hint = f"write include: {{file: ..., vars: {{{name}: VALUE}}}}"
                raise node.error(f"{root.file} requires the var '{name}'", hint)
        self.file(root, {**names, "vars": [*outer, *given]})

    def _read(self, node: Node) -> Node:
        file = _included_file(node)
        chain = " -> ".join([*self._chain, file])
        if os.path.realpath(file) in map(os.path.realpath, self._chain):
            raise node.error(f"these files include each other in a cycle: {chain}")
        if len(self._chain) > MAX_INCLUDE_DEPTH:
            raise node.error(f"includes are nested past the limit of {MAX_INCLUDE_DEPTH}: {chain}")
        try:
            text = _read(Path(file))
        except InputError as error:
            raise node.error(
                f"{file}: {error.message}", "it is relative to the file that includes it"
            ) from None
        self._includes += 1
        self._bytes += len(text)
        if self._includes > MAX_INCLUDES or self._bytes > MAX_PLAYBOOK_BYTES:
            raise node.error(
                f"the includes pass the limit of {MAX_INCLUDES} files or {MAX_PLAYBOOK_BYTES >> 20}M of text"
            )
        if file not in self.included:
            root = parse_yaml(text, file)
            if root.items:
                root = Node({GROUP: root}, file, root.line)
            if fabric := root.get("fabric"):
                raise fabric.error("an included file cannot set `fabric`", "move it to the main playbook")
            self.included[file], self.texts[file] = root, text
        return self.included[file]


def _check_combination(step: Node, verb: str) -> None:
    each_host = step.get("each_host") and step["each_host"].value is not False
    if step.get("parallel") and not each_host:
        raise step["parallel"].error(
            "`parallel` goes with `each_host: true`", "without each_host, all hosts already run at once"
        )
    if each_host and (spares := step.get("retries") and step["retries"].get("spares")):
        raise spares.error("`spares` cannot go with `each_host`, which tests each host itself")
    if verb in (GROUP, INCLUDE) and step.get("expect"):
        raise step["expect"].error("a group has no outputs", "put `expect` on the step that writes them")


def _inner_names(steps: Node) -> dict[str, Collection[str] | None]:
    """A group's modifiers are rendered inside its steps, so they may read what only those have."""
    keys = {each.key for each in steps.walk()}
    return _VERB_NAMES | ({"matrix": None} if keys & {"matrix", "each_host", INCLUDE} else {})


def _find_verb(step: Node, verbs: VerbSpecs) -> str:
    if not isinstance(step.value, dict):
        raise step.error(
            "a step is a mapping with a name and a verb", "write '- name: ...' and, below it, 'run: [...]'"
        )
    found = [key for key in step.entries if key not in StepKeys.model_fields]
    for key in found:
        if key not in (GROUP, INCLUDE) and key not in verbs:
            known = [*verbs, GROUP, INCLUDE, *StepKeys.model_fields]
            raise step[key].error(f"unknown key '{key}'", suggest_key(key, known))
    if not found:
        raise step.error("this step has no verb", f"add one of {', '.join([*verbs, GROUP, INCLUDE])}")
    if len(found) > 1:
        raise step[found[1]].error(
            f"this step has both '{found[0]}' and '{found[1]}'",
            "a step has one verb; start another with '- name:'",
        )
    return found[0]


def _with_matrix(step: Node, names: Names) -> dict[str, Collection[str] | None]:
    own = [HOST_KEY] if step.get("each_host") else []
    matrix = step.get("matrix")
    if matrix and matrix.value is not None:
        _check_names(matrix, names)
        own += matrix.entries
    elif not own:
        return dict(names)
    outer = names.get("matrix", ())
    return {**names, "matrix": None if outer is None or (matrix and matrix.template) else [*outer, *own]}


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
                hint = suggest(name, known) if known else f"this playbook has no {space}"
                raise node.error(f"'{space}.{name}' is not defined", hint)


def _override(declared: Mapping[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    values = dict(declared)
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError("expected VAR=VALUE", where=f"--set {name}")
        if name not in declared:
            hint = suggest(name, declared) if declared else "this playbook has no vars"
            raise InputError("the playbook declares no such var", where=f"--set {name}", hint=hint)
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
