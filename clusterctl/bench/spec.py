"""The keys of `bench`."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from clusterctl.bench.expect import Bound, Metric, Share
from clusterctl.bench.formulas import Collective, canonical
from clusterctl.bench.tools import TOOLS
from clusterctl.model.errors import suggest
from clusterctl.model.units import format_size, parse_bandwidth, parse_duration
from clusterctl.playbook.fields import Size, Spec, Text, Whole, Words, parsed

MAX_SIZE_BYTES = 1 << 40
_SHARE = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)\s*%\s+of\s+(?:the\s+)?(baseline|ceiling|median host)")
_DTYPE_SPELLINGS = {"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16"} | {
    f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)
}


def _or_share(parse: Callable[[str], float], references: tuple[str, ...]) -> BeforeValidator:
    def read(text: str) -> float | Share:
        if "%" not in text:
            return parse(text)
        share = _SHARE.fullmatch(text.strip())
        if not share or share[2] not in references:
            forms = " or ".join(f"'95% of the {each}'" for each in references)
            raise ValueError(f"'{text}' is not a percentage of anything known; write {forms}")
        return Share(float(share[1]), cast(Any, share[2]))

    return parsed(read)


def _microseconds(text: str) -> float:
    seconds = parse_duration(text)
    if not text.strip()[-1].isalpha():
        raise ValueError(f"'{text}' has no unit; write it like 30us or 5ms")
    return seconds * 1e6


def _one_or_more(value: Any) -> Any:
    if not isinstance(value, dict | list) or not value:
        raise ValueError("expected a bound; write it like {at: 1G, min: 200GB/s} or {max: 0}")
    return value


def _one_size(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("expected a range, not a list; write {from: 8, to: 1G}, or use a matrix")
    return {"from": value, "to": value} if isinstance(value, str | int) else value


def _tool(name: str) -> str:
    if name != "auto" and name not in TOOLS:
        raise ValueError(f"'{name}' is not one of the tools; {suggest(name, ['auto', *TOOLS])}")
    return name


def _or(other: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
    """Widen a field's schema by the short form that its validator takes."""
    return lambda schema: schema["anyOf"].append(other)


_TEXT = WithJsonSchema({"type": "string", "title": "figure or percentage"})
Speed = Annotated[float | Share, _or_share(parse_bandwidth, ("baseline", "ceiling", "median host")), _TEXT]
Latency = Annotated[float | Share, _or_share(_microseconds, ("baseline", "median host")), _TEXT]
Bytes = Annotated[Size, Field(ge=1, le=MAX_SIZE_BYTES)]


class _Limits(Spec):
    at: Bytes | None = Field(None, description="The message size. Default: the largest; for `wrong`, all.")
    min: Any = None
    max: Any = None

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("this bounds nothing; give it `min` or `max`")
        if isinstance(self.min, int | float) and isinstance(self.max, int | float) and self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class BandwidthBound(_Limits):
    """A bound on a bandwidth: 200GB/s, 400Gb/s, or 95% of the `baseline`, `ceiling` or `median host`."""

    min: Speed | None = Field(None, description="The least that passes.")
    max: Speed | None = Field(None, description="The most that passes.")


class TimeBound(_Limits):
    """A bound on the time of one call: 30us, 5ms or `110% of the baseline`."""

    min: Latency | None = Field(None, description="The least that passes.")
    max: Latency | None = Field(None, description="The most that passes.")


class WrongBound(_Limits):
    """A bound on the number of wrong elements. It fails when the data was not checked."""

    min: Annotated[Whole, Field(ge=0)] | None = Field(None, description="The least that passes.")
    max: Annotated[Whole, Field(ge=0)] | None = Field(None, description="The most that passes.")


_BOUNDS = BeforeValidator(_one_or_more)


