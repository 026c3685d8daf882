"""Copying from hosts, each into a folder of its own. A host's answer is checked before it is used."""

from __future__ import annotations

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clusterctl.fleet.files import copying, disk, manifest, transfer
from clusterctl.fleet.files.copying import Copied
from clusterctl.fleet.files.manifest import Entry, Manifest, file_entry, folder_entry, sha256_of
from clusterctl.fleet.links import Answers
from clusterctl.model import paths
from clusterctl.model.errors import ClusterctlError, WorkError
from clusterctl.model.units import format_size

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

MAX_SIZE_BYTES = 1 << 30  # from each host, unless the user gives another limit
HOSTS_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class Matches:
    """The files that a host offers, by the folder to which their names are relative."""

    files: Mapping[Path, Sequence[Entry]]
    warnings: tuple[str, ...]


def check_pattern(text: str) -> str:
    if not text or ".." in text.split("/"):
        raise ValueError(f"'{text}' leaves its folder; write a path without .., or an absolute one")
    if any("**" in part and part != "**" for part in text.split("/")):
        raise ValueError(f"'{text}' is not a glob: ** must stand alone, as in logs/**/*.txt")
    return text


@disk.explained()
def find(cwd: str, patterns: Sequence[str], limit_bytes: int, required: bool) -> Matches:
    """On a host. A log that is still growing is taken as far as it is now."""
    found: dict[str, tuple[Path, os.stat_result]] = {}
    warnings, total_bytes = [], 0
    for pattern in patterns:
        root, rest = _split(cwd, pattern)
        named = os.path.lexists(root / rest)
        matched = [root / rest] if named else sorted(root.glob(rest))
        warnings += [] if matched else [f"nothing matches {root / rest}"]
        inside = Path(os.path.realpath(root / rest if named else root))
        for path in (path for each in matched for path in _below(each, inside)):
            name = str(path.relative_to(root))
            if not (path.is_file() and path.resolve().is_relative_to(inside)):
                warnings.append(f"left out {path}: it is not a file, or is a link that leaves the folder")
            elif path.resolve().parts[1] in ("proc", "sys"):
                warnings.append(f"left out {path}: the kernel gives it no size; read it with `cat`")
            elif name not in found:
                found[name] = root, path.stat()
                total_bytes += found[name][1].st_size
            elif found[name][0] != root:
                raise WorkError(f"{found[name][0] / name} and {path} would get the same name")
            manifest.check_count(len(found) + len(warnings), str(root))
    if required and not found:
        raise WorkError(warnings[0] if warnings else "there are no files in that folder")
    _check_size(total_bytes, limit_bytes)
    files: dict[Path, list[Entry]] = {}
    for name, (root, status) in found.items():
        content = sha256_of(root / name, status.st_size)
        files.setdefault(root, []).append(file_entry(name, status.st_mode, status.st_size, content))
    return Matches(files, tuple(warnings))


def _split(cwd: str, pattern: str) -> tuple[Path, str]:
    """A relative path keeps its folders. An absolute one is named from its first wildcard, or last part."""
    if not (path := paths.expand(pattern)).is_absolute():
        return paths.expand(cwd), str(path)
    wild = (index for index, part in enumerate(path.parts) if re.search(r"[*?[]", part))
    start = next(wild, len(path.parts) - 1) if not os.path.lexists(path) else len(path.parts) - 1
    return Path("/", *path.parts[:start]), "/".join(path.parts[max(start, 1) :]) or "."


def _below(path: Path, inside: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    if not (path.is_dir() and path.resolve().is_relative_to(inside)):
        yield path
        return
    for parent, folders, files in os.walk(path, onerror=fail):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name) for name in sorted(files + links))


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise WorkError(
            f"nothing was fetched: {size_bytes:,} bytes match, and the limit is {format_size(limit_bytes)}",
            hint="choose fewer files, or raise the limit with `max_size` or --max-size",
        )


def from_hosts(
    fleet: Fleet,
    wanted: Mapping[str, tuple[str, Sequence[str]]],
    folder: Path,
    limit_bytes: int,
    progress: Callable[[str], None],
    cancel: threading.Event,
    *,
    required: bool = False,
    keep_older: bool = False,
) -> Answers[Copied]:
    """`wanted` has each host's working folder and patterns. The files go to FOLDER/HOST.

    With `required`, a host that has none of them fails. With `keep_older`, a file that is replaced stays as
    NAME.~1~, NAME.~2~ and so on.
    """
    offered = fleet.each(
        find, wanted, limit_bytes, required, timeout_s=transfer.DISK_TIMEOUT_S, cancel=cancel
    )
    answers: Answers[Copied] = Answers({}, dict(offered.errors))
    with ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
        futures = {
            host: pool.submit(_fetch, fleet, host, matches, folder, keep_older, cancel)
            for host, matches in offered.values.items()
        }
        for number, (host, future) in enumerate(futures.items()):
            progress(f"fetching: {number} of {len(futures)} hosts done")
            try:
                answers.values[host] = future.result()
            except ClusterctlError as error:
                answers.errors[host] = error
    return answers


def _fetch(
    fleet: Fleet, host: str, matches: Matches, folder: Path, keep_older: bool, cancel: threading.Event
) -> Copied:
    manifest.check_path(host, "the host's name")
    changed = size_bytes = 0
    for root, files in matches.files.items():
        arrival = copying.begin(folder / host, _with_folders(files, host), is_file=False)
        try:
            transfer.fetch(fleet, host, root, arrival.pieces, arrival.stage, cancel)
            for entry in arrival.entries if keep_older else ():
                _back_up(arrival.place(entry))
            copying.finish(arrival)
        finally:
            disk.remove(arrival.stage.parent)
        changed += sum(entry.kind == "file" for entry in arrival.entries)
        size_bytes += sum(piece.size_bytes for piece in arrival.pieces)
    count = sum(map(len, matches.files.values()))
    return Copied(str(folder / host), count, changed, size_bytes, matches.warnings)


@disk.explained()
def _back_up(path: Path) -> None:
    if path.is_file():
        names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def _with_folders(files: Sequence[Entry], host: str) -> Manifest:
    entries = {each.path: file_entry(each.path, each.mode, each.size_bytes, each.content) for each in files}
    for path in list(entries):
        manifest.check_path(path, host)
        while (path := path.rpartition("/")[0]) and path not in entries:
            entries[path] = folder_entry(path, 0o755)
    ordered = tuple(entries[path] for path in sorted(entries))
    manifest.check(ordered, host)
    return Manifest(ordered)
