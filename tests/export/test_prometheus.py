"""From real applies on the bed, through Debian's Prometheus, to every panel and every alert.

Some things cannot come from a healthy machine without GPUs, and are stored as records instead (`pretend`):
a measurement that is hours old, a benchmark that never started, a topology that changes and has faults,
and faults of hardware and cables.
"""

import os
import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from clusterctl.export.metrics.families import FAMILIES
from clusterctl.model.records import HostRecord
from clusterctl.store import Store
from tests import records
from tests.bench.samples import nccl
from tests.export import servers
from tests.export.grafana import DASHBOARDS, NAMES, dashboard
from tests.export.servers import BUS, Exposition, ask
from tests.export.test_metrics import BROKEN_XML, CHECKED, MISCABLED
from tests.support import ROOT, clusterctl, need_program, wait_until

pytestmark = pytest.mark.slow

SECRET = "hunter2-hunter2"
HEALTH = ROOT / "playbooks/health.yaml"
WATCHED = ROOT / "tests/export/watched.yaml"
NETWORK = 'over the "network"'


def settings(bed, folder):
    (folder / "tiny").mkdir()
    (folder / "tiny/tiny.c").write_text("int answer = 42;\n")
    for name, wrong in (("right", "0"), ("wrong", "7")):
        (folder / f"{name}.log").write_text("\n".join(nccl(hosts="aaaa", wrong=wrong)) + "\n")
    (tool := folder / "all_reduce_perf").write_text('#!/bin/sh\n[ "$PMI_RANK" != 0 ] || cat "$LOG"\n')
    tool.chmod(0o755)
    values = {"folder": folder, "private": bed.private, "api_key": SECRET}
    values |= {
        "topology": ROOT / "topology/nvlink-8gpu.xml",
        "mpirun": Path(sys.executable).with_name("mpiexec"),
    }
    return [f"--set={name}={value}" for name, value in values.items()]


@pytest.fixture(scope="module")
def applied(cluster, tmp_path_factory):
    """The exposition that the last apply wrote, and what that apply printed."""
    need_program("cc", "prometheus", "prometheus-pushgateway")
    cluster.revive()
    cluster.wipe()
    folder = tmp_path_factory.mktemp("applied")
    flags = settings(cluster, folder)
    cluster.clusterctl("apply", WATCHED, *flags)
    cluster.clusterctl("runs", "baseline", "last")
    cluster.throttle("n2", "10mbit")
    cluster.clusterctl("apply", WATCHED, *flags, "--set=again=true", expect=1)
    cluster.clusterctl("rollout", "undo", f"{cluster.private}/undo", "--hosts=n[1-2]")
    (pairs := folder / "pairs.yaml").write_text(
        "steps: [{name: pairs, ranks: {per_host: 1}, bench: {sizes: 256K, iters: 3, warmup: 1}}]"
    )
    cluster.clusterctl("diagnose", pairs, "--hosts=n[1-4]", "--no-narrow", "--threshold=90%", expect=1)
    cluster.unthrottle()
    outputs = ("--textfile", folder / "a.prom", "--push", "127.0.0.1:9091")  # nothing listens there, on n1
    (site := folder / "site.yaml").write_text(
        """steps: [{name: disk, shell: 'echo gbps=3.5 >$CLUSTERCTL_OUTPUT'}]"""
    )
    cluster.clusterctl("apply", site, "--hosts=n1")
    done = cluster.clusterctl("apply", HEALTH, "--hosts=n3", "--every=1h", "--rounds=1", *outputs)
    return Exposition((folder / "a.prom").read_text()), done.stdout


def test_an_outage_warns_and_the_run_succeeds(applied):
    page, printed = applied
    assert re.search("warning: metrics were not pushed to .*: Connection refused", printed)
    assert page.value("run_status", playbook="health", status="ok") == 1
    assert page.find(BUS, playbook="health", step="within a host", hosts="n3", tool="mpi", device="cpu")


def test_the_metrics_tell_what_happened(applied):
    page, _ = applied
    assert servers.promtool("check", "metrics", input=page.text) == ""
    assert page.value(BUS, step=NETWORK, size_bytes="262144") < 2 * 10e6 / 8
    assert page.value("collective_baseline_ratio", step=NETWORK) < 0.9
    assert set(page.by("matrix", BUS, step="simulated GPUs", size_bytes="1048576")) == {"log=right"}
    assert page.value("collective_verdict", matrix="log=wrong", verdict="invalid") == 1
    assert page.value("build_cache_hit", artifact="tiny") == 1
    undone = page.by("into", "rollout_undone", host="n1")
    assert {Path(into).name for into, value in undone.items() if value} == {"undo"}
    assert page.value("diagnosis_suspect_slowdown_ratio", kind="host", hosts="n2", confirmed="true") > 0.9
    assert page.find("diagnosis_pair_bus_bandwidth_bytes_per_second", tool="mpi", device="cpu")
    assert page.value("step_output", step="disk", host="n1", output="gbps") == 3.5
    assert set(page.by("host", "host_up").values()) == {1}
    of_faults = (
        "topology_lint_rule",
        "health_",
        "fabric_",
        "step_busy",
        "step_host",
        "step_output_min",
        "collective_one",
    )
    assert [name for name in FAMILIES if not page.find(name) and not name.startswith(of_faults)] == []


