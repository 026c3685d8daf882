import pytest

from tests.topology.machines import Host, sample


@pytest.fixture
def without_nvml(monkeypatch):
    """So that a real GPU under the tests does not show through a simulated host."""
    import pynvml

    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)


@pytest.fixture
def server(tmp_path, without_nvml):
    return Host(tmp_path / "server", sample("nvlink-8gpu"), smt=64)
