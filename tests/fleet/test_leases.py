"""Leases: how long silence is borne, outages, and renewal through other hosts' agents."""

import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import Future

import pytest

from clusterctl.fleet import links, network
from tests.fleet.local import run
from tests.fleet.on_bed import Applying, playbook
from tests.support import wait_until


def seconds_borne(monkeypatch, lease_s, down):
    """The network is down during those seconds of a silence that never ends."""
    with socket.create_server(("127.0.0.1", 0)) as peer:
        silence = network.Silence(peer.getsockname())
        monkeypatch.setattr(network, "_answered", lambda dial: int(silence.seconds) not in down)
        while not silence.outlasts(lease_s):
            pass
        silence.close()
    return silence.seconds


def test_a_dead_peer_or_a_lasting_cut_ends_the_lease_on_time(monkeypatch):
    assert seconds_borne(monkeypatch, 8, down=()) == 9.5
    assert seconds_borne(monkeypatch, 8, down=range(999)) == 11
    assert seconds_borne(monkeypatch, 8, down=range(0, 999, 2)) <= 33  # a link that flaps for good


@pytest.mark.parametrize(("lease_s", "outage_s"), [(8, 5), (8, 8), (120, 119)])
def test_after_an_outage_tcp_gets_the_time_to_resend(monkeypatch, lease_s, outage_s):
    assert seconds_borne(monkeypatch, lease_s, down=range(1, 1 + outage_s)) > 1 + 2 * outage_s


@pytest.mark.slow
def test_one_call_renews_many_hosts_and_a_silent_relay_costs_only_its_own(agents, monkeypatch):
    monkeypatch.setattr(links, "FEW_HOSTS", 1)
    find, renewals, silent = agents.find, Counter(), set()

    def reach(member):
        def send(method, *args):
            renewals[member.name] += method == "renew"
            return Future() if member.name in silent else find(member.name)(method, *args)

        return send

    monkeypatch.setattr(agents, "reach", reach)
    fleet = agents.fleet(*"abcd")
    for name in "abcd":
        fleet.attach([name])
    wait_until(lambda: renewals["a"] >= 4)
    assert +renewals == {"a": renewals["a"]}
    silent.update("ad")  # the other agents still reach both
    monkeypatch.setattr(links, "_CHECK_S", 5)
    outcome = run(fleet, *["sleep 8"] * 4, hosts="abcd", lease_s=5).outcome
    assert [each.ok for each in outcome.exits] == [False, True, True, False]
    assert renewals["b"] > renewals["c"]  # b took a's place


def test_renewals_go_out_while_answers_are_late_and_then_reach_each_host_directly():
    calls = []

    def link(number):
        def send(method, lease, lease_s, others):
            calls.append((number, len(others)))
            return Future()

        return links.Link(f"h{number}", "", send, "", network.Silence(None))

    heartbeat, hosts = links.Heartbeat(), [link(number) for number in range(128)]
    heartbeat.stop()
    for seconds in range(1, 5):
        for each in hosts:
            each.silence.seconds = seconds
        heartbeat._renew(hosts)
    assert calls[:6] == [(0, 63), (64, 63), (1, 62), (65, 62), (2, 61), (66, 61)]
    assert sorted(number for number, _ in calls) == list(range(128))


def holding(bed, **keys):
    """A job on n2 and n3 that runs until the returned file exists."""
    go = bed.folder / f"go-{time.monotonic_ns()}"
    step = {
        "ranks": {"per_host": 1},
        "shell": f"until [ -e {go} ]; do echo waiting $RANK $((++n)); sleep 0.2; done",
    }
    applying = Applying(bed, playbook(bed, step | keys, hosts="n[2-3]"))
    wait_until(lambda: all(runs(bed, host, go) for host in ("n2", "n3")))
    return applying, go


def runs(bed, host, go):
    return any(go.name in each.command for each in bed.processes(host))


@pytest.mark.slow
def test_an_outage_shorter_than_the_lease_ends_nothing(cluster):
    applying, go = holding(cluster)
    cluster.cut("n1")  # the controller and the head. TCP resends after 6 s, and then not before 12 s
    time.sleep(7)
    cluster.mend("n1")
    heard = applying.said.count("waiting")
    wait_until(lambda: applying.said.count("waiting") > heard + 150 or applying.process.poll() is not None)
    go.touch()
    applying.ends(0)


@pytest.mark.slow
def test_a_paused_controller_loses_only_the_job_with_the_short_lease_and_accuses_no_host(cluster):
    (short, short_go), (long, long_go) = holding(cluster), holding(cluster, lease="2m")
    for each in (long, short):
        each.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not runs(cluster, "n2", short_go) and not runs(cluster, "n3", short_go))
    time.sleep(1)
    for each in (long, short):
        each.process.send_signal(signal.SIGCONT)
    said = " ".join(short.ends(1).split())
    assert "The job was stopped: clusterctl on n1 was paused or disconnected for over 8 s." in said
    assert "lost the host" not in said
    long_go.touch()
    long.ends(0)


RELAYED = """
import time
from clusterctl.fleet import links
from clusterctl.fleet.fleet import open_fleet
links.FEW_HOSTS, real, renewals = 1, links.Link.renew, []
links.Link.renew = lambda link, lease_s, others: (renewals.append(len(others)), real(link, lease_s, others))
with open_fleet(None, run_id="relayed") as fleet:
    fleet.attach(fleet.members)
    while renewals[-3:] != [4, 4, 4] and len(renewals) < 100:
        time.sleep(0.1)
    print(renewals[-3:])
"""


@pytest.mark.slow
def test_a_real_agent_renews_the_others_leases(cluster):
    assert cluster.run("n1", [sys.executable, "-c", RELAYED]).stdout == "[4, 4, 4]\n"


@pytest.mark.slow
def test_a_run_whose_controller_is_cut_off_is_not_shown_as_running_and_still_gets_its_cancel(cluster):
    path = playbook(cluster, {"run": ["sleep", "600"], "lease": "2m"}, hosts="n2")
    run = cluster.clusterctl_json("apply", path, "--detach", host="n3")["run"]

    def unreachable():
        return [each["unreachable"] for each in cluster.clusterctl_json("ps")["runs"] if each["run"] == run]

    wait_until(lambda: any(each.name == "sleep" for each in cluster.processes("n2")))
    assert unreachable() == [False]
    cluster.cut("n3")
    assert "clusterctl on n3 does not answer" in cluster.clusterctl("runs", "cancel", run, expect=3).stderr
    assert unreachable() == [True]
    cluster.mend("n3")
    cluster.clusterctl("runs", "wait", run, expect=130)


@pytest.mark.parametrize(
    ("answered_s", "renewed_s", "borne_s"),
    [(0, 9, 39.5), (0, 1, 9.5), (9, 9, 9.5)],
    ids=["behind", "up", "cut"],
)
def test_a_backlog_of_answers_is_not_blamed_on_a_host(answered_s, renewed_s, borne_s):
    silent, other = (links.Link(name, "", None, "", network.Silence(None)) for name in "ab")
    silent.answered_at = silent.renewed_at = time.monotonic() - 9
    heartbeat = links.Heartbeat()
    heartbeat.stop()
    while not silent.lost:
        other.answered_at, other.renewed_at = time.monotonic() - answered_s, time.monotonic() - renewed_s
        heartbeat._count_silence([silent, other])
    assert silent.silence.seconds == borne_s
