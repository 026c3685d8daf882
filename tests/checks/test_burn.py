"""`burn`, for real on CPUs. Heat and slowdowns come from made-up readings."""

import json
import subprocess

import pytest

from clusterctl.checks import burn
from clusterctl.checks.gpu import Accelerators, GpuState
from clusterctl.model.errors import InputError
from clusterctl.model.records import HostOutcome
from tests.plan.planning import plan, write
from tests.support import ROOT, clusterctl, clusterctl_json, torch_python

SPOILT = """
import os, runpy, sys, torch
real, calls = torch.mm, []
def spoilt(a, b, out):
    calls.append(real(a, b, out=out) if os.environ["FAULT"] != "idle" or not calls else None)
    if os.environ["FAULT"] == "always" or (os.environ["FAULT"] == "once" and len(calls) == 5):
        out[0, 3] += 1 if os.environ["FAULT"] == "always" else 1e-4
    if os.environ["FAULT"] == "crash":
        sys.exit("the device fell off the bus")
    return out
torch.mm = spoilt
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def spoilt_python(folder):
    write(folder, SPOILT, "spoilt.py")
    script = f'#!/bin/sh\n[ "$1" = -c ] || set -- {folder}/spoilt.py "$@"\nexec {torch_python()} "$@"\n'
    write(folder, script, "python").chmod(0o755)
    return folder / "python"


@pytest.mark.slow
def test_each_fault_fails_its_own_host_and_the_others_finish(cluster, tmp_path):
    text = f"""
    version: 1
    ranks: {{per_host: 1}}
    vars: {{faults: {{n1: sound, n2: once, n3: always, n4: crash, n5: idle}}}}
    env: {{FAULT: '{{{{ vars.faults[host.name] }}}}'}}
    steps: [{{name: soak, burn: {{duration: 1s, size: 128, python: {spoilt_python(tmp_path)}}}}}]
    """
    [step] = cluster.clusterctl_json("apply", write(tmp_path, text), expect=1)["steps"]
    hosts = {each["host"]: each for each in step["outcomes"]}
    devices = {each["host"]: each for each in step["details"]["devices"]}
    assert [each["status"] for each in hosts.values()] == ["ok", *["failed"] * 4]
    assert hosts["n1"]["figures"] == {"tflops": devices["n1"]["tflops"]}
    assert devices["n1"]["tflops"] > 0 == devices["n1"]["wrong"]
    assert hosts["n2"]["error"] == hosts["n3"]["error"] == "cpu: 1 wrong result"
    assert "the device fell off the bus" in hosts["n4"]["error"]
    assert devices["n5"]["wrong"] == devices["n5"]["products"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_rounding_is_not_taken_for_a_fault(dtype):
    flags = ["--device=cpu", "--seconds=0.1", "--size=300", f"--dtype={dtype}"]
    printed = subprocess.check_output([torch_python(), ROOT / "clusterctl/node/burn.py", *flags], timeout=120)
    assert json.loads(printed.splitlines()[-1])["burn"]["wrong"] == 0


@pytest.mark.slow
def test_without_torch_it_is_refused_or_skipped_with_the_reason(tmp_path):
    playbook = write(tmp_path, "version: 1\nsteps: [{name: soak, burn: {python: /bin/true, optional: true}}]")
    [step] = clusterctl_json("apply", playbook)["steps"]
    assert (step["status"], "no Python with a torch" in step["error"]) == ("skipped", True)
    playbook.write_text(playbook.read_text().replace("optional: true", "optional: false"))
    assert "no Python with a torch" in clusterctl("apply", playbook, expect=2).stderr


def test_the_plan_has_a_rank_for_each_gpu_and_a_deadline(tmp_path):
    text = "version: 1\nsteps: [{name: soak, burn: {duration: 10m}}]"
    [cell] = plan(tmp_path, text, topology=ROOT / "topology/nvlink-8gpu.xml")
    assert (len(cell.action.ranks), cell.action.launch.timeout_s) == (16, 900)
    assert cell.action.ranks[0].argv[2:] == (
        "--device=cuda",
        "--seconds=600.0",
        "--size=8192",
        "--dtype=float16",
    )
    with pytest.raises(InputError, match="timeout ends it before its duration of 10 min"):
        plan(tmp_path, text.replace("burn", "timeout: 5m, burn"))


@pytest.mark.parametrize(
    ("slowdown", "status"),
    [("software thermal", "ok"), ("hardware thermal", "failed"), ("power brake", "failed")],
)
def test_the_worst_reading_of_each_device_counts(slowdown, status):
    device = burn.BurnedDevice("n1", 0, "0000:1b:00.0", tflops=600, products=8)
    assert "temperature not read, slowdowns not read" in device.check().message
    for heat, slowdowns in ((60, ()), (88, (slowdown,)), (70, ())):
        own = GpuState("0000:1b:00.0", temperature_c=heat, slowdowns=slowdowns)
        burn._note(device, Accelerators("nvidia", (GpuState("0000:1a:00.0", temperature_c=99), own)), 0)
    host = burn._judge(HostOutcome("n1", "ok"), [device])
    assert (host.status, host.figures["max_temperature_c"]) == (status, 88)
    assert f"up to 88 C, {slowdown} slowdown" in device.check().message
