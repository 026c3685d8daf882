"""`explain RUN`: a live run is asked, and a stored one is read."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from clusterctl.explain import live, verdict, words
from clusterctl.explain.tails import Tails
from clusterctl.export.names import step_label
from clusterctl.fleet.fleet import open_fleet
from clusterctl.model.errors import InputError
from clusterctl.model.explanation import Explanation, JobState, RankStatus
from clusterctl.model.hosts import short_name
from clusterctl.model.paths import short_hostname
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.store import Store, new_run_id

_WORST_FIRST = ("hung", "failed", "unknown", "running", "ok")


def explain_run(store: Store, ref: str) -> Explanation:
    run, steps = store.get_steps(ref)
    if run.status == "running":
        return _live(
            store, run, {at: step for at, step in steps.items() if step.status == "running" and step.ranks}
        )
    if run.status == "ok":
        return Explanation("ok", causes=("The run ended well.",))
    failed = [at for at, step in steps.items() if step.status == "failed"]
    if not failed:
        state: JobState = "failed" if run.status == "failed" else "unknown"
        return Explanation(state, causes=(run.error or f"The run is {run.status}, and no step failed.",))
    # A build or a gate fails because a step inside it did.
    at = next((each for each in failed if steps[each].parent == failed[0]), failed[0])
    return _stored(store, run, at, steps[at])


def _live(store: Store, run: RunRecord, steps: dict[int, StepRecord]) -> Explanation:
    if not steps:
        return Explanation(
            "running", causes=("The run has started no job now: it is between steps, or waits for hosts.",)
        )
    host = next(iter(steps.values())).ranks[0].host
    if run.address is None and short_name(host) != short_name(short_hostname()):
        raise InputError(f"run {run.id} uses no cluster, and runs on {host}", hint="run explain on that host")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(32) as pool:
        fleet = None
        if run.address:
            fleet = stack.enter_context(open_fleet(run.address, run_id=new_run_id(), purpose="explain"))

        def inspect(at: int) -> Explanation:
            tails = Tails(log=store.read_log(run.id, at))
            job = live.RunningJob(
                fleet, run.id, steps[at].ranks, steps[at].started_at or run.started_at, tails
            )
            return replace(live.inspect(job), step=step_label(steps[at]))

        return min(pool.map(inspect, steps), key=lambda each: _WORST_FIRST.index(each.state))


def _stored(store: Store, run: RunRecord, at: int, step: StepRecord) -> Explanation:
    found = step.explanation or _from_log(Tails(log=store.read_log(run.id, at)), step)
    said = [words.sentence(f"{verdict.name(each)} {each.evidence}") for each in found.culprits[:1]]
    headline = (step.error or "").partition("\n")[0]
    told = step.result.reasons if step.result and step.result.verdict == "invalid" else ()
    if found.culprits and found.state == "failed":
        headline = ""
    causes = tuple(dict.fromkeys(filter(None, (*said, *found.causes, headline, *told))))
    state: JobState = (
        "hung" if found.state == "hung" else "unknown" if step.error_kind == "interrupted" else "failed"
    )
    folder = store.log_path(run.id, at).parent / f"evidence-{at}"
    sources = (*found.sources, *[f"saved in {folder}"] * folder.is_dir())
    return replace(found, state=state, causes=causes, sources=sources, step=step_label(step))


def _from_log(tails: Tails, step: StepRecord) -> Explanation:
    """For a step that kept no explanation, such as an older run's."""
    tails.catch_up()
    ranked = len({each.host for each in step.ranks}) < len(step.ranks) or any(
        "RANK" in each.env for each in step.ranks
    )
    killed_first = sorted(step.ranks, key=lambda each: each.exit_code in (0, -15, None))
    scan = tails.scan([(each.host, each.rank) for each in killed_first], ranked=ranked)
    found = verdict.from_files(
        verdict.Inquiry(hosts={r.rank: r.host for r in step.ranks if ranked}, scan=scan)
    )
    ranks = tuple(
        RankStatus(each.rank, each.host, last_line=tails.last_line(each.host, each.rank))
        for each in step.ranks
        if ranked
    )
    return replace(
        found if found.state in ("hung", "failed") else Explanation("failed", causes=tuple(scan.advice())),
        ranks=ranks,
    )
