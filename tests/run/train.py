"""Data-parallel training on gloo that saves a checkpoint after each step, and resumes from it.

With PAUSE_AT, the first attempt waits at that step, so that a test can take a host away.
"""

import datetime
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 12

folder = Path(sys.argv[1])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
checkpoint, first = folder / "checkpoint.pt", 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]

for step in range(first, STEPS):
    if str(step) == os.environ.get("PAUSE_AT") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        (folder / f"paused-{dist.get_rank()}").touch()
        time.sleep(600)
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1},
            folder / "new",
        )
        (folder / "new").replace(checkpoint)

weights = ",".join(value.hex() for value in model.module.weight.flatten().tolist())
Path(os.environ["CLUSTERCTL_OUTPUT"]).write_text(f"weights={weights}\nfirst_step={first}\n")
dist.destroy_process_group()