class Expect(Spec):
    """What the result must show. Each key takes one bound or a list. A missing value fails."""

    busbw: Annotated[BandwidthBound | list[BandwidthBound], _BOUNDS] | None = Field(
        None, description="Bus bandwidth."
    )
    algbw: Annotated[BandwidthBound | list[BandwidthBound], _BOUNDS] | None = Field(
        None, description="Size over time."
    )
    time: Annotated[TimeBound | list[TimeBound], _BOUNDS] | None = Field(
        None, description="The time of one call."
    )
    wrong: Annotated[WrongBound | list[WrongBound], _BOUNDS] | None = Field(
        None, description="Wrong elements."
    )
    baseline: Text = Field("default", description="The name under which `runs baseline` saved the baseline.")

    def bounds(self) -> tuple[Bound, ...]:
        metrics: tuple[Metric, ...] = ("wrong", "busbw", "algbw", "time")
        sides: tuple[Literal["min", "max"], ...] = ("min", "max")
        return tuple(
            Bound(metric, side, getattr(limits, side), limits.at)
            for metric in metrics
            if (given := getattr(self, metric))
            for limits in (given if isinstance(given, list) else [given])
            for side in sides
            if getattr(limits, side) is not None
        )


class Sizes(Spec):
    """A sweep of message sizes, as nccl-tests counts them. K, M and G are powers of 1024."""

    first: Bytes | None = Field(
        None, alias="from", description="Default: 8, or the least that gives every rank a share."
    )
    to: Bytes | None = Field(None, description="Default: 1G on accelerators, 16M in host memory.")
    factor: Annotated[Whole, Field(ge=2, le=1 << 30)] | None = Field(
        None, description="Multiply the size by this. Default: 2."
    )
    step: Bytes | None = Field(None, description="Or add this to the size.")

    @model_validator(mode="after")
    def _grows(self) -> Self:
        if self.factor and self.step:
            raise ValueError("sizes grow by a `factor` or by a `step`, not both")
        if self.first and self.to and self.first > self.to:
            raise ValueError(f"`from` ({format_size(self.first)}) is above `to` ({format_size(self.to)})")
        return self


class Program(Spec):
    """The keys that may differ between hosts and ranks."""

    path: Text | None = Field(
        None,
        description="The tool's folder on each host, or the program itself. Default: PATH, then the usual "
        "install folders.",
    )
    python: Text | None = Field(
        None,
        description="The interpreter of a built-in tool. Default: python3 for torch, else clusterctl's.",
    )
    library: Text | None = Field(
        None,
        description="For the nccl and hccl tools: the library's file or folder on each host. Default: the "
        "loader's, then the usual install folders, then the vendors' wheels.",
    )
    args: Words = Field((), description="More flags for the tool, after those that the other keys give.")


class BenchSpec(Program):
    """Measure a collective over a sweep of sizes, and judge the result before trusting it."""

    collective: Annotated[
        Collective,
        parsed(lambda text: canonical(text) or text),
    ] = Field("all_reduce", description="What to measure.")
    tool: Annotated[str, parsed(_tool)] = Field(
        "auto",
        description="`auto` goes by the hosts' accelerator and what is installed, and says why.",
        json_schema_extra=lambda schema: schema.update(enum=["auto", *TOOLS]),
    )
    sizes: Annotated[Sizes, BeforeValidator(_one_size)] | None = Field(
        None, description="A sweep, or one size.", json_schema_extra=_or({"type": ["string", "integer"]})
    )
    dtype: (
        Annotated[
            Literal["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"],
            parsed(lambda text: _DTYPE_SPELLINGS.get(text, text)),
        ]
        | None
    ) = Field(
        None,
        description="The elements' type. Default: the tool's own.",
        json_schema_extra=_or({"enum": list(_DTYPE_SPELLINGS)}),
    )
    iters: Annotated[Whole, Field(ge=1, le=10**9)] | None = Field(
        None, description="Timed calls at each size. Default: the tool's own, 20 for most."
    )
    warmup: Annotated[Whole, Field(ge=0, le=10**9)] | None = Field(
        None, description="Untimed calls before them. Default: the tool's own."
    )
    check: bool = Field(
        True, description="Have the tool check the data. Without it the verdict is at best `unchecked`."
    )
    repeat: Annotated[Whole, Field(ge=1, le=1000)] = Field(
        1, description="Launch it this many times, and report medians and their spread."
    )
    expect: Expect | None = Field(None, description="Bounds that the result must meet for the step to pass.")

    @property
    def baseline(self) -> str:
        return self.expect.baseline if self.expect else "default"
