"""The entry point. A command's module is imported only when that command runs."""

import atexit
import gc
import importlib
import io
import os
import sys
from contextlib import suppress
from itertools import takewhile
from typing import Any

import click

from clusterctl import __version__
from clusterctl.model.errors import ClusterctlError, InputError, error_json, file_error, suggest
from clusterctl.model.imports import Deferred

# name: (module in this package, summary). The module defines `<name>_command`.
COMMANDS = {
    "apply": ("apply", "Run a playbook."),
    "plan": ("plan", "Show what apply would do."),
    "validate": ("plan", "Check playbooks without a cluster."),
    "schema": ("plan", "Print the playbook's JSON Schema."),
    "init": ("plan", "Write the example playbooks, topologies and dashboards."),
    "exec": ("remote", "Run one command on many hosts."),
    "cp": ("remote", "Copy files to many hosts, or from them."),
    "topo": ("topo", "Show, bind, lint, compare and draw a host's topology."),
    "fabric": ("fabric", "Show, check and draw the switches and cables."),
    "up": ("cluster", "Start a cluster with this host as its head."),
    "join": ("cluster", "Add this host to a cluster."),
    "down": ("cluster", "Stop what up or join started."),
    "nodes": ("nodes", "List the cluster's hosts."),
    "doctor": ("doctor", "Find what would spoil a run, on every host."),
    "health": ("health", "Find hardware faults, and the least repair that works."),
    "inventory": ("health", "List what hardware each host holds."),
    "ps": ("runs_live", "List what runs on the cluster now."),
    "runs": ("runs", "List, follow, cancel, compare and export runs."),
    "parse": ("parse", "Read and judge a benchmark log."),
    "explain": ("explain", "Say why a job hangs or failed."),
    "diagnose": ("diagnose", "Name the slow host, GPU, NIC, link or switch."),
    "tune": ("tune", "Find the best settings for each message size."),
    "rollout": ("rollout", "Show what is rolled out where, or go back."),
    "metrics": ("metrics", "Print, serve or push Prometheus metrics."),
}
# A mistyped command is never answered with one of these.
_DESTRUCTIVE = frozenset({"down", "prune", "cancel", "undo", "drain", "remove", "forget"})
_PYDANTIC_PLUGINS = "pydantic.plugin._loader"


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"clusterctl.cli.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="clusterctl")
def cli() -> None:
    """Run jobs, benchmarks and operator rollouts on GPU and NPU clusters.

    \b
    Examples:
      clusterctl init
      clusterctl apply playbooks/allreduce.yaml
      clusterctl topo show
    """


class _StandardOutput(io.FileIO):
    """Its errors say which file they are about."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = "standard output"
            raise


def main() -> None:
    # Most of what a command makes is imported modules. Collecting them, and taking them apart at the end,
    # would be a third of a short run. Registered first, `_leave` comes after every other exit handler.
    gc.set_threshold(100_000)
    # Pydantic would search every installed package for plugins, and show them the playbook's values.
    plugins: Any = sys.modules.setdefault(_PYDANTIC_PLUGINS, Deferred(_PYDANTIC_PLUGINS))
    plugins.get_plugins = tuple
    if sys.stdout:
        buffer = io.BufferedWriter(_StandardOutput(1, "w", closefd=False))
        by_line = buffer.isatty() or bool(os.environ.get("PYTHONUNBUFFERED"))
        sys.stdout = io.TextIOWrapper(buffer, sys.stdout.encoding, line_buffering=by_line)
    ended: list[int] = []
    atexit.register(_leave, ended)
    ended.append(run())
    sys.exit(ended[0])


def _leave(ended: list[int]) -> None:
    for status in ended:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)


def run() -> int:
    """The command in `sys.argv`, to its exit status. Unlike `main`, it leaves the process as it is."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a narrow locale must not end a run
    if output := sys.modules.get("clusterctl.cli.output"):  # an earlier command in this process
        output.json_begun.clear()
    try:
        status = cli.main(prog_name="clusterctl", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except ClusterctlError as error:
        return _fail(error)
    except click.ClickException as error:
        shown = _with_safe_suggestion(error)
        shown.show()
        _print_error_json(InputError.kind, shown.format_message())
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        _print_error_json("interrupted", "interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(file_error(error))
    except Exception as error:
        _print_error_json("internal", f"{type(error).__name__}: {error}")
        raise


def _with_safe_suggestion(error: click.ClickException) -> click.ClickException:
    if not (isinstance(error, click.exceptions.NoSuchCommand) and error.ctx):
        return error
    assert isinstance(error.ctx.command, click.Group)
    harmless = set(error.ctx.command.list_commands(error.ctx)) - _DESTRUCTIVE
    hint = suggest(error.command_name, harmless)
    hint = hint if hint.startswith("did you mean") else "--help lists the commands"
    return click.UsageError(f"No such command '{error.command_name}'; {hint}", error.ctx)


def _fail(error: ClusterctlError) -> int:
    from clusterctl.cli.output import Terminal

    Terminal(stderr=True).line("error: ", str(error), style="red")
    _print_error_json(error.kind, str(error))
    return error.exit_code


def _print_error_json(kind: str, message: str) -> None:
    from clusterctl.cli.output import json_begun, print_json

    if "--json" in takewhile("--".__ne__, sys.argv[1:]) and not json_begun.is_set():
        with suppress(OSError):
            print_json(error_json(kind, message))
