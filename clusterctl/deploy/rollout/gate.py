"""A wave's gate: its steps, and their measurements against those from before the switch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from clusterctl.deploy.hostwork import first_failure, stop_if_interrupted
from clusterctl.deploy.rollout import measurements
from clusterctl.deploy.rollout.spec import CompareSpec
from clusterctl.model.errors import WorkError, suggest
from clusterctl.model.hosts import fold
from clusterctl.model.launch import Output
from clusterctl.model.records import StepRecord
from clusterctl.model.result import Check
from clusterctl.plan.verb import Cell, Runner, Scope
from clusterctl.playbook.nodes import Node


@dataclass(frozen=True, slots=True)
class Subject:
    """One number: of a host, or for a benchmark, of the hosts that ran it together."""

    rule: CompareSpec
    cell: str
    hosts: tuple[str, ...]


class _Stdout:
    def __init__(self) -> None:
        self._heard: dict[tuple[int, str], dict[int, bytearray]] = defaultdict(lambda: defaultdict(bytearray))

    def hear(self, cell: Cell, output: Output) -> None:
        if output.stream == "stdout" and output.rank is not None:
            kept = self._heard[id(cell), output.host][output.rank]
            kept += output.data
            del kept[: -measurements.OUTPUT_LIMIT_BYTES]

    def of(self, cell: Cell, host: str) -> bytes:
        """What the host's lowest rank that printed an object printed."""
        ranks = self._heard[id(cell), host]
        return next((bytes(ranks[rank]) for rank in sorted(ranks) if b"{" in ranks[rank]), b"")


class Gate:
    """Planned when it is made, so that its mistakes come out before any host is switched."""

    def __init__(
        self,
        node: Node,
        scope: Scope,
        rules: Sequence[CompareSpec],
        hosts: Sequence[str],
        measurable: Sequence[str],
    ) -> None:
        """`measurable` are the hosts that have another release to measure first."""
        self._rules, self._hosts = rules, hosts
        self.cells = _plan(node, scope, hosts)
        for index, rule in enumerate(rules):
            _check_rule(
                node["compare"].items[index] if node["compare"].items else node["compare"], rule, self.cells
            )
        self._before = [
            cell
            for cell in (_plan(node, scope, measurable) if rules else ())
            if cell.action and any(rule.step == cell.name for rule in rules)
        ]
        self._earlier: dict[Subject, float] = {}
        self.checks: list[Check] = []

    def measure_before(self, runner: Runner) -> None:
        for cell in self._before:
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
        records = runner.run(self.cells, heard.hear if self._rules else None)
        if failure := first_failure(runner, records):
            raise WorkError(f"the gate step '{failure.name}' failed: {failure.error}")
        if records and all(record.status == "skipped" for record in records):
            runner.warn(f"no gate step applies to {fold(self._hosts)}, so that wave was not gated")
        for rule in self._rules:
            measured = {host for cell in self.cells if cell.name == rule.step for host in cell.hosts}
            if spared := fold(host for host in self._hosts if host not in measured):
                runner.warn(f"{rule.metric} was not compared on {spared}: '{rule.step}' does not run there")
        alone: dict[str, list[str]] = defaultdict(list)
        for cell, record in zip(self.cells, records, strict=True):
            for subject in self._subjects(cell):
                rule, where = subject.rule, fold(subject.hosts)
                try:
                    value = _value(subject, cell, record, heard)
                except WorkError as error:
                    raise WorkError(f"the gate step '{cell.name}' on {where}: {error.message}") from None
                if subject in self._earlier:
                    check = measurements.compare(
                        rule.metric, where, self._earlier[subject], value, rule.min, rule.max
                    )
                    self.checks.append(replace(check, size_bytes=rule.at))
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
                yield from (Subject(rule, _label(cell), hosts) for hosts in together)


def _label(cell: Cell) -> str:
    return repr((cell.groups, cell.name, dict(cell.matrix)))


def _plan(node: Node, scope: Scope, hosts: Sequence[str]) -> tuple[Cell, ...]:
    gate, chosen = node.get("gate"), set(hosts)
    if not (gate and gate.items and hosts):
        return ()
    return scope.narrow([host for host in scope.hosts if host.name in chosen]).nested(gate)


def _check_rule(node: Node, rule: CompareSpec, cells: Sequence[Cell]) -> None:
    verbs = {cell.verb for cell in cells if cell.name == rule.step}
    if not verbs:
        raise node.error(
            f"the gate has no step '{rule.step}'", suggest(rule.step, [cell.name for cell in cells])
        )
    places = [(_label(cell), host) for cell in cells if cell.name == rule.step for host in cell.hosts]
    if len(set(places)) < len(places):
        raise node.error(f"two gate steps are named '{rule.step}'", "give each a name of its own")
    if "bench" in verbs and rule.metric not in measurements.BENCH_METRICS:
        raise node.error(
            f"a benchmark has no '{rule.metric}'", suggest(rule.metric, measurements.BENCH_METRICS)
        )
    if verbs != {"bench"} and rule.at is not None:
        raise node.error(f"`at` is for a bench step, and '{rule.step}' is not one")


def _value(subject: Subject, cell: Cell, record: StepRecord, heard: _Stdout) -> float:
    if cell.verb == "bench":
        return measurements.from_result(record.result, subject.rule.metric, subject.rule.at)
    if record.status == "failed":
        raise WorkError((record.error or "it failed").partition("\n")[0])
    return measurements.from_output(heard.of(cell, subject.hosts[0]), subject.rule.metric)
