"""A folder's content as a value: what is sent, verified and named by its hash."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from clusterctl.model.errors import InputError

MAX_ENTRIES = 200_000
MAX_DEPTH = 100
MAX_LINK_HOPS = 40  # the kernel's own limit
RELEASE_DIGITS = 16


@dataclass(frozen=True, slots=True)
class Entry:
    path: str
    kind: Literal["file", "folder", "link"]
    mode: int = 0
    size_bytes: int = 0
    content: str = ""  # a file's SHA-256, or a link's target


def file_entry(path: str, mode: int, size_bytes: int, sha256: str = "") -> Entry:
    """Set-id bits do not travel, and the owner can always read."""
    return Entry(path, "file", mode & 0o777 | 0o400, size_bytes, sha256)


def folder_entry(path: str, mode: int) -> Entry:
    """The owner can always write, or the folder could be neither filled nor pruned."""
    return Entry(path, "folder", mode & 0o777 | 0o700)


@dataclass(frozen=True)
class Manifest:
    entries: tuple[Entry, ...]  # sorted by path, so a folder comes before what it holds

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json()).encode()).hexdigest()

    @property
    def release(self) -> str:
        return self.digest[:RELEASE_DIGITS]

    @property
    def files(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == "file"]

    def has(self, pattern: str) -> bool:
        """Whether a file or link matches, or lies in a folder that does."""
        return any(entry.kind != "folder" and matches(entry.path, pattern) for entry in self.entries)

    def to_json(self) -> list[Any]:
        return [astuple(entry) for entry in self.entries]

    @classmethod
    def from_json(cls, rows: Sequence[Any]) -> Manifest:
        entries = tuple(Entry(*row) for row in rows)
        check(entries, "the stored manifest")
        return cls(entries)


def matches(path: str, pattern: str) -> bool:
    """A shell glob, with ** for any depth, against a path or any of the folders that hold it."""
    return _matches(path.split("/"), [part for part in pattern.split("/") if part not in ("", ".")])


def _matches(parts: list[str], globs: list[str]) -> bool:
    if not globs:
        return True
    if globs[0] == "**":
        return any(_matches(parts[skip:], globs[1:]) for skip in range(len(parts) + 1))
    same = bool(parts) and (parts[0] == globs[0] or fnmatchcase(parts[0], globs[0]))
    return same and _matches(parts[1:], globs[1:])


def sha256_of(path: Path, size_bytes: int = sys.maxsize, *, cached: bool = True) -> str:
    """Without `cached`, what has been read leaves the page cache, so a large file evicts nothing else."""
    digest, block = hashlib.sha256(), memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block[: size_bytes - file.tell()]):
            digest.update(block[:size])
            if not cached and file.tell() % (16 << 20) == 0:
                os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)
    return digest.hexdigest()


def listing(root: Path, exclude: Sequence[str] = (), *, any_links: bool = False) -> list[Entry]:
    """A folder's checked entries, without reading any file. An exclusion with no slash holds at any depth."""
    entries = sorted(
        _walk(root, [each if "/" in each.rstrip("/") else f"**/{each}" for each in exclude]),
        key=attrgetter("path"),
    )
    if not any_links:
        check(entries, str(root))
    return entries


def scan(root: Path, exclude: Sequence[str] = ()) -> Manifest:
    return Manifest(
        tuple(
            replace(entry, content=sha256_of(root / entry.path)) if entry.kind == "file" else entry
            for entry in listing(root, exclude)
        )
    )


def _walk(root: Path, exclude: Sequence[str]) -> Iterator[Entry]:
    folders, count = [""], 0
    while folders:
        prefix = folders.pop()
        for child in list(os.scandir(root / prefix)):
            path = prefix + child.name
            if any(matches(path, pattern) for pattern in exclude):
                continue
            count += 1
            check_count(count, str(root))
            if (entry := _entry(root, path)) is None:
                raise InputError(f"'{path}' is not a file, a folder or a link", where=str(root))
            if entry.kind == "folder":
                check_path(path, str(root))
                folders.append(f"{path}/")
            yield entry


