"""Search a bench step's matrix on real hosts, against the step without what the matrix feeds."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from clusterctl.bench.trials import Once, choose_step, holding, why_failed, with_deadline
from clusterctl.model.errors import InputError, suggest
from clusterctl.model.launch import Rank
from clusterctl.model.result import Result
from clusterctl.model.units import plural
from clusterctl.plan.planner import Placed, Planner
from clusterctl.plan.verb import Cell
from clusterctl.playbook.loading import Playbook
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.templates import as_text
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, Run, open_run
from clusterctl.tune.export import CellSetting, Tuned, Workload
from clusterctl.tune.search import DEFAULTS, MIN_GAIN, REPEATS, Phase, Times, search

_BY_ENTRY = ("env", "limits")
_WHOLE = ("bind", "wrap", "source", "topology", "when")
_PROGRAM = ("args", "path", "python", "tool")
_ASPECTS: dict[str, Callable[[Rank], object]] = {
    "hosts": attrgetter("host"),
    "binding": attrgetter("binding.gpu", "binding.cpus", "binding.memory", "binding.memory_node"),
    **{key: attrgetter(key) for key in ("wrap", "source", "limits")},
}


@dataclass(frozen=True, slots=True)
class TuneOptions:
    step: str | None = None
    default: Sequence[str] = ()  # KEY=VALUE, naming the cell to beat
    repeats: int = REPEATS
    min_gain: float = MIN_GAIN
    timeout_s: float | None = None
    env_for: int | None = None  # the size in bytes whose winner goes into the env file
    env_path: Path | None = None
    csv_path: Path | None = None


def tune(playbook: Playbook, options: Options, method: TuneOptions, listener: Listener) -> Tuned:
    with open_run(playbook, options, Once(listener), kind="tune") as run:
        placed = choose_step(run, method.step, lambda each: "matrix" in each.step.entries)
        placed = with_deadline(placed, method.timeout_s)
        named, cells, settings = _plan(run.planner, placed, method.default)
        runnable = [index for index in range(len(settings)) if cells[index].action]
        listener.say(f"step '{placed.name}': {plural(len(runnable), 'setting')} against the defaults")
        trials = _Trials(run, cells, settings, listener)
        hosts = sorted({host for cell in cells.values() for host in cell.hosts})
        with holding(run, hosts, options, listener):
            seed = zlib.crc32(run.id.encode())
            found = search(
                runnable, trials.measure, repeats=method.repeats, min_gain=method.min_gain, seed=seed
            )
        failed = runnable and len(found.rejected) == len(runnable)
        error = "no setting gave a valid result" if failed else None
        record = run.finish("failed" if error else "ok", error=error)
        assert trials.model is not None
        tuned = Tuned(record, placed.name, Workload.of(trials.model), named, settings, found)
        return tuned.exported(run.store, method.env_for, method.env_path, method.csv_path)


def _plan(
    planner: Planner, placed: Placed, default: Sequence[str]
) -> tuple[dict[str, Any] | None, dict[int, Cell], list[CellSetting]]:
    matrices = planner.matrix(placed)
    if matrices == [{}]:
        raise placed.step.error(
            f"step '{placed.name}' has no matrix of its own to search",
            'add one, such as matrix: {proto: [LL, Simple]} with env: {NCCL_PROTO: "{{ matrix.proto }}"}',
        )
    keys, named = list(matrices[0]), named_defaults(matrices, default)
    cells = dict(enumerate(planner.cell(placed, each) for each in matrices if each is not named))
    defaults = planner.cell(placed, named) if named else plan_defaults(planner, placed, keys)
    if not defaults.hosts:
        raise placed.step.error("the defaults have no host to run on", "check `when` and --hosts")
    settings = [describe(placed, cell, defaults, keys) for cell in cells.values()]
    return named, cells | {DEFAULTS: defaults}, settings


class _Trials:
    def __init__(
        self, run: Run, cells: Mapping[int, Cell], settings: Sequence[CellSetting], listener: Listener
    ) -> None:
        self.model: Result | None = None  # the defaults' first result, which every other must resemble
        self._run = run
        self._cells = cells
        self._settings = settings
        self._listener = listener
        self._runs: Counter[Phase] = Counter()

    def measure(self, setting: int, phase: Phase) -> Times | str:
        if phase == "confirm" and not self._runs[phase]:
            self._listener.say(
                f"searched in {plural(self._runs['search'], 'run')}; confirming the leaders on fresh ones"
            )
        self._runs[phase] += 1
        name = "the defaults" if setting == DEFAULTS else self._settings[setting].name
        self._listener.progress(f"{phase}, run {self._runs.total()}: {name}")
        record = self._run.execute(self._cells[setting])
        if self._run.cancel.is_set():
            raise KeyboardInterrupt
        result = record.result
        # Defaults that miss an expectation are why people tune; a setting that misses one is no answer.
        excused = setting == DEFAULTS and any(not check.passed for check in record.checks)
        if result is None or (record.status == "failed" and not excused):
            return why_failed(record)
        if result.withheld:
            return "; ".join(result.reasons[:2]) or result.withheld
        if self.model is None:
            self.model = result
            if result.verdict == "unchecked":
                self._run.warn("the benchmark does not check its data, so a setting that corrupts it can win")
        return _unlike(result, self.model) or _times(result)


def _unlike(result: Result, model: Result) -> str | None:
    if result.verdict == "unchecked" and model.verdict == "valid":
        return "its data was not checked"
    ours, theirs = _work(result), _work(model)
    return None if ours == theirs else f"it ran {ours}, but the defaults ran {theirs}"


def _work(result: Result) -> str:
    types = "".join(f", {dtype}" for dtype in sorted({row.dtype for row in result.rows if row.dtype}))
    return f"{result.collective} on {result.ranks} {result.device} ranks{types}"


def _times(result: Result) -> Times | str:
    """A size that has several rows, for data types or roots, takes the time of them all."""
    times: dict[int, float] = {}
    for row in result.figures:
        if row.size_bytes and row.time_us > 0:
            times[row.size_bytes] = times.get(row.size_bytes, 0) + row.time_us
    return times or "nothing was timed"


def named_defaults(matrices: Sequence[dict[str, Any]], terms: Sequence[str]) -> dict[str, Any] | None:
    """The one cell that --default's KEY=VALUE terms select."""
    if not terms:
        return None
    chosen = list(matrices)
    for term in terms:
        key, equals, value = term.partition("=")
        where = f"--default {term}"
        if not equals or key not in matrices[0]:
            raise InputError(
                "expected KEY=VALUE with a key of the matrix", where=where, hint=suggest(key, matrices[0])
            )
        values = [as_text(each[key]) for each in chosen]
        chosen = [each for each in chosen if as_text(each[key]) == value]
        if not chosen:
            raise InputError("the matrix has no such value", where=where, hint=suggest(value, values))
    if open_keys := [key for key in chosen[0] if any(each[key] != chosen[0][key] for each in chosen)]:
        raise InputError(
            f"it fits {len(chosen)} cells", where="--default", hint=f"also give {', '.join(open_keys)}"
        )
    return chosen[0]


