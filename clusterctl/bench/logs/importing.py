"""A benchmark log from anywhere, stored as a run."""

import io
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from clusterctl import __version__
from clusterctl.bench.logs import parse_log
from clusterctl.model.errors import InputError
from clusterctl.model.launch import Output
from clusterctl.model.records import HostRecord, RunRecord, StepRecord
from clusterctl.model.result import Result
from clusterctl.model.secrets import Secrets
from clusterctl.model.text import reading, sniff_encoding
from clusterctl.model.units import format_size
from clusterctl.store import Store, new_run_id

PIPE_LIMIT_BYTES = 2 << 30
_CHUNK = 1 << 20


def import_log(
    store: Store,
    path: Path,
    *,
    name: str | None = None,
    step: str | None = None,
    collective: str | None = None,
    ranks: int | None = None,
    command: Sequence[str] = (),
) -> RunRecord:
    """Each benchmark run in the log becomes a step, and the log is kept as the first one's."""
    secrets, now = Secrets(os.environ), time.time()
    with _rereadable(path) as source:
        steps = _steps(parse_log(source, collective=collective, ranks=ranks), step)
        run = RunRecord(
            new_run_id(),
            name or path.stem,
            "import",
            "failed" if any(each.status == "failed" for each in steps) else "ok",
            now,
            now,
            command=tuple(command),
            version=__version__,
            hosts=tuple(map(HostRecord, dict.fromkeys(host for each in steps for host in each.hosts))),
            steps=steps,
        )
        run = secrets.scrub(run)
        try:
            with store.open_log(run.id, 0, timed=False) as log:
                for text in _chunks(source):
                    log.write(Output("", None, "stdout", secrets.text(text).encode()))
            store.add(run)
        except BaseException:
            shutil.rmtree(store.log_path(run.id, 0).parent, ignore_errors=True)
            raise
    return run


def _steps(results: Sequence[Result], name: str | None) -> tuple[StepRecord, ...]:
    """Runs of one name are told apart by matrix values: their data type, or else their place in the log."""
    names = [
        name or ("benchmark" if result.collective == "unknown" else result.collective) for result in results
    ]
    dtypes = [result.rows[0].dtype if result.rows else None for result in results]
    same_name, same_dtype = Counter(names), Counter(zip(names, dtypes, strict=True))
    steps = []
    for number, (result, title, dtype) in enumerate(zip(results, names, dtypes, strict=True), 1):
        telling = {"dtype": dtype} if dtype and same_dtype[title, dtype] == 1 else {"part": number}
        steps.append(
            StepRecord(
                title,
                "bench",
                "failed" if result.verdict == "invalid" else "ok",
                matrix=telling if same_name[title] > 1 else {},
                hosts=tuple(dict.fromkeys(device.host for device in result.devices)),
                result=result,
            )
        )
    return tuple(steps)


def _chunks(path: Path) -> Iterator[str]:
    """They end at a line's end where there is one, so that no secret is cut in two and missed."""
    with reading(path, "log"), path.open("rb") as raw:
        text = io.TextIOWrapper(raw, sniff_encoding(raw.peek(64)), errors="replace")
        while chunk := text.read(_CHUNK):
            yield chunk + text.readline(_CHUNK)


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    if not path.is_fifo():
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, path.open("rb") as pipe:
        while data := pipe.read(_CHUNK):
            if copy.write(data) and copy.tell() > PIPE_LIMIT_BYTES:
                message = f"a log in a pipe is over the size limit of {format_size(PIPE_LIMIT_BYTES)}"
                raise InputError(message, where=str(path), hint="save it to a file, and import that")
        copy.flush()
        try:
            yield Path(copy.name)
        except InputError as error:
            error.where = error.where and error.where.replace(copy.name, str(path))
            raise
