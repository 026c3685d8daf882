"""`rollout status` and `rollout undo`. They need no playbook, since each host keeps its own journal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clusterctl.deploy.hostwork import Asker
from clusterctl.deploy.rollout import journal, releases
from clusterctl.deploy.rollout.execution import SWITCH_TIMEOUT_S, lock_destinations
from clusterctl.deploy.rollout.journal import Destination, last_rollout, release_of
from clusterctl.fleet.files.transfer import DISK_TIMEOUT_S
from clusterctl.fleet.links import list_reasons
from clusterctl.fleet.names import left_out_lines
from clusterctl.model.errors import InputError, WorkError, suggest
from clusterctl.model.launch import Rank
from clusterctl.model.records import Deployment, RunRecord
from clusterctl.plan.verb import Cell, Done, Runner
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, open_run


@dataclass(frozen=True, slots=True)
class HostRelease:
    host: str
    into: str
    state: str  # live, drifted, unfinished, halted, none, or unknown when it could not be read
    name: str | None = None
    release: str | None = None
    version: str | None = None
    previous: str | None = None
    previous_version: str | None = None
    run: str | None = None
    since: float | None = None
    releases: tuple[str, ...] = ()
    drift: tuple[str, ...] = ()
    error: str | None = None


@dataclass(frozen=True, slots=True)
class FleetReleases:
    deployments: Sequence[HostRelease]
    left_out: Mapping[str, str]
    mixed: Sequence[str]  # the destinations whose hosts differ

    def passes(self, *, check: bool, same: bool) -> bool:
        states = {row.state for row in self.deployments} - {"none"}
        return not ("unknown" in states or (check and states != {"live"}) or (same and self.mixed))


def status(options: Options, target: str | None) -> FleetReleases:
    """Every live release is read in full, and compared with what was sent."""
    rows, mixed = [], []
    with open_run("rollout status", options) as run:
        for into, hosts in _destinations(
            Asker(run.fleet), [each.name for each in run.hosts()], target
        ).items():
            found = run.fleet.each(releases.inspect, hosts, Path(into), timeout_s=DISK_TIMEOUT_S)
            rows += [
                _row(host, found.values[host])
                if host in found.values
                else HostRelease(host, into, "unknown", error=found.errors[host].message)
                for host in hosts
            ]
            mixed += [into] if is_mixed([each for each in found.values.values() if each.release]) else []
        return FleetReleases(rows, run.inventory.drained | run.inventory.left_out, mixed)


def is_mixed(found: Sequence[Destination]) -> bool:
    """Each platform has its own release. Those of one rollout, or with one version name, count as one.

    A name can be used twice, though. Two releases that one host has held are not for different platforms.
    """
    live = {each.release for each in found}
    if any(
        len(live & {*each.releases, *(mark.release for mark in each.journal.history)}) > 1 for each in found
    ):
        return True
    versions = {each.versions.get(each.release or "", each.release) for each in found}
    marks = [(each.journal.latest, each.release) for each in found]
    rollouts = {mark.rollout if mark and mark.release == release else release for mark, release in marks}
    return min(len(live), len(versions), len(rollouts)) > 1


def _row(host: str, found: Destination) -> HostRelease:
    row = HostRelease(
        host,
        found.into,
        found.state,
        release=found.release,
        version=found.versions.get(found.release or ""),
        previous=found.previous,
        previous_version=found.versions.get(found.previous or ""),
        releases=found.releases,
        drift=found.drift,
    )
    mark = found.journal.latest
    return replace(row, name=mark.name, run=mark.run, since=mark.at) if mark else row


def _destinations(ask: Asker, hosts: Sequence[str], target: str | None) -> dict[str, list[str]]:
    """The folders that `target` means, each with its hosts."""
    if target and target.startswith("/"):
        return {str(Path(target)): list(hosts)}
    known = ask(releases.destinations, hosts)
    found = defaultdict(list)
    for host, names in known.items():
        for into, name in names.items():
            if target in (None, name):
                found[into].append(host)
    if target and not found:
        choices = {word for names in known.values() for pair in names.items() for word in pair if word}
        hint = suggest(target, choices) if choices else None
        raise InputError(f"nothing named '{target}' is rolled out on these hosts", hint=hint)
    return dict(sorted(found.items()))


def undo(options: Options, target: str | None, listener: Listener) -> RunRecord:
    """Take the hosts of the last rollout back to what they had before it, and store that as a run."""
    with open_run("rollout undo", options, listener) as run, ExitStack() as locks:
        ask, intos = Asker(run.fleet, run.cancel), dict[str, Path]()
        destinations = _destinations(ask, [each.name for each in run.hosts()], target)
        for line in left_out_lines(run.inventory.drained | run.inventory.left_out):
            run.warn(line)
        for into, hosts in destinations.items():
            if twice := intos.keys() & hosts:
                hint = f"name one of {', '.join(destinations)}"
                raise InputError(f"{min(twice)} has more than one destination", hint=hint)
            intos |= dict.fromkeys(hosts, Path(into))
        locks.enter_context(lock_destinations(ask, intos, listener.say))
        found = ask(releases.inspect, {host: (into,) for host, into in intos.items()}, False)
        found = {host: found[host] for host in last_rollout(found)}
        _check_way_back(ask, found)
        step = run.execute(Cell("undo", "rollout", {}, (), tuple(found), _Undo(found)))
        return run.finish("ok" if step.status == "ok" else "failed")


def _check_way_back(ask: Asker, found: Mapping[str, Destination]) -> None:
    if not found:
        raise WorkError("there is no rollout to undo on these hosts", hint="see `clusterctl rollout status`")
    finished = {host: each for host, each in found.items() if not each.journal.pending}
    older = {host: (Path(each.into), each.previous) for host, each in finished.items() if each.previous}
    obstacles = {host: ["it has no earlier release to go back to"] for host in finished if host not in older}
    # Added files do not count: a job may have left its log in the earlier release.
    for host, changes in ask(releases.changes, older, False).items():
        obstacles[host] = [f"the earlier release is damaged: {change}" for change in changes[:1]]
    if any(obstacles.values()):
        raise WorkError(
            f"nothing was undone\n{list_reasons(obstacles)}",
            hint="roll the older version out again, or choose other hosts with --hosts",
        )


@dataclass(frozen=True, slots=True)
class _Undo:
    found: Mapping[str, Destination]
    ranks: Sequence[Rank] = ()

    def describe(self) -> Mapping[str, Any]:
        return {}

    def execute(self, runner: Runner) -> Done:
        args = {host: (Path(each.into),) for host, each in self.found.items()}
        with runner.must_finish("wait: the undo is nearly done, and will say which release each host has"):
            undone = runner.fleet.each(journal.undo, args, timeout_s=SWITCH_TIMEOUT_S)
        rows = []
        for host, before in self.found.items():
            mark = before.journal.latest
            assert mark is not None
            release = release_of(undone.values.get(host, before.link))
            version = before.versions.get(release or "")
            row = Deployment(mark.name, before.into, host, "rolled_back", release, mark.release, 0, version)
            rows.append(replace(row, state="unrestored") if host in undone.errors else row)
        lost = {host: [f"COULD NOT BE RESTORED: {each.message}"] for host, each in undone.errors.items()}
        return Done("failed" if lost else "ok", list_reasons(lost) or None, deployments=tuple(rows))
