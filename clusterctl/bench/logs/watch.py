"""A benchmark's output while it runs."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from clusterctl.bench.logs import LogReader
from clusterctl.bench.logs.reading import LineJoiner, Reading
from clusterctl.bench.logs.verdict import Planned, judge
from clusterctl.model.errors import InputError
from clusterctl.model.launch import Output
from clusterctl.model.result import Result

_NAME_THEIR_DEVICE = ("mpi", "torch", "osu", "perftest")


class Watch:
    """Every rank's output goes to one reader, so that a second table shows ranks that ran alone."""

    def __init__(self, tool: str, device: str, planned: Planned) -> None:
        self._tool, self._device, self._planned = tool, device, planned
        self._reader = LogReader()
        self._streams: dict[tuple[str, int | None, str], LineJoiner] = defaultdict(LineJoiner)
        self._overflow: str | None = None
        self._reported = 0
        self._lock = threading.Lock()

    def feed(self, output: Output) -> Result | None:
        """The rows so far, when there are new ones. It is never valid: the run has not finished."""
        with self._lock:
            lines = self._streams[output.host, output.rank, output.stream].feed(output.data)
            self._read(lines, output.host, output.rank)
            runs = self._reader.log.runs
            count = len(runs[-1].rows) if runs else 0
            if count <= self._reported + self._reported // 64:  # each report costs time by its length
                return None
            self._reported = count
            so_far = self._judge(runs[-1], ())
        return replace(so_far, verdict="invalid", reasons=("the run has not finished",))

    def finish(self, failure: str | None = None) -> Result:
        """`failure` is why the launch failed, if it did."""
        with self._lock:
            for (host, rank, _), stream in self._streams.items():
                self._read(stream.close(), host, rank)
            runs = self._reader.close()
        failures = [each for each in (failure, self._overflow) if each]
        if not runs:
            if not failures:
                failures.append(f"the ranks exited 0 without printing a table of {self._tool}")
            runs = [Reading(self._tool, signs=self._reader.log.early_signs)]
        if len(runs) > 1:
            failures.append(
                f"the output holds {len(runs)} runs, not one: the ranks did not form one job; start the tool"
                " with the mpirun of the MPI that it is linked to (ranks.mpirun)"
            )
        run = max(runs, key=lambda each: len(each.rows))
        for other in runs:
            run.signs = other.signs | run.signs
        return self._judge(run, failures)

    def _read(self, lines: list[str], host: str, rank: int | None) -> None:
        try:
            for line in lines if self._overflow is None else ():
                self._reader.feed(line, host, rank)
        except InputError as error:
            self._overflow = error.message

    def _judge(self, run: Reading, failures: Sequence[str]) -> Result:
        result = judge(run, self._planned, failures)
        if run.tool in _NAME_THEIR_DEVICE and run.device != "unknown":
            return replace(result, tool=self._tool)
        return replace(result, tool=self._tool, device=self._device)
