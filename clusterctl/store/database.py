"""The SQLite file: its format, transactions, and a clear message for each way that it fails."""

import errno
import os
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from clusterctl.model.errors import WorkError
from clusterctl.store.codec import BadRecord

BUSY_TIMEOUT_S = 60

_ELSEWHERE = "or set CLUSTERCTL_HOME to another folder"
APPLICATION_ID = 0x6363746C  # "cctl"

# MIGRATIONS[n] takes format n to n + 1. A released entry is never edited.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, kind TEXT NOT NULL, started_at REAL NOT NULL,
            controller TEXT, heartbeat_at REAL NOT NULL, record TEXT NOT NULL)""",
        "CREATE INDEX runs_by_time ON runs (started_at)",
        "CREATE INDEX runs_by_name ON runs (name, kind, started_at)",
        """CREATE TABLE steps (
            run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE, position INTEGER NOT NULL,
            record TEXT NOT NULL, PRIMARY KEY (run_id, position))""",
        "CREATE TABLE topologies (digest TEXT PRIMARY KEY, xml TEXT NOT NULL)",
        """CREATE TABLE run_topologies (
            run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE, fingerprint TEXT NOT NULL,
            digest TEXT NOT NULL REFERENCES topologies, PRIMARY KEY (run_id, fingerprint))""",
        "CREATE INDEX run_topologies_by_digest ON run_topologies (digest)",
        """CREATE TABLE baselines (
            key TEXT PRIMARY KEY, name TEXT NOT NULL, playbook TEXT NOT NULL, saved_at REAL NOT NULL,
            run_id TEXT NOT NULL REFERENCES runs, position INTEGER NOT NULL)""",
        """CREATE TABLE latest (
            topic TEXT NOT NULL, key TEXT NOT NULL, at REAL NOT NULL,
            run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE, record TEXT NOT NULL,
            PRIMARY KEY (topic, key))""",
        "CREATE INDEX latest_by_run ON latest (run_id)",
    ),
)


def current_format() -> int:
    return len(MIGRATIONS)


def stored_format(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade(db: sqlite3.Connection) -> None:
    """Call inside a transaction, so that a store is upgraded whole or not at all."""
    for statements in MIGRATIONS[stored_format(db) :]:
        for statement in statements:
            db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {current_format()}")


class StoreError(WorkError):
    """The store cannot be read or written. What it already holds is left as it was."""


class Damaged(StoreError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"the run store is damaged ({cause})",
            where=str(path),
            hint="`clusterctl runs repair` sets this file aside and rebuilds it from each run's own copy",
        )


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn whatever the disk or SQLite raises into a StoreError."""
    try:
        yield
    except (OSError, sqlite3.Error, BadRecord) as error:
        raise explain(error, path) from None


def explain(error: Exception, path: Path) -> StoreError:
    name = getattr(error, "sqlite_errorname", "")
    number = getattr(error, "errno", None)
    cause = getattr(error, "strerror", None) or error
    if isinstance(error, BadRecord) or name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
        return Damaged(path, error)
    if str(error).startswith("Could not decode"):  # raised by Python's module, so it has no code
        return Damaged(path, "a record is not text")
    if name == "SQLITE_FULL" or number in (errno.ENOSPC, errno.EDQUOT):
        message = "the run store's disk is full, or its quota is spent"
        hint = f"free some space (`clusterctl runs prune` removes old runs), {_ELSEWHERE}"
    elif name.startswith("SQLITE_BUSY"):
        message = f"another process has kept the run store locked for {BUSY_TIMEOUT_S} s"
        hint = f"look for a suspended clusterctl or an open sqlite3 shell, {_ELSEWHERE}"
    elif name.startswith("SQLITE_IOERR"):
        message = f"the run store's file system failed ({name})"
        hint = f"check its quota and that it supports locks (NFS: no nolock; Lustre: flock), {_ELSEWHERE}"
    elif name.startswith("SQLITE_READONLY") or number == errno.EROFS:
        message, hint = "the run store is read-only", f"make it writable, {_ELSEWHERE}"
    else:
        message, hint = f"cannot use the run store: {cause}", f"check its owner and mode, {_ELSEWHERE}"
    return StoreError(message, where=str(path), hint=hint)


class Database:
    """One connection, shared by threads. Only a write creates the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._db: sqlite3.Connection | None = None

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self.lock, explained(self.path):
            if self._absent():
                with closing(sqlite3.connect(":memory:")) as empty:
                    upgrade(empty)
                    yield empty
            else:
                with self._transaction("BEGIN") as db:
                    yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self.lock, explained(self.path):
            if self._absent():
                self._create()
            # IMMEDIATE waits its turn; a read that later turns into a write would fail at once.
            with self._transaction("BEGIN IMMEDIATE") as db:
                yield db

    def close(self) -> None:
        with self.lock:
            if self._db is not None:
                self._db.close()
                self._db = None

    def _absent(self) -> bool:
        """Newer Pythons' `exists` also says no of a folder that may not be read, which is an error here."""
        try:
            return self._db is None and not self.path.stat()
        except FileNotFoundError:
            return True

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        db = self._db = self._db or self._open()
        try:
            db.execute(begin)
            if self._format(db) < current_format():
                db.rollback()
                db.execute("BEGIN IMMEDIATE")
                self._format(db)  # a newer version may have come first
                upgrade(db)
            yield db
            db.commit()
        finally:
            db.rollback()

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            f"{self.path.absolute().as_uri()}?mode=rw",
            uri=True,
            timeout=BUSY_TIMEOUT_S,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            self._format(db)
            # WAL needs memory shared by all users of the file, which hosts on NFS do not have.
            # A journal that stays also keeps room to finish a run, or to prune, on a full disk.
            db.execute("PRAGMA journal_mode = PERSIST")
            db.execute(f"PRAGMA journal_size_limit = {4 << 20}")
            db.execute("PRAGMA foreign_keys = ON")
        except BaseException:
            db.close()
            raise
        return db

    def _format(self, db: sqlite3.Connection) -> int:
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise Damaged(self.path, "the file is empty, or another program's")
        found = stored_format(db)
        if found > current_format():
            raise newer(self.path, found)
        return found

    def _create(self) -> None:
        """The file appears whole, so that an empty one always means damage."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(dir=self.path.parent, prefix=".new-")
        os.close(handle)
        draft = Path(name)
        try:
            with closing(sqlite3.connect(draft, isolation_level=None)) as db:
                db.execute("PRAGMA auto_vacuum = FULL")  # pruning gives the space back
                db.execute("BEGIN")
                upgrade(db)
                db.commit()
            try:
                os.link(draft, self.path)
            except OSError:  # another process came first, or the file system has no hard links
                if not self.path.exists():
                    draft.rename(self.path)
        finally:
            draft.unlink(missing_ok=True)


def newer(path: Path, found: int) -> StoreError:
    return StoreError(
        f"a newer clusterctl wrote this run store: its format is {found}, "
        f"and this version reads up to {current_format()}",
        where=str(path),
        hint=f"upgrade clusterctl, {_ELSEWHERE}",
    )
