"""`diagnose --logs`, on a real sweep and on made-up ones of each kind."""

import itertools
import os
import random
import re
import shutil

import pytest

from clusterctl.diagnose.logs import judge_folder
from clusterctl.store import Store
from tests.diagnose.sweeps import SIZES, SLOTS, log, sweep
from tests.export.servers import Exposition, fetch, pushgateway
from tests.fabric.trees import FAULTS, FatTree, faulty
from tests.support import clusterctl, clusterctl_json, shared

SLOT = SLOTS[4]


def blamed(found):
    """Such as "gpu g1 0000:9a:00?", with a question mark when it is unconfirmed."""
    return {
        " ".join(filter(None, (each.kind, *each.hosts, each.device and each.device[:10])))
        + "?" * (not each.confirmed)
        for each in found.suspects
    }


def pairs(text):
    return [tuple(f"g{digit}" for digit in pair) for pair in text.split()]


def test_the_real_faulty_sweep(tmp_path):
    hostfile = tmp_path / "good hosts"
    found = clusterctl_json(
        "diagnose", "--logs", shared("corpus/pairwise/faulty"), "--hostfile", hostfile, expect=1
    )
    slow = [f"cnode2-{number:03}" for number in (2, 3, 4, 6, 9, 12, 16, 17)]
    assert [each["hosts"] for each in found["suspects"]] == [[host] for host in slow]
    for each in found["suspects"]:
        assert (each["kind"], each["device"], each["confirmed"]) == ("gpu", "0000:9d:00.0", False)
        assert 0.55 < each["slowdown"] < 0.65
    failed = [(2, 8), (3, 8), (5, 16), (7, 16), (8, 9)]
    assert found["failed"] == [[f"cnode2-{number:03}" for number in pair] for pair in failed]
    assert "8 hosts are slow at the same slot, 0000:9d:00.0" in found["notes"][0]
    assert found["undecided"] == ["cnode2-008"]
    assert hostfile.read_text().split() == [f"cnode2-{number:03}" for number in (1, 5, 7, 10, 11, 13, 14, 15)]
    with Store() as store:
        run = store.get(found["run"])
    assert (run.kind, run.status, len(run.diagnosis.suspects)) == ("diagnose", "failed", 8)


def test_the_real_healthy_sweep():
    done = clusterctl("diagnose", "--logs", shared("corpus/pairwise/healthy"))
    assert "no slow part found" in done.stdout
    assert "healthy    cnode3-[002-011]" in done.stdout


def test_both_real_sweeps_together_give_the_same_findings():
    assert blamed(judge_folder(shared("corpus/pairwise"))) == blamed(
        judge_folder(shared("corpus/pairwise/faulty"))
    )


