"""What a verb sees while it is planned and while it runs, and what it gives back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from clusterctl.model.binding import Binding
from clusterctl.model.explanation import Explanation
from clusterctl.model.health import HostHealth, HostInventory, HostSignoff
from clusterctl.model.hosts import Host
from clusterctl.model.launch import EnvValue, Launch, Launcher, Outcome, Output, Rank
from clusterctl.model.records import (
    BuildRecord,
    Deployment,
    Diagnosis,
    ErrorKind,
    HostOutcome,
    StepRecord,
    StepStatus,
)
from clusterctl.model.result import Check, Result

if TYPE_CHECKING:
    from clusterctl.fabric.model import Fabric
    from clusterctl.fleet.fleet import Fleet
    from clusterctl.playbook.nodes import Node
    from clusterctl.store import Store
    from clusterctl.topology import Machine

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class BoundRank:
    """A rank that has its place, and no command yet."""

    host: Host
    rank: int
    local_rank: int
    local_size: int
    world_size: int
    binding: Binding


@dataclass(frozen=True, slots=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, EnvValue] = field(default_factory=dict)  # automatic values: the playbook's beat them


class ByHost(dict[str, Any]):
    """A template namespace that differs by host. Where no host is known, it holds what all hosts share."""

    def __init__(self, each: Mapping[str, Mapping[str, Any]]) -> None:
        first = next(iter(each.values()), {})
        super().__init__(
            {
                key: value
                for key, value in first.items()
                if all(own.get(key) == value for own in each.values())
            }
        )
        self.each = each


@dataclass(frozen=True, slots=True)
class FigureBound:
    """A limit on one of each host's figures."""

    figure: str
    side: Literal["min", "max"]
    limit: float
    of_median: bool = False  # the limit is a percentage of the median host's figure
    unit: str = ""

    def __str__(self) -> str:
        limit = f"{self.limit:g}% of the median host" if self.of_median else f"{self.limit:.10g} {self.unit}"
        return f"{'at least' if self.side == 'min' else 'at most'} {limit}".rstrip()


