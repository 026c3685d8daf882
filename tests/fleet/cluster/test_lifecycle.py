"""up, join, down and nodes, on hosts that share a home."""

import contextlib
import json
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bed import Bed
from tests.fleet.on_bed import ADDED
from tests.namespaces import OUTSIDER
from tests.support import CLUSTERCTL, ROOT, signal_each, wait_until

pytestmark = pytest.mark.slow

QUIET = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


@pytest.fixture
def bed():
    with Bed(3) as hosts:
        yield hosts


def playbook(tmp_path, script="hostname"):
    path = tmp_path / "playbook.yaml"
    path.write_text(json.dumps({"version": 1, "name": "t", "steps": [{"name": "s", "shell": script}]}))
    return path


def ran_on(bed, path, **options):
    return [rank["host"] for rank in bed.clusterctl_json("apply", path, **options)["steps"][0]["ranks"]]


def states(bed, **options):
    return {node["name"]: node["state"] for node in bed.clusterctl_json("nodes", **options)["nodes"]}


def token_file(bed):
    return bed.home / "tokens" / bed.address.replace(":", "_")


def test_from_up_to_down(bed, tmp_path):
    ports = ["--ports", "20000-20015"]
    started = bed.clusterctl_json("up", "--controller-only", "--port", 7000, *ports)
    assert (started["address"], started["status"]) == ("10.77.0.1:7000", "started")
    bed.clusterctl("join", "n1:7000", "--label", "rack=b", *ports, host="n2", env={"FROM_JOIN": "n2's own"})
    assert bed.clusterctl_json("nodes", host="n2")["nodes"] == [
        {
            "name": "n1",
            "ip": "10.77.0.1",
            "labels": {},
            "head": True,
            "controller_only": True,
            "drained": None,
            "state": "alive",
        },
        {
            "name": "n2",
            "ip": "10.77.0.2",
            "labels": {"rack": "b"},
            "head": False,
            "controller_only": False,
            "drained": None,
            "state": "alive",
        },
    ]
    assert ran_on(bed, playbook(tmp_path, f"env -0 >{tmp_path}/env")) == ["n2"]
    names = {entry.partition("=")[0] for entry in (tmp_path / "env").read_text().split("\0") if entry}
    assert {name for name in names - set(bed.environ()) if not ADDED.fullmatch(name)} == {"FROM_JOIN"}
    for host, also in (("n1", {7000}), ("n2", set())):
        listeners = [line.split()[3] for line in bed.run(host, ["ss", "-Hltn"]).stdout.splitlines()]
        assert (
            {20000} <= {int(each.rpartition(":")[2]) for each in listeners} <= {*range(20000, 20016), *also}
        )

    before = bed.processes("n1")
    assert bed.clusterctl_json("up")["status"] == "unchanged"
    assert bed.clusterctl_json("join", "n1:7000", host="n2")["status"] == "unchanged"
    for change in (["--port", 7001], ["--label", "a=b"], ["--new-token"], ["--foreground"]):
        assert "clusterctl down" in bed.clusterctl("up", *change, expect=1).stderr
    assert "has joined" in bed.clusterctl("up", host="n2", expect=1).stderr
    assert bed.processes("n1") == before

    script = f"setsid sleep 600 & touch {tmp_path}/running; sleep 600"
    controller = bed.popen("n1", [*CLUSTERCTL, "apply", playbook(tmp_path, script)], **QUIET)
    wait_until((tmp_path / "running").exists)
    bed.clusterctl("down", host="n2")
    assert bed.processes("n2") == []
    assert controller.wait(60) in (1, 3)
    assert states(bed) == {"n1": "alive", "n2": "left"}
    assert [bed.clusterctl_json("down")["status"] for _ in range(2)] == ["stopped", "unchanged"]
    assert bed.processes("n1") == bed.processes("n2") == []
    assert not list(bed.folder.glob("hosts/*/run/node-*/"))
    assert "no cluster" in bed.clusterctl("nodes", expect=3).stderr


