"""The Ray actor round an agent, and the controller's way to reach one. Import it only inside `connect`."""

import contextlib
import pickle
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clusterctl.fleet.cluster import Cluster, Member
from clusterctl.fleet.links import Transport
from clusterctl.fleet.ray.client import code_digest, sources

_MOST_CALLS = 1000  # at once, on one agent: each running job keeps one waiting


def _actor_class() -> type:
    """A class made in a function is pickled whole, so a host can load it without having clusterctl.

    Ray's runtime_env could carry the code too, but needs a resident helper and a port on every host.
    """

    class AgentActor:
        def __init__(self, sources: dict[str, bytes] | None) -> None:
            self._agent: Any = None
            if sources:
                context = ray.get_runtime_context()
                session = Path(context.get_temp_dir(), context.get_session_name())
                folder = tempfile.mkdtemp(prefix="clusterctl-", dir=session)
                for name, data in sources.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(data)
                sys.path.insert(0, folder)

        async def do(self, method: str | bytes, *args: object) -> Any:
            if self._agent is None:  # only here is the event loop running
                from clusterctl.fleet.agent.agent import Agent
                from clusterctl.fleet.ray.actor import find

                me = ray.get_runtime_context().current_actor
                # The delay lets the answer to the last call get out.
                self._agent = Agent(find, on_retired=lambda: threading.Timer(0.2, ray.kill, [me]).start())
            if isinstance(method, bytes):
                return pickle.dumps(await self._agent.do(*pickle.loads(method)))
            return await self._agent.do(method, *args)

    return AgentActor


class Actors:
    """An agent is named for its node and its code, so a run finds its own version or starts it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._remote: Any = ray.remote(_actor_class())
        self._sources: object = None

    def name(self, member: Member) -> str:
        return f"agent-{member.node_id}-{code_digest()}"

    def reach(self, member: Member) -> Transport:
        lasting = {"name": self.name(member), "lifetime": "detached", "get_if_exists": True}
        handle = self._remote.options(
            num_cpus=0,
            max_concurrency=_MOST_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(member.node_id, soft=False),
            enable_task_events=False,
            **({} if self._cluster.embedded else lasting),
        ).remote(self._code_for(member))
        return lambda *args: _send(handle, args)

    def retire_others(self, members: list[Member]) -> None:
        """Agents of other versions on these hosts leave once their runs are over."""
        if self._cluster.embedded:
            return
        nodes = {member.node_id: member for member in members}
        listed: Any = ray.util.list_named_actors()
        for name in listed:
            kind, _, rest = name.partition("-")
            member = nodes.get(rest.partition("-")[0])
            if kind == "agent" and member and name != self.name(member):
                with contextlib.suppress(ValueError):  # it has just left
                    find(name)("retire")

    @staticmethod
    def share(data: bytes) -> object:
        return ray.put(pickle.PickleBuffer(data))  # read in place on each host, where bytes would be copied

    def _code_for(self, member: Member) -> object:
        """None for a host that has this very code. Others fetch it only if their agent has yet to start."""
        if self._cluster.embedded or member.code == code_digest():
            return None
        if self._sources is None:
            self._sources = ray.put(sources())
        return self._sources


def find(name: str) -> Transport:
    """The way to a running agent. It asks the head, so it may block."""
    handle = ray.get_actor(name)
    return lambda *args: _send(handle, args)


def _send(handle: Any, args: tuple[object, ...]) -> Future[Any]:
    answer: Future[Any] = Future()
    # Ray passes bytes much faster. But it must see what `share` made, and older agents get "retire" too.
    packed = args[0] not in ("call", "retire")

    def settle(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            answer.set_result(pickle.loads(done.result()) if packed else done.result())
        elif isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.ObjectLostError):
            answer.set_exception(RuntimeError(str(error).strip().splitlines()[-1]))
        elif isinstance(error, ray.exceptions.RayActorError):
            answer.set_exception(ConnectionError(_why_dead(error)))
        else:
            answer.set_exception(ConnectionError(f"its agent cannot start: {str(error).strip()[-400:]}"))

    handle.do.remote(*((pickle.dumps(args),) if packed else args)).future().add_done_callback(settle)
    return answer


def _why_dead(error: BaseException) -> str:
    text = str(error).strip()
    if getattr(error, "actor_init_failed", False) or "failed to import" in text:
        return f"its agent cannot start: {text.splitlines()[-1]}"
    if "node has died" in text or "node was terminated" in text:
        return "its Ray node has stopped"
    return "its agent has died or cannot be reached"
