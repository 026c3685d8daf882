"""`nvidia-smi topo -m`, as people paste it."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from clusterctl.model.errors import InputError
from clusterctl.topology import bind, combine, from_xml, lint_machine
from clusterctl.topology.compare import between
from clusterctl.topology.summary import Summary
from tests.topology.machines import sample

TABLE = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV18\tNV18\tPIX\tPXB\tSYS\t0-7,16-23\t0\t\tN/A
GPU1\tNV18\t X \tNV18\tNODE\tNODE\tSYS\t0-7,16-23\t0\t\tN/A
GPU2\tNV18\tNV18\t X \tSYS\tSYS\tPHB\t8-15,24-31\t1\t\tN/A
NIC0\tPIX\tNODE\tSYS\t X \tPXB\tSYS
NIC1\tPXB\tNODE\tSYS\tPXB\t X \tSYS
NIC2\tSYS\tSYS\tPHB\tSYS\tSYS\t X

Legend:
  X    = Self
  NV#  = bonded links

NIC Legend:
  NIC0: mlx5_0
  NIC1: mlx5_4
  NIC2: mlx5_9
"""


def types(text):
    paths = Summary(from_xml(text), "raw").document()["paths"]
    return [[*paths["gpu_gpu"][gpu].values(), *sorted(row.items())] for gpu, row in paths["gpu_nic"].items()]


def test_the_paths_are_the_tables_and_no_bandwidth_is_made_up():
    first, second, third = types(TABLE)
    assert first[:2] == [["NVL", None]] * 2
    assert [(name, kind) for name, (kind, _) in first[2:]] == [
        ("mlx5_0", "PIX"),
        ("mlx5_4", "PXB"),
        ("mlx5_9", "SYS"),
    ]
    assert [kind for _, (kind, _) in second[2:] + third[2:]] == ["PHB", "PHB", "SYS", "SYS", "SYS", "PHB"]
    shown = Summary(from_xml(TABLE), "raw").document()
    assert shown["ceiling"]["inside_host"].busbw is None
    assert any("bus ids are made up" in each for each in shown["assumed"])
    assert bind(from_xml(TABLE), 3).bindings[2].cpus == (*range(8, 16), *range(24, 32))


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: text.expandtabs(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "root@gpu01:~# nvidia-smi topo -m\n" + text.replace("\x1b", ""),
        lambda text: "```\n" + text.replace("\n", "\n\n") + "```",
        lambda text: "\n".join("> " + line for line in text.splitlines()),
        lambda text: text.replace("\t", " | "),
        lambda text: text.replace("\t", ";"),
    ],
)
def test_a_paste_reads_as_the_clean_table(paste):
    assert between(from_xml(TABLE), from_xml(paste(TABLE))) == ()
    assert types(paste(TABLE)) == types(TABLE)


def test_a_cut_table_is_refused():
    with pytest.raises(InputError, match="the row of GPU0 has 6 columns, but the table has 5 rows"):
        from_xml(TABLE[: TABLE.index("NIC2\tSYS")])


def test_a_table_is_not_held_against_real_bus_ids(server):
    for use in (combine, between):
        with pytest.raises(InputError, match="has no bus ids"):
            use(from_xml(TABLE), server.discover())
    with pytest.raises(InputError, match="has no bus ids"):
        between(sample("pcie-8gpu"), from_xml(TABLE))


def test_a_gpu_with_fewer_links_is_named():
    lines = TABLE.splitlines()
    lines[3] = lines[3].replace("NV18", "NV16")
    assert [each.message for each in lint_machine(from_xml("\n".join(lines)))] == [
        "GPU 2 has 16 links; most have 18"
    ]


@seed(1)
@settings(max_examples=200, deadline=None)
@given(st.integers(0, len(TABLE)), st.integers(0, 12), st.text("GPUNVX019-, \t\n", max_size=8))
def test_a_damaged_table_is_read_or_refused(start, length, text):
    try:
        model = from_xml(TABLE[:start] + text + TABLE[start + length :])
    except InputError as error:
        assert error.where
    else:
        assert len(Summary(model, "effective").document()["gpus"]) in (2, 3)


@pytest.mark.parametrize("kind", ["PIX", "PXB", "PHB", "SYS"])
def test_two_gpus_keep_their_path(kind):
    shown = Summary(from_xml(f"GPU0 X {kind}\nGPU1 {kind} X"), "raw").document()
    assert [list(row.values()) for row in shown["paths"]["gpu_gpu"].values()] == [[[kind, None]]] * 2
