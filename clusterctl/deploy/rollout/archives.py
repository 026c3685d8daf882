"""Tar, zip and wheel files. Members are checked as a whole before the first is written."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from clusterctl.fleet.files import disk, manifest
from clusterctl.fleet.files.manifest import Entry, file_entry, folder_entry
from clusterctl.model.errors import InputError
from clusterctl.model.text import reading
from clusterctl.model.units import format_size

MAX_UNPACKED_BYTES = 256 << 30
MAX_LINK_BYTES = 4096

Member = tuple[Entry, Callable[[], IO[bytes] | None]]
_BROKEN = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    RuntimeError,  # an encrypted zip, an unknown method, or hard links in a ring
)


def inspect(path: Path, sha256: str | None) -> list[Entry]:
    with _opened(path, sha256) as members:
        return [entry for entry, _ in members]


def unpack(path: Path, sha256: str | None, folder: Path) -> None:
    with _opened(path, sha256) as members, disk.explained():
        disk.need_space(folder, sum(entry.size_bytes for entry, _ in members))
        for entry, open_member in members:
            target = folder / entry.path
            target.parent.mkdir(parents=True, exist_ok=True)
            if entry.kind == "link":
                target.symlink_to(entry.content)
                continue
            if entry.kind == "folder":
                target.mkdir(exist_ok=True)
            elif source := open_member():
                with source, target.open("xb") as file:
                    shutil.copyfileobj(source, file, 1 << 20)
            target.chmod(entry.mode)


@contextmanager
def _opened(path: Path, sha256: str | None) -> Iterator[list[Member]]:
    with reading(path, "archive"):
        if sha256 and (actual := manifest.sha256_of(path)) != sha256:
            raise InputError(f"wrong checksum: its SHA-256 is {actual}, not {sha256}", where=str(path))
        with path.open("rb") as file:
            is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
    try:
        if is_zip:
            with zipfile.ZipFile(path) as zipped:
                yield _checked(_zip_members(zipped), str(path))
        else:
            with tarfile.open(path) as tarred:
                yield _checked(_tar_members(tarred, str(path)), str(path))
    except (*_BROKEN, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"not a complete tar or zip archive ({reason})", where=str(path)) from None


def _tar_members(archive: tarfile.TarFile, where: str) -> Iterator[Member]:
    files: dict[str, tarfile.TarInfo] = {}
    for info in archive:
        name, content = _tidy(info.name), info
        if info.islnk():
            if _tidy(info.linkname) not in files:
                raise InputError(
                    f"the hard link '{name}' leaves its folder: it points to '{info.linkname}'", where=where
                )
            content = files[_tidy(info.linkname)]
        if content.isreg():
            entry, files[name] = file_entry(name, info.mode, content.size), content
        elif info.isdir():
            entry = folder_entry(name, info.mode)
        elif info.issym():
            entry = Entry(name, "link", content=info.linkname)
        else:
            raise InputError(f"'{name}' is not a file, a folder or a link", where=where)
        yield entry, partial(archive.extractfile, content)
    # tarfile takes a cut or damaged header for the end, and checks a gzip sum only when read to its end.
    stream = archive.fileobj
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it is cut short or damaged")
    stream.read(1 << 24)


def _zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for info in archive.infolist():
        name, mode = _tidy(info.filename), info.external_attr >> 16
        if info.filename.endswith("/"):
            entry = folder_entry(name, mode or 0o755)
        elif stat.S_ISLNK(mode):
            with archive.open(info) as file:
                entry = Entry(name, "link", content=file.read(MAX_LINK_BYTES).decode())
        else:
            entry = file_entry(name, mode or 0o644, info.file_size)
        yield entry, partial(archive.open, info)


def _tidy(name: str) -> str:
    """Without ./ and doubled slashes. A leading slash stays, to be refused."""
    return "/" * name.startswith("/") + "/".join(part for part in name.split("/") if part not in ("", "."))


def _checked(members: Iterator[Member], where: str) -> list[Member]:
    """In the archive's order, since a compressed stream seeks badly, then the folders it only implies."""
    by_path: dict[str, Member] = {}
    total_bytes = 0
    for count, (entry, opener) in enumerate(members, 1):
        manifest.check_count(count, where)
        manifest.check_path(entry.path or "root", where)
        if (total_bytes := total_bytes + entry.size_bytes) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks past the limit of {format_size(MAX_UNPACKED_BYTES)}", where=where)
        if entry.path in by_path and {entry.kind, by_path[entry.path][0].kind} != {"folder"}:
            raise InputError(f"it holds '{entry.path}' twice", where=where)
        if entry.path or entry.kind != "folder":
            by_path[entry.path] = (entry, opener)
    for path in list(by_path):
        while (path := path.rpartition("/")[0]) and path not in by_path:
            by_path[path] = (folder_entry(path, 0o755), lambda: None)
        manifest.check_count(len(by_path), where)
    manifest.check([entry for entry, _ in by_path.values()], where)
    return list(by_path.values())
