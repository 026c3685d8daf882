"""The live host as a Machine, alone or under a topology file, built as NCCL builds its own tree."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from clusterctl.topology import sysfs
from clusterctl.topology.accelerators import DriverView, allocate, find_cards
from clusterctl.topology.element import Element, format_mask, pci_kind, was_assumed
from clusterctl.topology.machine import HostState, Machine, NumaNode
from clusterctl.topology.vendors import ask_driver


def discover(root: Path = Path("/"), environ: Mapping[str, str] | None = None) -> Machine:
    """This host. `root` holds sys, proc and dev; `environ` gives the visible-device variables."""
    kernel = sysfs.Sysfs(root)
    allowed, nodes, adapters = kernel.allowed_cpus(), kernel.nodes(), kernel.adapters()
    vendor, cards = find_cards(kernel.pci_devices())
    driver = ask_driver(vendor, root, [card.name for card in cards])
    tree = _Tree(nodes, kernel.cpu_identity(), version=2 if vendor in ("amd", "hygon") else 1)
    _add_gpus(tree, cards, driver)
    for dev, adapter in enumerate(adapters):
        tree.add_net(adapter, dev)
    environ = os.environ if environ is None else environ
    allocation, warnings = allocate(vendor, driver.devices, environ) if vendor else ((), [])
    memory = kernel.allowed("Mems")
    state = HostState(
        nodes=nodes or (NumaNode(-1, allowed),),
        allowed_cpus=allowed,
        memory_nodes=tuple(
            each.id for each in nodes if each.has_memory and (not memory or each.id in memory)
        ),
        cores=kernel.cores(allowed),
        allocation=allocation,
        ports=tuple(adapter.port for adapter in adapters),
        links=tuple(filter(None, map(sysfs.trained_link, tree.placed))),
        hyperv=kernel.hyperv(),
        warnings=tuple(warnings),
        notes=driver.notes,
        name_gpus=vendor in ("amd", "hygon") and "CUDA_VISIBLE_DEVICES" in environ,
    )
    return Machine(tree.finish(), state=state)


def _add_gpus(tree: "_Tree", cards: list[Path], driver: DriverView) -> None:
    usable = {device.busid: (index, device) for index, device in enumerate(driver.devices)}
    for card in cards:
        gpu = Element("gpu")  # one that the driver withholds from this job has no number
        if card.name in usable:
            index, device = usable[card.name]
            dev = device.attrs.get("dev", str(index))
            gpu = Element("gpu", {"dev": dev, **device.attrs, "rank": dev}, list(device.links))
        tree.place(card).children.append(gpu)


class _Tree:
    def __init__(self, nodes: tuple[NumaNode, ...], identity: dict[str, str], *, version: int) -> None:
        self._root = Element("system", {"version": str(version)})
        self._identity = identity
        self._masks = {node.id: format_mask(node.cpus) for node in nodes}
        self._cpus: dict[int, Element] = {}
        self.placed: dict[Path, Element] = {}
        for node in nodes:
            if node.cpus:  # Grace lists dozens of nodes that have neither CPUs nor devices
                self._cpu(node.id)

    def _cpu(self, numa: int) -> Element:
        if numa < 0 and len(self._masks) == 1:
            numa = next(iter(self._masks))
        if numa not in self._cpus:
            mask = {"affinity": self._masks[numa]} if numa in self._masks else {}
            self._cpus[numa] = Element("cpu", {"numaid": str(numa), **mask, **self._identity})
            self._root.children.append(self._cpus[numa])
        return self._cpus[numa]

    def place(self, device: Path) -> Element:
        chain = sysfs.pci_chain(device)
        parent = self._cpu(sysfs.numa_of(chain[0]))
        for each in chain:
            if each not in self.placed:
                self.placed[each] = sysfs.pci_element(each)
                parent.children.append(self.placed[each])
            parent = self.placed[each]
        return parent

    def add_net(self, adapter: sysfs.Adapter, dev: int) -> None:
        if adapter.device is None:
            holder = self._root.first("cpu") or self._cpu(-1)
        else:
            # The ports of one card share its link, and so one element.
            first = adapter.device.with_name(adapter.device.name[:-1] + "0")
            same_card = sysfs.read(first / "class").startswith("0x02")
            holder = self.place(first if same_card else adapter.device)
        if not holder.first("nic"):
            holder.children.append(Element("nic"))
        net = Element("net", {"name": adapter.port.name, "dev": str(dev), **adapter.attrs})
        holder.all("nic")[0].children.append(net)

    def finish(self) -> Element:
        if not self._cpus:
            self._cpu(-1)
        for element, _ in self._root.walk():
            if element.tag in ("cpu", "pci"):
                element.children.sort(key=lambda child: (child.tag != "pci", child.busid))
        return self._root


# Whatever the file says. NCCL keeps the file's gpu dev, but ranks must be bound by the host's.
_FROM_HOST = {"pci": ("class",), "gpu": ("dev", "rank"), "net": ("dev",)}


def combine(file: Machine, live: Machine) -> Machine:
    """The file decides the tree and wins where it has a value. The host gives the rest, and its state."""
    if live.state is None or not file.known:
        return file if file.known else live
    file.need_busids()
    merger = _Merger(file.root.copy(), live.root)
    for element, above in live.root.walk():
        if element.tag in ("gpu", "net"):
            merger.add(element, above)
    merger.fill_in()
    state = live.state
    if file.all_gpus and not live.all_gpus:
        # Nothing to match against: a rehearsal on a host without accelerators.
        warnings = ["this host has none of the topology file's GPUs; ranks are placed as if it had"]
        state = replace(state, allocation=tuple((gpu.busid, str(gpu.dev)) for gpu in file.gpus))
    else:
        absent = merger.drop_absent(file.rccl)
        warnings = [f"the topology file names devices that this host lacks: {', '.join(absent)}"] * bool(
            absent
        )
        warnings += [f"{each}; NCCL keeps the file's number" for _, each in stale_gpu_numbers(file, live)][:1]
    return Machine(merger.root, file.source, replace(state, warnings=(*state.warnings, *warnings)))


def stale_gpu_numbers(file: Machine, live: Machine) -> list[tuple[int | None, str]]:
    """The line and the words for each GPU that the file numbers otherwise than this job does."""
    numbers = {gpu.busid: gpu.dev for gpu in live.gpus}
    return [
        (gpu.element.line, f"GPU {gpu.busid} is number {gpu.dev} in the file and {numbers[gpu.busid]} here")
        for gpu in file.all_gpus
        if numbers.get(gpu.busid, gpu.dev) != gpu.dev and not was_assumed(gpu.element, "dev")
    ]


def _fill(element: Element, live: Element) -> None:
    for name, value in live.attrs.items():
        if name not in element.attrs or name in _FROM_HOST.get(element.tag, ()):
            element.attrs[name] = value


class _Merger:
    def __init__(self, root: Element, live: Element) -> None:
        self.root = root
        self._live = live
        self._cpus = {cpu.number("numaid"): cpu for cpu in root.all("cpu")[::-1]}
        self._pcis = {pci.busid: pci for pci in root.find("pci")[::-1]}
        self._nets = {net.get("name"): net for net in root.find("net")[::-1]}
        self._found: set[int] = set()

    def add(self, device: Element, above: tuple[Element, ...]) -> None:
        if device.tag == "gpu":
            mine = self._child(self._place(above[1:]), "gpu")
            mine.children = mine.children or [link.copy() for link in device.children]
        elif (name := device.get("name")) in self._nets:  # by name first, even if the name is stale
            mine = self._nets[name]
        else:
            mine = Element("net")
            self._child(self._place(above[1:-1]), "nic").children.append(mine)
        _fill(mine, device)
        self._found.add(id(mine))

    @staticmethod
    def _child(parent: Element, tag: str) -> Element:
        if not parent.first(tag):
            parent.children.append(Element(tag))
        return parent.all(tag)[0]

    def _place(self, chain: tuple[Element, ...]) -> Element:
        """The file's element for the last of a live chain, added below its nearest known ancestor if new."""
        live = chain[-1]
        if live.tag == "cpu":
            known, parent = self._cpus.get(live.number("numaid")), self.root
            if known is None:
                known = self._cpus[live.number("numaid")] = Element("cpu", dict(live.attrs))
                parent.children.append(known)
            return known
        if live.busid not in self._pcis:
            self._pcis[live.busid] = Element("pci", dict(live.attrs))
            self._place(chain[:-1]).children.append(self._pcis[live.busid])
        return self._pcis[live.busid]

    def fill_in(self) -> None:
        for pci in self._live.find("pci"):
            if pci.busid in self._pcis:
                _fill(self._pcis[pci.busid], pci)
        nodes = {cpu.number("numaid"): cpu for cpu in self._live.children}
        for cpu in self.root.all("cpu"):
            like = nodes.get(cpu.number("numaid"))
            identity = {
                k: v for k, v in self._live.children[0].attrs.items() if k not in ("numaid", "affinity")
            }
            _fill(cpu, like or Element("cpu", identity))

    def drop_absent(self, rccl: bool) -> list[str]:
        """Cut every branch that holds none of the host's devices, and name the devices that went."""
        absent: list[str] = []

        def keep(element: Element) -> bool:
            if element.tag in ("gpu", "net", "pcilink"):
                if element.tag == "net" and id(element) not in self._found:
                    absent.append(element.get("name"))
                return id(element) in self._found or element.tag == "pcilink"
            kind = pci_kind(element, rccl=rccl) if element.tag == "pci" else ""
            named = bool(element.find("net"))
            element.children = list(filter(keep, element.children))
            if not element.children and (kind == "gpu" or (kind == "nic" and not named)):
                absent.append(element.busid)
            return element.tag == "cpu" or bool(element.children)

        keep(self.root)
        return absent
