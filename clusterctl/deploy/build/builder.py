"""One build on its builder: send the source, run the commands, and say what they made or why they failed."""

import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clusterctl.deploy.hostwork import (
    Asker,
    first_failure,
)
from clusterctl.deploy.platform import Platform
from clusterctl.fleet.files import disk, manifest, transfer
from clusterctl.fleet.files.manifest import Manifest, scan, sha256_of
from clusterctl.model.errors import WorkError
from clusterctl.model.hosts import Host, fold
from clusterctl.model.text import resolve, strip_colour
from clusterctl.plan.verb import Cell, Runner

STALE_S = 7 * 86400
CONTEXT_LINES = 5
LINE_LIMIT = 400

_ERROR = re.compile(
    r"""
    \S.*?(?:[:(][0-9]+\)?)?:\ (?:fatal\ |catastrophic\ |internal\ compiler\ )?(?:[Ee]rror|错误|致命错误)[:：]
    | \S.*?:\ (?:undefined\ reference\ to|multiple\ definition\ of|cannot\ find\ -l)
    | CMake\ Error
    | (?:nvcc|ptxas|nvlink)\b.*\ (?:fatal|error)\ +:
    | (?:fatal\ )?error:
    | \[ERROR\]
    """,  # noqa: RUF001
    re.VERBOSE,
)
_CHATTER = re.compile(r"g?make(?:\[\d+\])?: |ninja: |\[ *\d+(?:%|/\d+)\]|-- |FAILED: ")


@dataclass(frozen=True, slots=True)
class BuildGroup:
    """Hosts with one platform and one recipe."""

    hosts: tuple[str, ...]
    platform: Platform
    builder: Host
    torch: str  # the builder's
    key: str
    folder: Path  # on the builder. It is the same on every run, so paths compiled in do not change the bytes
    cells: tuple[Cell, ...]


def compile_on_builder(group: BuildGroup, root: Path, source: Manifest, runner: Runner) -> Manifest:
    ask, host, folder = Asker(runner.fleet, runner.cancel), group.builder.name, group.folder
    runner.progress(f"sending the source to {host}")
    wanted = {host: (folder / "source", ask(_begin, [host], folder, source)[host])}
    transfer.send(runner.fleet, root, wanted, runner.progress, runner.cancel).all()
    with disk.explained():
        times_ns = {each.path: (root / each.path).stat().st_mtime_ns for each in source.files}
    ask(_accept_source, [host], folder, source, times_ns)
    _run(group, runner)
    made = ask(_collect, [host], folder)[host]
    manifest.check(made.entries, f"the artifact from {host}")
    return made


def _run(group: BuildGroup, runner: Runner) -> None:
    errors: dict[tuple[str, ...], FirstError] = defaultdict(FirstError)
    records = runner.run(
        group.cells, lambda cell, output: errors[*cell.groups, cell.name].feed(output.stream, output.data)
    )
    if failed := first_failure(runner, records):
        ending = (failed.error or "failed").partition("\n")[0]
        lines = [
            f"  | {line}"
            for line in errors[*failed.groups, failed.name].lines(f"{group.folder}/source", str(group.folder))
        ]
        raise WorkError(
            "\n".join([f"'{failed.name}' failed for {fold(group.hosts)}: {ending}", *lines]),
            hint=f"the build folder is kept on {group.builder.name}: {group.folder}",
        )


class FirstError:
    """The first error in a command's output, in bounded memory. The last lines are only make's."""

    def __init__(self) -> None:
        self._found: list[str] = []
        self._stream: str | None = None
        self._closed = False
        self._tail: deque[str] = deque(maxlen=12)

    def feed(self, stream: str, data: bytes) -> None:
        for whole in strip_colour(data.decode(errors="replace")).splitlines():
            line = whole[: 2 * LINE_LIMIT].rstrip()
            if not line or self._closed:
                continue
            self._tail.append(line)
            if not self._found and _ERROR.match(line):
                self._found, self._stream = [line], stream
            elif self._found and stream == self._stream:
                ends = _ERROR.match(line) or _CHATTER.match(line)
                self._closed = bool(ends) or len(self._found) > CONTEXT_LINES
                self._found += [] if self._closed else [line]

    def lines(self, *folders: str) -> list[str]:
        """The error and what belongs to it, else the last lines. Paths are made relative to `folders`."""
        text = "\n".join(self._found or self._tail)
        for folder in folders:
            text = text.replace(f"{folder}/", "")
        return [line[:LINE_LIMIT] for line in text.splitlines()]


def script_digests(ask: Asker, builder: Host, cells: Sequence[Cell], folder: str) -> dict[str, str]:
    ranks = [rank for cell in cells if cell.action for rank in cell.action.ranks]
    scripts = sorted({each for rank in ranks for each in rank.source if not each.startswith(folder)})
    return ask(_digests, [builder.name], scripts)[builder.name]


# The rest runs in the builder's agent.


def _digests(scripts: Sequence[str]) -> dict[str, str]:
    """Of the host's own scripts. A relative one is part of the source, and a missing one fails later."""
    digests = {}
    for script in scripts:
        with suppress(OSError, RuntimeError):
            if (path := resolve(Path(), script)).is_absolute() and path.is_file():
                digests[script] = sha256_of(path)
    return digests


@disk.explained()
def _begin(folder: Path, source: Manifest) -> transfer.Pieces:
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
def _accept_source(folder: Path, source: Manifest, times_ns: Mapping[str, int]) -> None:
    """Files keep their order in time, or make would take an old object file in the source for a fresh one."""
    transfer.verify(folder / "source", source.entries, durable=False)
    ahead_ns = max(0, max(times_ns.values(), default=0) - time.time_ns())  # clocks differ
    for path, time_ns in times_ns.items():
        os.utime(folder / "source" / path, ns=(time_ns - ahead_ns,) * 2)


@disk.explained()
def _collect(folder: Path) -> Manifest:
    return scan(folder / "out")
