"""What every tool is asked, and what it must say about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from clusterctl.bench.formulas import Sweep
from clusterctl.model.launch import Launch, Launcher, Rank

DEVICES = {"nvidia": "cuda", "amd": "rocm", "hygon": "rocm", "ascend": "npu"}


@dataclass(frozen=True, slots=True)
class Request:
    """One declaration, in no tool's words. What is None is left to the tool."""

    collective: str
    sweep: Sweep
    ranks: int
    local_ranks: int
    device: str
    dtype: str | None = None
    iters: int | None = None
    warmup: int | None = None
    check: bool = True
    args: tuple[str, ...] = ()
    library: str | None = None
    hidden_gpus: bool = False  # each rank is shown its own device alone
    timeout_s: float | None = None
    hosts: int = 1


@dataclass(frozen=True, slots=True)
class Probe:
    """Arguments for an interpreter, which then prints `answer` if it has what a worker needs."""

    args: tuple[str, ...]
    answer: str
    needed: str  # in words


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    launcher: Launcher
    programs: Mapping[str, str]  # by collective; empty where a worker does it all
    dtypes: Mapping[str, str]  # our names to the tool's
    flags: Callable[[Request], list[str]]  # raises ValueError for what the tool cannot do
    sweep_flags: tuple[str, ...]  # those that `args` may not hold, since the verdict goes by `sizes`
    device: str | None = None  # None: it depends on the host or on the arguments
    worker: str | None = None  # a program in clusterctl/node
    probe: Callable[[str, str, str | None], Probe] | None = None  # from the worker's path, device and library
    folders: tuple[str, ...] = ()  # where it is usually installed, besides PATH
    sweep: Callable[[Request], Sweep] = lambda request: request.sweep  # the sizes that it will report
    default_bytes: Callable[[str], int] | None = None  # from `path`: one size to measure, not a sweep
    ranks_per_process: Callable[[Sequence[str]], int] = lambda args: 1
    environment: Callable[[Rank, Launch], Mapping[str, str]] = lambda rank, launch: {}  # the playbook's wins

    @property
    def builtin(self) -> bool:
        return not any(self.programs.values())


def option(args: Sequence[str], short: str | None, long: str) -> str | None:
    """The last value that `args` give a flag, in any of getopt's spellings."""
    value = None
    for at, word in enumerate(args):
        if word in (short, long):
            value = args[at + 1] if at + 1 < len(args) else ""
        elif word.startswith(f"{long}="):
            value = word.partition("=")[2]
        elif short and word.startswith(short):
            value = word[len(short) :]
    return value


def common_flags(request: Request, dtypes: Mapping[str, str], size: Callable[[int], str] = str) -> list[str]:
    """The flags that nccl-tests set, and that hccl_test and the built-in tools follow."""
    sweep = request.sweep
    flags = ["-b", size(sweep.first_bytes), "-e", size(sweep.last_bytes)]
    flags += ["-i", str(sweep.step_bytes)] if sweep.step_bytes else ["-f", str(sweep.factor)]
    for flag, value in (
        ("-n", request.iters),
        ("-w", request.warmup),
        ("-d", dtypes.get(request.dtype or "")),
    ):
        if value is not None:
            flags += [flag, str(value)]
    return flags
