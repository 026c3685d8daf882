import hashlib
import subprocess
import threading
import time

from tests.fleet.local import launch_of, run


def test_lines_stay_whole_in_order_and_with_their_rank(fleet):
    command = "seq 200000; printf 'half'; sleep 0.1; echo ' a line'; printf '\\377 end' >&2"
    ran = run(fleet, command, command, launcher="env")
    expected = subprocess.check_output(["seq", "200000"], text=True) + "half a line\n"
    assert ran.text(0) == ran.text(1) == expected
    assert all(each.data.endswith(b"\n") for each in ran.outputs if each.stream == "stdout")
    assert [each.data for each in ran.outputs if each.stream == "stderr"] == [b"\xff end"] * 2


def test_a_line_and_a_progress_bar_arrive_while_the_rank_runs(fleet):
    cancel, seen = threading.Event(), []

    def on_output(output):
        seen.append(output.data)
        if b"2%" in output.data:
            cancel.set()

    launch = launch_of("echo first; printf '\\r1%%\\r2%%'; sleep 600")
    assert fleet.launch(launch, on_output, cancel).stopped == "interrupted"
    assert seen == [b"first\n", b"\r1%\r2%"]


def test_an_endless_line_comes_in_pieces_and_loses_nothing(fleet):
    ran = run(fleet, "head -c 5000000 /dev/zero")
    assert max(len(each.data) for each in ran.outputs) < 100_000
    joined = b"".join(each.data for each in ran.outputs)
    assert hashlib.md5(joined).digest() == hashlib.md5(bytes(5_000_000)).digest()


def test_a_slow_listener_holds_the_rank_back(fleet, tmp_path):
    finished, total = [], []

    def on_output(output):
        if not total:
            time.sleep(1)
            finished.append((tmp_path / "done").exists())
        total.append(len(output.data))

    launch = launch_of(f"yes | head -c 4000000; touch {tmp_path}/done")
    assert fleet.launch(launch, on_output, threading.Event()).ok
    assert (finished, sum(total)) == ([False], 4_000_000)


def test_a_flood_does_not_starve_another_rank(fleet):
    cancel = threading.Event()
    launch = launch_of(["yes"], ["yes"], "sleep 0.3; echo quiet; sleep 600", launcher="env")
    outcome = fleet.launch(launch, lambda output: output.rank == 2 and cancel.set(), cancel)
    assert outcome.stopped == "interrupted"
