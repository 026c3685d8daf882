"""The NCCL settings that a process would get, and where each comes from."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

ENVIRONMENT = "the environment"

_VARIABLE = re.compile(r"(NCCL|RCCL|HCCL)_\w+")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.ASCII)
_LIMIT_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Setting:
    value: str
    source: str = ENVIRONMENT
    line: int | None = None


def nccl_settings(environ: Mapping[str, str], root: Path = Path("/")) -> dict[str, Setting]:
    """The environment beats the user's nccl.conf or rccl.conf, which beats the system's."""
    found = {name: Setting(value) for name, value in environ.items() if _VARIABLE.fullmatch(name)}
    for file, number, line in _lines(environ, root):
        if match := _ASSIGNMENT.fullmatch(line):
            found.setdefault(match[1], Setting(match[2], file, number))
    return found


def ignored_lines(environ: Mapping[str, str], root: Path = Path("/")) -> list[str]:
    """FILE:LINE of each line that is no comment, and that NCCL will not take as a setting."""
    return [
        f"{file}:{number}"
        for file, number, line in _lines(environ, root)
        if line.strip() and not line.lstrip().startswith("#") and not _ASSIGNMENT.fullmatch(line)
    ]


def _lines(environ: Mapping[str, str], root: Path) -> Iterator[tuple[str, int, str]]:
    """As NCCL sees them: it keeps a BOM, a carriage return and spaces, so we must not tidy them away."""
    home = environ.get("HOME", "")
    own = environ.get("NCCL_CONF_FILE") or f"{home}/.nccl.conf"
    files = [own, f"{home}/.rccl.conf", str(root / "etc/nccl.conf"), str(root / "etc/rccl.conf")]
    for file in files if (root / "sys/class/kfd").exists() else files[::2]:  # only RCCL reads rccl.conf
        text = ""
        with contextlib.suppress(OSError), Path(file).open("rb") as opened:  # NCCL passes over it, too
            text = opened.read(_LIMIT_BYTES).decode(errors="replace").replace("\0", "\ufffd")
        yield from ((file, number, line) for number, line in enumerate(text.split("\n"), 1))
