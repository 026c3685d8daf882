"""`clusterctl plan`, `validate`, `schema` and `init`: the commands on playbooks that run nothing."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.cli.show import print_heading, print_ranks
from clusterctl.model.hosts import fold
from clusterctl.model.launch import UNLIMITED
from clusterctl.model.records import RankRecord
from clusterctl.model.units import format_cpulist, format_duration, plural

if TYPE_CHECKING:
    from clusterctl.plan.records import ShownPlan
    from clusterctl.plan.verb import Block, Cell

MAX_VARIANTS = 8  # of one setting across ranks; --json has them all
BY_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@click.command()
@click.argument("playbook", type=click.Path(dir_okay=False, path_type=Path))
@options.set_option
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@options.fabric_option
@click.option(
    "--offline", is_flag=True, help="Use no cluster and look up no program; hosts are taken on trust."
)
@click.option(
    "--topology",
    type=click.Path(dir_okay=False, path_type=Path),
    help="With --offline, every host's topology file.",
)
@json_option
def plan_command(
    playbook: Path,
    settings: tuple[str, ...],
    offline: bool,
    topology: Path | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """Show what apply would do: each rank's host, binding, command and environment. Nothing is run.

    \b
    Examples:
      clusterctl plan playbooks/allreduce.yaml
      clusterctl plan sweep.yaml --offline --hosts 'gpu[01-04]' --topology my-host.xml
    """
    if topology and not offline:
        raise click.UsageError(
            "--topology goes with --offline; to bind by a file, set `topology` in the playbook"
        )

    from clusterctl.cli.live import Status
    from clusterctl.plan.offline import plan_offline
    from clusterctl.plan.records import ShownPlan
    from clusterctl.run.apply import plan
    from clusterctl.run.run import Options, load

    loaded = load(playbook, settings)
    if offline:
        planned = plan_offline(loaded, connection["hosts"], topology, connection["fabric"])
    else:
        with Status(Terminal(stderr=True)) as line:
            planned = plan(loaded, Options(**connection), line)
    shown = ShownPlan(loaded, planned)
    if as_json:
        print_json(shown.as_json())
        return
    terminal = Terminal()
    for warning in planned.warnings:
        terminal.warn(warning)
    for cell in shown.cells:
        _print_cell(terminal, cell, shown)
    hosts = {host for cell in planned.cells for host in cell.hosts}
    terminal.line()
    terminal.line(f"plan: {plural(len(planned.cells), 'step')} on {plural(len(hosts), 'host')}", style="bold")


@click.command()
@click.argument("playbooks", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.set_option
@json_option
def validate_command(playbooks: tuple[Path, ...], settings: tuple[str, ...], as_json: bool) -> int:
    """Check playbooks for every mistake that shows without a cluster.

    \b
    Example:
      clusterctl validate playbooks/*.yaml
    """
    from clusterctl.plan.offline import validate

    found = validate(playbooks, settings)
    for each in found.playbooks:
        if each.error:
            Terminal(stderr=True).line("error: ", each.error, style="red")
        elif not as_json:
            unset = ", ".join(each.required_vars)
            rest = f" as far as can be told without --set for {unset}" if unset else ""
            Terminal().line(f"{each.path}: ", status("ok"), rest)
    if as_json:
        print_json(found)
    return found.exit_code


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="The schema is always JSON.")
def schema_command() -> None:
    """Print the playbook's JSON Schema, for completion and checking in an editor.

    \b
    Example:
      clusterctl schema > playbook.schema.json
    """
    from clusterctl.plan.verbs import json_schema

    print_json(json_schema())


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files that differ from the examples.")
@json_option
def init_command(folder: Path, force: bool, as_json: bool) -> None:
    """Write the example playbooks, topologies and dashboards into FOLDER (default: here).

    A file that is already there is kept.

    \b
    Example:
      clusterctl init my-cluster
    """
    from clusterctl.plan.offline import write_examples

    done = write_examples(folder, force=force)
    terminal = Terminal(stderr=as_json)
    for name in done.kept:
        terminal.warn(f"kept {name}, which differs from the example; --force replaces it")
    first = folder / "playbooks/allreduce.yaml"
    terminal.line(f"wrote {plural(len(done.written), 'file')}; next: clusterctl apply {first}")
    if as_json:
        print_json(done)


def _print_cell(terminal: Terminal, cell: Cell, shown: ShownPlan) -> None:
    record, details = shown.record(cell), shown.details(cell)
    print_heading(terminal, record)
    for warning in record.warnings:
        terminal.warn(warning)
    if cell.action is None:
        terminal.line(f"  skipped: {cell.skipped}", style="dim")
    for key, value in (details | {"spares": fold(cell.spares)}).items():
        if value and key != "crossings" and (key, value) != ("parallel", 1):
            terminal.line(*_detail(key, value))
    for group in cell.within:
        if keys := _group_keys(group):
            terminal.line((f"  group {group.name}: ", "dim"), ", ".join(keys))
    by_launcher = all(rank.env.get("RANK") == str(rank.rank) for rank in record.ranks)
    _print_settings(terminal, record.ranks, BY_LAUNCHER if by_launcher else ())
    if any(rank.numa is not None or rank.gpu or rank.cpus for rank in record.ranks):
        print_ranks(terminal, record.ranks)


def _group_keys(group: Block) -> list[str]:
    keys = [f"retries {group.retries}"] if group.retries else []
    keys += [f"spares {fold(group.spares)}"] if group.spares else []
    return keys + ([f"repeat for {format_duration(group.repeat_for_s)}"] if group.repeat_for_s else [])


def _detail(key: str, value: Any) -> tuple[tuple[str, str], str]:
    if key.endswith("_s") and isinstance(value, int | float):
        key, value = key.removesuffix("_s"), format_duration(value)
    elif isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = "; ".join(value)
    return (f"  {key.replace('_', ' ')}: ", "dim"), value if isinstance(value, str) else json.dumps(
        value, ensure_ascii=False
    )


def _settings(rank: RankRecord) -> Iterator[tuple[str, str]]:
    yield "command", shlex.join((*rank.wrap, *rank.argv))
    if rank.cwd != ".":
        yield "cwd", rank.cwd
    if rank.source:
        yield "source", shlex.join(rank.source)
    for name, limit in rank.limits.items():
        yield f"limit {name}", "unlimited" if limit == UNLIMITED else str(limit)
    yield from ((f"env {name}", value) for name, value in rank.env.items())
    yield from ((f"env {name}", "(unset)") for name in rank.unset)


def _print_settings(terminal: Terminal, ranks: Sequence[RankRecord], hidden_env: Sequence[str]) -> None:
    """Each setting once, with the ranks that have it unless all do."""
    settings: dict[str, dict[str, list[RankRecord]]] = {}
    for rank in ranks:
        for key, value in _settings(rank):
            settings.setdefault(key, {}).setdefault(value, []).append(rank)
    one_a_host = all(rank.local_rank == 0 for rank in ranks)
    for key, variants in settings.items():
        if key.removeprefix("env ") in hidden_env:
            continue
        for value, having in list(variants.items())[:MAX_VARIANTS]:
            who = (
                fold(each.host for each in having)
                if one_a_host
                else "rank " + format_cpulist(each.rank for each in having)
            )
            text = value.rstrip("\n").replace("\n", "\n    ")
            terminal.line(
                (f"  {key}: ", "dim"), text, ("" if len(having) == len(ranks) else f"  ({who})", "dim")
            )
        if len(variants) > MAX_VARIANTS:
            terminal.line(f"  {key}: and {len(variants) - MAX_VARIANTS} more; --json shows all", style="dim")
