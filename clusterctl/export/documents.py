"""The JSON documents of runs and of the history. A dataclass in one stands for an object of its fields."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from clusterctl.model.launch import Output
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.store import Baseline
from clusterctl.store.upkeep import Pruned, Repair

Document = dict[str, Any]


def fields(record: Any, *without: str) -> Document:
    names = (each.name for each in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if name not in without}


def run_json(run: RunRecord) -> Document:
    """`steps` has one entry a cell, as the plan does. A build or a gate holds its own in `steps`."""
    entries: list[Document] = [fields(step, "parent") | {"steps": []} for step in run.steps]
    top: list[Document] = []
    for step, entry in zip(run.steps, entries, strict=True):
        (top if step.parent is None else entries[step.parent]["steps"]).append(entry)
    return {"run": run.id, **fields(run, "id", "topologies", "playbook_text"), "steps": top}


def applied_json(run: RunRecord) -> Document:
    """As `apply` prints a run: `status` is ok or failed, and `state` tells the ways of failing apart."""
    return run_json(run) | {"status": "ok" if run.status == "ok" else "failed", "state": run.status}


def list_entry(run: RunRecord, baseline: bool) -> Document:
    results = [step.result for step in run.steps if step.result and step.status != "running"]
    peak = max((result.peak.busbw or 0 for result in results if result.peak), default=None)
    findings = ("suspects", "failed", "unexplained")
    return {
        "run": run.id,
        **{name: getattr(run, name) for name in ("name", "kind", "status", "started_at", "ended_at")},
        "hosts": [host.name for host in run.hosts],
        "verdicts": dict(sorted(Counter(result.verdict for result in results).items(), reverse=True)),
        "devices": sorted({result.device for result in results}),
        "peak_busbw": peak,
        "withheld": next((result.withheld for result in results if peak is None), None),
        "baseline": baseline,
        "findings": run.diagnosis and {name: len(getattr(run.diagnosis, name)) for name in findings},
    }


def line_json(step: StepRecord, line: Output) -> Document:
    source = {"host": line.host, "rank": line.rank, "stream": line.stream}
    return {"step": step.name, "matrix": step.matrix, **source, "at": line.at, "text": line_text(line)}


def line_text(line: Output) -> str:
    return line.data.decode(errors="replace").removesuffix("\n").removesuffix("\r")


def baselines_json(baselines: Sequence[Baseline], left_out: Sequence[str]) -> Document:
    entries = [
        {
            "name": each.name,
            "playbook": each.playbook,
            "step": each.step.name,
            "matrix": each.step.matrix,
            "run": each.run_id,
            "saved_at": each.saved_at,
            "result": each.step.result,
        }
        for each in baselines
    ]
    return {"baselines": entries, "left_out": left_out}


def pruned_json(outcome: Sequence[Pruned], dry_run: bool) -> Document:
    removed = [each for each in outcome if each.kept_because is None]
    return {
        "dry_run": dry_run,
        "removed": [each.run.id for each in removed],
        "kept": [{"run": each.run.id, "reason": each.kept_because} for each in outcome if each.kept_because],
        "freed_bytes": sum(each.size_bytes for each in removed),
    }


def repair_json(done: Repair) -> Document:
    return {
        "set_aside": done.set_aside and str(done.set_aside),
        "restored": done.runs,
        "baselines": done.baselines,
        "lost": [{"path": path, "reason": reason} for path, reason in done.lost.items()],
    }
