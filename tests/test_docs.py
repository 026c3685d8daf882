"""The manual's examples hold.

A ```bash block is run, after those before it on its page, in a fresh `clusterctl init` folder. In a ```sh
block, which needs a cluster or hardware, each clusterctl line must name real commands and flags. A ```yaml
block that starts with `version: 1` must validate. The ```sh blocks of jobs.md are run on the test bed.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from clusterctl.cli.main import cli
from clusterctl.run.run import load
from docs.generate import pages
from tests.support import ROOT, clusterctl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def having(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name
    )


@pytest.mark.slow
@having("bash")
def test_commands_run(page, tmp_path):
    clusterctl("init", tmp_path)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = "\n".join(blocks(page, "bash"))
    done = subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def unknown_words(line):
    command, context = cli, click.Context(cli, **cli.context_settings)
    if line.count("'") % 2:  # it stood inside quotes, as in sbatch --wrap '...'
        line = line.rpartition("'")[0]
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for word in lexer:
        if word == "--" or not word.strip("|&;<>()"):
            return
        if word.startswith("--"):
            flags = {
                flag for each in command.get_params(context) for flag in (*each.opts, *each.secondary_opts)
            }
            if word.partition("=")[0] not in flags:
                yield word
        elif isinstance(command, click.Group) and not (command := command.get_command(context, word)):
            yield word
            return


def test_the_check_of_flags_can_fail():
    assert list(unknown_words("runs list --nope | grep --fine")) == ["--nope"]
    assert list(unknown_words("rnus list")) == ["rnus"]


@having("sh")
def test_commands_exist(page):
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|[ (])clusterctl +([a-z-].*)", re.sub(r"(?m)(^| )#.*", "", text), re.MULTILINE)
    assert [(line, word) for line in lines for word in unknown_words(line)] == []


def whole_playbooks():
    for page in PAGES:
        for number, text in enumerate(blocks(page, "yaml")):
            if text.startswith("version: 1"):
                yield pytest.param(text, id=f"{page.name}-{number}")


@pytest.mark.parametrize("text", list(whole_playbooks()))
def test_playbooks_validate(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    assert load(tmp_path / "example.yaml").root["steps"].items


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_references_are_what_the_code_gives():
    stale = [name for name, text in pages().items() if (ROOT / "docs" / name).read_text() != text]
    assert stale == [], "run `make docs`"


@pytest.mark.slow
def test_the_daily_tasks_run_on_a_cluster(cluster, tmp_path):
    script = "\n".join(blocks(ROOT / "docs/jobs.md", "sh"))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    try:
        cluster.run("n1", ["bash", "-exc", script], cwd=tmp_path, env=env)
    finally:  # other tests share the cluster
        for each in cluster.clusterctl_json("ps")["runs"]:
            cluster.clusterctl("runs", "cancel", each["run"])
        cluster.clusterctl("nodes", "resume", "n4", expect=None)
        cluster.clusterctl("nodes", "label", "n5", "role=")
