"""Runs seen from outside their process: what runs now, waiting for one, and cancelling it."""

from clusterctl.model.records import RunRecord

INTERRUPTED = 130


def exit_status(run: RunRecord) -> int:
    return {"ok": 0, "interrupted": INTERRUPTED}.get(run.status, 1)
