"""Copying to hosts. A file is verified beside its place, and then takes it by one rename."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from clusterctl.fleet.files import disk, manifest, transfer
from clusterctl.fleet.files.manifest import Entry, Manifest, file_entry, sha256_of
from clusterctl.fleet.files.transfer import DISK_TIMEOUT_S
from clusterctl.fleet.links import Answers, by_reason
from clusterctl.model import paths
from clusterctl.model.errors import ClusterctlError, InputError, WorkError
from clusterctl.model.text import reading
from clusterctl.model.units import plural

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

T = TypeVar("T")

LOCK_WAIT_S = 3600  # for another copy to the same place
CLEAN_UP_S = 20


@dataclass(frozen=True, slots=True)
class Copied:
    """What a copy did for one host."""

    path: str
    files: int
    changed: int
    size_bytes: int  # that were sent
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Source:
    """A file or folder on the controller."""

    root: Path
    manifest: Manifest
    name: str  # what it is called inside a destination folder; empty for a folder's content
    is_file: bool


def read_source(text: str, folder: Path = Path(), mode: int | None = None) -> Source:
    """`mode` replaces that of every file. A link that `text` names is followed, and those below are kept."""
    path = folder / paths.expand(text)
    with reading(path, "source"):
        real = path.resolve(strict=True)
        if real.is_file():
            root, entries = real.parent, [file_entry(real.name, real.stat().st_mode, real.stat().st_size)]
        elif real.is_dir():
            root, entries = real, manifest.listing(real, any_links=True)
        else:
            raise InputError("it is neither a file nor a folder", where=str(path))
    with disk.explained():
        entries = [
            replace(each, mode=mode or each.mode, content=sha256_of(root / each.path))
            if each.kind == "file"
            else each
            for each in entries
        ]
    content_only = text.rpartition("/")[2] in ("", ".", "..")
    return Source(root, Manifest(tuple(entries)), "" if content_only else path.name, root != real)


def read_sources(texts: Sequence[str], mode: int | None) -> list[Source]:
    sources = [read_source(text, mode=mode) for text in texts]
    names = [each.name for each in sources if each.name]
    names += [entry.path for each in sources if not each.name for entry in each.manifest.files]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} sources are named '{name}', so one would overwrite another")
    return sources


def refuse_host_prefixes(sources: Sequence[str], destination: str) -> None:
    """scp's HOST:PATH. As a destination it would become a file of that name, on every host."""
    wrong = [text for text in sources if re.match(r"$|[^/]+:(/|~|$)", text)]
    for text in wrong + [destination] * bool(re.match(r"$|[^/]+:", destination)):
        raise InputError(
            f"'{text}' is not a path",
            hint="choose hosts with --hosts, and add --from-hosts to copy from them; "
            "if the colon is part of the name, write ./ before it",
        )


def parse_mode(text: str) -> int:
    if not (match := re.fullmatch(r"(?:0o?)?([4-7][0-7]{2})", text)):
        raise ValueError(f"'{text}' is not a mode that the owner can read; write three digits, as in 0644")
    return int(match[1], 8)


@dataclass(frozen=True, slots=True)
class Arrival:
    """A copy on its way into a folder of this host."""

    folder: Path
    rename: str | None  # for a single file, its name there
    entries: tuple[Entry, ...]  # those that differ
    stage: Path
    pieces: transfer.Pieces = ()

    def place(self, entry: Entry) -> Path:
        return self.folder / (self.rename or entry.path)


@disk.explained()
def _locate(cwd: str, to: str, name: str, is_file: bool) -> Path:
    path = paths.expand(cwd) / paths.expand(to)
    into = to.endswith("/") or (is_file and path.is_dir())
    return Path(os.path.realpath(path / name if into else path))


