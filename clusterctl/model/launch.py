"""A set of processes to start together, and how they ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from clusterctl.model.binding import Binding

Launcher = Literal["env", "mpi"]
Stream = Literal["stdout", "stderr"]

FREE_PORT = "<free port>"  # in a plan; the launcher puts in a port that is free on rank 0's host
UNLIMITED = -1
LEASE_S = 8.0  # how long ranks outlive a silent controller, unless the step says otherwise
MIN_LEASE_S = 5.0
OUTPUT_VARIABLE = "CLUSTERCTL_OUTPUT"
OUTPUT_LIMIT_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class PathEdit:
    """Entries to put around whatever value a variable has on the host."""

    prepend: tuple[str, ...] = ()
    append: tuple[str, ...] = ()

    def around(self, value: str | None) -> str:
        # An empty entry would mean "the current folder" to the loader.
        return ":".join(filter(None, (*self.prepend, value, *self.append)))


EnvValue = str | PathEdit | None  # None unsets


@dataclass(frozen=True, slots=True)
class Rank:
    """One process. Its environment is the host's, then what `source` exports, then `env`."""

    rank: int
    local_rank: int
    host: str
    argv: tuple[str, ...]  # the user's command; it runs as `wrap` + `argv`
    env: Mapping[str, EnvValue] = field(default_factory=dict)
    binding: Binding = field(default_factory=Binding)
    cwd: str = "."  # relative to the run's folder on the host
    limits: Mapping[str, int] = field(default_factory=dict)  # nofile, memlock (bytes), ...
    source: tuple[str, ...] = ()
    wrap: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Stop:
    """How ranks are stopped: this signal, and SIGKILL for those that still run after the grace."""

    signal: str = "TERM"  # a name, since the numbers differ between architectures
    grace_s: float = 3.0


@dataclass(frozen=True, slots=True)
class Launch:
    ranks: tuple[Rank, ...]  # in rank order, each host's together
    # None: independent commands, one a host, and one's failure does not stop the others.
    launcher: Launcher | None = None
    timeout_s: float | None = None
    mpirun: str | None = None  # default: the one that matches the program's libmpi
    mpirun_args: tuple[str, ...] = ()
    stop: Stop = Stop()
    lease_s: float = LEASE_S
    # FREE_PORT stays reserved while the ranks run. A user's program may then be unable to listen on it.
    keep_port: bool = False

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rank.host for rank in self.ranks))


@dataclass(frozen=True, slots=True)
class RankExit:
    """What became of a rank. The binding is as the kernel reported it just before exec."""

    rank: int
    host: str
    code: int | None = None  # negative: that signal ended it. None: it never started, or its host was lost
    error: str | None = None  # a refused binding or limit, a missing program, a lost host
    stopped: bool = False  # ended by us, because of something else
    cpus: tuple[int, ...] = ()
    memory: str = ""  # such as "preferred:0", "bind:3" or "default"
    limits: Mapping[str, int] = field(default_factory=dict)
    stderr_tail: str = ""
    written: bytes = b""  # to the file $CLUSTERCTL_OUTPUT; at most one byte past OUTPUT_LIMIT_BYTES

    @property
    def ok(self) -> bool:
        return self.code == 0 and self.error is None and not self.stopped


@dataclass(frozen=True, slots=True)
class Outcome:
    exits: tuple[RankExit, ...]  # one for each rank of the launch, in its order
    cause: RankExit | None = None  # the earliest rank to fail
    stopped: Literal["timeout", "interrupted", "stall"] | None = None
    error: str | None = None  # a failure that is no rank's, such as mpirun's own
    port: int | None = None  # what FREE_PORT became
    warnings: tuple[str, ...] = ()
    ended_at: Mapping[str, float] = field(default_factory=dict)  # by host, on the controller's clock

    @property
    def ok(self) -> bool:
        return self.stopped is None and self.error is None and all(each.ok for each in self.exits)


@dataclass(frozen=True, slots=True)
class Output:
    """Whole lines from one process; a very long line, or a last one without a newline, comes in pieces."""

    host: str
    rank: int | None  # None: the launcher itself
    stream: Stream
    data: bytes
    at: float | None = field(default=None, compare=False)  # Unix time, on the controller's clock
