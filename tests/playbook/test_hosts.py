from types import SimpleNamespace

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from clusterctl.fleet.names import drained_hosts, match
from clusterctl.model.errors import InputError, UnreachableError
from clusterctl.model.hosts import HostNames, fold
from clusterctl.playbook.hosts import parse_hosts
from tests.plan.planning import plan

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
        *((f"gpu[1-2]!{name}", ["gpu1"]) for name in ("GPU2", "gpu2.corp.example", "gpu2.", "192.0.2.2")),
        ("192.0.2.1,gpu2.corp.example!gpu2", ["gpu1"]),
        ("gpu1,gpu2!gpu1", ["gpu2"]),
        ("gpu[1-2]!gpu[2-9]", ["gpu1"]),
        ("gpu[1-2,7]!gpu7", ["gpu1", "gpu2"]),
        *(
            (text, ["gpu1", "gpu10"])
            for text in ("all!gpu2", "!gpu2", "all, ! gpu2", "all!role=build", "role!=build")
        ),
        (["all", "!gpu2", "!gpu1"], ["gpu10"]),
        ("rack=a!gpu2", ["gpu1"]),
        ("role!=build,rack=a", ["gpu1"]),
        ("rack=a!gpu10", ["gpu1", "gpu2"]),
    ],
)
def test_selection(selector, names):
    assert match(parse_hosts(selector), MEMBERS) == names


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("gpu[1-2]!gpu02", "cannot leave out gpu02.*\n.*did you mean 'gpu2'"),
        ("all!192.0.2.99", "cannot leave out 192.0.2.99"),
        ("all!gpu[02,10]", "cannot leave out gpu02"),
        ("all!rack=A", "leaves out no host"),
        ("rack=b!gpu10", "no host is left"),
        ("all!gpu1,rack=a", "not clear whether 'rack=a'"),
        ("gpu[1-2,10]!gpu1,GPU2", "not clear whether 'GPU2'"),
        ("all!", "must name the hosts"),
        ("gpu1.a.example,gpu1.b.example", "are two hosts"),
    ],
)
def test_a_selection_that_could_touch_the_wrong_host_is_refused(selector, message):
    with pytest.raises(InputError, match=message):
        match(parse_hosts(selector), MEMBERS)


@pytest.mark.parametrize(
    ("selector", "names", "passed_over"),
    [
        ("all", ["gpu1", "gpu10"], True),
        ("rack=a", ["gpu1"], True),
        ("gpu[1-2]", ["gpu1", "gpu2"], False),
        ("rack=b", ["gpu10"], False),
    ],
)
def test_a_drained_host_is_selected_only_by_name(selector, names, passed_over):
    members = MEMBERS | {"gpu2": SimpleNamespace(**vars(MEMBERS["gpu2"]), drained="bad fan")}
    assert match(parse_hosts(selector), members) == names
    assert drained_hosts(parse_hosts(selector), members) == (
        {"gpu2": "drained (bad fan)"} if passed_over else {}
    )


def test_a_name_that_could_mean_two_hosts_means_neither():
    known = HostNames(["n1.a.example", "n1.b.example", "N2.a.example"])
    found = [known.find(name) for name in ("n1", "N1.B.example", "n2", "n2.b.example")]
    assert found == [None, "n1.b.example", "N2.a.example", None]


@pytest.mark.parametrize(
    ("hosts", "planned"),
    [
        ("gpu01.a.example,gpu01.b.example", ("gpu01.a.example", "gpu01.b.example")),
        ("gpu01.a.example,gpu01.b.example!gpu01.B.example", ("gpu01.a.example",)),
        ("gpu01.a.example,GPU01,gpu02", ("gpu01", "gpu02")),
        ("gpu[01-02]!GPU02.a.example", ("gpu01",)),
    ],
)
def test_offline_names(tmp_path, hosts, planned):
    assert plan(tmp_path, "steps: [{name: s, run: [x]}]", hosts=hosts)[0].hosts == planned


@pytest.mark.parametrize(
    "text",
    [
        "hostname,slots\ngpu01,8\ngpu02,4\n",
        'Our hosts, March\n\n"Rack";"Host Name";"GPUs"\n"a";"gpu01";"8"\n;;\n"b";"gpu02";"4.0"\n;Total;12\n',
        "Node\tIP\tSlots\ngpu01\t192.0.2.1\t8\ngpu02\t192.0.2.2\t4\n",
        "HOSTNAME   SLOTS\ngpu01      8\ngpu02      4\n",
        "gpu01,8\ngpu02;4\n",
        "hostname\n" + "gpu01\n" * 8 + "gpu02\n" * 4,
        "; site\n[gpus]\ngpu01:2222 ansible_user=me slots=8\ngpu[02:02] slots=4\n[big]\ngpu01\n"
        "[gpus:vars]\nansible_port=22\n[all:children]\ngpus\n",
        "[g]\ngpu[01:02:2] slots=8\ngpu02 slots=4\n",
        "$ kubectl get nodes\nNAME STATUS GPUS AGE\ngpu01 Ready 8 3d\ngpu02 Ready 4 3d\n",
        "(base) root@head:~# cat hosts\ngpu01:8\ngpu02:4\n[me@head ~]$\n",
        "Hosts in rack A\ngpu01 slots=8\ngpu02 slots=4\n",
        "Hosts in rack A\nmachine,slots\ngpu01,8\ngpu02,4\n",
        "| host | slots |\n|:--|--:|\n| gpu01 | 8 |\n| gpu02 | 4 |\n",
        "NODELIST NODES GPUS\ngpu01 1 8\ngpu02 1 4\n",
    ],
    ids=[
        *("csv", "spreadsheet", "tabs", "columns", "no header", "one column", "ansible", "stride"),
        *("kubectl", "prompts", "title", "title and header", "markdown", "sinfo"),
    ],
)
def test_hostfiles_from_other_tools(tmp_path, text):
    (tmp_path / "h").write_text(text)
    assert parse_hosts("@h", tmp_path).slots == {"gpu01": 8, "gpu02": 4}


def test_a_hostfile_on_either_side_of_an_exclusion(tmp_path):
    (tmp_path / "good").write_text("gpu[1-2]\n")
    (tmp_path / "bad").write_text("GPU2\n")
    assert match(parse_hosts("@good!gpu1", tmp_path), MEMBERS) == ["gpu2"]
    assert match(parse_hosts("all!@bad", tmp_path), MEMBERS) == ["gpu1", "gpu10"]


@seed(13)
@given(
    st.lists(
        st.sampled_from([*'\n\n ,;\t":=[]!#-\x0b', "hostname", "slots", "gpu1", "8", "[g]", ":vars"])
    ).map("".join)
)
def test_any_hostfile_gives_safe_names_or_a_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "hosts.txt"
    path.write_text(text)
    try:
        names = parse_hosts(f"@{path}").names
    except InputError as error:
        assert str(path) in error.where
    else:
        assert names and all(name[0].isalnum() and not name.isdigit() for name in names)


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
        ("gpu01,192.0.2.1\ngpu02,192.0.2.2\n", "has no header"),
        ("box,role\ngpu01,spare\ngpu02,train\n", "has no header"),
        ("gpu01,a,8\n", ":1: cannot read"),
        ("hostname,slots\n,8\n", ":2: this row has no host name"),
        ("all:\n  hosts:\n    gpu01:\n", "a YAML inventory is not read"),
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
