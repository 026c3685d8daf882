"""A declaration to each tool's command, and the choice of tool. Topology files stand in for GPUs."""

import ast
import shutil
import sys
from types import SimpleNamespace
from typing import get_args

import pytest

from clusterctl import topology
from clusterctl.bench.formulas import COLLECTIVES
from clusterctl.bench.spec import BenchSpec
from clusterctl.bench.tools import TOOLS
from clusterctl.model.errors import InputError
from clusterctl.model.result import Result
from clusterctl.plan.hosts import OfflineInventory
from clusterctl.plan.planner import Planner
from clusterctl.plan.scope import CellScope
from clusterctl.playbook.hosts import parse_hosts
from clusterctl.run.run import load
from tests.plan.planning import plan, ranks, write
from tests.support import ROOT

NVIDIA, AMD = ROOT / "topology/nvlink-8gpu.xml", ROOT / "topology/xgmi-16gpu.xml"


def playbook(bench, modifiers=""):
    return f"version: 1\nsteps:\n  - name: b\n    {modifiers}\n    bench: {bench}\n"


@pytest.mark.parametrize(
    ("bench", "file", "launcher", "command"),
    [
        ("{}", None, "mpi", "python3 <clusterctl>/node/mpi_bench.py all_reduce -b 8 -e 16777216 -f 2"),
        ("{}", NVIDIA, "mpi", "all_reduce_perf -b 8 -e 1G -f 2 -g 1"),
        ("{collective: AllGather, path: /t}", AMD, "mpi", "/t/all_gather_perf -b 512 -e 1G -f 2 -g 1"),
        (
            "{tool: nccl-tests, path: ./all_reduce_perf_mpi, sizes: {from: 1M, to: 2M, step: 256K},"
            " dtype: fp16, iters: 7, warmup: 0, check: false, args: [-g2]}",
            None,
            "mpi",
            "./all_reduce_perf_mpi -b 1M -e 2M -i 262144 -n 7 -w 0 -d half -c 0 -g2",
        ),
        (
            "{tool: hccl_test, collective: alltoall, sizes: 64M, dtype: bfloat16}",
            None,
            "mpi",
            "alltoall_test -b 64M -e 64M -f 2 -d bfp16 -p 2 -c 1",
        ),
        (
            "{tool: osu, collective: all_gather, sizes: {from: 1K, to: 5K}}",
            None,
            "mpi",
            "osu_allgather -m 256:1024 -c",
        ),
        (
            "{path: /o/osu_bcast, collective: broadcast, sizes: 8, iters: 3}",
            None,
            "mpi",
            "/o/osu_bcast -m 8:8 -i 3 -c",
        ),
        (
            "{python: '/{{ host.name }}/py', sizes: 1K, args: ['-n{{ rank.local + 1 }}']}",
            NVIDIA,
            "env",
            "/b/py <clusterctl>/node/torch_bench.py all_reduce -b 1024 -e 1024 -f 2 --backend nccl -n8",
        ),
        (
            "{library: /opt/l, sizes: 1K, dtype: bf16, args: [-o, max]}",
            AMD,
            "env",
            "python3 <clusterctl>/node/nccl_bench.py all_reduce -b 1024 -e 1024 -f 2 -d bfloat16"
            " --device rocm --library=/opt/l -o max",
        ),
        ("\"{{ {'tool': 'osu', 'path': '/o', 'sizes': 8} }}\"", None, "mpi", "/o/osu_allreduce -m 8:8 -c"),
    ],
)
def test_command(tmp_path, bench, file, launcher, command):
    [cell] = plan(tmp_path, playbook(bench), topology=file)
    assert (cell.action.launch.launcher, " ".join(ranks(cell)[-1].argv)) == (launcher, command)


