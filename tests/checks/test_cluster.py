"""`health`, `inventory` and their steps on the test bed, where n2 has the stand-in's GPUs."""

import csv
import json

import pytest

from tests.support import CLUSTERCTL

pytestmark = pytest.mark.slow


def statuses(document):
    return {each["host"]: each["status"] for each in document["hosts"]}


def test_a_host_with_a_faulty_gpu(cluster, nvml, tmp_path):
    faults = tmp_path / "nvml"
    faults.write_text("1 remap_failed 1\n")
    cluster.clusterctl("down", host="n2")
    env = {"LD_LIBRARY_PATH": nvml, "NVML_STANDIN": faults}
    cluster.run("n2", [*CLUSTERCTL, "join", cluster.address], env=env)
    try:
        found = cluster.clusterctl_json("health", "--hosts", "n[1-2],n9", "--drain", expect=1)
        assert statuses(found).items() >= {("n2", "failed"), ("n9", "unknown")}
        assert statuses(found)["n1"] in ("ok", "warning")  # the kernel log is this machine's own
        drained = {each["name"]: each["drained"] for each in cluster.clusterctl_json("nodes")["nodes"]}
        assert [name for name, why in drained.items() if why] == ["n2"]
        assert "0000:1b:00.0" in drained["n2"]
        assert "left out n2: drained" in cluster.clusterctl("health").stdout

        cluster.clusterctl("inventory", "--hosts", "n[1-3]", "--csv", tmp_path / "parts.csv")
        rows = list(csv.DictReader((tmp_path / "parts.csv").open()))
        assert [each["host"] for each in rows if each["kind"] == "accelerator"] == ["n2"] * 4
        assert "n[1,3]\n" in cluster.clusterctl("inventory", "--hosts", "n[1-3]").stdout

        faults.write_text("2 heat hang\n")
        steps = [
            {"name": "health", "health": {"deadline": "6s"}, "drop_failed": True},
            {"name": "job", "run": ["true"]},
        ]
        (tmp_path / "p.yaml").write_text(json.dumps({"version": 1, "name": "t", "steps": steps}))
        health, job = cluster.clusterctl_json("apply", tmp_path / "p.yaml", "--hosts", "n[1-2]", expect=1)[
            "steps"
        ]
        assert "n2 failed: 0000:1c:00.0: NVML did not answer in 6 s" in health["error"]
        assert (job["status"], job["hosts"]) == ("ok", ["n1"])
    finally:
        cluster.clusterctl("nodes", "resume", "n2")
        cluster.clusterctl("down", host="n2")
