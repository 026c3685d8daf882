"""Start one Ray node: a raylet, and on the head a GCS server, under a keeper (node/keeper.py)."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from clusterctl.fleet import network
from clusterctl.fleet.agent import environment
from clusterctl.fleet.ray import client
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


SESSION = "session"  # Ray names its own by the date, so this also tells our clusters from others
_OBJECT_STORE_BYTES = 512 << 20  # address space; pages are taken only when an artifact passes through
_LOG_BYTES, _LOG_COUNT = 16 << 20, 2
# The raylet insists on starting its helpers, and exits with them. This one just waits for it to end.
_NO_HELPER = '/bin/sh -c "read line" clusterctl-idle'
_NO_PORT = -1  # for such a helper: given 0, the raylet would wait to be told its port

_SYSTEM_CONFIG = {
    # We schedule one actor a host and nothing else, so what serves task graphs is off or slow.
    "automatic_object_spilling_enabled": False,
    "debug_dump_period_milliseconds": 0,
    "enable_metrics_collection": False,
    "enable_pipe_based_agent_to_parent_health_check": True,
    "enable_worker_prestart": False,
    "event_stats": False,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "io_context_event_loop_lag_collection_interval_ms": 0,
    "kill_idle_workers_interval_ms": 5000,
    "local_fs_capacity_threshold": 1.0,
    "local_fs_monitor_interval_ms": 10_000,
    "memory_monitor_refresh_ms": 0,
    "prestart_worker_first_driver": False,
    "raylet_check_gc_period_milliseconds": 5000,
    "raylet_report_resources_period_milliseconds": 2000,
    "task_events_report_interval_ms": 0,
    # A raylet that is declared dead exits, and a broken connection fails its calls. So Ray bears ten
    # minutes of silence, and our leases decide. A killed raylet refuses the check, and is dead in 12 s.
    "health_check_period_ms": 2000,
    "health_check_timeout_ms": 120_000,
    "health_check_failure_threshold": 6,
    "grpc_keepalive_timeout_ms": 720_000,
    "grpc_client_keepalive_timeout_ms": 720_000,
    "maximum_gcs_dead_node_cached_count": 100_000,  # a host that died must not be forgotten
}
NODE_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ROTATION_MAX_BYTES": str(_LOG_BYTES),
    "RAY_ROTATION_BACKUP_COUNT": str(_LOG_COUNT),
    # Ranks would inherit a worker's niceness of 15, its place as first victim, and a cap on threads.
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_NUM_THREADS_ENV_VARS": "",
}


@dataclass(frozen=True, slots=True)
class Ports:
    """Zero lets the kernel choose."""

    raylet: int = 0
    objects: int = 0
    first_worker: int = 0
    last_worker: int = 0


@dataclass(frozen=True, slots=True)
class NodeSpec:
    ip: str
    labels: Mapping[str, str] = field(default_factory=dict)
    ports: Ports = Ports()
    temporary: bool = False  # embedded: its folder goes when it does
    keys: network.Keys | None = None  # for TLS; they are copied into its folder
    state: Path | None = None  # where a head keeps what it knows; None: in memory


class Commands:
    def __init__(self, folder: Path, spec: NodeSpec, node_id: str) -> None:
        self.folder, self.spec, self.node_id = folder, spec, node_id
        self._session = folder / SESSION
        self._logs = self._session / "logs"

    def gcs(self, port: int) -> list[str]:
        flags = {
            "log_dir": self._logs,
            "config_list": base64.b64encode(json.dumps(_SYSTEM_CONFIG).encode()).decode(),
            "gcs_server_port": port,
            "metrics-agent-port": _NO_PORT,
            "node-ip-address": self.spec.ip,
            "session-name": SESSION,
            "session-dir": self._session,
            "node-id": self.node_id,
            "ray-commit": "unknown",
        }
        return self._binary("gcs/gcs_server", flags)

    def raylet(self, address: str, cluster_id: str, *, head: bool) -> list[str]:
        ports = self.spec.ports
        roomy = (
            os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2 * _OBJECT_STORE_BYTES
        )
        flags = {
            "raylet_socket_name": self._session / "raylet",
            "store_socket_name": self._session / "store",
            "node_id": self.node_id,
            "node_ip_address": self.spec.ip,
            "gcs-address": address,
            "cluster-id": cluster_id,
            "head": "true" if head else "false",
            "labels": json.dumps(dict(self.spec.labels)) if self.spec.labels else "",
            "static_resource_list": f"node:{self.spec.ip},1,memory,{1 << 30},"
            f"object_store_memory,{_OBJECT_STORE_BYTES}",
            "maximum_startup_concurrency": 4,
            "num_prestart_python_workers": 0,
            "node_manager_port": ports.raylet,
            "object_manager_port": ports.objects,
            "min_worker_port": ports.first_worker,
            "max_worker_port": ports.last_worker,
            "runtime_env_agent_port": _NO_PORT,
            "metrics-agent-port": _NO_PORT,
            "metrics_export_port": _NO_PORT,
            "dashboard_agent_listen_port": _NO_PORT,
            "session-name": SESSION,
            "temp_dir": self.folder,
            "session_dir": self._session,
            "log_dir": self._logs,
            "resource_dir": self._session / "runtime_resources",
            "object_store_memory": _OBJECT_STORE_BYTES,
            "plasma_directory": "/dev/shm" if roomy else self._session,
            "fallback_directory": self._session,
            "python_worker_command": self._worker_command(address, cluster_id),
            "dashboard_agent_command": _NO_HELPER,
            "runtime_env_agent_command": _NO_HELPER,
        }
        return self._binary("raylet/raylet", flags)

    def _worker_command(self, address: str, cluster_id: str) -> str:
        workers = _ray_folder() / "_private/workers"
        flags = {
            "node-ip-address": self.spec.ip,
            "gcs-address": address,
            "temp-dir": self.folder,
            "logging-rotate-bytes": _LOG_BYTES,
            "logging-rotate-backup-count": _LOG_COUNT,
            "node-manager-port": "RAY_NODE_MANAGER_PORT_PLACEHOLDER",
            "object-store-name": self._session / "store",
            "raylet-name": self._session / "raylet",
            "redis-address": None,
            "metrics-agent-port": _NO_PORT,
            "runtime-env-agent-port": 0,
            "session-name": SESSION,
            "webui": "",
            "cluster-id": cluster_id,
        }
        programs = [sys.executable, workers / "setup_worker.py", workers / "default_worker.py"]
        return _quoted([*programs, *_as_arguments(flags), "RAY_WORKER_DYNAMIC_OPTION_PLACEHOLDER"])

    def _binary(self, program: str, flags: Mapping[str, object]) -> list[str]:
        log = self._logs / Path(program).name
        flags = {**flags, "stdout_filepath": f"{log}.out", "stderr_filepath": f"{log}.err"}
        return [str(_ray_folder() / "core/src/ray" / program), *_as_arguments(flags)]


def _ray_folder() -> Path:
    spec = importlib.util.find_spec("ray")
    if not spec or not spec.origin:
        raise WorkError("Ray is not installed", hint="install clusterctl with its dependencies")
    return Path(spec.origin).parent


def _as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def _quoted(words: list[Any]) -> str:
    return subprocess.list2cmdline(map(str, words))  # the form that the raylet splits
