"""The keys of a playbook, and those that every step may have beside its verb."""

import re
import signal
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    WithJsonSchema,
    model_validator,
)

from clusterctl.model.binding import MemoryPolicy
from clusterctl.model.launch import LEASE_S, MIN_LEASE_S, UNLIMITED, Launcher
from clusterctl.model.units import parse_number, parse_size
from clusterctl.playbook.fields import CpuList, Duration, Spec, Steps, Text, Texts, Whole, Words, parsed

MAX_RANKS_PER_HOST = 4096
ALL = 1 << 30  # `parallel: all`


def _env_name(name: str) -> str:
    if not re.fullmatch(r"[^\s=\0{}]+", name):
        raise ValueError(f"'{name}' cannot name an environment variable; write NAME: value")
    return name


def _limit(text: str) -> int:
    return UNLIMITED if text.lower() in ("unlimited", "infinity", "-1") else parse_size(text)


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("it must be more than zero; for no limit, write null")
    return seconds


def _per_host(text: str) -> int | str:
    if text in ("auto", "slots"):
        return text
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_RANKS_PER_HOST:
        raise ValueError(
            f"'{text}' is not a rank count; write auto, slots, or 1 up to the limit of {MAX_RANKS_PER_HOST}"
        )
    return int(text)


def _parallel(text: str) -> int:
    if text != "all" and not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise ValueError(f"'{text}' is not a number of hosts; write all, or a number from 1")
    return ALL if text == "all" else int(text)


def _lease(seconds: float) -> float:
    if seconds < MIN_LEASE_S:
        raise ValueError(f"it must be at least {MIN_LEASE_S:g}s; a shorter one would end healthy jobs")
    return seconds


def _signal(text: str) -> str:
    name = text.upper().removeprefix("SIG")
    if f"SIG{name}" not in signal.Signals.__members__ or name in ("STOP", "CONT"):
        raise ValueError(f"'{text}' is not a signal that stops a job; write a name such as TERM, INT or USR1")
    return name


@dataclass(frozen=True, slots=True)
class OfMedian:
    percent: float


def _figure_limit(text: str) -> float | OfMedian:
    if share := re.fullmatch(r"([0-9.]{1,12})\s*%\s+of\s+(?:the\s+)?median(?:\s+host)?", text.strip()):
        text = share[1]
    if (number := parse_number(text)) is None:
        raise ValueError(f"'{text}' is not a limit; write a plain number, or '90% of the median host'")
    return OfMedian(number) if share else number


def _ranks_mapping(value: Any) -> Any:
    if isinstance(value, str | int):
        raise ValueError(f"expected a mapping; write {{per_host: {value}}}")
    return value


def _shape(value: Any) -> str:
    return "<mapping>" if isinstance(value, dict) else "<list>" if isinstance(value, list) else "<scalar>"


class PathEditSpec(Spec):
    """Entries to add to a colon-separated variable such as PATH."""

    prepend: Texts = Field((), description="Put in front of the value that the host or an outer `env` gives.")
    append: Texts = Field((), description="Put behind it.")


EnvName = Annotated[str, AfterValidator(_env_name)]
EnvValueSpec = Annotated[
    Annotated[PathEditSpec, Tag("<edit>")] | Annotated[Text | None, Tag("<text>")],
    Discriminator(lambda value: "<edit>" if isinstance(value, dict) else "<text>"),
]
Env = dict[EnvName, EnvValueSpec]
Limit = Annotated[
    int, parsed(_limit), WithJsonSchema({"type": ["string", "integer"], "title": "size or unlimited"})
]
Limits = dict[
    Literal["nofile", "memlock", "stack", "core", "nproc", "as", "data", "fsize", "cpu"], Limit | None
]
Timeout = Annotated[Duration, AfterValidator(_positive)]
CpuChoice = Literal["share", "node", "none"]


