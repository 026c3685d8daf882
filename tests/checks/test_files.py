"""`health --from`: saved output of each kind, as people paste it."""

import gzip
import html
import json
import re
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clusterctl.checks import files
from clusterctl.checks.files import judge_files
from clusterctl.model.errors import InputError
from tests.checks.hosts import brief
from tests.checks.pasted import (
    amd_smi,
    dmesg,
    ibstat,
    npu_ecc,
    npu_link_history,
    npu_table,
    rocm_smi,
    smi,
    smi_xml,
    xid,
)
from tests.support import clusterctl, clusterctl_json, shared

GPU = "0000:1b:00.0"
BOOT = "Linux version 6.8.0-45-generic"
AMD = f"amdgpu {GPU}: amdgpu: "
MLX5 = f"mlx5_core {GPU}: "
LOAD = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module"
LOST_AT_PROBE = (
    f"NVRM: The NVIDIA GPU {GPU}",
    "NVRM: fallen off the bus and is not responding",
    "NVRM: The NVIDIA probe routine failed for 1 device(s).",
)
FAULTY = {
    "smi": smi(2, "Pending : No", "Pending : Yes"),
    "xml": smi_xml("<gpu_recovery_action>Reset</gpu_recovery_action>"),
    "dmesg": dmesg(xid(13), xid(48)),
    "ibstat": ibstat("up", "down", "up", "up"),
    "amd": amd_smi(ecc={"total_uncorrectable_count": 1}),
    "npu": npu_table("OK", "Alarm") + npu_link_history(0, "DOWN", "UP"),
}


@pytest.fixture
def judged(tmp_path):
    def judge(content):
        (tmp_path / "paste").write_bytes(content if isinstance(content, bytes) else content.encode())
        return judge_files([tmp_path / "paste"])

    return judge


