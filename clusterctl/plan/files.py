"""`copy`, `script` and `fetch`: files to the hosts, and back."""

import functools
import hashlib
import os
import threading
import time
from codecs import BOM_UTF8, BOM_UTF16_LE
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from clusterctl.fleet.files import copying, disk, fetching, transfer
from clusterctl.fleet.files.copying import Copied
from clusterctl.fleet.links import Answers, by_reason, list_reasons
from clusterctl.model.errors import WorkError
from clusterctl.model.launch import Rank
from clusterctl.model.records import HostOutcome
from clusterctl.model.text import decode, resolve
from clusterctl.model.units import format_duration, format_size
from clusterctl.plan.run import RunAction
from clusterctl.plan.verb import BoundRank, Command, Done, Runner, Scope, Verb
from clusterctl.playbook.fields import Size, Spec, Text, Texts, parsed
from clusterctl.playbook.nodes import Node

MAX_SCRIPT_BYTES = 1 << 20

Mode = Annotated[
    int, parsed(copying.parse_mode), WithJsonSchema({"type": ["string", "integer"], "title": "mode"})
]


class CopySpec(Spec):
    """Copy a file or folder to each host. What is already there and the same is left alone."""

    from_: Text = Field(alias="from", min_length=1, description="A file or folder, relative to the playbook.")
    to: Text = Field(
        min_length=1, description="Its path on the host. With a final /, the folder to put it in."
    )
    mode: Mode | None = Field(
        None, description="The mode of every file, such as 0644. Default: the source's."
    )


def _patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    if not patterns:
        raise ValueError("name at least one file")
    return tuple(map(fetching.check_pattern, patterns))


Patterns = Annotated[Texts, AfterValidator(_patterns)]


class FetchSpec(Spec):
    """Copy files from each host into the stored run."""

    files: Patterns = Field(description="Paths or globs on the host, absolute or relative to `cwd`.")
    max_size: Size = Field(
        fetching.MAX_SIZE_BYTES, description="The most to take from one host. Default: 1G."
    )


def _files_alone(value: Any) -> Any:
    return value if isinstance(value, dict) else {"files": value}


Fetch = Annotated[FetchSpec, BeforeValidator(_files_alone, json_schema_input_type=FetchSpec | Texts)]


def _command(words: tuple[str, ...]) -> tuple[str, ...]:
    if not (words and words[0]):
        raise ValueError("name a script")
    return words


Script = Annotated[Texts, AfterValidator(_command)]


def _folders(scope: Scope) -> dict[str, str]:
    """The step's working folder on each host."""
    run_dirs = {host.name: host.run_dir(scope.run_id) for host in scope.hosts}
    return {
        rank.host: rank.cwd if rank.cwd.startswith("~") else str(PurePosixPath(run_dirs[rank.host], rank.cwd))
        for rank in scope.first_ranks()
    }


def _exists(node: Node, scope: Scope, text: str) -> bool:
    """A plan made offline goes on without the file."""
    path = resolve(scope.folder, text)
    if os.path.lexists(path):
        return True
    if scope.fleet is not None:
        raise node.error(f"{path} does not exist", "it is read on the controller, relative to the playbook")
    scope.warn(f"{node.where}: {path} does not exist; apply will need it")
    return False


class _Deadline(threading.Event):
    """Set once the step is cancelled or its time is up."""

    def __init__(self, cancel: threading.Event, timeout_s: float | None) -> None:
        super().__init__()
        self._cancel, self.timeout_s, self._started = cancel, timeout_s, time.monotonic()

    @property
    def passed(self) -> bool:
        return self.timeout_s is not None and time.monotonic() - self._started > self.timeout_s

    def is_set(self) -> bool:
        return self._cancel.is_set() or self.passed


def _done(runner: Runner, answers: Answers[Copied], deadline: _Deadline) -> Done:
    if deadline.passed:
        late = WorkError(f"timed out after {format_duration(deadline.timeout_s or 0)}")
        answers.errors.update(
            {host: late for host, each in answers.errors.items() if each.message == "interrupted"}
        )
    for line in copying.summary(answers.values):
        runner.say(line)
    for line in by_reason((host, text) for host, each in answers.values.items() for text in each.warnings):
        runner.warn(line)
    failed: Literal["failed", "stopped"] = "stopped" if runner.cancel.is_set() else "failed"
    outcomes = [HostOutcome(host, "ok") for host in answers.values]
    outcomes += [HostOutcome(host, failed, error.message) for host, error in answers.errors.items()]
    hints = dict.fromkeys(f"\n  hint: {error.hint}" for error in answers.errors.values() if error.hint)
    changed = any(each.changed for each in answers.values.values())
    return Done(
        "failed" if answers.errors else "ok" if changed else "unchanged",
        list_reasons(answers.reasons) + "".join(hints) or None,
        outcomes=tuple(outcomes),
        details={"files": copying.to_json(answers)},
    )


