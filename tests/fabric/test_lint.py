"""Findings on made-up and real dumps, the commands, and the order of a ring."""

import itertools
from xml.etree import ElementTree

import pytest

from clusterctl.fabric.drawing import draw
from clusterctl.fabric.lint import lint, not_checked
from clusterctl.fabric.order import ring_order, uplink_limit
from clusterctl.fabric.sources import from_labels, parse_fabric, read_fabric
from clusterctl.model.errors import InputError
from clusterctl.store import Store
from tests.fabric.trees import FAULTS, FatTree, example, faulty, found, nic
from tests.support import ROOT, clusterctl, clusterctl_json, shared

UPLINKS = [("leaf0-0", port) for port in range(9, 13)]


def slowed(tree, rate, *ends):
    for end in ends:
        tree.slow(end, rate)
    return tree


CASES = {
    "two hosts swapped between groups": (
        FatTree(rails=4).swap(nic(0, 2), nic(7, 2)),
        {"error crossed-rails node0 leaf1-2 leaf0-2", "error crossed-rails node7 leaf0-2 leaf1-2"},
    ),
    "two hosts swapped on one leaf": (FatTree().swap(nic(0, 0), nic(1, 0)), set()),
    "a host that is off": (FatTree().unplug(nic(2, 0), nic(2, 1)), set()),
    "a management host on other rails": (
        FatTree(rails=4).plug(("ufm mlx5_0", 1), ("leaf0-2", 30)).plug(("ufm mlx5_1", 1), ("leaf0-3", 30)),
        set(),
    ),
    "a leaf that is off": (
        FatTree(rails=4).unplug(
            *(nic(n, 3) for n in range(6)), *(("leaf0-3", port) for port in range(9, 13))
        ),
        {"warning missing-link leaf0-0 leaf0-1 leaf0-2"},
    ),
    "a leaf with no hosts": (FatTree(rails=1).unplug(*(nic(n, 0) for n in range(6))), set()),
    "no uplink to one spine": (
        FatTree().unplug(("leaf0-0", 9), ("leaf0-0", 10)),
        {"error uneven-uplinks leaf0-0 spine0"},
    ),
    "half the uplinks to each spine": (
        FatTree().unplug(("leaf0-0", 9), ("leaf0-0", 11)),
        {"warning uneven-uplinks leaf0-0 spine0 spine1"},
    ),
    "a spine without a core": (
        FatTree(4, pods=2).unplug(("spine3", 9)),
        {"error uneven-uplinks spine3 core0"},
    ),
    "half the hosts have slower NICs": (
        FatTree().slow(nic(0, 0), "2xHDR").slow(nic(1, 0), "2xHDR").slow(nic(2, 0), "2xHDR"),
        set(),
    ),
    "one lane is never the design": (
        slowed(FatTree(), "1xHDR", *(nic(host, 0) for host in range(3))),
        {f"error slow-link node{host} leaf0-0" for host in range(3)},
    ),
    "every uplink of a leaf is slower than its hosts": (
        slowed(FatTree(4, rails=1), "4xEDR", *UPLINKS),
        {"error slow-link leaf0-0 spine0", "error slow-link leaf0-0 spine1"},
    ),
    "an older leaf": (slowed(FatTree(8, rails=1), "4xEDR", *UPLINKS, *(nic(n, 0) for n in range(6))), set()),
    "uplinks swapped between spines": (
        FatTree().swap(("leaf0-0", 9), ("leaf1-0", 11)),
        {"warning uneven-uplinks leaf0-0 spine0", "warning uneven-uplinks leaf1-0 spine1"},
    ),
    "a switch cabled to itself": (FatTree().plug(("leaf1-0", 30), ("leaf1-0", 31)), {"warning loop leaf1-0"}),
    "two leaves cabled together": (
        FatTree().plug(("leaf1-0", 30), ("leaf2-0", 30)),
        {"warning loop leaf1-0 leaf2-0"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_findings(case):
    tree, expected = CASES[case]
    assert found(tree.fabric()) == expected


def test_each_finding_names_both_ends_with_their_ports():
    messages = [each.message for each in lint(faulty().fabric())]
    for message, words in zip(
        messages,
        [
            "node1 mlx5_0 port 1 is on leaf0-1 port 2, but its rail is on leaf0-0",
            "node8 mlx5_1 has no link; it belongs on leaf1-1 port 3",
            "leaf1-1 port 12 to spine1 port 8 runs at 4xEDR (100 Gb/s), and like links run at 4xHDR",
            "node14 mlx5_0 port 1 to leaf2-0 port 3 runs at 1xHDR (50 Gb/s)",
            "Missing: 1 from leaf2-0 port 10 to spine0 port 10",
        ],
        strict=True,
    ):
        assert words in message


def test_hca_numbers_and_lost_names_are_no_faults():
    names = {"node0 mlx5_0": "node0 HCA-1", "node0 mlx5_1": "node0 HCA-2", "node1 mlx5_1": "ConnectX7"}
    assert found(FatTree().fabric(describe=lambda name: names.get(name, name))) == set()


def test_a_link_that_could_be_faster():
    port = '  7 {}[  ] ==( 4X 25.78125 Gbps Active/  LinkUp)==>  {} 1[  ] "n{} HCA-1" ({})\n'
    lines = [port.format(n, 10 + n, n, " Could be 53.125 Gbps" if n == 2 else " ") for n in range(1, 13)]
    (fault,) = lint(parse_fabric("Switch: 0x01 tor:\n" + "".join(lines), "file"))
    assert (
        "n2 HCA-1 port 1 to tor port 2 runs at 4xEDR (100 Gb/s), and both ends support 4xHDR" in fault.message
    )


def test_a_speed_that_is_taken_for_the_design_gets_a_note():
    assert list(not_checked(CASES["an older leaf"][0].fabric())) == [
        "4 cables at 4xEDR among others at 4xHDR: this is taken for the design"
    ]


def small_switch(*states):
    """iblinkinfo on a switch with as many ports as hosts."""
    link = "==( 4X 10.0 Gbps {}/  LinkUp)==>"
    ports = list(enumerate(map(link.format, states), 1))
    lines = [f'  9 {n}[  ] {state} {n} 1[  ] "n{n} HCA-1" ( )' for n, state in ports]
    lines += [f'CA: n{n} HCA-1:\n  0x0{n} {n} 1[  ] {state} 9 {n}[  ] "tor" ( )' for n, state in ports]
    return parse_fabric("\n".join(["Switch: 0xa0 tor:", *lines, ""]), "file")


def test_a_link_that_is_up_but_not_active():
    assert found(small_switch("Active", "Initialize", "Active")) == {"error inactive-link n2 tor"}
    unmanaged = small_switch("Initialize", "Armed", "Initialize")
    assert not found(unmanaged)
    assert any("subnet manager" in note for note in not_checked(unmanaged))


def test_what_changed():
    new = (
        faulty()
        .plug(("node99 mlx5_0", 1), ("leaf0-0", 7))
        .fabric(describe=lambda name: name.replace("node5", "x"))
    )
    changes = [
        each.message.partition(". ")[0] for each in lint(new, FatTree().fabric()) if each.rule == "changed"
    ]
    assert changes == [
        "leaf1-1 port 12 to spine1 port 8 ran at 4xHDR, and now runs at 4xEDR",
        "leaf2-0 port 10 to spine0 port 10 is gone",
        "node8 mlx5_1 port 1 to leaf1-1 port 3 is gone",
        "node14 mlx5_0 port 1 to leaf2-0 port 3 ran at 4xHDR, and now runs at 1xHDR",
        "node1 mlx5_0 port 1 to leaf0-0 port 2 is now node1 mlx5_0 port 1 to leaf0-1 port 2",
        "node1 mlx5_1 port 1 to leaf0-1 port 2 is now node1 mlx5_1 port 1 to leaf0-0 port 2",
        "node99 mlx5_0 port 1 to leaf0-0 port 7 is new",
    ]


@pytest.mark.parametrize("tool", ["ibnetdiscover", "iblinkinfo"])
def test_the_beds_dumps(tool):
    assert found(read_fabric(shared(f"beds/dumps/healthy/{tool}.txt"))) == set()
    assert found(read_fabric(shared(f"beds/dumps/faulty/{tool}.txt"))) == {
        "error crossed-rails gpu03 leaf02 leaf01",
        "error missing-link gpu12 leaf08",
        "error slow-link gpu05 leaf03",
        "error slow-link gpu06 leaf02",
        "error slow-link leaf06 spine01",
        "error uneven-uplinks leaf02 spine01",
    }


def test_the_real_ndr_dump():
    fabric = read_fabric(shared("corpus/fabric/ibnetdiscover-ndr-rails.out"))
    assert (len(fabric.leaves), len(fabric.spines)) == (11, 9)
    assert not any("Mellanox" in each.name or "Aggregation" in each.name for each in fabric.nics)
    assert {(each.rule, each.parts[0][-12:]) for each in lint(fabric)} == {
        ("crossed-rails", "1-dgx-08-c01"),
        ("missing-link", "IBLEAF-01-01"),
        *(("uneven-uplinks", f"IBLEAF-{leaf}") for leaf in ("04-04", "02-04", "01-08", "01-01")),
    }


def test_the_other_real_files():
    mixed = read_fabric(shared("corpus/fabric/ibnetdiscover-mixed-speeds.topo"))
    assert [(each.rule, each.parts[0][:8]) for each in lint(mixed)] == [("slow-link", "r-ufm96")] + [
        ("loop", "SwitchIB")
    ] * 3
    assert "queries that failed" in mixed.notes[0]
    simulated = read_fabric(shared("corpus/fabric/iblinkinfo-simulated.txt"))
    assert simulated.document()["hosts"] == mixed.document()["hosts"]
    slurm = read_fabric(shared("corpus/fabric/topology-leaves-only.conf"))
    assert (len(slurm.leaves), found(slurm)) == (5, {"warning two-leaves circe-n051 s2 s4"})


def test_the_commands(tmp_path):
    for name, tree in (("old", FatTree()), ("new", faulty())):
        (tmp_path / name).write_text(tree.text())
    assert (
        "no faults found in 6 leaves, 2 spines, 18 hosts"
        in clusterctl("fabric", "lint", tmp_path / "old").stdout
    )
    assert (
        "leaf1-0  mlx5_0     6  4 to 2 spines  node[6-11]"
        in clusterctl("fabric", "show", tmp_path / "old").stdout
    )
    shown = clusterctl_json("fabric", "show", tmp_path / "new")
    assert (shown["spines"], shown["hosts"]["node8"]) == (["spine0", "spine1"], {"mlx5_0": "leaf1-0"})
    report = clusterctl_json("fabric", "lint", tmp_path / "new", expect=1)
    assert {
        " ".join([each["severity"], each["rule"], *each["parts"]]) for each in report["findings"]
    } == FAULTS
    with Store() as store:
        assert len(store.get(report["run"]).diagnosis.cabling) == len(FAULTS)
    assert "[crossed-rails] node1" in clusterctl("runs", "show", "last").stdout
    assert "is gone" in clusterctl("fabric", "draw", tmp_path / "new", "--since", tmp_path / "old").stdout
    assert "cannot read" in clusterctl("fabric", "show", tmp_path / "absent", expect=2).stderr


def test_the_picture_marks_each_fault_and_keeps_names_as_text():
    fabric = faulty().fabric(describe=lambda name: name.replace("node1 ", "<b>&\x01 "))
    picture = ElementTree.fromstring(draw(fabric, lint(fabric)))
    marked = {
        each[2].text
        for each in picture
        if each.tag.endswith("g") and each[1].get("fill") == "#dc2626" and " port " in each[0].text
    }
    assert marked == {"#1", "#2", "#3", "#4", "#5"}
    assert "<b>&\\x01" in [each.text for each in picture]


def test_the_picture_in_the_docs_is_current():
    fabric = parse_fabric(example(), "fabric.txt")
    assert (ROOT / "docs/fabric.svg").read_text() == draw(fabric, lint(fabric))


def test_a_ring_leaves_each_leaf_group_and_pod_once():
    hosts = [f"node{group * 6 + index}" for index in range(2) for group in (0, 2, 1, 3)]
    order = ring_order(FatTree(4, pods=2).fabric(), [*hosts, "stray"])
    assert order.hosts == (*(f"node{number}" for number in (0, 1, 6, 7, 12, 13, 18, 19)), "stray")
    assert (order.crossings, "does not have stray" in order.warnings[0]) == ({"before": 9, "after": 5}, True)


def test_an_nvlink_domain_stays_together():
    places = {"a": "1x", "b": "2y", "c": "1y", "d": "1x", "e": "2z", "f": "2z"}
    fabric = from_labels({host: {"leaf": leaf, "nvlink": domain} for host, (leaf, domain) in places.items()})
    for hosts in itertools.permutations(places):
        order = ring_order(fabric, hosts)
        assert order.crossings["after"] == 2
        assert len(list(itertools.groupby(places[host][1] for host in order.hosts))) == 3
    with pytest.raises(InputError, match="none is known"):
        ring_order(None, ["a", "b"])


def test_the_uplinks_limit_a_ring_by_how_often_it_leaves():
    fabric = faulty().fabric()  # the groups have 8, 7.5 and 7 uplinks' worth of 25 GB/s
    assert uplink_limit(fabric, ["node0", "node2"]) is None
    assert uplink_limit(fabric, ["node0", "node2", "node12", "node13"]).busbw == 175
    limit = uplink_limit(fabric, ["node0", "node12", "node2", "node13"])
    assert (limit.busbw, limit.limit) == (
        87.5,
        "the uplinks of leaf2-0,leaf2-1 (175 GB/s), which the ring uses 2 times",
    )


def test_plan_shows_the_crossings_and_the_ceiling(tmp_path):
    (tmp_path / "dump").write_text(
        FatTree(spines=1, parallel=1).slow(("leaf0-0", 9), "4xQDR").slow(("leaf0-1", 9), "4xQDR").text()
    )
    (tmp_path / "play.yaml").write_text(f"""version: 1
fabric: dump
hosts: [node0, node6, node1, node7]
topology: {ROOT}/topology/nvlink-8gpu.xml
steps:
  - {{name: ring, ranks: {{order: fabric}}, bench: {{tool: nccl-tests}}}}
""")
    shown = clusterctl("plan", "--offline", tmp_path / "play.yaml").stdout
    assert "crosses between leaves 2 times (4 in host order)" in shown
    assert "the uplinks of leaf0-0,leaf0-1 (8 GB/s), which the ring uses 1 time" in shown
