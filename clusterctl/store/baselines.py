"""Results that later runs are measured against."""

import sqlite3
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clusterctl.model.errors import InputError
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.store import codec


@dataclass(frozen=True, slots=True)
class Baseline:
    name: str
    playbook: str
    run_id: str
    index: int  # of the step in its run
    saved_at: float
    step: StepRecord


def objection(step: StepRecord) -> str | None:
    """Why a step cannot be a baseline. A missed expectation is no reason: the figures still hold."""
    if step.status == "running":
        return "it is still running"
    if step.result is not None and step.result.verdict == "invalid":
        return "its result is invalid: " + "; ".join(step.result.reasons)
    if step.result is None or not step.result.rows:
        return "it measured nothing"
    return step.result.withheld


def candidates(
    run: RunRecord, steps: Mapping[int, StepRecord], name: str
) -> tuple[list[Baseline], list[tuple[StepRecord, str]]]:
    """The baselines that these steps give, and the benchmarks that give none, each with its reason."""
    series: dict[str, dict[object, Baseline]] = {}
    for index, step in steps.items():
        if step.result is not None or step.verb == "bench":
            each = Baseline(name, run.name, run.id, index, time.time(), step)
            series.setdefault(_key(each), {})[step.groups, step.hosts] = each  # a retry replaces its attempt
    chosen, refused = [], []
    for first, *rivals in (places.values() for places in series.values()):
        if rivals:
            refused.append((first.step, "it ran in several groups or on several sets of hosts"))
        elif reason := objection(first.step):
            refused.append((first.step, reason))
        else:
            chosen.append(first)
    return chosen, refused


def put(db: sqlite3.Connection, baseline: Baseline) -> None:
    if reason := objection(baseline.step):
        raise InputError(f"'{baseline.step.name}' cannot be a baseline: {reason}")
    names = codec.column(baseline.name), codec.column(baseline.playbook)
    db.execute(
        "INSERT OR REPLACE INTO baselines VALUES (?, ?, ?, ?, ?, ?)",
        (_key(baseline), *names, baseline.saved_at, baseline.run_id, baseline.index),
    )


def remove(db: sqlite3.Connection, baseline: Baseline) -> None:
    db.execute("DELETE FROM baselines WHERE key = ?", (_key(baseline),))


def find(
    db: sqlite3.Connection, playbook: str, step: str, matrix: Mapping[str, Any], name: str
) -> Baseline | None:
    found = _select(db, "WHERE key = ?", _series(name, playbook, step, matrix))
    return found[0] if found else None


def every(db: sqlite3.Connection) -> list[Baseline]:
    return _select(db, "ORDER BY playbook, name, position")


def _select(db: sqlite3.Connection, clause: str, *values: str) -> list[Baseline]:
    rows = db.execute(
        "SELECT name, playbook, run_id, position, saved_at, record "
        f"FROM baselines CROSS JOIN steps USING (run_id, position) {clause}",
        values,
    )
    return [
        Baseline(name, playbook, run_id, index, saved_at, codec.loads(StepRecord, record))
        for name, playbook, run_id, index, saved_at, record in rows.fetchall()
    ]


def _key(baseline: Baseline) -> str:
    return _series(baseline.name, baseline.playbook, baseline.step.name, baseline.step.matrix)


def _series(name: str, playbook: str, step: str, matrix: Mapping[str, Any]) -> str:
    return codec.key(codec.column(name), codec.column(playbook), step, matrix)
