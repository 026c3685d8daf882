"""Settings that make NCCL and torch keep what `clusterctl explain` reads. The user's own settings win."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from clusterctl.node.rendezvous import reserve_port

FOLDER_VARIABLE = "CLUSTERCTL_EVIDENCE"  # also how a job's processes are found
RANK_VARIABLE = "CLUSTERCTL_EVIDENCE_RANK"
DUMP_PREFIX = "rank_"

# torch renamed these in 2.8, and some of its code still reads the old names.
SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
PIPE_VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
# torch fails to start when it cannot make its pipe, and a container has /tmp if nothing else of the host.
_PIPES = Path("/tmp")


def run_folder(run_dir: Path) -> Path:
    """It holds one folder for each job of the run."""
    return run_dir.with_name(f"{run_dir.name}.evidence")


class JobEvidence:
    """One job's RAS port, dump folder and dump pipes on this host."""

    def __init__(self, run_dir: Path, job: str) -> None:
        self._folder = run_folder(run_dir) / job
        self._pipes = f"clusterctl-{job}-"
        self._ras_port = reserve_port()  # NCCL may not listen on it until minutes into the job
        with contextlib.suppress(OSError):  # `explain` reports the dumps as missing
            self._folder.mkdir(mode=0o700, parents=True)

    def defaults(self, rank: int, env: Mapping[str, str], *, wrapped: bool) -> dict[str, str]:
        """What to put under the rank's environment. A wrapper may hide /tmp, so it gets no pipe."""
        found = {
            FOLDER_VARIABLE: str(self._folder),
            RANK_VARIABLE: str(rank),
            "NCCL_RAS_ADDR": f"127.0.0.1:{self._ras_port.getsockname()[1]}",
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
            "SPT_NOENV": "1",  # or setproctitle erases the variables by which ranks are found
        }
        for names, ours in ((SIZE_VARIABLES, "2000"), (DUMP_VARIABLES, str(self._folder / DUMP_PREFIX))):
            found |= dict.fromkeys(names, next((env[name] for name in names if name in env), ours))
        return found if wrapped else found | {PIPE_VARIABLE: str(_PIPES / self._pipes)}

    def release(self) -> None:
        """Dumps stay, for the controller to fetch."""
        self._ras_port.close()
        with contextlib.suppress(OSError):
            for name in os.listdir(_PIPES):  # noqa: PTH208  (a glob would compile a pattern for each job)
                if name.startswith(self._pipes):
                    (_PIPES / name).unlink()
        with contextlib.suppress(OSError):
            self._folder.rmdir()
            self._folder.parent.rmdir()