@disk.explained()
def begin(path: Path, wanted: Manifest, is_file: bool) -> Arrival:
    """Find what differs, and make room for it. What a killed copy of the same files left is used."""
    folder, rename = (path.parent, path.name) if is_file else (path, None)
    mark = hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    stage = folder / f".clusterctl-{paths.short_hostname()}-{mark}" / wanted.release
    arrival = Arrival(folder, rename, (), stage)
    entries = tuple(each for each in wanted.entries if _differs(arrival.place(each), each))
    if in_the_way := [each for each in (folder, *folder.parents) if each.exists() and not each.is_dir()]:
        raise WorkError(f"{in_the_way[0]} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not entries:
        return arrival
    try:
        stage.parent.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise WorkError(f"cannot write in {folder}: {error.strerror}") from None
    for other in set(stage.parent.iterdir()) - {stage}:
        disk.remove(other)
    try:
        return replace(arrival, entries=entries, pieces=transfer.prepare(stage, entries))
    except WorkError:
        disk.remove(stage.parent)
        raise


def _differs(path: Path, entry: Entry) -> bool:
    """A folder that is there keeps its mode, and may be a link to one. Only files and links are replaced."""
    if entry.kind == "folder":
        if os.path.lexists(path) and not path.is_dir():
            raise WorkError(f"{path} is not a folder, and the source is one")
        return not path.is_dir()
    if path.exists() and not (path.is_symlink() or path.is_file()):
        raise WorkError(f"{path} is a folder or a device, and the source is a file")
    return bool(manifest.damaged(path.parent, [replace(entry, path=path.name)]))


@disk.explained()
def finish(arrival: Arrival) -> None:
    transfer.verify(arrival.stage, arrival.entries)
    for entry in arrival.entries:
        path, staged = arrival.place(entry), arrival.stage / entry.path
        if entry.kind == "folder":
            path.mkdir(exist_ok=True)
            path.chmod(entry.mode)
            continue
        with suppress(FileNotFoundError, PermissionError):  # a file that root replaces keeps its owner
            os.lchown(staged, path.lstat().st_uid, path.lstat().st_gid)
        staged.replace(path)
    for folder in {arrival.place(entry).parent for entry in arrival.entries}:
        disk.sync(folder)


def summary(copies: Mapping[str, Copied]) -> list[str]:
    """What changed, with hosts that did the same on one line."""

    def words(host: str, copy: Copied) -> str:
        place = (
            copy.path.removesuffix(host) + "HOST"
            if Path(copy.path).name == host and len(copies) > 1
            else copy.path
        )
        if not copy.files:
            return "no files to copy"
        files = plural(copy.files, "file")
        return (
            f"copied {copy.changed} of {files} to {place}"
            if copy.changed
            else f"{files} unchanged in {place}"
        )

    return by_reason((host, words(host, copy)) for host, copy in copies.items())


def to_json(answers: Answers[Copied]) -> list[dict[str, Any]]:
    rows = [{"host": host, "error": None, **asdict(each)} for host, each in answers.values.items()]
    return rows + [{"host": host, "error": each.message} for host, each in answers.errors.items()]


def all_to_hosts(
    fleet: Fleet,
    sources: Sequence[Source],
    hosts: Sequence[str],
    to: str,
    progress: Callable[[str], None],
    cancel: threading.Event,
) -> Answers[Copied]:
    """Several sources go into the folder `to`. A relative `to` starts in the home folder."""
    if len(sources) == 1:
        return to_hosts(fleet, sources[0], dict.fromkeys(hosts, ("~", to)), progress, cancel)
    total = Answers(dict.fromkeys(hosts, Copied(to, 0, 0, 0)), {})
    for source in sources:
        done = to_hosts(fleet, source, dict.fromkeys(total.values, ("~", f"{to}/")), progress, cancel)
        sums = {
            host: Copied(
                to, old.files + new.files, old.changed + new.changed, old.size_bytes + new.size_bytes
            )
            for host, old in total.values.items()
            if (new := done.values.get(host))
        }
        total = Answers(sums, total.errors | done.errors)
    return total


def to_hosts(
    fleet: Fleet,
    source: Source,
    places: Mapping[str, tuple[str, str]],
    progress: Callable[[str], None],
    cancel: threading.Event,
) -> Answers[Copied]:
    """`places` has each host's working folder and destination. A host that fails does not stop the others."""
    errors: dict[str, ClusterctlError] = {}

    def passed(answers: Answers[T]) -> dict[str, T]:
        errors.update(answers.errors)
        return answers.values

    each = partial(fleet.each, timeout_s=DISK_TIMEOUT_S, cancel=cancel)
    targets = passed(each(_locate, places, source.name, source.is_file))
    with ExitStack() as locks:
        for path in sorted(set(targets.values())):
            hosts = [host for host in targets if targets[host] == path]
            locks.enter_context(
                fleet.exclusive(
                    hosts, name=f"copy {path}", wait_s=LOCK_WAIT_S, cancel=cancel, on_wait=progress
                )
            )
        progress("comparing")
        begun = passed(
            each(begin, {host: (targets[host],) for host in targets}, source.manifest, source.is_file)
        )
        wanted = {host: (arrival.stage, arrival.pieces) for host, arrival in begun.items()}
        try:
            sent = passed(transfer.send(fleet, source.root, wanted, progress, cancel))
            progress("verifying")
            done = passed(each(finish, {host: (begun[host],) for host in sent}))
        finally:
            stages = {host: (arrival.stage.parent,) for host, arrival in begun.items()}
            fleet.each(disk.remove, stages, timeout_s=CLEAN_UP_S)
    parents = {entry.path.rpartition("/")[0] for entry in source.manifest.entries}
    files = sum(entry.path not in parents for entry in source.manifest.entries)  # an empty folder counts
    changed = {host: sum(entry.path not in parents for entry in begun[host].entries) for host in done}
    return Answers(
        {host: Copied(str(targets[host]), files, changed[host], sent[host]) for host in done}, errors
    )
