"""`explain PATH...`: dumps, RAS reports and logs."""

import json
import os
import pickle
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.explain import ras, recorder, words
from clusterctl.explain.files import explain_paths
from clusterctl.model.errors import InputError
from tests.explain.dumps import dump, entry, trial, write
from tests.explain.reports import as_json, as_text, seat
from tests.support import clusterctl, clusterctl_json, shared


def named(found):
    return [each.rank for each in found.culprits]


def said(found):
    return "\n".join(found.causes)


@pytest.fixture
def explain(tmp_path):
    def explain(*texts):
        for number, text in enumerate(texts):
            data = (
                text
                if isinstance(text, bytes)
                else (text if isinstance(text, str) else "\n".join(text)).encode()
            )
            (tmp_path / f"file-{number}.out").write_bytes(data)
        return explain_paths([tmp_path / f"file-{number}.out" for number in range(len(texts))])

    return explain


@pytest.mark.parametrize(
    ("name", "state", "ranks"),
    [
        ("fr-lock-gil.tar.gz", "hung", [9, 14]),
        ("fr-gpu-error.tar.gz", "hung", [12, 14]),
        ("ras-incomplete-2node.txt", "hung", [3]),
        ("ras-mismatch-2.28.9.json", "hung", [1]),
        ("ras-healthy.txt", "running", []),
        ("watchdog-broadcast-timeout.log", "hung", []),
    ],
)
def test_real_evidence(name, state, ranks):
    found = explain_paths([shared(f"corpus/hangs/{name}")])
    assert (found.state, named(found)) == (state, ranks)


@pytest.mark.parametrize(("name", "guilty"), [("fr-lock-gil", {9, 14}), ("fr-gpu-error", {12, 14})])
@pytest.mark.parametrize("cut", [True, False])
def test_a_cut_or_missing_dump_is_reported_and_blames_no_other_rank(tmp_path, name, guilty, cut):
    with tarfile.open(shared(f"corpus/hangs/{name}.tar.gz")) as archive:
        dumps = {
            int(m.name.rpartition("_")[2]): archive.extractfile(m).read()
            for m in archive
            if "_dump" in m.name
        }
    for lost in dumps:
        left = {rank: data for rank, data in dumps.items() if rank != lost}
        found = explain_paths(
            [write(tmp_path / str(lost), left | ({lost: dumps[lost][:900]} if cut else {}))]
        )
        assert found.state == "hung"
        assert set(named(found)) <= guilty
        assert (
            f"trace_{lost}: it is cut short" in found.missing[0]
            if cut
            else f"no dump of rank {lost}" in found.missing[0]
        )
        assert set(named(found)) >= guilty - {lost}


WORLD = {0: range(4)}
DONE = [entry(0, 6, state="completed", frames=True)]
WAITING = [*DONE, entry(0, 7)]
JOBS = {  # the dump of rank 2 where the others wait in all_reduce 7; who is named, and why
    "outside": (DONE, [2], "has not joined all_reduce 7 of group 0, where ranks 0-1,3 wait"),
    "its place": (DONE, [2], "its last call was all_reduce from step (/job/train.py:40)"),
    "no call yet": ([], [2], "has not joined"),
    "other collective": (
        [*DONE, entry(0, 7, "broadcast")],
        [2],
        "called broadcast, where ranks 0-1,3 called all_reduce",
    ),
    "other collective, ended": ([*DONE, entry(0, 7, "broadcast", "completed")], [2], "called broadcast"),
    "other size": ([*DONE, entry(0, 7, size=512)], [2], "called all_reduce on 512 x Float"),
    "gpu stopped": ([entry(0, 6), entry(0, 7)], [2], "its GPU has probably stopped"),
    "dead": (None, [2], "left no dump"),
    "all wait": (WAITING, [], "All ranks wait in all_reduce 7 of group 0.\n" + words.NETWORK),
}


@pytest.mark.parametrize("name", JOBS)
def test_kinds_of_hang(tmp_path, name):
    entries, ranks, text = JOBS[name]
    dumps = {rank: dump(WORLD, WAITING) for rank in (0, 1, 3)}
    found = explain_paths([write(tmp_path, dumps | ({} if entries is None else {2: dump(WORLD, entries)}))])
    assert (found.state, named(found)) == ("hung", ranks)
    assert text in said(found)


