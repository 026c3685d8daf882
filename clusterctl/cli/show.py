"""Steps, ranks and results, for people. Live runs and stored ones look the same."""

import time
from collections import Counter
from collections.abc import Sequence

from clusterctl.cli.output import STATUS_STYLES, Styled, Terminal, status, table_width
from clusterctl.export.names import step_label
from clusterctl.model.hosts import fold
from clusterctl.model.records import RankRecord, RunRecord, StepRecord
from clusterctl.model.result import ONE_RANK, Result
from clusterctl.model.units import format_duration, format_size, plural

INDENT = 2
MIN_BAR_WIDTH, BAR_WIDTH = 6, 24
MAX_ROWS = 40  # of a table that has a row for each host
_PAD = " " * INDENT


def sums_up(step: StepRecord) -> bool:
    """Whether the steps inside it, which may be hundreds, are shown only with -v."""
    return step.verb == "diagnose"


def print_heading(terminal: Terminal, step: StepRecord) -> None:
    where = f"  {step.verb} on {fold(step.hosts)}" if step.hosts else ""
    terminal.line(("== ", "blue"), (step_label(step), "bold"), (where, "dim"))


def print_step(terminal: Terminal, step: StepRecord, *, verbose: bool = False) -> None:
    print_heading(terminal, step)
    for warning in step.warnings:
        terminal.warn(warning)
    for message in step.messages:
        terminal.line(_PAD, message)
    print_outcome(terminal, step, verbose=verbose)


def print_outcome(terminal: Terminal, step: StepRecord, *, verbose: bool = False) -> None:
    """All that is known of a step only at its end."""
    if verbose and any(rank.numa is not None or rank.gpu for rank in step.ranks):
        print_ranks(terminal, step.ranks)
    if step.result:
        print_result(terminal, step.result, ceiling=step.ceiling)
    _print_outputs(terminal, step)
    for check in step.checks:
        terminal.line(_PAD, ("PASS ", "green") if check.passed else ("FAIL ", "red"), check.message)
    if step.builds:
        rows = [
            (
                each.artifact[:12],
                "cached" if each.cached else "built",
                each.builder,
                fold(each.hosts),
                each.platform,
            )
            for each in step.builds
        ]
        terminal.table(("artifact", "state", "builder", "for", "platform"), rows, indent=INDENT)
    _print_deployments(terminal, step)
    first, *rest = (step.error or "").split("\n")
    timing = "" if step.status in ("skipped", "running") else f" in {format_duration(step.duration_s)}"
    terminal.line(_PAD, status(step.status), (timing, "dim"), f": {first}" if first else "")
    for line in rest:
        terminal.line(_PAD, line)


def print_ranks(terminal: Terminal, ranks: Sequence[RankRecord]) -> None:
    """The binding table. Hosts that are bound alike share their rows."""
    by_host: dict[str, list[RankRecord]] = {}
    for rank in ranks:
        by_host.setdefault(rank.host, []).append(rank)
    alike: dict[tuple[tuple[str, ...], ...], list[str]] = {}
    for host, own in by_host.items():
        alike.setdefault(tuple(map(_binding_cells, own)), []).append(host)
    rows = [
        (fold(hosts) if position == 0 else "", *cells)
        for layout, hosts in alike.items()
        for position, cells in enumerate(layout)
    ]
    headers = ("host", ">local rank", "gpu", ">numa", "cpus", "memory", "nearest nics")
    used = [column for column in range(len(headers)) if any(row[column] != "-" for row in rows)]
    terminal.table(
        [headers[each] for each in used], ([row[each] for each in used] for row in rows), indent=INDENT
    )


def print_result(terminal: Terminal, result: Result, *, ceiling: float | None = None) -> None:
    if result.rows:
        terminal.line()
        _print_rows(terminal, result)
        terminal.line()
    for note in result.notes:
        terminal.line(_PAD, "note: ", note, style="yellow")
    device = "host memory" if result.device == "cpu" else result.device
    ranks = plural(result.ranks, "rank") if result.ranks is not None else "ranks unknown"
    summary = f": {result.collective}, {ranks}, {result.tool} on {device}"
    if result.withheld and result.verdict != "invalid":
        summary += f"; {result.withheld}"
    elif (peak := result.peak) and peak.busbw:
        summary += f"; peak bus bandwidth {_figure(peak.busbw)} GB/s at {format_size(peak.size_bytes)}"
        summary += f", {peak.busbw / ceiling:.0%} of the links' {ceiling:.0f} GB/s" if ceiling else ""
    terminal.line(_PAD, (result.verdict, f"bold {STATUS_STYLES[result.verdict]}"), summary)
    for reason in result.reasons:
        terminal.line(_PAD, "  - ", reason)


