"""The element tree of a topology file, its values as NCCL and RCCL read them, and how its gaps are filled."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

BUSID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]")
INTEGER = re.compile(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,16})|(0[0-7]{0,20})|([0-9]{1,18}))")

# Which children the libraries read. Any other element is skipped with all that it holds.
CHILDREN = {
    "system": ("cpu",),
    "cpu": ("pci", "nic"),
    "pci": ("pci", "gpu", "nic", "pcilink"),
    "gpu": ("nvlink", "c2c", "xgmi", "hccs"),
    "nic": ("net",),
    "graphs": ("graph",),
    "graph": ("channel",),
    "channel": ("gpu", "net"),
}


@dataclass(slots=True)
class Element:
    """A tag with its attributes. A Machine's tree is never changed: work on a `copy`."""

    tag: str
    attrs: dict[str, str] = field(default_factory=dict)
    children: list[Element] = field(default_factory=list)
    line: int | None = field(default=None, compare=False)

    def get(self, name: str) -> str:
        return self.attrs.get(name, "")

    def number(self, name: str, default: int = 0) -> int:
        value = parse_integer(self.get(name))
        return default if value is None else value

    @property
    def busid(self) -> str:
        return normal_busid(self.get("busid"))

    def all(self, tag: str) -> list[Element]:
        return [child for child in self.children if child.tag == tag]

    def first(self, tag: str) -> Element | None:
        return next((child for child in self.children if child.tag == tag), None)

    def walk(self, above: tuple[Element, ...] = ()) -> Iterator[tuple[Element, tuple[Element, ...]]]:
        """Each element in file order, with its ancestors from the root down."""
        yield self, above
        for child in self.children:
            yield from child.walk((*above, self))

    def find(self, tag: str) -> list[Element]:
        return [each for each, _ in self.walk() if each.tag == tag]

    def copy(self) -> Element:
        return Element(self.tag, dict(self.attrs), [child.copy() for child in self.children], self.line)


def parse_integer(text: str) -> int | None:
    """As C's strtol with base 0, which stops at the first stray character."""
    match = INTEGER.match(text)
    if not match:
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    value = int(hexadecimal, 16) if hexadecimal else int(octal, 8) if octal else int(decimal)
    return -value if sign == "-" else value


def normal_busid(text: str) -> str:
    """Lower case, with the four-digit domain that lspci may omit and nvidia-smi pads to eight."""
    busid = text.strip().lower()
    if busid.count(":") == 1:
        busid = "0000:" + busid
    return busid[4:] if len(busid) == 16 and busid.startswith("0000") else busid


def class_kind(code: str, *, rccl: bool) -> str:
    """What a PCI class code means to the library."""
    if code.startswith("0x03") or (rccl and code.startswith("0x120000")):
        return "gpu"
    if code.startswith("0x02"):
        return "nic"
    return {"0x068000": "nvswitch", "0x068001": "cpu"}.get(code[:8], "switch")


def pci_kind(pci: Element, *, rccl: bool) -> str:
    """A gpu or nic child outranks the class."""
    return next((tag for tag in ("gpu", "nic") if pci.first(tag)), class_kind(pci.get("class"), rccl=rccl))


def parse_mask(text: str) -> tuple[int, ...]:
    """The CPUs of 32-bit hex words, highest first. NCCL stops at any other character."""
    match = re.match(r"[0-9a-fA-F,]*", text)
    words = match[0].split(",")[-256:] if match else []
    values = [int(word[-8:] or "0", 16) for word in reversed(words)]
    return tuple(
        32 * index + bit for index, value in enumerate(values) for bit in range(32) if value >> bit & 1
    )


def format_mask(cpus: Iterable[int]) -> str:
    value = sum(1 << cpu for cpu in set(cpus))
    shifts = range(0, max(value.bit_length(), 1), 32)
    return ",".join(f"{value >> shift & 0xFFFFFFFF:08x}" for shift in reversed(shifts))


UNNAMED = "nic@"
FROM_MATRIX = "nvidia_smi"  # an attribute on a root that was built from nvidia-smi's table
ASSUMED = "assumed"  # an attribute on the completed tree: which of the element's values are guesses

_DEFAULTS = {"gpu": {"gdr": 1, "sm": 80}, "net": {"gdr": 1, "speed": 400000}}


