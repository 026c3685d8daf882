"""The real OSU benchmarks, at sizes over their default memory limit."""

import os
from pathlib import Path

import pytest

from tests.support import ROOT, clusterctl_json, need


@pytest.mark.slow
@pytest.mark.parametrize("collective", ["broadcast", "all_gather"])
def test_osu_runs_past_its_default_memory_limit(tmp_path, collective):
    prefix = Path(os.environ.get("OSU_PREFIX", ROOT / ".cache/mvapich"))
    need(prefix.exists(), "needs OSU_PREFIX: a conda-forge environment with mvapich, which holds OSU")
    playbook = tmp_path / "osu.yaml"
    playbook.write_text(f"""
version: 1
name: osu
steps:
  - name: large
    ranks: {{per_host: 2, mpirun: {prefix}/bin/mpiexec}}
    bench:
      tool: osu
      path: {prefix}/libexec/osu-micro-benchmarks/mpi/collective
      collective: {collective}
      sizes: {{from: 512M, to: 1G}}
      iters: 1
      warmup: 1
      check: false
""")
    result = clusterctl_json("apply", playbook)["steps"][0]["result"]
    assert result["verdict"] == "unchecked"
    assert [row["size_bytes"] for row in result["rows"]] == [512 << 20, 1 << 30]
