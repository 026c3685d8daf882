"""The controller is really killed. Gates, scripts, slow links and stopped agents hold it in each phase."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.deploy.kit import Site, column, content, library, tree
from tests.support import CLUSTERCTL, wait_until

pytestmark = pytest.mark.slow

BLOB_BYTES = 40 << 20
# Waits wherever the file "hold-HOST-VERSION" exists, and then fails if "fail" does.
GATE = """echo "$host $version" >>gated
if [ -e hold-$host-$version ]; then
    touch held
    while [ -e hold-$host-$version ]; do sleep 0.05; done
    [ ! -e fail ]
fi
echo '{"ms": 1}'"""


def step(site, **keys):
    compare = [{"step": "check", "metric": "ms", "max": "100%"}]
    return site.step("v2", gate=[site.gate(GATE)], compare=compare, **keys)


def hold(site, place, *earlier):
    tree(site.folder, {f"hold-{place}": ""})
    controller = site.start(*map(site.step, earlier), step(site))
    wait_until((site.folder / "held").exists, 120, f"the gate at {place}")
    return controller


def journal(site, host):
    return json.loads(site.path(host, ".clusterctl/journal.json").read_text())


def in_transfer(site):
    tree(site.folder / "v2", {"version": "v2", "blob": os.urandom(BLOB_BYTES)})
    site.bed.throttle("n1", "200mbit")
    controller = site.start(step(site))
    wait_until(
        lambda: any(path.stat().st_size for path in site.path("n3", ".clusterctl").glob("incoming/*/blob")),
        120,
    )
    return controller


def in_compatibility_check(site):
    library(tree(site.folder / "v2", {"version": "v2"}) / "libop.so", "int op(void) { return 2; }")
    tree(site.folder, {"set_env.sh": f"touch {site.folder}/held; sleep 600"})
    controller = site.start(step(site), source=site.folder / "set_env.sh")
    wait_until((site.folder / "held").exists, 120)
    return controller


def in_soak(site):
    controller = site.start(step(site, soak="10m"))
    wait_until(lambda: site.versions()[0] == "v2", 120)
    return controller


def with_the_canary_stopped(site, *, fail):
    """The last gate ends while n2's agent stands still, so only the others hear what comes next."""
    site.hosts = ["n2", "n1", "n3"]
    controller = hold(site, "n3-v2")
    site.bed.kill("n2", "ray::Agent", signal.SIGSTOP)
    tree(site.folder, {"fail": ""} if fail else {})
    (site.folder / "hold-n3-v2").unlink()
    wait_until(lambda: journal(site, "n3")["pending"] is None and journal(site, "n1")["pending"] is None, 120)
    return controller


PHASES = {
    # name: how to get there, and the versions that are live then
    "transfer": (in_transfer, "v1 v1 v1"),
    "check": (in_compatibility_check, "v1 v1 v1"),
    "soak": (in_soak, "v2 v1 v1"),
    "canary's gate": (lambda site: hold(site, "n1-v2"), "v2 v1 v1"),
    "between waves": (lambda site: hold(site, "n3-v1"), "v2 v1 v1"),
    "last gate": (lambda site: hold(site, "n3-v2"), "v2 v2 v2"),
    "rollback": (lambda site: with_the_canary_stopped(site, fail=True), "v2 v1 v1"),
    "commit": (lambda site: with_the_canary_stopped(site, fail=False), "v2 v2 v2"),
}


