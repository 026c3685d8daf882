"""nodes: the cluster's hosts, and how each is doing."""

import click

from clusterctl.cli.options import DURATION, address_option
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.fleet.cluster import connection
from clusterctl.model.errors import InputError, UnreachableError
from clusterctl.model.units import plural

_STYLES = {"alive": "green", "dead": "red", "unreachable": "red", "left": "dim"}


@click.command("nodes")
@address_option
@click.option("--expect", type=click.IntRange(1), metavar="N", help="Exit 3 unless N hosts can take work.")
@click.option(
    "--wait", "wait_s", type=DURATION, default="0", help="How long to wait for the head and --expect."
)
@click.option("--forget", metavar="HOSTS", help="Count these dead hosts as having left, so `all` omits them.")
@json_option
def nodes_command(
    address: str | None, expect: int | None, wait_s: float, forget: str | None, as_json: bool
) -> None:
    """List the cluster's hosts.

    A host is alive, unreachable (it does not answer, and the head has yet to give up on it), dead,
    or has left.

    \b
    Examples:
      clusterctl nodes
      clusterctl nodes --expect 16 --wait 5m
      clusterctl nodes --forget gpu07
    """
    gone = host_names(forget, "--forget") if forget is not None else []
    found = connection.take_census(address, forget=gone, at_least=expect or 0, wait_s=wait_s)
    if as_json:
        keys = ("name", "ip", "labels", "head", "controller_only")
        nodes = [{key: getattr(each, key) for key in keys} | {"state": state} for each, state in found.hosts]
        print_json({"address": found.address, "nodes": nodes})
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


def _print_census(terminal: Terminal, found: connection.Census) -> None:
    rows = [
        [
            each.name,
            each.ip,
            (state, _STYLES[state]),
            ", ".join(["head"] * each.head + ["controller" if each.controller_only else "worker"]),
            " ".join(f"{key}={value}" for key, value in each.labels.items()),
        ]
        for each, state in found.hosts
    ]
    terminal.table(["host", "ip", "state", "role", "labels"], rows)  # type: ignore[arg-type]
    terminal.line(f"{plural(found.ready, 'host')} ready at {found.address}")


def host_names(hosts: str, use: str) -> list[str]:
    """Only `down` may choose by label or `all`, which takes the cluster's own list."""
    from clusterctl.playbook.hosts import parse_hosts

    selector = parse_hosts(hosts)
    if selector.names and not selector.labels:
        return list(selector.names)
    if use != "down":
        raise InputError(f"{use} needs hosts by name, range or hostfile", hint="write it like 'gpu[01-16]'")
    names = [
        each.name
        for each, state in connection.take_census(None).hosts
        if state != "left"
        and selector.labels.items() <= each.labels.items()
        and each.name in (selector.names or [each.name])
    ]
    if not names:
        raise InputError(f"no host matches '{hosts}'", hint="`clusterctl nodes` lists them")
    return names
