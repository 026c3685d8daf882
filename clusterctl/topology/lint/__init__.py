"""What would make NCCL refuse a topology, or lose bandwidth over it without a word."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from clusterctl.model.errors import InputError
from clusterctl.model.text import decode, read_bytes
from clusterctl.topology.discovery import discover, stale_gpu_numbers
from clusterctl.topology.element import Element
from clusterctl.topology.lint import devices, environment, live, structure, syntax
from clusterctl.topology.lint.rules import RULES, Fault, Finding, findings
from clusterctl.topology.machine import Machine
from clusterctl.topology.settings import ENVIRONMENT, Setting, nccl_settings
from clusterctl.topology.xmlfile import MAX_BYTES, as_machine, parse

__all__ = ["RULES", "Document", "Finding", "lint_files", "lint_host", "lint_machine", "read_document"]


@dataclass(frozen=True, slots=True)
class Document:
    """A topology or graph file. Its bytes are kept, since the libraries refuse some encodings."""

    source: str
    data: bytes
    root: Element
    machine: Machine | None  # None: a graph file


def read_document(path: Path | str) -> Document:
    return as_document(read_bytes(Path(path), "topology file", MAX_BYTES), str(path))


def as_document(data: bytes, source: str) -> Document:
    root = parse(decode(data), source)
    return Document(source, data, root, None if root.tag == "graphs" else as_machine(root, source))


def lint_machine(machine: Machine) -> list[Finding]:
    """For a discovered or a loaded machine. Its file's spelling and the environment are not looked at."""
    if not machine.known:
        return []
    if machine.from_matrix:
        return findings(devices.uneven_links(machine), machine.source)
    written = machine.root.line is not None
    return findings([*(structure.check(machine) if written else ()), *devices.check(machine)], machine.source)


def lint_files(
    documents: Sequence[Document], host: Machine | None = None, gpus: int | None = None
) -> list[Finding]:
    """Each file alone, and graphs against a topology beside them; or, given a host, each only against it."""
    machines = [each.machine for each in documents if each.machine]
    found = []
    for document in documents:
        faults = list(_against(document, host, gpus) if host else _alone(document))
        if document.machine is None and not host and (len(machines) == 1 or gpus):
            faults += _against(document, machines[0] if len(machines) == 1 else Machine.unknown(), gpus)
        found += findings(faults, document.source)
    return found


def _alone(document: Document) -> Iterator[Fault]:
    machine = document.machine
    if machine and machine.from_matrix:
        yield from devices.uneven_links(machine)
        return
    rccl = machine is not None and machine.rccl
    yield from syntax.check_bytes(document.data)
    yield from syntax.check_text(decode(document.data), rccl=rccl)
    yield from syntax.check_limits(document.root, rccl=rccl)
    yield from (
        (*structure.check(machine), *devices.check(machine))
        if machine
        else structure.check_graphs(document.root)
    )


def _against(document: Document, host: Machine, gpus: int | None) -> Iterator[Fault]:
    if document.machine:
        document.machine.need_busids()
        stale = [("live-gpu-number", *each) for each in stale_gpu_numbers(document.machine, host)]
        return chain(live.check(document.machine, host), stale)
    return structure.check_graphs_against(document.root, host, gpus or len(host.gpus))


def lint_host(
    documents: Sequence[Document] = (),
    gpus: int | None = None,
    environ: Mapping[str, str] | None = None,
    root: Path = Path("/"),
) -> list[Finding]:
    """This host, its NCCL settings, the files that those name, and `documents` against it."""
    environ = os.environ if environ is None else environ
    host, settings = discover(root, environ), nccl_settings(environ, root)
    found = lint_files(documents, host, gpus) + lint_machine(host)
    found += findings(environment.check_visible(host, environ), ENVIRONMENT)
    for name, setting in settings.items():
        found += findings(environment.check_setting(name, setting, host), setting.source)
    if (default := root / environment.DEFAULT_TOPOLOGY).exists():
        settings.setdefault("NCCL_TOPO_FILE", Setting(str(default)))
    given = {Path(each.source).resolve() for each in documents}
    for name in ("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE"):
        if name in settings and settings[name].value and Path(settings[name].value).resolve() not in given:
            found += _named_file(name, settings[name], host, gpus)
    return found


def _named_file(name: str, setting: Setting, host: Machine, gpus: int | None) -> list[Finding]:
    try:
        document = read_document(setting.value)
    except InputError as error:
        return findings(
            [("file-missing", setting.line, f"{name}: {error.where}: {error.message}")], setting.source
        )
    if (document.machine is None) != (name == "NCCL_GRAPH_FILE"):
        message = f"{name}: {setting.value} holds <{document.root.tag}>, which is the other variable's"
        return findings([("file-missing", setting.line, message)], setting.source)
    return lint_files([document]) + lint_files([document], host, gpus)
