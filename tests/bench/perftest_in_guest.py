"""What runs inside the QEMU guest: real perftest over software RoCE, directly and through our worker."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

OUT = Path("/mnt")
WORKER = [sys.executable, "-S", "clusterctl/node/perftest_bench.py", "sendrecv", "-n", "20"]
SET_UP = """ip link set lo up; ip address add 10.0.0.1/24 dev eth0; ip link set eth0 up
rdma link add rxe0 type rxe netdev eth0; until rdma link | grep -q ACTIVE; do sleep 0.2; done"""
DIRECT = """{0} -d rxe0 -x 1 -F -n 20 >/dev/null & until ss -ltn | grep -q 18515; do sleep 0.1; done
{0} -d rxe0 -x 1 -F -n 20 127.0.0.1; wait"""


def calibrated(run):
    """What it prints. On a busy host perftest can fail to calibrate the emulated clock: then try again."""
    for _ in range(6):
        with tempfile.NamedTemporaryFile("a+", dir=OUT) as log:
            run(log)
            log.seek(0)
            if "Correlation coefficient" not in (text := log.read()):
                break
    return text


def pair(name, *flags, nic="rxe0"):
    def run(log):
        env = os.environ | {"WORLD_SIZE": "2", "CLUSTERCTL_NIC": nic}
        argv = [*WORKER, *flags, "--", "-x", "1"]
        ranks = [subprocess.Popen(argv, env=env | {"RANK": rank}, stdout=log, stderr=log) for rank in "01"]
        for each in ranks:
            each.wait()

    (OUT / name).write_text(calibrated(run))


def direct(program):
    return calibrated(lambda log: subprocess.run(DIRECT.format(program), shell=True, stdout=log, stderr=log))


if __name__ == "__main__":
    subprocess.run(SET_UP, shell=True, check=True)
    pair("bandwidth", "-b", "4096", "-e", "8192", "--device", "cuda")
    pair("latency", "-b", "8", "-e", "8", "--program", "ib_write_lat")
    pair("wrong-nic", "-b", "8", "-e", "8", nic="mlx5_7")
    programs = "ib_write_bw -s 4096", "ib_read_bw -s 4096 --report_gbits", "ib_write_lat"
    (OUT / "direct").write_text("".join(map(direct, programs)))
