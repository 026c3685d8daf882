"""The mpi launcher on one host, and which mpirun it picks."""

import os
import re
import sys
from pathlib import Path

import pytest

from clusterctl.fleet.agent import mpirun
from clusterctl.fleet.events import Mpi, MpiPlan
from clusterctl.model import paths
from clusterctl.model.binding import Binding
from clusterctl.model.launch import PathEdit
from tests.fleet.local import run
from tests.support import need

HYDRA = str(Path(sys.executable).parent / "mpiexec")
SIZE = "from mpi4py import MPI; print(MPI.get_vendor()[0], MPI.COMM_WORLD.size)"


def mpi(fleet, argv, count=2, **settings):
    return run(fleet, *[argv] * count, launcher="mpi", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "first_on_path"), [("mpich", "/usr/bin"), ("openmpi4", Path(HYDRA).parent)]
)
def test_the_programs_library_picks_the_launcher_and_not_path(fleet, ring, family, first_on_path):
    cpu = max(os.sched_getaffinity(0))
    env = {"PATH": PathEdit((str(first_on_path),)), "TAG": "set"}
    ran = mpi(fleet, [ring(family)], env=env, binding=Binding(cpus=(cpu,)), limits={"nofile": 500})
    assert ran.outcome.ok, ran
    assert ran.text(1).startswith("rank 1 of 2 on") and ran.text(1).endswith("sum 1, tag set\n")
    assert [(each.cpus, each.limits) for each in ran.outcome.exits] == [((cpu,), {"nofile": 500})] * 2
    assert [path.name for path in paths.runtime_dir().iterdir()] == []


@pytest.mark.slow
@pytest.mark.parametrize(("library", "vendor"), [(None, "MPICH"), ("libmpi.so.40", "Open MPI")])
def test_an_interpreter_goes_by_what_its_mpi4py_loads(fleet, tmp_path, library, vendor):
    need(not library or Path("/usr/bin/mpirun.openmpi").exists(), "needs Debian's openmpi-bin")
    script = tmp_path / "job.py"
    script.write_text(f"#!{sys.executable}\n{SIZE}\n")
    script.chmod(0o755)
    assert mpi(fleet, [script], env={"MPI4PY_LIBMPI": library}).text() == f"{vendor} 2\n"


@pytest.mark.slow
def test_the_wrong_familys_launcher_is_refused(fleet, ring):
    ran = mpi(fleet, [ring("openmpi4")], mpirun=HYDRA)
    assert "belongs to MPICH" in ran.outcome.cause.error and "would run alone" in ran.outcome.cause.error
    assert ran.outputs == []


@pytest.mark.parametrize(
    ("argv", "settings", "message"),
    [
        (["hostname"], {}, "cannot tell which MPI hostname uses"),
        (["./absent"], {}, "cannot run ./absent"),
        ([sys.executable], {"env": {"MPI4PY_LIBMPI": "/no/libmpi.so"}}, "cannot load mpi4py"),
        (["true"], {"mpirun": "/no/mpirun"}, "there is no mpirun at /no/mpirun"),
        (["true"], {"mpirun": "ls"}, "names neither Open MPI nor"),
    ],
)
def test_a_launcher_that_cannot_be_found_is_a_clear_error(fleet, argv, settings, message):
    assert message in mpi(fleet, argv, **settings).outcome.cause.error


