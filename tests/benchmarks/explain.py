"""`explain`: how often it is right in simulated jobs, its memory, its time, and what watching costs.

Arguments choose among the parts: accuracy, memory, live, watching.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clusterctl.explain import collect
from clusterctl.explain.tails import Tails
from clusterctl.fleet.agent.evidence import SIZE_VARIABLES, JobEvidence
from clusterctl.model.launch import Output
from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, timed, verdict
from tests.explain.dumps import dump, entry, trial
from tests.support import CLUSTERCTL, ROOT, torch_python, wait_until

JOB = ROOT / "tests/explain/job.py"
TRIALS, RANKS, ENTRIES = 200, 1024, 2000
LOOK_EVERY_S, LINES_PER_S = 30, 100  # under `stall: 10m`; a rank's lines in a talkative job


def accuracy():
    trials = [trial(seed) for seed in range(TRIALS)]
    wrong = sum(found != guilty for guilty, found, _ in trials)
    first = sum(guilty == {first} for guilty, _, first in trials)
    sizes = [sum(len(guilty) == count for guilty, _, _ in trials) for count in (1, 2, 3)]
    print(f"{TRIALS} simulated jobs of {RANKS} ranks; with 1, 2 and 3 guilty ranks: {sizes}")
    print(f"  explain names exactly them: {TRIALS - wrong}; share wrong{verdict(wrong / TRIALS, 0.01)}")
    print(f"  the first rank to time out is the only guilty one: {first}")


def memory():
    done = [entry(0, number, state="completed", frames=True) for number in range(1, ENTRIES)]
    waiting, late = (dump({0: range(RANKS)}, done + more) for more in ([entry(0, ENTRIES, frames=True)], []))
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(RANKS):
            Path(folder, f"trace_{rank}").write_bytes(late if rank == 700 else waiting)
        process = subprocess.Popen([*CLUSTERCTL, "explain", folder, "--json"], stdout=subprocess.PIPE)
        assert [each["rank"] for each in json.load(process.stdout)["culprits"]] == [700]
        usage = os.wait4(process.pid, 0)[2]
    peak = usage.ru_maxrss * 1024 / 1e6
    print(f"{RANKS} dumps of {ENTRIES} calls with stacks, {len(waiting) * RANKS / 1e6:.0f} MB in all")
    print(f"  {usage.ru_utime + usage.ru_stime:.1f} s of CPU; peak memory {peak:.0f} MB{verdict(peak, 1000)}")


def live():
    with Bed(4) as bed, tempfile.TemporaryDirectory(dir=bed.folder) as name:
        folder = Path(name)
        (folder / "pause").write_text("0")
        (folder / "asleep-5").touch()
        run = [torch_python(), str(JOB), "gloo", name]
        step = {"name": "train", "ranks": {"per_host": 2}, "env": {"GLOO_SOCKET_IFNAME": "eth0"}, "run": run}
        (folder / "job.yaml").write_text(
            json.dumps({"version": 1, "name": "job", "hosts": "all", "steps": [step]})
        )
        bed.up()
        run_id = bed.clusterctl_json("apply", folder / "job.yaml", "--detach")["run"]
        wait_until((folder / "struck").exists, 300, "the job")

        def explain():
            return [each["rank"] for each in bed.clusterctl_json("explain", run_id, expect=None)["culprits"]]

        wait_until(lambda: explain() == [5], 60, "the hang")
        runs = {"explain": timed(explain), "exec": timed(lambda: bed.clusterctl("exec", "--", "true"))}
        report("a live verdict on 8 ranks of torch on 4 hosts, without RAS", interleaved(runs), {"exec": 3})


CALLS = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
data = torch.ones(16)
started = time.process_time()
for _ in range(20000):
    dist.all_reduce(data)
print((time.process_time() - started) / 20000 * 1e6, flush=True)
input()
"""


def watching():
    """A wall clock cannot show 1% on a shared machine, so each part's CPU time is measured."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | JobEvidence(Path(folder, "run"), "job").defaults(0, {}, wrapped=True)
        looks = []

        def call_us(size):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            sized = env | dict.fromkeys(SIZE_VARIABLES, size)
            with subprocess.Popen([torch_python(), "-W", "ignore", "-c", CALLS], env=sized, **pipes) as job:
                figure, started = float(job.stdout.readline()), time.process_time()
                collect.counts(True, "run")
                looks.append(time.process_time() - started)
                job.communicate("\n")
            return figure

        samples = interleaved({"on": lambda: call_us("2000"), "off": lambda: call_us("0")}, 3, warm_up=False)
    report("CPU time of a gloo call, with the flight recorder", samples, {}, "us")
    tails, line, started = (
        Tails(),
        Output("n1", 0, "stdout", b"step 100 loss 0.25\n", 1.0),
        time.process_time(),
    )
    for _ in range(100_000):
        tails.add(line)
    line_s = (time.process_time() - started) / 100_000
    share = 100 * (max(looks) / LOOK_EVERY_S + line_s * LINES_PER_S)
    print(f"a look at a silent job: {max(looks) * 1e3:.1f} ms; a line of output: {line_s * 1e6:.2f} us")
    print(f"  together {share:.3f}% of one CPU{verdict(share, 1)}")


if __name__ == "__main__":
    for part in (accuracy, memory, live, watching):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
