"""The topo commands, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from clusterctl.cli.output import Terminal
from clusterctl.cli.topo_show import print_summary
from clusterctl.model.binding import Pin
from clusterctl.model.errors import InputError
from clusterctl.model.text import strip_colour
from clusterctl.topology import bind, draw, load
from clusterctl.topology.summary import Summary
from clusterctl.topology.wrapper import job_cpus, local_rank
from tests.support import CLUSTERCTL, clusterctl, clusterctl_json, need, need_program
from tests.topology.machines import SAMPLES, cpu, gpu, machine, nic, sample

NVLINK = SAMPLES / "nvlink-8gpu.xml"
ALLOWED = sorted(os.sched_getaffinity(0))
REPORT = "import json, os; os.write(1, json.dumps(sorted(os.sched_getaffinity(0))).encode() + b'\\n')"


def test_show():
    text = clusterctl("topo", "show", NVLINK, "--view", "effective").stdout
    for part in ("GPU 0 0000:12:00.0", "NVL 371", "PXN 48", "370.8 GB/s, limited by the NVLink", "SHARP"):
        assert part in text
    shown = clusterctl_json("topo", "show", NVLINK)
    expected = {"dev": 4, "numa": 1, "cpus": "32-63,96-127", "local_nics": ["mlx5_4"], "usable": True}
    assert shown["gpus"]["0000:72:00.0"] == expected
    assert shown["paths"]["gpu_nic"]["0000:72:00.0"]["mlx5_0"] == ["SYS", 22]


def test_show_says_what_it_assumed_even_in_an_ascii_locale():
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    text = clusterctl("topo", "show", SAMPLES / "cloud-skeleton.xml", env=env).stdout
    for part in ("`- switch", "unknown: a skeleton", "net.speed=400000"):
        assert part in text


def test_local_nics_are_those_of_sixteen_channels():
    shown = Summary(machine(cpu(0, gpu(0), *map(nic, range(20)))), "raw").document()
    assert shown["gpus"]["0000:10:00.0"]["local_nics"] == [f"mlx5_{dev}" for dev in range(16)]


def test_a_wide_matrix_is_printed_in_blocks_that_fit_the_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    terminal = Terminal()
    terminal.interactive = True
    print_summary(Summary(sample("xgmi-16gpu"), "raw"), terminal)
    text = strip_colour(capsys.readouterr().out)
    headers = [line.split() for line in text.splitlines() if line.startswith("    ")]
    blocks = [[f"GPU{dev}" for dev in range(first, first + 8)] for first in (0, 8)]
    assert [each for each in headers if each in blocks] == blocks * 2


def test_bind():
    done = clusterctl("topo", "bind", SAMPLES / "pcie-8gpu.xml", "--ranks", 9, "--memory", "bind", "--json")
    ranks = json.loads(done.stdout)["ranks"]
    assert [each["numa"] for each in ranks] == [1] * 4 + [3] * 4 + [1]
    assert ranks[4].items() >= {"local_rank": 4, "cpus": "24-25,56-57", "memory": "bind:3"}.items()
    assert "9 ranks share 8 GPUs" in done.stderr


def test_bad_input_exits_2_and_a_lint_error_1(tmp_path):
    (broken := tmp_path / "broken.xml").write_text("<system>\n<cpu>\n</system>")
    assert "broken.xml:3: malformed XML" in clusterctl("topo", "lint", broken, expect=2).stderr
    broken.write_text('<?xml version="1.0"?>\n' + NVLINK.read_text())
    assert "broken.xml:1: error [xml-prolog]" in clusterctl("topo", "lint", broken, expect=1).stdout


def test_this_host_matches_what_discover_wrote(tmp_path):
    clusterctl("topo", "discover", "-o", path := tmp_path / "host.xml")
    assert set(ALLOWED) <= {each for node in load(path).nodes for each in node.cpus}
    assert clusterctl_json("topo", "diff", path)["identical"]


def test_diff_explains_the_odd_file(tmp_path):
    (odd := tmp_path / "odd.xml").write_text(NVLINK.read_text().replace('count="18"', 'count="12"', 1))
    (like := tmp_path / "like.xml").write_text(NVLINK.read_text().replace("32.0 GT/s PCIe", "32 GT/s"))
    assert clusterctl("topo", "diff", odd, NVLINK, like, expect=1).stdout.splitlines() == [
        f"reference (2): {NVLINK}, {like}",
        "",
        f"different (1): {odd}",
        "  GPU 0000:12:00.0, nvlink to 0000:05:00.0: 12, not 18",
    ]


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_draw():
    drawn = texts(clusterctl("topo", "draw", SAMPLES / "xgmi-16gpu.xml").stdout)
    assert {"NUMA 3", "GPU 15", "rank 15", "mlx5_7"} < set(drawn)
    assert drawn.count("PCIe switch") == 8


def test_a_drawing_marks_a_rank_on_the_wrong_node_and_keeps_text_as_text():
    model = sample("pcie-8gpu")
    assert any(
        "on NUMA 0!" in each
        for each in texts(draw(model, bind(model, 1, pins=[Pin(numa=0)]).bindings))
        if each
    )
    assert "<b>&" in texts(draw(machine(cpu(0, gpu(0), nic(0, name="&lt;b>&amp;")))))


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ("", (None, 0, 1)),
        ("OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4 SLURM_LOCALID=0", ("Open MPI", 1, 4)),
        ("MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3", ("MPICH", 2, 3)),
        ("LOCAL_RANK=5 LOCAL_WORLD_SIZE=8 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1", ("torchrun", 5, 8)),
        ("LOCAL_RANK=2 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3", ("torchrun", 2, 3)),
        ("SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=8(x2),4,2", ("Slurm", 1, 4)),
        ("LOCAL_RANK=1", "LOCAL_WORLD_SIZE is not"),
        ("LOCAL_RANK=one", "not a whole number"),
        ("LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "only 2 ranks"),
    ],
)
def test_launchers_variables(environ, expected):
    variables = dict(each.split("=") for each in environ.split())
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            local_rank(variables)
    else:
        found = local_rank(variables)
        assert (found.launcher, found.local, found.size) == expected


def test_ranks_that_slurm_bound_apart_divide_the_same_cpus():
    environ = {"SLURM_LOCALID": "1", "SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": "0x003,0x300"}
    assert job_cpus(local_rank(environ, 2), environ) == {0, 1, 8, 9}


def test_exec_becomes_the_command_and_keeps_the_sites_hcas():
    env = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "NCCL_IB_HCA": "mine"}
    script = 'echo "$NCCL_IB_HCA $CUDA_DEVICE_ORDER $0"; kill -PIPE $$'
    args = "topo", "exec", "--topology", NVLINK, "--", "sh", "-c", script, "a b; $c"
    assert clusterctl(*args, env=env, expect=-signal.SIGPIPE).stdout == "mine PCI_BUS_ID a b; $c\n"
    assert "cannot run 'no-such'" in clusterctl("topo", "exec", "no-such", expect=2).stderr


def test_exec_stays_inside_its_affinity():
    done = clusterctl(
        *("topo", "exec", sys.executable, "-c", REPORT),
        preexec_fn=lambda: os.sched_setaffinity(0, ALLOWED[-1:]),
    )
    assert json.loads(done.stdout) == ALLOWED[-1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mpirun",
    [
        [Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1"],
        ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"],
    ],
    ids=["MPICH", "Open MPI"],
)
def test_exec_under_mpirun_overrides_the_launchers_own_binding(mpirun):
    need_program(mpirun[0])
    need(len(ALLOWED) > 1, "needs two CPUs")
    # Both ranks start on one CPU, as under a launcher that binds badly.
    argv = [
        *mpirun,
        "-np",
        "2",
        "taskset",
        "-c",
        str(ALLOWED[0]),
        *CLUSTERCTL,
        "topo",
        "exec",
        sys.executable,
        "-c",
        REPORT,
    ]
    lines = subprocess.check_output(argv, text=True, stdin=subprocess.DEVNULL, timeout=120).splitlines()
    one, other = (set(json.loads(line)) for line in lines)
    assert not one & other
    assert one | other <= set(ALLOWED)


@pytest.mark.slow
def test_diff_and_lint_across_a_fleet(cluster):
    compared = cluster.clusterctl_json("topo", "diff", "--hosts", "n[1-3]")
    assert compared["groups"] == [{"members": ["n1", "n2", "n3"], "differences": []}]
    findings = cluster.clusterctl_json("topo", "lint", NVLINK, "--live", "--hosts", "n[2-3]", expect=1)[
        "findings"
    ]
    absent = [each for each in findings if each["message"] == "this host has no GPU 0000:12:00.0"]
    assert [(each["rule"], each["hosts"]) for each in absent] == [("live-busid", ["n2", "n3"])]
