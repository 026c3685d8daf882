"""The newest record of each series, kept as runs are written, so that reading it scans no history.

An entry goes when its run is pruned. An older one never takes its place: it would pose as the newest.
"""

import sqlite3
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Generic, TypeVar

from clusterctl.model.records import MemberRecord, RunRecord, StepRecord
from clusterctl.store import codec, runs

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Latest(Generic[T]):
    run: RunRecord  # without its steps and topologies
    value: T
    at: float  # Unix time: the end of the step, or else of the run


@dataclass(frozen=True, slots=True)
class HostTopology:
    host: str
    fingerprint: str
    xml: str = ""


def note_run(db: sqlite3.Connection, run: RunRecord) -> None:
    if run.kind == "import":  # a log from elsewhere says nothing of this fleet today
        return
    note = partial(_note, db, run.id, run.ended_at or run.started_at)
    _note(db, run.id, run.started_at, "playbook", (run.name, run.kind), "{}")
    if run.diagnosis is not None and run.status != "interrupted":  # half of one must not clear a suspect
        note("diagnosis", (run.name,), codec.dumps(run.diagnosis))
    if run.members:
        _note_members(db, run)
    for host in run.hosts:
        note("host", (host.name,), codec.dumps(host))
        if host.topology is not None and host.topology in run.topologies:
            note("topology", (host.name,), codec.dumps(HostTopology(host.name, host.topology)))


def note_step(db: sqlite3.Connection, run_id: str, step: StepRecord, record: str) -> None:
    name, kind, started_at = db.execute(
        "SELECT name, kind, started_at FROM runs WHERE id = ?", (run_id,)
    ).fetchone()
    note = partial(_note, db, run_id, (step.started_at or started_at) + step.duration_s)
    if kind == "apply" and step.status not in ("running", "skipped"):
        series = name, step.groups, step.name, step.matrix, sorted(step.hosts)
        db.execute("DELETE FROM latest WHERE topic = 'busy' AND key = ?", (codec.key(series),))
        note("busy" if step.error_kind == "busy" else "step", series, record)
    if kind != "import":
        for health in step.health:
            note("health", (health.host,), codec.dumps(health))
        if step.diagnosis and step.error_kind != "interrupted":
            note("diagnosis", (name,), codec.dumps(step.diagnosis))
    for deployment in step.deployments:
        note("deployment", (deployment.host, deployment.into), codec.dumps(deployment))


def read(db: sqlite3.Connection, topic: str, kind: type[T]) -> list[Latest[T]]:
    """Oldest first, so that whoever folds them into coarser series keeps the newest."""
    header = cache(partial(runs.header, db))
    rows = db.execute("SELECT run_id, record, at FROM latest WHERE topic = ? ORDER BY at, rowid", (topic,))
    return [Latest(header(run_id), codec.loads(kind, record), at) for run_id, record, at in rows.fetchall()]


def read_topologies(db: sqlite3.Connection) -> list[Latest[HostTopology]]:
    of_run = cache(partial(runs.topologies, db))
    found = []
    for each in read(db, "topology", HostTopology):
        host, fingerprint = each.value.host, each.value.fingerprint
        xml = of_run(each.run.id)[fingerprint]
        found.append(Latest(each.run, HostTopology(host, fingerprint, xml), each.at))
    return found


def read_runs(db: sqlite3.Connection) -> list[RunRecord]:
    query = (
        "SELECT name, kind FROM latest CROSS JOIN runs ON id = run_id WHERE topic = 'playbook' ORDER BY at"
    )
    ended = (
        next((run for run in runs.headers(db, name, kind) if _counts(db, run)), None)
        for name, kind in db.execute(query).fetchall()
    )
    return [run for run in ended if run is not None]


def read_members(db: sqlite3.Connection) -> list[Latest[MemberRecord]]:
    snapshots = read(db, "members", tuple[MemberRecord, ...])
    return [Latest(each.run, member, each.at) for each in snapshots for member in each.value]


def _counts(db: sqlite3.Connection, run: RunRecord) -> bool:
    if run.status != "failed":
        return run.status != "running"
    return {step.error_kind for step in runs.steps(db, run).values() if step.status == "failed"} != {"busy"}


def _note_members(db: sqlite3.Connection, run: RunRecord) -> None:
    """One entry for all, so that a host that left the cluster goes. A run learns of them as it starts."""
    before = {each.value.name: each.value.up for each in read_members(db)}
    members = [replace(each, up=before.get(each.name)) if each.up is None else each for each in run.members]
    _note(db, run.id, run.started_at, "members", (), codec.dumps(members))


def _note(db: sqlite3.Connection, run_id: str, at: float, topic: str, series: object, record: str) -> None:
    db.execute(
        """INSERT INTO latest VALUES (?, ?, ?, ?, ?) ON CONFLICT (topic, key) DO UPDATE
        SET at = excluded.at, run_id = excluded.run_id, record = excluded.record WHERE excluded.at >= at""",
        (topic, codec.key(series), at, run_id, record),
    )
