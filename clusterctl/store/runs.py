"""The rows of runs and their steps, and how they read once the process that wrote them is gone."""

import math
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from datetime import time as day
from functools import lru_cache
from pathlib import Path

from clusterctl.model.errors import InputError, suggest
from clusterctl.model.paths import short_hostname
from clusterctl.model.records import RunRecord, RunStatus, StepRecord
from clusterctl.model.units import parse_duration
from clusterctl.node.processes import start_ticks
from clusterctl.store import codec

_LETTERS = "bcdfghjkmnpqrstvwxz"  # no vowels, so no words, and never the start of "last"
_LAST = re.compile(r"last(?:~([0-9]{1,9}))?")
_HEADERS = "SELECT record, controller, heartbeat_at FROM runs"
_NEWEST_FIRST = "ORDER BY started_at DESC, rowid DESC"
STALE_AFTER_S = 90  # nine missed heartbeats, which leaves room for a slow NFS server and for clock skew

_CUT_SHORT = "the run ended before this step finished"


@dataclass(frozen=True, slots=True)
class Controller:
    host: str
    pid: int
    pid_space: str | None  # the boot and namespace in which `pid` means this process
    start_ticks: str | None  # tells it from a later process with the same pid

    def alive(self, heartbeat_at: float) -> bool:
        if self.pid_space is not None and self.pid_space == _pid_space():
            return start_ticks(self.pid) == self.start_ticks
        return time.time() - heartbeat_at < STALE_AFTER_S


def new_run_id() -> str:
    """Random, so that a few characters pick one out. It starts with a letter, so it is never a number."""
    first, *rest = os.urandom(10)
    symbols = _LETTERS + "23456789"
    return _LETTERS[first % len(_LETTERS)] + "".join(symbols[byte % len(symbols)] for byte in rest)


def put_run(db: sqlite3.Connection, run: RunRecord) -> None:
    controller = codec.dumps(this_process()) if run.status == "running" else None
    record = codec.dumps(replace(run, steps=(), topologies={}))
    db.execute(
        """INSERT INTO runs (id, name, kind, started_at, controller, heartbeat_at, record)
        VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
            name = excluded.name, kind = excluded.kind, started_at = excluded.started_at,
            controller = excluded.controller, heartbeat_at = excluded.heartbeat_at,
            record = excluded.record""",
        (run.id, codec.column(run.name), run.kind, run.started_at, controller, time.time(), record),
    )
    for fingerprint, xml in run.topologies.items():
        digest = codec.key(xml)
        db.execute("INSERT OR IGNORE INTO topologies VALUES (?, ?)", (digest, codec.column(xml)))
        db.execute("INSERT OR REPLACE INTO run_topologies VALUES (?, ?, ?)", (run.id, fingerprint, digest))


def put_step(db: sqlite3.Connection, run_id: str, index: int, record: str) -> None:
    db.execute("INSERT OR REPLACE INTO steps VALUES (?, ?, ?)", (run_id, index, record))


def touch(db: sqlite3.Connection, run_id: str) -> None:
    db.execute("UPDATE runs SET heartbeat_at = ? WHERE id = ?", (time.time(), run_id))


def exists(db: sqlite3.Connection, run_id: str) -> bool:
    return db.execute("SELECT 1 FROM runs WHERE id = ?", (codec.column(run_id),)).fetchone() is not None


def resolve(db: sqlite3.Connection, ref: str) -> str:
    hint = "`clusterctl runs list` shows the runs; name one by its id, `last`, `last~1` or `PLAYBOOK@7d`"
    text = codec.column(ref).strip()
    if "@" in text:
        return _resolve_playbook(db, *text.rsplit("@", 1))
    if match := _LAST.fullmatch(text.lower()):
        rows = db.execute(f"SELECT id FROM runs {_NEWEST_FIRST} LIMIT 1 OFFSET ?", (int(match[1] or 0),))
    else:
        rows = db.execute(
            "SELECT id FROM runs WHERE id >= ? AND id < ? ORDER BY id LIMIT 6", (text, text + "\U0010ffff")
        )
    ids: list[str] = [found for (found,) in rows.fetchall()]
    if text and ids and (len(ids) == 1 or ids[0] == text):
        return ids[0]
    if text and ids:
        more = ", ..." if len(ids) > 5 else ""
        raise InputError(f"'{ref}' starts the ids of several runs: {', '.join(ids[:5])}{more}", hint=hint)
    if not db.execute("SELECT 1 FROM runs LIMIT 1").fetchone():
        raise InputError("no run is stored yet", hint="`clusterctl apply` and `runs import` store runs")
    if db.execute("SELECT 1 FROM runs WHERE name = ?", (text,)).fetchone():
        hint = f"that is a playbook; its newest run is `{text}@last`"
    raise InputError(f"there is no run '{ref}'", hint=hint)


