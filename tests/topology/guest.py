"""A QEMU guest with four NUMA nodes, the last without memory, and two PCIe switches with two NICs each.

It runs this checkout, seen read-only over 9p, and has no network. `python -m tests.topology.guest`
fetches its kernel and busybox from Debian into .cache/guest; the test does so itself if need be.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

CACHE = ROOT / ".cache/guest"
PROGRAMS = ("qemu-system-x86_64", "apt-get", "dpkg-deb", "cpio", "depmod", "modprobe", "ip", "rdma")
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "e1000e", "crc32_generic", "rdma_rxe")
NEAR = {(0, 1), (2, 3)}

INIT = """#!/busybox sh
/busybox mkdir /host
for module in $(/busybox cat /modules); do /busybox insmod "/$module"; done
options=trans=virtio,version=9p2000.L,msize=512000
/busybox mount -t 9p -o $options,ro,cache=loose host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sysfs /host/sys
/busybox mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
/busybox mount -t devtmpfs dev /host/dev
/busybox mount -t 9p -o $options out /host/mnt
/busybox chroot /host /bin/sh /mnt/job.sh
/busybox sync
/busybox poweroff -f
"""


def _run(*argv, cwd=None, **options):
    return subprocess.run(argv, cwd=cwd, check=True, capture_output=True, timeout=240, **options).stdout


def fetch():
    """Unpack, and never install, Debian's kernel; keep it and an initramfs of the modules that we need."""
    if (CACHE / "initrd").exists() and (CACHE / "init").read_text() == INIT:
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    depends = _run("apt-cache", "depends", "linux-image-amd64", text=True)
    package = re.search(r"Depends: (linux-image-\S+)", depends)[1]
    version = package.removeprefix("linux-image-")
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        work = Path(name)
        _run("apt-get", "download", package, "busybox-static", cwd=work)
        for deb in work.glob("*.deb"):
            _run("dpkg-deb", "-x", deb, work / "root")
        base = work / "root" / ("." if (work / "root/lib/modules").exists() else "usr")
        _run("depmod", "-b", base, version)
        listed = _run("modprobe", "-d", base, "-S", version, "--show-depends", "-a", *MODULES, text=True)
        modules = [Path(each) for each in dict.fromkeys(re.findall(r"^insmod (\S+)", listed, re.MULTILINE))]
        image = work / "image"
        image.mkdir()
        for file in (*modules, next((work / "root").glob("**/bin/busybox"))):
            shutil.copy(file, image)
        (image / "modules").write_text(" ".join(each.name for each in modules))
        (image / "init").write_text(INIT)
        (image / "init").chmod(0o755)
        archive = _run(
            "cpio",
            "-o",
            "-H",
            "newc",
            cwd=image,
            input="\n".join(each.name for each in image.iterdir()).encode(),
        )
        shutil.copy(work / f"root/boot/vmlinuz-{version}", CACHE / "kernel")
        shutil.copy(image / "init", CACHE / "init")
        (work / "initrd").write_bytes(archive)
        (work / "initrd").rename(CACHE / "initrd")


def _hardware():
    words = []
    for node in range(4):
        memory = f",memdev=m{node}" if node < 3 else ""
        words += ["-object", f"memory-backend-ram,id=m{node},size=256M"] if memory else []
        words += ["-numa", f"node,nodeid={node},cpus={2 * node}-{2 * node + 1}{memory}"]
    for one in range(4):
        for other in range(one + 1, 4):
            words += ["-numa", f"dist,src={one},dst={other},val={16 if (one, other) in NEAR else 32}"]
    for node in (1, 3):
        words += ["-device", f"pxb-pcie,id=x{node},bus=pcie.0,bus_nr={node * 64},numa_node={node}"]
        words += ["-device", f"pcie-root-port,id=r{node},bus=x{node},chassis={node},slot=0"]
        words += ["-device", f"x3130-upstream,id=u{node},bus=r{node}"]
        for slot in (1, 2):
            port = f"{node}{slot}"
            words += ["-device", f"xio3130-downstream,id=d{port},bus=u{node},chassis={node},slot={slot}"]
            words += ["-netdev", f"hubport,id=h{port},hubid=0"]
            words += ["-device", f"e1000e,bus=d{port},netdev=h{port},romfile="]
    return words


def boot(module, out, *, plain=False):
    """Run `python -m module` in the guest, where `out` is /mnt, and return the console's text.

    A `plain` guest has one CPU and no NICs, and starts much sooner.
    """
    job = (
        f"cd {shlex.quote(str(ROOT))} && PATH=/usr/sbin:/usr/bin {shlex.quote(sys.executable)} -m {module}\n"
    )
    (out / "job.sh").write_text(job)
    argv = [
        *("qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-cpu", "max", "-m", "768M"),
        *("-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-fsdev", "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap"),
        *("-device", "virtio-9p-pci,bus=pcie.0,fsdev=host,mount_tag=host"),
        *("-fsdev", f"local,id=out,path={out},security_model=none"),
        *("-device", "virtio-9p-pci,bus=pcie.0,fsdev=out,mount_tag=out"),
        *(() if plain else ("-smp", "8,sockets=4,cores=2", *_hardware())),
        *("-kernel", CACHE / "kernel", "-initrd", CACHE / "initrd"),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check"),
    ]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=840)
    return (done.stdout + done.stderr).decode(errors="replace")


if __name__ == "__main__":
    fetch()
