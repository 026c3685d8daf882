"""Rollouts on the test bed."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.deploy.kit import column, content, library, tree
from tests.support import ROOT, download

pytestmark = pytest.mark.slow

VENDOR_WHEEL = "mx-driving==26.2.0.post2"


def test_waves_then_nothing_then_undo(site):
    gate = [site.gate('echo "$host $version" >>gated')]
    first = site.ship("v1", gate=gate)
    assert (first["status"], column(first, "state"), column(first, "sent_bytes")) == (
        "ok",
        ["live"] * 3,
        [6] * 3,
    )
    assert [step["hosts"] for step in first["steps"]] == [["n1"], ["n2", "n3"]]
    assert site.path("n2", "current").readlink() == Path("releases", first["deployments"][0]["release"])
    assert content(site.path("n2", "current").resolve()) == content(site.folder / "v1")

    again = site.ship("v1", gate=gate)
    assert (again["status"], column(again, "sent_bytes"), len(site.lines("gated"))) == (
        "unchanged",
        [0] * 3,
        3,
    )
    refusal = site.bed.clusterctl("rollout", "undo", site.into, expect=1)
    assert "n[1-3]: it has no earlier release" in refusal.stderr

    site.ship("v2")
    assert site.versions() == ["v2"] * 3
    undone = site.rollout("undo")["steps"][0]
    assert site.versions() == ["v1"] * 3
    assert column(undone, "release") == column(first, "release")
    metrics = site.bed.clusterctl("metrics").stdout.splitlines()
    ours = [line for line in metrics if str(site.into) in line and 'host="n2"' in line]
    assert any(first["deployments"][0]["release"] in line for line in ours), ours
    assert any("rolled_back" in line and line.endswith(" 1.0") for line in ours), ours


def test_a_failure_in_the_last_wave_restores_every_host_and_a_retry_sends_nothing(site):
    gate = [site.gate("[ $host != n3 ] || [ -e mended ] || { echo wrong answer >&2; exit 3; }")]
    v1, v2 = (site.step(version, gate=gate, waves=[1, 2, "100%"]) for version in ("v1", "v2"))
    first, look, old, failed = site.ship_each(v1, site.holds(None), site.step("v1"), v2)
    assert look["status"] == "ok"  # there was no release before
    assert "wrong answer" in first["error"] and "n[1-3]: rolled back to no release" in first["error"]
    assert (old["status"], column(old, "sent_bytes")) == ("ok", [0] * 3)
    assert site.versions() == ["v1"] * 3
    assert (column(failed, "state"), column(failed, "release")) == (
        ["rolled_back"] * 3,
        column(old, "release"),
    )


def test_halt_leaves_the_hosts_and_the_next_apply_goes_on(site):
    gate = [site.gate("echo $host >>gated; [ $host != n2 ] || [ -e mended ]")]
    keys = {"gate": gate, "waves": [1, 2, 3], "on_failure": "halt"}
    assert column(site.ship("v1", expect=1, **keys), "state") == ["live", "failed", "pending"]
    assert site.versions() == ["v1", "v1", None]
    states = [row["state"] for row in site.rollout("status", "--check", expect=1)["deployments"]]
    assert states == ["unfinished", "halted", "none"]
    (site.folder / "mended").touch()
    assert site.ship("v1", **keys)["status"] == "ok"
    assert site.lines("gated") == ["n1", "n2", "n2", "n3"]


def test_a_host_that_cannot_be_restored_is_named(site):
    lose = 'rm -r "$(dirname "$(grep -l v1 "$INTO"/releases/*/version)")"'
    gate = [site.gate(f"[ $host = n1 ] || {{ [ $host = n3 ] || {lose}; false; }}")]
    _, failed = site.ship_each(site.step("v1"), site.step("v2", gate=gate))
    assert column(failed, "state") == ["rolled_back", "unrestored", "rolled_back"]
    assert "n2: COULD NOT BE RESTORED" in failed["error"]
    assert site.versions() == ["v1", "v2", "v1"]


def test_each_host_is_compared_with_its_own_earlier_measurement(site):
    """n2 is ten times slower than n1 throughout, which is no fault; n3 slows down with v2, which is."""
    script = """case $host-$version in n2-*) ms=100;; n3-v2) ms=12;; *) ms=10;; esac
        echo warming up; printf '{%s: {"ms": %d}}\\n' '"sum"' $ms"""
    keys = {
        "gate": [site.gate(script, "speed")],
        "compare": [{"step": "speed", "metric": "sum.ms", "max": "110%"}],
    }
    first, failed = site.ship_each(site.step("v1", **keys), site.step("v2", **keys))
    assert first["status"] == "ok" and "sum.ms was not compared on n1" in first["warnings"][0]
    assert [check["passed"] for check in failed["checks"]] == [True, True, False]
    assert "sum.ms on n3 went from 10 to 12 (120.0%; wanted at most 110%)" in failed["error"]
    assert site.versions() == ["v1"] * 3


def test_an_old_release_that_cannot_be_measured_stops_the_rollout_unless_that_is_optional(site):
    site.hosts = ["n1"]
    gate, rule = (
        [site.gate("[ $version = v2 ]; echo '{\"x\": 1}'")],
        {"step": "check", "metric": "x", "min": "90%"},
    )
    strict, lenient = (
        site.step("v2", gate=gate, compare=[rule | {"optional": each}]) for each in (False, True)
    )
    _, failed, look, passed = site.ship_each(site.step("v1"), strict, site.holds("v1"), lenient)
    assert "cannot measure the old release" in failed["error"] and look["status"] == passed["status"] == "ok"
    assert "cannot measure the old release" in passed["warnings"][0] and site.versions() == ["v2"]


def test_a_real_benchmark_is_compared_across_the_switch(site):
    site.hosts = ["n1"]
    bench = {
        "name": "mpi",
        "bench": {"collective": "all_reduce", "tool": "mpi", "sizes": {"from": "1K", "to": "2K"}},
    }
    rules = [{"step": "mpi", "metric": "time", "at": "1K", "min": each} for each in ("0.00001%", "999999%")]
    _, failed = site.ship_each(site.step("v1"), site.step("v2", gate=[bench], compare=rules))
    assert [step["name"] for step in failed["steps"]] == ["mpi (before)", "mpi"]
    assert [check["passed"] for check in failed["checks"]] == [True, False]
    assert failed["checks"][0]["value"] == failed["steps"][1]["result"]["rows"][0]["time_us"]


def test_drift_is_found_and_mended(site):
    site.ship("v1")
    site.path("n2", "current/data/twice").write_text("XXXX")
    site.path("n2", "current/stray.so").touch()
    site.path("n3", "current").unlink()
    rows = site.rollout("status")["deployments"]
    assert [row["state"] for row in rows] == ["live", "drifted", "drifted"]
    assert rows[1]["drift"] == ["data/twice is modified", "stray.so was added"]
    assert "on n2: data/twice is modified" in site.bed.clusterctl("rollout", "status").stdout
    mended = site.ship("v1", gate=[site.gate("echo $host >>gated")])
    assert (mended["status"], column(mended, "sent_bytes"), site.lines("gated")) == (
        "ok",
        [0, 4, 0],
        ["n2", "n3"],
    )
    assert all(
        content(site.path(host, "current").resolve()) == content(site.folder / "v1") for host in site.hosts
    )


def test_a_process_keeps_its_library_across_switches_and_pruning(site):
    site.hosts = ["n2"]
    for number in range(1, 5):
        library(site.folder / f"v{number}/lib/libop.so", f"int answer(void) {{ return {number}; }}")

    def ship(*versions):
        return [
            column(step, "release")[0] for step in site.apply(*(site.step(each, keep=2) for each in versions))
        ]

    program = (
        "import ctypes, sys\nop = ctypes.CDLL('libop.so')\nfor _ in sys.stdin: print(op.answer(), flush=True)"
    )
    argv = ["sh", "-c", '. "$0/current/env.sh"; exec "$@"', site.into, sys.executable, "-c", program]
    releases = ship("v1")
    job = site.bed.popen("n2", argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    job.stdin.write("\n")
    assert job.stdout.readline() == "1\n"
    releases += ship("v2", "v3", "v4")
    assert (job.communicate("\n", timeout=60)[0], job.returncode) == ("1\n", 0)
    assert site.bed.run("n2", argv, input="\n").stdout == "4\n"
    assert {path.name for path in site.path("n2", "releases").iterdir()} == set(releases) - {releases[1]}


def test_a_library_that_one_host_lacks_stops_the_rollout_before_any_switch(site):
    vendor = library(site.folder / "vendor/libsite.so", "int site(void) { return 1; }")
    library(
        site.folder / "v1/lib/libop.so",
        "int site(void); int op(void) { return site(); }",
        f"-L{vendor.parent}",
        "-lsite",
    )
    tree(site.folder, {"set_env.sh": f"[ $(hostname) = n3 ] || export LD_LIBRARY_PATH={vendor.parent}\n"})
    failed = site.apply(site.step("v1"), source=site.folder / "set_env.sh", expect=1)[0]
    assert "\nn3: lib/libop.so needs libraries that are not found: libsite.so\n" in failed["error"]
    assert site.versions() == [None] * 3


def test_a_full_disk_leaves_the_live_release(site):
    site.bed.run("n2", ["sh", "-ec", 'mkdir "$0"; mount -t tmpfs -o size=1m small "$0"', site.into])
    tree(site.folder / "v2", {"version": "v2", "big": bytes(2 << 20)})
    *_, failed = site.ship_each(site.step("v0"), site.step("v1"), site.step("v2"))
    assert "n2: " in failed["error"] and "the disk is full" in failed["error"]
    assert site.bed.run("n2", ["cat", site.into / "current/version"]).stdout == "v1"

    site.bed.run("n2", ["cp", "/dev/zero", site.into / "filler"], expect=1)
    site.rollout("undo")
    assert site.bed.run("n2", ["cat", site.into / "current/version"]).stdout == "v0"
    assert site.rollout("status", "--check")["deployments"][1]["previous"] is None
    site.bed.run("n2", ["rm", site.into / "filler"])
    fill = site.gate('[ $host != n2 ] || cat /dev/zero >"$INTO/filler"')  # going back needs no space
    _, filled = site.ship_each(site.step("v1"), site.step("v3", gate=[fill]))
    assert column(filled, "state") == ["rolled_back"] * 3
    assert site.bed.run("n2", ["cat", site.into / "current/version"]).stdout == "v1"
    assert [row["state"] for row in site.rollout("status", "--check")["deployments"]] == ["live"] * 3
    site.bed.run("n2", ["umount", site.into])


def test_hosts_that_share_the_destination_are_refused(site):
    site.into = site.folder / "nfs"
    shared, apart = site.ship_each(site.step("v1"), site.step("v1", into=f"{site.into}/{{{{ host.name }}}}"))
    assert "n[1-3] share the folder" in shared["error"] and apart["status"] == "ok"
    assert not (site.into / "current").is_symlink()
    assert (site.into / "n3/current/version").read_text() == "v1"


def _vendor_wheel():
    cache = ROOT / ".cache/wheels"
    if not list(cache.glob("mx_driving-*.whl")):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--retries=1"]
        download(VENDOR_WHEEL, *command, "--python-version=3.11", "--dest", cache, VENDOR_WHEEL)
    return next(cache.glob("mx_driving-*.whl"))


def test_a_real_ascend_vendor_tree_arrives_byte_for_byte(site):
    wheel, prefix = _vendor_wheel(), "mx_driving/packages/"
    site.hosts = ["n1", "n2"]
    keys = {"from": wheel, "subdir": prefix}
    cann = ["libascendcl.so", "libnnopbase.so", "libopapi.so", "libexe_graph.so", "libregister.so"]
    refused, shipped = site.ship_each(
        site.step("v1", **keys), site.step("v1", compat={"allow_missing": cann}, **keys)
    )
    assert "libascendcl.so" in refused["error"] and shipped["status"] == "ok"
    assert any("ascend310p, ascend910_93, ascend910b" in warning for warning in shipped["warnings"])
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith(prefix) and not name.endswith("/")]
        wanted = {name.removeprefix(prefix): archive.read(name) for name in names}
    assert len(wanted) > 1000
    assert all(content(site.path(host, "current").resolve()) == wanted for host in site.hosts)
    script = '. "$0/current/env.sh"; printenv ASCEND_CUSTOM_OPP_PATH'
    found = site.bed.run(
        "n2", ["sh", "-c", script, site.into], env={"ASCEND_CUSTOM_OPP_PATH": "/other"}
    ).stdout
    assert found == f"{site.into}/releases/{shipped['deployments'][0]['release']}/vendors/customize:/other\n"


def test_plan_shows_the_waves_that_apply_runs_when_some_hosts_have_the_release(site):
    tree(site.folder, {"src/version": "built"})
    steps = [{"name": "copy", "run": ["cp", "version", "{{ build.out }}"]}]
    build = {
        "name": "make",
        "build": {"name": "op", "source": "src", "steps": steps, "builder": "N2.corp.example"},
    }
    gate = [{"name": "check", "run": ["test", "-e", "{{ rollout.current }}/version"]}]
    built = {"name": "op", "rollout": {"artifact": "op", "into": f"{site.into} built", "gate": gate}}
    playbook = [build, built, site.step("v1", gate=gate)]
    assert site.apply(*playbook)[0]["builds"][0]["builder"] == "n2"
    site.path("n3", "current/version").write_text("changed")
    site.hosts = site.bed.hosts
    planned = [
        step["details"] for step in site.bed.clusterctl_json("plan", site.playbook(*playbook))["steps"]
    ]
    assert [(each["up_to_date"], each["waves"]) for each in planned[1:]] == [
        ("n[1-3]", ["n4", "n5"]),
        ("n[1-2]", ["n3", "n[4-5]"]),
    ]
    gated = [[each["hosts"] for each in step["steps"]] for step in site.apply(*playbook)[1:]]
    assert gated == [[["n4"], ["n5"]], [["n3"], ["n4", "n5"]]]


def test_version_names_and_mixed_releases(site, tmp_path):
    def versions(**options):
        rows = site.rollout("status", "--check", "--same", **options)["deployments"]
        return [(row["version"], row["previous_version"]) for row in rows]

    unnamed = site.step("v1")
    named, newer = (
        unnamed | {"rollout": unnamed["rollout"] | keys}
        for keys in ({"version": "1.0"}, {"version": '2 "é"', "from": site.step("v2")["rollout"]["from"]})
    )
    done = site.apply(unnamed, named, named, newer | {"hosts": "n2"})
    assert [step["status"] for step in done] == ["ok", "ok", "unchanged", "ok"]
    assert versions(expect=1) == [("1.0", None), ('2 "é"', "1.0"), ("1.0", None)]
    undone = site.rollout("undo", "--textfile", tmp_path / "undo.prom")["steps"][0]
    assert (undone["hosts"], column(undone, "version")) == (["n2"], ["1.0"])
    assert f'release="{column(undone, "release")[0]}"' in (tmp_path / "undo.prom").read_text()
    assert versions() == [("1.0", None)] * 3
    site.apply(
        newer | {"hosts": "n2", "rollout": newer["rollout"] | {"version": "1.0"}}
    )  # the name is reused
    assert versions(expect=1) == [("1.0", None), ("1.0", "1.0"), ("1.0", None)]


def test_a_host_that_is_dropped_after_the_build_sits_out_the_rollout(site):
    tree(site.folder, {"src/version": "built"})
    steps = [{"name": "copy", "run": ["cp", "version", "{{ build.out }}"]}]
    site.apply(
        {"name": "make", "build": {"name": "op", "source": "src", "steps": steps}},
        {"name": "check", "shell": "[ $(hostname) != n1 ]", "drop_failed": True},
        {"name": "ship", "rollout": {"artifact": "op", "into": site.into}},
        expect=1,
    )
    assert site.versions() == [None, "built", "built"]
