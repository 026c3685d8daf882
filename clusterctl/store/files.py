"""The files beside the database: a folder for each run, and second copies from which it can be rebuilt."""

import gzip
import os
import re
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.store import codec
from clusterctl.store.baselines import Baseline
from clusterctl.store.database import current_format, newer

RUN_COPY = "run.json.gz"
BASELINES_COPY = "baselines.json.gz"

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Copy:
    format: int


@dataclass(frozen=True, slots=True)
class RunCopy(_Copy):
    run: RunRecord
    steps: Mapping[str, StepRecord]  # by index


@dataclass(frozen=True, slots=True)
class BaselinesCopy(_Copy):
    baselines: tuple[Baseline, ...]


def runs_folder(root: Path) -> Path:
    return root / "runs"


def run_folder(root: Path, run_id: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*", run_id):
        raise ValueError(f"{run_id!r} is not a run id")
    return runs_folder(root) / run_id


def make_private(folder: Path) -> None:
    """`mkdir(parents=True)` gives its mode to the last folder alone."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def write_run_copy(path: Path, run: RunRecord, steps: Mapping[int, str]) -> None:
    """A `RunCopy`, from steps that are JSON already."""
    entries = ",".join(f'"{index}":{record}' for index, record in steps.items())
    _write(path, f'{{"format":{current_format()},"run":{codec.dumps(run)},"steps":{{{entries}}}}}')


def write_copy(path: Path, copy: BaselinesCopy) -> None:
    _write(path, codec.dumps(copy))


def _write(path: Path, text: str) -> None:
    make_private(path.parent)
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(gzip.compress(text.encode(), compresslevel=3, mtime=0))
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def read_copy(path: Path, kind: type[T]) -> T:
    try:
        text = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise codec.BadRecord(str(error)) from None
    if (found := codec.loads(_Copy, text).format) > current_format():
        raise newer(path, found)
    return codec.loads(kind, text)
