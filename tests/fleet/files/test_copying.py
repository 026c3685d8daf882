"""The two ends of a copy without a cluster, and what is refused before anything starts."""

import json
import os
import random
import threading
from pathlib import Path

import pytest

from clusterctl.fleet.files import copying, fetching, transfer
from clusterctl.fleet.files.manifest import file_entry
from clusterctl.fleet.links import Answers
from clusterctl.model.errors import ClusterctlError, InputError, WorkError
from clusterctl.plan.offline import plan_offline
from clusterctl.run.run import load
from tests.deploy.kit import content, tree
from tests.support import clusterctl


class Shared(bytes):
    """A chunk that remembers the host that offered it."""

    host = "controller"


class InProcess:
    """Stands in for the fleet: every host's function runs here, and the hops are counted."""

    share = Shared

    def __init__(self):
        self.hops = []

    def each(self, function, hosts, *args, **_):
        answers = Answers({}, {})
        for host in hosts:
            own = (*(hosts[host] if isinstance(hosts, dict) else ()), *args)
            self.hops += [(each.host, host) for each in own if isinstance(each, Shared) and each.host != host]
            try:
                value = answers.values[host] = function(*own)
                if isinstance(value, Shared):
                    value.host = host
            except ClusterctlError as error:
                answers.errors[host] = error
        return answers


def fetch(cwd, patterns, into, limit_bytes=100):
    wanted = {"n1": (str(cwd), patterns)}
    return fetching.from_hosts(InProcess(), wanted, into, limit_bytes, str, threading.Event()).all()["n1"]


@pytest.mark.parametrize("count", [1, 2, 5, 6, 8, 22, 100])
def test_a_chunk_leaves_the_controller_once_and_no_host_serves_more_than_its_share(tmp_path, count):
    fleet, entries = (
        InProcess(),
        copying.read_source(str(tree(tmp_path, {"a": "data"}) / "a")).manifest.entries,
    )
    folders = {f"host{number}": tmp_path / str(number) for number in range(count)}
    wanted = {host: (folder, transfer.prepare(folder, entries)) for host, folder in folders.items()}
    assert transfer.send(fleet, tmp_path, wanted, str, threading.Event()).all() == dict.fromkeys(folders, 4)
    assert all(content(folder) == {"a": b"data"} for folder in folders.values())
    senders = [sender for sender, _ in set(fleet.hops)]
    assert (len(senders), senders.count("controller")) == (count, 1)
    assert max(map(senders.count, senders)) <= transfer.FAN_OUT


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.log", ["a.log", "inside.log"]),
        ("**/b.log", ["sub/b.log"]),
        ("sub", ["sub/b.log"]),
        ("ROOT/work/sub", ["sub/b.log"]),
        ("ROOT/w*/sub/*", ["work/sub/b.log"]),
        ("ROOT/work/a.log", ["a.log"]),
        ("odd[1]", ["odd[1]"]),
        ("outside.log", ["outside.log"]),  # named, so followed
        ("ou*", []),
        ("up/*/a.log", ["up/work/a.log"]),
        ("up/sec*", []),
        ("pipe", []),
        ("/proc/version", []),
    ],
)
def test_what_a_pattern_fetches(tmp_path, pattern, names):
    links = {"inside.log": Path("a.log"), "outside.log": Path("../secret"), "up": Path("..")}
    work = tree(
        tmp_path / "host/work", {"a.log": "a", "sub/b.log": "b", "odd[1]": "", "../secret": "s", **links}
    )
    os.mkfifo(work / "pipe")
    done = fetch(work, [pattern.replace("ROOT", str(work.parent))], tmp_path / "got")
    got = content(tmp_path / "got/n1")
    assert sorted(got) == names and all(isinstance(each, bytes) for each in got.values())
    assert names or done.warnings


def test_a_growing_log_is_fetched_as_far_as_it_was(tmp_path, monkeypatch):
    log, read = tree(tmp_path, {"a.log": "one\n"}) / "a.log", transfer.read
    monkeypatch.setattr(transfer, "read", lambda *args: (log.write_text("one\ntwo\n"), read(*args))[1])
    fetch(tmp_path, ["a.log"], tmp_path / "got")
    assert content(tmp_path / "got") == {"n1/a.log": b"one\n"}


def test_a_later_fetch_step_keeps_what_an_earlier_one_stored(tmp_path):
    wanted = {"n1": (str(tmp_path), ["a.log"])}
    for text in ("1", "2", "2", "3"):
        tree(tmp_path, {"a.log": text})
        fetching.from_hosts(
            InProcess(), wanted, tmp_path / "got", 9, str, threading.Event(), keep_older=True
        ).all()
    assert content(tmp_path / "got/n1") == {"a.log": b"3", "a.log.~1~": b"1", "a.log.~2~": b"2"}


