"""The store as the rest of clusterctl sees it."""

import shlex
import shutil
import sqlite3
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from clusterctl.model.health import HostHealth
from clusterctl.model.paths import home, write_file
from clusterctl.model.records import Deployment, Diagnosis, HostRecord, MemberRecord, RunRecord, StepRecord
from clusterctl.store import baselines, codec, files, latest, runs
from clusterctl.store.baselines import Baseline
from clusterctl.store.database import Database, StoreError, current_format, explain
from clusterctl.store.latest import HostTopology, Latest
from clusterctl.store.logs import LogTail, LogWriter

T = TypeVar("T")

_FLUSHES_PER_S = 10
_SPARE_PLACES = (None, "/dev/shm")  # the temporary folder, which may be on the same full disk, then memory


class Store:
    """Safe for many threads, processes and hosts. Whatever goes wrong with its files is a StoreError.

    A commit waits for the disk, which on NFS takes longer than a short step does. So steps queue for
    a thread that commits at once whatever has gathered. Steps that could not be written stay queued,
    and every later write tries them again. A run whose end could not be written goes to a spare store
    when the `with` block is left, and the error says where.
    """

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or home()
        self.database = Database(self.root / "runs.db")
        self._queue_lock = threading.Lock()
        self._queue: dict[tuple[str, int], StepRecord] = {}
        self._writer: ThreadPoolExecutor | None = None
        self._flush_due = False
        self._flushed_at: deque[float] = deque(maxlen=_FLUSHES_PER_S)
        self._closing = threading.Event()
        self._behind = False  # the last write failed
        self._uncopied: set[str] = set()
        self._refused: dict[str, tuple[RunRecord, Mapping[int, StepRecord]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if isinstance(error, StoreError):
                error.hint = "\n  ".join(filter(None, (error.hint, *map(self._rescue, self._refused))))
            self.close()
        except StoreError:
            if error is None:  # else the first failure is the one to show
                raise

    def close(self) -> None:
        with self._queue_lock:
            writer, self._writer = self._writer, None
        if writer is not None:
            self._closing.set()
            writer.shutdown()
            self._closing.clear()
        try:
            self.flush()
            for run_id in sorted(self._uncopied):
                self._copy(run_id)
        finally:
            self.database.close()

    def save_run(self, run: RunRecord) -> None:
        """Insert or update all of a run but its steps."""
        self._save(run, {})

    def add(self, run: RunRecord) -> None:
        """Store a finished run with its steps, whole or not at all."""
        self._save(run, dict(enumerate(run.steps)))

    def heartbeat(self, run_id: str) -> None:
        with self._writing() as db:
            runs.touch(db, run_id)

    def save_step(self, run_id: str, index: int, step: StepRecord) -> None:
        """Insert or replace. A finished measurement, build or rollout is on disk when this returns."""
        urgent = step.status != "running" and bool(step.result or step.builds or step.deployments)
        with self._queue_lock:
            self._queue[run_id, index] = step
            if not (urgent or self._behind):
                if not self._flush_due:
                    self._flush_due = True
                    self._writer = self._writer or ThreadPoolExecutor(1, "store")
                    self._writer.submit(self._flush_paced)
                return
        self.flush()

    def flush(self) -> None:
        with self.database.lock:
            if self._queue:
                with self._writing():
                    pass

    def _flush_paced(self) -> None:
        """At once, unless steps come so fast that a commit for each would slow them down."""
        if len(self._flushed_at) == _FLUSHES_PER_S and time.monotonic() - self._flushed_at[0] < 2:
            self._closing.wait(1 / _FLUSHES_PER_S)
        self._flushed_at.append(time.monotonic())
        with self._queue_lock:
            self._flush_due = False
        self.flush()

    def open_log(self, run_id: str, index: int, *, timed: bool = True) -> LogWriter:
        return LogWriter(self.log_path(run_id, index), timed=timed)

    def read_log(self, run_id: str, index: int) -> LogTail:
        return LogTail(self.log_path(run_id, index))

    def log_path(self, run_id: str, index: int) -> Path:
        return self.folder(run_id) / f"{index}.log"

    def folder(self, run_id: str, *, make: bool = False) -> Path:
        folder = files.run_folder(self.root, run_id)
        if make:
            files.make_private(folder)
        return folder

    def files_dir(self, run_id: str) -> Path:
        """Where `fetch` steps put each host's files."""
        return self.folder(run_id) / "files"

    def write_output(self, run_id: str, chosen: Path | None, name: str, text: str) -> Path:
        """Write a file where the user chose, and always beside the logs, so that a bad path loses nothing."""
        kept = self.folder(run_id, make=True) / name
        write_file(kept, text)
        if chosen:
            write_file(chosen, text, hint=f"see {kept}")
        return chosen or kept

    def get(self, ref: str) -> RunRecord:
        """The run with this id or unique start of an id, or `last`, `last~N` or `PLAYBOOK@WHEN`."""
        with self._reading() as db:
            return runs.whole(db, runs.resolve(db, ref))

    def header(self, ref: str) -> RunRecord:
        """A run without its steps and topologies."""
        with self._reading() as db:
            return runs.header(db, runs.resolve(db, ref))

    def get_steps(self, ref: str, first: int = 0) -> tuple[RunRecord, dict[int, StepRecord]]:
        """A run's header, and its steps by the index under which they and their logs were saved."""
        with self._reading() as db:
            run = runs.header(db, runs.resolve(db, ref))
            return run, runs.steps(db, run, first)

    def runs(
        self,
        *,
        name: str | None = None,
        kind: str | None = None,
        status: str | None = None,
        since: float | None = None,
        having: Callable[[RunRecord], bool] | None = None,
        limit: int | None = None,
    ) -> list[RunRecord]:
        """Headers (no steps or topologies), newest first."""
        with self._reading() as db:
            found = (
                run
                for run in runs.headers(db, name, kind, since)
                if status in (None, run.status) and (not having or having(run))
            )
            return list(islice(found, limit))

    def running(self) -> list[tuple[RunRecord, str]]:
        """The header of each run that is running, with the host that drives it."""
        with self._reading() as db:
            return runs.running(db)

    def baseline(
        self, playbook: str, step: str, matrix: Mapping[str, Any], name: str = "default"
    ) -> StepRecord | None:
        with self._reading() as db:
            found = baselines.find(db, playbook, step, matrix, name)
        return found.step if found else None

    def baselines(self) -> list[Baseline]:
        with self._reading() as db:
            return baselines.every(db)

    def change_baselines(self, *, save: Iterable[Baseline] = (), remove: Iterable[Baseline] = ()) -> None:
        """All of it or none. An invalid result is refused."""
        with self._writing() as db:
            for each in remove:
                baselines.remove(db, each)
            for each in save:
                baselines.put(db, each)
            copy = files.BaselinesCopy(current_format(), tuple(baselines.every(db)))
            files.write_copy(files.runs_folder(self.root) / files.BASELINES_COPY, copy)

    def latest_steps(self) -> list[Latest[StepRecord]]:
        """The newest step that ran to an end, of each (playbook, groups, step, matrix, hosts), oldest
        first. Only applies count, and a skipped or busy step leaves the last real one in place."""
        return self._latest("step", StepRecord)

    def latest_busy_steps(self) -> list[Latest[StepRecord]]:
        """Of the same series, those that were refused for busy hosts and have not run since."""
        return self._latest("busy", StepRecord)

    def latest_members(self) -> list[Latest[MemberRecord]]:
        """The cluster's members as the newest run found them. `up` may come from an earlier run."""
        with self._reading() as db:
            return latest.read_members(db)

    def latest_runs(self) -> list[RunRecord]:
        """The header of the newest run that is over, of each (playbook, kind). Imports are left out,
        and so are runs that failed only because their hosts were busy."""
        with self._reading() as db:
            return latest.read_runs(db)

    def latest_hosts(self) -> list[Latest[HostRecord]]:
        return self._latest("host", HostRecord)

    def latest_health(self) -> list[Latest[HostHealth]]:
        return self._latest("health", HostHealth)

    def latest_topologies(self) -> list[Latest[HostTopology]]:
        """Of each host, from the newest run that recorded one."""
        with self._reading() as db:
            return latest.read_topologies(db)

    def latest_diagnoses(self) -> list[Latest[Diagnosis]]:
        """Of each playbook, the newest that ran to its end."""
        return self._latest("diagnosis", Diagnosis)

    def latest_deployments(self) -> list[Latest[Deployment]]:
        """Of each (host, into)."""
        return self._latest("deployment", Deployment)

    def _latest(self, topic: str, kind: type[T]) -> list[Latest[T]]:
        with self._reading() as db:
            return latest.read(db, topic, kind)

    def _save(self, run: RunRecord, steps: Mapping[int, StepRecord]) -> None:
        files.run_folder(self.root, run.id)  # refuses an id that is no safe file name
        if run.status != "running" and run.kind != "import":  # an imported log can be read again
            self._refused[run.id] = run, steps
        with self._writing() as db:
            put(db, run, steps)
        self._refused.pop(run.id, None)
        if run.status != "running":
            self._copy(run.id)

    def _rescue(self, run_id: str) -> str | None:
        """Put what is known of the run into a new store elsewhere, and say how to read it."""
        run, given = self._refused[run_id]
        steps: dict[int, StepRecord] = {}
        with suppress(StoreError), self.database.reading() as db:
            steps = runs.steps(db, run)
        steps |= {index: step for (owner, index), step in self._queue.items() if owner == run_id}
        steps |= given
        for place in _SPARE_PLACES if steps or run.diagnosis else ():
            with suppress(OSError, StoreError), ExitStack() as undo:
                spare = Store(Path(tempfile.mkdtemp(prefix=f"clusterctl-{run_id}-", dir=place)))
                undo.callback(shutil.rmtree, spare.root, ignore_errors=True)
                with closing(spare):
                    spare._save(run, steps)
                undo.pop_all()
                there, here = shlex.quote(str(spare.root)), shlex.quote(str(self.root))
                return (
                    f"the run was kept elsewhere; to see it: CLUSTERCTL_HOME={there} clusterctl runs show\n"
                    f"  to bring it back later: cp -r {there}/runs {here} && clusterctl runs repair"
                )
        return None

    def _copy(self, run_id: str) -> None:
        with self.database.reading() as db:
            self._uncopied.discard(run_id)
            if not runs.exists(db, run_id) or (run := runs.header(db, run_id)).status == "running":
                return
            steps = runs.stored_steps(db, run_id)
            run = replace(run, topologies=runs.topologies(db, run_id))
        path = files.run_folder(self.root, run_id) / files.RUN_COPY
        try:
            files.write_run_copy(path, run, steps)
        except OSError as error:
            failure = explain(error, path)
            stored = f"only the run's second copy is missing; to see the run: clusterctl runs show {run_id}"
            failure.hint = f"{failure.hint}\n  {stored}"
            raise failure from None

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        with suppress(StoreError):  # the next write reports it
            self.flush()
        with self.database.reading() as db:
            yield db

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction that also takes the queued steps."""
        with self.database.lock:
            try:
                with self.database.writing() as db:
                    yield db
                    with self._queue_lock:
                        taken = dict(self._queue)
                    self._put_queued(db, taken)
            except BaseException:
                self._behind = True
                raise
            self._behind = False
            with self._queue_lock:
                self._queue = {at: step for at, step in self._queue.items() if taken.get(at) is not step}

    def _put_queued(self, db: sqlite3.Connection, steps: Mapping[tuple[str, int], StepRecord]) -> None:
        for run_id in {run_id for run_id, _ in steps}:
            if not runs.exists(db, run_id):
                raise StoreError(f"run {run_id} is not in the store", where=str(self.database.path))
            runs.touch(db, run_id)
            self._uncopied.add(run_id)
        for (run_id, index), step in steps.items():
            _put_step(db, run_id, index, step)


def put(db: sqlite3.Connection, run: RunRecord, steps: Mapping[int, StepRecord]) -> None:
    runs.put_run(db, run)
    latest.note_run(db, run)
    for index, step in steps.items():
        _put_step(db, run.id, index, step)


def _put_step(db: sqlite3.Connection, run_id: str, index: int, step: StepRecord) -> None:
    record = codec.dumps(step)
    runs.put_step(db, run_id, index, record)
    latest.note_step(db, run_id, step, record)
