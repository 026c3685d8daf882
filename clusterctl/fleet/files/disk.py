"""Writing so that a kill or a full disk leaves the old state or the new one."""

import errno
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from clusterctl.model.errors import ClusterctlError, WorkError

T = TypeVar("T")
FULL = (errno.ENOSPC, errno.EDQUOT)
FORMAT = 1  # of journals, release records and cached artifacts


@contextmanager
def explained() -> Iterator[None]:
    """Give a failed file operation its path and its reason."""
    try:
        yield
    except OSError as error:
        full = error.errno in FULL
        reason = f"the disk is full ({error.strerror})" if full else error.strerror or str(error)
        raise WorkError(f"{error.filename}: {reason}" if error.filename else reason) from None


def need_space(folder: Path, size_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if size_bytes > free_bytes:
        raise WorkError(
            f"{folder}: the disk is full: no space for {size_bytes:,} bytes, {free_bytes:,} are free"
        )


def remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for parent, names, _ in os.walk(path):  # a build may leave folders read-only
        for folder in (Path(parent, name) for name in names):
            if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                folder.chmod(0o700)
    shutil.rmtree(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_document(path: Path, document: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **document}))


def overwrite_document(path: Path, document: dict[str, Any]) -> None:
    """Replace a document with a shorter one, which takes no new space. Only a power cut can tear it."""
    with path.open("r+b", buffering=0) as file:
        file.write(json.dumps({"format": FORMAT, **document}).encode().ljust(path.stat().st_size))
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_text(text, "utf-8")
        sync(draft)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        error.filename = str(path)
        raise
    sync(path.parent)


class DamagedDocument(WorkError):
    """A stored document cannot be understood."""


def read_document(path: Path, decode: Callable[[dict[str, Any]], T]) -> T | None:
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        document = json.loads(data)
        if (version := document["format"]) <= FORMAT:
            return decode(document)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, ClusterctlError):
        raise DamagedDocument(
            f"{path} is damaged", hint="remove it and apply again; its history is lost"
        ) from None
    raise WorkError(f"{path} has format {version}, from a newer clusterctl", hint="upgrade clusterctl")


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """An empty folder that is ours while this process lives. Those of dead processes are cleared away."""
    folder = parent / uuid.uuid4().hex
    with ExitStack() as stack:
        with explained():
            parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_owning(folder))
            for other in [path for path in parent.iterdir() if path.is_dir()]:
                with suppress(OSError), _owning(other):
                    pass
            folder.mkdir()
        yield folder


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError when another owns the folder, and removes it afterwards."""
    lock = folder.with_suffix(".lock")
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            remove(folder)
            lock.unlink(missing_ok=True)