CASES = {
    "healthy": ({}, {}, set()),
    "healthy and noisy": ({}, {"noise": 0.08, "hosts": 12}, set()),
    "a host with eight GPUs": ({"g3": 0.8}, {}, {"host g3"}),
    "a GPU that never runs apart from the others": ({("g3", SLOT): 0.5}, {}, {"host g3"}),
    "a host, on whichever GPU": ({"g3": 0.5}, {"gpus": 1, "rotate": True}, {"host g3"}),
    "a GPU, among changing companions": (
        {("g3", SLOT): 0.5},
        {"gpus": 4, "rotate": True, "hosts": 16},
        {f"gpu g3 {SLOT}"},
    ),
    "a link": ({("g2", "g5"): 0.5}, {}, {"link g2 g5?"}),
    "two links from one host": ({("g2", "g5"): 0.5, ("g2", "g6"): 0.5}, {}, {"link g2 g5?", "link g2 g6?"}),
    "a host and a link": ({"g0": 0.7, ("g2", "g5"): 0.5}, {}, {"host g0", "link g2 g5?"}),
    "most of the hosts": ({f"g{n}": 0.6 for n in range(5)}, {}, {f"host g{n}" for n in range(5)}),
    "one of three": ({"g1": 0.2}, {"hosts": 3, "noise": 0.001}, {"host g1"}),
    "a host that is slow with most partners": (dict.fromkeys(pairs("01 02 03 04 05"), 0.5), {}, {"host g0"}),
    "a host that always fails": ({"g4": 0}, {}, {"host g4"}),
    "a host just under the threshold": ({"g4": 0.895}, {"noise": 0.015, "hosts": 12}, set()),
    "one pair that is fast": (
        {
            pair: 0.7
            for pair in itertools.combinations([f"g{n}" for n in range(8)], 2)
            if pair != ("g0", "g1")
        },
        {},
        set(),
    ),
    "a ring of pairs": ({"g2": 0.5}, {"pairs": pairs("01 12 23 34 45 56 67 07")}, {"host g2"}),
    "one sample with a good partner": ({"g4": 0.5}, {"pairs": pairs("01 12 23 34")}, {"host g4?"}),
    "each host against one reference": ({"g3": 0.5}, {"pairs": pairs("01 02 03 04 05")}, {"host g3?"}),
    "the hub of two slow pairs": ({"g0": 0.5}, {"pairs": pairs("01 02 34 56")}, {"host g0?"}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES)
def test_the_smallest_explanation(tmp_path, case, seed):
    speeds, form, expected = CASES[case]
    found = judge_folder(sweep(tmp_path, speeds, seed=seed, **form))
    assert blamed(found) == expected
    assert not found.unexplained


def test_the_slowdown_is_the_share_of_bandwidth_lost(tmp_path):
    (suspect,) = judge_folder(sweep(tmp_path, {"g3": 0.7})).suspects
    assert suspect.slowdown == pytest.approx(0.3, abs=0.015)


@pytest.mark.parametrize("seed", range(10))
def test_a_slot_that_is_slow_on_several_hosts_blames_no_partner(tmp_path, seed):
    slow = {(f"g{n}", SLOT): 0.4 for n in range(0, 16, 2)}
    found = judge_folder(sweep(tmp_path, slow, hosts=16, gpus=1, rotate=True, seed=seed))
    assert len(found.suspects) >= 4
    assert {(each.hosts[0], each.device[:10]) for each in found.suspects} <= slow.keys()
    assert "slow at the same slot" in found.notes[0]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("whole_hosts", [False, True])
def test_a_slot_is_named_among_several_gpus_a_host(tmp_path, seed, whole_hosts):
    """Each host uses its own four GPUs in every run, so no host's runs alone separate them."""
    draw, others = random.Random(seed), [slot for slot in SLOTS if slot != SLOT]
    slow = [f"g{n}" for n in range(9)]
    used = {f"g{n}": draw.sample(SLOTS, 4) for n in range(17)}
    used |= {} if whole_hosts else {host: [SLOT, *draw.sample(others, 3)] for host in slow}
    used |= {} if whole_hosts else {f"g{n}": draw.sample(others, 4) for n in range(11, 17)}
    for pair in itertools.combinations(used, 2):
        speed = (40 if set(pair) & set(slow) else 100) * draw.uniform(0.99, 1.01)
        (tmp_path / "-".join(pair)).write_text(log({host: used[host] for host in pair}, speed))
    expected = {f"host {host}" if whole_hosts else f"gpu {host} {SLOT}?" for host in slow}
    assert blamed(judge_folder(tmp_path)) == expected


def test_each_line_of_evidence_has_bandwidths_that_give_its_loss(tmp_path):
    for first, second in pairs("01 02 03 12 13 23"):
        curve = dict(zip(SIZES, (20, 30, 60, 90) if first == "g0" else (70, 80, 90, 100), strict=True))
        (tmp_path / (first + second)).write_text(log({first: SLOTS, second: SLOTS}, curve))
    (suspect,) = judge_folder(tmp_path).suspects
    loss, speed, normal = map(
        float, re.search(r"was (\d+)%.* (\S+) GB/s.* (\S+) is normal", suspect.evidence[0]).groups()
    )
    assert [1 - speed / normal, suspect.slowdown] == pytest.approx([loss / 100] * 2, abs=0.01)


def test_logs_with_a_fabric_name_the_switch_and_its_cabling_fault(tmp_path):
    hosts = [f"node{n}" for n in range(9)]
    slow = dict.fromkeys(itertools.product(hosts[:3], hosts[3:]), 0.5)
    tree = FatTree(size=3, rails=1).unplug(("leaf0-0", 6))
    (tmp_path / "dump").write_text(tree.text())
    flags = "--logs", sweep(tmp_path / "logs", slow, hosts=hosts), "--fabric", tmp_path / "dump"
    found = clusterctl_json("diagnose", *flags, "--textfile", tmp_path / "out.prom", expect=1)
    (suspect,) = found["suspects"]
    assert (suspect["kind"], suspect["device"], suspect["confirmed"]) == ("switch", "leaf0-0", True)
    assert "in the fabric: leaf0-0 has 3 uplinks" in suspect["evidence"][-1]
    assert 'kind="switch",part="leaf0-0"' in (tmp_path / "out.prom").read_text()


def test_gpus_that_always_ran_together_name_only_their_host(tmp_path):
    sweep(tmp_path / "low", gpus=2)
    for pair in pairs("01 02 03 12 13 23"):
        text = log(dict.fromkeys(pair, SLOTS[2:4]), 50 if "g1" in pair else 100)
        (tmp_path / "-".join(pair)).write_text(text)
    (suspect,) = judge_folder(tmp_path).suspects
    assert (suspect.kind, suspect.hosts) == ("host", ("g1",))
    assert "only with the GPUs 0000:3d:00.0, 0000:63:00.0, which always ran together" in suspect.evidence


@pytest.mark.parametrize(
    ("speeds", "form", "undecided"),
    [
        ({"g0": 0.5}, {"pairs": pairs("01 23 45 67")}, "g0 g1"),
        ({"g0": 0.5, "g1": 0.5, "g2": 0.5}, {"hosts": 5}, "g0 g1 g2"),  # or g3 + g4 was lucky
    ],
)
def test_slow_pairs_that_the_evidence_cannot_place(tmp_path, speeds, form, undecided):
    found = clusterctl_json("diagnose", "--logs", sweep(tmp_path / "logs", speeds, **form), expect=1)
    assert (found["suspects"], found["undecided"]) == ([], undecided.split())
    assert ["g0", "g1"] in found["unexplained"]
    assert "cannot decide" in found["notes"][0]


@pytest.mark.parametrize(("given", "undecided"), [("01", ("g0", "g1")), ("01 02 03", ("g0",))])
def test_a_host_is_not_healthy_by_comparison_with_itself(tmp_path, given, undecided):
    found = judge_folder(sweep(tmp_path, {"g0": 0.1}, pairs=pairs(given)))
    assert (found.suspects, found.undecided) == ((), undecided)


def test_only_like_runs_are_compared(tmp_path):
    sweep(tmp_path / "a", {"g1": 0.5})
    sweep(tmp_path / "b", {"g1": 0.5}, collective="alltoall", usual=30, seed=1)
    sweep(tmp_path / "c/d", gpus=1, usual=20, hosts=["g2", "g3", "g4"])
    sweep(tmp_path / "c/e", hosts=["v0", "v1", "v2"], model="Tesla V100-SXM2-32GB", usual=10)
    sweep(tmp_path / "f", hosts=["g5", "g6", "g7"], sizes=(1024, 2048), usual=0.2)
    found = judge_folder(tmp_path)
    assert (blamed(found), found.undecided, found.failed) == ({"host g1"}, (), ())


def test_sweeps_of_different_lengths_are_compared_where_they_overlap(tmp_path):
    sweep(tmp_path / "long", hosts=4)
    sweep(tmp_path / "short", {"g9": 0.5}, pairs=pairs("09 19"), sizes=SIZES[:2])
    assert blamed(judge_folder(tmp_path)) == {"host g9"}


def test_a_fault_that_one_collective_hides(tmp_path):
    sweep(tmp_path / "a")
    sweep(tmp_path / "b", {"g1": 0.5}, collective="alltoall")
    assert blamed(judge_folder(tmp_path)) == {"host g1"}


def test_logs_that_do_not_name_their_collectives_are_kept_apart(tmp_path):
    sweep(tmp_path / "a", hosts=4)
    sweep(tmp_path / "b", hosts=["g4", "g5", "g6"], collective="reduce_scatter", usual=50)
    for path in tmp_path.glob("*/*"):
        path.write_text(path.read_text().partition("\n")[2])
    assert not judge_folder(tmp_path).faulty


def test_a_group_behind_a_slow_uplink(tmp_path):
    found = judge_folder(
        sweep(tmp_path, dict.fromkeys(itertools.product(("g0", "g1"), [f"g{n}" for n in range(2, 8)]), 0.5))
    )
    assert (blamed(found), len(found.healthy)) == ({"switch g0 g1?"}, 8)
    assert "fast within g[0-1] and within g[2-7], but slow between" in found.suspects[0].evidence[-1]


def test_pairs_that_share_a_switch_do_not_make_the_rest_slow(tmp_path):
    across = {pair: 0.6 for pair in itertools.combinations(range(9), 2) if pair[0] // 3 != pair[1] // 3}
    found = judge_folder(
        sweep(tmp_path, {(f"g{a}", f"g{b}"): speed for (a, b), speed in across.items()}, hosts=9)
    )
    assert not found.faulty
    assert "between g[0-2], g[3-5], g[6-8], which look like switches, are 40% slower" in found.notes[0]


@pytest.mark.parametrize(("again", "expected"), [(0.5, {"link g2 g5"}), (1, set())])
def test_a_second_run_confirms_or_clears_a_link(tmp_path, again, expected):
    sweep(tmp_path, {("g2", "g5"): 0.5})
    sweep(tmp_path / "again", {("g2", "g5"): again}, pairs=pairs("25"), seed=1)
    assert blamed(judge_folder(tmp_path)) == expected


def test_copies_and_stray_files_change_nothing(tmp_path):
    folder = sweep(tmp_path / "logs", {("g2", "g5"): 0.5, ("g0", "g1"): 0})
    shutil.copytree(folder, tmp_path / "backup")
    (tmp_path / "windows.txt").write_text((folder / "job-15.out").read_text(), "utf-16", newline="\r\n")
    (tmp_path / "submit.sh").write_text("mpirun all_reduce_perf -b 8\n")
    (tmp_path / "g3_g4.out").write_text("")
    (tmp_path / "plot.png").write_bytes(bytes(range(256)) * 40)
    (tmp_path / "alone.log").write_text(log({"g1": SLOTS}, 5))
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    found = judge_folder(tmp_path)
    assert (blamed(found), found.failed, len(found.pairs)) == ({"link g2 g5?"}, (("g0", "g1"),), 28)
    assert any("counted once" in note for note in found.notes)
    assert any("alone.log" in note for note in found.notes)


def test_names_of_files_do_not_outrank_their_contents(tmp_path):
    sweep(tmp_path, {"g1": 0.5})
    for number, path in enumerate(sorted(tmp_path.iterdir())):
        path.rename(tmp_path / f"{number}_g6_g7.log")
    assert blamed(judge_folder(tmp_path)) == {"host g1"}


@pytest.mark.parametrize(
    ("text", "by_name"),
    [
        (log({"g1": SLOTS, "g10": SLOTS}, 100, end="wrong"), False),
        (log({"g1": SLOTS, "g10": SLOTS}, 100, end="cut"), False),
        ("", True),
        ("g10: Test CUDA failure common.cu:941 'unknown error'\n", True),
    ],
    ids=["wrong data", "cut off", "empty", "died at once"],
)
def test_failed_pairs_are_listed_apart_and_blame_nobody(tmp_path, text, by_name):
    every = [pair for pair in itertools.combinations(["g0", "g1", "g2", "g10"], 2) if pair != ("g1", "g10")]
    sweep(tmp_path, pairs=every)
    (tmp_path / "pair_g1_g10.out").write_text(text)
    found = judge_folder(tmp_path)
    assert (found.suspects, found.failed) == ((), (("g1", "g10"),))
    assert any("taken from the file name" in note for note in found.notes) == by_name


@pytest.mark.parametrize("text", ["", "g7: Test CUDA failure common.cu:941 'unknown error'\n"])
def test_a_host_on_which_every_job_died_at_its_start(tmp_path, text):
    sweep(tmp_path, hosts=4)
    for number in range(4):
        (tmp_path / f"n2_g{number}_g7.out").write_text(text)
    found = judge_folder(tmp_path)
    assert (blamed(found), len(found.failed)) == ({"host g7"}, 4)


def test_a_missing_pair_is_noted(tmp_path):
    (sweep(tmp_path, hosts=5) / "job-1.out").unlink()
    found = judge_folder(tmp_path)
    assert (found.faulty, found.notes) == (False, ("nearly every pair has a log, but not g0 + g2",))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "give either a PLAYBOOK or --logs"),
        (["play.yaml", "--logs", "."], "give either a PLAYBOOK or --logs"),
        (["--logs", "absent"], "does not exist"),
        (["--logs", "."], "no log here holds a run over two hosts"),
        (["--logs", ".", "--all-pairs"], "--all-pairs goes with a PLAYBOOK"),
        (["--logs", ".", "--threshold", "0.1"], "write it like 10%"),
        (["--logs", ".", "--hostfile", "absent/hosts"], "the folder absent does not exist"),
    ],
)
def test_mistakes(tmp_path, args, message):
    assert message in clusterctl("diagnose", *args, cwd=tmp_path, expect=2).stderr


@pytest.mark.slow
def test_suspects_and_cabling_faults_reach_a_real_pushgateway(tmp_path):
    (tmp_path / "dump").write_text(faulty().text())
    clusterctl("fabric", "lint", tmp_path / "dump", expect=1)
    with pushgateway() as gateway:
        for speeds, expected in (({"g1": 0.4}, {"g1": pytest.approx(0.6, abs=0.02)}), ({}, {})):
            folder = sweep(tmp_path / "sweep", speeds, hosts=5)
            clusterctl("diagnose", "--logs", folder, "--push", gateway, expect=len(speeds))
            page = Exposition(fetch(f"http://{gateway}/metrics"))
            assert page.by("hosts", "diagnosis_suspect_slowdown_ratio", confirmed="true") == expected
            assert len(page.find("fabric_fault")) == len(FAULTS)
