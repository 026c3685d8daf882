"""Stacks where the kernel lets a user trace only its own descendants, as Ubuntu's does."""

import json
import platform
import subprocess

import pytest

from tests.explain import in_guest
from tests.support import need, need_program
from tests.topology import guest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_stacks_under_yama_scope_1(tmp_path):
    need(platform.machine() == "x86_64", "the guest runs this host's programs, which must be x86-64")
    need_program(*guest.PROGRAMS)
    try:
        guest.fetch()
    except subprocess.CalledProcessError as error:
        pytest.skip(f"needs Debian's kernel package, after `apt-get update`: {error.stderr}")
    console = guest.boot(in_guest.__name__, tmp_path, plain=True)
    text = (tmp_path / "stacks.json").read_text()
    assert text, console
    found = json.loads(text)
    assert found["itself"]["frames"][0].startswith("load_batch ")
    assert found["exec"]["frames"][0].startswith("load_batch ")
    assert found["child"]["frames"] == []
    assert "ptrace_scope" in found["child"]["missing"][0]
