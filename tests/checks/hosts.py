"""Made-up hosts for the checks: a tree of sys, proc and dev, programs that print, and a stand-in NVML."""

import subprocess
from pathlib import Path

from clusterctl.checks import engine
from clusterctl.checks.host import LocalHost
from clusterctl.checks.policy import Policy
from tests.support import need_program


def build_nvml(folder):
    need_program("cc")
    source = Path(__file__).with_name("nvml_standin.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


def brief(health):
    return [(each.check, each.severity, each.device, each.action) for each in health.findings]


class MadeUpHost:
    def __init__(self, root):
        self.root = root
        self.env = {"PATH": f"{root}/bin:/usr/bin:/bin"}
        self.write("proc/sys/kernel/random", boot_id="first")

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.root / folder / name).write_text(f"{text}\n")

    def card(self, busid, vendor, kind, driver, **files):
        folder = f"sys/bus/pci/devices/{busid}"
        self.write(folder, **{"vendor": vendor, "class": kind}, **files)
        if driver:
            self.write(f"sys/bus/pci/drivers/{driver}")
            (self.root / folder / "driver").symlink_to(f"../../drivers/{driver}")
        return folder

    def program(self, name, script):
        self.write("bin", **{name: f"#!/bin/sh\n{script}"})
        (self.root / "bin" / name).chmod(0o755)

    def nvidia(self, library, count=4):
        self.env |= {"LD_LIBRARY_PATH": str(library), "NVML_STANDIN": str(self.root / "nvml")}
        for index in range(count):
            busid = f"0000:{0x1A + index:02x}:00.0"
            self.card(busid, "0x10de", "0x030200", "nvidia")
            self.write(f"proc/driver/nvidia/gpus/{busid}", information=f"Device Minor: {index}")
            self.write("dev", **{f"nvidia{index}": ""})
        return self

    def inject(self, *lines):
        self.write(".", nvml="\n".join(lines))
        return self

    def port(self, name, state="4: ACTIVE", physical="5: LinkUp", gbps=400, layer="InfiniBand", **counters):
        card = f"sys/class/infiniband/{name}"
        self.write(card, hca_type="MT4129", fw_ver="28.39.1002", sys_image_guid=name)
        self.write(
            f"{card}/ports/1", state=state, phys_state=physical, rate=f"{gbps} Gb/sec", link_layer=layer
        )
        self.write(f"{card}/ports/1/counters", **{"link_downed": 3, "symbol_error": 900} | counters)

    def collect(self, *names, deadline_s=60):
        host = LocalHost(self.env, deadline_s, self.root, self.root / "counters.json")
        return engine.collect(names, host, remember=True)

    def check(self, *names, policy=None, **options):
        return engine.judge({"h": self.collect(*names, **options)}, policy or Policy())[0]


def compare(hosts, name):
    """The findings of each host that has any."""
    found = engine.judge({f"h{number}": host.collect(name) for number, host in enumerate(hosts, 1)}, Policy())
    return {each.host: brief(each) for each in found if each.findings}
