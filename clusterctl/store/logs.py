"""A step's output, as one file that grep can read:

    gpu01 3 stdout| a whole line
    gpu01 3 stderr+ a piece that had no newline yet
    gpu01 - stderr| the launcher's own

The bytes after the mark are the process's, unchanged. A second file says when they came: a list of
offsets into the log, each with the time of the lines from there on.
"""

import errno
import os
import re
import struct
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import TracebackType
from typing import Self
from urllib.parse import quote, unquote

from clusterctl.model.launch import Output
from clusterctl.store.database import StoreError, explain, explained
from clusterctl.store.files import make_private

_PREFIX = re.compile(rb"([!-~]*) ([0-9]{1,12}|-) std(out|err)([|+]) ")
_STAMP = struct.Struct("<Qd")
_STAMP_EVERY_S = 0.01
_PIECE_BYTES = 1 << 20
_RESERVE_BYTES = 32 << 20
_RECHECK_BYTES = 8 << 20


class LogWriter:
    """Appends at once, unbuffered. A log that cannot be written must not stop the ranks that feed it,
    so `write` drops the rest and `close` reports it."""

    def __init__(self, path: Path, *, timed: bool = True) -> None:
        self.path = path
        self._timed = timed
        self._lock = threading.Lock()
        self._handles: dict[Path, int] = {}
        self._stamped_at = 0.0
        self._room_bytes = 0
        self._failure: OSError | None = None

    def write(self, output: Output) -> None:
        source = f"{quote(output.host, errors='replace')} {'-' if output.rank is None else output.rank}"
        prefix = f"{source} {output.stream}".encode()
        lines, newline, piece = output.data.rpartition(b"\n")
        data = prefix + b"| " + lines.replace(b"\n", b"\n" + prefix + b"| ") + b"\n" if newline else b""
        if piece:
            data += prefix + b"+ " + piece + b"\n"
        with self._lock:
            try:
                if data and self._failure is None:
                    self._append(data, output.at or time.time())
            except OSError as error:
                self._failure = error

    def close(self) -> None:
        with self._lock:
            while self._handles:
                try:
                    os.close(self._handles.popitem()[1])  # NFS reports a spent quota here
                except OSError as error:
                    self._failure = self._failure or error
            failure, self._failure = self._failure, None
        if failure is not None:
            cause = explain(failure, self.path)
            raise StoreError(f"the log is incomplete: {cause.message}", where=cause.where, hint=cause.hint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()

    def _open(self, path: Path) -> int:
        if path not in self._handles:
            make_private(path.parent)
            self._handles[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        return self._handles[path]

    def _append(self, data: bytes, at: float) -> None:
        handle = self._open(self.path)
        if len(data) > self._room_bytes:
            self._room_bytes = min(_room_bytes(handle), len(data) + _RECHECK_BYTES)
        if len(data) > self._room_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._room_bytes -= len(data)
        if self._timed and abs(at - self._stamped_at) >= _STAMP_EVERY_S:
            self._stamped_at = at
            os.write(self._open(_times_path(self.path)), _STAMP.pack(os.fstat(handle).st_size, at))
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(handle, rest) :]


def _times_path(log: Path) -> Path:
    return log.with_suffix(".times")


def _room_bytes(handle: int) -> int:
    """A chatty job leaves the last of the disk to the run's results."""
    disk = os.fstatvfs(handle)
    if not disk.f_blocks:  # some FUSE file systems give no figures
        return 1 << 62
    free = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    return free * disk.f_frsize - min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8)


class LogTail:
    """Each pass yields the lines that have been written since the last one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = self._stamps_read = 0
        self._at: float | None = None
        self._last = Output("", None, "stdout", b"")
        self._unfinished = False  # a line past _PIECE_BYTES is being read
        self._whole = True

    def __iter__(self) -> Iterator[Output]:
        with explained(self.path), ExitStack() as stack:
            if not self.path.exists():
                return
            file = stack.enter_context(self.path.open("rb"))
            end = os.fstat(file.fileno()).st_size  # a stamp is written first, so these lines have theirs
            stamps = stack.enter_context(closing(self._stamps()))
            due, at = next(stamps, (end, None))
            file.seek(self._offset)
            while self._offset < end:
                line = file.readline(_PIECE_BYTES)
                if not line.endswith(b"\n") and len(line) < _PIECE_BYTES:
                    return
                while due <= self._offset:
                    self._at, self._stamps_read = at, self._stamps_read + 1
                    due, at = next(stamps, (end, None))
                self._offset += len(line)
                yield self._parse(line)

    def _stamps(self) -> Generator[tuple[int, float | None], None, None]:
        with suppress(FileNotFoundError), _times_path(self.path).open("rb") as file:
            file.seek(self._stamps_read * _STAMP.size)
            while len(stamp := file.read(_STAMP.size)) == _STAMP.size:
                offset, at = _STAMP.unpack(stamp)
                yield offset, at if 0 < at < 1e11 else None  # else the file is damaged

    def _parse(self, line: bytes) -> Output:
        host, rank, stream = self._last.host, self._last.rank, self._last.stream
        if not self._unfinished and (match := _PREFIX.match(line)):
            host = unquote(match[1].decode())
            rank = None if match[2] == b"-" else int(match[2])
            stream = "stdout" if match[3] == b"out" else "stderr"
            self._whole = match[4] == b"|"
            line = line[match.end() :]
        self._unfinished = not line.endswith(b"\n")
        self._last = Output(
            host, rank, stream, line if self._whole else line.removesuffix(b"\n"), at=self._at
        )
        return self._last
