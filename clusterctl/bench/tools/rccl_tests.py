"""rccl-tests, for AMD and Hygon: nccl-tests' flags and table, and JSON lines of its own."""

import json
from dataclasses import replace
from typing import Any

from clusterctl.bench.formulas import canonical
from clusterctl.bench.logs.reading import Log, Reading, figure
from clusterctl.bench.tools import nccl_tests
from clusterctl.model.result import Row

TOOL = replace(
    nccl_tests.TOOL,
    name="rccl-tests",
    device="rocm",
    folders=("/opt/rccl-tests/build", "/opt/rocm/bin", "/opt/dtk/bin", "/usr/local/rccl-tests/build"),
)


class JsonLinesReader:
    """What `-Z json` writes: a line for each size and placement."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.run = Reading("rccl-tests")
        self._awaits_in_place = False

    def take(self, line: str) -> bool:
        start = line.find('{"')
        if start < 0 or not (self.log.is_current(self.run) or '"busBw"' in line):
            return False
        if self.log.runs and self.log.runs[-1].footers == 0 and self.log.runs[-1].rows:
            return True  # written beside a table, which says the same
        try:
            self._add(json.loads(line[start : line.rfind("}") + 1]))
        except (ValueError, KeyError, TypeError, RecursionError):
            if not self.log.is_current(self.run):
                self._begin(None, None)
            self.log.unread(self.run, line)
        return True

    def close(self) -> None:
        pass

    def _begin(self, collective: str | None, ranks: int | None) -> None:
        self.run = self.log.begin(Reading("rccl-tests", "rocm", collective, ranks=ranks, ends_unseen=True))
        self._awaits_in_place = False

    def _add(self, record: dict[str, Any]) -> None:
        name = str(record["name"])[:60]
        collective = canonical(name) or name.lower()
        ranks = int(figure(record["gpus"] if "gpus" in record else record["ranks"]))
        ranks *= int(figure(record.get("gpusPerRank", 1)))
        count = record.get("#wrong", record.get("wrong", "N/A"))
        op = str(record.get("redop") or "none")[:24]
        row = Row(
            int(figure(record["size"])),
            figure(record["time"]),
            figure(record["algBw"]),
            figure(record["busBw"]),
            None if count == "N/A" else round(figure(count)),
            str(record["type"])[:24],
            None if op == "none" else op,
        )
        in_place = record["inPlace"] in (1, "1")
        if not self.log.is_current(self.run) or (collective, ranks) != (self.run.collective, self.run.ranks):
            self._begin(collective, ranks)
        last = self.run.rows[-1] if self._awaits_in_place else None
        if (
            in_place
            and last
            and (last.size_bytes, last.dtype, last.op) == (row.size_bytes, row.dtype, row.op)
        ):
            if row.wrong is not None:
                self.run.rows[-1] = replace(last, wrong=(last.wrong or 0) + row.wrong)
        else:
            self.log.add(self.run, row)
            if in_place:
                self.run.notes["some figures are in-place, for lack of an out-of-place line"] = None
        self._awaits_in_place = not in_place
