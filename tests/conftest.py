import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import settings

pytest_plugins = ["tests.bed", "tests.diagnose.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Under nohup or `&` these are ignored. The commands that tests start would inherit that, but not a handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keep every test away from the user's own store, cluster and locks."""
    for name in [name for name in os.environ if name.startswith("CLUSTERCTL_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("COLUMNS", raising=False)
    runtime = tempfile.mkdtemp(prefix="cc-", dir="/tmp")  # short: it holds Unix sockets
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CLUSTERCTL_RUNTIME_DIR", runtime)
    yield tmp_path / "home"
    shutil.rmtree(runtime, ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With NO_SKIPS set, as in CI, only a test that needs a GPU may skip."""
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which NO_SKIPS forbids: {report.longrepr}"
    return report
