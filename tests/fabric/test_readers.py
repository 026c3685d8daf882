"""Each kind of source, whole and broken."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl import topology
from clusterctl.fabric.drawing import draw
from clusterctl.fabric.lint import lint
from clusterctl.fabric.neighbours import HostCabling, Neighbour, collect
from clusterctl.fabric.sources import MAX_BYTES, locate, parse_fabric, read_fabric
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Host
from tests.fabric.trees import FAULTS, FatTree, faulty, found, nic
from tests.support import ROOT, need_program, need_root

TOOLS = {
    "plain": "ibnetdiscover",
    "full": "ibnetdiscover --full --grouping",
    "ports": "ibnetdiscover --ports",
    "linkinfo": "iblinkinfo",
    "switches": "iblinkinfo --switches-only --additional",
    "line": "iblinkinfo --line",
    "switch-line": "iblinkinfo --line --switches-only",
}
# The shell is pid 1 of its own namespace, so the simulator ends with it.
SIMULATE = """set -e; export OSM_CACHE_DIR=$PWD OSM_TMP_DIR=$PWD
ibsim -s -n fabric.net >sim.log 2>&1 &
until grep -q 'sim:ctl' /proc/net/unix; do kill -0 $!; sleep 0.05; done
ibsim-run opensm -o -f "$PWD/osm.log" >/dev/null 2>&1
"""


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """What the real tools print for a faulty fabric in ibsim, with their stderr."""
    need_root()
    need_program("ibsim", "ibsim-run", "opensm", "ibnetdiscover", "iblinkinfo", "unshare")
    folder = tmp_path_factory.mktemp("ibsim")
    (folder / "fabric.net").write_text(faulty().text())
    script = SIMULATE + "".join(f"ibsim-run {command} >{name} 2>&1\n" for name, command in TOOLS.items())
    alone = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    subprocess.run([*alone, "sh", "-c", script], cwd=folder, check=True, timeout=120)
    return {name: (folder / name).read_text() for name in TOOLS}


@pytest.mark.parametrize("tool", TOOLS)
def test_the_real_tools_give_the_same_fabric_and_faults(simulated, tool):
    fabric = parse_fabric(simulated[tool], tool)
    assert fabric.document() | {"source": "made-up"} == faulty().fabric().document()
    assert found(fabric) == FAULTS
    assert found(fabric, parse_fabric(simulated["plain"], "plain")) == FAULTS


@pytest.mark.parametrize("tool", TOOLS)
def test_a_cut_dump_is_an_error_or_has_every_cable(simulated, tool):
    text, whole = simulated[tool], len(faulty().cables)
    ends = [index for index, letter in enumerate(text) if letter == "\n"]
    for end in [*ends[::3], *range(0, len(text), 397)]:
        try:
            fabric = parse_fabric(text[:end], tool)
        except InputError:
            continue
        assert len(fabric.cables) == whole, text[:end][-300:]


@given(data=st.data())
def test_damage_gives_a_fabric_or_a_message(simulated, data):
    text = data.draw(
        st.sampled_from([*simulated.values(), CONF, YAML, json.dumps(JSON0), json.dumps(KUBECTL)])
    )
    for _ in range(data.draw(st.integers(1, 3))):
        start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 30))
        text = text[:start] + data.draw(st.text('\n 0189[]{}"=:,-#x', max_size=4)) + text[start + length :]
    try:
        fabric = parse_fabric(text, "damaged")
    except InputError as error:
        assert error.where.startswith("damaged")
    else:
        assert draw(fabric, lint(fabric)).endswith("</svg>\n")


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_any_sound_tree_is_read_whole_and_has_no_finding(groups, size, rails, spines, pods):
    fabric = FatTree(groups * (1 + pods), size, rails, spines, pods=1 + pods).fabric()
    assert [(len(each.switches), len(each.hosts)) for each in fabric.leaf_groups] == [
        (rails, size)
    ] * groups * (1 + pods)
    assert (len(fabric.spines), found(fabric)) == (2 * spines + 2 if pods else spines, set())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dump_as_it_is_pasted(tmp_path, encoding):
    lines = [
        "root@admin:~# ibnetdiscover",
        *("  " + line.expandtabs().replace(" ", "\xa0") for line in faulty().text().splitlines()),
    ]
    (tmp_path / "dump").write_text("\n\n".join([*lines, "root@admin:~# "]), encoding, newline="\r\n")
    assert found(read_fabric(tmp_path / "dump")) == FAULTS


@pytest.mark.parametrize(
    ("description", "placed"),
    [
        ("gpu7.example.org HCA-1", ("gpu7.example.org", "HCA-1")),
        ("gpu7 ibp26s0", ("gpu7", "ibp26s0")),
        ("db01 S 192.0.2.1 HCA-1", ("db01", "HCA-1")),
        ("filer", ("filer", "nic")),
        ("MT4123 ConnectX6 Mellanox Technologies", None),
        ("localhost mlx5_0", None),
        ("", None),
        ("node1 mlx5_0", None),  # another NIC says so too
    ],
)
def test_what_a_description_tells(description, placed):
    tree = FatTree(rails=1)
    fabric = tree.fabric(describe=lambda name: description if name == nic(0, 0)[0] else name)
    (first,) = (each for each in fabric.nics if each.guid == tree.guid(nic(0, 0)[0]) + 1)
    assert (first.host and (first.host, first.device)) == placed


def test_switch_names_sharp_nodes_and_hosts_on_a_spine():
    tree = FatTree().plug(("sharp 0", 1), ("spine0", 36)).plug(("ufm mlx5_0", 1), ("spine1", 35))
    names = {"sharp 0": "Mellanox Technologies Aggregation Node", "spine0": "MF0;core-a:MCS8500/S01/U1"}
    names |= dict.fromkeys(["leaf0-0", "leaf0-1"], "Quantum Mellanox Technologies")
    shown = tree.fabric(describe=lambda name: names.get(name, name)).document()
    assert (shown["spines"], len(shown["hosts"]), shown["unnamed_nics"]) == (["core-a/S01", "spine1"], 19, {})
    assert shown["hosts"]["node0"]["mlx5_1"] == f"Quantum Mellanox Technologies {tree.guid('leaf0-1'):#x}"
    assert (shown["hosts"]["ufm"], shown["rails"]["leaf2-1"]) == ({"mlx5_0": "spine1"}, "mlx5_1")


def test_hosts_are_found_by_guid_where_names_fail(tmp_path):
    tree = FatTree().swap(nic(1, 0), nic(1, 1))
    (tmp_path / "dump").write_text(
        tree.text(lambda name: "ConnectX" if name.startswith("node1 ") else name.upper())
    )
    hosts = [Host("node0.example.org", ""), Host("node1", "")]
    guids = {tree.guid(nic(1, rail)[0]) + 1: f"mlx5_{rail}" for rail in (0, 1)}
    assert found(read_fabric(tmp_path / "dump")) == set()
    fabric = locate(tmp_path / "dump", hosts, {"node1": HostCabling(guids, ())})
    assert "node0.example.org" in fabric.hosts
    assert found(fabric) == {"error crossed-rails node1 LEAF0-1 LEAF0-0"}


def test_a_hosts_own_graph_joins_the_fabric_at_its_nics():
    inside = topology.graph(topology.load(ROOT / "tests/diagnose/two_rails.xml"))
    leaves = FatTree().fabric().gpu_leaves("node7", inside)
    assert leaves == {"0000:17:00.0": "leaf1-0", "0000:2a:00.0": "leaf1-1"}


CONF = """# rack a
switchname=a  NODES=n[1-2] LinkSpeed=100
SwitchName = b Nodes=n3,\\
m04  # one more
SwitchName=top Switches=a,b
"""
SCONTROL = """$ scontrol show topology
SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1-2]
SwitchName=b Level=0 LinkSpeed=1 Nodes=m04,n3
SwitchName=top Level=1 LinkSpeed=1 Nodes=m04,n[1-3] Switches=a,b
"""
YAML = """---
- topology: other
  tree: {switches: [{switch: x, nodes: n1}]}
