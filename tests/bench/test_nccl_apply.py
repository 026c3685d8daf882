"""The built-in nccl tool through `apply`, on hosts of the test bed that seem to have one NVIDIA GPU each.

The card is a made-up sysfs entry, and the libraries are stand-ins that work in host memory.
"""

import os
import shutil

import pytest

from clusterctl.bench.formulas import COLLECTIVES
from tests.bed import Bed
from tests.bench.vendor.build import libraries
from tests.plan.planning import write
from tests.support import ROOT

pytestmark = pytest.mark.slow

SWEEP = "sizes: {from: 1K, to: 16K, factor: 16}, iters: 2"


@pytest.fixture(scope="module")
def gpu_bed(tmp_path_factory):
    devices = tmp_path_factory.mktemp("pci")
    (devices / "0000:1b:00.0").mkdir()
    for name, text in {"vendor": "0x10de", "class": "0x030200", "numa_node": "0"}.items():
        (devices / "0000:1b:00.0" / name).write_text(text)
    programs = tmp_path_factory.mktemp("bin")
    write(programs, "#!/bin/sh\n", "nvidia-smi").chmod(0o755)  # it lists no process on the GPU
    with Bed(3) as bed, pytest.MonkeyPatch.context() as patch:
        for host in bed.hosts:
            bed.run(host, ["mount", "--bind", devices, "/sys/bus/pci/devices"])
            shutil.copytree(libraries("cuda"), bed.path(host, bed.private) / "lib")
        patch.setenv("PATH", str(programs), prepend=os.pathsep)
        patch.setenv("LD_LIBRARY_PATH", str(bed.private / "lib"), prepend=os.pathsep)
        bed.up()
        patch.undo()
        yield bed


def workers(bed):
    return [each for host in bed.hosts for each in bed.processes(host) if "nccl_bench" in each.command]


def test_the_main_job_picks_it_and_records_the_library(gpu_bed):
    [step] = gpu_bed.clusterctl_json("apply", ROOT / "playbooks/allreduce.yaml")["steps"]
    result = step["result"]
    assert (result["tool"], result["device"], result["ranks"], result["verdict"]) == (
        "nccl",
        "cuda",
        3,
        "valid",
    )
    assert result["versions"]["library"] == f"{gpu_bed.private}/lib/libnccl.so.2"
    assert (result["versions"]["nccl"], result["versions"]["driver"]) == ("2.32.7", "cuda-13.5")
    assert {each["model"] for each in result["devices"]} == {"Stand-in in host memory"}
    assert not any(gpu_bed.strays().values())


@pytest.mark.parametrize("hosts", ["n[1-2]", "n[1-3]"])
def test_every_collective(gpu_bed, hosts):
    flags = ("--hosts", hosts, "--set", "max_size=4K")
    steps = gpu_bed.clusterctl_json("apply", ROOT / "playbooks/collectives.yaml", *flags)["steps"]
    assert [
        (each["result"]["collective"], each["result"]["tool"], each["result"]["verdict"]) for each in steps
    ] == [(collective, "nccl", "valid") for collective in COLLECTIVES]


FAULTS = {
    "error": "rank 1 on n2: ncclAllReduce failed with error 2: system error: the stand-in refused the call",
    "network": "rank 1 on n2: all_reduce failed with error 6: network error",
    "memory": "rank 1 on n2: cuMemAlloc_v2 failed with error 2: out of memory",
    "driver": "rank 1 on n2: the driver is too old",
    "corrupt": "wrong data at 16K",
    "hang": "rank 1 on n2 is stuck starting all_reduce of 16384 bytes",
    "frozen": "rank 1 on n2 does not answer",
    "slow": "busbw at 16K",
}


def test_each_fault_fails_with_its_cause_and_leaves_no_process(gpu_bed, tmp_path):
    def step(name, modifiers, more=""):
        bench = f"{SWEEP}, args: [-T, 6], {more}"
        return f"  - {{name: {name}, keep_going: true, {modifiers}, bench: {{{bench}}}}}\n"

    expect = "expect: {busbw: {min: 0.005GB/s}}"
    text = "".join(step(name, f"env: {{STANDIN_FAULT: {name}, STANDIN_RANK: 1}}", expect) for name in FAULTS)
    text += step("small", "env: {STANDIN_FREE_BYTES: '{{ 2000 if rank.rank == 2 else 999999 }}'}")
    never = "wrap: [sh, -c, '[ $RANK = 2 ] && exec sleep 600; exec \"$@\"', sh]"
    text += step("absent", never, "tool: nccl")
    steps = gpu_bed.clusterctl_json("apply", write(tmp_path, "version: 1\nsteps:\n" + text), expect=1)[
        "steps"
    ]
    words = [*FAULTS.values(), "rank 2 on n3: too little memory", "rank 2 on n3 did not arrive"]
    for done, wanted in zip(steps, words, strict=True):
        assert wanted in done["error"]
        assert done["result"]["verdict"] == ("valid" if done["name"] == "slow" else "invalid")
        blamed = [each["host"] for each in done["outcomes"] if each["status"] == "failed"]
        assert blamed == {"corrupt": [], "slow": [], "small": ["n3"], "absent": ["n3"]}.get(
            done["name"], ["n2"]
        )
    assert workers(gpu_bed) == []


def test_a_missing_library_is_named_with_its_host(gpu_bed, tmp_path):
    library = gpu_bed.path("n2", gpu_bed.private) / "lib/libnccl.so.2"
    named = write(tmp_path, "version: 1\nsteps: [{name: b, bench: {tool: nccl}}]")
    shutil.move(library, tmp_path / "kept")
    try:
        refused = gpu_bed.clusterctl_json("plan", named, expect=2)["error"]["message"]
        [step] = gpu_bed.clusterctl_json("plan", ROOT / "playbooks/allreduce.yaml")["steps"]
    finally:
        shutil.move(tmp_path / "kept", library)
    assert "no usable libnccl.so.2 on n2 (libnccl.so.2 was not found by the loader" in refused
    assert any("HOST MEMORY" in each and "libnccl.so.2 on n2" in each for each in step["warnings"])
