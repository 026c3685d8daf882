"""What tests of every area share: the command, the corpus, and skipping with a reason."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from clusterctl.node.rendezvous import reserve_port

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
CLUSTERCTL = [sys.executable, "-m", "clusterctl"]


def need(condition, reason):
    if not condition:
        pytest.skip(reason)


def need_program(*names):
    for name in names:
        need(shutil.which(name), f"needs {name}")


def need_root():
    need(os.geteuid() == 0, "needs root")


def download(what, *argv, cwd=None):
    """Run a command that fetches `what`, and skip if it cannot, as on a machine with no network."""
    failure = _download_failure(argv, cwd)
    need(failure is None, f"needs to download {what}: {failure}")


@functools.cache  # so that only the first test waits
def _download_failure(argv, cwd):
    try:
        done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, timeout=200)
    except subprocess.TimeoutExpired:
        return "timed out"
    return done.stderr.strip()[-300:] if done.returncode else None


def shared(relative):
    """A path under ../shared, which only the project's own machines have."""
    need((SHARED / relative).exists(), f"needs ../shared/{relative}")
    return SHARED / relative


def shared_names(pattern):
    """File names to parametrize over. Without ../shared there is one, which `shared` then skips."""
    return sorted(path.name for path in SHARED.glob(pattern)) or ["absent"]


def torch_python():
    path = Path(os.environ.get("TORCH_PYTHON") or ROOT / ".venv-torch/bin/python")
    need(path.exists(), "needs an interpreter with torch: run `make torch`, or set TORCH_PYTHON")
    return str(path)


def clusterctl(*args, expect=0, env=None, timeout=240, **options):
    """Run the real command, and check its exit status and that it showed no traceback."""
    done = subprocess.run(
        [*CLUSTERCTL, *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        **options,
    )
    assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert 'clusterctl/cli/main.py", line' not in done.stderr, done.stderr
    return done


def clusterctl_json(*args, **options):
    return json.loads(clusterctl(*args, "--json", **options).stdout)


@contextlib.contextmanager
def reserved_port():
    """For a server that the test starts. A port that is merely free now may be taken before it listens."""
    with reserve_port() as reserved:
        yield reserved.getsockname()[1]


def signal_each(pids, number):
    """The first must be there. A later one may have gone by its turn, as a child does with its parent."""
    first, *later = pids
    os.kill(first, number)
    for pid in later:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_until(condition, timeout_s=60, what="a condition"):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value
