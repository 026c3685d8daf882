"""clusterctl inside jobs of a real Slurm."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.fleet.cluster.slurm_bed import NOBODY, SlurmBed
from tests.support import ROOT, need, wait_until

pytestmark = pytest.mark.slow

SHOW = (
    "echo $RANK $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS $(hostname) $(id -u) >>$HOME/ranks"
)


@pytest.fixture(scope="module")
def bed():
    with SlurmBed() as bed:
        yield bed.start()


@pytest.fixture
def slurm(bed):
    yield bed
    bed.run("n1", ["scancel", "--partition=all"])


def playbook(bed, *steps):
    (bed.work / "p.yaml").write_text(json.dumps({"steps": steps}, default=str))
    return bed.work / "p.yaml"


def taken(bed, uid=0):
    path = bed.work / f"{uid}/ranks"
    lines = sorted(path.read_text().splitlines())
    path.unlink()
    return lines


def nothing_is_left(bed):
    try:
        wait_until(lambda: not bed.leftovers(), 30)
    finally:
        assert bed.leftovers() == []


@pytest.mark.parametrize("uid", [0, NOBODY], ids=["root", "a plain user"])
def test_a_plain_apply_uses_the_allocation_and_leaves_nothing(slurm, uid):
    bench = {"collective": "all_reduce", "tool": "mpi", "sizes": {"from": "1K", "to": "1K"}}
    steps = [{"name": "show", "shell": SHOW}, {"name": "mpi", "bench": bench}]
    path = playbook(slurm, {"name": "all", "ranks": {"per_host": "auto"}, "steps": steps})
    job = slurm.sbatch("-N3", "--ntasks-per-node=2", "--wrap", f"clusterctl apply {path}", uid=uid)
    state, log = slurm.finish(job)
    assert state == "COMPLETED" and not re.search(r"srun|slurmstepd|error:|Traceback", log), log
    assert taken(slurm, uid) == [f"{n} {n} {n % 2} {n // 2} 6 n{n // 2 + 1} {uid}" for n in range(6)]
    nothing_is_left(slurm)


def test_the_script_with_a_short_export_list_passes_on_a_failure(slurm):
    path = playbook(slurm, {"name": "fail", "shell": "[ $(hostname) != n2 ]"})
    job = slurm.sbatch(
        "-N2", "--export=PATH,HOME,CLUSTERCTL_RUNTIME_DIR", ROOT / "playbooks/deploy/slurm.sbatch", path
    )
    state, log = slurm.finish(job)
    assert state == "FAILED" and "n2" in log and "srun" not in log, log
    nothing_is_left(slurm)


def test_from_a_login_node_ranks_stay_within_the_jobs_cpus_and_gpus(slurm):
    need(len(os.sched_getaffinity(0)) > 1, "needs two CPUs")
    words, options = slurm.user()
    other = slurm.sbatch("-wgpu2", "--gpus=1", "--wrap", "sleep 600")
    cpus = "$(taskset -cp $$ | cut -d: -f2)"
    show = f"echo $(hostname) {cpus} $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK >>$HOME/ranks"
    path = playbook(slurm, {"name": "show", "ranks": {"per_host": "slots"}, "shell": show})
    wait_until(lambda: slurm.states()[1][0] == "mixed")
    flags = ["-wgpu[2-3]", "--ntasks=3", "--cpus-per-task=1", "--gpus-per-task=1"]
    done = slurm.run("n1", [*words, "salloc", *flags, "clusterctl", "apply", path], **options)
    slurm.run("n1", ["scancel", other])
    assert taken(slurm) == ["n2 1 1 1", "n3 0 0 1", "n3 1 0 1"]
    assert "has 1 to 2 GPUs on each node" in done.stdout
    nothing_is_left(slurm)


@pytest.mark.parametrize("flags", ["--gpus=4", "--ntasks-per-node=2 --gpus-per-task=1"])
def test_each_node_has_all_of_the_jobs_gpus(slurm, flags):
    job = slurm.sbatch("-N2", *flags.split(), "--wrap", "clusterctl exec printenv CUDA_VISIBLE_DEVICES")
    assert slurm.finish(job) == ("COMPLETED", "n[1-2] | 0,1\n")


def test_hosts_still_choose_and_a_task_of_srun_stays_on_its_own_host(slurm):
    path = playbook(slurm, {"name": "show", "ranks": {"per_host": 1}, "shell": SHOW})
    script = f"clusterctl apply {path} --hosts $SLURM_JOB_NODELIST!gpu1 && srun clusterctl apply {path}"
    state, log = slurm.finish(slurm.sbatch("-N2", "--wrap", script))
    assert state == "COMPLETED", log
    assert taken(slurm) == [f"0 0 0 0 1 {host} 0" for host in ("n1", "n2", "n2")]


def test_a_running_cluster_wins(slurm):
    script = (
        "clusterctl up --ip $(hostname -I) >/dev/null; clusterctl exec hostname; clusterctl down >/dev/null"
    )
    assert slurm.finish(slurm.sbatch("-N2", "--wrap", script)) == ("COMPLETED", "n1 | n1\n")
    slurm.run("n1", ["sh", "-c", 'rm -r "$0"/0/.local "$1"/run-0', slurm.work, slurm.folder / "local/tmp"])


def test_a_node_that_cannot_start_fails_the_job_at_once(slurm):
    blocked = slurm.path("n2", slurm.private / "run")
    blocked.touch()
    script = f"CLUSTERCTL_RUNTIME_DIR={slurm.private}/run clusterctl exec true"
    state, log = slurm.finish(slurm.sbatch("-N2", "--wrap", script))
    blocked.unlink()
    assert state == "FAILED" and "cannot start on the nodes of Slurm job" in log and "gpu2: " in log, log
    nothing_is_left(slurm)


@pytest.mark.parametrize("why", ["it was cancelled", "it reached its time limit"])
def test_when_slurm_ends_the_job_no_host_is_accused(slurm, why):
    program = "import mpi4py.MPI, time; print('ready', flush=True); time.sleep(600)"
    step = {
        "name": "work",
        "ranks": {"per_host": 2, "launcher": "mpi"},
        "run": [sys.executable, "-c", program],
    }
    logs = {"name": "logs", "fetch": "*.log", "always": True}
    job = slurm.sbatch(
        "-N3", ROOT / "playbooks/deploy/slurm.sbatch", playbook(slurm, step | {"retries": 2}, logs)
    )
    wait_until(lambda: "| ready" in slurm.log(job), 120, "the ranks")
    shorten = ["scontrol", "update", f"JobId={job}", "EndTime=now+1"]
    slurm.run("n1", ["scancel", job] if "cancelled" in why else shorten)
    _, log = slurm.finish(job)
    assert f"Slurm ended job {job}: {why}" in log and not re.search(r"lost|killed|attempt|Traceback", log), (
        log
    )
    _, options = slurm.user()
    run = json.loads(slurm.clusterctl("runs", "show", "last", "--json", expect=None, **options).stdout)
    assert (run["status"], run["error"]) == ("interrupted", f"Slurm ended job {job}: {why}")
    assert "failed" not in [each["status"] for each in run["steps"][0]["outcomes"]]
    nothing_is_left(slurm)


def test_a_signal_ahead_of_the_limit_stops_the_run_in_order(slurm):
    work = {"name": "work", "shell": "echo ready; sleep 600"}
    path = playbook(slurm, work, {"name": "save", "always": True, "ranks": {"per_host": 1}, "shell": SHOW})
    job = slurm.sbatch("-N2", "--wrap", f"exec clusterctl apply {path}")
    wait_until(lambda: "| ready" in slurm.log(job), 120, "the ranks")
    slurm.run("n1", ["scancel", "--batch", "--signal=TERM", job])
    state, log = slurm.finish(job)
    assert (state, len(taken(slurm))) == ("FAILED", 2) and "interrupted" in log, log
    nothing_is_left(slurm)


@pytest.fixture
def fault(slurm):
    """Gives a host a dead disk, as its kernel would show one, or takes the disk away."""
    clusterctl = Path(sys.executable).with_name("clusterctl")
    (slurm.etc / "slurm-health.conf").write_text(f"CLUSTERCTL={clusterctl}\nHOME={slurm.work}/root\n")
    script = (
        "mount -t tmpfs class /sys/class; cd /sys/class; mkdir -p nvme/nvme0; echo dead >nvme/nvme0/state"
    )

    def fault(host, present=True):
        slurm.run(host, ["sh", "-ec", script] if present else ["umount", "/sys/class"])

    yield fault
    slurm.configure()
    for host in slurm.hosts:
        slurm.run(
            host,
            ["sh", "-c", "umount /sys/class; scontrol update nodename=gpu${0#n} state=resume", host],
            expect=None,
        )


def test_the_health_check_drains_and_resumes_and_respects_a_person(slurm, fault):
    def check(host, expect):
        argv = ["env", "-i", f"SLURMD_NODENAME=gpu{host[1:]}", "/etc/slurm/slurm-health.sh"]
        return slurm.run(host, argv, expect=expect).stderr

    idle, by_a_person = ("idle", "none"), ("drained", "new cables")
    fault("n2")
    slurm.configure(HealthCheckProgram="/etc/slurm/slurm-health.sh", HealthCheckInterval=5)
    wait_until(lambda: slurm.states()[1][0] == "drained", 120, "the health check")
    assert re.fullmatch(r"clusterctl: .*nvme0.*", slurm.states()[1][1])
    slurm.configure()

    fault("n1")
    assert "1 of 3 nodes are already" in check("n1", 0) and slurm.states()[0] == idle
    fault("n1", present=False)
    fault("n2", present=False)
    check("n2", 0)
    wait_until(lambda: slurm.states() == [idle] * 3)

    slurm.run("n1", ["scontrol", "update", "nodename=gpu3", "state=drain", "reason=new cables"])
    fault("n3")
    check("n3", 1)
    fault("n3", present=False)
    check("n3", 0)
    assert slurm.states() == [idle, idle, by_a_person]

    (slurm.etc / "slurm-health.conf").write_text("CLUSTERCTL=/absent\n")
    assert "was not checked" in check("n1", 0) and slurm.states()[0] == idle


def test_the_prolog_keeps_a_job_off_a_bad_node(slurm, fault):
    fault("n2")
    slurm.configure(Prolog="/etc/slurm/slurm-prolog.sh")
    assert slurm.finish(slurm.sbatch("-wgpu1", "--wrap", "hostname")) == ("COMPLETED", "n1\n")
    job = slurm.sbatch("-wgpu2", "--wrap", "hostname")
    wait_until(lambda: slurm.states()[1][0] == "drained", 120, "the prolog")
    assert re.fullmatch(r"clusterctl: .*nvme0.*", slurm.states()[1][1]) and "n2" not in slurm.log(job)
