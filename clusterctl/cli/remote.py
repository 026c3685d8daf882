"""`clusterctl exec` and `clusterctl cp`."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import fold

if TYPE_CHECKING:
    from clusterctl.fleet.fleet import Fleet
    from clusterctl.model.launch import Output


@contextmanager
def _connected(
    purpose: str, connection: Mapping[str, Any]
) -> Iterator[tuple[Fleet, list[str], dict[str, str]]]:
    """The fleet, the chosen hosts, and those that were left out."""
    from clusterctl.fleet import names
    from clusterctl.fleet.fleet import open_fleet
    from clusterctl.playbook.hosts import HostSelector, parse_hosts

    selector = HostSelector() if connection["hosts"] is None else parse_hosts(connection["hosts"])
    with open_fleet(
        connection["address"], run_id=f"{purpose}-{os.urandom(3).hex()}", purpose=purpose
    ) as fleet:
        attached = names.choose_hosts(fleet, connection["hosts"], connection["skip_unreachable"])
        left_out = names.drained_hosts(selector, fleet.members) | dict(attached.left_out)
        for line in names.left_out_lines(left_out):
            Terminal(stderr=True).warn(line)
        yield fleet, [host.name for host in attached.hosts], left_out


def _report(errors: Mapping[str, str], hosts: Sequence[str], cancel: threading.Event) -> int:
    from clusterctl.fleet.links import by_reason

    terminal = Terminal(stderr=True)
    for line in by_reason(errors.items()):
        terminal.line(line, style="red")
    if errors and (passed := fold(host for host in hosts if host not in errors)):
        terminal.line(f"Passed: {passed}.")
    return 130 if cancel.is_set() else int(bool(errors))


class _Exec(click.Command):
    """Words after the command are its own. A misplaced --hosts would run it on every host."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        words: Sequence[str] = ctx.params.get("command") or []
        late = [word for word in words if word.partition("=")[0] == "--hosts"]
        if late and "--" not in given[: -len(words)]:
            raise click.UsageError(
                f"--hosts comes after the command. Put it first, or put -- before {words[0]} if it is "
                "the command's own option.",
                ctx,
            )
        return rest


@click.command(cls=_Exec, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@click.option(
    "--cwd", default="~", metavar="FOLDER", help="Where to run it on each host. Default: the home folder."
)
@click.option("--timeout", "timeout_s", type=options.DURATION, help="Stop the command after this time.")
@click.option("--stream", is_flag=True, help="Print each line as it comes, without folding.")
@json_option
def exec_command(
    command: tuple[str, ...],
    cwd: str,
    timeout_s: float | None,
    stream: bool,
    as_json: bool,
    **connection: Any,
) -> int:
    """Run one command on many hosts. Hosts with the same output are shown together, when all have ended.

    One argument is shell text. Several are a program and its arguments, which no shell reads.
    The exit status is 1 if the command failed on any host.

    \b
    Examples:
      clusterctl exec -- uname -r
      clusterctl exec --hosts 'gpu[01-16]' -- 'dmesg | grep Xid'
      clusterctl exec --stream --timeout 5m -- tail -f /var/log/syslog
    """
    if stream and as_json:
        raise click.UsageError("--stream cannot go with --json")
    if not command[0].strip():
        raise click.UsageError("the command is empty")
    if timeout_s == 0:
        raise click.UsageError("--timeout takes a time above zero")

    from clusterctl.fleet.command import STREAMS, run_command
    from clusterctl.run.signals import cancel_on_signals

    terminals, cancel = {"stdout": Terminal(), "stderr": Terminal(stderr=True)}, threading.Event()

    def show(label: str, name: str, data: bytes) -> None:
        lines = data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
        for line in lines:
            terminals[name].line((f"{label} | ", "dim"), line)

    def show_now(output: Output) -> None:
        show(output.host, output.stream, output.data)

    with _connected("exec", connection) as (fleet, hosts, left_out), cancel_on_signals(cancel):
        live = stream or not (as_json or hosts[1:])
        result = run_command(fleet, hosts, command, cwd, timeout_s, cancel, show_now if live else None)
    if as_json:
        print_json({"hosts": result.to_json(), "left_out": left_out})
    for name in () if as_json else STREAMS:
        for alike in result.transcript.alike(hosts, name):
            for data in result.transcript.read(alike[0], name):
                show(fold(alike), name, data)
    for warning in result.warnings:
        terminals["stderr"].warn(warning)
    return _report(result.errors, hosts, cancel)


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("destination")
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@click.option("--from-hosts", is_flag=True, help="Copy from each host into DESTINATION/HOST here.")
@click.option("--mode", help="To hosts: the mode of every file, such as 0644. Default: the source's.")
@click.option(
    "--max-size", type=options.SIZE, help="From hosts: the most to take from one host. Default: 1G."
)
@json_option
def cp_command(
    sources: tuple[str, ...],
    destination: str,
    from_hosts: bool,
    mode: str | None,
    max_size: int | None,
    as_json: bool,
    **connection: Any,
) -> int:
    """Copy files and folders to many hosts, or from them. Copies are verified, and atomic for each file.

    DESTINATION is the path of the copy; with a final /, it is the folder to put the copy in. A relative
    path on a host starts in the home folder. A file that is already there and the same is left alone.

    \b
    Examples:
      clusterctl cp nccl.conf /etc/nccl.conf
      clusterctl cp --hosts 'gpu[01-16]' dataset /scratch/
      clusterctl cp --from-hosts '/var/log/nccl*.log' logs
    """
    if (mode and from_hosts) or (max_size is not None and not from_hosts):
        raise click.UsageError("--mode is for copies to hosts, and --max-size goes with --from-hosts")

    from clusterctl.cli.live import Status
    from clusterctl.fleet.files import copying, fetching
    from clusterctl.fleet.links import by_reason
    from clusterctl.run.signals import cancel_on_signals

    cancel = threading.Event()
    copying.refuse_host_prefixes(sources, destination)
    try:
        number = copying.parse_mode(mode) if mode else None
        patterns = [fetching.check_pattern(text) for text in sources] if from_hosts else []
    except ValueError as error:
        raise InputError(str(error)) from None
    with Status(Terminal(stderr=True)) as status:
        status.progress("reading")
        files = [] if from_hosts else copying.read_sources(sources, number)
        with _connected("cp", connection) as (fleet, hosts, left_out), cancel_on_signals(cancel):
            if from_hosts:
                wanted, folder = dict.fromkeys(hosts, ("~", patterns)), Path(destination).absolute()
                limit = fetching.MAX_SIZE_BYTES if max_size is None else max_size
                done = fetching.from_hosts(
                    fleet, wanted, folder, limit, status.progress, cancel, required=True
                )
            else:
                done = copying.all_to_hosts(fleet, files, hosts, destination, status.progress, cancel)
    for line in by_reason((host, text) for host, each in done.values.items() for text in each.warnings):
        Terminal(stderr=True).warn(line)
    errors = {host: "; ".join(filter(None, (each.message, each.hint))) for host, each in done.errors.items()}
    if as_json:
        print_json({"hosts": copying.to_json(done), "left_out": left_out})
    for line in () if as_json else copying.summary(done.values):
        Terminal().line(line)
    return _report(errors, hosts, cancel)
