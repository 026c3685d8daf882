"""`rollout status` and `rollout undo`: they need no playbook, since each host keeps its own journal."""

import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from clusterctl import __version__
from clusterctl.deploy.rollout import releases
from clusterctl.deploy.rollout.journal import Destination, last_rollout, release_of
from clusterctl.deploy.rollout.step import LOCK_WAIT_S
from clusterctl.fleet.files.transfer import DISK_TIMEOUT_S, list_reasons, on_hosts
from clusterctl.fleet.fleet import Fleet
from clusterctl.model.errors import ClusterctlError, InputError, WorkError, suggest
from clusterctl.model.records import Deployment, RunRecord, StepRecord
from clusterctl.store import Store


@dataclass(frozen=True, slots=True)
class HostStatus:
    host: str
    into: str
    name: str | None
    state: str  # live, drifted, unfinished, halted, none, or unknown when it could not be read
    release: str | None
    previous: str | None
    run: str | None = None
    since: float | None = None
    releases: tuple[str, ...] = ()
    drift: tuple[str, ...] = ()
    error: str | None = None


def status(fleet: Fleet, hosts: Sequence[str], target: str | None) -> list[HostStatus]:
    """Every live release is read in full, and compared with what was sent."""
    rows = []
    for into, holders in _destinations(fleet, hosts, target).items():
        answers = fleet.call(
            releases.inspect, dict.fromkeys(holders, (Path(into),)), timeout_s=DISK_TIMEOUT_S
        )
        rows += [_row(host, into, answer) for host, answer in answers.items()]
    return rows


def _row(host: str, into: str, found: Destination | ClusterctlError) -> HostStatus:
    if isinstance(found, ClusterctlError):
        return HostStatus(host, into, None, "unknown", None, None, error=found.message)
    row = HostStatus(host, into, None, found.state, found.release, found.previous)
    if mark := found.journal.latest:
        row = replace(row, name=mark.name, run=mark.run, since=mark.at)
    return replace(row, releases=found.releases, drift=found.drift)


def _destinations(fleet: Fleet, hosts: Sequence[str], target: str | None) -> dict[str, list[str]]:
    """The folders that `target` means, each with its hosts."""
    if target and target.startswith("/"):
        return {str(Path(target)): list(hosts)}
    known = on_hosts(fleet, releases.destinations, dict.fromkeys(hosts, ()))
    found = defaultdict(list)
    for host, names in known.items():
        for into, name in names.items():
            if target in (None, name):
                found[into].append(host)
    if target and not found:
        choices = {word for names in known.values() for pair in names.items() for word in pair if word}
        raise InputError(
            f"nothing named '{target}' is rolled out on these hosts", hint=suggest(target, choices)
        )
    return dict(sorted(found.items()))


def undo(fleet: Fleet, hosts: Sequence[str], target: str | None, run_id: str) -> RunRecord:
    """Take the hosts of the last rollout back to what they had before it, and store that as a run."""
    started_at = time.time()
    intos = _one_each(_destinations(fleet, hosts, target))
    with Store() as store, ExitStack() as locks:
        args = {host: (into,) for host, into in intos.items()}
        names = on_hosts(fleet, releases.lock_name, args)
        for name in sorted(set(names.values())):
            holders = [host for host in names if names[host] == name]
            try:
                locks.enter_context(fleet.exclusive(holders, name=name, wait_s=LOCK_WAIT_S))
            except WorkError as error:
                raise WorkError(
                    f"a rollout is in progress: {error.message}", hint="wait, or stop it"
                ) from None
        found = on_hosts(fleet, releases.inspect, args)
        found = {host: found[host] for host in last_rollout(found)}
        _check_way_back(fleet, found)
        answers = fleet.call(releases.undo, {host: args[host] for host in found}, timeout_s=DISK_TIMEOUT_S)
        run = _record(run_id, started_at, found, answers)
        store.add(run)
    return run


def _one_each(destinations: Mapping[str, Sequence[str]]) -> dict[str, Path]:
    intos: dict[str, Path] = {}
    for into, hosts in destinations.items():
        for host in hosts:
            if intos.setdefault(host, Path(into)) != Path(into):
                raise InputError(
                    f"{host} has more than one destination", hint=f"name one of {', '.join(destinations)}"
                )
    return intos


def _check_way_back(fleet: Fleet, found: Mapping[str, Destination]) -> None:
    if not found:
        raise WorkError("there is no rollout to undo on these hosts", hint="see `clusterctl rollout status`")
    finished = {host: each for host, each in found.items() if not each.journal.pending}
    # A log that some job left in the earlier release does not bar the way back.
    older = {
        host: (Path(each.into), each.previous, False) for host, each in finished.items() if each.previous
    }
    obstacles = {host: ["it has no earlier release to go back to"] for host in finished if host not in older}
    for host, changes in on_hosts(fleet, releases.changes, older).items():
        obstacles[host] = [f"the earlier release is not whole: {change}" for change in changes[:1]]
    if any(obstacles.values()):
        raise WorkError(
            f"nothing was undone\n{list_reasons(obstacles)}",
            hint="roll the older version out again, or choose other hosts with --hosts",
        )


def _record(
    run_id: str,
    started_at: float,
    found: Mapping[str, Destination],
    answers: Mapping[str, str | ClusterctlError | None],
) -> RunRecord:
    deployments, lost = [], {}
    for host, answer in answers.items():
        before, mark = found[host], found[host].journal.latest
        assert mark is not None
        if isinstance(answer, ClusterctlError):
            lost[host] = [f"COULD NOT BE RESTORED: {answer.message}"]
            deployments.append(
                Deployment(mark.name, before.into, host, "unrestored", before.release, mark.release)
            )
        else:
            deployments.append(
                Deployment(mark.name, before.into, host, "rolled_back", release_of(answer), mark.release)
            )
    ended_at = time.time()
    step = StepRecord(
        "undo",
        "rollout",
        "failed" if lost else "ok",
        hosts=tuple(found),
        started_at=started_at,
        duration_s=ended_at - started_at,
        attempts=1,
        error=list_reasons(lost) or None,
        deployments=tuple(deployments),
    )
    return RunRecord(
        run_id,
        "rollout undo",
        "apply",
        "failed" if lost else "ok",
        started_at,
        ended_at,
        command=("clusterctl", *sys.argv[1:]),
        version=__version__,
        steps=(step,),
    )
