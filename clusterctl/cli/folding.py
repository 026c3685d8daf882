"""Live output from many processes, with what they print alike shown once."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from clusterctl.model.hosts import fold
from clusterctl.model.launch import Output
from clusterctl.model.units import format_cpulist, plural

# A terminal cannot keep up with a flood, and the log has all of it.
BURST_LINES = 5000
LINES_PER_S = 500
MAX_LINE_BYTES = 4096
REMEMBERED_LINES = 20_000
# Of a large job's ranks that each print their own form of a line at once, only the first few are shown.
MANY_RANKS = 64
MAX_FORMS = 8
MAX_LABEL_CHARS = 100

_Source = tuple[str, int | None]  # host and rank
_Line = tuple[int, str, bytes]  # its number in its source's stream, the stream, and the text


@dataclass
class Folder:
    """Lines gather until `drain`. The nth line of two sources is the same line if its text is."""

    ranks: int = 0  # of a job. 0: independent commands, which are named by their hosts alone
    clock: Callable[[], float] = time.monotonic
    _counts: Counter[tuple[_Source, str]] = field(default_factory=Counter)
    _waiting: dict[_Line, list[_Source]] = field(default_factory=dict)
    _shown: dict[tuple[int, str, int], None] = field(default_factory=dict)
    _late: dict[_Source, int] = field(default_factory=dict)  # lines that others had shown before it got there
    _allowance: float = BURST_LINES
    _filled_at: float = 0
    _dropped: int = 0
    _forms: Counter[tuple[int, str]] = field(default_factory=Counter)  # how many wait, for each nth line
    _crowded: int = 0  # lines left out for MAX_FORMS

    @property
    def pending(self) -> bool:
        return bool(self._waiting)

    def add(self, output: Output) -> None:
        source = output.host, output.rank
        now = self.clock()
        self._allowance = min(BURST_LINES, self._allowance + (now - self._filled_at) * LINES_PER_S)
        self._filled_at = now
        data = output.data.removesuffix(b"\n")
        first, total = self._counts.get((source, output.stream), 0), data.count(b"\n") + 1
        self._counts[source, output.stream] = first + total
        taken = 0
        for taken, text in enumerate(
            data.split(b"\n", BURST_LINES)[:BURST_LINES] if self._allowance >= 1 else (), 1
        ):
            if not self._take((first + taken, output.stream, _visible(text)), source):
                taken -= 1
                break
        self._dropped += total - taken

    def skip(self, output: Output) -> None:
        """Count lines that there is no room to show."""
        total = output.data.removesuffix(b"\n").count(b"\n") + 1
        self._counts[(output.host, output.rank), output.stream] += total
        self._dropped += total

    def drain(self, *, last: bool = False) -> Iterator[tuple[str, str, str]]:
        """Who printed it, the stream (or "note" for our own words) and the line."""
        waiting, self._waiting = self._waiting, {}
        self._forms.clear()
        for line in sorted(waiting, key=lambda each: (each[1] == "stderr", each[0])):
            yield from self._repeats([source for source in waiting[line] if source in self._late])
            self._shown[line[0], line[1], hash(line[2])] = None
            if len(self._shown) > REMEMBERED_LINES:
                del self._shown[next(iter(self._shown))]
            yield self._label(waiting[line]), line[1], line[2].decode(errors="replace")
        if last:
            yield from self._repeats(list(self._late))
            left_out = {"came too fast to show": self._dropped, "of other ranks not shown": self._crowded}
            for why, count in left_out.items():
                if count:
                    yield "", "note", f"{plural(count, 'line')} {why}; `clusterctl runs logs` has all"

    def _take(self, line: _Line, source: _Source) -> bool:
        if line in self._waiting:
            self._waiting[line].append(source)
        elif (line[0], line[1], hash(line[2])) in self._shown:
            self._late[source] = self._late.get(source, 0) + 1
        elif self.ranks > MANY_RANKS and self._forms[line[:2]] >= MAX_FORMS:
            self._crowded += 1
        elif self._allowance >= 1:
            self._forms[line[:2]] += 1
            self._allowance -= 1 + len(line[2]) // 256
            self._waiting[line] = [source]
        else:
            return False
        return True

    def _repeats(self, sources: list[_Source]) -> Iterator[tuple[str, str, str]]:
        by_count: dict[int, list[_Source]] = {}
        for source in sources:
            by_count.setdefault(self._late.pop(source), []).append(source)
        for count, alike in by_count.items():
            yield self._label(alike), "note", f"(the same {plural(count, 'line')} as above)"

    def _label(self, sources: list[_Source]) -> str:
        hosts = _fold(frozenset(host for host, _ in sources))
        ranks = [rank for _, rank in sources if rank is not None]
        if not ranks:
            return f"{hosts} launcher"
        if not self.ranks:
            return hosts
        label = f"{hosts} rank{'s' * (len(ranks) > 1)} {format_cpulist(ranks)}"
        return label if len(label) <= MAX_LABEL_CHARS or len(ranks) == 1 else plural(len(ranks), "rank")


@lru_cache(maxsize=64)
def _fold(hosts: frozenset[str]) -> str:
    return fold(sorted(hosts))


def _visible(text: bytes) -> bytes:
    """What a terminal would be left showing of a line that a progress bar redrew."""
    text = text.rstrip(b"\r").rpartition(b"\r")[2]
    return text if len(text) <= MAX_LINE_BYTES else text[:MAX_LINE_BYTES] + b" [cut; the log has the rest]"
