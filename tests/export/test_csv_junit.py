import csv
import io
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.bench.compare import merge
from clusterctl.export.csv import to_csv
from clusterctl.export.junit import to_junit
from clusterctl.model.records import HostOutcome
from clusterctl.model.result import Check
from tests.records import result, run, step


def lines(*steps, **fields):
    return list(csv.DictReader(io.StringIO(to_csv(run(*steps, **fields)))))


def suite(*steps, **fields):
    return ElementTree.fromstring(to_junit(run(*steps, **fields))).find("testsuite")


def test_csv_has_a_line_for_each_size_and_for_each_plain_step():
    found = lines(
        step(matrix={"proto": "LL", "offset": -1}, groups=("net",), result=result(spread=0.1)),
        step("ping", result=None),
    )
    columns = ("step", "hosts", "size_bytes", "busbw", "busbw_min", "matrix.proto", "matrix.offset")
    assert [[line[name] for name in columns] for line in found[1:]] == [
        ["net / allreduce", "n[1-2]", "1048576", "10.0", "9.0", "LL", "-1"],
        ["net / allreduce", "n[1-2]", "16777216", "20.0", "18.0", "LL", "-1"],
        ["ping", "n[1-2]", "", "", "", "", ""],
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"result": result(verdict="invalid")},
        {"status": "running", "result": merge([result()], 3)},
        {"result": result(ranks=1)},
    ],
)
def test_csv_leaves_out_figures_that_cannot_be_trusted(fields):
    found = lines(step(**fields))
    assert [line["size_bytes"] for line in found] == ["1024", "1048576", "16777216"]
    assert {line[name] for line in found for name in ("time_us", "algbw", "busbw")} == {""}


@pytest.mark.parametrize("text", ["=1+1", "+1", "-A1", "@SUM(A1)", " =1", "\t=1", "\n=1", "＝1"])
def test_csv_never_starts_a_cell_like_a_formula(text):
    line = lines(step(text, matrix={"x": text}, error=text), name=text)[0]
    assert {line[name] for name in ("playbook", "step", "matrix.x", "error")} == {f"'{text}"}


def test_csv_colour_codes_cannot_hide_a_formula():
    assert lines(step("\x1b[0m=1"))[0]["step"] == "'=1"


@pytest.mark.parametrize(
    ("fields", "tag", "kind"),
    [
        ({}, None, None),
        ({"status": "unchanged"}, None, None),
        ({"result": result(verdict="unchecked")}, None, None),
        ({"status": "skipped"}, "skipped", None),
        ({"status": "running"}, "error", "running"),
        ({"status": "failed", "error": "exit 3"}, "failure", "failed"),
        ({"result": result(verdict="invalid")}, "failure", "invalid"),
        ({"status": "failed", "checks": (Check("busbw", False, "too slow"),)}, "failure", "expectation"),
    ],
)
def test_junit_outcome_of_a_step(fields, tag, kind):
    outcomes = [each for each in suite(step(**fields)).find("testcase") if each.tag != "system-out"]
    assert [(each.tag, each.get("type")) for each in outcomes] == ([(tag, kind)] if tag else [])


def test_junit_counts():
    found = suite(step(), step(status="failed"), step(status="skipped"), status="failed")
    assert [found.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]


@pytest.mark.parametrize("status", ["failed", "interrupted", "running"])
def test_junit_is_never_green_for_a_run_that_is_not_ok(status):
    assert suite(step(), status=status, error="a host vanished").find("*/error").text == "a host vanished"


def test_junit_does_not_fail_a_run_for_an_attempt_that_was_made_good():
    found = suite(step(status="failed", error="flaky"), step())
    assert (found.get("failures"), found.get("skipped")) == ("0", "1")
    assert suite(step(status="failed"), step(hosts=("n1", "spare"))).get("failures") == "0"
    assert suite(step(status="failed"), step(), status="failed").get("failures") == "1"


def test_junit_gives_no_peak_for_an_invalid_result():
    assert "20 GB/s" in to_junit(run(step()))
    assert "GB/s" not in to_junit(run(step(result=result(verdict="invalid"))))


@settings(max_examples=60)
@given(st.text(st.characters() | st.sampled_from('\x00\x1b\r\n"<&,\udc80\uffff]>'), max_size=12))
def test_any_text_gives_files_that_parse(text):
    record = run(step(text, status="failed", error=text, matrix={text: text}), name=text, status="failed")
    assert len(ElementTree.fromstring(to_junit(record).encode()).findall("*/testcase/failure")) == 1
    table = list(csv.reader(io.StringIO(to_csv(record).encode().decode())))
    assert [len(line) for line in table] == [len(table[0])] * 4


def test_every_round_is_kept_so_a_failed_one_is_not_hidden():
    rounds = run(step(status="failed", error="boom"), status="failed"), run(step())
    root = ElementTree.fromstring(to_junit(*rounds))
    assert [each.get("failures") for each in (root, *root)] == ["1", "1", "0"]
    assert {line["run"] for line in csv.DictReader(to_csv(*rounds).splitlines())} == {
        each.id for each in rounds
    }


def cases(*steps):
    root = ElementTree.fromstring(to_junit(run(*steps, status="failed")))
    return {
        case.get("name"): [(each.tag, each.get("type")) for each in case if each.tag != "system-out"]
        for case in root.iter("testcase")
    }


def test_junit_has_a_case_for_each_host():
    outcomes = (
        HostOutcome("n1", "ok"),
        HostOutcome("n2", "failed", "exit code 4"),
        HostOutcome("n3", "stopped"),
    )
    assert cases(step("ecc", result=None, status="failed", outcomes=outcomes)) == {
        "ecc on n1": [],
        "ecc on n2": [("failure", "failed")],
        "ecc on n3": [("skipped", None)],
    }
    assert cases(step("ecc", result=None, status="failed", outcomes=outcomes[::2]))["ecc"] == [
        ("failure", "failed")
    ]


def test_a_busy_step_has_its_own_kind_in_junit():
    assert cases(step(result=None, status="failed", error_kind="busy")) == {"allreduce": [("error", "busy")]}


def test_csv_has_a_line_for_each_output():
    outcome = HostOutcome("n1", "ok", outputs={"gbps": "3.5", "disk": "=cmd"}, figures={"gbps": 3.5})
    found = lines(step(result=None, outcomes=(outcome,)))
    assert [(each["hosts"], each["output"], each["value"]) for each in found[:2]] == [
        ("n1", "gbps", "3.5"),
        ("n1", "disk", "'=cmd"),
    ]