def expect(words):
    """Each is "check severity action", and then the device if that is not the usual GPU."""
    rows = [(*each.split(), GPU) for each in words]
    return [
        (check, severity, None if device == "-" else device, action)
        for check, severity, action, device, *_ in rows
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (smi(), []),
        (smi(4, "Pending : No", "Pending : Yes"), ["row-remap error reset"]),
        (smi(4, "Occurred : No", "Occurred : Yes"), ["row-remap error replace"]),
        (smi(4, "Blacklist : N/A", "Blacklist : Yes"), ["row-remap error reset"]),
        (smi(4, "Double Bit ECC : N/A", "Double Bit ECC : 63"), ["row-remap error replace"]),
        (smi(4, "DRAM Uncorrectable : 0", "DRAM Uncorrectable : 2"), ["ecc error reset"]),
        (smi(4, "SRAM Correctable : 0", "Single Bit\nTotal : 0\nDouble Bit\nTotal : 1"), ["ecc error reset"]),
        (smi(4, "SRAM Correctable : 0", "Single Bit\nTotal : 7\nDouble Bit\nTotal : 0"), []),
        (smi(4, "Required : No", "Required : Yes"), ["recovery error reset"]),
        (smi(4, "GPU Reset Status", "GPU Recovery Action : Node Reboot"), ["recovery error reboot"]),
        (smi(4, "Thermal Slowdown : Not Active", "Thermal Slowdown : Active"), ["slowdown error inspect"]),
        (smi(4, "31 C", "90 C"), ["temperature error inspect"]),
        (smi(4, "Slowdown Temp : 89 C", "Slowdown Temp : -2 C"), []),
        (smi(4, "Current : 16x", "Current : 8x"), ["pcie error inspect"]),
        (smi(2, "Current : 16x", "Current : 8x"), ["pcie warning inspect"]),
        (smi(4, "Completed", "In Progress"), ["fabric error inspect"]),
        (smi(4, "31 C", "GPU is lost"), ["gpu-lost error reboot"]),
        (smi(7), ["gpu-missing warning inspect -"]),
        (
            "Unable to determine the device handle for GPU0000:1B:00.0: Unknown Error",
            ["gpu-lost error reboot"],
        ),
        (
            "Unable to determine the device handle for GPU6: 0000:1B:00.0: Unknown Error",
            ["gpu-lost error reboot"],
        ),
        ("Failed to initialize NVML: Driver/library version mismatch", ["driver error reboot -"]),
        (
            smi_xml("<remapped_rows><remapped_row_failure>Yes</remapped_row_failure></remapped_rows>"),
            ["row-remap error replace"],
        ),
        (
            smi_xml("<volatile><sram_uncorrectable_parity>1</sram_uncorrectable_parity></volatile>"),
            ["ecc error reset"],
        ),
        (
            smi_xml("<clocks_throttle_reason_hw_slowdown>Active</clocks_throttle_reason_hw_slowdown>"),
            ["slowdown error inspect"],
        ),
        (
            smi_xml(
                f"<retired_pages>{'<retired_page_address>0x1</retired_page_address>' * 20}"
                "<pending_retirement>Yes</pending_retirement></retired_pages>"
            ),
            ["row-remap error reset"],
        ),
        (amd_smi(), []),
        (json.dumps([{"ecc": {"total_uncorrectable_count": 2.0}, "gpu": 3.0}]), ["ecc error reset GPU3"]),
        (amd_smi(ecc="N/A", ecc_blocks={"UMC": {"uncorrectable_count": "2"}}), ["ecc error reset"]),
        (amd_smi(temperature={"hotspot": "104 °C"}), ["temperature error inspect"]),
        (amd_smi(xgmi_err="AMDSMI_XGMI_STATUS_MULTIPLE_ERRORS"), ["xgmi error reset"]),
        (amd_smi(xgmi_err="No errors detected since last read"), []),
        (amd_smi(pending=[{"page_address": "0x1"}]), ["row-remap error reset"]),
        (
            json.dumps({"card0": {"PCI Bus": GPU, "Temperature (Sensor junction) (C)": "109.0"}}),
            ["temperature warning inspect"],
        ),
        (npu_table("OK", "OK"), []),
        (
            "| 4  Ascend910 | Alarm | -  49  0 / 0 |\n| 1  9 | 0000:8F:00.0 | 0  0 / 0  5/ 65536 |",
            ["npu-health error reset NPU4.1"],
        ),
        (
            "| 2 | A950 | Alarm | 20.7  71 |\n|  |  | 0000:71:00.0 | 9 |\n| 3 | A950 | OK | 20.7  71 |",
            ["npu-health error reset NPU2"],
        ),
        (
            "| 0  910B3 | OK | 90.1  40 |\n| 1  910B3 | Warning | 90.1  40 |",
            ["npu-health warning watch NPU1"],
        ),
        (ibstat(*["e:up"] * 7, "e:down"), ["port-state error inspect mlx5_7"]),
        (npu_table("OK", "Critical"), ["npu-health error reboot NPU1"]),
        (npu_ecc(0) + npu_ecc(5, double=2), ["ecc error reset NPU5"]),
        (npu_link_history(2, "UP", "DOWN", "UP"), []),
        (npu_link_history(2, *["UP", "DOWN"] * 5), ["port-flaps error inspect NPU2"]),
        (
            "hccn_tool -i 1 -optical -g\nlink status: UP\nRx Power : 0.01 mW\nRxPower Low Thres : 0.14 mW",
            ["port-errors warning inspect NPU1"],
        ),
        (ibstat(*["up"] * 7, "down"), ["port-state error inspect mlx5_7"]),
        (ibstat(*["up"] * 8, "down"), []),
        (ibstat(*["up"] * 4, "up", "+:down", "e:down", "e:up"), []),
        (ibstat("up", "+:down"), []),
        (ibstat("down", "init") + ibstat("up", "up"), []),
        (ibstat("down"), ["port-state warning inspect mlx5_0"]),
        (ibstat("down", "down"), ["port-state error inspect mlx5_0", "port-state error inspect mlx5_1"]),
        (ibstat("init"), ["port-state error inspect mlx5_0"]),
        (ibstat("up", "100", "up", "up"), ["port-rate error inspect mlx5_1"]),
        (ibstat(*["up"] * 4, "e:100"), []),
        (
            "Infiniband device 'mlx5_0' port 1 status:\n\tstate:\t 2: INIT\n\tphys state:\t 5: LinkUp\n",
            ["port-state error inspect mlx5_0"],
        ),
        (dmesg(xid(31), xid(45), xid(13)), ["xid warning none"]),
        (dmesg(xid(48), xid(63), xid(45), xid(45, bus="2c")), ["xid error reset"]),
        (dmesg(xid(94)), ["xid warning watch"]),
        (dmesg("NVRM: Xid (PCI:0000:1b:00 GPU-I:05): 95, pid=1, Uncontained"), ["xid error reset"]),
        (dmesg("NVRM: Xid (0000:1b:00): 62, 0a76"), ["xid error reset"]),
        (dmesg(xid(149, "NETIR_LINK_EVT Fatal XC0")), ["xid error reset"]),
        (dmesg(xid(145, "RLW_RXPIPE Nonfatal XC0")), ["xid warning watch"]),
        (dmesg(xid(999)), ["xid warning inspect"]),
        (
            dmesg(xid(74, bus="2c"), xid(79), xid(154, "to 0x2 (Node Reboot Required)", "2c")),
            ["xid error reboot"],
        ),
        (dmesg(xid(120), xid(154, "from 0x0 (None) to 0x2 (Node Reboot Required)")), ["xid error reboot"]),
        (dmesg(xid(119), xid(154, "from 0x1 (GPU Reset Required) to 0x0 (None)")), []),
        (
            dmesg(
                f"NVRM: The NVIDIA GPU {GPU}",
                "NVRM: installed in this system has",
                "NVRM: fallen off the bus and",
            ),
            ["xid error reboot"],
        ),
        (dmesg(f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x23:0x65:1426)"), ["driver error reboot"]),
        (
            dmesg(f"nvidia-nvswitch1: SXid (PCI:{GPU}): 20034, Fatal, Link 4 LTSSM Fault Up"),
            ["sxid error reset"],
        ),
        (dmesg(f"nvidia-nvswitch1: SXid (PCI:{GPU}): 12028, Non-fatal, Link 4"), ["sxid warning watch"]),
        (dmesg(xid(79), BOOT), []),
        (dmesg(xid(119), "NVRM: loading NVIDIA UNIX x86_64 Kernel Module"), []),
        (dmesg(xid(79), BOOT, xid(79)), ["xid error reboot"]),
        (dmesg(xid(79), BOOT, xid(79), BOOT, xid(79)), ["xid error inspect"]),
        (
            f"Oct 17 22:47:01 g kernel: {xid(79)}\n-- Reboot --\nOct  9 01:00:00 g kernel: {BOOT}",
            ["xid error reboot"],
        ),
        (
            f"2025-01-21T04:41:44 g kernel: {xid(79)}\n2024-12-30T05:00:00 g kernel: {BOOT}",
            ["xid error reboot"],
        ),
        (dmesg(xid(79)) + BOOT, ["xid error reboot"]),
        (f"Oct 17 22:47:01 gpu7 kernel: {xid(79)}\n-- Boot 1f2e3d --\nOct 17 22:57:01 gpu7 kernel: ok", []),
        (dmesg(AMD + "{1}2 new uncorrectable hardware errors detected in umc block"), ["amdgpu error reset"]),
        (dmesg(AMD + "0 uncorrectable hardware errors detected in total in umc block"), []),
        (
            dmesg(AMD + "ring gfx_0.0.0 timeout", AMD + "GPU reset begin!", AMD + "GPU reset(1) succeeded!"),
            ["amdgpu warning watch"],
        ),
        (dmesg(AMD + "GPU reset begin!", AMD + "GPU reset(2) failed"), ["amdgpu error reboot"]),
        (dmesg(AMD + "Saved bad pages 130 reaches threshold value 128"), ["amdgpu error replace"]),
        (dmesg(AMD + "[gfxhub0] no-retry page fault (src_id:0 ring:0)"), ["amdgpu warning none"]),
        (
            dmesg(f"mlx5_core {GPU}: Port module event[error]: module 0, Cable error, High Temperature"),
            ["mlx5 error inspect"],
        ),
        (dmesg(f"mlx5_core {GPU}: mlx5_cmd_out_err:835: ACCESS_REG(0x805) op_mod(0x1) failed"), []),
        (dmesg("EXT4-fs (dm-0): Remounting filesystem read-only"), ["disk error inspect dm-0"]),
        (dmesg("nvme nvme2: I/O 22 QID 0 timeout, reset controller"), ["disk warning watch nvme2"]),
        (dmesg("I/O error, dev loop3, sector 0", "I/O error, dev sdb, sector 8"), ["disk error inspect sdb"]),
        (dmesg("XFS (md0): Filesystem has been shut down due to log error"), ["disk error inspect md0"]),
        (dmesg("BTRFS info (device sda2 state EA): forced readonly"), ["disk error inspect sda2"]),
        (dmesg("EXT4-fs error (device sda1): ext4_lookup: bad inode"), ["disk warning inspect sda1"]),
        (dmesg(*LOST_AT_PROBE, LOAD), ["xid error reboot", "driver error reboot -"]),
        (dmesg(LOST_AT_PROBE[-1], "NVRM: None of the NVIDIA devices were initialized.", LOAD), []),
        (dmesg(*LOST_AT_PROBE, BOOT, xid(119), LOAD), []),
        (dmesg(xid(79), LOAD), ["xid error reboot"]),
        (f"[9000.000001] {xid(79)}\n[4.000001] {LOAD}", []),
        (dmesg("#012".join(LOST_AT_PROBE[:-1])), ["xid error reboot"]),
        ("May 4 05:03:41 g kernel: " + "\n      ".join(LOST_AT_PROBE[:-1]), ["xid error reboot"]),
        (f"Dec 31 23:50:00 g kernel: {xid(79)}\nJan  1 00:10:00 g kernel: {BOOT}", []),
        (f"Jan  2 08:00:00 g kernel: {xid(79)}\nDec 30 08:00:00 g kernel: {BOOT}", ["xid error reboot"]),
        (dmesg(xid(48, bus="xx")), ["xid error reset -"]),
        (dmesg("NVRM: Xid (PCI:0000:1b:00):"), ["xid warning inspect"]),
        (dmesg(xid(154, "changed from 0x0 (None) to 0x2 (Node Reboot Req")), ["xid error reboot"]),
        (dmesg(AMD + "MES failed to response msg=3"), ["amdgpu error reset"]),
        (dmesg(AMD + "ring sdma1 timeout", AMD + "Ring sdma1 reset succeeded"), ["amdgpu warning watch"]),
        (
            dmesg(AMD + "GPU reset succeeded, trying", AMD + "GPU Recovery Failed: -62"),
            ["amdgpu error reboot"],
        ),
        (dmesg(AMD + "ERROR: GPU over temperature range(SW CTF) detected!"), ["amdgpu error inspect"]),
        (dmesg(MLX5 + "Fatal error 1 detected", MLX5 + "health recovery succeeded"), ["mlx5 warning watch"]),
        (dmesg(MLX5 + "module 0, Cable error, Bus stuck", MLX5 + "module 0, Cable plugged"), []),
        (dmesg(*[MLX5 + "Link down"] * 4), []),
        (dmesg(*[MLX5 + "Link down"] * 5), ["mlx5 warning inspect"]),
        ("No devices were found", ["driver error reboot -"]),
        ("ERROR:root:Driver not initialized (amdgpu not found in modules)", ["driver error reboot -"]),
        (amd_smi(temperature={"mem": 65535}, ecc={"total_uncorrectable_count": 2**64 - 1}), []),
        (rocm_smi("pcie clock level", "0 (2.5GT/s x1)", *["1 (16.0GT/s x16)"] * 3), []),
        (
            rocm_smi("pcie clock level", "1 (8.0GT/s x4)", *["1 (8.0GT/s x16)"] * 3),
            ["pcie error inspect card0"],
        ),
        (rocm_smi("Temperature (Sensor HBM 2) (C)", "50.0", "108.0"), ["temperature warning inspect card1"]),
        ("| 3  Ascend 910B3 | Alarm | 90.1  40 |", ["npu-health error reset NPU3"]),
        (
            "# for i in {4..7}; do hccn_tool -i $i -link -g; done\n"
            + "".join(f"link status: {each}\n" for each in ("UP", "DOWN", "UP", "UP")),
            ["port-state error inspect NPU5"],
        ),
        (ibstat(*["up"] * 8, "down") + "\t\tSM lid: 12\n", ["port-state error inspect mlx5_8"]),
        (ibstat(*["up"] * 8, "down") + "\t\tSM lid: 0\n", []),
        (ibstat("up", "up", "down", "down"), [f"port-state warning inspect mlx5_{n}" for n in (2, 3)]),
        (
            re.sub("0x.*", "...", ibstat("down", "down")),
            [f"port-state error inspect mlx5_{n}" for n in (0, 1)],
        ),
        (dmesg("watchdog: BUG: soft lockup - CPU#3 stuck for 26s!"), ["lockup warning watch -"]),
    ],
    ids=lambda value: "+".join(value) or "healthy" if isinstance(value, list) else "",
)
def test_one_file(judged, text, expected):
    [health] = judged(text)
    assert brief(health) == expect(expected)


