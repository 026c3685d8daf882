"""A run on a host that is in no cluster: what it contacts, what it leaves, and what ranks inherit."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bed import Bed
from tests.fleet.on_bed import ADDED
from tests.support import CLUSTERCTL, ROOT, need, need_program, wait_until

pytestmark = pytest.mark.slow

MAIN_JOB = ROOT / "playbooks/allreduce.yaml"


@pytest.fixture(scope="module")
def hosts():
    with Bed(2) as bed:
        yield bed


@pytest.fixture
def bed(hosts):
    yield hosts
    hosts.reset()


def playbook(tmp_path, script):
    path = tmp_path / "playbook.yaml"
    path.write_text(json.dumps({"version": 1, "name": "t", "steps": [{"name": "s", "shell": script}]}))
    return path


def start_waiting(bed, tmp_path, before="", **options):
    """An apply whose one rank is running, with a daemon of its own."""
    script = f"{before}\nsetsid sleep 600 & touch {tmp_path}/running; sleep 600 & wait"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    controller = bed.popen(
        "n1", [*CLUSTERCTL, "apply", playbook(tmp_path, script), "--json"], **pipes | options
    )
    wait_until((tmp_path / "running").exists, what="the rank")
    return controller


def leftovers(bed):
    folders = [bed.path("n1", path) for path in (bed.runtime_dir, bed.environ()["TMPDIR"], "/dev/shm")]
    files = [path for folder in folders for path in folder.iterdir() if not path.name.startswith("lock")]
    return bed.processes("n1"), files


def contacted(bed, tmp_path, argv):
    """Every address in a connect, sendto or sendmsg of the command and its descendants, with the port."""
    need_program("strace")
    trace = tmp_path / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    bed.run("n1", ["strace", "-f", "--seccomp-bpf", "-s0", "-e", calls, "-o", trace, *argv])
    found = re.findall(r'_port=htons\((\d+)\)[^"]*"([^"]+)"', trace.read_text())
    return {(address.removeprefix("::ffff:"), int(port)) for port, address in found}


def test_the_main_job_contacts_only_loopback_and_leaves_nothing(bed, tmp_path):
    peers = contacted(bed, tmp_path, [*CLUSTERCTL, "apply", MAIN_JOB])
    assert "127.0.0.1" in {address for address, _ in peers} <= {"127.0.0.1", "::1"}
    assert 53 not in {port for _, port in peers}, "the bed's name server is on loopback"
    assert leftovers(bed) == ([], [])
    assert not Path(bed.environ()["HOME"], ".ray").exists()


def test_the_trace_would_show_another_host(bed, tmp_path):
    dial = f"import socket; socket.socket().connect_ex(('{bed.ips['n2']}', 9))"
    assert contacted(bed, tmp_path, [sys.executable, "-c", dial]) == {(bed.ips["n2"], 9)}


def test_the_main_job_runs_with_no_route_at_all(bed):
    script = 'ip link set lo up && test -z "$(ip route)" && exec "$@"'
    done = bed.run(
        "n1", ["unshare", "--net", "sh", "-c", script, "sh", *CLUSTERCTL, "apply", MAIN_JOB, "--json"]
    )
    assert json.loads(done.stdout)["status"] == "ok"


def test_under_uv_run(bed, tmp_path):
    uv = Path(sys.executable).with_name("uv")
    need(uv.exists(), "needs uv")
    argv = [uv, "run", "--offline", "--no-project", "--python", sys.executable, "python", "-m", "clusterctl"]
    done = bed.run("n1", [*argv, "apply", playbook(tmp_path, "echo hello")], cwd=tmp_path, timeout=90)
    assert "hello" in done.stdout


def test_a_rank_has_the_users_environment_and_ray_is_silent(bed, tmp_path):
    (tmp_path / "asyncio.py").write_text("raise SystemExit('the current folder is on the path')")
    env = {
        "RAY_ADDRESS": f"{bed.ips['n2']}:6379",
        "RAY_AUTH_MODE": "disabled",
        "RAY_worker_niceness": "19",
        "CLUSTERCTL_TOKEN": "of-some-other-cluster",
        "OMP_NUM_THREADS": None,
        "LANG": "C",
        "LC_ALL": None,
        "LC_CTYPE": None,
        "PYTHONSAFEPATH": "1",
        "ODD": "two\nlines \u00e9",
    }
    script = f"env -0 >{tmp_path}/env; nice >{tmp_path}/nice"
    done = bed.clusterctl("apply", playbook(tmp_path, script), env=env, cwd=tmp_path)
    assert done.stderr == ""
    assert "ray" not in done.stdout.lower().split()
    got = dict(entry.split("=", 1) for entry in (tmp_path / "env").read_text().split("\0") if entry)
    had = {name: value for name, value in (bed.environ() | env).items() if value is not None}
    had = {name: value for name, value in had.items() if not name.startswith(("RAY_", "CLUSTERCTL_"))}
    changed = {name for name in got.keys() | had.keys() if got.get(name) != had.get(name)}
    assert [name for name in changed if not ADDED.fullmatch(name)] == []
    assert int((tmp_path / "nice").read_text()) == os.nice(0)


def test_two_at_once_on_loopback_behind_a_token_and_a_killed_one_leaves_nothing(bed, tmp_path):
    first = start_waiting(bed, tmp_path)
    listeners = [line.split() for line in bed.run("n1", ["ss", "-Hltnp"]).stdout.splitlines()]
    assert {fields[3].rpartition(":")[0] for fields in listeners} <= {"127.0.0.1", "[::ffff:127.0.0.1]"}
    (port,) = (fields[3].rpartition(":")[2] for fields in listeners if "gcs_server" in fields[-1])
    assert "needs a token" in bed.clusterctl("nodes", "--address", f"127.0.0.1:{port}", expect=3).stderr

    assert bed.clusterctl_json("apply", playbook(tmp_path, "true"))["status"] == "ok"
    assert first.poll() is None

    first.kill()
    first.wait()
    wait_until(lambda: leftovers(bed) == ([], []), 30, "the processes and the folder to go")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_stops_the_ranks_first(bed, tmp_path, number):
    trap = f"trap 'sleep 0.5; pgrep -x raylet >{tmp_path}/raylet; exit' TERM INT"
    controller = start_waiting(bed, tmp_path, trap, start_new_session=True)
    os.killpg(controller.pid, number)
    stdout, stderr = controller.communicate(timeout=60)
    assert controller.returncode == 130, stderr
    assert (tmp_path / "raylet").read_text(), "Ray was gone before the rank"
    assert bed.clusterctl_json("runs", "show", json.loads(stdout)["run"])["status"] == "interrupted"
    assert leftovers(bed) == ([], [])


def test_one_process_can_connect_twice_and_keeps_its_handlers(bed):
    script = """
import os, signal
from clusterctl.fleet.cluster import connect
signal.signal(signal.SIGTERM, lambda *_: print("mine"))
before = dict(os.environ)
for _ in range(2):
    with connect(None) as cluster:
        os.kill(os.getpid(), signal.SIGTERM)
        print(cluster.embedded, *cluster.members)
print({name for name, _ in os.environ.items() ^ before.items()})
"""
    done = bed.run("n1", [sys.executable, "-c", script])
    assert (done.stdout.splitlines(), done.stderr) == (["mine", "True n1"] * 2 + ["set()"], "")


def test_a_runtime_folder_too_long_for_a_socket_is_named(bed, tmp_path):
    folder = tmp_path / ("x" * 100)
    done = bed.clusterctl("doctor", env={"CLUSTERCTL_RUNTIME_DIR": folder}, expect=1)
    assert "CLUSTERCTL_RUNTIME_DIR" in done.stderr
    assert not list(folder.iterdir())
