"""`clusterctl tune`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from clusterctl.cli import options
from clusterctl.cli.diagnose import PERCENT, OutputFile, step_option, timeout_option
from clusterctl.cli.output import Styled, Terminal, json_option, print_json
from clusterctl.model.units import plural
from clusterctl.tune.export import Tuned, size_range
from clusterctl.tune.search import MIN_GAIN, REPEATS, Range


@click.command()
@click.argument("playbook", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--default",
    multiple=True,
    metavar="KEY=VALUE",
    help="Name the cell to beat. Default: the step without the settings that its matrix feeds.",
)
@click.option(
    "--repeats",
    type=click.IntRange(3, 1000),
    metavar="N",
    default=REPEATS,
    show_default=True,
    help="Fresh runs of each leader and of the defaults. A close call gets as many again.",
)
@click.option(
    "--min-gain",
    type=PERCENT,
    default=f"{MIN_GAIN:.0%}",
    show_default=True,
    help="The least gain worth a change.",
)
@click.option("--env-file", "env_path", type=OutputFile(), help="Write the best setting's variables here.")
@click.option(
    "--env-for",
    type=options.SIZE,
    help="Put the winner at this message size in the env file. Default: the best over all sizes.",
)
@click.option(
    "--tuner-csv", "csv_path", type=OutputFile(), help="Write the rows for NCCL's tuner plugin here."
)
@step_option
@timeout_option
@options.set_option
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@options.wait_option
@options.force_option
@json_option
def tune_command(playbook: Path, settings: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Search a bench step's matrix for the best setting at each message size, and confirm each winner
    against the defaults on fresh runs. Both exported files are also kept in the run's folder.

    \b
    Examples:
      clusterctl tune playbooks/tune-mpich.yaml --env-file tuned.env
      clusterctl tune playbooks/tune-nccl.yaml --hosts 'gpu[01-04]' --tuner-csv tuner.csv
      clusterctl tune sweep.yaml --default proto=Simple --min-gain 5% --json
    """
    from clusterctl.cli.live import Status
    from clusterctl.run.run import Options, load
    from clusterctl.tune.live import TuneOptions, tune

    method = TuneOptions(**{each.name: given.pop(each.name) for each in fields(TuneOptions)})
    terminal = Terminal(stderr=as_json)
    with Status(terminal) as status:
        tuned = tune(load(playbook, settings), Options(**given), method, status)
    _print(terminal, tuned)
    for warning in tuned.warnings:
        terminal.warn(warning)
    if tuned.chosen:
        terminal.line(f"env file for {tuned.chosen.name}: {tuned.paths['env_file']}")
        if tuned.for_nccl:
            terminal.line(f"tuner file: {tuned.paths['tuner_csv']}")
    terminal.line(f"run {tuned.run.id}", style="dim")
    if as_json:
        print_json(tuned.document())
    return 0 if tuned.run.status == "ok" else 1


def _print(terminal: Terminal, tuned: Tuned) -> None:
    found, job = tuned.tuning, tuned.job
    terminal.line()
    if any(each.gain for each in found.ranges):
        terminal.table(
            ["sizes", "best", ">gain", "interval", ">spread", ">runs"],
            [_row(tuned, each) for each in found.ranges],
        )
    else:
        terminal.line(
            tuned.run.error or "nothing beats the defaults", style="red" if tuned.run.error else "bold"
        )
    for each in found.unconfirmed:
        assert each.gain is not None
        terminal.line(
            f"not confirmed: {tuned.settings[each.setting].name} led the search at {size_range(each.sizes)}; "
            f"on fresh runs its gain was between {each.gain.low:+.1%} and {each.gain.high:+.1%}",
            style="dim",
        )
    for setting, why in found.rejected.items():
        terminal.line(("rejected: ", "yellow"), f"{tuned.settings[setting].name}: {why}")
    searched = f"{plural(len(tuned.settings), 'setting')} in {found.runs} runs"
    terminal.line(f"{job.collective} on {plural(job.ranks, 'rank')}: {searched}")


def _row(tuned: Tuned, each: Range) -> list[Styled]:
    if (gain := each.gain) is None:
        return [size_range(each.sizes), ("the defaults", "dim"), "", "", "", ""]
    return [
        size_range(each.sizes),
        tuned.settings[each.setting].name,
        (f"{gain.value:+.1%}", "green"),
        f"{gain.low:+.1%} to {gain.high:+.1%}",
        f"{gain.spread:.1%}",
        str(gain.runs),
    ]
