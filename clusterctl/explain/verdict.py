"""One verdict from all the evidence, whether it came from a live job or from files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from clusterctl.explain import ras, recorder, stacks, waits, words
from clusterctl.explain.collect import RankProcess
from clusterctl.explain.logs import Scan
from clusterctl.model.explanation import Culprit, Explanation
from clusterctl.model.units import plural

_SENTENCES = 8  # about culprits; the rest are counted


@dataclass
class Inquiry:
    """All that is known of one job."""

    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    processes: dict[int, RankProcess] = field(default_factory=dict)
    gone: list[int] = field(default_factory=list)  # ranks without a process, on hosts that answered
    reports: list[ras.Report] = field(default_factory=list)
    dumps: dict[int, recorder.Dump] = field(default_factory=dict)
    damaged: set[int] = field(default_factory=set)
    scan: Scan = field(default_factory=Scan)
    missing: list[str] = field(default_factory=list)

    def add_dump(self, rank: int, data: bytes, name: str) -> None:
        try:
            self.dumps[rank] = recorder.read(data)
        except ValueError as error:
            self.damaged.add(rank)
            self.missing.append(f"{name}: {error}")

    def add_reports(self, text: str, name: str) -> None:
        try:
            self.reports += ras.read(text)
        except ValueError as error:
            self.missing.append(f"{name}: {error}")

    @property
    def frames(self) -> dict[int, tuple[str, ...]]:
        return {rank: each.frames for rank, each in self.processes.items() if each.frames}

    def rank_of(self, peer: ras.Peer) -> int | None:
        """RAS knows a host by an address that we may not, so a process id tells only where it is unique."""
        same = [rank for rank, each in self.processes.items() if each.pid == peer.pid]
        return same[0] if len(same) == 1 else self.reports[-1].rank_of(peer)


def hang(inquiry: Inquiry) -> Explanation | None:
    """The best source that names a rank, or else the best one that says anything. None: nobody waits."""
    frames = {rank: each for rank, each in inquiry.frames.items() if not inquiry.processes[rank].unclear}
    unseen = sorted(inquiry.hosts.keys() - frames.keys() - set(inquiry.gone))
    by_recorder = waits.judge(inquiry.dumps, inquiry.damaged)
    by_ras = ras.judge(inquiry.reports[-1], inquiry.rank_of) if inquiry.reports else None
    by_stacks = stacks.judge(frames, inquiry.gone, unseen)
    # Whole dumps know the groups, so a rank that they clear is not blamed by a source that does not.
    whole = by_recorder and waits.everyone(inquiry.dumps) | inquiry.hosts.keys() == inquiry.dumps.keys()
    found = [by_recorder] if whole else [by_recorder, by_ras, inquiry.scan.hang(), by_stacks]
    best = min(filter(None, found), key=lambda each: not each.culprits, default=None)
    stopped = [
        Culprit(rank, None, "is stopped, as by SIGSTOP or a debugger")
        for rank, each in inquiry.processes.items()
        if each.state == "stopped"
    ]
    if not stopped:
        return best
    calls = {rank: call for rank, each in frames.items() if (call := stacks.waits_in(each))}
    calls |= {rank: dump.pending[0].name for rank, dump in inquiry.dumps.items() if dump.pending}
    halted = {each.rank for each in stopped}
    waiting = words.sides({rank: call for rank, call in calls.items() if rank not in halted})[:1]
    others = (
        [each for each in best.culprits if each.rank not in halted] if best and best is by_recorder else []
    )
    return Explanation(
        "hung",
        (*stopped, *others),
        tuple(words.sentence(f"{words.wait(many)} in {call}") for call, many in waiting),
    )


def crash(inquiry: Inquiry) -> Explanation | None:
    """The first failure in the job's output."""
    first = inquiry.scan.first_failure()
    if first is None:
        return None
    if not inquiry.scan.shows_failure:
        return Explanation(
            "unknown", causes=(f"Nothing shows that the job failed. The first error is: {first.quote}",)
        )
    if first.rank is None and first.host is None:
        return Explanation("failed", causes=(f"The first failure, on an unknown rank: {first.quote}",))
    return Explanation("failed", (Culprit(first.rank, first.host, f"failed first ({first.quote})"),))


