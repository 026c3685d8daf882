import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.model.errors import InputError
from clusterctl.plan.offline import rehearse
from clusterctl.playbook.nodes import parse_yaml
from clusterctl.run.run import load

PLAYBOOK = """# 带宽测试
name: demo

vars: {size: 1G}
steps:
  - name: one
    shell: |
      echo a
      echo b
"""


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(
            (text, text)
            for text in ("0000:17:00.0", "OFF", "no", "010", "3.10", "1e3", "1_000", "0x10", "True", "~")
        ),
        ("2026-01-01", "2026-01-01"),
        ("true", True),
        ("false", False),
        ("null", None),
        ("", None),
        ("-12", -12),
        ('"12"', "12"),
        ("!!str 12", "12"),
    ],
)
def test_only_true_false_null_and_integers_get_a_type(text, value):
    got = parse_yaml(f"key: {text}", "f")["key"].value
    assert (got, type(got)) == (value, type(value))


def test_aliases_and_merges():
    text = "a: &a {x: 1, y: 2}\nb: &b {x: 3, z: 4}\nc: {<<: [*a, *b], y: 5}"
    assert parse_yaml(text, "f")["c"].plain() == {"x": 1, "y": 5, "z": 4}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("gbk"),
        lambda text: text.replace("name:", "\x1b[32mname\x1b[0m:").encode(),
        lambda text: ("---\n" + text + "---\n").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16 without a mark", "gbk comment", "colour", "document marks"],
)
def test_however_it_was_saved(tmp_path, save):
    path = tmp_path / "my playbook.yaml"
    path.write_bytes(save(PLAYBOOK))
    assert load(path).root.plain() == parse_yaml(PLAYBOOK, "f").plain()


def test_a_value_in_a_legacy_code_page_is_refused(tmp_path):
    (tmp_path / "p.yaml").write_bytes(PLAYBOOK.replace("demo", "测试").encode("gbk"))
    with pytest.raises(InputError, match=r"p\.yaml:2: .*UTF-8"):
        load(tmp_path / "p.yaml")


SCALARS = (
    st.none() | st.booleans() | st.integers(-(10**18), 10**18) | st.text(st.characters(max_codepoint=0xD7FF))
)
KEYS = st.text("abc xyz:#-", max_size=5)
DATA = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4)
)


@given(DATA)
def test_data_reads_back(data):
    assert parse_yaml(json.dumps({"data": data}), "f").plain() == {"data": data}


VOCABULARY = """name run shell steps bench env bind ranks per_host matrix when hosts local numa limits nofile
timeout auto none vars retries prepend sizes expect {{vars.x}} {{rank.local}} {{matrix.name}} 0-3 1G"""
WORDS = st.sampled_from(VOCABULARY.split())
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(WORDS, VALUES, max_size=2), VALUES)
def test_any_playbook_is_planned_or_refused_with_a_line(tmp_path_factory, keys, value):
    path = tmp_path_factory.getbasetemp() / "random.yaml"
    path.write_text(json.dumps({"vars": {"x": value}, "steps": [{"name": "s", "run": ["true"], **keys}]}))
    try:
        rehearse(load(path))
    except InputError as error:
        assert error.where == f"{path}:1"
