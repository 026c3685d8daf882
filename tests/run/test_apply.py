"""The real command on an embedded Ray."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from clusterctl.model.paths import short_hostname
from clusterctl.model.units import parse_cpulist
from clusterctl.store import Store
from tests.plan.planning import write
from tests.support import CLUSTERCTL, ROOT, clusterctl, clusterctl_json, wait_until

pytestmark = pytest.mark.slow

SLEEPERS = """
    steps:
      - {name: first, run: ["true"]}
      - name: sleepers
        ranks: {per_host: 2}
        timeout: "{{ vars.timeout }}"
        env: {DIR: "{{ vars.dir }}"}
        shell: 'echo $$ > "$DIR/tmp$RANK"; mv "$DIR/tmp$RANK" "$DIR/pid$RANK"; exec sleep 600'
      - {name: never, run: ["true"]}
    vars: {dir: null, timeout: 10m}
"""


def statuses(run):
    return [(step["name"], step["status"]) for step in run["steps"]]


def sleepers_alive(folder):
    return [Path(f"/proc/{path.read_text().strip()}").exists() for path in folder.glob("pid*")]


def test_the_main_job_on_a_terminal_and_afterwards():
    ours, theirs = pty.openpty()
    command = [*CLUSTERCTL, "apply", ROOT / "playbooks/allreduce.yaml"]
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        screen = b"".join(iter(lambda: read_or_end(ours), b"")).decode()
    os.close(ours)
    assert process.returncode == 0, screen
    assert "\x1b[1;32mvalid" in screen
    assert "\r\x1b[K" in screen  # the status line was drawn, and taken away

    (step,) = clusterctl_json("runs", "show", "last")["steps"]
    assert (step["result"]["verdict"], step["result"]["ranks"]) == ("valid", len(step["ranks"]))
    assert all(set(parse_cpulist(rank["cpus"])) <= os.sched_getaffinity(0) for rank in step["ranks"])
    shown = clusterctl("runs", "show", "last").stdout
    assert "busbw (GB/s)" in shown
    assert "\x1b" not in shown
    assert "clusterctl_collective_bus_bandwidth_bytes_per_second{" in clusterctl("metrics").stdout


def read_or_end(descriptor):
    try:
        return os.read(descriptor, 65536)
    except OSError:
        return b""


def test_failures_retries_and_groups(tmp_path):
    text = """
        steps:
          - {name: flaky, retries: 2, shell: "echo >> tries; test $(wc -l < tries) = 2"}
          - name: tolerant
            keep_going: true
            steps:
              - {name: piped, shell: "false | cat; echo not reached"}
              - {name: after it, run: ["true"]}
          - name: again
            retries: 1
            steps:
              - {name: count, shell: "echo >> rounds"}
              - {name: second round, shell: "test $(wc -l < rounds) = 2"}
          - {name: cells, matrix: {code: [3, 0]}, keep_going: true, run: [sh, -c, "exit {{ matrix.code }}"]}
          - {name: elsewhere, when: "{{ host.name == 'none' }}", run: ["true"]}
          - name: ranks
            ranks: {per_host: 2}
            shell: 'if [ $RANK = 1 ]; then echo last words >&2; exit 7; fi; sleep 600'
          - {name: never, run: ["true"]}
    """
    report = tmp_path / "junit.xml"
    run = clusterctl_json("apply", write(tmp_path, text), "--junit", report, expect=1)
    assert run["status"] == "failed"
    assert statuses(run) == [
        ("flaky", "ok"),
        ("piped", "failed"),
        ("after it", "skipped"),
        *[("count", "ok"), ("second round", "failed"), ("count", "ok"), ("second round", "ok")],
        *[("cells", "failed"), ("cells", "ok")],
        ("elsewhere", "skipped"),
        ("ranks", "failed"),
        ("never", "skipped"),
    ]
    assert run["steps"][0]["attempts"] == 2
    assert "attempt 1 of 3 failed" in run["steps"][0]["warnings"][0]
    assert run["steps"][-2]["error"] == f"rank 1 on {short_hostname()} exited with status 7\n  | last words"
    assert len(ElementTree.parse(report).findall(".//testcase")) == len(run["steps"])


def test_a_rank_gets_what_the_plan_says_in_a_c_locale(tmp_path):
    (tmp_path / "set env.sh").write_text("export FROM_SCRIPT=1 KEPT=script LIB=/script\n")
    clusterctl("topo", "discover", "--output", tmp_path / "host.xml")
    text = f"""
        vars: {{text: null}}
        topology: host.xml
        steps:
          - name: 显示/../x
            ranks: {{per_host: 1}}
            source: {tmp_path}/set env.sh
            wrap: [env, WRAPPED=1]
            limits: {{nofile: 777}}
            env:
              TEXT: "{{{{ vars.text }}}}"
              FILE: "{{{{ host.topology_file }}}}"
              KEPT: playbook
              LIB: {{prepend: /first}}
              HOME: null
            shell: |
              cmp "$FILE" {tmp_path}/host.xml
              echo "$TEXT|$FROM_SCRIPT|$KEPT|$LIB|${{HOME-unset}}|$WRAPPED|$(ulimit -n)"
    """
    value = "$(touch x); {{ 7 * 7 }} [red]带宽"
    args = write(tmp_path, text, "my playbook.yaml"), "--set", f"text={value}"
    done = clusterctl("apply", *args, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    wanted = f"{value}|1|playbook|/first:/script|unset|1|777"
    assert wanted in clusterctl("runs", "logs", "last").stdout
    assert "|1|playbook|" in done.stdout


def test_secrets_reach_the_rank_and_nothing_else(tmp_path, home):
    text = """
        vars: {word: null}
        env: {HF_TOKEN: "{{ vars.word }}", DB_PASSWORD: written-in-the-file}
        steps:
          - name: s
            shell: 'test ${#HF_TOKEN} = 14; echo "it is $HF_TOKEN $DB_PASSWORD $SITE_SECRET" >&2; env; false'
    """
    env = {"SITE_SECRET": "from-the-site", "CLUSTERCTL_TOKEN": "the-clusters-token"}
    done = clusterctl(
        "apply", write(tmp_path, text), "--set", "word=given-by-a-set", "--json", env=env, expect=1
    )
    assert "it is <redacted> <redacted> <redacted>" in done.stderr
    clusterctl("runs", "report", "last", "--output", home / "report.html")
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    everything = stored.decode(errors="replace") + done.stdout + done.stderr + clusterctl("metrics").stdout
    assert [
        each for each in ("given-by-a-set", "written-in-the-file", *env.values()) if each in everything
    ] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_every_rank_and_keeps_the_run(tmp_path, number):
    command = [*CLUSTERCTL, "apply", write(tmp_path, SLEEPERS), "--set", f"dir={tmp_path}", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: sleepers_alive(tmp_path) == [True, True], what="both ranks")
        os.killpg(process.pid, number)  # as a terminal does: to the whole group
        run = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, run["status"], run["state"]) == (130, "failed", "interrupted")
    assert statuses(run) == [("first", "ok"), ("sleepers", "failed"), ("never", "skipped")]
    assert sleepers_alive(tmp_path) == [False, False]
    with Store() as store:
        assert store.get(run["run"]).status == "interrupted"


def test_a_timeout_stops_every_rank(tmp_path):
    args = "--set", f"dir={tmp_path}", "--set", "timeout=2s"
    run = clusterctl_json("apply", write(tmp_path, SLEEPERS), *args, expect=1)
    assert run["steps"][1]["error"] == f"timed out after 2.0 s on {short_hostname()}"
    assert sleepers_alive(tmp_path) == [False, False]


def test_every_repeats_through_a_monitoring_outage(tmp_path):
    path = write(tmp_path, 'steps: [{name: s, run: ["true"]}]')
    outputs = "--push", "http://127.0.0.1:1", "--textfile", tmp_path / "c.prom"
    done = clusterctl("apply", path, "--every", "1s", "--rounds", "2", *outputs)
    assert done.stdout.count("warning: ") == 2
    assert "clusterctl_" in (tmp_path / "c.prom").read_text()
    with Store() as store:
        assert [run.status for run in store.runs()] == ["ok", "ok"]


def test_every_keeps_a_failed_round_in_the_report(tmp_path):
    path = write(tmp_path, f"steps: [{{name: s, shell: 'rm {tmp_path}/fault 2>&- && exit 1; true'}}]")
    (tmp_path / "fault").touch()
    clusterctl("apply", path, "--every", "1ms", "--rounds", "2", "--junit", tmp_path / "j.xml", expect=1)
    suites = ElementTree.parse(tmp_path / "j.xml").findall("testsuite")
    assert [each.get("failures") for each in suites] == ["1", "0"]


def test_a_step_that_finds_its_host_busy_leaves_the_last_figure(tmp_path):
    text = """steps: [{name: s, exclusive: true, shell: 'echo speed=4711 > "$CLUSTERCTL_OUTPUT"'}]"""
    clusterctl("apply", path := write(tmp_path, text))
    holder = write(tmp_path, "steps: [{name: s, exclusive: true, shell: 'echo; sleep 600'}]", "holder.yaml")
    run = clusterctl_json("apply", holder, "--detach")["run"]
    try:
        wait_until(lambda: list(Store().read_log(run, 0)), what="the holder")
        assert clusterctl_json("apply", path, expect=1)["steps"][0]["error_kind"] == "busy"
        assert "} 4711" in clusterctl("metrics").stdout
    finally:
        clusterctl("runs", "cancel", run)
        clusterctl("runs", "wait", run, expect=130)


def test_every_leaves_out_a_host_that_another_run_holds(cluster, tmp_path):
    text = f"steps: [{{name: s, shell: 'touch {tmp_path}/$(hostname); [ $(hostname) != n2 ] || sleep 600'}}]"
    repeat = "apply", write(tmp_path, text), "--every", "1h", "--rounds", "1", "--hosts"
    holder = cluster.popen("n1", [*CLUSTERCTL, *repeat, "n2"], stdout=subprocess.DEVNULL)
    wait_until((tmp_path / "n2").exists, what="the first run")
    shown = cluster.clusterctl(*repeat, "n[1-3]").stdout
    assert "left out n2: busy, held by run" in shown
    assert "shell on n[1,3]" in shown
    holder.terminate()
    assert holder.wait(60) == 130


def test_hosts_by_label_with_output_shown_once_and_an_unknown_host(cluster, tmp_path):
    path = write(tmp_path, "hosts: rack=a\nsteps: [{name: s, run: [echo, 'rack {{ host.labels.rack }}']}]")
    assert cluster.clusterctl("apply", path).stdout.count("| rack a") == 1
    assert "n9" in cluster.clusterctl("apply", path, "--hosts", "n1,n9", expect=3).stderr
    run = cluster.clusterctl_json("apply", path, "--hosts", "n1,n9", "--skip-unreachable")
    assert run["steps"][0]["hosts"] == ["n1"]
    assert run["warnings"] == ["left out n9: not a member of the cluster"]


def test_a_plain_playbook_starts_without_the_slow_imports(tmp_path):
    command = [*CLUSTERCTL, "apply", write(tmp_path, 'steps: [{name: s, run: ["true"]}]')]
    command[1:1] = ["-X", "importtime"]
    said = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert {"ray", "pydantic"} <= imported
    assert not imported & {"jinja2", "rich", "networkx", "importlib.metadata", "urllib.request", "filelock"}
