"""What one H100 printed: driver 580.178.04, NCCL 2.28.9, torch 2.11.0. Serial numbers and paths are replaced.

`asleep` and `other` hold the evidence that `stall` saved of tests/explain/job.py, with that fault on rank 1.
"""

from pathlib import Path

import pytest

from clusterctl.explain.files import explain_paths
from clusterctl.explain.tails import Tails
from clusterctl.model.launch import Output
from tests.support import clusterctl, clusterctl_json

HERE = Path(__file__).with_name("recorded")


def test_our_topology_is_the_same_as_nccl_s_own_dump():
    clusterctl("topo", "diff", HERE / "discovered.xml", HERE / "nccl.xml", expect=0)


@pytest.mark.parametrize("name", ["smi.txt", "smi.xml"])
def test_the_gpu_is_healthy(name):
    [host] = clusterctl_json("health", "--from", HERE / name)["hosts"]
    assert (host["status"], host["findings"], host["unread"]) == ("ok", [], ["nvlink"])


@pytest.mark.parametrize("files", ["rank_*", "ras.json", "*"])
@pytest.mark.parametrize("fault", ["asleep", "other"])
def test_each_source_names_the_guilty_rank(fault, files):
    found = explain_paths(sorted((HERE / fault).glob(files)))
    assert (found.state, [each.rank for each in found.culprits]) == ("hung", [1])


def test_a_symbol_that_nccl_can_do_without_is_no_cause():
    found = explain_paths([HERE / "asleep", HERE / "start.log"])
    assert "DMA-BUF" not in "".join(found.causes)


def test_answers_to_our_own_questions_are_no_progress():
    tails, answers = Tails(), (HERE / "answers.log").read_bytes()
    assert tails.add(Output("n1", 0, "stdout", b"step 1\n", at=1))
    assert not tails.add(Output("n1", 0, "stderr", answers, at=2))
    assert (tails.at, tails.last_line("n1", 0)) == (1, "step 1")
    assert tails.add(Output("n1", 0, "stderr", answers + b"step 2\n", at=3))
