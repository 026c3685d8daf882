"""perftest: its logs, its plan, a stand-in program on the test bed, and the real one over software RoCE."""

import json
import platform
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.bench.logs import LogReader, parse_log
from clusterctl.bench.logs.verdict import Planned, judge
from clusterctl.model.errors import InputError
from tests.bench import perftest_in_guest
from tests.plan.planning import plan, write
from tests.support import ROOT, need, need_program, shared
from tests.topology import guest

RULE = "-" * 87
TITLE = "                    RDMA_Write BW Test\n Dual-port       : OFF\t\tDevice         : mlx5_3\n"
HEADER = " #bytes     #iterations    BW peak[{0}]    BW average[{0}]   MsgRate[Mpps]\n"
LATENCY = (
    " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]"
    "   99% percentile[usec]   99.9% percentile[usec] \n"
    " 2       1000    1.10     4.00    1.20     \t       1.25     \t0.10   \t\t1.40 \t\t4.00\n"
)


def table(unit="Gb/sec", average="392.00", sizes=(65536,)):
    return HEADER.format(unit) + "".join(f" {size}  5000  0.00  {average}\t\t 0.747681\n" for size in sizes)


def read(text):
    reader = LogReader()
    for line in text.splitlines():
        reader.feed(line)
    return [judge(run, Planned()) for run in reader.close()]


@pytest.mark.parametrize(
    ("unit", "average"), [("Gb/sec", "392.00"), ("MB/sec", "46730.04"), ("MiB/sec", "46730.04")]
)
@pytest.mark.parametrize("prefix", ["", "gpu07: ", "[1,0]<stdout>:", "2026-03-01T10:00:00Z "])
def test_each_unit_gives_the_same_bandwidth(unit, average, prefix):
    text = f"{TITLE}{RULE}\n{table(unit, average)}{RULE}"
    [result] = read("".join(prefix + line for line in text.splitlines(keepends=True)))
    assert (result.tool, result.verdict, result.versions["device"]) == ("perftest", "unchecked", "mlx5_3")
    assert (result.rows[0].busbw, result.rows[0].time_us) == pytest.approx((49, 65536 / 49e3))


def test_latency_gpu_memory_and_both_ends_in_one_terminal():
    timed = " #bytes        #iterations       t_avg[usec]    tps average\n 2   2000000   1.50   333333.33\n"
    assert [each.rows[0].time_us for each in read(LATENCY + timed)] == [1.25, 1.5]
    gpu, host = read(f"initializing CUDA\n{TITLE}{table()}{RULE}\n{TITLE}{table()}")
    assert (gpu.device, host.device) == ("cuda", "cpu")
    assert [each.verdict for each in read(TITLE * 2 + table() * 2)] == ["unchecked"] * 2
    [both_ways] = read(TITLE.replace("BW", "Bidirectional BW") + table())
    assert "sum of both directions" in both_ways.notes[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TITLE, "stopped before its first row"),
        (TITLE + table(sizes=(2, 4, 8)), "no row at 16"),
        (TITLE + table()[:-15], "cannot be read"),
        (TITLE + table(average="0.00"), "nothing was measured"),
        (
            TITLE + table() + " Completion with error at client\n Failed status 12: wr_id 0",
            "Failed status 12",
        ),
        (LATENCY.replace("usec", "cycles"), "cannot be read"),
    ],
)
def test_a_broken_run_is_invalid(text, words):
    [result] = read(text)
    assert result.verdict == "invalid"
    assert words in " ".join(result.reasons)


@given(st.integers(0, 420), st.integers(0, 12), st.text(" \t\n-#[]0123456789.einf", max_size=6))
def test_damage_never_raises_and_a_cut_never_changes_the_figure(at, length, junk):
    text = f"{TITLE}{RULE}\n{table()}{RULE}\n"
    read(text[:at] + junk + text[at + length :])
    assert {row.busbw for each in read(text[:at]) for row in each.figures} <= {49}


@pytest.mark.parametrize("name", ["ib_write_bw_gbits.excerpt.txt", "ib_write_bw_mbytes_both_ends.txt"])
def test_the_corpus(name):
    expected = json.loads(shared("corpus/logs/expected.json").read_text())[name]
    rows = [row for each in parse_log(shared(f"corpus/logs/{name}")) for row in each.figures]
    gbs = expected["peak_bw_average_as_printed"] * {"Gb/sec": 1 / 8, "MB/sec": 2**20 / 1e9}[expected["unit"]]
    assert [row.busbw for row in rows] == pytest.approx([gbs] * expected["rows"])


def planned(folder, bench, modifiers="", **options):
    text = f"version: 1\nsteps: [{{name: b, bench: {{{bench}}}, {modifiers}}}]"
    return plan(folder, text, topology=ROOT / "topology/nvlink-8gpu.xml", **options)[0].action