def _resolve_playbook(db: sqlite3.Connection, name: str, when: str) -> str:
    """A playbook's newest run at some time, or its `last` or `last~N`. No name means the last run's."""
    name = name or header(db, resolve(db, "last")).name
    back = _LAST.fullmatch(when.lower())
    try:
        moment = math.inf if back else parse_moment(when, end_of_day=True)
    except ValueError as error:
        raise InputError(str(error), where=f"{name}@{when}") from None
    own = "FROM runs WHERE name = ? AND kind NOT IN ('diagnose', 'tune')"
    query = f"SELECT id {own} AND started_at <= ? {_NEWEST_FIRST} LIMIT 1 OFFSET ?"
    if row := db.execute(query, (name, moment, int(back[1] or 0) if back else 0)).fetchone():
        return str(row[0])
    if oldest := db.execute(f"SELECT min(started_at) {own}", (name,)).fetchone()[0]:
        raise InputError(f"'{name}' has no run as old as {when}; its oldest is from {local_time(oldest)}")
    names = (each for (each,) in db.execute("SELECT DISTINCT name FROM runs").fetchall() if each != name)
    raise InputError(f"no playbook named '{name}' has been applied", hint=suggest(name, names))


def parse_moment(text: str, *, end_of_day: bool = False) -> float:
    """Unix time, from an age such as 7d, or a date and perhaps a time in ISO form. Raises ValueError."""
    text = text.strip()
    with suppress(ValueError):
        if not text.isdigit():  # 7 could be seconds or days
            return time.time() - parse_duration(text)
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text), day.max if end_of_day else day.min).timestamp()
    with suppress(ValueError):
        return datetime.fromisoformat(text).timestamp()
    raise ValueError(
        f"'{text}' is not an age or a date; write it like 12h, 7d, 2026-03-01 or 2026-03-01T14:30"
    )


def local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def header(db: sqlite3.Connection, run_id: str) -> RunRecord:
    """A run without its steps and topologies."""
    row = db.execute(f"{_HEADERS} WHERE id = ?", (run_id,)).fetchone()
    if row is None:
        raise codec.BadRecord(f"run {run_id} is missing")
    return _header(*row)


def headers(
    db: sqlite3.Connection, name: str | None = None, kind: str | None = None, since: float | None = None
) -> Iterator[RunRecord]:
    """Newest first, and read only as far as the caller goes."""
    tests = {"name = ?": name and codec.column(name), "kind = ?": kind, "started_at >= ?": since}
    wanted = {test: value for test, value in tests.items() if value is not None}
    for row in db.execute(
        f"{_HEADERS} WHERE {' AND '.join(wanted) or 1} {_NEWEST_FIRST}", [*wanted.values()]
    ):
        yield _header(*row)


def running(db: sqlite3.Connection) -> list[tuple[RunRecord, str]]:
    rows = db.execute(f"{_HEADERS} WHERE controller IS NOT NULL").fetchall()
    found = ((_header(*row), codec.loads(Controller, row[1]).host) for row in rows)
    return [(run, host) for run, host in found if run.status == "running"]


def stored_steps(db: sqlite3.Connection, run_id: str, first: int = 0) -> dict[int, str]:
    query = "SELECT position, record FROM steps WHERE run_id = ? AND position >= ? ORDER BY position"
    return dict(db.execute(query, (run_id, first)))


def steps(db: sqlite3.Connection, run: RunRecord, first: int = 0) -> dict[int, StepRecord]:
    return {index: cut_short(_step(record), run) for index, record in stored_steps(db, run.id, first).items()}


@lru_cache(maxsize=4)  # who follows a run reads its running step again and again
def _step(record: str) -> StepRecord:
    return codec.loads(StepRecord, record)


def topologies(db: sqlite3.Connection, run_id: str) -> dict[str, str]:
    query = "SELECT fingerprint, xml FROM run_topologies JOIN topologies USING (digest) WHERE run_id = ?"
    return dict(db.execute(query, (run_id,)))


def whole(db: sqlite3.Connection, run_id: str) -> RunRecord:
    run = header(db, run_id)
    by_index = steps(db, run)
    # A controller that died among parallel steps can leave a gap, and `parent` counts from the start.
    place: dict[int | None, int] = {index: position for position, index in enumerate(by_index)}
    listed = tuple(
        step if place.get(step.parent) == step.parent else replace(step, parent=place.get(step.parent))
        for step in by_index.values()
    )
    return replace(run, steps=listed, topologies=topologies(db, run_id))


def _header(record: str, controller: str | None, heartbeat_at: float) -> RunRecord:
    run = codec.loads(RunRecord, record)
    if controller is not None and not (owner := codec.loads(Controller, controller)).alive(heartbeat_at):
        return abandoned(run, owner, heartbeat_at)
    return run


def this_process() -> Controller:
    return Controller(short_hostname(), os.getpid(), _pid_space(), start_ticks(os.getpid()))


def abandoned(run: RunRecord, controller: Controller, heartbeat_at: float) -> RunRecord:
    error = f"its controller (process {controller.pid} on {controller.host}) died or stopped answering"
    status: RunStatus = "lost" if run.detached else "interrupted"
    return replace(run, status=status, ended_at=max(heartbeat_at, run.started_at), error=error)


def cut_short(step: StepRecord, run: RunRecord) -> StepRecord:
    """A step still marked as running in a run that is over: its rows are kept, and not trusted."""
    if step.status != "running" or run.status == "running":
        return step
    result = step.result and replace(
        step.result, verdict="invalid", reasons=tuple(dict.fromkeys((_CUT_SHORT, *step.result.reasons)))
    )
    elapsed_s = run.ended_at - step.started_at if run.ended_at and step.started_at else 0.0
    return replace(
        step, status="failed", error=_CUT_SHORT, result=result, duration_s=max(step.duration_s, elapsed_s)
    )


def _pid_space() -> str | None:
    try:
        if Path("/proc/self").readlink().name != str(os.getpid()):
            return None  # /proc belongs to another namespace
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return None
