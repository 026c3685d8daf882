"""`runs logs`: what the ranks printed, in constant memory."""

import json
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

import click

from clusterctl.cli.options import run_argument, step_option
from clusterctl.cli.output import Terminal, json_option, write_json
from clusterctl.cli.show import print_heading
from clusterctl.export.documents import line_json, line_text
from clusterctl.export.history import LogQuery, StepLines, choose_steps, read_logs
from clusterctl.model.launch import Output
from clusterctl.model.records import StepRecord
from clusterctl.model.secrets import HIDDEN
from clusterctl.model.units import plural
from clusterctl.run.control import find
from clusterctl.store import Store

_BATCH_LINES = 64
_LINES = click.IntRange(0, 1_000_000)


@click.command("logs")
@run_argument
@step_option
@click.option("--host", metavar="HOSTS", help="Only the lines of this host, or of these.")
@click.option("--rank", type=click.IntRange(min=0), help="Only this rank's lines.")
@click.option("--stream", type=click.Choice(["stdout", "stderr"]), help="Only this stream.")
@click.option("--tail", type=_LINES, metavar="N", help="The last N lines of each step.")
@click.option("--last", type=_LINES, metavar="N", help="The last N lines of each rank.")
@click.option("-t", "--times", is_flag=True, help="Start each line with the time at which it came.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--raw", is_flag=True, help="The stored bytes, without headings or prefixes.")
@json_option
def logs_command(ref: str, times: bool, follow: bool, raw: bool, as_json: bool, **filters: Any) -> None:
    """Print what a run's ranks wrote.

    \b
    Examples:
      clusterctl runs logs
      clusterctl runs logs last~1 --step allreduce --rank 0 --stream stderr --tail 20
      clusterctl runs logs --last 3 --times
      clusterctl runs logs --follow
    """
    if raw and (as_json or times):
        raise click.UsageError("--raw cannot go with --json or --times")
    query = LogQuery(**filters)
    with Store() as store:
        run, steps = store.get_steps(find(store, ref).id)
        if not (follow and run.status == "running"):
            choose_steps(steps, query.step)
        logs = read_logs(store, run.id, query, follow=follow)
        if as_json:
            _print_json(run.id, logs)
        elif not (_print_raw(logs) if raw else _print_lines(logs, times)):
            Terminal(stderr=True).line(f"run {run.id} has no {'such ' * (query != LogQuery())}output")


def _batches(logs: Iterable[StepLines]) -> Iterator[tuple[int, StepRecord, list[Output]]]:
    for index, step, outputs in logs:
        lines = iter(outputs)
        while batch := list(islice(lines, _BATCH_LINES)):
            yield index, step, batch


def _print_lines(logs: Iterable[StepLines], times: bool) -> bool:
    terminal, shown = Terminal(), None
    for index, step, batch in _batches(logs):
        if index != shown:
            print_heading(terminal, step)
        shown = index
        parts = [part for line in batch for part in ("\n", _prefix(line, times), line_text(line))]
        terminal.line(*parts[1:])
    return shown is not None


def _prefix(line: Output, times: bool) -> tuple[str, str]:
    mark, style = ("|", "dim") if line.stream == "stdout" else ("!", "yellow")
    text = f"{line.host}:{'launcher' if line.rank is None else line.rank} {mark} " if line.host else ""
    if times:
        at = datetime.fromtimestamp(line.at).isoformat(" ", "milliseconds") if line.at else "(no time)"
        text = f"{at} {text}"
    return text, style


def _print_raw(logs: Iterable[StepLines]) -> bool:
    terminal, printed, hidden = Terminal(), False, 0
    for _, _, batch in _batches(logs):
        data = b"".join(line.data for line in batch)
        printed, hidden = True, hidden + data.count(HIDDEN.encode())
        if terminal.interactive:
            terminal.line("\n".join(map(line_text, batch)))
        else:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    if hidden:
        Terminal(stderr=True).warn(
            f"this output was changed: {plural(hidden, 'value')} that looked secret became {HIDDEN} when it "
            "was stored. To keep exact bytes, write them to a file and use a `fetch` step"
        )
    return printed


def _print_json(run_id: str, logs: Iterable[StepLines]) -> None:
    """Written as it is read, since a log may not fit in memory."""
    write_json(f'{{"run": {json.dumps(run_id)}, "lines": [')
    separator = "\n"
    for _, step, batch in _batches(logs):
        write_json(separator + ",\n".join(json.dumps(line_json(step, line)) for line in batch))
        separator = ",\n"
    write_json("\n]}\n")
