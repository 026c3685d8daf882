"""Runs that outlive their terminal, and runs seen from other hosts."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from clusterctl.model.paths import short_hostname, user_name
from clusterctl.store import Store
from tests.plan.planning import write
from tests.support import CLUSTERCTL, clusterctl, clusterctl_json, wait_until

pytestmark = pytest.mark.slow

WAITER = """
    vars: {dir: null}
    env: {DIR: "{{ vars.dir }}"}
    steps:
      - {name: first, run: [echo, early words]}
      - name: second
        shell: |
          echo $$ > "$DIR/new"; mv "$DIR/new" "$DIR/pid"
          until [ -e "$DIR/go" ]; do sleep 0.05; done
          echo late words; exit $(cat "$DIR/go")
"""


@pytest.fixture
def detached(tmp_path):
    """Starts WAITER, and gives its id once the second step runs."""

    def start(*args):
        command = "apply", write(tmp_path, WAITER), "--set", f"dir={tmp_path}", "--detach", *args
        run = clusterctl_json(*command)["run"]
        wait_until((tmp_path / "pid").exists, what="the second step")
        return run

    yield start
    release(tmp_path, 0)


def release(folder, status):
    (folder / "next").write_text(str(status))
    (folder / "next").replace(folder / "go")


def controller_pid(run):
    with Store() as store, store.database.reading() as db:
        return json.loads(db.execute("SELECT controller FROM runs WHERE id = ?", (run,)).fetchone()[0])["pid"]


def test_attach_leaves_it_running_and_wait_gives_its_status_and_report(detached, tmp_path):
    run = detached("--junit", report := tmp_path / "report.xml")
    (listed,) = clusterctl_json("ps")["runs"]
    here = short_hostname()
    assert [listed[key] for key in ("run", "user", "controller", "hosts")] == [run, user_name(), here, [here]]

    def attach():
        process = subprocess.Popen([*CLUSTERCTL, "runs", "attach"], stdout=subprocess.PIPE, text=True)
        seen = "".join(iter(process.stdout.readline, f"== second  shell on {here}\n"))
        assert "early words" in seen
        return process

    with attach() as leaver, attach() as stayer:
        leaver.send_signal(signal.SIGINT)
        assert leaver.wait(60) == 130
        assert clusterctl_json("runs", "show")["status"] == "running"
        release(tmp_path, 5)
        ended = clusterctl_json("runs", "wait", run, expect=1)
        assert len(ElementTree.parse(report).findall(".//failure")) == 1
        assert (ended["state"], ended["detached"]) == ("failed", True)
        assert "| late words" in stayer.stdout.read()
        assert stayer.wait(60) == 1
    assert clusterctl_json("ps") == {"runs": []}
    assert clusterctl_json("runs", "cancel", run) == {"run": run, "state": "failed"}


def test_a_run_whose_process_dies_is_lost_and_leaves_nothing(detached, tmp_path):
    (report := tmp_path / "j.xml").write_text("yesterday's")
    run = detached("--junit", report)
    rank = Path("/proc", (tmp_path / "pid").read_text().strip())
    os.kill(controller_pid(run), signal.SIGKILL)
    assert clusterctl_json("runs", "wait", run, expect=1)["state"] == "lost"
    assert [each["run"] for each in clusterctl_json("runs", "list", "--status", "lost")["runs"]] == [run]
    assert clusterctl_json("ps") == {"runs": []}
    assert "has not finished" in ElementTree.parse(report).find(".//testcase/error").text
    runtime = Path(os.environ["CLUSTERCTL_RUNTIME_DIR"])
    wait_until(lambda: not rank.exists() and not list(runtime.glob("embedded-*")), what="rank and Ray to go")


def test_a_forced_cancel_cuts_the_grace_short(tmp_path):
    deaf = (
        f"trap 'touch {tmp_path}/told' TERM; set +e; echo $$ > {tmp_path}/pid; while :; do sleep 0.05; done"
    )
    steps = [{"name": "deaf", "stop": {"grace": "1h"}, "shell": deaf}]
    steps += [{"name": "after", "always": True, "run": ["touch", f"{tmp_path}/after"]}]
    run = clusterctl_json("apply", write(tmp_path, json.dumps({"steps": steps})), "--detach")["run"]
    try:
        wait_until((tmp_path / "pid").exists, what="the step")
        for _ in range(2):  # a second request, such as a colleague's, must not cost the checkpoint
            clusterctl("runs", "cancel", run)
        wait_until((tmp_path / "told").exists, what="the signal")
        assert clusterctl_json("runs", "show")["status"] == "running"
    finally:
        clusterctl("runs", "cancel", run, "--force")
    clusterctl("runs", "wait", run, expect=130)
    rank = Path("/proc", (tmp_path / "pid").read_text().strip())
    wait_until(lambda: not rank.exists(), what="the rank to go")
    assert not (tmp_path / "after").exists()


def test_wait_fails_when_the_report_could_not_be_written(detached, tmp_path):
    run = detached("--junit", "/dev/full")
    release(tmp_path, 0)
    assert "/dev/full: cannot write it: No space" in clusterctl("runs", "wait", run, expect=1).stderr


def test_what_keeps_a_run_from_starting_is_reported_in_the_foreground(tmp_path):
    path = write(tmp_path, WAITER)
    unset = clusterctl_json("apply", path, "--detach", expect=2)["error"]
    assert (unset["kind"], "the var 'dir' is required" in unset["message"]) == ("input", True)
    args = "--set", "dir=x", "--hosts", "absent"
    assert "absent" in clusterctl("apply", path, "--detach", *args, expect=3).stderr
    assert clusterctl_json("runs", "list")["runs"] == []


def test_a_stopped_terminal_holds_up_no_rank_and_the_log_has_every_line(tmp_path):
    loud = {"name": "loud", "shell": "seq -f '%0200.0f' 100000"}
    path = write(tmp_path, json.dumps({"steps": [loud, {"name": "next", "run": ["true"]}]}))
    ours, theirs = pty.openpty()
    with subprocess.Popen([*CLUSTERCTL, "apply", path], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            wait_until(lambda: Store().runs(status="ok"), what="the run to end with nobody reading")
            assert process.poll() is None
        finally:
            screen = subprocess.run(["cat"], stdin=ours, capture_output=True, text=True).stdout
            os.close(ours)
    assert process.returncode == 0
    assert "lines came too fast to show" in screen
    assert "stored as" in screen.splitlines()[-1]
    assert list(map(int, clusterctl("runs", "logs", "--raw").stdout.split())) == list(range(1, 100001))


JOB = """
    hosts: n[2-3]
    env: {DIR: DIR}
    steps:
      - name: train
        ranks: {per_host: 1}
        stop: {signal: USR1, grace: 2m}
        shell: |
          save() { until [ -e "$DIR/go" ]; do sleep 0.05; done; echo saved > "$DIR/checkpoint$RANK"; exit 0; }
          trap save USR1
          set +e; touch "$DIR/ready$RANK"
          while true; do sleep 0.05; done
      - {name: never, run: ["true"]}
      - {name: collect, always: true, shell: 'cat "$DIR"/checkpoint*'}
