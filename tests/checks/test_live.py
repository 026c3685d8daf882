"""AMD, Hygon, Ascend, RDMA ports, the kernel log and the host itself, on made-up trees and programs."""

import json
import threading
import time

import pytest

from clusterctl.checks import engine
from clusterctl.checks.engine import HostCheck
from clusterctl.checks.system import absent_parts
from clusterctl.model.health import HostFinding
from tests.checks import pasted
from tests.checks.hosts import brief, compare

CARD = "0000:0c:00.0"
DOWN = {"state": "1: DOWN", "physical": "2: Polling"}


def radeon(host, vendor="0x1002", driver="amdgpu"):
    card = host.card(CARD, vendor, "0x038000", driver, product_name="Instinct MI300X", pcie_replay_count=7)
    host.write(
        card, current_link_width=16, max_link_width=16, current_link_speed="32.0", max_link_speed="32.0"
    )
    host.write(
        f"{card}/ras", umc_err_count="ue: 0\nce: 12", gfx_err_count="ue: 0\nce: 0", gpu_vram_bad_pages=""
    )
    host.write(f"{card}/hwmon/hwmon3", temp2_label="junction", temp2_input=48000, temp2_crit=100000)
    return card


@pytest.mark.parametrize("vendor", ["0x1002", "0x1d94"])
@pytest.mark.parametrize(
    ("folder", "files", "expected"),
    [
        ("ras", {}, None),
        ("ras", {"gfx_err_count": "ue: 2\nce: 0"}, ("ecc", "error", CARD, "reset")),
        ("ras", {"gpu_vram_bad_pages": "0x00000001 : 0x00001000 : R"}, None),
        ("ras", {"gpu_vram_bad_pages": "0x00000001 : 0x00001000 : P"}, ("row-remap", "error", CARD, "reset")),
        (
            "ras",
            {"gpu_vram_bad_pages": "0x00000001 : 0x00001000 : F"},
            ("row-remap", "error", CARD, "replace"),
        ),
        ("hwmon/hwmon3", {"temp2_input": 101000}, ("temperature", "error", CARD, "inspect")),
        (".", {"current_link_width": 4}, ("pcie", "warning", CARD, "inspect")),
    ],
)
def test_amd_and_hygon_sysfs(host, vendor, folder, files, expected):
    host.write(f"{radeon(host, vendor)}/{folder}", **files)
    health = host.check("accelerators")
    assert (brief(health), health.unread) == ([expected] if expected else [], ())


def test_amd_errors_that_have_stopped_growing_only_warn(host):
    host.write(f"{radeon(host)}/ras", umc_err_count="ue: 1\nce: 0")
    assert [host.check("accelerators").status for _ in range(2)] == ["failed", "warning"]


def test_an_amd_card_without_a_driver(host):
    radeon(host, driver=None)
    assert brief(host.check("accelerators")) == [("driver", "error", CARD, "reboot")]


def test_amd_smi_adds_pcie_counters(host):
    radeon(host)
    host.program("amd-smi", f'cat {host.root}/"$1"')
    for count, expected in ((500, []), (700, [("pcie", "warning", CARD, "watch")])):
        metric = {"gpu_data": [{"gpu": 0, "pcie": {"l0_to_recovery_count": count}}]}
        host.write(".", list=json.dumps([{"gpu": 0, "bdf": CARD}]), metric=json.dumps(metric))
        assert brief(host.check("accelerators")) == expected


def atlas(host, levels=("OK", "OK"), cards=2):
    for index in range(cards):
        host.card(f"0000:{0xC1 + index:02x}:00.0", "0x19e5", "0x120000", "devdrv_device_driver")
        host.write("dev", **{f"davinci{index}": ""})
    host.write(".", table=pasted.npu_table(*levels), ecc0=pasted.npu_ecc(0), ecc1=pasted.npu_ecc(1))
    script = """case "$*" in
        info) cat table;; *ecc) cat ecc$3;; *board) echo "  Serial Number : S$3";;
        *health) printf '\\tHealth Status : Alarm\\n\\tError Code : 80E01801\\n\\tError Information : HBM';;
    esac"""
    host.program("npu-smi", f"cd {host.root}; {script}")
    return host


