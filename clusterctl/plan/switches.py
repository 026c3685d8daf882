"""The fabric that a run's hosts are cabled to."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clusterctl.fabric.model import Fabric
from clusterctl.fabric.neighbours import collect
from clusterctl.fabric.sources import locate
from clusterctl.fleet.fleet import Fleet
from clusterctl.model.hosts import Host, fold


def find_fabric(file: Path | None, hosts: Sequence[Host], fleet: Fleet | None) -> Fabric | None:
    """Without a fleet, as in an offline plan, only the file and the labels are known."""
    if fleet is None:
        return locate(file, hosts, {})
    answers = fleet.each(collect, [host.name for host in hosts])
    fabric = locate(file, hosts, answers.values)
    if fabric and answers.errors:
        return replace(fabric, notes=(*fabric.notes, f"{fold(answers.errors)} did not report their NICs"))
    return fabric
