"""1 GiB to four hosts, by `cp` and by a rollout: time beside parallel scp, and added memory. Then the bytes
that leave the controller in a rollout to eight hosts. Arguments choose among cp, rollout and spread.

Ours also hashes the source, reads each copy back against its checksum and syncs it to disk; scp does none
of that, and encrypts.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, verdict
from tests.deploy.kit import Site, tree
from tests.support import CLUSTERCTL

SIZE_MIB = 1024
SPREAD_MIB = 256
MEMORY_TARGET_MB = 300


def peaks(bed):
    """Each process's greatest resident size so far, in MB, shared memory included."""
    found = {}
    for host in bed.hosts:
        for process in bed.processes(host):
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                found[host, process.name, process.pid] = (
                    int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
                )
    return found


def cp(site, version):
    argv = [*CLUSTERCTL, "cp", "--hosts", ",".join(site.hosts), site.folder / version, site.into / "current"]
    return site.bed.popen("n1", argv, stdout=subprocess.PIPE)


def rollout(site, version):
    return site.start(site.step(version))


def send(start, site, version):
    """Seconds, and the controller's peak in MB."""
    started = time.perf_counter()
    controller = start(site, version)
    controller.stdout.read()
    _, status, usage = os.wait4(controller.pid, 0)
    took_s = time.perf_counter() - started
    assert status == 0 and site.versions() == [version] * len(site.hosts)
    clear(site)
    return took_s, usage.ru_maxrss * 1024 / 1e6


def scp(site):
    started = time.perf_counter()
    commands = [["scp", "-qr", site.folder / "large", f"{host}:{site.into}"] for host in site.hosts]
    copies = [site.bed.popen("n1", command, stdin=subprocess.DEVNULL) for command in commands]
    assert [each.wait(600) for each in copies] == [0] * 4
    took_s = time.perf_counter() - started
    assert all(site.path(host, "blob").stat().st_size == SIZE_MIB << 20 for host in site.hosts)
    clear(site)
    return took_s


def clear(site):
    for host in site.hosts:
        shutil.rmtree(site.path(host))
    os.sync()  # or one contender would pay for the other's writes


@contextmanager
def prepared(count, size_mib):
    """A controller, that many other hosts, and the folders small and large."""
    with tempfile.TemporaryDirectory() as folder, Bed(count + 1) as bed:
        site = Site(bed.up().start_sshd(), Path(folder), bed.hosts[1:])
        tree(site.folder / "small", {"version": "small"})
        with (tree(site.folder / "large", {"version": "large"}) / "blob").open("wb") as file:
            for _ in range(size_mib):
                file.write(os.urandom(1 << 20))
        yield site


def beside_scp(start, target):
    with prepared(4, SIZE_MIB) as site:
        small_mb, before, controller_mb = send(start, site, "small")[1], peaks(site.bed), []

        def ours():
            took_s, peak_mb = send(start, site, "large")
            controller_mb.append(peak_mb)
            return took_s

        samples = interleaved({start.__name__: ours, "parallel scp": lambda: scp(site)}, 3, warm_up=False)
        report(f"{SIZE_MIB} MiB to four hosts", samples, {"parallel scp": target})
        added = {
            f"{name} on {host}": mb - before.get((host, name, pid), 0)
            for (host, name, pid), mb in peaks(site.bed).items()
        }
        added["the controller"] = max(controller_mb) - small_mb
        print("peak memory, over that for a few bytes")
        for name in dict.fromkeys(["the controller", *sorted(added, key=added.get, reverse=True)[:3]]):
            print(f"  {name}: {added[name]:.0f} MB{verdict(added[name], MEMORY_TARGET_MB)}")
        sums = {
            host: sum(mb for name, mb in added.items() if name.endswith(f" on {host}"))
            for host in site.bed.hosts
        }
        sums["n1"] += added["the controller"]
        print("each host's processes together; an upper bound, since each counts the memory that they share")
        print("  " + ", ".join(f"{host}: {mb:.0f} MB" for host, mb in sums.items()))


def spread():
    def sent():
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return [int(site.bed.run(host, ["cat", counter]).stdout) for host in site.bed.hosts]

    with prepared(8, SPREAD_MIB) as site:
        before = sent()
        send(rollout, site, "large")
        controller, *hosts = (
            (new - old) / (SPREAD_MIB << 20) for old, new in zip(before, sent(), strict=True)
        )
        print(f"bytes sent in a rollout of {SPREAD_MIB} MiB to eight hosts, as a multiple of the artifact")
        print(f"  the controller: {controller:.2f}{verdict(controller, 3)}")
        print(f"  each host: {min(hosts):.2f} to {max(hosts):.2f}")


PARTS = {"cp": lambda: beside_scp(cp, 0.8), "rollout": lambda: beside_scp(rollout, 1.0), "spread": spread}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
