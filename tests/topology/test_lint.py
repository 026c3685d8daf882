"""One faulty file or host for every rule."""

import re

import pytest

from clusterctl.topology.lint import RULES, as_document, lint_files, lint_host
from tests.support import ROOT
from tests.topology.machines import SAMPLES, busid, cpu, gpu, link, net, nic, pci, system, tag

CLEAN = system(cpu(0, pci(2, gpu(0), nic(0))))
SERVER = (SAMPLES / "nvlink-8gpu.xml").read_text()
VIRTUAL = tag("nic", net(0, name="veth0"))


def graphs(*channels, **attrs):
    fixed = {"id": 0, "pattern": 4, "crossnic": 0, "nchannels": len(channels), "samechannels": 0}
    speeds = {"speedintra": 20, "speedinter": 20, "typeintra": "NVL", "typeinter": "PIX"}
    listed = (tag("channel", *(tag("gpu", dev=dev) for dev in order)) for order in channels)
    return tag("graphs", tag("graph", *listed, **{**fixed, **speeds, **attrs}), version=1)


def on_switch(*links):
    return system(cpu(0, pci(2, *(gpu(dev, each) for dev, each in enumerate(links)))))


FILES = [  # rule, line, file
    ("xml-encoding", 1, "\ufeff" + CLEAN),
    ("xml-encoding", 1, CLEAN.encode("utf-16")),
    ("xml-prolog", 1, '<?xml version="1.0"?>\n' + CLEAN),
    ("xml-tab", 3, CLEAN.replace("<pci", "\t<pci")),
    ("xml-line-break", 2, CLEAN.replace(" arch", "\n arch")),
    ("xml-space", 2, CLEAN.replace("arch=", "arch = ")),
    ("xml-text", 3, CLEAN.replace("<pci", "x<pci", 1)),
    ("xml-comment", 1, "<!--a=b-->" + CLEAN),
    ("xml-quotes", 1, CLEAN.replace('version="1"', "version='2'")),
    ("parser-limit", 256, system(cpu(0, *map(pci, range(254))))),
    ("parser-limit", 2, system(cpu(0, name="x" * 254))),
    ("parser-limit", 2, system(cpu(0, **dict.fromkeys("abcdefghijk", 1)))),
    ("version", 1, system(cpu(0), version=3)),
    ("version", 1, system(cpu(0, gpu(0, card={"vendor": "0x1002"})))),
    ("unknown-element", 3, system(cpu(0, tag("gpu")))),
    ("missing-attribute", 2, system(cpu(0, numaid=None))),
    ("bad-number", 4, system(cpu(0, gpu(0, sm="8.0")))),
    ("bad-number", 5, system(cpu(0, nic(0, dev=-1)))),
    ("busid-format", 3, system(cpu(0, gpu(0, card={"busid": "0000:3B:00.0"})))),
    ("duplicate-id", 3, system(cpu(0), cpu(1, numaid=0))),
    ("duplicate-id", 6, system(cpu(0, gpu(0), gpu(1, card={"busid": "0000:10:00.0"})))),
    ("duplicate-id", 7, system(cpu(0, gpu(0), gpu(1, rank=0)))),
    ("duplicate-id", 10, system(cpu(0, nic(0), nic(1, name="mlx5_0")))),
    ("repeated-id", 8, system(cpu(0, pci(2, gpu(0)), pci(2, gpu(1))))),
    ("repeated-id", 9, system(cpu(0, VIRTUAL), cpu(1, VIRTUAL))),
    ("hidden-device", 7, system(cpu(0, nic(0, gpu(0))))),
    ("no-class", 3, system(cpu(0, pci(2, class_=None)))),
    ("several-hosts", 1, system(cpu(0, gpu(0), host_hash=1), cpu(0, gpu(0), host_hash=2))),
    ("cpu-arch", 2, system(cpu(0, arch=None))),
    ("cpu-arch", 2, system(cpu(0, arch="aarch64"))),
    ("cpu-vendor", 2, system(cpu(0, vendor="HygonGenuine"), cpu(1))),
    ("mask-format", 2, system(cpu(0, affinity="0-47"))),
    ("mask-format", 2, system(cpu(0, affinity="ffffffffff"))),
    ("mask-missing", 2, system(cpu(0, gpu(0), affinity=None))),
    ("mask-overlap", 3, system(cpu(0), cpu(1, affinity="ff"))),
    ("mask-order", 2, system(cpu(0, affinity="f0"), cpu(1, affinity="0f"))),
    ("numa-unknown", 2, system(cpu(-1, gpu(0)))),
    ("flat-tree", 3, system(cpu(0, *map(gpu, range(4)), nic(0), nic(1)))),
    ("link-speed", 3, system(cpu(0, gpu(0, card={"link_speed": "32.0 GT/s"})))),
    ("link-narrow", 3, system(cpu(0, gpu(0, card={"link_speed": "2.5 GT/s PCIe"})))),
    ("link-narrow", 3, system(cpu(0, pci(2, gpu(0), link_width=1)))),
    ("gpu-model", 4, system(cpu(0, gpu(0, link(kind="xgmi"))), version=2)),
    ("fabric-target", 6, on_switch(link(target="fffffff:ff:ff.0"), link())),
    ("fabric-target", 6, on_switch(link(0))),
    ("fabric-target", 6, on_switch(link(7))),
    ("fabric-uneven", 5, on_switch(link(count=1), link(), link(), link())),
    ("fabric-one-way", 6, on_switch(link(1), "")),
    ("fabric-one-way", 4, system(cpu(0, pci(2, tag("pcilink", target=busid(3)), gpu(0)), pci(3, gpu(1))))),
    ("net-no-dev", 5, system(cpu(0, nic(0, dev=None)))),
    ("net-speed", 5, system(cpu(0, nic(0, speed=400)))),
    ("net-speed", 5, system(cpu(0, nic(0, speed=None)))),
    ("net-fused", 5, system(cpu(0, nic(0, name="mlx5_0+mlx5_1")))),
    ("graph-channels", 2, graphs([0, 1], nchannels=2)),
    ("graph-channels", 7, graphs([0, 1], [0, 2])),
    ("graph-hex", 5, graphs([0, 10])),
]

