"""Inside the QEMU guest: start ranks as the guard does, under Yama scope 1, and read their stacks."""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

from clusterctl.explain import collect
from clusterctl.fleet.agent.evidence import JobEvidence
from clusterctl.node.child import Child

SLEEPER = "import os, time\ndef load_batch():\n os.write(1, b'!')\n time.sleep(600)\nload_batch()"
PR_CAPBSET_DROP, CAP_SYS_PTRACE = 24, 19
RANKS = {
    "itself": [sys.executable, "-S", "-c", SLEEPER],
    "exec": ["sh", "-c", 'exec "$@"', "sh", sys.executable, "-S", "-c", SLEEPER],
    "child": ["sh", "-c", '"$@"; true', "sh", sys.executable, "-S", "-c", SLEEPER],
}


def look(name, argv):
    env = JobEvidence(Path("/nowhere", name), "job").defaults(0, {}, wrapped=False) | {"PATH": os.defpath}
    ready, writer = os.pipe()
    spec = {"argv": argv, "env": env, "cwd": "/", "bind": (), "traceable": True}
    child = Child(spec, writer, 2, own_group=True)
    os.close(writer)
    os.read(ready, 1)
    time.sleep(0.5)
    found = collect.inspect(False, name)
    os.killpg(child.pid, signal.SIGKILL)
    return {"frames": found.processes[0].frames, "missing": found.missing}


def main():
    Path("/proc/sys/kernel/yama/ptrace_scope").write_text("1")
    with Path("/mnt/stacks.json").open("w") as out:
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0)  # py-spy runs as any user's would
        collect._SPY_TIMEOUT_S = 200  # the guest's CPU is emulated
        json.dump({name: look(name, argv) for name, argv in RANKS.items()}, out)


if __name__ == "__main__":
    main()
