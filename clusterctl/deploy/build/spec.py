"""The keys of `build`.

Templates in a build see `build.name`, `build.source` (the copy of the source), `build.dir` (an empty
folder to build in), `build.out` (what lands there is the artifact), `build.jobs` (the builder's CPUs),
`build.python`, and `build.platform`: `arch`, `glibc`, `compiler`, `torch`, `torch_dir`, `cxx11_abi`
(1 or 0), `accelerator`, `toolkit` and `targets`. All are text, and a plan shows placeholders for those
that are learnt from the host when the step runs.
"""

from typing import Self

from pydantic import Field, model_validator

from clusterctl.playbook.fields import Spec, Steps, Text, Texts, Whole, Words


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
