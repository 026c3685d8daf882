"""Logs written after public reports, against what really happened."""

import json
import re

import pytest

from clusterctl.bench.logs import parse_log
from tests.support import shared, shared_names


@pytest.mark.parametrize("name", [*shared_names("cases/*.log"), *shared_names("cases/rccl-*.json")])
def test_case(name):
    expected = json.loads(shared("cases/expected.json").read_text())[name]
    [result] = parse_log(shared(f"cases/{name}"))
    found = {"verdict": result.verdict, "rows": len(result.rows), "ranks": result.ranks}
    found["exit"] = int(result.verdict == "invalid")
    assert found == {key: expected.get(key, value) for key, value in found.items()}
    own_words = " ".join(
        re.sub(r"\(line \d+: .*", "", each) for each in result.reasons + result.notes
    ).lower()
    assert any(words in own_words for words in expected.get("cause_any", [""]))
    assert not [words for words in expected.get("cause_none", []) if words in own_words]
