"""What the docs tell a user to set, where a mistake would fail in silence."""

import json
import re

import pytest

from tests.support import ROOT, clusterctl


@pytest.mark.slow
def test_the_hpcx_wrapper_loads_hpcx(tmp_path):
    """HPC-X's script only defines the function that sets its variables."""
    (tmp_path / "hpcx-init.sh").write_text("hpcx_load() { export HPCX_MPI_DIR=/hpcx/ompi; }\n")
    wrapper = re.search(r"```sh\n(source /opt/hpcx/.*?)```", (ROOT / "docs/launching.md").read_text(), re.S)[
        1
    ]
    (tmp_path / "hpcx.sh").write_text(wrapper.replace("/opt/hpcx", str(tmp_path)))
    step = {"name": "a", "source": str(tmp_path / "hpcx.sh"), "shell": '[ "$HPCX_MPI_DIR" = /hpcx/ompi ]'}
    (tmp_path / "hpcx.yaml").write_text(json.dumps({"version": 1, "steps": [step]}))
    clusterctl("apply", tmp_path / "hpcx.yaml")


def test_the_tuner_file_is_shown_with_the_plugin_that_reads_it():
    assert re.search(
        r"NCCL_TUNER_PLUGIN=\S*libnccl-tuner-example\.so NCCL_TUNER_CONFIG_FILE=",
        (ROOT / "docs/tuning.md").read_text(),
    )
