import pytest

from clusterctl.model.records import RankRecord, StepRecord
from clusterctl.model.secrets import HIDDEN, Secrets, looks_secret


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "api-key",
        "apiKey",
        "db_pass",
        "RAY_AUTH_TOKEN",
        "MYSQL_PWD",
        "GH_PAT",
        "OSS_ACCESSKEY",
    ],
)
def test_secret_names(name):
    assert looks_secret(name)


@pytest.mark.parametrize(
    "name",
    [
        "NCCL_IB_PKEY",
        "MAX_TOKENS",
        "TOKENIZERS_PARALLELISM",
        "TOKEN_FILE",
        "SSH_AUTH_SOCK",
        "passed",
        "PWD",
        "OLDPWD",
        "NCCL_PAT_ENABLE",
    ],
)
def test_ordinary_names(name):
    assert not looks_secret(name)


def test_a_learnt_value_is_hidden_everywhere_in_a_record():
    rank = RankRecord(
        0, 0, "n1", argv=("curl", "-H", "Bearer hunter2hunter2"), env={"COPY": "hunter2hunter2"}
    )
    step = Secrets({"HF_TOKEN": "hunter2hunter2"}).scrub(StepRecord("s", "run", "ok", ranks=(rank,)))
    assert step.ranks[0].argv[2] == f"Bearer {HIDDEN}"
    assert step.ranks[0].env == {"COPY": HIDDEN}


def test_a_short_value_is_hidden_beside_its_name_only():
    secrets = Secrets({"PASSWORD": "1"})
    assert secrets.scrub({"PASSWORD": "1", "RANK": "1"}) == {"PASSWORD": HIDDEN, "RANK": "1"}
    assert secrets.data(b"PASSWORD=1\nRANK=1\n\xff") == f"PASSWORD={HIDDEN}\nRANK=1\n".encode() + b"\xff"


def test_output_is_scrubbed_in_any_letter_case():
    assert Secrets().data(b"db_password=hunter2x\n") == f"db_password={HIDDEN}\n".encode()


def test_a_password_in_a_url_is_hidden():
    assert Secrets().text("https://me:pw@proxy:3128/x") == f"https://me:{HIDDEN}@proxy:3128/x"


def test_playbook_text_keeps_its_templates():
    text = 'env: {A: 1, HF_TOKEN: abc, B: 2}\nvars:\n  token: null\n  API_KEY: "{{ vars.token }}"\n'
    assert Secrets().yaml(text) == text.replace("abc", HIDDEN)


@pytest.mark.parametrize("value", [r'"ab\"cd\\"', "'ab''cd'"])
def test_playbook_text_hides_a_quoted_value_whole(value):
    assert Secrets().yaml(f"{{PASSWORD: {value}, B: 2}}") == f"{{PASSWORD: {HIDDEN}, B: 2}}"


def test_all_that_lies_under_a_secret_name_is_learnt():
    secrets = Secrets({"credentials": {"hub": {"value": "hunter2x"}}, "job": {"value": "allreduce"}})
    assert secrets.text("hunter2x allreduce") == f"{HIDDEN} allreduce"


def test_cells_stay_apart_when_a_matrix_key_looks_secret():
    step = Secrets().scrub(StepRecord("s", "run", "ok", matrix={"pass": 2, "token": "hunter2x"}))
    assert step.matrix["pass"] == 2
    assert step.matrix["token"].startswith(HIDDEN)
    assert "hunter2x" not in repr(step)
