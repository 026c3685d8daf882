"""What `build` and `rollout` share: reading their keys, and probing hosts in the step's environment."""

import copy
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from clusterctl.deploy.platform import TARGET_LABEL, Platform, parse_probe, probe_argv
from clusterctl.fleet.files.transfer import DISK_TIMEOUT_S
from clusterctl.fleet.fleet import Fleet
from clusterctl.fleet.links import list_reasons
from clusterctl.fleet.locks import HostsBusy
from clusterctl.model.binding import Binding
from clusterctl.model.errors import InputError, WorkError
from clusterctl.model.launch import EnvValue, Launch, Output, PathEdit, Rank
from clusterctl.model.records import StepRecord
from clusterctl.model.text import resolve
from clusterctl.plan.failure import explain
from clusterctl.plan.verb import Command, Runner, Scope
from clusterctl.playbook.nodes import Node

T = TypeVar("T")
ASK_TIMEOUT_S = 600


def own_keys(node: Node, nested: str) -> Node:
    """Without its nested steps, whose shell text must not be taken for templates."""
    return node.having(**{nested: []}) if (steps := node.get(nested)) and steps.items else node


def read_each(node: Node, scope: Scope, kind: type[T], same: Sequence[str]) -> dict[str, T]:
    """The verb's keys for each host. Those named in `same` may not differ between hosts."""
    specs = {host.name: scope.read(node, kind, host) for host in scope.hosts}
    first, *others = specs.values()
    for key in same:
        if any(getattr(other, key) != getattr(first, key) for other in others):
            raise node[key].error(f"`{key}` must be the same for every host", "use a step for each value")
    return specs


def look_at(node: Node, scope: Scope, text: str, inspect: Callable[[Path], object]) -> Path:
    """Find a controller's file or folder, and report what is wrong with it before anything starts."""
    path = resolve(scope.folder, text)
    try:
        path.stat()
        inspect(path)
    except OSError as error:
        problem = f"{node.key}: cannot read {error.filename or path}: {error.strerror}"
        if scope.fleet is not None or not isinstance(error, FileNotFoundError):
            raise node.error(problem, "it is read on the controller, relative to the playbook") from None
        scope.warn(f"{node.where}: {problem}; apply will need it")
    except InputError as error:
        raise node.error(f"{error.where or path}: {error.message}", error.hint) from None
    return path


def stop_if_interrupted(runner: Runner) -> None:
    if runner.cancel.is_set():
        raise WorkError("interrupted")


def first_failure(runner: Runner, records: Sequence[StepRecord]) -> StepRecord | None:
    stop_if_interrupted(runner)
    return next((record for record in records if record.status == "failed"), None)


@dataclass(frozen=True, slots=True)
class Asker:
    """A fleet, with the event that ends a wait for its hosts. While planning, a signal does that itself."""

    fleet: Fleet
    cancel: threading.Event = field(default_factory=threading.Event)

    def __call__(
        self, function: Callable[..., T], hosts: Iterable[str] | Mapping[str, tuple[Any, ...]], *args: Any
    ) -> dict[str, T]:
        """Work on files, which may take long. Any host's failure is raised."""
        return self.fleet.each(function, hosts, *args, timeout_s=DISK_TIMEOUT_S, cancel=self.cancel).all()

    @contextmanager
    def holding(
        self, hosts: Sequence[str], name: str, wait_s: float, what: str, say: Callable[[str], None]
    ) -> Iterator[None]:
        """A lock on each host, which goes when its run does."""
        lock = self.fleet.exclusive(hosts, name=name, wait_s=wait_s, cancel=self.cancel, on_wait=say)
        with ExitStack() as stack:
            try:
                stack.enter_context(lock)
            except HostsBusy as busy:
                holders = list_reasons({host: [holder] for host, holder in busy.holders.items()})
                raise WorkError(f"{what} is in progress\n{holders}", hint="wait for it to end") from None
            yield


class Prober:
    """Runs our own commands on hosts with the step's `source`, `env` and `wrap`, once a host and unbound."""

    def __init__(self, scope: Scope) -> None:
        self._hosts = {host.name: host for host in scope.hosts}
        self._ranks: dict[str, Rank] = {}
        for rank in scope.launch(lambda bound: Command(("bash",))).ranks:
            self._ranks.setdefault(rank.host, replace(rank, local_rank=0, binding=Binding()))

    def moved(self, moves: Mapping[str, tuple[Sequence[str], str]]) -> Self:
        """For each of these hosts, the spellings of a folder, and the folder to use in its place."""
        other = copy.copy(self)
        other._ranks = {host: _moved(self._ranks[host], *move) for host, move in moves.items()}
        return other

    def stdout(self, ask: Asker, argv_by_host: Mapping[str, tuple[str, ...]], what: str) -> dict[str, str]:
        ranks = tuple(
            replace(self._ranks[host], rank=index, argv=argv)
            for index, (host, argv) in enumerate(argv_by_host.items())
        )
        heard = {host: bytearray() for host in argv_by_host}

        def hear(output: Output) -> None:
            if output.stream == "stdout":
                heard[output.host] += output.data

        launch = Launch(ranks, timeout_s=ASK_TIMEOUT_S)
        if ranks and (error := explain(launch, ask.fleet.launch(launch, hear, ask.cancel))):
            raise WorkError(f"cannot {what}: {error}")
        return {host: data.decode(errors="replace") for host, data in heard.items()}

    def platforms(self, ask: Asker, pythons: Mapping[str, str | None]) -> dict[str, Platform]:
        texts = self.stdout(
            ask, {host: probe_argv(python) for host, python in pythons.items()}, "find the platform"
        )
        return {
            name: parse_probe(
                text, self._hosts[name].accelerator, self._hosts[name].labels.get(TARGET_LABEL, "")
            )
            for name, text in texts.items()
        }


def _moved(rank: Rank, spellings: Sequence[str], folder: str) -> Rank:
    pattern = re.compile(rf"(?<![^:= ])(?:{'|'.join(map(re.escape, spellings))})(?![^/: ])")

    def text(old: str) -> str:
        return pattern.sub(lambda _: folder, old)

    def texts(old: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(text, old))

    def value(old: EnvValue) -> EnvValue:
        return (
            PathEdit(texts(old.prepend), texts(old.append))
            if isinstance(old, PathEdit)
            else old and text(old)
        )

    env = {name: value(old) for name, old in rank.env.items()}
    return replace(rank, cwd=text(rank.cwd), source=texts(rank.source), wrap=texts(rank.wrap), env=env)
