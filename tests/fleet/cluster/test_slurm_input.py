"""What Slurm's variables and commands say, without Slurm."""

import os

import pytest

from clusterctl.fleet.cluster import slurm
from clusterctl.model.errors import UnreachableError
from clusterctl.model.launch import Launch, Rank

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "3", "SLURMD_NODENAME": "a"}


@pytest.fixture
def in_job(monkeypatch, tmp_path):
    """Sets Slurm's variables, and puts on PATH only the programs given, each printing its text."""

    def enter(env, **programs):
        for name, text in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(os, "environ", {**env, "PATH": str(tmp_path)})
        monkeypatch.setattr(slurm, "_jobs_used", {})

    return enter


@pytest.mark.parametrize(
    ("env", "nodes"),
    [
        ({}, 0),
        (JOB, 3),
        (JOB | {"SLURM_STEP_ID": "0"}, 0),
        (JOB | {"SLURM_STEP_ID": "4294967290"}, 3),
        (JOB | {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}, 0),
        (JOB | {"CLUSTERCTL_SLURM": "0"}, 0),
    ],
)
def test_when_the_allocation_is_used(in_job, env, nodes):
    in_job(env, srun="")
    assert slurm.allocation() == nodes


def test_without_srun_one_host_never_passes_for_the_whole_job(in_job):
    in_job(JOB | {"SLURM_JOB_NUM_NODES": "1"})
    assert slurm.allocation() == 0
    in_job(JOB)
    with pytest.raises(UnreachableError, match="srun is not on PATH"):
        slurm.allocation()


def test_tasks_and_gpus_of_an_uneven_job():
    env = {"SLURM_JOB_NODELIST": "gpu[08-10],cpu1", "SLURM_TASKS_PER_NODE": "8(x2),4,1"}
    assert slurm.tasks_per_node(env) == {}
    assert slurm.tasks_per_node(env | {"SLURM_NTASKS": "21"}) == {
        "gpu08": 8,
        "gpu09": 8,
        "gpu10": 4,
        "cpu1": 1,
    }
    nodes = " Nodes=a[1-2],b CPU_IDs=0-3 Mem=0 GRES=gpu:1g.10gb:2(IDX:0,3)"
    nodes += "  Nodes=c CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:a100:2(IDX:0-1),gpu:h100:1(IDX:2)"
    details = f"JobId=70 {nodes} TresPerNode=gres:gpu:2\nJobId=7 {nodes} TresPerJob=gres/gpu:9\n"
    assert (slurm.gpu_counts("70", details), slurm.gpu_counts("7", details)) == (set(), {2, 3})


@pytest.mark.parametrize(
    ("said", "why"),
    [
        ("7 RUNNING None", None),
        ("8 COMPLETING None\n7 RUNNING None", None),
        ("7 CANCELLED None", None),  # long ago: this process started nothing in it
        ("", None),
        ("7 COMPLETING TimeLimit", "Slurm ended job 7: it reached its time limit"),
        ("7 COMPLETING None", "Slurm ended job 7: it was cancelled"),
    ],
)
def test_why_a_job_ended(in_job, said, why):
    in_job(JOB, squeue=said)
    assert slurm.ending() == why


def test_ranks_get_their_own_variables_and_the_playbook_wins(in_job):
    in_job(JOB)
    places = [("b", 0), ("b", 1), ("a", 0), ("a", 1), ("c", 0)]
    ranks = (Rank(n, local, host, (), {"SLURM_NPROCS": None}) for n, (host, local) in enumerate(places))
    env = slurm.with_rank_variables(Launch(tuple(ranks))).ranks[3].env
    names = "PROCID", "LOCALID", "NODEID", "NTASKS", "TASKS_PER_NODE", "STEP_NODELIST", "NPROCS"
    assert [env[f"SLURM_{name}"] for name in names] == ["3", "1", "1", "5", "2(x2),1", "b,a,c", None]
    assert "SLURM_NTASKS_PER_NODE" not in env