LIVE = [  # rule, a file for the sample server
    ("live-mask", SERVER.replace('affinity="ffffffff,00000000,ffffffff"', 'affinity="ffff"')),
    ("live-busid", SERVER.replace("</cpu>", pci(3, class_="0x030200") + "</cpu>", 1)),
    ("live-numa", SERVER.replace('numaid="1"', 'numaid="2"')),
    ("live-nic-name", SERVER.replace("mlx5_3", "mlx5_9")),
    ("live-nic-name", SERVER.replace("mlx5_3", "@").replace("mlx5_4", "mlx5_3").replace("@", "mlx5_4")),
    ("live-unlisted", system(cpu(0, affinity=None))),
    ("live-speed", SERVER.replace('speed="100000"', 'speed="200000"')),
    ("graph-gpu-count", graphs([0, 1, 2, 3])),
    ("graph-device", graphs(range(1, 9))),
]

SETTINGS = [
    ("file-missing", {"NCCL_TOPO_FILE": "absent.xml"}),
    ("hca-no-match", {"NCCL_IB_HCA": "mlx5_, mlx5_1"}),
    ("hca-no-match", {"NCCL_IB_HCA": "=^mlx5_8"}),
    ("hca-no-match", {"NCCL_IB_HCA": "=mlx5_1:2"}),
    ("hca-no-match", {"NCCL_IB_HCA": "^mlx5"}),
    ("hca-prefix", {"NCCL_IB_HCA": "^mlx5_8:1"}),
    ("hca-too-many", {"NCCL_IB_HCA": "mlx," * 33}),
    ("hca-partial", {"NCCL_IB_HCA": "=mlx5_0"}),
    ("visible-order", {"CUDA_VISIBLE_DEVICES": "4,0"}),
    ("visible-invalid", {"CUDA_VISIBLE_DEVICES": "0,9"}),
]


def document(text):
    return as_document(text if isinstance(text, bytes) else text.encode(), "file")


def on_host(server, *texts, gpus=None, **environ):
    found = lint_host([*map(document, texts)], gpus, {"HOME": str(server.root), **environ}, server.root)
    assert "not-discovered" in {each.rule for each in found}  # the simulated server has no NVML
    return [each for each in found if each.rule != "not-discovered"]


