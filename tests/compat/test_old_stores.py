"""Stores written by released versions, which every later version must open. Never edit one: add a folder.

Their figures are made up. Each holds the database as an SQL dump, beside the files of its runs.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from clusterctl.export.csv import to_csv
from clusterctl.export.junit import to_junit
from clusterctl.export.report import to_html
from clusterctl.model.launch import Output
from clusterctl.store import Store, codec, database
from clusterctl.store.upkeep import repair

STORES = sorted(Path(__file__).parent.glob("store-*"))


@pytest.fixture(params=STORES, ids=lambda path: path.name)
def written(request, home):
    """Lays the store out in the home, and gives its records as they were written."""
    shutil.copytree(request.param / "runs", home / "runs")
    with closing(sqlite3.connect(home / "runs.db")) as db:
        db.executescript((request.param / "runs.sql").read_text())
        runs = {run_id: json.loads(text) for run_id, text in db.execute("SELECT id, record FROM runs")}
        for run_id, text in db.execute("SELECT run_id, record FROM steps ORDER BY position"):
            runs[run_id]["steps"].append(json.loads(text))
    return runs


def within(old, new):
    """`new`, less the fields that records have gained since."""
    if isinstance(old, dict):
        return {name: within(value, new[name]) for name, value in old.items()}
    return [within(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_the_current_format_has_a_fixture():
    assert f"store-{database.current_format()}" in [path.name for path in STORES]


@pytest.mark.parametrize("rebuilt", [False, True])
def test_it_opens_whole(home, written, rebuilt):
    with Store() as store:
        if rebuilt:
            (home / "runs.db").unlink()
            assert repair(store).lost == {}
        assert [each.kind for each in store.runs()] == ["diagnose", "import", "apply"]
        for run_id, old in written.items():
            run = store.get(run_id)
            assert within(old, json.loads(codec.dumps(run))) == old
            assert all(run.name in export(run) for export in (to_junit, to_html))
            assert all(step.name in to_csv(run) for step in run.steps)
        apply = store.get("last~2")
        assert "<system" in apply.topologies[apply.hosts[0].topology]
        assert store.baseline("sweep", "allreduce", {"proto": "LL", "n": 2}, "golden") == apply.steps[0]
        assert list(store.read_log(apply.id, 0)) == [
            Output("n1", 0, "stdout", b"a line\n"),
            Output("n2", 1, "stderr", b"a piece \xff"),
            Output("n1", None, "stderr", b"the launcher\n"),
        ]
        assert [each.value.release for each in store.latest_deployments()] == ["v2"]
        assert [each.value.rounds for each in store.latest_diagnoses()] == [2]


def test_a_new_run_continues_its_series(written):
    with Store() as store:
        old, before = store.get("last~2"), store.latest_steps()
        steps = tuple(replace(each, started_at=2e9) for each in old.steps)
        store.add(replace(old, id="new", started_at=2e9, ended_at=2e9, steps=steps))
        assert [each.run.id for each in store.latest_steps()] == ["new"] * len(before) != []
        assert {each.run.id for each in store.latest_hosts() + store.latest_deployments()} == {"new"}
