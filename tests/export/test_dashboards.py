"""The files of dashboards/, without a server."""

import re
import subprocess
import sys

import pytest
import yaml
from jsonschema import Draft7Validator

from clusterctl.cli.metrics import DEFAULT_ADDRESS
from clusterctl.export.metrics.families import FAMILIES
from tests.export.grafana import DASHBOARDS, NAMES, dashboard, schemas
from tests.export.servers import promtool
from tests.support import ROOT

RULE_TESTS = ROOT / "tests/export/alerts_test.yml"


def load(relative):
    return yaml.safe_load((DASHBOARDS / relative).read_text())


def violations(document):
    by_kind = schemas()
    parts = [("dashboard", document)]
    for panel in document["panels"]:
        custom = {key: value for key, value in panel["fieldConfig"]["defaults"].items() if key == "custom"}
        parts.append((panel["type"], {"options": panel["options"], **custom}))
    errors = (each for kind, part in parts for each in Draft7Validator(by_kind[kind]).iter_errors(part))
    return [f"{each.json_path}: {each.message[:200]}" for each in errors]


def test_the_dashboards_are_what_their_generator_gives(tmp_path):
    subprocess.run([sys.executable, "-B", DASHBOARDS / "generate.py", tmp_path], check=True, timeout=60)
    made = {path.name: path.read_text() for path in tmp_path.glob("*.json")}
    assert made == {path.name: path.read_text() for path in DASHBOARDS.glob("*.json")}
    assert sorted(made) == NAMES


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_grafanas_schema_accepts_them(name):
    assert violations(dashboard(name)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoil",
    [
        lambda board: board.update(schemaVersion="42"),
        lambda board: board["templating"]["list"][0].update(type="source"),
        lambda board: board["panels"][0]["gridPos"].pop("w"),
        lambda board: board["panels"][0]["options"].update(graphMode="pie"),
        lambda board: board["panels"][4]["fieldConfig"]["defaults"]["custom"].update(lineWidht=1),
    ],
)
def test_grafanas_schema_refuses_a_spoilt_one(spoil):
    spoil(board := dashboard(NAMES[0]))
    assert len(violations(board)) == 1


@pytest.mark.parametrize("name", NAMES)
def test_panels_use_the_datasource_variable_and_the_unit_of_their_metric(name):
    for panel in dashboard(name)["panels"]:
        assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24
        for target in panel["targets"]:
            assert target["datasource"]["uid"] == panel["datasource"]["uid"] == "${datasource}"
            if "_bytes_per_second" in target["expr"]:
                unit = "percentunit" if " / " in target["expr"] else "Bps"
                assert panel["fieldConfig"]["defaults"]["unit"] == unit


@pytest.mark.parametrize("name", [*NAMES, "alerts.yml"])
def test_only_real_metrics_are_named(name):
    named = set(re.findall(r"clusterctl_(\w+)", (DASHBOARDS / name).read_text()))
    assert named and named <= set(FAMILIES)


def test_promtool_accepts_the_configuration_and_sees_each_alert_fire():
    promtool("check", "config", DASHBOARDS / "prometheus.yml")
    promtool("check", "rules", DASHBOARDS / "alerts.yml")
    promtool("test", "rules", RULE_TESTS)
    cases = [
        case for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for case in test["alert_rule_test"]
    ]
    alerts = {rule["alert"] for rule in load("alerts.yml")["groups"][0]["rules"]}
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == alerts


def test_the_compose_file_mounts_what_exists_and_the_addresses_agree():
    services = load("compose.yaml")["services"]
    mounts = dict(
        each.split(":")[1::-1] for service in services.values() for each in service.get("volumes", ())
    )
    assert all((DASHBOARDS / source).exists() for source in mounts.values() if source.startswith("."))
    assert mounts[load("provisioning/dashboards/clusterctl.yaml")["providers"][0]["options"]["path"]] == "."
    listens = {
        name: services[name]["command"][-1].partition("=")[2] for name in ("prometheus", "pushgateway")
    }
    (datasource,) = load("provisioning/datasources/clusterctl.yaml")["datasources"]
    assert datasource["url"] == f"http://{listens['prometheus']}"
    targets = [job["static_configs"][0]["targets"] for job in load("prometheus.yml")["scrape_configs"]]
    assert targets == [[DEFAULT_ADDRESS], [listens["pushgateway"]]]
