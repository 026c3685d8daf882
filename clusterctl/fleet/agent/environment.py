"""The user's own environment, saved before Ray and we add to it, for ranks to start from."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

_SAVED = "CLUSTERCTL_SAVED_ENVIRON"
_PRIVATE = ("RAY_", "CLUSTERCTL_")


def user_environ() -> dict[str, str]:
    """In an agent: the environment that `up`, `join` or the embedded controller was started with.

    On a cluster that someone else started it is the raylet's, which is what `ray start` was given.
    No RAY_ or CLUSTERCTL_ variable is in it, so neither is the token.
    """
    if path := os.environ.get(_SAVED):
        saved: dict[str, str] = json.loads(Path(path).read_text())
        return saved
    found = _of_raylet() or dict(os.environ)
    if "libjemalloc" in found.get("LD_PRELOAD", "") and "/ray/" in found["LD_PRELOAD"]:
        del found["LD_PRELOAD"]  # `ray start` sets it only when the user had none
    return _without_private(found)


def for_node(folder: Path) -> dict[str, str]:
    """Save this process's environment in a node's folder, and return the one to start the node with."""
    from clusterctl.model import paths

    saved = _without_private(os.environ)
    if saved.get("LC_CTYPE") == "C.UTF-8" and "LC_CTYPE" not in _initial("self"):
        del saved["LC_CTYPE"]  # Python's doing, when it starts in the C locale
    path = folder / "environ.json"
    path.touch(0o600)
    path.write_text(json.dumps(saved))
    ours = {_SAVED: path, "CLUSTERCTL_HOME": paths.home(), "CLUSTERCTL_RUNTIME_DIR": paths.runtime_dir()}
    env = saved | {name: str(value) for name, value in ours.items()}
    if entries := env.get("PYTHONPATH"):  # the node runs in another folder
        env["PYTHONPATH"] = ":".join(str(Path(entry).absolute()) for entry in entries.split(":"))
    return env


def _without_private(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_PRIVATE)}


def _initial(pid: str) -> dict[str, str]:
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return {}


def _of_raylet() -> dict[str, str]:
    return _initial(os.environ["RAY_RAYLET_PID"]) if "RAY_RAYLET_PID" in os.environ else {}
