"""Playbooks as people write them, on the embedded Ray."""

import json
import os
import py_compile
import sys

import pytest

from tests.deploy.kit import library, tree
from tests.support import clusterctl_json, need_program

pytestmark = pytest.mark.slow


def apply(folder, *steps):
    (folder / "p.yaml").write_text(json.dumps({"steps": steps}, default=str))
    return clusterctl_json("apply", folder / "p.yaml")["steps"]


def test_a_build_follows_its_source_its_vendor_script_and_the_hosts_flags(tmp_path, monkeypatch):
    need_program("make")
    rules = "b.made: a.txt\n\tcp a.txt b.made\ninstall: b.made\n\techo `cat b.made` $$SDK $$CFLAGS >$$OUT/b\n"
    tree(tmp_path, {"src/op/Makefile": rules, "src/op/a.txt": "new", "src/op/b.made": "stale"})
    os.utime(tmp_path / "src/op/b.made", (1e9, 1e9))
    make = {"name": "make", "cwd": "op", "env": {"OUT": "{{ build.out }}"}, "run": ["make", "install"]}
    build = {
        "name": "build",
        "source": tmp_path / "set_env.sh",
        "build": {"name": "op", "source": "src", "steps": [make]},
    }
    ship = {"name": "ship", "rollout": {"artifact": "op", "into": tmp_path / "live"}}
    for sdk, flags in [("8.0", "-O1"), ("8.5", "-O1"), ("8.5", "-O2")]:
        tree(tmp_path, {"set_env.sh": f"export SDK={sdk}"})
        monkeypatch.setenv("CFLAGS", flags)
        assert [step["status"] for step in apply(tmp_path, build, ship)] == ["ok", "ok"]
        assert (tmp_path / "live/current/b").read_text() == f"new {sdk} {flags}\n"


def test_each_cell_of_a_group_ships_its_own_build(tmp_path):
    tree(tmp_path, {"src/a": "a", "src/b": "b"})
    copy = {"name": "copy", "run": ["cp", "{{ matrix.soc }}", "{{ build.out }}/soc"]}
    steps = [
        {"name": "build", "build": {"name": "op", "source": "src", "steps": [copy]}},
        {"name": "ship", "rollout": {"artifact": "op", "into": f"{tmp_path}/{{{{ matrix.soc }}}}"}},
    ]
    apply(tmp_path, {"name": "each", "matrix": {"soc": ["a", "b"]}, "steps": steps})
    assert [(tmp_path / soc / "current/soc").read_text() for soc in "ab"] == ["a", "b"]


def test_a_first_rollout_under_the_home_whose_setting_names_current(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    deps = library(tmp_path / "dist/deps/libdep.so", "int dep(void) { return 1; }").parent
    library(
        tmp_path / "dist/lib/libop.so", "int dep(void); int op(void) { return dep(); }", f"-L{deps}", "-ldep"
    )
    load = {"name": "load", "run": [sys.executable, "-c", "import ctypes; ctypes.CDLL('libop.so')"]}
    speed = {"name": "speed", "when": False, "run": ["true"]}
    rule = {"step": "speed", "metric": "ms", "max": "110%"}
    ship = {
        "name": "ship",
        "cwd": "~/ops/current",
        "source": "~/ops/current/env.sh",
        "env": {"LD_LIBRARY_PATH": {"prepend": tmp_path / "ops/current/deps"}},
        "rollout": {"from": "dist", "into": "~/ops", "gate": [load, speed], "compare": [rule]},
    }
    (shipped,) = apply(tmp_path, ship)
    assert shipped["deployments"][0]["into"] == str(tmp_path / "ops")
    (warning,) = shipped["warnings"]
    assert warning.startswith("ms was not compared on") and "'speed' does not run there" in warning


def test_rewritten_bytecode_is_no_drift_and_a_left_log_does_not_bar_undo(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    live = tmp_path / "live"
    os.utime(tree(tmp_path / "v1", {"op.py": "version = 1"}) / "op.py", (1e9, 1e9))
    cached = py_compile.compile(str(tmp_path / "v1/op.py"))
    tree(tmp_path / "v2", {"op.py": "version = 2"})
    gate = [{"name": "load", "cwd": live / "current", "run": [sys.executable, "-c", "import op"]}]
    v1, v2 = ({"name": name, "rollout": {"from": name, "into": live, "gate": gate}} for name in ("v1", "v2"))
    log = {"name": "job", "run": ["touch", live / "current/job.log"]}
    assert [step["status"] for step in apply(tmp_path, v1, v1, log, v2)] == ["ok", "unchanged", "ok", "ok"]
    clusterctl_json("rollout", "undo", live)
    assert (live / "current/op.py").read_text() == "version = 1"
    (rewritten,) = live.glob("current/__pycache__/*.pyc")
    assert rewritten.read_bytes() != (tmp_path / cached).read_bytes()


def test_a_build_follows_the_script_and_the_file_that_its_steps_send(tmp_path):
    tree(tmp_path, {"src/a": ""})
    steps = [
        {"name": "patch", "copy": {"from": "patch", "to": "patch"}},
        {"name": "make", "script": ["make.sh", "{{ build.out }}"]},
    ]
    build = {"name": "build", "build": {"name": "op", "source": "src", "steps": steps}}
    ship = {"name": "ship", "rollout": {"artifact": "op", "into": tmp_path / "live"}}
    for script, patch in ("11", "21", "22"):
        tree(tmp_path, {"make.sh": f"echo {script} $(cat patch) >$1/made", "patch": patch})
        apply(tmp_path, build, ship)
        assert (tmp_path / "live/current/made").read_text() == f"{script} {patch}\n"
    assert [step["status"] for step in apply(tmp_path, build, ship)] == ["unchanged"] * 2
