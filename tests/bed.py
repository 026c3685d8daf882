"""A test bed of hosts made of namespaces, with a real Ray node in each. It needs root.

    def test_it(cluster):                        # n1..n5, head n1; n1-n3 have rack=a, n4-n5 rack=b
        cluster.clusterctl_json("apply", playbook, "--hosts", "n[1-3]")
    with Bed(2) as bed: ...                      # hosts alone; bed.up() starts a cluster on them

Each host has its own network, hostname, pids, /dev/shm, runtime folder, TMPDIR and `bed.private`.
All share `bed.home` (CLUSTERCTL_HOME), as on NFS, and see the rest of this machine's files, pytest's
tmp_path included. No route leads out. No namespace has a name: each lives only as long as a pipe from
this process, so nothing outlasts a killed pytest, and beds never meet.

popen, run, processes, kill, path, cut, mend, throttle, strays and start_sshd are in tests/namespaces.py.
"""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from tests.namespaces import Hosts
from tests.support import CLUSTERCTL


class Bed(Hosts):
    address = "10.77.0.1:6379"

    def clusterctl(self, *args, host="n1", **options):
        done = self.run(host, [*CLUSTERCTL, *args], **options)
        assert 'clusterctl/cli/main.py", line' not in done.stderr, done.stderr
        return done

    def clusterctl_json(self, *args, **options):
        return json.loads(self.clusterctl(*args, "--json", **options).stdout)

    def up(self, hosts=None, flags=()):
        """Start the head on n1 and join the other hosts, or those given. Members are left as they are."""
        self.clusterctl("up", "--ip", self.ips["n1"], "--label", "rack=a", *flags)
        self._join([host for host in hosts or self.hosts if host != "n1"])
        return self

    def _join(self, hosts):
        def command(host):
            rack = "a" if self.hosts.index(host) < 3 else "b"
            return [*CLUSTERCTL, "join", self.address, "--ip", self.ips[host], "--label", f"rack={rack}"]

        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
        }
        for process in [self.popen(host, command(host), **pipes) for host in hosts]:
            output = process.communicate(timeout=240)[0]
            assert process.returncode == 0, output

    def reset(self):
        """Mend and unthrottle every link, end what `popen` started, and wake stopped processes."""
        self._end(self._started)
        for host in list(self._cut):
            self.mend(host)
        self.unthrottle()
        for process in (each for host in self.hosts for each in self.processes(host)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGCONT)

    def revive(self):
        """Bring back whichever nodes have stopped, or may have been given up for dead."""
        gone = [
            host for host in self.hosts if not any(each.name == "raylet" for each in self.processes(host))
        ]
        if not any(each.name == "gcs_server" for each in self.processes("n1")):
            gone = self.hosts
        elif self._in_doubt and "n1" not in gone:
            nodes = self.clusterctl_json("nodes")["nodes"]
            gone = sorted({*gone, *(node["name"] for node in nodes if node["state"] != "alive")})
        self._in_doubt = False
        for host in gone:
            self.clusterctl("down", host=host)
        if "n1" in gone:
            self.up()
        else:
            self._join(gone)

    def wipe(self):
        """Forget stored runs, each host's run folders and artifacts, and all that is in `private`."""
        doomed = [path for path in self.home.glob("*") if path.name not in ("hosts", "tokens")]
        doomed += [
            path
            for path in self.home.glob("hosts/*/*")
            if not path.name.startswith(("cluster.json", "head-"))
        ]
        doomed += self.folder.glob("hosts/*/private/*")
        subprocess.run(["rm", "-rf", "--", *doomed], check=True)


@pytest.fixture(scope="session")
def cluster():
    """Five hosts with a running cluster. Links and nodes are restored between tests; files stay."""
    with Bed(5) as bed:
        yield bed.up()


@pytest.fixture(autouse=True)
def _restored_cluster(request):
    if "cluster" not in request.fixturenames:
        yield
        return
    bed = request.getfixturevalue("cluster")
    if isinstance(bed, Bed):
        bed.revive()
    yield
    if isinstance(bed, Bed):
        bed.reset()