@pytest.mark.parametrize(
    ("bench", "words"),
    [
        ("{colective: x}", "did you mean 'collective'"),
        ("{collective: allreduse}", "did you mean 'all_reduce'"),
        ("{tool: ncl}", "is not one of"),
        ("{sizes: {from: 1G, to: 1M}}", "is above `to`"),
        ("{sizes: {from: 0}}", "greater than or equal to 1"),
        ("{sizes: {factor: 2, step: 1M}}", "not both"),
        ("{sizes: {step: 1}}", "over the limit of 10000"),
        ("{sizes: [1M, 2M]}", "not a list"),
        ("{expect: {busbw: {min: 200}}}", "with a unit"),
        ("{expect: {busbw: {min: 95%}}}", "95% of the baseline"),
        ("{expect: {busbw: {at: 1G}}}", "bounds nothing"),
        ("{expect: {busbw: 200GB/s}}", "expected a bound"),
        ("{expect: {time: {max: 30}}}", "has no unit"),
        ("{expect: {time: {max: 50% of the ceiling}}}", "95% of the baseline"),
        ("{tool: hccl_test, collective: sendrecv}", "hccl_test has no sendrecv"),
        ("{tool: mpi, dtype: half}", "has no float16"),
        ("{tool: mpi, path: /x}", "built in"),
        ("{tool: nccl, path: /x}", "`library` its library"),
        ("{tool: torch, library: /x}", "takes no `library`"),
        ("{tool: osu, sizes: {factor: 4}}", "only double"),
        ("{tool: osu, warmup: 0}", "warm-up of 0"),
        ("{tool: nccl-tests, args: [--maxbytes=8G]}", "cannot hold --maxbytes"),
        ("{tool: rccl-tests, path: /t/gather_perf}", "measures gather, and the collective is all_reduce"),
        ("{path: /x}", "cannot tell which tool"),
    ],
)
def test_mistake(tmp_path, bench, words):
    with pytest.raises(InputError) as caught:
        plan(tmp_path, playbook(bench))
    assert caught.value.where.endswith("playbook.yaml:5")
    assert words in str(caught.value)


def test_the_schema_offers_every_tool_and_collective():
    assert set(BenchSpec.model_json_schema()["properties"]["tool"]["enum"]) == {"auto", *TOOLS}
    assert get_args(BenchSpec.model_fields["collective"].annotation) == COLLECTIVES


@pytest.mark.parametrize(
    ("bench", "device"),
    [
        ("{tool: torch, args: [--backend, gloo]}", "cpu"),
        ("{tool: osu}", "cpu"),
        ("{tool: osu, args: [-d, cuda]}", "cuda"),
    ],
)
def test_a_tool_s_own_flags_can_choose_the_device(tmp_path, bench, device):
    assert plan(tmp_path, playbook(bench), topology=NVIDIA)[0].action.device == device


@pytest.mark.parametrize(
    ("name", "python", "needs"),
    [
        ("sweep", (3, 7), set()),
        ("torch_bench", (3, 7), {"torch", "sweep"}),
        ("rendezvous", (3, 8), set()),
        ("gpu_runtimes", (3, 8), set()),
        ("gpu_libraries", (3, 8), {"gpu_runtimes"}),
        ("nccl_bench", (3, 8), {"gpu_libraries", "gpu_runtimes", "rendezvous", "sweep"}),
    ],
)
def test_workers_run_without_clusterctl_on_old_pythons(name, python, needs):
    tree = ast.parse((ROOT / f"clusterctl/node/{name}.py").read_text(), feature_version=python)
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test).startswith("TYPE_CHECKING"):
            node.body = []
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
    assert modules - sys.stdlib_module_names == needs


def test_environment(tmp_path):
    own_gpu = "env: {CUDA_VISIBLE_DEVICES: '{{ rank.local }}'}"
    [together] = plan(tmp_path, playbook("{}", own_gpu), topology=NVIDIA)
    [alone] = plan(tmp_path, playbook("{}"), topology=NVIDIA, hosts="a")
    assert ranks(together)[1].env.items() >= {"NCCL_TESTS_DEVICE": "0", "NCCL_DEBUG": "INFO"}.items()
    assert not ranks(alone)[1].env.keys() & {"NCCL_TESTS_DEVICE", "NCCL_DEBUG"}


def test_the_ceiling_is_the_topology_s_and_only_for_rings(tmp_path):
    machine = topology.load(NVIDIA)
    text = playbook("{collective: '{{ matrix.c }}'}", "matrix: {c: [all_reduce, alltoall]}")
    ring, direct = plan(tmp_path, text, topology=NVIDIA)
    assert ring.action.ceiling == topology.ceiling(machine, [gpu.busid for gpu in machine.gpus], 2).busbw > 0
    assert direct.action.ceiling is None


def test_a_size_outside_the_sweep_is_warned_of(tmp_path):
    [cell] = plan(tmp_path, playbook("{expect: {busbw: {at: 1G, min: 1GB/s}}}"))
    assert "1G, which is not in the sweep" in cell.warnings[0]


ANSWERS = {
    "python3": "cpu cuda rocm",
    "with-library/python3": "loaded",
    "with-both/python3": "cuda rocm loaded",
}


