"""`bench: {tool: site-nccl}` is a site's build of nccl-tests, with its own program names."""

from dataclasses import replace

from clusterctl.bench.tools.nccl_tests import NCCL_TESTS

SITE_NCCL = replace(
    NCCL_TESTS,
    name="site-nccl",
    programs={collective: f"site_{program}" for collective, program in NCCL_TESTS.programs.items()},
    folders=("/opt/site/bin",),
)
