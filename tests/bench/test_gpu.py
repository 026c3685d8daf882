"""What only an NVIDIA GPU can show. One will do: each rank tells NCCL that it is on a host of its own."""

import subprocess
import sys

import pytest

from clusterctl.bench.formulas import COLLECTIVES
from tests.plan.planning import write
from tests.support import ROOT, clusterctl, clusterctl_json, need, torch_python

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(900)]

WORKER = [sys.executable, ROOT / "clusterctl/node/nccl_bench.py", "all_reduce", "-e", "8"]
AS_HOSTS = "env: {NCCL_HOSTID: 'host{{ rank.rank }}', NCCL_SOCKET_IFNAME: lo, NCCL_IB_DISABLE: 1}"


@pytest.fixture(autouse=True)
def _gpu():
    need(subprocess.run([*WORKER, "--find"], capture_output=True).returncode == 0, "needs a GPU and NCCL")


def test_the_main_job_measures_the_gpus():
    [step] = clusterctl_json("apply", ROOT / "playbooks/allreduce.yaml")["steps"]
    assert (step["result"]["device"], step["result"]["verdict"]) == ("cuda", "valid")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("tool", ["nccl", "torch"])
def test_every_collective(tmp_path, tool, ranks):
    python = torch_python() if tool == "torch" else sys.executable
    text = f"""
    version: 1
    {AS_HOSTS}
    steps:
      - name: b
        ranks: {{per_host: {ranks}}}
        matrix: {{c: {list(COLLECTIVES)}}}
        bench:
          tool: {tool}
          python: {python}
          collective: "{{{{ matrix.c }}}}"
          sizes: {{from: 1000, to: 4M, factor: 64}}
          iters: 2
    """
    steps = clusterctl_json("apply", write(tmp_path, text), "--force", timeout=800)["steps"]
    assert [(each["result"]["ranks"], each["result"]["verdict"]) for each in steps] == [(ranks, "valid")] * 9


def test_nccl_s_own_dump_of_the_topology_is_the_same_as_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_TOPO_DUMP_FILE", str(tmp_path / "nccl.xml"))
    subprocess.run(WORKER, check=True)
    need(len(clusterctl_json("topo", "bind")["ranks"]) == 1, "one rank dumps only its own GPU")
    clusterctl("topo", "diff", tmp_path / "nccl.xml")


def test_burn(tmp_path):
    text = f"version: 1\nsteps: [{{name: soak, burn: {{duration: 10s, python: {torch_python()}}}}}]"
    [step] = clusterctl_json("apply", write(tmp_path, text))["steps"]
    for device in step["details"]["devices"]:
        assert device["tflops"] > 1 and device["max_temperature_c"] > 0 == device["wrong"]
