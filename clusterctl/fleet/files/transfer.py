"""Files between the controller and the hosts, a chunk at a time, so that memory does not grow with size.

Only the files on disk say how far a transfer got, so a later run can resume it.
"""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clusterctl.fleet.files import disk
from clusterctl.fleet.files.manifest import Entry, sha256_of
from clusterctl.fleet.links import Answers
from clusterctl.model.errors import ClusterctlError, WorkError
from clusterctl.model.paths import short_hostname

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

CHUNK_BYTES = 16 << 20
CHUNK_FILES = 2000
CHUNKS_AHEAD = 3
FAN_OUT = 4  # how many hosts get a chunk from one that has it
CHUNK_TIMEOUT_S = 300
RELAY_CHECK_S = 2
DISK_TIMEOUT_S = 3600  # for reading a whole folder back


@dataclass(frozen=True, slots=True)
class Piece:
    path: str
    offset: int
    size_bytes: int


Pieces = tuple[Piece, ...]


@disk.explained()
def prepare(folder: Path, entries: Sequence[Entry]) -> Pieces:
    """Lay out `entries` in the folder, and say which bytes it still lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    lacking = []
    for entry in entries:
        path = folder / entry.path
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.kind == "folder":
            path.mkdir(exist_ok=True)
        elif entry.kind == "link":
            path.unlink(missing_ok=True)
            path.symlink_to(entry.content)
        else:
            if not path.exists():
                path.touch(0o600)
            if (have := path.stat().st_size) < entry.size_bytes:
                lacking.append(Piece(entry.path, have, entry.size_bytes - have))
    disk.need_space(folder, sum(piece.size_bytes for piece in lacking))
    return tuple(lacking)


def chunks(pieces: Pieces, limit_bytes: int = CHUNK_BYTES) -> Iterator[Pieces]:
    """Small files share a chunk, and large ones are cut."""
    chunk: list[Piece] = []
    room = limit_bytes
    for piece in pieces:
        offset, end = piece.offset, piece.offset + piece.size_bytes
        while offset < end:
            size = min(room, end - offset)
            chunk.append(Piece(piece.path, offset, size))
            offset, room = offset + size, room - size
            if not room or len(chunk) == CHUNK_FILES:
                yield tuple(chunk)
                chunk, room = [], limit_bytes
    if chunk:
        yield tuple(chunk)


@disk.explained()
def read(folder: Path, chunk: Pieces) -> bytes:
    parts = []
    for piece in chunk:
        with (folder / piece.path).open("rb") as file:
            file.seek(piece.offset)
            parts.append(file.read(piece.size_bytes))
        if len(parts[-1]) != piece.size_bytes:
            raise WorkError(f"{folder / piece.path} changed while it was being sent")
    return b"".join(parts)


@disk.explained()
def write(folder: Path, chunk: Pieces, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    for piece in chunk:
        try:
            with (folder / piece.path).open("r+b") as file:
                file.seek(piece.offset)
                file.write(rest[: piece.size_bytes])
                file.flush()
                # Starts writing this chunk back and drops the earlier ones from the page cache, so the
                # kernel reuses a few pages, which is cheaper, and the host's jobs keep their cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            if error.errno in disk.FULL:  # the host's jobs need the space more than a retry does
                disk.remove(folder)
            error.filename = str(folder / piece.path)
            raise
        rest = rest[piece.size_bytes :]


@disk.explained()
def verify(folder: Path, entries: Sequence[Entry], *, durable: bool = True) -> None:
    """Read every file back against its checksum, and give it its mode. Wrong files are deleted."""
    wrong = [
        entry.path
        for entry in entries
        if entry.kind == "file" and sha256_of(folder / entry.path, cached=False) != entry.content
    ]
    for path in wrong:
        (folder / path).unlink()
    if wrong:
        raise WorkError(
            f"wrong checksum for '{wrong[0]}'" + (f" and {len(wrong) - 1} more" if wrong[1:] else ""),
            hint="it changed while it was being sent, or was damaged on the way; try again",
        )
    real = [entry for entry in entries if entry.kind != "link"]
    for entry in real:
        (folder / entry.path).chmod(entry.mode)
    # After every chmod, so that the file system commits its journal once and not once a file.
    for entry in real if durable else ():
        disk.sync(folder / entry.path)


@disk.explained()
def put_files(files: Mapping[str, bytes], mode: int = 0o666) -> None:
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch(mode)
        Path(name).write_bytes(data)


def send(
    fleet: Fleet,
    root: Path,
    wanted: Mapping[str, tuple[Path, Pieces]],
    progress: Callable[[str], None],
    cancel: threading.Event,
) -> Answers[int]:
    """Write into each host's folder the pieces that it lacks, and count the bytes. A host may fail alone."""
    sent = Answers(dict.fromkeys(wanted, 0), {})
    total_bytes = sum(piece.size_bytes for _, pieces in wanted.values() for piece in pieces)
    groups = defaultdict(list)
    for host, (_, pieces) in wanted.items():
        groups[pieces].append(host)
    for pieces, hosts in groups.items():
        for chunk in _spread(fleet, root, pieces, hosts, cancel):
            failed = chunk.write({host: wanted[host][0] for host in hosts})
            for host in list(hosts):
                if host in failed:
                    sent.errors[host] = failed[host]
                    del sent.values[host]
                    hosts.remove(host)
                else:
                    sent.values[host] += sum(piece.size_bytes for piece in chunk.pieces)
            if not hosts:
                break
            progress(f"sending: {sum(sent.values.values()) / total_bytes:.0%} of {total_bytes / 1e6:,.1f} MB")
    return sent


