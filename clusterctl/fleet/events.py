"""What a controller asks of an agent for one launch, and what it hears back."""

from dataclasses import dataclass

from clusterctl.model.errors import UnreachableError
from clusterctl.model.launch import Launcher, Output, Rank, RankExit, Stop


class NoLease(UnreachableError):
    """The agent will do no more for this controller, unless it attaches anew."""


class LeaseExpired(NoLease):
    """The controller was silent for too long."""


@dataclass(frozen=True, slots=True)
class Order:
    """One host's part of a launch."""

    job: str
    ranks: tuple[Rank, ...]
    launcher: Launcher | None
    mpirun: str | None
    alone: bool  # no other host takes part
    stop: Stop
    lease_s: float
    keep_port: bool


@dataclass(frozen=True, slots=True)
class Mpi:
    """An MPI installation, as one host sees it."""

    family: str  # "Open MPI" or "MPICH", which stands for its derivatives too
    major: int
    mpirun: str


@dataclass(frozen=True, slots=True)
class MpiPlan:
    """What the first host needs in order to start mpirun."""

    slots: tuple[tuple[str, int], ...]  # each host's address and number of ranks
    args: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Ready:
    """The host can take its MPI ranks."""

    mpi: Mpi


@dataclass(frozen=True, slots=True)
class Tunnel:
    """mpirun wants this shell text run on the host with this address."""

    address: str
    command: str
    number: int


@dataclass(frozen=True, slots=True)
class TunnelClosed:
    """The command of a tunnel has ended well."""

    number: int


@dataclass(frozen=True, slots=True)
class Failed:
    """A rank has failed. Sent at once, ahead of the details, so that the others can be stopped."""


@dataclass(frozen=True, slots=True)
class RanksDone:
    """Every MPI rank of this host has ended, or with `killed`, mpirun or someone else has ended one."""

    killed: bool = False


@dataclass(frozen=True, slots=True)
class LauncherEnded:
    """mpirun has exited, or one of its daemons has failed."""

    error: str | None


@dataclass(frozen=True, slots=True)
class Ended:
    """No process of the job is left on this host. Always the last event."""

    exits: tuple[tuple[RankExit, float], ...]  # each with the time, on the host's monotonic clock
    warnings: tuple[str, ...] = ()
    error: str | None = None


Event = Output | Ready | Tunnel | TunnelClosed | Failed | RanksDone | LauncherEnded | Ended