def test_ascend(host):
    assert atlas(host).check("accelerators").findings == ()
    host.write(".", table=pasted.npu_table("OK", "Alarm"), ecc0=pasted.npu_ecc(0, double=1))
    health = host.check("accelerators")
    assert brief(health) == [("ecc", "error", "NPU0", "reset"), ("npu-health", "error", "NPU1", "reset")]
    assert "80E01801" in health.findings[1].message


def test_an_npu_that_npu_smi_lacks(host):
    assert atlas(host, cards=3).check("accelerators").status == "warning"
    host.write("proc/2", comm="kthreadd")
    assert brief(host.check("accelerators")) == [("gpu-lost", "error", "0000:c3:00.0", "reboot")]


def test_npu_ports(host):
    host.write(".", history=pasted.npu_link_history(1, "DOWN", "UP"))
    script = f'case "$2$3" in 0-link) echo "link status: UP";; 1-link_stat) cat {host.root}/history;; esac'
    atlas(host).program("hccn_tool", script)
    assert brief(host.check("rdma")) == [("port-state", "error", "NPU1", "inspect")]


@pytest.mark.parametrize(("prepare", "program"), [(radeon, "amd-smi"), (atlas, "npu-smi")])
def test_a_vendors_tool_that_hangs_is_a_finding(host, prepare, program):
    prepare(host)
    host.program(program, "sleep 600")
    assert brief(host.check("accelerators", deadline_s=0.3)) == [("driver", "error", None, "reboot")]


def rails(host, count=4):
    for index in range(count):
        host.port(f"mlx5_{index}")
    return host


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        (DOWN, ("port-state", "error", "inspect")),
        ({"state": "2: INIT"}, ("port-state", "error", "inspect")),
        ({"gbps": 100}, ("port-rate", "error", "inspect")),
        ({"link_downed": 4}, ("port-flaps", "error", "inspect")),
        ({"symbol_error": 905}, None),
        ({"symbol_error": 2000}, ("port-errors", "error", "inspect")),
        ({"symbol_error": 0}, None),
    ],
)
def test_a_port_since_the_last_reading(host, change, expected):
    assert rails(host).check("rdma").status == "ok"
    host.port("mlx5_2", **change)
    assert brief(host.check("rdma")) == ([(*expected[:2], "mlx5_2", expected[2])] if expected else [])


def test_a_spare_port_is_no_fault_until_it_is_named_or_has_been_active(host):
    rails(host).port("mlx5_4", **DOWN)
    assert host.check("rdma").notes == ("mlx5_4 is down, and taken as unused",)
    host.env["NCCL_IB_HCA"] = "=mlx5_0,mlx5_4"
    assert "NCCL_IB_HCA names it" in host.check("rdma").findings[0].message
    del host.env["NCCL_IB_HCA"]
    rails(host, 5).check("rdma")
    host.port("mlx5_4", **DOWN)
    assert [host.check("rdma").status for _ in range(2)] == ["failed", "failed"]


def test_a_counter_at_its_ceiling_is_unread(host):
    rails(host).port("mlx5_0", link_downed=255)
    assert host.check("rdma").unread == ("port-flaps",)


def test_ports_are_compared_with_like_hosts(three):
    for each in three:
        rails(each).port("mlx5_3", **DOWN)
        each.port("mlx5_2", gbps=200)
    assert compare(three, "rdma") == {}
    three[0].port("mlx5_2", gbps=100)
    three[1].write("sys/class/infiniband/mlx5_0", fw_ver="28.36.1010")
    assert compare(three, "rdma") == {
        "h1": [("port-rate", "error", "mlx5_2", "inspect")],
        "h2": [("versions", "warning", None, "inspect")],
    }


