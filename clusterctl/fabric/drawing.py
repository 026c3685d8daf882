"""A fabric as an SVG wiring diagram, in which no two lines run over each other.

Each switch is a row. To its left, the switches above it are columns, and a dot counts the cables to each.
To its right, each host is a column, and a square is a NIC.
"""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from itertools import takewhile

from clusterctl.fabric.model import Fabric, NicPort, Switch, SwitchGroup, by_name
from clusterctl.model.records import CablingFault
from clusterctl.model.text import printable
from clusterctl.model.units import plural

_CELL, _PAD, _LETTER = 24, 16, 7.2  # pixels; a letter's usual width at the small size
_MOST_LISTED = 200
_INK, _FAINT, _WIRE, _PANEL, _SPINE = "#1f2933", "#52606d", "#9aa5b1", "#f1f5f9", "#2563eb"
_SEVERITIES = {"error": "#dc2626", "warning": "#b45309"}
_NIC, _UNNAMED = "#6ee7b7", "#cbd2d9"


def draw(fabric: Fabric, faults: Sequence[CablingFault] = ()) -> str:
    """The result is a whole document, which may also be put inside HTML."""
    return _Diagram(fabric, faults).render()


def _common_start(names: Sequence[str]) -> str:
    """What long names share, up to a separator."""
    columns = zip(*names, strict=False) if len(names) > 1 else ()
    start = "".join(letters[0] for letters in takewhile(lambda letters: len(set(letters)) == 1, columns))
    return start[: max(start.rfind(each) for each in "-_. ") + 1]


