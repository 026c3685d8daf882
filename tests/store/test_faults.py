import errno
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from clusterctl.model.launch import Output
from clusterctl.model.records import Diagnosis
from clusterctl.store import Baseline, Store, StoreError, database
from clusterctl.store.upkeep import prune, repair
from tests.records import run, step, stored
from tests.support import ROOT, clusterctl, clusterctl_json, need, need_program


@pytest.fixture(autouse=True)
def spare_stores_go_with_the_test(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", folder := str(tmp_path_factory.mktemp("spare")))
    monkeypatch.setattr(tempfile, "tempdir", folder)


def sql(home, statement):
    with closing(sqlite3.connect(home / "runs.db", isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def fill(home):
    with (home / "filler").open("wb", buffering=0) as file, pytest.raises(OSError) as raised:
        while True:
            file.write(bytes(4096))
    assert raised.value.errno == errno.ENOSPC


def a_full_disk_loses_no_finished_run(home):
    finished = stored(step())
    big = step("big", error="x" * 200_000)
    with Store() as store:
        store.save_run(current := run(big, status="running"))
        fill(home)
        with pytest.raises(StoreError, match="disk is full"):
            store.save_step(current.id, 0, big)
        with pytest.raises(StoreError, match="disk is full"):  # even a step that would only be queued
            store.save_step(current.id, 1, step(result=None))
        assert clusterctl_json("runs", "show", finished.id)["status"] == "ok"
        (home / "filler").unlink()
        store.save_run(replace(current, status="ok"))
        assert store.get(current.id).steps == (big, step(result=None))
        assert store.get(finished.id) == finished


def a_run_that_ends_on_a_full_disk_is_kept_elsewhere_and_can_come_back(home):
    record = run(step("first"), step("big", error="x" * 200_000), diagnosis=Diagnosis(2))
    with pytest.raises(StoreError, match="disk is full") as raised, Store() as store:
        store.save_run(replace(record, status="running", diagnosis=None))
        store.save_step(record.id, 0, record.steps[0])
        fill(home)
        with suppress(StoreError):
            store.save_step(record.id, 1, record.steps[1])
        store.save_run(replace(record, steps=()))
    see, bring_back = re.findall(r"(?:to see it|later): (.*)", str(raised.value))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(see, shell=True, env=env, text=True).count("20.00 GB/s") == 2
    (home / "filler").unlink()
    subprocess.run(bring_back, shell=True, env=env, check=True)
    assert Store().get("last") == record


def a_disk_that_is_full_from_the_start_leaves_no_broken_store(home):
    fill(home)
    with pytest.raises(StoreError, match="disk is full"):
        stored(step())
    (home / "filler").unlink()
    assert stored(step()) == Store().get("last")


def a_huge_log_leaves_room_for_the_results_and_can_be_pruned(home):
    with Store() as store:
        store.save_run(record := run(step(), status="running"))
        log = store.open_log(record.id, 0)
        for _ in range(1000):
            log.write(Output("n1", 0, "stdout", b"x" * 8000 + b"\n"))
        with pytest.raises(StoreError, match=r"log is incomplete.*disk is full"):
            log.close()
        store.add(record := replace(record, status="ok"))
        assert store.get("last") == record
        fill(home)
        prune(store, store.runs())
        assert store.runs() == []


def a_read_only_home_is_read_and_not_written(home):
    record = stored(step())
    subprocess.run(["mount", "-o", "remount,ro,bind", home], check=True)
    assert clusterctl_json("runs", "show", "last")["run"] == record.id
    assert "read-only" in clusterctl("runs", "baseline", "last", expect=1).stderr
    with pytest.raises(StoreError, match="read-only"):
        Store(home / "new").add(record)


@pytest.mark.parametrize(
    "scenario",
    [
        a_full_disk_loses_no_finished_run,
        a_run_that_ends_on_a_full_disk_is_kept_elsewhere_and_can_come_back,
        a_disk_that_is_full_from_the_start_leaves_no_broken_store,
        a_huge_log_leaves_room_for_the_results_and_can_be_pruned,
        a_read_only_home_is_read_and_not_written,
    ],
)
def test_on_a_small_disk(home, scenario):
    need_program("unshare", "mount")
    home.mkdir()
    unshare = ["unshare", "--mount" if os.geteuid() == 0 else "-rm"]
    mount = 'mount -t tmpfs -o size=2m small "$CLUSTERCTL_HOME"'
    probe = subprocess.run([*unshare, "sh", "-c", mount], capture_output=True)
    need(probe.returncode == 0, "needs root or user namespaces, to mount a small disk")
    code = f"from tests.store.test_faults import *; {scenario.__name__}(Path({str(home)!r}))"
    command = [*unshare, "sh", "-c", f'{mount} && exec "$@"', "sh", sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


def another_programs_database(_):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE other (x)")
        return db.serialize()


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: b"not a database\n" * 500,
    "zeroed pages": lambda data: data[:8192] + bytes(len(data) - 8192),
    "a broken record": lambda data: data.replace(b'"verb":"bench"', b'"verb""""bench'),
    "a record that is not text": lambda data: data.replace(b'"verb"', b'"\xff\xfe\xfd\xfc"'),
    "another program's": another_programs_database,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_is_named_left_alone_and_rebuilt(home, damage):
    records = [stored(step(), topologies={"f": "<system/>"}, started_at=float(at)) for at in (1, 2)]
    with Store() as store:
        store.change_baselines(save=[Baseline("default", "sweep", records[0].id, 0, 1.0, step())])
        before = store.latest_steps(), store.baselines()
    path = home / "runs.db"
    path.write_bytes(broken := DAMAGE[damage](path.read_bytes()))
    with Store() as store:
        with pytest.raises(StoreError, match=r"(?s)damaged.*runs repair"):
            store.get("last")
        assert path.read_bytes() == broken
        done = repair(store)
        assert (done.set_aside.read_bytes(), done.lost) == (broken, {})
        assert [store.get(each.id) for each in records] == records
        assert (store.latest_steps(), store.baselines()) == before


def test_repair_says_what_it_could_not_restore(home):
    good, bad = stored(step()), stored(step())
    (home / "runs" / bad.id / "run.json.gz").write_bytes(b"\x1f\x8b")
    (home / "runs.db").unlink()
    document = clusterctl_json("runs", "repair", expect=1)
    assert document["restored"] == [good.id]
    assert [Path(each["path"]).name for each in document["lost"]] == [bad.id]


def test_repair_leaves_a_sound_store_alone(home):
    stored(step())
    before = (home / "runs.db").read_bytes()
    assert repair(Store()).set_aside is None
    assert (home / "runs.db").read_bytes() == before


def test_steps_saved_after_the_end_of_their_run_reach_its_copy(home):
    with Store() as store:
        store.save_run(record := run(step()))
        store.save_step(record.id, 0, step())
    (home / "runs.db").unlink()
    repair(Store())
    assert Store().get("last") == record


def test_a_run_whose_second_copy_fails_says_that_it_is_stored(home):
    stored()
    (home / "runs/blocked").write_text("")
    with pytest.raises(StoreError, match="to see the run: clusterctl runs show blocked"):
        stored(step(), id="blocked")
    assert Store().get("blocked").steps == (step(),)


def test_a_newer_store_is_refused_and_never_touched(home):
    stored(step())
    sql(home, "PRAGMA user_version = 99")
    before = (home / "runs.db").read_bytes()
    for attempt in (Store().runs, stored, lambda: repair(Store())):
        with pytest.raises(StoreError, match=r"a newer clusterctl.*format is 99"):
            attempt()
    assert (home / "runs.db").read_bytes() == before


@pytest.mark.parametrize(("last", "columns"), [("SELECT 1", 1), ("not SQL", 0)])
def test_an_older_store_is_upgraded_whole_or_not_at_all(home, monkeypatch, last, columns):
    record = stored(step())
    format_now = database.current_format()
    monkeypatch.setattr(database, "MIGRATIONS", (*database.MIGRATIONS, ("ALTER TABLE runs ADD extra", last)))
    with suppress(StoreError):
        assert Store().get("last") == record
    assert sql(home, "SELECT count(*) FROM pragma_table_info('runs') WHERE name = 'extra'") == [(columns,)]
    assert sql(home, "PRAGMA user_version") == [(format_now + columns,)]


def test_the_wait_for_a_locked_store_has_a_deadline(home, monkeypatch):
    stored(step())
    monkeypatch.setattr(database, "BUSY_TIMEOUT_S", 0.1)
    with closing(sqlite3.connect(home / "runs.db")) as db:
        db.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match="kept the run store locked"):
            stored(step())


def test_a_home_that_is_a_file(home):
    home.write_text("")
    with pytest.raises(StoreError, match="cannot use the run store"):
        stored(step())
