"""How a launch ends: who is blamed, and that nothing is left."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clusterctl.fleet.launch import earliest, under_mpi
from clusterctl.model.launch import RankExit
from tests.fleet.local import alive, launch_of, run
from tests.support import signal_each, wait_until

# A child, and a grandchild that has left the session and emptied its environment.
FAMILY = "sleep 600 & echo $!; (setsid env -i sleep 600 >/dev/null 2>&1 & echo $!); echo $$"


def when_printed(count, action):
    """An on_output that collects pids, and acts once it has them all."""
    pids = []

    def on_output(output):
        pids.extend(map(int, output.data.split()))
        if len(pids) == count:
            action(pids)

    return pids, on_output


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_the_earliest_failure_is_the_cause_and_stops_the_rest(fleet, tmp_path):
    waiting = f"trap 'exit 9' TERM; touch {tmp_path}/up; sleep 600 & wait"
    failing = f"until [ -e {tmp_path}/up ]; do sleep 0.05; done; seq 5000 >&2; echo last words >&2; exit 3"
    outcome = run(fleet, waiting, failing, hosts="ab", launcher="env").outcome
    assert [(each.code, each.stopped) for each in outcome.exits] == [(9, True), (3, False)]
    assert (outcome.cause.rank, outcome.cause.host, outcome.stopped) == (1, "b", None)
    assert outcome.cause.stderr_tail.endswith("5000\nlast words\n")


def test_independent_commands_go_on_after_a_failure(fleet, tmp_path):
    late = f"until [ -e {tmp_path}/failed ]; do sleep 0.05; done; sleep 1; echo done; exit 2"
    ran = run(fleet, late, f"touch {tmp_path}/failed; kill -SEGV $$", hosts="ab")
    assert [(each.code, each.stopped) for each in ran.outcome.exits] == [(2, False), (-signal.SIGSEGV, False)]
    assert (ran.outcome.cause.rank, ran.text()) == (1, "done\n")


def test_what_a_step_leaves_behind_is_stopped_and_named(fleet):
    ran = run(fleet, FAMILY + "; sleep 0.3")
    assert ran.outcome.ok
    assert ran.outcome.warnings == ("a: stopped what the step left running: 2 x sleep",)
    assert [alive(pid) for pid in ran.text().split()] == [False] * 3


def test_one_jobs_end_spares_the_daemons_of_another(fleet):
    cancel, up = threading.Event(), threading.Event()
    pids, on_output = when_printed(3, lambda _: up.set())
    with ThreadPoolExecutor() as pool:
        long = pool.submit(fleet.launch, launch_of(FAMILY + "; wait"), on_output, cancel)
        assert up.wait(60)
        short = run(fleet, FAMILY).text().split()
        living = [alive(pid) for pid in (*short, *pids)]
        cancel.set()
    assert living == [False] * 3 + [True] * 3
    assert long.result().stopped == "interrupted"
    assert not any(map(alive, pids))


def test_a_timeout_stops_every_rank(fleet):
    outcome = run(fleet, "sleep 600", "kill -STOP $$", hosts="ab", timeout_s=0.5).outcome
    assert (outcome.stopped, outcome.cause) == ("timeout", None)
    assert [each.stopped for each in outcome.exits] == [True, True]


def test_term_comes_first_and_kill_follows(fleet):
    cancel, said = threading.Event(), []

    def on_output(output):
        said.append(output.data)
        cancel.set()

    stubborn = "trap 'echo heard' TERM; echo up; while :; do sleep 600 & wait; done"
    assert fleet.launch(launch_of(stubborn), on_output, cancel).exits[0].code == -signal.SIGKILL
    assert said == [b"up\n", b"heard\n"]


def test_nothing_starts_once_cancelled(fleet, tmp_path):
    cancel = threading.Event()
    cancel.set()
    assert run(fleet, f"touch {tmp_path}/ran", cancel=cancel).outcome.stopped == "interrupted"
    assert not (tmp_path / "ran").exists()


def test_an_error_in_the_listener_stops_the_ranks(fleet):
    pids, on_output = when_printed(3, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fleet.launch(launch_of(FAMILY + "; wait"), on_output, threading.Event())
    assert [alive(pid) for pid in pids] == [False] * 3


def test_a_timeout_holds_while_the_listener_is_blocked(fleet):
    def on_output(output):
        wait_until(lambda: not alive(output.data), what="the rank to be stopped")

    launch = launch_of("echo $$; sleep 600", timeout_s=1)
    assert fleet.launch(launch, on_output, threading.Event()).stopped == "timeout"


@pytest.mark.parametrize("victims", [["inner"], ["outer"], ["outer", "inner"]])
def test_a_killed_guard_takes_its_job_along(fleet, victims):
    def kill(pids):
        guards = {"inner": parent_of(pids[-1]), "outer": parent_of(parent_of(pids[-1]))}
        for number in (signal.SIGSTOP, signal.SIGKILL):
            signal_each([guards[victim] for victim in victims], number)

    # With both gone, only the mark in a process's environment tells whose it is.
    family = FAMILY.replace("env -i ", "") if len(victims) == 2 else FAMILY
    pids, on_output = when_printed(3, kill)
    outcome = fleet.launch(launch_of(family + "; wait"), on_output, threading.Event())
    assert "guard of this job was killed" in outcome.cause.error
    assert [alive(pid) for pid in pids] == [False] * 3
    assert run(fleet, ["true"]).outcome.ok


def test_launches_leak_no_descriptor(fleet):
    def count():
        for command in (["true"], ["no-such-program"], "echo out; echo err >&2; exit 1"):
            run(fleet, command)
        return len(list(Path("/proc/self/fd").iterdir()))

    assert len({count() for _ in range(10)}) == 1


ABORT = "Abort(5) on node 1 (rank 1 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 5)"
KILLED = {"code": -9, "stopped": True}


@pytest.mark.parametrize(
    ("in_order", "mpirun_words", "rank", "error"),
    [
        ([KILLED, KILLED | {"stderr_tail": ABORT}], "", 1, "MPI_Abort with code 5"),
        ([{"code": 14}, {"code": 5}], "MPI_ABORT was invoked on rank 1 in\n Errorcode: 5", 1, "with code 5"),
        ([{"code": -11}, KILLED | {"stderr_tail": ABORT}], "", 0, ""),
        ([{"code": 0}, KILLED], "", 0, "status 0 while the others"),
        ([{"code": 0}, {"code": 14}], "*** An error occurred in Socket closed", 0, "status 0 while"),
        ([{"code": 0}, {"code": 1}, KILLED], "", 1, ""),
    ],
)
def test_blame_under_mpi(in_order, mpirun_words, rank, error):
    ends = [(RankExit(index, "a", **fields), float(index)) for index, fields in enumerate(in_order)]
    cause = earliest(under_mpi(ends, mpirun_words, mpirun_failed=True))
    assert cause.rank == rank
    assert error in cause.error if error else cause.error is None
