"""Logs to rows and verdicts."""

import gzip
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.bench.logs import parse_log, reading
from clusterctl.model.errors import InputError
from clusterctl.model.result import Device
from tests.bench.samples import (
    FOOTER,
    SIZES,
    half,
    hccl,
    header,
    json_lines,
    nccl,
    opening,
    osu,
    parse,
    pieces,
    time_us,
)
from tests.support import clusterctl, clusterctl_json

TIMES = [(size, time_us(size)) for size in SIZES]
INFO = "gpu-a:700:712 [0] NCCL INFO "


def table(head, row):
    return [*opening(), head, *map(row, SIZES), *FOOTER]


def old_row(kind):
    return lambda size: "".join(pieces(size, "2e-07", kind))


def edited(log, old, new):
    assert any(old in line for line in log)
    return [line.replace(old, new) for line in log]


def timings(result):
    return [(row.size_bytes, pytest.approx(row.time_us)) for row in result.rows]


GENERATIONS = {
    "current": nccl(),
    "no redop or root": table(header("type", "error"), old_row("float")),
    "pasted without #": [line.lstrip("#") for line in nccl()],
    "blank redop": table(header("type redop", "error"), old_row("float")),
    "root alone": table(header("type root", "error"), old_row("float 0")),
    "milliseconds": table(
        "#  bytes  N  type  op" + "  time  algbw  busbw  res" * 2,
        lambda size: f"{size} {size // 4} float sum" + f" {time_us(size) / 1000} 5.0 7.5 0e+00" * 2,
    ),
    "time stamps": table(
        header(tail="  timestamp"), lambda size: "".join(pieces(size)) + "  2026-01-02 03:04:05"
    ),
    "per iteration": table(
        header(extra="  i_min  i_max  i_p99  i_cv%"),
        lambda size: pieces(size)[0] + (half(size) + "  1.0  2.0  3.0  4.0") * 2,
    ),
    "rccl's algorithm": table(
        header(tail="  algo  proto  nchannels"), lambda s: "".join(pieces(s)) + " RING LL 32"
    ),
    "one half": table(
        "# size count type redop root time algbw busbw #wrong", lambda s: "".join(pieces(s)[:2])
    ),
    "other order": table(
        "# size count type busbw algbw time #wrong",
        lambda size: f"{size} {size // 4} float 9.0 6.0 {time_us(size)} 0",
    ),
}


@pytest.mark.parametrize("name", GENERATIONS)
def test_table_is_read_by_its_header(tmp_path, name):
    [result] = parse(tmp_path, GENERATIONS[name])
    assert (result.verdict, result.ranks, result.collective) == ("valid", 4, "all_reduce")
    assert timings(result) == TIMES


