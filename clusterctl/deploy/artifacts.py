"""Built artifacts, kept on the controller under the key of what they were built from."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clusterctl.deploy.platform import Platform
from clusterctl.fleet.files import disk
from clusterctl.fleet.files.manifest import Manifest, damaged
from clusterctl.model import paths

KEPT_BUILDS = 10  # for each name and platform


@dataclass(frozen=True, slots=True)
class Artifact:
    name: str
    root: Path
    manifest: Manifest
    torch: str = ""  # the version it was built against, where that is known
    builder: str = ""


def build_key(source: Manifest, recipe: Any, platform: Platform, builder: Platform) -> str:
    document = [source.digest, recipe, platform.identity, builder.identity]
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _cache() -> Path:
    return paths.home() / "artifacts"


@contextmanager
def workspace() -> Iterator[Path]:
    """A folder on the cache's file system. Each controller clears up after its own killed runs."""
    with disk.scratch(_cache() / "incoming" / paths.short_hostname()) as folder:
        yield folder


@disk.explained()
def find(key: str) -> Artifact | None:
    """The cached artifact, read back in full. A damaged one is removed, and raises DamagedDocument."""
    folder = _cache() / key

    def decode(record: dict[str, Any]) -> Artifact:
        manifest = Manifest.from_json(record["entries"])
        return Artifact(record["name"], folder / "files", manifest, record["torch"], record["builder"])

    if not folder.exists():
        return None
    with suppress(disk.DamagedDocument):
        artifact = disk.read_document(folder / "artifact.json", decode)
        if artifact and not damaged(artifact.root, artifact.manifest.entries):
            os.utime(folder)
            return artifact
    disk.remove(folder)
    raise disk.DamagedDocument(f"the cached artifact in {folder} was damaged")


@disk.explained()
def keep(key: str, artifact: Artifact, platform: Platform) -> Artifact:
    """Move an artifact whose root is WORKSPACE/files into the cache, by one rename."""
    family = [artifact.name, platform.identity]
    record = {"name": artifact.name, "torch": artifact.torch, "builder": artifact.builder, "family": family}
    disk.write_document(
        artifact.root.parent / "artifact.json", {**record, "entries": artifact.manifest.to_json()}
    )
    try:
        artifact.root.parent.rename(_cache() / key)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or not (winner := find(key)):
            raise
        return winner  # another run built the same thing meanwhile
    _prune(family)
    return replace(artifact, root=_cache() / key / "files")


def _prune(family: list[Any]) -> None:
    used = {}
    for path in _cache().glob("*/artifact.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads(path.read_bytes())["family"] == family:
                used[path.parent] = path.parent.stat().st_mtime
    for folder in sorted(used, key=used.__getitem__)[:-KEPT_BUILDS]:
        with suppress(OSError):
            disk.remove(folder)
