"""Where a fabric comes from: a file of any kind that is read, or else LLDP, Slurm or labels."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from clusterctl.fabric import infiniband, slurm
from clusterctl.fabric.model import Cable, Fabric, NicPort, Switch
from clusterctl.fabric.neighbours import HostCabling, Neighbour, output_of, read_lldp
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Host
from clusterctl.model.text import read_text, reading

MAX_BYTES = 64 << 20
MAX_FILES = 20_000
# Each source's labels, nearest switch first.
SWITCH_LABELS = (
    ("leaf", "spine", "core"),
    tuple(f"fabric.topograph.run/tier-{tier}" for tier in range(4)),
    tuple(f"network.topology.nvidia.com/{tier}" for tier in ("leaf", "spine", "core")),
    tuple(f"topology.k8s.aws/network-node-layer-{layer}" for layer in (4, 3, 2, 1)),
    ("cloud.google.com/gce-topology-subblock", "cloud.google.com/gce-topology-block"),
    ("oci.oraclecloud.com/host.rack_id", "oci.oraclecloud.com/host.network_block_id"),
)
DOMAIN_LABELS = (
    "nvlink",
    "nvidia.com/gpu.clique",
    "accelerator.topograph.run/domain",
    "network.topology.nvidia.com/accelerator",
)
# The first pattern that is found decides.
_READERS = (
    (r'^[ \t]*+(?:switch|ca|hca)\s+\d+\s+"[SH]-', infiniband.read_ibnetdiscover),
    (r"^[ \t]*+(?:SW|CA)\s+\d+\s+\d+\s+0x", infiniband.read_ports),
    (r"\] ==\(", infiniband.read_iblinkinfo),
    (r"^[ \t]*+(?:switch|block|ring)name\s*=", slurm.read_conf),
    (slurm.YAML_START, slurm.read_yaml),
)
_KINDS = (
    "give the output of ibnetdiscover, iblinkinfo, `lldpctl -f json0` or `kubectl get nodes -o json`, "
    "or Slurm's topology.conf or topology.yaml"
)
HOW_TO_TELL = "name a dump with --fabric FILE, run lldpd on the hosts, or give them the labels leaf and spine"


def read_fabric(path: Path) -> Fabric:
    """A folder holds each host's LLDP neighbours, in a file named after the host."""
    with reading(path, "fabric file"):
        files = sorted(path.glob("[!.]*")) if path.is_dir() else None
    if files is None:
        return parse_fabric(read_text(path, "fabric file", MAX_BYTES), str(path))
    if len(files) > MAX_FILES:
        raise InputError(f"the folder passes the limit of {MAX_FILES} files", where=str(path))
    documents = {
        file: _json(read_text(file, "LLDP file", 1 << 20), str(file)) for file in files if file.is_file()
    }
    seen = {_host_of(file.name): list(read_lldp(document)) for file, document in documents.items()}
    return _with_hosts(from_lldp(seen, str(path)))


def parse_fabric(text: str, source: str) -> Fabric:
    text = re.sub(r"(?m)^```.*", "", text.replace("\xa0", " "))  # as pasted from a ticket
    if re.search(r'(?m)^[<>] +(?:\[\d+\]\s+"|\d+ +\d+\[)', text):
        raise InputError(
            "this is a diff or a quotation, not a whole dump",
            where=source,
            hint="to compare two dumps, use `fabric lint NEW --since OLD`",
        )
    for pattern, reader in _READERS:
        if re.search(pattern, text, re.IGNORECASE | re.MULTILINE):
            return reader(text, source)
    if not re.search(r"(?m)^\{", text):
        raise InputError("this is not a fabric description", where=source, hint=_KINDS)
    document = _json(text, source)
    if "lldp" in document:
        return _with_hosts(from_lldp({_host_of(Path(source).name): list(read_lldp(document))}, source))
    return _with_hosts(from_labels(dict(_labelled(document)), source))


def _host_of(file_name: str) -> str:
    return re.sub(r"\.(?:json0?|txt|lldp)$", "", file_name)


def _json(text: str, source: str) -> dict[str, Any]:
    """A prompt may stand before and after it."""
    start = re.search(r"(?m)^\{", text)
    try:
        document = json.JSONDecoder().raw_decode(text, start.start() if start else 0)[0]
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not whole JSON: {error}", where=source, hint=_KINDS) from None
    return document if isinstance(document, dict) else {}


