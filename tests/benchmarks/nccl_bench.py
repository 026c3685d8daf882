"""The built-in nccl tool beside its peers, with one rank, where a call is a copy within the GPU.

The peers are nccl-tests, if all_reduce_perf is on PATH, and a C loop that times its calls in the same way.
Without a GPU, only our own cost for a call is measured, on a stand-in library that returns at once.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from clusterctl.node.gpu_libraries import Nccl
from clusterctl.node.gpu_runtimes import Cuda, LibraryError
from tests.benchmarks.measure import interleaved, report, spread, timed, verdict
from tests.support import CLUSTERCTL, ROOT

WORKER = [sys.executable, ROOT / "clusterctl/node/nccl_bench.py", "all_reduce"]


def times_us(argv, env=None):
    """By size. The exit status is not asked for: a stand-in that returns at once leaves wrong data."""
    done = subprocess.run(list(map(str, argv)), env=os.environ | (env or {}), capture_output=True, text=True)
    rows = [line.split() for line in done.stdout.splitlines() if line.strip()[:1].isdecimal()]
    assert rows, done.stderr
    return {int(row[0]): float(row[5]) for row in rows}


def peak_mb(argv):
    process = subprocess.Popen(list(map(str, argv)), stdout=subprocess.DEVNULL)
    return os.wait4(process.pid, 0)[2].ru_maxrss / 1e3


def build_loop(folder, includes, *libraries):
    paths = [f"-Wl,-rpath,{Path(each).parent}" for each in libraries]
    source = Path(__file__).with_name("nccl_loop.c")
    subprocess.run(["gcc", "-O2", source, *includes, *libraries, *paths, "-o", f"{folder}/loop"], check=True)
    return f"{folder}/loop"


def on_a_gpu(folder, nccl, cuda):
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    loop = build_loop(folder, [f"-I{toolkit}/include", f"-I{Path(nccl).parents[1]}/include"], nccl, cuda)
    sweep = ["-b", 8, "-e", 1 << 30, "-f", 2, "-n", 20]
    commands = {"clusterctl": [*WORKER, *sweep], "C loop": [loop, *sweep[1::2]]}
    if program := shutil.which("all_reduce_perf"):
        commands["nccl-tests"] = [program, *sweep]
    else:
        print("nccl-tests has NOT run: all_reduce_perf is not on PATH")
    runs = interleaved({name: lambda argv=argv: times_us(argv) for name, argv in commands.items()}, 9)
    for size in runs["clusterctl"][0]:
        samples = {name: [run[size] for run in each] for name, each in runs.items()}
        report(f"{size} bytes, a call", samples, dict.fromkeys(runs, 1.02 if size >= 1 << 20 else 1.2), "us")
    more_mb = peak_mb(commands["clusterctl"]) - peak_mb(commands["C loop"])
    print(f"host memory beyond the C loop's: {more_mb:.0f} MB{verdict(more_mb, 300)}")
    job = [*CLUSTERCTL, "apply", ROOT / "playbooks/allreduce.yaml"]
    env = os.environ | {"CLUSTERCTL_HOME": folder}
    run = timed(lambda: subprocess.run(job, env=env, check=True, capture_output=True))
    seconds = interleaved({"job": run}, 3)["job"]
    print(f"the main job: {spread(seconds)}{verdict(statistics.median(seconds), 5)}")


def on_the_stand_in(folder):
    from tests.bench.vendor.build import include_flags, libraries

    print("There is no GPU here, so the comparison with nccl-tests has NOT run.")
    found, env = libraries("cuda"), {"STANDIN_FAULT": "idle"}
    includes = [*include_flags("cuda", "newest"), *include_flags("nccl", "newest")]
    loop = build_loop(folder, includes, found / "libnccl.so.2", found / "libcuda.so.1")
    ours = [*WORKER, "--library", found, "-b", 8, "-e", 8, "-n", 10**6]
    contenders = {"clusterctl": ours, "C loop": [loop, 8, 8, 2, 10**6]}
    samples = interleaved(
        {name: lambda argv=argv: times_us(argv, env)[8] for name, argv in contenders.items()}
    )
    report("a call to a stand-in that returns at once", samples, {}, "us")


def main():
    with tempfile.TemporaryDirectory() as folder:
        try:
            paths = Nccl.find().path, Cuda.find().path
        except LibraryError:
            return on_the_stand_in(folder)
        return on_a_gpu(folder, *paths)


if __name__ == "__main__":
    main()