def print_summary(terminal: Terminal, run: RunRecord) -> None:
    statuses = Counter(step.status for step in run.steps if step.parent is None)
    counts = ", ".join(f"{count} {word}" for word, count in statuses.items())
    steps = f", {plural(statuses.total(), 'step')} ({counts})" if statuses else ""
    took = format_duration(max(0, (run.ended_at or time.time()) - run.started_at))
    timing = f", started {took} ago" if run.status == "running" else f" in {took}" * bool(statuses)
    terminal.line()
    terminal.line(
        (run.status, f"bold {STATUS_STYLES[run.status]}"),
        f": {run.name}{steps}{timing}",
        (f"; stored as {run.id}", "dim"),
    )
    verdicts = [step.error for step in run.steps if step.signoff and step.status == "failed"]
    for error in filter(None, (run.error, *verdicts)):
        terminal.line(error, style=STATUS_STYLES[run.status])


def _binding_cells(rank: RankRecord) -> tuple[str, ...]:
    numa = "-" if rank.numa is None else str(rank.numa)
    return (
        str(rank.local_rank),
        rank.gpu or "-",
        numa,
        rank.cpus or "-",
        rank.memory or "-",
        ",".join(rank.nics) or "-",
    )


def _print_rows(terminal: Terminal, result: Result) -> None:
    rows, top = result.rows, result.peak and result.peak.busbw
    columns: dict[str, list[Styled]] = {">size": [format_size(row.size_bytes) for row in rows]}
    if len({(row.dtype, row.op) for row in rows}) > 1:
        columns["type"] = [" ".join(filter(None, (row.dtype, row.op))) for row in rows]
    columns[">time (us)"] = [f"{row.time_us:.2f}" for row in rows]
    if result.withheld != ONE_RANK:
        columns[">algbw (GB/s)"] = [_figure(row.algbw) for row in rows]
        columns[">busbw (GB/s)"] = [(_figure(row.busbw), "bold") for row in rows]
        if any(len(row.busbw_samples) > 1 for row in rows):
            columns[">range"] = [_range(row.busbw_samples) for row in rows]
    columns[">wrong"] = ["-" if r.wrong is None else (str(r.wrong), "bold red" * bool(r.wrong)) for r in rows]
    width = table_width(list(columns), list(zip(*columns.values(), strict=True)))
    room = min(BAR_WIDTH, terminal.columns - width - 2 * INDENT)
    if top and room >= MIN_BAR_WIDTH and terminal.interactive and terminal.draws("█"):
        columns[""] = [("█" * round(room * min(1, (row.busbw or 0) / top)), "cyan") for row in rows]
    terminal.table(list(columns), zip(*columns.values(), strict=True), indent=INDENT)


def _range(samples: Sequence[float]) -> str:
    return f"{_figure(min(samples))}-{_figure(max(samples))}" if samples else "-"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if 0 < value < 0.1 else f"{value:.2f}"


def _print_outputs(terminal: Terminal, step: StepRecord) -> None:
    """What each host wrote to $CLUSTERCTL_OUTPUT. Hosts that wrote the same share a row.

    A repeated step gives its minimum and median itself; its last outputs would only mislead.
    """
    names = list(dict.fromkeys(name for each in step.outcomes if each.runs < 2 for name in each.outputs))
    alike: dict[tuple[str, ...], list[str]] = {}
    for each in sorted(step.outcomes, key=lambda each: each.status != "failed") if names else ():
        alike.setdefault(tuple(shorten(each.outputs.get(name, "-"), 60) for name in names), []).append(
            each.host
        )
    if rows := [(fold(hosts), *values) for values, hosts in list(alike.items())[:MAX_ROWS]]:
        terminal.table(("hosts", *names), rows, indent=INDENT)
    if len(alike) > MAX_ROWS:
        terminal.line(_PAD, f"and {len(alike) - MAX_ROWS} more rows; --json has all", style="dim")


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... (--json has it all)"


def _print_deployments(terminal: Terminal, step: StepRecord) -> None:
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in step.deployments:
        release = (each.release or "-")[:12]
        release = f"{each.version} ({release})" if each.version else release
        alike.setdefault((each.state, release, each.into), []).append(each.host)
    if alike:
        rows = [
            (fold(hosts), (state, "green" if state == "live" else "yellow"), release, into)
            for (state, release, into), hosts in alike.items()
        ]
        terminal.table(("hosts", "state", "release", "in"), rows, indent=INDENT)
