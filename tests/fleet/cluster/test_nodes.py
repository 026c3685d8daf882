"""Drains and labels, and what the cluster remembers when its head restarts."""

import signal

import pytest

from clusterctl.fleet.cluster import members
from tests.bed import Bed
from tests.fleet.cluster.test_input import node
from tests.fleet.on_bed import playbook
from tests.support import signal_each, wait_until


class MemoryHead:
    def __init__(self, count):
        self.values = {}
        self.nodes = lambda: [node(f"n{number}", str(number)) for number in range(1, count + 1)]

    def put(self, key, value, replace=True):
        new = key not in self.values
        self.values[key] = value if new or replace else self.values[key]
        return new

    def get(self, key):
        return self.values.get(key)

    def delete(self, key):
        self.values.pop(key, None)

    def items(self, prefix, space=None):
        return {key: value for key, value in self.values.items() if key.startswith(prefix) and not space}


def reasons(head):
    return {name: each.drained for name, each in members.read(head).items() if each.drained}


@pytest.mark.parametrize(("count", "limit"), [(1, 0), (2, 1), (7, 1), (8, 2), (100, 25)])
def test_automatic_drains_stop_at_a_quarter_of_the_hosts(count, limit):
    head = MemoryHead(count)
    names = list(members.read(head))
    done = members.drain_automatically(head, dict.fromkeys(names, "ECC"), "health")
    assert (list(done.drained), list(done.refused), list(reasons(head))) == (
        names[:limit],
        names[limit:],
        names[:limit],
    )
    assert members.drain_automatically(head, {names[-1]: "slow"}, "diagnose").drained == ()
    assert f"limited to {limit}" in done.lines[-1]


def test_nothing_automatic_touches_a_persons_drain():
    head = MemoryHead(8)
    members.drain(head, "n1", "new fan")
    done = members.drain_automatically(head, dict.fromkeys(["n1", "n2", "n3"], "ECC"), "health")
    assert (done.already, done.drained) == (("n1",), ("n2", "n3"))
    members.drain(head, "n3", "mine\nnow")
    assert members.resume_automatically(head, ["n1", "n2", "n3"], "diagnose") == []
    assert members.resume_automatically(head, ["n1", "n2", "n3"], "health") == ["n2"]
    assert reasons(head) == {"n1": "new fan", "n3": "mine now"}


@pytest.mark.slow
def test_members_drains_and_labels_outlast_the_head_and_the_host():
    with Bed(4) as bed:
        path = playbook(bed.up(), {"run": ["true"]}, hosts="all")

        def ran_on(*flags):
            return [rank["host"] for rank in bed.clusterctl_json("apply", path, *flags)["steps"][0]["ranks"]]

        def listed():
            return {each["name"]: each for each in bed.clusterctl_json("nodes")["nodes"]}

        assert "Drained: n3" in bed.clusterctl("nodes", "drain", "N3", "--reason", "a fan", host="n2").stdout
        assert "no host 'n9'" in bed.clusterctl("nodes", "drain", "n[2,9]", "--reason", "x", expect=2).stderr
        bed.clusterctl("nodes", "label", "n[2-3]", "site.example/role=spare", "rack=")
        assert ran_on() == ["n1", "n2", "n4"]

        # The head crashes, and n4 dies while it is away.
        signal_each([each.pid for each in bed.processes("n1") + bed.processes("n4")], signal.SIGKILL)
        wait_until(lambda: not bed.processes("n1") + bed.processes("n4"))
        assert "remembers n[2-4]" in bed.clusterctl("up").stdout
        assert "n4: its Ray node" in bed.clusterctl("apply", path, expect=3).stderr
        assert ran_on("--skip-unreachable") == ["n1", "n2"]
        bed.clusterctl("nodes", "--forget", "n4")

        for host, command in (("n1", ["up"]), ("n3", ["join", bed.address])):
            bed.clusterctl("down", host=host)
            bed.clusterctl(*command, host=host)
        n3 = listed()["n3"]
        assert (n3["drained"], n3["drained_by"], n3["labels"]) == (
            "a fan",
            "root@n2",
            {"site.example/role": "spare"},
        )
        assert ran_on("--hosts", "site.example/role=spare") == ["n2"]
        assert ran_on("--hosts", "n3") == ["n3"]
        assert bed.clusterctl("nodes", "resume", "all").stdout.startswith("Resumed: n3\n")
        assert ran_on() == ["n1", "n2", "n3"]

        bed.cut("n2")
        bed.clusterctl("nodes", "--forget", "n2")
        bed.mend("n2")
        assert bed.clusterctl_json("join", bed.address, host="n2")["status"] == "started"
        assert listed()["n2"]["state"] == "alive"

        bed.clusterctl("down")
        for file in bed.home.glob("hosts/n1/head-*/**/CURRENT"):
            file.write_text("damaged")
        assert "--fresh" in bed.clusterctl("up", expect=3).stderr
        bed.clusterctl("up", "--fresh")
        assert list(listed()) == ["n1"]
