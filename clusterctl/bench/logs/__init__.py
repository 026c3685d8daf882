"""Benchmark output from anywhere, read as a stream: every run in it, each with its verdict."""

import re
from itertools import groupby
from pathlib import Path

from clusterctl.bench.formulas import COLLECTIVES, canonical
from clusterctl.bench.logs import causes
from clusterctl.bench.logs.formats import HcclReader, JsonReader, OsuReader
from clusterctl.bench.logs.perftest import PerftestReader
from clusterctl.bench.logs.reading import Log, Reading, read_lines, untag
from clusterctl.bench.logs.table import TableReader
from clusterctl.bench.logs.verdict import Planned, judge
from clusterctl.model.errors import InputError, suggest
from clusterctl.model.result import Result
from clusterctl.model.text import strip_colour

_COMMAND = re.compile(r"(?<!\w)([a-z_]{6,20}_(?:perf|test))(?:_mpi)?\s+-")
_MESSAGE = re.compile(r" [NR]CCL (?:INFO|WARN|TRACE) ")
_OTHER_FORMATS = (HcclReader, OsuReader, JsonReader, PerftestReader)


class LogReader:
    """Feed it lines, and ask for the runs."""

    def __init__(self) -> None:
        self.log = Log()
        self._table = TableReader(self.log)
        self._formats = (self._table, *(each(self.log) for each in _OTHER_FORMATS))

    def feed(self, text: str, host: str | None = None, rank: int | None = None) -> None:
        """`host` and `rank` say who printed the line, where that is known."""
        self.log.line_number += 1
        text = strip_colour(text)
        line = untag(text)
        if "\t" in line or "\xa0" in line:
            line = line.replace("\t", " ").replace("\xa0", " ")
        if "CCL " in line and (message := _MESSAGE.search(line)):
            self._table.debug(line, message.end() - len(message[0]) + 1)
        elif any(reader.take(line) for reader in self._formats):
            return
        elif ("_perf" in line or "_test" in line) and (command := _COMMAND.search(line)):
            self.log.commanded = canonical(command[1]) or self.log.commanded
        for sign in causes.match(line):
            self._record(sign, line, text, host, rank)

    def close(self) -> list[Reading]:
        for reader in self._formats:
            reader.close()
        runs = _join_lone(self.log.runs)
        if runs:
            runs[-1].signs = self.log.early_signs | runs[-1].signs
        return runs

    def _record(
        self, sign: causes.Signature, line: str, text: str, host: str | None, rank: int | None
    ) -> None:
        run = self.log.runs[-1] if self.log.runs else None
        # After a footer, a failure is that run's own; anything else is the next one starting up.
        run = run if run and (not run.footers or sign.kind == "fatal") else None
        if run and sign.kind in ("cause", "guess", "error") and not sign.needs:
            run.rows_before_error = len(run.rows)
        signs = run.signs if run else self.log.early_signs
        if sign not in signs:
            named, labelled = causes.speaker(text)
            if run and (origin := causes.ORIGIN.search(line)):
                labelled = run.processes.get((origin[1], origin[2], origin[3]), labelled)
            quote = causes.quote(line, self.log.line_number)
            signs[sign] = causes.Sighting(quote, host or named, labelled if rank is None else rank)


def parse_log(path: Path | str, *, collective: str | None = None, ranks: int | None = None) -> list[Result]:
    """`collective` names runs that do not name themselves. `ranks` is how many should have taken part."""
    if collective is not None and canonical(collective) is None:
        raise InputError(f"'{collective}' is not a collective", hint=suggest(collective, COLLECTIVES))
    reader = LogReader()
    try:
        for line in read_lines(Path(path)):
            reader.feed(line)
        runs = reader.close()
    except InputError as error:
        error.where = error.where or f"{path}:{reader.log.line_number}"
        raise
    if not runs and any(sign.kind == "fatal" for sign in reader.log.early_signs):
        runs = [Reading("unknown", commanded=reader.log.commanded, signs=reader.log.early_signs)]
    if not runs:
        raise _nothing_found(reader, str(path))
    planned = Planned(canonical(collective) if collective else None, ranks)
    return [judge(run, planned) for run in runs]


def _nothing_found(reader: LogReader, where: str) -> InputError:
    hint = "give the output of nccl-tests, rccl-tests, hccl_test, OSU or perftest, with its header"
    signs = causes.applicable(reader.log.early_signs)
    hint = next(iter(causes.sentences(signs, "cause")), hint)
    message = "no benchmark run was found in the log" if reader.log.line_number else "the log is empty"
    return InputError(message, where=where, hint=hint)


def _join_lone(runs: list[Reading]) -> list[Reading]:
    """Processes that each ran alone, at the same time, interleave their output: make one run of them."""
    stretches: list[list[Reading]] = []
    for lone, group in groupby(runs, lambda run: run.footers is not None and (run.ranks or 1) == 1):
        overlapping = False
        for run in group:
            if overlapping:
                stretches[-1].append(run)
            else:
                stretches.append([run])
            overlapping = lone and not run.footers
    joined = []
    for first, *rest in stretches:
        if sum(len(run.devices) for run in (first, *rest)) < 2:
            joined += [first, *rest]
            continue
        for run in rest:
            first.devices += run.devices
            first.rows += run.rows
            first.unread = (first.unread + run.unread)[: len(first.unread) or len(run.unread)]
            first.unread_count += run.unread_count
            first.signs = run.signs | first.signs
            first.notes |= run.notes
            first.faults |= run.faults
            first.versions |= run.versions
            first.collective = first.collective or run.collective
            first.ranks, first.footers = 1, run.footers
        joined.append(first)
    return joined
