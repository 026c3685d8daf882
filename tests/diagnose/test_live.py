"""`diagnose PLAYBOOK` on the test bed: real MPI over shaped links, and a stand-in where GPUs are needed."""

import itertools
import json
import re
import signal
import subprocess

import pytest

from clusterctl.store import Store
from tests.fabric.trees import FatTree
from tests.support import CLUSTERCTL, wait_until

pytestmark = pytest.mark.slow

PLAYBOOK = """version: 1
steps:
  - name: pair
    ranks: {per_host: 1}
    bench: {tool: mpi, sizes: 512K, iters: 4, warmup: 1}
"""


@pytest.fixture
def shaped(cluster, tmp_path):
    """The hosts share a few cores, so their links must be slower than those to be what is measured."""
    for host in cluster.hosts:
        cluster.throttle(host, "100mbit")
    (tmp_path / "pair.yaml").write_text(PLAYBOOK)
    return tmp_path / "pair.yaml"


def confirmed(found):
    return [(each["kind"], each["hosts"], each["device"]) for each in found["suspects"] if each["confirmed"]]


@pytest.mark.alone
def test_a_throttled_host_alone_is_confirmed_in_three_rounds(cluster, shaped, tmp_path):
    cluster.throttle("n4", "10mbit")
    found = cluster.clusterctl_json("diagnose", shaped, "--hostfile", tmp_path / "hosts", expect=1)
    assert confirmed(found) == [("host", ["n4"], None)]
    assert (len(found["suspects"]), found["rounds"], found["failed"]) == (1, 3, [])
    assert 0.6 < found["suspects"][0]["slowdown"] < 0.98
    assert (tmp_path / "hosts").read_text().split() == found["healthy"]
    assert sorted(found["healthy"] + found["undecided"]) == ["n1", "n2", "n3", "n5"]
    with Store(cluster.home) as store:
        run = store.get(found["run"])
    assert (run.kind, run.diagnosis.suspects[0].hosts, len(found["pairs"])) == ("diagnose", ("n4",), 6)
    assert len(run.steps) >= 6  # and the controls, if the machine's speed changed


@pytest.mark.alone
def test_all_pairs_reports_a_throttled_link(cluster, shaped):
    cluster.throttle_link("n2", "n5", "10mbit")
    found = cluster.clusterctl_json("diagnose", shaped, "--all-pairs", expect=1)
    assert confirmed(found) == [("link", ["n2", "n5"], None)]
    assert len({tuple(each["hosts"]) for each in found["pairs"]}) == 10


def test_healthy_hosts_one_pair_at_a_time(cluster, standin):
    found = cluster.clusterctl_json("diagnose", standin(per_host=1), "--hosts", "n[1-4]", "--parallel", 1)
    assert (found["suspects"], found["healthy"]) == ([], ["n1", "n2", "n3", "n4"])
    with Store(cluster.home) as store:
        steps = store.get(found["run"]).steps
    for before, after in itertools.pairwise(steps):
        assert before.started_at + before.duration_s <= after.started_at + 0.05


@pytest.mark.parametrize(
    ("part", "wire", "kind", "device", "words"),
    [
        ("1", "none", "gpu", "0000:2a:00.0", "is normal"),
        ("mlx5_0", "n2:mlx5_0", "nic", "mlx5_0", "perftest is 75% slower here too"),
        ("mlx5_1", "none", "nic", "mlx5_1", "perftest is normal here"),
    ],
)
def test_a_slow_host_is_narrowed_to_its_part(cluster, standin, part, wire, kind, device, words):
    playbook = standin(f"env: {{FAULT: 'n2:{part}:0.4', WIRE_FAULT: '{wire}'}}")
    found = cluster.clusterctl_json("diagnose", playbook, "--hosts", "n[1-3]", expect=1)
    assert confirmed(found) == [(kind, ["n2"], device)]
    assert found["suspects"][0]["slowdown"] == pytest.approx(0.6, abs=0.02)
    assert found["healthy"] == ["n1", "n3"]
    assert words in found["suspects"][0]["evidence"][-1]


def test_a_slow_uplink_is_narrowed_to_its_rails_leaf(cluster, standin, tmp_path):
    text = FatTree(size=2).text(lambda name: re.sub(r"node(\d)", lambda found: f"n{int(found[1]) + 1}", name))
    (tmp_path / "dump").write_text(text)
    playbook = standin("env: {UPLINK: 'n1,n2:mlx5_1:0.4'}")
    found = cluster.clusterctl_json("diagnose", playbook, "--fabric", tmp_path / "dump", expect=1)
    assert confirmed(found) == [("switch", ["n1", "n2"], "leaf0-1")]


@pytest.mark.parametrize(("effect", "words"), [("hang", "timed out"), ("crash", "failed")])
def test_a_hang_or_a_crash_is_evidence(cluster, standin, effect, words):
    playbook = standin(f"env: {{FAULT: 'n1:all:{effect}'}}", per_host=1)
    flags = "--timeout", "6s" if effect == "hang" else "2m", "--max-rounds", 2 if effect == "hang" else 3
    found = cluster.clusterctl_json(
        "diagnose", playbook, "--hosts", "n[1-4]", "--no-narrow", *flags, expect=1
    )
    assert confirmed(found) == [("host", ["n1"], None)]
    assert found["suspects"][0]["slowdown"] == 1
    assert words in found["suspects"][0]["evidence"][0]
    assert len(found["failed"]) >= 2
    assert all("n1" in pair for pair in found["failed"])


def test_drain_takes_out_the_confirmed_host_alone(cluster, standin):
    playbook = standin("env: {FAULT: 'n3:all:0.3'}", per_host=1)
    try:
        found = cluster.clusterctl_json(
            "diagnose", playbook, "--hosts", "n[1-4]", "--no-narrow", "--drain", expect=1
        )
        drained = {
            each["name"]: each["drained"]
            for each in cluster.clusterctl_json("nodes")["nodes"]
            if each["drained"]
        }
    finally:
        cluster.clusterctl("nodes", "resume", "n3", expect=None)
    assert drained == {"n3": f"Host n3 is 70% slower than the others (run {found['run']})"}


def test_an_interruption_blames_nobody(cluster, standin):
    playbook = standin("env: {FAULT: 'n1:all:hang'}", per_host=1)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = cluster.popen("n1", [*CLUSTERCTL, "diagnose", playbook, "--json"], **pipes)
    wait_until(lambda: any("standin.py" in each.command for each in cluster.processes("n2")), 200)
    process.send_signal(signal.SIGINT)
    found = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, found["status"], found["suspects"], found["failed"]) == (
        130,
        "interrupted",
        [],
        [],
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--hosts", "n1"], "this step has 1 host"),
        (["--step", "pairs"], "did you mean 'pair'?"),
        (["--group-by", "row"], "no host has the label 'row'"),
        (["--group-by", "rack", "--hosts", "n[3-4]"], "no two hosts are alike"),
    ],
)
def test_mistakes(cluster, shaped, args, message):
    assert message in cluster.clusterctl("diagnose", shaped, *args, expect=2).stderr
