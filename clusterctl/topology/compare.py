"""How machines differ, and which of many are the odd ones."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from clusterctl.model.units import format_cpulist
from clusterctl.topology import links
from clusterctl.topology.element import INTEGER, Element, normal_busid, parse_mask, pci_kind
from clusterctl.topology.machine import INCIDENTAL, Machine

_Facts = dict[str, dict[str, str]]  # subject: attribute: value

_IDS = ("busid", "numaid", "name")
_ABSENT = "absent"
_NO_NODE = "NUMA node -1"
_UNKNOWN = {
    "link_width": ("0", "255"),
    "link_speed": ("blank", "unknown", "unknown speed"),
    "speed": ("0", "-1"),
    "NUMA node": ("-1",),
    "parent": (_NO_NODE.lower(),),
}


@dataclass(frozen=True, slots=True)
class Difference:
    subject: str  # such as "GPU 0000:3b:00.0"
    attribute: str | None  # None: one of the two lacks the subject
    expected: str
    found: str


@dataclass(frozen=True, slots=True)
class LikeMachines:
    members: tuple[str, ...]
    differences: tuple[Difference, ...]  # from the first group


def group(machines: Mapping[str, Machine]) -> list[LikeMachines]:
    """Machines with the same topology together, the largest group first; ties keep their order."""
    equal: dict[str, list[str]] = {}
    for name, machine in machines.items():
        key = repr(sorted((subject, sorted(values.items())) for subject, values in _facts(machine).items()))
        equal.setdefault(key, []).append(name)
    groups: list[list[str]] = []
    # A group is compared by its first member. Dumps leave most unknown, so they come last.
    for names in sorted(equal.values(), key=lambda each: _is_dump(machines[each[0]])):
        like = (each for each in groups if not between(machines[each[0]], machines[names[0]]))
        if found := next(like, None):
            found += names
        else:
            groups.append(list(names))
    order = {name: place for place, name in enumerate(machines)}
    groups = sorted(
        (sorted(each, key=order.__getitem__) for each in groups),
        key=lambda each: (-len(each), order[each[0]]),
    )
    return [
        LikeMachines(tuple(names), between(machines[groups[0][0]], machines[names[0]])) for names in groups
    ]


def group_by_file(name: str, file: Machine, hosts: Mapping[str, Machine]) -> list[LikeMachines]:
    """The file first, with the hosts that agree with it; then hosts that differ from it in the same way."""
    groups: dict[tuple[Difference, ...], list[str]] = {(): [name]}
    for host, machine in hosts.items():
        groups.setdefault(between(file, machine), []).append(host)
    return [LikeMachines(tuple(members), differences) for differences, members in groups.items()]


def between(one: Machine, other: Machine) -> tuple[Difference, ...]:
    """Two live hosts are compared in full. With a file, a value that is unknown is no difference."""
    if one.from_matrix != other.from_matrix:
        one.need_busids()
        other.need_busids()
    expected, found = _facts(one), _facts(other)
    if one.state and other.state:
        return _differences(expected, found)
    _drop_unknown(expected, found)
    _drop_unknown(found, expected)
    if not other.state and _is_dump(one) == _is_dump(other):
        return _differences(expected, found)
    if _is_dump(one) or _is_dump(other):
        _drop_unused(one, expected, other, found)
    _drop_layout(expected, found)
    return tuple(
        each
        for each in _differences(expected, found)
        if not each.attribute or _ABSENT not in (each.expected, each.found)
    )


def _is_dump(machine: Machine) -> bool:
    """Only the library writes these attributes."""
    return any({"host_hash", "maxconn", "guid"} & each.attrs.keys() for each, _ in machine.root.walk())


def _drop_unknown(facts: _Facts, other: _Facts) -> None:
    """Take out of both sides what `facts` gives as unknown, or as the library's default."""
    if _NO_NODE in facts and _NO_NODE not in other:
        nodes = [each for each in other if each.startswith("NUMA node ") and each not in facts]
        unnamed = facts.pop(_NO_NODE)
        for node in nodes:
            facts[node] = other[node] | {name: value for name, value in unnamed.items() if name != "CPUs"}
    for subject, values in facts.items():
        for name, value in list(values.items()):
            socket_default = (name, value) == ("speed", "10000") and values.get("port") == "0"
            if socket_default or value.lower() in _UNKNOWN.get(name, ()):
                del values[name]
                other.get(subject, {}).pop(name, None)


