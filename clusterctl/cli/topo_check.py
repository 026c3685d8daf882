"""`topo lint` and `topo diff`, for files, this host or a fleet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from clusterctl.cli.options import address_option, hosts_option, skip_unreachable_option
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import fold
from clusterctl.model.units import plural

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet
    from clusterctl.topology.compare import LikeMachines
    from clusterctl.topology.lint import Finding

_MOST_DIFFERENCES = 24
_files_argument = click.argument("files", nargs=-1, type=click.Path(path_type=Path))


@contextmanager
def _fleet(
    address: str | None, hosts: str | None, skip_unreachable: bool
) -> Iterator[tuple[Fleet, list[str]]]:
    from clusterctl.fleet.fleet import open_fleet
    from clusterctl.fleet.names import choose_hosts
    from clusterctl.store import new_run_id

    with open_fleet(address, run_id=new_run_id(), purpose="topo") as fleet:
        attached = choose_hosts(fleet, hosts, skip_unreachable)
        for name, why in attached.left_out.items():
            Terminal(stderr=True).warn(f"{name} is left out: {why}")
        yield fleet, [host.name for host in attached.hosts]


@click.command("lint")
@_files_argument
@click.option(
    "--live", is_flag=True, help="Also check the host, its NCCL settings, and the files against it."
)
@click.option(
    "--gpus", type=click.IntRange(1), help="The GPUs a host that a graph file must fit. Default: all."
)
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@hosts_option
@address_option
@skip_unreachable_option
@json_option
def lint_command(
    files: tuple[Path, ...],
    live: bool,
    gpus: int | None,
    strict: bool,
    hosts: str | None,
    address: str | None,
    skip_unreachable: bool,
    as_json: bool,
) -> int:
    """Find what NCCL would refuse, or lose bandwidth over. Exits 1 on an error.

    FILES are topology or graph files. Without any, or with --hosts, --live is implied.

    \b
    Examples:
      clusterctl topo lint topology/nvlink-8gpu.xml
      clusterctl topo lint topo.xml graph.xml --live
      clusterctl topo lint --live --hosts gpu[01-16]
    """
    from clusterctl.topology.lint import lint_files, lint_host, read_document

    documents = [read_document(file) for file in files]
    found: dict[Finding, list[str]] = {each: [] for each in lint_files(documents, gpus=gpus)}
    if hosts or address:
        with _fleet(address, hosts, skip_unreachable) as (fleet, names):
            for name, findings in fleet.each(lint_host, names, documents, gpus).all().items():
                for finding in findings:
                    found.setdefault(finding, []).append(name)
    elif live or not files:
        found |= {each: [] for each in lint_host(documents, gpus)}
    errors = sum(each.severity == "error" for each in found)
    if as_json:
        print_json({"findings": [{**asdict(each), "hosts": names} for each, names in found.items()]})
    else:
        terminal = Terminal()
        _print_findings(terminal, found)
        summary = f"{plural(errors, 'error')}, {plural(len(found) - errors, 'warning')}"
        terminal.line(summary if found else "no faults found", style="red" if errors else "green")
    return int(bool(found if strict else errors))


def _print_findings(terminal: Terminal, found: Mapping[Finding, list[str]]) -> None:
    by_rule: dict[str, list[Finding]] = {}
    for finding in sorted(found, key=lambda each: each.severity):
        by_rule.setdefault(finding.rule, []).append(finding)
    for findings in by_rule.values():
        for each in findings:
            place = each.source + (f":{each.line}" if each.line else "")
            if found[each]:
                place = fold(found[each]) + ("" if each.source == "this host" else f": {place}")
            terminal.line((place, "bold"), ": ", status(each.severity), f" [{each.rule}] {each.message}")
        terminal.line(f"  consequence: {findings[0].consequence}", style="dim")
        terminal.line(f"  fix: {findings[0].fix}", style="dim")


@click.command("diff")
@_files_argument
@hosts_option
@address_option
@skip_unreachable_option
@json_option
def diff_command(
    files: tuple[Path, ...], hosts: str | None, address: str | None, skip_unreachable: bool, as_json: bool
) -> int:
    """Group files or hosts by topology, and explain the odd ones. Exits 1 if any differ.

    One file is compared with this host or, with --hosts, with each of those.

    \b
    Examples:
      clusterctl topo diff before.xml after.xml
      clusterctl topo diff dumps/*.xml
      clusterctl topo diff --hosts gpu[01-16]
    """
    from clusterctl.topology import discover, load
    from clusterctl.topology.compare import group, group_by_file

    machines = {str(file): load(file) for file in files}
    on_fleet = bool(hosts or address)
    if len(files) > 1 and on_fleet:
        raise InputError("hosts are compared with each other, or with one file")
    if not files and not on_fleet:
        raise InputError("nothing to compare", hint="give one file, several, or --hosts")
    if on_fleet:
        with _fleet(address, hosts, skip_unreachable) as (fleet, names):
            live = fleet.each(discover, names).all()
    else:
        live = {"this host": discover()} if len(files) == 1 else {}
    groups = group_by_file(*machines.popitem(), live) if len(files) == 1 else group(machines | live)
    if as_json:
        print_json({"identical": len(groups) == 1, "groups": groups})
    else:
        _print_groups(Terminal(), groups, folded=not files)
    return int(len(groups) > 1)


def _print_groups(terminal: Terminal, groups: Sequence[LikeMachines], *, folded: bool) -> None:
    names = [fold(each.members) if folded else ", ".join(each.members) for each in groups]
    if len(groups) == 1:
        terminal.line(("identical", "green"), f": {names[0]}")
        return
    terminal.line((f"reference ({len(groups[0].members)})", "bold"), f": {names[0]}")
    for name, odd in zip(names[1:], groups[1:], strict=True):
        terminal.line()
        terminal.line((f"different ({len(odd.members)})", "yellow"), f": {name}")
        for each in odd.differences[:_MOST_DIFFERENCES]:
            if each.attribute:
                terminal.line(
                    f"  {each.subject}, {each.attribute}: ", (each.found, "bold"), f", not {each.expected}"
                )
            else:
                terminal.line(
                    f"  {each.subject} is ", ("missing" if each.found == "absent" else "extra", "bold")
                )
        if more := len(odd.differences[_MOST_DIFFERENCES:]):
            terminal.line(f"  and {more} more; --json has all")
