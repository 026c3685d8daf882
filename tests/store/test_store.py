import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import astuple, replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clusterctl.model.errors import InputError
from clusterctl.model.launch import Output
from clusterctl.model.records import Deployment, Diagnosis, HostRecord, MemberRecord, PairRecord, StepRecord
from clusterctl.store import Baseline, Store, codec, runs
from clusterctl.store.upkeep import outdated, prune
from tests.records import result, run, step, stored
from tests.support import ROOT, wait_until


@pytest.fixture
def store():
    with Store() as opened:
        yield opened


def start_python(code):
    prelude = "from clusterctl.store import Store\nfrom tests.records import *\nstore = Store()\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code], cwd=ROOT, stdin=subprocess.PIPE)


def baseline_of(record, name="default"):
    return Baseline(name, record.name, record.id, 0, 1.0, record.steps[0])


def deployed(host, release):
    return step("ship", result=None, deployments=(Deployment("op", "/opt", host, "live", release, release),))


def test_a_run_comes_back_as_it_was_saved(store):
    record = run(
        step("../../x\x00 步 \udcff", matrix={"a": [1, {"b": None}]}, result=result(spread=0.1)),
        name="\udcff'; --",
        hosts=(HostRecord("n1", versions={"driver": "1"}, topology="f"),),
        topologies={"f": "<system/>"},
        diagnosis=Diagnosis(1, failed=(("a", "b"),), pairs=(PairRecord(("a", "b"), 0, None),)),
    )
    store.save_run(replace(record, status="running"))
    store.save_step(record.id, 0, replace(record.steps[0], status="running"))
    store.save_step(record.id, 0, record.steps[0])
    store.save_run(record)
    with Store() as other:
        assert other.get(record.id) == record


def test_a_record_may_lack_fields_or_have_unknown_ones():
    text = json.dumps({"name": "a", "verb": "run", "status": "ok", "of_a_later_version": 1})
    assert codec.loads(StepRecord, text) == StepRecord("a", "run", "ok")


@pytest.mark.parametrize(
    ("ref", "found"), [("ab", "ab"), ("abc", "abcd"), ("x", "xyz"), ("last", "xyz"), ("last~2", "ab")]
)
def test_ways_to_name_a_run(store, ref, found):
    for run_id in ("ab", "abcd", "xyz"):
        store.add(run(id=run_id))
    assert store.get(ref).id == found


@pytest.mark.parametrize(
    ("ref", "message"), [("a", "several runs: ab, ac"), ("", "no run"), ("%", "no run"), ("last~2", "no run")]
)
def test_a_name_that_fits_no_run_or_several(store, ref, message):
    store.add(run(id="ab"))
    store.add(run(id="ac"))
    with pytest.raises(InputError, match=message):
        store.get(ref)


def test_reading_creates_nothing(home, store):
    assert store.runs() == store.latest_steps() == store.baselines() == prune(store, []) == []
    with pytest.raises(InputError, match="no run is stored"):
        store.get("last")
    store.open_log("a", 0).close()
    assert not home.exists()


def test_files_are_private_whatever_the_umask(home, store):
    before = os.umask(0)
    try:
        record = stored(step())
        store.change_baselines(save=[baseline_of(record)])
        with store.open_log(record.id, 0) as log:
            log.write(Output("n1", 0, "stdout", b"x\n"))
    finally:
        os.umask(before)
    modes = {path.name: path.stat().st_mode & 0o077 for path in (home, *home.rglob("*"))}
    assert {"runs.db", "0.log", "run.json.gz"} < modes.keys()
    assert set(modes.values()) == {0}


def test_processes_and_threads_share_a_new_store(home, store):
    writers = [
        start_python(
            "from concurrent.futures import ThreadPoolExecutor\n"
            "store.save_run(record := run(status='running'))\n"
            "with ThreadPoolExecutor(4) as pool:\n"
            "    for fields in ({'status': 'running'}, {'result': None}, {}):\n"
            "        list(pool.map(lambda n: store.save_step(record.id, n, step(**fields)), range(30)))\n"
            "store.save_run(replace(record, status='ok'))"
        )
        for _ in range(3)
    ]
    with ThreadPoolExecutor() as pool:
        reads = pool.submit(wait_until, lambda: len(store.runs(status="ok")) == 3)
        assert [each.wait(120) for each in writers] == [0, 0, 0]
        reads.result()
    assert [store.get(each.id).steps for each in store.runs()] == [(step(),) * 30] * 3
    with closing(sqlite3.connect(home / "runs.db")) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() != ("wal",)


