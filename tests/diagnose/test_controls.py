"""Simulated clusters whose speed changes as a whole during a diagnosis."""

import pytest

from clusterctl.diagnose.rounds import investigate
from tests.diagnose.simulation import Fabric, Leaves, drift_trials

CHANGES = {
    "slower from round 3": lambda turn: 0.75 if turn >= 3 else 1,
    "slower from round 2": lambda turn: 0.3 if turn >= 2 else 1,
    "faster from round 3": lambda turn: 0.5 if turn < 3 else 1,
    "slower for a while": lambda turn: 0.6 if 2 <= turn <= 4 else 1,
}


@pytest.mark.parametrize("speeds", [{}, {"h1": 0.6}])
@pytest.mark.parametrize(("leaves", "size"), [(1, 4), (1, 5), (1, 8), (3, 2)])
@pytest.mark.parametrize("change", CHANGES)
def test_the_verdict_is_that_of_a_steady_cluster(change, leaves, size, speeds):
    fabric = Leaves(leaves, size, speeds)
    fabric.pace = CHANGES[change]
    found = fabric.diagnose(above=fabric.above if leaves > 1 else None)
    assert [(each.hosts, each.confirmed) for each in found.suspects] == [((host,), True) for host in speeds]
    assert [each.slowdown for each in found.suspects] == [pytest.approx(0.4, abs=0.05)] * len(speeds)
    assert set(found.healthy) == set(fabric.hosts) - set(speeds)
    assert any("had changed speed" in note for note in found.notes)


def test_figures_stay_as_measured():
    fabric = Fabric(4, {"h0": 0.5}, noise=0)
    fabric.pace = CHANGES["slower from round 3"]
    found = fabric.diagnose()
    assert sorted(each.busbw for each in found.pairs if each.round == 3) == [15, 30]
    assert "(round 3): 15 GB/s at 1G, where 30 is normal" in found.suspects[0].evidence[2]
    assert "by up to 25%, like the others. No part is blamed for that in round 3." in found.notes[0]


def test_a_steady_cluster_runs_no_controls():
    fabric = Fabric(8, {"h0": 0.5})
    assert fabric.diagnose().rounds == len(fabric.rounds) == 3


def test_a_round_of_slow_links_stands_when_the_controls_are_normal():
    links = [("h0", "h3"), ("h1", "h2")]
    found = Fabric(4, dict.fromkeys(links, 0.75)).diagnose()
    assert [(each.hosts, each.confirmed) for each in found.suspects] == [(link, True) for link in links]


def test_each_group_has_its_own_pace():
    fabric = Fabric(10, {"h1": 0.5})

    def measure(name, pairs):
        fabric.speeds |= dict.fromkeys(fabric.hosts[5:], 1 if name == "round 1" else 0.6)
        return fabric.measure(name, pairs)

    found = investigate([fabric.hosts[:5], fabric.hosts[5:]], measure)
    assert [(each.hosts, each.confirmed) for each in found.suspects] == [(("h1",), True)]


@pytest.mark.parametrize("last", [2, 3, 4, 99])
@pytest.mark.parametrize(("leaves", "size"), [(1, 4), (1, 5), (3, 2), (4, 4)])
def test_an_outage_fails_the_diagnosis_and_confirms_no_part(leaves, size, last):
    fabric = Leaves(leaves, size)
    fabric.pace = lambda turn: not 2 <= turn <= last
    found = fabric.diagnose(above=fabric.above if leaves > 1 else None)
    assert (found.faulty, [each for each in found.suspects if each.confirmed]) == (True, [])
    assert any("every pair failed in round" in note for note in found.notes) == (last > 2)


def test_an_interruption_during_the_controls_ends_it():
    fabric = Fabric(4)
    fabric.pace = CHANGES["slower from round 2"]
    found = investigate(
        [fabric.hosts], lambda name, pairs: fabric.measure(name, pairs) if "," not in name else []
    )
    assert (found.rounds, found.notes[-1].split(":")[0]) == (2, "interrupted")
    assert not any(each.confirmed for each in found.suspects)


def test_many_simulated_changes():
    counts = drift_trials(range(200))
    assert (counts["wrong"], counts["missed"] <= 4) == (0, True)


def test_a_crowded_uplink_is_not_taken_for_a_change_of_pace():
    """It carries four pairs at full speed, and neighbours by name are under different leaves."""
    fabric = Fabric(32)

    def measure(name, pairs):
        across = [tuple(sorted(pair)) for pair in pairs if (int(pair[0][1:]) - int(pair[1][1:])) % 2]
        fabric.speeds = dict.fromkeys(across, 4 / max(4, len(across)))
        return fabric.measure(name, pairs)

    found = investigate([fabric.hosts], measure)
    assert not any("had changed speed" in note for note in found.notes)
