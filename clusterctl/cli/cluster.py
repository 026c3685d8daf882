"""up, join and down: start and stop this host's node, and other hosts' over ssh."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from clusterctl.cli.options import DURATION
from clusterctl.cli.output import STATUS_STYLES, Terminal, json_option, print_json
from clusterctl.fleet.cluster import credentials, lifecycle, members, membership, nodes
from clusterctl.fleet.cluster.ssh import Reply, Ssh
from clusterctl.model.errors import UnreachableError, WorkError
from clusterctl.model.hosts import HostNames, fold
from clusterctl.model.paths import short_hostname
from clusterctl.model.text import decode

_STYLES = STATUS_STYLES | {"unreachable": "red"}


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_node_options = _options(
    click.option(
        "--ip", metavar="IP", help="The address, or interface, at which the others reach this host."
    ),
    click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="A label to choose hosts by."),
    click.option("--controller-only", is_flag=True, help="Run clusterctl from this host, but no work on it."),
    click.option("--ports", metavar="FIRST-LAST", help="Keep the node's own ports in this range."),
    click.option("--token-file", metavar="FILE", help="Read the token from here; - is stdin."),
    click.option("--tls-dir", metavar="DIR", help="Use TLS with your own keys: ca.crt, tls.crt and tls.key."),
    click.option("--foreground", is_flag=True, help="Stay, and stop the node on SIGTERM or Ctrl-C."),
)
_ssh_options = _options(
    click.option("--ssh", default="ssh", metavar="COMMAND", help="How to run ssh, with any flags."),
    click.option(
        "--remote-command",
        metavar="TEXT",
        help="How to run clusterctl on those hosts. Default: by the same path as here.",
    ),
)


@click.command("up")
@_node_options
@click.option("--port", type=click.IntRange(1024, 65535), help="The head's port. Default: 6379.")
@click.option("--new-token", is_flag=True, help="Make a new token, rather than use this address's last one.")
@click.option("--tls", is_flag=True, help="Encrypt the traffic. The keys are added to the token file.")
@click.option("--fresh", is_flag=True, help="Forget the hosts, drains and labels of the last cluster here.")
@click.option("--hosts", metavar="HOSTS", help="Also join these hosts, over ssh. --label is then for them.")
@_ssh_options
@json_option
def up_command(
    port: int | None,
    new_token: bool,
    tls: bool,
    fresh: bool,
    hosts: str | None,
    ssh: str,
    remote_command: str | None,
    as_json: bool,
    **node: Any,
) -> None:
    """Start a cluster with this host as its head, and print its address.

    The token is CLUSTERCTL_TOKEN, else the one last used at this address, else a new one. It is stored
    in a file that only you can read, and never printed. If the head is running already, it is left so.

    \b
    Examples:
      clusterctl up --ip 10.0.0.1
      clusterctl up --ip 10.0.0.1 --controller-only --hosts 'gpu[01-16]' --label rack=a
    """
    names = nodes.ssh_names(hosts, joined=False) if hosts is not None else []
    others = [name for name in names if not _is_here(name)]
    theirs = [f"--label={label}" for label in node["labels"]] + [f"--ports={node['ports']}"] * bool(
        node["ports"]
    )
    members.parse_labels(node["labels"])  # refused here, even when they are for other hosts
    if names == others != []:
        node["labels"] = ()
    started = lifecycle.up(_request(**node), port, new_token=new_token, tls=tls, fresh=fresh)
    address, token_file = started.record.address, credentials.token_path(started.record.address)
    terminal = Terminal(stderr=as_json)
    terminal.line(
        "the cluster is up" if started.node else "the cluster was up already", " at ", (address, "bold")
    )
    own_keys = started.record.tls and not started.record.settings.tls_dir
    terminal.line(f"its token {'and TLS keys are' if own_keys else 'is'} in {token_file}")
    if started.remembered:
        terminal.line(f"it remembers {fold(started.remembered)}; `clusterctl nodes` shows which are back")
    if started.tls_dropped:
        Terminal(stderr=True).warn(
            "The last cluster here used TLS, and this one does not, so its hosts cannot come back. "
            "To encrypt, run `clusterctl down`, then `up` with --tls or --tls-dir."
        )
    replies = []
    if others:
        arguments = ["join", address, "--token-file=-", *theirs]
        arguments += [f"--tls-dir={folder}"] if (folder := started.record.settings.tls_dir) else []
        replies = Ssh(ssh, remote_command).run(
            others, arguments, lifecycle.running_token(started.record).text
        )
        _print_replies(terminal, replies)
    else:
        terminal.line(f"add a host with: clusterctl join {address}")
        terminal.line(
            "(one that does not share this home also needs --token-file, or CLUSTERCTL_TOKEN)", style="dim"
        )
    if as_json:
        print_json(started.to_json() | {"token_file": str(token_file), "hosts": replies})
    _check_replies(replies, "did not join", "the same command tries them again")
    _stay(started, node["foreground"])


@click.command("join")
@click.argument("address")
@_node_options
@click.option("--wait", "wait_s", type=DURATION, default="0", help="How long to wait for the head to start.")
@json_option
def join_command(address: str, wait_s: float, as_json: bool, **node: Any) -> None:
    """Add this host to the cluster at ADDRESS, which `up` printed.

    The token comes from --token-file, else CLUSTERCTL_TOKEN, else the file that `up` wrote, if this
    host shares its home. Ranks on this host will start from the environment that this command has.

    \b
    Examples:
      clusterctl join 10.0.0.1:6379 --label rack=b
      ssh head cat .local/state/clusterctl/tokens/10.0.0.1_6379 | clusterctl join 10.0.0.1:6379 --token-file -
    """
    started = lifecycle.join(address, _request(**node), wait_s)
    did = "joined" if started.node else "was already in"
    record = started.record
    Terminal(stderr=as_json).line(f"{short_hostname()} ({record.ip}) {did} the cluster at {record.address}")
    if as_json:
        print_json(started.to_json())
    _stay(started, node["foreground"])


@click.command("down")
@click.option("--hosts", metavar="HOSTS", help="Stop these hosts instead, over ssh. `all` ends the cluster.")
@_ssh_options
@json_option
def down_command(hosts: str | None, ssh: str, remote_command: str | None, as_json: bool) -> None:
    """Stop what `up` or `join` started on this host, with any work that it is running.

    No other process is touched, so any other Ray on the host runs on.

    \b
    Examples:
      clusterctl down
      clusterctl down --hosts gpu07
      clusterctl down --hosts all
    """
    terminal = Terminal(stderr=as_json)
    names = nodes.ssh_names(hosts, joined=True) if hosts is not None else [short_hostname()]
    replies = Ssh(ssh, remote_command).run([name for name in names if not _is_here(name)], ["down"])
    record = None
    if any(map(_is_here, names)):  # last: the others take their leave of the head
        record = lifecycle.down()
        replies.append(Reply(short_hostname(), "stopped" if record else "unchanged"))
    if hosts is not None:
        _print_replies(terminal, replies)
    elif not record:
        terminal.line("nothing to stop: this host is in no cluster")
    elif record.head:
        terminal.line(f"stopped the cluster at {record.address}")
        terminal.line("(any host that has not left waits for `clusterctl up` here)", style="dim")
    else:
        terminal.line(f"{short_hostname()} left the cluster at {record.address}")
    if as_json:
        status = "stopped" if any(reply.status == "stopped" for reply in replies) else "unchanged"
        print_json({"address": record and record.address, "status": status, "hosts": replies})
    _check_replies(replies, "did not stop", "run `clusterctl down` there")


def _request(
    ip: str | None,
    labels: Sequence[str],
    controller_only: bool,
    ports: str | None,
    token_file: str | None,
    tls_dir: str | None,
    foreground: bool,
) -> lifecycle.NodeRequest:
    token = None
    if token_file == "-":
        token = credentials.parse_token(decode(sys.stdin.buffer.read(1 << 16)), "stdin")
    elif token_file is not None:
        token = credentials.read_token(Path(token_file))
    folder = str(Path(tls_dir).absolute()) if tls_dir else ""
    given = membership.Settings(
        members.parse_labels(labels), controller_only, *membership.parse_ports(ports), folder
    )
    return lifecycle.NodeRequest(ip, None if given == membership.Settings() else given, token, foreground)


def _is_here(name: str) -> bool:
    return bool(HostNames([short_hostname()]).find(name))


def _print_replies(terminal: Terminal, replies: Sequence[Reply]) -> None:
    alike: dict[tuple[str, str | None], list[str]] = {}
    for reply in replies:
        alike.setdefault((reply.status, reply.error), []).append(reply.host)
    for (status, error), names in alike.items():
        terminal.line(
            f"{fold(names)}: ", (status, _STYLES.get(status, "green")), f": {error}" if error else ""
        )


def _check_replies(replies: Sequence[Reply], what: str, hint: str) -> None:
    if failed := [reply for reply in replies if reply.error]:
        kind = UnreachableError if all(reply.status == "unreachable" for reply in failed) else WorkError
        raise kind(f"{fold(reply.host for reply in failed)} {what}", hint=hint)


def _stay(started: lifecycle.Started, foreground: bool) -> None:
    if foreground:
        sys.stdout.flush()
        lifecycle.stay(started)