class CopyAction:
    ranks: Sequence[Rank] = ()

    def __init__(self, node: Node, scope: Scope) -> None:
        self._folder, self._timeout_s = scope.folder, scope.timeout_s
        self._places: dict[tuple[str, int | None], dict[str, tuple[str, str]]] = defaultdict(dict)
        folders = _folders(scope)
        specs = {host.name: scope.read(node, CopySpec, host) for host in scope.hosts}
        for host, spec in specs.items():
            self._places[spec.from_, spec.mode][host] = folders[host], spec.to
        self._spec = specs[scope.hosts[0].name]
        for text, _ in self._places:
            _exists(node["from"], scope, text)

    def describe(self) -> Mapping[str, Any]:
        mode = {"mode": f"{self._spec.mode:04o}"} if self._spec.mode else {}
        return {"from": self._spec.from_, "to": self._spec.to, **mode}

    def digests(self) -> list[str]:
        """Of what would be copied now."""
        return [copying.read_source(text, self._folder, mode).manifest.digest for text, mode in self._places]

    def execute(self, runner: Runner) -> Done:
        deadline = _Deadline(runner.cancel, self._timeout_s)
        answers: Answers[Copied] = Answers({}, {})
        for (text, mode), places in self._places.items():
            runner.progress(f"reading {text}")
            source = copying.read_source(text, self._folder, mode)
            done = copying.to_hosts(runner.fleet, source, places, runner.progress, deadline)
            answers.values.update(done.values)
            answers.errors.update(done.errors)
        return _done(runner, answers, deadline)


class FetchAction:
    ranks: Sequence[Rank] = ()

    def __init__(self, node: Node, scope: Scope) -> None:
        folders = _folders(scope)
        specs = {host.name: scope.read(node, Fetch, host) for host in scope.hosts}
        self._wanted = {host: (folders[host], spec.files) for host, spec in specs.items()}
        self._spec = specs[scope.hosts[0].name]
        self._timeout_s = scope.timeout_s
        # The cells of a matrix fetch the same names, and must not overwrite each other.
        values = [f"{key}={value}" for key, value in scope.matrix.items() if key != "host"]
        self._cell = [quote(",".join(values), safe="=,")[:200]] if values else []

    def describe(self) -> Mapping[str, Any]:
        return {"files": list(self._spec.files), "max_size": format_size(self._spec.max_size)}

    def execute(self, runner: Runner) -> Done:
        deadline = _Deadline(runner.cancel, self._timeout_s)
        folder = runner.store.files_dir(runner.run_id).joinpath(*self._cell)
        answers = fetching.from_hosts(
            runner.fleet,
            self._wanted,
            folder,
            self._spec.max_size,
            runner.progress,
            deadline,
            keep_older=True,
        )
        done = _done(runner, answers, deadline)
        return done if done.status == "failed" else replace(done, status="ok")


@dataclass(frozen=True, slots=True)
class ScriptAction(RunAction):
    scripts: Mapping[str, Mapping[str, bytes]]  # for each host, by their paths there

    def execute(self, runner: Runner) -> Done:
        args = {host: (files,) for host, files in self.scripts.items()}
        try:
            sent = runner.fleet.each(transfer.put_files, args, 0o700, cancel=runner.cancel)
            for line in by_reason((host, error.message) for host, error in sent.errors.items()):
                runner.warn(f"cannot send the script to {line}")  # those hosts fail in the launch, alone
            return RunAction.execute(self, runner)
        finally:
            runner.fleet.each(_remove_scripts, {host: (list(files),) for host, (files,) in args.items()})


def _remove_scripts(names: Sequence[str]) -> None:
    for folder in {Path(name).parent for name in names}:
        disk.remove(folder)
        with suppress(OSError):  # the run's folder, unless it holds something
            folder.parent.rmdir()


def _script(node: Node, scope: Scope) -> ScriptAction:
    scripts: dict[str, dict[str, bytes]] = defaultdict(dict)

    @functools.cache
    def read(name: str) -> tuple[bytes, str]:
        """With its hash. That is part of the command, so a build notices a changed script."""
        data = _read_script(node, scope, name)
        return data, hashlib.sha256(data).hexdigest()[:12]

    def command(bound: BoundRank) -> Command:
        name, *args = scope.read(node, Script, bound)
        data, mark = read(name)
        path = f"{bound.host.run_dir(scope.run_id)}/.script-{mark}/{PurePosixPath(name).name}"
        scripts[bound.host.name][path] = data
        return Command((*(() if data.startswith((b"#!", b"\x7fELF")) else ("bash",)), path, *args))

    return ScriptAction(scope.launch(command), scripts)


def _read_script(node: Node, scope: Scope, name: str) -> bytes:
    path = resolve(scope.folder, name)
    if not os.path.lexists(path) and len(name.split()) > 1:
        raise node.error(
            "`script` takes the name of a file, and there is none with this name",
            "write a list for arguments, as in [./test.sh, --fast], or use `shell` for commands",
        )
    if not _exists(node, scope, name):
        return b"#!"
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise node.error(f"{path} is not a file that can be read")
    if path.stat().st_size > MAX_SCRIPT_BYTES:
        raise node.error(
            f"{path} is over the limit of {format_size(MAX_SCRIPT_BYTES)}", "use `copy` and `run`"
        )
    data = path.read_bytes()
    text = decode(data, keep_colour=True)
    # A shell takes a CR or a byte order mark for part of a command. A program or a payload is left alone.
    from_windows = b"\r\n" in data or b"\n" not in data or data.startswith((BOM_UTF8, BOM_UTF16_LE))
    return text.encode() if from_windows and "\0" not in text and "\ufffd" not in text else data


COPY = Verb(CopySpec, CopyAction, "Copy a file or folder to each host, unless it is there already.")
SCRIPT = Verb(Script, _script, "Send a script from the controller and run it. A list gives it arguments.")
FETCH = Verb(Fetch, FetchAction, "Copy files from each host into the stored run.")
