"""A stock Ray cluster that someone else started. It runs only in the bed, which has no route out."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.bed import Bed
from tests.support import ROOT

pytestmark = pytest.mark.slow

OURS = (
    "clusterctl",
    "clustershell",
    "elftools",
    "jinja2",
    "mpi",
    "networkx",
    "prometheus",
    "pydantic",
    "rich",
)
THEIR_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "theirs"}
ADDRESS = ["--address", "n1:6400"]


def python_with_only_ray(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.lower().startswith(OURS) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


def start_stock_ray(bed, host, python, env, *flags):
    Path(bed.environ()["HOME"], "ray_bootstrap_config.yaml").write_text("{}")  # no cloud metadata probe
    flags += ("--node-ip-address", bed.ips[host], "--num-cpus=0", "--object-store-memory=83886080")
    argv = [python, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", *flags]
    # Its raylet gives its helpers 15 s to start. A session of its own gets it a fair share of a busy machine.
    with (bed.folder / f"{host}.log").open("w") as log:  # a pipe would stay open in its daemons
        done = bed.run(
            host,
            argv,
            env=env | {"PYTHONPATH": None},
            cwd="/",
            stdout=log,
            stderr=log,
            expect=None,
            start_new_session=True,
        )
    assert done.returncode == 0, Path(log.name).read_text()


def start_stock_head(bed, env):
    start_stock_ray(bed, "n1", sys.executable, env, "--head", "--port=6400", "--include-dashboard=false")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with Bed(2) as bed:
        bare = python_with_only_ray(tmp_path_factory.mktemp("bare"))
        bed.run("n2", [bare, "-c", "import clusterctl"], cwd="/", env={"PYTHONPATH": None}, expect=1)
        start_stock_head(bed, THEIR_TOKEN)
        start_stock_ray(bed, "n2", bare, THEIR_TOKEN | {"SITE": "theirs"}, f"--address={bed.ips['n1']}:6400")
        yield bed


def playbook(tmp_path, script):
    path = tmp_path / "playbook.yaml"
    path.write_text(json.dumps({"version": 1, "name": "t", "steps": [{"name": "s", "shell": script}]}))
    return path


def test_our_code_is_shipped_and_ranks_get_the_workers_environment(stock, tmp_path):
    path = playbook(tmp_path, f"env >{tmp_path}/$HOSTNAME")
    assert "needs a token" in stock.clusterctl("apply", path, *ADDRESS, expect=3).stderr
    stock.clusterctl("apply", path, *ADDRESS, env={"CLUSTERCTL_TOKEN": "theirs"})
    got = dict(line.partition("=")[::2] for line in (tmp_path / "n2").read_text().splitlines())
    assert got["SITE"] == "theirs"
    assert not [name for name in got if name.startswith("RAY_") or name in ("LD_PRELOAD", "PYTHONPATH")]


def test_what_a_worker_lacks_is_named(stock):
    (finding,) = (
        each
        for each in stock.clusterctl_json("doctor", *ADDRESS, env=THEIR_TOKEN)["findings"]
        if each["rule"] == "packages"
    )
    assert finding["hosts"] == ["n2"]
    assert "mpi4py" in finding["message"]
    done = stock.clusterctl(
        "apply", ROOT / "playbooks/allreduce.yaml", *ADDRESS, env=THEIR_TOKEN, expect=None
    )
    assert done.returncode
    assert any("n2" in line and "mpi4py" in line for line in (done.stdout + done.stderr).splitlines()), done


def test_another_ray_on_the_host_is_left_alone(stock, tmp_path):
    def theirs():
        return {each.pid for each in stock.processes("n1") if each.name in ("raylet", "gcs_server")}

    before = theirs()
    env = THEIR_TOKEN | {"RAY_ADDRESS": f"{stock.ips['n1']}:6400"}
    for command in (["apply", playbook(tmp_path, "true")], ["up"], ["apply", playbook(tmp_path, "true")]):
        document = stock.clusterctl_json(*command, env=env)
        assert [rank["host"] for step in document.get("steps", ()) for rank in step["ranks"]] in ([], ["n1"])
    stock.clusterctl("down")
    assert theirs() == before
    assert "2 hosts ready" in stock.clusterctl("nodes", *ADDRESS, env=THEIR_TOKEN).stdout


def test_join_refuses_a_cluster_that_up_did_not_start(stock):
    done = stock.clusterctl("join", "n1:6400", host="n2", env={"CLUSTERCTL_TOKEN": "theirs"}, expect=1)
    assert "did not start this cluster" in done.stderr


def test_a_cluster_without_a_token_works_despite_a_stray_one_of_rays(tmp_path):
    with Bed(1) as bed:
        start_stock_head(bed, {"RAY_AUTH_MODE": "disabled"})
        stray = {"RAY_AUTH_TOKEN": "of-some-other-cluster"}
        assert bed.clusterctl_json("apply", playbook(tmp_path, "true"), *ADDRESS, env=stray)["status"] == "ok"
        assert "asks for no token" in bed.clusterctl("nodes", *ADDRESS).stderr
        assert "unset it" in bed.clusterctl("nodes", *ADDRESS, env={"CLUSTERCTL_TOKEN": "x"}, expect=3).stderr