TWO = {1: (0, 1), 2: (0, 1)}
UNDECIDED = {
    "a tie": (
        {0: dump(TWO, [entry(1, 1)]), 1: dump(TWO, [entry(1, 1, "broadcast")])},
        "cannot tell which side",
    ),
    "two orders": (
        {0: dump(TWO, [entry(1, 1), entry(2, 1)]), 1: dump(TWO, [entry(2, 1), entry(1, 1)])},
        "wait for each other",
    ),
    "uneven all_to_all": (
        {r: dump(WORLD, [entry(0, 1, "all_to_all", size=r or 9)]) for r in range(4)},
        "network",
    ),
    "few dumps": ({0: dump(WORLD, WAITING)}, "cannot clear ranks 1-3"),
    "a cut dump": (
        {r: dump(WORLD, WAITING)[: 99 if r == 2 else None] for r in range(4)},
        "cannot clear rank 2",
    ),
    "nothing pending": ({r: dump(WORLD, DONE) for r in range(4)}, "no rank that waits"),
}


@pytest.mark.parametrize("name", UNDECIDED)
def test_no_rank_is_named_without_proof(tmp_path, name):
    dumps, text = UNDECIDED[name]
    found = explain_paths([write(tmp_path, dumps)])
    assert named(found) == []
    assert text in said(found)


def test_old_parts_of_a_batch_are_not_pending(tmp_path):
    batch = [entry(0, 3, "send 0->1"), entry(0, 3, "recv 0<-1"), entry(0, 3, "send coalesced", "completed")]
    dumps = {0: dump(WORLD, batch), **{rank: dump(WORLD, [entry(0, 1)]) for rank in (1, 2, 3)}}
    assert named(explain_paths([write(tmp_path, dumps)])) == [0]


def test_two_stopped_gpus_whose_queues_begin_in_different_groups(tmp_path):
    groups = {1: range(4), 2: (2, 3)}
    queues = {1: [entry(1, 5), entry(1, 9)], 3: [entry(2, 3), entry(1, 5), entry(1, 9)]}
    dumps = {r: dump(groups, queues.get(r, [entry(1, 9), *[entry(2, 8)] * (r == 2)])) for r in range(4)}
    assert named(explain_paths([write(tmp_path, dumps)])) == [1, 3]


def test_a_cut_archive_does_not_stop_the_rest(tmp_path):
    folder = write(tmp_path, {rank: dump(WORLD, DONE if rank == 1 else WAITING) for rank in range(4)})
    (folder / "old.tar.gz").write_bytes(b"\x1f\x8b\x08")
    found = explain_paths([folder])
    assert (named(found), found.missing) == ([1], (f"{folder}/old.tar.gz: the archive is cut or damaged",))


def test_a_gpu_that_has_not_started_the_call(tmp_path):
    dumps = {r: dump(WORLD, [entry(0, 1, state="scheduled" if r == 1 else "started")]) for r in range(4)}
    assert named(explain_paths([write(tmp_path, dumps)])) == [1]


@pytest.mark.parametrize("seed", range(30))
def test_simulated_job(seed):
    guilty, found, _ = trial(seed, tensor=4, stages=4, replicas=2)
    assert found == guilty


@pytest.mark.parametrize("protocol", [2, 3, 4, 5, "json"])
def test_every_encoding_of_a_dump(protocol):
    document = pickle.loads(dump({0: range(300)}, WAITING))
    data = json.dumps(document).encode() if protocol == "json" else pickle.dumps(document, protocol)
    assert recorder.read(data) == recorder.read(dump({0: range(300)}, WAITING))


class Maker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_dump_is_run(tmp_path):
    dumps = {rank: dump(WORLD, WAITING) for rank in range(3)} | {
        3: pickle.dumps({"entries": Maker(tmp_path / "x")}, 2)
    }
    found = explain_paths([write(tmp_path / "dumps", dumps)])
    assert "more than plain values" in found.missing[0]
    assert not (tmp_path / "x").exists()


def test_limits(monkeypatch):
    with pytest.raises(ValueError, match="more than plain values"):
        recorder.read(b"\x80\x02}r\xff\xff\xff\x7fNNNNNNNN.")  # a memo index that takes 32 GB
    for reader, data in ((recorder, dump(WORLD, [])), (ras, as_text(8))):
        monkeypatch.setattr(reader, "LIMIT_BYTES", 64)
        with pytest.raises(ValueError, match="size limit of 64"):
            reader.read(data)