"""


def test_a_job_outlives_its_terminal_is_cancelled_from_elsewhere_and_saves_itself(cluster, tmp_path):
    path = write(tmp_path, JOB.replace("DIR: DIR", f"DIR: {tmp_path}"))
    ours, theirs = pty.openpty()
    script = f'"$@" > {tmp_path}/id; exec sleep 600'
    argv = ["setsid", "--ctty", "sh", "-c", script, "sh", *CLUSTERCTL, "apply", path, "--detach"]
    shell = cluster.popen("n1", argv, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, 120, "both ranks")
    run = wait_until((tmp_path / "id").read_text).strip()
    os.close(ours)
    assert shell.wait(60) == -signal.SIGHUP

    # Another person, on another host, who shares the cluster's token and nothing else.
    token = next((cluster.home / "tokens").iterdir()).read_text().strip()
    own = {"CLUSTERCTL_HOME": tmp_path, "CLUSTERCTL_ADDRESS": cluster.address, "CLUSTERCTL_TOKEN": token}
    other = {"host": "n4", "env": own | {"LOGNAME": "visitor"}}
    (seen,) = cluster.clusterctl_json("ps", **other)["runs"]
    assert (seen["run"], seen["controller"], seen["hosts"]) == (run, "n1", ["n2", "n3"])
    assert (
        "on n1; run this command there" in cluster.clusterctl("runs", "wait", run, expect=2, **other).stderr
    )
    assert cluster.clusterctl_json("runs", "cancel", run[:5], **other) == {"run": run, "state": "stopping"}
    assert "stopping" in cluster.clusterctl("ps", **other).stdout
    (tmp_path / "go").touch()

    ended = cluster.clusterctl_json("runs", "wait", run, expect=130)
    assert ended["error"] == "cancelled by visitor@n4"
    assert [step["status"] for step in ended["steps"]] == ["failed", "skipped", "ok"]
    assert cluster.clusterctl("runs", "logs", run, "--raw", "--host", "n2").stdout.count("saved\n") == 2
    assert cluster.clusterctl_json("ps", **other) == {"runs": []}


def test_a_killed_controller_leaves_no_rank_and_no_entry_on_the_cluster(cluster, tmp_path):
    path = write(tmp_path, f"steps: [{{name: s, shell: 'touch {tmp_path}/up; sleep 600'}}]")
    run = cluster.clusterctl_json("apply", path, "--hosts", "n3", "--detach", host="n2")["run"]
    wait_until((tmp_path / "up").exists, 120, "the step")
    assert [each["controller"] for each in cluster.clusterctl_json("ps")["runs"]] == ["n2"]
    (controller,) = (each for each in cluster.processes("n2") if "--detach" in each.argv)
    os.kill(controller.pid, signal.SIGKILL)
    assert cluster.clusterctl_json("runs", "wait", run, expect=1, host="n2", timeout=60)["state"] == "lost"
    wait_until(lambda: all(each.name != "sleep" for each in cluster.processes("n3")), what="the rank to go")
    wait_until(lambda: cluster.clusterctl_json("ps") == {"runs": []}, 45, "the run to leave the list")


def test_every_measures_the_hosts_that_answer_and_stores_who_is_down(cluster, tmp_path):
    path = write(tmp_path, """steps: [{name: s, shell: 'echo speed=3 > "$CLUSTERCTL_OUTPUT"'}]""")
    rounds = "apply", path, "--every", "1ms", "--junit", tmp_path / "j.xml", "--rounds"

    def up():
        return {each.value.name: each.value.up for each in Store(cluster.home).latest_members()}

    cluster.cut("n3")
    assert "left out n3" in cluster.clusterctl(*rounds, 2, "--hosts", "n[1-3]").stdout
    (step,) = cluster.clusterctl_json("runs", "show")["steps"]
    assert {each["host"]: each["figures"] for each in step["outcomes"]} == {
        n: {"speed": 3} for n in ("n1", "n2")
    }
    assert [up()[name] for name in ("n1", "n2", "n3")] == [True, True, False]
    assert len(ElementTree.parse(tmp_path / "j.xml").findall("testsuite")) == 2

    cluster.cut("n2")
    cluster.clusterctl(*rounds, 1, "--hosts", "n2", expect=3)
    assert [up()[name] for name in ("n1", "n2", "n3")] == [True, False, False]
