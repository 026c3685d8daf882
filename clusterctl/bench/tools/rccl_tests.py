"""rccl-tests, for AMD and Hygon: nccl-tests' flags and table."""

from dataclasses import replace

from clusterctl.bench.tools import nccl_tests

TOOL = replace(
    nccl_tests.TOOL,
    name="rccl-tests",
    device="rocm",
    folders=("/opt/rccl-tests/build", "/opt/rocm/bin", "/opt/dtk/bin", "/usr/local/rccl-tests/build"),
)
