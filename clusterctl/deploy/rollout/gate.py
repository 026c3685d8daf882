"""A wave's gate: its steps, and their measurements against those from before the switch."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clusterctl.deploy.hostwork import first_failure, stop_if_interrupted
from clusterctl.deploy.rollout.spec import CompareSpec, format_percent
from clusterctl.model.errors import WorkError, suggest
from clusterctl.model.hosts import fold
from clusterctl.model.launch import Output
from clusterctl.model.records import StepRecord
from clusterctl.model.result import Check, Result
from clusterctl.model.text import decode
from clusterctl.model.units import format_size
from clusterctl.plan.verb import Cell, Runner, Scope
from clusterctl.playbook.nodes import Node

BENCH_METRICS = {"busbw": "busbw", "algbw": "algbw", "time": "time_us"}
OUTPUT_LIMIT_BYTES = 1 << 18

CellKey = tuple[tuple[str, ...], str, str]  # its groups, name and matrix


class Wave:
    """Hosts that switch together, and the planned steps of their gate."""

    def __init__(self, label: str, node: Node, scope: Scope, rules: Sequence[CompareSpec]) -> None:
        self.label, self.rules = label, rules
        self.hosts = tuple(host.name for host in scope.hosts)
        self._node, self._scope = node, scope
        gate = node.get("gate")
        self.cells = scope.nested(gate) if gate and gate.items else ()
        for index, rule in enumerate(rules):
            _check_rule((node["compare"].items or [node["compare"]] * len(rules))[index], rule, self.cells)

    def only(self, names: Collection[str]) -> Wave | None:
        """This wave for those of its hosts that are among `names`."""
        hosts = [host for host in self._scope.hosts if host.name in names]
        if len(hosts) == len(self.hosts):
            return self
        return Wave(self.label, self._node, self._scope.narrow(hosts), self.rules) if hosts else None


@dataclass(frozen=True, slots=True)
class Subject:
    """One number: of a host, or for a benchmark, of the hosts that ran it together."""

    rule: CompareSpec
    cell: CellKey
    hosts: tuple[str, ...]


class _Stdout:
    def __init__(self) -> None:
        self._heard: dict[tuple[int, str], dict[int, bytearray]] = defaultdict(lambda: defaultdict(bytearray))

    def hear(self, cell: Cell, output: Output) -> None:
        if output.stream == "stdout" and output.rank is not None:
            kept = self._heard[id(cell), output.host][output.rank]
            kept += output.data
            del kept[:-OUTPUT_LIMIT_BYTES]

    def of(self, cell: Cell, host: str) -> bytes:
        """What the host's lowest rank that printed an object printed."""
        ranks = self._heard[id(cell), host]
        return next((bytes(ranks[rank]) for rank in sorted(ranks) if b"{" in ranks[rank]), b"")


class Gate:
    """One execution of a wave's gate. `measurable` are the hosts that have an older release to measure."""

    def __init__(self, wave: Wave, measurable: Collection[str]) -> None:
        self.wave, self._rules = wave, wave.rules
        before = wave.only(measurable) if wave.rules else None
        compared = {rule.step for rule in wave.rules}
        self._before = [cell for cell in (before.cells if before else ()) if cell.name in compared]
        self._earlier: dict[Subject, float] = {}
        self.checks: list[Check] = []

    def measure_before(self, runner: Runner) -> None:
        for cell in (cell for cell in self._before if cell.action):
            heard, shown = _Stdout(), replace(cell, name=f"{cell.name} (before)", keep_going=False)
            record = runner.run([shown], heard.hear)[0]
            stop_if_interrupted(runner)
            for subject in self._subjects(cell):
                try:
                    self._earlier[subject] = _value(subject, shown, record, heard)
                except WorkError as error:
                    where = f"'{cell.name}' on {fold(subject.hosts)}"
                    problem = f"cannot measure the old release with {where}: {error.message}"
                    if not subject.rule.optional:
                        raise WorkError(
                            problem, hint="`optional: true` goes on without the comparison"
                        ) from None
                    runner.warn(problem)

    def run(self, runner: Runner) -> None:
        heard = _Stdout()
        records = runner.run(self.wave.cells, heard.hear if self._rules else None)
        if failure := first_failure(runner, records):
            raise WorkError(f"the gate step '{failure.name}' failed: {failure.error}")
        if records and all(record.status == "skipped" for record in records):
            runner.warn(f"no gate step applies to {fold(self.wave.hosts)}, so that wave was not gated")
        for rule in self._rules:
            measured = {host for cell in self.wave.cells if cell.name == rule.step for host in cell.hosts}
            if spared := fold(host for host in self.wave.hosts if host not in measured):
                runner.warn(f"{rule.metric} was not compared on {spared}: '{rule.step}' does not run there")
        alone: dict[str, list[str]] = defaultdict(list)
        for cell, record in zip(self.wave.cells, records, strict=True):
            for subject in self._subjects(cell):
                rule, where = subject.rule, fold(subject.hosts)
                try:
                    value = _value(subject, cell, record, heard)
                except WorkError as error:
                    raise WorkError(f"the gate step '{cell.name}' on {where}: {error.message}") from None
                if subject in self._earlier:
                    self.checks.append(compare(rule, where, self._earlier[subject], value))
                else:
                    alone[rule.metric] += subject.hosts
        for metric, hosts in alone.items():
            runner.warn(f"{metric} was not compared on {fold(hosts)}: there is no measurement from before")
        if failed := [check.message for check in self.checks if not check.passed]:
            raise WorkError("the gate failed: " + "\n".join(failed))

    def _subjects(self, cell: Cell) -> Iterator[Subject]:
        for rule in self._rules:
            if rule.step == cell.name and cell.action:
                together = [cell.hosts] if cell.verb == "bench" else [(host,) for host in cell.hosts]
                yield from (Subject(rule, _key(cell), hosts) for hosts in together)


