"""What a search found: as JSON, as a shell's env file, and as the CSV of NCCL's example tuner plugin."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from clusterctl.model.records import RunRecord
from clusterctl.model.result import Result
from clusterctl.model.text import printable
from clusterctl.model.units import format_size
from clusterctl.store import Store
from clusterctl.tune.search import Range, Tuning

# The plugin takes any other word for allreduce, ring or simple without complaint, so no other may reach it.
_COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")
_ALGORITHMS = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
_PROTOCOLS = ("ll", "ll128", "simple")
_CHOICES = ("NCCL_ALGO", "NCCL_PROTO")
_PER_COLLECTIVE_SINCE = (2, 24)  # NCCL_ALGO=allreduce:tree; from here on there is no fallback to Ring either
_MOST_CHANNELS = ("NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
_LEAST_CHANNELS = ("NCCL_MIN_NCHANNELS", "NCCL_MIN_CTAS")
# The plugin answers 1 channel unless a row overrides it, and -1 does not; 0 makes NCCL keep its own count.
_OWN_CHANNELS = 0
_PLUGIN_LINE_BYTES = 250  # it reads 255 bytes at a time, and would take the rest of a comment for a row
_NEEDS_MINIMUM = "set NCCL_MIN_NCHANNELS={} beside the tuner file: a row cannot add channels"
ONE_CHANNEL = (
    "NCCL's example tuner plugin gives one channel to every call that no row matches; "
    "change its `*nChannels = 1` to 0 before you build it"
)


@dataclass(frozen=True, slots=True)
class Workload:
    collective: str
    ranks: int
    nccl: tuple[int, int] | None = None  # the major and minor version that ran, where the tool said

    @classmethod
    def of(cls, result: Result) -> Self:
        """nccl-tests prints NCCL's version as 2.27.7, or as the code 22707."""
        version = next(filter(None, map(result.versions.get, ("nccl", "nccl-library", "rccl"))), "")
        found = re.match(r"(\d+)\.(\d+)", version) or re.fullmatch(r"(\d)(\d\d?)\d\d", version)
        return cls(result.collective, result.ranks or -1, (int(found[1]), int(found[2])) if found else None)

    @property
    def nccl_name(self) -> str:
        return self.collective.replace("_", "")


@dataclass(frozen=True, slots=True)
class CellSetting:
    name: str
    matrix: Mapping[str, Any]
    env: Mapping[str, str | None] = field(default_factory=dict)  # what differs from the defaults; None unsets
    whole_env: Mapping[str, str] = field(default_factory=dict)  # all that its ranks have in common
    beyond_env: tuple[str, ...] = ()  # differences that one set of variables cannot carry


@dataclass(frozen=True, slots=True)
class Export:
    text: str
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Tuned:
    run: RunRecord
    step: str
    job: Workload
    defaults: Mapping[str, Any] | None  # the cell that the user named
    settings: Sequence[CellSetting]
    tuning: Tuning
    chosen: CellSetting | None = None  # the one in the env file
    for_nccl: bool = False  # whether the tuner file is of any use
    paths: Mapping[str, Path] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def exported(
        self, store: Store, size_bytes: int | None, env_path: Path | None, csv_path: Path | None
    ) -> Self:
        chosen = env_choice(self.tuning, size_bytes)
        env = env_file(self.tuning, self.settings, self.job, chosen)
        csv = tuner_csv(self.tuning, self.settings, self.job)
        for_nccl = bool(csv_path) or any(each.env.keys() & _CHOICES for each in self.settings)
        if self.run.status != "ok":  # a search that failed must not replace what an earlier one found
            env_path = csv_path = None
        return replace(
            self,
            chosen=None if chosen is None else self.settings[chosen],
            for_nccl=for_nccl,
            paths={
                "env_file": store.write_output(self.run.id, env_path, "tuned.env", env.text),
                "tuner_csv": store.write_output(self.run.id, csv_path, "tuner.csv", csv.text),
            },
            warnings=(*env.warnings, *(csv.warnings if for_nccl else ())),
        )

    def document(self) -> dict[str, Any]:
        found, unconfirmed = self.tuning, ("from_bytes", "to_bytes", "matrix", "interval")
        return {
            "run": self.run.id,
            "status": self.run.status,
            "step": self.step,
            "collective": self.job.collective,
            "ranks": self.job.ranks,
            "defaults": self.defaults,
            "settings": len(self.settings),
            "runs": found.runs,
            "beats_defaults": any(each.gain for each in found.ranges),
            "ranges": [self._range(each) for each in found.ranges],
            "unconfirmed": [
                {key: self._range(each)[key] for key in unconfirmed} for each in found.unconfirmed
            ],
            "rejected": [
                {"matrix": self.settings[each].matrix, "reason": why} for each, why in found.rejected.items()
            ],
            **{name: str(path) for name, path in self.paths.items()},
            "warnings": [*self.run.warnings, *self.warnings],
        }

    def _range(self, each: Range) -> dict[str, Any]:
        gain = each.gain
        return {
            "from_bytes": each.sizes[0],
            "to_bytes": each.sizes[-1],
            "matrix": gain and self.settings[each.setting].matrix,
            "env": gain and self.settings[each.setting].env,
            "gain": gain and gain.value,
            "interval": gain and [gain.low, gain.high],
            "spread": gain and gain.spread,
            "runs": gain and gain.runs,
        }


