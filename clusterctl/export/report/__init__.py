"""A run as one HTML file: no script, no font and no picture that is not in it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from shlex import join, quote

import jinja2
from markupsafe import Markup

from clusterctl import topology
from clusterctl.export import names
from clusterctl.export.comparison import judgement
from clusterctl.export.differences import host_facts, run_differences
from clusterctl.export.names import step_path
from clusterctl.export.report import chart
from clusterctl.export.report.benchmarks import benchmarks
from clusterctl.model.binding import Binding
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.hosts import fold
from clusterctl.model.launch import UNLIMITED
from clusterctl.model.records import RankRecord, RunRecord, StepRecord
from clusterctl.model.text import printable
from clusterctl.model.units import format_duration, parse_cpulist, plural
from clusterctl.store import Baseline


def to_html(run: RunRecord, baselines: Sequence[Baseline] = (), earlier: Sequence[RunRecord] = ()) -> str:
    """`baselines` are those of the run's playbook, all of one name, and `earlier` the runs that hold them."""
    measured = [step for step in run.steps if step.result is not None]
    diagnoses = [run.diagnosis, *(step.diagnosis for step in run.steps)]
    page = _environment().get_template("page.html.j2")
    return page.render(
        run=run,
        peak=max(filter(_peak_busbw, measured), key=_peak_busbw, default=None),
        verdicts=[step.result.verdict for step in measured if step.result and step.status != "running"],
        checks=[check for step in run.steps for check in step.checks],
        # A diagnosis runs one benchmark on many pairs, which its heat map shows better than curves.
        benchmarks=[] if run.diagnosis else benchmarks(run, baselines),
        drift=[(before, run_differences(before, run)) for before in earlier],
        diagnoses=[(each, chart.heat_map(each)) for each in diagnoses if each],
        outputs=[
            (step, outcome, name, value)
            for step in run.steps
            for outcome in step.outcomes
            if step.result is None or outcome.runs
            for name, value in {**outcome.outputs, **outcome.figures}.items()
        ],
        placements=placements(run),
        facts=sorted({**_tool_versions(measured), **host_facts(run)}.items()),
    )


def _peak_busbw(step: StepRecord) -> float:
    row = step.result.peak if step.result else None
    return (row.busbw if row else None) or 0.0


def _tool_versions(steps: Sequence[StepRecord]) -> dict[tuple[str, str], str]:
    seen: dict[str, set[str]] = {}
    for step in steps:
        for name, version in step.result.versions.items() if step.result else ():
            seen.setdefault(name, set()).add(version)
    return {("benchmark", name): "; ".join(sorted(versions)) for name, versions in seen.items()}


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_controls,
    )
    environment.filters |= {
        "device": lambda name: {"cpu": "host memory", "unknown": "an unknown device"}.get(name, name),
        "duration": format_duration,
        "figure": names.figure,
        "fold": fold,
        "judgement": judgement,
        "label": names.step_label,
        "part": names.suspect_text,
        "place": lambda deployment: (deployment.into, deployment.release),
        "plural": plural,
        "recipe": recipe,
        "shell": join,
        "size": names.size_text,
        "utc": lambda moment: names.utc(moment).replace("T", " ").replace("Z", " UTC"),
        "value": names.value_text,
    }
    environment.globals |= {"frame": chart, "bands": chart.BANDS}
    return environment


def _without_controls(value: object) -> object:
    if isinstance(value, Markup):
        return Markup(printable(value))
    return printable(value) if isinstance(value, str) else value


MAX_DRAWINGS = 12


@dataclass(slots=True)
class BoundAlike:
    """Hosts with one topology, whose ranks were bound alike."""

    fingerprint: str | None
    ranks: list[RankRecord]  # of one such host
    hosts: dict[str, None] = field(default_factory=dict)
    steps: dict[str, None] = field(default_factory=dict)
    picture: str | None = None  # a data: address; as an image, a drawing shares no style or id with the page
    problem: str | None = None


def placements(run: RunRecord) -> list[BoundAlike]:
    fingerprints = {host.name: host.topology for host in run.hosts}
    found: dict[object, BoundAlike] = {}
    for step in run.steps:
        by_host: dict[str, list[RankRecord]] = {}
        for rank in step.ranks:
            by_host.setdefault(rank.host, []).append(rank)
        for host, ranks in by_host.items():
            if any(rank.gpu or rank.numa is not None for rank in ranks):
                layout = tuple((rank.gpu, rank.numa, rank.cpus, rank.memory, rank.nics) for rank in ranks)
                fingerprint = fingerprints.get(host)
                placement = found.setdefault((fingerprint, layout), BoundAlike(fingerprint, ranks))
                placement.hosts[host] = placement.steps[step_path(step)] = None
    for number, placement in enumerate(found.values()):
        xml = run.topologies.get(placement.fingerprint or "")
        if xml is None:
            placement.problem = "no topology was recorded"
        elif number >= MAX_DRAWINGS:
            placement.problem = f"a report holds at most {MAX_DRAWINGS} drawings"
        else:
            _draw(placement, xml)
    return list(found.values())


def _draw(placement: BoundAlike, xml: str) -> None:
    bindings = [
        Binding(each.gpu, each.numa, parse_cpulist(each.cpus), nics=each.nics) for each in placement.ranks
    ]
    try:
        svg = topology.draw(topology.from_xml(xml, f"Topology {placement.fingerprint}"), bindings)
    except ClusterctlError as error:
        placement.problem = f"the recorded topology cannot be read: {error.message}"
    else:
        placement.picture = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def recipe(step: StepRecord) -> str:
    """How the step's first rank was started, in the manner of a shell script."""
    rank = step.ranks[0]
    limits = (f"{name} {'unlimited' if value == UNLIMITED else value}" for name, value in rank.limits.items())
    return "\n".join(
        (
            f"# rank {rank.rank} of {len(step.ranks)}, on {rank.host}",
            *(f"# limit: {limit}" for limit in limits),
            *([f"cd {quote(rank.cwd)}"] if rank.cwd != "." else []),
            *(f"source {quote(script)}" for script in rank.source),
            *(f"unset {quote(name)}" for name in rank.unset),
            *(f"export {name}={_value(name, value)}" for name, value in sorted(rank.env.items())),
            join((*rank.wrap, *rank.argv)),
        )
    )


def _value(name: str, value: str) -> str:
    """A `prepend` or `append` is recorded around $NAME, which must stay open to the shell."""
    parts = value.split(":")
    if f"${name}" not in parts:
        return quote(value)
    return ":".join(f'"{part}"' if part == f"${name}" else quote(part) for part in parts)
