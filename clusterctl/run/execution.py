"""All that the cells of one run share, and the step from one attempt to the next."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from clusterctl.fleet.files.transfer import put_files
from clusterctl.fleet.fleet import Fleet
from clusterctl.model.hosts import fold
from clusterctl.model.records import Replacement, StepRecord
from clusterctl.model.secrets import Secrets
from clusterctl.model.units import format_duration
from clusterctl.plan.failure import summary
from clusterctl.plan.records import learn_secrets
from clusterctl.plan.verb import Cell, Control
from clusterctl.run.listener import Listener
from clusterctl.run.outcomes import Judged
from clusterctl.run.roster import Roster, to_replace
from clusterctl.store import Store


@dataclass
class Execution:
    fleet: Fleet
    store: Store
    run_id: str
    listener: Listener
    secrets: Secrets
    cancel: threading.Event
    force: bool = False
    wait_s: float = 0
    roster: Roster | None = None  # None in a run without a playbook
    must_finish: str | None = None  # what a further Ctrl-C must wait for
    abort: threading.Event = field(default_factory=threading.Event)  # stops `always` steps too
    steps: list[StepRecord] = field(default_factory=list)
    variables: dict[str, dict[str, str]] = field(default_factory=dict)  # by host, from earlier steps' outputs
    _shipped: set[tuple[str, str]] = field(default_factory=set)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def prepare(self, cells: Sequence[Cell]) -> None:
        """Learn the cells' secrets, and send the files that planning made, such as a topology for NCCL."""
        with self._lock:
            learn_secrets(self.secrets, cells)
            files = self.roster.files if self.roster else {}
            wanted = {
                host: ({target: path.read_bytes() for target, path in new},)
                for host, own in list(files.items())
                if (new := [each for each in list(own.items()) if (host, each[0]) not in self._shipped])
            }
            self.fleet.each(put_files, wanted, cancel=self.abort if self.steps else self.cancel).all()
            self._shipped |= {(host, target) for host, (sent,) in wanted.items() for target in sent}

    def current(self, cell: Cell, *, always: bool, silent: Collection[str] = ()) -> Cell:
        """The cell as it is to run now, after the hosts that were dropped or replaced."""
        planned = self.roster.current(cell, always=always, silent=silent) if self.roster else cell
        if planned is not cell:
            self.prepare([planned])
        return planned

    def add(self, step: StepRecord) -> int:
        with self._lock:
            self.steps.append(step)
            return len(self.steps) - 1

    def save(self, index: int, step: StepRecord) -> StepRecord:
        self.steps[index] = scrubbed = self.secrets.scrub(step)
        self.store.save_step(self.run_id, index, scrubbed)
        return scrubbed

    def amend(self, index: int, cell: Cell, step: StepRecord, judged: Judged) -> StepRecord:
        """Add to a finished step of one host how it compares with the other hosts."""
        step = replace(
            step, checks=(*step.checks, *judged.checks), warnings=(*step.warnings, *judged.warnings)
        )
        if failed := [each for each in judged.hosts if each.status == "failed"]:
            outcome = replace(step.outcomes[0], status="failed", error=failed[0].error)
            step = replace(step, status="failed", outcomes=(outcome,), error=summary([outcome]))
            step = self.dropping(cell, step, self.warn)
        self.save(index, step)
        return step

    def dropping(self, cell: Cell, step: StepRecord, warn: Callable[[str], None]) -> StepRecord:
        """Under `drop_failed`, take the hosts that failed out of the later steps."""
        wanted = cell.drop_failed or any(block.drop_failed for block in cell.within)
        if not (wanted and self.roster and step.status == "failed") or step.error_kind == "interrupted":
            return step
        failed = tuple(each.host for each in step.outcomes if each.status == "failed")
        if not (dropped := step.hosts if len(step.hosts) == 1 else failed):
            warn("no host can be blamed for this failure, so none is dropped")
            return step
        self.roster.dropped.update(dropped)
        warn(f"later steps run without {fold(dropped)}")
        return replace(step, dropped=dropped)

    def say(self, text: str) -> None:
        self.listener.say(self.secrets.text(text))

    def warn(self, text: str) -> None:
        self.listener.warn(self.secrets.text(text))


@dataclass(frozen=True, slots=True)
class Attempt:
    """Counted over a step's own retries and those of the groups around it."""

    restarts: int = 0
    max_restarts: int = 0
    replacements: tuple[Replacement, ...] = ()

    @property
    def variables(self) -> dict[str, str]:
        """torchrun's names, which count from 0, and ours."""
        return {
            "TORCHELASTIC_RESTART_COUNT": str(self.restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(self.max_restarts),
            "CLUSTERCTL_ATTEMPT": str(self.restarts + 1),
        }


class Retrying:
    """The attempts of one step or group."""

    def __init__(
        self,
        execution: Execution,
        control: Control,
        cancel: threading.Event,
        warn: Callable[[str], None],
    ) -> None:
        self.number = 1
        self._execution, self._control = execution, control
        self._cancel, self._warn = cancel, warn
        self._replacements: list[Replacement] = []
        self._failed_before: set[str] = set()

    @property
    def has_more(self) -> bool:
        return self.number <= self._control.retries and not self._cancel.is_set()

    def attempt(self, outer: Attempt) -> Attempt:
        tries = self._control.retries + 1
        return Attempt(
            outer.restarts * tries + self.number - 1,
            (outer.max_restarts + 1) * tries - 1,
            (*outer.replacements, *self._replacements),
        )

    def prepare(self, cell: Cell, failed: Sequence[StepRecord]) -> bool:
        """Wait, find the hosts again, and replace the bad ones. False if the run was cancelled meanwhile."""
        control, roster = self._control, self._execution.roster
        if control.retry_delay_s:
            self._execution.say(f"next attempt in {format_duration(control.retry_delay_s)}")
        if self._cancel.wait(control.retry_delay_s):
            return False
        self.number += 1
        hosts = list(dict.fromkeys(host for step in failed for host in step.hosts))
        silent = roster.silent(hosts) if roster else {}
        if roster and control.spares and cell.index is not None:
            reasons = {host: f"it was lost: {why}" for host, why in silent.items()} or to_replace(
                failed, self._failed_before
            )
            spares = [name for name in control.spares if name not in hosts]
            self._replacements += roster.replace_hosts(cell, reasons, spares, self.number, self._warn)
        self._failed_before = {
            each.host for step in failed for each in step.outcomes if each.status == "failed"
        }
        return True
