"""Ask a running job's hosts for evidence, and judge it."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from clusterctl.bench.logs import causes
from clusterctl.explain import collect, ras, stacks, verdict, words
from clusterctl.explain.tails import Tails
from clusterctl.model.explanation import Explanation, RankStatus
from clusterctl.model.hosts import fold
from clusterctl.model.records import RankRecord
from clusterctl.model.units import format_duration

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet

ANSWER_S = 45.0
_QUIET_S = 1.0  # output newer than this is progress, whatever the job's habit
_HEALTH_S = 10
_STILL_RUNNING = "The job was still making progress when its time ran out."


@dataclass(frozen=True, slots=True)
class RunningJob:
    fleet: Fleet | None  # None: the job runs on this host, without a cluster
    run_id: str
    ranks: Sequence[RankRecord]
    started_at: float
    tails: Tails

    @property
    def hosts(self) -> dict[str, tuple[bool]]:
        """Each with whether to ask RAS there. One answers for the whole job, and a second is in reserve."""
        names = list(dict.fromkeys(rank.host for rank in self.ranks))
        return {name: (name in (names[0], names[-1]),) for name in names}


def inspect(
    job: RunningJob, limit: Literal["stall", "timeout"] | None = None, folder: Path | None = None
) -> Explanation:
    """`limit` is the one that the job has reached, if any. The evidence is saved in `folder`."""
    found, errors = _collect(job)
    job.tails.catch_up()
    inquiry = _inquiry(job, found, errors, folder)
    hung = verdict.hang(inquiry)
    halted = any(each.state == "stopped" for each in inquiry.processes.values())
    silent_s = time.time() - (job.tails.at or job.started_at)
    progress = None if halted else _progress(job, inquiry, found, silent_s, trust_limit=limit == "stall")
    if progress:
        result = Explanation(
            "running", causes=(_STILL_RUNNING if limit else f"The job is running: {progress}.",)
        )
    else:
        quiet = f"The job has printed nothing for {format_duration(round(silent_s))}."
        unknown = "No rank was seen to wait in a collective, so the evidence names no rank."
        result = hung or Explanation("hung" if limit == "stall" else "unknown", causes=(unknown,))
        known = causes.sentences(causes.applicable(job.tails.scan(ranked=len(job.ranks) > 1).signs), "cause")
        said = (*result.causes, *known, *[quiet] * (silent_s >= _QUIET_S and not limit))
        result = replace(result, causes=said)
    result = verdict.worded(result, inquiry)
    suspects = result.hosts or (tuple(found) if words.NETWORK in result.causes else ())
    said = (*result.causes, *health_lines(job.fleet, suspects, job.ranks, result))
    return replace(result, causes=said, ranks=tuple(_statuses(job, inquiry)))


def _collect(job: RunningJob) -> tuple[Mapping[str, collect.HostEvidence], Mapping[str, str]]:
    if job.fleet is None:
        return {job.ranks[0].host: collect.inspect(True, job.run_id)}, {}
    left_out = job.fleet.attach(job.hosts, skip_unreachable=True).left_out
    there = {name: ask for name, ask in job.hosts.items() if name not in left_out}
    answers = job.fleet.each(collect.inspect, there, job.run_id, timeout_s=ANSWER_S)
    return answers.values, {**left_out, **{host: error.message for host, error in answers.errors.items()}}


def _inquiry(
    job: RunningJob, found: Mapping[str, collect.HostEvidence], errors: Mapping[str, str], folder: Path | None
) -> verdict.Inquiry:
    inquiry = verdict.Inquiry(hosts={each.rank: each.host for each in job.ranks})
    seen = {each.rank: host for host, evidence in found.items() for each in evidence.processes}
    if any(
        inquiry.hosts.get(rank) != host for rank, host in seen.items()
    ):  # a launcher of the user's numbers them
        inquiry.hosts = seen
    inquiry.gone = [rank for rank, host in inquiry.hosts.items() if rank not in seen and host in found]
    reasons = {f"everything: {why}": [host] for host, why in errors.items()}
    for host, evidence in found.items():
        inquiry.processes |= {each.rank: each for each in evidence.processes}
        add_dumps(inquiry, evidence.dumps, folder)
        for why in dict.fromkeys(evidence.missing):
            reasons.setdefault(why, []).append(host)
    reports = sorted((each.ras for each in found.values()), key=len)
    for number, text in enumerate(reports[-1] if reports else (), 1):
        inquiry.add_reports(text, "RAS")
        _save(inquiry, folder, f"ras-{number}.txt", text.encode())
    inquiry.missing += [f"{why} (on {fold(hosts)})" for why, hosts in reasons.items()]
    return inquiry


def add_dumps(inquiry: verdict.Inquiry, dumps: Mapping[int, bytes], folder: Path | None) -> None:
    for rank, packed in dumps.items():
        data = zlib.decompress(packed)
        inquiry.add_dump(rank, data, f"the dump of rank {rank}")
        _save(inquiry, folder, f"rank_{rank}", data)


def _save(inquiry: verdict.Inquiry, folder: Path | None, name: str, data: bytes) -> None:
    try:
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError as error:
        inquiry.missing.append(f"a copy of the evidence in {folder}: {error.strerror}")


def _progress(
    job: RunningJob,
    inquiry: verdict.Inquiry,
    found: Mapping[str, collect.HostEvidence],
    silent_s: float,
    *,
    trust_limit: bool,
) -> str | None:
    """What shows that the job moves. After a whole `stall` without progress, only output and counts do."""
    counted = [ras.moved(inquiry.reports), *(each.gloo_moved for each in found.values())]
    if any(counted):
        return "its collective counts move"
    if job.tails.at and silent_s < _QUIET_S:
        return "it is printing"
    if trust_limit:
        return None
    if job.tails.at and silent_s < 2 * (usual_s := job.tails.usual_pause_s()):
        return (
            f"it prints about every {format_duration(usual_s)}, and last did {format_duration(silent_s)} ago"
        )
    if working := [rank for rank, each in inquiry.processes.items() if each.working]:
        return f"the stack of {words.ranks(working)} keeps changing"
    uncounted = all(each is None for each in counted)
    if uncounted and any(each.woke and stacks.waits_in(each.frames) for each in inquiry.processes.values()):
        return "its ranks leave their collectives and enter them again"
    return None


def _statuses(job: RunningJob, inquiry: verdict.Inquiry) -> Iterator[RankStatus]:
    ours = {each.rank: each.host for each in job.ranks}
    for rank, host in sorted(inquiry.hosts.items()):
        process = inquiry.processes.get(rank)
        pid = process.pid if process else None
        state = process.state if process else "ended" if rank in inquiry.gone else "unknown"
        if ours == inquiry.hosts:
            silent_s = job.tails.silent_s(host, rank, job.started_at)
            yield RankStatus(rank, host, pid, state, silent_s, job.tails.last_line(host, rank))
        else:  # the workers of the user's launcher share one stream
            yield RankStatus(rank, host, pid, state)


def health_lines(
    fleet: Fleet | None, hosts: Sequence[str], ranks: Sequence[RankRecord], found: Explanation
) -> list[str]:
    """What `health` finds on these hosts, with the findings on a culprit's own GPU first."""
    if not hosts:
        return []
    from clusterctl.checks import health, policy

    rules = policy.site_policy(deadline_s=_HEALTH_S)
    checked = health.check_hosts(fleet, hosts, rules) if fleet else health.check_here(rules)
    guilty = {each.rank for each in found.culprits}
    lines, clean = [], []
    for host, result in zip(hosts, checked, strict=True):
        gpus = {
            each.gpu: each.rank for each in ranks if each.host == host and each.rank in guilty and each.gpu
        }
        for finding in sorted(result.findings, key=lambda each: each.device not in gpus)[:3]:
            whose = f", the GPU of rank {gpus[finding.device]}" if finding.device in gpus else ""
            device = f" ({finding.device}{whose})" if finding.device else ""
            lines.append(f"Health of {host}{device}: {finding.message} [{finding.check}: {finding.action}]")
        if result.status == "unknown":
            lines.append(f"Health of {host}: {health.reason(result)}")
        elif not result.findings:
            clean.append(host)
    return lines[:12] + [f"`health` finds no fault on {fold(clean)}."] * bool(clean)
