"""The nccl and hccl worker on real processes, over stand-in libraries that work in host memory."""

import itertools
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from clusterctl.bench.formulas import COLLECTIVES, SPLIT
from clusterctl.node import sweep
from tests.bench.samples import parse
from tests.bench.vendor.build import libraries
from tests.support import ROOT, reserved_port, wait_until

pytestmark = pytest.mark.slow

WORKER = [sys.executable, "-S", ROOT / "clusterctl/node/nccl_bench.py"]  # -S: nothing is installed
ONE_SIZE = ("-b", "49152", "-e", "49152", "-n", "2", "-w", "0")


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number


def start(rank, ranks, port, *flags, device="cuda", age="newest", **env):
    env |= {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env["CLUSTERCTL_RANK_HOSTS"] = json.dumps({"a": 1, "b": ranks - 1})
    return subprocess.Popen(
        [*WORKER, *flags, "--device", device, "--library", libraries(device, age)],
        env=os.environ | {name: str(value) for name, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def run(*flags, ranks=3, **options):
    """Rank 0's table."""
    with reserved_port() as port:
        processes = [start(rank, ranks, port, *flags, **options) for rank in range(ranks)]
        outputs = [each.communicate(timeout=120) for each in processes]
    assert b"Out of bounds" in outputs[0][0], outputs
    return outputs[0][0]


def last_row(table):
    return table.decode().splitlines()[-2].split()


@pytest.mark.parametrize(("device", "age"), [("cuda", "oldest"), ("rocm", "newest"), ("npu", "own")])
def test_every_collective_in_both_placements(tmp_path, device, age):
    for collective in COLLECTIVES:
        flags = ("-b", "5", "-e", "200000", "-f", "33", "-n", "3")
        table = run(collective, *flags, device=device, age=age)
        [result] = parse(tmp_path, table)
        assert (result.verdict, result.collective, result.device) == ("valid", collective, device)
        assert result.rows[-1].size_bytes == (179664 if collective in SPLIT else 179684)
        assert last_row(table)[-1] == ("N/A" if collective in ("alltoall", "sendrecv") else "0")


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_every_type_and_reduction(tmp_path, device):
    for dtype, op in itertools.product(sweep.DTYPES, sweep.OPS):
        table = run("all_reduce", *ONE_SIZE, "-d", dtype, "-o", op, device=device, ranks=2)
        [result] = parse(tmp_path, table)
        assert (result.verdict, result.rows[0].dtype, result.rows[0].op) == ("valid", dtype, op)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_the_check_counts_one_wrong_element_and_a_call_that_moves_nothing(collective):
    rank = 0 if collective in ("reduce", "gather") else 1
    one = last_row(run(collective, *ONE_SIZE, ranks=2, STANDIN_FAULT="corrupt", STANDIN_RANK=rank))
    none = last_row(run(collective, *ONE_SIZE, ranks=2, STANDIN_FAULT="idle"))
    has_in_place = collective not in ("alltoall", "sendrecv")
    assert one[8] == ("2" if collective in ("alltoall", "gather") else "1")  # one in each message
    assert int(none[8]) >= 12288
    assert not has_in_place or (int(one[12]) >= 1 and int(none[12]) >= 6000)


def test_one_rank_times_a_copy_and_never_a_call_in_place(tmp_path):
    table = run("broadcast", *ONE_SIZE, ranks=1)
    [result] = parse(tmp_path, table, ranks=1)
    assert last_row(table)[7:] == ["0", "0", *["N/A"] * 4]
    assert "one rank" in result.withheld
    assert last_row(run("all_reduce", *ONE_SIZE, ranks=1, STANDIN_FAULT="idle"))[8] == "12288"


def test_the_time_includes_the_wait_and_the_sweep_is_cut_to_fit(tmp_path):
    flags = ("-b", "65536", "-e", "1073741824", "-n", "2", "-w", "0")
    [result] = parse(tmp_path, run("all_reduce", *flags, ranks=2, STANDIN_FAULT="slow"))
    assert (result.verdict, len(result.rows)) == ("valid", 3)
    assert min(row.time_us for row in result.rows) >= 20_000
    assert "to fit memory" in result.notes[0]


def test_a_stranger_on_the_port_does_not_disturb_the_ranks(port):
    first = start(0, 2, port, "all_reduce", *ONE_SIZE)
    for junk in (
        b"GET / HTTP/1.0\r\n\r\n",
        b"[99, null]\n",
        b"[[], 1]\n",
        b"[1.0, 1]\n",
        b"7\n",
        b"[" * 9999 + b"\n",
    ):

        def send(junk=junk):
            with socket.socket() as stranger:
                return stranger.connect_ex(("127.0.0.1", port)) == 0 and stranger.send(junk)

        wait_until(send)
    second = start(1, 2, port, "all_reduce", *ONE_SIZE)
    assert [each.communicate(timeout=60)[1] for each in (first, second)] == [b"", b""]


@pytest.mark.parametrize("seconds", ["0", "-1", "1e12", "inf", "nan"])
def test_a_deadline_that_no_timer_can_hold_is_refused(seconds):
    done = subprocess.run([*WORKER, "all_reduce", f"-T={seconds}"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "at most 1000000 seconds" in done.stderr


FAULTS = {  # the faulty rank, the rank that reports it, and the words
    "hang": (2, 0, "rank 2 on b is stuck starting all_reduce of 49152 bytes"),
    "hang ": (0, 0, "rank 0 on a is stuck starting all_reduce"),
    "late": (1, 0, "rank 1 on b does not answer, and rank 0 is making the communicator"),
    "frozen": (1, 0, "rank 1 on b does not answer"),
    "frozen ": (0, 1, "rank 0 at 127.0.0.1 does not answer"),
    "absent": (2, 0, "rank 2 on b did not arrive within 5 s"),
    "absent ": (0, 1, "rank 1 on b: cannot reach rank 0 at 127.0.0.1"),
}


def test_nothing_waits_for_ever_and_the_stuck_rank_is_named():
    def last_words(fault, port):
        culprit, reporter, _ = FAULTS[fault]
        env = {"STANDIN_FAULT": fault.strip(), "STANDIN_RANK": culprit}
        ranks = [rank for rank in range(3) if rank != culprit or "absent" not in fault]
        processes = {rank: start(rank, 3, port, "all_reduce", *ONE_SIZE, "-T", "5", **env) for rank in ranks}
        try:
            return processes[reporter].communicate(timeout=90)[1].decode(), processes[reporter].returncode
        finally:
            for each in processes.values():
                each.kill()
                each.communicate()

    libraries("cuda", "newest")
    with ExitStack() as stack, ThreadPoolExecutor(len(FAULTS)) as pool:
        endings = pool.map(last_words, FAULTS, [stack.enter_context(reserved_port()) for _ in FAULTS])
        for (_, _, words), (said, status) in zip(FAULTS.values(), endings, strict=True):
            assert words in said
            assert status == 1
