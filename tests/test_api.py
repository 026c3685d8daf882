"""The Python API, on an embedded Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import clusterctl
from clusterctl.model.errors import InputError
from clusterctl.store import Store
from tests.plan.planning import write
from tests.support import clusterctl_json, wait_until

SLEEPER = "steps: [{name: s, shell: 'echo $$; exec sleep 600'}]"


def names_missing(document, value):
    """The JSON's names that the value lacks as attributes, or holds otherwise."""
    if isinstance(document, list):
        return [name for pair in zip(document, value, strict=True) for name in names_missing(*pair)]
    if isinstance(document, dict) and not isinstance(value, dict):
        return [name for key, each in document.items() for name in names_missing(each, getattr(value, key))]
    return [] if document == value else [document]


@pytest.mark.slow
def test_apply_gives_the_jsons_names_and_each_ranks_output_and_changes_nothing_here(tmp_path, monkeypatch):
    text = """
        vars: {words: null, text: null}
        steps:
          - name: talk
            ranks: {per_host: 2}
            run: [echo, "{{ vars.words[rank.rank] }}", "{{ vars.text }}"]
          - {name: fail, shell: "echo no >&2; exit 3"}
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "the caller's own")
    (tmp_path / "json.py").write_text("raise SystemExit")

    def surroundings():
        return dict(os.environ), [signal.getsignal(each) for each in signal.Signals], "ray" in sys.modules

    before = surroundings()
    result = clusterctl.apply(write(tmp_path, text), vars={"words": ["a", "b c"], "text": "007"})
    assert surroundings() == before
    assert (result.status, [step.status for step in result.steps]) == ("failed", ["ok", "failed"])
    assert [result.output(step="talk", rank=rank) for rank in (0, 1)] == ["a 007\n", "b c 007\n"]
    assert [(line.step, line.text) for line in result.logs(stream="stderr")] == [("fail", "no")]
    (tmp_path / "json.py").unlink()
    assert names_missing(clusterctl_json("runs", "wait", result.run, expect=1), result) == []
    with pytest.raises(InputError, match="did you mean 'talk'"):
        result.output(step="tlak")


@pytest.mark.slow
def test_a_started_run_outlives_its_caller_and_is_followed_and_cancelled(tmp_path):
    code = "import clusterctl, sys; print(clusterctl.start(sys.argv[1]).run)"
    run = subprocess.check_output(
        [sys.executable, "-c", code, write(tmp_path, SLEEPER)], text=True, timeout=120
    )
    handle = clusterctl.RunHandle(run.strip())
    try:
        rank = Path("/proc", next(handle.logs(follow=True)).text)
        with pytest.raises(TimeoutError):
            handle.wait(0.1)
        assert (handle.state, rank.exists()) == ("running", True)
    finally:
        handle.cancel()
    assert (handle.wait(60).state, rank.exists()) == ("interrupted", False)


@pytest.mark.slow
def test_apply_is_cancelled_when_its_caller_dies(tmp_path):
    code = "import clusterctl, sys; clusterctl.apply(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, write(tmp_path, SLEEPER)]) as caller:
        try:
            (run,) = wait_until(Store().runs, 120, "the run")
        finally:
            caller.kill()
    assert clusterctl.RunHandle(run.id).wait(60).state == "interrupted"


def test_a_mistake_is_raised(tmp_path, capfd):
    with pytest.raises(InputError, match="--set absent"):
        clusterctl.apply(write(tmp_path, SLEEPER), vars={"absent": 1})
    with pytest.raises(InputError, match="cannot read the playbook"):
        clusterctl.start(tmp_path / "absent.yaml")
    with pytest.raises(TypeError, match="'host'"):
        clusterctl.apply("p.yaml", host="n1")
    with pytest.raises(TypeError, match=r"a var must be .* not object"):
        clusterctl.apply("p.yaml", vars={"a": object()})
    assert capfd.readouterr() == ("", "")


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import clusterctl; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "clusterctl\n"