def _labelled(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """The nodes of kubectl, or of `clusterctl nodes --json`."""
    nodes = document.get("items") or document.get("nodes")
    for node in nodes if isinstance(nodes, list) else ():
        match node:
            case {"metadata": {"name": str(name), "labels": dict(labels)}} | {
                "name": str(name),
                "labels": dict(labels),
            }:
                yield name, {key: value.strip() for key, value in labels.items() if isinstance(value, str)}


def _with_hosts(fabric: Fabric) -> Fabric:
    if not fabric.hosts:
        raise InputError("this names no host's switch", where=fabric.source, hint=_KINDS)
    return fabric


def from_lldp(seen: Mapping[str, Sequence[Neighbour]], source: str = "LLDP") -> Fabric:
    """Hosts see their leaves and nothing above. A neighbour that is one of the hosts is no switch."""
    names = {
        each.chassis: each.switch for found in seen.values() for each in found if each.switch not in seen
    }
    counts = Counter(names.values())
    switches = {key: Switch(name if counts[name] == 1 else f"{name} {key}") for key, name in names.items()}
    cables = {
        (host, each.device): Cable(switches[each.chassis], NicPort(each.device, host), each.port)
        for host, found in seen.items()
        for each in found
        if each.chassis in switches
    }
    return Fabric(source, list(cables.values()))


def from_labels(labels: Mapping[str, Mapping[str, str]], source: str = "labels") -> Fabric:
    """Switches of two tiers may have the same label, such as 1."""
    paths = {}
    for host, own in labels.items():
        found = ([(key, own[key]) for key in keys if own.get(key)] for keys in SWITCH_LABELS)
        paths[host] = next(filter(None, found), [])
    counts = Counter(name for _, name in {step for path in paths.values() for step in path})
    switches = {
        (key, name): Switch(name if counts[name] == 1 else f"{key.rpartition('/')[2]}={name}")
        for path in paths.values()
        for key, name in path
    }
    cables = [Cable(switches[path[0]], NicPort("nic", host)) for host, path in paths.items() if path]
    uplinks = dict.fromkeys(pair for path in paths.values() for pair in pairwise(path))
    cables += [Cable(switches[upper], switches[lower]) for lower, upper in uplinks]
    domains = {host: own[key] for host, own in labels.items() for key in DOMAIN_LABELS[::-1] if own.get(key)}
    return Fabric(source, cables, domains)


def from_slurm() -> Fabric | None:
    """The controller's own Slurm, if it has one with a topology."""
    shown = output_of("scontrol", "show", "topology")
    if re.search("(?m)^(?:Switch|Block)Name=", shown):
        return slurm.read_conf(shown, "scontrol show topology")
    folder = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    for path in (folder / "topology.yaml", folder / "topology.conf"):
        if os.access(path, os.R_OK):
            text = read_text(path, "Slurm topology", MAX_BYTES)
            return parse_fabric(text, str(path)) if re.search(r"(?im)^[^#\n]*\bnodes\s*[=:]", text) else None
    return None


def locate(file: Path | None, hosts: Sequence[Host], cabling: Mapping[str, HostCabling]) -> Fabric | None:
    """The file, or else whichever of LLDP, Slurm and labels places the most of these hosts."""
    names = [host.name for host in hosts]
    labelled = from_labels({host.name: host.labels for host in hosts})
    owners = {
        guid: NicPort(device, host, guid)
        for host, own in cabling.items()
        for guid, device in own.guids.items()
    }
    if file:
        found = [read_fabric(file)]
    else:
        seen = from_lldp({host: own.neighbours for host, own in cabling.items()})
        found = [seen, labelled]
        try:
            found[1:1] = filter(None, [from_slurm() if cabling else None])
        except InputError as error:  # nobody named that file, so it must not stop a run
            found = [replace(each, notes=(f"Slurm's topology was not used: {error}",)) for each in found]
    found = [each.as_named_by(names, owners) for each in found]
    best = max(found, key=lambda each: len(each.hosts.keys() & names))
    domains = {host: domain for each in (*found, labelled) for host, domain in each.domains.items()}
    return replace(best, domains=domains) if file or best.hosts.keys() & names or domains else None
