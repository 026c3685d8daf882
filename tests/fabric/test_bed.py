"""Real lldpd, Ray and MPI on six hosts under three leaves."""

import pytest

from tests.fabric.leaves import LEAVES, LeafBed

pytestmark = [pytest.mark.slow, pytest.mark.alone]

PAIR = "    ranks: {per_host: 1}\n    VERB: {tool: mpi, sizes: 512K, iters: 3, warmup: 1}\n"


@pytest.fixture(scope="module")
def bed():
    with LeafBed() as hosts:
        yield hosts.start()


def diagnose(bed, *flags):
    (bed.folder / "pair.yaml").write_text(
        "version: 1\nsteps:\n  - name: pair\n" + PAIR.replace("VERB", "bench")
    )
    return bed.clusterctl_json("diagnose", bed.folder / "pair.yaml", *flags, expect=1)


def confirmed(found):
    return {
        (each["kind"], each["device"] or each["hosts"][0]) for each in found["suspects"] if each["confirmed"]
    }


def test_lldp_gives_each_hosts_leaf(bed):
    shown = bed.clusterctl_json("fabric", "show")
    assert shown["leaves"] == list(LEAVES)
    assert shown["hosts"] == {host: {"eth0": leaf} for leaf, hosts in LEAVES.items() for host in hosts}


def test_a_throttled_uplink_alone_is_confirmed_and_drains_no_host(bed):
    bed.shape(leaf2="15mbit")
    found = diagnose(bed, "--drain")
    assert confirmed(found) == {("switch", "leaf2")}
    assert {tuple(each["hosts"]) for each in found["pairs"] if each["round"] == 1} == set(LEAVES.values())
    assert not any(node["drained"] for node in bed.clusterctl_json("nodes")["nodes"])


def test_with_two_leaves_it_cannot_tell_whose_uplink(bed):
    bed.shape(leaf2="15mbit")
    found = diagnose(bed, "--hosts", "n[1-2,4-5]")
    assert confirmed(found) == set()
    switches = [each for each in found["suspects"] if each["kind"] == "switch"]
    assert [each["device"] for each in switches] == ["leaf1", "leaf2"]
    assert "Cannot tell whose uplink is slow: leaf1, leaf2" in switches[0]["evidence"][-1]


def test_fabric_order_makes_a_ring_faster(bed):
    bed.shape(hosts="10gbit", **dict.fromkeys(LEAVES, "40mbit"))
    assert bed.ring_busbw("fabric") > 1.3 * bed.ring_busbw("hosts")


def test_a_step_confirms_an_uplink_and_a_host_and_drops_the_host(bed):
    bed.shape(leaf2="15mbit", n6="15mbit")
    steps = "  - name: pairs\n    drop_failed: true\n" + PAIR.replace("VERB", "diagnose")
    (bed.folder / "step.yaml").write_text(f"version: 1\nsteps:\n{steps}  - {{name: after, run: ['true']}}\n")
    first, *_, last = bed.clusterctl_json("apply", bed.folder / "step.yaml", expect=None)["steps"]
    assert confirmed(first["diagnosis"]) == {("switch", "leaf2"), ("host", "n6")}
    assert (last["name"], last["status"], "n6" in last["hosts"]) == ("after", "ok", False)
