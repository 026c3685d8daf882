"""Flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from clusterctl.model.units import parse_duration, parse_size


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], float]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("duration", parse_duration)
SIZE = Parsed("size", parse_size)
FILE = click.Path(dir_okay=False, path_type=Path)

address_option = click.option(
    "--address",
    metavar="IP:PORT",
    help="The cluster. Default: CLUSTERCTL_ADDRESS, else the one this host has joined, else this host alone.",
)
hosts_option = click.option(
    "--hosts", metavar="HOSTS", help="Names or ranges (gpu[01-16],gpu20), label=value, or @hostfile."
)
skip_unreachable_option = click.option(
    "--skip-unreachable", is_flag=True, help="Leave out unknown and dead hosts, and name them."
)
set_option = click.option(
    "--set", "settings", multiple=True, metavar="VAR=VALUE", help="Override a declared var."
)
wait_option = click.option(
    "--wait",
    "wait_s",
    type=DURATION,
    default="0",
    help="How long to wait for hosts that another run benchmarks.",
)
force_option = click.option("--force", is_flag=True, help="Benchmark hosts whose GPUs run other processes.")
fabric_option = click.option(
    "--fabric", type=FILE, help="A fabric description, in place of the playbook's `fabric`."
)
verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Also show each rank's binding, and each pair of a diagnosis."
)
push_option = click.option(
    "--push", metavar="URL", envvar="CLUSTERCTL_PUSHGATEWAY", help="Then push metrics to a Pushgateway."
)
textfile_option = click.option(
    "--textfile", type=FILE, envvar="CLUSTERCTL_TEXTFILE", help="Then write metrics for node_exporter."
)
step_option = click.option(
    "--step", metavar="STEP", help="Only this step or group, or one cell as in 'allreduce [proto=LL]'."
)


def complete_run(_: click.Context, __: click.Parameter, start: str) -> list[CompletionItem]:
    from clusterctl.store import Store, StoreError

    try:
        with Store() as store:
            items = [CompletionItem(run.id, help=run.status) for run in store.runs(limit=50)]
    except StoreError:
        return []
    return [item for item in (CompletionItem("last"), *items) if item.value.startswith(start)]


run_argument = click.argument("ref", metavar="[RUN]", default="last", shell_complete=complete_run)
