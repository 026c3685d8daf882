"""Files between the controller and the agents, a chunk at a time, so that memory does not grow with size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from clusterctl.fleet.files import receive
from clusterctl.fleet.files.manifest import Manifest
from clusterctl.fleet.links import by_reason
from clusterctl.model.errors import ClusterctlError, WorkError

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

T = TypeVar("T")

CHUNK_TIMEOUT_S = 300
DISK_TIMEOUT_S = 3600  # for reading a whole artifact back
MAX_REASONS = 8


def on_hosts(
    fleet: Fleet,
    function: Callable[..., T],
    args_by_host: Mapping[str, tuple[Any, ...]],
    timeout_s: float = DISK_TIMEOUT_S,
) -> dict[str, T]:
    """Call on every host. If any fails, all failures are raised as one."""
    answers = fleet.call(function, args_by_host, timeout_s=timeout_s) if args_by_host else {}
    errors = {host: answer for host, answer in answers.items() if isinstance(answer, ClusterctlError)}
    if errors:
        hint = next((error.hint for error in errors.values() if error.hint), None)
        raise WorkError(list_reasons({host: [error.message] for host, error in errors.items()}), hint=hint)
    return {host: answer for host, answer in answers.items() if not isinstance(answer, ClusterctlError)}


def list_reasons(reasons: Mapping[str, list[str]]) -> str:
    """The first few reasons, each on a line with the hosts that gave it."""
    lines = by_reason((host, reason) for host, each in reasons.items() for reason in each)
    more = [f"and {len(lines) - MAX_REASONS} more"] if lines[MAX_REASONS:] else []
    return "\n".join(lines[:MAX_REASONS] + more)


def send(
    fleet: Fleet,
    root: Path,
    wanted: Mapping[str, tuple[Path, receive.Pieces]],
    on_chunk: Callable[[list[str], int], None],
) -> None:
    """Give each host the pieces it lacks, into its folder. Hosts that lack the same share each chunk."""
    groups = defaultdict(list)
    for host, (_, pieces) in wanted.items():
        groups[pieces].append(host)
    with ThreadPoolExecutor(1) as reader:

        def load(chunk: receive.Pieces) -> Any:
            return fleet.share(receive.read(root, chunk))

        for pieces, hosts in groups.items():
            chunks = list(receive.chunks(pieces))
            ahead = [reader.submit(load, chunk) for chunk in chunks[:1]]
            for index, chunk in enumerate(chunks):
                data = ahead.pop().result()
                ahead = [reader.submit(load, each) for each in chunks[index + 1 : index + 2]]
                args = {host: (wanted[host][0], chunk, data) for host in hosts}
                on_hosts(fleet, receive.write, args, CHUNK_TIMEOUT_S)
                on_chunk(hosts, sum(piece.size_bytes for piece in chunk))


def fetch(
    fleet: Fleet, host: str, root: Path, manifest: Manifest, folder: Path, on_chunk: Callable[[], None]
) -> None:
    """Copy a host's folder to one here, and verify it."""
    for chunk in receive.chunks(receive.prepare(folder, manifest.entries)):
        receive.write(
            folder, chunk, on_hosts(fleet, receive.read, {host: (root, chunk)}, CHUNK_TIMEOUT_S)[host]
        )
        on_chunk()
    receive.verify(folder, manifest.entries)
