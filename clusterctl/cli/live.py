"""A run as it happens: output, each step's outcome, and on a terminal one status line below them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from clusterctl.cli.folding import Folder
from clusterctl.cli.output import Terminal
from clusterctl.cli.show import print_heading, print_outcome, title
from clusterctl.model.launch import Launch, Output
from clusterctl.model.records import StepRecord
from clusterctl.model.text import printable
from clusterctl.run.listener import Listener

# Slow on purpose: this process may share its cores with the ranks that are being timed.
TICK_S = 0.25
_STREAM_STYLES = {"stdout": "", "stderr": "yellow", "note": "dim"}


class Status(Listener):
    """The status line, messages and warnings, without the steps."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal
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
            pass

    @contextmanager
    def printing(self) -> Iterator[Terminal]:
        """The terminal, with the status line out of the way. A reader that went away does not end the run."""
        with self._lock, suppress(OSError):
            if self._drawn:
                self._drawn = False
                self.terminal.file.write("\r\x1b[K")
                self.terminal.file.flush()
            yield self.terminal

    def progress(self, text: str) -> None:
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
        if not (self.terminal.interactive and self._text):
            return
        elapsed = time.monotonic() - self._since
        frames = "⠋⠙⠹⠸⠼⠴⠦⠧" if self.terminal.draws("⠋") else "|/-\\"
        text = printable(self._text).replace("\n", " ").replace("\t", " ")
        room = max(0, (self.terminal.columns - 14) // (1 if text.isascii() else 2))
        with self.printing() as terminal:
            terminal.file.write(
                f"{frames[int(elapsed / TICK_S) % len(frames)]} {text[:room]} ({elapsed:.0f} s)"
            )
            terminal.file.flush()
            self._drawn = True


class Live(Status):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(terminal)
        self._steps: dict[int, StepRecord] = {}
        self._folders: dict[int, Folder] = {}
        self._heading: int | None = None  # the step whose heading the next line would fall under

    def step_started(self, index: int, step: StepRecord) -> None:
        with self.printing() as terminal:
            self._steps[index], self._folders[index] = step, Folder()
            self._text, self._since = title(step.name, step.groups, step.matrix), time.monotonic()
            self._head(index, step)
            for warning in step.warnings:
                terminal.warn(warning)

    def launching(self, index: int, launch: Launch) -> None:
        with self._lock:
            self._drain(index, last=True)
            self._folders[index] = Folder(ranked=launch.launcher is not None)

    def output(self, index: int, output: Output) -> None:
        with self._lock:
            self._folders[index].add(output)

    def step_ended(self, index: int, step: StepRecord) -> None:
        with self.printing() as terminal:
            if index in self._folders:
                self._drain(index, last=True)
                del self._folders[index], self._steps[index]
            self._text = ""
            self._head(index, step)
            print_outcome(terminal, step)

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
