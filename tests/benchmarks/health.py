"""`health --local` beside `topo show`, and `health --from` on a kernel log and one a tenth of its size.

python -m tests.benchmarks.health [ROUNDS [MEGABYTES]]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measure import interleaved, report, timed, verdict
from tests.checks.hosts import build_nvml
from tests.checks.pasted import dmesg, xid
from tests.support import CLUSTERCTL

NOISE = 'audit: type=1400 apparmor="DENIED" operation="open" name="/proc/{n}/status" pid={n} comm="agent"'
# A child's peak starts at its parent's size, so a small parent asks for it.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"""


def run(*args, env, launcher=()):
    done = subprocess.run([*launcher, *CLUSTERCTL, *args], capture_output=True, env=os.environ | env)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return done


def measured(*args, env):
    """The peak memory of its largest process in MB, and what it says of the host."""
    done = run("health", *args, "--json", env=env, launcher=(sys.executable, "-S", "-c", PEAK))
    return int(done.stderr.split()[-1]) * 1024 / 1e6, json.loads(done.stdout)["hosts"][0]


def local(title, env, rounds):
    contenders = {
        "health --local": timed(lambda: run("health", "--local", env=env)),
        "topo show": timed(lambda: run("topo", "show", env=env)),
    }
    report(title, interleaved(contenders, rounds), {"topo show": 1.5})
    peak, host = measured("--local", env=env)
    print(f"  peak memory: {peak:.0f} MB{verdict(peak, 100)}; {len(host['checked'])} checks")


def kernel_log(path, megabytes):
    """One line in ten is an application's Xid, and the last is the fault. Returns the peak memory."""
    block = dmesg(*(NOISE.format(n=n) if n % 10 else xid(13) for n in range(1000)))
    with path.open("w") as file:
        file.writelines(block for _ in range(round(megabytes * 1e6 / len(block))))
        file.write(dmesg(xid(79, bus="2c")))
    started = time.perf_counter()
    peak, host = measured("--from", path, env={})
    assert [each["action"] for each in host["findings"]] == ["reboot", "none"]
    print(
        f"a kernel log of {megabytes:g} MB: {time.perf_counter() - started:.2f} s, peak memory {peak:.1f} MB"
    )
    return peak


def main(rounds=15, megabytes=100):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = {"CLUSTERCTL_HOME": name}
        local("this host", env, rounds)
        (folder / "nvml").write_text("-1 count 8\n")
        env |= {"LD_LIBRARY_PATH": str(build_nvml(folder)), "NVML_STANDIN": str(folder / "nvml")}
        local(
            "with 8 GPUs of a stand-in NVML, which only `health` asks where sysfs shows no card", env, rounds
        )
        small, large = (kernel_log(folder / "dmesg", size) for size in (megabytes / 10, megabytes))
        print(f"  ratio of memory: {large / small:.2f}{verdict(large / small, 1.1)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
