"""Executing planned cells, and recording each as it goes."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

from clusterctl.fleet.fleet import Fleet
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.launch import Launch, Outcome, Output
from clusterctl.model.records import StepRecord
from clusterctl.model.result import Result
from clusterctl.model.secrets import Secrets
from clusterctl.plan.verb import Cell, Done
from clusterctl.run.listener import Listener
from clusterctl.run.records import rank_records, started_ranks, step_record
from clusterctl.store import Store, StoreError

CellOutput = Callable[[Cell, Output], None]

PARTIAL_SAVE_INTERVAL_S = 1.0


@dataclass
class Execution:
    """All that the cells of one run share."""

    fleet: Fleet
    store: Store
    run_id: str
    playbook_name: str
    listener: Listener
    secrets: Secrets
    cancel: threading.Event
    force: bool = False
    wait_s: float = 0
    must_finish: str | None = None  # what a further Ctrl-C must wait for
    steps: list[StepRecord] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(
        self, cells: Sequence[Cell], parent: int | None = None, on_output: CellOutput | None = None
    ) -> tuple[StepRecord, ...]:
        """Run cells in order, minding `retries` and `keep_going`. Those never reached are recorded as
        skipped, unless they are nested in another step."""
        return tuple(_Sequence(self, parent, on_output).run(cells, 0, False)[0])

    def add(self, step: StepRecord) -> int:
        with self._lock:
            self.steps.append(step)
            return len(self.steps) - 1

    def save(self, index: int, step: StepRecord) -> StepRecord:
        self.steps[index] = scrubbed = self.secrets.scrub(step)
        self.store.save_step(self.run_id, index, scrubbed)
        return scrubbed


@dataclass(frozen=True, slots=True)
class _Sequence:
    execution: Execution
    parent: int | None
    on_output: CellOutput | None

    def run(self, cells: Sequence[Cell], depth: int, stopped: bool) -> tuple[list[StepRecord], bool]:
        """The records that count, and whether a failure stops what follows."""
        records: list[StepRecord] = []
        for group, run in itertools.groupby(cells, lambda cell: cell.within[depth : depth + 1]):
            if group:
                done, failed = self._group(list(run), depth, stopped)
                records += done
                stopped = stopped or (failed and not group[0].keep_going)
                continue
            for cell in run:
                if stopped or self.execution.cancel.is_set():
                    records += self._skip(cell, "an earlier step failed" if stopped else "interrupted")
                elif cell.action is None:
                    records.append(self._record_skipped(cell, "no host is left by `when` or --hosts"))
                else:
                    records.append(CellRunner(self.execution, cell, self.parent, self.on_output).execute())
                    stopped = records[-1].status == "failed" and not cell.keep_going
        return records, stopped

    def _group(self, cells: Sequence[Cell], depth: int, stopped: bool) -> tuple[list[StepRecord], bool]:
        group = cells[0].within[depth]
        records, failed = self.run(cells, depth + 1, stopped)
        for attempt in range(2, group.retries + 2):
            if stopped or self.execution.cancel.is_set() or all(each.status != "failed" for each in records):
                break
            self.execution.listener.warn(
                f"group '{group.name}' failed; attempt {attempt} of {group.retries + 1}"
            )
            records, failed = self.run(cells, depth + 1, stopped)
        return records, failed

    def _skip(self, cell: Cell, reason: str) -> list[StepRecord]:
        if self.parent is None:
            return [self._record_skipped(cell, reason)]
        # A gate that was cut short must not pass for want of a failure.
        return [step_record(cell, "failed", error=reason)] if reason == "interrupted" else []

    def _record_skipped(self, cell: Cell, reason: str) -> StepRecord:
        record = step_record(cell, "skipped", error=reason, parent=self.parent)
        index = self.execution.add(record)
        record = self.execution.save(index, record)
        self.execution.listener.step_ended(index, record)
        return record


class CellRunner:
    """One cell while it runs: the `Runner` that its action is given."""

    def __init__(
        self, execution: Execution, cell: Cell, parent: int | None, on_output: CellOutput | None
    ) -> None:
        self.fleet = execution.fleet
        self.store = execution.store
        self.run_id = execution.run_id
        self.playbook_name = execution.playbook_name
        self.force = execution.force
        self.cancel = execution.cancel
        self.records = execution.steps
        self._execution = execution
        self._listener = execution.listener
        self._secrets = execution.secrets
        self._cell = cell
        self._on_output = on_output
        self._lock = threading.RLock()
        ranks = started_ranks(cell.action.ranks if cell.action else ())
        self._record = replace(
            step_record(cell, "running", parent=parent), started_at=time.time(), ranks=ranks
        )
        self._index = execution.add(self._record)
        self._log = execution.store.open_log(execution.run_id, self._index)
        self._log_failed = False
        self._saved_at = 0.0

    def execute(self) -> StepRecord:
        action, started = self._cell.action, time.monotonic()
        assert action is not None
        self._listener.step_started(self._index, self._execution.save(self._index, self._record))
        done = Done("failed", "interrupted")
        try:
            for attempt in range(1, self._cell.retries + 2):
                self._update(attempts=attempt, result=None)
                try:
                    done = action.execute(self)
                except StoreError:
                    raise
                except ClusterctlError as error:
                    done = Done("failed", str(error))
                if done.status != "failed" or attempt > self._cell.retries or self._execution.cancel.is_set():
                    break
                self.warn(f"attempt {attempt} of {self._cell.retries + 1} failed: {done.error}")
        except Exception as error:
            done = Done("failed", str(error) or type(error).__name__)
            raise
        finally:
            self._finish(done, time.monotonic() - started)
        return self._record

    def launch(
        self, launch: Launch, on_output: Callable[[Output], None] | None = None, *, echo: bool = True
    ) -> Outcome:
        def receive(output: Output) -> None:
            scrubbed = replace(output, data=self._secrets.data(output.data))
            self._write_log(scrubbed)
            if echo:
                self._listener.output(self._index, scrubbed)
            if on_output:
                on_output(output)
            if self._on_output:
                self._on_output(self._cell, output)

        self._listener.launching(self._index, launch)
        outcome = self.fleet.launch(launch, receive, self._execution.cancel)
        self._update(ranks=rank_records(launch.ranks, outcome))
        for warning in outcome.warnings:
            self.warn(warning)
        return outcome

    def run(self, cells: Sequence[Cell], on_output: CellOutput | None = None) -> tuple[StepRecord, ...]:
        learn_secrets(self._secrets, cells)
        return self._execution.run(cells, self._index, on_output)

    def exclusive(self, hosts: Sequence[str]) -> AbstractContextManager[None]:
        execution = self._execution
        return self.fleet.exclusive(hosts, wait_s=execution.wait_s, cancel=execution.cancel, on_wait=self.say)

    @contextmanager
    def must_finish(self, text: str) -> Iterator[None]:
        self._execution.must_finish = text
        try:
            yield
        finally:
            self._execution.must_finish = None

    def sleep(self, seconds: float) -> bool:
        return not self._execution.cancel.wait(seconds)

    def progress(self, text: str) -> None:
        self._listener.progress(self._secrets.text(f"{self._cell.name}: {text}"))

    def partial(self, result: Result) -> None:
        self._update(result=result)
        self._listener.partial(self._index, result)
        if time.monotonic() - self._saved_at >= PARTIAL_SAVE_INTERVAL_S:
            self._saved_at = time.monotonic()
            self._execution.save(self._index, self._record)

    def say(self, text: str) -> None:
        self._listener.say(self._secrets.text(text))

    def warn(self, text: str) -> None:
        with self._lock:
            if text not in self._record.warnings:
                self._record = replace(self._record, warnings=(*self._record.warnings, text))
                self._listener.warn(self._secrets.text(text))

    def _update(self, **changes: object) -> None:
        with self._lock:
            self._record = replace(self._record, **changes)  # type: ignore[arg-type]

    def _write_log(self, output: Output | None) -> None:
        """A log that cannot be written must not end the job that it is the log of. None closes it."""
        with self._lock:
            try:
                if output is None:
                    self._log.close()
                elif not self._log_failed:
                    self._log.write(output)
            except StoreError as error:
                self._log_failed = True
                self.warn(f"this step's log is incomplete: {error}")

    def _finish(self, done: Done, duration_s: float) -> None:
        self._write_log(None)
        self._update(
            status=done.status,
            error=done.error,
            duration_s=duration_s,
            result=done.result or self._record.result,
            checks=done.checks,
            ceiling=done.ceiling,
            builds=done.builds,
            deployments=done.deployments,
            outcomes=done.outcomes,
            diagnosis=done.diagnosis,
            health=done.health,
            inventory=done.inventory,
            signoff=done.signoff,
            details=done.details,
        )
        try:
            self._execution.save(self._index, self._record)
        finally:  # what was measured is shown even when it cannot be stored
            self._listener.step_ended(self._index, self._execution.steps[self._index])


def learn_secrets(secrets: Secrets, cells: Sequence[Cell]) -> None:
    for cell in cells:
        secrets.learn(cell.matrix)
        for rank in cell.action.ranks if cell.action else ():
            secrets.learn(rank.env)
