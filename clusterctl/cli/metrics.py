"""`metrics`: the run store as Prometheus metrics."""

import ipaddress
import sys
from pathlib import Path

import click

from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.model.errors import InputError, WorkError

DEFAULT_ADDRESS = "127.0.0.1:9787"


@click.command("metrics")
@click.option(
    "--listen",
    metavar="[HOST:PORT]",
    is_flag=False,
    flag_value=DEFAULT_ADDRESS,
    help=f"Serve /metrics until interrupted. Default: {DEFAULT_ADDRESS}; a bare port is on loopback too.",
)
@click.option("--push", metavar="URL", help="Replace this host's group on a Pushgateway.")
@click.option(
    "--textfile",
    metavar="PATH",
    type=click.Path(path_type=Path),
    help="Write a file atomically. node_exporter reads those whose names end in .prom.",
)
@json_option
def metrics_command(listen: str | None, push: str | None, textfile: Path | None, as_json: bool) -> None:
    """Print, serve or push the newest stored results as Prometheus metrics.

    It reads the run store alone, so it needs no cluster and misses no short run.

    \b
    Examples:
      clusterctl metrics
      clusterctl metrics --listen
      clusterctl metrics --push http://monitor:9091
      clusterctl metrics --textfile /var/lib/prometheus/node-exporter/clusterctl.prom
    """
    sends = push is not None or textfile is not None
    if listen is not None and (sends or as_json):
        raise InputError(
            "--listen goes with none of --push, --textfile and --json",
            hint="to push or write after each run, give --push or --textfile to `clusterctl apply`",
        )
    if listen is not None:
        _serve(listen)
        return
    if sends:
        _send(push, textfile)
    if as_json or not sends:
        _print(as_json)


def _print(as_json: bool) -> None:
    from prometheus_client import generate_latest

    from clusterctl.export.metrics import gather
    from clusterctl.store import Store

    with Store() as store:
        sheet = gather(store)
    if as_json:
        print_json(sheet.document())
    else:
        sys.stdout.buffer.write(generate_latest(sheet))  # the format is UTF-8, whatever the locale


def _send(push: str | None, textfile: Path | None) -> None:
    from clusterctl.export.publish import parse_gateway, publish
    from clusterctl.store import Store

    places = [] if push is None else [parse_gateway(push).url]
    places += [] if textfile is None else [str(textfile)]
    with Store() as store:
        if failures := publish(store, push=push, textfile=textfile):
            raise WorkError("\n".join(failures))
    Terminal(stderr=True).line("metrics sent to ", " and ".join(places))


def _serve(address: str) -> None:
    from clusterctl.export.publish import MetricsServer, parse_listen

    terminal = Terminal(stderr=True)
    with MetricsServer(*parse_listen(address), terminal.warn) as server:
        if not ipaddress.ip_address(server.socket.getsockname()[0]).is_loopback:
            terminal.warn("whoever can reach this port can read host names, step names and results")
        terminal.line(f"serving {server.url}")
        server.serve_forever()
