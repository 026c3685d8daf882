"""`clusterctl fabric`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Styled, Terminal, json_option, print_json, status
from clusterctl.model.hosts import fold
from clusterctl.model.paths import write_file
from clusterctl.model.units import plural

if TYPE_CHECKING:
    from clusterctl.fabric.model import Fabric, Switch

_FILE = click.Path(path_type=Path)
_since_option = click.option(
    "--since", "older", type=_FILE, metavar="FILE", help="Also list what has changed since this older dump."
)


def _source(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (options.skip_unreachable_option, options.address_option, options.hosts_option):
        command = option(command)
    return click.argument("file", type=_FILE, required=False)(command)


@click.group("fabric")
def fabric_command() -> None:
    """Show, check and draw the switches and cables between hosts.

    FILE is the output of ibnetdiscover or iblinkinfo, or Slurm's topology.conf or topology.yaml. Without it,
    the cluster is asked: LLDP, Slurm, or the labels leaf and spine. With FILE and --hosts, the hosts are
    found in the dump by their NICs' GUIDs.
    """


@fabric_command.command("show")
@_source
@json_option
def show_command(file: Path | None, as_json: bool, **cluster: Any) -> None:
    """List the leaves with their rails, uplinks and hosts.

    \b
    Examples:
      clusterctl fabric show
      clusterctl fabric show ibnetdiscover.txt --json
    """
    from clusterctl.diagnose.cabling import view

    seen = view(file, **cluster)
    if as_json:
        print_json(seen.document())
        return
    fabric, terminal = seen.fabric, Terminal()
    terminal.line((fabric.source, "bold"), f": {fabric.summary}")
    rows = [
        [*_leaf(fabric, leaf), '"' if index and group.hosts else fold(group.hosts)]
        for group in fabric.leaf_groups
        for index, leaf in enumerate(group.switches)
    ]
    terminal.table(["leaf", "rail", ">NICs", "uplinks", "hosts"], rows)
    if fabric.spines:
        terminal.line(("spines: ", "bold"), ", ".join(spine.name for spine in fabric.spines))
    for domain in dict.fromkeys(fabric.domains.values()):
        members = (host for host in fabric.domains if fabric.domains[host] == domain)
        terminal.line((f"NVLink domain {domain}: ", "bold"), fold(members))
    for note in seen.notes:
        terminal.line(("note: ", "bold"), note)


def _leaf(fabric: Fabric, leaf: Switch) -> list[Styled]:
    uppers = fabric.uppers(leaf)
    cables = sum(len(fabric.between(leaf, upper)) for upper in uppers)
    uplinks = f"{cables} to {plural(len(uppers), 'spine')}" if uppers else "-"
    return [leaf.name, fabric.rail_of(leaf) or "-", str(len(fabric.nics_on(leaf))), uplinks]


@fabric_command.command("lint")
@_source
@_since_option
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@json_option
def lint_command(file: Path | None, older: Path | None, strict: bool, as_json: bool, **cluster: Any) -> int:
    """Find crossed rails, missing and slow links, uneven uplinks and loops. Exits 1 on an error.

    \b
    Examples:
      clusterctl fabric lint ibnetdiscover.txt
      clusterctl fabric lint today.txt --since last-week.txt
    """
    from clusterctl.diagnose.cabling import check_cabling, view

    seen = view(file, **cluster)
    report = check_cabling(seen, older)
    faults = report.found.cabling
    errors = sum(fault.severity == "error" for fault in faults)
    if as_json:
        print_json(report.document())
    else:
        terminal = Terminal()
        for fault in faults:
            terminal.line(status(fault.severity), f" [{fault.rule}] {fault.message}")
        for note in report.found.notes:
            terminal.line(("note: ", "bold"), note)
        counts = f"{plural(errors, 'error')}, {plural(len(faults) - errors, 'warning')}"
        terminal.line(
            (counts if faults else "no faults found", "red" if errors else "green"),
            f" in {seen.fabric.summary}",
        )
    return int(bool(faults if strict else errors))


@fabric_command.command("draw")
@_source
@_since_option
@click.option("-o", "--output", type=_FILE, help="Write the SVG here. Default: stdout.")
def draw_command(file: Path | None, older: Path | None, output: Path | None, **cluster: Any) -> None:
    """Draw the switches and NICs as an SVG, with the findings of `fabric lint` marked.

    \b
    Examples:
      clusterctl fabric draw ibnetdiscover.txt -o fabric.svg
    """
    from clusterctl.diagnose.cabling import view
    from clusterctl.fabric.drawing import draw
    from clusterctl.fabric.lint import lint
    from clusterctl.fabric.sources import read_fabric

    seen = view(file, **cluster)
    picture = draw(seen.fabric, lint(seen.fabric, read_fabric(older) if older else None))
    for note in seen.notes:
        Terminal(stderr=True).warn(note)
    if output is None or str(output) == "-":
        click.echo(picture.encode(), nl=False)
    else:
        write_file(output, picture)
        Terminal(stderr=True).line(f"wrote {output}")
