"""Import Ray so that it contacts nothing outside, prints nothing and leaves our signals alone.

Much of this is Ray's private API, which is why its minor version is pinned.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import hashlib
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from clusterctl.fleet import network
from clusterctl.model.errors import UnreachableError
from clusterctl.model.imports import Deferred

# For each of Ray's processes, and for ours once it imports Ray.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds this host's address by connecting a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise, under `uv run`, it uploads the current folder and starts workers through uv.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
}
_DRIVER_SETTINGS = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_py_gcs_connect_timeout_s": "10",
    # When this passes Ray ends the process on the spot. Our own deadlines come first, and save the run.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "604800",
    # Otherwise a call from a thread that outlives our connection would start a stock Ray.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "GRPC_VERBOSITY": "NONE",
}
# What Ray imports and we never use, with the functions that it takes from each: a third of its import time.
_UNUSED = {
    "requests": (),
    "yaml": (),
    "psutil": (),
    "multiprocessing": (),
    "tracemalloc": (),
    "google.protobuf.internal.python_message": (),
    "ray.util.iter": (),
    "ray.util.rpdb": (),
    "ray._private.runtime_env.conda": ("get_uri",),
    "ray._private.runtime_env.default_impl": ("get_image_uri_plugin_cls",),
    "ray._private.runtime_env.packaging": ("parse_path",),
    "ray._private.runtime_env.pip": ("get_uri",),
    "ray._private.runtime_env.uv": ("get_uri",),
    "ray._private.runtime_env.py_modules": ("upload_py_modules_if_needed",),
    "ray._private.runtime_env.working_dir": ("upload_working_dir_if_needed",),
    "ray._private.thirdparty.dacite": ("from_dict",),
    "ray._private.thirdparty.tabulate.tabulate": ("tabulate",),
    "packaging.version": ("Version",),
    "filelock": ("FileLock",),
}
NAMESPACE = "clusterctl"
_GREETING_TIMEOUT_S = 20
_DISCONNECT_TIMEOUT_S = 5


@contextlib.contextmanager
def loaded(token: str | None, keys: network.Keys | None = None) -> Iterator[None]:
    """Import Ray with the user's RAY_ variables set aside. They come back afterwards."""
    before = dict(os.environ)
    for name in before:
        if name.startswith("RAY_"):
            del os.environ[name]
    os.environ.update(SETTINGS | _DRIVER_SETTINGS, RAY_AUTH_MODE="token" if token else "disabled")
    os.environ.update(keys.ray_variables if keys else {})
    if token:
        os.environ["RAY_AUTH_TOKEN"] = token
    try:
        failure = _import()
        try:
            yield
        except failure as error:
            raise UnreachableError(f"the cluster failed a request: {str(error).strip()[-400:]}") from None
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Until a driver has its log file, Ray's C++ writes straight to our stdout and stderr."""
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.flush()
    with contextlib.ExitStack() as stack, Path(os.devnull).open("wb") as null:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(null.fileno(), descriptor)
        yield


@contextlib.contextmanager
def _standing_in(modules: Mapping[str, Any]) -> Iterator[None]:
    for name, module in modules.items():
        sys.modules.setdefault(name, module)
    try:
        yield
    finally:
        for name, module in modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Modules live as long as the process, so no collection should look through what importing them made."""
    if "ray" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import() -> type[Exception]:
    """Returns the root of Ray's errors."""
    with _standing_in({name: Deferred(name, *taken) for name, taken in _UNUSED.items()}), _uncollected():
        import ray
        import ray._common.usage.usage_lib

    private: Any = ray._private
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    core: Any = ray._raylet
    core.Config.initialize("")  # these two are cached, and a process may connect twice
    core.AuthenticationTokenLoader.instance().reset_cache()
    private.utils.set_sigterm_handler = lambda handler: None
    private.worker.listen_error_messages = lambda worker, stopped: None
    private.services.resolve_ip_for_localhost = lambda host: host
    private.serialization.serialization_addons.apply = lambda context: None  # it would import pydantic
    return ray.exceptions.RayError


def has_token() -> bool:
    return "RAY_AUTH_TOKEN" in os.environ


@contextlib.contextmanager
def driver(address: str, node: Any, code_path: list[str]) -> Iterator[None]:
    import ray

    keys = network.Keys.from_ray_variables()
    context = keys.context() if keys else None
    if network.greet(node.node_manager_address, node.node_manager_port, context, _GREETING_TIMEOUT_S):
        raise UnreachableError(  # Ray would wait for it without end, deaf to Ctrl-C
            "this host's node does not answer", where=address, hint="stop it and start it again"
        )
    private: Any = ray._private
    # Ray would search every process on the host for a raylet, a second at a time.
    private.services.get_node_to_connect_for_driver = lambda *_, **__: node
    # Ray would store our command line, --set values included, and cannot read one that is not UTF-8.
    private.utils.get_entrypoint_name = lambda: "clusterctl"
    config: Any = ray.job_config.JobConfig()
    serialize = config._serialize

    def serialize_without_cwd() -> Any:  # or a stray random.py in the current folder breaks the agents
        config._py_driver_sys_path = code_path
        return serialize()

    config._serialize = serialize_without_cwd
    try:
        try:
            with hushed():
                ray.init(
                    address,
                    namespace=NAMESPACE,
                    job_config=config,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                )
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise UnreachableError(f"cannot attach to the cluster: {error}", where=address) from None
        yield
    finally:
        leaving = threading.Thread(target=ray.shutdown, name="ray-shutdown", daemon=True)
        no_graphs = SimpleNamespace(_shutdown_all_compiled_dags=lambda: None)  # saves importing ray.dag
        with _standing_in({"ray.dag.compiled_dag_node": no_graphs}):
            leaving.start()
            leaving.join(_DISCONNECT_TIMEOUT_S)  # it waits for the head, which may be gone
        atexit.unregister(ray.shutdown)


PACKAGE = Path(__file__).parents[2]


@functools.cache
def sources() -> dict[str, bytes]:
    found = {}
    for folder, below, names in os.walk(PACKAGE):  # every command pays for this, and pathlib is slower
        below[:] = set(below) - {"__pycache__"}
        inside = PACKAGE.name + folder.removeprefix(str(PACKAGE))
        for name in () if inside.startswith(f"{PACKAGE.name}/examples") else names:
            if name.endswith(".py"):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                    found[f"{inside}/{name}"] = file.read()
    return dict(sorted(found.items()))


@functools.cache
def code_digest() -> str:
    digest = hashlib.sha256()
    for name, data in sources().items():
        digest.update(b"%s\0%d\0%s" % (name.encode(), len(data), data))
    return digest.hexdigest()[:16]
