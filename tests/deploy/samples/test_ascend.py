"""The Ascend playbooks: as plans, and around a stand-in project. Nothing here has CANN."""

import sys
from pathlib import Path

import pytest

from tests.deploy.samples.applying import PLAYBOOKS, apply, flags, named
from tests.support import clusterctl_json, need_program

ROLLOUT = PLAYBOOKS / "operator-rollout-ascend.yaml"
PROJECT = Path(__file__).parent / "staged"
SET_ENV = "/usr/local/Ascend/ascend-toolkit/set_env.sh"
TBE = "packages/vendors/*/op_impl/ai_core/tbe"


def plan(playbook, **settings):
    return clusterctl_json("plan", playbook, "--offline", "--hosts", "npu[1-2]", *flags(**settings))


@pytest.mark.parametrize(
    ("settings", "defines", "library", "socs"),
    [
        (
            {"socs": "ascend910b,ascend310p"},
            {"-DUSE_ARCH35=OFF", "-DASCEND_COMPUTE_UNIT=ascend910b;ascend310p"},
            "libcust_opapi.so",
            ["ascend910b", "ascend310p"],
        ),
        (
            {"socs": "ascend950", "arch35": "true"},
            {"-DUSE_ARCH35=ON", "-DASCEND_COMPUTE_UNIT_ARCH35=ascend950"},
            "libcust_opapi_arch35.so",
            ["ascend950"],
        ),
    ],
)
def test_the_staged_build_as_a_plan(settings, defines, library, socs):
    details = named(plan(ROLLOUT, source=PROJECT, check="/check.py", **settings), "compile")["details"]
    commands = [step["ranks"][0] for step in details["steps"]]
    assert [each["argv"][1] for each in commands] == ["-S", "--build", "--install"] * 2
    assert all(each["source"] == [SET_ENV] for each in commands)
    for stage, configure in enumerate(commands[::3]):
        assert {*defines, f"-DBUILD_STAGE={stage}"} <= set(configure["argv"])
    per_soc = [f"{TBE}/{part}/{soc}" for part in ("config", "kernel") for soc in socs]
    assert details["outputs"] == [f"packages/vendors/*/op_api/lib/{library}", *per_soc]


def test_the_launch_with_rank_and_size_as_a_plan():
    planned = plan(PLAYBOOKS / "c10d-allreduce-ascend.yaml", per_host=8)
    assert "-DBACKEND=hccl" in named(planned, "compile")["details"]["steps"][0]["ranks"][0]["argv"]
    ranks = named(planned, "allreduce")["ranks"]
    seen = [(each["host"], *(each["env"][name] for name in ("RANK", "LOCAL_RANK", "SIZE"))) for each in ranks]
    assert seen == [(f"npu{n // 8 + 1}", str(n), str(n % 8), "16") for n in range(16)]
    assert all(each["source"] == [SET_ENV] for each in ranks)


@pytest.fixture
def stand_in(cluster, tmp_path):
    need_program("cmake")
    (tmp_path / "set_env.sh").write_text(f"export ASCEND_HOME_PATH={tmp_path}\n")
    (tmp_path / "check.py").write_text("import os; print('found', os.environ['ASCEND_CUSTOM_OPP_PATH'])")
    fixed = {"source": PROJECT, "cann": tmp_path, "check": tmp_path / "check.py", "python": sys.executable}
    into = cluster.private / tmp_path.name
    return lambda **settings: apply(cluster, ROLLOUT, "n1", into=into, **fixed, **settings)


@pytest.mark.slow
def test_a_soc_that_was_silently_skipped_fails_the_build(stand_in):
    run, _ = stand_in(socs="ascend910b,ascend910", expect=1)
    lacking = f"lacks these outputs: {TBE}/config/ascend910, {TBE}/kernel/ascend910\n"
    assert lacking in named(run, "compile")["error"]
    assert named(named(run, "compile"), "build stage 1")["status"] == "ok"


@pytest.mark.slow
def test_the_gate_finds_the_arch35_vendor_tree(stand_in):
    run, printed = stand_in(socs="ascend950", arch35="true")
    (placed,) = named(run, "ship")["deployments"]
    assert (
        f"found {placed['into']}/releases/{placed['release']}/packages/vendors/customize_arch35\n" in printed
    )
