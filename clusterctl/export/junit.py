"""A run as JUnit XML: a test case for each step, or for each of its hosts."""

import re
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from clusterctl.export.names import step_label, utc
from clusterctl.model.hosts import fold
from clusterctl.model.records import HostOutcome, RunRecord, StepRecord
from clusterctl.model.text import printable
from clusterctl.model.units import format_size


def to_junit(*runs: RunRecord) -> str:
    """A test suite for each run."""
    root = Element("testsuites", name="clusterctl")
    for run in runs:
        _add_suite(root, run)
    _count(root, sum(map(_duration_s, runs)))
    ElementTree.indent(root)
    # Character references keep the file right in whatever encoding it is later saved.
    body = ElementTree.tostring(root, encoding="us-ascii").decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _duration_s(run: RunRecord) -> float:
    return run.ended_at - run.started_at if run.ended_at else 0.0


def _count(element: Element, duration_s: float) -> None:
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in tags.items()}
    element.set("time", f"{duration_s:.3f}")


def _add_suite(root: Element, run: RunRecord) -> None:
    """A run that is not ok always holds a failure or an error, even when none of its steps failed."""
    suite = _add(root, "testsuite", name=run.name, timestamp=utc(run.started_at).removesuffix("Z"))
    properties = _add(suite, "properties")
    for name, value in (("run", run.id), ("status", run.status), ("clusterctl", run.version)):
        _add(properties, "property", name=name, value=value)
    final = {step_label(step): step for step in run.steps}  # not by host: a spare may have stood in
    for step in run.steps:
        if run.status == "ok" and step.status == "failed" and final[step_label(step)] is not step:
            step = replace(step, status="skipped", error=f"failed, and was tried again: {step.error}")
        by_host = step.result is None and len(step.outcomes) > 1 and step.status not in ("skipped", "running")
        for outcome in step.outcomes if by_host else ():
            _add_host_case(suite, run, step, outcome)
        if not by_host or (
            step.status == "failed" and all(each.status != "failed" for each in step.outcomes)
        ):
            _add_case(suite, run, step)
    if run.status != "ok" and (
        run.status != "failed" or not (suite.findall(".//failure") or suite.findall(".//error"))
    ):
        case = _add(suite, "testcase", classname=run.name, name="(the run)", time="0")
        _add(case, "error", run.error, type=run.status, message=_first_line(run.error or run.status))
    _count(suite, _duration_s(run))


def _add_case(suite: Element, run: RunRecord, step: StepRecord) -> None:
    case = _add(suite, "testcase", classname=run.name, name=step_label(step), time=f"{step.duration_s:.3f}")
    reasons = step.result.reasons if step.result and step.result.verdict == "invalid" else None
    missed = [check.message for check in step.checks if not check.passed]
    if step.status == "skipped":
        _add(case, "skipped", message=step.error or "skipped")
    elif step.status == "running":
        _add(case, "error", type="running", message="still running")
    elif step.error_kind == "busy":
        _add(case, "error", step.error, type="busy", message=_first_line(step.error or "the hosts are busy"))
    elif step.status == "failed" or reasons is not None or missed:
        error = step.error or ""
        text = "\n".join(line for line in (*(reasons or ()), *missed) if line not in error)
        text = f"{error}\n{text}".strip() or "failed"
        kind = "invalid" if reasons is not None else "expectation" if missed else "failed"
        _add(case, "failure", text, type=kind, message=_first_line(text))
    if summary := _summary(step):
        _add(case, "system-out", "\n".join(summary))


def _add_host_case(suite: Element, run: RunRecord, step: StepRecord, outcome: HostOutcome) -> None:
    name = f"{step_label(step)} on {outcome.host}"
    case = _add(suite, "testcase", classname=run.name, name=name, time=f"{step.duration_s:.3f}")
    if outcome.status == "failed":
        error = outcome.error or "failed"
        _add(case, "failure", error, type=step.error_kind or "failed", message=error)
    elif outcome.status == "stopped":
        _add(case, "skipped", message=outcome.error or "stopped when the job ended")
    if outcome.outputs:
        _add(case, "system-out", "\n".join(f"{key}={value}" for key, value in outcome.outputs.items()))


def _summary(step: StepRecord) -> list[str]:
    lines = [f"hosts: {fold(step.hosts)}"] if step.hosts else []
    if result := step.result:
        lines.append(f"{result.collective} by {result.tool} on {result.device}: {result.verdict}")
        if result.withheld:
            lines.append(f"no figure: {result.withheld}")
        elif peak := result.peak:
            lines.append(f"peak bus bandwidth: {peak.busbw:g} GB/s at {format_size(peak.size_bytes)}")
        lines += [*result.reasons, *result.notes]
    lines += [f"{'PASS' if check.passed else 'FAIL'} {check.message}" for check in step.checks]
    return lines + [f"warning: {warning}" for warning in step.warnings]


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: str) -> Element:
    element = ElementTree.SubElement(parent, tag, {name: _legal(value) for name, value in attributes.items()})
    element.text = text and _legal(text)
    return element


def _legal(text: str) -> str:
    """XML 1.0 cannot hold control codes, lone surrogates, U+FFFE or U+FFFF, even as references."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
