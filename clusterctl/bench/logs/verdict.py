"""The one judge: whether a run's figures can be believed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from clusterctl.bench.formulas import COLLECTIVES, SPLIT, Sweep, bus_factor, rating, rounding_bytes
from clusterctl.bench.logs import causes
from clusterctl.bench.logs.reading import Reading
from clusterctl.model.result import ONE_RANK, Result, Row, Verdict
from clusterctl.model.units import format_size, plural

LISTED_SIZES = 6
_RATIO_SLACK = 0.03  # what two decimals can do to the ratio of figures from 1 GB/s up
_OVER_LINKS = 3  # a switch that reduces (NVLS, SHARP) doubles busbw, and traffic can take a second way
_OVER_MEMORY, _OVER_MEMORY_CACHED, _CACHE_BYTES = 1.5, 4, 256 << 20
_OSU_LAST_BYTES = 1 << 20  # where its sweep ends by default


@dataclass(frozen=True, slots=True)
class Planned:
    """What is known of a run besides its output."""

    collective: str | None = None
    ranks: int | None = None
    sweep: Sweep | None = None  # given only for a run that we launched
    hosts: int | None = None
    ceiling: float | None = None  # the bus bandwidth that the links allow, in GB/s, if their speeds are known


def judge(run: Reading, planned: Planned, failures: Sequence[str] = ()) -> Result:
    """`failures` are reasons from outside the output, such as a rank's exit status."""
    collective = run.collective or planned.collective or run.commanded
    ranks = run.ranks or planned.ranks
    rows = _complete_rows(run, collective, ranks)
    reasons = [
        *_rank_faults(run, planned),
        *_data_faults(rows),
        *run.faults,
        *failures,
        *_unread_faults(run),
        *_sweep_faults(run, planned, rows, collective, ranks),
        *_impossible(run, planned, rows),
    ]
    notes = [*run.notes, *_gaps(run, planned, collective, ranks), *_misfits(run.rows, collective, ranks)]
    if planned.collective and collective != planned.collective:
        (reasons if planned.sweep else notes).append(f"the tool ran {collective}, not {planned.collective}")

    signs = causes.applicable(run.signs, _facts(run, planned))
    reasons += causes.sentences(signs, "fatal")
    if not reasons and _died(run, planned):
        reasons.append(f"the run ended with errors after its row at {format_size(rows[-1].size_bytes)}")
    if reasons:
        reasons += causes.why_failed(signs)
    else:
        notes += causes.sentences(signs, "cause")
    notes += causes.sentences(signs, "slow")

    verdict: Verdict = "invalid" if reasons else "valid"
    if not reasons and not run.checked_by_footer and any(r.wrong is None and r.size_bytes for r in rows):
        verdict, reasons = "unchecked", ["the data was not checked"]
    return Result(
        run.tool,
        run.device,
        collective or "unknown",
        ranks,
        verdict,
        tuple(reasons),
        rows,
        tuple(notes),
        tuple(run.devices),
        dict(run.versions),
    )


def _facts(run: Reading, planned: Planned) -> Iterator[str]:
    """What signatures may ask about the run."""
    if run.rows:
        yield "rows"
    if (planned.hosts or len({device.host for device in run.devices})) == 1:
        yield "one-host"
    if run.devices and rating(run.devices[0].model).linked:
        yield "linked-gpus"


def _died(run: Reading, planned: Planned) -> bool:
    """Where neither a footer nor a sweep shows the end, errors do. stderr may come before the table."""
    if run.footers or planned.sweep or run.sweep:
        return False
    short = run.rows[-1].size_bytes < _OSU_LAST_BYTES
    errors = any(sign.kind in ("cause", "error") or sign.tag in ("error", "echo") for sign in run.signs)
    return run.rows_before_error == len(run.rows) or (short and errors)


