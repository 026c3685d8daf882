"""How a launch ended on each host, and why it failed, in words."""

import signal
from collections.abc import Sequence

from clusterctl.model.hosts import fold
from clusterctl.model.launch import Launch, Outcome, RankExit
from clusterctl.model.records import HostOutcome
from clusterctl.model.units import format_duration, plural

TAIL_LINES = 12
MAX_REASONS = 20  # in a message; the record has every host's
MAX_REASON_CHARS = 300
STALLED = "the job made no progress"
_SIGNALS = {int(each): each.name for each in signal.Signals}


def explain(launch: Launch, outcome: Outcome) -> str | None:
    """The cause with its last words, every other host that failed, and those that passed. None: all did."""
    if outcome.ok:
        return None
    hosts, cause = host_outcomes(launch, outcome), _cause(launch, outcome)
    if cause is None:
        if outcome.stopped != "timeout":
            return _why_stopped(launch, outcome)
        late = fold(each.host for each in outcome.exits if not each.ok)
        passed = [] if launch.launcher else _passed(hosts)
        return "\n".join([_why_stopped(launch, outcome) + (f" on {late}" if late else ""), *passed])
    tail = [f"  | {line}" for line in cause.stderr_tail.splitlines()[-TAIL_LINES:]]
    if not launch.launcher:
        first, *rest = summary(sorted(hosts, key=lambda each: each.host != cause.host)).split("\n")
        return "\n".join([first, *(tail if len(tail) > 1 else ()), *rest])
    later = [each for each in outcome.exits if not (each.ok or each.stopped) and each.rank != cause.rank]
    others = _folded([(each.host, _reason(each)) for each in later], prefix="then ")
    return "\n".join([f"rank {cause.rank} on {cause.host} {ending(cause)}", *tail, *others, *_passed(hosts)])


def host_outcomes(launch: Launch, outcome: Outcome) -> tuple[HostOutcome, ...]:
    """In a job of ranks only the first failure counts against its host: the later ones follow from it."""
    worst: dict[str, RankExit] = {}
    for each in sorted(outcome.exits, key=lambda each: (each != outcome.cause, each.ok, each.stopped)):
        worst.setdefault(each.host, each)
    return tuple(_host_outcome(worst[host], launch, outcome) for host in launch.hosts)


def summary(hosts: Sequence[HostOutcome]) -> str:
    """A line for each reason with the hosts that failed for it, then those that passed."""
    failed = [(each.host, each.error or "failed") for each in hosts if each.status == "failed"]
    return "\n".join([*_folded(failed), *_passed(hosts)])


def _cause(launch: Launch, outcome: Outcome) -> RankExit | None:
    """Once a job has hung, a rank that fails is only one that gave up waiting."""
    return None if launch.launcher and outcome.stopped in ("timeout", "stall") else outcome.cause


def _host_outcome(ended: RankExit, launch: Launch, outcome: Outcome) -> HostOutcome:
    cause = _cause(launch, outcome)
    if ended.ok:
        return HostOutcome(ended.host, "ok")
    if not launch.launcher and not ended.stopped:
        return HostOutcome(ended.host, "failed", _reason(ended))
    if launch.launcher and cause:
        if ended.host == cause.host or (ended.code is None and not ended.stopped):
            return HostOutcome(ended.host, "failed", f"rank {ended.rank}: {_reason(ended)}")
        return HostOutcome(ended.host, "stopped", f"rank {cause.rank} on {cause.host} failed first")
    late = not launch.launcher and outcome.stopped in ("timeout", "stall")
    return HostOutcome(ended.host, "failed" if late else "stopped", _why_stopped(launch, outcome))


def _why_stopped(launch: Launch, outcome: Outcome) -> str:
    if outcome.stopped == "timeout":
        return f"timed out after {format_duration(launch.timeout_s or 0)}"
    if outcome.stopped == "stall":
        return STALLED
    return outcome.error or outcome.stopped or "a rank did not finish"


def _folded(reasons: Sequence[tuple[str, str]], prefix: str = "") -> list[str]:
    alike: dict[str, list[str]] = {}
    for host, reason in reasons:
        alike.setdefault(reason, []).append(host)
    lines = [f"{prefix}{fold(hosts)}: {reason}" for reason, hosts in list(alike.items())[:MAX_REASONS]]
    if rest := [host for hosts in list(alike.values())[MAX_REASONS:] for host in hosts]:
        lines.append(f"{prefix}{fold(rest)}: {plural(len(alike) - MAX_REASONS, 'other reason')}; see --json")
    return lines


def _passed(hosts: Sequence[HostOutcome]) -> list[str]:
    passed = fold(each.host for each in hosts if each.status == "ok")
    return [f"Passed: {passed}."] if passed else []


def _reason(ended: RankExit) -> str:
    if ended.error or ended.code is None:
        return " ".join((ended.error or "it never started").split())
    how = f"exit code {ended.code}" if ended.code >= 0 else f"killed by {_signal_name(-ended.code)}"
    last = ended.stderr_tail.strip().rpartition("\n")[2].strip()[:MAX_REASON_CHARS]
    return f"{how}: {last}" if last else how


def ending(ended: RankExit) -> str:
    if ended.error or ended.code is None:
        return f"failed: {ended.error or 'it never started'}"
    if ended.code >= 0:
        return f"exited with status {ended.code}"
    return f"was killed by {_signal_name(-ended.code)}"


def _signal_name(number: int) -> str:
    return _SIGNALS.get(number, f"signal {number}")
