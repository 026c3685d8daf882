"""Our answers beside those of NCCL's and RCCL's own graph code, for public machines."""

import json
import re
from collections import Counter

import pytest

from clusterctl.topology import Paths, bind, ceiling, load, to_xml
from clusterctl.topology.limits import link_capacity
from clusterctl.topology.lint import lint_files, read_document
from clusterctl.topology.summary import Summary
from tests.support import shared, shared_names

FILES = [name for name in shared_names("corpus/topology/*.xml") if not name.startswith("graph_")]


def corpus(name):
    return load(shared(f"corpus/topology/{name.removesuffix('.xml')}.xml"))


def reference(name):
    return json.loads(shared(f"corpus/topology/reference/{name.replace('.xml', '.json')}").read_text())


def whole(machine, hosts=1):
    return ceiling(machine, [gpu.busid for gpu in machine.gpus], hosts)


@pytest.mark.parametrize("name", FILES)
def test_every_cell_cpu_set_and_local_nic(name):
    machine, expected = corpus(name), reference(name)
    assert {gpu.busid for gpu in machine.gpus} == set(expected.get("gpus", ()))
    for view, tables in expected.get("paths", {}).items():
        shown = Summary(machine, view).document()
        assert shown["assumed"] == expected["assumed"]
        for table, rows in tables.items():
            assert {gpu: row for gpu, row in rows.items() if row} == shown["paths"][table], (view, table)
        for kind in ("gpus", "nics"):
            for key, values in expected.get(kind, {}).items():
                values.pop("rank", None)
                assert values.items() <= shown[kind][key].items()


@pytest.mark.parametrize("name", FILES)
def test_nccls_own_rings_fit_under_the_ceiling(name):
    """RCCL's figures are nominal on machines that it knows: see the next test."""
    machine = corpus(name)
    for hosts, search in ((1, "single_node"), (4, "multi_node")):
        ring, found = reference(name).get("ring", {}).get(search), whole(machine, hosts)
        assert found.limit
        if ring and found.busbw and not machine.rccl:
            assert 0.5 * found.busbw <= ring["nchannels"] * ring["bw_intra"] <= found.busbw


@pytest.mark.parametrize("name", ["mi100_rome_4nic", "mi250_16gcd", "mi300x_8gpu", "gfx940_4gpu"])
def test_rccls_canned_rings_carry_exactly_the_ceiling(name):
    """Its own figure for them is only the sum of one GPU's links, whatever else the rings cross."""
    machine, ring = corpus(f"rccl_{name}"), reference(f"rccl_{name}.xml")["ring"]["single_node"]
    paths, nodes = Paths(machine), [f"gpu/{gpu.busid}" for gpu in machine.gpus]
    own = [link["bandwidth"] for *_, link in paths.graph.edges(nodes[0], data=True) if link["kind"] == "xgmi"]
    assert ring["nchannels"] * ring["bw_intra"] == sum(own)
    load = Counter()
    for text in ring["rank_order"]:
        order = [nodes[int(rank)] for rank in text.split()]
        for ends in zip(order, order[1:] + order[:1], strict=True):
            load.update(paths[ends].hops)
    model = machine.gpus[0].element
    each = min(link_capacity(paths.graph.edges[hop], model) / rings for hop, rings in load.items())
    assert ring["nchannels"] * each == pytest.approx(whole(machine).busbw)


@pytest.mark.parametrize(
    ("name", "hosts", "published"),
    [
        ("oci_a100_gpu4_broadcom", 1, 231.6),
        ("oci_a100_gpu4_broadcom", 1, 235.3),
        ("oci_h100_dualport", 1, 370),  # with NCCL_ALGO=Ring
        ("rccl_mi300x_8gpu", 1, 315.7),
        ("rccl_mi300x_8gpu", 2, 357.5),
    ],
)
def test_published_figures_lie_just_under_the_ceiling(name, hosts, published):
    assert 0.92 <= published / whole(corpus(name), hosts).busbw <= 1


def test_swapped_masks_are_noticed_without_the_host():
    files = shared("corpus/topology").glob("*.xml")
    noticed = [
        path.stem for path in files if "mask-order" in {f.rule for f in lint_files([read_document(path)])}
    ]
    assert noticed == ["azure_ndv5_2023_flipped_mask_bug"]


@pytest.mark.parametrize("name", ["h800_8gpu_8nic", "hygon_dcu_8gpu_pcie", "rccl_mi300x_8gpu"])
def test_we_write_what_the_libraries_write(name):
    assert to_xml(corpus(name)).strip() == shared(f"corpus/topology/{name}.xml").read_text().strip()


def test_the_matrix_is_nvidia_smis():
    machine = corpus("h800_8gpu_8nic")
    paths = Paths(machine, "raw")
    text = shared("corpus/smi/nvidia_h800_8gpu_9nic.txt").read_text()
    rows = [line.split()[1:9] for line in text.splitlines() if re.match(r"GPU\d\s+(X|NV)", line)]
    nodes = [f"gpu/{gpu.busid}" for gpu in machine.gpus]
    assert rows == [
        ["X" if a == b else f"NV{paths[a, b].bandwidth / 20.6:.0f}" for b in nodes] for a in nodes
    ]


def test_automatic_binding_gives_the_table_that_its_owner_wrote_by_hand():
    bound = bind(corpus("hygon_dcu_8gpu_pcie"), 8)
    assert [each.numa for each in bound.bindings] == [3] * 4 + [7] * 4
    assert [sorted(each.nics) for each in bound.bindings] == [["mlx5_0", "mlx5_1"]] * 4 + [
        ["mlx5_4", "mlx5_5"]
    ] * 4
    assert {each.env["NCCL_IB_HCA"] for each in bound.bindings} == {"=mlx5_0,mlx5_1,mlx5_4,mlx5_5"}
    assert not bound.warnings


def test_lint_errors_are_those_of_the_files_known_to_be_faulty():
    errors = {
        path.stem: {each.rule for each in lint_files([read_document(path)]) if each.severity == "error"}
        for path in shared("corpus/topology").glob("*.xml")
    }
    assert {name: rules for name, rules in errors.items() if rules} == {
        "aws_g5_busids_only": {"cpu-arch"},
        "aws_p5_switches_only": {"cpu-arch"},
        "azure_ndv4_2023_same_mask_bug": {"mask-overlap"},
        "gb10_spark_c2c_abridged": {"missing-attribute"},
    }
