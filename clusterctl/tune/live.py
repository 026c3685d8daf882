"""Search a bench step's matrix on real hosts."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clusterctl.bench.trials import Once, choose_step, holding, why_failed, with_deadline
from clusterctl.model.records import RunRecord
from clusterctl.model.result import Result
from clusterctl.model.units import plural
from clusterctl.plan.verb import Cell
from clusterctl.playbook.loading import Playbook
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, Run, open_run
from clusterctl.tune.cells import describe, named_defaults, plan_defaults
from clusterctl.tune.export import Job, Setting
from clusterctl.tune.search import DEFAULTS, MIN_GAIN, REPEATS, Phase, Times, Tuning
from clusterctl.tune.search import tune as search_settings


@dataclass(frozen=True, slots=True)
class Search:
    step: str | None = None
    default: Sequence[str] = ()  # KEY=VALUE, naming the cell to beat
    repeats: int = REPEATS
    min_gain: float = MIN_GAIN
    timeout_s: float | None = None


@dataclass(frozen=True, slots=True)
class Tuned:
    run: RunRecord
    step: str
    job: Job
    defaults: Mapping[str, Any] | None  # the cell that the user named
    settings: Sequence[Setting]
    tuning: Tuning


def tune(playbook: Playbook, options: Options, search: Search, listener: Listener) -> Tuned:
    listener.progress("connecting")
    with open_run(playbook, options, Once(listener), kind="tune") as session:
        planner = session.planner
        placed = with_deadline(
            choose_step(session, search.step, lambda each: "matrix" in each.step.entries), search.timeout_s
        )
        matrices = planner.matrix(placed)
        if matrices == [{}]:
            raise placed.step.error(
                f"step '{placed.name}' has no matrix of its own to search",
                'add one, such as matrix: {proto: [LL, Simple]} with env: {NCCL_PROTO: "{{ matrix.proto }}"}',
            )
        named = named_defaults(matrices, search.default)
        cells = dict(enumerate(planner.cell(placed, each) for each in matrices if each is not named))
        cells[DEFAULTS] = (
            planner.cell(placed, named) if named else plan_defaults(planner, placed, list(matrices[0]))
        )
        if not cells[DEFAULTS].hosts:
            raise placed.step.error("`when` or --hosts leaves the defaults no host to run on")
        settings = [
            describe(placed, cells[index], cells[DEFAULTS], list(matrices[0]))
            for index in range(len(cells) - 1)
        ]
        runnable = [index for index in range(len(settings)) if cells[index].action]
        listener.say(f"step '{placed.name}': {plural(len(runnable), 'setting')} against the defaults")

        trials = _Trials(session, cells, settings, listener)
        with holding(
            session, sorted({host for cell in cells.values() for host in cell.hosts}), options, listener
        ):
            seed = zlib.crc32(planner.run_id.encode())
            found = search_settings(
                runnable, trials.measure, repeats=search.repeats, min_gain=search.min_gain, seed=seed
            )
        assert trials.model is not None
        job = Job(trials.model.collective, len(cells[DEFAULTS].hosts), trials.model.ranks or -1)
        error = (
            "no setting gave a valid result" if runnable and len(found.rejected) == len(runnable) else None
        )
        return Tuned(
            session.finish("failed" if error else "ok", error=error), placed.name, job, named, settings, found
        )


class _Trials:
    def __init__(
        self, session: Run, cells: Mapping[int, Cell], settings: Sequence[Setting], listener: Listener
    ) -> None:
        self.model: Result | None = None  # the defaults' first result, which every other must resemble
        self._session = session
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
        record = self._session.execute(self._cells[setting])
        if self._session.cancel.is_set():
            raise KeyboardInterrupt
        result = record.result
        # Defaults that miss an expectation are why people tune; a setting that misses one is no answer.
        excused = setting == DEFAULTS and any(not check.passed for check in record.checks)
        if result is None or result.verdict == "invalid" or (record.status == "failed" and not excused):
            return why_failed(record)
        if self.model is None:
            self.model = result
            if result.verdict == "unchecked":
                self._session.warn(
                    "the benchmark does not check its data, so a setting that corrupts it can win"
                )
        return _unlike(result, self.model) or _times(result)


def _unlike(result: Result, model: Result) -> str | None:
    if result.verdict == "unchecked" and model.verdict == "valid":
        return "its data was not checked"
    ours, theirs = _work(result), _work(model)
    return None if ours == theirs else f"it is other work than the defaults': {ours}, not {theirs}"


def _work(result: Result) -> str:
    types = "".join(f", {dtype}" for dtype in sorted({row.dtype for row in result.rows if row.dtype}))
    return f"{result.collective} on {result.ranks} {result.device} ranks{types}"


def _times(result: Result) -> Times | str:
    """A size that has several rows, for data types or roots, takes the time of them all."""
    times: dict[int, float] = {}
    for row in result.rows:
        if row.size_bytes and row.time_us > 0:
            times[row.size_bytes] = times.get(row.size_bytes, 0) + row.time_us
    return times or "nothing was timed"
