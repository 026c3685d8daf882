"""Where state lives. The home may be shared by all hosts; the runtime folder never is."""

import getpass
import os
import socket
import stat
from pathlib import Path

from clusterctl.model.errors import InputError, WorkError


def short_hostname() -> str:
    return socket.gethostname().partition(".")[0]


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def expand(text: str) -> Path:
    """A folder to write to. An unknown ~user is refused, or a folder of that name would be made."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InputError(f"'{text}' is in the home folder of a user that this host does not have") from None


def home() -> Path:
    if chosen := os.environ.get("CLUSTERCTL_HOME"):
        return expand(chosen).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "clusterctl"


def host_dir() -> Path:
    """This host's own lasting state: its cluster membership, run folders and artifacts."""
    return home() / "hosts" / short_hostname()


def runtime_dir() -> Path:
    """A private, host-local folder for sockets and locks, made on first use.

    It ignores TMPDIR, which schedulers set per job and often to a path too long for a Unix socket,
    and XDG_RUNTIME_DIR, which vanishes at logout.
    """
    default = f"/tmp/clusterctl-{os.getuid()}-{short_hostname()[-12:]}"
    path = Path(os.environ.get("CLUSTERCTL_RUNTIME_DIR") or default).absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise WorkError(
            "the runtime folder is not a folder of your own",
            where=str(path),
            hint="set CLUSTERCTL_RUNTIME_DIR to a short path on a local disk",
        )
    return path


def write_file(path: Path, content: str | bytes, *, hint: str | None = None) -> None:
    """Write a file for the user. Python's own error names no file when the disk is full."""
    try:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise WorkError(f"cannot write it: {error.strerror}", where=str(path), hint=hint) from None
