"""Slurm's topology.conf and topology.yaml, and what `scontrol show topology` prints."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import networkx

from clusterctl.fabric.model import Cable, Fabric, NicPort, Switch
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import expand_hosts

MAX_HOSTS = 200_000
MAX_YAML_BYTES = 1 << 20
_KINDS = {"switchname": "switch", "blockname": "block", "ringname": "ring"}
_YAML_KINDS = {"tree": ("switches", "switch"), "block": ("blocks", "block"), "ring": ("rings", "ring")}


class _Listing(NamedTuple):
    where: str
    kind: str  # switch, block or ring
    name: str
    nodes: str
    children: str


def read_conf(text: str, source: str) -> Fabric:
    entries = []
    for number, line in enumerate(re.sub(r"\\[ \t]*\n", "", text).split("\n"), 1):
        words = "=".join(part.strip() for part in line.partition("#")[0].split("=")).split()
        pairs = [word.partition("=") for word in words]
        values = {key.lower(): value.strip('"') for key, _, value in pairs}
        key, where = next(iter(values), ""), f"{source}:{number}"
        if key == "include":
            raise InputError(
                "Include is not followed", where=where, hint="save `scontrol show topology` instead"
            )
        if key in _KINDS:
            nodes, children = (values.get(name, "").replace("(null)", "") for name in ("nodes", "switches"))
            if not values[key] or not all(equals for _, equals, _ in pairs):
                raise InputError("expected only NAME=VALUE words", where=where)
            entries.append(_Listing(where, _KINDS[key], values[key], nodes, children))
        elif key in ("nodes", "switches") or (
            entries and key != "blocksizes" and re.match("switch|block", key)
        ):
            raise InputError(f"'{words[0][:80]}' is not a line of topology.conf", where=where)
    return _fabric(entries, source)


def read_yaml(text: str, source: str) -> Fabric:
    """The cluster's default tree, or else the first. Blocks give the NVLink domains."""
    import yaml

    if len(text) > MAX_YAML_BYTES:
        raise InputError("topology.yaml is over the size limit of 1M", where=source)
    try:
        start = re.search(r"(?m)^[ \t]*-\s+topology\s*:", text)
        topologies = yaml.load(text[start.start() if start else 0 :], yaml.BaseLoader)
        topologies.sort(key=lambda each: each.get("cluster_default", "").lower() != "true")
        entries = [entry for kind in _YAML_KINDS for entry in _yaml_entries(topologies, kind, source)]
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"this is not valid YAML: {' '.join(str(error).split())[:200]}", where=source
        ) from None
    except (AttributeError, KeyError, TypeError):
        hint = "expected a list of topologies, each with `tree: {switches: [{switch, nodes or children}]}`"
        raise InputError("this is not a whole topology.yaml", where=source, hint=hint) from None
    return _fabric(entries, source)


def _yaml_entries(topologies: Sequence[Any], kind: str, source: str) -> Iterator[_Listing]:
    members, key = _YAML_KINDS[kind]
    for topology in [each for each in topologies if kind in each][:1]:
        for each in topology[kind][members]:
            lists = each.get("nodes", ""), each.get("children", "")
            nodes, children = (
                value.strip() if isinstance(value, str) else ",".join(value) for value in lists
            )
            yield _Listing(source, key, each[key].strip(), nodes, children)


def _fabric(entries: Sequence[_Listing], source: str) -> Fabric:
    """Slurm names hosts and not their NICs. Without a tree, each block or ring stands for a leaf."""
    tree = [each for each in entries if each.kind == "switch"] or entries
    if tree and not (tree[-1].nodes or tree[-1].children):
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
        for child in _names(entry.children, entry):
            if child not in switches:
                raise InputError(
                    f"the switch {child} is not defined", where=entry.where, hint="is the file cut short?"
                )
            cables += [] if child in empty else [Cable(switch, switches[child])]
        for host in () if entry.children else _names(entry.nodes, entry):  # scontrol repeats them above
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