def test_no_secret_and_no_run_id_is_in_a_metric(cluster, applied):
    page, _ = applied
    (label,) = page.by("matrix", "step_status", step="compile", status="ok")
    assert re.fullmatch("login=me:<redacted>#[0-9a-f]{8}", label)
    tokens = [path.read_text().strip() for path in (cluster.home / "tokens").iterdir()]
    with Store(cluster.home) as store:
        ids = [run.id for run in store.runs()]
    assert tokens and ids and not [each for each in (SECRET, *tokens, *ids) if each in page.text]


def pretend(home):
    old = records.step(hosts=("n9",), started_at=time.time() - 4 * 3600)
    never_started = records.step("busy", status="failed", result=None)
    changed = {"hosts": (HostRecord("n1", topology="changed"),), "topologies": {"changed": BROKEN_XML}}
    with Store(home) as store:
        store.add(records.run(old, never_started, CHECKED, name="health", **changed))
        store.add(records.run(name="fabric lint", kind="diagnose", diagnosis=MISCABLED))


def configure(folder, targets):
    """The shipped files, with these ports, a fast clock, and no waiting before an alert fires."""
    config, rules = (
        yaml.safe_load((DASHBOARDS / name).read_text()) for name in ("prometheus.yml", "alerts.yml")
    )
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    for job, target in zip(config["scrape_configs"], targets, strict=True):
        job["static_configs"][0]["targets"] = [target]
    for rule in rules["groups"][0]["rules"]:
        rule.pop("for", None)
    (folder / "alerts.yml").write_text(yaml.safe_dump(rules))
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return {rule["alert"] for rule in rules["groups"][0]["rules"]}


def filled(text, values):
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], text)


def opened(prometheus, board, instance):
    """Each variable's value when the dashboard opens, from its own query."""
    values = {"__range": "2d", "instance": instance}
    for variable in board["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        options = ask(prometheus, f"label/{label}/values", **{"match[]": filled(series, values)})
        assert options, variable["name"]
        if label == "size_bytes":  # Grafana would take the largest, at which nothing has a baseline
            options = [each for each in options if each == "262144"]
        values.setdefault(variable["name"], variable.get("allValue") or options[0])
    return values


def check_panel(prometheus, panel, values, at):
    for target in panel["targets"]:
        query = filled(target["expr"], values)
        if target["instant"]:
            rows = ask(prometheus, "query", query=query, time=at)["result"]
        else:
            rows = ask(prometheus, "query_range", query=query, start=at - 60, end=at, step=1)["result"]
        assert rows, f"{panel['title']}: no rows from {query}"
        shown = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
        for options in (each["options"] for each in panel.get("transformations", ())):
            shown |= {*options.get("indexByName", ()), options.get("rowField"), options.get("columnField")}
        may_be_empty = {None, "Value", "group", "matrix", "part", "driver", "version"}
        assert shown - may_be_empty <= {label for row in rows for label in row["metric"]}, panel["title"]


def good_scrape(prometheus, matchers):
    """Its instance and time. On a busy machine a later scrape may time out, and leave nothing to query."""
    query = f"timestamp(clusterctl_topology_info{{{matchers}}})"
    (row,) = wait_until(lambda: ask(prometheus, "query", query=query)["result"], what=query)
    return row["metric"]["instance"], float(row["value"][1]) + 0.001


def firing(prometheus):
    return {
        each["labels"]["alertname"]
        for each in ask(prometheus, "alerts")["alerts"]
        if each["state"] == "firing"
    }


def test_every_panel_has_rows_and_every_alert_fires(cluster, applied, tmp_path):
    env = {"CLUSTERCTL_HOME": str(cluster.home)}
    with ExitStack() as watching, ExitStack() as exporting:
        gateway = exporting.enter_context(servers.pushgateway())
        exporter = exporting.enter_context(servers.exporter(os.environ | env))
        alerts = configure(tmp_path, (exporter, gateway))
        prometheus = watching.enter_context(servers.prometheus(tmp_path / "prometheus.yml"))

        real = {"BandwidthRegressed", "ResultInvalid", "ExpectationMissed", "RolloutFailed", "RolloutDrifted"}
        real = {f"Clusterctl{name}" for name in (*real, "SuspectConfirmed")}
        wait_until(lambda: firing(prometheus) == real, what="the alerts of the real applies, and no others")

        pretend(cluster.home)
        clusterctl("metrics", "--push", gateway, env=env)
        for route in (f'instance="{exporter}"', f'instance!="{exporter}"'):  # scraped, then pushed
            instance, at = good_scrape(prometheus, f'{route}, fingerprint="changed"')
            for board in map(dashboard, NAMES):
                values = opened(prometheus, board, instance)
                for panel in board["panels"]:
                    check_panel(prometheus, panel, values, at)

        cluster.cut("n4")
        cluster.clusterctl("apply", HEALTH, "--hosts=n[3-4]", "--every=1h", "--rounds=1")
        with Store(cluster.home) as store:
            assert {each.hosts for each in store.get(store.runs()[0].id).steps if each.result} == {("n3",)}
        down = wait_until(
            lambda: ask(prometheus, "query", query="clusterctl_host_up == 0")["result"], what="n4 down"
        )
        assert {row["metric"]["host"] for row in down} == {"n4"}
        cluster.mend("n4")

        absent = "ClusterctlMetricsAbsent"
        wait_until(lambda: firing(prometheus) == alerts - {absent}, what="the other alerts")
        exporting.close()
        wait_until(lambda: absent in firing(prometheus), what=absent)
