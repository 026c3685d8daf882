"""Causes named from a log's lines, figures that no hardware gives, and the tools' own rounding."""

import re

import pytest

from clusterctl.bench.formulas import Sweep, size_at
from clusterctl.bench.logs import causes
from clusterctl.bench.logs.verdict import Planned
from clusterctl.bench.logs.watch import Watch
from clusterctl.bench.tools import hccl_test, osu
from clusterctl.bench.tools.base import Request
from clusterctl.model.launch import Output
from clusterctl.model.result import ONE_RANK
from tests.bench import samples
from tests.bench.samples import FOOTER, SIZES, hccl, header, json_lines, nccl, opening, parse, pieces

INFO = "gpu-b:702:720 [2] NCCL INFO "
WARN = "[2026-01-02 03:04:05] gpu-b:702:720 [2] "
FAILURE = "gpu-b: Test NCCL failure common.cu:10 'unhandled system error'"
PREFIXES = ("", " 2: ", "[1,2]<stderr>:", "2026-01-02T03:04:05.678Z ")
H100, WORKSTATION = "NVIDIA H100 80GB HBM3", "NVIDIA RTX A5000"


def warn(text, file="misc/wrap.cc"):
    return f"{WARN}{file}:77 NCCL WARN {text}"


def cuda(text):
    return f"gpu-b: Test CUDA failure common.cu:10 '{text}'"


def on(model, log):
    return [line.replace("Model X", model) for line in log]


def own_words(result):
    return "\n".join(re.sub(r" \(line \d+: .*", "", each) for each in result.reasons + result.notes)


FAILED = [  # lines, the advice, and wrong advice
    (
        [warn("Cuda failure 401 'the operation cannot be performed'", "transport/nvls.cc")],
        "NVLS_ENABLE=0",
        "",
    ),
    (
        [warn("Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2 : CUDA error 1")],
        "Fabric Man",
        "",
    ),
    ([warn("Cuda failure 802 'system not yet initialized'")], "nvidia-fabricmanager", ""),
    ([warn("MNNVL (cliqueSize 4) is available but not working on this system.")], "IMEX", ""),
    ([warn("socketPollConnect: connect to 172.17.0.1<4> returned No route to host, exceeded")], "IFNAME", ""),
    (
        [
            INFO + "Could not find real path of /sys/class/net/br0/device",
            warn("Connect to 10.0.0.1<5> failed"),
        ],
        "NCCL_SOCKET_IFNAME",
        "TOPO_FILE",
    ),
    ([cuda("CUDA driver version is insufficient for CUDA runtime version")], "update the driver", ""),
    ([cuda("system has unsupported display driver / cuda driver combination")], "kernel module", ""),
    ([cuda("no kernel image is available for execution on the device")], "not built for this GPU", ""),
    ([cuda("uncorrectable ECC error encountered")], "Xid", ""),
    ([cuda("Invalid access of peer GPU memory over nvlink or a hardware error")], "Xid", ""),
    (["Memory access fault by GPU node-4 (Agent handle: 0x5) on address 0x7f"], "kernel crashed", ""),
    (["srun: error: gpu-b: task 2: Bus error (core dumped)"], "/dev/shm", ""),
    (
        [warn("Error while attaching to shared memory segment /dev/shm/nccl-? (size 0)")],
        "CUMEM_HOST",
        "small",
    ),
    ([warn("Error while creating shared memory segment /dev/shm/nccl-aB (size 96)")], "too small", "CUMEM"),
    ([warn("Call to mlx5dv_reg_dmabuf_mr failed with error Invalid argument")], "DMABUF_ENABLE", "memlock"),
    ([warn("Call to ibv_reg_mr failed with error Bad address")], "nvidia-peermem", "memlock"),
    ([warn("Call to ibv_create_qp failed with error Invalid argument")], "the first error", "memlock"),
    ([warn("Call to ibv_modify_qp failed with 110 Connection timed out")], "no route", "GID"),
    ([warn("hipIpcGetMemHandle failed : invalid argument")], "HSA_ENABLE_IPC_MODE_LEGACY", ""),
    (
        [warn("NET/OFI Unable to register memory (type = 1) RC: 12, Error: Cannot allocate memory")],
        "memlock",
        "",
    ),
    (
        [warn("NET/OFI Unable to register memory (type = 2) for device 1. RC: -22")],
        "EFA installer",
        "memlock",
    ),
    ([INFO + "NET/OFI No eligible providers were found", warn("it broke")], "the first error", "fi_info"),
    (
        [warn("Call to bind failed: Address already in use", "ras/client_support.cc"), warn("it broke")],
        "the first error",
        "port is taken",
    ),
    (
        ["gpu-b:702:720 [2] include/socket.h:3 WARN Socket creation failed"],
        "the first error came from rank 2",
        "",
    ),
    ([warn("Cuda failure 217 'peer access is not supported between these two devices'")], "P2P_DISABLE", ""),
    (["HW Exception by GPU node-2 (Agent handle: 0x5) reason :GPU Hang"], "GPU hang", ""),
    ([warn("Call to bind failed: Address already in use")], "ip_local_port_range", "port is taken"),
    ([warn('Missing "amd_iommu=on" from kernel command line')], "reported a failure", "the first error"),
    ([warn("Attribute busid of node pci not found")], "topo lint", ""),
    (
        [warn("NET/IB : Try selecting NICs of only one link type using NCCL_IB_HCA")],
        "RoCE ports are mixed",
        "",
    ),
    ([warn("Error : no algorithm/protocol available for function Broadcast")], "allreduce:tree", ""),
    ([warn("NET/OFI Request completed with error. Unresponsive receiver")], "security group", ""),
    (["[1.5] [gpu-b:702:0] ib_md.c:1 UCX  ERROR no usable transports/devices (asked rc)"], "UCX_TLS", ""),
    (["slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0"], "host's memory", ""),
    (
        [warn("socketProgress: Connection closed by remote peer a<1>"), cuda("out of memory")],
        "memory ran out",
        "bystander",
    ),
    (
        [
            INFO + "NCCL_TOPO_FILE set by environment to /t",
            INFO + "Could not find real path of /sys/class/pci_bus/0",
        ],
        "topo diff",
        "",
    ),
]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(("lines", "advice", "wrong"), FAILED)
def test_cause_of_a_failure(tmp_path, prefix, lines, advice, wrong):
    [result] = parse(tmp_path, [prefix + line for line in (*opening(), *lines, FAILURE)])
    assert result.verdict == "invalid"
    assert advice in own_words(result)
    assert not wrong or wrong not in own_words(result)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_an_unknown_warning_is_shown_with_its_host_and_rank(tmp_path, prefix):
    harmless = [warn("Failed to open libibverbs.so[.1]"), warn("NUMA auto balancing enabled which can lead")]
    lines = [*opening(), *harmless, warn("the flux capacitor is cold"), warn("a later one"), FAILURE]
    [result] = parse(tmp_path, [prefix + line for line in lines])
    assert result.reasons[-1] == (
        "the first error came from rank 2 on gpu-b"
        " (line 10: misc/wrap.cc:77 NCCL WARN the flux capacitor is cold)"
    )
    assert not re.search("libibverbs|NUMA|later", "".join(result.reasons + result.notes))


