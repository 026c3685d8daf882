"""Bad flags, tokens and records, refused before Ray starts; and Ray's node table as hosts."""

import dataclasses
import json
import os
import socket
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from clusterctl.cli.main import cli
from clusterctl.fleet import network
from clusterctl.fleet.cluster import credentials, members, membership
from clusterctl.fleet.cluster.membership import Settings
from clusterctl.model.errors import ClusterctlError
from tests.support import clusterctl

RECORD = membership.Membership("127.0.0.1:7000", "127.0.0.1", False, "id", "/gone", 1, "old", Settings())


def refusal(*args, **options):
    error = CliRunner().invoke(cli, args, **options).exception
    assert isinstance(error, ClusterctlError), error
    return error


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["up", "--label", "rack"], "KEY=VALUE"),
        (["up", "--label", "a=b c"], "not a label"),
        (["up", "--label", "a=1", "--label", "a=2"], "two values"),
        (["up", "--label", "clusterctl.io/role=x"], "reserved"),
        (["up", "--ports", "20000-20003"], "at least 16"),
        (["up", "--ports", "80-200"], "1024"),
        (["up", "--ports", "many"], "20000-20099"),
        (["up", "--ip", "0.0.0.0"], "choose from"),
        (["up", "--ip", "no-such-nic"], "choose from"),
        (["up", "--ip", "127.0.0.1", "--port", "20001", "--ports", "20000-20099"], "inside"),
        (["up", "--hosts", "rack=a"], "by name"),
        (["up", "--hosts", "gpu[3-"], "gpu[3-"),
        (["up", "--token-file", "/no/such/file"], "cannot read the token file"),
        (["up", "--token-file", "/dev/null"], "one word"),
        (["up", "--token-file", "/dev/zero"], "size limit"),
        (["join", "ray://head:10001"], "not a cluster's address"),
        (["join", "127.0.0.1:99999"], "not a cluster's address"),
        (["join", ":6379"], "not a cluster's address"),
        (["nodes", "--address", "127.0.0.1:http"], "not a cluster's address"),
        (["down", "--hosts", "other", "--ssh", "/no/ssh"], "cannot run"),
        (["down", "--hosts", "other", "--ssh", "'"], "--ssh"),
    ],
)
def test_bad_flags(args, message):
    error = refusal(*args)
    assert (error.exit_code, message in str(error)) == (2, True), error
    assert not membership.record_path().exists()


def test_a_bad_token_is_not_repeated():
    error = refusal("up", "--ip", "127.0.0.1", env={"CLUSTERCTL_TOKEN": "two secrets"})
    assert "CLUSTERCTL_TOKEN" in str(error)
    assert "secrets" not in str(error)


@pytest.mark.parametrize(
    "data", [b"abc\n", b"\xef\xbb\xbfabc\r\n", "abc\r\n".encode("utf-16"), b"\n abc \n\n"]
)
def test_a_token_file_as_people_save_it(tmp_path, data):
    (tmp_path / "token").write_bytes(data)
    assert credentials.read_token(tmp_path / "token").text == "abc"


def test_a_dead_address_exits_3():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        done = clusterctl("nodes", "--address", f"127.0.0.1:{ours.getsockname()[1]}", expect=3)
    assert "connection refused" in done.stderr


@pytest.mark.parametrize(
    ("text", "status", "message", "cleared"),
    [
        (json.dumps({"format": 1, **dataclasses.asdict(RECORD)}), 3, "clusterctl join 127.0.0.1:7000", True),
        (json.dumps({"format": 1, **dataclasses.asdict(RECORD), "pid": "1"}), 2, "damaged", True),
        ("", 2, "damaged", True),
        ("[1]", 2, "damaged", True),
        ('{"format": 2}', 2, "format 2", False),
    ],
)
def test_a_stale_damaged_or_newer_record(text, status, message, cleared):
    path = membership.record_path()
    path.parent.mkdir(parents=True)
    path.write_text(text)
    error = refusal("nodes")
    assert (error.exit_code, message in str(error)) == (status, True), error
    CliRunner().invoke(cli, ["down"])
    assert path.exists() != cleared


def test_a_frozen_server_takes_a_connection_but_does_not_greet():
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert network.dial(*frozen.getsockname()) is None
        assert isinstance(network.greet(*frozen.getsockname(), None, 0.05), TimeoutError)


def test_only_the_very_process_counts_as_running():
    ours = dataclasses.replace(RECORD, pid=os.getpid())
    assert not ours.running
    assert dataclasses.replace(ours, started=membership.process_start(os.getpid())).running


def node(hostname, ip, state="alive"):
    return SimpleNamespace(
        node_manager_hostname=hostname,
        node_manager_address=ip,
        node_manager_port=1,
        node_id=b"id",
        ALIVE="alive",
        state=state,
        is_head_node=False,
        end_time_ms=0,
        labels={"ray.io/node-id": "id"},
        death_info=SimpleNamespace(reason=state, EXPECTED_TERMINATION="stopped"),
    )


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("g10.site", "a"), node("g2", "b")], [("g2", "b", True, False), ("g10", "a", True, False)]),
        ([node("g", "a", "lost"), node("g", "b")], [("g", "b", True, False)]),
        ([node("g", "a"), node("g", "b", "lost")], [("g", "a", True, False)]),
        ([node("g", "a", "lost"), node("g", "a", "stopped")], [("g", "a", False, True)]),
        ([node("g.x", "a"), node("g.y", "b")], [("b", "b", True, False), ("g", "a", True, False)]),
    ],
)
def test_nodes_as_hosts(nodes, expected):
    hosts = members.latest(nodes).values()
    assert [(each.name, each.ip, each.alive, each.left) for each in hosts] == expected
    assert not any(each.labels for each in hosts)
