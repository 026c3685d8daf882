"""Whatever is killed or cut, no process of a job survives 15 s, and the next apply works.

Each case has two jobs on the same hosts: a script that ignores TERM and leaves a daemon, and an MPI program.
"""

import signal
import time

import pytest

from tests.bed import Bed
from tests.fleet.on_bed import Applying, agents, guards, playbook
from tests.support import signal_each, wait_until

pytestmark = pytest.mark.slow

HOSTS = ("n2", "n3")
SCRIPT = "trap '' TERM; sleep 987 & (setsid env -i sleep 987 >/dev/null 2>&1 &); sleep 987"
SLEEPERS = 4  # a host: the script's three, and the daemon that the MPI rank starts


def of_jobs(bed, hosts=HOSTS):
    marks = ("sleep 987", " hang", "shim.py", "hydra", "orted", "mpirun", "/tunnel-")
    return [
        each.command
        for host in hosts
        for each in bed.processes(host)
        if any(mark in each.command for mark in marks)
    ]


def kill_controllers(bed, applies):
    signal_each([each.process.pid for each in applies], signal.SIGKILL)


FAULTS = {
    "controller": (kill_controllers, "mpich", None),
    "agent": (lambda bed, _: signal_each(agents(bed, "n3"), signal.SIGKILL), "openmpi4", "lost the host"),
    "frozen agent": (lambda bed, _: signal_each(agents(bed, "n3"), signal.SIGSTOP), "mpich", "not answered"),
    "guard": (lambda bed, _: signal_each(guards(bed, "n3"), signal.SIGTERM), "mpich", "guard of this job"),
    "raylet": (lambda bed, _: bed.kill("n3", "raylet"), "mpich", "lost the host"),
    "cable": (lambda bed, _: bed.cut("n3"), "openmpi4", "lost the host"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_survivors(cluster, ring, fault):
    strike, family, message = FAULTS[fault]
    steps = (
        {"ranks": {"per_host": 1}, "shell": SCRIPT},
        {"ranks": {"per_host": 1, "launcher": "mpi"}, "run": [str(ring(family)), "hang"]},
    )
    applies = [Applying(cluster, playbook(cluster, step, hosts=",".join(HOSTS))) for step in steps]
    wait_until(lambda: of_jobs(cluster).count("sleep 987") == SLEEPERS * len(HOSTS), 120, "the jobs to start")

    strike(cluster, applies)
    deadline = time.monotonic() + 15
    while (survivors := of_jobs(cluster)) and time.monotonic() < deadline:
        time.sleep(0.25)
    assert survivors == []

    for each in applies if message else ():
        said = " ".join(each.ends(1).split())
        assert "rank 1 on n3 failed" in said and message in said
    cluster.reset()
    if fault == "raylet":
        cluster.revive()
    Applying(cluster, playbook(cluster, {"run": ["true"]}, hosts=",".join(HOSTS))).ends(0)


def test_a_killed_head_ends_a_run_that_has_no_part_on_its_host():
    step = {"ranks": {"per_host": 1}, "shell": SCRIPT, "retries": 1}
    with Bed(2) as bed:
        applying = Applying(bed.up(), playbook(bed, step, hosts="n2"), host="n2")
        wait_until(lambda: of_jobs(bed, ["n2"]).count("sleep 987") == 3, 120, "the job to start")
        bed.kill("n1", "gcs_server")
        wait_until(lambda: not of_jobs(bed, ["n2"]), 15, "the job's processes to end")
        assert f"head at {bed.address} does not answer" in " ".join(applying.ends(1).split())


def test_a_host_that_vanishes_fails_only_its_own_command_and_is_then_left_out(cluster):
    command = "echo up on $(hostname); until [ -e $GO ]; do sleep 0.1; done"
    go = cluster.folder / "launching-go"
    applying = Applying(
        cluster, playbook(cluster, {"shell": command, "env": {"GO": str(go)}}, hosts="n[4-5]"), "--json"
    )
    wait_until(lambda: any("GO ]" in each.command for each in cluster.processes("n5")))
    cluster.cut("n5")
    go.touch()

    quick = playbook(cluster, {"run": ["true"]}, hosts="n[4-5]")
    refused, skipping = Applying(cluster, quick), Applying(cluster, quick, "--skip-unreachable")
    assert "n5: its Ray node does not answer" in refused.ends(3)
    assert "n5" in skipping.ends(0)
    said = applying.ends(1)
    assert "n5: lost the host: it has not answered" in said
    assert '"exit_code": 0' in said
