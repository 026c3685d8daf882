"""What becomes of a diagnosis: its record, its hostfile and its JSON."""

import os
import sys
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from clusterctl import __version__
from clusterctl.model.records import Diagnosis, RunRecord
from clusterctl.model.secrets import Secrets
from clusterctl.store import Store, new_run_id


def store_diagnosis(name: str, found: Diagnosis, started_at: float) -> RunRecord:
    """For one that ran nothing. In the metrics, a later run of the same name replaces it."""
    run = RunRecord(
        new_run_id(),
        name,
        "diagnose",
        "failed" if found.faulty else "ok",
        started_at,
        time.time(),
        command=("clusterctl", *sys.argv[1:]),
        version=__version__,
        diagnosis=found,
    )
    run = Secrets(os.environ).scrub(run)
    with Store() as store:
        store.add(run)
    return run


def write_hostfile(run: RunRecord, chosen: Path | None) -> Path:
    """Half a diagnosis must not replace a list that jobs rely on."""
    assert run.diagnosis
    text = "".join(f"{host}\n" for host in run.diagnosis.healthy)
    with Store() as store:
        return store.write_output(
            run.id, None if run.status == "interrupted" else chosen, "healthy.txt", text
        )


def document(run: RunRecord, hostfile: Path) -> dict[str, Any]:
    found = {each.name: getattr(run.diagnosis, each.name) for each in fields(Diagnosis)}
    return {"run": run.id, "status": run.status, "hostfile": str(hostfile), **found}
