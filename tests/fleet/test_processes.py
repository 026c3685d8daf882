import subprocess

from clusterctl.node import processes
from tests.support import wait_until


def test_a_mark_finds_only_its_own_job():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={processes.JOB_VARIABLE: "marks.12"}) as child:
        wait_until(lambda: processes.marked("marks.12") == [child.pid])
        assert processes.marked("marks.1") == processes.marked("") == []
