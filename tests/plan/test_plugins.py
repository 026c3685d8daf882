"""The documented example package, installed as a user would install it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.plan.planning import write
from tests.support import ROOT, clusterctl, clusterctl_json, download


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    uv = Path(sys.executable).with_name("uv")
    download(
        "a build backend",
        uv,
        "pip",
        "install",
        "--python",
        sys.executable,
        "--target",
        target / "probe",
        "hatchling",
    )
    install = (
        uv,
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--refresh-package",
        "clusterctl-site",
    )
    subprocess.run([*install, "--target", target, ROOT / "docs/example-plugin"], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(target), os.environ.get("PYTHONPATH"))))}


@pytest.mark.slow
def test_its_verb_runs_and_is_judged(env, tmp_path):
    path = write(tmp_path, "steps: [{name: s, free_space: {path: /}, expect: {free_gb: {min: 1e9}}}]")
    assert "unknown key 'free_space'" in clusterctl("validate", path, expect=2).stderr
    (step,) = clusterctl_json("apply", path, env=env, expect=1)["steps"]
    assert step["outcomes"][0]["figures"]["free_gb"] == pytest.approx(
        shutil.disk_usage("/").free / 2**30, abs=3
    )
    assert "must be at least 1000000000" in step["error"]
    assert "free_space" in clusterctl_json("schema", env=env)["$defs"]["Step"]["properties"]


@pytest.mark.slow
def test_its_tool_is_planned(env, tmp_path):
    path = write(tmp_path, "steps: [{name: s, bench: {tool: site-nccl}}]")
    (step,) = clusterctl_json("plan", path, "--offline", env=env)["steps"]
    assert step["ranks"][0]["argv"][0] == "site_all_reduce_perf"


@pytest.mark.slow
def test_its_check_fails_a_host(env):
    (host,) = clusterctl_json("health", "--local", env=env | {"SCRATCH": "/absent"}, expect=1)["hosts"]
    assert [each["message"] for each in host["findings"] if each["check"] == "scratch"] == [
        "/absent cannot be written"
    ]


def test_a_broken_package_is_named_and_cannot_replace_a_built_in_verb(tmp_path):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[clusterctl.verbs]\nrun = absent:A\nmine = absent:B\n")
    env = {"PYTHONPATH": str(tmp_path)}
    clusterctl("validate", write(tmp_path, "steps: [{name: s, run: [x]}]"), env=env)
    said = clusterctl("validate", write(tmp_path, "steps: [{name: s, mine: 1}]"), env=env, expect=2).stderr
    assert "cannot load 'mine' from absent:B" in said
    assert "uninstall the package broken" in said
