"""nodes: list the cluster's hosts, drain them, resume them and label them."""

import time

import click

from clusterctl.cli.options import DURATION, address_option
from clusterctl.cli.output import Styled, Terminal, json_option, print_json
from clusterctl.fleet.cluster import nodes
from clusterctl.fleet.links import by_reason
from clusterctl.model.errors import UnreachableError
from clusterctl.model.hosts import fold
from clusterctl.model.units import plural

_STYLES = {"alive": "green", "dead": "red", "unreachable": "red", "left": "dim"}


@click.group("nodes", invoke_without_command=True)
@address_option
@click.option("--expect", type=click.IntRange(1), metavar="N", help="Exit 3 unless N hosts can take work.")
@click.option(
    "--wait", "wait_s", type=DURATION, default="0", help="How long to wait for the head and --expect."
)
@click.option("--forget", metavar="HOSTS", help="Drop these dead or unreachable hosts from `all`.")
@json_option
def nodes_command(
    address: str | None, expect: int | None, wait_s: float, forget: str | None, as_json: bool
) -> None:
    """List the cluster's hosts, or drain, resume or label some.

    A host is alive, unreachable (it does not answer), dead (its node has crashed), or has left.

    \b
    Examples:
      clusterctl nodes
      clusterctl nodes --expect 16 --wait 5m
      clusterctl nodes drain gpu07 --reason 'ECC errors'
      clusterctl nodes --forget gpu07
    """
    if click.get_current_context().invoked_subcommand:
        if address or expect or wait_s or forget or as_json:
            raise click.UsageError("write the options after drain, resume or label")
        return
    if forget is not None:
        nodes.forget(address, forget)
    found = nodes.census(address, at_least=expect or 0, wait_s=wait_s)
    if as_json:
        print_json(found.to_json())
    else:
        _print_census(Terminal(), found)
    if not found.authenticated:
        Terminal(stderr=True).warn(
            "this cluster asks for no token: whoever reaches it can run commands on it"
        )
    if expect and found.ready < expect:
        raise UnreachableError(
            f"{found.ready} of the {expect} hosts expected can take work", where=found.address
        )


@nodes_command.command("drain")
@click.argument("hosts")
@click.option("--reason", required=True, metavar="TEXT", help="Why. It is shown with who you are, and when.")
@address_option
@json_option
def drain_command(hosts: str, reason: str, address: str | None, as_json: bool) -> None:
    """Leave HOSTS out of `all` and of label selections, until they are resumed.

    Work that is running goes on, and a drained host still runs when it is named.

    \b
    Examples:
      clusterctl nodes drain gpu07 --reason 'ECC errors, ticket 4711'
    """
    _print_change(nodes.drain(address, hosts, reason), as_json, "Drained", "Already drained")


@nodes_command.command("resume")
@click.argument("hosts")
@address_option
@json_option
def resume_command(hosts: str, address: str | None, as_json: bool) -> None:
    """Let drained HOSTS take work again.

    \b
    Examples:
      clusterctl nodes resume gpu07
    """
    _print_change(nodes.resume(address, hosts), as_json, "Resumed", "Not drained")


@nodes_command.command("label")
@click.argument("hosts")
@click.argument("labels", nargs=-1, required=True, metavar="KEY=VALUE...")
@address_option
@json_option
def label_command(hosts: str, labels: tuple[str, ...], address: str | None, as_json: bool) -> None:
    """Set labels on HOSTS. KEY= removes one.

    \b
    Examples:
      clusterctl nodes label 'gpu[15-16]' role=spare
      clusterctl nodes label gpu15 role=
    """
    _print_change(nodes.label(address, hosts, labels), as_json, "Changed the labels", "No change")


def _print_change(change: nodes.Changed, as_json: bool, did: str, did_not: str) -> None:
    if as_json:
        print_json(change.to_json())
        return
    for what, hosts in ((did, change.changed), (did_not, change.unchanged)):
        if hosts:
            Terminal().line(f"{what}: {fold(each.name for each in hosts)}")


def _print_census(terminal: Terminal, found: nodes.Census) -> None:
    rows: list[list[Styled]] = [
        [
            each.name,
            each.ip,
            (f"{state}, drained", "yellow") if each.drain else (state, _STYLES[state]),
            ", ".join(["head"] * each.head + ["controller" if each.controller_only else "worker"]),
            " ".join(f"{key}={value}" for key, value in each.labels.items()),
        ]
        for each, state in found.hosts
    ]
    terminal.table(["host", "ip", "state", "role", "labels"], rows)
    drains = []
    for each, _ in found.hosts:
        if drain := each.drain:
            who = f"`{drain.source}` ({drain.by})" if drain.source else drain.by
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(drain.at))
            drains.append((each.name, f"drained by {who} on {when}: {drain.reason}"))
    for line in by_reason(drains):
        terminal.line(line)
    terminal.line(f"{plural(found.ready, 'host')} ready at {found.address}")
