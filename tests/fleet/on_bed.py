"""Applies on the test bed, and what they leave there."""

import itertools
import json
import re
import subprocess
from pathlib import Path

from tests.support import CLUSTERCTL

# What a rank's environment has beyond the user's: the shell's own, ours, and the settings for `explain`.
ADDED = re.compile(
    r"_|PWD|OLDPWD|SHLVL|CLUSTERCTL_(JOB|ATTEMPT|OUTPUT|EVIDENCE\w*)|TORCHELASTIC_\w+|TORCH_(FR|NCCL)_\w+"
    r"|NCCL_RAS_ADDR|SPT_NOENV"
)
_numbers = itertools.count()


def playbook(bed, *steps, hosts="n[1-3]"):
    path = bed.folder / f"launching-{next(_numbers)}.yaml"
    named = [{"name": f"step{index}"} | step for index, step in enumerate(steps)]
    path.write_text(json.dumps({"version": 1, "hosts": hosts, "steps": named}))
    return path


class Applying:
    """An apply in the background. What it says goes to a file, so it never blocks."""

    def __init__(self, bed, path, *args, host="n1", **options):
        self._log = bed.folder / f"launching-{next(_numbers)}.log"
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = bed.popen(host, [*CLUSTERCTL, "apply", path, *args], **streams | options)

    @property
    def said(self):
        return self._log.read_text()

    def ends(self, status):
        assert self.process.wait(120) == status, self.said
        return self.said


def agents(bed, host):
    return [each.pid for each in bed.processes(host) if each.name.startswith("ray::Agent")]


def guards(bed, host):
    return [each.pid for each in bed.processes(host) if each.argv[-1].endswith("node/guard.py")]


def memory_mb(pid, field="VmHWM"):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024
