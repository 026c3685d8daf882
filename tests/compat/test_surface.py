"""All that a released version offered to programs is still offered."""

import json

import pytest

from tests.compat.surface import AREAS, HERE

RELEASES = [json.loads(path.read_text()) for path in HERE.glob("surface-*.json")]


@pytest.mark.parametrize(
    "area", [pytest.param(area, marks=[pytest.mark.slow] * (area in ("offline", "live"))) for area in AREAS]
)
def test_nothing_released_is_gone(area, tmp_path):
    released = {line for release in RELEASES for line in release[area]}
    assert released
    assert sorted(released - set(AREAS[area](tmp_path))) == []
