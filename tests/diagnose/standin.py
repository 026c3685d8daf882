"""A stand-in for all_reduce_perf on hosts with two GPUs and two NICs. Its figures are made up.

It is a real MPI program, and each rank sees only its own environment, so the speed shows whether the GPU,
the NIC and the settings that were asked for reached every rank.

FAULT is HOST:PART:EFFECT. PART is a device number, a NIC's name or `all`; EFFECT is a speed, hang or crash.
UPLINK is HOSTS:NIC:SPEED, for runs over that NIC between one of these hosts and another host.
"""

import os
import random
import socket
import sys
import time

from mpi4py import MPI

from clusterctl.model.units import parse_size
from tests.diagnose.sweeps import SLOTS, log

# By algorithm and protocol: the speed over the defaults' at small sizes, and at large ones.
SETTINGS = {
    (None, None): (1, 1),
    ("Tree", "LL"): (1.5, 0.5),
    ("Ring", "Simple"): (0.8, 1.25),
    ("Ring", "LL"): (3, 3),
}

world, host = MPI.COMM_WORLD, socket.gethostname()
local = world.allgather(host)[: world.rank].count(host)
device = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[local]
nics = os.environ.get("NCCL_IB_HCA", "").lstrip("=").split(",")
victim, part, effect = os.environ.get("FAULT", "::1").split(":")
effect = effect if host == victim and part in ("all", device, *nics) else "1"
behind, rail, speed = os.environ.get("UPLINK", "::1").split(":")
if len({each in behind.split(",") for each in world.allgather(host)}) == 2 and rail in nics:
    effect = speed
ranks = world.allgather((host, SLOTS[int(device)], effect))
if effect == "crash":
    world.Abort(3)
if any(each in ("hang", "crash") for _, _, each in ranks):
    time.sleep(600)

first, last = (parse_size(sys.argv[sys.argv.index(flag) + 1]) for flag in ("-b", "-e"))
sizes = [first << power for power in range((last // first).bit_length())]
chosen = os.environ.get("NCCL_ALGO"), os.environ.get("NCCL_PROTO")
small, large = SETTINGS.get(chosen, (0.5, 0.5))
busbw = 40 * min(float(each) for _, _, each in ranks) * random.uniform(0.995, 1.005)
sides = {name: [slot for other, slot, _ in ranks if other == name] for name, _, _ in ranks}
if world.rank == 0:
    curve = {size: busbw * (small if size < 1 << 22 else large) for size in sizes}
    print(log(sides, curve, sizes=sizes, end="wrong" if chosen == ("Ring", "LL") else "footer"), flush=True)