def _entry(root: Path, path: str) -> Entry | None:
    status = (root / path).lstat()
    if stat.S_ISREG(status.st_mode):
        return file_entry(path, status.st_mode, status.st_size)
    if stat.S_ISDIR(status.st_mode):
        return folder_entry(path, status.st_mode)
    if stat.S_ISLNK(status.st_mode):
        return Entry(path, "link", content=os.readlink(root / path))  # noqa: PTH115 (Path would tidy it)
    return None


def check_count(count: int, where: str) -> None:
    if count > MAX_ENTRIES:
        raise InputError(f"it holds more than the limit of {MAX_ENTRIES} files and folders", where=where)


def check(entries: Sequence[Entry], where: str) -> None:
    """Refuse anything that would be written, or would point, outside the folder."""
    by_path = {entry.path: entry for entry in entries}
    for entry in entries:
        check_path(entry.path, where)
        parent = entry.path.rpartition("/")[0]
        if parent and (parent not in by_path or by_path[parent].kind != "folder"):
            raise InputError(f"'{entry.path}' lies under '{parent}', which is not a folder", where=where)
        if entry.kind == "link" and _escapes(entry.path, by_path):
            raise InputError(
                f"the link '{entry.path}' leaves its folder, or loops: it points to '{entry.content}'",
                where=where,
                hint="make it a relative link to something inside, or replace it with a copy",
            )


def check_path(path: str, where: str) -> None:
    parts = path.split("/")
    if "\0" in path or any(part in ("", ".", "..") for part in parts):
        raise InputError(f"the path '{path}' leaves its folder", where=where)
    if len(parts) > MAX_DEPTH:
        raise InputError(f"'{path[:80]}...' is nested past the limit of {MAX_DEPTH} folders", where=where)


def _escapes(link: str, by_path: Mapping[str, Entry]) -> bool:
    """Resolve as the kernel would: `a/..` is not `.` when `a` is itself a link."""
    here: list[str] = []
    ahead, hops = link.split("/")[::-1], 0
    while ahead:
        part = ahead.pop()
        if part == "..":
            if not here:
                return True
            here.pop()
        elif part not in ("", "."):
            entry = by_path.get("/".join([*here, part]))
            if entry is None or entry.kind != "link":
                here.append(part)
                continue
            hops += 1
            if hops > MAX_LINK_HOPS or entry.content[:1] in ("", "/") or "\0" in entry.content:
                return True
            ahead += entry.content.split("/")[::-1]
    return False


def damaged(root: Path, entries: Sequence[Entry]) -> list[Entry]:
    """The entries that the folder lacks, or holds in another form."""
    found: list[Entry] = []
    lost_folders: set[str] = set()  # what seems to be in one may be elsewhere, behind a link
    for entry in entries:
        orphan = entry.path.rpartition("/")[0] in lost_folders
        try:
            actual = None if orphan else _entry(root, entry.path)
            if entry.kind == "file" and actual == replace(entry, content=""):
                actual = replace(entry, content=sha256_of(root / entry.path))
        except OSError:
            actual = None
        if actual != entry:
            found.append(entry)
            if entry.kind == "folder" and (actual is None or actual.kind != "folder"):
                lost_folders.add(entry.path)
    return found


def strays(root: Path, entries: Sequence[Entry]) -> list[str]:
    """Paths in the folder that are not its own. Python writes __pycache__ wherever it imports from."""
    known = {entry.path for entry in entries}
    found = []
    for prefix in ["", *(f"{entry.path}/" for entry in entries if entry.kind == "folder")]:
        folder = root / prefix
        if folder.is_dir() and folder.resolve() == root.resolve() / prefix:
            names = (child.name for child in folder.iterdir() if child.name != "__pycache__")
            found += [prefix + name for name in names if prefix + name not in known]
    return sorted(found)
