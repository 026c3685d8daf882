"""The C++ all-reduce, through c10d-allreduce.yaml, on gloo."""

import re
import subprocess

import pytest

from tests.deploy.samples.applying import PLAYBOOKS, apply, named
from tests.support import need, need_program, torch_python

pytestmark = pytest.mark.slow

LAUNCH = {
    "RANK": 0,
    "WORLD_SIZE": 2,
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": 29777,
    "LOCAL_ADDR": "127.0.0.1",
}
# Rank 1 of 2, which adds the given lists in turn.
IMPOSTOR = """
import json, os, sys, torch, torch.distributed as dist
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 2)
group = dist.ProcessGroupGloo(store, 1, 2)
for values in json.loads(sys.argv[1]):
    group.allreduce([torch.tensor(values, dtype=torch.float32)]).wait()
"""


@pytest.fixture(scope="module")
def applied(cluster):
    need_program("cmake", "c++")
    probe = subprocess.run(
        ["c++", "-xc++", "-M", "-"], input=b"#include <gloo/config.h>", capture_output=True
    )
    need(probe.returncode == 0, "needs gloo's headers (libgloo-dev)")
    cluster.revive()
    into = cluster.private / "allreduce"
    run, printed = apply(
        cluster, PLAYBOOKS / "c10d-allreduce.yaml", "n[1-2]", python=torch_python(), into=into
    )
    return run, printed, into / "current/bin/allreduce"


def test_four_ranks_on_two_hosts_sum_rightly(cluster, applied):
    run, printed, _ = applied
    assert [rank["host"] for rank in named(run, "allreduce")["ranks"]] == ["n1", "n1", "n2", "n2"]
    assert sorted(re.findall(r"rank (\d) of 4 on gloo: every sum is right", printed)) == list("0123")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"WORLD_SIZE": None}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": 1}, "WORLD_SIZE is '1', not a number from 2 to 4096"),
        ({"RANK": "1x"}, "RANK is '1x', not a number from 0 to 1"),
    ],
)
def test_a_broken_launch_is_not_a_job_of_one_rank(cluster, applied, change, message):
    assert cluster.run("n1", [applied[2]], env=LAUNCH | change, expect=1).stderr == f"allreduce: {message}\n"


@pytest.mark.parametrize(
    ("adds", "message"),
    [("[[1, 0]]", "rank 0 was counted 2 times"), ("[[0, 1], [5]]", "element 0 of 1 is 6, not 3")],
)
def test_a_wrong_count_or_sum_fails(cluster, applied, adds, message):
    cluster.popen("n1", [torch_python(), "-c", IMPOSTOR, adds], env=LAUNCH | {"GLOO_SOCKET_IFNAME": "lo"})
    assert message in cluster.run("n1", [applied[2]], env=LAUNCH, expect=1).stderr
