"""What every command does when it fails."""

import json
import socket
import subprocess
from xml.etree import ElementTree

import click
import pytest

from clusterctl.cli import main
from tests.records import step, stored
from tests.support import CLUSTERCTL, clusterctl, clusterctl_json


def commands(group=main.cli, words=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if any("--json" in each.opts for each in command.params):
            yield (*words, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))


def test_every_command_with_json_prints_a_usage_error_as_json(monkeypatch, capsys):
    for words in commands():
        monkeypatch.setattr("sys.argv", ["clusterctl", *words, "--json", "--no-such-flag"])
        assert main.run() == 2, words
        error = json.loads(capsys.readouterr().out)["error"]
        assert (error["kind"], "--no-such-flag" in error["message"]) == ("input", True), words


@pytest.mark.parametrize(
    ("args", "status", "kind", "words"),
    [
        ("absent.yaml", 2, "input", "absent.yaml"),
        ("p.yaml --wait soon", 2, "input", "not a duration"),
        ("p.yaml --no-such-flag", 2, "input", "--no-such-flag"),
        ("p.yaml --rounds 2", 2, "input", "--rounds goes with --every"),
        ("p.yaml --address 127.0.0.1:PORT", 3, "unreachable", "127.0.0.1:"),
    ],
)
def test_apply_that_cannot_start_prints_the_error_and_replaces_the_report(
    tmp_path, args, status, kind, words
):
    (tmp_path / "p.yaml").write_text('steps: [{name: s, run: ["true"]}]')
    (report := tmp_path / "j.xml").write_text("yesterday's")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        args = args.replace("PORT", str(deaf.getsockname()[1])).split()
        error = clusterctl_json("apply", *args, "--junit", report, expect=status, cwd=tmp_path)["error"]
    assert (error["kind"], words in error["message"]) == (kind, True)
    assert words in ElementTree.parse(report).find(".//testcase/error").text


def test_a_failure_after_the_document_adds_no_second_one():
    clusterctl("runs", "baseline", stored(step()).id)
    assert clusterctl_json("runs", "prune", "last", expect=1)["removed"] == []


@pytest.mark.parametrize("words", ["runs rerun", "runs prun", "dwon", "rollout redo", "runs cancle"])
def test_no_command_that_destroys_is_suggested(words):
    said = clusterctl(*words.split(), expect=2).stderr.split("Error:")[1]
    assert not any(name in said for name in ("prune", "down", "undo", "cancel"))


def test_a_harmless_command_is_suggested():
    assert "did you mean 'list'" in clusterctl("runs", "lst", expect=2).stderr
    assert "did you mean 'apply'" in clusterctl("aply", expect=2).stderr


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('"$@" runs report -o /dev/full', "/dev/full: cannot write the report: No space left"),
        ('"$@" runs show > /dev/full', "standard output: No space left"),
        ('"$@" runs show --json > /dev/full', "standard output: No space left"),
        (
            'mkdir d; cd d; rmdir ../d; "$@" runs report --json -o ../r.html',
            "the current folder has been deleted",
        ),
    ],
)
def test_a_system_error_names_its_file(tmp_path, script, message):
    stored(step())
    done = subprocess.run(
        ["sh", "-c", script, "sh", *CLUSTERCTL], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode in (1, 2)
    assert message in done.stderr
    assert "Errno" not in done.stderr
