"""The `fabric` commands' work: find the fabric, check its cables, and store what was found."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterctl.diagnose.results import store_diagnosis
from clusterctl.fabric.lint import lint, not_checked
from clusterctl.fabric.model import Fabric
from clusterctl.fabric.sources import HOW_TO_TELL, read_fabric
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import fold
from clusterctl.model.records import Diagnosis


@dataclass(frozen=True, slots=True)
class FabricView:
    fabric: Fabric
    notes: tuple[str, ...]
    gpus: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # host, bus id, nearest leaf

    def document(self) -> dict[str, Any]:
        return self.fabric.document() | {"gpus": self.gpus, "notes": self.notes}


@dataclass(frozen=True, slots=True)
class CablingReport:
    run: str
    found: Diagnosis

    def document(self) -> dict[str, Any]:
        return {"run": self.run, "findings": self.found.cabling, "notes": self.found.notes}


def view(file: Path | None, **cluster: Any) -> FabricView:
    """A file alone needs no cluster. `cluster` has the flags that choose hosts."""
    if file and not any(cluster.values()):
        read = read_fabric(file)
        return FabricView(read, read.notes)

    from clusterctl import topology
    from clusterctl.plan.switches import find_fabric
    from clusterctl.run.run import Options, open_run

    with open_run("fabric", Options(**cluster)) as run:
        hosts = run.hosts()
        fabric = find_fabric(file, hosts, run.fleet)
        if fabric is None or not fabric.cables:
            raise InputError(
                "no host knows its switch", hint=HOW_TO_TELL.replace("with --fabric FILE", "as FILE")
            )
        machines = {host.name: run.fleet.machine(host.name) for host in hosts}
        notes = [f"left out {host}: {why}" for host, why in run.inventory.left_out.items()]
    if unknown := [host for host in machines if host not in fabric.hosts]:
        notes.append(f"the fabric does not have {fold(unknown)}")
    gpus = {
        host: fabric.gpu_leaves(host, topology.graph(each)) for host, each in machines.items() if each.gpus
    }
    return FabricView(fabric, (*fabric.notes, *notes), gpus)


def check_cabling(seen: FabricView, older: Path | None) -> CablingReport:
    """Every check of a site's fabric is a run named `fabric`, so that the metrics show the latest."""
    started_at = time.time()
    faults = lint(seen.fabric, read_fabric(older) if older else None)
    found = Diagnosis(0, notes=(*seen.notes, *not_checked(seen.fabric)), cabling=tuple(faults))
    return CablingReport(store_diagnosis("fabric", found, started_at).id, found)
