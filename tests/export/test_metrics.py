"""Stored records to series."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest

from clusterctl import topology
from clusterctl.export.metrics import Sheet, gather
from clusterctl.export.metrics.families import FAMILIES
from clusterctl.export.metrics.labels import MAX_LABEL_CHARS, MAX_MATRIX_CELLS, current_cells, matrix_label
from clusterctl.export.metrics.results import add_steps
from clusterctl.model.health import DeviceCheck, HostFinding, HostHealth
from clusterctl.model.records import (
    BuildRecord,
    CablingFault,
    Deployment,
    Diagnosis,
    HostOutcome,
    HostRecord,
    PairRecord,
    Suspect,
)
from clusterctl.model.result import Check, Row
from clusterctl.store import Baseline, Latest, Store
from tests.export.servers import BUS, Exposition, promtool
from tests.records import result, run, step, stored
from tests.support import ROOT, clusterctl, clusterctl_json

BROKEN_XML = """<system version="1"><cpu numaid="0" affinity="f" arch="x86_64" vendor="GenuineIntel">
<pci busid="0000:01:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
<gpu dev="0" sm="80"><nvlink target="0000:99:00.0" count="4" tclass="0x030200"/></gpu></pci></cpu></system>"""


def scrape():
    with Store() as store:
        return Exposition(generate_latest(gather(store)).decode())


def save_baseline(record, name="default"):
    with Store() as store:
        store.change_baselines(save=[Baseline(name, record.name, record.id, 0, 1.0, record.steps[0])])


def test_figures_are_in_base_units_and_say_what_was_measured():
    stored(step(started_at=1000.0, duration_s=5.0, ceiling=25.0, matrix={"proto": "LL", "n": 2}))
    page = scrape()
    (sample,) = page.find(BUS, size_bytes="1048576")
    assert sample.value == 10e9
    assert {name: value for name, value in sample.labels.items() if value} == {
        "playbook": "sweep",
        "step": "allreduce",
        "matrix": "n=2,proto=LL",
        "hosts": "n[1-2]",
        "collective": "all_reduce",
        "tool": "mpi",
        "device": "cpu",
        "size_bytes": "1048576",
    }
    assert page.value("collective_latency_seconds", size_bytes="1024") == 1.024e-6
    assert page.value("collective_peak_bus_bandwidth_bytes_per_second") == 20e9
    assert page.value("collective_ceiling_bytes_per_second") == 25e9
    assert page.value("collective_timestamp_seconds") == 1005
    assert page.by("host", "collective_host_info") == {"n1": 1, "n2": 1}
    assert page.by("verdict", "collective_verdict") == {"valid": 1, "unchecked": 0, "invalid": 0}


def test_every_bandwidth_has_a_tool_and_a_device():
    rates = [family for name, family in FAMILIES.items() if name.endswith("_per_second")]
    assert rates and all({"tool", "device"} <= set(family.labels) for family in rates)


@pytest.mark.parametrize(
    "later",
    [
        {"result": result(verdict="invalid")},
        {"result": result(verdict="invalid", device="unknown", tool="osu")},
        {"result": result(verdict="invalid"), "hosts": ("n2", "n3")},
        {"result": result(verdict="invalid"), "hosts": ("n1",)},
        {"result": None},
    ],
)
def test_no_figure_outlives_a_later_failure(later):
    save_baseline(stored(step(ceiling=25.0), started_at=100))
    assert scrape().find(BUS)
    stored(step(status="failed", ceiling=25.0, **later), started_at=200)
    page = scrape()
    assert not re.search(
        "per_second|latency|ratio", page.text.replace("duration", "").replace("operation", "")
    )
    assert page.value("step_status", status="failed") == 1


def test_no_figure_outlives_a_controller_that_died_while_measuring_it_again():
    stored(step(), started_at=100)
    dying = """from tests.records import *
