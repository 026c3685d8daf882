"""Why a job failed, from how its ranks ended and the last of their output."""

from dataclasses import replace
from pathlib import Path

from clusterctl.explain import collect, live, verdict
from clusterctl.explain.logs import Scan
from clusterctl.explain.tails import Tails
from clusterctl.model.explanation import Culprit, Explanation, JobState, RankStatus
from clusterctl.model.launch import Launch, Outcome, RankExit
from clusterctl.plan.failure import ending


def after_failure(
    job: live.RunningJob, launch: Launch, outcome: Outcome, folder: Path | None
) -> Explanation | None:
    """Its causes hold only what the step's own message does not say. None: there is nothing to add."""
    assert outcome.cause
    ranked = launch.launcher is not None
    failed = [outcome.cause, *(each for each in outcome.exits if not (each.ok or each.stopped))]
    speakers = [(each.host, each.rank) for each in failed]
    scan = job.tails.scan(speakers if ranked else speakers[:1], ranked=ranked)
    inquiry = verdict.Inquiry(hosts={each.rank: each.host for each in launch.ranks if ranked}, scan=scan)
    scan.size = max(scan.size, len(inquiry.hosts))
    dumped = any("ProcessGroupNCCL" in line for who in job.tails.speakers() for line in job.tails.lines(*who))
    if dumped and job.fleet:
        answers = job.fleet.each(
            collect.left_dumps, {host: (host,) for host in launch.hosts}, job.run_id, timeout_s=30
        )
        for dumps in answers.values.values():
            live.add_dumps(inquiry, dumps, folder)
    own = _first_to_fail(failed, scan) if ranked else None
    if own is outcome.cause:
        found = _plain_failure(own, scan)
    elif own:
        found = verdict.worded(Explanation("failed", _plain_failure(own, scan).culprits), inquiry)
    elif ranked or scan.hang() or ((first := scan.first_failure()) and first.rank is not None):
        found = verdict.from_files(inquiry)
    else:
        found = Explanation("failed")
    causes = tuple(dict.fromkeys((*found.causes, *scan.advice())))
    if not (ranked or causes):
        return None
    if found.state == "hung" or any("clusterctl health" in each for each in causes):
        causes += tuple(live.health_lines(job.fleet, found.hosts, job.ranks, found))
    statuses = (_status(each, job.tails) for each in outcome.exits if ranked)
    state: JobState = "hung" if found.state == "hung" else "failed"
    return replace(found, state=state, causes=causes, ranks=tuple(statuses))


def _first_to_fail(failed: list[RankExit], scan: Scan) -> RankExit | None:
    """The earliest to end, among those whose error was not an echo."""
    echoing = scan.bystanders
    return next(
        (each for each in failed if each.rank not in echoing or scan.failure_of(each.host, each.rank)), None
    )


def _plain_failure(ended: RankExit, scan: Scan) -> Explanation:
    own = scan.failure_of(ended.host, ended.rank) or scan.failure_of(ended.host, ended.rank, "warning")
    culprit = Culprit(ended.rank, ended.host, ending(ended) + (f" ({own.quote})" if own else ""))
    # NCCL warns on stdout, which the step's message does not show.
    warned = own and "CCL WARN" in own.quote and not scan.advice()
    return Explanation(
        "failed",
        (culprit,),
        (f"The first error of rank {ended.rank}: {own.quote}",) if own and warned else (),
    )


def _status(ended: RankExit, tails: Tails) -> RankStatus:
    state = "stopped by clusterctl" if ended.stopped else ending(ended)
    return RankStatus(ended.rank, ended.host, state=state, last_line=tails.last_line(ended.host, ended.rank))