def test_each_rank_gets_the_nic_of_its_rail(tmp_path):
    action = planned(tmp_path, "tool: perftest, args: [-q, 4]")
    nics = [rank.env["CLUSTERCTL_NIC"] for rank in action.ranks]
    assert nics == [rank.binding.nics[0] for rank in action.ranks[:8]] * 2
    assert " ".join(action.ranks[0].argv[2:]) == (
        "--program=ib_write_bw sendrecv -b 8388608 -e 8388608 -f 2 --device cuda -- -q 4"
    )
    named = planned(tmp_path, "path: ib_send_lat, args: [--host-memory]", "env: {NCCL_IB_HCA: '=mlx5_5:2'}")
    assert (named.tool, named.device, list(named.sizes)) == ("perftest", "cpu", [8])
    assert named.ranks[0].env["CLUSTERCTL_NIC"] == "mlx5_5:2"


@pytest.mark.parametrize(
    ("bench", "modifiers", "hosts", "words"),
    [
        ("", "", "a,b,c", "pairs the hosts, and this step has 3"),
        ("", "ranks: {per_host: 1}", "a", "this step has 1 rank"),
        ("collective: all_reduce", "", "a", "perftest has no all_reduce"),
        ("args: [-a]", "", "a", "cannot hold -a"),
        ("iters: 2", "", "a", "fewer than 5"),
    ],
)
def test_mistake(tmp_path, bench, modifiers, hosts, words):
    with pytest.raises(InputError, match=words):
        planned(tmp_path, f"tool: perftest, {bench}", modifiers, hosts=hosts)


# The two ends meet over TCP, as perftest's do. The figure is made up from the NIC's number.
STANDIN = """
import socket, sys, time
def flag(name): return sys.argv[sys.argv.index(name) + 1]
if "--help" in sys.argv: sys.exit(print("--use_cuda=<cuda device id>"))
if flag("-d") == "mlx5_9": sys.exit(" Unable to find the Infiniband/RoCE device")
if sys.argv[-2] == "-p":
    time.sleep(0.3)
    try: sys.exit(socket.socket().bind(("", int(flag("-p")))) or "any process could have taken the port")
    except OSError: pass
    assert socket.create_server(("", int(flag("-p")))).accept()[0].recv(99) == flag("-d").encode()
else:
    try: socket.create_connection((sys.argv[-1], int(flag("-p")))).send(flag("-d").encode())
    except OSError: sys.exit("Couldn't connect to " + sys.argv[-1])
    print(f"{400 - 200 * int(flag('-d')[-1]):f}")
"""


@pytest.mark.slow
def test_the_slowest_rail_is_the_figure_and_a_failure_names_its_pair(cluster, tmp_path):
    write(tmp_path, f"#!{sys.executable} -S{STANDIN}", "ib_write_bw").chmod(0o755)
    text = f"""
    version: 1
    hosts: n[1-2]
    steps:
      - name: b
        matrix: {{times: [1, 9]}}
        ranks: {{per_host: 2}}
        env: {{NCCL_IB_HCA: "=mlx5_{{{{ rank.local * matrix.times }}}}"}}
        bench: {{tool: perftest, path: {tmp_path}}}
    """
    good, bad = cluster.clusterctl_json("apply", write(tmp_path, text), expect=1)["steps"]
    assert (good["status"], good["result"]["verdict"]) == ("ok", "unchecked")
    assert [row["busbw"] for row in good["result"]["rows"]] == [25]
    assert good["result"]["notes"] == ["n1 mlx5_1 to n2 mlx5_1: 25 GB/s", "n1 mlx5_0 to n2 mlx5_0: 50 GB/s"]
    assert "mlx5_9 exited with status 1: Unable to find" in bad["error"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_real_perftest_over_software_roce(tmp_path):
    need(platform.machine() == "x86_64", "the guest runs this host's programs, which must be x86-64")
    need_program("ib_write_bw", *guest.PROGRAMS)
    guest.fetch()
    console = guest.boot(perftest_in_guest.__name__, tmp_path)
    assert (tmp_path / "direct").exists(), console
    [bandwidth], [latency] = parse_log(tmp_path / "bandwidth"), parse_log(tmp_path / "latency")
    assert [row.size_bytes for row in bandwidth.figures + latency.figures] == [4096, 8192, 8]
    assert (bandwidth.device, bandwidth.notes[0]) == (
        "cpu",
        "host memory was used: this ib_write_bw cannot use cuda memory",
    )
    assert "mlx5_7 not found" in (tmp_path / "wrong-nic").read_text()
    direct = parse_log(tmp_path / "direct")
    assert [each.versions["test"] for each in direct] == [
        "RDMA_Write BW Test",
        "RDMA_Read BW Test",
        "RDMA_Write Latency Test",
    ]
    assert {each.verdict for each in direct} == {"unchecked"}