with Store() as store:
    store.save_run(header := run(status="running", ended_at=None))
    store.save_step(header.id, 0, step(status="running"))"""
    subprocess.run([sys.executable, "-c", dying], cwd=ROOT, check=True, timeout=60)
    page = scrape()
    assert not page.find(BUS)
    assert page.value("collective_verdict", verdict="invalid") == 1
    assert page.value("run_status", status="interrupted") == 1


def test_a_skipped_step_and_an_imported_log_leave_the_last_measurement():
    stored(step(), started_at=100)
    stored(step(status="skipped", result=None), started_at=200)
    stored(step(result=result((9, 9, 9))), kind="import", started_at=300)
    page = scrape()
    assert page.value(BUS, size_bytes="1024") == 1e9
    assert page.value("collective_timestamp_seconds") == 100


def test_what_is_unknown_is_absent():
    rows = (Row(8, 2.0, None, None, None), Row(16, float("nan"), 1.0, float("inf"), None))
    stored(step(result=result(verdict="unchecked", rows=rows, ranks=None)))
    page = scrape()
    assert page.by("size_bytes", "collective_latency_seconds") == {"8": 2e-6}
    assert page.find(BUS) == page.find("collective_ranks") == []


def test_each_host_is_in_one_host_set_of_a_cell():
    for at, hosts in enumerate([("n1", "n2", "n3"), ("n4",), ("n1", "n3"), ("n5",), ("n3", "n1")], 1):
        stored(step(hosts=hosts), started_at=at)
    assert scrape().by("hosts", "collective_timestamp_seconds") == {"n[1,3]": 5, "n4": 2, "n5": 4}


def test_only_the_newest_matrix_cells_are_kept_and_the_rest_counted():
    stored(*(step(matrix={"seed": n}, started_at=n + 1.0) for n in range(MAX_MATRIX_CELLS + 6)))
    page = scrape()
    assert set(page.by("matrix", "collective_ranks")) == {f"seed={n + 6}" for n in range(MAX_MATRIX_CELLS)}
    assert page.value("export_omitted", limit="matrix") == 6


def test_a_step_for_each_host_keeps_every_host_and_its_own_baseline():
    hosts = [f"n{n}" for n in range(MAX_MATRIX_CELLS + 6)]
    save_baseline(stored(*(step(hosts=(host,), matrix={"host": host}) for host in hosts)))
    page = scrape()
    assert sorted(page.by("hosts", "collective_ranks", matrix="")) == sorted(hosts)
    assert page.by("hosts", "collective_baseline_ratio") == {"n0": 1}


def test_a_fine_sweep_keeps_one_size_for_each_power_of_two():
    rows = tuple(Row(size, 1.0, 1.0, 9.0 if size == 300 else 1.0, 0) for size in range(100, 10_001, 100))
    stored(step(result=result(rows=rows)))
    page = scrape()
    assert list(map(int, page.by("size_bytes", BUS))) == [100, 200, 500, 1000, 2000, 4000, 8100, 10_000]
    assert page.value("export_omitted", limit="sizes") == 92
    assert page.value("collective_peak_bus_bandwidth_bytes_per_second") == 9e9


def test_types_and_operations_of_one_size_stay_apart():
    rows = tuple(Row(8, 1.0, bw, bw, 0, dtype, "sum") for dtype, bw in (("float", 1.0), ("half", 2.0)))
    stored(step(result=result(rows=rows)))
    assert scrape().by("dtype", BUS, op="sum") == {"float": 1e9, "half": 2e9}


@pytest.mark.parametrize(
    ("now", "ratios"),
    [
        (result((1, 10, 15)), {"default": 0.75}),
        (result((1, 5)), {"default": 0.5}),
        (result(device="cuda"), {}),
        (result(tool="osu"), {}),
        (result(ranks=4), {}),
    ],
)
def test_a_baseline_is_compared_only_with_its_like(now, ratios):
    save_baseline(stored(step(), started_at=100))
    stored(step(result=now), started_at=200)
    page = scrape()
    assert page.by("baseline", "collective_baseline_ratio") == ratios
    assert bool(page.find("collective_baseline_bus_bandwidth_bytes_per_second")) == bool(ratios)


AWKWARD = [
    {"name": 'say "hi"\\\n} 1\nclusterctl_forged 1'},
    {"name": "全归约 🚀"},
    {"name": "a-b"},
    {"name": "a_b"},
    {"name": "\x1b[31ma_b"},
    {"name": "bad \udc80 byte"},
    {"name": "x" * 500 + "1"},
    {"name": "x" * 500 + "2"},
    {"name": "a/b"},
    {"name": "b", "groups": ("a",)},
    {"name": "c", "groups": ("a", "b")},
    {"name": "c", "groups": ("a/b",)},
    {"name": "c", "groups": ("",)},
    {"name": "c"},
    {"matrix": {"a": "1,b=2"}},
    {"matrix": {"a": "1", "b": "2"}},
    {"matrix": {"job": "x", "__name__": [1, {"k": None}]}},
]


def test_awkward_names_stay_text_and_stay_apart():
    stored(*(step(**fields) for fields in AWKWARD))
    page = scrape()
    found = page.find("collective_ranks")
    assert len(found) == len(AWKWARD) and not page.find("forged")
    assert {AWKWARD[0]["name"], AWKWARD[1]["name"]} < {each.labels["step"] for each in found}
    assert max(len(value) for each in found for value in each.labels.values()) == MAX_LABEL_CHARS
    assert promtool("check", "metrics", input=page.text) == ""


def test_steps_that_read_alike_are_one_series_with_the_newer_figure():
    older, newer = step(matrix={"n": 1}, started_at=1.0), step(matrix={"n": "1"}, started_at=2.0)
    stored(older, replace(newer, result=result(verdict="invalid")))
    page = scrape()
    assert page.value("collective_verdict", verdict="invalid") == 1 and not page.find(BUS)


_TEXT = st.text('ab/,="\\\n\x00é', max_size=3)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(_TEXT, st.lists(_TEXT, max_size=2).map(tuple), st.dictionaries(_TEXT, _TEXT, max_size=2)),
        unique_by=lambda each: (*each[:2], tuple(sorted(each[2].items()))),
    )
)
def test_different_steps_are_different_series(names):
    steps = [Latest(run(), step(name, groups=groups, matrix=matrix), 1) for name, groups, matrix in names]
    add_steps(sheet := Sheet(), current_cells(steps)[0])
    assert len(Exposition(generate_latest(sheet).decode()).find("step_duration_seconds")) == len(names)


def test_matrix_labels_read_as_they_were_written():
    assert matrix_label({"proto": "LL128", "on": True, "hca": "a,b"}) == 'hca="a,b",on=true,proto=LL128'


def test_expectations_builds_and_rollouts():
    checks = (Check("busbw", False, ""), Check("busbw", True, ""), Check("wrong", True, ""))
    builds = tuple(
        BuildRecord("ops", "h", arch, "n1", ("n1",), arch == "x86", 3.0) for arch in ("x86", "arm")
    )
    states = (("n1", "live", "new"), ("n2", "rolled_back", "old"), ("n3", "pending", None))
    placed = tuple(Deployment("ops", "/opt/ops", *each, "new", 7) for each in states)
    stored(step(checks=checks), step("make", builds=builds), step("ship", deployments=placed))
    page = scrape()
    assert page.by("metric", "step_expectations", outcome="missed") == {"busbw": 1, "wrong": 0}
    assert page.by("platform", "build_cache_hit") == {"x86": 1, "arm": 0}
    assert page.by("host", "rollout_drifted") == {"n1": 0, "n2": 1, "n3": 1}
    assert page.by("host", "rollout_state", state="rolled_back") == {"n1": 0, "n2": 1, "n3": 0}
    assert page.value("rollout_release_info", host="n2", release="old", wanted="new") == 1


def test_a_deliberate_undo_is_no_drift_unless_it_failed():
    states = (("n1", "rolled_back", "old"), ("n2", "unrestored", "new"))
    undo = step("undo", deployments=tuple(Deployment("ops", "/opt/ops", *each, "new") for each in states))
    stored(undo, name="rollout undo", status="failed")
    page = scrape()
    assert page.by("host", "rollout_undone") == {"n1": 1, "n2": 0}
    assert page.value("rollout_drifted", host="n1") == 0
    assert page.value("rollout_release_info", host="n1", release="old", wanted="old") == 1


def test_a_bandwidth_that_the_tool_rounded_is_no_zero_and_no_regression():
    def small(time_us, printed):
        return step(result=result(rows=(Row(8, 17.0, 0.0, 0.0, 0), Row(256, time_us, printed, printed, 0))))

    save_baseline(stored(small(17.0, 0.02), started_at=1))
    stored(small(17.2, 0.01), started_at=2)
    page = scrape()
    assert page.value("collective_baseline_ratio") == pytest.approx(17.0 / 17.2)
    assert page.by("size_bytes", BUS) == {"256": 1e7}
    assert page.value("collective_latency_seconds", size_bytes="8") == 17e-6


def test_like_hosts_are_linted_once(monkeypatch):
    linted, lint = [], topology.lint_machine
    monkeypatch.setattr(topology, "lint_machine", lambda machine: linted.append(machine) or lint(machine))
    hosts = tuple(HostRecord(f"n{n}", topology="f1" if n < 3 else "f2") for n in range(4))
    stored(hosts=hosts, topologies={"f1": BROKEN_XML, "f2": "<system"})
    page, _ = scrape(), scrape()
    assert len(linted) == 1
    rules = {each.rule for each in lint(topology.from_xml(BROKEN_XML))}
    assert rules and set(page.by("rule", "topology_lint_rule_findings", host="n2")) == rules
    assert page.by("rule", "topology_lint_rule_findings", host="n3") == {"unreadable": 1}
    assert page.by("host", "topology_info", fingerprint="f1") == {"n0": 1, "n1": 1, "n2": 1}


def test_a_diagnosis_gives_each_pair_once_and_the_next_one_clears_its_suspects():
    tried = [(("n1", "n2"), 0, 9.0), (("n2", "n1"), 1, 4.0), (("n1", "n3"), 0, 9.0), (("n1", "n3"), 2, None)]
    suspect = Suspect("nic", ("n2",), "mlx5_0", 0.55, True)
    diagnosis = Diagnosis(3, (suspect,), pairs=tuple(PairRecord(*each) for each in tried))
    stored(step(), kind="diagnose", diagnosis=diagnosis, started_at=100)
    page = scrape()
    assert page.by("peer", "diagnosis_pair_bus_bandwidth_bytes_per_second", tool="mpi") == {"n2": 4e9}
    assert page.by("peer", "diagnosis_pair_failed") == {"n2": 0, "n3": 1}
    assert page.value("diagnosis_suspect_slowdown_ratio", hosts="n2", part="mlx5_0", confirmed="true") == 0.55
    stored(kind="diagnose", diagnosis=Diagnosis(3), started_at=200)
    page = scrape()
    assert page.by("confirmed", "diagnosis_suspects") == {"true": 0, "false": 0}
    assert not page.find("diagnosis_suspect_slowdown_ratio")


def test_a_good_run_of_a_pair_hides_no_slow_or_failed_one_beside_it():
    tried = [("n2", 4.0), ("n2", 9.0), ("n3", None), ("n3", None), ("n3", 9.0), ("n4", 9.0)]
    pairs = tuple(PairRecord(("n1", peer), 0, busbw) for peer, busbw in tried)
    stored(kind="diagnose", diagnosis=Diagnosis(0, pairs=pairs, unexplained=(("n2", "n1"),)))
    page = scrape()
    assert page.by("peer", "diagnosis_pair_bus_bandwidth_bytes_per_second") == {"n2": 4e9, "n4": 9e9}
    assert page.by("peer", "diagnosis_pair_failed") == {"n2": 0, "n3": 1, "n4": 0}
    assert page.by("peer", "diagnosis_pair_unexplained") == {"n2": 1, "n3": 0, "n4": 0}


def test_an_interrupted_diagnosis_clears_no_suspect():
    stored(kind="diagnose", diagnosis=Diagnosis(3, (Suspect("host", ("n2",), None, 0.5, True),)))
    stored(kind="diagnose", diagnosis=Diagnosis(1), status="interrupted")
    assert scrape().value("diagnosis_suspects", confirmed="true") == 1


def test_a_scrape_does_the_same_work_however_many_runs_are_stored():
    def sqlite_instructions():
        counted = []
        with Store() as store:
            with store.database.reading() as db:
                db.set_progress_handler(lambda: counted.append(1), 1)
            gather(store)
        return len(counted)

    for n in range(3):
        stored(step(), started_at=n + 1)
    few = sqlite_instructions()
    for n in range(30):
        stored(step(), started_at=n + 10)
    assert 0 < sqlite_instructions() < few + 30  # under one for each added run


def test_the_command_prints_utf8_in_any_locale_and_json(home):
    assert Exposition(clusterctl("metrics").stdout).find("version_info") and not home.exists()
    record = stored(step("全归约"))
    printed = clusterctl("metrics", env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}).stdout
    assert Exposition(printed).find(BUS, step="全归约") and record.id not in printed
    families = {each["name"]: each["samples"] for each in clusterctl_json("metrics")["metrics"]}
    assert [each["value"] for each in families[f"clusterctl_{BUS}"]] == [1e9, 10e9, 20e9]


def test_the_manual_lists_every_metric():
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in FAMILIES if f"`{name}`" not in manual] == []


def test_one_rank_has_no_bandwidth_and_says_why():
    stored(step(result=result(ranks=1)))
    with Store() as store:
        names = {family.name for family in gather(store).collect()}
    assert "clusterctl_collective_one_rank" in names
    assert not [name for name in names if "bandwidth" in name or "latency" in name]


CHECKED = step(
    "health",
    verb="health",
    result=None,
    health=(
        HostHealth(
            "n1",
            "failed",
            (HostFinding("ecc", "error", "2 uncorrectable errors", "0000:17:00.0", "reset"),),
            checked=(DeviceCheck("ecc", "0000:17:00.0", "failed"), DeviceCheck("ecc", "0000:18:00.0")),
        ),
        HostHealth("n2", "unknown", checked=(DeviceCheck("ecc", None, "unread"),)),
    ),
)
MISCABLED = Diagnosis(0, cabling=(CablingFault("slow-link", "error", ("leaf1", "n1"), "it runs at SDR"),))


def test_health_has_a_series_for_each_device_and_check_until_the_next_reading():
    stored(CHECKED, name="health", kind="health")
    page = scrape()
    assert page.by("device", "health_check", host="n1") == {"0000:17:00.0": 1, "0000:18:00.0": 1}
    assert page.value("health_finding", host="n1", check="ecc", action="reset") == 1
    assert page.value("health_status", host="n2", status="unknown") == 1
    stored(replace(CHECKED, health=(HostHealth("n1", "ok"),)), name="acceptance")
    assert not scrape().find("health_finding")


def test_a_diagnose_step_and_cabling_faults_are_exported():
    switch = Suspect("switch", ("n1", "n2"), "leaf1", 0.5, True)
    stored(step(verb="diagnose", result=None, diagnosis=replace(MISCABLED, suspects=(switch,))))
    assert scrape().value("diagnosis_suspect_slowdown_ratio", kind="switch", part="leaf1") == 0.5
    assert scrape().value("fabric_fault", rule="slow-link", parts="leaf1, n1") == 1


def test_a_busy_step_changes_no_figure():
    stored(step())
    before = scrape().by("size_bytes", BUS)
    stored(step(status="failed", error_kind="busy", result=None), status="failed")
    page = scrape()
    assert before and page.by("size_bytes", BUS) == before
    assert (page.value("step_busy"), page.value("step_status", status="failed")) == (1, 0)
    stored(step())
    assert not scrape().find("step_busy")


def test_outputs_are_exported_by_host_up_to_the_limit():
    many = HostOutcome("n1", "ok", figures={f"k{n:02}": n for n in range(40)})
    failed = HostOutcome("n2", "failed", figures={"k01": 5.0}, minimum={"k01": 4.0}, runs=3)
    stored(step(verb="shell", result=None, outcomes=(many, failed)))
    page = scrape()
    assert page.by("host", "step_output", output="k01") == {"n1": 1, "n2": 5}
    assert (page.value("step_output_minimum"), page.value("export_omitted", limit="outputs")) == (4, 8)
    assert page.by("host", "step_host_failed") == {"n2": 1}