def _impossible(run: Reading, planned: Planned, rows: Sequence[Row]) -> Iterator[str]:
    """Every collective reads or writes its whole size on some device, and sends busbw over some link."""
    if run.tool == "osu" and run.collective in ("gather", "scatter"):
        return  # its time is a mean over ranks, most of which move one share
    rated = max(map(rating, {each.model for each in run.devices} or {None}), key=lambda each: each.memory)
    memory = rated.memory
    apart = len({(each.host, each.busid or each.rank) for each in run.devices}) > 1
    links = planned.ceiling or (rated.links if apart else None)
    for row in sorted(rows, key=lambda each: -(each.algbw or 0)):
        room = _OVER_MEMORY if row.size_bytes > _CACHE_BYTES else _OVER_MEMORY_CACHED
        if links and (row.busbw or 0) > links * _OVER_LINKS:
            claimed, limit = row.busbw, f"the links between the ranks carry {links:,.0f} GB/s"
        elif (fastest := max(row.algbw or 0, (row.busbw or 0) / 2)) > memory * room:
            claimed, limit = fastest, f"the device's memory gives at most {memory:,.0f} GB/s"
        else:
            continue
        yield f"the hardware cannot reach {claimed:,.0f} GB/s (at {format_size(row.size_bytes)}): {limit}"
        return


def _complete_rows(run: Reading, collective: str | None, ranks: int | None) -> tuple[Row, ...]:
    """Printed figures stay as printed. Those that a tool leaves out come from nccl-tests' formulas."""
    factor, rows = bus_factor(collective, ranks), []
    for row in run.rows:
        if run.per_rank_sizes and ranks:
            row = replace(row, size_bytes=row.size_bytes * ranks, algbw=row.algbw and row.algbw * ranks)
        elif run.per_rank_sizes:
            row = replace(row, algbw=None)
        if row.busbw is None and row.algbw is not None and factor is not None:
            row = replace(row, busbw=row.algbw * factor)
        rows.append(row)
    return tuple(rows)


def _copies(run: Reading) -> int:
    """How many processes were rank 0. A second footer is only a quotation unless rows are repeated too."""
    repeated = len({(row.size_bytes, row.dtype, row.op) for row in run.rows}) < len(run.rows)
    footers = run.footers or 0 if repeated and (run.ranks or 1) == 1 else 0
    return max(sum(device.rank == 0 for device in run.devices), footers)


def _rank_faults(run: Reading, planned: Planned) -> Iterator[str]:
    copies = _copies(run)
    advice = "build the tool with MPI=1, and start it with the mpirun of the MPI that it is linked to"
    if copies > 1:
        yield f"{copies} processes each ran alone as rank 0; {advice}"
    elif run.ranks and planned.ranks and run.ranks != planned.ranks:
        yield f"{plural(run.ranks, 'rank')} took part, not {planned.ranks}" + (
            f"; {advice}" if run.ranks == 1 else ""
        )
    elif (run.ranks == 1 and planned.ranks is None) or (
        not run.ranks and planned.ranks != 1 and _local(run.rows)
    ):
        yield f"one rank ran alone, and {ONE_RANK}; {advice} (or say --ranks 1 if it was meant)"


def _local(rows: Sequence[Row]) -> bool:
    """Without a rank list, a lone rank still shows: data moves, and the bus bandwidth is 0."""
    return any(row.busbw == 0 and (row.algbw or 0) >= 0.1 for row in rows)


def _data_faults(rows: Sequence[Row]) -> Iterator[str]:
    if bad := [row for row in rows if row.wrong]:
        total = sum(row.wrong or 0 for row in bad)
        yield f"wrong data at {_sizes([row.size_bytes for row in bad])} ({total} wrong in all)"
    if untimed := [row.size_bytes for row in rows if row.size_bytes and not row.time_us]:
        yield f"the time is 0 at {_sizes(untimed)}, so nothing was measured there"


def _unread_faults(run: Reading) -> Iterator[str]:
    yield from (f"a row cannot be read ({line})" for line in run.unread)
    if more := run.unread_count - len(run.unread):
        yield f"{plural(more, 'more row')} cannot be read"


