"""`explain` on real NCCL: three ranks that share one GPU, on this host without a cluster."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import CLUSTERCTL, need_program, torch_python, wait_until

pytestmark = pytest.mark.gpu


@pytest.fixture
def start(tmp_path):
    need_program("nvidia-smi")
    started = []

    def start(**keys):
        (tmp_path / "pause").write_text("0.2")
        run = [torch_python(), str(Path(__file__).with_name("job.py")), "nccl", str(tmp_path)]
        step = {"name": "train", "ranks": {"per_host": 3}, "run": run, **keys}
        (tmp_path / "job.yaml").write_text(json.dumps({"version": 1, "name": "job", "steps": [step]}))
        with (tmp_path / "apply.out").open("w") as out:
            started.append(
                subprocess.Popen([*CLUSTERCTL, "apply", tmp_path / "job.yaml"], stdout=out, stderr=out)
            )
        wait_until(lambda: (tmp_path / "step-5").exists() or started[0].poll() is not None, 100, "the job")
        return started[0]

    yield start
    for process in started:
        process.terminate()
        process.wait(60)


@pytest.fixture
def explain(tmp_path):
    def explain(state):
        def once():
            text = subprocess.run(
                [*CLUSTERCTL, "explain", "--json"], stdout=subprocess.PIPE, text=True
            ).stdout
            with (tmp_path / "explained.out").open("a") as out:
                out.write(text)
            return (found := json.loads(text))["state"] == state and found

        found = wait_until(once, 40, f"a {state} job")
        return found, [each["rank"] for each in found["culprits"]]

    return explain


def test_a_stuck_rank_and_then_a_stopped_one(start, explain, tmp_path):
    start()
    found, _ = explain("running")
    assert found["sources"] == ["3 process states", "3 stacks", "2 RAS reports", "3 flight recorder dumps"]
    (tmp_path / "asleep-1").touch()
    found, ranks = explain("hung")
    assert ranks == [1]
    assert "load_batch" in found["causes"][0]
    (tmp_path / "asleep-1").unlink()
    explain("running")
    os.kill(found["ranks"][2]["pid"], signal.SIGSTOP)
    assert explain("hung")[1] == [2]


VERBOSE = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL", "TORCH_CPP_LOG_LEVEL": "INFO"}


@pytest.mark.parametrize(
    ("fault", "words", "env"),
    [
        ("asleep", "has not joined", {}),
        ("other", "called broadcast", {}),
        ("asleep", "has not joined", VERBOSE),
    ],
)
def test_stall(start, explain, tmp_path, fault, words, env):
    (tmp_path / "quiet").touch()
    job = start(stall="20s", env=env)
    (tmp_path / f"{fault}-1").touch()
    job.wait(100)
    found, ranks = explain("hung")
    assert ranks == [1]
    assert words in found["causes"][0]


def test_a_killed_rank(start, explain):
    job = start()
    os.kill(explain("running")[0]["ranks"][2]["pid"], signal.SIGKILL)
    job.wait(60)
    assert explain("failed")[1] == [2]


def test_torchs_own_timeout(start, explain, tmp_path):
    job = start(env={"PATIENCE_S": "20", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"})
    (tmp_path / "asleep-1").touch()
    job.wait(100)
    found, ranks = explain("hung")
    assert (ranks, found["sources"][0]) == ([1], "3 flight recorder dumps")
