"""Every lint rule: how grave it is, what follows from it, and what to do."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Severity = Literal["error", "warning"]
Fault = tuple[str, int | None, str]  # what a check yields: rule, line, message


class Rule(NamedTuple):
    severity: Severity
    consequence: str
    fix: str


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    severity: Severity
    line: int | None
    message: str
    consequence: str
    fix: str
    source: str  # a file, "this host" or "the environment"


def _error(consequence: str, fix: str) -> Rule:
    return Rule("error", consequence, fix)


def _warning(consequence: str, fix: str) -> Rule:
    return Rule("warning", consequence, fix)


_REFUSED = "NCCL and RCCL refuse the file, although it is valid XML"
_LOAD_FAILS = "the library fails to load the file"
_REDISCOVER = "write the file again with `clusterctl topo discover`"

RULES = {
    # The libraries' own parser
    "xml-encoding": _error(_REFUSED, "save it as UTF-8 without a byte-order mark"),
    "xml-prolog": _error(_REFUSED, "delete it"),
    "xml-tab": _error(_REFUSED, "use spaces"),
    "xml-line-break": _error(_REFUSED, "keep each tag on one line"),
    "xml-space": _error(_REFUSED, "delete the space"),
    "xml-text": _error(_REFUSED, "delete the text, or put it in a comment"),
    "xml-comment": _error(_REFUSED, "put a space after the comment's opening"),
    "xml-quotes": _error("RCCL refuses the file, although it is valid XML", "use double quotes"),
    "parser-limit": _error("the library fails, or drops what is over the limit", "remove what no job uses"),
    # Structure
    "version": _error(_LOAD_FAILS, "NCCL needs version 1 and RCCL version 2; a graph file needs 1"),
    "unknown-element": _warning("it is skipped with all that it holds", "correct its name or its place"),
    "missing-attribute": _error("the library fails, or cannot match the element to a device", "add it"),
    "bad-number": _error("the library reads another number than was meant", "write a plain whole number"),
    "busid-format": _error("it matches no device, and is dropped without a message", "write 0000:3b:00.0"),
    "duplicate-id": _error("one hides the other, or ranks get the wrong device", "give each its own"),
    "repeated-id": _warning("each counts as a separate device, so paths may be wrong", "keep one of each"),
    "hidden-device": _error("the library drops it without a message", "put both below a switch"),
    "no-class": _warning(
        "only the live host can tell what it is", "run `clusterctl topo discover FILE` there"
    ),
    "several-hosts": _warning("such a dump does not describe one host", "keep one host's cpu elements"),
    # CPUs
    "cpu-arch": _error(
        "initialisation fails for jobs that use some subsets of the GPUs",
        "give each cpu its arch and, on x86_64, vendor, familyid and modelid",
    ),
    "cpu-vendor": _warning("the library sees no limit on the link between CPUs", "expect less across nodes"),
    "mask-format": _error(
        "the library reads other CPUs, or none", "copy /sys/devices/system/node/nodeN/cpumap"
    ),
    "mask-missing": _warning("the library may pin no threads near these GPUs", "add the node's cpumap"),
    "mask-overlap": _error("threads crowd on CPUs far from their GPU", "give each node its own cpumap"),
    "mask-order": _warning(
        "if the masks are swapped, threads are pinned far from their GPU", "lint it with --live on its host"
    ),
    "numa-unknown": _warning(
        "nothing can be pinned near these GPUs", "expose NUMA in the firmware or the VM"
    ),
    # Links and devices
    "flat-tree": _warning(
        "the library cannot pair GPUs with NICs, and leaves GPUDirect RDMA off",
        "use the provider's topology file, or expose the PCIe switches to the VM",
    ),
    "link-speed": _warning("the library counts it as Gen3", "write it as the kernel does: 32.0 GT/s PCIe"),
    "link-narrow": _warning(
        "the library plans for the slow figure", "correct an idle or virtual figure, or check the slot"
    ),
    "gpu-model": _warning("RCCL needs them to rate the GPU's links", _REDISCOVER),
    "fabric-target": _warning(
        "the link may be lost, and traffic then takes PCIe", "check the driver's link status"
    ),
    "fabric-uneven": _error("every ring slows to this GPU's pace", "check its links and the fabric manager"),
    "fabric-one-way": _error("the library finds no way back and fails", "add the entry at the other end"),
    "net-no-dev": _warning("it is ignored unless the host has a NIC of that name", "number the NICs from 0"),
    "net-speed": _warning("the library may plan for the wrong speed", "give Mb/s: 400000 for 400 Gb/s"),
    "net-fused": _warning("no host has a device of that name", "list each port as its own net"),
    # Graph files
    "graph-channels": _error(
        "the library fails, or builds broken rings", "dump it with NCCL_GRAPH_DUMP_FILE"
    ),
    "graph-hex": _warning("it names another device than it seems to", "write 0xa for device 10"),
    "graph-gpu-count": _error(
        "a graph fits one GPU count, and other jobs fail", "set NCCL_GRAPH_FILE per job"
    ),
    "graph-device": _error("initialisation fails", "dump the graph again on this kind of host"),
    # A file against the live host
    "live-mask": _error("threads are pinned far from their GPU, or not at all", _REDISCOVER),
    "live-busid": _error("the entry is dropped without a message", _REDISCOVER),
    "live-numa": _error("ranks and NICs are chosen for the wrong node", _REDISCOVER),
    "live-nic-name": _error("names are matched first, so a NIC can land in the wrong place", _REDISCOVER),
    "live-unlisted": _warning("it goes where sysfs says, outside the file's switches", _REDISCOVER),
    "live-speed": _warning("the file wins, so the library plans for the wrong speed", _REDISCOVER),
    "live-gpu-number": _warning(
        "NCCL keeps the file's number, which names another GPU", "delete dev from the file's gpu elements"
    ),
    # The host itself
    "link-degraded": _error("it carries less than the library plans for", "reseat the card; check the riser"),
    "port-down": _warning("its GPUs fall back on a farther NIC", "check the cable and the subnet manager"),
    "port-closed": _warning("NCCL skips it without a message", "give the job its node in /dev/infiniband"),
    "port-mixed": _warning(
        "NCCL fails when it uses both kinds", "list one kind in NCCL_IB_HCA, as apply does"
    ),
    "not-discovered": _warning("checks that need it were not made", "install or load what is named"),
    # The environment and nccl.conf
    "conf-setting": _warning("it applies to every job, unseen by the launcher", "move it into the playbook"),
    "file-missing": _error(
        "a missing topology is ignored silently; a missing graph is fatal", "correct the path"
    ),
    "hca-no-match": _error(
        "NCCL says nothing, and may fall back on TCP", "use the names in /sys/class/infiniband"
    ),
    "hca-prefix": _warning(
        "NCCL takes or drops devices that were not meant", "start the list with = (or ^=)"
    ),
    "hca-too-many": _error("the rest are ignored", "shorten the list, or use a prefix"),
    "hca-partial": _warning(
        "those GPUs share a far NIC, and lists that differ by rank break rings", "export one full list a host"
    ),
    "visible-order": _warning(
        "a table by local rank binds to another GPU's node", "bind by bus id, as `clusterctl topo exec` does"
    ),
    "visible-invalid": _warning("jobs see fewer GPUs than the host has", "correct the variable"),
}


def findings(faults: Iterable[Fault], source: str) -> list[Finding]:
    found = []
    for name, line, message in sorted(dict.fromkeys(faults), key=lambda fault: fault[1] or 0):
        rule = RULES[name]
        found.append(Finding(name, rule.severity, line, message, rule.consequence, rule.fix, source))
    return found
