"""Folders and archives that a rollout may be given."""

import io
import os
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clusterctl.deploy.rollout import archives
from clusterctl.fleet.files import disk, manifest
from clusterctl.model.errors import InputError
from tests.deploy.kit import content, tree

HARD, FIFO = tarfile.LNKTYPE, tarfile.FIFOTYPE


def tar(path, members, mode="w:gz"):
    with tarfile.open(path, mode) as archive:
        for name, value in members:
            info = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                info.size, info.mode = len(value), 0o4755
            else:
                info.type, info.linkname = (
                    value if isinstance(value, tuple) else (tarfile.SYMTYPE, str(value))
                )
            archive.addfile(info, io.BytesIO(value) if isinstance(value, bytes) else None)
    return path


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in members:
            info = zipfile.ZipInfo(name)
            info.external_attr = (stat.S_IFLNK | 0o777 if isinstance(value, Path) else 0o4755) << 16
            archive.writestr(info, value if isinstance(value, bytes) else str(value))
    return path


ESCAPES = [
    ([("../out", b"x")], "the path '../out' leaves"),
    ([("a/../../out", b"x")], "leaves its folder"),
    ([("/absolute/out", b"x")], "leaves its folder"),
    ([("a", Path(".."))], "the link 'a' leaves"),
    ([("a", Path("/absolute"))], "the link 'a' leaves"),
    ([("d/up", Path("..")), ("a", Path("d/up/.."))], "the link 'a' leaves"),  # harmless if read as text
    ([("a", Path("b")), ("b", Path("a"))], "or loops"),
    ([("d/x", b""), ("a", Path("d")), ("a/y", b"x")], "lies under 'a', which is not a folder"),
    ([("a", Path("b")), ("./a", b"x")], "holds 'a' twice"),
    ([("d/" * 101 + "x", b"")], "limit of 100 folders"),
]


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(("members", "message"), ESCAPES)
def test_an_archive_that_leaves_its_folder_writes_nothing(tmp_path, pack, members, message):
    archive, out = pack(tmp_path / "archive", [("first", b"x"), *members]), tree(tmp_path / "box/in", {})
    with pytest.raises(InputError, match=message):
        archives.unpack(archive, None, out)
    assert list((tmp_path / "box").rglob("*")) == [out]


@pytest.mark.parametrize(
    ("member", "message"), [((HARD, "../other"), "hard link"), ((FIFO, ""), "not a file")]
)
def test_tar_members_of_other_kinds(tmp_path, member, message):
    with pytest.raises(InputError, match=message):
        archives.inspect(tar(tmp_path / "archive", [("a", member)]), None)


@pytest.mark.parametrize("pack", [tar, zipped])
def test_links_inside_and_odd_names_arrive_and_set_id_bits_do_not(tmp_path, pack):
    files = {
        "lib/算子 1.so": b"code",
        "lib/op.so": Path("算子 1.so"),
        "bin/lib": Path("../lib"),
        "empty": b"",
    }
    archive = pack(tmp_path / "archive", files.items())
    archives.unpack(archive, manifest.sha256_of(archive), tree(tmp_path / "out", {}))
    assert content(tmp_path / "out") == files
    assert stat.S_IMODE((tmp_path / "out/empty").stat().st_mode) == 0o755


def test_a_hard_link_becomes_a_copy(tmp_path):
    archives.unpack(
        tar(tmp_path / "a.tar", [("./a", b"x"), ("b", (HARD, "./a"))]), None, tree(tmp_path / "out", {})
    )
    assert content(tmp_path / "out") == {"a": b"x", "b": b"x"}


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
@pytest.mark.parametrize("kept_bytes", [0, 10, 600, 1536, 1600])
def test_a_cut_archive_is_refused(tmp_path, mode, kept_bytes):
    """1536 is the end of the first member, where tarfile sees a whole archive."""
    archive = tar(tmp_path / "archive", [("a", os.urandom(1024)), ("b", os.urandom(4096))], mode)
    os.truncate(archive, kept_bytes)
    with pytest.raises(InputError, match="not a complete tar or zip archive"):
        archives.inspect(archive, None)


@pytest.mark.parametrize("pack", [tar, zipped])
def test_a_flipped_bit_is_refused(tmp_path, pack):
    data = bytearray(pack(tmp_path / "archive", [("a", os.urandom(1 << 16))]).read_bytes())
    data[30_000] ^= 1
    (tmp_path / "archive").write_bytes(data)
    with pytest.raises(InputError, match="CRC"):
        archives.unpack(tmp_path / "archive", None, tree(tmp_path / "out", {}))


def test_limits(tmp_path, monkeypatch):
    archive = tar(tmp_path / "archive", [("a", bytes(2000)), ("b", b""), ("c", b"")])
    monkeypatch.setattr(manifest, "MAX_ENTRIES", 2)
    with pytest.raises(InputError, match="limit of 2 files"):
        archives.inspect(archive, None)
    with pytest.raises(InputError, match="limit of 2 files"):
        manifest.scan(tree(tmp_path / "folder", dict.fromkeys("abc", "")))
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1024)
    with pytest.raises(InputError, match="limit of 1K"):
        archives.inspect(archive, None)


_PATHS = st.lists(st.sampled_from(["a", "b", "..", "."]), min_size=1, max_size=3).map("/".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(["a", "b", "a/a", "a/b", "b/a", "a/b/a"]), _PATHS, max_size=3))
def test_no_accepted_link_resolves_outside(tmp_path, links):
    disk.remove(tmp_path / "out")
    out = tree(tmp_path / "out", {})
    try:
        archives.unpack(
            tar(tmp_path / "archive", [(name, (tarfile.SYMTYPE, to)) for name, to in links.items()], "w"),
            None,
            out,
        )
    except InputError:
        return
    assert all((out / name).resolve().is_relative_to(out) for name in links)


def test_the_hash_follows_content_names_and_modes_and_not_times(tmp_path):
    root = tree(
        tmp_path / "t", {"a": "1", "link": Path("a"), "sub/.git/x": "", "build/o": "", "sub/build/o": ""}
    )
    digests = [manifest.scan(root).digest]
    os.utime(root / "a", (0, 0))
    assert manifest.scan(root).digest == digests[0]
    for change in (lambda a: a.write_text("2"), lambda a: a.chmod(0o755), lambda a: a.rename(root / "b")):
        change(root / "a")
        digests.append(manifest.scan(root).digest)
    assert len(set(digests)) == 4
    assert [entry.path for entry in manifest.scan(root, [".git", "./build"]).files] == ["b", "sub/build/o"]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("lib/op.so", True),
        ("lib", True),
        ("*/*.so", True),
        ("**/k.o", True),
        ("*.so", False),
        ("kernel/none", False),
    ],
)
def test_outputs(tmp_path, pattern, found):
    root = tree(tmp_path / "t", {"lib/op.so": "", "kernel/soc/deep/k.o": ""})
    (root / "kernel/none").mkdir()
    assert manifest.scan(root).has(pattern) == found
