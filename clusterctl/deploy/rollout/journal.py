"""What each host remembers of a destination. It lies beside the releases, so any controller can take over."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Phase = Literal["switched", "gated", "failed"]
HISTORY_LIMIT = 50


@dataclass(frozen=True, slots=True)
class Mark:
    release: str
    rollout: str  # RUN, or RUN/TIME for a later one of that run; a run that resumes it keeps the id
    at: float  # by the controller's clock, and never before an earlier mark, so hosts can be compared
    name: str

    @property
    def run(self) -> str:
        return self.rollout.partition("/")[0]


@dataclass(frozen=True, slots=True)
class Pending:
    """A rollout that has reached this host and has not finished everywhere. Written before the switch."""

    mark: Mark
    previous: str | None  # the text of the `current` link before it, which may be anybody's
    phase: Phase


@dataclass(frozen=True, slots=True)
class Journal:
    history: tuple[Mark, ...] = ()  # finished rollouts, oldest first
    pending: Pending | None = None

    @property
    def latest(self) -> Mark | None:
        return self.pending.mark if self.pending else self.history[-1] if self.history else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Journal:
        pending = document["pending"]
        return cls(
            tuple(Mark(**mark) for mark in document["history"]),
            Pending(Mark(**pending["mark"]), pending["previous"], pending["phase"]) if pending else None,
        )


def link_to(release: str) -> str:
    return f"releases/{release}"


def release_of(link: str | None) -> str | None:
    """A link that somebody else made is shown as it is."""
    return link and link.removeprefix("releases/")


@dataclass(frozen=True, slots=True)
class Destination:
    """One destination on one host, as found."""

    into: str
    link: str | None
    journal: Journal
    releases: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()  # how the folder that `current` names differs from what was sent
    versions: Mapping[str, str] = field(default_factory=dict)  # the names of releases

    @property
    def release(self) -> str | None:
        return release_of(self.link)

    @property
    def previous(self) -> str | None:
        """What an undo would go back to."""
        if self.journal.pending:
            return release_of(self.journal.pending.previous)
        return self.journal.history[-2].release if self.journal.history[1:] else None

    @property
    def drift(self) -> tuple[str, ...]:
        latest = self.journal.latest
        if latest is None or self.release == latest.release:
            return self.changes
        return (f"current names {self.release or 'nothing'}, not {latest.release}", *self.changes)

    @property
    def state(self) -> str:
        if self.journal.pending:
            return "halted" if self.journal.pending.phase == "failed" else "unfinished"
        return "drifted" if self.drift else "live" if self.journal.history else "none"

    def holds(self, release: str) -> bool:
        """It runs this release, whole, from a rollout that finished."""
        return self.state == "live" and self.release == release

    @property
    def gated(self) -> bool:
        """Its live release is whole and passed the gate, though that rollout may not have finished."""
        pending = self.journal.pending
        return not self.drift and (pending.phase == "gated" if pending else self.state == "live")


def last_rollout(found: Mapping[str, Destination]) -> list[str]:
    """The hosts that an undo concerns: those of every unfinished rollout, else those of the newest one."""
    marks = {host: each.journal.latest for host, each in found.items() if each.journal.latest}
    rollouts = {marks[host].rollout for host in marks if found[host].journal.pending}
    if marks and not rollouts:
        rollouts = {max(marks.values(), key=lambda mark: mark.at).rollout}
    return [host for host, mark in marks.items() if mark.rollout in rollouts]
