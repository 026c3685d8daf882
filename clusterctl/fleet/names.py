"""From a host selection to the hosts of a cluster."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from clusterctl.model.errors import InputError, UnreachableError, suggest
from clusterctl.model.hosts import HostNames, fold, natural_order
from clusterctl.playbook.hosts import HostSelector, parse_hosts

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Attached, Fleet


class Listed(Protocol):
    @property
    def ip(self) -> str: ...

    @property
    def labels(self) -> Mapping[str, str]: ...


def choose_hosts(
    fleet: Fleet, selector: str | Sequence[str] | None, skip_unreachable: bool = False
) -> Attached:
    chosen = parse_hosts(selector) if selector else HostSelector()
    attached = fleet.attach(match(chosen, fleet.members), skip_unreachable=skip_unreachable)
    if not attached.hosts:
        raise UnreachableError("; ".join(left_out_lines(attached.left_out)), hint="see `clusterctl nodes`")
    return attached


def left_out_lines(reasons: Mapping[str, str]) -> list[str]:
    """Such as "left out n[2-3]: its Ray node is dead", one for each reason."""
    alike: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        alike.setdefault(reason, []).append(name)
    return [f"left out {fold(names)}: {reason}" for reason, names in alike.items()]


def host_names(members: Mapping[str, Listed], others: Sequence[str] = ()) -> HostNames:
    """Slurm's name for a member means that member too."""
    in_slurm = {alias: name for name, member in members.items() if (alias := member.labels.get("slurm_node"))}
    return HostNames(dict.fromkeys(others, "") | {name: each.ip for name, each in members.items()}, in_slurm)


def match(selector: HostSelector, members: Mapping[str, Listed], *, drained: bool = False) -> list[str]:
    """The selected names, as the cluster spells them. An unknown one stays in, for `attach` to report.

    A drained host is selected only by its name, or with `drained`.
    """
    names = _spelt(selector.names, host_names(members)) or sorted(members, key=natural_order)
    wanted = selector.labels.items()
    names = [name for name in names if name not in members or wanted <= members[name].labels.items()]
    if not names:
        labels = ", ".join(f"{key}={value}" for key, value in wanted)
        raise UnreachableError(
            f"no host has {labels}" if labels else "the cluster has no member hosts",
            hint="`clusterctl nodes` lists the hosts and their labels",
        )
    for text, exclusion in selector.without.items():
        out = _excluded(text, exclusion, names, members)
        if not (names := [name for name in names if name not in out]):
            raise InputError(f"no host is left after '{text[:80]}'")
    if drained or selector.names:
        return names
    if not (in_service := [name for name in names if not getattr(members[name], "drained", None)]):
        raise UnreachableError(
            f"every selected host is drained: {fold(names)}",
            hint="name them with --hosts to use them anyway, or run `clusterctl nodes resume`",
        )
    return in_service


def excluded(selector: HostSelector, members: Mapping[str, Listed]) -> set[str]:
    """The members that its exclusions mean, whatever else it selects."""
    out: set[str] = set()
    for exclusion in selector.without.values():
        out.update(
            _labelled(exclusion, members), filter(None, map(host_names(members).find, exclusion.names))
        )
    return out


def _labelled(selector: HostSelector, members: Mapping[str, Listed]) -> set[str]:
    wanted = selector.labels.items()
    return {name for name, member in members.items() if wanted and wanted <= member.labels.items()}


def drained_hosts(selector: HostSelector, members: Mapping[str, Listed]) -> dict[str, str]:
    """Those that `match` leaves out because they are drained, each with a reason for `left_out_lines`."""
    reasons = {name: why for name, member in members.items() if (why := getattr(member, "drained", None))}
    selected = match(selector, members, drained=True) if reasons and not selector.names else ()
    return {name: f"drained ({reasons[name]})" for name in selected if name in reasons}


def _spelt(names: Sequence[str], known: HostNames) -> list[str]:
    spelt: dict[str, None] = {}
    full_names: dict[str, str] = {}
    for name in names:
        found = known.find(name) or name
        spelt[found] = None
        if re.search(r"\.[A-Za-z]", name) and not name.startswith("localhost."):
            other = full_names.setdefault(found, name)
            if other != name and not HostNames([other]).find(name):
                raise InputError(
                    f"{other} and {name} are two hosts, and the cluster has one named {found}",
                    hint="give their addresses",
                )
    return list(spelt)


def _excluded(
    text: str, exclusion: HostSelector, selected: Sequence[str], members: Mapping[str, Listed]
) -> Collection[str]:
    """An exclusion that means no host is refused: it may be a misspelling of one that must not be touched."""
    if exclusion.labels:
        if not (out := _labelled(exclusion, members)):
            raise InputError(
                f"'{text[:80]}' leaves out no host: none has that label",
                hint="`clusterctl nodes` lists the hosts and their labels",
            )
        return out
    known = host_names(members, selected)
    found = {name: known.find(name) for name in exclusion.names}
    out = set(filter(None, found.values()))
    unpadded = {_unpadded(name) for name in selected if name not in out}
    # A range may reach past the hosts that there are, but gpu[09-10] must not miss gpu9.
    for name in (name for name, host in found.items() if host is None):
        if not out or "[" not in text or _unpadded(name) in unpadded:
            raise InputError(f"cannot leave out {name}: no host has that name", hint=suggest(name, selected))
    return out


def _unpadded(name: str) -> str:
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", name.lower())