@pytest.mark.parametrize(
    "prefix",
    [
        *("", "<4>[   12.345678] ", "[Sun Feb 23 16:24:18 2025] ", "[Feb23 16:24] ", "4,39,2067643,-;"),
        *("kern  :warn  : 2025-01-21T04:41:44,283302+00:00 ", "2025-01-21T04:41:44+0000 gpu7 kernel: "),
        "Jan  5 04:41:44 gpu7 kernel: [ 12.345678] ",
    ],
)
def test_each_prefix_of_a_kernel_line(judged, prefix):
    assert brief(judged(prefix + xid(79))[0]) == expect(["xid error reboot"])
    if prefix:
        assert judged(f"{prefix}{xid(79)}\n{prefix}{BOOT}")[0].status == "ok"


WAYS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "ticket": lambda text: f"Hi, node 7 is slow:\n```\nroot@gpu7:~# some-command\n{text}```\nThanks\n",
    "unindented": lambda text: "\n".join(line.strip() for line in text.splitlines()),
    "empty lines": lambda text: text.replace("\n", "\n\n"),
    "quoted": lambda text: "".join(f"> {line}\n" for line in text.splitlines()),
    "coloured": lambda text: "".join(f"\x1b[31m{line}\x1b[0m\n" for line in text.splitlines()),
    "pdsh": lambda text: "".join(f"gpu07: {line}\n" for line in text.splitlines()),
    "web page": lambda text: html.escape(text).replace("  ", "&nbsp; "),
    "typeset": lambda text: re.sub("'(.*?)'", "\u2018\\1\u2019", text),
    "truncated log": lambda text: "\0" * 1001 + text,
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", FAULTY)
def test_a_paste_reads_like_the_clean_file(judged, kind, way):
    clean = judged(FAULTY[kind])[0].findings
    assert clean
    assert [each.findings for each in judged(WAYS[way](FAULTY[kind]))] == [clean]


