"""The checks before a benchmark."""

from collections.abc import Sequence

from clusterctl.fleet.fleet import Fleet
from clusterctl.model.errors import WorkError
from clusterctl.model.hosts import fold


def before_benchmark(fleet: Fleet, hosts: Sequence[str], force: bool) -> list[str]:
    """Notes for the result. Busy GPUs stop the benchmark, unless it is forced."""
    notes = []
    if users := fleet.gpu_users(hosts):
        first = next(iter(users))
        notes.append(
            f"other processes use the GPUs of {fold(users)} ({first}: {', '.join(users[first][:4])})"
        )
        if not force:
            raise WorkError(
                notes[0], hint="they would spoil the figures and be slowed; --force measures anyway"
            )
    return notes
