"""The folder in which a host builds. Every function here runs inside the builder's agent."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from clusterctl.fleet.files import disk, transfer
from clusterctl.fleet.files.manifest import Manifest, scan, sha256_of
from clusterctl.model.text import resolve

STALE_S = 7 * 86400


def script_digests(scripts: Sequence[str]) -> dict[str, str]:
    """Of the host's own scripts. A relative one is part of the source, and a missing one fails later."""
    digests = {}
    for script in scripts:
        with suppress(OSError, RuntimeError):
            if (path := resolve(Path(), script)).is_absolute() and path.is_file():
                digests[script] = sha256_of(path)
    return digests


@disk.explained()
def begin(folder: Path, source: Manifest) -> transfer.Pieces:
    """Start from nothing, whatever a killed or failed build left here."""
    for other in folder.parent.glob("*"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > STALE_S:
                disk.remove(other)
    disk.remove(folder)
    (folder / "build").mkdir(parents=True)
    (folder / "out").mkdir()
    return transfer.prepare(folder / "source", source.entries)


@disk.explained()
def accept_source(folder: Path, source: Manifest, times_ns: Mapping[str, int]) -> None:
    """Files keep their order in time, or make would take an old object file in the source for a fresh one."""
    transfer.verify(folder / "source", source.entries, durable=False)
    ahead_ns = max(0, max(times_ns.values(), default=0) - time.time_ns())  # clocks differ
    for path, time_ns in times_ns.items():
        os.utime(folder / "source" / path, ns=(time_ns - ahead_ns,) * 2)


@disk.explained()
def collect(folder: Path) -> Manifest:
    return scan(folder / "out")
