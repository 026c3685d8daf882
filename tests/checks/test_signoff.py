"""Steps' records to each host's verdict, the sheet in the report, and the shipped acceptance playbook."""

import pytest

from clusterctl.checks.signoff import sign_off, summary
from clusterctl.export.report import to_html
from clusterctl.model.health import Component, DeviceCheck, HostHealth, HostInventory
from clusterctl.model.records import Diagnosis, HostOutcome, PairRecord, RunRecord, StepRecord, Suspect
from tests.support import ROOT, torch_python

HOSTS = ("a", "b")
PLAYBOOK = ROOT / "playbooks/acceptance.yaml"


def step(status="ok", *outcomes, verb="run", **fields):
    each = tuple(
        HostOutcome(host, word, "why" * (word == "failed"))
        for host, word in zip(HOSTS, outcomes, strict=False)
    )
    return StepRecord("s", verb, status, hosts=HOSTS, outcomes=each, **fields)


GOOD = step("ok", "ok", "ok")
UNREAD = tuple(
    HostHealth(host, "warning", (), ("kernel-log",), {"kernel-log": "denied"}, (DeviceCheck("ecc", "0"),))
    for host in HOSTS
)
ONE_PAIR = Diagnosis(1, pairs=(PairRecord(HOSTS, 1, 0.01),), healthy=HOSTS)


@pytest.mark.parametrize(
    ("steps", "verdicts", "last_line"),
    [
        ([GOOD], "pass pass", "2 of 2 hosts passed: a,b"),
        ([GOOD, step("failed", "ok", "failed")], "pass fail", "FAILED: b"),
        ([GOOD, step("failed", "stopped", "failed")], "incomplete fail", "FAILED: b"),
        ([GOOD, step("failed", error="too slow")], "fail fail", "FAILED: a,b"),
        (
            [GOOD, step("failed", error="in use", error_kind="busy")],
            "incomplete incomplete",
            "Not fully tested: a,b",
        ),
        ([GOOD, step("skipped", error="interrupted")], "incomplete incomplete", "Not fully tested: a,b"),
        ([GOOD, step("skipped", error="no torch")], "pass pass", "Could not run on a,b: s: no torch"),
        (
            [GOOD, StepRecord("s", "burn", "skipped", error="its hosts failed earlier: c")],
            "pass pass",
            "2 of 2 hosts passed: a,b",
        ),
        (
            [
                GOOD,
                *(
                    StepRecord("s", "burn", "skipped", hosts=(each,), error=f"no torch on {each}")
                    for each in HOSTS
                ),
            ],
            "pass pass",
            "Could not run on a,b: s: no torch",
        ),
        ([step("ok", "ok", "ok", verb="inventory")], "incomplete incomplete", "Not fully tested: a,b"),
        ([step("ok", "ok", "ok", health=UNREAD)], "pass pass", "Not judged on a,b: s: kernel-log: denied"),
        (
            [GOOD, step("ok", diagnosis=ONE_PAIR)],
            "pass pass",
            "Not judged on a,b: s: speed, as there is no other pair to compare with",
        ),
    ],
)
def test_verdicts(steps, verdicts, last_line):
    sheet = sign_off(HOSTS, steps)
    assert " ".join(each.verdict for each in sheet) == verdicts
    assert [*summary(sheet)][-1] == last_line


@pytest.mark.parametrize("kind", ["link", "switch"])
@pytest.mark.parametrize(("loss", "doubted"), [(0.2, "pass"), (0.7, "fail")])
@pytest.mark.parametrize(("last", "verdict"), [("ok", "pass"), ("failed", "fail"), ("stopped", "incomplete")])
def test_a_slow_link_or_switch_fails_only_its_own_hosts(kind, loss, doubted, last, verdict):
    hosts = tuple("abcde")
    pairs = tuple(PairRecord(pair, 1, 9.0) for pair in zip(hosts, "bcdea", strict=True))
    suspects = Suspect(kind, ("b", "c"), None, 0.5, True), Suspect(kind, ("c", "d"), None, loss, False)
    found = Diagnosis(3, suspects, pairs=pairs, healthy=hosts)
    outcomes = tuple(HostOutcome(host, last if host == "e" else "ok") for host in hosts)
    record = StepRecord("s", "diagnose", "failed", hosts=hosts, outcomes=outcomes, diagnosis=found)
    sheet = sign_off(hosts, [record])
    assert [each.verdict for each in sheet] == ["pass", "fail", "fail", doubted, verdict]
    assert sheet[1].evidence[0].text.endswith("is 50% slower than the others")


def test_the_sheet_shows_hardware_and_evidence_as_text():
    gpus = tuple(Component("accelerator", f"gpu{n}", "H100 <b>", "80 GiB", f"SN{n}") for n in range(2))
    steps = [step(verb="inventory", inventory=(HostInventory("b", gpus),)), step("failed", "ok", "failed")]
    steps.append(step("failed", verb="signoff", signoff=sign_off(HOSTS, steps)))
    page = to_html(RunRecord("id", "acceptance", "apply", "failed", 0, steps=tuple(steps)))
    sheet = page[page.index('<section id="signoff">') :]
    order = [
        "1 of 2 hosts passed",
        ">b<",
        ">fail<",
        "2 x H100 &lt;b&gt; (80 GiB)",
        "SN1",
        ">why<",
        ">a<",
        ">pass<",
    ]
    assert [sheet.index(each) for each in order] == sorted(sheet.index(each) for each in order)


@pytest.mark.slow
@pytest.mark.alone
def test_acceptance_passes_like_hosts_and_names_a_throttled_one_last(cluster):
    for host in cluster.hosts:  # or it would measure how eight ranks share the cores
        cluster.throttle(host, "100mbit")
    flags = ("apply", PLAYBOOK, "--hosts", "n[1-4]", "--set", "max_size=1M", "--set", "burn=1s")
    said = cluster.clusterctl(*flags).stdout
    assert "4 of 4 hosts passed" in said
    assert "Not judged on n[1-4]: together: speed: it has no threshold" in said
    cluster.throttle("n3", "25mbit")
    said = cluster.clusterctl(*flags, "--set", f"python={torch_python()}", expect=1).stdout
    assert said.splitlines()[-1] == "FAILED: n3", said
    assert "note: no fabric is known" in said
    assert (
        "products wrong"
        in cluster.clusterctl_json("runs", "show")["steps"][-1]["signoff"][0]["evidence"][-2]["text"]
    )


@pytest.mark.slow
def test_acceptance_fails_a_missed_threshold(cluster):
    flags = ("--hosts", "n[1-2]", "--set", "max_size=1M", "--set", "together=1000GB/s", "--set", "burn=1s")
    steps = cluster.clusterctl_json("apply", PLAYBOOK, *flags, expect=1)["steps"]
    assert [each["name"] for each in steps if each["status"] == "failed"] == ["together", "sign-off"]
    assert "must be at least 1000 GB/s" in steps[-1]["error"]
