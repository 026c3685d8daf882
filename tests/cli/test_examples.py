import jsonschema
import pytest

from clusterctl.plan.verbs import json_schema
from clusterctl.playbook.nodes import parse_yaml
from tests.support import ROOT, clusterctl, clusterctl_json

PLAYBOOKS = sorted((ROOT / "playbooks").glob("*.yaml"))


def schema_errors(text):
    validator = jsonschema.Draft202012Validator(json_schema())
    return [error.message for error in validator.iter_errors(parse_yaml(text, "f").plain())]


def test_every_example_validates():
    reports = clusterctl_json("validate", *PLAYBOOKS)["playbooks"]
    assert [report["error"] for report in reports] == [None] * len(PLAYBOOKS)


@pytest.mark.parametrize("path", PLAYBOOKS, ids=lambda path: path.name)
def test_every_example_fits_the_schema(path):
    assert schema_errors(path.read_text()) == []


@pytest.mark.parametrize(
    "step",
    ["{name: s}", "{name: s, run: [x], shell: y}", "{name: s, run: x}", "{name: s, run: [x], ranks: {n: 1}}"],
)
def test_the_schema_refuses(step):
    assert schema_errors(f"steps: [{{name: g, steps: [{step}]}}]")


def test_the_printed_schema_is_one():
    jsonschema.Draft202012Validator.check_schema(clusterctl_json("schema"))


def test_init_keeps_what_the_user_changed(tmp_path):
    mine = tmp_path / "playbooks/allreduce.yaml"
    assert str(mine) in clusterctl_json("init", tmp_path)["written"]
    mine.write_text("mine")
    assert clusterctl_json("init", tmp_path) == {"written": [], "kept": [str(mine)]}
    assert mine.read_text() == "mine"
    clusterctl("init", tmp_path, "--force")
    assert mine.read_text() == (ROOT / "playbooks/allreduce.yaml").read_text()
