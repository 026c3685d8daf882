"""What is known before anything starts, and the small pure parts."""

import json
from pathlib import Path

import pytest

from clusterctl.deploy.build.builder import FirstError
from clusterctl.deploy.rollout import gate
from clusterctl.deploy.rollout.spec import CompareSpec, WaveSize, split
from clusterctl.model.errors import InputError, WorkError
from clusterctl.plan.offline import plan_offline, rehearse
from clusterctl.run.run import load
from tests.deploy.kit import tree
from tests.support import clusterctl_json

GATE = [{"name": "speed", "run": ["true"]}]
BENCH = [{"name": "speed", "bench": {"collective": "all_reduce"}}]
RULE = {"step": "speed", "metric": "ms", "max": "110%"}


def playbook(folder, *steps):
    tree(folder, {"src/a.c": "", "escaping/a": Path("../src/a.c"), "a.tar": "not a tar"})
    (folder / "empty").mkdir()
    (folder / "p.yaml").write_text(json.dumps({"steps": steps}, indent=1))
    return folder / "p.yaml"


def build(**keys):
    return {"name": "make", "build": {"name": "op", "source": "src", "cmake": {}, **keys}}


def rollout(**keys):
    return {"name": "ship", "rollout": {"from": "src", "into": "/opt/ops", **keys}}


def of_build(name):
    return rollout(artifact=name, **{"from": None})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([build(cmake=None)], "either `cmake` or `steps`"),
        ([build(cmake={"stage": [0]})], "did you mean 'stages'"),
        ([build(source="escaping")], "the link 'a' leaves its folder"),
        ([build(source="a.tar")], "Not a directory"),
        ([build(name="op-{{ host.name }}")], "`name` must be the same for every host"),
        ([build(cmake=None, steps=[{"name": "cc", "run": ["{{ build.output }}"]}])], "did you mean 'out'"),
        ([build(), of_build("ops")], "did you mean 'op'"),
        ([of_build("op"), build()], "no earlier step builds 'op'"),
        ([build() | {"matrix": {"soc": [1, 2]}}, of_build("op")], "put the matrix value in the build's name"),
        ([rollout(artifact="op")], "either `artifact` or `from`"),
        ([rollout(into="ops")], "not an absolute folder"),
        ([rollout(into="/")], "not an absolute folder"),
        ([rollout(into="~/")], "not an absolute folder"),
        ([rollout(gate=GATE * 2, compare=[RULE])], "two gate steps are named 'speed'"),
        ([rollout(subdir="../escaping")], "leaves the folder"),
        ([rollout(**{"from": "escaping"})], "the link 'a' leaves its folder"),
        ([rollout(**{"from": "empty"})], "holds no files"),
        ([rollout(**{"from": "a.tar"})], "not a complete tar or zip"),
        ([rollout(**{"from": "a.tar"}, sha256="a" * 64)], "wrong checksum"),
        ([rollout(sha256="a" * 64)], "this is a folder"),
        ([rollout(waves=[1, 1, 1])], "cumulative"),
        ([rollout(waves=[0])], "adds no host"),
        ([rollout(waves=["150%"])], "not a wave"),
        ([rollout(keep=1)], "greater than or equal to 2"),
        ([rollout(gate=[{"name": "x", "run": ["{{ {'n1': 1}[host.name] }}"]}])], "on n2"),
        ([rollout(gate=GATE, compare=[RULE | {"step": "sped"}])], "did you mean 'speed'"),
        ([rollout(gate=GATE, compare=[RULE | {"max": 5}])], "not a percentage"),
        ([rollout(gate=GATE, compare=[RULE | {"at": "1M"}])], "is for a bench step"),
        ([rollout(gate=BENCH, compare=[RULE])], "a benchmark has no 'ms'"),
    ],
)
def test_mistakes_are_reported_with_their_line(tmp_path, steps, message):
    with pytest.raises(InputError, match=r"p\.yaml:\d+: ") as caught:
        plan_offline(load(playbook(tmp_path, *steps)), "n[1-3]")
    assert message in str(caught.value)


def test_a_build_that_reads_host_labels_validates_with_its_rollout(tmp_path):
    loaded = load(
        playbook(tmp_path, build(cmake={"defines": {"SOC": "{{ host.labels.soc }}"}}), of_build("op"))
    )
    rehearse(loaded)
    configure = plan_offline(loaded, "n1,soc=a2").cells[0].action.describe()["steps"][0]
    assert "-DSOC=a2" in configure.action.ranks[0].argv


