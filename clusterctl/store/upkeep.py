"""Removing runs, and rebuilding a damaged database from the copies that runs keep of themselves."""

import os
import shutil
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.model.records import RunRecord
from clusterctl.store import baselines, files, runs
from clusterctl.store.codec import BadRecord, column
from clusterctl.store.database import Damaged, explained
from clusterctl.store.store import Store, put

_BATCH = 50  # runs a transaction, so that an apply never waits long for the lock


@dataclass(frozen=True, slots=True)
class Pruned:
    run: RunRecord
    size_bytes: int  # of its folder
    kept_because: str | None = None


def outdated(everything: Sequence[RunRecord], keep: int, before: float | None) -> list[RunRecord]:
    """Of runs listed newest first, those past the newest `keep` of their playbook and kind that also
    started before `before`."""
    seen: Counter[tuple[str, str]] = Counter()
    found = []
    for run in everything:
        seen[run.name, run.kind] += 1
        if seen[run.name, run.kind] > keep and (before is None or run.started_at < before):
            found.append(run)
    return found


def prune(
    store: Store, chosen: Sequence[RunRecord], *, dry_run: bool = False, spare_rollouts: bool = True
) -> list[Pruned]:
    """Remove the chosen runs, but never a running one or one that holds a baseline."""
    outcome = []
    for start in range(0, len(chosen), _BATCH):
        with store.database.reading() if dry_run else store.database.writing() as db:
            for run in chosen[start : start + _BATCH]:
                if not runs.exists(db, run.id):  # another prune came first
                    continue
                reason = _reason_to_keep(db, run.id, spare_rollouts)
                outcome.append(Pruned(run, _size_bytes(store, run.id), reason))
                if reason is None and not dry_run:
                    _remove(store, db, run.id)
            if not dry_run:
                db.execute("DELETE FROM topologies WHERE digest NOT IN (SELECT digest FROM run_topologies)")
    return outcome


def _reason_to_keep(db: sqlite3.Connection, run_id: str, spare_rollouts: bool) -> str | None:
    if runs.header(db, run_id).status == "running":
        return "it is running"
    if db.execute("SELECT 1 FROM baselines WHERE run_id = ?", (run_id,)).fetchone():
        return "it holds a baseline"
    newest_rollout = "SELECT 1 FROM latest WHERE run_id = ? AND topic = 'deployment'"
    if spare_rollouts and db.execute(newest_rollout, (run_id,)).fetchone():
        return "it is a host's newest rollout"
    return None


def _size_bytes(store: Store, run_id: str) -> int:
    paths = files.run_folder(store.root, run_id).rglob("*")
    return sum(path.lstat().st_size for path in paths if not path.is_dir())


def _remove(store: Store, db: sqlite3.Connection, run_id: str) -> None:
    # The folder goes first: on a full disk, that makes the room that SQLite's journal needs.
    folder = files.run_folder(store.root, run_id)
    with explained(folder), suppress(FileNotFoundError):
        shutil.rmtree(folder)
    db.execute("DELETE FROM runs WHERE id = ?", (run_id,))


@dataclass(slots=True)
class Repair:
    set_aside: Path | None = None  # where the damaged database now lies
    runs: list[str] = field(default_factory=list)  # restored
    baselines: int = 0
    lost: dict[str, str] = field(default_factory=dict)  # path to reason


def repair(store: Store) -> Repair:
    """Deletes nothing. A sound database only gains the runs, ends of runs and baselines that it lacks."""
    done = Repair()
    try:
        _check(store)
    except Damaged:
        done.set_aside = _set_aside(store)
    folder = files.runs_folder(store.root)
    with explained(folder):
        folders = sorted(path for path in folder.glob("*") if path.is_dir())
    for each in folders:
        _restore_run(store, each, done)
    if (folder / files.BASELINES_COPY).exists():
        _restore_baselines(store, folder / files.BASELINES_COPY, done)
    return done


def _check(store: Store) -> None:
    with store.database.reading() as db:
        if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise BadRecord(finding)
    # SQLite keeps no checksum of a row's text, so each record is read too.
    for run in store.runs():
        store.get(run.id)
    store.latest_steps(), store.latest_hosts(), store.latest_topologies()
    store.latest_diagnoses(), store.latest_deployments()


def _set_aside(store: Store) -> Path:
    store.database.close()
    path = store.database.path
    with explained(path):
        handle, name = tempfile.mkstemp(dir=path.parent, prefix=time.strftime("runs.db.damaged-%Y%m%d-"))
        os.close(handle)
        # SQLite would play a journal left behind into the new file.
        if (journal := Path(f"{path}-journal")).exists():
            journal.replace(f"{name}-journal")
        return path.replace(name)


def _restore_run(store: Store, folder: Path, done: Repair) -> None:
    with store.database.reading() as db:
        row = db.execute("SELECT controller FROM runs WHERE id = ?", (column(folder.name),)).fetchone()
    if row == (None,):  # its end is stored
        return
    if not (folder / files.RUN_COPY).exists():
        if row is None:
            done.lost[str(folder)] = "the run never finished, so it has only its logs"
        return
    try:
        copy = files.read_copy(folder / files.RUN_COPY, files.RunCopy)
    except BadRecord as error:
        done.lost[str(folder)] = f"its copy is damaged too ({error})"
        return
    with store.database.writing() as db:
        put(db, copy.run, {int(index): step for index, step in copy.steps.items()})
    done.runs.append(copy.run.id)


def _restore_baselines(store: Store, path: Path, done: Repair) -> None:
    try:
        saved = files.read_copy(path, files.BaselinesCopy).baselines
    except BadRecord as error:
        done.lost[str(path)] = f"the copy of the baselines is damaged ({error})"
        return
    with store.database.writing() as db:
        for each in saved:
            if not runs.exists(db, each.run_id):
                done.lost[str(path)] = f"a baseline of '{each.playbook}' went with run {each.run_id}"
            elif _absent(db, each):
                baselines.put(db, each)
                done.baselines += 1


def _absent(db: sqlite3.Connection, each: baselines.Baseline) -> bool:
    return baselines.find(db, each.playbook, each.step.name, each.step.matrix, each.name) is None
