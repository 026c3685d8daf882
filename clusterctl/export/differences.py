"""What else differed between two runs, or two steps: settings, bindings, versions and topology."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from shlex import join

from clusterctl.export.names import value_text
from clusterctl.model.hosts import fold
from clusterctl.model.records import RankRecord, RunRecord, StepRecord
from clusterctl.model.units import format_cpulist

_Fact = tuple[str, str]  # area and name
_Facts = dict[_Fact, str]

_NEW_EACH_TIME = frozenset({"MASTER_PORT"})


@dataclass(frozen=True, slots=True)
class RunDifference:
    area: str  # run, vars, versions, topology, environment, benchmark, binding, limits, command or outputs
    name: str
    before: str | None  # None: not set
    after: str | None


def run_differences(before: RunRecord, after: RunRecord) -> list[RunDifference]:
    if "import" in (before.kind, after.kind):  # a log records none of this, which is not to say it differed
        return []
    found = _differ(_run_facts(before), _run_facts(after))
    found += _rewired(before, after)
    if before.playbook_text and after.playbook_text and before.playbook_text != after.playbook_text:
        found += _edits(before.playbook_text, after.playbook_text)
    return found


def step_differences(before: tuple[str, StepRecord], after: tuple[str, StepRecord]) -> list[RunDifference]:
    """Each step comes with its run's id, which its paths may hold."""
    if not (before[1].ranks and after[1].ranks):  # imported or cut short: its settings are not known
        before, after = ((run_id, replace(step, ranks=())) for run_id, step in (before, after))
    if not (before[1].result and after[1].result):
        before, after = ((run_id, replace(step, result=None)) for run_id, step in (before, after))
    return _differ(_step_facts(*before), _step_facts(*after))


def host_facts(run: RunRecord) -> _Facts:
    by_host = {
        host.name: {
            **({("versions", "accelerator"): host.accelerator} if host.accelerator else {}),
            **{("versions", name): value for name, value in host.versions.items()},
            **({("topology", "fingerprint"): host.topology} if host.topology else {}),
            **{("environment", name): value for name, value in host.site_env.items()},
        }
        for host in sorted(run.hosts, key=lambda host: host.name)
    }
    return dict(_group(by_host, fold))


def _differ(before: _Facts, after: _Facts) -> list[RunDifference]:
    return [
        RunDifference(*fact, before.get(fact), after.get(fact))
        for fact in sorted(before.keys() | after.keys())
        if before.get(fact) != after.get(fact)
    ]


def _rewired(before: RunRecord, after: RunRecord) -> Iterator[RunDifference]:
    """The parts behind a changed fingerprint. Runs on other hosts are compared by their first hosts."""
    old = {host.name: host.topology for host in before.hosts}
    pairs = [(host, old[host.name]) for host in after.hosts if host.name in old]
    if not pairs and before.hosts and after.hosts:
        pairs = [(after.hosts[0], before.hosts[0].topology)]
    changed: dict[tuple[str, str], list[str]] = {}
    for host, was in pairs:
        first, second = before.topologies.get(was or ""), after.topologies.get(host.topology or "")
        if first and second and was != host.topology:
            changed.setdefault((first, second), []).append(host.name)
    for (first, second), hosts in changed.items():
        from clusterctl.topology import compare, from_xml

        for each in compare.group({"before": from_xml(first), "after": from_xml(second)})[-1].differences:
            name = " ".join(filter(None, (fold(hosts), each.subject, each.attribute)))
            yield RunDifference("topology", name, each.expected, each.found)


def _edits(before: str, after: str) -> Iterator[RunDifference]:
    from difflib import SequenceMatcher

    old, new = before.splitlines(), after.splitlines()
    for change, old_start, old_end, start, end in SequenceMatcher(None, old, new).get_opcodes():
        if change != "equal":
            texts = (
                "\n".join(map(str.strip, part)) or None for part in (old[old_start:old_end], new[start:end])
            )
            yield RunDifference("run", f"playbook line {start + 1}", *texts)


def _run_facts(run: RunRecord) -> _Facts:
    return {
        ("versions", "clusterctl"): run.version,
        **{("vars", name): value_text(value) for name, value in run.vars.items()},
        **host_facts(run),
    }


def _step_facts(run_id: str, step: StepRecord) -> _Facts:
    by_rank = {str(rank.rank): _rank_facts(rank) for rank in step.ranks}
    facts = {fact: value.replace(run_id, "<run>") for fact, value in _group(by_rank, _ranks)}
    facts |= {("run", f"matrix.{name}"): value_text(value) for name, value in step.matrix.items()}
    words = {
        each.host: {
            ("outputs", name): text for name, text in each.outputs.items() if name not in each.figures
        }
        for each in step.outcomes
    }
    facts |= dict(_group(words, fold))
    if step.hosts:
        facts["run", "hosts"] = fold(step.hosts)
    if result := step.result:
        for name in ("tool", "device", "collective", "ranks"):
            if (value := getattr(result, name)) is not None:
                facts["benchmark", name] = str(value)
        if models := sorted({device.model for device in result.devices if device.model}):
            facts["benchmark", "model"] = ", ".join(models)
        if result.notes:
            facts["benchmark", "notes"] = "; ".join(result.notes)
        facts |= {("versions", name): value for name, value in result.versions.items()}
    return facts


def _rank_facts(rank: RankRecord) -> _Facts:
    facts = {
        ("binding", "gpu"): rank.gpu or "",
        ("binding", "numa"): "" if rank.numa is None else str(rank.numa),
        ("binding", "cpus"): rank.cpus,
        ("binding", "memory"): rank.memory,
        ("binding", "nics"): ",".join(rank.nics),
        ("command", "argv"): join(rank.argv),
        ("command", "wrap"): join(rank.wrap),
        ("command", "source"): join(rank.source),
        ("command", "cwd"): rank.cwd,
    }
    return {
        **{fact: value for fact, value in facts.items() if value},
        **{("limits", name): str(value) for name, value in rank.limits.items()},
        **{("environment", name): value for name, value in rank.env.items() if name not in _NEW_EACH_TIME},
        **{("environment", name): "(removed)" for name in rank.unset},
    }


def _ranks(numbers: Iterable[str]) -> str:
    return f"rank {format_cpulist(map(int, numbers))}"


def _group(
    members: Mapping[str, _Facts], name: Callable[[Iterable[str]], str]
) -> Iterator[tuple[_Fact, str]]:
    """Each fact's value, followed by who has it when the members do not agree."""
    holders: dict[_Fact, dict[str, list[str]]] = {}
    for member, facts in members.items():
        for fact, value in facts.items():
            holders.setdefault(fact, {}).setdefault(value, []).append(member)
    for fact, groups in holders.items():
        if any(len(who) == len(members) for who in groups.values()):
            yield fact, next(iter(groups))
        else:
            yield fact, "; ".join(f"{value} ({name(who)})" for value, who in groups.items())