def test_the_token_stays_secret(bed, tmp_path):
    said = bed.clusterctl("up")
    token = token_file(bed).read_text().strip()
    assert len(token) == 64
    assert stat.S_IMODE(token_file(bed).stat().st_mode) == 0o600

    elsewhere = {"CLUSTERCTL_HOME": bed.private / "home"}
    assert "--token-file" in bed.clusterctl("join", bed.address, host="n2", env=elsewhere, expect=3).stderr
    join = ["join", bed.address, "--token-file", "-"]
    assert "refused" in bed.clusterctl(*join, host="n2", env=elsewhere, input="wrong", expect=3).stderr
    assert not list(bed.path("n2", bed.private).rglob("tokens/*")) + bed.processes("n2")
    bed.clusterctl("join", bed.address, host="n2", env=elsewhere | {"CLUSTERCTL_TOKEN": token})
    ran = bed.clusterctl(
        "apply", playbook(tmp_path, f"env >{tmp_path}/env-$HOSTNAME"), host="n2", env=elsewhere
    )

    seen = [said.stdout, said.stderr, ran.stdout, ran.stderr, (tmp_path / "env-n2").read_text()]
    for process in bed.processes("n1") + bed.processes("n2"):
        seen.append(process.command)
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it ended since it was listed
            seen.append(Path(f"/proc/{process.pid}/environ").read_text(errors="replace"))
    assert any("raylet" in text for text in seen)
    assert not any(token in text for text in seen)
    holders = [
        path for path in bed.folder.rglob("*") if path.is_file() and token.encode() in path.read_bytes()
    ]
    assert len(holders) == 4  # each home's, and each node's
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


def test_stale_state_after_a_crash_or_a_reboot(bed, tmp_path):
    bed.up(["n2", "n3"])
    signal_each([each.pid for each in bed.processes("n2") + bed.processes("n3")], signal.SIGKILL)
    wait_until(lambda: not bed.processes("n2") + bed.processes("n3"))
    assert (
        f"clusterctl join {bed.address}"
        in bed.clusterctl("apply", playbook(tmp_path), host="n2", expect=3).stderr
    )
    assert "is not dead" in bed.clusterctl("nodes", "--forget", "n1", expect=2).stderr

    bed.clusterctl("join", bed.address, host="n2")
    assert bed.clusterctl_json("nodes")["nodes"][1]["labels"] == {"rack": "a"}

    # As after a reboot, when the recorded pid is someone else's.
    bystander = bed.popen("n3", ["sh", "-c", "echo $$; exec sleep 600"], stdout=subprocess.PIPE)
    record = bed.home / "hosts/n3/cluster.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"pid": int(bystander.stdout.readline())}))
    bed.clusterctl("down", host="n3")
    assert bystander.poll() is None
    assert not record.exists()

    wait_until(lambda: states(bed)["n3"] == "dead", 90, "the head to give n3 up")
    assert "n3" in bed.clusterctl("apply", playbook(tmp_path), expect=3).stderr
    bed.clusterctl("nodes", "--forget", "n3")
    assert ran_on(bed, playbook(tmp_path)) == ["n1", "n2"]


def test_a_restarted_head_keeps_its_token_and_its_hosts(bed):
    bed.up(["n2"])
    token = token_file(bed).read_text()
    bed.kill("n1", "gcs_server")
    wait_until(lambda: not bed.processes("n1"), what="the keeper to end the rest")
    assert "gcs_server was ended by signal 9" in bed.clusterctl("nodes", expect=3).stderr
    bed.clusterctl("up")
    assert token_file(bed).read_text() == token
    assert bed.clusterctl_json("join", bed.address, host="n2")["status"] == "unchanged"
    assert states(bed) == {"n1": "alive", "n2": "alive"}

    (bed.home / "hosts/n2/cluster.json").write_text("{")  # its node's own copy stands in
    bed.clusterctl("down", host="n2")
    assert bed.processes("n2") == []


def test_a_taken_port_and_a_taken_name_are_refused(bed):
    bed.clusterctl("up")
    other = bed.clusterctl("up", env={"CLUSTERCTL_HOME": bed.private}, expect=1)
    assert "port 6379 is in use" in other.stderr
    bed.run("n2", ["sh", "-c", "echo n1.elsewhere >/proc/sys/kernel/hostname"])
    env = {"CLUSTERCTL_HOME": bed.private, "CLUSTERCTL_TOKEN": token_file(bed).read_text()}
    assert "named 'n1' already" in bed.clusterctl("join", bed.address, host="n2", env=env, expect=1).stderr


