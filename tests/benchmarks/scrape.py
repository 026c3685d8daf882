"""A scrape of `metrics --listen` with 10,000 stored runs, against one with 100."""

import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from clusterctl import topology
from clusterctl.model.records import HostRecord
from clusterctl.model.result import Row
from clusterctl.store import Store
from clusterctl.store.store import put
from tests.benchmarks.measure import interleaved, report, timed
from tests.export.servers import Exposition, exporter, fetch
from tests.records import result, run, step


def fill(home, count):
    """Ten playbooks, each repeated: two benchmarks of twelve sizes on four hosts."""
    machine = topology.discover()
    facts = {
        "hosts": tuple(HostRecord(f"n{n}", topology=machine.fingerprint) for n in range(1, 5)),
        "topologies": {machine.fingerprint: topology.to_xml(machine)},
    }
    measured = result(rows=tuple(Row(1 << 2 * n + 3, 9.0, 1.0, 1.5, 0) for n in range(12)))
    steps = {n: step(matrix={"proto": each}, result=measured) for n, each in enumerate(("LL", "Simple"))}
    with Store(home) as store, store.database.writing() as db:  # one commit, not one for each run
        for n in range(count):
            put(db, run(name=f"playbook {n % 10}", started_at=1e9 + n, **facts), steps)
    return {**os.environ, "CLUSTERCTL_HOME": str(home)}


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        scrapes, lengths = {}, set()
        for count in (10_000, 100):
            address = servers.enter_context(exporter(fill(Path(folder, str(count)), count)))
            scrape = partial(fetch, f"http://{address}/metrics")
            lengths.add(len(Exposition(scrape()).samples))
            scrapes[f"{count:,} runs"] = timed(scrape)
        (length,) = lengths
        report(f"a scrape of {length} series", interleaved(scrapes, rounds=40), {"100 runs": 2})


if __name__ == "__main__":
    main()
