"""The same commands on two like clusters, one of them with TLS: `exec` on eight hosts, the rest on four.

python -m tests.benchmarks.tls [ROUNDS]      (default: 5)
"""

import os
import sys

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, timed
from tests.benchmarks.peers import YIELD, mpi_program
from tests.benchmarks.rollout import rollout, send
from tests.deploy.kit import Site, tree
from tests.fleet.on_bed import playbook

ARTIFACT_MIB = 64


def on_eight(bed):
    return {"exec of a no-op on 8 hosts": timed(lambda: bed.clusterctl("exec", "--", "/bin/true"))}


def on_four(bed):
    def apply(step, count):
        path = playbook(bed, *[step] * count, hosts="all")
        return timed(lambda: bed.clusterctl("apply", path))

    no_op = {"run": ["/bin/true"]}
    mpi = {"ranks": {"per_host": 1, "launcher": "mpi"}, "env": YIELD, "run": [str(mpi_program(bed)), 8, 1]}
    site = Site(bed, bed.folder / "site", bed.hosts[1:])
    (tree(site.folder / "large", {"version": "large"}) / "blob").write_bytes(os.urandom(ARTIFACT_MIB << 20))
    return {
        "20 no-op steps": apply(no_op, 20),
        "200 no-op steps": apply(no_op, 200),
        "nine 4-rank MPI jobs": apply(mpi, 9),
        f"a rollout of {ARTIFACT_MIB} MiB to 3 hosts": lambda: send(rollout, site, "large")[0],
    }


def compare(count, commands, rounds):
    with Bed(count) as encrypted, Bed(count) as plain:
        work = {"with TLS": commands(encrypted.up(flags=["--tls"])), "without": commands(plain.up())}
        assert [bed.clusterctl_json("up")["tls"] for bed in (encrypted, plain)] == [True, False]
        for title in work["without"]:
            samples = interleaved({name: each[title] for name, each in work.items()}, rounds)
            report(title, samples, {"without": 1.2})


if __name__ == "__main__":
    turns = int(sys.argv[1]) if sys.argv[1:] else 5
    compare(8, on_eight, 2 * turns + 1)
    compare(4, on_four, turns)
