"""exec, cp and the file verbs, on the test bed."""

import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.deploy.kit import content, tree
from tests.support import CLUSTERCTL, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def place(cluster):
    """A path that is each host's own."""
    return cluster.private / f"it's {uuid.uuid4().hex[:8]}"


def apply(bed, folder, *steps, expect=0):
    (folder / "p.yaml").write_text(json.dumps({"hosts": "n[1-3]", "steps": steps}, default=str))
    return bed.clusterctl_json("apply", folder / "p.yaml", expect=expect)


def sent_bytes(bed, host):
    return int(bed.run(host, ["cat", "/sys/class/net/eth0/statistics/tx_bytes"]).stdout)


def test_exec_folds_output_and_names_each_failure(cluster):
    script = "echo same; case $(hostname) in n2) echo odd; echo why >&2; exit 4;; n5) kill -9 $$;; esac"
    done = cluster.clusterctl("exec", "--", script, expect=1)
    assert done.stdout.splitlines() == ["n[1,3-5] | same", "n2 | same", "n2 | odd"]
    assert done.stderr.splitlines() == [
        "n2 | why",
        "n2: exit code 4",
        "n5: signal 9 (Killed)",
        "Passed: n[1,3-4].",
    ]


def test_exec_keeps_arguments_as_they_are_and_all_of_a_flood(cluster):
    words = ["{{ x }}", "$HOME; *", "--json", "--hosts", ""]
    done = cluster.clusterctl("exec", "--json", "--hosts", "rack=b", "--", "printf", "%s\\n", *words)
    row = {"exit_code": 0, "error": None, "stdout": "\n".join(words) + "\n", "stderr": ""}
    assert json.loads(done.stdout)["hosts"] == [{"host": "n4", **row}, {"host": "n5", **row}]
    lines = cluster.clusterctl("exec", "--hosts", "n[1-2]", "seq", "50000").stdout.splitlines()
    assert lines == [f"n[1-2] | {number}" for number in range(1, 50001)]


def test_exec_stops_at_its_timeout_and_at_ctrl_c(cluster):
    script = "echo begun; [ $(hostname) = n1 ] || sleep 600"
    done = cluster.clusterctl("exec", "--hosts=n[1-2]", "--timeout=2s", script, expect=1)
    assert (done.stdout, done.stderr) == ("n[1-2] | begun\n", "n2: timed out after 2 s\nPassed: n1.\n")
    argv = [*CLUSTERCTL, "exec", "--hosts=n[2-3]", "--stream", script]
    running = cluster.popen("n1", argv, stdout=subprocess.PIPE, text=True)
    assert {running.stdout.readline() for _ in range(2)} == {"n2 | begun\n", "n3 | begun\n"}
    running.send_signal(signal.SIGINT)
    assert running.wait(60) == 130
    assert not [each for each in cluster.processes("n2") if each.name == "sleep"]


def test_cp_converges_and_one_bad_host_does_not_stop_the_others(cluster, place, tmp_path):
    files = {"bin/tool": b"#!/bin/sh\n", "empty": b"", "python": Path("/usr/bin/python3"), "a\nb": b"1"}
    (tree(tmp_path / "app", files) / "bin/tool").chmod(0o750)
    tree(cluster.path("n3", place), {"app/empty/theirs": ""})
    done = cluster.clusterctl("cp", tmp_path / "app", f"{place}/", expect=1)
    assert done.stdout == f"n[1-2,4-5]: copied 4 of 4 files to {place}/app\n"
    assert f"n3: {place}/app/empty is a folder" in done.stderr
    assert content(cluster.path("n3", place / "app")) == {"empty/theirs": b""}
    copy = cluster.path("n5", place / "app")
    assert content(copy) == files and (copy / "bin/tool").stat().st_mode & 0o777 == 0o750

    tree(copy, {"a\nb": "2", "extra": ""})
    untouched = (copy / "bin/tool").stat()
    rows = cluster.clusterctl_json("cp", "--hosts=n[4-5]", tmp_path / "app", place / "app")["hosts"]
    assert [(row["changed"], row["size_bytes"]) for row in rows] == [(0, 0), (1, 1)]
    assert content(copy) == files | {"extra": b""}
    assert (copy / "bin/tool").stat().st_ctime_ns == untouched.st_ctime_ns