@pytest.mark.timeout(900)
def test_killed_in_any_phase_every_host_is_whole_and_the_next_apply_converges(cluster, tmp_path):
    """One test, so that the locks of each killed controller lapse while the next is at work."""
    sites = {name: Site(cluster, tmp_path / str(index)) for index, name in enumerate(PHASES)}
    first = Site(cluster, tmp_path / "first")
    first.apply(*(first.step("v1", into=site.into) for site in sites.values()))
    for name, (reach, expected) in PHASES.items():
        site = sites[name]
        controller = reach(site)
        controller.kill()
        controller.wait()
        assert site.versions() == expected.split(), name
        cluster.reset()
        for host, version in zip(site.hosts, site.versions(), strict=True):
            source = (first if version == "v1" else site).folder / version
            assert content(site.path(host, "current").resolve()) == content(source), (name, host)
        for path in [*site.folder.glob("hold-*"), *site.folder.glob("fail"), *site.folder.glob("gated")]:
            path.unlink()

    steps = [step(site, **{"from": site.folder / "v2"}) | {"hosts": site.hosts} for site in sites.values()]
    resumed = dict(zip(PHASES, first.apply(*steps), strict=True))
    for name, site in sites.items():
        assert site.versions() == ["v2"] * 3, name
        assert all(len(journal(site, host)["history"]) == 2 for host in site.hosts), name
    assert column(resumed["transfer"], "sent_bytes")[2] < BLOB_BYTES
    assert all(column(resumed[name], "sent_bytes") == [0] * 3 for name in list(PHASES)[1:])
    # A host that was switched and never gated is measured and gated now; one that passed is left alone.
    assert sites["soak"].lines("gated")[:2] == ["n1 v1", "n1 v2"]
    assert sorted(sites["last gate"].lines("gated")) == ["n2 v1", "n2 v2", "n3 v1", "n3 v2"]
    assert resumed["last gate"]["status"] == "ok"
    assert {each["status"] for each in first.apply(*steps)} == {"unchanged"}


def test_ctrl_c_rolls_back(site):
    controller = hold(site, "n3-v2", "v1")
    controller.send_signal(signal.SIGINT)
    shipped = json.loads(controller.communicate(timeout=120)[0])["steps"][-1]
    assert (controller.returncode, column(shipped, "state")) == (130, ["rolled_back"] * 3)
    assert site.versions() == ["v1"] * 3


def test_a_crashed_agent_is_restored_and_a_cut_host_is_named(site):
    controller = hold(site, "n3-v2", "v1")
    site.bed.kill("n2", "ray::Agent")
    site.bed.cut("n3")
    shipped = json.loads(controller.communicate(timeout=240)[0])["steps"][-1]
    assert column(shipped, "state") == ["rolled_back", "rolled_back", "unrestored"], shipped["error"]
    assert "n3: COULD NOT BE RESTORED" in shipped["error"]
    assert site.versions() == ["v1", "v1", "v2"]


def test_one_rollout_at_a_time_and_undo_of_a_killed_one(site):
    controller = hold(site, "n1-v2", "v0", "v1")
    refused = site.ship("v3", into=f"{site.into}/.", expect=1)
    assert "another rollout into" in refused["error"] and "is in progress" in refused["error"]
    controller.kill()
    rows = site.rollout("status")["deployments"]
    assert [row["state"] for row in rows] == ["unfinished", "live", "live"]
    assert len({row["run"] for row in rows}) == 1  # one run made all three rollouts
    assert site.rollout("undo")["steps"][0]["hosts"] == ["n1"]
    assert site.versions() == ["v1"] * 3  # the hosts that it never reached did not go back to v0


@pytest.mark.parametrize("pause_s", [0.002, 0.1])
def test_ctrl_c_pressed_again_and_again_still_rolls_back_and_says_so(site, pause_s):
    old = column(site.ship("v1"), "release")[0]
    tree(site.folder, {"hold-n3-v2": ""})
    argv = [*CLUSTERCTL, "apply", site.playbook(step(site))]
    controller = site.bed.popen("n1", argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until((site.folder / "held").exists, 120)
    while controller.poll() is None:
        controller.send_signal(signal.SIGINT)
        time.sleep(pause_s)
    said = controller.stdout.read()
    assert site.versions() == ["v1"] * 3, said
    assert f"n[1-3]: rolled back to {old}" in said and "apply again" in said, said
    assert site.bed.clusterctl_json("runs", "show", "last", expect=None)["run"] in said.splitlines()[-1], said
    assert "Traceback" not in said
    assert said.count("the rollout is stopping") <= 1


@pytest.mark.parametrize("verb", ["build", "rollout"])
def test_sigterm_is_heard_while_hosts_are_probed(site, verb):
    library(site.folder / "v2/libop.so", "int op(void) { return 2; }")
    tree(site.folder, {"set_env.sh": f"touch {site.folder}/held; sleep 600"})
    build = {"name": "make", "build": {"name": "op", "source": "v2", "cmake": {}}}
    controller = site.start(build if verb == "build" else site.step("v2"), source=site.folder / "set_env.sh")
    wait_until((site.folder / "held").exists, 120)
    controller.terminate()
    assert json.loads(controller.communicate(timeout=60)[0])["state"] == "interrupted"
    assert (controller.returncode, site.versions()) == (130, [None] * 3)
