"""Metrics of runs, steps, benchmark results, builds and rollouts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import get_args, get_type_hints

from clusterctl.export.metrics.families import BYTES_PER_GB, Sheet
from clusterctl.export.metrics.labels import (
    MAX_OUTPUTS,
    LabelledCell,
    exported_sizes,
    matrix_label,
    row_labels,
)
from clusterctl.model.records import Deployment, RunRecord
from clusterctl.model.result import ONE_RANK, Result, Verdict
from clusterctl.store import Baseline, Latest

_ROLLOUT_STATES = get_args(get_type_hints(Deployment)["state"])


def add_runs(sheet: Sheet, runs: Iterable[RunRecord]) -> None:
    for run in runs:
        labels = {"playbook": run.name, "kind": run.kind}
        sheet.choose("run_status", labels, run.status, ("ok", "failed", "interrupted", "lost"))
        sheet.set("run_timestamp_seconds", labels, run.ended_at)
        sheet.set("run_duration_seconds", labels, run.ended_at and run.ended_at - run.started_at)


def add_steps(sheet: Sheet, cells: Iterable[LabelledCell]) -> None:
    omitted = 0
    for cell in cells:
        step = cell.step
        labels = {**cell.labels, "verb": step.verb}
        sheet.choose("step_status", labels, step.status, ("ok", "unchanged", "failed"))
        sheet.set("step_duration_seconds", labels, step.duration_s)
        sheet.set("step_timestamp_seconds", labels, cell.at)
        counts = Counter((check.metric, check.passed) for check in step.checks)
        for metric, _ in counts:
            for outcome, passed in (("met", True), ("missed", False)):
                judged = {**labels, "metric": metric, "outcome": outcome}
                sheet.set("step_expectations", judged, counts[metric, passed])
        for each in step.outcomes:
            on_host = {**labels, "host": each.host}
            sheet.set("step_host_failed", on_host, each.status == "failed" or None)
            names = sorted(each.figures) if step.result is None or each.runs else []
            omitted += len(names[MAX_OUTPUTS:])
            for name in names[:MAX_OUTPUTS]:
                sheet.set("step_output", {**on_host, "output": name}, each.figures[name])
                sheet.set("step_output_minimum", {**on_host, "output": name}, each.minimum.get(name))
        for build in step.builds:
            built = {"playbook": cell.playbook, "artifact": build.name, "platform": build.platform}
            sheet.set("build_duration_seconds", built, build.duration_s)
            sheet.set("build_cache_hit", built, build.cached)
    sheet.set("export_omitted", {"limit": "outputs"}, omitted)


def add_rollouts(sheet: Sheet, deployments: Iterable[Latest[Deployment]]) -> None:
    for each in deployments:
        left = each.value
        labels = {"artifact": left.name, "into": left.into, "host": left.host}
        sheet.choose("rollout_state", labels, left.state, _ROLLOUT_STATES)
        undone = left.state == "rolled_back" and _is_undo(each.run)
        release = left.release or ""
        wanted = release if undone else left.wanted  # whoever undoes a rollout wants what was there before
        sheet.set(
            "rollout_release_info",
            {**labels, "release": release, "wanted": wanted, "version": left.version or ""},
            1,
        )
        sheet.set("rollout_drifted", labels, release != wanted)
        sheet.set("rollout_undone", labels, undone)
        sheet.set("rollout_sent_bytes", labels, left.sent_bytes)
        sheet.set("rollout_timestamp_seconds", labels, each.at)


def _is_undo(run: RunRecord) -> bool:
    return run.name == "rollout undo" and run.playbook_text is None


def add_results(sheet: Sheet, cells: Iterable[LabelledCell], baselines: Iterable[Baseline]) -> None:
    saved: defaultdict[tuple[str, str, str], list[Baseline]] = defaultdict(list)
    for each in baselines:
        saved[each.playbook, each.step.name, matrix_label(each.step.matrix)].append(each)
    omitted = 0
    for cell in cells:
        if (result := cell.step.result) is None:
            continue
        labels = {**cell.labels, **measured_with(result)}
        sheet.choose("collective_verdict", labels, result.verdict, get_args(Verdict))
        sheet.set("collective_timestamp_seconds", labels, cell.at)
        sheet.set("collective_ranks", labels, result.ranks)
        for host in cell.step.hosts:
            sheet.set("collective_host_info", {**labels, "host": host}, 1)
        sheet.set("collective_one_rank", labels, result.withheld == ONE_RANK or None)
        if result.withheld:
            continue
        sizes = exported_sizes(result.rows)
        omitted += len({row.size_bytes for row in result.rows} - sizes)
        _add_figures(sheet, labels, result, sizes)
        sheet.set("collective_ceiling_bytes_per_second", labels, cell.step.ceiling, BYTES_PER_GB)
        for each in saved[cell.playbook, cell.step.name, matrix_label(cell.step.matrix)]:
            before = each.step.result
            if before and (measured_with(before), before.ranks) == (measured_with(result), result.ranks):
                _add_baseline(sheet, {**labels, "baseline": each.name}, before, result, sizes)
    sheet.set("export_omitted", {"limit": "sizes"}, omitted)


def measured_with(result: Result) -> dict[str, str]:
    return {"collective": result.collective, "tool": result.tool, "device": result.device}


def _add_figures(sheet: Sheet, labels: Mapping[str, str], result: Result, sizes: set[int]) -> None:
    for row in result.rows:
        if row.size_bytes in sizes:
            at_size = {**labels, **row_labels(row)}
            _set_bandwidth(sheet, "bus", at_size, row.busbw)
            _set_bandwidth(sheet, "algorithm", at_size, row.algbw)
            sheet.set("collective_latency_seconds", at_size, row.time_us, 1e-6)
    if peak := result.peak:
        _set_bandwidth(sheet, "peak_bus", labels, peak.busbw)


def _set_bandwidth(sheet: Sheet, kind: str, labels: Mapping[str, str], gb_per_s: float | None) -> None:
    """Tools print two decimals, so a small message's 0.00 is a figure that was rounded away."""
    sheet.set(f"collective_{kind}_bandwidth_bytes_per_second", labels, gb_per_s or None, BYTES_PER_GB)


def _add_baseline(
    sheet: Sheet, labels: Mapping[str, str], before: Result, now: Result, sizes: set[int]
) -> None:
    earlier = {(row.size_bytes, row.dtype, row.op): row for row in before.figures}
    ratios = []
    for row in now.rows:
        if (then := earlier.get((row.size_bytes, row.dtype, row.op))) is None:
            continue
        if row.size_bytes in sizes:
            _set_bandwidth(sheet, "baseline_bus", {**labels, **row_labels(row)}, then.busbw)
        if then.time_us > 0 and row.time_us > 0:  # the same ratio, without the rounding of 0.01 to 0.02
            ratios.append((-row.size_bytes, then.time_us / row.time_us))
    if ratios:  # the worst type and operation, at the largest size
        sheet.set("collective_baseline_ratio", labels, round(min(ratios)[1], 9))
