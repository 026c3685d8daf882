"""Spares and drains on the test bed."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.plan.planning import write
from tests.support import CLUSTERCTL, torch_python, wait_until

pytestmark = pytest.mark.slow

TRAIN = """
    vars: {python: null, script: null, dir: null, pause_at: never}
    hosts: n[1-2]
    steps:
      - name: train
        ranks: {per_host: 1}
        env: {PAUSE_AT: "{{ vars.pause_at }}"}
        retries: {count: 1, delay: 1s, spares: rack=b}
        run: ["{{ vars.python }}", "{{ vars.script }}", "{{ vars.dir }}"]
      - {name: logs, always: true, run: [hostname]}
"""


def test_a_torch_job_that_loses_a_host_ends_on_a_spare_with_the_same_result(cluster, tmp_path):
    def arguments(name, *more):
        (tmp_path / name).mkdir()
        script = Path(__file__).with_name("train.py")
        settings = f"python={torch_python()}", f"script={script}", f"dir={tmp_path / name}", *more
        return "apply", write(tmp_path, TRAIN), *(f"--set={each}" for each in settings)

    undisturbed = cluster.clusterctl_json(*arguments("calm"))["steps"][0]["outcomes"][0]["outputs"]
    command = [*CLUSTERCTL, *arguments("cut", "pause_at=5"), "--json"]
    process = cluster.popen("n1", command, stdout=subprocess.PIPE)
    wait_until(lambda: len(list(tmp_path.glob("cut/paused-*"))) == 2, 180, "both ranks to reach step 5")
    cluster.cut("n2")
    train, logs = json.loads(process.communicate(timeout=240)[0])["steps"]

    assert process.returncode == 0, train["error"]
    assert (train["attempts"], train["hosts"]) == (2, ["n1", "n4"])
    (made,) = train["replacements"]
    assert (made["host"], made["spare"], made["attempt"]) == ("n2", "n4", 2)
    assert made["reason"].startswith("it was lost")
    assert [each["outputs"] for each in train["outcomes"]] == [undisturbed | {"first_step": "5"}] * 2
    assert (logs["status"], logs["hosts"]) == ("ok", ["n1", "n4"])


def test_a_drained_host_runs_only_when_it_is_named(cluster, tmp_path):
    text = """
        steps:
          - {name: all, run: ["true"]}
          - {name: label, hosts: rack=a, run: ["true"]}
          - {name: named, hosts: n2, run: ["true"]}
    """
    path = write(tmp_path, text)
    cluster.clusterctl("nodes", "drain", "n2", "--reason", "bad fan")
    try:
        run = cluster.clusterctl_json("apply", path, "--hosts", "all!N5")
        named = cluster.clusterctl_json("apply", path, "--hosts", "n[1-2]")
    finally:
        cluster.clusterctl("nodes", "resume", "n2")
    assert [step["hosts"] for step in run["steps"]] == [["n1", "n3", "n4"], ["n1", "n3"], ["n2"]]
    assert run["warnings"] == ["left out n2: drained (bad fan)"]
    assert [step["hosts"] for step in named["steps"]] == [["n1", "n2"], ["n1", "n2"], ["n2"]]
    assert named["warnings"] == []


def test_a_stalled_job_restarts_with_a_spare_in_place_of_the_host_that_hung(cluster, tmp_path):
    text = """
        hosts: n[1-3]
        steps:
          - name: job
            ranks: {per_host: 1}
            stall: 5s
            stop: {grace: 0}
            retries: {count: 1, delay: 0, spares: n4}
            shell: '[ $(hostname) != n2 ] || kill -STOP $$; [ $CLUSTERCTL_ATTEMPT = 2 ] || exec sleep 600'
    """
    (step,) = cluster.clusterctl_json("apply", write(tmp_path, text))["steps"]
    assert (step["hosts"], step["explanation"]) == (["n1", "n4", "n3"], None)
    assert step["replacements"][0]["reason"].startswith("the job hung on it: rank 1 is stopped")
    assert "the job made no progress for 5.0 s" in " ".join(step["warnings"])


def test_a_second_ctrl_c_interrupts_parallel_hosts(cluster, tmp_path):
    text = f"""
        hosts: n[1-2]
        steps:
          - {{name: job, shell: 'touch {tmp_path}/job-$(hostname); exec sleep 600'}}
          - name: tidy
            always: true
            each_host: true
            parallel: all
            shell: touch {tmp_path}/tidy-$(hostname); exec sleep 600
    """
    process = cluster.popen("n1", [*CLUSTERCTL, "apply", write(tmp_path, text)], stdout=subprocess.DEVNULL)
    for step in ("job", "tidy"):
        wait_until(lambda step=step: len(list(tmp_path.glob(f"{step}-*"))) == 2, 120, step)
        process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130
    assert [step["error"] for step in cluster.clusterctl_json("runs", "show")["steps"]] == ["interrupted"] * 3