def test_over_ssh(bed):
    bed.start_sshd()
    bed.cut("n3")
    done = bed.clusterctl("up", "--hosts", "n[2-3]", "--label", "rack=c", "--json", expect=3)
    assert [each["status"] for each in json.loads(done.stdout)["hosts"]] == ["started", "unreachable"]
    bed.mend("n3")

    missing = bed.clusterctl("up", "--hosts", "n3", "--remote-command", "/no/clusterctl", expect=1)
    assert "install clusterctl there" in missing.stdout
    # With a home of its own, so the token can only have come through stdin.
    remote = f"echo a login script; CLUSTERCTL_HOME={bed.private} {sys.executable} -m clusterctl"
    bed.clusterctl("up", "--hosts", "n3", "--remote-command", remote)
    assert [node["labels"] for node in bed.clusterctl_json("nodes")["nodes"]] == [{}, {"rack": "c"}, {}]

    bed.clusterctl("down", "--hosts", "n3", "--remote-command", remote)
    assert states(bed) == {"n1": "alive", "n2": "alive", "n3": "left"}
    assert "n[1-2]: stopped" in bed.clusterctl("down", "--hosts", "all").stdout
    assert {process.name for host in bed.hosts for process in bed.processes(host)} <= {"sshd", "sshd-session"}


def test_the_systemd_units_commands_stay_and_report_how_they_ended(bed):
    unit = (ROOT / "playbooks/deploy/clusterctl.service").read_text().replace("10.0.0.1", bed.ips["n1"])
    join, up = ([*CLUSTERCTL, *line.split()[1:]] for line in unit.splitlines() if "ExecStart=" in line)
    joiners = [bed.popen(host, join, **QUIET) for host in ("n2", "n3")]  # before the head
    head = bed.popen("n1", up, **QUIET)
    assert "the cluster is up" in head.stdout.readline()  # hosts can join before that
    for process in joiners:
        assert "joined" in process.stdout.readline()

    bed.kill("n2", "raylet")
    joiners[1].kill()
    assert joiners[0].wait(60) == 3
    assert "raylet was ended by signal 9" in joiners[0].stdout.read()
    wait_until(lambda: not bed.processes("n3"), what="the node to follow its killed command")
    head.terminate()
    assert head.wait(60) == 0
    assert bed.processes("n1") == bed.processes("n2") == []
    assert not (bed.home / "hosts/n1/cluster.json").exists()


@pytest.mark.parametrize(
    ("host", "env", "message"),
    [
        ("n1", {"CLUSTERCTL_TOKEN": "wrong"}, "refused the token"),
        ("n1", {"CLUSTERCTL_ADDRESS": "n2:6379"}, "connection refused"),
    ],
)
def test_a_wrong_token_or_address_exits_3(cluster, tmp_path, host, env, message):
    done = cluster.clusterctl("apply", playbook(tmp_path), host=host, env=env, expect=3, timeout=30)
    assert message in done.stderr
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 2)


def test_the_flag_outranks_the_variable_and_a_host_without_a_node_is_told(cluster, tmp_path):
    cluster.clusterctl("down", host="n5")
    flag, env = ["--address", cluster.address], {"CLUSTERCTL_ADDRESS": "n2:6379"}
    assert "4 hosts ready" in cluster.clusterctl("nodes", *flag, host="n5", env=env).stdout
    done = cluster.clusterctl("apply", playbook(tmp_path), *flag, host="n5", env=env, expect=3)
    assert "runs no node" in done.stderr
    assert "4 of the 5" in cluster.clusterctl("nodes", "--expect", 5, expect=3).stderr


def test_the_bed_sees_no_traffic_to_any_other_address(bed):
    bed.up()
    assert bed.clusterctl_json("apply", ROOT / "playbooks/allreduce.yaml")["status"] == "ok"
    assert bed.clusterctl_json("doctor")["hosts"] == bed.hosts
    for host in reversed(bed.hosts):
        bed.clusterctl("down", host=host)
    assert bed.strays() == {}

    lookup = f"import socket; socket.socket(type=socket.SOCK_DGRAM).connect_ex(('{OUTSIDER}', 9))"
    bed.run("n2", [sys.executable, "-c", lookup])
    assert list(bed.strays()) == ["n2"]


def test_a_bed_does_not_outlive_a_killed_pytest():
    Bed(1).close()  # skips where there can be none
    script = (
        "from tests.bed import Bed; bed = Bed(1); child = bed.popen('n1', ['sleep', '600'])\n"
        "print(bed.folder, child.pid, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, cwd=ROOT, **QUIET) as owner:
        folder, pid = owner.stdout.readline().split()
        owner.kill()
    wait_until(lambda: not Path(folder).exists() and not Path(f"/proc/{pid}/cwd").exists())
