"""A machine as an SVG: NUMA nodes, switches, devices and ranks from left to right, one device a row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from html import escape
from itertools import combinations

from clusterctl.model.binding import Binding
from clusterctl.model.text import printable
from clusterctl.model.units import format_cpulist, plural
from clusterctl.topology.links import FABRIC, FABRIC_NAMES, NVSWITCH, graph
from clusterctl.topology.machine import Machine
from clusterctl.topology.outline import Branch, brief_cpulist, outline

_ROW, _BOX, _PAD, _TOP = 34, 27, 16, 62
_NODE_WIDTH, _SWITCH_WIDTH, _DEVICE_WIDTH, _RANK_WIDTH, _WIRE = 176, 100, 220, 350, 84
_INK, _FAINT, _WIRES, _FABRIC = "#1f2933", "#52606d", "#7b8794", "#7c3aed"
_COLOURS = {  # fill, edge
    "cpu": ("#dbeafe", "#2563eb"),
    "switch": ("#ffffff", "#7b8794"),
    "gpu": ("#d1fae5", "#059669"),
    "net": ("#ffedd5", "#ea580c"),
    "rank": ("#ffffff", "#2563eb"),
    "fault": ("#fee2e2", "#dc2626"),
}


def draw(machine: Machine, bindings: Sequence[Binding] = ()) -> str:
    """`bindings` are by local rank. The result is a whole document, which may also be put inside HTML."""
    return _Drawing(machine, bindings).render()


def _simplify(branch: Branch) -> list[Branch]:
    """A card becomes its ports, and a chain of single bridges its narrowest link."""
    children = [each for child in branch.children for each in _simplify(child)]
    if branch.kind == "nic":
        if len(children) > 4 and not branch.link:  # a container host's dozens of virtual interfaces
            children = [replace(children[0], title=f"{len(children)} virtual NICs", detail="")]
        return [replace(each, link=branch.link, bandwidth=branch.bandwidth) for each in children]
    if branch.kind == "switch" and len(children) == 1:
        narrowest = min(children[0], branch, key=lambda each: each.bandwidth)
        return [replace(children[0], link=narrowest.link, bandwidth=narrowest.bandwidth)]
    return [replace(branch, children=tuple(children))]


def _depth(branch: Branch) -> int:
    return max((1 + _depth(child) for child in branch.children), default=0)


def _rows(branch: Branch) -> int:
    return sum(map(_rows, branch.children)) or 1


class _Drawing:
    def __init__(self, machine: Machine, bindings: Sequence[Binding]) -> None:
        self._machine, self._bindings = machine, bindings
        self._graph = graph(machine)
        self._nodes = [_simplify(each)[0] for each in outline(machine, self._graph)]
        levels = max([1, *map(_depth, self._nodes)]) - 1
        self._device_x = self._switch_x(levels)
        self._rank_x = self._device_x + _DEVICE_WIDTH
        self._right = self._rank_x + (_RANK_WIDTH if bindings else 0) + _PAD
        self._back: list[str] = []
        self._front: list[str] = []
        self._gpu_rows: dict[str, tuple[float, float]] = {}  # where each GPU's row ends

    @staticmethod
    def _switch_x(level: int) -> int:
        return 2 * _PAD + _NODE_WIDTH + _WIRE + level * (_SWITCH_WIDTH + _WIRE)

    def render(self) -> str:
        y = _TOP
        for node in self._nodes:
            y = self._panel(node, y) + 10
        fabric_width, fabric = self._fabric()
        width, height = self._right + fabric_width + _PAD, y + _PAD - 10
        machine = self._machine
        counts = [
            plural(len(machine.all_gpus), "GPU"),
            plural(len({nic.name for nic in machine.nics}), "NIC"),
        ]
        counts += [plural(len(self._nodes), "NUMA node"), *fabric]
        counts += ["partly assumed"] if machine.assumed and not machine.state else []
        title = machine.source.rpartition("/")[2]
        self._text(_PAD, 22, title, size=17, bold=True)
        self._text(_PAD, 44, "  ·  ".join(counts), colour=_FAINT)
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height}" role="img" '
            f'viewBox="0 0 {width:g} {height}" font-family="Helvetica, Arial, sans-serif">'
            f'<title>{_safe(title)}</title><rect width="100%" height="100%" fill="#ffffff"/>'
        )
        return "\n".join([head, *self._back, *self._front, "</svg>\n"])

    def _panel(self, node: Branch, top: int) -> int:
        numa = self._graph.nodes[node.node]["numa"]
        loose = [
            (local, each)
            for local, each in enumerate(self._bindings)
            if each.gpu is None and (each.numa == numa or (each.numa is None and node is self._nodes[0]))
        ]
        rows = max(_rows(node), len(loose), 2)
        height = rows * _ROW + _PAD
        self._back.append(
            f'<rect x="{_PAD}" y="{top}" width="{self._right - _PAD}" height="{height}" rx="10" '
            'fill="#f1f5f9"/>'
        )
        middle = self._children(node, 0, 2 * _PAD + _NODE_WIDTH, top + (height - _rows(node) * _ROW) / 2)
        middle = min(max(middle, top + 34), top + height - 34)
        self._box(2 * _PAD, middle, _NODE_WIDTH, 52, "cpu")
        self._text(2 * _PAD + _NODE_WIDTH / 2, middle - 10, node.title, size=15, bold=True, anchor="middle")
        self._text(2 * _PAD + _NODE_WIDTH / 2, middle + 11, node.detail, size=11, anchor="middle", most=30)
        for row, (local, binding) in enumerate(loose):
            self._badge(top + _PAD / 2 + (row + 0.5) * _ROW, [local], binding, numa)
        return top + height

    def _children(self, parent: Branch, level: int, x: float, top: float) -> float:
        """Draw what hangs below `parent`, whose box ends at `x`, and return the height for that box."""
        middles, y = [], top
        for child in parent.children:
            if child.children:
                left = self._switch_x(level)
                middle = self._children(child, level + 1, left + _SWITCH_WIDTH, y)
                self._box(left, middle, _SWITCH_WIDTH, 38, "switch")
                self._text(left + _SWITCH_WIDTH / 2, middle - 7, "PCIe switch", size=12, anchor="middle")
                self._text(
                    left + _SWITCH_WIDTH / 2,
                    middle + 9,
                    child.detail,
                    size=10,
                    colour=_FAINT,
                    anchor="middle",
                )
            else:
                left, middle = self._device_x, y + _ROW / 2
                self._device(child, middle)
            self._line(f"M{x + 16:g} {middle:g}H{left}", _WIRES)
            self._text(left - 6, middle - 7, child.link, size=10, colour=_FAINT, anchor="end")
            middles.append(middle)
            y += _rows(child) * _ROW
        if not middles:
            return top + _ROW / 2
        centre = (middles[0] + middles[-1]) / 2
        self._line(f"M{x:g} {centre:g}h16M{x + 16:g} {middles[0]:g}V{middles[-1]:g}", _WIRES)
        return centre

    def _device(self, device: Branch, y: float) -> None:
        self._box(self._device_x, y, _DEVICE_WIDTH, _BOX, "fault" if device.faulty else device.kind)
        self._text(self._device_x + 10, y, device.title, bold=True, most=17)
        self._text(self._rank_x - 10, y, device.detail, size=11, colour=_FAINT, anchor="end")
        if device.kind != "gpu":
            return
        ranks = [local for local, each in enumerate(self._bindings) if each.gpu == device.detail]
        if ranks:
            self._line(f"M{self._rank_x} {y:g}h14", _COLOURS["rank"][1])
            cpus = tuple(cpu for local in ranks for cpu in self._bindings[local].cpus)
            merged = replace(self._bindings[ranks[0]], cpus=cpus)
            self._badge(y, ranks, merged, self._graph.nodes[device.node]["numa"])
        self._gpu_rows[device.node] = self._rank_x + (_RANK_WIDTH if ranks else 0), y

    def _badge(self, y: float, ranks: list[int], binding: Binding, numa: int) -> None:
        astray = binding.numa not in (None, numa) and numa >= 0
        words = [f"on NUMA {binding.numa}!"] * astray
        words += [f"CPUs {brief_cpulist(binding.cpus)}"] * bool(binding.cpus)
        words += [", ".join(binding.nics[:2]) + ", ..." * bool(binding.nics[2:])] * bool(binding.nics)
        self._box(self._rank_x + 14, y, _RANK_WIDTH - 14, _BOX, "fault" if astray else "rank", radius=13)
        label = f"rank {format_cpulist(ranks)}"
        self._text(self._rank_x + 26, y, label, size=12, bold=True, colour=_COLOURS["rank"][1], most=12)
        indent = 36 + 8 * min(max(len(label), 7), 12)
        self._text(
            self._rank_x + indent, y, "  ·  ".join(words), size=11, most=(_RANK_WIDTH - indent) * 10 // 55
        )

    def _fabric(self) -> tuple[float, list[str]]:
        """GPU-to-GPU links, right of the panels. Returns their width, and words for the heading."""
        direct: dict[tuple[str, str], float] = {}
        switched, kinds = [], set()
        for source, target, link in self._graph.edges(data=True):
            if link["kind"] in FABRIC and source in self._gpu_rows:
                if target == NVSWITCH:
                    switched.append(source)
                elif target in self._gpu_rows:
                    direct[min(source, target), max(source, target)] = link["bandwidth"]
                else:
                    continue
                kinds.add(FABRIC_NAMES[link["kind"]])
        name = " and ".join(sorted(kinds))
        everyone = sorted(self._gpu_rows)
        if (
            len(everyone) > 2
            and len(set(direct.values())) == 1
            and direct.keys() >= set(combinations(everyone, 2))
        ):
            return self._bar(everyone, f"{name} mesh"), [f"{name} between every pair"]
        width = self._bar(switched, "NVSwitch") if switched else 0
        words = ["NVLink through switches"] * bool(switched) + [f"{name} arcs, thicker where wider"] * bool(
            direct
        )
        return max(width, self._arcs(direct)), words

    def _lead(self, gpu: str, to: float) -> float:
        x, y = self._gpu_rows[gpu]
        self._line(f"M{x:g} {y:g}H{to:g}", _FABRIC, 2)
        return y

    def _bar(self, gpus: list[str], label: str) -> float:
        x = self._right + 14
        rows = [self._lead(gpu, x) for gpu in gpus]
        middle, height = (min(rows) + max(rows)) / 2, max(max(rows) - min(rows) + _BOX, 90)
        self._front.append(
            f'<rect x="{x}" y="{middle - height / 2:g}" width="30" height="{height:g}" rx="8" '
            f'fill="{_FABRIC}"/><g transform="rotate(90 {x + 15} {middle:g})">'
        )
        self._text(x + 15, middle, label, size=14, bold=True, colour="#ffffff", anchor="middle")
        self._front.append("</g>")
        return 44

    def _arcs(self, pairs: dict[tuple[str, str], float]) -> float:
        reach, x = 0.0, self._right + 6
        for gpu in sorted({gpu for pair in pairs for gpu in pair}):
            self._front.append(f'<circle cx="{x}" cy="{self._lead(gpu, x):g}" r="4" fill="{_FABRIC}"/>')
        for (one, other), bandwidth in pairs.items():
            low, high = sorted((self._gpu_rows[one][1], self._gpu_rows[other][1]))
            bulge = 12 + (high - low) / 5
            arc = f"M{x} {low:g}A{bulge:g} {(high - low) / 2:g} 0 0 1 {x} {high:g}"
            self._line(arc, _FABRIC, round(0.4 + 3.2 * bandwidth / max(pairs.values()), 1))
            reach = max(reach, bulge + 8)
        return reach

    def _line(self, path: str, colour: str, width: float = 1.5) -> None:
        self._back.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>')

    def _box(self, x: float, middle: float, width: int, height: int, kind: str, radius: int = 5) -> None:
        fill, edge = _COLOURS[kind]
        self._front.append(
            f'<rect x="{x:g}" y="{middle - height / 2:g}" width="{width}" height="{height}" rx="{radius}" '
            f'fill="{fill}" stroke="{edge}"/>'
        )

    def _text(
        self,
        x: float,
        middle: float,
        text: str,
        *,
        size: int = 13,
        bold: bool = False,
        colour: str = _INK,
        anchor: str = "start",
        most: int = 120,
    ) -> None:
        shown = text if len(text) <= most else text[: most - 1] + "…"
        weight = ' font-weight="bold"' if bold else ""
        self._front.append(
            f'<text x="{x:g}" y="{middle + size * 0.35:.1f}" font-size="{size}" fill="{colour}" '
            f'text-anchor="{anchor}"{weight}>{_safe(shown)}</text>'
        )


def _safe(text: str) -> str:
    return escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
