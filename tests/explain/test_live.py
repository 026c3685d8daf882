"""`explain RUN`, `stall` and `timeout` on real jobs: torch on gloo, MPI, and a stand-in for NCCL's RAS."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clusterctl.explain import collect
from clusterctl.fleet.agent.evidence import JobEvidence
from tests.explain.reports import as_json, as_text, seat
from tests.support import CLUSTERCTL, ROOT, need_program, torch_python, wait_until

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("job.py")


class Training:
    """tests/explain/job.py on n1 to n3, one rank each."""

    def __init__(self, bed, folder, argv, keys="", launcher="env", pause=0.2):
        self.bed, self.folder = bed, folder
        folder.mkdir(exist_ok=True)
        (folder / "pause").write_text(str(pause))
        playbook = folder / "train.yaml"
        playbook.write_text(f"""
version: 1
name: {folder.name}
hosts: n[1-3]
steps:
  - name: train
    ranks: {{per_host: 1, launcher: {launcher}}}
    env: {{GLOO_SOCKET_IFNAME: eth0, PYTHONPATH: {ROOT}}}
    run: {json.dumps(list(map(str, argv)))}
    {keys}
""")
        self.process = bed.popen("n1", [*CLUSTERCTL, "apply", playbook, "--json"], stdout=subprocess.PIPE)

    def steps(self):
        return len(list(self.folder.glob("step-*")))

    def runs_on(self, steps=3):
        wanted = self.steps() + steps
        wait_until(lambda: self.process.poll() is not None or self.steps() >= wanted, 200, "more steps")
        assert self.process.poll() is None, self.process.stdout.read()

    def strike(self, fault):
        (self.folder / "struck").unlink(missing_ok=True)
        (self.folder / fault).touch()
        wait_until((self.folder / "struck").exists, 200, "the fault")

    def explain(self):
        return self.bed.clusterctl_json("explain", f"{self.folder.name}@last", host="n4", expect=None)

    def hang(self):
        """A job that has only just stopped still counts as running."""
        return wait_until(lambda: (found := self.explain())["state"] != "running" and found, 60, "a verdict")

    def pid(self, host):
        [pid] = [
            each.pid
            for each in self.bed.processes(host)
            if str(JOB) in each.command and "apply" not in each.command
        ]
        return pid

    def signal(self, host, number):
        os.kill(self.pid(host), number)

    def result(self):
        return json.loads(self.process.communicate(timeout=200)[0])["steps"][-1]


def culprits(found):
    return [(each["rank"], each["host"]) for each in found["culprits"]]


def test_a_live_gloo_job_is_explained_and_not_harmed(cluster, tmp_path):
    job = Training(cluster, tmp_path, [torch_python(), JOB, "gloo", tmp_path])
    job.runs_on()
    found = job.explain()
    assert (found["state"], found["culprits"]) == ("running", [])
    assert [(each["rank"], each["host"], bool(each["pid"])) for each in found["ranks"]] == [
        (0, "n1", True), (1, "n2", True), (2, "n3", True)
    ]  # fmt: skip
    assert found["ranks"][0]["last_line"].startswith("step ")

    job.strike("asleep-1")
    found = job.hang()
    assert (found["state"], culprits(found)) == ("hung", [(1, "n2")])
    assert "ranks 0,2 wait in all_reduce" in found["causes"][0]
    assert "in load_batch (job.py:" in found["culprits"][0]["evidence"]
    assert [each["ranks"] for each in found["stacks"]] == [[1], [0, 2]]
    assert any("ealth" in each and "n2" in each for each in found["causes"])
    assert {each.partition(":")[0] for each in found["missing"]} == {"RAS", "flight recorder"}
    (tmp_path / "asleep-1").unlink()
    job.runs_on()

    job.signal("n3", signal.SIGSTOP)
    found = job.hang()
    assert culprits(found) == [(2, "n3")]
    assert "is stopped" in found["culprits"][0]["evidence"]
    job.signal("n3", signal.SIGCONT)
    job.runs_on()

    job.strike("other-1")
    found = job.hang()
    assert culprits(found) == [(1, "n2")]
    assert "called broadcast, where ranks 0,2 called all_reduce" in found["culprits"][0]["evidence"]

    job.signal("n3", signal.SIGKILL)
    assert culprits(job.result()["explanation"]) == [(2, "n3")]
    found = job.explain()
    assert (found["state"], culprits(found)) == ("failed", [(2, "n3")])
    assert "SIGKILL" in found["causes"][0]


def test_stall_ends_only_jobs_that_are_stuck(cluster, tmp_path):
    """A slow and silent job on gloo runs beside one on MPI in which only rank 0 prints."""
    folder = tmp_path / "gloo"
    # The wrapper prints while torch loads, which can take longer than `stall`.
    chatter = f"(until [ -e {folder}/step-1 ]; do echo loading; sleep 1; done) &"
    argv = ["sh", "-c", f"{chatter} {torch_python()} {JOB} gloo {folder}"]
    folder.mkdir()
    (folder / "quiet").touch()
    silent = Training(cluster, folder, argv, "stall: 5s", pause=2)
    silent.runs_on(1)

    folder, keys = tmp_path / "mpi", "stall: 6s\n    retries: {count: 1, delay: 0s, spares: n5}"
    mpi = Training(cluster, folder, [sys.executable, JOB, "mpi", folder], keys, "mpi", pause=0.5)
    mpi.runs_on(16)
    mpi.strike("asleep-1")
    found = mpi.hang()
    assert culprits(found) == [(1, "n2")]
    assert "wait in MPI_Allreduce." in found["causes"][0]
    wait_until(lambda: any(str(JOB) in each.command for each in cluster.processes("n5")), 100, "the spare")
    (folder / "asleep-1").unlink()
    (folder / "done").touch()
    silent.runs_on(7 - silent.steps())
    silent.strike("asleep-2")
    step = mpi.result()
    assert (step["status"], step["attempts"], sorted(step["hosts"])) == ("ok", 2, ["n1", "n3", "n5"])

    step = silent.result()
    assert (step["status"], step["error_kind"]) == ("failed", "stall")
    assert (step["explanation"]["state"], culprits(step["explanation"])) == ("hung", [(2, "n3")])
    assert "load_batch" in step["error"]
    assert culprits(silent.explain()) == [(2, "n3")]
    assert not cluster.strays()


def test_a_waiting_rank_that_another_tool_traces_is_not_blamed(cluster, tmp_path):
    need_program("strace")
    job = Training(cluster, tmp_path, [sys.executable, JOB, "mpi", tmp_path], launcher="mpi")
    job.runs_on()
    job.strike("asleep-1")
    argv = ["strace", "-o", os.devnull, "-p", str(job.pid("n1"))]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            found = job.hang()
        finally:
            tracer.terminate()
    assert culprits(found) == [(1, "n2")]
    assert any(each.startswith("native frames") and "on n1" in each for each in found["missing"])
    (tmp_path / "asleep-1").unlink()
    (tmp_path / "done").touch()
    assert job.result()["status"] == "ok"


SERVER = """
import os, sys, time
from tests.explain.reports import serve
serve(os.environ["NCCL_RAS_ADDR"], sys.argv[1], ignore=1)
open(sys.argv[1] + os.environ["RANK"], "w").write(os.environ["NCCL_RAS_ADDR"])
time.sleep(600)
"""
REPORTS = {  # by the rank that they blame
    1: ("ras.json", as_json({0: {"AllReduce": 9}, 1: {"AllReduce": 8}, 2: {"AllReduce": 9}})),
    2: ("ras.txt", as_text(3, "#0-0 (ab) INCOMPLETE", f"  Rank 2 -- {seat(2)}")),
}


def test_stall_asks_each_jobs_own_ras_and_stores_its_reports(cluster, tmp_path):
    jobs = {}
    for rank, (name, report) in REPORTS.items():
        (tmp_path / name).write_text(report)
        argv = [sys.executable, "-c", SERVER, tmp_path / name]
        jobs[rank] = Training(cluster, tmp_path / f"ras-{rank}", argv, "stall: 4s")
    for rank, job in jobs.items():
        assert culprits(job.result()["explanation"]) == [(rank, f"n{rank + 1}")]
        saved = job.explain()["sources"][-1].removeprefix("saved in ")
        found = cluster.clusterctl_json("explain", saved, expect=1)
        assert [each["rank"] for each in found["culprits"]] == [rank]
    addresses = {(tmp_path / f"{name}0").read_text() for name, _ in REPORTS.values()}
    assert len(addresses - {"127.0.0.1:28028", "localhost:28028"}) == 2


def apply(cluster, tmp_path, step):
    playbook = tmp_path / "step.yaml"
    playbook.write_text(
        json.dumps({"version": 1, "name": "step", "hosts": "n[1-2]", "steps": [{"name": "a", **step}]})
    )
    return cluster.clusterctl_json("apply", playbook, expect=None)["steps"][0]


def test_a_timeout_explains_before_it_kills(cluster, tmp_path):
    script = 'if [ "$RANK" = 1 ]; then echo uncorrectable ECC error; kill -STOP $$; fi; exec sleep 600'
    step = apply(cluster, tmp_path, {"ranks": {"per_host": 1}, "timeout": "3s", "run": ["sh", "-c", script]})
    assert step["error_kind"] == "timeout"
    assert step["error"].startswith("timed out after 3")
    assert "Rank 1 on n2 is stopped" in step["error"]
    assert "GPU memory has a hardware fault" in "".join(step["explanation"]["causes"])


def test_the_first_failure_is_named_though_its_echo_ends_sooner(cluster, tmp_path):
    script = f"""
