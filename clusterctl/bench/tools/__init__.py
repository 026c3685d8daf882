"""One module per benchmark tool: its flags, launcher and environment, and any format of its own."""

from clusterctl.bench.tools import hccl_test, mpi, nccl_tests, osu, rccl_tests, torch

TOOLS = {
    tool.name: tool
    for tool in (nccl_tests.TOOL, rccl_tests.TOOL, hccl_test.TOOL, osu.TOOL, torch.TOOL, mpi.TOOL)
}