def kmsg(host, text, age_s):
    at_us = int((time.monotonic() - age_s) * 1e6)
    host.write("dev", kmsg=f"6,1,0,-;Linux version 6.8.0\n4,2,{at_us},-;{text}\n DEVICE=+pci")


def test_an_xid_stops_counting_once_the_driver_asks_for_no_reset(host, nvml, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 10**6)
    line = "NVRM: Xid (PCI:0000:1b:00): 119, pid=7, name=python, Timeout"
    kmsg(host.nvidia(nvml), line, 600)
    health = host.check("accelerators", "kernel-log")
    assert (health.status, "Xid 119" in health.notes[0]) == ("ok", True)
    assert ("xid", "error", "0000:1b:00.0", "reset") in brief(
        host.inject("1 field230 !3").check("accelerators", "kernel-log")
    )
    kmsg(host, line, 80 * 3600)
    assert host.check("accelerators", "kernel-log").status == "ok"
    kmsg(host.inject(), line, 0)
    assert host.check("accelerators", "kernel-log").status == "failed"


def test_a_kernel_log_that_cannot_be_read_is_not_clean(host):
    host.program("journalctl", "exit 0")
    health = host.check("kernel-log")
    assert (health.status, health.unread) == ("warning", ("kernel-log",))
    host.program("journalctl", "echo '[ 5.000001] h kernel: NVRM: Xid (PCI:0000:1b:00): 79, pid=1'")
    assert host.check("kernel-log").status == "failed"


def server(host, cpus=64, gib=512, mbps=25000):
    host.write(
        "proc", cpuinfo="processor : 0\nmodel name : Xeon\n" * cpus, meminfo=f"MemTotal: {gib << 20} kB"
    )
    host.write("sys/class/net/eth0/device")
    host.write("sys/class/net/eth0", operstate="up", speed=mbps)


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"gib": 510}, None), ({"gib": 448}, "memory"), ({"cpus": 62}, "cpu"), ({"mbps": 1000}, "port-rate")],
)
def test_a_host_that_has_less_than_like_hosts(three, change, expected):
    for each in three:
        server(each)
    server(three[2], **change)
    found = {host: findings[0][:2] for host, findings in compare(three, "system").items()}
    assert found == ({"h3": (expected, "error")} if expected else {})


def test_a_host_whose_rdma_driver_is_not_loaded_is_named(three):
    for host in three:
        server(host)
    for host in three[:2]:
        rails(host)
    collected = {f"h{number}": host.collect("system", "rdma") for number, host in enumerate(three)}
    [(name, finding)] = absent_parts(collected)
    assert (name, finding.message) == ("h2", "it has no RDMA ports, and like hosts such as h0 do")
    assert not list(absent_parts({name: collected[name] for name in ("h1", "h2")}))


def test_faults_of_the_host_itself(host):
    server(host, mbps=100)
    host.write("sys/devices/system/edac/mc/mc0", ue_count=1, ce_count=0)
    host.write("sys/class/nvme/nvme1", state="dead", transport="pcie")
    assert [each[0] for each in brief(host.check("system"))] == ["memory", "disk", "port-rate"]


def test_one_checks_crash_or_hang_does_not_hide_the_others(host, monkeypatch):
    stuck = threading.Event()
    added = {
        "crashes": HostCheck(lambda host: 1 / 0, lambda *_: ()),
        "hangs": HostCheck(lambda host: stuck.wait(), lambda *_: ()),
        "works": HostCheck(
            lambda host: 3, lambda fans, *_: [HostFinding("works", "warning", f"{fans} fans")]
        ),
    }
    monkeypatch.setattr(engine, "CHECKS", added)
    health = host.check(*added, deadline_s=0.1)
    stuck.set()
    assert [each.message for each in health.findings] == ["it did not finish in 0.1 s", "3 fans"]
    assert health.why_unread["crashes"] == "ZeroDivisionError: division by zero"
