"""Run a bench step over pairs of hosts until the slow parts are named."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from clusterctl.bench.trials import Once, choose_step, holding, with_deadline
from clusterctl.diagnose.lanes import Narrowing
from clusterctl.diagnose.levels import THRESHOLD, Pair, Sample
from clusterctl.diagnose.pairs import PairBench
from clusterctl.diagnose.rounds import investigate
from clusterctl.diagnose.switches import groups_in, with_fabric
from clusterctl.fabric.model import Fabric
from clusterctl.fleet.cluster.members import drain_automatically
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import Host, fold
from clusterctl.model.records import Diagnosis, RunRecord
from clusterctl.model.units import plural
from clusterctl.plan.planner import Placed
from clusterctl.plan.verb import Cell
from clusterctl.playbook.loading import Playbook
from clusterctl.playbook.templates import as_text
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, Run, open_run


@dataclass(frozen=True, slots=True)
class DiagnoseOptions:
    step: str | None = None
    all_pairs: bool = False
    threshold: float = THRESHOLD
    max_rounds: int | None = None
    parallel: int | None = None  # pairs at once; None: all of a round's
    timeout_s: float | None = None
    group_by: str | None = None  # a label
    narrow: bool = True
    drain: bool = False


def diagnose(playbook: Playbook, options: Options, method: DiagnoseOptions, listener: Listener) -> RunRecord:
    with open_run(playbook, options, Once(listener), kind="diagnose") as run:
        placed = choose_step(run, method.step, lambda each: not each.step.get("each_host"))
        bench = _pair_bench(run, with_deadline(placed, method.timeout_s), listener)
        groups = like_hosts(bench, method.group_by)
        if all(len(group) == 1 for group in groups):
            raise InputError(
                "no two hosts are alike in architecture, GPUs and label, so no pair can be compared"
            )
        fabric = run.planner.fabric(list(bench.hosts.values()))
        with holding(run, list(bench.hosts), options, listener):
            found = examine(bench, groups, fabric, method)
        if method.drain and not run.cancel.is_set():
            found = replace(found, notes=(*found.notes, *_drain(run, found)))
        return run.finish("failed" if found.faulty else "ok", diagnosis=found)


def _pair_bench(run: Run, placed: Placed, listener: Listener) -> PairBench:
    """A step with a matrix runs its first cell: hosts are compared, not settings."""
    planner = run.planner
    matrix = planner.matrix(placed)[0]
    hosts = planner.hosts(placed, matrix)
    if len(hosts) < 2:
        raise InputError(
            f"diagnose compares pairs of hosts, and this step has {plural(len(hosts), 'host')}",
            where=placed.step.where,
            hint="start a cluster with `up` and `join`, or read existing logs with --logs",
        )
    frame = placed.frame.entering(placed.step)
    frame = frame.seeing(matrix={**frame.matrix, **matrix})
    reader = planner.reader(frame, hosts)
    values = ", ".join(f"{key}={as_text(value)}" for key, value in frame.matrix.items())
    listener.say(f"step '{placed.name}'" + f" ({values})" * bool(values))

    def make_cell(pair: Sequence[Host], changes: Mapping[str, Any]) -> Cell:
        return planner.cell(replace(placed, step=placed.step.having(**changes)), matrix, pair)

    by_name, machines = (
        {host.name: host for host in hosts},
        {host.name: reader.machine(host) for host in hosts},
    )
    return PairBench(by_name, machines, make_cell, run.execute, run.cancel, listener.say, listener.progress)


def examine(
    bench: PairBench, groups: Sequence[Sequence[str]], fabric: Fabric | None, method: DiagnoseOptions
) -> Diagnosis:
    above = groups_in(fabric, bench.hosts)
    bench.say("pairs of " + " and of ".join(map(fold, groups)))
    if fabric and above:
        bench.say(f"switches from {fabric.source}: pairs inside each leaf first, then across")

    def measure(name: str, pairs: Sequence[Pair]) -> list[Sample]:
        bench.progress(name)
        cells = [bench.plan(pair) for pair in pairs]  # planning must be over before anything is timed
        with ThreadPoolExecutor(method.parallel or len(pairs), "pair") as pool:
            ran = pool.map(lambda pair, cell: bench.run(pair, cell, name), pairs, cells)
            samples = [sample for sample in ran if sample]
        bench.say(f"{name}: {_summary(samples)}")
        return samples

    found = investigate(
        groups,
        measure,
        above=above,
        all_pairs=method.all_pairs,
        threshold=method.threshold,
        max_rounds=method.max_rounds,
    )
    if bench.missed:
        missed = f"{plural(len(bench.missed), 'run')} missed the step's expectations: {bench.missed[0]}"
        found = replace(found, notes=(*found.notes, missed))
    if method.narrow and bench.on_accelerators and not bench.cancel.is_set():
        found = Narrowing(bench, fabric, method.threshold).of(found, groups, above, method.parallel)
    return with_fabric(found, fabric, bench.hosts)


def like_hosts(bench: PairBench, label: str | None) -> list[list[str]]:
    """Coarser than a topology's fingerprint: a degraded link must not put its host in a class apart."""

    def kind(host: Host) -> Hashable:
        machine = bench.machines[host.name]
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
    return list(groups.values())


def bad_hosts(found: Diagnosis) -> dict[str, str]:
    """Hosts with a confirmed fault of their own, worst first. A switch or a link is no reason to drop one."""
    own = [each for each in found.suspects if each.confirmed and each.kind in ("host", "gpu", "nic")]
    reasons: dict[str, str] = {}
    for each in sorted(own, key=lambda each: -each.slowdown):
        reasons.setdefault(each.hosts[0], each.headline)
    return reasons


def _drain(run: Run, found: Diagnosis) -> Sequence[str]:
    reasons = {host: f"{why} (run {run.id})" for host, why in bad_hosts(found).items()}
    if not reasons or run.fleet.shared is None:
        return ["no host was drained: none has a confirmed fault of its own"]
    return list(drain_automatically(run.fleet.shared, reasons, "diagnose").lines)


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
