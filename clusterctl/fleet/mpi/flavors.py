"""The command line and settings that each family's mpirun needs in order to start ranks through us.

Transports are left alone, so UCX and InfiniBand work as the site set them up.
"""

import fcntl
import ipaddress
import os
import pwd
import re
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

from clusterctl.fleet.agent.facts import read_or_empty
from clusterctl.fleet.events import Mpi, MpiPlan
from clusterctl.fleet.mpi.find import OPEN_MPI

_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B
_SCHEDULERS = "^slurm,tm,pbs,lsf,gridengine"  # inside an allocation, they would replace our list of hosts


def command(mpi: Mpi, plan: MpiPlan, tunnel: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """mpirun's argv up to the program, and what to add to its environment."""
    # Addresses, since names need not resolve, and looking them up can take seconds.
    slots = plan.slots if len(plan.slots) > 1 else ((_LOOPBACK, plan.slots[0][1]),)
    hosts = ",".join(f"{address}:{count}" for address, count in slots)
    size = str(sum(count for _, count in slots))
    if mpi.family == OPEN_MPI:
        flags = ["--leave-session-attached", "-H", hosts]  # or a daemon that fails does so unheard
        if not any(re.match(r"--?bind-to", arg) for arg in plan.args):
            flags += ["--bind-to", "none"]
        settings = _open_mpi(mpi, tunnel) | _interfaces(
            mpi, [address for address, _ in slots], plan.args, env
        )
    else:
        flags = ["-launcher", "rsh", "-launcher-exec", tunnel, "-rmk", "user", "-hosts", hosts]
        flags += [] if "-iface" in plan.args else ["-localhost", slots[0][0]]
        flags += ["-genvnone"]  # or every host gets the first one's environment
        settings = {}
    return [mpi.mpirun, *flags, *plan.args, "-wdir", "/", "-n", size], settings


def shell_for(daemon_command: str) -> str:
    """Open MPI writes the command for the user's login shell, as ssh would run it."""
    return pwd.getpwuid(os.getuid()).pw_shell if re.search(r"set path = \(", daemon_command) else "/bin/sh"


def rank_defaults(mpi: Mpi, *, alone: bool, crowded: bool) -> dict[str, str]:
    """`alone`: the job has one host. `crowded`: this host has more ranks than CPUs."""
    if mpi.family == OPEN_MPI:
        # It spins unless it knows of the crowd, and we told it that there is a slot for every rank.
        return {"OMPI_MCA_mpi_yield_when_idle": "1"} if crowded else {}
    local = {"UCX_TLS": "^tcp", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"} if alone else {}
    # Its shared-memory collectives, which begin after this many calls, never yield.
    return local | ({"MPIR_CVAR_POSIX_NUM_COLLS_THRESHOLD": str(2**31 - 1)} if crowded else {})


def _open_mpi(mpi: Mpi, tunnel: str) -> dict[str, str]:
    """As variables, which `--mca` among the user's arguments overrides; given twice, a flag is an error."""
    prefix, plm = ("OMPI_MCA_", "rsh") if mpi.major < 5 else ("PRTE_MCA_", "ssh")
    settings = {"plm": plm, f"plm_{plm}_agent": tunnel, f"plm_{plm}_no_tree_spawn": "1", "ras": _SCHEDULERS}
    if mpi.major < 5:
        settings["routed"] = "direct"
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return {prefix + name: value for name, value in settings.items()} | as_root


def _interfaces(
    mpi: Mpi, addresses: list[str], args: tuple[str, ...], env: Mapping[str, str]
) -> dict[str, str]:
    """Keep TCP, where Open MPI uses it, to the cluster's own network: it hangs on the likes of docker0."""
    network = _network_of(addresses[0])
    if not network or any(ipaddress.ip_address(address) not in network for address in addresses):
        return {}
    etc = Path(mpi.mpirun).resolve().parent.parent / "etc"
    files = [etc / "openmpi-mca-params.conf", etc / "prte-mca-params.conf"]
    files += [
        Path("/etc/openmpi/openmpi-mca-params.conf"),
        Path(env.get("HOME", "/"), ".openmpi/mca-params.conf"),
    ]
    lines = [
        line
        for file in files
        for line in read_or_empty(file).splitlines()
        if not line.lstrip().startswith("#")
    ]
    chosen = " ".join([*args, *env, *lines])
    names = ["OMPI_MCA_btl_tcp_if_", *(["OMPI_MCA_oob_tcp_if_"] if mpi.major < 5 else [])]
    if mpi.major >= 5 and len(addresses) > 1:
        names.append("PRTE_MCA_prte_if_")
    return {f"{name}include": str(network) for name in names if name.partition("_MCA_")[2] not in chosen}


def _network_of(address: str) -> ipaddress.IPv4Network | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            try:
                own, mask = (
                    socket.inet_ntoa(fcntl.ioctl(probe, which, request)[20:24])
                    for which in (_SIOCGIFADDR, _SIOCGIFNETMASK)
                )
            except OSError:  # it has no IPv4 address
                continue
            if own == address:
                return ipaddress.IPv4Network(f"{own}/{mask}", strict=False)
    return None