def test_a_shell_script_is_refused_with_the_line_to_write(fleet, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text("#!/bin/sh\necho $PMI_RANK\n")
    script.chmod(0o755)
    refused = mpi(fleet, [script], env={"PATH": f"/nowhere:{Path(HYDRA).parent}"})
    (offered,) = re.findall(r"mpirun: (\S+)  # for MPICH 5", refused.outcome.cause.error)
    assert refused.outputs == []
    assert mpi(fleet, [script], mpirun=offered).text(1) == "1\n"


def test_a_named_mpirun_runs_any_program_with_its_flags(fleet):
    command = 'echo "$PMI_RANK $EXTRA $BOTH ${GONE-unset} ${CLUSTERCTL_SHIM-unset} $(pwd)"'
    command += "; cat; echo e$PMI_RANK >&2"
    flags = ("-genv", "EXTRA", "flag", "-genv", "BOTH", "flag", "-genv", "GONE", "flag")
    ran = mpi(fleet, command, mpirun=HYDRA, mpirun_args=flags, env={"BOTH": "playbook", "GONE": None})
    assert ran.text(1) == f"1 flag playbook unset unset {fleet.host('a').run_dir('r1')}\n"
    assert [each.stderr_tail for each in ran.outcome.exits] == ["e0\n", "e1\n"]


def test_mpiruns_own_failure_is_no_ranks(fleet):
    outcome = mpi(fleet, ["true"], mpirun=HYDRA, mpirun_args=("-no-such-flag",)).outcome
    assert outcome.cause is None
    assert outcome.error.startswith("mpirun exited with status") and "no-such-flag" in outcome.error


def test_a_refused_binding_is_that_ranks_failure(fleet):
    outcome = mpi(fleet, ["true"], mpirun=HYDRA, binding=Binding(cpus=(1000,))).outcome
    assert "refused CPUs 1000" in outcome.cause.error


def test_a_timeout_stops_mpi_ranks(fleet):
    outcome = mpi(fleet, ["sleep", 600], mpirun=HYDRA, timeout_s=1).outcome
    assert (outcome.stopped, outcome.cause, outcome.error) == ("timeout", None, None)


@pytest.mark.parametrize(
    ("library", "family", "folder"),
    [
        ("/x/usr/lib/x86_64-linux-gnu/libmpi.so.40.30.4", "Open MPI", "/x/usr/bin"),
        ("/x/usr/lib64/openmpi/lib/libmpi.so.40", "Open MPI", "/x/usr/lib64/openmpi/bin"),
        ("/x/usr/lib/aarch64-linux-gnu/libmpich.so.12", "MPICH", "/x/usr/bin"),
        ("/x/oneapi/mpi/2021.9/lib/release/libmpi.so.12", "MPICH", "/x/oneapi/mpi/2021.9/bin"),
        ("/x/mvapich/lib/libmpi.so.0", "MPICH", "/x/mvapich/bin"),
        ("/x/lib/libmpi_cxx.so.40", None, "/x/bin"),
    ],
)
def test_where_a_librarys_launcher_lies(library, family, folder):
    assert (mpirun._family(library), mpirun._bin_folders(library)) == (family, [Path(folder)])


@pytest.mark.parametrize(
    "found", [Mpi("Open MPI", 4, "/x/mpirun"), Mpi("Open MPI", 5, "/x/mpirun"), Mpi("MPICH", 5, "/x/mpirun")]
)
def test_no_transport_is_chosen_for_a_job_across_hosts(found, tmp_path):
    argv, settings = mpirun.command(
        found, MpiPlan((("127.0.0.1", 2), ("127.0.0.2", 1)), ()), "/t", tmp_path, {}
    )
    names = {*settings, *mpirun.rank_defaults(found, alone=False, crowded=False)}
    hosts = (tmp_path / "machines").read_text().split() if found.family == "MPICH" else argv[3].split(",")
    assert hosts == ["127.0.0.1:2", "127.0.0.2:1"]
    assert not {"--mca", "-iface"} & set(argv)
    assert not {"OMPI_MCA_pml", "OMPI_MCA_btl", "UCX_TLS", "FI_PROVIDER"} & names


@pytest.mark.parametrize(
    ("family", "setting"),
    [("Open MPI", "OMPI_MCA_mpi_yield_when_idle"), ("MPICH", "MPIR_CVAR_POSIX_NUM_COLLS_THRESHOLD")],
)
@pytest.mark.parametrize("crowded", [False, True])
def test_only_crowded_ranks_are_kept_from_spinning(family, setting, crowded):
    defaults = mpirun.rank_defaults(Mpi(family, 5, "/x/mpirun"), alone=True, crowded=crowded)
    assert (setting in defaults) == crowded


@pytest.mark.parametrize(
    ("args", "env", "included"),
    [
        ((), {}, "127.0.0.0/8"),
        (("--mca", "btl_tcp_if_exclude", "lo"), {}, None),
        ((), {"OMPI_MCA_btl_tcp_if_include": "ib0"}, None),
    ],
)
def test_the_users_choice_of_interface_stands(args, env, included):
    settings = mpirun.command(
        Mpi("Open MPI", 4, "/x/mpirun"), MpiPlan((("127.0.0.1", 2),), args), "/t", Path(), env
    )[1]
    assert settings.get("OMPI_MCA_btl_tcp_if_include") == included


@pytest.mark.parametrize(
    ("site", "user", "env", "device", "mtl"),
    [
        ("# mtl = psm2\nmtl_ofi_verbose = 1\n", "", {}, "null", "^psm,psm2"),
        ("mtl = ^ofi\n", "", {}, "null", "^ofi,psm,psm2"),
        ("mtl=^ofi,psm\n", "", {}, "hfi1_0", "^ofi,psm"),
        ("mtl = psm2\n", "", {}, "null", None),
        ("mtl = ^ofi\n", "mtl = ofi\n", {}, "null", None),
        ("", "", {"OMPI_MCA_mtl": "ofi"}, "null", None),
        ("", "", {"OMPI_MCA_mca_base_param_files": "/site.conf"}, "null", None),
        (None, "", {}, "null", None),
    ],
)
def test_only_psm_without_its_adapter_is_left_out(tmp_path, monkeypatch, site, user, env, device, mtl):
    files = {"etc/openmpi-mca-params.conf": site, ".openmpi/mca-params.conf": user, f"dev/{device}": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        if text is not None:
            (tmp_path / name).write_text(text)
    monkeypatch.setattr(mpirun, "_DEVICES", tmp_path / "dev")
    found = Mpi("Open MPI", 4, str(tmp_path / "bin/mpirun"))
    assert mpirun.without_absent_adapters(found, env | {"HOME": str(tmp_path)}).get("OMPI_MCA_mtl") == mtl


@pytest.mark.slow
def test_a_real_rank_is_spared_psm_unless_mpirun_args_choose(fleet):
    need(Path("/usr/bin/mpirun.openmpi").exists() and not any(Path("/dev").glob("hfi1*")), "needs Open MPI")
    show = {"argv": ["printenv", "OMPI_MCA_mtl"], "count": 1, "mpirun": "/usr/bin/mpirun.openmpi"}
    assert mpi(fleet, **show).text().endswith("psm2\n")
    assert mpi(fleet, **show, mpirun_args=("--mca", "mtl", "^ofi")).text() == "^ofi\n"