def size_range(sizes: Sequence[int]) -> str:
    return " to ".join(dict.fromkeys(map(format_size, (sizes[0], sizes[-1]))))


def env_choice(found: Tuning, size_bytes: int | None = None) -> int | None:
    """An environment holds one setting: the winner at a size, or the one that does best over all sizes."""
    if size_bytes is not None:
        at = next((each for each in reversed(found.ranges) if each.sizes[0] <= size_bytes), found.ranges[0])
        return at.setting if at.gain else None
    totals = {setting: sum(map(math.log1p, gains.values())) for setting, gains in found.profiles.items()}
    return max(totals, key=totals.__getitem__, default=None)


def env_file(found: Tuning, settings: Sequence[CellSetting], job: Workload, chosen: int | None) -> Export:
    lines = [_comment(f"{job.collective} on {job.ranks} ranks, from clusterctl tune")]
    lines += [_comment(_claim(each, settings)) for each in found.ranges]
    if chosen is None:
        return Export("\n".join([*lines, "# Nothing to set.", ""]))
    setting = settings[chosen]
    warnings: list[str] = []
    beyond = list(setting.beyond_env)
    lines.append(_comment(f"This file sets {setting.name}, at every size."))
    for name, value in setting.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            beyond.append(name)
            continue
        if name in _CHOICES and value:
            value = _for_one_collective(name, value, job, warnings)
        lines.append(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")
    if beyond:
        warnings.append(f"{setting.name} also differs in what an env file cannot set: {', '.join(beyond)}")
    warnings += _other_sizes(found, chosen, setting.name)
    lines += [_comment(f"Warning: {each}") for each in warnings]
    return Export("\n".join([*lines, ""]), tuple(warnings))


def _for_one_collective(name: str, value: str, job: Workload, warnings: list[str]) -> str:
    """A plain NCCL_ALGO=Tree also holds for broadcast and all_gather, which have no tree and then fail."""
    if job.nccl_name in _COLLECTIVES and (job.nccl or _PER_COLLECTIVE_SINCE) >= _PER_COLLECTIVE_SINCE:
        return f"{job.nccl_name}:{own}" if (own := _applied(value, job)) else value
    warnings.append(
        f"{name}={value} applies to every collective of a job. With NCCL 2.24 or later, "
        "a collective that cannot use it fails"
    )
    return value


def _applied(value: str, job: Workload) -> str | None:
    """The part of a value such as `ring;allreduce:tree` that NCCL applies to this collective."""
    entries = [entry.rpartition(":") for entry in value.split(";") if entry.strip()]
    own = [choice.strip() for name, _, choice in entries if name.strip().lower() in ("", job.nccl_name)]
    return own[-1] if own else None


def _other_sizes(found: Tuning, chosen: int, name: str) -> Iterator[str]:
    profile = found.profiles[chosen]
    won = {size for each in found.ranges if each.setting == chosen for size in each.sizes}
    worst = min(profile.keys() - won, key=profile.__getitem__, default=None)
    if worst is not None and profile[worst] < -0.05:
        yield (
            f"the env file applies to every size, and at {format_size(worst)} {name} "
            f"measured {-profile[worst]:.0%} less bandwidth than the defaults"
        )
    if untried := [size for each in found.ranges for size in each.sizes if size not in profile]:
        yield f"the env file applies to every size, and {name} did not run {size_range(untried)}"


def tuner_csv(found: Tuning, settings: Sequence[CellSetting], job: Workload) -> Export:
    """A range reaches up to the next one, and the ends go no further than was measured.

    nNodes is -1, which matches any: NCCL counts NVLink domains there, not hosts.
    """
    lines = ["# collective,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks,numPipeOps,regBuff"]
    ends = [*(each.sizes[0] - 1 for each in found.ranges[1:]), found.ranges[-1].sizes[-1]]
    warnings, rows, least = [], 0, 0
    for each, last in zip(found.ranges, ends, strict=True):
        lines.append(_comment(_claim(each, settings)))
        if each.gain is None:
            continue
        setting = settings[each.setting]
        try:
            collective = _spelling(job.collective, _COLLECTIVES, "the collective")
            algorithm, protocol, channels = _choice(setting, job)
        except ValueError as why:
            warnings.append(f"the tuner file has no row for {size_range(each.sizes)}: {why}")
            lines.append(_comment(f"No row: {why}"))
            continue
        if setting.env.keys() & _LEAST_CHANNELS:
            least = max(least, channels)
        if algorithm.startswith("nvls"):  # the variables did not limit NVLS when it won, and a row would
            channels = _OWN_CHANNELS
        rows += 1
        lines.append(
            f"{collective},{each.sizes[0]},{last},{algorithm},{protocol},{channels},-1,{job.ranks},-1,-1"
        )
    advice = [_NEEDS_MINIMUM.format(least)] * bool(least) + [ONE_CHANNEL] * bool(rows)
    return Export("\n".join([*lines, *map(_comment, advice), ""]), (*warnings, *advice))


def _choice(setting: CellSetting, job: Workload) -> tuple[str, str, int]:
    """A row's algorithm, protocol and channels. A row that says less than the winner is not the winner."""
    env = setting.whole_env
    algorithm = _spelling(_applied(env.get("NCCL_ALGO", ""), job), _ALGORITHMS, "NCCL_ALGO")
    protocol = _spelling(_applied(env.get("NCCL_PROTO", ""), job), _PROTOCOLS, "NCCL_PROTO")
    carried, channels = set(_CHOICES), _OWN_CHANNELS
    counts = {env[name] for name in _MOST_CHANNELS if name in env}
    if len(counts) == 1 and re.fullmatch("[0-9]{1,4}", count := counts.pop()):
        channels = int(count)
        carried |= {name for name in (*_MOST_CHANNELS, *_LEAST_CHANNELS) if env.get(name) == count}
    if rest := [*sorted(setting.env.keys() - carried), *setting.beyond_env]:
        raise ValueError(f"the plugin cannot set {', '.join(rest)}")
    return algorithm, protocol, channels


def _spelling(value: str | None, words: Sequence[str], what: str) -> str:
    for word in words:
        if value and value.strip().lower().replace("_", "") == word.replace("_", ""):
            return word
    raise ValueError(f"{what} must be one of {', '.join(words)}, and is {value or 'not set'}")


def _claim(each: Range, settings: Sequence[CellSetting]) -> str:
    if each.gain is None:
        return f"{size_range(each.sizes)}: nothing beats the defaults"
    return f"{size_range(each.sizes)}: {each.gain.value:+.1%} with {settings[each.setting].name}"


def _comment(text: str) -> str:
    """One line, whatever a matrix value holds: a line break would turn the rest into a command."""
    line = "# " + " ".join(printable(text).split())
    return line.encode()[:_PLUGIN_LINE_BYTES].decode(errors="ignore")
