"""Run perftest (ib_write_bw and its kin) between pairs of ranks, and report the slowest pair at each size.

Rank r of the first half sends to rank r + half. Pairs run at the same time, unless they share a NIC.
CLUSTERCTL_NIC names a rank's RDMA device. Arguments after -- go to perftest.
"""

from __future__ import annotations

import argparse
import math
import os
import re
import socket
import subprocess
import sys
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clusterctl.node import rendezvous, sweep
else:
    sys.path.insert(0, os.path.dirname(__file__))
    import rendezvous
    import sweep

LISTED_PAIRS = 8
SLOWEST_BYTES_PER_S = 1e8  # for the deadline
_NOT_LISTENING = re.compile("Couldn't connect to|Unable to perform rdma_client function")
_FIGURE = re.compile(r"(?m)^\s*(\d+\.\d+)\s*$")


class PerftestWorker(sweep.Worker):
    tool = "perftest"
    checks_data = False

    def __init__(self, asked: argparse.Namespace, extra: list[str], peers: rendezvous.Rendezvous) -> None:
        super().__init__(asked, peers.rank, peers.ranks)
        self.peers, self.half = peers, peers.ranks // 2
        self.is_latency = os.path.basename(asked.program).endswith("_lat")
        nic = os.environ.get("CLUSTERCTL_NIC", "")
        device, _, port = nic.partition(":")
        self.flags = [*(["-d", device] if device else []), *(["-i", port] if port else []), "-F"]
        self.flags += ["--output=latency"] if self.is_latency else ["--output=bandwidth", "--report_gbits"]
        self.flags += [each for each in extra if each != "--host-memory"]  # ours, and not perftest's
        self.is_timed = any(each.startswith(("-D", "--duration")) for each in extra)
        self.flags += [] if self.is_timed else ["-n", str(asked.iters)]
        self.versions = {"program": os.path.basename(asked.program)}
        ends = self.collect([f"{sweep.HOST} {nic or 'default NIC'}", own_address(), self._can_use_gpu()])
        self.ends, self.turns, on_gpus = self.announce(
            ends and [*self._arrange(ends), all(e[2] for e in ends)]
        )
        if on_gpus:
            self.device = asked.device
            number = 0 if asked.hidden_gpus else os.environ.get("LOCAL_RANK", "0")
            self.flags.insert(0, f"--use_{asked.device}={number}")
        self.place = f"{self.device} [] {nic}"

    def collect(self, value: Any) -> list[Any]:
        return self.peers.collect(value)

    def announce(self, value: Any) -> Any:
        return self.peers.announce(value)

    def allocate(self, count: int) -> None:
        if self.device != self.asked.device:
            program = self.versions["program"]
            self.say(f"# Note: host memory was used: this {program} cannot use {self.asked.device} memory")
        if {"-b", "--bidirectional"} & set(self.flags):
            self.say("# Note: the figures are the sum of both directions")

    def measure(self, count: int) -> list[tuple[float, int]]:
        seconds, pair, sends = 0.0, self.rank % self.half, self.rank < self.half
        for turn in range(max(self.turns) + 1):
            with rendezvous.reserve_port() as reserved:
                ports = self.announce(self.collect(reserved.getsockname()[1]))
                longest_s = self.asked.iters * count / SLOWEST_BYTES_PER_S
                self.peers.stage(f"running {self.versions['program']}", 3600 if self.is_timed else longest_s)
                if turn == self.turns[pair]:
                    flags = [*self.flags, "-s", str(count), "-p", str(ports[pair + self.half])]
                    if sends:
                        seconds = self._send(count, [*flags, self.ends[pair + self.half][1]])
                    else:
                        self._perftest(flags)
        self._last_count = count
        return [(seconds, 0)]

    def combine(self, seconds: list[float]) -> float:
        """Every pair goes to the log, and the slowest at the last size to the result's notes."""
        size, asked = self._last_count, self.asked
        is_last = (size + asked.step if asked.step else size * asked.factor) > asked.last
        for place, pair in enumerate(sorted(range(self.half), key=lambda each: -seconds[each])):
            speed = (
                f"{seconds[pair] * 1e6:.4g} us"
                if self.is_latency
                else f"{size / seconds[pair] / 1e9:.4g} GB/s"
            )
            label = "Note" if is_last and place < LISTED_PAIRS else "Pair"
            self.say(f"# {label}: {self.ends[pair][0]} to {self.ends[pair + self.half][0]}: {speed}")
        return max(seconds)

    def _arrange(self, ends: list[Any]) -> tuple[list[Any], list[int]]:
        """Each pair takes the first turn in which both its NICs are free."""
        taken: set[tuple[str, int]] = set()
        turns = []
        for pair in range(self.half):
            nics = ends[pair][0], ends[pair + self.half][0]
            turns.append(next(t for t in range(self.half) if not any((nic, t) in taken for nic in nics)))
            taken.update((nic, turns[-1]) for nic in nics)
        return ends, turns

    def _can_use_gpu(self) -> bool:
        """ib_write_lat polls its buffer from the CPU. The others list the flag if they were built for it."""
        if self.asked.device == "cpu" or self.versions["program"] == "ib_write_lat":
            return False
        return f"--use_{self.asked.device}" in self._perftest(["--help"], check=False).stdout

    def _send(self, size: int, flags: list[str]) -> float:
        """Seconds for one message. perftest's client gives up at once if its server is not listening yet."""
        deadline = time.monotonic() + self.peers.timeout_s / 2
        while True:
            done = self._perftest(flags, check=False)
            if not (done.returncode and _NOT_LISTENING.search(done.stdout) and time.monotonic() < deadline):
                break
            time.sleep(0.1)
        figures = [float(each) for each in _FIGURE.findall(done.stdout)]
        if done.returncode or not figures or not 0 < figures[-1] < math.inf:
            raise self._failure(done)
        return figures[-1] / 1e6 if self.is_latency else size * 8 / (figures[-1] * 1e9)

    def _perftest(self, flags: list[str], check: bool = True) -> subprocess.CompletedProcess[str]:
        argv = [self.asked.program, *flags]
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        if check and done.returncode:
            raise self._failure(done)
        return done

    def _failure(self, done: subprocess.CompletedProcess[str]) -> sweep.BenchError:
        names = self.ends[self.rank][0], self.ends[(self.rank + self.half) % self.ranks][0]
        how = f"exited with status {done.returncode}" if done.returncode else "printed no figure"
        words = [" ".join(line.split()) for line in done.stdout.splitlines() if line.strip(" -*\t")]
        return sweep.BenchError(
            f"{done.args[0]} between {' and '.join(names)} {how}: {'; '.join(words[-6:])}"
        )


def own_address() -> str:
    """The one on the route to rank 0. Nothing is sent."""
    family, _, _, _, address = socket.getaddrinfo(os.environ.get("MASTER_ADDR", "127.0.0.1"), 9)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def main() -> int:
    flags = sweep.parser(__doc__)
    flags.add_argument("--program", default="ib_write_bw")
    flags.add_argument("--device", choices=("cuda", "rocm", "cpu"), default="cpu", help="the memory to use")
    flags.add_argument("--hidden-gpus", action="store_true", help="each rank is shown its own GPU alone")
    flags.add_argument("-T", dest="timeout_s", type=rendezvous.seconds, default=rendezvous.TIMEOUT_S)
    flags.set_defaults(dtype="uint8", iters=1000)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    asked = flags.parse_args(sys.argv[1:split])
    peers = rendezvous.Rendezvous(asked.timeout_s)
    try:
        if peers.ranks % 2:
            raise sweep.BenchError("perftest runs in pairs, so it needs an even number of ranks")
        worker = PerftestWorker(asked, sys.argv[split + 1 :], peers)
        status = worker.run()
        worker.announce(None)
    except (OSError, sweep.BenchError) as error:
        peers.fail(str(error))
    return status


if __name__ == "__main__":
    sys.exit(main())
