"""Start one Ray node: a raylet, and on the head a GCS server, under a keeper (node/keeper.py)."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import TypeVar

from clusterctl.fleet import network
from clusterctl.fleet.agent import environment
from clusterctl.fleet.ray import client
from clusterctl.fleet.ray.commands import NODE_SETTINGS, SESSION, Commands, NodeSpec
from clusterctl.fleet.ray.head import Head
from clusterctl.model import paths
from clusterctl.model.errors import UnreachableError, WorkError

T = TypeVar("T")

_KEEPER = client.PACKAGE / "node" / "keeper.py"
_START_TIMEOUT_S = 90
_STOP_TIMEOUT_S = 30
_HEAD_WAIT_S = 7 * 24 * 3600  # how long a node waits for its head to come back
_SOCKET_PATH_LIMIT = 107


class RayNode:
    """It stops when it is closed, or when this process dies, unless it was detached."""

    def __init__(self, folder: Path, token: str, spec: NodeSpec) -> None:
        self.folder, self.spec = folder, spec
        self.node_id = secrets.token_hex(28)
        self._session = folder / SESSION
        self._logs = self._session / "logs"
        self._commands = Commands(folder, spec, self.node_id)
        self._head = False
        try:
            self.keeper = self._start_keeper(token)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def close(self) -> None:
        assert self.keeper.stdin
        self.keeper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.keeper.wait(_STOP_TIMEOUT_S)

    def detach(self) -> None:
        self._order("detach")

    def start_gcs(self, port: int = 0) -> None:
        """Returns at once, so that the server starts while we import Ray."""
        self._head = True
        self._order(self._commands.gcs(port))

    def await_gcs(self, port: int = 0) -> str:
        """The head's address. Needs `client.loaded`."""

        def listening() -> int:
            if port:
                return 0 if network.dial(self.spec.ip, port) else port
            path = self._session / f"gcs_server_port_{self.node_id}"
            return int(path.read_text() or 0) if path.exists() else 0

        address = f"{self.spec.ip}:{self._await(listening, 'the head')}"
        self._await(lambda: Head(address), "the head", 0.1).open_session(SESSION)
        return address

    def start_raylet(self, address: str) -> Head:
        """Returns once the raylet is a member. Needs `client.loaded`."""
        head = self._await(lambda: Head(address), "the head", 0.1)
        session = self._await(head.session_name, "the head", 0.1)
        head.check_versions()
        if session != SESSION:
            raise WorkError(
                "`clusterctl up` did not start this cluster",
                where=address,
                hint="add this host with `ray start --address`, then give clusterctl --address",
            )
        self._order(self._commands.raylet(address, head.cluster_id, head=self._head))
        wanted = bytes.fromhex(self.node_id)
        self._await(
            lambda: any(node.node_id == wanted for node in head.nodes()),
            "the raylet",
            period_s=0.01 if self._head else 0.1,
        )
        return head

    def failure(self) -> str | None:
        """Why the node has stopped, with the last errors in its logs; None while it runs."""
        if self.keeper.poll() is None and not (self.folder / "stopped").exists():
            return None
        return describe_end(self.folder)

    def _start_keeper(self, token: str) -> subprocess.Popen[bytes]:
        if len(os.fsencode(self._session / "raylet")) > _SOCKET_PATH_LIMIT:
            raise WorkError(
                "the runtime folder's path is too long for a Unix socket",
                where=str(self.folder.parent),
                hint="set CLUSTERCTL_RUNTIME_DIR to a short path on a local disk",
            )
        self._logs.mkdir(parents=True)
        token_path = self.folder / "token"
        token_path.touch(0o600)
        token_path.write_text(token)
        env = environment.for_node(self.folder) | client.SETTINGS | NODE_SETTINGS
        if self.spec.keys:
            own = network.Keys.inside(self.folder)
            for source, copy in zip(astuple(self.spec.keys), astuple(own), strict=True):
                copy.touch(0o600)
                shutil.copyfile(source, copy)
            env |= own.ray_variables
        if not self.spec.temporary:  # a raylet reads this before it has the head's settings
            env["RAY_gcs_rpc_server_reconnect_timeout_s"] = str(_HEAD_WAIT_S)
        if self.spec.state:
            env |= {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(self.spec.state)}
        with (self._logs / "keeper.err").open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, self.folder, *["--temporary"] * self.spec.temporary],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                cwd=self.folder,
                env=env | {"RAY_AUTH_TOKEN_PATH": str(token_path)},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def _order(self, order: object) -> None:
        assert self.keeper.stdin
        try:
            self.keeper.stdin.write(json.dumps(order).encode() + b"\n")
        except BrokenPipeError:
            raise UnreachableError(f"Ray did not start: {describe_end(self.folder)}") from None

    def _await(self, ready: Callable[[], T], what: str, period_s: float = 0.01) -> T:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while True:
            with contextlib.suppress(UnreachableError):  # a starved head may miss a request's deadline
                if value := ready():
                    return value
            if failure := self.failure():
                raise UnreachableError(f"Ray did not start: {failure}")
            if time.monotonic() > deadline:
                raise UnreachableError(f"Ray did not start: {what} was not ready in {_START_TIMEOUT_S} s")
            time.sleep(period_s)


def temporary_node(token: str, spec: NodeSpec) -> contextlib.closing[RayNode]:
    _sweep(paths.runtime_dir())
    folder = Path(tempfile.mkdtemp(prefix="embedded-", dir=paths.runtime_dir()))
    return contextlib.closing(RayNode(folder, token, spec))


def _sweep(runtime_dir: Path) -> None:
    """Remove folders whose keeper was killed along with its controller, as a scheduler does it."""
    for folder in runtime_dir.glob("embedded-*"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                if time.time() - folder.stat().st_mtime > 600:  # a new one is not locked yet
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)


def describe_end(folder: Path) -> str:
    """What a node's folder says of why it stopped."""
    reason = "its keeper was killed, or the host restarted"
    with contextlib.suppress(OSError):
        reason = (folder / "stopped").read_text() or reason
    if reason == "asked":
        return "it was told to stop"
    errors = []
    for name in ("keeper.err", "gcs_server.out", "raylet.out"):
        with contextlib.suppress(OSError):
            lines = (folder / SESSION / "logs" / name).read_text(errors="replace").splitlines()
            errors += [line[:400] for line in lines if name == "keeper.err" or " C " in line[:32]][-2:]
    return "\n  ".join([reason, *errors])
