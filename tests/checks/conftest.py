import pytest

from tests.checks.hosts import MadeUpHost, build_nvml


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def host(tmp_path):
    return MadeUpHost(tmp_path / "host")


@pytest.fixture
def three(tmp_path):
    return [MadeUpHost(tmp_path / f"h{number}") for number in (1, 2, 3)]
