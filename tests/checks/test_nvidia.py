"""The live NVIDIA path: the real nvidia-ml-py over a stand-in library, with each fault put in."""

import shutil
from pathlib import Path

import pytest

from clusterctl.checks.policy import Mute, Policy
from tests.checks.hosts import brief, compare
from tests.support import clusterctl, clusterctl_json

SECOND = "0000:1b:00.0"
GPUS = "accelerators"


def test_a_healthy_host_has_each_check_made_on_each_gpu(host, nvml):
    health = host.nvidia(nvml).check(GPUS)
    assert (health.status, health.findings, health.unread) == ("ok", (), ())
    assert {each.check for each in health.checked if each.device == SECOND} == {
        *("gpu-lost", "recovery", "row-remap", "ecc", "slowdown", "temperature", "pcie", "nvlink", "fabric")
    }


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("handle !15", "gpu-lost error reboot"),
        ("handle !999", "gpu-lost error reboot"),
        ("all !15", "gpu-lost error reboot"),
        ("all !16", "recovery error reset"),
        ("field230 1", "recovery error reset"),
        ("field230 2", "recovery error reboot"),
        ("field230 4", "recovery error reset"),
        ("field230 7", "recovery error reboot"),
        ("remap_pending 1", "row-remap error reset"),
        ("retirement_pending 1", "row-remap error reset"),
        ("repair 1", "row-remap error reset"),
        ("remap_failed 1", "row-remap error replace"),
        ("remapped_rows 513", "row-remap error replace"),
        ("remapped_rows 8", None),
        ("uncorrected 1", "ecc error reset"),
        ("aggregate 5", None),
        ("corrected 177", None),
        ("corrected 30000000", "ecc warning watch"),
        ("sram 1", "ecc error replace"),
        ("reasons 136", "slowdown error inspect"),
        ("reasons 72", "slowdown error inspect"),
        ("reasons 32", "slowdown warning watch"),
        ("reasons 4", None),
        ("heat 91", "temperature error inspect"),
        ("field82 96", "temperature error inspect"),
        ("heat_limit 0", None),
        ("width 8", "pcie error inspect"),
        ("generation 1", None),
        ("generation 3\n1 busy 99", "pcie warning inspect"),
        ("links 16", "nvlink error reset"),
        ("links 0\n1 mig 1", None),
        ("fabric 2", "fabric error inspect"),
        ("fabric_status 999", "fabric error inspect"),
        ("fabric_mask 169", "fabric error inspect"),
        ("fabric 0", None),
    ],
)
def test_a_fault_of_one_gpu(host, nvml, fault, expected):
    check, severity, action = (expected or "- - -").split()
    found = brief(host.nvidia(nvml).inject(f"1 {fault}").check(GPUS))
    assert found == ([(check, severity, SECOND, action)] if expected else [])


@pytest.mark.parametrize(
    ("counter", "then", "now", "expected"),
    [
        ("replays", 5000, 5010, None),
        ("replays", 60, 200, ("pcie", "warning", SECOND, "watch")),
        ("corrected", 100, 50_000, ("ecc", "warning", SECOND, "watch")),
        ("nvlink_recoveries", 4, 5, ("nvlink", "error", SECOND, "reset")),
        ("nvlink_recoveries", 4, 0, None),
        ("nvlink_replays", 4, 9, ("nvlink", "warning", SECOND, "watch")),
        ("nvlink_crc", 4, 10**6, ("nvlink", "error", SECOND, "reset")),
        ("field271", 10**12, 2 * 10**12, ("slowdown", "error", SECOND, "inspect")),
    ],
)
def test_counters_count_by_their_growth(host, nvml, counter, then, now, expected):
    assert brief(host.nvidia(nvml).inject(f"1 {counter} {then}").check(GPUS)) == []
    assert brief(host.inject(f"1 {counter} {now}").check(GPUS)) == ([expected] if expected else [])
    assert brief(host.check(GPUS)) == []


def test_a_reboot_or_a_damaged_history_starts_the_counting_anew(host, nvml):
    host.nvidia(nvml).check(GPUS)
    host.write("proc/sys/kernel/random", boot_id="second")
    assert host.inject("1 replays 9000").check(GPUS).status == "ok"
    (host.root / "counters.json").write_text('{"second": [1')
    assert host.inject("1 replays 99000").check(GPUS).status == "ok"


def running(word):
    found = []
    for each in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [each] * (word.encode() in each.read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (
            ["1 heat hang", "2 sram 1"],
            [("ecc", "error", "0000:1c:00.0", "replace"), ("driver", "error", SECOND, "reset")],
        ),
        (["-1 start hang"], [("driver", "error", None, "reboot")]),
    ],
)
def test_a_call_that_never_returns_is_ended_and_is_a_finding(host, nvml, faults, expected):
    health = host.nvidia(nvml).inject(*faults).check(GPUS, deadline_s=4)
    assert brief(health) == expected
    assert "did not answer in 4 s" in health.findings[-1].message
    assert health.unread
    assert not running(host.env["NVML_STANDIN"])


