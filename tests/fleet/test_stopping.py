"""A step's own stop signal and grace, and the file that a rank writes its outputs to."""

import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from clusterctl.model.launch import OUTPUT_LIMIT_BYTES, Stop
from tests.fleet.local import launch_of, run
from tests.fleet.on_bed import Applying, playbook
from tests.support import need, wait_until

HYDRA = {"launcher": "mpi", "mpirun": f"{Path(sys.executable).parent}/mpiexec"}
SAVES = """
import os, signal, sys, time
from mpi4py import MPI
asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
print("ready", MPI.COMM_WORLD.rank, flush=True)
while not asked:
    time.sleep(0.05)
time.sleep(4 * MPI.COMM_WORLD.rank)  # longer than the default grace, and after the other host's rank
open(os.environ["CLUSTERCTL_OUTPUT"], "w").write(f"saved={len(asked)}")
"""


def cancelled(fleet, *commands, **settings):
    """Cancel once every rank has printed a line."""
    cancel, ready = threading.Event(), set()

    def heard(output):
        ready.add(output.rank)
        if len(ready - {None}) == len(commands):
            cancel.set()

    return fleet.launch(launch_of(*commands, **settings), heard, cancel)


def test_the_grace_lasts_until_the_last_process_has_saved(fleet, tmp_path):
    inner = f"trap 'sleep 0.5; touch {tmp_path}/saved; exit' USR1; echo ready; sleep 600 & wait"
    outcome = cancelled(fleet, f'bash -c "{inner}"; true', stop=Stop("USR1", 600))
    assert (outcome.stopped, outcome.warnings, (tmp_path / "saved").exists()) == ("interrupted", (), True)


@pytest.mark.parametrize("settings", [{}, HYDRA])
def test_a_rank_that_outlasts_the_grace_is_killed_with_a_message(fleet, settings):
    outcome = cancelled(fleet, "trap '' USR1; echo ready; exec sleep 600", stop=Stop("USR1", 0.2), **settings)
    assert (outcome.stopped, outcome.exits[0].code, outcome.cause) == ("interrupted", -9, None)
    assert outcome.warnings[0].startswith("a: sent SIGKILL to sleep, still running 200 ms after SIGUSR1.")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, HYDRA])
def test_a_hurry_cuts_a_long_grace_short(fleet, settings):
    cancel = threading.Event()
    script = "trap 'echo asked' USR1; echo ready; while :; do sleep 0.1; done 2>/dev/null"
    launch = launch_of(script, stop=Stop("USR1", 3600), **settings)
    outcome = fleet.launch(
        launch, lambda out: (fleet.hurry if b"asked" in out.data else cancel).set(), cancel
    )
    assert (outcome.exits[0].code, "the grace was cut short" in outcome.warnings[0]) == (-9, True)
    assert run(fleet, "true").outcome.ok


@pytest.mark.slow
@pytest.mark.parametrize("library", [None, "libmpi.so.40"])
def test_mpi_ranks_get_the_signal_once_and_mpirun_waits_for_them(fleet, library):
    need(not library or Path("/usr/bin/mpirun.openmpi").exists(), "needs Debian's openmpi-bin")
    settings = {"launcher": "mpi", "stop": Stop("USR1", 600), "env": {"MPI4PY_LIBMPI": library}}
    outcome = cancelled(fleet, *[[sys.executable, "-c", SAVES]] * 2, **settings)
    assert [(each.code, each.written) for each in outcome.exits] == [(0, b"saved=1")] * 2
    assert (outcome.stopped, outcome.warnings) == ("interrupted", ())


def test_each_rank_brings_back_its_own_output_file(fleet):
    commands = "echo a=1 >>$CLUSTERCTL_OUTPUT; exit 3", "true", "mkfifo $CLUSTERCTL_OUTPUT"
    ran = run(fleet, *commands, "head -c 9M /dev/zero >$CLUSTERCTL_OUTPUT")
    assert [each.written for each in ran.outcome.exits] == [b"a=1\n", b"", b"", bytes(OUTPUT_LIMIT_BYTES + 1)]
    assert not list(Path(fleet.host("a").run_dir("r1")).iterdir())


def test_output_has_the_time_at_which_it_was_printed(fleet):
    before = time.time()
    (output,) = run(fleet, "date +%s.%N").outputs
    assert before < float(output.data) <= output.at <= time.time()


@pytest.mark.slow
@pytest.mark.parametrize("library", [None, "libmpi.so.40"])
def test_a_host_whose_mpi_ranks_have_saved_waits_for_the_others(cluster, library):
    need(not library or Path("/usr/bin/mpirun.openmpi").exists(), "needs Debian's openmpi-bin")
    step = {
        "ranks": {"per_host": 1, "launcher": "mpi"},
        "stop": {"signal": "USR1", "grace": "10m"},
        "env": {"MPI4PY_LIBMPI": library},
        "run": [sys.executable, "-c", SAVES + "print('has saved', MPI.COMM_WORLD.rank)"],
    }
    applying = Applying(cluster, playbook(cluster, step, hosts="n[2-3]"))
    wait_until(lambda: applying.said.count("| ready") == 2)
    applying.process.send_signal(signal.SIGINT)
    assert applying.ends(130).count("has saved") == 2
