"""Addresses and ports: reading them, choosing this host's, and finding out quickly what answers."""

import contextlib
import fcntl
import socket
import struct
from ipaddress import IPv4Interface

from clusterctl.model.errors import InputError, UnreachableError

DEFAULT_PORT = 6379
_DIAL_TIMEOUT_S = 3.0
_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B


def resolve(address: str) -> str:
    """HOST or HOST:PORT as IP:PORT."""
    host, colon, port = address.strip().rpartition(":")
    host, port = (host, port) if colon else (port, str(DEFAULT_PORT))
    valid_port = port.isascii() and port.isdigit() and len(port) < 6 and 1024 <= int(port) <= 65535
    if not valid_port or not host or not all(char.isalnum() or char in ".-_" for char in host):
        raise InputError(
            f"'{address}' is not a cluster's address",
            hint="write what `clusterctl up` printed: an IPv4 address or name, and a port from 1024 up",
        )
    try:
        return f"{socket.gethostbyname(host)}:{int(port)}"
    except (OSError, UnicodeError):
        raise UnreachableError(f"no host is named '{host}'", where=address) from None


def dial(ip: str, port: int) -> str | None:
    """Why a TCP connection fails, or None when it does not."""
    try:
        socket.create_connection((ip, port), _DIAL_TIMEOUT_S).close()
    except OSError as error:
        return (error.strerror or f"no answer in {_DIAL_TIMEOUT_S:.0f} s").lower()
    return None


def greets(ip: str, port: int, timeout_s: float) -> bool:
    """Whether a gRPC server speaks. For one that is frozen, the kernel still takes the connection."""
    with contextlib.suppress(OSError), socket.create_connection((ip, port), timeout_s) as connection:
        return bool(connection.recv(1))
    return False


def check_listening(address: str) -> None:
    """Ray would retry a dead address for minutes."""
    ip, _, port = address.partition(":")
    if problem := dial(ip, int(port)):
        raise UnreachableError(
            f"no cluster answers: {problem}",
            where=address,
            hint="check the address and the firewall, or start one there with `clusterctl up`",
        )


def can_bind(ip: str, port: int = 0) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((ip, port))
        return True
    return False


def interfaces() -> dict[str, IPv4Interface]:
    """Each interface's first IPv4 address."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                request = struct.pack("256s", name.encode())
                replies = (fcntl.ioctl(probe, which, request) for which in (_SIOCGIFADDR, _SIOCGIFNETMASK))
                found[name] = IPv4Interface("/".join(socket.inet_ntoa(each[20:24]) for each in replies))
    return found


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.")


def own_ip(given: str | None, head: str | None = None) -> str:
    """The address or interface given; else the one that faces the head, the only one, or the hostname's."""
    known = {name: str(each.ip) for name, each in interfaces().items() if not each.is_loopback}
    choices = ", ".join(f"{ip} ({name})" for name, ip in known.items()) or "127.0.0.1, for this host alone"
    if given:
        ip = known.get(given, given)
        if not _is_ipv4(ip) or ip == "0.0.0.0" or not can_bind(ip):
            raise InputError(
                f"'{given}' is no IPv4 address or interface of this host",
                where="--ip",
                hint=f"choose from {choices}",
            )
        return ip
    if head:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((head, DEFAULT_PORT))  # looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    if len(known) == 1:
        return next(iter(known.values()))
    with contextlib.suppress(OSError):
        if known and (ip := socket.gethostbyname(socket.gethostname())) in known.values():
            return ip
    raise InputError(
        "cannot tell at which address other hosts reach this one", hint=f"give --ip, from {choices}"
    )


def _is_ipv4(text: str) -> bool:
    try:
        socket.inet_pton(socket.AF_INET, text)
    except (OSError, ValueError):
        return False
    return True
