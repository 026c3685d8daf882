"""Whole commands beside Ansible, pyinfra, mpirun over ssh and torchrun, on four hosts of the test bed.

The cluster is up and the guard is on. Arguments choose among the comparisons.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, timed
from tests.support import ROOT, torch_python

PEERS = ROOT / ".venv-peers/bin"
OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Four busy-waiting ranks share two cores here, which neither launcher can know.
YIELD = {"OMPI_MCA_mpi_yield_when_idle": "1"}


def saved(bed, name, text):
    (bed.folder / name).write_text(text)
    return bed.folder / name


def ours(bed, steps):
    playbook = saved(bed, "playbook.yaml", "steps:\n" + "".join(f"  - {step}\n" for step in steps))
    return lambda: bed.clusterctl("apply", playbook).stdout


def pyinfra(bed, count):
    lines = "".join(f"server.shell(name='s{n}', commands=['/bin/true'])\n" for n in range(count))
    deploy = saved(bed, "deploy.py", "from pyinfra.operations import server\n" + lines)
    keys = f"ssh_key={bed.folder}/etc/key", "ssh_strict_host_key_checking=off"
    argv = [PEERS / "pyinfra", "-y", *(f"--data={each}" for each in keys), ",".join(bed.hosts), deploy]
    return lambda: bed.run("n1", argv, cwd=bed.folder)


def ansible(bed, count):
    tasks = "    - command: /bin/true\n" * count
    playbook = saved(bed, "ansible.yaml", f"- hosts: all\n  gather_facts: false\n  tasks:\n{tasks}")
    env = {"ANSIBLE_PIPELINING": "1", "ANSIBLE_PYTHON_INTERPRETER": sys.executable, "LC_ALL": "C.UTF-8"}
    argv = [PEERS / "ansible-playbook", "-i", ",".join(bed.hosts) + ",", playbook]
    return lambda: bed.run(
        "n1", argv, env=env | {"ANSIBLE_HOME": bed.folder, "ANSIBLE_SSH_CONTROL_PATH_DIR": bed.folder}
    )


def no_ops(count):
    return [f"{{name: s{n}, run: [/bin/true]}}" for n in range(count)]


def mpi_program(bed):
    program = bed.folder / "allreduce_once"
    subprocess.run(
        ["mpicc.openmpi", "-O2", Path(__file__).with_name("allreduce_once.c"), "-o", program], check=True
    )
    return program


def short(bed):
    contenders = {
        "clusterctl": ours(bed, no_ops(20)),
        "pyinfra": pyinfra(bed, 20),
        "Ansible": ansible(bed, 20),
    }
    samples = interleaved({name: timed(run) for name, run in contenders.items()})
    report("20 no-op steps", samples, {"pyinfra": 0.4, "Ansible": 0.15})


def long(bed):
    samples = interleaved({"clusterctl": timed(ours(bed, no_ops(200))), "pyinfra": timed(pyinfra(bed, 200))})
    report("200 no-op steps", samples, {"pyinfra": 0.2})


def sweep(bed):
    program, sizes = mpi_program(bed), [8 << shift for shift in range(9)]
    step = (
        f"{{name: sweep, matrix: {{size: {sizes}}}, ranks: {{per_host: 1, launcher: mpi}}, env: {YIELD},"
        f" run: [{program}, '{{{{ matrix.size }}}}', 1]}}"
    )
    mpirun = f"mpirun.openmpi --bind-to none -H {','.join(bed.hosts)} -x {next(iter(YIELD))} {program}"
    loop = f"for size in {' '.join(map(str, sizes))}; do {mpirun} $size 1; done"

    def checked(run):
        def check():
            assert run().count("ranks 4 ") == len(sizes)

        return timed(check)

    contenders = {
        "clusterctl": checked(ours(bed, [step])),
        "mpirun over ssh": checked(lambda: bed.run("n1", ["sh", "-ec", loop], env=OPEN_MPI | YIELD).stdout),
    }
    report("nine 4-rank MPI jobs", interleaved(contenders), {"mpirun over ssh": 0.85})


def ranks(bed):
    torchrun = shlex.join([torch_python(), "-m", "torch.distributed.run", "--nnodes=4", "--nproc-per-node=2"])
    starts = (
        f"ssh {host} {torchrun} --node-rank={rank} --master-addr={bed.ips['n1']} --no-python /bin/true &"
        ' all="$all $!"'
        for rank, host in enumerate(bed.hosts)
    )
    script = "\n".join([*starts, "for each in $all; do wait $each; done"])
    contenders = {
        "clusterctl": timed(ours(bed, ["{name: ranks, ranks: {per_host: 2}, run: [/bin/true]}"])),
        "torchrun": timed(lambda: bed.run("n1", ["sh", "-ec", script])),
    }
    report("starting 8 no-op ranks", interleaved(contenders), {"torchrun": 0.3})


def overhead(bed):
    """Two ranks on two hosts, a core each: more ranks than cores would time the scheduler."""
    program, (first, second, *_) = mpi_program(bed), sorted(os.sched_getaffinity(0))
    words = [str(program), str(16 << 20), "150"]
    rules = f"[{{rank: 0, cpus: {first}, memory: none}}, {{rank: 1, cpus: {second}, memory: none}}]"
    step = f"{{name: s, hosts: 'n[1-2]', ranks: {{per_host: 1, launcher: mpi}}, bind: {rules}, run: {words}}}"
    bare = ["mpirun.openmpi", "--bind-to", "none", "-n", "1", "-H", "n1", "taskset", "-c", first, *words]
    bare += [":", "-n", "1", "-H", "n2", "taskset", "-c", second, *words]
    under_us = ours(bed, [step])

    def microseconds(output):
        return float(re.search(r"ranks 2 us ([\d.]+)", output)[1])

    contenders = {
        "clusterctl": lambda: microseconds(under_us()),
        "bare mpirun": lambda: microseconds(bed.run("n1", bare, env=OPEN_MPI).stdout),
    }
    report("a 16 MiB all-reduce", interleaved(contenders, rounds=15), {"bare mpirun": 1.03}, "us")


COMPARISONS = {each.__name__: each for each in (short, long, sweep, ranks, overhead)}


def main(names):
    with Bed(4) as bed:
        print(f"up and three joins: {timed(bed.up)():.1f} s", flush=True)
        bed.start_sshd()
        for name in names or COMPARISONS:
            COMPARISONS[name](bed)


if __name__ == "__main__":
    main(sys.argv[1:])
