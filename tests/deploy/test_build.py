"""Builds on the test bed, with a real compiler."""

import uuid

import pytest

from tests.deploy.kit import column, tree
from tests.support import need_program, wait_until

pytestmark = pytest.mark.slow

STAGED = """
cmake_minimum_required(VERSION 3.18)
project(op C)
file(APPEND "$ENV{LOG}" "stage ${STEP} for ${UNITS} with $ENV{VENDOR}\\n")
if(STEP EQUAL 0)
  add_custom_target(generate ALL COMMAND ${CMAKE_COMMAND} -E copy ${PROJECT_SOURCE_DIR}/op.in op.c)
elseif(EXISTS ${CMAKE_BINARY_DIR}/op.c)
  add_library(op SHARED ${CMAKE_BINARY_DIR}/op.c)
  install(TARGETS op DESTINATION lib)
endif()
"""
COMPILE = 'hostname >>"$LOG"; cc -shared -fPIC $FLAGS -o "$OUT/libop.so" op.c'


def build(site, script=COMPILE, env=(), **keys):
    need_program("cc")
    if not (site.folder / "src").exists():  # the comment keeps other tests' artifacts out of it
        tree(site.folder / "src", {"op.c": f"int op(void) {{ return 1; }} /* {uuid.uuid4()} */"})
    variables = {"LOG": site.folder / "log", "OUT": "{{ build.out }}", "RUN": "{{ run.dir }}", **dict(env)}
    steps = [{"name": "compile", "env": variables, "shell": script}]
    return {"name": "make", "build": {"name": "op", "source": "src", "steps": steps, **keys}}


def ship(site):
    return {"name": "ship", "rollout": {"artifact": "op", "into": site.into}}


def test_cmake_stages_build_once_for_all_hosts_and_never_again(site):
    need_program("cmake", "make", "cc")
    tree(
        site.folder,
        {
            "src/CMakeLists.txt": STAGED,
            "src/op.in": "int op(void) { return 1; }",
            "set_env.sh": "export VENDOR=sdk",
        },
    )
    cmake = {"stages": [0, 1], "stage_variable": "STEP", "defines": {"UNITS": ["a", "b"]}}
    make = {
        "name": "make",
        "source": site.folder / "set_env.sh",
        "env": {"LOG": site.folder / "log"},
        "build": {"name": "op", "source": "src", "cmake": cmake, "outputs": ["lib/*.so"]},
    }
    made, _ = site.apply(make, ship(site), ranks={"per_host": 2})
    assert [(each["hosts"], each["builder"], each["cached"]) for each in made["builds"]] == [
        (site.hosts, "n1", False)
    ]
    assert {tuple(rank["numa"] for rank in step["ranks"]) for step in made["steps"]} == {(None,)}
    assert all(site.path(host, "current/lib/libop.so").exists() for host in site.hosts)

    tree(site.folder, {"src/.git/index": "changes all the time"})
    made, shipped = site.apply(make, ship(site))
    assert (made["status"], shipped["status"], column(shipped, "sent_bytes")) == (
        "unchanged",
        "unchanged",
        [0] * 3,
    )
    assert site.lines("log") == ["stage 0 for a;b with sdk", "stage 1 for a;b with sdk"]


def test_the_key_covers_source_and_recipe_and_nothing_of_the_run(site):
    def statuses(*steps):
        return [step["status"] for step in site.apply(*steps)]

    plain, optimised = build(site), build(site, env={"FLAGS": "-O2"})
    assert statuses(plain, plain, optimised) == ["ok", "unchanged", "ok"]
    edit = {"name": "edit", "hosts": "n1", "cwd": site.folder, "shell": "echo >>src/op.c"}
    assert statuses(plain, optimised, edit, plain) == ["unchanged", "unchanged", "ok", "ok"]


def test_platforms_build_side_by_side_and_each_host_gets_its_own(site):
    """Neither build can end until the other has begun."""
    tree(site.folder, {"set_env.sh": "[ $(hostname) != n3 ] || export CXX=bash"})
    script = (
        'hostname >>"$LOG"; until [ $(wc -l <"$LOG") = 2 ]; do sleep 0.1; done; echo "$BY" >"$OUT/version"'
    )
    step = build(site, script, env={"BY": "{{ 'bash' in build.platform.compiler }}"})
    made, _ = site.apply(step, ship(site), source=site.folder / "set_env.sh", timeout="60s")
    assert [(each["builder"], each["hosts"]) for each in made["builds"]] == [
        ("n1", ["n1", "n2"]),
        ("n3", ["n3"]),
    ]
    assert site.versions() == ["false\n", "false\n", "true\n"]


def test_a_named_builder_and_hosts_that_the_build_did_not_name(site):
    made, shipped = site.apply(build(site, builder="n5") | {"hosts": "n1"}, ship(site))
    assert (site.lines("log"), made["builds"][0]["builder"], column(shipped, "state")) == (
        ["n5"],
        "n5",
        ["live"] * 3,
    )


def test_failed_builds_say_why_and_ship_nothing(site):
    tree(site.folder / "src", {"op.c": "int one = first_mistake;\n" + "int two = later_mistake;\n" * 40})
    failing = [
        build(site),
        build(site, "true"),
        build(
            site,
            'mkdir -p "$OUT"/kernel/{soc1,soc2}; touch "$OUT/kernel/soc1/k.o"',
            outputs=["kernel/soc1", "kernel/soc2"],
        ),
        build(site, 'touch "$OUT/a"; ln -s /etc/hosts "$OUT/b"'),
    ]
    steps = site.apply(*(step | {"keep_going": True} for step in failing), ship(site), expect=1)
    compiler, empty, skipped, link, shipped = (step["error"] for step in steps)
    assert (
        "| op.c:1:11: error:" in compiler and "first_mistake" in compiler and "later_mistake" not in compiler
    )
    assert "its artifact is empty" in empty
    assert "lacks these outputs: kernel/soc2\n" in skipped
    assert "the link 'b' leaves its folder" in link
    assert "did not succeed" in shipped and not site.path("n1").exists()


def test_a_killed_build_leaves_no_lock_and_no_half_artifact(site):
    script = """if [ -e "$LOG" ]; then touch "$OUT/whole"; else touch "$OUT/half" "$LOG"; sleep 600; fi"""
    controller = site.start(build(site, script))
    wait_until((site.folder / "log").exists, 120)
    controller.kill()
    made, _ = site.apply(build(site, script), ship(site))
    assert not made["builds"][0]["cached"]
    assert sorted(path.name for path in site.path("n3", "current").iterdir()) == ["env.sh", "whole"]