def _drop_unused(one: Machine, expected: _Facts, other: Machine, found: _Facts) -> None:
    """A dump has only the ports that the job used, under the library's own numbers and names."""
    for machine, facts, rest in ((one, expected, found), (other, found, expected)):
        for nic in machine.nics:
            subject = f"NIC {nic.name}"
            values = facts.get(subject, {})
            values.pop("dev", None)
            if nic.devices != [nic.name]:  # fused ports, or the data-direct path
                for name in (nic.name, *nic.devices):
                    facts.pop(f"NIC {name}", None)
                    rest.pop(f"NIC {name}", None)
            elif not (nic.verbs and nic.active):
                values.pop("parent", None)
                if subject not in rest:
                    facts.pop(subject, None)
    for facts, rest in ((expected, found), (found, expected)):
        for kind in ("card ", "switch ", "NUMA node "):
            parents = {values.get("parent") for values in facts.values()}
            for subject in [each for each in facts if each.startswith(kind) and each not in parents]:
                if subject not in rest:
                    del facts[subject]


def _drop_layout(expected: _Facts, found: _Facts) -> None:
    """NCCL fills a file's gaps from the host, and keeps the file's switches, which may be invented."""
    for facts in (expected, found):
        for subject in [each for each in facts if each.startswith("switch ")]:
            del facts[subject]
        for subject, values in facts.items():
            if not subject.startswith("NIC "):
                values.pop("parent", None)
    cards = {values.get("parent") for subject, values in expected.items() if subject.startswith("NIC ")}
    for subject, values in list(found.items()):
        parent = values.get("parent", "")
        if subject.startswith("NIC ") and parent in expected and parent not in cards:
            del found[subject]  # the file leaves this card's names to the host


def _differences(expected: _Facts, found: _Facts) -> tuple[Difference, ...]:
    differences = []
    for subject in expected | found:
        if subject not in found or subject not in expected:
            sides = ["present" if subject in each else _ABSENT for each in (expected, found)]
            differences.append(Difference(subject, None, *sides))
            continue
        for name in expected[subject] | found[subject]:
            sides = [each[subject].get(name, _ABSENT) for each in (expected, found)]
            if sides[0] != sides[1]:
                differences.append(Difference(subject, name, *sides))
    return tuple(differences)


def _facts(machine: Machine) -> _Facts:
    facts: _Facts = {}
    subjects: dict[int, str] = {}
    seen: Counter[str] = Counter()
    for element, above in machine.root.walk():
        owner = subjects[id(above[-1])] if above else ""
        subject = _subject(element, machine.rccl)
        if subject is None:  # a gpu, nic or link belongs to the pci element around it
            subjects[id(element)] = owner
            facts[owner].update(_part(element, facts[owner]))
            continue
        seen[subject] += 1
        subject += f" ({seen[subject]})" if seen[subject] > 1 else ""
        subjects[id(element)] = subject
        facts[subject] = _values(element)
        if len(above) > 1:
            facts[subject]["parent"] = owner
        if len(above) > 1 and element.tag == "pci":
            facts[subject]["NUMA node"] = above[1].get("numaid")
    _add_state(machine, facts)
    return facts


def _subject(element: Element, rccl: bool) -> str | None:
    if element.tag == "pci":
        kind = {"gpu": "GPU", "nic": "card"}.get(pci_kind(element, rccl=rccl), "switch")
        return f"{kind} {element.busid}"
    names = {
        "system": "system",
        "cpu": f"NUMA node {element.get('numaid')}",
        "net": f"NIC {element.get('name')}",
    }
    return names.get(element.tag)


def _part(element: Element, held: Mapping[str, str]) -> dict[str, str]:
    if "count" not in element.attrs and "target" not in element.attrs:
        return _values(element)
    name = f"{element.tag} to {normal_busid(element.get('target')) or 'its CPU'}"
    speed = f" x {element.get('bw')} MB/s" if element.get("bw") else ""
    return {name: " + ".join(filter(None, (held.get(name), f"{element.number('count', 1)}{speed}")))}


def _values(element: Element) -> dict[str, str]:
    values = {}
    for name, value in element.attrs.items():
        if name == "affinity":
            values["CPUs"] = format_cpulist(parse_mask(value)) or "none"
        elif name == "link_speed":
            values[name] = (
                f"Gen{generation}" if (generation := links.pci_generation(value)) else value or "blank"
            )
        elif name not in INCIDENTAL and name not in _IDS:
            values[name] = value.lower() if INTEGER.fullmatch(value) else value
    return values


def _add_state(machine: Machine, facts: _Facts) -> None:
    if machine.state is None:
        return
    for port in machine.state.ports:
        if port.verbs and f"NIC {port.name}" in facts:
            facts[f"NIC {port.name}"]["state"] = port.state
    widths = {link.busid: link.width for link in machine.state.links}
    for subject, values in facts.items():
        if (busid := subject.rpartition(" ")[2]) in widths:
            values["trained width"] = str(widths[busid])
    for node in machine.state.nodes:
        if f"NUMA node {node.id}" in facts:
            facts[f"NUMA node {node.id}"]["memory"] = "yes" if node.has_memory else "none"