LONE = nccl(hosts="a")
VERDICTS = {
    "wrong data": (nccl(wrong="1e+06"), {}, "invalid", "wrong data at 1M, 2M, 4M (6000000 wrong"),
    "wrong in place only": (
        [*nccl()[:-3], nccl()[-3][:-1] + "3", *FOOTER],
        {},
        "invalid",
        "wrong data at 4M",
    ),
    "failed footer": (edited(nccl(), "0 OK", "2 FAILED"), {}, "invalid", "2 out of bounds"),
    "failed average": (edited(nccl(), "99.5", "9 FAILED"), {}, "invalid", "NCCL_TESTS_MIN_BW"),
    "no footer": (nccl()[:-2], {}, "invalid", "cut off"),
    "no rows": (opening(), {}, "invalid", "stopped before its first row"),
    "lost row": (nccl()[:-4] + nccl()[-3:], {}, "invalid", "no row at 2M"),
    "repeated row": (nccl()[:-2] + nccl()[-3:], {}, "invalid", "does not account for a row at 4M"),
    "garbled time": (edited(nccl(), "30.97", "30.x7"), {}, "invalid", "cannot be read (line 10"),
    "garbled size": (edited(nccl(), "2097152", "209?152"), {}, "invalid", "cannot be read (line 10"),
    "not a number": (edited(nccl(), "30.97", "nan"), {}, "invalid", "cannot be read"),
    "no bandwidth": (edited(nccl(), "67.72", "nan"), {}, "invalid", "cannot be read (line 10"),
    "no time": (edited(nccl(), "30.97", "0.00"), {}, "invalid", "the time is 0 at 2M"),
    "an error of NaN under a good footer": (
        edited(GENERATIONS["blank redop"], "101.57   2e-07", "101.57   nan"),
        {},
        "invalid",
        "wrong data at 2M",
    ),
    "a starred error": (edited(GENERATIONS["blank redop"], "2e-07", "3e+00*"), {}, "invalid", "wrong data"),
    "too few ranks": (nccl(), {"ranks": 8}, "invalid", "4 ranks took part, not 8"),
    "lone rank": (LONE, {}, "invalid", "one rank ran alone"),
    "lone rank, not listed": (
        table("# size count type time algbw busbw", lambda s: f"{s} 1 float 1.0 9.0 0.00")[-6:],
        {"ranks": 4},
        "invalid",
        "ran alone",
    ),
    "lone ranks at once": (
        [line for line in LONE for _ in range(3)],
        {},
        "invalid",
        "3 processes each ran alone",
    ),
    "one rank on purpose": (LONE, {"ranks": 1}, "valid", "nothing crosses a link"),
    "not checked": (nccl(wrong="N/A", validation=0), {}, "unchecked", "not checked"),
    "zeros with checking off": (nccl(validation=0), {}, "unchecked", "not checked"),
    "cut to fit": (
        [*opening(), "# Reducing maxBytes to 3000000 due to memory limitation", *nccl()[7:-3], *FOOTER],
        {},
        "valid",
        "to fit memory",
    ),
    "another collective": (nccl(), {"collective": "gather"}, "valid", "ran all_reduce, not gather"),
    "a damaged figure": (edited(nccl(), "101.57", "901.57"), {}, "valid", "do not agree at 2M"),
    "a wrong name": (nccl(name=""), {"collective": "gather"}, "valid", "gather on 4 ranks gives 0.75"),
    "split groups": (edited(nccl(), "3 Group  0", "3 Group  1"), {}, "valid", "per group"),
    "other library": (
        ["# nccl-tests version 2.1 nccl-headers=22807 nccl-library=22105", *nccl()],
        {},
        "valid",
        "loaded 22105",
    ),
    "failure before any table": (
        ["a: Test CUDA failure common.cu:9 'out of memory'"],
        {},
        "invalid",
        "memory ran out",
    ),
    "hccl": (hccl(), {}, "valid", "--ranks"),
    "hccl in steps": (hccl((100, 200, 300, 400), last=450), {}, "valid", "--collective"),
    "hccl unchecked": (hccl(check="NULL"), {}, "unchecked", "not checked"),
    "hccl wrong": (hccl(check="failed"), {}, "invalid", "wrong data"),
    "hccl wrong on another rank": (
        [*hccl(), "rank id 3, check result failed"],
        {},
        "invalid",
        "data check failed",
    ),
    "hccl counts errors": ([*hccl(), "total err is 4"], {}, "invalid", "data check failed"),
    "hccl without rules": (edited(hccl(), "|", ""), {}, "valid", "--ranks"),
    "hccl rows twice": ([*hccl(), *hccl()[2:]], {}, "invalid", "each run alone"),
    "hccl cut off": (hccl()[:-1], {}, "invalid", "no row at 4M"),
    "hccl cut after one row": (hccl()[:-2], {}, "invalid", "did not finish"),
    "hccl cut in a row": ([*hccl()[:-1], hccl()[-1][:30]], {}, "invalid", "cannot be read"),
    "osu": (osu(), {}, "valid", "where its sweep should end"),
    "osu unchecked": (osu(check=""), {}, "unchecked", "not checked"),
    "osu wrong": (osu(check="Fail"), {}, "invalid", "wrong data"),
    "osu aborted": ([*osu(), "[a:7] Signal: Bus error (7)"], {}, "invalid", "a rank crashed"),
    "osu out of time": (
        [*osu(), "slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 2026-01-02T03:04:05 ***"],
        {},
        "invalid",
        "the scheduler ended the job",
    ),
    "osu lost row": (osu((8, 16, 64)), {}, "invalid", "a row is lost"),
    "osu cut in a row": ([*osu(check=""), "8388608   93.8"], {}, "invalid", "cannot be read"),
    "json lines": (json_lines(), {}, "invalid", "JSON lines have no footer"),
    "json wrong in place": (json_lines(wrong=("0", "5")), {}, "invalid", "(15 wrong"),
    "json cut in a line": ([*json_lines(), json_lines()[0][:50]], {}, "invalid", "cannot be read"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(tmp_path, name):
    log, hints, verdict, words = VERDICTS[name]
    [result] = parse(tmp_path, log, **hints)
    assert result.verdict == verdict
    assert words in "\n".join(result.notes if verdict == "valid" else result.reasons)


@pytest.mark.parametrize(
    ("log", "hints", "size", "factor"),
    [
        (hccl(), {"collective": "all_reduce", "ranks": 8}, 1 << 20, 1.75),
        (hccl(), {"collective": "all-gather", "ranks": 8}, 1 << 20, 0.875),
        (["mpirun -n 8 ./bin/broadcast_test -b 1M", *hccl()], {}, 1 << 20, 1),
        (osu(title="Reduce_scatter"), {"ranks": 4}, 1 << 20, 0.75),
        (osu(title="All-to-All Personalized Exchange"), {"ranks": 4}, 4 << 20, 0.75),
    ],
)
def test_bandwidth_is_worked_out_where_it_is_not_printed(tmp_path, log, hints, size, factor):
    row = parse(tmp_path, log, **hints)[0].rows[0]
    algbw = size / 20.49e3
    assert (row.size_bytes, row.algbw, row.busbw) == (
        size,
        pytest.approx(algbw),
        pytest.approx(algbw * factor),
    )


def test_json_lines_give_the_out_of_place_figures(tmp_path):
    [result] = parse(tmp_path, json_lines())
    assert (result.ranks, [row.busbw for row in result.rows]) == (4, [3, 3, 3])


def test_devices_and_versions(tmp_path):
    [result] = parse(tmp_path, ["RCCL version : 2.22.3-x", *nccl()])
    assert (result.tool, result.device, result.versions) == ("rccl-tests", "rocm", {"rccl": "2.22.3-x"})
    assert result.devices[2] == Device(2, "gpu-b", "0000:12:00.0", "Model X")


def test_each_run_of_a_file_is_judged_by_itself(tmp_path):
    crash = [*opening(name="gather_perf"), "gpu-a: Test NCCL failure common.cu:1 'unhandled system error'"]
    log = [*nccl(), *crash, *opening(name="")[:1], *nccl(name=""), *hccl(), *osu(title="Broadcast"), *nccl()]
    assert [(each.collective, each.verdict) for each in parse(tmp_path, log)] == [
        ("all_reduce", "valid"),
        ("gather", "invalid"),
        ("unknown", "invalid"),
        ("unknown", "valid"),
        ("unknown", "valid"),
        ("broadcast", "valid"),
        ("all_reduce", "valid"),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Using network Socket", "fell back to TCP"),
        ("Channel 00/0 : 1[1] -> 2[0] [send] via NET/Socket/0", "fell back to TCP"),
        ("Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/0", "GPUDirect RDMA is off"),
        ("Channel 00/0 : 1[1] -> 2[0] [send] via NET/AWS Libfabric/0", "GPUDirect RDMA is off"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "memlock"),
        ("Call to ibv_create_cq failed", "memlock"),
        ("failed to extend /dev/shm/nccl-x to 9637892 bytes", "--shm-size"),
        ("unlink shared memory /dev/shm/nccl-x failed", "RemoveIPC"),
        ("Call to ibv_modify_qp failed with error Invalid argument", "NCCL_IB_GID_INDEX"),
        ("NET/IB : Got completion with error 12, opcode 0, vendor err 129", "cannot reach each other"),
        (
            "NET/IB: Got completion from peer x with status=IBV_WC_RETRY_EXC_ERR(12)",
            "cannot reach each other",
        ),
        ("NET/IB : Got completion with error 4, opcode 0, vendor err 81", "ACS"),
        ("Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_signature(tmp_path, line, words):
    [passed] = parse(tmp_path, [*opening(), INFO + line, *nccl()[7:]])
    [failed] = parse(tmp_path, [*opening(), INFO + line])
    assert passed.verdict == "valid"
    assert [words in note for note in passed.notes] == [True]
    assert words in "".join(failed.reasons + failed.notes)


@pytest.mark.parametrize(
    ("hosts", "line"), [("aaaa", "Using network Socket"), ("aabb", "via NET/IB/0/GDRDMA")]
)
def test_harmless_lines_raise_no_note(tmp_path, hosts, line):
    log = nccl(hosts=hosts)
    assert parse(tmp_path, [*log[:5], INFO + line, *log[5:]])[0].notes == ()


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "script's cr cr lf": lambda text: text.replace("\n", "\r\r\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "a legacy code page": lambda text: "测试\n".encode("gbk") + text.encode(),
    "an endless line": lambda text: ("9 " * 300_000 + "\n" + text).encode(),
    "colour": each_line(lambda line: f"\x1b[1;32m{line}\x1b[0m"),
    "tabs": each_line(lambda line: "\t".join(line.split())),
    "one space": each_line(lambda line: " ".join(line.split())),
    "no-break spaces": each_line(lambda line: line.replace(" ", "\xa0")),
    **{
        prefix: each_line(prefix.__add__)
        for prefix in (
            " 0: ",
            "[0] ",
            "[1,0]<stdout>:",
            "[prterun-a-77@1,0]<stdout>: ",
            "Fri Jan  2 03:04:05 2026[1,0]<stdout>:",
            "gpu-a: ",
            "[default0]:",
            "2026-01-02T03:04:05.678Z ",
            "[2026-01-02 03:04:05] ",
            "Jan 02 03:04:05 gpu-a bash[77]: ",
            "1767323045.678 ",
            "launcher-1  | ",
            "> ",
        )
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_logs_as_people_save_them(tmp_path, form):
    for log in (nccl(), hccl(), osu(), osu(check=""), json_lines()):
        assert parse(tmp_path, SAVED[form]("\n".join(log) + "\n")) == parse(tmp_path, log)


BETWEEN_PIECES = st.sampled_from(
    [
        "",
        "[1,0]<stdout>:",
        "[0] ",
        INFO + "Channel 01/0 : 0[0] -> 1[1] via P2P/IPC\n",
        INFO + "AllReduce: count 16 datatype 7\n" + INFO + "16 coll channels\n",
        "\ngpu-b:702:720 [2] misc/socket.cc:50 NCCL WARN retrying 1 2 3\n",
        "[1,2]<stdout>:gpu-b:702:720 [2] NCCL INFO Connected all rings\n[1,0]<stdout>:",
        "NCCL version 2.21.5+cuda12.4\n",
    ]
)


@given(st.lists(BETWEEN_PIECES, min_size=9, max_size=9))
def test_rows_survive_text_inside_them(tmp_path_factory, noise):
    folder, written = tmp_path_factory.getbasetemp(), iter(noise)
    rows = ["".join(piece + next(written) for piece in pieces(size)) for size in SIZES]
    [result] = parse(folder, [*opening(), header(), *rows, *FOOTER])
    assert (result.verdict, result.rows) == ("valid", parse(folder, nccl())[0].rows)


@pytest.mark.parametrize("log", [nccl()[:-1], hccl()])
def test_a_log_cut_anywhere_is_never_valid_and_invents_nothing(tmp_path, log):
    text, whole = "\n".join(log).encode(), parse(tmp_path, log)[0].rows
    for end in range(len(log[0]) + 1, len(text)):
        [result] = parse(tmp_path, text[:end])
        assert result.verdict == "invalid"
        assert result.rows == whole[: len(result.rows)]


def test_damaged_logs_crash_nothing(tmp_path):
    chance = random.Random(5)
    logs = [*GENERATIONS.values(), *(case[0] for case in VERDICTS.values())]
    words = [*{word for log in logs for line in log for word in line.split()}, "9" * 5000, "9" * 20, "1e999"]
    words = [*sorted(words), "", "0", "-1", "inf", "\n", "\0", "²", "٣", "[" * 2000, "null", INFO]
    verdicts = set()
    for _ in range(2500):
        text = " \n ".join(chance.choice(logs) + chance.choice(logs)).split(" ")
        spots = [at for at, word in enumerate(text) if word]
        for at in chance.sample(spots, chance.randint(1, 6)):
            text[at] = chance.choice(words)
        try:
            verdicts |= {
                each.verdict
                for each in parse(tmp_path, " ".join(text).encode(), ranks=chance.choice([None, 4]))
            }
        except InputError:
            verdicts.add("refused")
    assert verdicts >= {"valid", "unchecked", "invalid"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "the log is empty"),
        (b"hello\n", "no benchmark run"),
        (gzip.compress(b"# nThread", mtime=0), "compressed"),
        (nccl()[8:], "with its header"),
        (["USAGE: all_reduce_perf"], "a flag that it does not know"),
        (["# OSU MPI Bandwidth Test v7.5", "# Size Bandwidth (MB/s)", "8 1.00"], "no benchmark run"),
    ],
)
def test_what_is_no_log_is_refused(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        parse(tmp_path, content)


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "ENDLESS_CHARS", 1 << 20)
    with pytest.raises(InputError, match="size limit of 1M"):
        parse_log("/dev/zero")
    monkeypatch.setattr(reading, "MAX_ENTRIES", 6)
    with pytest.raises(InputError, match=r"run\.log:11: .* limit of 6 rows"):
        parse(tmp_path, nccl())


def test_command(tmp_path):
    log = tmp_path / "a.log"
    log.write_text("\n".join(nccl()))
    [result] = clusterctl_json("parse", "-", input=log.read_text())["results"]
    assert result.keys() >= {"tool", "device", "collective", "ranks", "verdict", "reasons"}
    assert (
        result["rows"][0].items()
        >= {"size_bytes": 1 << 20, "time_us": 20.49, "algbw": 51.18, "wrong": 0}.items()
    )
    assert "4 ranks took part, not 8" in clusterctl("parse", log, "--ranks", 8, expect=1).stdout
    assert (
        "did you mean 'all_gather'" in clusterctl("parse", log, "--collective", "algather", expect=2).stderr
    )
    assert "cannot read the log" in clusterctl("parse", tmp_path, expect=2).stderr