- topology: racks
  block:
    block_sizes: [2]
    blocks: [{block: nvl1, nodes: "n[2-3]"}]
- topology: main
  cluster_default: true
  tree:
    switches:
      - {switch: top, children: "a,b"}
      - switch: a
        nodes: n[1-2]
      - {switch: b, nodes: [n3, m04]}
"""
SORTED_YAML = """- cluster_default: true
  topology: first
  tree: {switches: [{children: a, switch: top}, {nodes: "n[1-2]", switch: a}]}
- topology: another partition
  tree: {switches: [{children: b, switch: top}, {nodes: "n3,m04", switch: b}]}
"""
ONE_LINE = "SwitchName=a Nodes=n1, n2 SwitchName=b Nodes=n3,m04 SwitchName=top Switches=a,b,\n"
PLACES = {"n1": "a", "n2": "a", "n3": "b", "m04": "b"}
KUBECTL = {
    "items": [
        {
            "metadata": {
                "name": host,
                "labels": {"fabric.topograph.run/tier-0": leaf, "fabric.topograph.run/tier-1": "top"},
            }
        }
        for host, leaf in PLACES.items()
    ]
}


@pytest.mark.parametrize(
    "text",
    [CONF, SCONTROL, YAML, SORTED_YAML, ONE_LINE, "$ kubectl get nodes -o json\n" + json.dumps(KUBECTL)],
)
def test_slurm_and_labels(text):
    shown = parse_fabric(text, "file").document()
    assert (shown["leaves"], shown["spines"]) == (["a", "b"], ["top"])
    assert shown["hosts"] == {host: {"nic": leaf} for host, leaf in PLACES.items()}
    assert shown["nvlink_domains"] == (dict.fromkeys(["n2", "n3"], "nvl1") if text is YAML else {})


def test_no_host_is_dropped_silently():
    assert parse_fabric(SORTED_YAML.replace("n3,", "n2,"), "file").notes == (
        "left out m04, which only another topology has",
    )
    assert "login" in parse_fabric(CONF.replace("top ", "top Nodes=login "), "file").hosts


@pytest.mark.parametrize("padding", ["", "BlockName=spare\n"])
def test_blocks_alone_stand_for_leaves(padding):
    text = f"BlockName=b1 Nodes=n[1-2]\nBlockName=b2 Nodes=n3\n{padding}BlockSizes=2,4\n"
    fabric = parse_fabric(text, "file")
    assert (fabric.document()["leaves"], fabric.domains["n3"]) == (["b1", "b2"], "b2")


MAC = {"type": "mac", "value": "02:00:00:00:00:01"}
JSON0 = {
    "lldp": [
        {
            "interface": [
                {
                    "name": name,
                    "chassis": [{"id": [{"value": tor}], "name": [{"value": tor}]}],
                    "port": [{"id": [MAC], "descr": [{"value": "swp7"}]}],
                }
                for name, tor in (("eth0", "management"), ("ens1", "tor-a"))
            ]
        }
    ]
}
JSON = {
    "lldp": {
        "interface": {
            "ens1": {"chassis": {"tor-b": {"id": MAC}}, "port": {"id": {"type": "ifname", "value": "Eth1/2"}}}
        }
    }
}


def test_a_folder_of_lldp_files(tmp_path):
    for host, document in {"n1": JSON0, "n2": JSON, "n3": {"lldp": {}}}.items():
        (tmp_path / f"{host}.json").write_text(json.dumps(document))
    cables = {str(each) for each in read_fabric(tmp_path).cables}
    assert cables == {
        "n1 eth0 to management port swp7",
        "n1 ens1 to tor-a port swp7",
        "n2 ens1 to tor-b port Eth1/2",
    }


def program(folder, name, output):
    (folder / name).write_text(f"#!{sys.executable}\nprint({output!r})\n")
    (folder / name).chmod(0o755)


def test_a_host_reports_its_guids_and_only_its_rdma_neighbours(tmp_path, monkeypatch):
    program(tmp_path, "lldpctl", json.dumps(JSON0))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [each.device for each in collect(tmp_path).neighbours] == ["eth0", "ens1"]
    for device, layer, interface in (("mlx5_0", "InfiniBand", "ib0"), ("mlx5_1", "Ethernet", "ens1")):
        folder = tmp_path / "sys/class/infiniband" / device
        (folder / "device/net" / interface).mkdir(parents=True)
        (folder / "ports/1/gids").mkdir(parents=True)
        (folder / "ports/1/link_layer").write_text(layer + "\n")
        (folder / "ports/1/gids/0").write_text("fe80:0000:0000:0000:0a0b:0000:0000:00f1\n")
    assert collect(tmp_path) == HostCabling(
        {0x0A0B0000000000F1: "mlx5_0"}, (Neighbour("mlx5_1", "tor-a", "tor-a", "swp7"),)
    )
    (tmp_path / "dev/davinci3").mkdir(parents=True)
    program(tmp_path, "hccn_tool", "Port ID TLV\n\tIfname: 400GE1/1/4\nSystem Name TLV\n\ttor-c")
    assert collect(tmp_path).neighbours == (Neighbour("npu3", "tor-c", "tor-c", "400GE1/1/4"),)


def test_the_source_that_places_the_most_hosts_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    hosts = [
        Host(name, "", {"leaf": "1", "spine": "1", "nvlink": "x"} if name < "n3" else {}) for name in PLACES
    ]
    cabling = {"n1": HostCabling({}, (Neighbour("eth0", "id", "tor", "1"),))}
    assert [switch.name for switch in locate(None, hosts, cabling).switches] == ["leaf=1", "spine=1"]
    (tmp_path / "topology.conf").write_text(CONF)
    fabric = locate(None, hosts, cabling)
    assert (fabric.source, fabric.domains["n1"]) == (str(tmp_path / "topology.conf"), "x")
    (tmp_path / "topology.conf").write_text(CONF + "SwitchName=a Nodes=n9")
    assert "a is defined twice" in locate(None, hosts, cabling).notes[0]
    assert locate(None, [Host("z", "")], cabling) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a fabric description"),
        ("n1\nn2\n", "not a fabric description"),
        ('Ca 1 "H-01" # "n1 HCA-1"\n', "no cable to a switch"),
        ('Switch 8 "S-01" # "a"\n< [1] "H-02"[1](3) # "n1 HCA-1" lid 1 4xEDR\n', "a diff"),
        (FatTree().text() + faulty().text(), "listed twice"),
        ("SwitchName=top Switches=a,b\nSwitchName=a Nodes=n1\n", "the switch b is not defined"),
        ("SwitchName=a Nodes=n1\nSwitchName=b Nodes=n[2-", "n[2-"),
        ("SwitchName=a Nodes=n1\nSwitchName=b", "b has no nodes and no switches"),
        ("SwitchName=a Nodes=n1\nSwitchName=b Nodes=", "b has no nodes and no switches"),
        ("BlockName=a Nodes=n1\nBlockName=b", "b has no nodes"),
        ("SwitchName=a Nodes=n1\nSwitchName=a Nodes=n2", "defined twice"),
        ("SwitchName=a Nodes=n1\nSwitchName=b Switches=a,b", "below itself"),
        ("SwitchName=a Nodes=n[1-99999999999]", "limit"),
        ("- topology: t\n  tree:\n    switches:\n      - switch: a\n", "a has no nodes"),
        ("- topology: t\n  tree:\n", "not a whole topology.yaml"),
        ("Nodes=n1\nSwitchName=a Nodes=n2", "not a line of topology.conf"),
        ("- topology: t\n  flat: true\n", "puts no host"),
        (json.dumps(JSON0)[:-5], "not whole JSON"),
        ('{"lldp": {}}', "names no host's switch"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes(text, message):
    with pytest.raises(InputError) as raised:
        parse_fabric(text, "file")
    assert message in raised.value.message


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="size limit of 64M"):
        read_fabric(tmp_path / "huge")
