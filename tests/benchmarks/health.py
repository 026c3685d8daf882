"""`health --local` beside `topo show`, and `health --from` on kernel logs of 10 MB and 100 MB."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measure import interleaved, report, verdict
from tests.checks.hosts import build_nvml
from tests.checks.pasted import dmesg, xid
from tests.support import CLUSTERCTL

NOISE = 'audit: type=1400 apparmor="DENIED" operation="open" name="/proc/{n}/status" pid={n} comm="agent"'


def run(peaks, *args, env=None):
    """Its duration and its output. The peak is that of its largest process."""
    started = time.perf_counter()
    process = subprocess.Popen([*CLUSTERCTL, *args], stdout=subprocess.PIPE, env=os.environ | (env or {}))
    output = process.stdout.read()
    peaks.append(os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6)
    return time.perf_counter() - started, output


def local(title, env):
    peaks = []
    contenders = {
        "health --local": lambda: run(peaks, "health", "--local", env=env)[0],
        "topo show": lambda: run([], "topo", "show", env=env)[0],
    }
    report(title, interleaved(contenders, rounds=15), {"topo show": 1.5})
    print(f"  peak memory: {max(peaks):.0f} MB{verdict(max(peaks), 100)}")


def kernel_log(path, megabytes):
    """One line in ten is an application's Xid, and the last is the fault. Returns the peak memory."""
    block = dmesg(*(NOISE.format(n=n) if n % 10 else xid(13) for n in range(1000)))
    with path.open("w") as file:
        file.writelines(block for _ in range(round(megabytes * 1e6 / len(block))))
        file.write(dmesg(xid(79, bus="2c")))
    peaks = []
    seconds, output = run(peaks, "health", "--from", path, "--json")
    assert [each["action"] for each in json.loads(output)["hosts"][0]["findings"]] == ["reboot", "none"]
    print(f"a kernel log of {megabytes} MB: {seconds:.2f} s, peak memory {peaks[0]:.1f} MB")
    return peaks[0]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = {"CLUSTERCTL_HOME": name}
        local("this host", env)
        (folder / "nvml").write_text("-1 count 8\n")
        env |= {"LD_LIBRARY_PATH": str(build_nvml(folder)), "NVML_STANDIN": str(folder / "nvml")}
        local("with 8 GPUs of a stand-in NVML, which only `health` asks where sysfs shows no card", env)
        small, large = (kernel_log(folder / "dmesg", size) for size in (10, 100))
        print(f"  ratio of memory: {large / small:.2f}{verdict(large / small, 1.1)}")


if __name__ == "__main__":
    main()
