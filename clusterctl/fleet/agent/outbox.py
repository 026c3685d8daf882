"""A job's events on their way to the controller, and the pipes that feed them.

When the controller falls behind, the pipes are left unread, so a rank blocks as it would on a slow terminal.
"""

import asyncio
import fcntl
import os
import sys
import termios
import time
from collections import deque
from collections.abc import Callable

from clusterctl.fleet.events import Event
from clusterctl.model.launch import Output, Stream

CHUNK_BYTES = 44_000  # the most that one read takes, and the longest line that is sure to stay whole
BATCH_BYTES = 90_000  # Ray passes replies under 100 KiB inline, and larger ones through its object store
TAIL_BYTES = 4096
GATHER_S = 0.03  # output waits this long for more, so that a chatty rank does not cost a call a line
PARTIAL_LINE_S = 1.0  # a progress bar never ends its line


class Outbox:
    def __init__(self, host: str) -> None:
        self.host = host
        self.loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._bytes = 0
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self.pipes: set[Pipe] = set()

    @property
    def full(self) -> bool:
        return self._bytes >= BATCH_BYTES

    def put(self, event: Event) -> None:
        was_full = self.full
        self._events.append(event)
        self._bytes += _size(event)
        if self.full or not isinstance(event, Output):
            self._due.set()
        elif self._timer is None:
            self._timer = self.loop.call_later(GATHER_S, self._due.set)
        if self.full and not was_full:
            for pipe in self.pipes:
                pipe.pause()

    async def take(self) -> list[Event]:
        await self._due.wait()
        was_full = self.full
        batch: list[Event] = []
        taken = 0
        while self._events and (not batch or taken + _size(self._events[0]) <= BATCH_BYTES):
            batch.append(self._events.popleft())
            taken += _size(batch[-1])
        self._bytes -= taken
        if not self._events:
            self._due.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
        if was_full and not self.full:
            # Those that have waited longest go first, or one flood would starve the other ranks.
            self._resume(sorted(self.pipes, key=lambda pipe: pipe.read_at))
        return batch

    def _resume(self, pipes: list["Pipe"]) -> None:
        for pipe in pipes:
            pipe.resume()
        for pipe in pipes:
            if not self.full:
                pipe.read()

    def open(self, rank: int | None, stream: Stream) -> "Pipe":
        """A pipe whose lines become output events. The controller turns their times into its own."""
        return Pipe(self, lambda data: self.put(Output(self.host, rank, stream, data, time.monotonic())))

    def drain(self) -> None:
        for pipe in list(self.pipes):
            pipe.drain()


class Pipe:
    """Hands what is written to `writer` to `sink`, in whole lines where it can."""

    def __init__(self, outbox: Outbox, sink: Callable[[bytes], None]) -> None:
        self._outbox = outbox
        self._sink = sink
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._partial = b""
        self._timer: asyncio.TimerHandle | None = None
        self._tail = b""
        self.read_at = 0.0
        outbox.pipes.add(self)
        if not outbox.full:
            self.resume()

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def pause(self) -> None:
        self._outbox.loop.remove_reader(self._reader)

    def resume(self) -> None:
        self._outbox.loop.add_reader(self._reader, self.read)

    def read(self) -> int:
        try:
            data = os.read(self._reader, CHUNK_BYTES)
        except BlockingIOError:
            return 0
        if not data:
            self._close()
            return 0
        self.read_at = self._outbox.loop.time()
        self._tail = (self._tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        lines, newline, self._partial = (self._partial + data).rpartition(b"\n")
        if newline:
            self._sink(lines + newline)
        if len(self._partial) >= CHUNK_BYTES:
            self._flush()
        elif self._partial.find(b"\r", 0, -1) >= 0 and self._timer is None:
            self._timer = self._outbox.loop.call_later(PARTIAL_LINE_S, self._flush_redrawn)
        return len(data)

    def drain(self) -> None:
        """Take what the pipe holds now, and close it: a writer that would not die must not hold us up."""
        if self in self._outbox.pipes:
            waiting = int.from_bytes(fcntl.ioctl(self._reader, termios.FIONREAD, bytes(4)), sys.byteorder)
            while waiting > 0 and (taken := self.read()):
                waiting -= taken
            self._close()

    def _flush_redrawn(self) -> None:
        self._timer = None
        if self._partial.find(b"\r", 0, -1) >= 0 and not self._outbox.full:
            self._flush()

    def _flush(self) -> None:
        if self._partial:
            data, self._partial = self._partial, b""
            self._sink(data)

    def _close(self) -> None:
        if self in self._outbox.pipes:
            self._outbox.pipes.remove(self)
            self.pause()
            os.close(self._reader)
            if self._timer:
                self._timer.cancel()
            self._flush()


def _size(event: Event) -> int:
    return 64 + (len(event.data) if isinstance(event, Output) else 0)
