"""Benchmark output from anywhere, read as a stream: every run in it, each with its verdict."""

import re
from pathlib import Path

from clusterctl.bench.formulas import COLLECTIVES, canonical
from clusterctl.bench.logs import signatures
from clusterctl.bench.logs.lines import read_lines, untag
from clusterctl.bench.logs.reading import Log, Reading
from clusterctl.bench.logs.table import TableReader, join_lone
from clusterctl.bench.tools.hccl_test import HcclReader
from clusterctl.bench.tools.osu import OsuReader
from clusterctl.bench.tools.rccl_tests import JsonLinesReader
from clusterctl.bench.verdict import Planned, judge
from clusterctl.model.errors import InputError, suggest
from clusterctl.model.result import Result
from clusterctl.model.text import strip_colour

_COMMAND = re.compile(r"(?<!\w)([a-z_]{6,20}_(?:perf|test))(?:_mpi)?\s+-")
_MESSAGE = re.compile(r" [NR]CCL (?:INFO|WARN|TRACE) ")
_PERFTEST = re.compile(r"(?:RDMA_\w+|Send|Atomic \w+) (?:Bidirectional )?(?:BW|Latency) Test")


class LogReader:
    """Feed it lines, and ask for the runs."""

    def __init__(self) -> None:
        self.log = Log()
        self.perftest = False
        self._table = TableReader(self.log)
        self._formats = (self._table, HcclReader(self.log), OsuReader(self.log), JsonLinesReader(self.log))

    def feed(self, line: str) -> None:
        self.log.line_number += 1
        line = untag(strip_colour(line))
        if "\t" in line or "\xa0" in line:
            line = line.replace("\t", " ").replace("\xa0", " ")
        if "CCL " in line and (message := _MESSAGE.search(line)):
            self._table.debug(line, message.end() - len(message[0]) + 1)
        elif any(reader.take(line) for reader in self._formats):
            return
        elif ("_perf" in line or "_test" in line) and (command := _COMMAND.search(line)):
            self.log.commanded = canonical(command[1]) or self.log.commanded
        elif " Test" in line and _PERFTEST.search(line):
            self.perftest = True
        for sign in signatures.match(line):
            self._record(sign, line)

    def close(self) -> list[Reading]:
        for reader in self._formats:
            reader.close()
        runs = join_lone(self.log.runs)
        if runs:
            runs[-1].signs = self.log.early_signs | runs[-1].signs
        return runs

    def _record(self, sign: signatures.Signature, line: str) -> None:
        run = self.log.runs[-1] if self.log.runs else None
        # After a footer, a failure is that run's own; anything else is the next one starting up.
        mine = run and (not run.footers or sign.kind == "fatal")
        signs = run.signs if run and mine else self.log.early_signs
        if sign not in signs:
            signs[sign] = self.log.quote(line)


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
    hint = "give the output of nccl-tests, rccl-tests, hccl_test or an OSU collective, with its header"
    if reader.perftest:
        return InputError(
            "this is perftest output, which measures a link and not a collective", where=where, hint=hint
        )
    for sign, line in reader.log.early_signs.items():
        return InputError(
            "no benchmark run was found in the log", where=where, hint=f"{sign.advice} ({line})"
        )
    message = "no benchmark run was found in the log" if reader.log.line_number else "the log is empty"
    return InputError(message, where=where, hint=hint)
