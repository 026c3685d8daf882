import sys
from pathlib import Path

import pytest

from tests.support import ROOT

HERE = Path(__file__).parent
# A stand-in for ib_write_bw --output=bandwidth, whose figure is low from the host and NIC in WIRE_FAULT.
PERFTEST = """#!/bin/sh
case "$*" in *"-d ${WIRE_FAULT#$(hostname):} "*) echo 100.0 ;; *) echo 400.0 ;; esac
"""


@pytest.fixture
def standin(tmp_path):
    """Writes a playbook whose one step, with these further lines, runs the stand-in for nccl-tests."""
    program = tmp_path / "all_reduce_perf"
    program.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" "{HERE}/standin.py" "$@"\n')
    program.chmod(0o755)

    (tmp_path / "ib_write_bw").write_text(PERFTEST)
    (tmp_path / "ib_write_bw").chmod(0o755)

    def playbook(*lines, per_host="auto"):
        # A script does not show which MPI it uses.
        ranks = f"ranks: {{per_host: {per_host}, mpirun: '{Path(sys.executable).parent}/mpiexec'}}"
        bench = f"bench: {{tool: nccl-tests, path: '{tmp_path}', sizes: {{from: 1M, to: 8M}}}}"
        step = "\n    ".join(["name: measure", ranks, bench, *lines])
        path = tmp_path / "play.yaml"
        env = f"env: {{PATH: {{prepend: '{tmp_path}'}}, WIRE_FAULT: none}}"
        path.write_text(f"version: 1\n{env}\ntopology: {HERE}/two_rails.xml\nsteps:\n  - {step}\n")
        return path

    return playbook
