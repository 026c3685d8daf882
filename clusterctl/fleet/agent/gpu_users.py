"""Who else is using this host's accelerators. Runs in the agent."""

import contextlib
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterctl.fleet.agent.environment import host_environment
from clusterctl.fleet.agent.facts import read_or_empty
from clusterctl.node import processes

_TOOL_TIMEOUT_S = 30
_BUSID = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$")
_NPU_DEVICE = re.compile(r"\|\s*(\d+)(?:\s+\d+)?\s*\|\s*([0-9A-Fa-f]{4}:[0-9A-Fa-f:.]{7})\s*\|")
_NPU_HEADING = re.compile(r"\|\s*(\d+)\s+\S+\s*\|\s*(?:OK|Warning|Alarm|Critical|UNKNOWN)")
_NPU_PROCESS = re.compile(r"\|\s*(\d+)\s+(\d+)\s*\|\s*(\d+)\s*\|\s*([^|]*?)\s*\|")


@dataclass(frozen=True, slots=True)
class Use:
    pid: int
    name: str
    busid: str | None  # None: the tool does not say


class _Unknown(Exception):
    pass


def find(
    accelerator: str | None, busids: Sequence[str], mark: str, kfd: str = "/sys/class/kfd/kfd"
) -> tuple[str, ...]:
    """One line a process. A host with accelerators that cannot be asked gets a line that says so."""
    uses: list[Use] = list(_kfd(Path(kfd)))
    unknown = []
    for vendor, source in (("nvidia", _nvidia), ("ascend", _ascend)):
        try:
            uses += source() if accelerator in (vendor, None) else []
        except _Unknown as why:
            if accelerator == vendor:
                unknown.append(f"unknown users: {why}")
    devices: dict[tuple[int, str], list[str]] = {}
    for use in uses:
        ours = processes.job_of(use.pid).startswith(f"{mark}.")
        # A scheduler may have given the host's other GPUs to someone else.
        if not ours and (not busids or use.busid is None or use.busid in busids):
            devices.setdefault((use.pid, use.name), []).extend(filter(None, [use.busid]))
    return (*(_describe(pid, name, on) for (pid, name), on in sorted(devices.items())), *unknown)


def _describe(pid: int, name: str, busids: list[str]) -> str:
    owner = ""
    with contextlib.suppress(OSError, KeyError):  # it may be in another container
        owner = f", user {pwd.getpwuid(Path(f'/proc/{pid}').stat().st_uid).pw_name}"
    return f"{name or 'a process'} (pid {pid}{owner})" + (f" on {', '.join(busids)}" if busids else "")


def _nvidia() -> list[Use]:
    query = "--query-compute-apps=gpu_bus_id,pid,process_name", "--format=csv,noheader"
    # The tool before the library, which would stay mapped in the agent and keep the driver from unloading.
    if (text := _output("nvidia-smi", *query)) is None:
        return _nvml()
    uses = []
    for line in filter(str.strip, text.splitlines()):
        fields = [each.strip() for each in line.split(",", 2)]
        if len(fields) < 3 or not fields[1].isdigit():
            raise _Unknown(f"nvidia-smi printed {line!r}")
        uses.append(Use(int(fields[1]), Path(fields[2]).name, _busid(fields[0])))
    return uses


def _nvml() -> list[Use]:
    try:
        import pynvml
    except ImportError:
        raise _Unknown("there is no nvidia-smi on PATH, and nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                Use(
                    each.pid,
                    processes.name_of(each.pid),
                    _busid(os.fsdecode(pynvml.nvmlDeviceGetPciInfo(gpu).busId)),
                )
                for gpu in handles
                for each in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise _Unknown(f"there is no nvidia-smi on PATH, and NVML says: {error}") from None


def _kfd(root: Path) -> Iterator[Use]:
    """Opening the driver lists a process for every GPU; it uses those where it has memory or a queue."""
    busids = {}
    for node in root.glob("topology/nodes/*"):
        facts = dict(re.findall(r"(?m)^(\w+) (\d+)$", read_or_empty(node / "properties")))
        if place := int(facts.get("location_id", 0)):
            busid = f"{int(facts.get('domain', 0)):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"
            busids[read_or_empty(node / "gpu_id").strip()] = busid
    for folder in root.glob("proc/[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            gpus = {each.name[5:] for each in folder.glob("vram_*") if read_or_empty(each).strip("0\n")}
            gpus |= {read_or_empty(each).strip() for each in folder.glob("queues/*/gpuid")}
            pid = int(folder.name)
            yield from (Use(pid, processes.name_of(pid), busids.get(gpu)) for gpu in sorted(gpus))


def _ascend() -> list[Use]:
    if (text := _output("npu-smi", "info")) is None:
        raise _Unknown("there is no npu-smi on PATH")
    devices, heading, table = text.partition("Process id")
    if not heading:
        raise _Unknown("`npu-smi info` printed no table of processes")
    # A device takes two lines: its number and health, then its chip and bus id.
    busids, npu = {}, ""
    for line in devices.splitlines():
        if found := _NPU_HEADING.match(line):
            npu = found[1]
        elif found := _NPU_DEVICE.match(line):
            busids[npu, found[1]] = found[2].lower()
    return [
        Use(int(pid), name, busids.get((npu, chip))) for npu, chip, pid, name in _NPU_PROCESS.findall(table)
    ]


def _busid(text: str) -> str | None:
    found = _BUSID.search(text.lower())  # NVIDIA pads the domain to eight digits
    return found[0] if found else None


def _output(tool: str, *args: str) -> str | None:
    env = host_environment()
    if not (path := shutil.which(tool, path=env.get("PATH"))):
        return None
    try:
        done = subprocess.run(
            [path, *args], stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=_TOOL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Unknown(f"{tool} failed: {error}") from None
    if done.returncode:
        words = (done.stdout + done.stderr).decode(errors="replace").strip().partition("\n")[0]
        raise _Unknown(f"{tool} exited with status {done.returncode}: {words}")
    return done.stdout.decode(errors="replace")
