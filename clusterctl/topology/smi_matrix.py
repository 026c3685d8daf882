"""The table that `nvidia-smi topo -m` prints, as a tree that has the same paths."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from clusterctl.model.errors import InputError
from clusterctl.model.units import parse_cpulist
from clusterctl.topology.element import FROM_MATRIX, Element, format_mask

MAX_DEVICES = 384

_COLOUR = re.compile(r"\x1b?\[\d+m")  # the header is underlined, and a paste often keeps the codes
_CELL = re.compile(r"X|PIX|PXB|PHB|NODE|SYS|SOC|NV\d{1,2}|C2C")
_LEVELS = {"PIX": 0, "PXB": 1, "PHB": 2, "NODE": 2}  # one switch, several, one NUMA node
_MOST_NVLINKS = 18  # of one GPU; a row that adds up to more goes through switches


@dataclass(frozen=True, slots=True)
class _Row:
    name: str
    cells: list[str]
    rest: list[str]  # CPU affinity, NUMA affinity
    line: int

    @property
    def gpu(self) -> bool:
        return self.name.upper().startswith("GPU")


def is_matrix(text: str) -> bool:
    return bool(re.search(r"(?im)^[^\w\n<]*GPU0[\s|,;]+X\b", text))


def read_matrix(text: str, source: str) -> Element:
    rows = _rows(_COLOUR.sub("", text), source)
    names = dict(re.findall(r"(?m)^\W*(NIC\d+):\s*(\S+)", text))
    leaves = [_leaf(rows, index, names) for index in range(len(rows))]
    buses = count(1)

    def switch(children: list[Element]) -> Element:
        return Element("pci", {"busid": f"fffe:{next(buses):02x}:00.0", "class": "0x060400"}, children)

    def branch(members: list[int], level: int) -> Iterator[Element]:
        if level < 0:
            yield from (leaves[each] for each in members)
            return
        for near in _groups(rows, members, level):
            children = list(branch(near, level - 1))
            if level and children[1:]:  # PXB takes a hop between two switches
                children = [each if each.first("pci") else switch([each]) for each in children]
            yield switch(children) if children[1:] else children[0]

    root = Element("system", {"version": "1", FROM_MATRIX: "1"}, line=rows[0].line)
    for place, members in enumerate(_groups(rows, list(range(len(rows))), 2)):
        rest = next((rows[each].rest for each in members if rows[each].rest), [])
        attrs = {"numaid": rest[1]} if rest[1:] and rest[1].isdecimal() else {}
        if rest and re.fullmatch(r"\d{1,4}([-,]\d{1,4})*", rest[0]):
            attrs["affinity"] = format_mask(parse_cpulist(rest[0]))
        root.children.append(Element("cpu", attrs, list(branch(members, 1)), rows[0].line + place))
    return root


def _rows(text: str, source: str) -> list[_Row]:
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        name, *words = re.sub(r"""[|;>"]|,(?!\d+[-,\s])|(?<!\d),""", " ", line).split() or [""]
        size = next((at for at, word in enumerate(words) if not _CELL.fullmatch(word.upper())), len(words))
        cells = [word.upper() for word in words[:size]]
        if "X" in cells and re.fullmatch(r"[\w.-]+", name):
            rows.append(_Row(name, cells, words[size:], number))
    if len(rows) > MAX_DEVICES:
        raise InputError(f"the table has over {MAX_DEVICES} devices, which is the limit", where=source)
    hint = "paste the whole output of `nvidia-smi topo -m` of one host, with no line wrapped"
    for index, row in enumerate(rows):
        if len(row.cells) != len(rows) or row.cells[index] != "X":
            message = (
                f"the row of {row.name} has {len(row.cells)} columns, but the table has {len(rows)} rows"
            )
            raise InputError(message, where=f"{source}:{row.line}", hint=hint)
    if not rows:
        raise InputError("the table has no row that can be read", where=source, hint=hint)
    return rows


def _groups(rows: list[_Row], members: list[int], level: int) -> list[list[int]]:
    """The devices that are at most `level` apart. NVLink hides the PCIe path, but not the CPU affinity."""
    import networkx

    def near(one: _Row, other: int) -> bool:
        if one.cells[other].startswith("NV"):
            return level == 2 and one.rest[:2] == rows[other].rest[:2]
        return _LEVELS.get(one.cells[other], 3) <= level

    graph = networkx.from_dict_of_lists({a: [b for b in members if near(rows[a], b)] for a in members})
    return sorted(sorted(each) for each in networkx.connected_components(graph))


def _busid(index: int) -> str:
    return f"ffff:{index >> 3:02x}:00.{index & 7}"


def _leaf(rows: list[_Row], index: int, names: dict[str, str]) -> Element:
    row = rows[index]
    if not row.gpu:
        device = Element("nic", children=[Element("net", {"name": names.get(row.name, row.name)})])
        return Element("pci", {"busid": _busid(index), "class": "0x020700"}, [device], row.line)
    peers = {_busid(at): int(cell[2:]) for at, cell in enumerate(row.cells) if cell.startswith("NV")}
    targets = [(target, lanes, "0x030200") for target, lanes in peers.items()]
    if sum(peers.values()) > _MOST_NVLINKS:
        targets = [("fffffff:ff:ff.0", max(peers.values()), "0x068000")]
    links = [Element("nvlink", {"target": a, "count": str(b), "tclass": c}) for a, b, c in targets]
    device = Element("gpu", {"dev": row.name[3:]}, links, row.line)
    return Element("pci", {"busid": _busid(index), "class": "0x030200"}, [device], row.line)
