"""What mpirun starts in place of each rank.

It asks the host's agent what this rank is, starts it as the guard would, and stays to report how it ended,
which mpirun itself does not say rank by rank. The rank writes straight to the agent's pipes.

    to the agent     ("hello", rank, environment);  ("bound", read-back);  ("exit", ending)
    from the agent   a spec, with stdout and stderr;  or the reason for a refusal
"""

import os
import sys
import time

if __name__ == "__main__":
    sys.path.insert(0, __file__.rsplit("/", 3)[0])

from clusterctl.node.child import Child, receive, send

TYPE_CHECKING = False  # as in child.py
if TYPE_CHECKING:
    import signal
    import socket
else:
    import _signal as signal
    import _socket as socket

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")


def main(path: str) -> None:
    rank = next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), None)
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(path)
    send(agent, ("hello", rank, dict(os.environ)))
    spec, descriptors = receive(agent)
    if not isinstance(spec, dict):
        sys.exit(spec or "the agent has gone")

    # mpirun signals the whole process group, so the rank gets its own copy.
    signalled = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: signalled.append(True))
    child = Child(spec, descriptors[0], descriptors[1], own_group=False)
    # Should mpirun end this process with KILL, the agent still knows how the rank was bound.
    send(agent, ("bound", child.granted()))
    ending = child.ending(os.waitpid(child.pid, 0)[1])
    send(agent, ("exit", {**ending, "at": time.monotonic(), "stopped": bool(signalled)}))
    code = ending["code"]
    os._exit(127 if code is None else code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(sys.argv[1])