def test_several_kinds_in_one_file_or_folder_are_one_host(judged, tmp_path):
    (tmp_path / "ticket").mkdir()
    for kind in ("smi", "dmesg", "ibstat"):
        (tmp_path / "ticket" / kind).write_text(FAULTY[kind])
    [health] = judge_files([tmp_path / "ticket"])
    assert {each.check for each in health.findings} == {"row-remap", "xid", "port-state"}
    assert judged(FAULTY["smi"] + FAULTY["dmesg"] + FAULTY["ibstat"])[0].findings == health.findings


def test_the_hosts_of_one_file_are_told_apart_and_compared(judged):
    text = "".join(
        f"g{host}: {line}\n" for host, count in enumerate((4, 3, 4)) for line in smi(count).splitlines()
    )
    assert [(each.host, each.status) for each in judged(text)] == [
        ("g0", "ok"),
        ("g1", "failed"),
        ("g2", "ok"),
    ]
    syslog = f"Jan 5 04:41:44 a kernel: {xid(79)}\nJan 5 04:41:45 b kernel: {BOOT}\n"
    assert [(each.host, each.status) for each in judged(syslog)] == [("a", "failed"), ("b", "ok")]


@pytest.mark.parametrize(
    "layout",
    [
        "{host}: [ 1.000001] {line}\n",
        "Jan 5 04:41:44 {host} kernel: {line}\n",
        f"{'-' * 15}\n{{host}}\n{'-' * 15}\n[ 1.000001] {{line}}\n",
    ],
)
@pytest.mark.parametrize("names", [("alpha", "beta"), ("10.0.0.11", "10.0.0.12"), ("07-gpu", "08-gpu")])
def test_one_hosts_reboot_does_not_end_anothers_fault(judged, layout, names):
    text = "".join(
        layout.format(host=host, line=line) for host, line in zip(names, (xid(79), BOOT), strict=True)
    )
    assert [(each.host, each.status) for each in judged(text)] == [(names[0], "failed"), (names[1], "ok")]


