"""The first error in a build's output. The last lines of a failed build are make's, and say nothing."""

import re
from collections import deque

from clusterctl.model.text import strip_colour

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


class FirstError:
    """Fed a command's output as it comes, in bounded memory."""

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
