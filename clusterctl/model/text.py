"""The one place that turns a user's file into text, however an editor or a terminal saved it."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clusterctl.model.errors import InputError
from clusterctl.model.units import format_size

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-Z])")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HOLE = bytes(4)  # how a log starts that was emptied while its writer ran, as by logrotate's copytruncate


def sniff_encoding(head: bytes) -> str:
    """Despite its module, the call is for any text: it tells UTF-8 from UTF-16 and UTF-32 by four bytes."""
    return json.detect_encoding(head[:4].removeprefix(_HOLE))


def strip_colour(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def printable(text: str) -> str:
    """Text that cannot drive a terminal: colours are dropped and other control codes spelt out."""
    text = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", strip_colour(text))
    return text.encode("utf-8", "backslashreplace").decode()


def resolve(folder: Path, name: str) -> Path:
    """A path as a playbook names it. Unlike Path's, this expansion leaves an unknown ~user as it is."""
    return folder / os.path.expanduser(name)  # noqa: PTH111


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Report a file that cannot be opened or read as bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read the {kind}: {error.strerror}", where=str(path)) from None


def read_bytes(path: Path, kind: str, limit_bytes: int) -> bytes:
    with reading(path, kind), path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise InputError(f"the {kind} is over the size limit of {format_size(limit_bytes)}", where=str(path))
    return data


def decode(data: bytes, *, keep_colour: bool = False) -> str:
    """Text with plain newlines. A byte that is not UTF-8 becomes U+FFFD: harmless in a comment
    saved in a legacy code page, and something for the reader to refuse in a value."""
    text = io.TextIOWrapper(io.BytesIO(data), sniff_encoding(data), errors="replace").read()
    return text if keep_colour else strip_colour(text)


def read_text(path: Path, kind: str, limit_bytes: int) -> str:
    return decode(read_bytes(path, kind, limit_bytes))
