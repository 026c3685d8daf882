"""What `topo show` and `topo bind` say of a machine, as values and as JSON."""

from typing import Any

from clusterctl.model.binding import Binding, HostBinding
from clusterctl.model.paths import short_hostname
from clusterctl.model.units import format_cpulist
from clusterctl.topology.limits import ceilings
from clusterctl.topology.links import HCCS
from clusterctl.topology.machine import Machine
from clusterctl.topology.paths import Path, Paths, View

_MANY_HOSTS = 3  # from here on the ceiling no longer depends on the count
_CHANNELS = 16  # the most rings that the libraries search for


def assumptions(machine: Machine) -> list[str]:
    if machine.accelerator == "ascend":  # NCCL's attributes mean nothing here
        assumed = [f"an HCCS link carries a nominal {HCCS:g} GB/s"] * bool(machine.tree.find("hccs"))
    else:
        assumed = list(machine.assumed)
    return assumed + list(machine.state.notes if machine.state else ())


class Summary:
    """The paths, local NICs and ceilings of a machine."""

    def __init__(self, machine: Machine, view: View) -> None:
        self.machine, self.view = machine, view
        raw = Paths(machine, "raw")
        self.effective = raw.rerouted()
        self.paths = {"raw": raw, "effective": self.effective}.get(view) or Paths(machine, view)
        self.gpus = {f"gpu/{gpu.busid}": gpu for gpu in sorted(machine.all_gpus, key=lambda gpu: gpu.dev)}
        self.nets: dict[str, list[str]] = {}
        for net in self.paths.nets:
            self.nets.setdefault(self.paths.nic(net).name, []).append(net)
        busids = [gpu.busid for gpu in machine.gpus]
        inside, between = ceilings(machine, busids, (1, _MANY_HOSTS), self.effective)
        self.ceilings = {"inside_host": inside, "between_hosts": between}

    def to_nic(self, gpu: str, name: str) -> Path:
        return self.paths[gpu, self.paths.best(gpu, self.nets[name])[0]]

    def local_nics(self, gpu: str) -> list[str]:
        nets = self.effective.local_nets(gpu)[:_CHANNELS]
        return list(dict.fromkeys(self.effective.nic(net).name for net in nets))

    def cpus(self, gpu: str) -> tuple[int, ...]:
        """As the library has it: the mask of the GPU's node, within what this process is allowed."""
        state = self.machine.state
        allowed = set(state.allowed_cpus) if state else None
        return tuple(cpu for cpu in self.gpus[gpu].cpus if allowed is None or cpu in allowed)

    def _path_tables(self) -> dict[str, Any]:
        paths, gpus = self.paths, self.gpus

        def cell(path: Path) -> list[Any]:
            return [paths.type_name(path), None if self.machine.from_matrix else round(path.bandwidth, 3)]

        tables: dict[str, Any] = {"gpu_gpu": {}, "gpu_nic": {}, "gpu_cpu": {}}
        for node, gpu in gpus.items():
            rows = {
                "gpu_gpu": {
                    peer.busid: cell(paths[node, each]) for each, peer in gpus.items() if each != node
                },
                "gpu_nic": {name: cell(self.to_nic(node, name)) for name in self.nets},
                "gpu_cpu": {
                    str(paths.graph.nodes[cpu]["numa"]): cell(paths[node, cpu]) for cpu in paths.cpus
                },
            }
            for name, row in rows.items():
                tables[name] |= {gpu.busid: row} if row else {}
        return tables

    def document(self) -> dict[str, Any]:
        machine = self.machine
        nics: dict[str, Any] = {}
        for nic in machine.nics:
            values = {
                "dev": nic.dev,
                "busid": nic.busid,
                "numa": nic.numa,
                "speed_mbps": None if machine.from_matrix else nic.speed_mbps,
            }
            nics.setdefault(nic.name, {**values, "verbs": nic.verbs, "active": nic.active})
        return {
            "source": machine.source,
            "library": machine.library,
            "accelerator": machine.accelerator,
            "view": self.view,
            "numa_nodes": {str(node.id): {"cpus": format_cpulist(node.cpus)} for node in machine.nodes},
            "gpus": {
                gpu.busid: {
                    "dev": gpu.dev,
                    "numa": gpu.numa,
                    "cpus": format_cpulist(self.cpus(node)),
                    "local_nics": self.local_nics(node),
                    "usable": gpu in machine.gpus,
                }
                for node, gpu in self.gpus.items()
            },
            "nics": nics,
            "paths": self._path_tables(),
            "ceiling": self.ceilings,
            "assumed": assumptions(machine),
            "warnings": machine.state.warnings if machine.state else (),
        }


def memory_words(binding: Binding) -> str:
    return "default" if binding.memory == "none" else f"{binding.memory}:{binding.memory_node}"


def bindings_document(machine: Machine, bound: HostBinding) -> dict[str, Any]:
    ranks: list[dict[str, Any]] = [
        {
            "rank": local,
            "local_rank": local,
            "host": short_hostname() if machine.state else machine.source,
            "gpu": binding.gpu,
            "numa": binding.numa,
            "cpus": format_cpulist(binding.cpus),
            "nics": binding.nics,
            "argv": [],
            "env": binding.env,
            "memory": memory_words(binding),
            "reason": binding.reason,
        }
        for local, binding in enumerate(bound.bindings)
    ]
    return {"ranks": ranks, "warnings": bound.warnings, "assumed": assumptions(machine)}
