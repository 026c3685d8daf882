"""Jobs on the test bed: a real Ray node a host, and no sshd."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.bed import Bed
from tests.fleet.local import signal_masks
from tests.fleet.on_bed import Applying, agents, guards, memory_mb, playbook
from tests.support import ROOT, torch_python, wait_until

pytestmark = pytest.mark.slow

FAMILIES = ["mpich", "openmpi4", "openmpi5", "intel"]
MPI = {"per_host": 1, "launcher": "mpi"}


def test_the_main_playbook_runs_unchanged_on_three_hosts(cluster):
    assert not [each for host in cluster.hosts for each in cluster.processes(host) if each.name == "sshd"]
    (step,) = cluster.clusterctl_json("apply", ROOT / "playbooks/allreduce.yaml", "--hosts", "n[2-4]")[
        "steps"
    ]
    assert (step["result"]["verdict"], step["result"]["ranks"]) == ("valid", 6)
    assert [each["host"] for each in step["result"]["devices"]] == ["n2", "n2", "n3", "n3", "n4", "n4"]
    assert [(rank["host"], rank["exit_code"]) for rank in step["ranks"][::2]] == [
        ("n2", 0),
        ("n3", 0),
        ("n4", 0),
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_compiled_program_with_uneven_ranks_and_each_way_to_fail(cluster, ring, tmp_path, family):
    (tmp_path / "hosts").write_text("n3 slots=2\nn1 slots=1\nn2 slots=3\n")
    endings = {
        "exit": "rank 2 on n3 exited with status 7",
        "crash": "rank 2 on n3 was killed by SIGSEGV",
        "abort": "rank 2 on n3 failed: it called MPI_Abort with code 5",
    }
    program = str(ring(family))
    good = {
        "hosts": str(tmp_path / "hosts"),
        "ranks": MPI | {"per_host": "slots"},
        "env": {"TAG": "{{ host.name }}/{{ rank.local }}"},
        "run": [program],
    }
    bad = [{"ranks": MPI, "keep_going": True, "run": [program, how, 2]} for how in endings]
    strays = cluster.strays()
    steps = cluster.clusterctl_json("apply", playbook(cluster, good, *bad), expect=1)["steps"]

    log = cluster.clusterctl("runs", "logs", "last").stdout
    assert steps[0]["status"] == "ok", steps[0]["error"]
    assert sorted(rank["host"] for rank in steps[0]["ranks"]) == ["n1", "n2", "n2", "n2", "n3", "n3"]
    for each in steps[0]["ranks"]:
        assert (
            f"rank {each['rank']} of 6 on {each['host']}: sum 15, tag {each['host']}/{each['local_rank']}"
            in log
        )
    assert [step["error"].splitlines()[0] for step in steps[1:]] == list(endings.values())
    assert "rank 2 is about to exit" in steps[1]["error"]
    assert cluster.strays() == strays
    assert not list(cluster.folder.glob("hosts/*/run/mpi-*"))


def test_a_rank_that_leaves_without_finalize_does_not_hang_hydra(cluster, ring):
    step = {"ranks": MPI | {"per_host": 2}, "run": [str(ring("mpich")), "vanish", 2]}
    said = Applying(cluster, playbook(cluster, step, hosts="n[1-2]")).ends(1)
    assert "rank 2 on n2 failed: it exited with status 0 while the others still needed it" in said


def test_hosts_whose_programs_use_different_mpis_are_refused(cluster, ring):
    for host, family in (("n1", "mpich"), ("n2", "openmpi4")):
        shutil.copy(ring(family), cluster.path(host, cluster.private / "mixed"))
    step = {"ranks": MPI, "run": [str(cluster.private / "mixed")]}
    said = " ".join(Applying(cluster, playbook(cluster, step, hosts="n[1-2]")).ends(1).split())
    assert re.search(r"same MPI at the same path \(n1: MPICH 5, .*; n2: Open MPI 4", said)


def test_a_torchrun_style_script_runs_as_it_is(cluster):
    script = (
        "import torch, torch.distributed as d; d.init_process_group('gloo'); t = torch.ones(1)\n"
        "d.all_reduce(t); print('total', int(t)); d.destroy_process_group()"
    )
    step = {"ranks": {"per_host": 1}, "run": [torch_python(), "-c", script]}
    assert "total 2" in Applying(cluster, playbook(cluster, step, hosts="n[2-3]")).ends(0)


def test_ranks_inherit_nothing_of_rays(cluster):
    leaks = "$(env | grep -cE '^(RAY_|MALLOC_|OMP_NUM|CLUSTERCTL_TOKEN)')"
    command = f"echo nice=$(nice) oom=$(cat /proc/self/oom_score_adj) leaks={leaks}"
    own = cluster.run("n2", ["bash", "-c", command]).stdout.strip()
    steps = {"shell": command}, {"run": ["grep", "^Sig[BI]", "/proc/self/status"]}
    said = Applying(cluster, playbook(cluster, *steps, hosts="n2")).ends(0)
    assert own in said
    assert signal_masks(said) == [0, 0]


def test_an_agent_is_reused_and_replaced_without_harm_to_a_running_job(cluster, tmp_path):
    versions = []
    for name in ("old", "new"):
        shutil.copytree(ROOT / "clusterctl", tmp_path / name / "clusterctl")
        (tmp_path / name / "clusterctl/difference.py").write_text(f"# {name}\n")
        versions.append({"cwd": tmp_path / name})
    old, new = versions
    quick = playbook(cluster, {"run": ["true"]}, hosts="n5")
    Applying(cluster, quick, **old).ends(0)
    (first,) = wait_until(lambda: len(found := agents(cluster, "n5")) == 1 and found, what="one agent")

    waiting = f"echo started; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    running = Applying(cluster, playbook(cluster, {"shell": waiting}, hosts="n5"), **old)
    wait_until(lambda: "started" in running.said)
    assert agents(cluster, "n5") == [first]

    Applying(cluster, quick, **new).ends(0)
    (second,) = set(agents(cluster, "n5")) - {first}
    (tmp_path / "go").touch()
    running.ends(0)
    wait_until(
        lambda: agents(cluster, "n5") == [second] and len(guards(cluster, "n5")) == 2, what="the old to go"
    )
    (guard,) = {each.argv[-1] for each in cluster.processes("n5") if each.pid in guards(cluster, "n5")}
    assert (cluster.path("n5", guard).parent.parent / "difference.py").read_text() == "# new\n"


def test_a_flood_of_output_grows_no_process(cluster):
    def peaks(megabytes):
        step = {"shell": f"head -c {megabytes}000000 <(yes {'x' * 999})"}
        applying = Applying(cluster, playbook(cluster, step, hosts="n4"), stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(applying.process.pid, 0)
        assert status == 0, applying.said
        on_host = [*agents(cluster, "n4"), *guards(cluster, "n4")]
        return {"controller": usage.ru_maxrss / 1024} | {pid: memory_mb(pid) for pid in on_host}

    before, after = peaks(1), peaks(300)
    growth = {who: after[who] - before[who] for who in before.keys() & after.keys()}
    assert len(growth) >= 4 and max(growth.values()) < 30, growth
    cluster.wipe()


LOCKER = """
import sys
from clusterctl.fleet.fleet import open_fleet
name, rounds, *hosts = sys.argv[1:]
with open_fleet(None, run_id=name) as fleet:
    hosts = [host.name for host in fleet.attach(hosts).hosts]
    print("attached", flush=True)
    for _ in range(int(rounds)):
        with fleet.exclusive(hosts, wait_s=100, on_wait=lambda text: print(text, flush=True)):
            print("held", flush=True)
            sys.stdin.readline()
