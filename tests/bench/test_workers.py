"""The built-in workers on three real ranks: right when the library is, and never when it is not."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clusterctl.bench.formulas import COLLECTIVES, SPLIT
from tests.bed import Bed
from tests.bench.samples import parse
from tests.support import ROOT, torch_python

pytestmark = pytest.mark.slow

NODE, FAULTS = ROOT / "clusterctl/node", Path(__file__).parent / "faults"
FACTORS = dict.fromkeys(COLLECTIVES, 1) | dict.fromkeys(SPLIT, 2 / 3) | {"all_reduce": 4 / 3}
EACH = """
import runpy, sys
main, flags = runpy.run_path(sys.argv[1])["main"], sys.argv[2:]
for collective in {}:
    sys.argv[1:] = [collective, *flags]
    main()
"""


def mpi(folder, *flags, ranks=3, collectives=COLLECTIVES, **env):
    """The collectives one after another in one job, which saves starting it again for each."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    worker = [
        sys.executable,
        "-c",
        EACH.format(collectives),
        NODE / "mpi_bench.py",
        "-n",
        "1",
        "-w",
        "1",
        *flags,
    ]
    done = subprocess.run(
        [mpiexec, "-n", str(ranks), *worker],
        env={**os.environ, "UCX_TLS": "self,sm", **env},
        stdout=subprocess.PIPE,
        check=True,
        timeout=240,
    )
    results = parse(folder, done.stdout, ranks=ranks)
    assert tuple(result.collective for result in results) == collectives
    return results


def assert_formulas(result):
    [row] = result.rows
    assert row.size_bytes == (65520 if result.collective in SPLIT else 65536)
    assert row.algbw == pytest.approx(row.size_bytes / row.time_us / 1e3, rel=1e-3)
    assert row.busbw == pytest.approx(row.algbw * FACTORS[result.collective], rel=1e-3)


def test_mpi_sizes_and_formulas(tmp_path):
    for result in mpi(tmp_path, "-b", "65536", "-e", "65536"):
        assert (result.verdict, result.tool, result.device) == ("valid", "mpi", "cpu")
        assert_formulas(result)


@pytest.mark.parametrize(("dtype", "ranks"), [("int8", 3), ("uint8", 2), ("float64", 2), ("int64", 1)])
def test_mpi_types_and_odd_sizes(tmp_path, dtype, ranks):
    results = mpi(tmp_path, "-b", "3", "-e", "2000000", "-f", "85", "-d", dtype, ranks=ranks)
    assert {result.verdict for result in results} == {"valid"}


def test_mpi_sums_stay_exact_with_more_ranks_than_the_type_has_room_for(tmp_path):
    [result] = mpi(tmp_path, "-b", "4096", "-e", "4096", "-d", "int8", ranks=19, collectives=("all_reduce",))
    assert result.verdict == "valid"


AFTERWARDS = """
import ctypes, os, runpy, sys
worker, cpu = sys.argv[1], sys.argv[2 + int(os.environ["PMI_RANK"])]
os.sched_setaffinity(0, [int(cpu)])
names, sys.argv[1:] = runpy.run_path(worker), ["all_reduce", "-e", "8"]
names["main"]()
MPI, handle, number = names["MPI"], ctypes.c_void_p(), ctypes.c_int()
library, at = ctypes.CDLL(MPI.__file__), ctypes.byref
library.MPI_T_init_thread(MPI.THREAD_SINGLE, at(number))
library.MPI_T_cvar_get_index(b"MPIR_CVAR_POSIX_NUM_COLLS_THRESHOLD", at(number))
library.MPI_T_cvar_handle_alloc(number, None, at(handle), at(number))
library.MPI_T_cvar_read(handle, at(number))
os.write(2, f"{MPI.Query_thread() == MPI.THREAD_SINGLE} {number.value > 1000}\\n".encode())
"""


@pytest.mark.parametrize("shared", [False, True])
def test_mpi_uses_the_collectives_of_a_c_program_unless_they_would_spin_on_a_shared_cpu(shared):
    first, *others = map(str, sorted(os.sched_getaffinity(0)))
    if not shared and not others:
        pytest.skip("needs two CPUs")
    worker = [sys.executable, "-c", AFTERWARDS, NODE / "mpi_bench.py", first, first if shared else others[0]]
    done = subprocess.run(
        [Path(sys.executable).with_name("mpiexec"), "-n", "2", *worker],
        env={**os.environ, "UCX_TLS": "self,sm"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.stderr.splitlines() == [f"True {shared}"] * 2
    assert ("Ranks share CPUs" in done.stdout) == shared


@pytest.mark.parametrize("fault", ["nothing moves", "stale", "another rank's", "offset", "one bit"])
def test_mpi_check_fails_for_every_collective(tmp_path, fault):
    for result in mpi(tmp_path, "-b", "393216", "-e", "393216", PYTHONPATH=str(FAULTS), FAULT=fault):
        assert result.verdict == "invalid", result.collective
        assert result.rows[0].wrong == 1 if fault == "one bit" else result.rows[0].wrong > 30_000


def test_torch_is_right_with_a_sound_library_and_fails_with_a_spoilt_one(tmp_path):
    dtypes = itertools.cycle(("float32", "bfloat16", "float16", "uint8"))
    jobs = list(itertools.product(("none", "nothing moves", "stale", "offset"), COLLECTIVES))
    argv = [torch_python(), FAULTS / "torch_faults.py", NODE / "torch_bench.py"]
    argv += [f"{fault},{collective},{next(dtypes)}" for fault, collective in jobs]
    with Bed(1) as bed:  # torch looks its peers up in DNS
        env = {"WORLD_SIZE": 3, "MASTER_ADDR": bed.ips["n1"], "MASTER_PORT": 20000}
        ranks = [bed.popen("n1", argv, env=env | {"RANK": rank}, stdout=subprocess.PIPE) for rank in range(3)]
        results = parse(tmp_path, b"".join(rank.communicate(timeout=240)[0] for rank in ranks))
    for (fault, collective), result in zip(jobs, results, strict=True):
        assert (result.collective, result.verdict) == (collective, "valid" if fault == "none" else "invalid")
        assert bool(result.rows[0].wrong) == (fault != "none")
        assert_formulas(result)
