"""The same commands on two clusters of four hosts, one of them with TLS."""

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, timed
from tests.benchmarks.peers import YIELD, mpi_program
from tests.fleet.on_bed import playbook


def commands(bed):
    no_op = {"run": ["/bin/true"]}
    mpi = {"ranks": {"per_host": 1, "launcher": "mpi"}, "env": YIELD, "run": [str(mpi_program(bed)), 8, 1]}
    return {
        "exec of a no-op": ["exec", "--", "true"],
        "20 no-op steps": ["apply", playbook(bed, *[no_op] * 20, hosts="all")],
        "200 no-op steps": ["apply", playbook(bed, *[no_op] * 200, hosts="all")],
        "nine 4-rank MPI jobs": ["apply", playbook(bed, *[mpi] * 9, hosts="all")],
    }


def main():
    with Bed(4) as encrypted, Bed(4) as plain:
        beds = {"with TLS": encrypted.up(flags=["--tls"]), "without": plain.up()}
        work = {name: commands(bed) for name, bed in beds.items()}
        for title in work["without"]:
            contenders = {
                name: timed(lambda bed=bed, argv=work[name][title]: bed.clusterctl(*argv))
                for name, bed in beds.items()
            }
            report(title, interleaved(contenders, rounds=5 if "exec" in title else 3), {"without": 1.2})


if __name__ == "__main__":
    main()
