"""The rounds and the narrowing, on simulated clusters."""

import itertools

import pytest

from clusterctl.diagnose.lanes import Lane, Layout, narrow
from clusterctl.diagnose.live import bad_hosts
from clusterctl.diagnose.rounds import investigate, round_robin
from clusterctl.diagnose.step import host_outcomes
from clusterctl.model.records import Diagnosis, Suspect
from tests.diagnose.simulation import Fabric, blame_trials


def confirmed(found):
    assert all(each.confirmed for each in found.suspects), found.suspects
    return {each.hosts if each.kind == "link" else each.hosts[0] for each in found.suspects}


def test_a_simulated_thousand_hosts():
    figures = blame_trials(12, (0.15, 0.6))
    assert figures["ours"][0] >= 0.99
    assert figures["ours"][1] == 0
    assert figures["rule"][0] < 0.5


@pytest.mark.parametrize("speed", [0.5, 0])
@pytest.mark.parametrize("count", [4, 5, 6, 7, 9, 16])
def test_one_bad_host_anywhere_takes_three_rounds(count, speed):
    for index in range(count):
        found = Fabric(count, {f"h{index}": speed}, seed=index).diagnose()
        assert confirmed(found) == {f"h{index}"}
        assert found.rounds <= 3
        assert len(found.healthy) == count - 1
        assert found.suspects[0].slowdown == pytest.approx(1 - speed, abs=0.05)
        assert bool(found.failed) == (speed == 0)


@pytest.mark.parametrize(("count", "bad"), [(3, 1), (4, 2), (5, 2), (6, 3), (8, 4)])
def test_every_placement_of_many_bad_hosts(count, bad):
    for slow in itertools.combinations(Fabric(count).hosts, bad):
        assert confirmed(Fabric(count, dict.fromkeys(slow, 0.5)).diagnose()) == set(slow)


@pytest.mark.parametrize("seed", range(5))
def test_most_hosts_bad_each_in_its_own_way(seed):
    fabric = Fabric(64, seed=seed)
    slow = fabric.random.sample(fabric.hosts, 38)
    fabric.speeds = {host: fabric.random.choice([0, 0.2, 0.5, 0.7]) for host in slow}
    assert confirmed(fabric.diagnose()) == set(slow)


@pytest.mark.parametrize("speed", [0.5, 0])
def test_a_bad_pair_whose_hosts_clear_is_repeated(speed):
    fabric = Fabric(10, {("h2", "h3"): speed})
    found = fabric.diagnose()
    assert (confirmed(found), found.rounds, len(found.healthy)) == ({("h2", "h3")}, 3, 10)
    assert ("h2", "h3") in fabric.rounds[2]


def test_all_pairs_finds_any_link():
    for pair in itertools.combinations(Fabric(5).hosts, 2):
        found = Fabric(5, {pair: 0.5}).diagnose(all_pairs=True)
        assert (confirmed(found), found.rounds) == ({pair}, 6)


@pytest.mark.parametrize("speed", [0.3, 0])
def test_a_passing_disturbance_blames_nobody(speed):
    fabric = Fabric(10)

    def measure(name, pairs):
        fabric.speeds = {"h4": speed} if name == "round 1" else {}
        return fabric.measure(name, pairs)

    found = investigate([fabric.hosts], measure)
    assert (found.suspects, len(found.healthy)) == ((), 10)
    assert "h4 + h5" in found.notes[0]


@pytest.mark.parametrize("noise", [0.1, 0.3])
def test_heavy_noise_seldom_confirms_a_healthy_host(noise):
    found = [Fabric(5, noise=noise, seed=seed).diagnose() for seed in range(200)]
    assert sum(any(suspect.confirmed for suspect in each.suspects) for each in found) <= 8


def test_heavy_noise_does_not_hide_a_throttled_host():
    found = [Fabric(5, {f"h{seed % 5}": 0.07}, noise=0.3, seed=seed).diagnose() for seed in range(100)]
    assert [confirmed(each) for each in found] == [{f"h{seed % 5}"} for seed in range(100)]
    assert sum(each.rounds == 3 for each in found) >= 90


