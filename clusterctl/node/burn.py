"""Load one device with matrix products, and check each of them. It needs torch, and Python 3.7 or later.

It prints its totals as a line of JSON every few seconds. The first product is checked against float64 on
the CPU, and every later one must equal it bit for bit.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from clusterctl.node import sweep, torch_bench
else:
    sys.path.insert(0, os.path.dirname(__file__))
    import sweep
    import torch_bench

BATCH = 8  # products timed together
REPORT_S = 2
SAMPLED_ROWS = 32
MOST_BUFFERS = 1024


def is_right(a: Any, b: Any, product: Any) -> bool:
    """A device that is always wrong in the same way agrees with itself, so some rows are worked out again."""
    rows = slice(None, None, max(1, len(a) // SAMPLED_ROWS) | 1)
    exact = a[rows].cpu().double() @ b.cpu().double()
    # Rounding grows with the number of terms, and a device may use TF32 for float32.
    tolerance = max(4 * torch.finfo(a.dtype).eps, 2e-3) * exact.abs().max()
    return bool((product[rows].cpu().double() - exact).abs().max() <= tolerance)


def burn(asked: argparse.Namespace) -> None:
    device, busid, model, free_bytes = torch.device("cpu"), None, "CPU", 0
    api = None
    if asked.device == "cpu":
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    else:
        device, busid, model = torch_bench.take_device(asked.device)
        api = getattr(torch, asked.device)
        free_bytes = api.mem_get_info()[0]
    torch.manual_seed(0)
    a, b = (torch.randn(asked.size, asked.size, device=device).to(getattr(torch, asked.dtype)) for _ in "ab")
    # The results go round half of the free memory, so that a bad part of it shows too.
    count = min(max(BATCH, free_bytes // 2 // (a.numel() * a.element_size())), MOST_BUFFERS)
    buffers = itertools.cycle([torch.empty_like(a) for _ in range(count)])
    first = torch.mm(a, b, out=torch.empty_like(a))
    products, wrong, busy_s, reported = 0, int(not is_right(a, b, first)), 0.0, 0.0
    end = time.monotonic() + asked.seconds
    while True:
        results = [next(buffers).zero_() for _ in range(BATCH)]
        wait(api)
        began = time.perf_counter()
        for result in results:
            torch.mm(a, b, out=result)
        wait(api)
        busy_s += time.perf_counter() - began
        products += BATCH
        wrong += sum(not torch.equal(result, first) for result in results)
        now = time.monotonic()
        if now >= min(end, reported + REPORT_S):
            reported, tflops = now, 2 * asked.size**3 * products / busy_s / 1e12
            totals = {"busid": busid, "model": model, "tflops": tflops, "products": products, "wrong": wrong}
            print(json.dumps({"burn": totals}), flush=True)
        if now >= end:
            return


def wait(api: Any) -> None:
    if api:
        api.synchronize()


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--device", choices=("cuda", "npu", "cpu"), required=True)
    flags.add_argument("--seconds", type=float, required=True)
    flags.add_argument("--size", type=int, required=True, help="of the square matrices")
    flags.add_argument("--dtype", choices=("float16", "bfloat16", "float32", "float64"), required=True)
    try:
        burn(flags.parse_args())
    except sweep.BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
