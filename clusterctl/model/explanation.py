"""Why a job hangs or failed: what `clusterctl explain` prints, and what a failed step keeps."""

from dataclasses import dataclass
from typing import Literal

JobState = Literal["running", "hung", "failed", "ok", "unknown"]


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int | None  # None: the evidence names only a host or a process
    host: str | None
    evidence: str


@dataclass(frozen=True, slots=True)
class RankStatus:
    """What was seen of one rank."""

    rank: int
    host: str | None = None
    pid: int | None = None
    state: str | None = None  # running, sleeping, stopped, gone, or how it ended
    silent_s: float | None = None
    last_line: str | None = None


@dataclass(frozen=True, slots=True)
class Stack:
    """A call stack, innermost frame first, with every rank that has it."""

    ranks: tuple[int, ...]
    frames: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Explanation:
    state: JobState
    culprits: tuple[Culprit, ...] = ()
    causes: tuple[str, ...] = ()  # the verdict in sentences, the main one first
    ranks: tuple[RankStatus, ...] = ()
    stacks: tuple[Stack, ...] = ()
    sources: tuple[str, ...] = ()  # the evidence that was read
    missing: tuple[str, ...] = ()  # the evidence that could not be had, each with the reason
    step: str | None = None  # set by `explain RUN`

    @property
    def hosts(self) -> tuple[str, ...]:
        """The culprits' hosts: those that a retry should replace."""
        return tuple(dict.fromkeys(each.host for each in self.culprits if each.host))