@pytest.fixture
def gpu_hosts(tmp_path, monkeypatch):
    """Plan for two hosts with GPUs. Their look-ups are real, in tmp_path/<host>, which is their PATH."""

    def planned(bench, installed, file=NVIDIA, baseline=None):
        for host, name in (each.split("/", 1) for each in installed):
            program = tmp_path / host / name.rpartition("/")[2]
            program.parent.mkdir(exist_ok=True)
            program.write_text(f"#!/bin/sh\necho {ANSWERS.get(name)}\n")
            program.chmod(0o755)
        inventory = OfflineInventory(parse_hosts("a,b"), file)
        inventory.fleet = SimpleNamespace(
            each=lambda look, asked: SimpleNamespace(all=lambda: {host: look(*asked[host]) for host in asked})
        )
        result = baseline and Result(*baseline, "all_reduce", 16, "valid")
        monkeypatch.setattr(CellScope, "fabric", None)
        monkeypatch.setattr(CellScope, "baseline", lambda *_: SimpleNamespace(result=result))
        text = playbook(bench, f"env: {{PATH: '{tmp_path}/{{{{ host.name }}}}'}}")
        return Planner(load(write(tmp_path, text), ()), inventory, "run").plan().cells[0]

    return planned


TESTS, BOTH = ["a/all_reduce_perf", "b/all_reduce_perf"], ["a/with-both/python3", "b/with-both/python3"]


@pytest.mark.parametrize(
    ("installed", "file", "tool", "device", "why"),
    [
        (TESTS + BOTH, NVIDIA, "nccl-tests", "cuda", "NVIDIA GPUs and all_reduce_perf"),
        (["a/all_reduce_perf", *BOTH], NVIDIA, "nccl", "cuda", "there is no all_reduce_perf on b"),
        (["a/with-both/python3", "b/python3"], NVIDIA, "torch", "cuda", "no usable libnccl.so.2 on b"),
        (["a/python3"], NVIDIA, "mpi", "cpu", "libnccl.so.2 on a,b, and there is no torch for cuda on b"),
        (BOTH, AMD, "torch", "rocm", "ROCm GPUs and torch for rocm"),
        (["a/with-library/python3", "b/with-both/python3"], AMD, "nccl", "rocm", "no torch for rocm on a"),
    ],
)
def test_auto_says_why(gpu_hosts, installed, file, tool, device, why):
    cell = gpu_hosts("{tool: auto}", installed, file)
    described = cell.action.describe()
    assert (described["tool"], described["device"]) == (tool, device)
    assert why in described["why"]
    assert any("MEASURING HOST MEMORY" in each for each in cell.warnings) == (tool == "mpi")


@pytest.mark.parametrize(
    ("baseline", "installed", "tool", "warning"),
    [
        (("torch", "cuda"), TESTS + BOTH, "torch", ""),
        (("nccl", "cuda"), TESTS + BOTH, "nccl", ""),
        (("mpi", "cpu"), BOTH, "nccl", ""),
        (("nccl-tests", "cuda"), BOTH, "nccl", "measured with nccl-tests, but there is no all_reduce_perf"),
    ],
)
def test_auto_keeps_the_tool_of_the_baseline(gpu_hosts, baseline, installed, tool, warning):
    cell = gpu_hosts("{expect: {busbw: {min: 95% of the baseline}}}", installed, baseline=baseline)
    assert cell.action.tool == tool
    assert warning in " ".join(cell.warnings)


@pytest.mark.parametrize(
    ("bench", "words"),
    [
        ("{expect: {wrong: {max: 0}}}", "never falls back to host memory"),
        ("{tool: nccl-tests}", "there is no all_reduce_perf on b"),
        ("{python: python3}", "there is no python3 with a torch for cuda on"),
        ("{library: /opt/none}", "there is no usable libnccl.so.2 on a,b"),
    ],
)
def test_a_missing_tool_stops_the_plan(gpu_hosts, bench, words):
    with pytest.raises(InputError, match=words):
        gpu_hosts(bench, ["a/all_reduce_perf"])


@pytest.mark.parametrize("layout", ["tools", "latest/tools"])
def test_the_hccl_playbook_finds_its_programs_in_either_layout_of_cann(tmp_path, layout):
    program = tmp_path / layout / "hccl_test/bin/all_reduce_test"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    text = (ROOT / "playbooks/hccl-test.yaml").read_text()
    [rank, *_] = plan(tmp_path, text, f"toolkit={tmp_path}")[0].action.ranks
    assert shutil.which(rank.argv[0], path=rank.env["PATH"].around(None)) == str(program)


def test_the_port_stays_reserved_for_our_workers_and_not_for_a_users_command(tmp_path):
    text = playbook("{tool: torch}") + "  - {name: own, ranks: {per_host: 2}, run: [train]}\n"
    assert [cell.action.launch.keep_port for cell in plan(tmp_path, text)] == [True, False]
