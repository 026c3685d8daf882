"""`clusterctl tune`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clusterctl.cli import options
from clusterctl.cli.output import Styled, Terminal, json_option, print_json
from clusterctl.cli.search_options import PERCENT, OutputFile, step_option, timeout_option
from clusterctl.model.units import plural
from clusterctl.tune.export import env_choice, env_file, size_range, tuner_csv
from clusterctl.tune.search import MIN_GAIN, REPEATS, Range

if TYPE_CHECKING:
    from clusterctl.tune.live import Tuned

_SEARCH = ("step", "default", "repeats", "min_gain", "timeout_s")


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
def tune_command(
    playbook: Path,
    settings: tuple[str, ...],
    env_path: Path | None,
    env_for: int | None,
    csv_path: Path | None,
    as_json: bool,
    **given: Any,
) -> int:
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
    from clusterctl.store import Store
    from clusterctl.tune.live import Search, tune

    loaded = load(playbook, settings)
    search = Search(**{name: given.pop(name) for name in _SEARCH})
    terminal = Terminal(stderr=as_json)
    with Status(terminal) as status:
        tuned = tune(loaded, Options(**given), search, status)
    _print(terminal, tuned)

    chosen = env_choice(tuned.tuning, env_for)
    env = env_file(tuned.tuning, tuned.settings, tuned.job, chosen)
    csv = tuner_csv(tuned.tuning, tuned.settings, tuned.job)
    for_nccl = csv_path or any("NCCL_ALGO" in each.env or "NCCL_PROTO" in each.env for each in tuned.settings)
    warnings = [*env.warnings, *(csv.warnings if for_nccl else ())]
    for warning in warnings:
        terminal.warn(warning)
    if tuned.run.status != "ok":  # a search that failed must not replace what an earlier one found
        env_path = csv_path = None
    with Store() as store:
        paths = {
            "env_file": store.write_output(tuned.run.id, env_path, "tuned.env", env.text),
            "tuner_csv": store.write_output(tuned.run.id, csv_path, "tuner.csv", csv.text),
        }
    if chosen is not None:
        terminal.line(f"env file for {tuned.settings[chosen].name}: {paths['env_file']}")
        if for_nccl:
            terminal.line(f"tuner file: {paths['tuner_csv']}")
    terminal.line(f"run {tuned.run.id}", style="dim")
    if as_json:
        print_json(_document(tuned, paths) | {"warnings": [*tuned.run.warnings, *warnings]})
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
            f"fresh runs allow {each.gain.low:+.1%} to {each.gain.high:+.1%}",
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


def _document(tuned: Tuned, paths: Mapping[str, Path]) -> dict[str, Any]:
    found = tuned.tuning

    def ends(each: Range) -> dict[str, Any]:
        return {"from_bytes": each.sizes[0], "to_bytes": each.sizes[-1]}

    def entry(each: Range) -> dict[str, Any]:
        if (gain := each.gain) is None:
            return ends(each) | dict.fromkeys(("matrix", "env", "gain", "interval", "spread", "runs"))
        setting = tuned.settings[each.setting]
        figures = {
            "gain": gain.value,
            "interval": [gain.low, gain.high],
            "spread": gain.spread,
            "runs": gain.runs,
        }
        return ends(each) | {"matrix": setting.matrix, "env": setting.env} | figures

    return {
        "run": tuned.run.id,
        "status": tuned.run.status,
        "step": tuned.step,
        "collective": tuned.job.collective,
        "ranks": tuned.job.ranks,
        "defaults": tuned.defaults,
        "settings": len(tuned.settings),
        "runs": found.runs,
        "beats_defaults": any(each.gain for each in found.ranges),
        "ranges": [entry(each) for each in found.ranges],
        "unconfirmed": [
            ends(each)
            | {"matrix": tuned.settings[each.setting].matrix, "interval": [each.gain.low, each.gain.high]}
            for each in found.unconfirmed
            if each.gain
        ],
        "rejected": [
            {"matrix": tuned.settings[each].matrix, "reason": why} for each, why in found.rejected.items()
        ],
        **{name: str(path) for name, path in paths.items()},
    }