class Ranks(Spec):
    """How many processes start, and how they find each other."""

    per_host: Annotated[
        int | Literal["auto", "slots"],
        parsed(_per_host),
        WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["auto", "slots"]}]}),
    ] = Field(
        "auto",
        description="`auto`: one for each accelerator, or two without any. `slots`: as the hostfile says.",
    )
    launcher: Launcher | None = Field(
        None,
        description="`env` sets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, "
        "and is the default. `mpi` starts the ranks under mpirun. A `bench` step picks its own.",
    )
    mpirun: Text | None = Field(None, description="Default: the mpirun that matches the program's libmpi.")
    mpirun_args: Words = Field((), description="More flags for mpirun.")
    order: Literal["hosts", "fabric"] = Field(
        "hosts", description="`fabric` numbers the ranks so that a ring leaves each leaf switch once."
    )


class AutoBind(Spec):
    """Automatic binding, adjusted."""

    cpus: CpuChoice = Field(
        "share", description="A disjoint share of the node's cores, the whole node, or no mask."
    )
    memory: MemoryPolicy = Field(
        "preferred", description="Prefer the node's memory, use it alone, or set no policy."
    )
    nics: Texts | None = Field(
        None,
        description="Patterns that filter NCCL_IB_HCA; a leading ^ excludes. An empty list leaves it unset.",
    )
    hide_gpus: bool = Field(False, description="Show each rank its own GPU alone.")


class BindRule(Spec):
    """An explicit binding. Each rank must match exactly one rule; what a rule leaves out is chosen."""

    local: CpuList | None = Field(None, description="The local ranks that it selects, such as 0-3.")
    rank: CpuList | None = Field(None, description="The global ranks that it selects.")
    numa: Annotated[Whole, Field(ge=0)] | None = Field(None, description="The NUMA node.")
    cpus: CpuChoice | CpuList | None = Field(
        None, description="A CPU list such as 0-7, or share, node or none.", union_mode="left_to_right"
    )
    memory: MemoryPolicy | None = Field(None, description="The memory policy on that node.")
    gpu: Annotated[Whole, Field(ge=0)] | Text | None = Field(
        None, description="A device number or a bus id.", union_mode="left_to_right"
    )
    hca: Text | None = Field(
        None, description="NCCL_IB_HCA as written. One list per rank can break NCCL's rings."
    )
    env: Env = Field({}, description="Variables for these ranks, which beat the step's.")

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if self.local is None and self.rank is None:
            raise ValueError("this rule selects no rank; give it `local` or `rank`")
        return self


Bind = Annotated[
    Annotated[Literal["auto", "none"], Tag("<scalar>")]
    | Annotated[AutoBind, Tag("<mapping>")]
    | Annotated[list[BindRule], Tag("<list>")],
    Discriminator(_shape),
]
RanksSpec = Annotated[Ranks, BeforeValidator(_ranks_mapping)]
Matrix = dict[str, Annotated[list[Any], Field(min_length=1)]]
Count = Annotated[Whole, Field(ge=0, le=100)]
Lease = Annotated[Duration, AfterValidator(_lease)]
Parallel = Annotated[
    int, parsed(_parallel), WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["all"]}]})
]
FigureLimit = Annotated[
    float | OfMedian,
    parsed(_figure_limit),
    WithJsonSchema({"type": ["string", "number"], "title": "number or percentage"}),
]


class StopSpec(Spec):
    """How ranks are stopped: by a cancel, a timeout, a stall or another rank's failure."""

    signal: Annotated[Text, AfterValidator(_signal)] = Field("TERM", description="The signal's name.")
    grace: Duration = Field(3, description="How long ranks have after it, until they are killed.")


class RetrySpec(Spec):
    """Restarts after a failure."""

    count: Count = Field(description="How many more times to try.")
    delay: Duration = Field(10, description="How long to wait before each try.")
    spares: Texts | None = Field(
        None, description="Hosts that may replace one that is lost, hangs or keeps failing."
    )


