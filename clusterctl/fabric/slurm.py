"""Slurm's topology.conf and topology.yaml, and what `scontrol show topology` prints."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import networkx

from clusterctl.fabric.model import Cable, Fabric, NicPort, Switch
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import expand_hosts, fold

MAX_HOSTS = 200_000
MAX_YAML_BYTES = 1 << 20
_KINDS = {"switchname": "switch", "blockname": "block", "ringname": "ring"}
_ENTRY = re.compile(r"(?i)\s(?=(?:switch|block|ring)name\s*=)")
YAML_START = r"^[ \t]*+-\s+(?:topology|cluster_default|tree|block|ring|flat)\s*:"  # generators sort the keys
_YAML_KINDS = {"tree": ("switches", "switch"), "block": ("blocks", "block"), "ring": ("rings", "ring")}


class _Listing(NamedTuple):
    where: str
    kind: str  # switch, block or ring
    name: str
    nodes: str
    children: str

    def merged(self, other: "_Listing") -> "_Listing":
        nodes, children = (
            ",".join(filter(None, lists))
            for lists in ((self.nodes, other.nodes), (self.children, other.children))
        )
        return self._replace(nodes=nodes, children=children)


def _statements(text: str, source: str) -> Iterator[tuple[str, str]]:
    """Each with its place. Pasting may have put several on one line."""
    for number, line in enumerate(re.sub(r"\\[ \t]*\n", "", text).split("\n"), 1):
        for statement in _ENTRY.split(line.partition("#")[0].replace(", ", ",")):
            yield f"{source}:{number}", statement


def read_conf(text: str, source: str) -> Fabric:
    entries, ends_whole = [], text.endswith("\n")
    for where, statement in _statements(text, source):
        words = "=".join(part.strip() for part in statement.split("=")).split()
        pairs = [word.partition("=") for word in words]
        values = {key.lower(): value.strip('",' if ends_whole else '"') for key, _, value in pairs}
        key = next(iter(values), "")
        if key == "include":
            raise InputError(
                "Include is not followed", where=where, hint="save `scontrol show topology` instead"
            )
        if key in _KINDS:
            nodes, children = (values.get(name, "").replace("(null)", "") for name in ("nodes", "switches"))
            if not values[key] or not all(equals for _, equals, _ in pairs):
                raise InputError("expected only NAME=VALUE words", where=where)
            if values.get("level", "0") != "0":  # scontrol repeats the hosts of the switches below
                nodes = ""
            entries.append(_Listing(where, _KINDS[key], values[key], nodes, children))
        elif key in ("nodes", "switches") or (
            entries and key != "blocksizes" and re.match("switch|block", key)
        ):
            raise InputError(f"'{words[0][:80]}' is not a line of topology.conf", where=where)
    return _fabric(entries, source, ends_whole)


def read_yaml(text: str, source: str) -> Fabric:
    """The default tree, or else the first, and any that have other hosts. Blocks give the NVLink domains."""
    import yaml

    if len(text) > MAX_YAML_BYTES:
        raise InputError("topology.yaml is over the size limit of 1M", where=source)
    try:
        start = re.search(YAML_START, text, re.MULTILINE)
        topologies = yaml.load(text[start.start() if start else 0 :], yaml.BaseLoader)
        topologies.sort(key=lambda each: each.get("cluster_default", "").lower() != "true")
        found = [
            [list(_yaml_entries(each[kind], kind, source)) for each in topologies if kind in each]
            for kind in _YAML_KINDS
        ]
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"this is not valid YAML: {' '.join(str(error).split())[:200]}", where=source
        ) from None
    except (AttributeError, KeyError, TypeError):
        hint = "expected a list of topologies, each with `tree: {switches: [{switch, nodes or children}]}`"
        raise InputError("this is not a whole topology.yaml", where=source, hint=hint) from None
    entries, hosts = [], set[str]()
    for alternatives in found:
        entries += _disjoint(alternatives, hosts)
    fabric = _fabric(entries, source, text.endswith("\n"))
    if left := hosts - fabric.hosts.keys() - fabric.domains.keys():
        return replace(fabric, notes=(f"left out {fold(left)}, which only another topology has",))
    return fabric


def _yaml_entries(topology: Any, kind: str, source: str) -> Iterator[_Listing]:
    members, key = _YAML_KINDS[kind]
    for each in topology[members]:
        lists = each.get("nodes", ""), each.get("children", "")
        nodes, children = (value.strip() if isinstance(value, str) else ",".join(value) for value in lists)
        yield _Listing(source, key, each[key].strip(), nodes, children)


def _disjoint(topologies: Sequence[Sequence[_Listing]], every_host: set[str]) -> list[_Listing]:
    """Partitions may each have a topology, and share switches. One that repeats a host is another view."""
    kept: list[_Listing] = []
    seen: set[str] = set()
    listed = 0
    for entries in topologies:
        hosts: set[str] = set()
        for entry in entries:
            hosts.update(names := _names(entry.nodes, entry))
            if (listed := listed + len(names)) > 3 * MAX_HOSTS:
                raise InputError(f"the file passes the limit of {MAX_HOSTS} hosts", where=entry.where)
        every_host |= hosts
        if seen.isdisjoint(hosts):
            seen |= hosts
            places = {entry.name: place for place, entry in enumerate(kept)}
            for entry in entries:
                if entry.name in places:
                    kept[places[entry.name]] = kept[places[entry.name]].merged(entry)
                else:
                    kept.append(entry)
    return kept


def _fabric(entries: Sequence[_Listing], source: str, ends_whole: bool) -> Fabric:
    """Slurm names hosts and not their NICs. Without a tree, each block or ring stands for a leaf."""
    tree = [each for each in entries if each.kind == "switch"] or entries
    padded = tree and tree[-1].kind == "block" and ends_whole  # empty blocks fill up a power of two
    if tree and not (tree[-1].nodes or tree[-1].children or padded):
        message = f"{tree[-1].name} has no nodes and no switches"
        raise InputError(message, where=tree[-1].where, hint="is the file cut short?")
    empty = {each.name for each in tree if not (each.nodes or each.children)}
    switches: dict[str, Switch] = {}
    for entry in tree:
        if entry.name in switches:
            raise InputError(f"{entry.name} is defined twice", where=entry.where)
        switches[entry.name] = Switch(entry.name)
    cables, nics = [], dict[str, int]()
    for entry in tree:
        switch = switches[entry.name]
        for child in dict.fromkeys(_names(entry.children, entry)):
            if child not in switches:
                raise InputError(
                    f"the switch {child} is not defined", where=entry.where, hint="is the file cut short?"
                )
            cables += [] if child in empty else [Cable(switch, switches[child])]
        for host in _names(entry.nodes, entry):
            count = nics[host] = nics.get(host, 0) + 1
            cables.append(Cable(switch, NicPort("nic" if count == 1 else f"nic{count}", host)))
        if len(cables) > MAX_HOSTS:
            raise InputError(f"the file passes the limit of {MAX_HOSTS} hosts and switches", where=source)
    if not nics:
        raise InputError("the file puts no host under a switch, a block or a ring", where=source)
    if not networkx.is_directed_acyclic_graph(
        networkx.DiGraph((each.switch, each.peer) for each in cables if isinstance(each.peer, Switch))
    ):
        raise InputError("a switch is listed below itself", where=source)
    return Fabric(source, cables, _domains(entries))


def _domains(entries: Sequence[_Listing]) -> dict[str, str]:
    domains: dict[str, str] = {}
    listed = 0
    for entry in (each for each in entries if each.kind == "block"):
        hosts = _names(entry.nodes, entry)
        if (listed := listed + len(hosts)) > MAX_HOSTS:
            raise InputError(f"the blocks pass the limit of {MAX_HOSTS} hosts", where=entry.where)
        domains |= dict.fromkeys(hosts, entry.name)
    return domains


def _names(hostlist: str, entry: _Listing) -> list[str]:
    try:
        return expand_hosts(hostlist) if hostlist else []
    except InputError as error:
        raise InputError(error.message, where=entry.where, hint=error.hint) from None
