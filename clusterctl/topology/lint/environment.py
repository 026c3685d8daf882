"""Faults in the variables that steer NCCL on a live host."""

from collections.abc import Iterator, Mapping

from clusterctl.model.units import format_cpulist
from clusterctl.topology import hca
from clusterctl.topology.lint.rules import Fault
from clusterctl.topology.machine import Machine
from clusterctl.topology.paths import Paths
from clusterctl.topology.settings import Setting

FILE_SETTINGS = ("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE")
STEERING = (*FILE_SETTINGS, "NCCL_IB_HCA", "NCCL_IGNORE_CPU_AFFINITY")
DEFAULT_TOPOLOGY = "var/run/nvidia-topologyd/virtualTopology.xml"


def check_setting(name: str, setting: Setting, host: Machine) -> Iterator[Fault]:
    if setting.line is not None and name in STEERING:
        yield "conf-setting", setting.line, f"{name}={setting.value} is set here"
    if name == "NCCL_IB_HCA":
        yield from ((rule, setting.line, message) for rule, message in _hca(setting.value, host))


def selects(hca_list: str, device: str, ports: tuple[int, ...]) -> bool:
    """Whether NCCL would use the device, given this value of NCCL_IB_HCA."""
    return bool(hca.parse(hca_list).select({device: ports}))


def _hca(value: str, host: Machine) -> Iterator[tuple[str, str]]:
    devices, selection = hca.verbs_devices(host), hca.parse(value)
    faults = list(hca.faults(value, devices))
    # Excluding a device that this host lacks does no harm.
    yield from (each for each in faults if not (selection.exclude and each[0] == "hca-no-match"))
    active = {nic.name for nic in host.nics if nic.verbs and nic.active}
    chosen = {name for name in active if selects(value, name, devices.get(name, ()))}
    if active and not chosen and not faults:
        yield "hca-no-match", f"NCCL_IB_HCA={value} leaves no active verbs device"
    if chosen and host.gpus:
        paths = Paths(host)
        local = {
            gpu: {paths.nic(net).name for net in paths.best(f"gpu/{gpu.busid}", paths.nets)}
            for gpu in host.gpus
        }
        if far := [gpu.dev for gpu, names in local.items() if not names & chosen]:
            yield (
                "hca-partial",
                f"NCCL_IB_HCA={value} leaves out every NIC local to GPUs {format_cpulist(far)}",
            )


def check_visible(host: Machine, environ: Mapping[str, str]) -> Iterator[Fault]:
    yield from (("visible-invalid", None, each) for each in (host.state.warnings if host.state else ()))
    order = [gpu.dev for gpu in host.gpus]
    if order != sorted(order):
        yield "visible-order", None, f"the visible devices are shuffled: {', '.join(map(str, order))}"
    models = {pci.get("device") for pci in host.tree.find("pci") if pci.first("gpu")}
    if host.accelerator == "nvidia" and len(models) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        yield (
            "visible-order",
            None,
            "CUDA numbers these mixed GPUs fastest first; set CUDA_DEVICE_ORDER=PCI_BUS_ID",
        )
