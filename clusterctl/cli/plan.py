"""`clusterctl plan`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.cli.show import print_heading, print_ranks
from clusterctl.export.documents import fields
from clusterctl.model.hosts import fold
from clusterctl.model.launch import UNLIMITED
from clusterctl.model.records import RankRecord, StepRecord
from clusterctl.model.secrets import Secrets
from clusterctl.model.units import format_cpulist, plural
from clusterctl.plan.verb import Cell
from clusterctl.run.records import rank_records, step_record

MAX_VARIANTS = 8  # of one setting across ranks; --json has them all
_BY_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@click.command()
@click.argument("playbook", type=click.Path(dir_okay=False, path_type=Path))
@options.set_option
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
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
    from clusterctl.run.apply import plan, plan_offline
    from clusterctl.run.run import Options, known_secrets, load
    from clusterctl.run.runner import learn_secrets

    loaded = load(playbook, settings)
    if offline:
        planned = plan_offline(loaded, connection["hosts"], topology)
    else:
        with Status(Terminal(stderr=True)) as status:
            planned = plan(loaded, Options(**connection), status)
    secrets = known_secrets(loaded)
    every = list(_with_nested(planned.cells))
    learn_secrets(secrets, every)
    if as_json:
        warnings = dict.fromkeys((*planned.warnings, *(each for cell in every for each in cell.warnings)))
        steps = [_cell_json(cell, secrets) for cell in planned.cells]
        print_json({"name": loaded.name, "steps": steps, "warnings": secrets.scrub(list(warnings))})
        return
    terminal = Terminal()
    for warning in planned.warnings:
        terminal.warn(warning)
    for cell in every:
        _print_cell(terminal, cell, secrets)
    hosts = {host for cell in planned.cells for host in cell.hosts}
    terminal.line()
    terminal.line(f"plan: {plural(len(planned.cells), 'step')} on {plural(len(hosts), 'host')}", style="bold")


def _described(cell: Cell) -> Mapping[str, Any]:
    return cell.action.describe() if cell.action else {}


def _cells_in(value: Any) -> Iterator[Cell]:
    if isinstance(value, Cell):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _cells_in(each)


def _with_nested(cells: Sequence[Cell]) -> Iterator[Cell]:
    for cell in cells:
        yield cell
        yield from _with_nested(list(_cells_in(_described(cell))))


def _converted(value: Any, convert: Callable[[Cell], Any]) -> Any:
    if isinstance(value, Cell):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _converted(each, convert) for key, each in value.items()}
    return [_converted(each, convert) for each in value] if isinstance(value, list | tuple) else value


def _record(cell: Cell, secrets: Secrets) -> StepRecord:
    ranks = rank_records(cell.action.ranks) if cell.action else ()
    return secrets.scrub(replace(step_record(cell, "skipped"), ranks=ranks))


def _cell_json(cell: Cell, secrets: Secrets) -> dict[str, Any]:
    record = fields(_record(cell, secrets))
    return {
        **{key: record[key] for key in ("name", "verb", "matrix", "groups", "hosts", "warnings", "ranks")},
        "skipped": cell.action is None,
        "retries": cell.retries,
        "keep_going": cell.keep_going,
        "details": secrets.scrub(_converted(_described(cell), lambda inner: _cell_json(inner, secrets))),
    }


def _print_cell(terminal: Terminal, cell: Cell, secrets: Secrets) -> None:
    record = _record(cell, secrets)
    print_heading(terminal, record)
    for warning in record.warnings:
        terminal.warn(warning)
    if cell.action is None:
        terminal.line("  skipped: no host is left by `when` or --hosts", style="dim")
    details = secrets.scrub(_converted(_described(cell), lambda inner: inner.name))
    for key, value in (details | {"retries": cell.retries, "keep going": cell.keep_going}).items():
        if value:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            terminal.line((f"  {key}: ", "dim"), text)
    by_launcher = _BY_LAUNCHER if details.get("launcher") == "env" else ()
    _print_settings(terminal, record.ranks, by_launcher)
    if any(rank.numa is not None or rank.gpu or rank.cpus for rank in record.ranks):
        print_ranks(terminal, record.ranks)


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
