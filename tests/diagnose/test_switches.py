"""Hosts or switches, on simulated clusters with and without a known fabric."""

import re

import pytest

from clusterctl.diagnose.words import NO_FABRIC
from tests.diagnose.simulation import Leaves, mixed_trials, small_trials


def suspects(found):
    """Such as "switch leaf1", with a question mark when it is unconfirmed."""
    return {
        f"{each.kind} {each.device or ','.join(each.hosts)}" + "?" * (not each.confirmed)
        for each in found.suspects
    }


def test_a_simulated_thousand_hosts_with_mixed_faults():
    right, wrong = mixed_trials(4)
    assert (right >= 0.99, wrong) == (True, 0)


KNOWN = {
    "healthy": (3, 2, {}, set()),
    "an uplink": (3, 2, {"leaf1": 0.2}, {"switch leaf1"}),
    "a dead uplink": (3, 2, {"leaf1": 0}, {"switch leaf1"}),
    "an uplink and a host": (3, 2, {"leaf1": 0.2, "h5": 0.2}, {"switch leaf1", "host h5"}),
    "a host behind a slow uplink": (3, 4, {"leaf1": 0.2, "h5": 0.6}, {"switch leaf1", "host h5"}),
    "two leaves": (2, 2, {"leaf1": 0.2}, {"switch leaf0?", "switch leaf1?"}),
    "two uplinks of four": (4, 3, {"leaf0": 0.5, "leaf3": 0.5}, {"switch leaf0", "switch leaf3"}),
    "two uplinks of three": (3, 2, {"leaf0": 0.3, "leaf1": 0.3}, {f"switch leaf{n}?" for n in range(3)}),
    "a pod": (24, 2, {"pod1": 0.5}, {"switch pod1"}),
    "every host of a large leaf": (4, 6, {f"h{n}": 0.5 for n in range(6)}, {"switch leaf0"}),
    "both hosts of a leaf": (4, 2, {"h0": 0.5, "h1": 0.5}, {"switch leaf0?"}),
    "the only host of a leaf": (5, 1, {"h1": 0.5}, {"host h1?"}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", KNOWN)
def test_with_the_fabric(case, seed):
    leaves, size, speeds, expected = KNOWN[case]
    fabric = Leaves(leaves, size, speeds, seed=seed)
    found = fabric.diagnose(above=fabric.above)
    assert suspects(found) == expected
    assert not any("questions open" in note for note in found.notes)
    assert size == 1 or all(fabric.labels[a] == fabric.labels[b] for a, b in fabric.rounds[0])


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("across", "faulty"), [(0.7, False), (0.2, True)])
def test_every_crossing_is_slow(across, faulty, known):
    fabric = Leaves(6, 4, across=across)
    found = fabric.diagnose(above=fabric.above if known else None)
    assert (found.faulty, len(found.healthy)) == (faulty, 24)
    assert all(each.kind == "switch" and not each.confirmed for each in found.suspects)
    assert faulty or re.search("(29|30|31)% slower than pairs inside", found.notes[0])


def test_an_uplink_stands_out_on_an_oversubscribed_fabric():
    fabric = Leaves(6, 4, {"leaf2": 0.6}, across=0.7)
    assert suspects(fabric.diagnose(above=fabric.above)) == {"switch leaf2"}


@pytest.mark.parametrize("all_pairs", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("leaves", "size", "speed"), [(2, 2, 0.03), (3, 2, 0.1), (2, 4, 0.5), (8, 4, 0.3), (3, 3, 0)]
)
@pytest.mark.parametrize("seed", range(3))
def test_with_no_fabric_known_no_host_is_blamed(leaves, size, speed, shuffled, all_pairs, seed):
    fabric = Leaves(leaves, size, {"leaf1": speed}, shuffled=shuffled, seed=seed)
    found = fabric.diagnose(all_pairs=all_pairs)
    assert {(each.kind, each.confirmed) for each in found.suspects} == {("switch", False)}
    behind = {host for host, labels in fabric.labels.items() if labels["leaf"] == "leaf1"}
    assert behind in [set(each.hosts) for each in found.suspects]
    assert "look like switches" in found.suspects[0].evidence[-1]


def test_groups_that_differ_inside_are_still_groups():
    fabric = Leaves(2, 2, {"leaf1": 0.02, "h0": 0.72, "h1": 0.72})
    assert suspects(fabric.diagnose(all_pairs=True)) == {"switch h0,h1?", "switch h2,h3?"}


def test_with_no_fabric_known_a_slow_host_is_told_from_a_switch():
    assert suspects(Leaves(4, 3, {"leaf1": 0.2, "h10": 0.5}).diagnose()) == {"host h10", "switch h3,h4,h5?"}


def test_small_clusters_confirm_no_part_that_a_run_could_clear():
    assert not small_trials(range(80), known=True)
    assert not small_trials(range(80), known=False)["other"]


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_host_behind_a_slow_uplink_does_not_split_its_group(seed):
    fabric = Leaves(3, 3, {"leaf2": 0.15, "h6": 0.43}, seed=seed)
    assert {each for each in suspects(fabric.diagnose()) if not each.endswith("?")} <= {"host h6"}


def test_with_no_fabric_known_a_confirmed_host_comes_with_a_warning():
    fabric = Leaves(3, 3, {"h4": 0.4})
    blind, known = fabric.diagnose(), fabric.diagnose(above=fabric.above)
    assert suspects(blind) == suspects(known) == {"host h4"}
    assert (NO_FABRIC in blind.notes, NO_FABRIC in known.notes) == (True, False)
