"""A destination on this host. Every function here runs inside the host's agent.

INTO/current -> releases/HASH       replaced by one rename
INTO/releases/HASH/                 appears by one rename, verified and whole
INTO/.clusterctl/                   journal.json, owner, manifests/HASH.{json,version}, incoming/HASH/
"""

import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from clusterctl.deploy.rollout.journal import (
    HISTORY_LIMIT,
    Destination,
    Journal,
    Mark,
    Pending,
    link_to,
    point_current,
    read_journal,
    read_link,
    release_of,
    replace_link,
    write_journal,
)
from clusterctl.fleet.files import disk, transfer
from clusterctl.fleet.files.manifest import RELEASE_DIGITS, Entry, Manifest, damaged, file_entry, strays
from clusterctl.model import paths
from clusterctl.model.errors import WorkError

ENV_SCRIPT = "env.sh"
_VENDOR = re.compile(r"(?:(.*)/)?(?:op_impl/ai_core|op_api/lib|op_proto/(?:lib|inc))")
_RELEASE = re.compile(f"[0-9a-f]{{{RELEASE_DIGITS}}}")


def release_dir(into: Path, release: str) -> Path:
    return into / link_to(release)


def incoming_dir(into: Path, release: str) -> Path:
    return into / ".clusterctl/incoming" / release


def _record(into: Path, release: str) -> Path:
    return into / ".clusterctl/manifests" / f"{release}.json"


def _registry() -> Path:
    return paths.host_dir() / "destinations"


@disk.explained()
def destinations() -> dict[str, str | None]:
    """Every folder that a rollout has used on this host and that is still there, with its artifact's name."""
    found: dict[str, str | None] = {}
    for path in _registry().glob("*.json"):
        into = disk.read_document(path, lambda document: Path(document["into"]))
        if into and (into / ".clusterctl/journal.json").exists():
            found[str(into)] = None
            with suppress(WorkError):  # `inspect` reports it, and the other destinations still count
                mark = read_journal(into).latest
                found[str(into)] = mark.name if mark else None
    return found


def lock_name(into: Path) -> str:
    """The same for every spelling of the folder."""
    return "rollout-" + hashlib.sha256(os.fsencode(into.resolve())).hexdigest()[:RELEASE_DIGITS]


@disk.explained()
def claim(into: Path, host: str) -> None:
    """Hosts that share the folder overwrite each other's claim, which `claimant` then shows."""
    (into / ".clusterctl").mkdir(parents=True, exist_ok=True)
    replace_link(into / ".clusterctl/owner", host, into / f".clusterctl/owner.{host}")


@disk.explained()
def claimant(into: Path) -> str:
    return (into / ".clusterctl/owner").readlink().name


@disk.explained()
def inspect(into: Path, verify: bool = True) -> Destination:
    """With `verify`, the live release is read in full."""
    link = read_link(into)
    release = release_of(link) or ""
    found = changes(into, release) if verify and _RELEASE.fullmatch(release) else ()
    names = {path.stem: path.read_text("utf-8") for path in into.glob(".clusterctl/manifests/*.version")}
    return Destination(str(into), link, read_journal(into), tuple(_releases(into)), found, names)


@disk.explained()
def name_version(into: Path, release: str, version: str) -> None:
    disk.write_text(_record(into, release).with_suffix(".version"), version)


def _releases(into: Path) -> list[str]:
    return sorted(path.name for path in (into / "releases").glob("*") if _record(into, path.name).exists())


@disk.explained()
def changes(into: Path, release: str, additions: bool = True) -> tuple[str, ...]:
    """How a release differs from what was sent, by reading all of it."""
    root = release_dir(into, release)
    if not root.is_dir():
        return (f"{link_to(release)} is missing",)
    try:
        manifest = disk.read_document(
            _record(into, release), lambda record: Manifest.from_json(record["entries"])
        )
    except disk.DamagedDocument:
        manifest = None
    if manifest is None:
        return (f"the manifest of {release} is missing or damaged",)
    found = [
        f"{entry.path} is {'modified' if os.path.lexists(root / entry.path) else 'missing'}"
        for entry in damaged(root, manifest.entries)
        if "__pycache__" not in entry.path.split("/")  # Python rewrites it, since the sources' times are new
    ]
    added = strays(root, manifest.entries) if additions else []
    return (*found, *(f"{path} was added" for path in added))


def vendor_dirs(manifest: Manifest) -> list[str]:
    """The Ascend vendor folders, wherever they lie; "" is the release itself."""
    found = (_VENDOR.fullmatch(entry.path) for entry in manifest.entries if entry.kind == "folder")
    return sorted({match[1] or "" for match in found if match})


def library_dirs(manifest: Manifest) -> list[str]:
    paths = {entry.path for entry in manifest.entries}
    wanted = ["lib", "lib64", *(f"{vendor}/op_api/lib".lstrip("/") for vendor in vendor_dirs(manifest))]
    at_top = any("/" not in path and re.search(r"\.so(\.|$)", path) for path in paths)
    return [""] * at_top + [folder for folder in wanted if folder in paths]


def env_script(manifest: Manifest, release_dir: str) -> str:
    """It names the release's own folder, not `current`, so that a running job never sees two releases."""
    lines = ["# Written by clusterctl. Source it before starting a job."]
    lines += [f"export CLUSTERCTL_RELEASE={shlex.quote(release_dir)}"]
    lines += _prepend("PATH", [entry.path for entry in manifest.entries if entry.path == "bin"], release_dir)
    lines += _prepend("LD_LIBRARY_PATH", library_dirs(manifest), release_dir)
    lines += _prepend("ASCEND_CUSTOM_OPP_PATH", vendor_dirs(manifest), release_dir)
    return "\n".join(lines) + "\n"


