"""What mpirun is given in place of ssh: a script that hands each command line to the agent.

The controller then takes the command to the host that it is meant for.
"""

import asyncio
import os
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

from clusterctl.fleet.events import Tunnel
from clusterctl.model import paths

# A command line can be longer than a pipe writes in one piece, so only a file's name goes through it.
_HAND_OVER = """printf '%s\\0' "$@" > $$ && echo $$ > requests"""
_AND_WAIT = f"mkfifo $$.end && {_HAND_OVER} && read -r _ < $$.end"


class Tunnels:
    """With `wait`, each script stays until its command has ended, as Hydra needs.

    Open MPI must do without: it keeps at most 128 running, and would never reach the 129th host.
    """

    def __init__(self, folder: Path, on_request: Callable[[Tunnel], None], *, wait: bool) -> None:
        self._folder, self._on_request, self._wait = folder, on_request, wait
        os.mkfifo(folder / "requests")
        self.script = _write_script(folder, _AND_WAIT if wait else _HAND_OVER)
        # Open for writing too, so that it never reads as ended.
        self._requests = os.open(folder / "requests", os.O_RDWR | os.O_NONBLOCK)
        self._ends: list[int] = []
        asyncio.get_running_loop().add_reader(self._requests, self._forward)

    def close_one(self, number: int) -> None:
        if self._wait:
            # Kept open, since the script may not be reading yet.
            self._ends.append(os.open(self._folder / f"{number}.end", os.O_RDWR | os.O_NONBLOCK))
            os.write(self._ends[-1], b"\n")

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._requests)
        for descriptor in (self._requests, *self._ends):
            os.close(descriptor)
        Path(self.script).unlink(missing_ok=True)

    def _forward(self) -> None:
        for name in os.read(self._requests, 1 << 16).decode().split():
            address, *words = os.fsdecode((self._folder / name).read_bytes()).split("\0")
            # Open MPI's daemons look for the script too, though they start nothing.
            command = " ".join(words).replace(self.script, "/bin/false")
            self._on_request(Tunnel(address, command, int(name)))


def _write_script(folder: Path, body: str) -> str:
    """Hardened hosts mount /tmp noexec, and Open MPI splits the script's path at spaces and colons."""
    for place in (folder, paths.host_dir(), Path("/dev/shm"), Path("/var/tmp"), Path("/tmp")):
        usable = os.access(place, os.W_OK) and not os.statvfs(place).f_flag & os.ST_NOEXEC
        if usable and not set(str(place)) & set(" \t:"):
            descriptor, script = tempfile.mkstemp(prefix="tunnel-", dir=place)
            with os.fdopen(descriptor, "w") as file:
                file.write(f"#!/bin/sh\nPATH=$PATH:{os.defpath}\ncd {shlex.quote(str(folder))} && {body}\n")
                os.fchmod(descriptor, 0o700)
            return script
    raise OSError("no folder allows a script to run; set CLUSTERCTL_RUNTIME_DIR to one that is not noexec")