def test_an_offline_plan_shows_the_commands_and_the_waves(tmp_path):
    make = build(
        source="absent", builder="login", cmake={"stages": [0, 1], "defines": {"A": "{{ build.out }}"}}
    )
    ship = of_build("op")
    ship["rollout"] |= {"waves": [1, "25%"], "gate": [{"name": "x", "shell": "printf '{%s}' {{"}]}
    plan = clusterctl_json("plan", playbook(tmp_path, make, ship), "--offline", "--hosts", "n[1-8]")
    made, shipped = (step["details"] for step in plan["steps"])
    commands = [step["ranks"][0] for step in made["steps"]]
    assert [each["argv"][1] for each in commands] == ["-S", "--build", "--install"] * 2
    assert commands[3]["argv"][-2:] == ["-DA=<build>/out", "-DBUILD_STAGE=1"]
    assert {(each["host"], each["cpus"]) for each in commands} == {("login", "")}
    assert shipped["waves"] == ["n1", "n2", "n[3-8]"]
    assert "absent" in plan["warnings"][0]


@pytest.mark.parametrize(
    ("count", "written", "sizes"),
    [
        (1, "1 100%", [1]),
        (16, "1 25% 100%", [1, 3, 12]),
        (3, "1 25% 100%", [1, 2]),
        (5, "2", [2, 3]),
        (2, "9", [2]),
    ],
)
def test_waves(count, written, sizes):
    assert [len(wave) for wave in split(range(count), [*map(WaveSize.parse, written.split())])] == sizes


@pytest.mark.parametrize(
    ("stdout", "expected"),
    [
        (b'log\n{"ms": 1}\n{"ms": 2.5}\ndone {', 2.5),
        (b'{\r\n "ms": 3,\r\n "runs": [\r\n  {"ms": 9}\r\n ]\r\n}\r\n', 3),
        (b'\xef\xbb\xbf\x1b[32m{"ms": 4}\x1b[0m', 4),
        (b'{"ms": 1}\n{"ms": nan}', "malformed"),
        (b"ms=4", "no JSON object"),
        (b'{"mss": 4}', "did you mean 'mss'"),
        (b'{"ms": NaN}', "not a finite number"),
        (b'{"ms": true}', "not a finite number"),
        (b'{"ms": "4"}', "not a finite number"),
    ],
)
def test_json_measurements(stdout, expected):
    if isinstance(expected, str):
        with pytest.raises(WorkError, match=expected):
            gate.from_output(stdout, "ms")
    else:
        assert gate.from_output(stdout, "ms") == expected


@pytest.mark.parametrize(
    ("before", "after", "low", "high", "passed"),
    [
        (0.1, 0.11, None, "110%", True),
        (100, 94.9, "95%", None, False),
        (0, 0, "95%", "105%", True),
        (0, 1, None, "200%", False),
    ],
)
def test_comparisons(before, after, low, high, passed):
    assert (
        gate.compare(CompareSpec(step="s", metric="x", min=low, max=high), "n1", before, after).passed
        == passed
    )


@pytest.mark.parametrize(
    "line",
    [
        "a.cpp:3:1: error: expected ';'",
        "a.cpp:3:1: fatal error: x.h: No such file or directory",
        "a.cpp:3:1: 错误：expected ';'",
        'k.cu(7): error: identifier "x" is undefined',
        "a.c:(.text+0x5): undefined reference to `dep'",
        "/usr/bin/ld: cannot find -lascendcl: No such file or directory",
        "CMake Error at CMakeLists.txt:4 (find_package):",
        "nvcc fatal   : Unsupported gpu architecture 'compute_1'",
    ],
)
def test_the_first_error(line):
    found = FirstError()
    found.feed("stdout", b"[ 50%] Building error.cpp.o\n")
    found.feed("stderr", f"a.cpp:1:1: warning: unused [-Wno-error]\n\x1b[01m{line}\n  context\n".encode())
    found.feed("stderr", b"b.cpp:9:9: error: a later one\nmake: *** [all] Error 2\n")
    assert found.lines() == [line, "  context"]


def test_the_rollout_namespace_reaches_every_template_of_the_gate(tmp_path):
    words = [
        "{{ rollout.name }} {{ rollout.version }} {{ rollout.wave }}/{{ rollout.waves }}",
        "{{ rollout.hosts }}",
    ]
    check = {
        "name": "check",
        "when": "{{ rollout.into != '/opt/n3' }}",
        "matrix": {"wave": ["{{ rollout.wave }}"]},
        "cwd": "{{ rollout.current }}",
        "run": ["echo", *words],
    }
    ship = rollout(
        into="/opt/{{ host.name }}", version="2.0", python="{{ rollout.current }}/py", gate=[check]
    )
    ship |= {"env": {"OPS": "{{ rollout.into }}"}, "source": "{{ rollout.current }}/env.sh"}
    cell = plan_offline(load(playbook(tmp_path, ship)), "n[1-3]").cells[0].action.describe()["gate"][1]
    (rank,) = cell.action.ranks
    assert (rank.argv, cell.matrix) == (("echo", "src 2.0 2/2", "n2", "n3"), {"wave": 2})
    assert (rank.cwd, rank.env["OPS"], rank.source) == (
        "/opt/n2/current",
        "/opt/n2",
        ("/opt/n2/current/env.sh",),
    )