def _prepend(variable: str, folders: Sequence[str], release_dir: str) -> list[str]:
    value = shlex.quote(":".join(f"{release_dir}/{folder}".rstrip("/") for folder in folders))
    return [f'export {variable}={value}"${{{variable}:+:${variable}}}"'] if folders else []


def _installed(into: Path, manifest: Manifest) -> tuple[Manifest, bytes | None]:
    """The artifact with this host's env script, unless it brings its own."""
    if any(entry.path == ENV_SCRIPT for entry in manifest.entries):
        return manifest, None
    script = os.fsencode(env_script(manifest, str(release_dir(into, manifest.release))))
    entry = file_entry(ENV_SCRIPT, 0o644, len(script), hashlib.sha256(script).hexdigest())
    return Manifest((*manifest.entries, entry)), script


@disk.explained()
def begin(into: Path, manifest: Manifest) -> transfer.Pieces:
    """Get ready to receive a release, and say which bytes are neither here nor half received."""
    incoming = incoming_dir(into, manifest.release)
    for other in incoming.parent.glob("*"):
        if other != incoming:
            disk.remove(other)
    installed, script = _installed(into, manifest)
    lacking = damaged(release_dir(into, manifest.release), installed.entries)
    try:
        incoming.mkdir(parents=True, exist_ok=True)
        if script and installed.entries[-1] in lacking:
            (incoming / ENV_SCRIPT).write_bytes(script)
        return transfer.prepare(incoming, lacking)
    except (OSError, WorkError):
        disk.remove(incoming)
        raise


@disk.explained()
def install(into: Path, manifest: Manifest) -> None:
    """Verify what was received, and make it a release, or repair the release with it file by file."""
    release = manifest.release
    incoming, root = incoming_dir(into, release), release_dir(into, release)
    installed, _ = _installed(into, manifest)
    lacking = damaged(root, installed.entries)
    transfer.verify(incoming, lacking)
    disk.write_document(_record(into, release), {"entries": installed.to_json()})
    if root.is_dir():
        _repair(root, incoming, lacking)
        for path in strays(root, installed.entries):
            disk.remove(root / path)
        disk.remove(incoming)
    else:
        root.parent.mkdir(exist_ok=True)
        root.unlink(missing_ok=True)
        incoming.chmod(0o755)
        disk.sync(incoming)
        incoming.rename(root)
    disk.sync(root.parent)


def _repair(root: Path, incoming: Path, entries: list[Entry]) -> None:
    """By rename, never by writing in place: a job may have the file mapped."""
    for entry in entries:
        path = root / entry.path
        if (path.is_dir() and not path.is_symlink()) != (entry.kind == "folder"):
            disk.remove(path)
        if entry.kind == "folder":
            path.mkdir(exist_ok=True)
            path.chmod(entry.mode)
        else:
            (incoming / entry.path).replace(path)


@disk.explained()
def switch(into: Path, mark: Mark) -> None:
    journal = read_journal(into)
    previous = journal.pending.previous if journal.pending else read_link(into)
    if not (entry := _registry() / f"{lock_name(into)}.json").exists():
        disk.write_document(entry, {"into": str(into)})
    write_journal(into, replace(journal, pending=Pending(mark, previous, "switched")))
    point_current(into, link_to(mark.release))


@disk.explained()
def commit(into: Path) -> None:
    journal = read_journal(into)
    if journal.pending:
        history, mark = journal.history, journal.pending.mark
        before = release_of(journal.pending.previous) or ""
        if not history or history[-1].release != mark.release:  # a repaired release is no new one
            if history and before not in (history[-1].release, mark.release) and before in _releases(into):
                history = (*history, replace(history[-1], release=before))  # somebody went back by hand
            history = (*history, mark)[-HISTORY_LIMIT:]
        write_journal(into, Journal(history))


@disk.explained()
def prune(into: Path, keep: int) -> None:
    """Remove the oldest of our releases beyond `keep`. One that was never live goes first."""
    journal = read_journal(into)
    age = {mark.release: index for index, mark in enumerate(journal.history)}
    ranked = sorted(_releases(into), key=lambda release: age.get(release, -1), reverse=True)
    _drop(into, journal, ranked[keep:])


@disk.explained()
def drop_unused(into: Path, wanted: str) -> None:
    """Remove what earlier failed rollouts left. The wanted release stays for the next try."""
    journal = read_journal(into)
    used = {wanted, *(mark.release for mark in journal.history)}
    _drop(into, journal, [release for release in _releases(into) if release not in used])


def _drop(into: Path, journal: Journal, doomed: list[str]) -> None:
    """Never a live, previous or loaded release."""
    spared = {release_of(read_link(into)), *(mark.release for mark in journal.history[-2:])}
    if journal.pending:
        spared |= {journal.pending.mark.release, release_of(journal.pending.previous)}
    for release in set(doomed) - spared - (_loaded(into) if doomed else set()):
        trash = incoming_dir(into, f"{release}.old")
        trash.parent.mkdir(exist_ok=True)
        disk.remove(trash)
        release_dir(into, release).rename(trash)  # so that no folder in releases/ is ever partial
        _record(into, release).unlink()
        _record(into, release).with_suffix(".version").unlink(missing_ok=True)
        disk.remove(trash)


def _loaded(into: Path) -> set[str]:
    """Releases that a process of this user has mapped. It may yet open more of their files."""
    pattern = re.compile(re.escape(os.fsencode(into.resolve() / "releases")) + rb"/([0-9a-f]+)/")
    found: set[str] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found.update(name.decode() for name in pattern.findall((process / "maps").read_bytes()))
    return found