def test_unlike_hosts_are_neither_paired_nor_compared():
    fabric = Fabric(11, {f"h{index}": 0.25 for index in range(5)} | {"h1": 0.1})
    found = investigate([fabric.hosts[:5], fabric.hosts[5:10], ["h10"]], fabric.measure)
    assert (confirmed(found), found.undecided) == ({"h1"}, ("h10",))
    assert "h10 has no like host to be paired with" in found.notes


@pytest.mark.parametrize(
    ("count", "speeds", "options", "words"),
    [
        (2, {"h0": 0.1}, {}, "no other pair ran the same benchmark"),
        (2, {"h0": 0}, {}, "h0 + h1 failed"),
        (4, {f"h{index}": 0 for index in range(4)}, {}, "h0 + h1 failed"),
        (8, {"h0": 0.5}, {"max_rounds": 1}, "stopped after 1 round"),
    ],
)
def test_it_says_when_it_cannot_decide(count, speeds, options, words):
    found = Fabric(count, speeds).diagnose(**options)
    assert found.suspects == ()
    assert {"h0", "h1"} <= set(found.undecided)
    assert found.rounds <= 3
    assert any(words in note for note in found.notes)


@pytest.mark.parametrize("count", range(1, 10))
def test_the_full_sweep_has_every_pair_once(count):
    hosts = Fabric(count).hosts
    rounds = list(round_robin(hosts))
    assert sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs) == list(
        itertools.combinations(hosts, 2)
    )
    assert len(rounds) <= count - 1 + count % 2


def test_a_step_fails_a_host_only_on_evidence_against_it():
    losses = {"sure": (0.2, True), "far": (0.7, False), "near": (0.2, False)}
    suspects = tuple(Suspect("host", (host,), None, *each) for host, each in losses.items())
    found = Diagnosis(3, suspects, healthy=("good", "missed"), undecided=("open",))
    outcomes = host_outcomes(found, bad_hosts(found), [*losses, "good", "open", "missed"], {"good", "open"})
    assert [each.status for each in outcomes] == ["failed", "failed", "stopped", "ok", "stopped", "stopped"]


OWN_NICS = [(0, 0), (1, 1), (2, 2)]
SHARED_NICS = [(0, 0), (1, 0), (2, 1)]


@pytest.mark.parametrize(
    ("lanes", "is_slow", "expected"),
    [
        (OWN_NICS, lambda gpu, nic: gpu == 1, ["gpu b"]),
        (OWN_NICS, lambda gpu, nic: nic == 1, ["nic y"]),
        (OWN_NICS, lambda gpu, nic: gpu == 0 or nic == 2, ["gpu a", "nic z"]),
        (OWN_NICS, lambda gpu, nic: gpu == 1 or nic == 1, ["gpu b", "nic y"]),
        (OWN_NICS, lambda gpu, nic: gpu == nic == 1, ["host cannot decide"]),
        (OWN_NICS, lambda gpu, nic: True, ["host slow on every"]),
        (OWN_NICS, lambda gpu, nic: False, ["host normal alone"]),
        (SHARED_NICS, lambda gpu, nic: gpu == 1, ["gpu b"]),
        (SHARED_NICS, lambda gpu, nic: nic == 0, ["nic x"]),
        ([(0, 0), (0, 1)], lambda gpu, nic: nic == 1, ["nic y"]),
        ([(0, None), (1, None)], lambda gpu, nic: gpu == 0, ["gpu a"]),
    ],
)
def test_narrowing(lanes, is_slow, expected):
    layout = Layout(("a", "b", "c"), ("x", "y", "z"), tuple(Lane(*lane) for lane in lanes))
    parts = narrow(Suspect("host", ("h",), None, 0.2, True), layout, lambda lane: 0.5 * is_slow(*lane), 0.12)
    for part, text in zip(parts, expected, strict=True):
        kind, _, rest = text.partition(" ")
        assert part.kind == kind
        assert rest in part.evidence[-1] if kind == "host" else (part.device, part.slowdown) == (rest, 0.5)


def test_a_lane_that_is_slow_only_once_names_no_part():
    losses = iter([0.5, 0, 0])
    layout = Layout(("a", "b"), (), (Lane(0, None), Lane(1, None)))
    (part,) = narrow(Suspect("host", ("h",), None, 0.2, True), layout, lambda lane: next(losses), 0.12)
    assert part.kind == "host"
