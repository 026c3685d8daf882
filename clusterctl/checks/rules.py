"""The checks of `doctor`. Each is a function from surveys to findings, and one line in a table."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from clusterctl.checks.survey import Setting, Survey
from clusterctl.model.hosts import fold
from clusterctl.model.launch import UNLIMITED
from clusterctl.model.units import format_size
from clusterctl.topology import hca
from clusterctl.topology.settings import ENVIRONMENT

Severity = Literal["error", "warning"]
Surveys = Mapping[str, Survey]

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


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    fix: str
    hosts: tuple[str, ...] = ()


def judge(surveys: Surveys) -> Iterator[Finding]:
    for host, survey in surveys.items():
        for check in _HOST_CHECKS:
            yield from (replace(finding, hosts=(host,)) for finding in check(survey))
    for comparison in _FLEET_CHECKS:
        yield from comparison(surveys)


def _memlock(survey: Survey) -> Iterator[Finding]:
    soft, hard = survey.memlock
    if not any(port.active for port in survey.ports) or _reaches(soft, _ENOUGH_MEMLOCK):
        return
    message = f"memlock is {format_size(soft)}, so registering memory for RDMA will fail"
    if hard == UNLIMITED:
        fix = (
            f"put `limits: {{memlock: unlimited}}` in the playbook; or run `ulimit -l unlimited`, {_RESTART}"
        )
    else:
        fix = f"set memlock to unlimited in limits.conf (systemd: LimitMEMLOCK=infinity), {_RESTART}"
    yield Finding("memlock", "error", message, fix)


def _nofile(survey: Survey) -> Iterator[Finding]:
    soft, hard = survey.nofile
    if _reaches(soft, _ENOUGH_FILES):
        return
    message = f"nofile is {soft}; a job of many ranks needs {_ENOUGH_FILES} or more"
    if _reaches(hard, _ENOUGH_FILES):
        fix = (
            f"put `limits: {{nofile: {min(hard, 65536)}}}` in the playbook; or raise `ulimit -n`, {_RESTART}"
        )
        yield Finding("nofile", "warning", message, fix)
    else:
        fix = f"raise the hard limit in limits.conf (systemd: LimitNOFILE=65536), {_RESTART}"
        yield Finding("nofile", "error" if survey.gpus else "warning", message, fix)


def _reaches(limit: int, wanted: int) -> bool:
    return limit == UNLIMITED or limit >= wanted


def _space(survey: Survey) -> Iterator[Finding]:
    fix = "clear it, or enlarge it: `mount -o remount,size=16G /dev/shm`, or `docker run --shm-size=16g`"
    if survey.shm_free_bytes is None:
        yield Finding("shm", "error", "/dev/shm is missing or not writable", "mount a tmpfs there, mode 1777")
    elif survey.shm_free_bytes < 1024 * _MIB:
        hopeless = survey.shm_free_bytes <= (64 if survey.gpus else 16) * _MIB
        message = (
            f"/dev/shm has {survey.shm_free_bytes // _MIB} MiB free, and ranks on a host talk through it"
        )
        yield Finding("shm", "error" if hopeless else "warning", message, fix)
    for variable, free in survey.disk_free_bytes.items():
        if free < 1024 * _MIB:
            message = f"the disk of {variable} has {free // _MIB} MiB free"
            severity: Severity = "error" if free < 16 * _MIB else "warning"
            yield Finding("disk", severity, message, f"free some space, or point {variable} elsewhere")


def _devices(survey: Survey) -> Iterator[Finding]:
    if any(port.active for port in survey.ports):
        if not survey.verbs_usable:
            message = "no /dev/infiniband/uverbs* can be opened, so collectives fall back to TCP"
            yield Finding(
                "verbs", "error", message, "load ib_uverbs; in a container, pass /dev/infiniband in"
            )
        elif "libibverbs" not in survey.versions:
            message = "libibverbs is not installed, so collectives fall back to TCP"
            yield Finding(
                "verbs", "error", message, "install rdma-core, or add its folder to LD_LIBRARY_PATH"
            )
    loaded, library = survey.versions.get("driver"), survey.versions.get("libcuda", "")
    # A newer libcuda may be NVIDIA's forward-compatibility package; a name such as "1" holds no version.
    if survey.accelerator == "nvidia" and loaded and len(library) > 4 and library != loaded:
        same_branch = library.partition(".")[0] == loaded.partition(".")[0]
        message = f"the loaded driver is {loaded}, and libcuda is {library}"
        fix = "reboot after a driver upgrade, and keep other copies of libcuda out of LD_LIBRARY_PATH"
        yield Finding("driver", "error" if same_branch else "warning", message, fix)
    if survey.numa_balancing and survey.gpus:
        message = "automatic NUMA balancing is on, and moves pages during a run"
        yield Finding("numa-balancing", "warning", message, "run `sysctl kernel.numa_balancing=0` as root")


def _packages(survey: Survey) -> Iterator[Finding]:
    if survey.missing_packages:
        message = (
            f"this node's Python lacks {', '.join(survey.missing_packages)}: "
            "run and shell steps work, but bench, build and rollout may not"
        )
        yield Finding(
            "packages", "warning", message, "install clusterctl into the Python that runs Ray there"
        )


def _settings(survey: Survey) -> Iterator[Finding]:
    for where in survey.unread_lines:
        fix = "write NAME=value, with no export, spaces or byte-order mark"
        yield Finding("nccl-conf", "warning", f"NCCL ignores the line at {where}", fix)
    for setting in survey.settings:
        stated = (
            f"{setting.name}={setting.value!r}" if _untidy(setting) else f"{setting.name}={setting.value}"
        )
        stated += f" (from {setting.origin})"
        remove = "correct or remove it there" + (f", {_RESTART}" if setting.origin == ENVIRONMENT else "")
        if fault := _fault(setting, survey):
            yield Finding("nccl-setting", fault[0], f"{stated} {fault[1]}", remove)
        elif setting.origin != ENVIRONMENT:
            fix = "unless the site means it, remove it, or move it to the `env` of the playbooks that need it"
            yield Finding("nccl-conf", "warning", f"{stated} applies to every job, unseen", fix)


def _untidy(setting: Setting) -> bool:
    return setting.origin != ENVIRONMENT and setting.value != setting.value.strip().strip("\"'")


def _fault(setting: Setting, survey: Survey) -> tuple[Severity, str] | None:
    name, value = setting.name, setting.value
    if _untidy(setting):
        return "error", "is taken with its quotes, spaces or carriage return"
    if setting.missing_file:
        return "error", "names a file that cannot be read"
    if name.endswith("_SOCKET_IFNAME") and not hca.parse(value).select(dict.fromkeys(survey.interfaces, ())):
        return "error", f"matches no interface; there are {', '.join(survey.interfaces)}"
    if name == "NCCL_IB_HCA" and not hca.parse(value).select(_active_devices(survey)):
        return "error" if survey.ports else "warning", "selects no active port, so NCCL falls back to TCP"
    if name in _SWITCHES_OFF and value not in ("", "0") and (survey.ports or name != "NCCL_IB_DISABLE"):
        return "warning", f"switches off {_SWITCHES_OFF[name]}"
    if name == "NCCL_GRAPH_FILE":
        return "warning", "forces one graph on jobs of every size"
    return None


def _active_devices(survey: Survey) -> dict[str, tuple[int, ...]]:
    active = [port for port in survey.ports if port.active]
    return {
        port.device: tuple(each.number for each in active if each.device == port.device) for port in active
    }


def _ports(surveys: Surveys) -> Iterator[Finding]:
    """A port that is down on every host is most likely not cabled, unless NCCL_IB_HCA names it."""
    up = {port.name for survey in surveys.values() for port in survey.ports if port.active}
    for host, survey in surveys.items():
        listed = hca.parse(next((each.value for each in survey.settings if each.name == "NCCL_IB_HCA"), ""))
        for port in (port for port in survey.ports if not port.active):
            named = listed.entries and not listed.exclude and listed.select({port.device: (port.number,)})
            why = (
                ", and NCCL_IB_HCA names it"
                if named
                else ", though active on other hosts" * (port.name in up)
            )
            fix = f"check the cable and switch port with `ibstat {port.device}`; INIT means no subnet manager"
            yield Finding(
                "port-down",
                "error" if why else "warning",
                f"port {port.name} is {port.state}{why}",
                fix,
                (host,),
            )
    for name in sorted(up):
        rates = {
            host: port.rate
            for host, each in surveys.items()
            for port in each.ports
            if port.name == name and port.active
        }
        fix = "reseat or replace the cable of a link that has trained low"
        yield from _differences("port-rate", "warning", f"the rate of port {name}", rates, fix)


def _versions(surveys: Surveys) -> Iterator[Finding]:
    for kind in dict.fromkeys(survey.accelerator for survey in surveys.values()):
        alike = {host: survey for host, survey in surveys.items() if survey.accelerator == kind}
        counts = {host: str(survey.gpus) for host, survey in alike.items()}
        fix = "look for a GPU that has fallen off the bus, or a visible-devices variable"
        yield from _differences("gpu-count", "warning", "the number of accelerators", counts, fix)
        yield from _compare_versions(alike, _ACCELERATOR_VERSIONS)
    yield from _compare_versions(surveys, ("MPI", *_SHOULD_MATCH))


def _compare_versions(surveys: Surveys, names: tuple[str, ...]) -> Iterator[Finding]:
    for name in names:
        values = {host: survey.versions.get(name, "missing") for host, survey in surveys.items()}
        clash = len(set(values.values()) - {"missing"}) > 1
        if clash or name != "mpirun's path":  # a missing one has been reported as MPI
            fix = "install the same one, at the same path, on every host, or choose like hosts by label"
            yield from _differences(
                "version", "error" if clash and name in _MUST_MATCH else "warning", name, values, fix
            )


def _agreement(surveys: Surveys) -> Iterator[Finding]:
    settings = {host: {each.name: each.value for each in survey.settings} for host, survey in surveys.items()}
    for name in sorted({name for each in settings.values() for name in each} - set(_OWN_TO_A_HOST)):
        values = {host: each.get(name, "unset") for host, each in settings.items()}
        fix = "give it one value in the playbook's `env`, or remove it from these hosts"
        yield from _differences(
            "nccl-mismatch", "error" if name in _AGREED_SETTINGS else "warning", name, values, fix
        )


def _differences(
    rule: str, severity: Severity, what: str, values: Mapping[str, str], fix: str
) -> Iterator[Finding]:
    """A finding for each value but the commonest."""
    holders = {
        value: tuple(h for h in values if values[h] == value)
        for value, _ in Counter(values.values()).most_common()
    }
    usual, *others = holders or [""]
    for value in others:
        yield Finding(
            rule,
            severity,
            f"{what} is {value} here, and {usual} on {fold(holders[usual])}",
            fix,
            holders[value],
        )


_HOST_CHECKS: tuple[Callable[[Survey], Iterator[Finding]], ...] = (
    _memlock,
    _nofile,
    _space,
    _devices,
    _packages,
    _settings,
)
_FLEET_CHECKS: tuple[Callable[[Surveys], Iterator[Finding]], ...] = (_ports, _versions, _agreement)
