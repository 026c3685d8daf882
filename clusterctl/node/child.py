"""What the guard and the shim share: how they start a rank, and how they talk to the agent."""

from __future__ import annotations

import ctypes
import errno
import marshal
import os
import sys
import warnings  # noqa: F401  (os.execvpe imports it, which would be paid for in every child)

from clusterctl.node.enforce import Refused, enforce, libc

# typing, and the wrappers round these two modules, would double the time that a shim takes to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
    from typing import Any
else:
    import _signal as signal
    import _socket as socket

_PR_SET_PDEATHSIG = 1
_PR_SET_PTRACER, _ANYONE = 0x59616D61, ctypes.c_ulong(-1)
_prctl = libc.prctl
# All that the guard, the shim or Python itself handles or ignores.
_CHANGED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ)
_LONGEST_ERROR = 2000  # the report must fit in a pipe that nobody reads yet
_HEADER = 4
_MAX_DESCRIPTORS = 2


class Child:
    """`spec` has argv, env, cwd and traceable, and `bind`: the arguments of `enforce`."""

    def __init__(self, spec: dict[str, Any], stdout: int, stderr: int, *, own_group: bool) -> None:
        self._reports, report = os.pipe()
        self._granted: dict[str, Any] | None = None
        parent = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, _CHANGED)
        try:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    if own_group:
                        os.setpgid(0, 0)  # so that a script's `kill 0` spares the other ranks
                    signal_when_orphaned(signal.SIGKILL, parent)
                    _become(spec, stdout, stderr, report)
                finally:
                    os._exit(127)
        except OSError:
            os.close(self._reports)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _CHANGED)
            os.close(report)

    def granted(self) -> dict[str, Any]:
        """Wait for the exec. What the kernel granted just before it, or the reason that it never came."""
        if self._granted is None:
            self._granted = {}
            with open(self._reports, "rb") as reports:
                while reports.peek(1):
                    self._granted.update(marshal.load(reports))
        return self._granted

    def ending(self, status: int) -> dict[str, Any]:
        return {"code": os.waitstatus_to_exitcode(status), **self.granted()}


def signal_when_orphaned(number: int, parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def _become(spec: dict[str, Any], stdout: int, stderr: int, report: int) -> None:
    for number in _CHANGED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    if spec["traceable"]:  # under Yama, py-spy could not read the rank otherwise
        _prctl(_PR_SET_PTRACER, _ANYONE, 0, 0, 0)
    try:
        _enter(spec["cwd"])
        cpus, memory, limits = enforce(*spec["bind"])
        os.write(report, marshal.dumps({"cpus": cpus, "memory": memory, "limits": limits}))
        _exec(spec["argv"], spec["env"])
    except Exception as error:
        os.write(report, marshal.dumps({"code": None, "error": str(error)[:_LONGEST_ERROR]}))


def _enter(folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError as error:
        raise Refused(f"cannot enter the folder {folder}: {error.strerror}") from None


def _exec(argv: tuple[str, ...], env: dict[str, str]) -> None:
    program = argv[0]
    try:
        os.execvpe(program, argv, env)
    except ValueError as error:
        why = str(error)
    except OSError as error:
        why = str(error.strerror)
        if error.errno == errno.ENOEXEC:
            why = "it is built for another architecture, or is a script with no #! line"
        elif error.errno == errno.ENOENT and "/" not in program:
            why = f"not found on PATH ({env.get('PATH', os.defpath)})"
        elif error.errno == errno.ENOENT and os.path.exists(program):
            why = "the interpreter or loader that it names is missing (CRLF line ends in a script do this)"
    raise Refused(f"cannot run {program}: {why}")


def send(peer: socket.socket, message: object, descriptors: tuple[int, ...] = ()) -> None:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    data = len(body).to_bytes(_HEADER, "little") + body
    rights = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors)
    sent = peer.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]) if descriptors else 0
    if sent < len(data):
        peer.sendall(data[sent:])


def receive(peer: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors; None once the other end has gone."""
    try:
        room = socket.CMSG_LEN(4 * _MAX_DESCRIPTORS)
        header, passed, _, _ = peer.recvmsg(_HEADER, room, socket.MSG_CMSG_CLOEXEC)
        descriptors = [each for _, _, rights in passed for each in memoryview(rights).cast("i")]
        header += _exactly(peer, _HEADER - len(header))
        return marshal.loads(_exactly(peer, int.from_bytes(header, "little"))), descriptors
    except (OSError, EOFError):
        return None, []


def _exactly(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := peer.recv(size - len(data))):
            raise EOFError
        data += more
    return data
