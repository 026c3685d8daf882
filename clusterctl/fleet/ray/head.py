"""The cluster's head: its list of nodes, and the keys and values that it keeps for every host."""

import platform
from typing import Any

from clusterctl.fleet.ray import client
from clusterctl.model.errors import UnreachableError

_TIMEOUT_S = 30
_OURS = b"clusterctl"


class Head:
    """Needs `client.loaded`, and no node on this host. Any thread may use it."""

    def __init__(self, address: str) -> None:
        import ray

        self.address = address
        core: Any = ray._raylet
        try:
            with client.hushed():
                self._gcs = core.GcsClient(address=address)
                self._gcs.internal_kv_get(b"session_name", b"session", timeout=_TIMEOUT_S)
        except ray.exceptions.AuthenticationError:
            hint = "set CLUSTERCTL_TOKEN to what is in the token file that `clusterctl up` named on the head"
            if not client.has_token():
                raise UnreachableError("the cluster needs a token", where=address, hint=hint) from None
            hint += "; unset it for a Ray cluster that has no token"
            raise UnreachableError("the cluster refused the token", where=address, hint=hint) from None
        except ray.exceptions.RayError:
            raise UnreachableError(
                "something listens there, but no Ray head answers", where=address
            ) from None

    def put(self, key: str, value: bytes, *, replace: bool = True, space: bytes = _OURS) -> bool:
        """Returns whether the key is new."""
        return bool(self._ask("internal_kv_put", key.encode(), value, replace, space))

    def get(self, key: str, *, space: bytes = _OURS) -> bytes | None:
        value: bytes | None = self._ask("internal_kv_get", key.encode(), space)
        return value

    def delete(self, key: str) -> None:
        self._ask("internal_kv_del", key.encode(), False, _OURS)

    def items(self, prefix: str, *, space: bytes = _OURS) -> dict[str, bytes]:
        """The keys that start with `prefix`, whole, with their values."""
        keys = self._ask("internal_kv_keys", prefix.encode(), space)
        found = self._ask("internal_kv_multi_get", keys, space) if keys else {}
        return {key.decode(): value for key, value in found.items()}

    @property
    def job(self) -> str:
        """Ray's name for this process, while it is connected as a driver."""
        import ray

        return str(ray.get_runtime_context().get_job_id())

    def job_address(self, job: str) -> tuple[str, int] | None:
        """Where that process listens. None once it has ended; if its host is silent, only minutes later."""
        brief = {"skip_submission_job_info_field": True, "skip_is_running_tasks_field": True}
        found = self._ask("get_all_job_info", job_or_submission_id=job, **brief)
        live = (each.driver_address for each in found.values() if not each.is_dead)
        return next(((each.ip_address, each.port) for each in live), None)

    def nodes(self) -> list[Any]:
        """Ray's record of each node that it has seen, oldest first."""
        return sorted(self._ask("get_all_node_info").values(), key=lambda node: node.start_time_ms)

    @property
    def cluster_id(self) -> str:
        return str(self._gcs.cluster_id.hex())

    def session_name(self) -> str:
        """Empty while the head is starting for the first time."""
        return (self.get("session_name", space=b"session") or b"").decode()

    def open_session(self, name: str) -> None:
        """Store what those who join check: the versions and the session's name."""
        from ray._common.usage import usage_lib

        library: Any = usage_lib
        library.put_cluster_metadata(self._gcs, ray_init_cluster=False)
        self.put("session_name", name.encode(), space=b"session")

    def check_versions(self) -> None:
        import ray
        from ray._common.usage import usage_lib

        library: Any = usage_lib
        if not (theirs := library.get_cluster_metadata(self._gcs)):
            return
        ours = ray.__version__, platform.python_version()
        head = theirs["ray_version"], theirs["python_version"]
        if head[0] != ours[0] or head[1].split(".")[:2] != ours[1].split(".")[:2]:
            raise UnreachableError(
                "the cluster runs Ray {} on Python {}, and this is Ray {} on Python {}".format(*head, *ours),
                where=self.address,
                hint="every host needs the same Ray, and the same minor version of Python",
            )

    def _ask(self, method: str, *args: object, **options: object) -> Any:
        import ray

        try:
            return getattr(self._gcs, method)(*args, timeout=_TIMEOUT_S, **options)
        except ray.exceptions.RayError:
            raise UnreachableError("the head does not answer", where=self.address) from None
