"""Confirmed winners as a shell's env file, and as the CSV that NCCL's example tuner plugin reads."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clusterctl.model.text import printable
from clusterctl.model.units import format_size
from clusterctl.tune.search import Range, Tuning

# The plugin takes any other word for allreduce, ring or simple without complaint, so no other may reach it.
_COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")
_ALGORITHMS = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
_PROTOCOLS = ("ll", "ll128", "simple")
_MOST_CHANNELS = ("NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
_LEAST_CHANNELS = ("NCCL_MIN_NCHANNELS", "NCCL_MIN_CTAS")
# The plugin answers 1 channel unless a row overrides it, and -1 does not; 0 makes NCCL keep its own count.
_OWN_CHANNELS = 0
_PLUGIN_LINE_BYTES = 250  # it reads 255 bytes at a time, and would take the rest of a comment for a row
ONE_CHANNEL = (
    "NCCL's example tuner plugin gives one channel to every call that no row matches; "
    "change its `*nChannels = 1` to 0 before you build it"
)


@dataclass(frozen=True, slots=True)
class Job:
    collective: str
    hosts: int
    ranks: int


@dataclass(frozen=True, slots=True)
class Setting:
    name: str
    matrix: Mapping[str, Any]
    env: Mapping[str, str | None] = field(
        default_factory=dict
    )  # where it differs from the defaults; None unsets
    whole_env: Mapping[str, str] = field(default_factory=dict)  # all that its ranks have in common
    beyond_env: tuple[str, ...] = ()  # differences that one set of variables cannot carry


@dataclass(frozen=True, slots=True)
class Export:
    text: str
    warnings: tuple[str, ...] = ()


def size_range(sizes: Sequence[int]) -> str:
    return " to ".join(dict.fromkeys(map(format_size, (sizes[0], sizes[-1]))))


def env_choice(found: Tuning, size_bytes: int | None = None) -> int | None:
    """An environment holds one setting: the winner at a size, or the one that does best over all sizes."""
    if size_bytes is not None:
        at = next((each for each in reversed(found.ranges) if each.sizes[0] <= size_bytes), found.ranges[0])
        return at.setting if at.gain else None
    totals = {setting: sum(map(math.log1p, gains.values())) for setting, gains in found.profiles.items()}
    return max(totals, key=totals.__getitem__, default=None)


def env_file(found: Tuning, settings: Sequence[Setting], job: Job, chosen: int | None) -> Export:
    lines = [_comment(f"{job.collective} on {job.ranks} ranks, from clusterctl tune")]
    lines += [_comment(_claim(each, settings)) for each in found.ranges]
    if chosen is None:
        return Export("\n".join([*lines, "# Nothing to set.", ""]))
    setting, warnings = settings[chosen], []
    beyond = list(setting.beyond_env)
    lines.append(_comment(f"This file sets {setting.name}, at every size."))
    for name, value in setting.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            beyond.append(name)
        else:
            lines.append(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")
    if beyond:
        warnings.append(f"{setting.name} also differs in what an env file cannot set: {', '.join(beyond)}")
    profile = found.profiles[chosen]
    won = {size for each in found.ranges if each.setting == chosen for size in each.sizes}
    worst = min(profile.keys() - won, key=profile.__getitem__, default=None)
    if worst is not None and profile[worst] < -0.05:
        warnings.append(
            f"the env file applies to every size, and at {format_size(worst)} {setting.name} "
            f"measured {-profile[worst]:.0%} less bandwidth than the defaults"
        )
    if untried := [size for each in found.ranges for size in each.sizes if size not in profile]:
        warnings.append(
            f"the env file applies to every size, and {setting.name} did not run {size_range(untried)}"
        )
    return Export(
        "\n".join([*lines, *(_comment(f"Warning: {each}") for each in warnings), ""]), tuple(warnings)
    )


def tuner_csv(found: Tuning, settings: Sequence[Setting], job: Job) -> Export:
    """A range reaches up to the next one, and the ends go no further than was measured."""
    lines = ["# collective,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks,numPipeOps,regBuff"]
    ends = [*(each.sizes[0] - 1 for each in found.ranges[1:]), found.ranges[-1].sizes[-1]]
    warnings, rows = [], 0
    for each, last in zip(found.ranges, ends, strict=True):
        lines.append(_comment(_claim(each, settings)))
        if each.gain is None:
            continue
        try:
            collective = _spelling(job.collective, _COLLECTIVES, "the collective")
            choice = _choice(settings[each.setting])
        except ValueError as why:
            warnings.append(f"the tuner file has no row for {size_range(each.sizes)}: {why}")
            lines.append(_comment(f"No row: {why}"))
        else:
            rows += 1
            lines.append(f"{collective},{each.sizes[0]},{last},{choice},{job.hosts},{job.ranks},-1,-1")
    if rows:
        lines.append(_comment(ONE_CHANNEL))
        warnings.append(ONE_CHANNEL)
    return Export("\n".join([*lines, ""]), tuple(warnings))


def _choice(setting: Setting) -> str:
    """A row's algorithm, protocol and channels. A row that says less than the winner is not the winner."""
    env = setting.whole_env
    algorithm = _spelling(env.get("NCCL_ALGO"), _ALGORITHMS, "NCCL_ALGO")
    protocol = _spelling(env.get("NCCL_PROTO"), _PROTOCOLS, "NCCL_PROTO")
    carried = {"NCCL_ALGO", "NCCL_PROTO"}
    channels = _OWN_CHANNELS
    counts = {env[name] for name in _MOST_CHANNELS if name in env}
    if len(counts) == 1 and re.fullmatch("[0-9]{1,4}", count := counts.pop()):
        channels = int(count)
        carried |= {name for name in (*_MOST_CHANNELS, *_LEAST_CHANNELS) if env.get(name) == count}
    if rest := [*sorted(setting.env.keys() - carried), *setting.beyond_env]:
        raise ValueError(f"the plugin cannot set {', '.join(rest)}")
    return f"{algorithm},{protocol},{channels}"


def _spelling(value: str | None, words: Sequence[str], what: str) -> str:
    for word in words:
        if value and value.strip().lower().replace("_", "") == word.replace("_", ""):
            return word
    raise ValueError(f"{what} must be one of {', '.join(words)}, and is {value or 'not set'}")


def _claim(each: Range, settings: Sequence[Setting]) -> str:
    if each.gain is None:
        return f"{size_range(each.sizes)}: nothing beats the defaults"
    return f"{size_range(each.sizes)}: {each.gain.value:+.1%} with {settings[each.setting].name}"


def _comment(text: str) -> str:
    """One line, whatever a matrix value holds: a line break would turn the rest into a command."""
    line = "# " + " ".join(printable(text).split())
    return line.encode()[:_PLUGIN_LINE_BYTES].decode(errors="ignore")
