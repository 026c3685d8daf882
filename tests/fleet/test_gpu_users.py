"""On stand-ins: the tools' output and the driver's files are written here, after their documented form."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from clusterctl.fleet.agent import gpu_users

NO_PID = 4_999_999  # above the kernel's largest
NVIDIA = f"00000000:17:00.0, {NO_PID}, /opt/env/bin/python\n00000000:B1:00.0, {NO_PID}, /opt/env/bin/python\n"
ASCEND = f"""
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip                      | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+===========================+===============+====================================================+
| 0     910B3               | OK            | 91.0        40                0    / 0             |
| 0                         | 0000:C1:00.0  | 0           0    / 0          3100 / 65536         |
+===========================+===============+====================================================+
| 1     910B3               | OK            | 240.5       61                0    / 0             |
| 0                         | 0000:C2:00.0  | 97          0    / 0          51000/ 65536         |
+---------------------------+---------------+----------------------------------------------------+
| NPU     Chip              | Process id    | Process name             | Process memory(MB)      |
+===========================+===============+====================================================+
| No running processes found in NPU 0                                                            |
+===========================+===============+====================================================+
| 1       0                 | {NO_PID}       | python3.10               | 47900                   |
"""


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pynvml", None)

    def install(name, text, status=0):
        (tmp_path / name).write_text(f"#!/bin/sh\n/bin/cat <<'END'\n{text}\nEND\nexit {status}\n")
        (tmp_path / name).chmod(0o755)

    return install


def find(accelerator, busids=(), kfd="/no/kfd"):
    return gpu_users.find(accelerator, busids, "ours", str(kfd))


@pytest.mark.parametrize(
    ("vendor", "text", "status", "busids", "expected"),
    [
        ("nvidia", "", 0, [], None),
        ("nvidia", NVIDIA, 0, [], f"python (pid {NO_PID}) on 0000:17:00.0, 0000:b1:00.0"),
        ("nvidia", NVIDIA, 0, ["0000:b1:00.0"], f"python (pid {NO_PID}) on 0000:b1:00.0"),
        ("nvidia", NVIDIA, 0, ["0000:ca:00.0"], None),
        (
            "nvidia",
            "Driver/library version mismatch",
            18,
            [],
            "unknown users: nvidia-smi exited with status 18: Driver/library version mismatch",
        ),
        ("nvidia", "surprise", 0, [], "unknown users: nvidia-smi printed 'surprise'"),
        ("ascend", ASCEND, 0, [], f"python3.10 (pid {NO_PID}) on 0000:c2:00.0"),
        ("ascend", ASCEND, 0, ["0000:c1:00.0"], None),
        ("ascend", "surprise", 0, [], "unknown users: `npu-smi info` printed no table of processes"),
    ],
)
def test_what_the_vendors_tool_says(tool, vendor, text, status, busids, expected):
    tool({"nvidia": "nvidia-smi", "ascend": "npu-smi"}[vendor], text, status)
    assert find(vendor, busids) == ((expected,) if expected else ())


def test_a_missing_tool_matters_only_where_there_are_accelerators(tool):
    assert find(None) == ()
    assert "there is no nvidia-smi" in find("nvidia")[0]


def test_our_own_ranks_are_not_other_users(tool):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"CLUSTERCTL_JOB": "ours.3"}}
    with subprocess.Popen(["/bin/sh", "-c", "echo; read line"], **options) as ours:
        ours.stdout.readline()
        tool("nvidia-smi", f"00000000:17:00.0, {ours.pid}, rank\n00000000:17:00.0, {os.getpid()}, theirs")
        (user,) = find("nvidia")
    assert user.startswith(f"theirs (pid {os.getpid()}, user ")


def test_nvml_stands_in_for_the_tool(tool, monkeypatch):
    library = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetPciInfo=lambda gpu: SimpleNamespace(busId=b"00000000:1%d:00.0" % gpu),
        nvmlDeviceGetComputeRunningProcesses=lambda gpu: [SimpleNamespace(pid=NO_PID)] * gpu,
    )
    monkeypatch.setitem(sys.modules, "pynvml", library)
    assert find("nvidia") == (f"a process (pid {NO_PID}) on 0000:11:00.0",)


def test_kfd_counts_memory_and_queues_but_not_a_mere_open(tool, tmp_path):
    files = {
        "topology/nodes/2/gpu_id": "111\n",
        "topology/nodes/2/properties": f"domain 0\nlocation_id {0xC100}\n",
        "topology/nodes/3/gpu_id": "222\n",
        "topology/nodes/3/properties": f"domain 1\nlocation_id {0x0508}\n",
        f"proc/{NO_PID}/vram_111": "1048576\n",
        f"proc/{NO_PID}/vram_222": "0\n",
        f"proc/{NO_PID + 1}/queues/0/gpuid": "222",
        f"proc/{NO_PID + 2}/vram_111": "0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert find("amd", kfd=tmp_path) == (
        f"a process (pid {NO_PID}) on 0000:c1:00.0",
        f"a process (pid {NO_PID + 1}) on 0001:05:01.0",
    )
