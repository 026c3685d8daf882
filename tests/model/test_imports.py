import sys

import pytest

from clusterctl.model.imports import Deferred


@pytest.fixture
def deferred(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("LIMIT = 7\ndef double(number): return 2 * number\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "slow_library", Deferred("slow_library", "double"))
    return sys.modules["slow_library"]


def test_a_named_function_imports_its_module_only_when_called(deferred):
    from slow_library import double

    assert sys.modules["slow_library"] is deferred
    assert double(number=4) == 8
    assert sys.modules["slow_library"] is not deferred


def test_anything_else_imports_it_at_once(deferred):
    assert deferred.LIMIT == 7
    assert sys.modules["slow_library"] is not deferred
