"""A cell finds its own baseline, and no other, when the store hides its name or matrix."""

import pytest

from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.model.result import Result, Row
from clusterctl.model.secrets import HIDDEN, Secrets
from clusterctl.plan.hosts import OfflineInventory
from clusterctl.plan.planner import Planner
from clusterctl.plan.run import RUN
from clusterctl.plan.verb import Verb
from clusterctl.plan.verbs import VERBS
from clusterctl.run.run import load
from clusterctl.store import Store, baselines
from tests.plan.planning import write


def measured(name, matrix, busbw):
    rows = (Row(size_bytes=8, time_us=1, algbw=busbw, busbw=busbw, wrong=0),)
    return StepRecord(
        name, "bench", "ok", matrix, result=Result("mpi", "cpu", "all_reduce", 2, "valid", rows=rows)
    )


@pytest.fixture
def found(tmp_path, monkeypatch):
    """Save the steps as baselines, and give the bandwidth that each cell then finds, with the warnings."""

    def found(text, *steps):
        saved = []

        def lower(node, scope):
            saved.append(scope.baseline())
            return RUN.lower(node, scope)

        monkeypatch.setitem(VERBS.builtin, "run", Verb(RUN.spec, lower, ""))
        run = RunRecord("r1", "playbook", "apply", "ok", 1, 2, steps=steps)
        with Store() as store:
            store.add(run)
            store.change_baselines(save=baselines.candidates(run, dict(enumerate(steps)), "default")[0])
            cells = Planner(load(write(tmp_path, text)), OfflineInventory(), "r2", store=store).plan().cells
        return [each and each.result.peak.busbw for each in saved], [cell.warnings for cell in cells]

    return found


def test_by_its_digest(found):
    secrets = Secrets({"SSH_KEY": "nightly"})
    steps = [
        secrets.scrub(measured("nightly ring", {"auth": value}, busbw))
        for value, busbw in (("kerberos", 1), (["munged", "tls"], 2))
    ]
    assert "nightly" not in repr(steps)
    text = "steps: [{name: nightly ring, matrix: {auth: [[munged, tls], password, kerberos]}, run: [x]}]"
    assert found(text, *steps) == ([2, None, 1], [(), (), ()])


def test_cells_that_an_older_store_merged_give_a_baseline_to_the_last_alone(found):
    steps = (measured("ring", {"pass": HIDDEN}, busbw) for busbw in (1, 2))
    figures, warnings = found("steps: [{name: ring, matrix: {pass: [forward, backward]}, run: [x]}]", *steps)
    assert figures == [None, 2]
    assert "matched by its place" in warnings[1][0]


def test_a_benchmark_is_judged_against_the_baseline_of_its_hidden_cell(tmp_path):
    step = Secrets().scrub(measured("ring", {"auth": "kerberos"}, 7))
    assert "kerberos" not in repr(step)
    run = RunRecord("r1", "playbook", "apply", "ok", 1, 2, steps=(step,))
    bench = "{tool: mpi, expect: {busbw: {min: 95% of the baseline}}}"
    path = write(tmp_path, f"steps: [{{name: ring, matrix: {{auth: [kerberos, munged]}}, bench: {bench}}}]")
    with Store() as store:
        store.add(run)
        store.change_baselines(save=baselines.candidates(run, {0: step}, "default")[0])
        cells = Planner(load(path), OfflineInventory(), "r2", store=store).plan().cells
    assert [cell.action.baseline for cell in cells] == [step.result, None]
