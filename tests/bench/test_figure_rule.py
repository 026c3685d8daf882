"""The one rule for whether a figure may be shown."""

from dataclasses import replace

import pytest

from clusterctl.model.result import INVALID, ONE_RANK, Result, Row
from clusterctl.store import codec

ROWS = (Row(1024, 10.0, 0.1, 0.1, 0), Row(1 << 20, 100.0, 10.5, 10.5, 0))
GOOD = Result("nccl-tests", "cuda", "broadcast", 2, "valid", rows=ROWS)


@pytest.mark.parametrize(
    ("changes", "withheld"),
    [
        ({}, None),
        ({"verdict": "unchecked"}, None),
        ({"ranks": None}, None),
        ({"verdict": "invalid"}, INVALID),
        ({"ranks": 1}, ONE_RANK),
        ({"ranks": 1, "verdict": "invalid"}, INVALID),
    ],
)
def test_figures_are_withheld_and_rows_are_kept(changes, withheld):
    result = replace(GOOD, **changes)
    assert result.withheld == withheld
    assert result.rows == ROWS
    assert (result.figures, result.peak) == (((), None) if withheld else (ROWS, ROWS[1]))


def test_a_stored_result_is_judged_again():
    stored = codec.dumps(GOOD).replace('"ranks":2', '"ranks":1')
    assert codec.loads(Result, stored).withheld == ONE_RANK
