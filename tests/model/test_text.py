import pytest

from clusterctl.model.text import decode

TEXT = "# größe 大小\nrow 1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(encoding):
    assert decode(TEXT.replace("\n", "\r\n").encode(encoding)) == TEXT


@pytest.mark.parametrize("hole", [4, 5, 63, 100_001])
def test_a_log_that_starts_with_a_hole_is_not_wide_text(hole):
    assert decode(bytes(hole) + TEXT.encode()).lstrip("\0") == TEXT
