"""The end of each rank's output, and when it came."""

import io
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING

from clusterctl.model.launch import Output
from clusterctl.model.text import printable

if TYPE_CHECKING:
    from clusterctl.explain.logs import Scan

_TAIL_BYTES = 16 << 10
_PAUSE_S = 0.1  # lines closer together than this are one burst
# What torch and NCCL print because we asked them for a dump or a report. A hung job prints these too.
_ANSWER = re.compile(
    rb"preparing to dump debug info|is deprecated; use TORCH_FR_|Dump signal received through pipe"
    rb"|dumping nccl trace to|Flight Recorder (trace|debug info)|NCCL INFO (RAS|Mem Realloc) "
)


@dataclass(slots=True)
class _Tail:
    data: bytearray = field(default_factory=bytearray)
    cut: bool = False
    at: float | None = None
    pauses_s: deque[float] = field(default_factory=lambda: deque(maxlen=9))


class Tails:
    def __init__(self, scrub: Callable[[bytes], bytes] = bytes, log: Iterable[Output] = ()) -> None:
        self.at: float | None = None  # Unix time of the latest output
        self._scrub, self._log = scrub, log
        self._tails: dict[tuple[str, int | None], _Tail] = {}

    def catch_up(self) -> None:
        """Take what the stored log has gained."""
        for output in self._log:
            self.add(output)

    def add(self, output: Output) -> bool:
        """False if the output only answers our own questions, and so is no sign of progress."""
        if all(map(_ANSWER.search, io.BytesIO(output.data))):
            return False
        tail = self._tails.get((output.host, output.rank))
        if tail is None:
            tail = self._tails[output.host, output.rank] = _Tail()
        tail.data += output.data[-2 * _TAIL_BYTES :]
        if len(tail.data) >= 2 * _TAIL_BYTES:
            del tail.data[:-_TAIL_BYTES]
            tail.cut = True
        if output.at and tail.at and output.at - tail.at > _PAUSE_S:
            tail.pauses_s.append(output.at - tail.at)
        tail.at = self.at = output.at
        return True

    def speakers(self) -> Iterable[tuple[str, int | None]]:
        return list(self._tails)

    def lines(self, host: str, rank: int | None) -> list[str]:
        """A line that was cut is left out: half of a secret would not be recognised."""
        tail = self._tails.get((host, rank), _Tail())
        return self._scrub(bytes(tail.data)).decode(errors="replace").splitlines()[tail.cut :]

    def scan(self, first: Iterable[tuple[str, int | None]] = (), *, ranked: bool) -> "Scan":
        """Without ranks, a host's command is not rank N of anything."""
        from clusterctl.explain.logs import Scan  # a healthy job never loads the table of signatures

        scan = Scan()
        for host, rank in dict.fromkeys([*first, *self.speakers()]):
            for line in self.lines(host, rank):
                scan.feed(line[:4096], None, host or None, rank if ranked else None)
        return scan

    def last_line(self, host: str, rank: int) -> str | None:
        return next(
            (printable(line.strip()[:300]) for line in reversed(self.lines(host, rank)) if line.strip()), None
        )

    def silent_s(self, host: str, rank: int, started_at: float) -> float:
        tail = self._tails.get((host, rank), _Tail())
        return round(max(0.0, time.time() - (tail.at or started_at)), 1)

    def usual_pause_s(self) -> float:
        """How long the job usually goes without printing, by the rank that prints most often."""
        return min(
            (median(each.pauses_s) for each in list(self._tails.values()) if len(each.pauses_s) >= 3),
            default=0,
        )