def _sweep_faults(
    run: Reading, planned: Planned, rows: Sequence[Row], collective: str | None, ranks: int | None
) -> Iterator[str]:
    sweep = planned.sweep or run.sweep
    if sweep and run.fitted_bytes is not None:
        if sweep.first_bytes > run.fitted_bytes:
            most = f"{run.fitted_bytes / (1 << 30):.3g} GiB"
            yield f"{format_size(sweep.first_bytes)} does not fit in GPU memory; use sizes up to {most}"
            return
        sweep = replace(sweep, last_bytes=min(sweep.last_bytes, run.fitted_bytes))
    if not rows:
        yield "no size was measured" if run.footers else "the run stopped before its first row"
    elif run.footers == 0:
        yield f"the run was cut off: no footer follows its last row, at {format_size(rows[-1].size_bytes)}"
    elif not any(row.size_bytes for row in rows):
        yield "every size was rounded down to 0 bytes, so no data moved; use larger sizes"
    elif sweep is None:
        if run.ends_unseen:
            yield "nothing shows that the sweep finished: JSON lines have no footer, and no ] closes these"
    elif collective == "alltoallv" and sweep.count == 1:
        return  # a traffic matrix sets the size
    elif _copies(run) <= 1:
        by_kind: dict[tuple[str | None, str | None], list[int]] = {}
        for row in rows:
            by_kind.setdefault((row.dtype, row.op), []).append(row.size_bytes)
        for (dtype, _), sizes in by_kind.items():
            if fault := _against(sweep, sorted(sizes), rounding_bytes(collective, ranks, dtype)):
                yield fault + (f" for {dtype}" if len(by_kind) > 1 else "")
                return


def _against(sweep: Sweep, sizes: list[int], slack: int) -> str | None:
    """How the printed sizes differ from the sweep, which several roots or cycles go through repeatedly."""
    if sweep.count > 2 * len(sizes) + 64 or not sweep.count:
        return f"the sweep has {plural(sweep.count, 'size')}, and the output {plural(len(sizes), 'row')}"
    cycles, at = max(1, round(len(sizes) / sweep.count)), 0
    missing, extra = [], []
    for wanted in (size for size in sweep for _ in range(cycles)):
        while at < len(sizes) and sizes[at] <= wanted - slack:
            extra.append(sizes[at])
            at += 1
        if at < len(sizes) and sizes[at] <= wanted:
            at += 1
        else:
            missing.append(wanted)
    if missing:
        return f"the sweep did not finish: no row at {_sizes(missing)}"
    if extra := extra + sizes[at:]:
        return f"the sweep does not account for a row at {_sizes(extra)}"
    return None


def _gaps(run: Reading, planned: Planned, collective: str | None, ranks: int | None) -> Iterator[str]:
    if run.fitted_bytes is not None:
        yield f"the sweep was cut to {run.fitted_bytes / (1 << 30):.3g} GiB to fit memory"
    if ranks == 1 and planned.ranks == 1:
        yield "with one rank nothing crosses a link: the rows are those of a local copy"
    if not run.rows:
        return
    if collective is None:
        yield "the log does not name its collective; give --collective"
    if planned.ranks and not run.ranks and not planned.sweep:
        yield f"the log lists no ranks, so {planned.ranks} is taken on trust"
    if ranks is None:
        shares = ", and sizes are one rank's share" if run.per_rank_sizes and collective in SPLIT else ""
        yield f"the log does not say how many ranks ran{shares}; give --ranks"
    if collective and collective not in COLLECTIVES and run.rows[0].busbw is None:
        yield f"there is no bus bandwidth formula for {collective}"
    if run.footers is None and not (planned.sweep or run.sweep or run.ends_unseen):
        yield "the log does not say where its sweep should end, so a cut between two rows would not show"


def _misfits(rows: Sequence[Row], collective: str | None, ranks: int | None) -> Iterator[str]:
    """Printed figures are kept, since builds differ in their formulas. But busbw over algbw depends on the
    collective and the ranks alone, so it shows a damaged figure, a lost rank line or a wrong name."""
    ratios = [(r.size_bytes, r.busbw / r.algbw) for r in rows if r.busbw and r.algbw and r.algbw >= 1]
    if not ratios:
        return
    usual, factor = median(ratio for _, ratio in ratios), bus_factor(collective, ranks)
    if odd := [size for size, ratio in ratios if abs(ratio - usual) > _RATIO_SLACK]:
        yield f"busbw and algbw do not agree at {_sizes(odd)} as they do elsewhere; the log may be damaged"
    elif factor is not None and ranks and abs(usual - factor) > _RATIO_SLACK:
        expected = f"{collective} on {plural(ranks, 'rank')} gives {factor:.3g}"
        yield f"busbw is {usual:.3g} times algbw, where {expected}"


def _sizes(sizes: Sequence[int]) -> str:
    distinct = [format_size(size) for size in dict.fromkeys(sizes)]
    more = len(distinct) - LISTED_SIZES
    return ", ".join(distinct[:LISTED_SIZES]) + (f" and {more} more sizes" if more > 0 else "")
