"""A job that prints 100,000 lines, behind a terminal that has stopped reading and behind /dev/null."""

import os
import pty
import subprocess

from clusterctl.store import Store
from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report
from tests.fleet.on_bed import playbook
from tests.support import CLUSTERCTL, wait_until

LINES = 100_000
PRINTER = f"for n in range({LINES}): print(f'step {{n:8}} loss 0.123456 ' + 'x' * 80, flush=True)"


def main():
    with Bed(1) as bed, Store(bed.home) as store:
        path = playbook(bed.up(), {"run": ["python3", "-c", PRINTER]}, hosts="n1")

        def job_s(screen, then=lambda: None):
            """The step's own duration, read while the terminal is still stopped."""
            before = len(store.runs(status="ok"))
            process = bed.popen("n1", [*CLUSTERCTL, "apply", path], stdout=screen, env={"TERM": "xterm"})
            wait_until(lambda: len(store.runs(status="ok")) > before, what="the job to end")
            then()
            assert process.wait(60) == 0
            run = store.get("last")
            assert sum(1 for _ in store.read_log(run.id, 0)) == LINES
            return run.steps[0].duration_s

        def stopped():
            ours, theirs = pty.openpty()

            def wake():
                os.close(theirs)
                subprocess.run(["cat"], stdin=ours, capture_output=True)
                os.close(ours)

            return job_s(theirs, wake)

        contenders = {"a stopped terminal": stopped, "/dev/null": lambda: job_s(subprocess.DEVNULL)}
        report(f"a job that prints {LINES:,} lines", interleaved(contenders, rounds=9), {"/dev/null": 1.1})


if __name__ == "__main__":
    main()
