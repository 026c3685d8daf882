"""A 1 GiB artifact to four hosts: the whole `apply` beside parallel scp, and the memory that it adds.

Ours also hashes the source, reads each copy back against its checksum and syncs it to disk; scp does none
of that, and encrypts.
"""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, verdict
from tests.deploy.kit import Site, tree

SIZE_MIB = 1024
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


def apply(site, version):
    """Seconds, and the controller's peak in MB."""
    started = time.perf_counter()
    controller = site.start(site.step(version))
    controller.stdout.read()
    _, status, usage = os.wait4(controller.pid, 0)
    took_s = time.perf_counter() - started
    assert status == 0 and site.versions() == [version] * 4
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


def main():
    with tempfile.TemporaryDirectory() as folder, Bed(5) as bed:
        site = Site(bed.up().start_sshd(), Path(folder), bed.hosts[1:])
        with (tree(site.folder / "large", {"version": "large"}) / "blob").open("wb") as file:
            for _ in range(SIZE_MIB):
                file.write(os.urandom(1 << 20))
        small_mb, before, controller_mb = apply(site, "small")[1], peaks(bed), []

        def ours():
            took_s, peak_mb = apply(site, "large")
            controller_mb.append(peak_mb)
            return took_s

        samples = interleaved({"clusterctl": ours, "parallel scp": lambda: scp(site)})
        report(f"{SIZE_MIB} MiB to four hosts", samples, {"parallel scp": 1.0})
        added = {
            f"{name} on {host}": mb - before.get((host, name, pid), 0)
            for (host, name, pid), mb in peaks(bed).items()
        }
        added["the controller"] = max(controller_mb) - small_mb
        print("peak memory, over that of a rollout of a few bytes")
        for name in dict.fromkeys(["the controller", *sorted(added, key=added.get, reverse=True)[:3]]):
            print(f"  {name}: {added[name]:.0f} MB{verdict(added[name], MEMORY_TARGET_MB)}")


if __name__ == "__main__":
    main()