def counts(size, **odd):
    """Every rank has launched 9 all-reduces, but those given as r3={...}."""
    return {rank: odd.get(f"r{rank}", {"AllReduce": 9}) for rank in range(size)}


BEHIND = {"AllReduce": 8}
MISMATCH = ("#0-0 (ab12) MISMATCH", "  Communicator ranks have different AllReduce operation counts")
REPORTS = {
    "json, behind": (as_json(counts(4, r2=BEHIND)), [2], "has launched 8 AllReduce calls"),
    "json, silent": (as_json(counts(4, r1=None)), [1], "does not answer"),
    "invalid json of 2.28": (
        as_json(counts(16, r9=None), version="2.28.9"),
        [9],
        "on 10.0.0.2 does not answer",
    ),
    "json, other collective": (as_json(counts(4, r3=BEHIND | {"Broadcast": 1})), [3], "called Broadcast"),
    "json, error": (as_json(counts(4, r0={"AllReduce": 9, "error": 2})), [0], "has an NCCL error"),
    "json, a chain": (
        as_json(counts(4, r2=BEHIND, r3=BEHIND), {2: {"AllGather": 5}, 3: {"AllGather": 4}}),
        [3],
        "4 AllGather calls",
    ),
    "json, a tie": (as_json(counts(2, r1=BEHIND | {"Broadcast": 1})), [], "different collectives"),
    "text, behind": (
        as_text(
            8,
            *MISMATCH,
            "  7 ranks have launched up to operation 9",
            f"  Rank 5 has launched up to operation 8 -- {seat(5)}",
        ),
        [5],
        "8 AllReduce",
    ),
    "text, never launched": (
        as_text(
            8,
            *MISMATCH,
            "  6 ranks have launched up to operation 1",
            "  2 ranks have not launched any operations",
            f"  Rank 1 -- {seat(1)}",
            f"  Rank 6 -- {seat(6)}",
        ),
        [1, 6],
        "0 AllReduce",
    ),
    "text, the named ranks are ahead": (
        as_text(
            8,
            *MISMATCH,
            "  7 ranks have launched up to operation 8",
            f"  Rank 5 has launched up to operation 9 -- {seat(5)}",
        ),
        [],
        "rank 5 launched more",
    ),
    "json, one ahead and one behind": (
        as_json(counts(8, r1={"AllReduce": 10}, r6=BEHIND)),
        [6],
        "its peers 9",
    ),
    "text, never joined": (
        as_text(
            8, "#0-0 (ab) MISMATCH", "  7 ranks have status INIT", f"  Rank 4 has status NOCOMM -- {seat(4)}"
        ),
        [4],
        "never joined",
    ),
    "text of 2.24": (
        as_text(
            8,
            "DEAD",
            "  Process 5003 on node 10.0.0.1 managing GPU 3",
            "#0-0 (ab12) INCOMPLETE",
            "  The missing rank: 3",
        ),
        [3],
        "on 10.0.0.1 does not answer",
    ),
    "text, too many to name": (
        as_text(64, "#0-0 (ab) INCOMPLETE", "  Missing communicator data from 16 ranks"),
        [],
        "does not name them",
    ),
    "text, cut after its table": (
        as_text(8).replace("  OK", "  INCOMPLETE,MISMATCH"),
        [],
        "does not name them",
    ),
    "text, ranks that only report a peer's end": (
        as_text(
            8,
            "#0-0 (ab) ERROR",
            "  2 ranks reported Remote process exited or there was a network error",
            f"  Rank 1 -- {seat(1)}",
            f"  Rank 2 -- {seat(2)}",
            f"  Rank 6 reported Unhandled CUDA error -- {seat(6)}",
        ),
        [6],
        "has an NCCL error",
    ),
    "json, all have errors": (as_json({r: {"error": 6} for r in range(4)}), [], "whose came first"),
    "text, a job that ends": (
        as_text(
            8,
            "#0-0 (ab) MISMATCH",
            "  6 ranks have status NOCOMM",
            f"  Rank 4 has status FINALIZE -- {seat(4)}",
        ),
        [],
        "starts or ends",
    ),
    "text, unequal hosts": (
        as_text(
            10,
            "#0-0 (ab) INCOMPLETE",
            f"  Rank 1 -- {seat(9)}",
            "#1-0 (cd) INCOMPLETE",
            "  Rank 99999999 -- [process information not found]",
            communicator=2,
        ).replace(
            "      1         10            1         10       10",
            " 1 8 1\n 1 2 1\n(total) (total) (total)\n 2 10 10",
        ),
        [None],
        "rank 1 of its communicator",
    ),
    "a monitor's event": (
        "[2026-01-02 03:04:05] PEER_DEAD: Process 7 on node 10.0.0.3 managing GPU 1\n",
        [None],
        "on 10.0.0.3",
    ),
    "text, a part of the job": (
        as_text(16, "#0-0 (ab12) INCOMPLETE", f"  Rank 1 -- {seat(9)}", communicator=2),
        [None],
        "process 5009, rank 1 of its communicator",
    ),
}
SAVED = {
    "as it is": str.encode,
    "from windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "under a prompt": lambda text: f"$ ncclras -v\n\n{text}\n$ ".encode(),
    "with tabs": lambda text: text.replace("  ", "\t").encode(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", REPORTS)
def test_ras_report(explain, name, form):
    report, ranks, text = REPORTS[name]
    found = explain(SAVED[form](report))
    assert (found.state, named(found)) == ("hung", ranks)
    assert text in said(found)


def test_counts_that_move_between_two_reports_are_no_hang(explain):
    first, second = as_json(counts(4, r2=BEHIND)), as_json({r: {"AllReduce": 20 + r % 2} for r in range(4)})
    for found in (explain(first, second), explain(f"{first}\n{second}")):
        assert (found.state, named(found)) == ("running", [])
    assert named(explain(first, first)) == [2]


def timeout(rank, call="ALLREDUCE"):
    return (
        f"[rank{rank}]:[E102 03:04:05.6 ProcessGroupNCCL.cpp:757] [Rank {rank}] Watchdog caught"
        f" collective operation timeout: WorkNCCL(SeqNum=7, OpType={call}, NumelIn=8, NumelOut=8) ran for 9"
    )


def raised(rank, error):
    lines = ("Traceback (most recent call last):", '  File "train.py", line 4, in <module>', error)
    return [f"[rank{rank}]: {line}" for line in lines]


PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer [10.0.0.2]:7"
SIZE = "a:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 4 cudaDev 0 - Init COMPLETE"
IDLE = (
    "[rank2]:[E102] [PG ID 0 PG GUID 0(default_pg) Rank 2] Received a dump signal due to a"
    " collective timeout from  rank 0. Last enqueued NCCL work: 6, last completed NCCL work: 6."
)
NEW_WARNING = "a:7:9 [0] init.cc:1 NCCL WARN something new"
ROOT_CAUSE = [
    "Root Cause (first observed failure):",
    "[0]:",
    "  host      : b",
    "  rank      : 5 (local_rank: 1)",
]
LOGS = {
    "an echo is printed first": (
        [*raised(0, PEER_GONE), *raised(3, "ValueError: bad batch")],
        "failed",
        [3],
        "bad batch",
    ),
    "noise before the failure": (
        [
            "[rank0]: ERROR could not upload the chart",
            *raised(1, "torch.OutOfMemoryError: CUDA out of memory."),
        ],
        "failed",
        [1],
        "memory ran out",
    ),
    "a crash, then timeouts": (
        [*raised(2, "KeyError: 'x'"), timeout(0), timeout(1)],
        "failed",
        [2],
        "KeyError",
    ),
    "slurm": (
        [f" 0: {PEER_GONE}", "srun: error: b: task 6: Killed", "srun: error: a: task 0: Aborted"],
        "failed",
        [6],
        "on b",
    ),
    "open mpi": (
        ["mpirun noticed that process rank 3 with PID 0 on node b exited on signal 11 (Segmentation fault)."],
        "failed",
        [3],
        "signal 11",
    ),
    "torchrun": (
        [*raised(0, PEER_GONE), *ROOT_CAUSE, "  exitcode  : -9 (pid: 7)"],
        "failed",
        [5],
        "signal 9",
    ),
    "torchrun's root cause is an echo": (
        [*raised(5, PEER_GONE), *ROOT_CAUSE, "  exitcode  : 1 (pid: 7)"],
        "failed",
        [],
        "follows from another rank's failure",
    ),
    "a stored log": (
        ["n1 0 stderr| " + PEER_GONE, "n2 1 stderr| RuntimeError: CUDA error: uncorrectable ECC error"],
        "failed",
        [1],
        "Xid",
    ),
    "one rank is silent": ([SIZE, *map(timeout, (0, 1, 3))], "hung", [2], "printed no timeout"),
    "the job's size is unknown": (list(map(timeout, (0, 1, 3))), "hung", [], "cannot tell for which"),
    "one rank is idle": ([timeout(0), IDLE], "hung", [2], "never launched call 7"),
    "another collective": (
        [timeout(0), timeout(1, "BROADCAST"), timeout(2)],
        "hung",
        [1],
        "called BROADCAST",
    ),
    "all time out": ([SIZE, *map(timeout, range(4))], "hung", [], "network"),
    "an unlabelled error after timeouts": (
        [timeout(0), IDLE, "Traceback (most recent call last):", "RuntimeError: worker exited"],
        "hung",
        [2],
        "never launched",
    ),
    "torchrun under srun": (
        [f"1: {line}" for line in raised(13, "KeyError: 'x'")],
        "failed",
        [13],
        "KeyError",
    ),
    "an early warning of NCCL's, then an exception": (
        [NEW_WARNING, *raised(2, "KeyError: 'x'")],
        "failed",
        [2],
        "KeyError",
    ),
    "an early warning of NCCL's, then timeouts": (
        [SIZE, NEW_WARNING, timeout(0), IDLE],
        "hung",
        [2],
        "first warning, from a",
    ),
    "NCCL's warning says more than torch's exception": (
        [SIZE, NEW_WARNING, *raised(0, "DistBackendError: NCCL error in: a.cpp:1, internal error")],
        "failed",
        [0],
        "Rank 0 on a failed first (line 2",
    ),
    "a killed rank, and NCCL errors on its peers": (
        [
            *raised(0, "RuntimeError: NCCL error: unhandled system error"),
            "[rank: 3] Child process with PID 7 terminated with code -9.",
        ],
        "failed",
        [3],
        "signal 9",
    ),
    "RDMA retries run out because the peer was killed": (
        [
            NEW_WARNING.replace("something new", "NET/IB : Got completion with error 12"),
            "srun: error: b: task 6: Killed",
        ],
        "failed",
        [6],
        "on b",
    ),
    "an unknown warning on a rank that then echoes": (
        [SIZE, NEW_WARNING, *raised(0, PEER_GONE)],
        "failed",
        [],
        "something new",
    ),
    "nccl-tests lists its ranks": (
        [
            "#  Rank 11 Group  0 Pid  7 on  a device  0 [0x1] X",
            NEW_WARNING,
            "a: Test NCCL failure common.cu:1 'x'",
        ],
        "failed",
        [11],
        "something new",
    ),
    "exceptions that the job outlived": (
        [
            *(
                line.replace(": ", ":W0102 03:04:05.6 7 torch/_dynamo/a.py:1] ", 1)
                for line in raised(0, "TypeError: x")
            ),
            "[rank1]: Exception ignored in: <function close>",
            *raised(1, "OSError: bad handle"),
            "[W socket.cpp:4] [c10d] The socket has failed to bind (errno: 98 - Address already in use).",
            *raised(2, "RuntimeError: this flag is deprecated"),
        ],
        "failed",
        [2],
        "deprecated",
    ),
    "an unlabelled echo is torchrun's root cause": (
        [PEER_GONE, *ROOT_CAUSE, "  exitcode  : 1 (pid: 7)"],
        "failed",
        [],
        "follows from",
    ),
    "a waiter that torch aborts after a dump": (
        [
            IDLE.replace("2", "5").replace("work: 6,", "work: 7,"),
            IDLE,
            *ROOT_CAUSE,
            "  exitcode  : -6 (pid: 7)",
        ],
        "hung",
        [2],
        "never launched",
    ),
    "the group's title stands apart": (
        [timeout(0), IDLE.replace("ID 0 PG GUID 0", "0 ")],
        "hung",
        [2],
        "never launched",
    ),
    "a waiter that only got the dump signal": (
        [SIZE, *map(timeout, (0, 1, 3)), IDLE.replace("work: 6,", "work: 7,")],
        "hung",
        [],
        "cannot tell",
    ),
    "other groups have other sizes": (
        [timeout(0), timeout(1), timeout(4).replace("Rank 4", "Rank 0").replace("In=8", "In=9")],
        "hung",
        [],
        "cannot tell",
    ),
    "rank 0 never starts the communicator": (
        raised(
            3,
            "DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0]"
            " via c10d key-value store by key '0', but store->get('0') got error: wait timeout",
        ),
        "hung",
        [0],
        "has not started a communicator",
    ),
    "monitored_barrier": (
        raised(0, "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 9 ms"),
        "hung",
        [1, 3],
        "monitored_barrier",
    ),
    "a desync report": (
        [timeout(0), "  [2] finished collective #6, but didn't join collective #7"],
        "hung",
        [2],
        "desync",
    ),
    "a stuck watchdog": (
        [
            "[rank5]:[F102] [PG 0 Rank 5] ProcessGroupNCCL's watchdog got stuck for 480 seconds",
            *ROOT_CAUSE,
            "  exitcode  : -6",
        ],
        "hung",
        [],
        "stuck on rank 5",
    ),
    "open mpi 5 wraps its line": (
        ["prterun noticed that process rank 3 with PID 9 on node b exited on", "signal 11."],
        "failed",
        [3],
        "on b",
    ),
    "a report at the end of a long log": (
        [*["step 1 of 9, with a long line to fill the log"] * 2000, *REPORTS["text, behind"][0].splitlines()],
        "hung",
        [5],
        "8 AllReduce",
    ),
    "a healthy report, then timeouts": (
        [*as_text(4).splitlines(), timeout(0).partition(":")[2]],
        "hung",
        [],
        "timed out",
    ),
    "only a warning": (
        ["a:7:7 [0] init.cc:1 NCCL WARN something new", "step 2"],
        "unknown",
        [],
        "Nothing shows",
    ),
    "only noise": (["step 1", "ERROR could not upload the chart", "step 2"], "unknown", [], "Nothing shows"),
}


@pytest.mark.parametrize("space", [" ", "\t", "\xa0"])
@pytest.mark.parametrize("name", LOGS)
def test_log(explain, name, space):
    lines, state, ranks, text = LOGS[name]
    found = explain([line if "std" in line else line.replace(" ", space) for line in lines])
    assert (found.state, named(found)) == (state, ranks)
    assert text in said(found)


def test_a_log_that_was_truncated_while_it_was_written(explain):
    for zeros in (4090, 100_001):
        assert named(explain(b"\0" * zeros + b"[rank1]: RuntimeError: CUDA out of memory.\n")) == [1]


def test_a_log_for_each_rank(tmp_path):
    for rank, error in enumerate([PEER_GONE, "OSError: no such shard", PEER_GONE]):
        (tmp_path / f"rank_{rank}.log").write_text(f"Traceback (most recent call last):\n{error}\n")
    assert named(explain_paths([tmp_path])) == [1]


SAMPLES = [
    dump(WORLD, [*WAITING, entry(0, 1, "send 0->1")], {"0": {"last_enqueued_collective": 7}}),
    *(each[0].encode() for each in REPORTS.values()),
    *("\n".join(each[0][-40:]).encode() for each in LOGS.values()),
]


@given(st.sampled_from(SAMPLES), st.integers(0, 1 << 30))
def test_damaged_evidence_crashes_nothing(tmp_path_factory, sample, seed):
    chance, folder = random.Random(seed), tmp_path_factory.getbasetemp() / "damaged"
    for _ in range(10):
        data = bytearray(sample)
        for at in chance.sample(range(len(data)), 3):
            data[at : at + chance.choice([0, 1, 1, 5])] = chance.choice(
                [b"", b"9", b"-", b"N", chance.randbytes(1)]
            )
        found = explain_paths([write(folder, {0: dump(WORLD, WAITING), 1: bytes(data)})])
        assert found.causes


def test_what_cannot_be_read_is_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.tar.gz").write_bytes(b"\x1f\x8b\x08")
    twice = [write(tmp_path / name, {0: dump(WORLD, [])}) for name in "ab"]
    for paths, text in (
        ([tmp_path / "empty"], "nothing to read"),
        ([tmp_path / "absent.log"], "cannot read"),
        ([tmp_path / "cut.tar.gz"], "cut or damaged"),
        (twice, "two dumps of rank 0"),
    ):
        with pytest.raises(InputError, match=text):
            explain_paths(paths)


def test_command(tmp_path):
    folder = write(
        tmp_path / "dumps", {rank: dump(WORLD, DONE if rank == 1 else WAITING) for rank in range(4)}
    )
    found = clusterctl_json("explain", folder, expect=1)
    assert (found["state"], [each["rank"] for each in found["culprits"]]) == ("hung", [1])
    assert found["culprits"][0].keys() == {"rank", "host", "evidence"}
    assert "Rank 1 has not joined all_reduce 7" in clusterctl("explain", folder, expect=1).stdout
