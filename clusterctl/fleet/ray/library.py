"""Import Ray so that it contacts nothing outside, prints nothing and leaves our signals alone.

Much of this is Ray's private API, which is why its minor version is pinned.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clusterctl.model.errors import UnreachableError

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
REQUEST_TIMEOUT_S = 30


@contextlib.contextmanager
def loaded(token: str | None) -> Iterator[None]:
    """Import Ray with the user's RAY_ variables set aside. They come back afterwards."""
    before = dict(os.environ)
    for name in before:
        if name.startswith("RAY_"):
            del os.environ[name]
    os.environ.update(SETTINGS | _DRIVER_SETTINGS, RAY_AUTH_MODE="token" if token else "disabled")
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


def _import() -> type[Exception]:
    """Returns the root of Ray's errors."""
    import ray

    private: Any = ray._private
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    core: Any = ray._raylet
    core.Config.initialize("")  # these two are cached, and a process may connect twice
    core.AuthenticationTokenLoader.instance().reset_cache()
    private.utils.set_sigterm_handler = lambda handler: None
    private.worker.listen_error_messages = lambda worker, stopped: None
    private.services.resolve_ip_for_localhost = lambda host: host
    return ray.exceptions.RayError


def gcs_client(address: str) -> Any:
    """A client of the head's metadata service. Needs `loaded`."""
    import ray

    core: Any = ray._raylet
    try:
        with hushed():
            client = core.GcsClient(address=address)
            session_name(client)
    except ray.exceptions.AuthenticationError:
        hint = "set CLUSTERCTL_TOKEN to what is in the token file that `clusterctl up` named on the head"
        if not has_token():
            raise UnreachableError("the cluster needs a token", where=address, hint=hint) from None
        hint += "; unset it for a Ray cluster that has no token"
        raise UnreachableError("the cluster refused the token", where=address, hint=hint) from None
    except ray.exceptions.RayError:
        raise UnreachableError("something listens there, but no Ray head answers", where=address) from None
    return client


def has_token() -> bool:
    return "RAY_AUTH_TOKEN" in os.environ


def session_name(client: Any) -> str:
    """Empty while the head is still starting."""
    return str(
        (client.internal_kv_get(b"session_name", b"session", timeout=REQUEST_TIMEOUT_S) or b"").decode()
    )


def node_table(client: Any, address: str) -> list[Any]:
    """Ray's record of each node that it has seen, oldest first."""
    import ray

    try:
        nodes = client.get_all_node_info(timeout=REQUEST_TIMEOUT_S).values()
    except ray.exceptions.RayError:
        raise UnreachableError("the head does not answer", where=address) from None
    return sorted(nodes, key=lambda node: node.start_time_ms)


def check_versions(client: Any, address: str) -> None:
    import platform

    import ray
    from ray._common.usage import usage_lib

    library: Any = usage_lib
    if not (theirs := library.get_cluster_metadata(client)):
        return
    ours = ray.__version__, platform.python_version()
    head = theirs["ray_version"], theirs["python_version"]
    if head[0] != ours[0] or head[1].split(".")[:2] != ours[1].split(".")[:2]:
        raise UnreachableError(
            "the cluster runs Ray {} on Python {}, and this is Ray {} on Python {}".format(*head, *ours),
            where=address,
            hint="every host needs the same Ray, and the same minor version of Python",
        )