def complete(root: Element, *, rccl: bool) -> tuple[Element, tuple[str, ...]]:
    """A tree that can be modelled, and all that was assumed for it.

    Cloud files are skeletons, which NCCL fills from the host. Without the host we guess, and say so.
    """
    tree = root.copy()
    assumed = set(_keep_one_host(tree))
    assumed.update(_prune(tree, rccl, set()))
    for pci in tree.find("pci"):
        assumed.update(_fill_leaf(pci, rccl))
    for element, above in tree.walk():
        if element.tag == "net" and not element.get("name"):
            element.attrs["name"] = UNNAMED + (above[-2].busid or f"numa{above[1].number('numaid')}")
            assumed.add("net.name from its bus id")
    assumed.update(_number_nodes(tree))
    for tag in ("gpu", "net"):
        assumed.update(_number_devices(tree, tag))
        for element in tree.find(tag):
            assumed.update(_fill_values(element))
    return tree, tuple(sorted(assumed))


def was_assumed(element: Element, name: str) -> bool:
    return name in element.get(ASSUMED).split()


def _assume(element: Element, name: str, value: int) -> None:
    element.attrs[name] = str(value)
    element.attrs[ASSUMED] = f"{element.get(ASSUMED)} {name}".strip()


def _lacks(element: Element, name: str) -> bool:
    return parse_integer(element.get(name)) is None


def _keep_one_host(tree: Element) -> Iterator[str]:
    """A multi-node NVLink dump holds several hosts, whose bus ids repeat."""
    hosts = list(dict.fromkeys(cpu.get("host_hash") for cpu in tree.all("cpu") if cpu.get("host_hash")))
    busids = [pci.busid for pci in tree.find("pci") if pci.first("gpu")]
    if len(hosts) > 1 and len(set(busids)) < len(busids):
        tree.children = [cpu for cpu in tree.children if cpu.get("host_hash") in ("", hosts[0])]
        yield f"only the first of {len(hosts)} hosts is read"


def _prune(element: Element, rccl: bool, gpus: set[str]) -> Iterator[str]:
    """Leave out what the library would never look at."""
    allowed = set(CHILDREN.get(element.tag, ())) - ({"nvlink", "c2c", "pcilink"} if rccl else {"xgmi"})
    if element.tag == "pci":
        kind = pci_kind(element, rccl=rccl)
        allowed &= {"pci", "pcilink"} if kind == "switch" else {kind}
        if kind != "switch" and element.first("pci"):
            yield f"devices below the {kind} {element.busid} are left out, as the library does"
    children, element.children = element.children, []
    for child in children:
        if child.tag not in allowed or (child.tag == "gpu" and element.children):
            continue
        if child.tag == "net" and not rccl and child.number("net", 1) == 0:
            child.tag = "unused-net"  # keeps its card from being taken for an empty leaf
        if child.tag == "pci" and pci_kind(child, rccl=rccl) == "gpu":
            if not child.busid or child.busid in gpus:
                yield f"a GPU with a missing or repeated bus id is left out (line {child.line})"
                continue
            gpus.add(child.busid)
        element.children.append(child)
        yield from _prune(child, rccl, gpus)


def _fill_leaf(pci: Element, rccl: bool) -> Iterator[str]:
    kind = pci_kind(pci, rccl=rccl)
    if kind not in ("gpu", "nic"):
        return
    if "class" not in pci.attrs:
        pci.attrs["class"] = "0x030200" if kind == "gpu" else "0x020000"
        yield "pci.class from its child"
    if not pci.children:
        pci.children.append(Element(kind, line=pci.line))
        if kind == "gpu":
            yield "<gpu> added under each empty class 0x03 leaf"
    if kind == "nic" and not any(nic.children for nic in pci.children):
        pci.children[0].children.append(Element("net", {"name": UNNAMED + pci.busid}, line=pci.line))
        yield '<net name="nic@BUSID"> added under each empty class 0x02 leaf'


def _unused(elements: list[Element], name: str) -> Iterator[int]:
    taken = {each.number(name, -1) for each in elements}
    return (number for number in count() if number not in taken)


def _number_nodes(tree: Element) -> Iterator[str]:
    free = _unused(tree.children, "numaid")
    for cpu in tree.children:
        if _lacks(cpu, "numaid"):
            _assume(cpu, "numaid", next(free))
            yield f"cpu.numaid={cpu.get('numaid')}"


def _number_devices(tree: Element, tag: str) -> Iterator[str]:
    depth = -1 if tag == "gpu" else -2
    placed = [(above[depth].busid, each) for each, above in tree.walk() if each.tag == tag]
    free = _unused([each for _, each in placed], "dev")
    for _, element in sorted(placed, key=lambda pair: pair[0]):
        if _lacks(element, "dev"):
            _assume(element, "dev", next(free))
            yield f"{tag}.dev in bus-id order"


def _fill_values(element: Element) -> Iterator[str]:
    for name, value in _DEFAULTS[element.tag].items():
        if _lacks(element, name):
            _assume(element, name, value)
            yield f"{element.tag}.{name}={value}"
    if element.tag == "gpu" and _lacks(element, "rank"):
        _assume(element, "rank", element.number("dev"))
        yield "gpu.rank=dev"
