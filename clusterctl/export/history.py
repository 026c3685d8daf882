"""Choosing from the stored runs: steps by name, log lines, and baselines."""

import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import get_args

from clusterctl.export.names import matrix_text, step_label, step_path
from clusterctl.model.errors import InputError, WorkError, suggest
from clusterctl.model.hosts import HostNames
from clusterctl.model.launch import Output, Stream
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.playbook.hosts import parse_hosts
from clusterctl.run.control import POLL_S
from clusterctl.run.listener import Listener
from clusterctl.store import Baseline, Store
from clusterctl.store.baselines import candidates
from clusterctl.store.logs import LogTail

REPLAYED_LINES = 20  # of each rank

StepLines = tuple[int, StepRecord, Iterable[Output]]  # a step's index, its record, and lines of its log


def is_named(step: StepRecord, wanted: str | None) -> bool:
    """By its name or a group's, or as one cell, where quotes and spaces around values do not matter."""
    if wanted in (None, step.name, step_path(step), *step.groups):
        return True
    cells = (_unquoted(f"{name} [{matrix_text(step.matrix)}]") for name in (step.name, step_path(step)))
    return _unquoted(wanted or "") in cells


def _unquoted(label: str) -> str:
    return re.sub(r"\s*([][{},:=])\s*", r"\1", re.sub("['\"]", "", label))


def choose_steps(steps: Mapping[int, StepRecord], wanted: str | None) -> dict[int, StepRecord]:
    exact = {index: step for index, step in steps.items() if step.matrix and step_label(step) == wanted}
    chosen = exact or {index: step for index, step in steps.items() if is_named(step, wanted)}
    if wanted is not None and not chosen:
        hint = suggest(wanted, map(step_label, steps.values()))
        raise InputError(f"the run has no step '{wanted}'", hint=hint)
    return chosen


def only_steps(run: RunRecord, wanted: str | None) -> RunRecord:
    if wanted is None:
        return run
    chosen = choose_steps(dict(enumerate(run.steps)), wanted)
    return replace(run, steps=tuple(replace(each, parent=None) for each in chosen.values()))


@dataclass(frozen=True, slots=True)
class LogQuery:
    step: str | None = None
    host: str | None = None
    rank: int | None = None
    stream: str | None = None
    tail: int | None = None  # so many lines from the end of each step
    last: int | None = None  # so many lines from the end of each rank

    def __post_init__(self) -> None:
        if self.stream not in (None, *get_args(Stream)):
            raise InputError(f"there is no stream '{self.stream}'", hint="choose stdout or stderr")

    def pick(self, lines: Iterable[Output], hosts: Collection[str] | None) -> Iterable[Output]:
        lines = (
            line
            for line in lines
            if (hosts is None or line.host in hosts)
            and self.rank in (None, line.rank)
            and self.stream in (None, line.stream)
        )
        if self.last is not None:
            ends: dict[tuple[int, str], deque[Output]] = defaultdict(lambda: deque(maxlen=self.last))
            for line in lines:
                ends[-1 if line.rank is None else line.rank, line.host].append(line)
            lines = (line for source in sorted(ends) for line in ends[source])
        return lines if self.tail is None else deque(lines, self.tail)


def read_logs(store: Store, run_id: str, query: LogQuery, *, follow: bool = False) -> Iterator[StepLines]:
    """With `follow` it goes on until the run ends, and a step comes again and again while it runs."""
    readers: dict[int, LogTail] = {}
    ended: set[int] = set()
    seen = 0  # the steps before this one have ended
    while True:
        run, steps = store.get_steps(run_id, seen)  # before the logs, so that a finished step's log is whole
        hosts = None if query.host is None else _hosts_named(query.host, run)
        for index, step in steps.items():
            if index not in ended and is_named(step, query.step):
                yield index, step, query.pick(readers.setdefault(index, store.read_log(run_id, index)), hosts)
        if not follow or run.status != "running":
            return
        ended |= {index for index, step in steps.items() if step.status != "running"}
        while seen in ended:
            seen += 1
        query = replace(query, tail=None, last=None)
        time.sleep(POLL_S)


def _names(hosts: str) -> Sequence[str]:
    selector = parse_hosts(hosts)
    if not selector.names or selector.labels or selector.without:
        raise InputError("give host names or ranges, without labels or '!'", where="--host")
    return selector.names


def _hosts_named(hosts: str, run: RunRecord) -> set[str]:
    known = HostNames({host.name: host.ip for host in run.hosts})
    return {known.find(name) or name for name in _names(hosts)}


def any_of(hosts: str) -> Callable[[RunRecord], bool]:
    """A test of whether a run used one of these hosts."""
    names = _names(hosts)

    @cache
    def test(addresses: tuple[tuple[str, str], ...]) -> bool:
        return any(map(HostNames(dict(addresses)).find, names))

    return lambda run: test(tuple((host.name, host.ip) for host in run.hosts))


def replay(store: Store, run_id: str, listener: Listener) -> None:
    """Tell a listener what a stored run did, with the end of the output so far, and go on until it ends."""
    for warning in store.header(run_id).warnings:
        listener.warn(warning)
    told: dict[int, StepRecord] = {}  # each step as it was when last read
    for index, step, lines in read_logs(store, run_id, LogQuery(last=REPLAYED_LINES), follow=True):
        if index not in told:
            listener.step_started(index, step)
        before, told[index] = told.get(index, replace(step, messages=())), step
        for warning in step.warnings[len(before.warnings) :]:
            listener.warn(warning)
        for message in [each for each in step.messages if each not in before.messages]:
            listener.say(message)
        for line in lines:
            listener.output(index, line)
        if step.status != "running":
            listener.step_ended(index, step)


def named_baselines(store: Store, run: RunRecord, name: str | None) -> list[Baseline]:
    """Those of the run's playbook. Only the default one may be missing."""
    own = [each for each in store.baselines() if each.playbook == run.name]
    found = [each for each in own if each.name == (name or "default")]
    if name is not None and not found:
        hint = suggest(name, (each.name for each in own)) if own else "save one with `runs baseline RUN`"
        raise InputError(f"'{run.name}' has no baseline named '{name}'", hint=hint)
    return found


def list_baselines(store: Store, name: str | None, step: str | None) -> list[Baseline]:
    return [each for each in store.baselines() if name in (None, each.name) and is_named(each.step, step)]


def save_baselines(store: Store, ref: str, name: str, step: str | None) -> tuple[list[Baseline], list[str]]:
    """Returns those saved, and the benchmarks that were left out, each with the reason."""
    run, steps = store.get_steps(ref)
    chosen, refused = candidates(run, choose_steps(steps, step), name)
    reasons = [f"'{step_label(each)}': {reason}" for each, reason in refused]
    if not chosen:
        raise WorkError("\n  ".join((f"run {run.id} has no result that can be a baseline", *reasons)))
    store.change_baselines(save=chosen)
    return chosen, reasons


def remove_baselines(store: Store, ref: str, name: str | None, step: str | None) -> list[Baseline]:
    run_id = store.header(ref).id
    chosen = [each for each in list_baselines(store, name, step) if each.run_id == run_id]
    if not chosen:
        raise InputError(f"run {run_id} holds no such baseline", hint="`runs baseline` lists them")
    store.change_baselines(remove=chosen)
    return chosen
