"""Attaching, calls and locks. The local hosts share one runtime folder, so the lock tests use one of them."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clusterctl.fleet.agent import facts
from clusterctl.fleet.locks import HostsBusy
from clusterctl.model.errors import InputError, UnreachableError, WorkError


def refuse(what):
    raise InputError(f"no {what}", hint="a hint")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["gpu1", "gpu11"], "gpu11: not a member of the cluster\n  hint: did you mean 'gpu1'"),
        (["gpu1", "gpu2", "gpu3"], r"gpu\[2-3\]: its Ray node is dead\n  hint: .*--skip-unreachable"),
    ],
)
def test_an_unknown_or_dead_host_fails_unless_skipped(agents, names, message):
    fleet = agents.fleet("gpu1", "gpu2", "gpu3", dead=("gpu2", "gpu3"))
    with pytest.raises(UnreachableError, match=message):
        fleet.attach(names)
    attached = fleet.attach(names, skip_unreachable=True)
    assert ([host.name for host in attached.hosts], list(attached.left_out)) == (["gpu1"], names[1:])
    assert fleet.attach(names[1:], skip_unreachable=True).hosts == ()


def test_calls_answer_or_fail_host_by_host(fleet):
    answers = fleet.each(divmod, {"a": (7, 2), "b": (7, 0)})
    assert answers.values == {"a": (3, 1)}
    assert str(answers.errors["b"]).startswith("b: ZeroDivisionError")
    with pytest.raises(InputError, match="a,b: no luck\n  hint: a hint"):
        fleet.each(refuse, ["a", "b"], "luck").all()


def test_a_call_that_hangs_times_out_or_is_cancelled_and_blocks_no_other(fleet):
    with pytest.raises(WorkError, match=r"a: no answer in 0\.1 s"):
        fleet.each(time.sleep, ["a"], 2, timeout_s=0.1).all()
    cancel = threading.Event()
    threading.Timer(0.3, cancel.set).start()
    assert fleet.each(time.sleep, ["a"], 30, cancel=cancel).reasons == {"a": ["interrupted"]}
    assert fleet.each(os.getpid, ["a"]).all() == {"a": os.getpid()}


def test_site_settings_come_from_nccl_conf_and_the_environment(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "sys/class/kfd").mkdir(parents=True)
    (tmp_path / "etc/nccl.conf").write_text("NCCL_A=system\nNCCL_B=system\n# NCCL_D=off\nexport NCCL_E=1\n")
    (tmp_path / "etc/rccl.conf").write_text("NCCL_IB_HCA==mlx5_0\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_B=user\nNCCL_C=user\n")
    env = {"HOME": str(tmp_path), "NCCL_C": "env", "CUDA_VISIBLE_DEVICES": "2,3", "OTHER": "x"}
    assert facts.site_env(env, tmp_path) == {
        "NCCL_A": "system",
        "NCCL_B": "user",
        "NCCL_C": "env",
        "NCCL_IB_HCA": "=mlx5_0",
        "CUDA_VISIBLE_DEVICES": "2,3",
    }


def take(fleet, host="a", **options):
    with fleet.exclusive([host], **options):
        return True


def test_a_lock_names_its_holder_is_reentrant_and_holds_between_agents(agents):
    first, second = agents.fleet("a", run_id="first"), agents.fleet("other", run_id="second")
    with first.exclusive(["a"]):
        assert take(first)
        with pytest.raises(
            HostsBusy, match=rf"other: in use by run first \(a test\) of .*pid {os.getpid()}"
        ) as busy:
            take(second, "other")
        assert list(busy.value.holders) == ["other"]
        assert take(second, "other", name="rollout:/opt/ops" + "x" * 400)
    assert take(second, "other")


def test_a_wait_ends_with_the_lock_the_deadline_or_a_cancel(agents):
    first, second = agents.fleet("a", run_id="first"), agents.fleet("a", run_id="second")
    cancel, waiting = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        with first.exclusive(["a"]):
            with pytest.raises(HostsBusy):
                take(second, wait_s=0.2)
            with pytest.raises(HostsBusy):
                take(second, wait_s=600, cancel=cancel, on_wait=lambda text: cancel.set())
            later = pool.submit(take, second, wait_s=60, on_wait=lambda text: waiting.set())
            assert waiting.wait(60)
            assert not later.done()
        assert later.result()
