"""Run a playbook's bench step over pairs of hosts until the slow parts are named."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from clusterctl.bench.trials import Once, choose_step, holding, with_deadline
from clusterctl.diagnose.lanes import narrow_hosts
from clusterctl.diagnose.levels import THRESHOLD, Pair, Sample
from clusterctl.diagnose.pairs import PairBench
from clusterctl.diagnose.rounds import investigate
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Host, fold
from clusterctl.model.records import RunRecord
from clusterctl.model.units import plural
from clusterctl.playbook.loading import Playbook
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, open_run


@dataclass(frozen=True, slots=True)
class Method:
    step: str | None = None
    all_pairs: bool = False
    threshold: float = THRESHOLD
    max_rounds: int | None = None
    parallel: int | None = None  # pairs at once; None: all of a round's
    timeout_s: float | None = None
    group_by: str | None = None  # a label
    narrow: bool = True


def diagnose(playbook: Playbook, options: Options, method: Method, listener: Listener) -> RunRecord:
    listener.progress("connecting")
    with open_run(playbook, options, Once(listener), kind="diagnose") as session:
        placed = choose_step(session, method.step, lambda each: not each.step.get("each_host"))
        bench = PairBench(session, with_deadline(placed, method.timeout_s))
        if len(bench.hosts) < 2:
            raise InputError(
                f"diagnose compares pairs of hosts, and this step has {plural(len(bench.hosts), 'host')}",
                where=placed.step.where,
                hint="start a cluster with `up` and `join`, or read existing logs with --logs",
            )
        groups = _like_hosts(bench, method.group_by)
        listener.say(
            f"step '{placed.name}'{bench.cell_text} over pairs of " + " and of ".join(map(fold, groups))
        )

        def measure(number: int, pairs: Sequence[Pair]) -> list[Sample]:
            listener.progress(f"round {number}")
            samples = _run_round(bench, number, pairs, method.parallel)
            listener.say(f"round {number}: {_summary(samples)}")
            return samples

        with holding(session, list(bench.hosts), options, listener):
            found = investigate(
                groups,
                measure,
                all_pairs=method.all_pairs,
                threshold=method.threshold,
                max_rounds=method.max_rounds,
            )
            if bench.missed:
                missed = (
                    f"{plural(len(bench.missed), 'run')} missed the step's expectations: {bench.missed[0]}"
                )
                found = replace(found, notes=(*found.notes, missed))
            if method.narrow and bench.on_accelerators and not session.cancel.is_set():
                found = narrow_hosts(bench, found, groups, method.threshold, method.parallel, listener)
        return session.finish("failed" if found.faulty else "ok", diagnosis=found)


def _like_hosts(bench: PairBench, label: str | None) -> list[list[str]]:
    """Coarser than a topology's fingerprint: a degraded link must not put its host in a class apart."""

    def kind(host: Host) -> Hashable:
        machine = bench.machine(host.name)
        cards = (pci for pci in machine.tree.find("pci") if pci.first("gpu"))
        models = frozenset((pci.get("vendor"), pci.get("device")) for pci in cards)
        return host.arch, machine.accelerator, len(machine.gpus), models, host.labels.get(label or "")

    if label and not any(label in host.labels for host in bench.hosts.values()):
        raise InputError(
            f"no host has the label '{label}'", where="--group-by", hint="see `clusterctl nodes`"
        )
    groups = defaultdict(list)
    for host in bench.hosts.values():
        groups[kind(host)].append(host.name)
    if all(len(group) == 1 for group in groups.values()):
        raise InputError("no two hosts are alike in architecture, GPUs and label, so no pair can be compared")
    return list(groups.values())


def _run_round(bench: PairBench, number: int, pairs: Sequence[Pair], parallel: int | None) -> list[Sample]:
    # Planning takes this process's time, so it is over before anything is timed.
    cells = [bench.plan(pair) for pair in pairs]
    with ThreadPoolExecutor(parallel or len(pairs), "pair") as pool:
        samples = pool.map(lambda pair, cell: bench.run(pair, cell, f"round {number}"), pairs, cells)
        return [sample for sample in samples if sample]


def _summary(samples: Sequence[Sample]) -> str:
    figures = sorted(sample.curve[max(sample.curve)] for sample in samples if sample.failure is None)
    parts = [plural(len(samples), "pair")]
    if figures:
        parts.append(
            " to ".join(dict.fromkeys(f"{each:.3g}" for each in (figures[0], figures[-1]))) + " GB/s"
        )
    if len(figures) < len(samples):
        parts.append(f"{len(samples) - len(figures)} failed")
    return ", ".join(parts)
