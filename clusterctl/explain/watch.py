"""Run a launch under watch: explain it before `stall` or `timeout` stops it, and after it has failed."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from clusterctl.explain.tails import Tails
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.explanation import Explanation
from clusterctl.model.launch import Launch, Outcome, Output
from clusterctl.model.records import RankRecord

if TYPE_CHECKING:
    from clusterctl.explain.live import RunningJob
    from clusterctl.fleet.fleet import Fleet

_EXPLAIN_S = 90.0  # after this long past its timeout, a job is stopped unexplained
_LOOKS, _LONGEST_GAP_S = 5, 30.0  # at a silent job's counts, within one `stall`


def supervise(
    fleet: Fleet,
    launch: Launch,
    on_output: Callable[[Output], None],
    cancel: threading.Event,
    *,
    run_id: str,
    stall_s: float | None = None,
    folder: Path | None = None,
    scrub: Callable[[bytes], bytes] = bytes,
) -> tuple[Outcome, Explanation | None]:
    """Like `fleet.launch`. Dumps and reports are saved in `folder`; `scrub` hides secrets in quoted lines."""
    watch = _Watch(fleet, launch, cancel, run_id, stall_s, folder, Tails(scrub))

    def receive(output: Output) -> None:
        if watch.tails.add(output):
            watch.progress_at = time.monotonic()
        on_output(output)

    if stall_s or launch.timeout_s is not None:
        threading.Thread(target=watch.run, daemon=True).start()
    try:
        later = None if launch.timeout_s is None else launch.timeout_s + _EXPLAIN_S
        outcome = fleet.launch(replace(launch, timeout_s=later), receive, watch)
    finally:
        watch.over.set()
    # A job that ends while its timeout is being explained has still run too long.
    if (limit := watch.reached) and not cancel.is_set():
        return replace(outcome, stopped=limit), watch.explanation
    if outcome.cause is None:
        return outcome, None
    from clusterctl.explain.ended import after_failure

    return outcome, after_failure(watch.job(), launch, outcome, folder)


class _Watch(threading.Event):
    """It is set when the job must stop: for a limit, or because the run is cancelled."""

    def __init__(
        self,
        fleet: Fleet,
        launch: Launch,
        cancel: threading.Event,
        run_id: str,
        stall_s: float | None,
        folder: Path | None,
        tails: Tails,
    ) -> None:
        super().__init__()
        self._fleet, self._launch, self._cancel, self._run_id = fleet, launch, cancel, run_id
        self._stall_s, self._folder = stall_s or math.inf, folder
        self._started_at, self._counts = time.time(), dict[tuple[str, str], object]()
        self.tails, self.over = tails, threading.Event()
        self.progress_at = time.monotonic()
        self._deadline = self.progress_at + (math.inf if launch.timeout_s is None else launch.timeout_s)
        self.reached: Literal["stall", "timeout"] | None = None
        self.explanation: Explanation | None = None

    def is_set(self) -> bool:
        return super().is_set() or self._cancel.is_set()

    def job(self) -> RunningJob:
        from clusterctl.explain.live import RunningJob

        ranks = [
            RankRecord(each.rank, each.local_rank, each.host, each.binding.gpu) for each in self._launch.ranks
        ]
        return RunningJob(self._fleet, self._run_id, ranks, self._started_at, self.tails)

    def run(self) -> None:
        gap_s = min(self._stall_s / _LOOKS, _LONGEST_GAP_S)
        while not self.over.wait(max(0, min(gap_s, self._deadline - time.monotonic()))):
            if time.monotonic() >= self._deadline:
                self.reached = "timeout"
                self._stop(self._explain("timeout"))
                return
            if math.isinf(self._stall_s) or time.monotonic() - self.progress_at < gap_s:
                continue
            if self._counts_moved():
                self.progress_at = time.monotonic()
            elif time.monotonic() - (before := self.progress_at) >= self._stall_s:
                found = self._explain("stall")
                if found.state != "running" and before == self.progress_at and not self.over.is_set():
                    self.reached = "stall"
                    self._stop(found)
                    return
                self.progress_at = time.monotonic()

    def _stop(self, found: Explanation) -> None:
        self.explanation = replace(found, state="failed") if found.state == "running" else found
        self.set()

    def _counts_moved(self) -> bool:
        """A source that fails to answer is no progress; one that answers for the first time is."""
        from clusterctl.explain import collect, live

        within_s = max(0.1, min(live.ANSWER_S, self._deadline - time.monotonic()))
        answers = self._fleet.each(
            collect.counts, self.job().hosts, self._run_id, timeout_s=within_s, cancel=self.over
        )
        before = self._counts
        self._counts = before | {
            (host, k): v for host, counts in answers.values.items() for k, v in counts.items()
        }
        return self._counts != before

    def _explain(self, limit: Literal["stall", "timeout"]) -> Explanation:
        from clusterctl.explain import live

        try:
            return live.inspect(self.job(), limit, self._folder)
        except Exception as error:  # whatever goes wrong here, the job must still be stopped
            why = error.message if isinstance(error, ClusterctlError) else repr(error)
            return Explanation("unknown", missing=(f"everything: {why}",))
