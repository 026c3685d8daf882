"""The two ends of a transfer. Only the files on disk say how far it got, so any later run can resume it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterctl.fleet.files import disk
from clusterctl.fleet.files.manifest import Entry, sha256_of
from clusterctl.model.errors import WorkError

CHUNK_BYTES = 16 << 20
CHUNK_FILES = 2000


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
            hint="it changed while it was being sent, or was damaged on the way; apply again",
        )
    real = [entry for entry in entries if entry.kind != "link"]
    for entry in real:
        (folder / entry.path).chmod(entry.mode)
    # After every chmod, so that the file system commits its journal once and not once a file.
    for entry in real if durable else ():
        disk.sync(folder / entry.path)


def put_files(files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)