def test_parts_that_do_not_name_their_device(judged):
    rows = "".join(f"Remapped Rows\n    Pending : {each}\n--\n" for each in ("No", "Yes", "No"))
    assert brief(judged(rows)[0]) == [("row-remap", "error", "unnamed GPU 2", "reset")]
    links = "".join(f"link status: {each}\n" for each in ("UP", "UP", "DOWN", "UP"))
    assert brief(judged(links)[0]) == [("port-state", "error", "unnamed NPU 3", "inspect")]


@pytest.mark.parametrize(
    "text",
    [
        "Failed to initialize NVML: Insufficient Permissions",
        "dcmi model initialized failed, because the device is used.",
    ],
)
def test_a_tool_that_may_not_look_blames_no_hardware(judged, text):
    [health] = judged(text)
    assert (health.status, health.findings) == ("unknown", ())


@pytest.mark.parametrize(
    "template",
    [
        smi(2, "Serial Number", "GPU UUID : @\nSerial Number"),
        ibstat("up").replace("0x0", "0x@"),
        '{"card0": {"Unique ID": "@"}}\n',
    ],
)
def test_two_hosts_that_are_not_named_are_refused(judged, template):
    with pytest.raises(InputError, match="several hosts"):
        judged(template.replace("@", "a") + template.replace("@", "b"))