def test_a_file_in_the_way_of_a_folder_is_named(tmp_path):
    with pytest.raises(WorkError, match=r"/a\.log is not a folder"):
        fetch(tree(tmp_path, {"a.log": "1"}), ["a.log"], tmp_path / "a.log/got")


def test_two_files_never_get_one_name(tmp_path):
    tree(tmp_path, {"a/x": "1", "b/x": "2"})
    with pytest.raises(WorkError, match="would get the same name"):
        fetch(tmp_path, [f"{tmp_path}/a/x", f"{tmp_path}/b/x"], tmp_path / "got")


def test_no_name_that_a_host_gives_leaves_its_folder(tmp_path, monkeypatch):
    chooser, empty = random.Random(1), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    refused = 0
    for number in range(300):
        name = "/".join(chooser.choices(["..", ".", "", "a", "b", "~", "\0", "..."], k=chooser.randint(1, 4)))
        offer = fetching.Matches({tmp_path: [file_entry(name, 0o644, 0, empty)]}, ())
        monkeypatch.setattr(fetching, "find", lambda *_, offer=offer: offer)
        try:
            fetch(tmp_path, ["*"], tmp_path / f"{number}/a/b/c")
            assert content(tmp_path / str(number)) == {f"a/b/c/n1/{name}": b""}
        except InputError:
            refused += 1
            assert not (tmp_path / str(number)).exists()
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"copy": {"from": "ok.sh", "to": "/x", "mode": "rw"}}, "not a mode"),
        ({"copy": {"from": "ok.sh", "to": "/x", "mode": "4755"}}, "not a mode"),
        ({"copy": {"from": "ok.sh"}}, "to"),
        ({"fetch": ["a/../../b"]}, "leaves its folder"),
        ({"fetch": []}, "at least one file"),
        ({"script": "echo hello"}, "use `shell` for commands"),
        ({"script": "large.sh"}, "over the limit of 1M"),
        ({"script": "."}, "not a file"),
    ],
)
def test_mistakes_in_a_step(tmp_path, step, message):
    tree(tmp_path, {"ok.sh": "true", "large.sh": bytes((1 << 20) + 1)})
    tree(tmp_path, {"p.yaml": json.dumps({"steps": [{"name": "x", **step}]})})
    with pytest.raises(InputError, match=r"p\.yaml:1: ") as caught:
        plan_offline(load(tmp_path / "p.yaml"))
    assert message in str(caught.value)


SCRIPT = "#!/bin/sh\necho é\n"


@pytest.mark.parametrize(
    ("saved", "sent"),
    [
        (SCRIPT.replace("\n", "\r\n").encode(), SCRIPT.encode()),
        (SCRIPT.replace("\n", "\r").encode(), SCRIPT.encode()),
        (SCRIPT.encode("utf-8-sig"), SCRIPT.encode()),
        (SCRIPT.encode("utf-16"), SCRIPT.encode()),
        (b"#!/bin/sh\nexit\n\0\r\n\xff", b"#!/bin/sh\nexit\n\0\r\n\xff"),
    ],
)
def test_a_script_saved_on_windows_runs_and_a_payload_stays(tmp_path, saved, sent):
    tree(tmp_path, {"a.sh": saved, "p.yaml": "steps: [{name: x, script: a.sh}]"})
    (files,) = plan_offline(load(tmp_path / "p.yaml")).cells[0].action.scripts.values()
    assert list(files.values()) == [sent]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a/x", "n[1-2]:/tmp"], "choose hosts with --hosts"),
        (["a/x", "n2:notes.txt"], "choose hosts with --hosts"),
        (["a/", "b/", "/tmp/"], "2 sources are named 'x'"),
        (["absent", "/tmp/"], "absent: cannot read the source"),
        (["a/x", "b/x", "/tmp/"], "2 sources are named 'x'"),
        (["--from-hosts", "../x", "here"], "leaves its folder"),
    ],
)
def test_mistakes_in_cp(tmp_path, args, message):
    assert message in clusterctl("cp", *args, cwd=tree(tmp_path, {"a/x": "", "b/x": ""}), expect=2).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["./restart.sh", "--hosts", "n2"], "--hosts comes after the command"),
        (["./restart.sh", "--hosts=n2", "--"], "--hosts comes after the command"),
        (["--", ""], "the command is empty"),
    ],
)
def test_mistakes_in_exec(args, message):
    assert message in clusterctl("exec", *args, expect=2).stderr
