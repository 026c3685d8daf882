"""What each host remembers of a destination. It lies beside the releases, so any controller can take over."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from clusterctl.fleet.files import disk
from clusterctl.model.errors import WorkError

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


def read_journal(into: Path) -> Journal:
    journal = disk.read_document(into / ".clusterctl/journal.json", Journal.from_json) or Journal()
    pending = journal.pending
    # The link is what jobs see. If it is as it was before, the switch was taken back or never made.
    if pending and read_link(into) == pending.previous != link_to(pending.mark.release):
        return Journal(journal.history)
    return journal


def write_journal(into: Path, journal: Journal) -> None:
    disk.write_document(into / ".clusterctl/journal.json", journal.to_json())


def _shorten(into: Path, history: Sequence[Mark]) -> None:
    """Going back must work on a full disk, where the journal can only be overwritten in place."""
    try:
        write_journal(into, Journal(tuple(history)))
    except OSError:
        with suppress(OSError):
            disk.overwrite_document(into / ".clusterctl/journal.json", Journal(tuple(history)).to_json())


def read_link(into: Path) -> str | None:
    current = into / "current"
    if current.is_symlink():
        return os.readlink(current)  # noqa: PTH115 (Path would tidy it)
    if current.exists():
        raise WorkError(f"{current} is not a link", hint="move it away; a rollout never replaces real files")
    return None


def replace_link(link: Path, text: str, draft: Path) -> None:
    draft.unlink(missing_ok=True)
    draft.symlink_to(text)
    draft.replace(link)


def point_current(into: Path, link: str | None) -> None:
    if link is None:
        (into / "current").unlink(missing_ok=True)
    else:
        replace_link(into / "current", link, into / ".clusterctl/current.new")
    disk.sync(into)


@disk.explained()
def note(into: Path, phase: Phase) -> None:
    journal = read_journal(into)
    if journal.pending:
        write_journal(into, replace(journal, pending=replace(journal.pending, phase=phase)))


@disk.explained()
def restore(into: Path) -> str | None:
    """Take back an unfinished rollout, and give the link as it is now."""
    journal = read_journal(into)
    if journal.pending:
        previous = journal.pending.previous
        if previous is not None and previous != read_link(into) and not (into / previous).is_dir():
            raise WorkError(f"the previous release, {into / previous}, is gone")
        point_current(into, previous)
        _shorten(into, journal.history)
    return read_link(into)


@disk.explained()
def undo(into: Path) -> str | None:
    """Take back the last rollout, finished or not."""
    journal = read_journal(into)
    if not journal.pending:
        *history, last = journal.history
        previous = link_to(history[-1].release)
        try:
            write_journal(into, Journal(tuple(history), Pending(last, previous, "switched")))
        except OSError:  # a full disk
            point_current(into, previous)
            _shorten(into, history)
    return restore(into)