def _spread(
    fleet: Fleet, root: Path, pieces: Pieces, hosts: Sequence[str], cancel: threading.Event
) -> Iterator[_Chunk]:
    """Each chunk in order, once it has reached the hosts.

    The root of the tree changes with each chunk, and several are on their way at once, so every link is used.
    """
    ahead: deque[Future[_Chunk]] = deque()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(CHUNKS_AHEAD) as later:
        for number, each in enumerate(chunks(pieces)):
            others = deque(host for host in hosts if host != short_hostname())
            others.rotate(-number)
            left = first.submit(_Chunk, fleet, root, each, list(others), cancel)
            ahead.append(later.submit(lambda left: left.result().descend(), left))
            if len(ahead) == CHUNKS_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class _Chunk:
    """It leaves the controller once, through Ray's object store, and goes down a tree of hosts."""

    def __init__(
        self, fleet: Fleet, root: Path, pieces: Pieces, order: list[str], cancel: threading.Event
    ) -> None:
        self.pieces = pieces
        self._fleet, self._root, self._order, self._cancel = fleet, root, order, cancel
        self._relays = order[: (len(order) - 2) // FAN_OUT + 1]
        self._original = fleet.share(read(root, pieces))
        self._spare: Any = None
        self._copies: dict[str, Any] = {}  # the object from which each host reads it
        if self._relays:
            self._hop({order[0]: self._original})

    def descend(self) -> _Chunk:
        order, copies = self._order, self._copies
        while 0 < len(copies) < len(order):
            level = range(len(copies), min(len(copies) * FAN_OUT + 1, len(order)))
            self._hop({order[index]: copies[order[(index - 1) // FAN_OUT]] for index in level})
        return self

    def write(self, folders: Mapping[str, Path]) -> dict[str, ClusterctlError]:
        """Returns why hosts failed. Each gets a second try, since the fault may lie with its relay."""
        args = {
            host: (folders[host], self.pieces, self._copies.get(host, self._original)) for host in folders
        }
        failed = self._each(write, args).errors
        again = {host: (folders[host], self.pieces, self._anew()) for host in failed}
        mended = self._fleet.each(write, again, timeout_s=CHUNK_TIMEOUT_S, cancel=self._cancel).values
        return {host: error for host, error in failed.items() if host not in mended}

    def _hop(self, sources: Mapping[str, Any]) -> None:
        share = dict.fromkeys(self._relays, self._fleet.share)
        received = self._each(
            _receive, {host: (data, share.get(host)) for host, data in sources.items()}
        ).values
        for host, data in sources.items():
            self._copies[host] = (received[host] or data) if host in received else self._anew()

    def _each(self, function: Callable[..., Any], args: Mapping[str, tuple[Any, ...]]) -> Answers[Any]:
        givers = [host for host in self._relays if host in self._copies]
        stop = _RelayLost(self._fleet, givers, self._cancel)
        return self._fleet.each(function, args, timeout_s=CHUNK_TIMEOUT_S, cancel=stop)

    def _anew(self) -> Any:
        """Another object, because Ray may ask the lost host for the original."""
        self._spare = self._spare or self._fleet.share(read(self._root, self.pieces))
        return self._spare


class _RelayLost(threading.Event):
    """Set when cancelled, or when a relay is lost: Ray would wait for its data for many minutes."""

    def __init__(self, fleet: Fleet, relays: Sequence[str], cancel: threading.Event) -> None:
        super().__init__()
        self._fleet, self._relays, self._cancel = fleet, relays, cancel
        self._checked_at = time.monotonic()

    def is_set(self) -> bool:
        if time.monotonic() - self._checked_at > RELAY_CHECK_S:
            if self._fleet.each(os.getpid, self._relays, cancel=self._cancel).errors:
                self.set()
            self._checked_at = time.monotonic()
        return self._cancel.is_set() or super().is_set()


def _receive(data: bytes, share: Callable[[bytes], Any] | None) -> Any:
    """Ray brought the chunk to this host for the call. Other hosts get a shared copy from here alone."""
    return share(data) if share else None


def fetch(fleet: Fleet, host: str, root: Path, pieces: Pieces, folder: Path, cancel: threading.Event) -> None:
    """Write pieces of a host's folder into one here."""
    for chunk in chunks(pieces):
        data = fleet.each(read, [host], root, chunk, timeout_s=CHUNK_TIMEOUT_S, cancel=cancel).all()[host]
        write(folder, chunk, data)