if [ "$RANK" = 1 ]; then
    printf 'Traceback (most recent call last):\\nValueError: bad batch\\n' >&2
    touch {tmp_path}/said; exec sleep 600
fi
until [ -e {tmp_path}/said ]; do sleep 0.1; done
echo 'RuntimeError: Connection closed by peer [10.77.0.2]:9' >&2; exit 1
"""
    step = apply(cluster, tmp_path, {"ranks": {"per_host": 1}, "run": ["sh", "-c", script]})
    assert culprits(step["explanation"]) == [(1, "n2")]
    assert "bad batch" in step["error"]


@pytest.mark.parametrize("ranks", [{}, {"ranks": {"per_host": 1}}])
def test_a_failed_shell_step_names_its_cause(cluster, tmp_path, ranks):
    line = "a:7:7 [0] misc/ibvwrap.cc:1 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"
    assert "memlock" in apply(cluster, tmp_path, {"shell": f"echo '{line}'; exit 3", **ranks})["error"]


def test_the_recorder_is_on_and_the_users_settings_win(cluster, tmp_path):
    script = """[ "$TORCH_FR_BUFFER_SIZE $NCCL_RAS_ADDR $TORCH_NCCL_DUMP_ON_TIMEOUT" = "7 localhost:9 1" ]