def test_a_killed_controllers_run_is_interrupted_at_once_and_keeps_what_it_measured(store):
    with start_python(
        "store.save_run(record := run(status='running', ended_at=None))\n"
        "store.save_step(record.id, 0, step('done'))\n"
        "store.save_step(record.id, 1, step('cut', status='running'))\n"
        "input()"
    ) as child:
        wait_until(lambda: store.runs() and len(store.get("last").steps) == 2)
        assert store.get("last").status == "running"
        child.send_signal(signal.SIGKILL)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # dead, and not yet reaped
        record = store.get("last")
    assert record.status == store.latest_runs()[0].status == "interrupted"
    done, cut = record.steps
    assert done == step("done")
    assert (cut.status, cut.result.verdict, cut.result.rows) == ("failed", "invalid", result().rows)


def test_a_step_that_was_never_saved_leaves_parents_right(store):
    store.save_run(record := run())
    store.save_step(record.id, 1, step("ship"))
    store.save_step(record.id, 2, step("gate", parent=1))
    assert [each.parent for each in store.get("last").steps] == [None, 0]


def test_a_controller_on_another_host_is_judged_by_its_heartbeat(store, monkeypatch):
    store.save_run(record := run(status="running"))
    monkeypatch.setattr(runs, "_pid_space", lambda: "another boot")
    assert store.get("last").status == "running"
    later = time.time() + runs.STALE_AFTER_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert store.get("last").status == "interrupted"
    store.heartbeat(record.id)
    assert store.get("last").status == "running"


def test_a_reused_pid_is_not_the_controller():
    assert runs.this_process().alive(0)
    assert not replace(runs.this_process(), start_ticks="1").alive(time.time())


@pytest.mark.parametrize(
    ("run_fields", "step_fields", "kept"),
    [
        ({}, {}, ["new"]),
        ({}, {"status": "failed"}, ["new"]),
        ({}, {"matrix": {"b": 2, "a": 1}, "hosts": ("n2", "n1")}, ["new"]),
        ({"started_at": 5.0}, {}, ["old"]),
        ({}, {"status": "skipped"}, ["old"]),
        ({"status": "running"}, {"status": "running"}, ["old"]),
        *[({"kind": kind}, {}, ["old"]) for kind in ("import", "diagnose", "tune")],
        ({"name": "other"}, {}, ["old", "new"]),
        *[({}, {field: ("x",)}, ["old", "new"]) for field in ("hosts", "groups")],
        ({}, {"matrix": {"a": 2, "b": 2}}, ["old", "new"]),
    ],
)
def test_which_steps_are_the_latest(store, run_fields, step_fields, kept):
    first = step(matrix={"a": 1, "b": 2})
    store.add(run(first, id="old", started_at=10.0))
    store.add(run(replace(first, **step_fields), id="new", **{"started_at": 20.0, **run_fields}))
    assert [each.run.id for each in store.latest_steps()] == kept


def test_latest_runs_hosts_diagnoses_and_deployments(store):
    seen = {"hosts": (HostRecord("n1", "a", topology="f"),), "topologies": {"f": "<system/>"}}
    stored(deployed("n1", "v1"), deployed("n2", "v1"), id="a", started_at=1.0, **seen)
    stored(deployed("n1", "v2"), id="b", started_at=2.0, hosts=(HostRecord("n1", "b"),))
    stored(id="c", started_at=3.0, kind="diagnose", diagnosis=Diagnosis(1), hosts=())
    stored(id="d", started_at=4.0, kind="diagnose", diagnosis=Diagnosis(2), hosts=())
    stored(id="e", started_at=5.0, kind="import")
    stored(id="f", started_at=6.0, status="running", hosts=())
    assert {each.id for each in store.latest_runs()} == {"b", "d"}
    assert [each.value.ip for each in store.latest_hosts()] == ["b"]
    assert [(each.value.host, each.value.xml) for each in store.latest_topologies()] == [("n1", "<system/>")]
    assert [each.value.rounds for each in store.latest_diagnoses()] == [2]
    assert {each.value.host: each.value.release for each in store.latest_deployments()} == {
        "n1": "v2",
        "n2": "v1",
    }


