"""The keys of `build`, and its commands. `cmake` becomes ordinary steps, so both forms run alike.

Templates in a build see `build.name`, `build.source` (the copy of the source), `build.dir` (an empty
folder to build in), `build.out` (what lands there is the artifact), `build.jobs` (the builder's CPUs),
`build.python`, and `build.platform`: `arch`, `glibc`, `compiler`, `torch`, `torch_dir`, `cxx11_abi`
(1 or 0), `accelerator`, `toolkit` and `targets`. All are text, and a plan shows placeholders for those
that are learnt from the host when the step runs.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, model_validator

from clusterctl.deploy.hostwork import own_keys
from clusterctl.deploy.platform import Platform
from clusterctl.model.hosts import Host
from clusterctl.plan.files import CopyAction
from clusterctl.plan.run import RunAction
from clusterctl.plan.verb import Cell, Scope
from clusterctl.playbook.fields import Spec, Steps, Text, Texts, Whole, Words
from clusterctl.playbook.nodes import Node

SOMEWHERE = "<build>"


class CMakeSpec(Spec):
    """Configure, build and install once for each stage, in one build folder."""

    stages: Texts = Field(
        (), description="Values of the stage variable, in order. Default: one pass without it."
    )
    stage_variable: Text = Field("BUILD_STAGE", description="The CMake variable that names the stage.")
    defines: dict[str, Texts] = Field(
        default_factory=dict, description="-D settings. A list is joined with semicolons."
    )
    build_type: Text = Field("Release", description="CMAKE_BUILD_TYPE.")
    generator: Text | None = Field(None, description="A CMake generator, such as Ninja.")
    args: Words = Field((), description="More arguments for each configure.")
    targets: Texts = Field((), description="Targets to build in each stage. Default: all.")
    jobs: Whole | None = Field(None, ge=1, description="Parallel jobs. Default: the builder's CPUs.")


class BuildSpec(Spec):
    """Build an artifact once for each platform among the hosts."""

    name: Text = Field(min_length=1, description="The artifact's name, by which a rollout asks for it.")
    source: Text = Field(min_length=1, description="The source folder, relative to the playbook.")
    exclude: Texts = Field(
        (), description="Names or globs in the source to leave out, besides .git and __pycache__."
    )
    cmake: CMakeSpec | None = Field(None, description="Build with CMake, and install into build.out.")
    steps: Steps | None = Field(
        None, description="Or ordinary steps, run in a copy of the source, that fill build.out."
    )
    builder: Texts | None = Field(
        None, description="The host to build on, or several to choose from. Default: one of each platform."
    )
    python: Text | None = Field(
        None,
        description="The interpreter whose torch the artifact is for. CMake is told where that torch is. "
        "Default: python3, which need not have torch.",
    )
    outputs: Texts = Field(
        (), description="Paths or globs that must each match a file, or a folder with files, in the artifact."
    )

    @model_validator(mode="after")
    def _one_recipe(self) -> Self:
        if (self.cmake is None) == (self.steps is None):
            raise ValueError("a build takes either `cmake` or `steps`; `cmake: {}` is a plain CMake build")
        return self


def namespace(
    name: str,
    python: str | None,
    folder: str = SOMEWHERE,
    platform: Platform | None = None,
    builder: Platform | None = None,
) -> dict[str, Any]:
    """What templates see as `build`. Whatever is not given is a placeholder."""
    facts = platform.identity if platform else {key: f"<{key}>" for key in Platform().identity}
    return {
        "name": name,
        "python": python or "python3",
        "source": f"{folder}/source",
        "dir": f"{folder}/build",
        "out": f"{folder}/out",
        "jobs": builder.jobs if builder else "<jobs>",
        "platform": {**facts, "torch_dir": builder.torch_dir if builder else "<torch_dir>"},
    }


def plan(node: Node, scope: Scope, host: Host, build: dict[str, Any]) -> tuple[Cell, ...]:
    inner = scope.narrow([host], build=build)
    spec = inner.read(own_keys(node, "steps"), BuildSpec, host)
    steps = node.having(steps=_cmake_steps(spec, spec.cmake, build))["steps"] if spec.cmake else node["steps"]
    # A playbook's `ranks` is for its jobs: four compilers must not write one file.
    once = [
        step if step.get("ranks") else step.having(ranks=None, bind=step.get("bind") or "none")
        for step in steps.items
    ]
    cells = inner.nested(replace(steps, value=once), cwd=build["source"])
    return tuple(_under(build["source"], cell) for cell in cells)


def _under(source: str, cell: Cell) -> Cell:
    """In a build, a relative `cwd` is a folder of the source. A plan's placeholders start with <."""
    if not isinstance(cell.action, RunAction):
        return cell
    ranks = tuple(
        rank if rank.cwd.startswith(("/", "~", "<")) else replace(rank, cwd=f"{source}/{rank.cwd}")
        for rank in cell.action.ranks
    )
    return replace(cell, action=replace(cell.action, launch=replace(cell.action.launch, ranks=ranks)))


def _cmake_steps(spec: BuildSpec, cmake: CMakeSpec, build: dict[str, Any]) -> list[dict[str, Any]]:
    torch_dir = build["platform"]["torch_dir"]
    env = {"CMAKE_PREFIX_PATH": {"append": f"{torch_dir}/share/cmake"}} if spec.python and torch_dir else {}
    defines = {"CMAKE_BUILD_TYPE": cmake.build_type, "CMAKE_INSTALL_PREFIX": build["out"]}
    defines |= {name: ";".join(values) for name, values in cmake.defines.items()}
    configure = ["cmake", "-S", build["source"], "-B", build["dir"]]
    configure += ["-G", cmake.generator] if cmake.generator else []
    configure += [*(f"-D{name}={value}" for name, value in defines.items()), *cmake.args]
    compile_ = ["cmake", "--build", build["dir"], "--parallel", str(cmake.jobs or build["jobs"])]
    compile_ += ["--target", *cmake.targets] if cmake.targets else []
    steps = []
    for stage in cmake.stages or [None]:
        suffix = "" if stage is None else f" stage {stage}"
        chosen = [] if stage is None else [f"-D{cmake.stage_variable}={stage}"]
        steps += [
            {"name": f"configure{suffix}", "env": env, "run": configure + chosen},
            {"name": f"build{suffix}", "env": env, "run": compile_},
            # An exported DESTDIR would put the files somewhere else.
            {
                "name": f"install{suffix}",
                "env": {"DESTDIR": None},
                "run": ["cmake", "--install", build["dir"]],
            },
        ]
    return steps


def fingerprint(cells: Sequence[Cell], host: Host, run_id: str) -> str:
    """All that the commands are, without what differs from run to run."""
    commands: list[Any] = [
        [rank.argv, {name: repr(value) for name, value in rank.env.items()}, rank.cwd, rank.source, rank.wrap]
        for cell in cells
        if cell.action
        for rank in cell.action.ranks
    ]
    copies = (cell.action for cell in cells if isinstance(cell.action, CopyAction))
    commands += [[each.describe(), each.digests()] for each in copies]
    text = json.dumps(commands, sort_keys=True, ensure_ascii=False)
    return text.replace(host.run_dir(run_id), "<run>").replace(run_id, "<run id>")