class FigureLimits(Spec):
    """Limits on one figure of each host: a number, or `90% of the median host`."""

    min: FigureLimit | None = Field(None, description="The least that passes.")
    max: FigureLimit | None = Field(None, description="The most that passes.")

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("this limits nothing; give it `min` or `max`")
        if isinstance(self.min, float) and isinstance(self.max, float) and self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class IncludeSpec(Spec):
    """Another file's steps, as a group."""

    file: Text = Field(description="A playbook or a list of steps, relative to this file. It is no template.")
    vars: dict[str, Any] = Field({}, description="Values for its templates, which beat all others.")


_BY_MAPPING = Discriminator(lambda value: "<mapping>" if isinstance(value, dict) else "<scalar>")
Retries = Annotated[Annotated[Count, Tag("<scalar>")] | Annotated[RetrySpec, Tag("<mapping>")], _BY_MAPPING]
Include = Annotated[Annotated[Text, Tag("<scalar>")] | Annotated[IncludeSpec, Tag("<mapping>")], _BY_MAPPING]
Expectations = dict[str, FigureLimits]


class Modifiers(Spec):
    """Keys that a playbook or a group hands down to its steps. Null cancels what was inherited."""

    hosts: Texts | None = Field(None, description="Names, ranges, label=value or @hostfile. Default: all.")
    topology: Text | None = Field(None, description="An NCCL topology file to bind by. Default: discovered.")
    cwd: Text | None = Field(
        None, description="The working folder. Default: a fresh one for the run on each host."
    )
    env: Env | None = Field(None, description="Variables, merged over inherited ones. Null unsets one.")
    source: Texts | None = Field(
        None, description="Bash scripts on the host to source first, such as set_env.sh."
    )
    wrap: Words | None = Field(
        None, description="Words to put before the command: apptainer, enroot, a profiler."
    )
    limits: Limits | None = Field(
        None, description="Resource limits, merged over inherited ones. Sizes are bytes."
    )
    timeout: Timeout | None = Field(None, description="How long each launch may take.")
    stall: Timeout | None = Field(
        None, description="Explain and fail a job that makes no progress for this long."
    )
    stop: StopSpec | None = Field(None, description="The signal that stops ranks, and their time to save.")
    lease: Lease | None = Field(
        None, description=f"How long ranks outlive a silent controller. Default: {LEASE_S:g}s."
    )
    ranks: RanksSpec | None = Field(None, description="Without it a step runs once on each host, unbound.")
    bind: Bind | None = Field(
        None, description="`auto` (the default with `ranks`), `none`, adjustments, or rules."
    )


class StepKeys(Modifiers):
    """A step is a name, modifiers and exactly one verb."""

    name: Text = Field(description="Any text. It is never a template.")
    when: bool = Field(True, description="Run only on the hosts for which this is true.")
    matrix: Matrix | None = Field(
        None, description="Lists of values: the step runs once for each combination."
    )
    each_host: bool = Field(False, description="Run on each host as a job of its own.")
    parallel: Parallel = Field(1, description="With `each_host`, how many hosts at once: a number or `all`.")
    repeat_for: Timeout | None = Field(
        None, description="Run it again and again for this long, and count failures."
    )
    expect: Expectations | None = Field(
        None, description="Limits on numbers written to $CLUSTERCTL_OUTPUT, by key."
    )
    exclusive: bool = Field(False, description="Hold the hosts' locks, as a benchmark does.")
    retries: Retries = Field(0, description="How many more times to try after a failure.")
    keep_going: bool = Field(False, description="After a failure, go on with the rest. The run still fails.")
    drop_failed: bool = Field(
        False, description="Go on without the hosts that fail here. The run still fails."
    )
    always: bool = Field(False, description="Run even after a failure, Ctrl-C or a cancel.")


class PlaybookKeys(Modifiers):
    """A clusterctl playbook."""

    version: Literal[1] = Field(1, description="The version of the playbook language.")
    name: Text | None = Field(None, description="Names the runs and their metrics. Default: the file's name.")
    description: Text | None = Field(None, description="For the reader.")
    vars: dict[str, Any] | None = Field(
        None, description="Data for templates. --set overrides one; null means required."
    )
    fabric: Text | None = Field(None, description="A file that describes the switches and cables.")
    steps: Steps = Field(description="What to do, in order.")
