"""The script that points a job at one release."""

import re
import shlex
from collections.abc import Sequence

from clusterctl.fleet.files.manifest import Manifest

NAME = "env.sh"
_VENDOR = re.compile(r"(?:(.*)/)?(?:op_impl/ai_core|op_api/lib|op_proto/(?:lib|inc))")


def vendor_dirs(manifest: Manifest) -> list[str]:
    """The Ascend vendor folders, wherever they lie; "" is the release itself."""
    found = (_VENDOR.fullmatch(entry.path) for entry in manifest.entries if entry.kind == "folder")
    return sorted({match[1] or "" for match in found if match})


def library_dirs(manifest: Manifest) -> list[str]:
    paths = {entry.path for entry in manifest.entries}
    wanted = ["lib", "lib64", *(f"{vendor}/op_api/lib".lstrip("/") for vendor in vendor_dirs(manifest))]
    at_top = any("/" not in path and re.search(r"\.so(\.|$)", path) for path in paths)
    return [""] * at_top + [folder for folder in wanted if folder in paths]


def render(manifest: Manifest, release_dir: str) -> str:
    """It names the release's own folder, not `current`, so that a running job never sees two releases."""
    lines = ["# Written by clusterctl. Source it before starting a job."]
    lines += [f"export CLUSTERCTL_RELEASE={shlex.quote(release_dir)}"]
    lines += _prepend("PATH", [entry.path for entry in manifest.entries if entry.path == "bin"], release_dir)
    lines += _prepend("LD_LIBRARY_PATH", library_dirs(manifest), release_dir)
    lines += _prepend("ASCEND_CUSTOM_OPP_PATH", vendor_dirs(manifest), release_dir)
    return "\n".join(lines) + "\n"


def _prepend(variable: str, folders: Sequence[str], release_dir: str) -> list[str]:
    value = shlex.quote(":".join(f"{release_dir}/{folder}".rstrip("/") for folder in folders))
    return [f'export {variable}={value}"${{{variable}:+:${variable}}}"'] if folders else []
