"""A run as one HTML file: no script, no font and no picture that is not in it."""

from collections.abc import Sequence
from shlex import join

import jinja2
from markupsafe import Markup

from clusterctl.export import names
from clusterctl.export.comparison import host_facts, is_trusted, judgement, run_differences
from clusterctl.export.report import chart, heat
from clusterctl.export.report.benchmarks import benchmarks
from clusterctl.export.report.placements import placements, recipe
from clusterctl.model.hosts import fold
from clusterctl.model.records import RunRecord, StepRecord
from clusterctl.model.text import printable
from clusterctl.model.units import format_duration, plural
from clusterctl.store import Baseline


def to_html(run: RunRecord, baselines: Sequence[Baseline] = (), earlier: Sequence[RunRecord] = ()) -> str:
    """`baselines` are those of the run's playbook, all of one name, and `earlier` the runs that hold them."""
    measured = [step for step in run.steps if step.result is not None]
    page = _environment().get_template("page.html.j2")
    return page.render(
        run=run,
        peak=max(filter(_peak_busbw, measured), key=_peak_busbw, default=None),
        verdicts=[step.result.verdict for step in measured if step.result and step.status != "running"],
        checks=[check for step in run.steps for check in step.checks],
        # A diagnosis runs one benchmark on many pairs, which its heat map shows better than curves.
        benchmarks=[] if run.diagnosis else benchmarks(run, baselines),
        drift=[(before, run_differences(before, run)) for before in earlier],
        heat=run.diagnosis and heat.heat_map(run.diagnosis),
        placements=placements(run),
        facts=sorted({**_tool_versions(measured), **host_facts(run)}.items()),
    )


def _peak_busbw(step: StepRecord) -> float:
    row = step.result.peak if step.result and is_trusted(step) else None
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
    environment.tests["trusted"] = is_trusted
    environment.globals |= {"frame": chart, "bands": heat.BANDS}
    return environment


def _without_controls(value: object) -> object:
    if isinstance(value, Markup):
        return Markup(printable(value))
    return printable(value) if isinstance(value, str) else value