@pytest.mark.parametrize("code", [9, 18])
def test_a_driver_that_does_not_start(host, nvml, code):
    health = host.nvidia(nvml).inject(f"-1 start !{code}").check(GPUS)
    assert (brief(health), health.unread) == ([("driver", "error", None, "reboot")], (GPUS,))


@pytest.mark.parametrize(
    ("fault", "status", "unread"),
    [
        ("1 uncorrected !999", "unknown", "ecc"),
        ("1 uncorrected !3", "ok", "ecc"),
        ("-1 start !4", "unknown", GPUS),
    ],
)
def test_what_cannot_be_read_is_unread(host, nvml, fault, status, unread):
    health = host.nvidia(nvml).inject(fault).check(GPUS)
    assert (health.status, health.findings, health.unread) == (status, (), (unread,))


def test_a_card_that_nvml_lacks_is_lost_unless_it_is_withheld(host, nvml):
    host.nvidia(nvml).inject("-1 count 3")
    assert brief(host.check(GPUS)) == [("gpu-lost", "error", "0000:1d:00.0", "reboot")]
    (host.root / "dev/nvidia3").unlink()
    health = host.check(GPUS)
    assert (health.status, health.findings, health.unread[0]) == ("warning", (), GPUS)


def test_nvswitches_need_the_fabric_manager(host, nvml):
    host.nvidia(nvml).inject(*(f"{gpu} fabric !3" for gpu in range(4)))
    host.card("0000:05:00.0", "0x10de", "0x068000", "nvidia-nvswitch")
    host.write("proc/2", comm="kthreadd")
    assert brief(host.check(GPUS)) == [("fabric", "error", None, "inspect")]
    host.write("proc/900", comm="nv-fabricmanage")
    assert brief(host.check(GPUS)) == []


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (["-1 driver 570"], [("versions", "warning", None, "inspect")]),
        (["2 vbios 61"], [("versions", "warning", None, "inspect")]),
        (
            [f"{gpu} width 8" for gpu in range(4)],
            [("pcie", "error", f"0000:1{bus}:00.0", "inspect") for bus in "abcd"],
        ),
        ([f"{gpu} name 200" for gpu in range(4)] + ["-1 driver 570"], None),
    ],
)
def test_the_odd_host_of_three(three, nvml, faults, expected):
    for each in three:
        each.nvidia(nvml)
    three[1].inject(*faults)
    assert compare(three, GPUS) == ({"h2": expected} if expected else {})


def test_a_gpu_fewer_and_a_slot_that_is_narrow_on_every_host(three, nvml):
    for each in three:
        each.nvidia(nvml).inject("0 width 8")
    shutil.rmtree(three[2].root / "sys/bus/pci/devices/0000:1d:00.0")
    three[2].inject("0 width 8", "-1 count 3")
    assert compare(three, GPUS) == {"h3": [("gpu-missing", "error", None, "reboot")]}


def test_a_site_changes_a_threshold_or_mutes_and_the_result_says_so(host, nvml):
    host.nvidia(nvml).inject("1 remapped_rows 9", "1 sram 1", "2 sram 1")
    health = host.check(GPUS, policy=Policy({"remapped_rows": 8}, (Mute.parse("ecc:0000:1B:00.0"),)))
    assert {each[:3] for each in brief(health)} == {
        ("row-remap", "error", SECOND),
        ("ecc", "error", "0000:1c:00.0"),
    }
    assert health.notes[:2] == (
        "the threshold remapped_rows is set to 8 (default 512)",
        "the check ecc is muted on 0000:1B:00.0",
    )
    assert [each.status for each in health.checked if (each.check, each.device) == ("ecc", SECOND)] == [
        "muted"
    ]


def test_the_commands(host, nvml):
    env = {
        name: value
        for name, value in host.nvidia(nvml).inject("1 remap_pending 1").env.items()
        if name != "PATH"
    }
    done = clusterctl("health", "--local", env=env | {"PYTHONPROFILEIMPORTTIME": "1"}, expect=1)
    assert f"failed: {SECOND}: faulty memory" in done.stdout.splitlines()[-1]
    assert not {"ray", "pydantic"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    [health] = clusterctl_json("health", "--local", "--mute", "row-remap", env=env)["hosts"]
    assert "the check row-remap is muted" in health["notes"]
    assert "row-remap" in [
        each["rule"] for each in clusterctl_json("doctor", "--local", env=env, expect=1)["findings"]
    ]
    assert "accelerator 4 NVIDIA H100 80GB HBM3 80 GiB 580.1 96.00.74" in " ".join(
        clusterctl("inventory", "--local", env=env).stdout.split()
    )
    assert (
        f"accelerator,{SECOND},NVIDIA H100 80GB HBM3,80 GiB,1650000001,"
        in clusterctl("inventory", "--local", "--csv", env=env).stdout
    )


def test_inventory_says_that_a_lost_gpu_was_not_read(nvml, tmp_path):
    (tmp_path / "nvml").write_text("1 all !15\n")
    env = {"LD_LIBRARY_PATH": str(nvml), "NVML_STANDIN": str(tmp_path / "nvml")}
    [host] = clusterctl_json("inventory", "--local", env=env, expect=1)["hosts"]
    assert host["why_unread"] == {"0000:1b:00.0": "NVML says: GPU is lost"}