def _key(cell: Cell) -> CellKey:
    return cell.groups, cell.name, json.dumps(dict(cell.matrix))


def _check_rule(node: Node, rule: CompareSpec, cells: Sequence[Cell]) -> None:
    verbs = {cell.verb for cell in cells if cell.name == rule.step}
    if not verbs:
        raise node.error(
            f"the gate has no step '{rule.step}'", suggest(rule.step, [cell.name for cell in cells])
        )
    places = [(_key(cell), host) for cell in cells if cell.name == rule.step for host in cell.hosts]
    if len(set(places)) < len(places):
        raise node.error(f"two gate steps are named '{rule.step}'", "give each a name of its own")
    if "bench" in verbs and rule.metric not in BENCH_METRICS:
        raise node.error(f"a benchmark has no '{rule.metric}'", suggest(rule.metric, BENCH_METRICS))
    if verbs != {"bench"} and rule.at is not None:
        raise node.error(f"`at` is for a bench step, and '{rule.step}' is not one")


def _value(subject: Subject, cell: Cell, record: StepRecord, heard: _Stdout) -> float:
    if cell.verb == "bench":
        return from_result(record.result, subject.rule.metric, subject.rule.at)
    if record.status == "failed":
        raise WorkError((record.error or "it failed").partition("\n")[0])
    return from_output(heard.of(cell, subject.hosts[0]), subject.rule.metric)


def from_output(stdout: bytes, key: str) -> float:
    """A number in the last JSON object that starts a line. Log lines may come before and after it."""
    text = decode(stdout[-OUTPUT_LIMIT_BYTES:])
    document, end, problem = None, 0, "it printed no JSON object"
    for start in re.finditer(r'^[ \t]*(?=\{\s*["}])', text, re.MULTILINE):
        if start.end() >= end:
            try:
                document, end = json.JSONDecoder().raw_decode(text, start.end())
            except (ValueError, RecursionError) as error:  # an earlier object must not stand in for it
                document, end = None, getattr(error, "pos", len(text))
                problem = f"its last JSON object is malformed: {error}"
    if document is None:
        raise WorkError(problem)
    value: Any = document
    for part in [key] if key in document else key.split("."):
        if not isinstance(value, dict) or part not in value:
            raise WorkError(
                f"its JSON has no '{key}'; {suggest(part, value if isinstance(value, dict) else ())}"
            )
        value = value[part]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e300:
        raise WorkError(f"'{key}' is {json.dumps(value)[:60]}, not a finite number from 0 up")
    return float(value)


def from_result(result: Result | None, metric: str, size_bytes: int | None) -> float:
    if result is None or not (rows := result.figures):
        raise WorkError(f"it gave no figure: {(result and result.withheld) or 'no result'}")
    size_bytes = max(row.size_bytes for row in rows) if size_bytes is None else size_bytes
    values = [getattr(row, BENCH_METRICS[metric]) for row in rows if row.size_bytes == size_bytes]
    if len(values) != 1 or values[0] is None:
        raise WorkError(f"it did not give one {metric} at {format_size(size_bytes)}")
    return float(values[0])


def compare(rule: CompareSpec, where: str, before: float, after: float) -> Check:
    share = round(100.0 if before == after else 100 * after / before if before else math.inf, 9)
    passed = (rule.min is None or share >= rule.min) and (rule.max is None or share <= rule.max)
    bounds = {"at least": rule.min, "at most": rule.max}
    wanted = " and ".join(f"{word} {format_percent(n)}" for word, n in bounds.items() if n is not None)
    message = f"{rule.metric} on {where} went from {before:g} to {after:g} ({share:.1f}%; wanted {wanted})"
    return Check(rule.metric, passed, message, value=after, size_bytes=rule.at)
