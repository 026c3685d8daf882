"""Discovery on simulated hosts: sysfs trees, a stand-in NVML and a stand-in npu-smi."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from clusterctl.model.binding import BindPolicy, Pin
from clusterctl.topology import Paths, bind, ceiling, combine, from_xml, lint_machine, to_xml, vendors
from clusterctl.topology.compare import between, group
from clusterctl.topology.lint import as_document, lint_files
from clusterctl.topology.settings import nccl_settings
from clusterctl.topology.wrapper import LaunchedRank, rank_binding
from tests.support import shared
from tests.topology.machines import Host, busid, cpu, gpu, machine, nic, pci, sample, tag


def cells(model):
    paths = Paths(model, "raw")
    return {(a, b): paths[a, b][:2] for a in paths.gpus for b in paths.gpus + paths.nets}


@pytest.fixture
def nvml(monkeypatch):
    """The real module, with the calls that would reach a driver answered for the sample server."""
    import pynvml

    gpus = sample("nvlink-8gpu").gpus
    state = SimpleNamespace(down=set(), target="00000000:05:00.0", fields={})

    def link_state(index, link):
        if link >= 18:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return (index, link) not in state.down

    def field_values(index, wanted):
        value = pynvml.c_nvmlFieldValue_t(nvmlReturn=0 if wanted[0][0] in state.fields else 3)
        value.value.uiVal = state.fields.get(wanted[0][0], 0)
        return [value]

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(gpus),
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetCudaComputeCapability": lambda index: (9, 0),
        "DeviceGetPciInfo": lambda index: SimpleNamespace(busId="0000" + gpus[index].busid.upper()),
        "DeviceGetUUID": lambda index: f"GPU-{index}abc",
        "DeviceGetNvLinkState": link_state,
        "DeviceGetNvLinkRemotePciInfo": lambda index, link: SimpleNamespace(busId=state.target),
        "DeviceGetFieldValues": field_values,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    return state


@pytest.fixture
def nvlink_server(tmp_path, nvml):
    return Host(tmp_path, sample("nvlink-8gpu"), smt=64)


def test_an_nvlink_server_is_found_whole(nvlink_server):
    found = nvlink_server.discover()
    assert cells(found) == cells(sample("nvlink-8gpu"))
    assert not between(sample("nvlink-8gpu"), found)
    assert not lint_machine(found)
    assert not lint_files([as_document(to_xml(found).encode(), "written")])
    assert from_xml(to_xml(found)).root == found.root
    assert [each.dev for each in nvlink_server.discover(CUDA_VISIBLE_DEVICES="GPU-5a,GPU-2").gpus] == [5, 2]


def test_a_dead_nvlink_is_named_and_lowers_the_ceiling(nvlink_server, nvml):
    nvml.down = {(3, 0), (3, 1)}
    nvml.target = "FFFFFFFF:FF:FF.0"
    found = nvlink_server.discover()
    assert [each.message for each in lint_machine(found)] == ["GPU 3 has 16 links; most have 18"]
    limit = ceiling(found, [each.busid for each in found.gpus])
    assert (limit.busbw, limit.limit) == (329.6, "the NVLink of GPU 3 (329.6 GB/s)")


def test_c2c(nvlink_server, nvml):
    nvml.fields = {170: 5, 171: 1, 172: 40000}
    assert '<c2c bw="40000" count="5"/>' in to_xml(nvlink_server.discover())


def test_without_nvml_the_links_are_said_to_be_unknown(server):
    for minor, each in enumerate(sample("nvlink-8gpu").gpus):
        server.write(f"proc/driver/nvidia/gpus/{each.busid}/information", f"Device Minor: \t {minor}")
    for minor in (4, 5):  # all that a container was given
        server.write(f"dev/nvidia{minor}", "")
    found = server.discover()
    assert [(each.busid, each.dev) for each in found.gpus] == [("0000:72:00.0", 0), ("0000:8a:00.0", 1)]
    assert "generation and NVLinks are unknown: NVML does not start" in found.state.notes[0]
    assert ceiling(found, [each.busid for each in found.gpus]).busbw is None


@pytest.fixture
def xgmi_server(tmp_path):
    model = sample("xgmi-16gpu")
    host = Host(tmp_path, model)
    nodes = {each.busid: 4 + each.dev for each in model.gpus}
    host.write("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0")
    for each in model.gpus:
        folder = f"sys/class/kfd/kfd/topology/nodes/{nodes[each.busid]}"
        place = f"domain 0\nlocation_id {int(each.busid[5:7], 16) << 8}\ndrm_render_minor {128 + each.dev}"
        host.write(
            f"{folder}/properties", f"simd_count 416\nsimd_per_cu 4\ngfx_target_version 90010\n{place}"
        )
        host.write(f"dev/dri/renderD{128 + each.dev}", "")
        direct = {link.get("target"): link.number("count") for link in each.element.children}
        for index, peer in enumerate(nodes.keys() - {each.busid}):
            width = (
                f"weight 15\nmin_bandwidth 50000\nmax_bandwidth {50000 * direct[peer]}"
                if peer in direct
                else "weight 30"
            )
            host.write(f"{folder}/io_links/{index}/properties", f"type 11\nnode_to {nodes[peer]}\n{width}")
    return host


def test_an_xgmi_server_is_found_whole(xgmi_server):
    found = xgmi_server.discover()
    assert (found.accelerator, found.library) == ("amd", "RCCL")
    assert [each[0].name for each in cells(found).values()].count("NVL") == 16 * 3
    assert ceiling(found, [each.busid for each in found.gpus]).busbw == 288
    assert not lint_files([as_document(to_xml(found).encode(), "written")])


def test_hip_counts_within_what_rocr_leaves(xgmi_server):
    found = xgmi_server.discover(ROCR_VISIBLE_DEVICES="8,9,10", HIP_VISIBLE_DEVICES="2,0")
    assert [each.dev for each in found.gpus] == [10, 8]
    assert bind(found, 2).bindings[0].env["HIP_VISIBLE_DEVICES"] == "2,0"


@pytest.mark.parametrize(
    ("vendor", "code", "expected"),
    [
        ("0x1d94", "0x0b4000", "hygon"),
        ("0x19e5", "0x120000", "ascend"),
        ("0x19e5", "0x030000", None),
        ("0x1a03", "0x030000", None),
    ],
)
def test_which_cards_are_accelerators(tmp_path, monkeypatch, vendor, code, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    found = Host(tmp_path, machine(cpu(0, gpu(0, card={"vendor": vendor, "class_": code})))).discover()
    assert found.accelerator == expected
    assert bool(found.state.notes) == bool(expected)


def test_ascend_numbers_and_links_come_from_npu_smi(tmp_path, monkeypatch):
    cards = [gpu(dev, card={"vendor": "0x19e5", "class_": "0x120000"}) for dev in (0, 1)]
    host = Host(tmp_path, machine(cpu(0, cards[0]), cpu(1, cards[1])))
    host.write(
        "bin/info", f"| 4  910B | OK |\n| 0  | {busid(0x11)}  |\n| 5  910B | OK |\n| 0  | {busid(0x10)}  |"
    )
    host.write("bin/info-m", "NPU ID  Chip ID  Chip Logic ID\n4  0  0\n4  1  -\n5  0  1")
    host.write("bin/info-ttopo", "   NPU4  NPU5\nNPU4  X  HCCS\nNPU5  HCCS  X")
    host.write("bin/npu-smi", '#!/bin/sh\nexec /bin/cat "${0%/*}/$1$2$3"')
    (tmp_path / "bin/npu-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    found = host.discover()
    paths, bound = Paths(found), bind(found, 2)
    assert paths.type_name(paths[paths.gpus[0], paths.gpus[1]]) == "HCCS"
    assert [each.numa for each in bound.bindings] == [1, 0]
    assert bound.bindings[0].env == {}
    assert bind(found, 1, pins=[Pin(gpu=1)]).bindings[0].env == {"ASCEND_RT_VISIBLE_DEVICES": "1"}


def test_recorded_npu_smi_output():
    def text(name):
        return shared(f"corpus/smi/npu_{name}.txt").read_text()

    chips = vendors.parse_chips(text("910b3_info"))
    assert (len(chips), chips[2]) == (8, ((2, 0), 2, "0000:81:00.0"))
    assert vendors.parse_logical_ids(text("910b4_info_m")) == {(npu, 0): npu for npu in range(8)}
    assert list(vendors.parse_matrix(text("910b3_topo"))[1].values()) == ["HCCS", "X", *["HCCS"] * 6]
    assert list(vendors.parse_matrix(text("a3_topo_no_affinity"))[7].values()) == [
        *["HCCS_SW"] * 6,
        "SIO",
        "X",
    ]


def test_a_skeleton_is_filled_in_and_keeps_its_switches(tmp_path, without_nvml):
    real = [gpu(dev, card={"vendor": "0x10de"}) for dev in range(3)]
    live = Host(tmp_path, machine(cpu(0, *real, nic(0)))).discover()
    leaves = pci(0x10, class_=None), pci(0x40, class_="0x020700"), pci(0x77, class_="0x030200")
    filled = combine(
        machine(cpu(0, pci(0xFF, *leaves, busid="ffff:ff:01.0"), affinity=None, arch=None)), live
    )
    paths = Paths(filled, "raw")
    assert [paths[each, "net/mlx5_0"].type.name for each in paths.gpus] == ["PIX", "PHB", "PHB"]
    assert filled.nodes[0].cpus == (0, 1, 2, 3)
    assert filled.state.warnings == ("the topology file names devices that this host lacks: 0000:77:00.0",)
    assert not lint_files([as_document(to_xml(filled).encode(), "written")])


def test_an_idle_link_is_no_difference_but_a_narrow_one_is(server):
    before = server.discover()
    server.set("0000:12:00.0", current_link_speed="2.5 GT/s PCIe")
    idle = server.discover()
    server.set("0000:12:00.0", current_link_width=8)
    assert (idle.fingerprint, idle.bind_key) == (before.fingerprint, before.bind_key)
    like, odd = group({"narrow": server.discover(), "before": before, "idle": idle})
    assert like.members == ("before", "idle")
    assert [(each.subject, each.attribute, each.found) for each in odd.differences] == [
        ("GPU 0000:12:00.0", "trained width", "8")
    ]


def test_a_kernel_without_numa(tmp_path):
    host = Host(tmp_path, machine())
    host.allow("0-1")
    assert [(each.numa, each.cpus, each.memory) for each in bind(host.discover(), 2).bindings] == [
        (None, (0,), "none"),
        (None, (1,), "none"),
    ]


def test_this_host_is_discovered_and_sent_without_heavy_imports():
    code = (
        "import pickle, sys, clusterctl.cli.topo; from clusterctl.topology import discover; "
        "assert pickle.loads(pickle.dumps(discover())).state.allowed_cpus; "
        "print(*sorted({'networkx', 'ray', 'pydantic', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def hca(found, count=1):
    return bind(found, count).bindings[0].env.get("NCCL_IB_HCA")


def rules(found):
    return [each.rule for each in lint_machine(found)]


def test_only_nics_that_the_job_can_open_are_named(nvlink_server):
    assert hca(nvlink_server.discover()) == "=mlx5_0"
    for number in range(8):
        nvlink_server.write(f"sys/class/infiniband_verbs/uverbs{number}/ibdev", f"mlx5_{7 - number}")
    nvlink_server.write("dev/infiniband/uverbs6", "")
    found = nvlink_server.discover()
    assert hca(found) == "=mlx5_1"
    assert rules(found) == ["port-closed"] * 7


def test_infiniband_and_roce_are_not_mixed(nvlink_server):
    for number in range(8):
        layer = "Ethernet" if number == 1 else "InfiniBand"
        nvlink_server.write(f"sys/class/infiniband/mlx5_{number}/ports/1/link_layer", layer)
    found = nvlink_server.discover()
    assert hca(found, 8) == "=mlx5_0,mlx5_2,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7"
    assert "only the InfiniBand ports are used, and not mlx5_1" in bind(found, 8).warnings[0]
    assert rules(found) == ["port-mixed"]


@pytest.mark.parametrize(
    ("rocr", "cuda", "devs", "hip"),
    [("4,5", "4,5", [4, 5], "0,1"), ("0,1,2,3,4,5,6,7", "2,3", [2, 3], "2,3")],
)
def test_hip_is_not_left_to_apply_cudas_variable(xgmi_server, rocr, cuda, devs, hip):
    found = xgmi_server.discover(ROCR_VISIBLE_DEVICES=rocr, CUDA_VISIBLE_DEVICES=cuda)
    assert [each.dev for each in found.gpus] == devs
    assert bind(found, 2).bindings[0].env["HIP_VISIBLE_DEVICES"] == hip


@pytest.mark.parametrize(("size", "each"), [(8, 16), (2, 32)])
def test_ranks_that_each_see_one_gpu_divide_all_the_cpus(nvlink_server, size, each):
    taken = set()
    for local in range(size):
        found = nvlink_server.discover(CUDA_VISIBLE_DEVICES=str(local))
        binding, warnings = rank_binding(found, LaunchedRank("Slurm", local, size), BindPolicy())
        assert (len(binding.cpus), binding.gpu, warnings) == (each, found.gpus[0].busid, [])
        taken.update(binding.cpus)
    assert len(taken) == size * each


def test_a_data_direct_name_is_given_as_its_verbs_device():
    assert hca(machine(cpu(0, pci(1, gpu(0), nic(0, name="mlx5_0_dma"))))) == "=mlx5_0"


def test_stale_gpu_numbers_in_a_file_are_named(nvlink_server):
    found = nvlink_server.discover()
    text = to_xml(found).replace('<gpu dev="7"', '<gpu dev="9"')
    assert "is number 9 in the file and 7 here" in combine(from_xml(text), found).state.warnings[0]
    assert [each.rule for each in lint_files([as_document(text.encode(), "x")], found)] == ["live-gpu-number"]


def test_a_link_whose_peer_cannot_be_read_is_left_out(nvlink_server, monkeypatch):
    import pynvml

    def refuse(index, link):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetNvLinkRemotePciInfo", refuse)
    assert "nvlink" not in to_xml(nvlink_server.discover())


def test_rccl_conf_is_read_only_where_rccl_runs(tmp_path):
    host = Host(tmp_path, machine(cpu(0)))
    host.write("etc/rccl.conf", "NCCL_DEBUG=INFO")
    assert not nccl_settings({}, tmp_path)
    host.write("sys/class/kfd/kfd/topology/generation_id", "1")
    assert nccl_settings({}, tmp_path)["NCCL_DEBUG"].value == "INFO"


def dumped(*cards, numa=-1, width=0):
    """As NCCL writes a VM: no node, no link, and its socket interface directly under the CPU."""
    eth = tag("nic", tag("net", name="eth0", dev=0, speed=10000, port=0, guid="0x0", maxconn=65536, gdr=0))
    card = gpu(0, card={"link_speed": "", "link_width": width, "vendor": "0x10de"}, sm=90)
    return machine(cpu(numa, card, eth, *cards, host_hash="0x1"))


def test_nccls_dump_of_the_same_host_is_no_difference(tmp_path, without_nvml):
    ports = nic(0), nic(1), nic(2, dev=5), nic(3)
    host = Host(
        tmp_path, machine(cpu(0, gpu(0, card={"vendor": "0x10de"}), *ports, pci(9, class_="0x0c0330")))
    )
    host.port("mlx5_1", "1: DOWN")
    for name in ("eth0", "eth1"):
        host.link(f"sys/class/net/{name}/device", host.devices[busid(9)])
        host.write(f"sys/class/net/{name}/speed", "-1")
    live = host.discover()
    used = nic(0), nic(2, dev=1), nic(7, name="mlx5_3_dma")
    for ours in (live, from_xml(to_xml(live))):
        assert between(dumped(*used), ours) == ()
        assert len(group({"dump": dumped(*used), "ours": ours})) == 1
        assert [(each.attribute, each.found) for each in between(dumped(*used, width=8), ours)] == [
            ("link_width", "16")
        ]
        assert [each.subject for each in between(dumped(*used[1:]), ours)] == [
            f"card {busid(0x40)}",
            "NIC mlx5_0",
        ]


def test_a_driver_that_hangs_does_not_hang_discovery(nvlink_server, monkeypatch):
    import pynvml

    release = threading.Event()
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: release.wait() and 0)
    monkeypatch.setattr(vendors, "TIMEOUT_S", 0.1)
    found = nvlink_server.discover()
    release.set()
    assert len(found.gpus) == 8
    assert "NVML gave no answer" in found.state.notes[0]
