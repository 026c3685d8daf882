"""`bench` steps through `apply`, on real hosts of the test bed. The vendors' programs are stand-ins."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from clusterctl.bench.formulas import COLLECTIVES
from tests.bench import samples
from tests.plan.planning import write
from tests.support import CLUSTERCTL, ROOT, clusterctl_json, need, torch_python, wait_until

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ON_TWO = "version: 1\nhosts: n[1-2]\nranks: {per_host: 1}\n"
SWEEP = "sizes: {from: 1M, to: 4M}"


@pytest.fixture
def tools(tmp_path):
    """The opening of a playbook for two hosts that have the stand-ins on PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("all_reduce_perf", "all_reduce_test", "osu_allgather"):
        (folder / name).write_text(f"#!{sys.executable}\n" + (HERE / "standin.py").read_text())
        (folder / name).chmod(0o755)
    return ON_TWO + f"env: {{PATH: {{prepend: {folder}}}, PYTHONPATH: {ROOT}}}\nsteps:\n"


def step(name, bench, modifiers=""):
    return f"  - {{name: {name}, keep_going: true, bench: {{{bench}}}, {modifiers}}}\n"


def apply(cluster, folder, text, expect=0):
    steps = cluster.clusterctl_json("apply", write(folder, text), expect=expect)["steps"]
    return {" ".join([each["name"], *map(str, each["matrix"].values())]): each for each in steps}


def test_a_rank_with_wrong_data_makes_the_verdict_invalid(tmp_path):
    text = "version: 1\nsteps:\n" + step(
        "b", "sizes: {from: 16K, to: 64K}", f"env: {{PYTHONPATH: {HERE}/faults, FAULT: one bit}}"
    )
    [done] = clusterctl_json("apply", write(tmp_path, text), expect=1)["steps"]
    assert (done["status"], done["result"]["verdict"]) == ("failed", "invalid")
    assert [row["wrong"] for row in done["result"]["rows"]] == [0, 0, 1]
    assert "wrong data at 64K" in done["error"]


