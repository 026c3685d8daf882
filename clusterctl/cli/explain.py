"""`clusterctl explain`: why a job hangs or failed."""

from pathlib import Path

import click

from clusterctl.cli.options import complete_run
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.explain import words
from clusterctl.model.explanation import Explanation
from clusterctl.model.units import format_duration

_STYLES = {"ok": "green", "running": "cyan", "unknown": "yellow", "hung": "red", "failed": "red"}
_SHOWN_RANKS, _SHOWN_STACKS, _SHOWN_FRAMES = 16, 6, 10


@click.command("explain")
@click.argument("targets", metavar="[RUN | PATH...]", nargs=-1, shell_complete=complete_run)
@json_option
def explain_command(targets: tuple[str, ...], as_json: bool) -> int:
    """Say why a job hangs or failed, and name the rank that the others wait for.

    RUN is a live run, which is not harmed, or a stored one; the default is the last. A PATH is a log, an
    NCCL RAS report, a flight recorder dump, or a folder or tar archive of them, from any launcher.
    The exit status is 1 if the job hangs or failed.

    \b
    Examples:
      clusterctl explain
      clusterctl explain g75wzknvxh --json
      clusterctl explain slurm-4711.out ~/.cache/torch/
    """
    first = targets[0] if targets else "last"
    if len(targets) > 1 or Path(first).exists() or set(first) & set("/."):
        from clusterctl.explain.files import explain_paths

        found = explain_paths([Path(each) for each in targets or (first,)])
    else:
        from clusterctl.explain.runs import explain_run
        from clusterctl.store import Store

        with Store() as store:
            found = explain_run(store, first)
    if as_json:
        print_json(found)
    else:
        _print(Terminal(), found)
    return int(found.state in ("hung", "failed"))


def _print(terminal: Terminal, found: Explanation) -> None:
    terminal.line((found.state, f"bold {_STYLES[found.state]}"), f": step {found.step}" if found.step else "")
    for cause in found.causes:
        terminal.line("  ", cause)
    if found.ranks:
        _print_ranks(terminal, found)
    for stack in found.stacks[:_SHOWN_STACKS] if found.state != "running" else ():
        terminal.line()
        terminal.line(f"Stack of {words.ranks(stack.ranks)}, innermost first:", style="bold")
        for frame in stack.frames[:_SHOWN_FRAMES]:
            terminal.line("  ", frame)
        if more := len(stack.frames[_SHOWN_FRAMES:]):
            terminal.line(f"  and {more} more in --json", style="dim")
    if found.sources or found.missing:
        terminal.line()
    if found.sources:
        terminal.line("Read: ", ", ".join(found.sources), style="dim")
    for why in found.missing:
        terminal.line("Missing: ", why, style="yellow")


def _print_ranks(terminal: Terminal, found: Explanation) -> None:
    guilty = {each.rank for each in found.culprits}
    shown = sorted(found.ranks, key=lambda each: each.rank not in guilty)[:_SHOWN_RANKS]
    rows = [
        (
            (str(each.rank), "bold red" if each.rank in guilty else ""),
            each.host or "-",
            str(each.pid or "-"),
            each.state or "-",
            "-" if each.silent_s is None else format_duration(each.silent_s),
            (each.last_line or "-")[:100],
        )
        for each in shown
    ]
    terminal.line()
    terminal.table((">rank", "host", ">pid", "state", ">silent", "last line"), rows, indent=2)
    if more := len(found.ranks) - len(shown):
        terminal.line(f"  and {more} more in --json", style="dim")
