"""The checks before a benchmark."""

from collections.abc import Sequence

from clusterctl.checks import engine
from clusterctl.checks.policy import site_policy
from clusterctl.fleet.fleet import Fleet
from clusterctl.model.errors import WorkError
from clusterctl.model.hosts import fold

_MOST_NOTES = 4
_UNKNOWN_USERS = "unknown users"  # how `gpu_users` begins the line for a host that could not be asked


class GpusBusy(WorkError):
    kind = "busy"


def before_benchmark(fleet: Fleet, hosts: Sequence[str], force: bool) -> list[str]:
    """Notes for the result. Busy GPUs stop the benchmark, unless it is forced."""
    notes = []
    if users := fleet.gpu_users(hosts):
        busy = [host for host, lines in users.items() if not lines[0].startswith(_UNKNOWN_USERS)]
        what = "other processes use" if busy else "cannot tell whether other processes use"
        first = next(iter(busy or users))
        notes.append(f"{what} the GPUs of {fold(busy or users)} ({first}: {', '.join(users[first][:4])})")
        if not force:
            raise GpusBusy(
                notes[0], hint="they would spoil the figures and be slowed; --force measures anyway"
            )
    # A fault does not stop it: measuring a sick host is how the cost of the fault is found.
    equipped = [host for host in hosts if fleet.host(host).accelerator]
    policy = site_policy()
    collected = engine.collect_from(fleet, equipped, ["accelerators"], policy.deadline_s).values
    faults = [
        f"{health.host} has a hardware fault: {engine.describe(finding)}"
        for health in engine.judge(collected, policy)
        for finding in health.findings
        if finding.severity == "error"
    ]
    more = [f"and {len(faults) - _MOST_NOTES} more; see `clusterctl health`"] * (len(faults) > _MOST_NOTES)
    return [*notes, *faults[:_MOST_NOTES], *more]
