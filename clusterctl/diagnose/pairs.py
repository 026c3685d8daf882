"""One bench step, planned and run on any two of its hosts."""

import threading
from dataclasses import replace

from clusterctl.bench.trials import why_failed
from clusterctl.diagnose.levels import Pair, Sample, Side, sample_of, sides_in
from clusterctl.model.errors import ClusterctlError
from clusterctl.plan.planner import Placed
from clusterctl.plan.verb import Cell
from clusterctl.playbook.templates import as_text
from clusterctl.run.run import Run
from clusterctl.topology import Machine


class PairBench:
    """A step with a matrix runs its first cell: hosts are compared, not settings."""

    def __init__(self, session: Run, placed: Placed) -> None:
        self.session = session
        self.placed = placed
        self._matrix = session.planner.matrix(placed)[0]
        hosts = session.planner.hosts(placed, self._matrix)
        self.hosts = {host.name: host for host in hosts}
        frame = placed.frame.entering(placed.step)
        self.frame = frame.seeing(matrix={**frame.matrix, **self._matrix})
        self._reader = session.planner.reader(self.frame, hosts)
        self.missed: list[str] = []  # of the step's expectations, one for each run that missed any
        self.on_accelerators = False
        self._planning = threading.Lock()

    @property
    def cell_text(self) -> str:
        values = ", ".join(f"{key}={as_text(value)}" for key, value in self.frame.matrix.items())
        return f" ({values})" if values else ""

    def machine(self, host: str) -> Machine:
        with self._planning:
            return self._reader.machine(self.hosts[host])

    def plan(self, pair: Pair, **changes: object) -> Cell | str:
        """The cell, or why there is none. Once something has run, a host that is lost is evidence."""
        placed = replace(self.placed, step=self.placed.step.having(**changes))
        try:
            with self._planning:
                return self.session.planner.cell(placed, self._matrix, [self.hosts[name] for name in pair])
        except ClusterctlError as error:
            if not self.session.began:
                raise
            return error.message

    def run(self, pair: Pair, cell: Cell | str, source: str, *, with_gpus: bool = False) -> Sample | None:
        """None: the run was interrupted, which says nothing of the hosts."""
        sides = Side(pair[0]), Side(pair[1])
        if isinstance(cell, str):
            return Sample(sides, source, failure=cell)
        record = None if self.session.cancel.is_set() else self.session.execute(cell)
        if record is None or self.session.cancel.is_set():
            return None
        result = record.result
        missed = [check.message for check in record.checks if not check.passed]
        if result is None or result.verdict == "invalid" or (record.status == "failed" and not missed):
            return Sample(sides, source, failure=why_failed(record))
        self.missed += missed[:1]
        self.on_accelerators |= result.device != "cpu"
        if with_gpus and len(reported := sides_in(result)) == 2:
            sides = Side(pair[0], reported[0].gpus), Side(pair[1], reported[1].gpus)
        return sample_of(result, sides, source)
