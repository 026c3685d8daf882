"""What diagnose and tune share: one bench step, run again and again on hosts that are held throughout."""

import pkgutil
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from clusterctl.bench.action import PREFLIGHT
from clusterctl.fleet.fleet import Fleet
from clusterctl.model.errors import InputError, suggest
from clusterctl.model.hosts import fold
from clusterctl.model.records import StepRecord
from clusterctl.plan.planner import Placed
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, Run

TIMEOUT_S = 600
_MOST_MESSAGES = 20


class Once(Listener):
    """Passes on what the runs say and warn of, but each thing once: they are the same step many times."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._heard: set[str] = set()
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        if self._new(text):
            self._listener.say(text)

    def warn(self, text: str) -> None:
        if self._new(text):
            self._listener.warn(text)

    def step_started(self, index: int, step: StepRecord) -> None:
        for warning in step.warnings:
            # What the plan says of these hosts it will say of each pair of them.
            if self._new(warning.removeprefix(f"{fold(step.hosts)}: ")):
                self._listener.warn(warning)

    def _new(self, text: str) -> bool:
        with self._lock:
            if text in self._heard or len(self._heard) > _MOST_MESSAGES:
                return False
            self._heard.add(text)
            if len(self._heard) > _MOST_MESSAGES:
                self._listener.warn("further warnings are in the stored run: see `clusterctl runs show last`")
            return len(self._heard) <= _MOST_MESSAGES


def choose_step(run: Run, name: str | None, suits: Callable[[Placed], bool]) -> Placed:
    """The bench step of this name, or else the first that suits, or else the first."""
    root = run.planner.playbook.root
    benches = [placed for placed in run.planner.steps() if placed.verb == "bench"]
    if not benches:
        raise root["steps"].error("the playbook has no bench step", "`clusterctl init` writes examples")
    named = [placed for placed in benches if name in (None, placed.name)]
    if not named:
        hint = suggest(name or "", [placed.name for placed in benches])
        raise InputError(f"the playbook has no bench step named '{name}'", where="--step", hint=hint)
    return next(filter(suits, named), named[0])


def with_deadline(placed: Placed, timeout_s: float | None) -> Placed:
    """A hang must end, and count: so the step always has a timeout, and is never retried."""
    step = placed.step.without("retries")
    if timeout_s or not placed.frame.entering(step).modifier("timeout"):
        step = step.having(timeout=f"{timeout_s or TIMEOUT_S:.3f}")
    return replace(placed, step=step)


@contextmanager
def holding(run: Run, hosts: Sequence[str], options: Options, listener: Listener) -> Iterator[None]:
    """Another job between two runs would be taken for a fault, or for a gain."""
    left_out = run.inventory.left_out
    for why in dict.fromkeys(left_out.values()):
        run.warn(f"left out {fold(name for name in left_out if left_out[name] == why)}: {why}")
    with run.fleet.exclusive(hosts, wait_s=options.wait_s, cancel=run.cancel, on_wait=listener.say):
        preflight(run.fleet, hosts, force=options.force)
        yield


def preflight(fleet: Fleet, hosts: Sequence[str], *, force: bool) -> None:
    """Busy GPUs must stop the whole job, and not pass for the failure of some runs."""
    pkgutil.resolve_name(PREFLIGHT)(fleet, hosts, force)


def why_failed(record: StepRecord) -> str:
    """One line of it: the rest is in the stored run."""
    reasons = record.result.reasons if record.result else ()
    text = record.error or "; ".join(reasons) or "it gave no result"
    return textwrap.shorten(text, 300, placeholder=" ...")