def test_of_two_dumps_of_a_host_the_later_counts(judged):
    assert [judged(text)[0].status for text in (FAULTY["smi"] + smi(2), smi(2) + FAULTY["smi"])] == [
        "ok",
        "failed",
    ]


def test_a_paste_that_was_cut_off_is_not_healthy(judged):
    [health] = judged(smi(8)[:3000])
    assert (health.status, health.why_unread["accelerators"]) == ("warning", "only 2 of the 8 are shown")
    assert judged(smi(1)[:200])[0].status == "unknown"
    with pytest.raises(InputError, match="cut off"):
        judged(amd_smi()[:-40])


def test_limits(judged, monkeypatch):
    monkeypatch.setattr(files, "MAX_TOOL_OUTPUT", 1 << 20)
    with pytest.raises(InputError, match="over the limit"):
        judged("words\n" * 200_000)
    with pytest.raises(InputError, match="more than 1024 ports"):
        judged(ibstat(*["up"] * 1025))
    log = dmesg(*[xid(13, "x" * 200)] * 20_000, xid(79)).encode()
    tracemalloc.start()
    [health] = judged(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "Xid 13 (20000 times)" in health.findings[0].message
    assert peak < len(log) / 4


LINES = [line for text in FAULTY.values() for line in text.splitlines()]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(FAULTY.values())), st.data())
def test_a_damaged_file_is_judged_or_refused(judged, text, data):
    for _ in range(3):
        at = data.draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + data.draw(st.text(max_size=4) | st.sampled_from(LINES))
            + text[at + data.draw(st.integers(0, 40)) :]
        )
    try:
        hosts = judged(text)
    except InputError:
        return
    for each in hosts:
        assert (each.status == "failed") == any(finding.severity == "error" for finding in each.findings)


