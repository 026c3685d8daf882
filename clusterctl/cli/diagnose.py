"""`clusterctl diagnose`, and the flags that it shares with `tune`."""

import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from clusterctl.cli import options
from clusterctl.cli.options import DURATION
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.diagnose.levels import THRESHOLD
from clusterctl.diagnose.rounds import MAX_ROUNDS, USUAL_ROUNDS
from clusterctl.model.hosts import fold
from clusterctl.model.records import Diagnosis, RunRecord
from clusterctl.model.units import plural


class _Percent(click.ParamType):  # type: ignore[type-arg]
    """The sign is required, since 0.5 could mean a half or half a percent."""

    name = "percent"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"([0-9]{1,2}(?:\.[0-9]{1,6})?) ?%", str(value).strip())
        if not match or not float(match[1]):
            self.fail(f"'{value}' is not a percentage above 0 and below 100; write it like 10%", param, ctx)
        return float(match[1]) / 100


class OutputFile(click.Path):
    """Checked before a long run, not after it."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if not path.parent.is_dir():
            self.fail(f"the folder {path.parent} does not exist", param, ctx)
        return path


def _above_zero(ctx: click.Context, param: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and seconds < 0.001:
        raise click.BadParameter("it must be at least 1ms")
    return seconds


PERCENT = _Percent()

step_option = click.option("--step", metavar="NAME", help="The bench step to run, if there are several.")
timeout_option = click.option(
    "--timeout",
    "timeout_s",
    type=DURATION,
    callback=_above_zero,
    help="How long one run may take before it counts as failed. Default: the step's timeout, else 10m.",
)


@click.command()
@click.argument("playbook", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option(
    "--logs",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Read a folder of pairwise nccl-tests or rccl-tests logs, and run nothing.",
)
@click.option(
    "--threshold",
    type=PERCENT,
    default=f"{THRESHOLD:.0%}",
    show_default=True,
    help="The least loss of bandwidth that counts as slow. Noisy runs raise it.",
)
@click.option(
    "--hostfile", type=OutputFile(), help="Write the healthy hosts here. Default: in the run's folder."
)
@click.option("--all-pairs", is_flag=True, help="Measure every pair, which finds every slow link.")
@click.option("--parallel", type=click.IntRange(1), metavar="N", help="Run at most N pairs at once.")
@click.option(
    "--max-rounds",
    type=click.IntRange(1),
    metavar="N",
    help="Retest every suspect for up to N rounds, after the sweep of --all-pairs. "
    f"Default: {USUAL_ROUNDS}, and up to {MAX_ROUNDS} while that can matter.",
)
@click.option(
    "--group-by", metavar="LABEL", help="Pair and compare only hosts with the same value of this label."
)
@click.option(
    "--narrow/--no-narrow", default=True, help="Look for the GPU or NIC inside a slow host. Default: do."
)
@click.option("--drain", is_flag=True, help="Drain the hosts with a confirmed fault of their own.")
@options.fabric_option
@options.push_option
@options.textfile_option
@step_option
@timeout_option
@options.set_option
@options.hosts_option
@options.address_option
@options.skip_unreachable_option
@options.wait_option
@options.force_option
@json_option
def diagnose_command(
    playbook: Path | None,
    logs: Path | None,
    hostfile: Path | None,
    push: str | None,
    textfile: Path | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Name the slow host, GPU, NIC, link or switch, from a playbook's bench step run over pairs of hosts, or
    from logs that you have. Exits 1 if a part is suspect, or a pair is slow or failed.

    \b
    Examples:
      clusterctl diagnose playbooks/allreduce.yaml --hosts 'gpu[01-64]' --hostfile healthy.txt
      clusterctl diagnose playbooks/allreduce.yaml --all-pairs --parallel 8
      clusterctl diagnose --logs sweep/ --json
    """
    if (playbook is None) == (logs is None):
        raise click.UsageError("give either a PLAYBOOK or --logs DIR")

    from clusterctl.diagnose.results import document, write_hostfile
    from clusterctl.export.outputs import Exports

    terminal, exports = Terminal(stderr=as_json), Exports(push, textfile)
    exports.check()
    run = _from_logs(logs, given) if logs else _live(playbook, given, terminal)
    assert run.diagnosis
    print_diagnosis(terminal, run.diagnosis)
    written = write_hostfile(run, hostfile)
    terminal.line(f"run {run.id}; healthy hosts in {written}", style="dim")
    for warning in exports.write(run):
        terminal.warn(warning)
    if as_json:
        print_json(document(run, written))
    return {"ok": 0, "interrupted": 130}.get(run.status, 1)


def _live(playbook: Path | None, given: dict[str, Any], terminal: Terminal) -> RunRecord:
    from clusterctl.cli.live import Status
    from clusterctl.diagnose.live import DiagnoseOptions, diagnose
    from clusterctl.run.run import Options, load

    assert playbook
    loaded = load(playbook, given.pop("settings"))
    method = DiagnoseOptions(**{each.name: given.pop(each.name) for each in fields(DiagnoseOptions)})
    with Status(terminal) as listener:
        return diagnose(loaded, Options(**given), method, listener)


def _from_logs(folder: Path, given: dict[str, Any]) -> RunRecord:
    from clusterctl.diagnose.logs import diagnose_logs

    threshold, fabric = given.pop("threshold"), given.pop("fabric")
    context = click.get_current_context()
    for param in context.command.params:
        if param.name in given and context.get_parameter_source(param.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{param.opts[0]} goes with a PLAYBOOK, not with --logs")
    return diagnose_logs(folder, threshold, fabric)


def print_diagnosis(terminal: Terminal, found: Diagnosis) -> None:
    for suspect in found.suspects:
        terminal.line()
        verdict = ("confirmed", "red") if suspect.confirmed else ("unconfirmed", "yellow")
        terminal.line((suspect.headline, "bold"), ": ", verdict)
        for line in suspect.evidence:
            terminal.line("  ", (line, "dim"))
    terminal.line()
    for fault in found.cabling:
        terminal.line(status(fault.severity), f" [{fault.rule}] {fault.message}")
    for note in found.notes:
        terminal.line(("note: ", "bold"), note)
    if found.notes:
        terminal.line()
    if not (found.pairs or found.failed or found.unexplained):  # a check of the cabling
        return
    confirmed = sum(each.confirmed for each in found.suspects)
    summary = (
        ("suspects", f"{len(found.suspects)}, {confirmed} confirmed" if found.suspects else "", "red"),
        ("failed", ", ".join(map(" + ".join, found.failed)), "red"),
        ("slow", ", ".join(map(" + ".join, found.unexplained)), "red"),
        ("undecided", fold(found.undecided), "yellow"),
        ("healthy", fold(found.healthy), "green"),
    )
    for label, text, style in summary:
        if text:
            terminal.line((label, style), " " * (11 - len(label)), text)
    measured = plural(len(found.pairs), "run") + (
        f" in {plural(found.rounds, 'round')}" if found.rounds else ""
    )
    clean = "no slow part found; " if found.healthy and not found.faulty else ""
    terminal.line(f"{clean}{measured} over {plural(len({each.hosts for each in found.pairs}), 'pair')}")
