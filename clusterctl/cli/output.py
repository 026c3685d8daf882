"""How every command prints: colour and rules on a terminal, plain unwrapped lines in a pipe.

Nothing given to this module is read as markup, so users' text stays text.
"""

from __future__ import annotations

import dataclasses
import json
import os
import queue
import sys
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

import click

from clusterctl.model.text import printable

if TYPE_CHECKING:
    from rich.style import Style

Styled = str | tuple[str, str]  # text, or text and a rich style

STATUS_STYLES = {
    "ok": "green",
    "valid": "green",
    "unchanged": "cyan",
    "running": "cyan",
    "skipped": "dim",
    "unchecked": "yellow",
    "interrupted": "yellow",
    "busy": "yellow",
    "warning": "yellow",
    "lost": "red",
    "failed": "red",
    "invalid": "red",
    "error": "red",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")


json_begun = threading.Event()  # stdout has its one document, so a later error must not add another


def print_json(document: Any) -> None:
    """Dataclasses in `document` become objects, and tuples arrays."""
    write_json(json.dumps(document, indent=2, default=_jsonable, allow_nan=False) + "\n")


def write_json(text: str) -> None:
    json_begun.set()
    sys.stdout.write(text)


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return dict(value)


def status(word: str) -> Styled:
    return word, STATUS_STYLES.get(word, "")


class Spool:
    """A stream whose writer never waits: a thread passes the text on. A reader that is gone loses it."""

    def __init__(self, file: TextIO | Spool) -> None:
        file.flush()
        self.encoding: str = file.encoding
        self.isatty: Callable[[], bool] = file.isatty
        self.fileno: Callable[[], int] = file.fileno
        self.written_at = time.monotonic()
        # A descriptor of its own: a blocked write to sys.stdout would block all who flush that.
        self._file = os.fdopen(os.dup(file.fileno()), "w", encoding=file.encoding, errors="backslashreplace")
        self._queue: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._taken = self._passed = 0
        self._thread = threading.Thread(target=self._pass_on, name="terminal", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._taken - self._passed

    def write(self, text: str) -> None:
        self._taken += len(text)
        self.written_at = time.monotonic()
        self._queue.put(text)

    def flush(self) -> None:
        """The thread flushes whenever it has caught up."""

    def finish(self) -> None:
        """Wait until all has been passed on."""
        self._queue.put(None)
        self._thread.join()

    def _pass_on(self) -> None:
        while (text := self._queue.get()) is not None:
            with suppress(OSError):
                self._file.write(text)
                if self._queue.empty():
                    self._file.flush()
            self._passed += len(text)
        with suppress(OSError):
            self._file.close()


class Terminal:
    """One output stream. With --json, a command gives people's text to `Terminal(stderr=True)`."""

    def __init__(self, *, stderr: bool = False, file: TextIO | Spool | None = None) -> None:
        self.file = file or (sys.stderr if stderr else sys.stdout)
        self.interactive = self.file.isatty() and os.environ.get("TERM") != "dumb"

    def line(self, *parts: Styled, style: str = "") -> None:
        pieces = map(_split, parts)
        if self.interactive:
            colour = not os.environ.get("NO_COLOR")
            self.file.write(
                "".join(_style(f"{style} {own}", colour).render(text) for text, own in pieces) + "\n"
            )
        else:
            self.file.write("".join(text for text, _ in pieces) + "\n")
        self.file.flush()

    @property
    def columns(self) -> int:
        """The width of this stream's terminal, which stdout's may not be. A pipe has no edge."""
        if self.interactive and (chosen := os.environ.get("COLUMNS", "")).isdecimal() and int(chosen):
            return int(chosen)
        try:
            return os.get_terminal_size(self.file.fileno()).columns or 80
        except OSError:
            return sys.maxsize

    def draws(self, characters: str) -> bool:
        """Whether the stream's encoding has these characters."""
        return characters.encode(self.file.encoding, "ignore").decode(self.file.encoding) == characters

    def warn(self, message: str) -> None:
        self.line(("warning: ", "bold"), message, style="yellow")

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[Styled]], *, indent: int = 0) -> None:
        """Aligned columns that are never cut. A header that starts with > is right-aligned."""
        cells = [[(header.lstrip(">"), "bold underline") for header in headers]]
        cells += [[_split(cell, one_line=True) for cell in row] for row in rows]
        widths = [max(_width(text) for text, _ in column) for column in zip(*cells, strict=True)]
        between = "  " if indent + sum(widths) + 2 * (len(widths) - 1) <= self.columns else " "
        for row in cells:
            parts: list[Styled] = [" " * indent]
            for header, width, cell in zip(headers, widths, row, strict=True):
                gap = " " * (width - _width(cell[0]))
                parts += [gap, cell, between] if header.startswith(">") else [cell, gap, between]
            while parts and not _split(parts[-1])[0].strip():
                parts.pop()
            self.line(*parts)


def table_width(headers: Sequence[str], rows: Sequence[Sequence[Styled]]) -> int:
    columns = zip((header.lstrip(">") for header in headers), *rows, strict=True)
    return sum(max(_width(_split(cell)[0]) for cell in column) + 2 for column in columns) - 2


@cache
def _style(words: str, colour: bool) -> Style:
    from rich.style import Style

    style = Style.parse(words.strip())
    return style if colour else style.without_color


def _split(part: Styled, *, one_line: bool = False) -> tuple[str, str]:
    text, style = (part, "") if isinstance(part, str) else part
    text = printable(text)
    return text.replace("\n", " ").replace("\t", " ") if one_line else text, style


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
