"""The keys of `rollout`. A host ends with INTO/releases/<hash>, INTO/current and INTO/current/env.sh."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from clusterctl.playbook.fields import Duration, Size, Spec, Steps, Text, Texts, Whole, listed, parsed


@dataclass(frozen=True, slots=True)
class WaveSize:
    """How many hosts have been switched at the end of a wave."""

    amount: Fraction
    percent: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,9})|([0-9]{1,3}(?:\.[0-9]{1,6})?) ?%", text)
        if not match or Fraction(match[2] or 0) > 100:
            raise ValueError(f"'{text}' is not a wave; write a number of hosts, or a percentage up to 100%")
        return cls(Fraction(match[1] or match[2]), match[2] is not None)


def split(hosts: Sequence[str], sizes: Sequence[WaveSize]) -> list[tuple[str, ...]]:
    """Percentages round up, a wave that adds no host is dropped, and the hosts left over go last."""
    ends = [math.ceil(each.amount * len(hosts) / 100 if each.percent else each.amount) for each in sizes]
    waves, done = [], 0
    for end in (*ends, len(hosts)):
        if wave := tuple(hosts[done:end]):
            waves.append(wave)
            done = end
    return waves


def _cumulative(sizes: tuple[WaveSize, ...]) -> tuple[WaveSize, ...]:
    if not sizes:
        raise ValueError("there must be at least one wave; [100%] switches all hosts at once")
    reached = {False: Fraction(0), True: Fraction(0)}
    for number, size in enumerate(sizes, 1):
        if size.amount <= reached[size.percent]:
            raise ValueError(f"wave {number} adds no host: waves are cumulative, as in [1, 25%, 100%]")
        reached[size.percent] = size.amount
    return sizes


def _percent(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6})?%", text):
        raise ValueError(f"'{text}' is not a percentage of the value before the switch; write it like 95%")
    return float(text[:-1])


def format_percent(percent: float) -> str:
    return f"{percent:f}".rstrip("0").rstrip(".") + "%"


def _version(text: str) -> str:
    if not (0 < len(text) <= 100 and text.isprintable()):
        raise ValueError("a version is one line of 1 to 100 characters")
    return text


def _sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise ValueError("a SHA-256 is 64 hexadecimal digits")
    return text.lower()


def _absolute(text: str) -> str:
    path = PurePosixPath(text)
    if not text.startswith(("/", "~/")) or ".." in path.parts or not path.parts[1:]:
        raise ValueError(f"'{text}' is not an absolute folder on the hosts; write it like /opt/ops or ~/ops")
    if ":" in text:
        raise ValueError("a folder with a colon in its name cannot be put on LD_LIBRARY_PATH")
    return str(path)


def _inside(text: str) -> str:
    if text.startswith("/") or ".." in text.split("/"):
        raise ValueError(f"'{text}' leaves the folder; write a path inside `from`")
    return str(PurePosixPath(text))


_SCALAR: dict[str, Any] = {"type": ["string", "number"]}
Percent = Annotated[
    float,
    parsed(_percent),
    PlainSerializer(format_percent),
    WithJsonSchema(_SCALAR | {"title": "percentage"}),
]
WaveSizes = Annotated[
    tuple[Annotated[WaveSize, parsed(WaveSize.parse)], ...],
    BeforeValidator(listed),
    AfterValidator(_cumulative),
    WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}], "title": "text or list"}),
]


class CompareSpec(Spec):
    """A gate step's measurement, against what the same hosts gave just before their switch."""

    step: Text = Field(description="The name of a gate step. It also runs before the switch.")
    metric: Text = Field(
        description="For a bench step busbw, algbw or time. For any other, a key (a.b when nested) of the "
        "JSON object that it prints last on stdout."
    )
    at: Size | None = Field(None, description="A bench step's message size. Default: its largest.")
    min: Percent | None = Field(None, description="The least share of the earlier value, such as 95%.")
    max: Percent | None = Field(None, description="The greatest share of the earlier value, such as 110%.")
    optional: bool = Field(
        False, description="Warn and go on when the old release cannot be measured, instead of stopping."
    )

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a comparison needs `min` or `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so nothing could pass")
        return self


class CompatSpec(Spec):
    """Exceptions to the compatibility check. Each use is reported."""

    allow_missing: Texts = Field(
        (), description="Needed libraries (names or globs) that the site provides only when a job runs."
    )
    allow_undefined: Texts = Field(
        (), description="Symbols (mangled names or globs) that the loading program provides."
    )
    skip: Texts = Field((), description="Paths or globs in the artifact that are not checked.")
    torch: Text | None = Field(None, description="The torch version that a `from` folder was built against.")


class RolloutSpec(Spec):
    """Make an artifact the live release of each host, in gated waves."""

    artifact: Text | None = Field(None, description="The name of an earlier build in this playbook.")
    from_: Text | None = Field(
        None,
        alias="from",
        min_length=1,
        description="Or a built folder, or a tar, zip or wheel file, relative to the playbook.",
    )
    sha256: Annotated[Text, AfterValidator(_sha256)] | None = Field(
        None, description="The checksum that the `from` archive must have."
    )
    subdir: Annotated[Text, AfterValidator(_inside)] | None = Field(
        None, description="Roll out only this folder of `from`."
    )
    into: Annotated[Text, AfterValidator(_absolute)] = Field(
        description="A folder on each host, absolute or under ~, for releases/<hash> and `current`."
    )
    version: Annotated[Text, AfterValidator(_version)] | None = Field(
        None, description="A name for this release, such as 2.4.1, shown in status, history and metrics."
    )
    waves: WaveSizes = Field(
        ("1", "100%"),
        validate_default=True,
        description="Cumulative host counts or percentages. Hosts left over form a last wave.",
    )
    soak: Duration = Field(0, description="How long a wave runs on the new release before its gate.")
    gate: Steps | None = Field(None, description="Ordinary steps, run on each wave's hosts after the switch.")
    compare: tuple[CompareSpec, ...] = Field((), description="Measurements that the gate must keep up.")
    on_failure: Literal["rollback", "halt"] = Field(
        "rollback", description="Restore every touched host, or leave all as they are."
    )
    keep: Whole = Field(
        3, ge=2, description="Releases to keep on each host. The live and previous ones always stay."
    )
    python: Text | None = Field(
        None, description="The interpreter whose torch will load it. Default: the build's, else python3."
    )
    compat: CompatSpec = Field(
        default_factory=lambda: CompatSpec.model_validate({}), description="Exceptions to the host check."
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.artifact is None) == (self.from_ is None):
            raise ValueError("a rollout takes either `artifact` or `from`")
        if self.from_ is None and (self.sha256 or self.subdir or self.compat.torch):
            raise ValueError("`sha256`, `subdir` and `compat.torch` go with `from`, not with `artifact`")
        return self
