"""One command on many hosts, with no playbook and no stored run. What hosts print alike is kept once."""

import hashlib
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from signal import strsignal
from typing import Any

from clusterctl.fleet.fleet import Fleet
from clusterctl.model.launch import Launch, Output, Rank, RankExit, Stream

STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class Transcript:
    """All that the hosts print, in one temporary file, so that memory does not limit it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(8 << 20)  # noqa: SIM115 (it lives as long as this object)
        self._spans: dict[tuple[str, Stream], list[tuple[int, int]]] = {}
        self._digests: dict[tuple[str, Stream], Any] = {}

    def add(self, output: Output) -> None:
        key = output.host, output.stream
        self._spans.setdefault(key, []).append((self._file.tell(), len(output.data)))
        self._digests.setdefault(key, hashlib.sha256()).update(output.data)
        self._file.write(output.data)

    def read(self, host: str, stream: Stream) -> Iterator[bytes]:
        for offset, size_bytes in self._spans.get((host, stream), ()):
            self._file.seek(offset)
            yield self._file.read(size_bytes)

    def alike(self, hosts: Sequence[str], stream: Stream) -> list[list[str]]:
        """The hosts that printed something, in groups that printed the same."""
        groups: dict[bytes, list[str]] = {}
        for host in hosts:
            if digest := self._digests.get((host, stream)):
                groups.setdefault(digest.digest(), []).append(host)
        return list(groups.values())


@dataclass(frozen=True, slots=True)
class CommandResult:
    exits: Sequence[RankExit]
    errors: Mapping[str, str]  # why each host failed
    transcript: Transcript
    warnings: Sequence[str] = field(default=())

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"host": each.host, "exit_code": each.code, "error": self.errors.get(each.host)}
            | {
                name: b"".join(self.transcript.read(each.host, name)).decode(errors="replace")
                for name in STREAMS
            }
            for each in self.exits
        ]


def run_command(
    fleet: Fleet,
    hosts: Sequence[str],
    words: Sequence[str],
    cwd: str,
    timeout_s: float | None,
    cancel: threading.Event,
    on_output: Callable[[Output], None] | None = None,
) -> CommandResult:
    """One word is shell text, and several are a program with its arguments. `on_output` takes all output."""
    argv = tuple(words) if words[1:] else ("bash", "-c", words[0])
    cwd = cwd if cwd.startswith(("/", "~")) else f"~/{cwd}"
    ranks = tuple(Rank(number, 0, host, argv, cwd=cwd) for number, host in enumerate(hosts))
    transcript = Transcript()
    outcome = fleet.launch(Launch(ranks, timeout_s=timeout_s), on_output or transcript.add, cancel)
    stopped = (
        f"timed out after {timeout_s:g} s" if outcome.stopped == "timeout" else outcome.error or "interrupted"
    )
    errors = {each.host: stopped if each.stopped else _ending(each) for each in outcome.exits if not each.ok}
    return CommandResult(outcome.exits, errors, transcript, outcome.warnings)


def _ending(ended: RankExit) -> str:
    if ended.error or ended.code is None:
        return ended.error or "it never started"
    return f"exit code {ended.code}" if ended.code > 0 else f"signal {-ended.code} ({strsignal(-ended.code)})"
