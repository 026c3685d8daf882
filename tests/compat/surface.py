"""What programs can rely on, read from outside: flags, keys, exit statuses, metrics and imports.

At each release, save it beside this file and never edit it:

    python -m tests.compat.surface tests/compat/surface-COMMIT.json
"""

import dataclasses
import importlib
import inspect
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import click

from clusterctl.cli.main import cli
from tests.diagnose.sweeps import SLOTS, log, sweep
from tests.support import CLUSTERCTL, ROOT

HERE = Path(__file__).parent
IMPORTS = {
    "clusterctl.topology": "bind discover draw Ceiling ceiling Finding lint_machine Gpu Machine Nic combine"
    " graph Paths from_xml load to_xml",
    "clusterctl.model.errors": "ClusterctlError InputError UnreachableError WorkError",
    "clusterctl.cli.main": "main",
}
# What these hold differs from one machine, or one measurement, to the next.
DATA = {"env", "versions", "site_env", "labels", "limits", "vars", "matrix", "platform", "unconfirmed[]"}

OFFLINE = """\
validate {root}/playbooks/allreduce.yaml
validate bad.yaml
init examples
plan {here}/playbooks-1/benchmarks.yaml --offline
plan {here}/playbooks-1/launching.yaml --offline
plan {here}/playbooks-1/operators.yaml --offline
plan bad.yaml --offline
topo show {root}/topology/nvlink-8gpu.xml
topo bind {root}/topology/nvlink-8gpu.xml
topo lint {root}/topology/nvlink-8gpu.xml broken.xml
topo diff {root}/topology/nvlink-8gpu.xml {root}/topology/pcie-8gpu.xml
topo show absent.xml
parse good.log
parse good.log wrong.log
runs list
runs show last~2
runs show last
runs show absent
runs logs last~2
runs report last~2 -o report.html
runs import good.log
runs import good.log
runs baseline last
runs baseline
runs compare last~1 last
diagnose --logs sweep
diagnose --logs healthy
metrics
runs prune last
runs repair
nodes
"""
LIVE = """\
apply work.yaml
apply work.yaml --set fail=true
plan work.yaml
runs show last~1
apply work.yaml --set file=b
rollout status {folder}/live
rollout undo {folder}/live
tune tune.yaml
"""
WORK = """\
vars: {fail: false, file: a}
steps:
  - {name: echo, run: [echo, hello]}
  - {name: fail, when: "{{ vars.fail }}", shell: exit 4}
  - name: measure
    ranks: {per_host: 2}
    bench: {tool: mpi, sizes: {from: 1K, to: 2K}, expect: {wrong: {max: 0}}}
  - name: build
    build:
      name: op
      source: source
      steps: [{name: copy, run: [cp, "{{ vars.file }}", "{{ build.out }}"]}]
  - {name: ship, rollout: {artifact: op, into: FOLDER/live, gate: [{name: gate, run: ["true"]}]}}
"""
TUNE = """\
steps:
  - name: measure
    ranks: {per_host: 2}
    matrix: {unused: [a, b]}
    env: {UNUSED: "{{ matrix.unused }}"}
    bench: {tool: mpi, sizes: {from: 1K, to: 2K}}
"""


def flags(context=None):
    context = context or click.Context(cli, info_name="clusterctl")
    command, path = context.command, context.command_path
    yield path
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"{path}: argument {position}" + " ..." * (argument.nargs < 0)
    for option in (each for each in command.params if each not in arguments):
        for name in (*option.opts, *option.secondary_opts):
            yield f"{path} {name}" + " VALUE" * (not option.is_flag and not option.count)
            yield from (f"{path} {name} {choice}" for choice in getattr(option.type, "choices", ()))
            yield from [f"{path} {name} ..."] * option.multiple
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from flags(click.Context(command.get_command(context, name), parent=context, info_name=name))