def test_the_command(tmp_path):
    [host] = clusterctl_json("health", "--from", "-", input=FAULTY["dmesg"], expect=1)["hosts"]
    assert host.keys() >= {"host", "status", "unread", "findings"}
    assert host["findings"][0].keys() >= {"check", "severity", "device", "action", "message"}
    (tmp_path / "notes").write_text("the node is slow\n")
    assert "nvidia-smi -q" in clusterctl("health", "--from", tmp_path / "notes", expect=2).stderr


@pytest.mark.parametrize(
    ("settings", "flags", "status", "text"),
    [
        ("mute: [xid]", [], 0, "the check xid is muted"),
        (
            "thresholds: {link_flaps: 2}",
            ["--threshold", "link_flaps=3"],
            1,
            "link_flaps is set to 3 (default 0)",
        ),
        ("", ["--mute", "xid:00000000:1B:00.0"], 0, "muted: 0000:1b:00.0"),
        ("", ["--mute", "xids"], 2, "did you mean 'xid'"),
        ("", ["--threshold", "link_flaps=nan"], 2, "must be a number"),
        ("thresholds: {flaps: 2}", [], 2, "no threshold 'flaps'"),
        ("mute: xid", [], 2, "a list `mute`"),
        ("", ["--textfile", "m.prom"], 2, "no metrics"),
        ("", ["--drain"], 2, "no cluster"),
    ],
)
def test_a_sites_settings(tmp_path, settings, flags, status, text):
    (tmp_path / "site.yaml").write_text(settings)
    env = {"CLUSTERCTL_HEALTH_CONFIG": str(tmp_path / "site.yaml")}
    done = clusterctl("health", "--from", "-", *flags, input=FAULTY["dmesg"], env=env, expect=status)
    assert text in done.stdout + done.stderr


H100S = [
    f"slowdown error inspect 0000:{bus}:00.0" for bus in ("19", "3b", "4c", "5d", "9b", "bb", "cb", "db")
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dmesg-clean-boot.log", []),
        ("dmesg-xid119.log", ["xid error reset 0000:9b:00.0"]),
        ("dmesg-xid13-43.log", ["xid warning none 0000:38:00.0"]),
        ("dmesg-xid79-sxid20034.log", ["xid error reboot 0000:91:00.0"]),
        ("ibstat-a100-ibpanic.txt", []),
        ("ibstat-h100-unused-ethernet-down.txt", []),
        (
            "npu-alarm-linkdown.txt",
            [
                "port-state error inspect NPU0",
                "gpu-lost error reboot NPU0",
                "npu-health error reset NPU0",
                "gpu-missing warning inspect -",
            ],
        ),
        ("npu-smi-info-warning.txt", ["npu-health warning watch NPU3", "npu-health warning watch NPU7"]),
        ("rocm-smi-mi100.json", []),
        ("smi-a100-mig.xml", []),
        ("smi-a10g-idle.xml", []),
        ("smi-q-h100-power-brake-all.txt", H100S),
        ("smi-rtx4000-ada-595.xml", []),
    ],
)
def test_the_corpus(name, expected):
    [health] = judge_files([shared(f"corpus/health/{name}")])
    assert (brief(health), health.status == "unknown") == (expect(expected), False)
