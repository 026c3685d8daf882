"""Addresses and ports: reading them, choosing this host's, and finding out quickly what answers."""

import contextlib
import errno
import fcntl
import os
import socket
import ssl
import struct
import time
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from ipaddress import IPv4Interface
from pathlib import Path
from typing import Self

from clusterctl.model.errors import InputError, UnreachableError

DEFAULT_PORT = 6379
BEAT_S = 1.0  # how often leases are renewed
TICK_S = 0.5  # how often silence is counted
_RECOVERY_S = 1.5  # for ARP and a dial to show that a link is back
_DIALS_AT_ONCE = 128
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_TLS_VARIABLES = ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY")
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


def dial(ip: str, port: int, timeout_s: float = 3) -> str | None:
    """Why a TCP connection fails, or None when it does not."""
    try:
        socket.create_connection((ip, port), timeout_s).close()
    except OSError as error:
        return (error.strerror or f"no answer in {timeout_s:g} s").lower()
    return None


def dial_all(peers: Mapping[str, tuple[str, int]]) -> dict[str, str]:
    """Those that take no connection, each with the reason."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_DIALS_AT_ONCE) as pool:
        problems = pool.map(lambda peer: dial(*peer), peers.values())
    return {name: problem for name, problem in zip(peers, problems, strict=True) if problem}


class Silence:
    """How long a peer has been silent, and whether that ends a lease. Both of its ends use this.

    After an outage TCP may wait as long again before it resends. So a silent peer's host is dialled: if
    the network was down and is back, the peer gets that time too. Silence is counted in ticks, not by
    the clock, so that a process that was itself paused blames nobody.
    """

    def __init__(self, peer: tuple[str, int] | None) -> None:
        self._peer = peer
        self._dial: socket.socket | None = None
        self.heard()

    def heard(self) -> None:
        self.heard_at = time.monotonic()
        self.seconds = self._resend_s = 0.0
        self._down = False

    def outlasts(self, lease_s: float) -> bool:
        """Call it every TICK_S."""
        self.seconds += TICK_S
        if self._dial:
            was_down, self._down = self._down, not _answered(self._dial)
            if was_down and not self._down:
                self._resend_s = min(2 * (self.seconds + BEAT_S), 4 * lease_s)
        self.close()
        if self._peer and self.seconds >= 2 * BEAT_S:
            with contextlib.suppress(OSError):  # out of file descriptors
                self._dial = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                self._dial.connect_ex(self._peer)
        return self.seconds > max(lease_s + BEAT_S + _RECOVERY_S * self._down, self._resend_s)

    def close(self) -> None:
        if dial := self._dial:
            self._dial = None
            dial.close()


def _answered(dial: socket.socket) -> bool:
    """A refusal counts, since it too has crossed the network."""
    with contextlib.suppress(OSError):
        return bool(dial.getpeername())
    return dial.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED


@dataclass(frozen=True, slots=True)
class Keys:
    """The files that TLS needs on one host."""

    ca: Path
    cert: Path
    key: Path

    @classmethod
    def inside(cls, folder: Path) -> Self:
        return cls(folder / "ca.crt", folder / "tls.crt", folder / "tls.key")

    @classmethod
    def from_ray_variables(cls) -> Self | None:
        if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
            return None
        return cls(*(Path(os.environ.get(name, name)) for name in _TLS_VARIABLES))

    @property
    def ray_variables(self) -> dict[str, str]:
        return {"RAY_USE_TLS": "1", **dict(zip(_TLS_VARIABLES, map(str, astuple(self)), strict=True))}

    def context(self, *, server: bool = False) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(self.ca)
        context.load_cert_chain(self.cert, self.key, password="")  # never prompt
        return context


def greet(ip: str, port: int, context: ssl.SSLContext | None, timeout_s: float) -> OSError | None:
    """Why a gRPC server does not speak. For one that is frozen, the kernel still takes the connection."""
    try:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection((ip, port), timeout_s))
            if context:
                context.set_alpn_protocols(["h2"])
                connection = stack.enter_context(context.wrap_socket(connection, server_hostname=ip))
            else:
                connection.sendall(_HTTP2_PREFACE)  # a TLS server hangs up on it
            return None if connection.recv(1) == b"\0" else ConnectionResetError("it hung up")
    except OSError as error:
        return error


def check_listening(address: str) -> None:
    """Ray would retry a dead address for minutes."""
    ip, _, port = address.partition(":")
    if problem := dial(ip, int(port)):
        raise UnreachableError(
            f"no cluster answers: {problem}",
            where=address,
            hint="check the address and the firewall, or start one there with `clusterctl up`",
        )


def check_tls(address: str, keys: Keys | None) -> None:
    """When only one side has keys, or they do not match, Ray just waits."""
    ip, _, port = address.partition(":")

    def attempt(context: ssl.SSLContext | None) -> OSError | None:
        return greet(ip, int(port), context, 3)

    if not (error := attempt(keys.context() if keys else None)) or isinstance(error, TimeoutError):
        return
    if not keys:
        if not isinstance(attempt(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)), ssl.SSLCertVerificationError):
            return
        problem = "the cluster uses TLS, and this host has no keys for it"
    elif not attempt(None):
        problem = "this host has TLS keys, and the cluster does not use TLS"
    else:
        problem = f"this host's TLS keys do not fit the cluster: {getattr(error, 'verify_message', error)}"
    hint = "give `join` the head's whole token file with --token-file, or your site's keys with --tls-dir"
    raise UnreachableError(problem, where=address, hint=hint)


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
