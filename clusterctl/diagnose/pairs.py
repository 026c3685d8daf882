"""One bench step, planned and run on any two of its hosts."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clusterctl.bench.action import BenchAction
from clusterctl.bench.trials import why_failed
from clusterctl.diagnose.levels import Pair, Sample, Side, sample_of, sides_in
from clusterctl.model.errors import ClusterctlError, WorkError
from clusterctl.model.hosts import Host
from clusterctl.model.records import StepRecord
from clusterctl.plan.verb import Cell
from clusterctl.topology import Machine


@dataclass
class PairBench:
    """The command and the step each plan and execute in their own way."""

    hosts: Mapping[str, Host]
    machines: Mapping[str, Machine]
    make_cell: Callable[[Sequence[Host], Mapping[str, Any]], Cell]  # with these keys of the step replaced
    execute: Callable[[Cell], StepRecord]
    cancel: threading.Event
    say: Callable[[str], None]
    progress: Callable[[str], None]
    missed: list[str] = field(default_factory=list)  # of the step's expectations: one for each run
    passed: set[str] = field(default_factory=set)  # hosts with a run that missed none
    on_accelerators: bool = False
    action: BenchAction | None = None  # the first that ran
    _planning: threading.Lock = field(default_factory=threading.Lock)

    def plan(self, pair: Pair, **changes: object) -> Cell | ClusterctlError:
        """Once something has run, a host that is lost is evidence and no reason to stop."""
        try:
            with self._planning:
                return self.make_cell([self.hosts[name] for name in pair], changes)
        except ClusterctlError as error:
            if self.action is None:
                raise
            return error

    def one_rank(self) -> dict[str, Any]:
        """The step's `ranks`, with one on each host."""
        assert self.action
        launch = self.action.launch
        own = {"mpirun": launch.mpirun, "mpirun_args": launch.mpirun_args}
        return {"per_host": 1} | {key: value for key, value in own.items() if value}

    def run(
        self, pair: Pair, cell: Cell | ClusterctlError, source: str, *, with_gpus: bool = False
    ) -> Sample | None:
        """None: the run was interrupted, which says nothing of the hosts."""
        sides = Side(pair[0]), Side(pair[1])
        if isinstance(cell, ClusterctlError):
            return Sample(sides, source, failure=cell.message)
        if self.action is None and isinstance(cell.action, BenchAction):
            self.action = cell.action
        record = None if self.cancel.is_set() else self.execute(cell)
        if record is None or self.cancel.is_set():
            return None
        if record.error_kind == "busy":  # no fault of these hosts
            raise WorkError(f"another job began during the diagnosis: {record.error}")
        result = record.result
        missed = [check.message for check in record.checks if not check.passed]
        if result is None or result.withheld or (record.status == "failed" and not missed):
            return Sample(sides, source, failure=why_failed(record))
        self.missed += missed[:1]
        self.passed.update(() if missed else pair)
        self.on_accelerators |= result.device != "cpu"
        if with_gpus and len(reported := sides_in(result)) == 2:
            sides = Side(pair[0], reported[0].gpus), Side(pair[1], reported[1].gpus)
        return sample_of(result, sides, source)