RECEIVE, SEND = "Channel 00 : 0 -> 2 [receive] via NET/IB/1", "Channel 00 : 2 -> 0 [send] via NET/IB/1"
PASSED = [  # hosts, model, lines, and the only note
    ("aabb", H100, ["NET/OFI Selected provider is sockets", "[send] via NET/Libfabric/0"], "TCP provider"),
    ("aabb", H100, ["NET/IB : No device found.", "Using network AWS Libfabric"], None),
    ("aabb", H100, ["Failed to open libibverbs.so[.1]", "Using network Slingshot"], None),
    ("aabb", H100, [SEND, RECEIVE + "/GDRDMA"], None),
    ("aabb", H100, [SEND, RECEIVE], "GPUDirect RDMA is off"),
    ("aabb", H100, [RECEIVE + "/GDRDMA", RECEIVE], "some GPUs receive through host memory"),
    (
        "aabb",
        H100,
        ["Loading topology file /t", "Could not find real path of /sys/class/pci_bus/0000:99"],
        None,
    ),
    ("aaaa", H100, ["Using network Socket", "0 -> 1 [send] via NET/Socket/0"], "GPUs of one host"),
    ("aaaa", H100, ["Channel 00 : 0 -> 1 via SHM/direct/direct"], "should have direct links"),
    ("aaaa", WORKSTATION, ["Channel 00 : 0 -> 1 via SHM/direct/direct"], None),
    (
        "aaaa",
        WORKSTATION,
        ["NCCL_P2P_DISABLE set by environment to 1.", "0 -> 1 via SHM"],
        "P2P is turned off",
    ),
    ("aaaa", WORKSTATION, ["0 -> 1 via P2P/IPC", "cuMem host allocations do not appear to be working"], None),
]


@pytest.mark.parametrize(("hosts", "model", "lines", "words"), PASSED)
def test_note_on_a_run_that_passed(tmp_path, hosts, model, lines, words):
    log = on(model, nccl(hosts=hosts))
    [result] = parse(tmp_path, [*log[:7], *(INFO + line for line in lines), *log[7:]])
    assert result.verdict == "valid"
    assert [words in note for note in result.notes] == [True] * bool(words)


