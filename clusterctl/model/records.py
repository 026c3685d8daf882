"""What a run leaves behind. The store keeps these, and every report is made from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from clusterctl.model.explanation import Explanation
from clusterctl.model.health import HostHealth, HostInventory, HostSignoff
from clusterctl.model.hosts import fold
from clusterctl.model.result import Check, Result

RunKind = Literal["apply", "import", "diagnose", "tune", "health"]
RunStatus = Literal["running", "ok", "failed", "interrupted", "lost"]  # lost: its controller died
StepStatus = Literal["running", "ok", "unchanged", "failed", "skipped"]
# Why a step failed, where that is not its work's own doing. A busy step measured nothing.
ErrorKind = Literal["busy", "timeout", "stall", "interrupted"]


@dataclass(frozen=True, slots=True)
class RankRecord:
    rank: int
    local_rank: int
    host: str
    gpu: str | None = None
    numa: int | None = None
    cpus: str = ""  # cpulist; after a launch, what the kernel reported
    nics: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    memory: str = "default"
    limits: Mapping[str, int] = field(default_factory=dict)
    cwd: str = "."
    source: tuple[str, ...] = ()
    wrap: tuple[str, ...] = ()
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class BuildRecord:
    """One platform's build."""

    name: str
    artifact: str  # its content address
    platform: str
    builder: str
    hosts: tuple[str, ...]
    cached: bool
    duration_s: float


@dataclass(frozen=True, slots=True)
class Deployment:
    """Where a rollout left one host."""

    name: str
    into: str
    host: str
    state: Literal["live", "pending", "rolled_back", "failed", "unrestored"]
    release: str | None  # what `current` names now
    wanted: str
    sent_bytes: int = 0
    version: str | None = None  # the name of the live release


@dataclass(frozen=True, slots=True)
class HostOutcome:
    """How a step ended on one host."""

    host: str
    status: Literal["ok", "failed", "stopped"]  # stopped: the job ended for a reason that is not this host's
    error: str | None = None  # one line
    outputs: Mapping[str, str] = field(default_factory=dict)  # from $CLUSTERCTL_OUTPUT
    figures: Mapping[str, float] = field(default_factory=dict)  # its numbers; with `repeat_for`, the medians
    minimum: Mapping[str, float] = field(default_factory=dict)  # this and the rest: with `repeat_for` only
    runs: int = 0
    failures: int = 0


@dataclass(frozen=True, slots=True)
class Replacement:
    """A spare that took a host's place."""

    attempt: int  # the first that ran on the spare
    host: str
    spare: str
    reason: str


@dataclass(frozen=True, slots=True)
class Suspect:
    kind: Literal["host", "gpu", "nic", "link", "switch"]
    hosts: tuple[str, ...]
    device: str | None  # a bus id, or a NIC's or a switch's name
    slowdown: float  # the fraction of bandwidth lost
    confirmed: bool
    evidence: tuple[str, ...] = ()

    @property
    def serious(self) -> bool:
        """A doubt that further rounds did not confirm counts only if it is over half the bandwidth."""
        return self.confirmed or self.slowdown > 0.5

    @property
    def headline(self) -> str:
        hosts = " + ".join(self.hosts) if self.kind == "link" else fold(self.hosts)
        subject = {
            "host": f"Host {hosts}",
            "link": f"The link {hosts}",
            "switch": f"Switch {self.device} (hosts {hosts})" if self.device else f"The network to {hosts}",
        }.get(self.kind, f"{self.kind.upper()} {self.device} of {hosts}")
        if self.slowdown == 1:
            return f"{subject} fails"
        return f"{subject} is {min(self.slowdown, 0.99):.0%} slower than the others"

    @property
    def reason(self) -> str:
        return self.headline if self.confirmed else f"{self.headline} (unconfirmed)"


@dataclass(frozen=True, slots=True)
class PairRecord:
    hosts: tuple[str, str]
    round: int
    busbw: float | None  # None: it failed


@dataclass(frozen=True, slots=True)
class CablingFault:
    rule: str
    severity: Literal["error", "warning"]
    parts: tuple[str, ...]
    message: str


@dataclass(frozen=True, slots=True)
class Diagnosis:
    rounds: int
    suspects: tuple[Suspect, ...] = ()
    failed: tuple[tuple[str, str], ...] = ()
    pairs: tuple[PairRecord, ...] = ()
    healthy: tuple[str, ...] = ()
    undecided: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    unexplained: tuple[tuple[str, str], ...] = ()  # slow pairs that the evidence pins on no part
    cabling: tuple[CablingFault, ...] = ()

    @property
    def faulty(self) -> bool:
        miscabled = any(each.severity == "error" for each in self.cabling)
        return bool(self.suspects or self.failed or self.unexplained or miscabled)


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One cell of a step."""

    name: str
    verb: str
    status: StepStatus
    matrix: Mapping[str, Any] = field(default_factory=dict)
    groups: tuple[str, ...] = ()  # the names of the steps around it, outermost first
    hosts: tuple[str, ...] = ()
    ranks: tuple[RankRecord, ...] = ()
    started_at: float | None = None  # Unix time
    duration_s: float = 0.0
    attempts: int = 0
    error: str | None = None  # or why it was skipped
    warnings: tuple[str, ...] = ()
    result: Result | None = None
    checks: tuple[Check, ...] = ()
    ceiling: float | None = None  # the bus bandwidth that the links allow, in GB/s
    builds: tuple[BuildRecord, ...] = ()
    deployments: tuple[Deployment, ...] = ()
    parent: int | None = None  # for a step of a build or a gate, that step's index in the run
    messages: tuple[str, ...] = ()  # the last things that its verb told the user
    error_kind: ErrorKind | None = None
    outcomes: tuple[HostOutcome, ...] = ()  # empty when the step ran nothing
    dropped: tuple[str, ...] = ()  # the hosts that `drop_failed` took out of later steps
    replacements: tuple[Replacement, ...] = ()
    explanation: Explanation | None = None
    diagnosis: Diagnosis | None = None
    health: tuple[HostHealth, ...] = ()
    inventory: tuple[HostInventory, ...] = ()
    signoff: tuple[HostSignoff, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # the verb's own, as JSON values


@dataclass(frozen=True, slots=True)
class HostRecord:
    name: str
    ip: str = ""
    accelerator: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    site_env: Mapping[str, str] = field(default_factory=dict)
    topology: str | None = None  # its fingerprint: a key of RunRecord.topologies


@dataclass(frozen=True, slots=True)
class MemberRecord:
    """A member of the cluster, as one run found it."""

    name: str
    up: bool | None  # None: the run did not contact it
    drained: str | None = None  # the reason


@dataclass(frozen=True, slots=True)
class RunRecord:
    id: str
    name: str  # the playbook's
    kind: RunKind
    status: RunStatus
    started_at: float
    ended_at: float | None = None
    command: tuple[str, ...] = ()
    playbook_path: str | None = None
    playbook_text: str | None = None
    vars: Mapping[str, Any] = field(default_factory=dict)
    version: str = ""  # clusterctl's
    hosts: tuple[HostRecord, ...] = ()
    topologies: Mapping[str, str] = field(default_factory=dict)  # fingerprint to XML
    warnings: tuple[str, ...] = ()
    error: str | None = None
    steps: tuple[StepRecord, ...] = ()
    diagnosis: Diagnosis | None = None
    members: tuple[MemberRecord, ...] = ()
    address: str | None = None  # the cluster's; None: this host alone
    detached: bool = False
