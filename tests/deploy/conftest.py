import pytest

from tests.deploy.kit import Site


@pytest.fixture
def site(cluster, tmp_path):
    return Site(cluster, tmp_path)