def test_latest_lookups_do_no_more_work_as_history_grows(store):
    def instructions():
        count = []
        with store.database.reading() as db:
            db.set_progress_handler(lambda: count.append(1), 1)
        for lookup in ("steps", "runs", "hosts", "topologies", "diagnoses", "deployments"):
            assert getattr(store, f"latest_{lookup}")()
        assert store.baselines()
        return len(count)

    fields = {"hosts": (HostRecord("n1", topology="f"),), "topologies": {"f": "x"}, "diagnosis": Diagnosis(1)}
    store.change_baselines(save=[baseline_of(stored(step(), deployed("n1", "v1"), **fields))])
    stored(step(), deployed("n1", "v1"), **fields)
    instructions()
    few = instructions()
    for _ in range(40):
        store.add(run(step(), deployed("n1", "v1"), **fields))
    assert instructions() < few * 1.1


def test_baselines_are_found_by_playbook_step_matrix_and_name(store):
    record = stored(step(matrix={"a": 1, "b": "x"}))
    store.change_baselines(save=[baseline_of(record, "golden")])
    assert store.baseline("sweep", "allreduce", {"b": "x", "a": 1}, "golden") == record.steps[0]
    assert store.baseline("sweep", "allreduce", {"b": "x", "a": 1}) is None
    assert store.baseline("sweep", "allreduce", {"a": 1}, "golden") is None


@pytest.mark.parametrize(
    "fields", [{"result": result(verdict="invalid")}, {"result": None}, {"status": "running"}]
)
def test_what_cannot_be_a_baseline(store, fields):
    with pytest.raises(InputError, match="cannot be a baseline"):
        store.change_baselines(save=[baseline_of(stored(step("good"))), baseline_of(stored(step(**fields)))])
    assert store.baselines() == []


@pytest.mark.parametrize(
    ("keep", "before", "ids"), [(1, None, "b a"), (0, 2.5, "b a x"), (2, 2.5, "a"), (3, None, "")]
)
def test_which_runs_are_outdated(keep, before, ids):
    everything = [run(id=name, started_at=at) for name, at in (("c", 3), ("b", 2), ("a", 1))]
    everything.append(run(id="x", name="other", started_at=0))
    assert [each.id for each in outdated(everything, keep, before)] == ids.split()


def test_prune_spares_what_is_needed_and_leaves_nothing_of_the_rest(home, store):
    store.change_baselines(save=[baseline_of(stored(step(), id="base"))])
    stored(id="live", status="running")
    stored(deployed("n1", "v1"), id="ship")
    stored(step(), id="plain", topologies={"f": "<only-here/>"})
    wanted = {"plain": False, "ship": True, "live": True, "base": True}
    for dry_run in (True, False):
        assert len(store.runs()) == 4
        outcome = prune(store, store.runs(), dry_run=dry_run)
        assert {each.run.id: bool(each.kept_because) for each in outcome} == wanted
    assert [each.id for each in store.runs()] == ["ship", "live", "base"]
    assert not (home / "runs/plain").exists()
    assert [each.value.name for each in store.latest_steps()] == ["ship"]  # not the baseline's older figure
    with store.database.reading() as db:
        assert db.execute("SELECT * FROM topologies").fetchall() == []


def test_a_busy_step_leaves_the_last_figure_and_the_last_outcome(store):
    stored(step(started_at=1), id="good", started_at=1)
    stored(step(status="failed", error_kind="busy", result=None, started_at=2), status="failed", started_at=2)
    assert [each.value.result.peak.busbw for each in store.latest_steps()] == [20.0]
    assert [each.id for each in store.latest_runs()] == ["good"]
    assert len(store.latest_busy_steps()) == 1
    stored(step(status="failed", result=None, started_at=3), id="bad", status="failed", started_at=3)
    assert [each.value.result for each in store.latest_steps()] == [None]
    assert ([each.id for each in store.latest_runs()], store.latest_busy_steps()) == (["bad"], [])


def test_members_keep_what_an_earlier_run_knew_and_go_when_they_leave(store):
    def members():
        return [astuple(each.value) for each in store.latest_members()]

    stored(
        members=(MemberRecord("a", True), MemberRecord("b", False), MemberRecord("c", False)), started_at=2
    )
    stored(members=(MemberRecord("a", True, "fan"), MemberRecord("b", None)), started_at=3)
    assert members() == [("a", True, "fan"), ("b", False, None)]
    stored(members=(MemberRecord("b", True),), started_at=1, ended_at=9)  # a long job, which began before
    assert members() == [("a", True, "fan"), ("b", False, None)]


@given(st.text("0123456789-:.T+Zdwhms~ last@", max_size=30) | st.datetimes().map(str) | st.dates().map(str))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
def test_any_name_of_a_time_gives_a_run_or_a_message(store, when):
    if not store.runs():
        stored(id="a", started_at=1e9)
    with suppress(InputError):
        assert store.get(f"sweep@{when}").id == "a"
