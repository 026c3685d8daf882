"""The run store as Prometheus metrics. Only the newest record of each series is read."""

from collections.abc import Iterable, Iterator

from clusterctl import __version__
from clusterctl.export.metrics.families import Sheet
from clusterctl.export.metrics.fleet import add_diagnosis, add_health, add_hosts, add_members, add_topologies
from clusterctl.export.metrics.labels import current_cells
from clusterctl.export.metrics.results import add_results, add_rollouts, add_runs, add_steps
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.store import Latest, Store

__all__ = ["Sheet", "gather"]


def gather(store: Store) -> Sheet:
    sheet = Sheet()
    runs = store.latest_runs()
    cells, omitted = current_cells([*_cut_short(store, runs), *store.latest_steps()])
    add_runs(sheet, runs)
    add_steps(sheet, cells)
    for cell in current_cells(store.latest_busy_steps())[0]:
        sheet.set("step_busy", {**cell.labels, "verb": cell.step.verb}, 1)
    add_results(sheet, cells, store.baselines())
    add_rollouts(sheet, store.latest_deployments())
    add_hosts(sheet, store.latest_hosts())
    add_members(sheet, store.latest_members())
    add_health(sheet, store.latest_health())
    add_topologies(sheet, store.latest_topologies())
    for each in store.latest_diagnoses():
        add_diagnosis(sheet, store.get(each.run.id), each.value, each.at)
    sheet.set("export_omitted", {"limit": "matrix"}, omitted)
    sheet.set("version_info", {"version": __version__}, 1)
    return sheet


def _cut_short(store: Store, runs: Iterable[RunRecord]) -> Iterator[Latest[StepRecord]]:
    """Steps whose controller died. They never finished, so the store's newest is the success before them."""
    for run in runs:
        if run.kind == "apply" and run.status in ("interrupted", "lost"):
            for step in store.get(run.id).steps:
                if step.status == "failed" and step.error_kind != "busy":
                    yield Latest(run, step, (step.started_at or run.started_at) + step.duration_s)
