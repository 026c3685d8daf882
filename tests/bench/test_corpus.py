"""Real logs, against what was read off them."""

import json
from collections import Counter

import pytest

from clusterctl.bench.logs import parse_log
from tests.support import shared, shared_names


def fitting_verdict(expected):
    if not expected["complete"] or expected.get("out_of_bounds") or expected.get("lone_rank0_processes"):
        return "invalid"
    return "unchecked" if expected["wrong_total"] is None else "valid"


@pytest.mark.parametrize("name", shared_names("corpus/logs/*.txt"))
def test_log(name):
    expected = json.loads(shared("corpus/logs/expected.json").read_text())[name]
    path = shared(f"corpus/logs/{name}")
    if expected["tool"] == "perftest":
        assert {result.tool for result in parse_log(path)} == {"perftest"}  # see test_perftest.py
        return
    results = parse_log(path)
    if expected.get("nonstock_format") and not results[0].rows:
        assert "cannot be read" in results[0].reasons[0]
        return
    for result, run in zip(results, expected.get("runs", [expected]), strict=True):
        counts = [row.wrong for row in result.rows if row.wrong is not None]
        assert (result.tool, result.ranks, len(result.rows)) == (expected["tool"], run["ranks"], run["rows"])
        printed = [row.busbw for row in result.rows if row.busbw is not None]
        assert max(printed, default=None) == run["peak_busbw"]
        assert not [reason for reason in result.reasons if "cannot reach" in reason]
        assert (sum(counts) if counts else None) == run["wrong_total"]
        assert result.collective == (run["collective"] if expected["collective_named_in_file"] else "unknown")
        assert result.verdict == fitting_verdict(run)


def test_pairwise_runs_that_stopped_are_the_invalid_ones():
    verdicts = Counter(
        (result.collective, result.verdict)
        for path in shared("corpus/pairwise/faulty").iterdir()
        for result in parse_log(path)
    )
    assert verdicts["alltoall", "valid"] == 134
    assert (verdicts["alltoall", "invalid"], verdicts["sendrecv", "invalid"]) == (2, 3)
