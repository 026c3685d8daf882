"""Several runs of one benchmark as one result: medians, with every run's figure kept for the spread."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from clusterctl.model.result import Result, Row

# Size, type and operation, and then a count: rounding, several roots and cycles all repeat the first three.
Key = tuple[int, str | None, str | None, int]


def by_key(rows: Sequence[Row]) -> dict[Key, Row]:
    seen: Counter[tuple[int, str | None, str | None]] = Counter()
    keyed = {}
    for row in rows:
        kind = row.size_bytes, row.dtype, row.op
        keyed[(*kind, seen[kind])] = row
        seen[kind] += 1
    return keyed


def spread(row: Row) -> float | None:
    """The range of the repeats, as a fraction of their median."""
    samples = row.busbw_samples
    return (max(samples) - min(samples)) / row.busbw if len(samples) > 1 and row.busbw else None


def merge(results: Sequence[Result], wanted: int) -> Result:
    """One invalid run makes the whole invalid: a median must not hide it."""
    if wanted == 1:
        return results[0]
    for number, result in enumerate(results, 1):
        if result.verdict == "invalid":
            return replace(
                result, reasons=tuple(f"run {number} of {wanted}: {each}" for each in result.reasons)
            )
    tables = [by_key(result.rows) for result in results]
    rows = tuple(
        _median([table[key] for table in tables]) for key in tables[0] if all(key in t for t in tables)
    )
    notes = dict.fromkeys(note for result in results for note in result.notes)
    if any(len(table) != len(rows) for table in tables):
        notes["sizes that some of the runs did not reach are left out"] = None
    worst = next((result for result in results if result.verdict == "unchecked"), results[0])
    merged = replace(worst, rows=rows, notes=tuple(notes))
    if len(results) < wanted:
        return replace(
            merged, verdict="invalid", reasons=(f"only {len(results)} of {wanted} runs were made",)
        )
    return merged


def _median(rows: Sequence[Row]) -> Row:
    algbw = [row.algbw for row in rows if row.algbw is not None]
    busbw = [row.busbw for row in rows if row.busbw is not None]
    wrong = [row.wrong for row in rows if row.wrong is not None]
    return replace(
        rows[0],
        time_us=median(row.time_us for row in rows),
        algbw=median(algbw) if algbw else None,
        busbw=median(busbw) if busbw else None,
        wrong=sum(wrong) if len(wrong) == len(rows) else None,
        busbw_samples=tuple(busbw),
    )