[ -d "${TORCH_FR_DUMP_TEMP_FILE%/*}" -a "$TORCH_FR_DUMP_TEMP_FILE" = "$TORCH_NCCL_DEBUG_INFO_TEMP_FILE" ]
[ -z "${TORCH_NCCL_DEBUG_INFO_PIPE_FILE-}" ]"""
    env = {
        "TORCH_NCCL_TRACE_BUFFER_SIZE": "7",
        "NCCL_RAS_ADDR": "localhost:9",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": None,
    }
    assert apply(cluster, tmp_path, {"run": ["sh", "-ec", script], "env": env})["status"] == "ok"
    assert cluster.clusterctl_json("explain")["state"] == "ok"


RECORDER = """
import os, time
from tests.explain.dumps import dump, entry
rank = os.environ["RANK"]
data = dump({0: range(2)}, [entry(0, 1)] * (rank == "0"))
path = os.environ["TORCH_FR_DUMP_TEMP_FILE"] + rank
pipe = os.environ["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] + rank + ".pipe"
"""


def test_dumps_are_asked_for_through_the_pipe(cluster, tmp_path):
    """As torch does, a rank prints an error line for each dump, which must not count as progress."""
    script = f"""{RECORDER}
os.mkfifo(pipe)
reader = os.open(pipe, os.O_RDWR)
print(pipe, file=open("{tmp_path}/pipe", "w"), end="", flush=True)
while os.read(reader, 64):
    print("[E102 ProcessGroupNCCL.cpp:1628] ProcessGroupNCCL preparing to dump debug info.", flush=True)
    open(path, "wb").write(data)
"""
    keys = {"ranks": {"per_host": 1}, "env": {"PYTHONPATH": str(ROOT)}, "stall": "4s", "timeout": "60s"}
    step = apply(cluster, tmp_path, {"run": [sys.executable, "-c", script], **keys})
    found = step["explanation"]
    assert step["error_kind"] == "stall"
    assert culprits(found) == [(1, "n2")]
    assert "2 flight recorder dumps" in found["sources"]
    assert not any(cluster.path(host, (tmp_path / "pipe").read_text()).exists() for host in ("n1", "n2"))


def test_looks_at_the_same_time_each_get_the_dump(tmp_path):
    script = f"""{RECORDER}
os.mkfifo(pipe)
reader = os.open(pipe, os.O_RDWR)
while time.sleep(1) or os.read(reader, 64):  # as torch does, one dump answers all that asked meanwhile
    open(path, "wb").write(data)
"""
    evidence = JobEvidence(tmp_path / "together", f"together{os.getpid()}")
    env = os.environ | evidence.defaults(0, {}, wrapped=False) | {"RANK": "0", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", script], env=env) as rank, ThreadPoolExecutor() as pool:
        try:
            wait_until(lambda: collect.inspect(False, "together").dumps, what="the pipe")
            looks = list(pool.map(collect.inspect, [False] * 3, ["together"] * 3))
        finally:
            rank.kill()
            evidence.release()
    assert [list(each.dumps) for each in looks] == [[0]] * 3


def test_a_stopped_rank_is_not_said_to_be_late_with_its_dump(cluster, tmp_path):
    script = f"""{RECORDER}
os.mkfifo(pipe)
reader = os.open(pipe, os.O_RDWR)
os.kill(os.getpid(), {signal.SIGSTOP:d})
"""
    keys = {"hosts": "n1", "ranks": {"per_host": 2}, "env": {"PYTHONPATH": str(ROOT)}, "stall": "4s"}
    found = apply(cluster, tmp_path, {"run": [sys.executable, "-c", script], **keys})["explanation"]
    [reason] = [each for each in found["missing"] if "flight recorder" in each]
    assert "a stopped rank cannot write its dump" in reason


def test_dumps_of_a_watchdog_timeout_are_fetched(cluster, tmp_path):
    script = f"""{RECORDER}
open(path, "wb").write(data)
open("{tmp_path}/dumped" + rank, "w")
while rank == "1" or not os.path.exists("{tmp_path}/dumped1"):
    time.sleep(0.1)
exit("[E ProcessGroupNCCL.cpp:7] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1")
"""
    keys = {"ranks": {"per_host": 1}, "env": {"PYTHONPATH": str(ROOT)}}
    found = apply(cluster, tmp_path, {"run": [sys.executable, "-c", script], **keys})["explanation"]
    assert (found["state"], culprits(found)) == ("hung", [(1, "n2")])
    assert "has not joined all_reduce 1" in found["causes"][0]
    assert not list(cluster.home.glob("hosts/*/**/*.evidence"))
