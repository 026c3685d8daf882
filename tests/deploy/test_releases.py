"""One host's side of a rollout, and the formats that it stores."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from clusterctl.deploy import artifacts
from clusterctl.deploy.platform import Platform
from clusterctl.deploy.rollout import archives, journal, releases
from clusterctl.deploy.rollout.journal import Mark, last_rollout
from clusterctl.fleet.files import disk, manifest, transfer
from clusterctl.model.errors import WorkError
from tests.deploy.kit import content, tree
from tests.support import ROOT

FILES = {"version": b"", "lib/op.so.1": b"code" * 5, "lib/op.so": Path("op.so.1"), "bin/tool": b"#!/bin/sh\n"}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(os, "posix_fadvise", lambda *args: None)


@pytest.fixture
def into(tmp_path):
    return tmp_path / "it's $(ops)"


def source(into, version):
    root = into.parent / version
    return root if root.exists() else tree(root, FILES | {"version": version.encode()})


def send(into, version, spoil=lambda data: data):
    root = source(into, version)
    wanted = manifest.scan(root)
    pieces = releases.begin(into, wanted)
    for chunk in transfer.chunks(pieces, 7):
        transfer.write(releases.incoming_dir(into, wanted.release), chunk, spoil(transfer.read(root, chunk)))
    releases.install(into, wanted)
    return wanted.release, sum(piece.size_bytes for piece in pieces)


def roll(into, version, finish=True):
    release, _ = send(into, version)
    releases.switch(into, Mark(release, f"run {version}", float(version[1:]), "op"))
    if finish:
        journal.note(into, "gated")
        releases.commit(into)
        releases.prune(into, 2)
    return release


def live(into):
    found = content((into / "current").resolve())
    assert found == FILES | {"version": found["version"]}
    return found["version"].decode()


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("work", "goal"), [(lambda into: roll(into, "v3"), "v3"), (journal.undo, "v1")])
def test_a_host_that_dies_before_any_write_is_whole_and_converges(tmp_path, monkeypatch, work, goal):
    for fatal in itertools.count():
        into, steps = tmp_path / f"ops{fatal}", itertools.count()
        with monkeypatch.context() as patch:
            roll(into, "v1"), roll(into, "v2"), source(into, "v3")

            def mortal(real, steps=steps, fatal=fatal):
                def call(*args, **options):
                    if next(steps) == fatal:
                        raise Killed
                    return real(*args, **options)

                return call

            for name in ("rename", "replace", "symlink", "unlink", "fsync"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            with suppress(Killed):
                work(into)
                break
        assert live(into) in ("v2", goal)
        found = releases.inspect(into)
        assert not any(releases.changes(into, release) for release in found.releases)
        if found.journal.pending or live(into) != goal:
            work(into)
        assert (live(into), releases.inspect(into).state) == (goal, "live")
    assert fatal > 8


def test_a_wrong_checksum_makes_no_release(into):
    old = roll(into, "v1")
    with pytest.raises(WorkError, match=r"wrong checksum for 'lib/op\.so\.1'"):
        send(into, "v2", lambda data: data.replace(b"code", b"c0de"))
    assert (live(into), releases.inspect(into).releases) == ("v1", (old,))
    assert send(into, "v2")[1] == len(FILES["lib/op.so.1"])


def test_a_disk_that_fills_during_the_transfer_gets_its_space_back(tmp_path):
    incoming = tree(tmp_path / "incoming", {"half": "received", "next": Path("/dev/full")})
    with pytest.raises(WorkError, match="incoming/next: the disk is full"):
        transfer.write(incoming, (transfer.Piece("next", 0, 1),), b"x")
    assert not incoming.exists()


def _swap_for_link(root):
    shutil.move(root / "lib", root.parent.parent / "elsewhere")
    (root.parent.parent / "elsewhere/theirs").touch()
    (root / "lib").symlink_to(root.parent.parent / "elsewhere")


@pytest.mark.parametrize(
    ("harm", "change"),
    [
        (lambda root: (root / "bin/tool").chmod(0o600), "bin/tool is modified"),
        (lambda root: (root / "env.sh").unlink(), "env.sh is missing"),
        (lambda root: shutil.rmtree(root / "lib"), "lib is missing"),
        (lambda root: ((root / "version").unlink(), tree(root, {"version/x": ""})), "version is modified"),
        (lambda root: tree(root, {"lib/old/stale.so": ""}), "lib/old was added"),
        (_swap_for_link, "lib is modified"),
        (shutil.rmtree, "is missing"),
    ],
)
def test_drift_of_every_kind_is_mended(into, harm, change):
    release = roll(into, "v1")
    tree(into / "current", {"__pycache__/check.pyc": ""})
    assert releases.inspect(into).holds(release)
    shutil.rmtree(into / "current/__pycache__")
    harm((into / "current").resolve())
    assert change in releases.inspect(into).drift[0]
    roll(into, "v1")
    assert releases.inspect(into).holds(release) and live(into) == "v1"
    assert len(releases.inspect(into).journal.history) == 1
    assert (into / "elsewhere/theirs").exists() == (harm is _swap_for_link)


def test_pruning_spares_the_live_the_previous_and_what_is_not_ours(into):
    tree(into, {"releases/0123456789abcdef/theirs": ""})
    kept = [roll(into, version) for version in ("v1", "v2", "v3")][1:]
    send(into, "v4")  # newer than both, and never live
    releases.prune(into, 2)
    assert {path.name for path in (into / "releases").iterdir()} == {*kept, "0123456789abcdef"}


def test_failed_releases_do_not_pile_up(into):
    good = [roll(into, "v1"), roll(into, "v2")]
    send(into, "v3")
    last, _ = send(into, "v4")
    releases.drop_unused(into, last)
    assert set(releases.inspect(into).releases) == {*good, last}


def test_what_was_there_before_us_is_restored_or_left_alone(into):
    tree(into, {"by-hand/version": "old", "current": Path("by-hand")})
    roll(into, "v1", finish=False)
    roll(into, "v2", finish=False)
    assert journal.restore(into) == "by-hand"
    (into / "current").unlink()
    (into / "current").mkdir()
    with pytest.raises(WorkError, match="is not a link"):
        releases.inspect(into)


def test_undo_goes_to_the_release_that_somebody_had_gone_back_to(into):
    first, _ = roll(into, "v1"), roll(into, "v2")
    (into / "current").unlink()
    (into / "current").symlink_to(f"releases/{first}")
    roll(into, "v3")
    journal.undo(into)
    assert live(into) == "v1"


def test_undo_concerns_the_hosts_of_the_last_rollout(tmp_path):
    def concerned():
        return last_rollout({host: releases.inspect(tmp_path / host) for host in "abc"})

    for host, version in ("a1", "b1", "c1", "a2", "b2"):
        roll(tmp_path / host, f"v{version}")
    assert concerned() == ["a", "b"]
    roll(tmp_path / "a", "v3")
    roll(tmp_path / "c", "v3", finish=False)
    assert concerned() == ["a", "c"]


@pytest.mark.parametrize(
    ("text", "message"), [("{", "is damaged"), ('{"format": 1}', "is damaged"), ('{"format": 2}', "newer")]
)
def test_a_journal_that_cannot_be_read_stops_everything(into, text, message):
    roll(into, "v1")
    (into / ".clusterctl/journal.json").write_text(text)
    with pytest.raises(WorkError, match=message):
        roll(into, "v2")
    assert live(into) == "v1"


@pytest.mark.parametrize("vendor", ["", "vendors/ours/"])
def test_the_env_script(into, vendor):
    tree(into.parent / "v1", {f"{vendor}op_api/lib/libcust_opapi.so": ""})
    folder = f"{into}/releases/{roll(into, 'v1')}/{vendor}"
    script = '. "$0/current/env.sh"; printenv ASCEND_CUSTOM_OPP_PATH LD_LIBRARY_PATH'
    found = subprocess.check_output(["sh", "-uc", script, into], env={"PATH": os.environ["PATH"]}, text=True)
    assert found.splitlines() == [folder.rstrip("/"), f"{folder}op_api/lib"]


def test_an_artifact_keeps_its_own_env_script(into):
    tree(into.parent / "v1", {"env.sh": "theirs"})
    roll(into, "v1")
    assert (into / "current/env.sh").read_text() == "theirs"


def cache(key, text):
    with artifacts.workspace() as workspace:
        root = tree(workspace / "files", {"op": text})
        return artifacts.keep(key, artifacts.Artifact("op", root, manifest.scan(root)), Platform())


def test_the_cache_keeps_the_first_of_two_builds_drops_a_damaged_one_and_is_bounded(home):
    tree(home, {f"artifacts/incoming/{os.uname().nodename.partition('.')[0]}/killed/files/half": ""})
    first = cache("key", "one")
    assert cache("key", "two") == first == artifacts.find("key")
    (first.root / "op").write_text("eno")
    with pytest.raises(disk.DamagedDocument):
        artifacts.find("key")
    assert artifacts.find("key") is None
    for number in range(artifacts.KEPT_BUILDS + 2):
        cache(f"key{number}", "x")
    assert len(list(home.glob("artifacts/key*"))) == artifacts.KEPT_BUILDS
    assert not list(home.glob("artifacts/incoming/*/*"))


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/compat/rollout-*.tar.gz")) or [None], ids=str)
def test_what_earlier_versions_stored_still_opens(tmp_path, monkeypatch, archive):
    """Each holds a cached artifact, and a destination with two finished rollouts and an unfinished third."""
    archives.unpack(archive, None, tmp_path)
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path))
    into, expected = tmp_path / "ops", json.loads((tmp_path / "expected.json").read_text())
    artifact = artifacts.find(expected["key"])
    assert manifest.scan(artifact.root).release == artifact.manifest.release == expected["releases"][2]
    for release, state in zip(expected["releases"][::-1], ("unfinished", "live", "live"), strict=True):
        found = releases.inspect(into)
        assert (found.release, found.state, found.drift) == (release, state, ())
        if found.previous:
            journal.undo(into)


@pytest.mark.parametrize("size", [0, 1, 16 << 20, (32 << 20) + 5])
def test_a_checksum_is_the_same_past_the_page_cache(tmp_path, size):
    data = os.urandom(size)
    (tmp_path / "blob").write_bytes(data)
    assert manifest.sha256_of(tmp_path / "blob", cached=False) == hashlib.sha256(data).hexdigest()
