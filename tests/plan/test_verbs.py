"""Each verb has a playbook in verbs/, whose comments are lines that `plan` must print for it."""

import re
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from clusterctl.cli.plan import plan_command
from clusterctl.plan.verbs import VERBS, json_schema
from clusterctl.playbook.nodes import parse_yaml


@pytest.fixture(scope="module")
def schema():
    return jsonschema.Draft202012Validator(json_schema())


@pytest.mark.parametrize("verb", [*VERBS.builtin, "steps"])
def test_verb(verb, schema):
    path = Path(__file__).with_name("verbs") / f"{verb}.yaml"
    schema.validate(parse_yaml(path.read_text(), path.name).plain())
    shown = CliRunner().invoke(
        plan_command, [str(path), "--offline", "--hosts", "n[1-4]"], catch_exceptions=False
    )
    wanted = re.findall(r"(?m)^# (.*)", path.read_text())
    lines = [" ".join(line.split()) for line in shown.output.splitlines()]
    assert wanted
    assert [line for line in wanted if line not in lines] == [], shown.output
