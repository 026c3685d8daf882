"""A training loop whose faults are switched on by files: python job.py BACKEND FOLDER.

FOLDER/KIND-RANK makes that rank sleep in its loader (asleep) or call another collective (other).
FOLDER/pause holds the seconds between steps, `quiet` silences rank 0, and `done` ends the job.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

BACKEND, FOLDER = sys.argv[1], Path(sys.argv[2])

if BACKEND == "mpi":
    from mpi4py import MPI

    RANK = MPI.COMM_WORLD.Get_rank()

    def communicate(value, other):
        data = memoryview(bytearray(8)).cast("d")
        data[0] = value
        if other:
            MPI.COMM_WORLD.Barrier()
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, data)
        return data[0]
else:
    import torch
    import torch.distributed as dist

    RANK = int(os.environ["RANK"])
    if BACKEND == "nccl":  # NCCL lets ranks share a GPU when it takes them for different hosts
        os.environ |= {"NCCL_HOSTID": f"host-{RANK}", "NCCL_SOCKET_IFNAME": "lo"}
    dist.init_process_group(BACKEND, timeout=timedelta(seconds=int(os.environ.get("PATIENCE_S", 600))))

    def communicate(value, other):
        data = torch.full((1024,), value, device="cuda" if BACKEND == "nccl" else "cpu")
        if other:
            dist.broadcast(data, 0)
        else:
            dist.all_reduce(data)
        return data[0].item()


def fault(kind):
    return (FOLDER / f"{kind}-{RANK}").exists()


def load_batch():
    while fault("asleep"):
        (FOLDER / "struck").touch()
        time.sleep(1.5)


def train():
    step, done = 0, False
    while not done:
        load_batch()
        if other := fault("other"):
            (FOLDER / "struck").touch()
        done = communicate(float((FOLDER / "done").exists()), other)
        step += 1
        if RANK == 0:
            (FOLDER / f"step-{step}").touch()
            if not (FOLDER / "quiet").exists():
                print(f"step {step}", flush=True)
        time.sleep(float((FOLDER / "pause").read_text()))


train()
