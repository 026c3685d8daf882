"""What a host remembers of its cluster: the node that it started."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from clusterctl.model import paths
from clusterctl.model.errors import InputError
from clusterctl.model.text import read_text
from clusterctl.node.processes import start_ticks

FORMAT = 1
_MIN_PORTS = 16  # two for the node, and one for each agent and each controller


class DamagedRecord(InputError):
    pass


@dataclass(frozen=True, slots=True)
class Settings:
    """What `up` or `join` was told about this host's node."""

    labels: dict[str, str] = field(default_factory=dict)
    controller_only: bool = False
    first_port: int = 0  # 0: any
    last_port: int = 0
    tls_dir: str = ""  # the site's own keys


@dataclass(frozen=True, slots=True)
class Membership:
    address: str
    ip: str
    head: bool
    node_id: str
    folder: str
    pid: int  # the keeper's
    started: str  # see `process_start`
    settings: Settings
    tls: bool = False

    @property
    def running(self) -> bool:
        return process_start(self.pid) == self.started


def process_start(pid: int) -> str | None:
    """The boot and the tick at which a live process started, which a reused pid cannot share."""
    ticks = start_ticks(pid)
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return f"{boot}/{ticks}" if ticks else None


def record_path() -> Path:
    return paths.host_dir() / "cluster.json"


def state_folder(port: int) -> Path:
    """Where a head keeps its hosts, drains and labels. It outlasts `down`."""
    return paths.host_dir() / f"head-{port}"


def node_folder() -> Path:
    """Local, and named after the home, so that each home may run a node of its own here."""
    return paths.runtime_dir() / f"node-{zlib.crc32(os.fsencode(paths.host_dir())):08x}"


def load() -> Membership | None:
    """This host's node. The copy in a node's own folder stands in when the home's is lost."""
    try:
        record = _read(record_path())
    except DamagedRecord:
        if record := _read(node_folder() / record_path().name):
            return record
        raise
    return record or _read(node_folder() / record_path().name)


def _read(path: Path) -> Membership | None:
    if not path.exists():
        return None
    try:
        fields = json.loads(read_text(path, "cluster record", 1 << 20))
        if (version := fields.pop("format")) != FORMAT:
            raise InputError(
                f"the cluster record has format {version}, and this version reads {FORMAT}",
                where=str(path),
                hint="run `down` with the clusterctl that started this node",
            )
        found = Membership(**fields | {"settings": Settings(**fields["settings"])})
        if _well_typed(found) and _well_typed(found.settings):
            return found
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise DamagedRecord("the cluster record is damaged", where=str(path), hint="`clusterctl down` clears it")


def _well_typed(record: Membership | Settings) -> bool:
    return all(
        type(getattr(record, each.name)).__name__ == str(each.type).partition("[")[0]
        for each in dataclasses.fields(record)
    )


def save(record: Membership) -> None:
    text = json.dumps({"format": FORMAT, **dataclasses.asdict(record)}, indent=2)
    write_private(Path(record.folder) / record_path().name, text)
    write_private(record_path(), text)


def write_private(path: Path, text: str) -> None:
    """Atomically, since other hosts may read it at this moment; mkstemp's mode is 0600."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(text + "\n")
        Path(name).replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            Path(name).unlink()


def parse_ports(text: str | None) -> tuple[int, int]:
    if text is None:
        return 0, 0
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text.strip())
    first, last = (int(match[1]), int(match[2])) if match else (0, 0)
    if not 1024 <= first <= last - _MIN_PORTS + 1 or last > 65535:
        raise InputError(
            f"'{text}' is not a range of at least {_MIN_PORTS} ports between 1024 and 65535",
            where="--ports",
            hint="write it like 20000-20099",
        )
    return first, last