@pytest.mark.parametrize(
    ("model", "ending", "blamed"),
    [(WORKSTATION, [], True), (H100, [], False), (WORKSTATION, [FAILURE], False)],
)
def test_only_a_hang_over_pcie_points_to_acs(tmp_path, model, ending, blamed):
    [result] = parse(tmp_path, [*on(model, opening("aaaa")), INFO + "0[1] -> 1[2] via P2P/IPC", *ending])
    assert ("ACS" in own_words(result)) == blamed


SHORT = samples.osu((4, 8, 16))


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        ([*SHORT, "[1.5] [a:7:0] ib_mlx5_log.c:1 UCX  ERROR Remote access on mlx5_0:1"], "invalid"),
        ([*samples.osu(), "libfabric:7:core: error: the endpoint is gone"], "invalid"),
        (["[a:7] PMIX ERROR: UNREACHABLE in file server.c", *SHORT], "invalid"),
        (["9.1s: job.exception type=timeout severity=0 resource allocation expired", *SHORT], "invalid"),
        ([*SHORT, "=>> PBS: job killed: walltime 61 exceeded limit 60"], "invalid"),
        (["Warning! Increase the Max Memory Limit to be able to run up to 9 bytes.", *SHORT], "invalid"),
        ([*hccl()[1:], "[ERROR] HCCL(7,all_reduce_test): the link is down"], "invalid"),
        (["[a:7] PMIX ERROR: NO-PERMISSIONS in file dstore.c", *samples.osu()], "valid"),
        ([*SHORT, "[1.5] [a:7:0] mpool.c:1 UCX  WARN  object 0x1 was not returned"], "valid"),
    ],
)
def test_a_tool_without_a_footer_that_died_does_not_pass(tmp_path, log, verdict):
    assert parse(tmp_path, log)[0].verdict == verdict


@pytest.mark.parametrize(
    "again", [FOOTER, nccl()[-3:], ["If it says `Out of bounds values : 1 FAILED`, call us."]]
)
def test_lines_quoted_after_a_run_change_nothing(tmp_path, again):
    assert parse(tmp_path, [*nccl(), "In short:", *again]) == parse(tmp_path, nccl())


@pytest.mark.parametrize("stamp", ["[2026-01-02 03:04:05] ", "[03:04:05.123456] "])
def test_stamped_messages_inside_rows(tmp_path, stamp):
    rows = [f"{stamp}{INFO}16 Bytes -> Algo 1\n".join(pieces(size)) for size in SIZES]
    assert parse(tmp_path, [*opening(), header(), *rows, *FOOTER]) == parse(tmp_path, nccl())


def claiming(gbps, size=1 << 30, hosts="aa", model=H100):
    half = f"  {size / gbps / 1e3:.3f}  {gbps:.2f}  {gbps * (len(hosts) > 1):.2f}  0"
    return on(model, [*opening(hosts, (size,)), header(), pieces(size)[0] + half * 2, *FOOTER])


@pytest.mark.parametrize(
    ("log", "ranks", "limit"),
    [
        (claiming(53687), 2, "links between the ranks carry 450"),
        (claiming(2000), 2, "links between the ranks carry 450"),
        (claiming(53687, model="Model X"), 2, "memory gives at most 25,000"),
        (claiming(52798, hosts="a"), 1, "memory gives at most 3,350"),
        (claiming(890), 2, None),  # what a reducing switch can give
        (claiming(1513, hosts="a"), 1, None),
        (claiming(5400, 16 << 20, hosts="a"), 1, None),  # from the cache
    ],
)
def test_a_figure_that_the_hardware_cannot_reach_is_invalid(tmp_path, log, ranks, limit):
    [result] = parse(tmp_path, log, ranks=ranks)
    assert (result.verdict, len(result.rows)) == ("invalid" if limit else "valid", 1)
    assert [limit in reason for reason in result.reasons] == [True] * bool(limit)


@pytest.mark.parametrize(("ceiling", "verdict"), [(12.5, "invalid"), (50, "valid"), (None, "valid")])
def test_the_planned_links_limit_a_figure(ceiling, verdict):
    watch = Watch("nccl-tests", "cuda", Planned("all_reduce", 2, ceiling=ceiling))
    watch.feed(Output("gpu-a", 0, "stdout", "\n".join(claiming(95, hosts="ab")).encode()))
    assert watch.finish().verdict == verdict


def test_one_rank_has_no_figure(tmp_path):
    [result] = parse(tmp_path, claiming(1513, hosts="a"), ranks=1)
    assert (result.verdict, result.withheld, result.peak) == ("valid", ONE_RANK, None)


def rounded(name, dtype, ranks, size_of, sizes=(1 << 20, 2 << 20, 4 << 20, 8 << 20)):
    rows = ["".join(pieces(size_of(size), kind=f"{dtype} none -1")) for size in sizes]
    return [*opening("a" * ranks, sizes, name), header(), *rows, *FOOTER]


