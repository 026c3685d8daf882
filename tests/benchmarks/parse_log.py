"""`clusterctl parse` on debug logs of 20 MB and 200 MB: time must grow in step, and memory not at all.

An argument names another `clusterctl` program, such as the last release, to compare with.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.samples import SIZES, nccl
from tests.benchmarks.measure import interleaved, report, verdict
from tests.support import CLUSTERCTL

MESSAGES = (
    "AllReduce: opCount {n:x} sendbuff 0x7f1d56400000 recvbuff 0x7f1d56400200 count 262144 datatype 7 op 0",
    "Channel 0{rank}/0 : {rank}[{rank}] -> 8[0] [send] via NET/IB/{rank}/GDRDMA",
    "1048576 Bytes -> Algo 1 proto 2 time {n}.25",
)


def write_log(path, megabytes):
    """Debug lines from four ranks, with the table's rows spread among them."""
    block = "".join(
        f"[1,{rank}]<stdout>:gpu-a:70{rank}:71{rank} [{rank}] NCCL INFO {message.format(n=n, rank=rank)}\n"
        for n in range(100)
        for rank in range(4)
        for message in MESSAGES
    )
    lines = nccl()
    with path.open("w") as file:
        for line in lines:
            file.write(f"[1,0]<stdout>:{line}\n" + block * round(megabytes * 1e6 / len(lines) / len(block)))
    return path


def parse(path, peaks, program=CLUSTERCTL):
    """CPU seconds for each 100 MB, start-up included."""
    process = subprocess.Popen([*program, "parse", path, "--json"], stdout=subprocess.PIPE)
    [result] = json.load(process.stdout)["results"]
    usage = os.wait4(process.pid, 0)[2]
    peaks.append(usage.ru_maxrss * 1024 / 1e6)
    assert (result["verdict"], len(result["rows"])) == ("valid", len(SIZES))
    return (usage.ru_utime + usage.ru_stime) / path.stat().st_size * 1e8


def main():
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        logs = {f"{size} MB": write_log(Path(folder, f"{size}.log"), size) for size in (200, 20)}
        runs = {name: lambda path=path: parse(path, peaks) for name, path in logs.items()}
        for program in sys.argv[1:]:
            runs["the other program"] = lambda program=program: parse(logs["200 MB"], [], [program])
        samples = interleaved(runs, rounds=3, warm_up=False)
    report("parsing a debug log, CPU time for each 100 MB", samples, {"20 MB": 1.2, "the other program": 1.2})
    print(f"peak memory: {max(peaks):.0f} MB{verdict(max(peaks), 100)}")


if __name__ == "__main__":
    main()
