"""What a check may use on the host while it collects: files, programs, and the last reading."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.topology.sysfs import read

_VENDOR_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/opt/rocm/bin", "/usr/local/Ascend/driver/tools")


class Unreadable(Exception):
    """Why a check could not read what it needs."""


class NoAnswer(Unreadable):
    """A program was ended at the deadline."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True, slots=True)
class Counters:
    """A device's counters now, and at the last reading since the host booted."""

    now: Mapping[str, int] = field(default_factory=dict)
    before: Mapping[str, int] = field(default_factory=dict)
    elapsed_s: float = 0.0

    def growth(self, name: str) -> int:
        """0 without an earlier reading. A counter that fell has been cleared, so all of it is new."""
        if name not in self.now or name not in self.before:
            return 0
        return self.now[name] - (self.before[name] if self.now[name] >= self.before[name] else 0)

    def rate(self, name: str, period_s: float) -> float:
        """Growth in each period. Less than one period counts as one, or a single error would be a storm."""
        return self.growth(name) * period_s / max(self.elapsed_s, period_s)


class LocalHost:
    """`env` is what ranks start from, `root` holds sys, proc and dev, and `history` is the counters' file."""

    def __init__(
        self, env: Mapping[str, str], deadline_s: float, root: Path = Path("/"), history: Path | None = None
    ) -> None:
        self.env, self.root, self.deadline_s = env, root, deadline_s
        self._ends_at = time.monotonic() + deadline_s
        self._history = history
        self._boot = read(root / "proc/sys/kernel/random/boot_id")
        self._readings: dict[str, tuple[float, dict[str, int]]] = {}
        with contextlib.suppress(ValueError, KeyError, TypeError):  # none yet, or a damaged one
            saved = json.loads(read(history) if history else "")[self._boot]
            self._readings = {key: (float(at), dict(values)) for key, (at, values) in dict(saved).items()}

    @property
    def left_s(self) -> float:
        return max(self._ends_at - time.monotonic(), 0.0)

    def find(self, program: str) -> str | None:
        return shutil.which(program, path=":".join((self.env.get("PATH", os.defpath), *_VENDOR_FOLDERS)))

    def run(self, argv: Sequence[str], name: str = "") -> subprocess.CompletedProcess[str]:
        """Run a program until it ends, or end it at the deadline. `name` stands for it in messages."""
        name = name or " ".join(argv)
        if not (path := self.find(argv[0])):
            raise Unreadable(f"{argv[0]} is not installed")
        process = subprocess.Popen(
            [path, *argv[1:]],
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            process_group=0,
        )
        try:
            output, errors = process.communicate(timeout=self.left_s)
        except subprocess.TimeoutExpired as late:
            os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a call into a stuck driver outlives KILL
                process.wait(0.5)
            so_far = (late.output or b"").decode(errors="replace")
            raise NoAnswer(f"{name} did not answer in {self.deadline_s:g} s", so_far) from None
        return subprocess.CompletedProcess(argv, process.returncode, output, errors)

    def counters(self, device: str, values: Mapping[str, int]) -> Counters:
        now = time.time()
        then, before = self._readings.get(device, (now, {}))
        self._readings[device] = now, {**before, **values}
        return Counters(values, before, now - then)

    def remember(self) -> None:
        """Make this reading the one that the next is compared with."""
        if self._history and self._readings:
            self._history.parent.mkdir(parents=True, exist_ok=True)
            draft = self._history.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps({self._boot: dict(self._readings)}))
            draft.replace(self._history)