@dataclass(frozen=True, slots=True)
class Done:
    """How an action ended. The runner fills in the rest of the step's record."""

    status: StepStatus
    error: str | None = None
    result: Result | None = None
    checks: tuple[Check, ...] = ()
    ceiling: float | None = None
    builds: tuple[BuildRecord, ...] = ()
    deployments: tuple[Deployment, ...] = ()
    error_kind: ErrorKind | None = None
    explanation: Explanation | None = None
    outcomes: tuple[HostOutcome, ...] = ()  # default: from `status` and the last launch
    diagnosis: Diagnosis | None = None
    health: tuple[HostHealth, ...] = ()
    inventory: tuple[HostInventory, ...] = ()
    signoff: tuple[HostSignoff, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    figures: Mapping[str, float] = field(default_factory=dict)  # of the whole job: each host gets them
    bounds: tuple[FigureBound, ...] = ()  # for the runner to judge, beside the step's `expect`


class Action(Protocol):
    """A verb lowered for one cell: `plan` prints it and `apply` executes it."""

    @property
    def ranks(self) -> Sequence[Rank]: ...

    def describe(self) -> Mapping[str, Any]:
        """What `plan` shows besides the ranks, as JSON values. A `Cell` in it is shown as a planned step."""

    def execute(self, runner: Runner) -> Done:
        """Do the work. A ClusterctlError raised here fails the step with its message."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Control:
    """The keys that say when a step or a group runs, and how often."""

    retries: int = 0
    retry_delay_s: float = 0
    spares: tuple[str, ...] = ()
    repeat_for_s: float | None = None
    keep_going: bool = False
    drop_failed: bool = False
    always: bool = False
    exclusive: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Block(Control):
    """Cells that run as one: those of a group, or those that `each_host` made. They share the object."""

    name: str
    parallel: int | None = None  # how many hosts at once; None for a group


@dataclass(frozen=True, slots=True)
class Cell(Control):
    """A step with one choice of its matrix values."""

    name: str
    verb: str
    matrix: Mapping[str, Any]
    groups: tuple[str, ...]
    hosts: tuple[str, ...]
    action: Action | None  # None: it is skipped
    warnings: tuple[str, ...] = ()
    within: tuple[Block, ...] = ()  # the blocks of its own list of steps, outermost first
    skipped: str = "no host is left by `when` or --hosts"  # why, if it has no action
    stall_s: float | None = None
    expect: tuple[FigureBound, ...] = ()
    notes: Mapping[str, Any] = field(default_factory=dict)  # for `plan` to show, beside the action's own
    where: str = ""  # the step's file and line
    index: int | None = None  # in the plan, for `Planner.again`; None if it is nested or was planned alone


class Scope(Protocol):
    """One cell while it is planned. Nothing here changes a host."""

    @property
    def name(self) -> str: ...

    @property
    def run_id(self) -> str: ...

    @property
    def matrix(self) -> Mapping[str, Any]: ...

    @property
    def hosts(self) -> Sequence[Host]: ...

    @property
    def folder(self) -> Path:
        """The folder of the step's file, to which files that the controller reads are relative."""

    @property
    def fleet(self) -> Fleet | None:
        """For looking things up on hosts. None in an offline plan."""

    @property
    def earlier(self) -> Sequence[Cell]:
        """The cells planned before this one."""

    @property
    def timeout_s(self) -> float | None: ...

    @property
    def fabric(self) -> Fabric | None:
        """The switches between the hosts, if they are known."""

    def baseline(self, name: str = "default") -> StepRecord | None:
        """This cell's saved baseline. None in an offline plan."""

    def machine(self, host: Host) -> Machine:
        """The host's topology, with the step's `topology` file taken into account."""

    def read(self, node: Node, kind: type[T], at: Host | BoundRank | None = None) -> T:
        """Render `node` and validate it as `kind`. Templates see `host` when `at` is given, and `rank`
        when it is a rank. Keys that a model types as `Steps` come back empty: see `nested`."""

    def bound_ranks(self, *, ranked: bool = False) -> Sequence[BoundRank]:
        """The cell's ranks, bound. With `ranked`, a step without `ranks` gets `per_host: auto`."""

    def launch(
        self,
        command: Callable[[BoundRank], Command],
        *,
        ranked: bool = False,
        launcher: Launcher | None = None,
    ) -> Launch:
        """One process a rank, with every modifier applied. `launcher` is what the verb needs; a playbook
        that names another is in error."""

    def first_ranks(self, *, ranked: bool = False) -> Sequence[Rank]:
        """Each host's first rank without a command, which shows the folder and environment there."""

    def narrow(self, hosts: Sequence[Host], **namespaces: Mapping[str, Any]) -> Scope:
        """This cell on other hosts, with more template namespaces, such as `build`."""

    def nested(self, steps: Node, *, cwd: str | None = None) -> tuple[Cell, ...]:
        """Plan a list of steps that inherit this cell's modifiers. `cwd` replaces the inherited folder."""

    def warn(self, message: str) -> None: ...


class Runner(Protocol):
    """One cell while it runs. Every method may be called from several threads at once."""

    @property
    def fleet(self) -> Fleet: ...

    @property
    def store(self) -> Store: ...

    @property
    def run_id(self) -> str: ...

    @property
    def force(self) -> bool:
        """The user passed --force."""

    @property
    def cancel(self) -> threading.Event:
        """Set when this step is to stop."""

    @property
    def records(self) -> Sequence[StepRecord]:
        """The run's steps so far."""

    def launch(
        self, launch: Launch, on_output: Callable[[Output], None] | None = None, *, echo: bool = True
    ) -> Outcome:
        """Run it, log its output and record its ranks. Without `echo`, output goes to the log alone."""

    def run(
        self, cells: Sequence[Cell], on_output: Callable[[Cell, Output], None] | None = None
    ) -> tuple[StepRecord, ...]:
        """Run nested cells in order, up to the first failure. They are shown and stored like any step."""

    def exclusive(self, hosts: Sequence[str]) -> AbstractContextManager[None]:
        """Hold these hosts' benchmark locks, waiting as long as the user allowed."""

    def must_finish(self, text: str) -> AbstractContextManager[None]:
        """Inside, a further Ctrl-C shows `text` and does not end clusterctl."""

    def sleep(self, seconds: float) -> bool:
        """Wait, and return False at once if the run is interrupted."""

    def progress(self, text: str) -> None:
        """Replace the live status line."""

    def partial(self, result: Result) -> None:
        """What has been measured so far: shown live, and stored in case the controller dies."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Verb:
    """A verb's module exports one of these as VERB."""

    spec: Any  # the type of its value, for validation and the JSON Schema
    lower: Callable[[Node, Scope], Action]
    summary: str