def from_files(inquiry: Inquiry) -> Explanation:
    failed, hung = crash(inquiry), hang(inquiry)
    silent = any(each.incomplete for each in inquiry.reports[-1:])
    first = inquiry.scan.first_failure()
    if failed and failed.state == "unknown" and inquiry.reports:
        failed = None
    if failed and (not hung or (first and first.kind in ("own", "killed"))):
        named = {each.rank for each in failed.culprits}
        more = [each for each in hung.culprits if each.rank not in named] if hung and inquiry.dumps else []
        found = replace(failed, culprits=(*failed.culprits, *more))
    elif ras.moved(inquiry.reports) and not silent:
        found = Explanation(
            "running", causes=("The job is running: its collective counts moved between the reports.",)
        )
    elif hung:
        once = len(inquiry.reports) == 1 and not (silent or inquiry.dumps or inquiry.scan.bystanders)
        doubt = "Ranks can differ for a moment in a busy job. It hangs only if RAS gives the same again."
        found = replace(hung, causes=(*hung.causes, *[doubt] * once))
    elif fatal := _endings(inquiry.scan):
        found = Explanation("failed", causes=fatal)
    elif inquiry.reports and ras.moved(inquiry.reports) is None:
        found = Explanation(
            "running", causes=("RAS shows no fault: every rank answers, and none is behind.",)
        )
    elif inquiry.reports:
        still = "No rank is behind, and no collective was launched between the reports."
        found = Explanation(
            "unknown", causes=(still, "The ranks may all wait in one call, or all do other work.")
        )
    else:
        found = Explanation("unknown", causes=("The evidence shows no failure, and no rank that waits.",))
    advice = inquiry.scan.advice() if found.state in ("failed", "hung") else []
    return worded(replace(found, causes=(*found.causes, *advice)), inquiry)


def _endings(scan: Scan) -> tuple[str, ...]:
    """When every error in the output is an echo, or the scheduler's."""
    ended = [f"{sign.advice} ({seen.quote})" for sign, seen in scan.signs.items() if sign.kind == "fatal"]
    if ended or not scan.bystanders:
        return tuple(ended[:1])
    return (
        "Every error here follows from another rank's failure, or the network's. This output names neither.",
    )


def worded(found: Explanation, inquiry: Inquiry) -> Explanation:
    """Give each culprit its host and its place in the program, and a sentence among the causes."""
    culprits = []
    for each in found.culprits:
        process = inquiry.processes.get(each.rank) if each.rank is not None else None
        evidence = each.evidence
        if process and (place := stacks.where(process.frames)):
            doing = "" if process.state == "stopped" else f"{process.state.partition(';')[0]} "
            evidence += f". It is {doing}in {place}"
        if process and ";" in process.state:
            evidence += f", and {process.state.partition('; ')[2]}"
        host = inquiry.hosts.get(each.rank, each.host) if each.rank is not None else each.host
        culprits.append(Culprit(each.rank, host, evidence))
    said = [words.sentence(f"{name(each)} {each.evidence}") for each in culprits[:_SENTENCES]]
    if more := len(culprits[_SENTENCES:]):
        said.append(f"See --json for {plural(more, 'more rank')}.")
    absent = waits.everyone(inquiry.dumps) - inquiry.dumps.keys() - inquiry.damaged
    no_dump = [f"flight recorder: no dump of {words.ranks(absent)}"] if absent else []
    return replace(
        found,
        culprits=tuple(culprits),
        causes=(*said, *found.causes),
        stacks=stacks.fold(inquiry.frames),
        sources=tuple(_sources(inquiry)),
        missing=(*dict.fromkeys(inquiry.missing), *no_dump),
    )


def name(culprit: Culprit) -> str:
    if culprit.rank is None:
        return f"A process on {culprit.host}" if culprit.host else "A process"
    return f"rank {culprit.rank}" + (f" on {culprit.host}" if culprit.host else "")


def _sources(inquiry: Inquiry) -> Iterator[str]:
    counts: Mapping[str, int] = {
        "process state": len(inquiry.processes),
        "stack": len(inquiry.frames),
        "RAS report": len(inquiry.reports),
        "flight recorder dump": len(inquiry.dumps),
    }
    return (plural(count, noun) for noun, count in counts.items() if count)
