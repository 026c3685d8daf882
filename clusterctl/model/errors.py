"""One error root, and a kind for each exit status."""

import os
from collections.abc import Iterable


class ClusterctlError(Exception):
    """A failure to show without a traceback: where it is, what it is, and what to try."""

    exit_code = 1
    kind = "failed"  # its name in JSON

    def __init__(self, message: str, *, where: str | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.where = where
        self.hint = hint

    def __str__(self) -> str:
        text = f"{self.where}: {self.message}" if self.where else self.message
        return f"{text}\n  hint: {self.hint}" if self.hint else text


class WorkError(ClusterctlError):
    """The input was fine, and the work failed."""


class InputError(ClusterctlError):
    """A file, flag or value is wrong."""

    exit_code = 2
    kind = "input"


class UnreachableError(ClusterctlError):
    """The cluster, or a host that the work needs, does not answer."""

    exit_code = 3
    kind = "unreachable"


def error_json(kind: str, message: str) -> dict[str, dict[str, str]]:
    return {"error": {"kind": kind, "message": message}}


def file_error(error: OSError) -> WorkError:
    """An error of the system that nothing caught, with the file that it is about."""
    if error.filename is None and not os.path.isdir(os.path.realpath("/proc/self/cwd")):  # noqa: PTH112
        return WorkError("the current folder has been deleted", hint="change to another one with `cd`")
    where = " -> ".join(str(name) for name in (error.filename, error.filename2) if name is not None)
    return WorkError(error.strerror or str(error), where=where)


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint that names the nearest known word, or lists them when none is near."""
    import difflib

    by_folded = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_folded, n=1):
        return f"did you mean '{by_folded[close[0]]}'?"
    names = sorted(by_folded.values())
    if not names:
        return "there are none"
    return "choose from " + ", ".join(names[:24]) + (", ..." if len(names) > 24 else "")
