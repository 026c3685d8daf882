from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.fleet.names import match
from clusterctl.model.errors import InputError, UnreachableError
from clusterctl.model.hosts import fold
from clusterctl.playbook.hosts import parse_hosts

MEMBERS = {
    "gpu10": SimpleNamespace(ip="192.0.2.10", labels={"rack": "b"}),
    "gpu2": SimpleNamespace(ip="192.0.2.2", labels={"rack": "a", "role": "build"}),
    "gpu1": SimpleNamespace(ip="192.0.2.1", labels={"rack": "a"}),
}
HOSTFILE = "# 机架 A\ngpu01 slots=8\tmax_slots=16\n\n  gpu02:4  # two\nroot@gpu03 2\ngpu[04-05]\ngpu04\n"
SLOTS = {"gpu01": 8, "gpu02": 4, "gpu03": 2, "gpu04": 2, "gpu05": 1}


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("all", ["gpu1", "gpu2", "gpu10"]),
        ("gpu2, gpu1 gpu2", ["gpu2", "gpu1"]),
        ("gpu[1-2,10]!gpu2", ["gpu1", "gpu10"]),
        (["gpu10", "gpu[1-2]"], ["gpu10", "gpu1", "gpu2"]),
        ("rack=a", ["gpu1", "gpu2"]),
        ("rack=a,role=build", ["gpu2"]),
        ("gpu[2,10],rack=a", ["gpu2"]),
        ("192.0.2.10,GPU1.example.org", ["gpu10", "gpu1"]),
        ("gpu1,gpu7", ["gpu1", "gpu7"]),
    ],
)
def test_selection(selector, names):
    assert match(parse_hosts(selector), MEMBERS) == names


def test_a_label_that_no_host_has():
    with pytest.raises(UnreachableError, match="no host has rack=z"):
        match(parse_hosts("rack=z"), MEMBERS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("selector", ["@my hosts", "./my hosts", "my hosts"])
def test_hostfile(tmp_path, encoding, newline, selector):
    (tmp_path / "my hosts").write_text(HOSTFILE, encoding=encoding, newline=newline)
    chosen = parse_hosts(selector, tmp_path)
    assert (chosen.names, chosen.slots) == (tuple(SLOTS), SLOTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb slots=many\n", ":2: 'many'"),
        ("a b\n", ":1: cannot read"),
        ("# none\n", "names no host"),
        ("-oX\n", ":1:"),
        ("n[1-4]99999999999\n", ":1: .* not a host range"),
    ],
)
def test_bad_hostfile(tmp_path, text, message):
    (tmp_path / "h").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_hosts("@h", tmp_path)


@given(
    st.sets(
        st.builds(
            "{}{:0{}}".format, st.sampled_from(["n", "gpu-", "r1n"]), st.integers(0, 120), st.integers(1, 3)
        ),
        min_size=1,
    )
)
def test_folded_names_read_back(names):
    assert set(parse_hosts(fold(names)).names) == names


@given(st.text("n01[]-,!=@/ *;", max_size=12))
def test_any_text_gives_safe_names_or_a_message(text):
    try:
        names = parse_hosts(text).names
    except InputError:
        return
    assert all(name[0].isalnum() and name.replace("-", "").isalnum() for name in names)