def playbook_keys():
    schema = json.loads(subprocess.run([*CLUSTERCTL, "schema"], capture_output=True, check=True).stdout)

    def walk(node, path):
        name = node.get("$ref", "").rpartition("/")[2]
        if name and (name != "Step" or path == ".steps[]"):
            yield from walk(schema["$defs"][name], path)
        for choice in (*node.get("enum", ()), *([node["const"]] if "const" in node else ())):
            yield f"{path} = {choice}"
        for key, value in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from walk(value, f"{path}.{key}")
        for member in (*node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from walk(member, path)
        for key, mark in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(node.get(key), dict):
                yield from walk(node[key], path + mark)

    return walk(schema, "")


def imports():
    for module, documented in IMPORTS.items():
        for name in documented.split():
            thing, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            yield path
            if inspect.isfunction(thing):
                for position, each in enumerate(inspect.signature(thing).parameters.values()):
                    yield f"{path}({'' if each.kind == each.KEYWORD_ONLY else f'{position}: '}{each.name})"
            elif inspect.isclass(thing):
                fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
                names = {*vars(thing), *(each.name for each in fields)}
                yield from (f"{path}.{name}" for name in names if not name.startswith("_"))


def keys(value, path=""):
    if isinstance(value, dict) and path.rpartition(".")[2] not in DATA:
        for key, each in value.items():
            yield f"{path}.{key}"
            yield from keys(each, f"{path}.{key}")
    elif isinstance(value, list):
        for each in value:
            yield from keys(each, f"{path}[]")


def answers(commands, folder):
    """The exit status and JSON keys of each command, and the series that the store then exports."""
    _lay_out(folder)
    env = os.environ | {"CLUSTERCTL_HOME": str(folder / "home")}

    def run(*words):
        return subprocess.run([*CLUSTERCTL, *words], cwd=folder, env=env, capture_output=True, text=True)

    for line in commands.splitlines():
        done = run(*(word.format(root=ROOT, here=HERE, folder=folder) for word in line.split()), "--json")
        yield f"{line}: exit {done.returncode}"
        yield from (f"{line}: {key}" for key in keys(json.loads(done.stdout or "null")))
        if line.startswith(("metrics", "rollout undo")):
            for name, labels in re.findall(r"^(\w+)\{(.*)\} ", run("metrics").stdout, re.MULTILINE):
                yield from (f"{name}{{{label}}}" for label in re.findall(r'(?:^|",)(\w+)="', labels))


def _lay_out(folder):
    shutil.copytree(HERE / "store-1/runs", folder / "home/runs")
    with closing(sqlite3.connect(folder / "home/runs.db")) as db:
        db.executescript((HERE / "store-1/runs.sql").read_text())
    (folder / "source").mkdir()
    sides = {"a": SLOTS, "b": SLOTS}
    for name, text in {
        "bad.yaml": "steps: [{name: a, rnu: [x]}]",
        "broken.xml": '<system version="1"><cpu numaid="0"><pci busid="x"/></cpu></system>',
        "good.log": log(sides, 100.0),
        "wrong.log": log(sides, 100.0, end="wrong"),
        "source/a": "a",
        "source/b": "b",
        "work.yaml": WORK.replace("FOLDER", str(folder)),
        "tune.yaml": TUNE,
    }.items():
        (folder / name).write_text(text)
    sweep(folder / "sweep", {"g2": 0.5})
    sweep(folder / "healthy")


AREAS = {
    "flags": lambda folder: flags(),
    "playbook": lambda folder: playbook_keys(),
    "imports": lambda folder: imports(),
    "offline": lambda folder: answers(OFFLINE, folder),
    "live": lambda folder: answers(LIVE, folder),
}

if __name__ == "__main__":
    found = {}
    for area, read in AREAS.items():
        with tempfile.TemporaryDirectory() as scratch:
            found[area] = sorted(set(read(Path(scratch))))
    Path(sys.argv[1]).write_text(json.dumps(found, indent=0) + "\n")
