"""One cell while it runs: its attempts, its launches, and its record."""

from __future__ import annotations

import pkgutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace

from clusterctl.fleet.cluster import slurm
from clusterctl.fleet.locks import HostsBusy
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.launch import Launch, Outcome, Output
from clusterctl.model.records import HostOutcome, StepRecord
from clusterctl.model.result import Result
from clusterctl.model.units import format_duration
from clusterctl.plan.records import learn_secrets, rank_records, started_ranks, step_record, thinned
from clusterctl.plan.verb import Cell, Done, FigureBound
from clusterctl.run.execution import Attempt, Execution, Retrying
from clusterctl.run.outcomes import Launched, as_one_run, judged, output_variables, with_hosts
from clusterctl.run.repeats import MAX_FAILURES_IN_A_ROW, Repeats, timed
from clusterctl.store import StoreError

CellOutput = Callable[[Cell, Output], None]

PARTIAL_SAVE_INTERVAL_S = 1.0
SUPERVISE = "clusterctl.explain.watch:supervise"  # by name, since it lies above this package
MAX_MESSAGES = 200
_INTERRUPTED = Done("failed", "interrupted", error_kind="interrupted")
_RECORDED = {each.name for each in fields(Done)} & {each.name for each in fields(StepRecord)}


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What a cell has from the groups and the step around it."""

    cancel: threading.Event
    run: Callable[[Execution, Sequence[Cell], Surroundings], tuple[StepRecord, ...]]  # for nested cells
    parent: int | None = None
    on_output: CellOutput | None = None
    always: bool = False
    attempt: Attempt = Attempt()  # noqa: RUF009
    locks: ExitStack | None = None  # of an exclusive group


class CellRunner:
    """The `Runner` that a cell's action is given."""

    def __init__(self, execution: Execution, cell: Cell, around: Surroundings) -> None:
        self.fleet = execution.fleet
        self.store = execution.store
        self.run_id = execution.run_id
        self.force = execution.force
        self.records = execution.steps
        self.cancel = around.cancel
        self.unjudged: tuple[FigureBound, ...] = ()  # left until every host of `each_host` has run
        self._execution = execution
        self._listener = execution.listener
        self._secrets = execution.secrets
        self._cell = cell
        self._around = around
        self._attempt = around.attempt
        self._launched: Launched | None = None
        self._lock = threading.RLock()
        ranks = thinned(started_ranks(cell.action.ranks if cell.action else ()))
        self._record = replace(
            step_record(cell, "running", parent=around.parent), started_at=time.time(), ranks=ranks
        )
        self.index = execution.add(self._record)
        self._log = execution.store.open_log(execution.run_id, self.index)
        self._log_failed = False
        self._saved_at = 0.0

    @property
    def early_s(self) -> dict[str, float]:
        return self._launched.early_s if self._launched else {}

    def execute(self) -> StepRecord:
        started = time.monotonic()
        self._listener.step_started(self.index, self._execution.save(self.index, self._record))
        try:
            with ExitStack() as locks:
                self._attempts(self._around.locks or (locks if self._cell.exclusive else None))
            self._update(dropped=self._execution.dropping(self._cell, self._record, self.warn).dropped)
        except BaseException as error:
            failed = Done("failed", str(error) or type(error).__name__)
            self._note(failed if isinstance(error, Exception) else _INTERRUPTED)
            raise
        finally:
            self._finish(time.monotonic() - started)
        return self._record

    def launch(
        self, launch: Launch, on_output: Callable[[Output], None] | None = None, *, echo: bool = True
    ) -> Outcome:
        def receive(output: Output) -> None:
            scrubbed = replace(output, data=self._secrets.data(output.data))
            self._write_log(scrubbed)
            if echo:
                self._listener.output(self.index, scrubbed)
            if on_output:
                on_output(output)
            if self._around.on_output:
                self._around.on_output(self._cell, output)

        self._listener.launching(self.index, launch)
        outcome, explanation = pkgutil.resolve_name(SUPERVISE)(
            self.fleet,
            self._with_variables(launch),
            receive,
            self.cancel,
            run_id=self.run_id,
            stall_s=self._cell.stall_s,
            folder=self.store.log_path(self.run_id, self.index).with_name(f"evidence-{self.index}"),
            scrub=self._secrets.data,
        )
        self._launched = Launched(launch, outcome, explanation)
        self._update(ranks=thinned(rank_records(launch.ranks, outcome)))
        for warning in outcome.warnings:
            self.warn(warning)
        return self._launched.outcome

    def run(self, cells: Sequence[Cell], on_output: CellOutput | None = None) -> tuple[StepRecord, ...]:
        learn_secrets(self._secrets, cells)
        inside = Surroundings(self.cancel, self._around.run, self.index, on_output, attempt=self._attempt)
        return inside.run(self._execution, cells, inside)

    def exclusive(self, hosts: Sequence[str]) -> AbstractContextManager[None]:
        return self.fleet.exclusive(
            hosts, wait_s=self._execution.wait_s, cancel=self.cancel, on_wait=self.say
        )

    @contextmanager
    def must_finish(self, text: str) -> Iterator[None]:
        self._execution.must_finish = text
        try:
            yield
        finally:
            self._execution.must_finish = None

    def sleep(self, seconds: float) -> bool:
        return not self.cancel.wait(seconds)

    def progress(self, text: str) -> None:
        self._listener.progress(self._secrets.text(f"{self._cell.name}: {text}"))

    def partial(self, result: Result) -> None:
        self._update(result=result)
        self._listener.partial(self.index, result)
        if time.monotonic() - self._saved_at >= PARTIAL_SAVE_INTERVAL_S:
            self._saved_at = time.monotonic()
            self._execution.save(self.index, self._record)

    def say(self, text: str) -> None:
        with self._lock:
            if not (self._cell.repeat_for_s and text in self._record.messages):
                self._update(messages=(*self._record.messages, text)[-MAX_MESSAGES:])
                self._execution.say(text)
                self._save_so_far()

    def warn(self, text: str) -> None:
        with self._lock:
            if text not in self._record.warnings:
                self._record = replace(self._record, warnings=(*self._record.warnings, text))
                self._execution.warn(text)
                self._save_so_far()

    def _save_so_far(self) -> None:
        """For whoever follows the run in the store. If that cannot be written, the step's end reports it."""
        with suppress(StoreError):
            if self._record.status == "running":
                self._execution.save(self.index, self._record)

    def _attempts(self, locks: ExitStack | None) -> None:
        retrying = Retrying(self._execution, self._cell, self.cancel, self.warn)
        while True:
            self._attempt = retrying.attempt(self._around.attempt)
            self._update(
                attempts=retrying.number,
                result=None,
                hosts=self._cell.hosts,
                replacements=self._attempt.replacements,
            )
            if retrying.number > 1:
                self._save_so_far()
            done = self._compared(self._repeated(locks) if self._cell.repeat_for_s else self._once(locks))
            if done.status != "failed" or not retrying.has_more:
                return self._note(done)
            self.warn(f"attempt {retrying.number} of {self._cell.retries + 1} failed: {done.error}")
            if not retrying.prepare(self._cell, [self._with(done)]):
                return self._note(done)
            planned = self._execution.current(
                self._cell, always=self._around.always and not self._cell.spares
            )
            if planned.action is None:
                return self._note(done)
            self._cell = planned

    def _once(self, locks: ExitStack | None) -> Done:
        cell, self._launched, started = self._cell, None, time.monotonic()
        assert cell.action is not None
        try:
            if locks is not None:
                locks.enter_context(self.exclusive(cell.hosts))
                started = time.monotonic()
            done = cell.action.execute(self)
        except StoreError:
            raise
        except ClusterctlError as error:
            busy = isinstance(error, HostsBusy) or error.kind == "busy"
            done = Done("failed", str(error), error_kind="busy" if busy else None)
        if done.status == "failed" and (why := slurm.ending()):  # no host is to blame
            self._execution.cancel.set()
            self._execution.abort.set()  # the nodes are gone, so `always` steps could only wait
            hosts = tuple(HostOutcome(host, "stopped", why) for host in cell.hosts)
            done = replace(
                done, error=done.error if done.deployments else why, error_kind="interrupted", outcomes=hosts
            )
            self._launched = None
        if done.status == "failed" and self.cancel.is_set():
            done = replace(done, error_kind="interrupted")
        done = with_hosts(cell, done, self._launched, self.warn)
        for each in done.outcomes:
            if each.outputs:
                self._secrets.learn(each.outputs)
                self._execution.variables.setdefault(each.host, {}).update(output_variables(each.outputs))
        if cell.repeat_for_s:
            done = timed(done, time.monotonic() - started, self.early_s)
        if any(each.repeat_for_s for each in (cell, *cell.within)):
            done = as_one_run(done)
        return judged(done, [each for each in done.bounds if not each.of_median], self.warn)

    def _repeated(self, locks: ExitStack | None) -> Done:
        """The first run that failed, or else the last, with each host's sum of all runs."""
        repeats, total_s = Repeats(), self._cell.repeat_for_s or 0
        deadline, kept, in_a_row = time.monotonic() + total_s, None, 0
        while kept is None or time.monotonic() < deadline:
            self.progress(f"repeating for another {format_duration(max(0, deadline - time.monotonic()))}")
            done, locks = self._once(locks), None
            if done.status != "failed" and self.cancel.is_set():
                done = _INTERRUPTED
            if done.error_kind in ("busy", "interrupted") or done.status == "skipped":
                kept = kept if kept and done.status == "skipped" else done
                break
            repeats.add(done, self._cell.hosts)
            kept = kept if kept and kept.status == "failed" else done
            passed = done.status != "failed" or any(each.status == "ok" for each in done.outcomes)
            if (in_a_row := 0 if passed else in_a_row + 1) == MAX_FAILURES_IN_A_ROW:
                self.warn(f"it failed {in_a_row} times in a row, so it is not repeated further")
                break
        for line in repeats.lines():
            self.say(line)
        return repeats.summed(kept)

    def _compared(self, done: Done) -> Done:
        """Judged against the median host: now, or under `each_host` once all hosts have run."""
        bounds = tuple(each for each in done.bounds if each.of_median)
        if any(block.parallel for block in self._cell.within):
            self.unjudged = bounds
            return done
        return judged(done, bounds, self.warn)

    def _with_variables(self, launch: Launch) -> Launch:
        """What only the run can know. The playbook's own `env` beats it."""
        by_host, counts = self._execution.variables, self._attempt.variables
        ranks = (
            replace(rank, env={**counts, **by_host.get(rank.host, {}), **rank.env}) for rank in launch.ranks
        )
        return replace(launch, ranks=tuple(ranks))

    def _with(self, done: Done) -> StepRecord:
        own = {name: getattr(done, name) for name in _RECORDED}
        own["result"] = done.result or self._record.result
        return replace(self._record, **own)

    def _note(self, done: Done) -> None:
        with self._lock:
            self._record = self._with(done)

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

    def _finish(self, duration_s: float) -> None:
        self._write_log(None)
        self._update(duration_s=duration_s)
        try:
            self._execution.save(self.index, self._record)
        finally:  # what was measured is shown even when it cannot be stored
            self._listener.step_ended(self.index, self._execution.steps[self.index])
