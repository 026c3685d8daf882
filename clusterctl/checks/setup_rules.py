"""The checks of `doctor`. Each is a function from a host's set-up to findings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from clusterctl.checks.engine import Collected, HostCheck, differences
from clusterctl.checks.policy import Policy
from clusterctl.checks.ports import RdmaPort, named_by
from clusterctl.checks.setup import HostSetup, collect
from clusterctl.model.health import HostFinding, Severity
from clusterctl.model.launch import UNLIMITED
from clusterctl.model.units import format_size
from clusterctl.topology import hca
from clusterctl.topology.lint.environment import selects
from clusterctl.topology.settings import Setting

Setups = Mapping[str, HostSetup]
HostFindings = Iterator[tuple[str, HostFinding]]

_MIB = 1 << 20
_ENOUGH_MEMLOCK = 64 << 30  # vendors say unlimited; a limit this large is not what stops a job
_ENOUGH_FILES = 4096
_RESTART = "then start clusterctl there again"  # ranks inherit from `up`, `join` or an embedded run
_ACCELERATOR_VERSIONS = ("driver", "NCCL", "RCCL", "ROCm", "CANN")
_MUST_MATCH = (*_ACCELERATOR_VERSIONS, "MPI")
_SHOULD_MATCH = ("mpirun's path", "libibverbs", "mlx5 driver", "kernel", "glibc", "python")
# Ranks that disagree on these hang, or report truncated messages.
_AGREED_SETTINGS = (
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_BUFFSIZE",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_NET",
    "NCCL_IB_DISABLE",
    "HCCL_ALGO",
    "HCCL_BUFFSIZE",
)
_OWN_TO_A_HOST = ("NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "HCCL_IF_IP", "NCCL_HOSTID")
_SWITCHES_OFF = {
    "NCCL_P2P_DISABLE": "direct transfers between GPUs",
    "NCCL_SHM_DISABLE": "shared memory",
    "NCCL_IB_DISABLE": "InfiniBand and RoCE",
}


def _memlock(setup: HostSetup) -> Iterator[HostFinding]:
    soft, hard = setup.memlock
    if not any(port.active for port in setup.ports) or _reaches(soft, _ENOUGH_MEMLOCK):
        return
    message = f"memlock is {format_size(soft)}, so registering memory for RDMA will fail"
    if hard == UNLIMITED:
        fix = (
            f"put `limits: {{memlock: unlimited}}` in the playbook; or run `ulimit -l unlimited`, {_RESTART}"
        )
    else:
        fix = f"set memlock to unlimited in limits.conf (systemd: LimitMEMLOCK=infinity), {_RESTART}"
    yield HostFinding("memlock", "error", message, fix=fix)


def _nofile(setup: HostSetup) -> Iterator[HostFinding]:
    soft, hard = setup.nofile
    if _reaches(soft, _ENOUGH_FILES):
        return
    message = f"nofile is {soft}; a job of many ranks needs {_ENOUGH_FILES} or more"
    if _reaches(hard, _ENOUGH_FILES):
        fix = (
            f"put `limits: {{nofile: {min(hard, 65536)}}}` in the playbook; or raise `ulimit -n`, {_RESTART}"
        )
        yield HostFinding("nofile", "warning", message, fix=fix)
    else:
        fix = f"raise the hard limit in limits.conf (systemd: LimitNOFILE=65536), {_RESTART}"
        yield HostFinding("nofile", "error" if setup.gpus else "warning", message, fix=fix)


def _reaches(limit: int, wanted: int) -> bool:
    return limit == UNLIMITED or limit >= wanted


def _space(setup: HostSetup) -> Iterator[HostFinding]:
    fix = "clear it, or enlarge it: `mount -o remount,size=16G /dev/shm`, or `docker run --shm-size=16g`"
    if setup.shm_free_bytes is None:
        yield HostFinding(
            "shm", "error", "/dev/shm is missing or not writable", fix="mount a tmpfs there, mode 1777"
        )
    elif setup.shm_free_bytes < 1024 * _MIB:
        hopeless = setup.shm_free_bytes <= (64 if setup.gpus else 16) * _MIB
        message = f"/dev/shm has {setup.shm_free_bytes // _MIB} MiB free, and ranks on a host talk through it"
        yield HostFinding("shm", "error" if hopeless else "warning", message, fix=fix)
    for variable, free in setup.disk_free_bytes.items():
        if free < 1024 * _MIB:
            message = f"the disk of {variable} has {free // _MIB} MiB free"
            severity: Severity = "error" if free < 16 * _MIB else "warning"
            yield HostFinding(
                "disk", severity, message, fix=f"free some space, or point {variable} elsewhere"
            )


def _devices(setup: HostSetup) -> Iterator[HostFinding]:
    if any(port.active for port in setup.ports):
        if not setup.verbs_usable:
            message = "no /dev/infiniband/uverbs* can be opened, so collectives fall back to TCP"
            yield HostFinding(
                "verbs", "error", message, fix="load ib_uverbs; in a container, pass /dev/infiniband in"
            )
        elif "libibverbs" not in setup.versions:
            message = "libibverbs is not installed, so collectives fall back to TCP"
            yield HostFinding(
                "verbs", "error", message, fix="install rdma-core, or add its folder to LD_LIBRARY_PATH"
            )
    loaded, library = setup.versions.get("driver"), setup.versions.get("libcuda", "")
    # A newer libcuda may be NVIDIA's forward-compatibility package; a name such as "1" holds no version.
    if setup.accelerator == "nvidia" and loaded and len(library) > 4 and library != loaded:
        same_branch = library.partition(".")[0] == loaded.partition(".")[0]
        message = f"the loaded driver is {loaded}, and libcuda is {library}"
        fix = "reboot after a driver upgrade, and keep other copies of libcuda out of LD_LIBRARY_PATH"
        yield HostFinding("driver", "error" if same_branch else "warning", message, fix=fix)
    if setup.numa_balancing and setup.gpus:
        message = "automatic NUMA balancing is on, and moves pages during a run"
        yield HostFinding(
            "numa-balancing", "warning", message, fix="run `sysctl kernel.numa_balancing=0` as root"
        )


def _packages(setup: HostSetup) -> Iterator[HostFinding]:
    if setup.missing_packages:
        message = (
            f"this node's Python lacks {', '.join(setup.missing_packages)}: "
            "run and shell steps work, but bench, build and rollout may not"
        )
        yield HostFinding(
            "packages", "warning", message, fix="install clusterctl into the Python that runs Ray there"
        )


def _settings(setup: HostSetup) -> Iterator[HostFinding]:
    for where in setup.unread_lines:
        fix = "write NAME=value, with no export, spaces or byte-order mark"
        yield HostFinding("nccl-conf", "warning", f"NCCL ignores the line at {where}", fix=fix)
    for name, setting in setup.settings.items():
        filed = setting.line is not None
        value = repr(setting.value) if _untidy(setting) else setting.value
        stated = f"{name}={value} (from {setting.source}" + (f":{setting.line})" if filed else ")")
        if fault := _fault(name, setting, setup):
            fix = "correct or remove it there" + ("" if filed else f", {_RESTART}")
            yield HostFinding("nccl-setting", fault[0], f"{stated} {fault[1]}", fix=fix)
        elif filed:
            fix = "unless the site means it, remove it, or move it to the `env` of the playbooks that need it"
            yield HostFinding("nccl-conf", "warning", f"{stated} applies to every job, unseen", fix=fix)


def _untidy(setting: Setting) -> bool:
    return setting.line is not None and setting.value != setting.value.strip().strip("\"'")


def _fault(name: str, setting: Setting, setup: HostSetup) -> tuple[Severity, str] | None:
    value = setting.value
    if _untidy(setting) and not _untidy(replace(setting, value=value.removesuffix("\r"))):
        known = setup.versions.get("NCCL") or setup.versions.get("RCCL")  # else a framework brings its own
        return "error" if known else "warning", "ends in a carriage return, which NCCL keeps before 2.30.3"
    if _untidy(setting):
        return "error", "is taken with its quotes or spaces"
    if name in setup.missing_files:
        return "error", "names a file that cannot be read"
    if name.endswith("_SOCKET_IFNAME") and not hca.parse(value).select(dict.fromkeys(setup.interfaces, ())):
        return "error", f"matches no interface; there are {', '.join(setup.interfaces)}"
    if name == "NCCL_IB_HCA" and not _selected(setup):
        return "error" if setup.ports else "warning", "selects no active port, so NCCL falls back to TCP"
    if name in _SWITCHES_OFF and value not in ("", "0") and (setup.ports or name != "NCCL_IB_DISABLE"):
        return "warning", f"switches off {_SWITCHES_OFF[name]}"
    if name == "NCCL_GRAPH_FILE":
        return "warning", "forces one graph on jobs of every size"
    return None


def _hca_list(setup: HostSetup) -> str:
    return setup.settings.get("NCCL_IB_HCA", Setting("")).value


def _selected(setup: HostSetup) -> list[RdmaPort]:
    return [
        port for port in setup.ports if port.active and selects(_hca_list(setup), port.device, (port.number,))
    ]


def _selected_ports(setup: HostSetup) -> Iterator[HostFinding]:
    ports = _selected(setup)
    if setup.verbs_usable and (closed := sorted({port.device for port in ports if not port.openable})):
        severity: Severity = "warning" if any(port.openable for port in ports) else "error"
        message = f"{', '.join(closed)} cannot be opened, so NCCL leaves them out"
        yield HostFinding("verbs", severity, message, fix="pass their /dev/infiniband/uverbs* to the job")
    if len({port.link_layer for port in ports if port.openable} - {""}) > 1:
        message = "both InfiniBand and RoCE ports are active, and NCCL fails when it mixes them"
        yield HostFinding("link-layer", "warning", message, fix="name the ports of one kind in NCCL_IB_HCA")


def _ports(setups: Setups) -> HostFindings:
    """A port that is down on every host is most likely not cabled, unless NCCL_IB_HCA names it."""
    rates: dict[str, dict[str, str]] = defaultdict(dict)
    for host, setup in setups.items():
        for port in (port for port in setup.ports if port.active):
            rates[port.name][host] = port.rate
    for host, setup in setups.items():
        for port in (port for port in setup.ports if not port.active):
            why = ", though active on other hosts" if port.name in rates else ""
            why = ", and NCCL_IB_HCA names it" if named_by(_hca_list(setup), port) else why
            fix = f"check the cable and switch port with `ibstat {port.device}`; INIT means no subnet manager"
            message = f"port {port.name} is {port.state}{why}"
            yield host, HostFinding("port-down", "error" if why else "warning", message, fix=fix)
    for name in sorted(rates):
        fix = "reseat or replace the cable of a link that has trained low"
        yield from differences(f"the rate of port {name}", rates[name], "port-rate", "warning", fix)


def _versions(setups: Setups) -> HostFindings:
    for kind in dict.fromkeys(setup.accelerator for setup in setups.values()):
        alike = {host: setup for host, setup in setups.items() if setup.accelerator == kind}
        counts = {host: str(setup.gpus) for host, setup in alike.items()}
        fix = "look for a GPU that has fallen off the bus, or a visible-devices variable"
        yield from differences("the number of accelerators", counts, "gpu-count", "warning", fix)
        yield from _compare_versions(alike, _ACCELERATOR_VERSIONS)
    yield from _compare_versions(setups, ("MPI", *_SHOULD_MATCH))


def _compare_versions(setups: Setups, names: tuple[str, ...]) -> HostFindings:
    for name in names:
        values = {host: setup.versions.get(name, "missing") for host, setup in setups.items()}
        clash = len(set(values.values()) - {"missing"}) > 1
        if clash or name != "mpirun's path":  # a missing one has been reported as MPI
            fix = "install the same one, at the same path, on every host, or choose like hosts by label"
            yield from differences(
                name, values, "version", "error" if clash and name in _MUST_MATCH else "warning", fix
            )


def _agreement(setups: Setups) -> HostFindings:
    settings = {host: setup.settings for host, setup in setups.items()}
    for name in sorted({name for each in settings.values() for name in each} - set(_OWN_TO_A_HOST)):
        values = {host: each.get(name, Setting("unset")).value for host, each in settings.items()}
        fix = "give it one value in the playbook's `env`, or remove it from these hosts"
        yield from differences(
            name, values, "nccl-mismatch", "error" if name in _AGREED_SETTINGS else "warning", fix
        )


def _judge(setup: HostSetup, policy: Policy, collected: Collected) -> Iterator[HostFinding]:
    for rule in (_memlock, _nofile, _space, _devices, _selected_ports, _packages, _settings):
        yield from rule(setup)


def _compare(setups: Setups, policy: Policy) -> HostFindings:
    for rule in (_ports, _versions, _agreement):
        yield from rule(setups)


CHECK = HostCheck(collect, _judge, compare=_compare)