"""


def locker(bed, name, rounds, *hosts):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = bed.popen("n1", [sys.executable, "-c", LOCKER, name, rounds, *hosts], **pipes)
    assert process.stdout.readline() == "attached\n"
    return process


def test_a_benchmark_names_the_holder_and_can_wait_out_a_killed_one(cluster):
    holder = locker(cluster, "first", 1, "n2")
    assert holder.stdout.readline() == "held\n"
    bench = playbook(
        cluster,
        {"ranks": {"per_host": 1}, "bench": {"collective": "all_reduce", "sizes": {"from": 8, "to": 8}}},
        hosts="n[1-2]",
    )
    assert "n2: in use by run first of" in Applying(cluster, bench).ends(1)
    waiting = Applying(cluster, bench, "--wait", "2m")
    wait_until(lambda: "waiting for n2: in use by run first" in waiting.said)
    holder.kill()
    waiting.ends(0)


def test_runs_that_want_the_same_hosts_in_other_orders_never_deadlock(cluster):
    wanted = [("n1", "n2", "n3"), ("n3", "n2", "n1"), ("n3", "n1")]
    lockers = [locker(cluster, f"run{index}", 20, *hosts) for index, hosts in enumerate(wanted)]
    for each in lockers:
        each.stdin.close()
    assert [(each.stdout.read().count("held\n"), each.wait()) for each in lockers] == [(20, 0)] * 3


def test_a_lock_holds_between_two_embedded_runs():
    with Bed(1) as bed:
        first = locker(bed, "first", 1, "n1")
        assert first.stdout.readline() == "held\n"
        second = locker(bed, "second", 1, "n1")
        assert second.stdout.readline().startswith("waiting for n1: in use by run first")
        assert (first.communicate("\n")[0], second.communicate("\n")[0]) == ("", "held\n")