def test_busy_gpus_are_refused_unless_forced(tmp_path):
    smi = write(tmp_path, "#!/bin/sh\necho '00000000:17:00.0, 1, train.py'\n", "nvidia-smi")
    smi.chmod(0o755)
    playbook, env = (
        write(tmp_path, "version: 1\nsteps:\n" + step("b", "sizes: 1K")),
        {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    [refused] = clusterctl_json("apply", playbook, env=env, expect=1)["steps"]
    [forced] = clusterctl_json("apply", playbook, "--force", env=env)["steps"]
    assert (refused["result"], refused["error_kind"]) == (None, "busy")
    assert "train.py" in refused["error"]
    assert "train.py" in forced["result"]["notes"][0]


def test_torch_on_two_hosts_agrees_with_mpi(cluster, tmp_path):
    bench = (
        "collective: '{{ matrix.c }}', sizes: {from: 1000, to: 1M, factor: 32}, iters: 2, warmup: 1, tool: "
    )
    matrix = f"matrix: {{c: {list(COLLECTIVES)}}}"
    text = step("mpi", bench + "mpi", matrix) + step(
        "torch", f"{bench}torch, python: {torch_python()}", matrix
    )
    steps = apply(cluster, tmp_path, ON_TWO + "steps:\n" + text)
    for collective in COLLECTIVES:
        ours, theirs = (steps[f"{tool} {collective}"]["result"] for tool in ("torch", "mpi"))
        assert (ours["verdict"], ours["versions"]["backend"]) == ("valid", "gloo")
        assert [each["host"] for each in ours["devices"]] == ["n1", "n2"]
        for a, b in zip(ours["rows"], theirs["rows"], strict=True):
            assert a["size_bytes"] == b["size_bytes"]
            assert a["busbw"] * a["time_us"] == pytest.approx(b["busbw"] * b["time_us"], rel=2e-3)


CASES = {  # tool and keys, how the stand-in acts, the verdict, and words in its reasons or notes
    "nccl": ("nccl-tests", "", "valid", ""),
    "rccl": ("rccl-tests", "tcp", "valid", "fell back to TCP"),
    "hccl": ("hccl_test", "", "valid", ""),
    "osu": ("osu, collective: all_gather", "", "valid", ""),
    "unchecked": ("nccl-tests, check: false", "", "unchecked", "not checked"),
    "unknown flag": ("nccl-tests, args: [--oops]", "", "invalid", "a flag that it does not know"),
    "lone ranks": ("nccl-tests", "alone", "invalid", "1 rank took part, not 2"),
    "lone hccl": ("hccl_test", "alone", "invalid", "did not form one job"),
    "short osu": ("osu, collective: all_gather", "stop", "invalid", "no row at 4M"),
    "failed exit": ("nccl-tests", "exit", "invalid", "rank 1 on n2 exited with status 7"),
}


def test_vendor_tools(cluster, tools, tmp_path):
    text = "".join(
        step(name, f"{SWEEP}, tool: {case[0]}", f"env: {{ACT: '{case[1]}'}}") for name, case in CASES.items()
    )
    steps = apply(cluster, tmp_path, tools + text, expect=1)
    for name, (tool, _, verdict, words) in CASES.items():
        result = steps[name]["result"]
        assert (result["tool"], result["verdict"]) == (tool.partition(",")[0], verdict), name
        assert steps[name]["status"] == ("failed" if verdict == "invalid" else "ok")
        assert words in " ".join(result["reasons"] + result["notes"]), name
    assert [steps[name]["result"]["device"] for name in ("nccl", "rccl", "hccl", "osu")] == [
        "cuda",
        "rocm",
        "npu",
        "cpu",
    ]
    assert steps["osu"]["result"]["rows"][0]["busbw"] == pytest.approx((1 << 20) / 15.24e3 / 2)


def test_baseline_and_repeat(cluster, tools, tmp_path):
    expect = "expect: {busbw: {min: '{{ matrix.share }}% of the baseline'}}"
    bench = f"tool: nccl-tests, {SWEEP}, repeat: 2, {expect}"
    text = f"name: {tmp_path.name}\n" + tools + step("b", bench, "matrix: {share: [95, 105]}")
    first = apply(cluster, tmp_path, text, expect=1)
    assert "has no baseline" in first["b 95"]["error"]
    assert len(first["b 95"]["result"]["rows"][0]["busbw_samples"]) == 2
    cluster.clusterctl("runs", "baseline", "last")
    assert [each["status"] for each in apply(cluster, tmp_path, text, expect=1).values()] == ["ok", "failed"]


def test_ctrl_c_keeps_the_rows_so_far_as_invalid(cluster, tools, tmp_path):
    name = tmp_path.name
    playbook = write(
        tmp_path, f"name: {name}\n" + tools + step("b", f"tool: nccl-tests, {SWEEP}", "env: {ACT: hang}")
    )
    process = cluster.popen("n1", [*CLUSTERCTL, "apply", playbook], stdout=subprocess.DEVNULL)

    def stored():
        shown = cluster.clusterctl("runs", "show", "last", "--json", expect=None).stdout
        run = json.loads(shown or "{}")
        return run.get("name") == name and run["steps"] and run["steps"][0]["result"]

    assert wait_until(stored, 120, "a partial result")["verdict"] == "invalid"
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130
    result = stored()
    assert (result["verdict"], len(result["rows"])) == ("invalid", 2)
    assert "interrupted" in result["reasons"]


def test_a_timeout_keeps_the_rows_so_far_as_invalid(tmp_path):
    (tmp_path / "table").write_text("\n".join(samples.nccl(hosts="a")[:-3]) + "\n")
    tool = write(
        tmp_path, f"#!/bin/sh\ncat {tmp_path}/table\necho $$ >{tmp_path}/pid\nexec sleep 600\n", "hangs"
    )
    tool.chmod(0o755)
    bench = f"tool: nccl-tests, path: {tool}, {SWEEP}, repeat: 3, expect: {{busbw: {{at: 1M, min: 1GB/s}}}}"
    ranks = f"ranks: {{per_host: 1, mpirun: {Path(sys.executable).with_name('mpiexec')}}}"
    text = "version: 1\nsteps:\n" + step("b", bench, f"timeout: 5s, {ranks}")
    [done] = clusterctl_json("apply", write(tmp_path, text), expect=1)["steps"]
    result = done["result"]
    assert (done["status"], result["verdict"], len(result["rows"])) == ("failed", "invalid", 2)
    assert "timed out after 5" in done["error"]
    assert result["reasons"][0].startswith("run 1 of 3: ")
    assert [check["passed"] for check in done["checks"]] == [False]
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_real_osu(cluster, tmp_path):
    prefix = Path(os.environ.get("OSU_PREFIX", ROOT / ".cache/mvapich"))
    need(prefix.exists(), "needs OSU_PREFIX: a conda-forge environment with mvapich, which holds OSU")
    path = prefix / "libexec/osu-micro-benchmarks/mpi/collective"
    bench = (
        f"path: {path}, collective: '{{{{ matrix.c }}}}', sizes: {{from: 1K, to: 4K}}, iters: 2, warmup: 1"
    )
    modifiers = f"hosts: n1, ranks: {{mpirun: {prefix}/bin/mpiexec}}, matrix: {{c: {list(COLLECTIVES[:-1])}}}"
    for done in apply(cluster, tmp_path, ON_TWO + "steps:\n" + step("osu", bench, modifiers)).values():
        assert (done["result"]["tool"], done["result"]["verdict"]) == ("osu", "valid")
        assert [row["size_bytes"] for row in done["result"]["rows"]] == [1024, 2048, 4096]
