"""The settings and command lines of Ray's two programs, as `ray start` would write them."""

from __future__ import annotations

import base64
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterctl.fleet import network
from clusterctl.model.errors import WorkError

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
    # A copy's chunks are freed at once. Held for a second, they would fill the store on a fast network.
    "free_objects_period_milliseconds": 0,
    "object_manager_default_chunk_size": 2 << 20,  # smaller buffers in the raylet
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
    # glibc reuses the buffers of a copy, in place of faulting in new pages for each. Ranks do not get these.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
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
