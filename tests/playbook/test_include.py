import pytest
import yaml

from clusterctl.model.errors import InputError
from clusterctl.plan.records import known_secrets
from clusterctl.playbook.loading import MAX_INCLUDE_DEPTH
from clusterctl.run.run import load
from tests.plan.planning import plan, ranks, write

COMMON = """
    vars: {size: 1M, user: nobody, what: null}
    env: {FROM: file, SIZE: "{{ vars.size }}"}
    hosts: "@hosts.txt"
    steps:
      - {name: say, run: [echo, "{{ vars.what }}", "{{ vars.user }}"]}
      - {name: deeper, include: list.yaml}
"""


def test_an_included_file_is_a_group_with_its_own_folder_vars_and_modifiers(tmp_path):
    (tmp_path / "common").mkdir()
    write(tmp_path, COMMON, "common/prepare.yaml")
    write(tmp_path, "b\n", "common/hosts.txt")
    write(tmp_path, '- {name: last, run: [echo, "{{ vars.what }}"]}', "common/list.yaml")
    text = """
        vars: {user: me}
        steps:
          - name: prepare
            matrix: {n: [1, 2]}
            env: {FROM: step}
            include: {file: common/prepare.yaml, vars: {what: "round {{ matrix.n }}"}}
          - {name: after, run: [x]}
    """
    cells = plan(tmp_path, text, "user=you")
    assert [(cell.groups, cell.hosts, ranks(cell)[0].argv[1:]) for cell in cells] == [
        (("prepare",), ("b",), ("round 1", "you")),
        (("prepare", "deeper"), ("b",), ("round 1",)),
        (("prepare",), ("b",), ("round 2", "you")),
        (("prepare", "deeper"), ("b",), ("round 2",)),
        ((), ("a", "b"), ()),
    ]
    assert ranks(cells[0])[0].env == {"FROM": "step", "SIZE": "1M"}
    assert ranks(cells[-1])[0].env == {}


@pytest.mark.parametrize(
    ("include", "other", "where", "message"),
    [
        (
            "a.yaml",
            "- {name: back, include: ./playbook.yaml}",
            "a.yaml:1",
            r"cycle: \S*playbook.yaml -> \S*a.yaml -> \S*playbook.yaml",
        ),
        ("absent.yaml", "", "playbook.yaml:1", "absent.yaml: cannot read"),
        ("a.yaml", "steps:\n  - {name: s, run: [x], timeout: soon}", "a.yaml:2", "not a duration"),
        (
            "a.yaml",
            "{vars: {n: null}, steps: [{name: s, run: [x]}]}",
            "playbook.yaml:1",
            "requires the var 'n'",
        ),
        (
            "{file: a.yaml, vars: {sise: 1}}",
            "{vars: {size: 2}, steps: [{name: s, run: [x]}]}",
            "playbook.yaml:1",
            "did you mean 'size'",
        ),
        ('"{{ run.id }}.yaml"', "", "playbook.yaml:1", "cannot be a template"),
        ("[a.yaml]", "", "playbook.yaml:1", "expected text"),
        ("{vars: {}}", "", "playbook.yaml:1", "'file' is missing"),
    ],
)
def test_mistakes(tmp_path, include, other, where, message):
    write(tmp_path, other, "a.yaml")
    with pytest.raises(InputError, match=message) as caught:
        plan(tmp_path, f"steps: [{{name: s, include: {include}}}]")
    assert caught.value.where == f"{tmp_path}/{where}"


@pytest.mark.parametrize(
    ("depth", "times", "message"), [(MAX_INCLUDE_DEPTH + 1, 1, "nested past"), (12, 9, "1000 files")]
)
def test_limits(tmp_path, depth, times, message):
    for level in range(depth):
        write(tmp_path, f"- {{name: s, include: {level + 1}.yaml}}\n" * times, f"{level}.yaml")
    write(tmp_path, "- {name: s, run: [x]}", f"{depth}.yaml")
    with pytest.raises(InputError, match=message):
        plan(tmp_path, "steps: [{name: s, include: 0.yaml}]")


def test_the_stored_text_holds_the_included_files(tmp_path):
    write(tmp_path, "- {name: inner, env: {API_TOKEN: abc}, run: [x]}\n", "part.yaml")
    playbook = load(write(tmp_path, "steps: [{name: s, include: part.yaml}]"))
    stored = known_secrets(playbook).yaml(playbook.text)
    assert stored.endswith(
        "\n# Included from part.yaml:\n# - {name: inner, env: {API_TOKEN: <redacted>}, run: [x]}\n"
    )
    assert yaml.safe_load(stored) == {"steps": [{"name": "s", "include": "part.yaml"}]}
