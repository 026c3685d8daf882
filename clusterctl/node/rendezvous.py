"""How the ranks of a built-in benchmark meet without MPI or torch, and how a stuck one is found and ended.

Every rank connects to rank 0 at MASTER_ADDR:MASTER_PORT, and they exchange lines of JSON.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import resource
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from collections.abc import Callable

HOSTS_VARIABLE = "CLUSTERCTL_RANK_HOSTS"  # for rank 0: a JSON object of each host's number of ranks
TIMEOUT_S = 120.0  # for any one wait
MOST_TIMEOUT_S = 1_000_000
ROLL_CALL_S = 4.0  # after a deadline, rank 0 waits this long to hear where the others are
_POLL_S = 0.25
_LINE_BYTES = 4096  # of the first line, before we know who sends it


def seconds(text: str) -> float:
    """The value of -T. A larger one would overflow the timers that end a stuck rank."""
    if not 0 < float(text) <= MOST_TIMEOUT_S:
        raise argparse.ArgumentTypeError(f"give more than 0 and at most {MOST_TIMEOUT_S} seconds")
    return float(text)


def reserve_port() -> socket.socket:
    """A free port, which Linux gives to no other process while this socket is open.

    A server can listen on it meanwhile, but only if it sets SO_REUSEADDR.
    """
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("", 0))
    return reserved


class Rendezvous:
    """A thread ends the process when one stage of the work takes too long, so no wait is for ever."""

    def __init__(self, timeout_s: float, advice: str = "") -> None:
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.find_fault: Callable[[], str | None] = lambda: None  # asked four times a second
        self.timeout_s, self._advice = timeout_s, advice
        self._address = os.environ.get("MASTER_ADDR", "127.0.0.1"), int(os.environ.get("MASTER_PORT", 29500))
        counts = json.loads(os.environ.get(HOSTS_VARIABLE, "{}"))
        self._hosts = [host for host, count in counts.items() for _ in range(count)]
        self._peers: dict[int, Any] = {}
        self._stage = 0, "", 0.0, 0.0
        try:
            self._meet()
        except OSError as error:
            verb = "reach rank 0" if self.rank else "listen"
            self.fail(f"cannot {verb} at {self._address[0]} port {self._address[1]}: {error}")
        self.stage("starting")
        threading.Thread(target=self._watch, daemon=True).start()

    def stage(self, what: str, extra_s: float = 0) -> None:
        """Every rank goes through the same stages, so their number shows which rank is behind."""
        self._stage = self._stage[0] + 1, what, time.monotonic(), self.timeout_s + extra_s

    def collect(self, value: Any) -> list[Any]:
        self.stage("waiting for the other ranks")
        if self.rank:
            self._send(0, value)
            return []
        return [value, *map(self._receive, range(1, self.ranks))]

    def announce(self, value: Any) -> Any:
        self.stage("waiting for the other ranks")
        if self.rank:
            return self._receive(0)
        for peer in self._peers:
            self._send(peer, value)
        return value

    def fail(self, message: str) -> NoReturn:
        """Exit at once: a library's own clean-up can wait for ever on a device that is stuck."""
        print(f"{self._name(self.rank)}: {message}", file=sys.stderr, flush=True)
        os._exit(1)

    def _meet(self) -> None:
        if self.rank:
            connection, self._peers[0] = self._connect(None, self.timeout_s + ROLL_CALL_S)
            self.announce(None)  # the stages' clocks start together
            connection.settimeout(None)
        elif self.ranks > 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
            family = socket.getaddrinfo(*self._address)[0][0]
            self._server = socket.create_server(self._address, family=family, backlog=self.ranks)
            self._peers = {rank: file for rank, (file, _) in self._accept(self.timeout_s).items()}
            if missing := [rank for rank in range(1, self.ranks) if rank not in self._peers]:
                self.fail(
                    f"{self._names(missing)} did not arrive within {self.timeout_s:g} s. Check that it"
                    f" started, and that it can reach {self._address[0]} port {self._address[1]}."
                )
            self.announce(None)

    def _connect(self, message: Any, timeout_s: float) -> tuple[socket.socket, Any]:
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                connection = socket.create_connection(self._address, timeout_s)
                break
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        file = _as_file(connection)
        _write(file, [self.rank, message])
        return connection, file

    def _accept(self, timeout_s: float) -> dict[int, tuple[Any, Any]]:
        """Each rank that connects in time, with its first message. Anything else that connects is dropped."""
        found: dict[int, tuple[Any, Any]] = {}
        deadline = time.monotonic() + timeout_s
        while len(found) < self.ranks - 1 and (left_s := deadline - time.monotonic()) > 0:
            self._server.settimeout(left_s)
            with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
                connection = self._server.accept()[0]
                connection.settimeout(min(left_s, ROLL_CALL_S))
                file = _as_file(connection)
                rank, message = json.loads(file.readline(_LINE_BYTES))
                connection.settimeout(None)
                if isinstance(rank, int) and 0 < rank < self.ranks:
                    found[rank] = file, message
        return found

    def _send(self, peer: int, value: Any) -> None:
        try:
            _write(self._peers[peer], value)
        except OSError:
            self._lost(peer)

    def _receive(self, peer: int) -> Any:
        try:
            return json.loads(self._peers[peer].readline())
        except (OSError, ValueError):
            self._lost(peer)

    def _lost(self, peer: int) -> NoReturn:
        time.sleep(ROLL_CALL_S)  # the first rank to exit is shown as the cause, and this one is not it
        self.fail(f"lost the connection to {self._name(peer)}")

    def _watch(self) -> None:
        while True:
            # Loading a library holds Python's lock, so if that hangs, only the kernel can end the process.
            signal.alarm(int(self.timeout_s + 5 * ROLL_CALL_S))
            time.sleep(_POLL_S)
            if fault := self.find_fault():
                self.fail(fault)
            number, what, began, allowed_s = self._stage
            if time.monotonic() > began + allowed_s:
                self.fail(
                    f"no progress for {allowed_s:.0f} s: {self._roll_call(number, what)}.{self._advice}"
                )

    def _roll_call(self, number: int, what: str) -> str:
        """Who is stuck, and where. Rank 0 works it out; the others speak only if rank 0 does not."""
        if self.rank:
            with contextlib.suppress(OSError):
                self._connect([number, what], ROLL_CALL_S)
            time.sleep(2 * ROLL_CALL_S)
            return f"rank 0 at {self._address[0]} does not answer, and this rank is {what}"
        stages = {rank: stage for rank, (_, stage) in self._accept(ROLL_CALL_S).items()}
        stages[0] = [number, what]
        if silent := [rank for rank in range(self.ranks) if rank not in stages]:
            return f"{self._names(silent)} does not answer, and rank 0 is {what}"
        first = min(stages.values())
        behind = [rank for rank in sorted(stages) if stages[rank] == first]
        if len(behind) == self.ranks:
            return f"every rank is stuck {what}"
        return f"{self._names(behind)} is stuck {first[1]}, and the other ranks are further on"

    def _name(self, rank: int) -> str:
        own = socket.gethostname().partition(".")[0] if rank == self.rank else None
        host = self._hosts[rank] if rank < len(self._hosts) else own
        return f"rank {rank} on {host}" if host else f"rank {rank}"

    def _names(self, ranks: list[int]) -> str:
        others = ", ".join(map(self._name, ranks[1:8])) + (f" and {len(ranks) - 8} more" * (len(ranks) > 8))
        return self._name(ranks[0]) + (f" (like {others})" if others else "")


def _as_file(connection: socket.socket) -> Any:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection.makefile("rwb")


def _write(file: Any, value: Any) -> None:
    file.write(json.dumps(value).encode() + b"\n")
    file.flush()