def test_a_large_file_leaves_the_controller_once_and_comes_back(cluster, place, tmp_path):
    data = os.urandom(40 << 20)
    before = sent_bytes(cluster, "n1")
    cluster.clusterctl("cp", tree(tmp_path, {"blob": data}) / "blob", place / "blob")
    assert len(data) < sent_bytes(cluster, "n1") - before < 1.5 * len(data)
    assert all(content(cluster.path(host, place)) == {"blob": data} for host in cluster.hosts)
    back = ["cp", "--from-hosts", "--hosts=n[2-3]", place / "blob", tmp_path / "back"]
    refused = cluster.clusterctl(*back, "--max-size=39M", expect=1)
    assert "the limit is 39M" in refused.stderr and not (tmp_path / "back").exists()
    cluster.clusterctl(*back)
    assert content(tmp_path / "back") == {"n2/blob": data, "n3/blob": data}


@pytest.mark.parametrize("harm", ["ctrl-c", "host"])
def test_an_interrupted_cp_leaves_the_old_file_and_a_lost_host_fails_alone(cluster, place, tmp_path, harm):
    data = os.urandom(96 << 20)
    for host in cluster.hosts:
        tree(cluster.path(host, place), {"blob": "old"})
    cluster.throttle("n1", "400mbit")
    argv = [*CLUSTERCTL, "cp", tree(tmp_path, {"blob": data}) / "blob", place]
    running = cluster.popen("n1", argv, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(each.stat().st_size for each in cluster.path("n2", place).glob(".*/*/blob")))
    if harm == "ctrl-c":
        running.send_signal(signal.SIGINT)
    else:
        cluster.kill("n4", "ray::Agent")
    stderr = running.communicate(timeout=200)[1]
    if harm == "ctrl-c":
        assert running.returncode == 130
        assert all(content(cluster.path(host, place)) == {"blob": b"old"} for host in cluster.hosts)
    else:
        assert running.returncode == 1 and "Passed: n[1-3,5]." in stderr, stderr
        assert [cluster.path(host, place / "blob").read_bytes() == data for host in ("n4", "n5")] == [
            False,
            True,
        ]


def test_copy_script_and_fetch(cluster, place, tmp_path):
    script = 'cat conf/site.conf >"$1.log"; ln -s /etc/hosts leak.log; echo "speed=3" >>$CLUSTERCTL_OUTPUT'
    tree(tmp_path, {"site.conf": "x=1\n", "disk test.sh": script + "\n[ $(hostname) != n2 ]"})
    copy = {"name": "copy", "copy": {"from": "site.conf", "to": "conf/", "mode": "0640"}}
    run = apply(
        cluster,
        tmp_path,
        copy,
        copy,
        {"name": "mode", "shell": "[ $(stat -c %a conf/site.conf) = 640 ]"},
        {"name": "test", "script": ["disk test.sh", "{{ host.name }}; x"], "keep_going": True},
        {"name": "logs", "fetch": ["*.log", "conf", "absent"]},
        expect=1,
    )
    assert [step["status"] for step in run["steps"]] == ["ok", "unchanged", "ok", "failed", "ok"]
    assert "n2" in run["steps"][3]["error"]
    warnings = "\n".join(run["steps"][4]["warnings"])
    assert "leak.log: it is not a file, or is a link that leaves" in warnings and "absent" in warnings
    (folder,) = cluster.home.glob(f"runs/{run['run']}/files")
    names = [
        name for host in ("n1", "n2", "n3") for name in (f"{host}/{host}; x.log", f"{host}/conf/site.conf")
    ]
    assert content(folder) == dict.fromkeys(names, b"x=1\n")
    assert not list(cluster.home.glob(f"hosts/*/runs/{run['run']}/.script*"))


def test_a_copy_keeps_to_the_steps_timeout(cluster, place, tmp_path):
    tree(tmp_path, {"blob": os.urandom(8 << 20)})
    cluster.throttle("n1", "8mbit")
    step = {"name": "copy", "hosts": "n2", "timeout": "1s", "copy": {"from": "blob", "to": place / "blob"}}
    assert "n2: timed out after 1" in apply(cluster, tmp_path, step, expect=1)["steps"][0]["error"]
    assert not cluster.path("n2", place / "blob").exists()


def test_a_host_that_is_cut_off_while_it_passes_a_chunk_on_fails_alone(cluster, place, tmp_path):
    data = os.urandom(40 << 20)
    cluster.throttle("n3", "8mbit")
    before = sent_bytes(cluster, "n3")
    argv = [*CLUSTERCTL, "cp", tree(tmp_path, {"blob": data}) / "blob", place / "blob"]
    running = cluster.popen("n1", argv, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: sent_bytes(cluster, "n3") > before + (1 << 20), 120)
    cluster.cut("n3")
    stderr = running.communicate(timeout=100)[1]
    assert running.returncode == 1 and "Passed: n[1-2,4-5]." in stderr, stderr
    assert content(cluster.path("n5", place)) == {"blob": data}