@pytest.mark.parametrize(("rule", "line", "text"), FILES, ids=[each[0] for each in FILES])
def test_a_faulty_file(rule, line, text):
    assert [(each.rule, each.line) for each in lint_files([document(text)])] == [(rule, line)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n").replace(" arch", "  arch").replace('"', "'"),
        "<!-- a=b\n\t<x> -->" + CLEAN,
        system(cpu(0, *map(pci, range(253)))),
        on_switch(*[link(target="fffffff:ff:ff.0")] * 2),
        graphs([0, "0xa"]),
        system(cpu(0, nic(0), nic(1, dev=0, net=0, gin=1))),
        system(cpu(0, pci(2, *(tag("gpu", dev=0, sm=100, rank=part, mlopart=part) for part in (0, 1))))),
    ],
)
def test_what_nccl_takes_is_no_fault(text):
    assert not lint_files([document(text)])


@pytest.mark.parametrize(("rule", "text"), LIVE, ids=[each[0] for each in LIVE])
def test_a_file_for_another_host(server, rule, text):
    assert {each.rule for each in on_host(server, text)} == {rule}


@pytest.mark.parametrize(("rule", "environ"), SETTINGS, ids=[each[0] for each in SETTINGS])
def test_a_faulty_setting(server, rule, environ):
    server.port("mlx5_80", "4: ACTIVE")
    assert [each.rule for each in on_host(server, **environ)] == [rule]


def test_a_sound_host_with_its_own_file(server):
    server.set("0000:12:00.0", current_link_speed="2.5 GT/s PCIe")  # an idle GPU
    assert not on_host(
        server, SERVER, graphs(range(8)), NCCL_IB_HCA="^=mlx5_8", CUDA_DEVICE_ORDER="PCI_BUS_ID"
    )


def test_a_degraded_link_and_a_dead_port(server):
    server.set("0000:13:00.0", current_link_speed="16.0 GT/s PCIe")
    server.port("mlx5_2", "1: DOWN")
    assert [(each.rule, each.message) for each in on_host(server)] == [
        ("port-down", "mlx5_2 is DOWN"),
        ("link-degraded", "0000:13:00.0 trained at 16 GT/s x16; both ends can do 32 GT/s x16"),
    ]


def test_a_graph_that_nccl_conf_gives_to_every_job(server):
    server.write("graph.xml", graphs(range(4)))
    server.write("etc/nccl.conf", f"# site\nNCCL_GRAPH_FILE={server.root}/graph.xml")
    found = on_host(server, gpus=2)
    assert [(each.rule, each.source.rpartition("/")[2], each.line) for each in found] == [
        ("conf-setting", "nccl.conf", 2),
        ("graph-gpu-count", "graph.xml", 3),
    ]


def test_a_graph_is_held_against_the_topology_beside_it():
    assert [each.rule for each in lint_files([document(graphs([0, 1])), document(SERVER)])] == [
        "graph-gpu-count"
    ]


def test_every_rule_is_tested_and_documented():
    tested = {each[0] for each in FILES + LIVE + SETTINGS}
    in_discovery = {"port-closed", "port-mixed", "live-gpu-number", "not-discovered"}
    assert tested | in_discovery | {"port-down", "link-degraded", "conf-setting"} == set(RULES)
    rows = re.findall(
        r"^\| `([a-z-]+)` \| (error|warning) \|", (ROOT / "docs/topology.md").read_text(), re.MULTILINE
    )
    assert dict(rows) == {name: rule.severity for name, rule in RULES.items()}


@pytest.mark.parametrize("dark", [[3], [2, 3]])
def test_a_gpu_without_links_on_a_later_host_of_a_dump_is_named(dark):
    cards = [gpu(rank % 2, *[link(count=18)] * (rank not in dark), rank=rank) for rank in range(4)]
    text = system(cpu(0, *cards[:2], host_hash="0xa"), cpu(0, *cards[2:], host_hash="0xb"))
    assert [each.message for each in lint_files([document(text)]) if each.rule == "fabric-uneven"] == [
        f"GPU {rank % 2} of host 0xb (rank {rank}) has 0 links; most have 18" for rank in dark
    ]
