"""Reading a rank: native stacks that py-spy gives cut, as for MPICH in UCX, and ranks that are traced."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from clusterctl.explain import collect, processes, stacks
from clusterctl.node.processes import read_stat
from tests.support import need

PYTHON = ("communicate (job.py:25)", "train (job.py:61)")
WHOLE = ("sched_yield (libc.so.6)", "PMPI_Allreduce_c (libmpi.so.12)", *PYTHON)
CUT = ("uct_tcp_iface_progress (libuct.so.0)", *PYTHON)
CUT_SHORTER = ("epoll_wait (libc.so.6)", *PYTHON)
ELSEWHERE = ("inflate (libz.so.1)", "load_batch (job.py:52)")


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ([WHOLE], WHOLE),
        ([CUT, CUT_SHORTER, WHOLE], WHOLE),
        ([CUT_SHORTER, CUT, CUT_SHORTER, CUT_SHORTER], CUT),
        ([ELSEWHERE] * 4, ELSEWHERE),
    ],
)
def test_a_rank_that_spins_is_read_until_its_call_shows(monkeypatch, given, kept):
    left = list(given)
    monkeypatch.setattr(collect, "_stack", lambda pid, mode: left.pop(0))
    assert collect._native_stack(SimpleNamespace(pid=1, state="running")) == kept
    assert not left


def test_a_rank_in_the_transport_waits_though_its_call_is_lost():
    found = stacks.judge({0: CUT, 1: ELSEWHERE, 2: WHOLE}, (), ())
    assert [each.rank for each in found.culprits] == [1]


def test_a_rank_that_a_debugger_holds_is_stopped():
    traced = "import ctypes, signal as s; ctypes.CDLL(None).ptrace(0, 0, 0, 0); s.raise_signal(s.SIGTRAP)"
    with subprocess.Popen([sys.executable, "-c", traced]) as rank:
        try:
            need(os.WIFSTOPPED(os.waitpid(rank.pid, 0)[1]), "needs ptrace")
            assert processes._state(rank.pid, read_stat(rank.pid)[0]) == "stopped"
        finally:
            rank.kill()