@pytest.mark.parametrize("ranks", [24, 40, 56])
def test_sizes_as_the_tools_round_them(tmp_path, ranks):
    def twice(size):
        total, parts = size // ranks // 16 * 16 * ranks, ranks * (ranks - 1) // 2
        return sum(distance * total // parts // 16 * 16 for distance in range(ranks))

    for log in (
        rounded("alltoallv_perf", "float", ranks, twice),
        rounded("alltoallv_perf", "float", ranks, lambda size: 4096, sizes=(1 << 20,)),  # from a matrix
        rounded("all_gather_perf", "double", ranks, lambda size: size // ranks // 32 * 32 * ranks),
    ):
        assert parse(tmp_path, log)[0].verdict == "valid"
        assert parse(tmp_path, log[:-3] + log[-2:])[0].verdict == "invalid"


def test_a_sweep_as_older_rccl_tests_print_it(tmp_path):
    log = [
        re.sub(r"(nThread) |(nGpus|m..Bytes) ", lambda m: f"{m[2] or 'nThreads'}: ", each) for each in nccl()
    ]
    assert [each.verdict for each in parse(tmp_path, log)] == ["valid"]
    [short] = parse(tmp_path, [re.sub(r"maxBytes: \d+", "maxBytes: 1073741824", each) for each in log])
    assert "the sweep" in short.reasons[0]


def test_a_size_that_does_not_fit_is_named(tmp_path):
    fitted = 26 << 30
    log = [*opening(sizes=(32 << 30,)), f"# Reducing maxBytes to {fitted} due to memory limitation", header()]
    [result] = parse(tmp_path, [*log, "".join(pieces(fitted)), *FOOTER])
    assert result.reasons == ("32G does not fit in GPU memory; use sizes up to 26 GiB",)


def test_newer_rccl_tests(tmp_path):
    [table] = parse(tmp_path, ["# rccl-tests version 2.1 rccl-headers=22707 rccl-library=22203", *nccl()])
    assert table.notes == ("the tool was built against RCCL 22707 and loaded 22203",)
    array = ["[", ",\n".join(json_lines()), "]"]
    assert [each.verdict for each in parse(tmp_path, array * 2 + array[:-1])] == ["valid", "valid", "invalid"]


def hccl_test_sizes(flags, ranks):
    """What hccl_test runs for a collective that it splits among the ranks."""

    def value(flag):
        text = flags[flags.index(flag) + 1]
        return int(text.rstrip("KMG")) << {"K": 10, "M": 20, "G": 30}.get(text[-1], 0)

    def aligned(size):
        unit = ranks * 512 if size > 16 << 20 else ranks
        return max(size, ranks) // unit * unit

    size, sizes = aligned(value("-b")), []
    while size <= aligned(value("-e")):
        sizes.append(size)
        size = size * value("-f") if "-f" in flags else size + -(-value("-i") // ranks) * ranks
    return sizes


@pytest.mark.parametrize("ranks", [8, 24, 40, 48, 56])
@pytest.mark.parametrize(
    "asked", [Sweep(8192, 1 << 30), Sweep(64 << 20, 1 << 30), Sweep(1 << 20, 1 << 30, 4)]
)
def test_hccl_test_on_any_number_of_hosts(ranks, asked):
    request = Request("all_gather", asked, ranks, 8, "npu")
    sizes = hccl_test_sizes(hccl_test.TOOL.flags(request), ranks)
    watch = Watch("hccl_test", "npu", Planned("all_gather", ranks, hccl_test.TOOL.sweep(request)))
    watch.feed(Output("a", 0, "stdout", "\n".join(hccl(sizes, last=sizes[-1])).encode()))
    result = watch.finish()
    assert result.verdict == "valid"
    assert [size_at(result, size) for size in asked] == sizes
    assert size_at(result, 768 << 20) is None


def test_hccl_test_counts_only_the_npus_that_a_rank_sees():
    flags = hccl_test.TOOL.flags(Request("all_reduce", Sweep(8, 8), 16, 8, "npu", hidden_gpus=True))
    assert flags[flags.index("-p") + 1] == "1"


def test_osu_may_use_the_memory_that_its_sweep_needs():
    flags = osu.TOOL.flags(Request("all_reduce", Sweep(8, 1 << 30), 2, 2, "cuda"))
    assert flags[flags.index("-M") + 1] == str(1 << 30)


def test_the_table_is_sound():
    tags = {sign.tag for sign in causes.SIGNATURES} | {"rows", "one-host", "linked-gpus"}
    for sign in causes.SIGNATURES:
        re.compile(sign.pattern)
        assert sign.source
        assert bool(sign.advice) == (sign.kind in ("fatal", "cause", "guess", "slow"))
        assert tags >= {*sign.needs, *sign.unless}
