"""From the `hosts` and `spares` lines of a playbook to hosts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Host
from clusterctl.plan.hosts import Inventory
from clusterctl.plan.reader import Frame, HostDependentError
from clusterctl.playbook.fields import Texts
from clusterctl.playbook.hosts import HostSelector, parse_hosts
from clusterctl.playbook.loading import Playbook
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.reading import read

_TERMS = Texts | None
_Line = tuple[Node, tuple[str, ...]]  # with its rendered terms


class Selections:
    def __init__(self, playbook: Playbook, inventory: Inventory) -> None:
        self._playbook = playbook
        self._inventory = inventory
        self._parsed: dict[object, HostSelector] = {}
        self._selected: dict[object, tuple[Host, ...]] = {}

    def hosts(self, frame: Frame) -> Sequence[Host]:
        lines = self._lines(frame)
        if frame.confined and not lines:
            return frame.hosts
        key = tuple((node.file, terms) for node, terms in lines)
        if key not in self._selected:
            with reported_at(lines[0][0].where if lines else "--hosts"):
                self._selected[key] = self._inventory.select(self._selector(lines))
        if not frame.confined:
            return self._selected[key]
        names = {host.name for host in self._selected[key]}
        return [host for host in frame.hosts if host.name in names]

    def spares(self, node: Node, terms: tuple[str, ...]) -> tuple[str, ...]:
        selector = self._parse(node, terms)
        with reported_at(node.where):
            return self._inventory.spares(selector)

    def only_left_out(self, frame: Frame) -> Sequence[str]:
        """The selected hosts, if all of them are unreachable or busy."""
        lines = self._lines(frame) if self._inventory.left_out else ()
        return self._inventory.only_left_out(self._selector(lines)) if lines else ()

    def _lines(self, frame: Frame) -> list[_Line]:
        """The innermost `hosts`, and while a line only leaves hosts out, the one around it."""
        lines: list[_Line] = []
        for node in reversed(frame.layers.get("hosts", ())):
            if (terms := read(node, _TERMS, frame.namespaces)) is None:
                break
            lines.append((node, terms))
            if not self._parse(node, terms).relative:
                break
        return lines

    def _selector(self, lines: Sequence[_Line]) -> HostSelector:
        selectors = [self._parse(*line) for line in lines]
        if not selectors:
            return self._inventory.only or HostSelector()
        without = {text: out for each in selectors for text, out in each.without.items()}
        return replace(selectors[-1], without=without)

    def _parse(self, node: Node, terms: tuple[str, ...]) -> HostSelector:
        if (key := (node.file, terms)) not in self._parsed:
            try:
                self._parsed[key] = parse_hosts(terms, self._playbook.folder_of(node))
            except InputError as error:
                raise InputError(error.message, where=error.where or node.where, hint=error.hint) from None
        return self._parsed[key]


@contextmanager
def reported_at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise HostDependentError(error.message, where=error.where or where, hint=error.hint) from None
