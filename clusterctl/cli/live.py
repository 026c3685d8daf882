"""A run as it happens: output, each step's outcome, and on a terminal one status line below them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from clusterctl.cli.folding import Folder
from clusterctl.cli.output import Spool, Terminal
from clusterctl.cli.show import print_heading, print_outcome, sums_up
from clusterctl.export.names import step_label
from clusterctl.model.launch import Launch, Output
from clusterctl.model.records import StepRecord
from clusterctl.model.text import printable
from clusterctl.model.units import format_duration
from clusterctl.run.listener import Listener

# Slow on purpose: this process may share its cores with the ranks that are being timed.
TICK_S = 0.25
QUIET_S = 60  # a log file has no status line, so it gets a line after this much silence
MAX_BACKLOG_CHARS = 1 << 20  # with this much waiting for the terminal, the ranks' lines are skipped
_STREAM_STYLES = {"stdout": "", "stderr": "yellow", "note": "dim"}


class Status(Listener):
    """The status line, messages and warnings, without the steps.

    No call waits for the terminal, which may have stopped reading. Leaving the `with` block does.
    """

    def __init__(self, terminal: Terminal) -> None:
        self._spool = Spool(terminal.file)
        self.terminal = Terminal(file=self._spool)
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._tick_until_stopped, name="status line", daemon=True)
        self._text = ""
        self._since = time.monotonic()
        self._drawn = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join(5)
        with self.printing():
            self._spool.finish()

    @contextmanager
    def printing(self) -> Iterator[Terminal]:
        """The terminal, with the status line out of the way."""
        with self._lock:
            if self._drawn:
                self._drawn = False
                self._spool.write("\r\x1b[K")
            yield self.terminal

    def progress(self, text: str) -> None:
        if not self._text:
            self._since = time.monotonic()
        self._text = text

    def say(self, text: str) -> None:
        with self.printing() as terminal:
            terminal.line("  ", text)

    def warn(self, text: str) -> None:
        with self.printing() as terminal:
            terminal.warn(text)

    def _tick_until_stopped(self) -> None:
        while not self._stop.wait(TICK_S):
            self._tick()

    def _tick(self) -> None:
        if not self._text or self._spool.backlog:
            return
        elapsed_s = time.monotonic() - self._since
        took = f"{elapsed_s:.0f} s" if elapsed_s < 120 else format_duration(elapsed_s)
        if self.terminal.interactive:
            frames = "⠋⠙⠹⠸⠼⠴⠦⠧" if self.terminal.draws("⠋") else "|/-\\"
            text = printable(self._text).replace("\n", " ").replace("\t", " ")
            room = max(0, (self.terminal.columns - len(took) - 7) // (1 if text.isascii() else 2))
            with self.printing():
                self._spool.write(f"{frames[int(elapsed_s / TICK_S) % len(frames)]} {text[:room]} ({took})")
                self._drawn = True
        elif time.monotonic() - self._spool.written_at > max(QUIET_S, elapsed_s / 10):
            self.say(f"still running after {took}: {self._text}")


class Live(Status):
    def __init__(self, terminal: Terminal, *, verbose: bool = False) -> None:
        super().__init__(terminal)
        self._verbose = verbose
        self._steps: dict[int, StepRecord] = {}
        self._folders: dict[int, Folder] = {}
        self._heading: int | None = None  # the step whose heading the next line would fall under
        self._summing_up: set[int] = set()  # the steps inside these are not shown
        self._planned = self._ended = 0

    def run_began(self, run_id: str, steps: int) -> None:
        self._planned, self._ended, self._heading = steps, 0, None
        self._summing_up.clear()

    def step_started(self, index: int, step: StepRecord) -> None:
        if step.parent in self._summing_up:
            return
        with self.printing() as terminal:
            if sums_up(step) and not self._verbose:
                self._summing_up.add(index)
            ranks = len(step.ranks) if len(step.ranks) > len(step.hosts) else 0
            self._steps[index], self._folders[index] = step, Folder(ranks)
            self._text, self._since = "", time.monotonic()
            self.progress(step_label(step))
            self._head(index, step)
            for warning in step.warnings:
                terminal.warn(warning)

    def progress(self, text: str) -> None:
        counted = text and self._planned > max(1, self._ended)
        super().progress(f"step {self._ended + 1} of {self._planned}: {text}" if counted else text)

    def launching(self, index: int, launch: Launch) -> None:
        with self._lock:
            if index in self._folders:
                self._drain(index, last=True)
                self._folders[index] = Folder(len(launch.ranks) if launch.launcher else 0)

    def output(self, index: int, output: Output) -> None:
        with self._lock:
            if folder := self._folders.get(index):
                (folder.skip if self._spool.backlog > MAX_BACKLOG_CHARS else folder.add)(output)

    def step_ended(self, index: int, step: StepRecord) -> None:
        if step.parent in self._summing_up:
            return
        with self.printing() as terminal:
            if index in self._folders:
                self._drain(index, last=True)
                del self._folders[index], self._steps[index]
            self._ended += step.parent is None
            self.progress(", ".join(map(step_label, list(self._steps.values())[-3:])))
            self._head(index, step)
            print_outcome(terminal, step, verbose=self._verbose)

    def _tick(self) -> None:
        with self._lock:
            for index in [index for index, folder in self._folders.items() if folder.pending]:
                self._drain(index)
        super()._tick()

    def _head(self, index: int, step: StepRecord) -> None:
        if self._heading != index:
            self._heading = index
            print_heading(self.terminal, step)

    def _drain(self, index: int, *, last: bool = False) -> None:
        with self.printing() as terminal:
            for label, stream, text in self._folders[index].drain(last=last):
                self._head(index, self._steps[index])
                terminal.line((f"  {label} | " if label else "  ", "dim"), (text, _STREAM_STYLES[stream]))