class _Diagram:
    def __init__(self, fabric: Fabric, faults: Sequence[CablingFault]) -> None:
        self._fabric, self._faults = fabric, faults
        self._back: list[str] = []
        self._front: list[str] = []
        self._marks: dict[frozenset[str], int] = {}  # the first fault that names these two parts, or this one
        for number, fault in enumerate(faults, 1):
            first, *rest = fault.parts
            for parts in [(first, other) for other in rest] + [(first,)]:
                self._marks.setdefault(frozenset(parts), number)
        rows = [SwitchGroup((switch,), ()) for switch in fabric.spines if fabric.uppers(switch)]
        rows.sort(key=lambda group: -fabric.tiers[group.switches[0]])
        self._sections = self._by_uppers([*rows, *fabric.leaf_groups])
        self._box_x = 2 * _PAD + _CELL * max(len(uppers) for uppers, _ in self._sections)
        self._box_width = _LETTER * min(40, max(len(switch.name) for switch in fabric.switches)) + 2 * _PAD
        self._width = 800.0

    def _by_uppers(self, groups: Sequence[SwitchGroup]) -> list[tuple[list[Switch], list[SwitchGroup]]]:
        """Groups that go up to the same switches share their columns."""
        sections: list[tuple[set[Switch], list[SwitchGroup]]] = []
        for group in groups:
            uppers = {upper for switch in group.switches for upper in self._fabric.uppers(switch)}
            section = next((each for each in sections if each[0] & uppers or each[0] == uppers), None)
            if section is None:
                sections.append(section := (set(), []))
            section[0].update(uppers)
            section[1].append(group)
        return [(by_name(uppers), members) for uppers, members in sections]

    def render(self) -> str:
        fabric, title = self._fabric, self._fabric.source.rpartition("/")[2]
        self._text(_PAD, 26, title, size=17, weight="bold")
        self._text(
            _PAD, 46, f"{fabric.summary}, {plural(len(self._faults), 'finding')}", size=13, colour=_FAINT
        )
        key = "Dot: cables to a spine. Green: a NIC. Grey: a NIC with no host. "
        self._text(_PAD, 64, key + "Red or brown: a finding.", colour=_FAINT)
        y = 76.0
        for uppers, groups in self._sections:
            y = self._section(uppers, groups, y) + _PAD
        height = self._findings(y + _PAD)
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self._width:.0f}" height="{height:.0f}" '
            f'role="img" viewBox="0 0 {self._width:.0f} {height:.0f}" '
            'font-family="Helvetica, Arial, sans-serif">'
            f'<title>{_safe(title)}</title><rect width="100%" height="100%" fill="#ffffff"/>'
        )
        return "\n".join([head, *self._back, *self._front, "</svg>\n"])

    def _section(self, uppers: Sequence[Switch], groups: Sequence[SwitchGroup], top: float) -> float:
        top += _LETTER * max((len(upper.name[:40]) for upper in uppers), default=0) + 8
        columns = {upper: _PAD + _CELL * (index + 0.5) for index, upper in enumerate(uppers)}
        y = top + 6
        for group in groups:
            y = self._group(group, columns, y) + 8
        for upper, x in columns.items():
            self._text(x + 4, top - 4, upper.name[:40], colour=_SPINE, turned=True)
            self._line(x, top, x, y - 8, _SPINE)
        return y

    def _group(self, group: SwitchGroup, columns: dict[Switch, float], top: float) -> float:
        nics = {switch: self._fabric.nics_on(switch) for switch in group.switches}
        hosts = list(
            dict.fromkeys([*group.hosts, *(nic.host for own in nics.values() for nic in own if nic.host)])
        )
        start = _common_start(hosts[len(hosts) // 4 : len(hosts) - len(hosts) // 4])
        labels = [host.removeprefix(start)[:24] for host in hosts]
        left = self._box_x + self._box_width + 70
        y = top + 6 + _LETTER * max(map(len, labels), default=0) + 6 * bool(hosts)
        places = {host: left + _CELL * (index + 0.5) for index, host in enumerate(hosts)}
        for (host, x), label in zip(places.items(), labels, strict=True):
            colour = self._colour(host) or _INK
            self._text(
                x + 4, y - 4, label, colour=colour, turned=True, weight="normal" if colour == _INK else "bold"
            )
        if start:
            self._text(left - 6, y - 8, f"hosts {start}...", colour=_FAINT, anchor="end")
        right = max(
            self._row(switch, nics[switch], columns, places, left, y + _CELL * (index + 0.5))
            for index, switch in enumerate(group.switches)
        )
        bottom = y + _CELL * len(group.switches) + 6
        self._width = max(self._width, right + 2 * _PAD)
        self._back.insert(0, _rect(self._box_x - 6, top, right - self._box_x + 14, bottom - top, _PANEL))
        return bottom

    def _row(
        self,
        switch: Switch,
        nics: Sequence[NicPort],
        columns: dict[Switch, float],
        places: dict[str, float],
        left: float,
        y: float,
    ) -> float:
        """Returns where it ends."""
        fabric = self._fabric
        unnamed = [nic for nic in nics if not nic.host]
        right = left + _CELL * (len(places) + len(unnamed))
        self._line(min(columns.values(), default=self._box_x), y, right if nics else self._box_x, y, _WIRE)
        for upper, x in columns.items():
            cables = fabric.between(switch, upper)
            if not self._mark(x, y, switch.name, upper.name) and cables:
                count = str(len(cables)) if cables[0].port else ""
                self._cell(x, y, "#dbeafe", count, f"{switch.name} to {upper.name}", radius=10)
        edge = self._colour(switch.name) or _WIRE
        self._front.append(_rect(self._box_x, y - 10, self._box_width, 20, "#ffffff", f'stroke="{edge}"'))
        self._text(self._box_x + 8, y + 4, switch.name[:40], colour=self._colour(switch.name) or _INK)
        self._text(left - 6, y - 4, (fabric.rail_of(switch) or "")[:10], colour=_FAINT, anchor="end")
        own = defaultdict(list)
        for nic in nics:
            own[nic.host].append(nic)
        for host, x in places.items():
            if not self._mark(x, y, host, switch.name) and (found := own[host]):
                tip = "\n".join(str(fabric.nics[nic]) for nic in found)
                self._cell(x, y, _NIC, str(len(found)) if len(found) > 1 else "", tip)
        for index, nic in enumerate(unnamed, len(places)):
            if not self._mark(x := left + _CELL * (index + 0.5), y, nic.name, switch.name):
                self._cell(x, y, _UNNAMED, "", str(fabric.nics[nic]))
        return self._sideways(switch, right, y)

    def _sideways(self, switch: Switch, x: float, y: float) -> float:
        """Cables within a tier have no column, and are written out."""
        fabric = self._fabric
        beside = by_name(
            each for each in fabric.neighbours(switch) if fabric.tiers[each] == fabric.tiers[switch]
        )
        text = (
            "to " + ", ".join(each.name for each in beside[:3]) + ", ..." * (len(beside) > 3)
            if beside
            else ""
        )
        self._text(x + 8, y + 4, text, colour=_FAINT)
        return x + _LETTER * len(text)

    def _colour(self, *parts: str) -> str | None:
        number = self._marks.get(frozenset(parts))
        return _SEVERITIES[self._faults[number - 1].severity] if number else None

    def _mark(self, x: float, y: float, *parts: str) -> bool:
        if colour := self._colour(*parts):
            number = self._marks[frozenset(parts)]
            self._cell(x, y, colour, f"#{number}", self._faults[number - 1].message, ink="#ffffff")
        return bool(colour)

    def _findings(self, y: float) -> float:
        for number, fault in enumerate(self._faults[:_MOST_LISTED], 1):
            self._cell(_PAD + 10, y - 4, _SEVERITIES[fault.severity], f"#{number}", fault.rule, ink="#ffffff")
            for line in textwrap.wrap(
                f"{fault.rule}: {fault.message}",
                int((self._width - 4 * _PAD) / _LETTER),
                break_on_hyphens=False,
            ):
                self._text(_PAD + 28, y, line)
                y += 16
            y += 8
        if more := len(self._faults[_MOST_LISTED:]):
            self._text(_PAD, y, f"{more} more: see `clusterctl fabric lint`")
        return y + _PAD

    def _cell(
        self, x: float, y: float, fill: str, label: str, tip: str, *, radius: int = 3, ink: str = _INK
    ) -> None:
        self._front.append(
            f"<g><title>{_safe(tip)}</title>{_rect(x - 9, y - 9, 18, 18, fill, radius=radius)}"
        )
        self._text(x, y + 4, label, colour=ink, anchor="middle", size=(11, 11, 10, 8, 7)[min(len(label), 4)])
        self._front.append("</g>")

    def _line(self, x1: float, y1: float, x2: float, y2: float, colour: str) -> None:
        self._back.append(f'<path d="M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}" stroke="{colour}"/>')

    def _text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: int = 12,
        colour: str = _INK,
        anchor: str = "start",
        weight: str = "normal",
        turned: bool = False,
    ) -> None:
        if text:
            self._front.append(
                f'<text transform="translate({x:.0f} {y:.0f}){" rotate(-90)" * turned}" font-size="{size}" '
                f'fill="{colour}" text-anchor="{anchor}" font-weight="{weight}">{_safe(text)}</text>'
            )


def _rect(x: float, y: float, width: float, height: float, fill: str, more: str = "", radius: int = 5) -> str:
    size = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
    return f'<rect {size} rx="{radius}" fill="{fill}" {more}/>'


def _safe(text: str) -> str:
    return escape(printable(text)).replace("\ufffe", "").replace("\uffff", "")