def plan_defaults(planner: Planner, placed: Placed, keys: Collection[str]) -> Cell:
    """The step without the settings that its matrix feeds. Whatever else reads the matrix, such as a
    condition in `sizes`, sees null."""

    def fed(node: Node) -> bool:
        templates = (each.template for each in node.walk() if each.template and "matrix" in each.uses)
        names = ({name for space, name in template.references if space == "matrix"} for template in templates)
        return any(not found or not found.isdisjoint(keys) for found in names)

    def without_fed(node: Node, names: Collection[str] | None = None) -> Node:
        return node.without(
            *(key for key, child in node.entries.items() if (not names or key in names) and fed(child))
        )

    def stripped(key: str, nodes: Sequence[Node]) -> tuple[Node, ...]:
        if key in _BY_ENTRY:
            nodes = [without_fed(node) for node in nodes]
        return tuple(node for node in nodes if key not in (*_BY_ENTRY, *_WHOLE) or not fed(node))

    step = without_fed(placed.step, _WHOLE)
    frame = placed.frame.entering(step.without("when"))
    frame = replace(frame, layers={key: stripped(key, nodes) for key, nodes in frame.layers.items()})
    step = step.without(*frame.layers).having(bench=without_fed(step["bench"], ["args"]))
    try:
        cell = planner.cell(Placed(step, frame), dict.fromkeys(keys))
    except InputError as error:
        hint = "this step needs its matrix; name the cell to compare with: --default KEY=VALUE"
        raise InputError(f"planning the defaults: {error.message}", where=error.where, hint=hint) from None
    return replace(cell, matrix=placed.frame.matrix)


def describe(placed: Placed, cell: Cell, defaults: Cell, keys: Collection[str]) -> CellSetting:
    """A cell's matrix values, and as much of its difference from the defaults as variables can carry."""
    matrix = {key: cell.matrix[key] for key in keys}
    name = " ".join(f"{key}={as_text(value)}" for key, value in matrix.items())
    ours, theirs = (each.action.ranks if each.action else () for each in (cell, defaults))
    if len(ours) != len(theirs) or not ours:
        return CellSetting(name, matrix, beyond_env=("ranks",))
    pairs = list(zip(ours, theirs, strict=True))
    # A command also differs by its sizes, which are no setting.
    tuned_command = any(
        "matrix" in node.uses for key, node in placed.step["bench"].entries.items() if key in _PROGRAM
    )
    aspects = _ASPECTS | ({"command": attrgetter("argv")} if tuned_command else {})
    beyond = [what for what, of in aspects.items() if any(of(one) != of(other) for one, other in pairs)]
    shared = {
        key: value
        for key, value in ours[0].env.items()
        if isinstance(value, str) and all(rank.env.get(key) == value for rank in ours)
    }
    env: dict[str, str | None] = {}
    for key in sorted({key for one, other in pairs for key in (*one.env, *other.env)}):
        if all(one.env.get(key, ()) == other.env.get(key, ()) for one, other in pairs):
            continue
        if key in shared or all(rank.env.get(key) is None for rank in ours):
            env[key] = shared.get(key)
        else:
            beyond.append(key)
    return CellSetting(name, matrix, env, shared, tuple(beyond))
