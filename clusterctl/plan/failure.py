"""Why a launch failed, in words."""

import signal

from clusterctl.model.hosts import fold
from clusterctl.model.launch import Launch, Outcome, RankExit
from clusterctl.model.units import format_duration

TAIL_LINES = 12


def explain(launch: Launch, outcome: Outcome) -> str | None:
    """The cause with its host, rank and last words, or None when all went well."""
    if outcome.ok:
        return None
    cause = outcome.cause
    if cause is None:
        if outcome.stopped == "timeout":
            late = fold(each.host for each in outcome.exits if not each.ok)
            return f"timed out after {format_duration(launch.timeout_s or 0)}" + (
                f" on {late}" if late else ""
            )
        return outcome.stopped or outcome.error or "a rank did not finish"
    lines = [f"rank {cause.rank} on {cause.host} {_ending(cause)}"]
    lines += [f"  | {line}" for line in cause.stderr_tail.splitlines()[-TAIL_LINES:]]
    others = [
        each.host for each in outcome.exits if not (each.ok or each.stopped) and each.rank != cause.rank
    ]
    if others:
        lines.append(f"{len(others)} more failed, on {fold(others)}")
    return "\n".join(lines)


def _ending(ended: RankExit) -> str:
    if ended.error or ended.code is None:
        return f"failed: {ended.error or 'it never started'}"
    if ended.code >= 0:
        return f"exited with status {ended.code}"
    names = {int(each): each.name for each in signal.Signals}
    return f"was killed by {names.get(-ended.code, f'signal {-ended.code}')}"
