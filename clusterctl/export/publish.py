"""Getting metrics to Prometheus: a Pushgateway, a node_exporter textfile, or an endpoint to scrape."""

import base64
import gzip
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from prometheus_client import generate_latest

from clusterctl.export.metrics import Sheet, gather
from clusterctl.model.errors import ClusterctlError, InputError, WorkError
from clusterctl.model.paths import short_hostname
from clusterctl.store import Store

DEADLINE_S = 10.0
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True, slots=True)
class Gateway:
    url: str  # of the group that a push replaces, without credentials
    authorization: str | None = field(repr=False)


def parse_gateway(text: str) -> Gateway:
    """HOST:PORT or a URL, which may hold USER:PASSWORD@ and may name its own /metrics/job/... group."""
    try:
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    # An @ after the host means that a password holds a bare / ? or #, and part of it would be shown.
    # The command line is stored with the run, where a password is known only as ://USER:PASSWORD@.
    if not usable or url.query or url.fragment or "@" in url.path or text.count("@") > ("://" in text):
        raise InputError(
            "this is not a Pushgateway's address",
            where="--push",
            hint="write it like monitor:9091 or http://USER:PASSWORD@monitor:9091, "
            "with any / ? # or @ in the login percent-encoded",
        )
    path = quote(url.path.rstrip("/"), safe="/%")
    if "/metrics/job/" not in path:
        path = f"{path.removesuffix('/metrics')}/metrics/job/clusterctl/instance/{quote(short_hostname())}"
    login = unquote(f"{url.username}:{url.password or ''}").encode(errors="surrogateescape")
    authorization = f"Basic {base64.b64encode(login).decode()}" if url.username else None
    return Gateway(f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}", authorization)


def publish(store: Store, *, push: str | None, textfile: Path | None) -> list[str]:
    """Send the store's metrics, and return a warning for each place that they did not reach in time."""
    if push is None and textfile is None:
        return []
    try:
        sheet = gather(store)
    except ClusterctlError as error:
        return [f"metrics were not published: {error}"]
    warnings = []
    sends: dict[str, Callable[[], None]] = {}
    if textfile is not None:
        sends[f"metrics were not written to {textfile}"] = partial(_write, sheet, textfile)
    if push is not None:
        try:
            gateway = parse_gateway(push)
            sends[f"metrics were not pushed to {gateway.url}"] = partial(_push, sheet, gateway)
        except InputError as error:
            warnings.append(f"metrics were not pushed: {error}")
    return warnings + _attempt(sends)


def _attempt(sends: dict[str, Callable[[], None]]) -> list[str]:
    """In threads that can be left behind, since no socket timeout bounds DNS, a trickle or a hung mount."""
    failures = dict.fromkeys(sends, f"no answer in {DEADLINE_S:g} s")

    def send(what: str) -> None:
        try:
            sends[what]()
            del failures[what]
        except Exception as error:  # whatever it is, it must not fail the run
            failures[what] = _reason(error)

    deadline = time.monotonic() + DEADLINE_S
    threads = [threading.Thread(target=send, args=(what,), name="publish", daemon=True) for what in sends]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return [f"{what}: {reason}" for what, reason in failures.copy().items()]


def _reason(error: Exception) -> str:
    if isinstance(error, HTTPError):
        error.close()
        return f"it answered {error.code} {error.reason}"
    cause = getattr(error, "reason", error)
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__


def _push(sheet: Sheet, gateway: Gateway) -> None:
    # PUT replaces the whole group. POST would keep the bandwidth that an invalid result has retired.
    request = Request(gateway.url, generate_latest(sheet), {"Content-Type": CONTENT_TYPE}, method="PUT")
    if gateway.authorization:
        request.add_unredirected_header("Authorization", gateway.authorization)
    urlopen(request, timeout=2 * DEADLINE_S).close()


def _write(sheet: Sheet, path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")  # a rename would replace a device or a pipe
    target = path.resolve()
    with NamedTemporaryFile(dir=target.parent, prefix=".clusterctl-", delete=False) as file:
        try:
            file.write(generate_latest(sheet))
            file.flush()
            # node_exporter runs as another user, so our umask must not decide who may read it.
            Path(file.name).chmod(0o644)
            Path(file.name).replace(target)
        finally:
            Path(file.name).unlink(missing_ok=True)


_ADDRESS = re.compile(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9._-]*)):)?([0-9]{1,5})")


def parse_listen(text: str) -> tuple[str, int]:
    """A host and a port. Without a host it is loopback, where most servers would take every interface."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match[3]) > 65535:
        hint = "write PORT or HOST:PORT, like 9787, 0.0.0.0:9787 or [::1]:9787"
        raise InputError(f"'{text}' is not an address to listen on", where="--listen", hint=hint)
    return match[1] or match[2] or "127.0.0.1", int(match[3])


class MetricsServer(ThreadingTCPServer):
    """Not prometheus-client's server, which looks its own name up in DNS and waits for ever on a client."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, warn: Callable[[str], None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.warn = warn
        self._one_scrape = threading.Lock()
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise WorkError(
                f"cannot listen on {host}:{port}: {error.strerror}",
                hint="give --listen a free port, and an address of this host",
            ) from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"

    def scrape(self) -> bytes:
        with self._one_scrape, Store() as store:  # opened anew, since a repair replaces the file
            return generate_latest(gather(store))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # else the client hung up
            self.warn(f"a scrape failed: {sys.exception()!r}")


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 30

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self._reply(404, b"The metrics are at /metrics.\n")
            return
        try:
            self._reply(200, self.server.scrape())
        except ClusterctlError as error:  # an empty page would read as a fleet with nothing wrong
            self.server.warn(str(error))
            self._reply(503, f"{error.message}\n".encode(errors="backslashreplace"))

    def _reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        if status == 200 and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
