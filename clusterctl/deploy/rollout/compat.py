"""Whether a release can load on a host. Libraries and symbols are left to the host's own loader."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from clusterctl.deploy.hostwork import Asker, Prober
from clusterctl.deploy.platform import TARGET_LABEL, Platform
from clusterctl.deploy.rollout import binaries, releases
from clusterctl.deploy.rollout.binaries import Binary
from clusterctl.deploy.rollout.origin import Target
from clusterctl.fleet.files import disk
from clusterctl.fleet.links import list_reasons
from clusterctl.model.errors import WorkError
from clusterctl.model.hosts import fold
from clusterctl.plan.verb import Runner

# `ldd -r` maps and relocates without running any of the file's code. Warnings go to stderr on some glibcs.
_TRACE = r"""
command -v ldd >/dev/null || exit 0
export LC_ALL=C LD_LIBRARY_PATH=$1${1:+${LD_LIBRARY_PATH:+:}}$LD_LIBRARY_PATH
root=$2
shift 2
number=0
for path; do
    echo "@file $((number++))"
    ldd -r "$root/$path" 2>&1 || echo "@failed"
done
"""
COMPAT_HINT = (
    "the check sees this step's `source`, `env` and `python`; `compat.allow_missing` and "
    "`compat.allow_undefined` allow what is there only when a job runs"
)
_MISSING = re.compile(r"^\s*(\S+) => not found$", re.MULTILINE)
_VERSION = re.compile(r"([^/\s]+): version `([^']+)' not found")
_UNDEFINED = re.compile(r"^undefined symbol: ([^\s,]+)[^\t]*\t\((.*)\)$", re.MULTILINE)
_EXTENSION = re.compile(r"\.cpython-(\d)(\d+)[a-z]*-")


@dataclass(frozen=True, slots=True)
class Needs:
    """An artifact's side of the check."""

    binaries: tuple[Binary, ...]
    torch: str = ""  # the version it was built against, where that is known
    allow_missing: tuple[str, ...] = ()
    allow_undefined: tuple[str, ...] = ()

    def loadable(self, arch: str) -> list[Binary]:
        return [each for each in self.binaries if each.machine == arch and each.dynamic and not each.broken]


@dataclass(slots=True)
class Findings:
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def check_hosts(runner: Runner, prober: Prober, targets: Mapping[str, Target]) -> None:
    ask, needs = Asker(runner.fleet, runner.cancel), _needs(runner, targets)
    runner.progress("checking compatibility")
    platforms = prober.platforms(ask, {host: targets[host].python for host in needs})
    commands = {
        host: trace_argv(
            each,
            platforms[host],
            targets[host].folder,
            releases.library_dirs(targets[host].artifact.manifest),
        )
        for host, each in needs.items()
    }
    traces = prober.stdout(ask, commands, "check the libraries")
    findings = {
        host: judge(each, platforms[host], targets[host].folder, traces[host]) for host, each in needs.items()
    }
    if any(each.problems for each in findings.values()):
        reasons = list_reasons({host: each.problems for host, each in findings.items()})
        raise WorkError(f"the release is not compatible\n{reasons}", hint=COMPAT_HINT)
    unchecked = defaultdict(list)
    for host, each in findings.items():
        for what in each.unchecked:
            unchecked[what].append(host)
    for what, hosts in unchecked.items():
        runner.warn(f"not checked on {fold(hosts)}: {what}")


def _needs(runner: Runner, targets: Mapping[str, Target]) -> dict[str, Needs]:
    """For the hosts whose artifact has ELF files."""
    surveys: dict[tuple[Path, tuple[str, ...]], tuple[binaries.Binary, ...]] = {}
    needs = {}
    for host, target in targets.items():
        artifact, allowed = target.artifact, target.spec.compat
        if (artifact.root, allowed.skip) not in surveys:
            with disk.explained():
                surveys[artifact.root, allowed.skip] = binaries.survey(
                    artifact.root, artifact.manifest, allowed.skip
                )
            if allowed.skip:
                runner.warn(f"not checked: {', '.join(allowed.skip)}, which `compat` skips")
        if found := surveys[artifact.root, allowed.skip]:
            needs[host] = Needs(found, artifact.torch, allowed.allow_missing, allowed.allow_undefined)
    return needs


def trace_argv(needs: Needs, host: Platform, root: str, library_dirs: Sequence[str]) -> tuple[str, ...]:
    # A job has imported torch before it loads an operator, so torch's libraries are as good as found.
    folders = [f"{folder}/lib" for folder in (host.torch_dir, host.torch_npu_dir) if folder]
    search = ":".join([*folders, *(f"{root}/{folder}" for folder in library_dirs)])
    paths = [each.path for each in needs.loadable(host.arch)]
    return ("bash", "-c", _TRACE, "clusterctl-compat", search, root, *paths)


def judge(needs: Needs, host: Platform, root: str, trace: str) -> Findings:
    findings = Findings()
    findings.problems += [
        f"{each.path} is a damaged ELF file: {each.broken}" for each in needs.binaries if each.broken
    ]
    _machines(needs, host, findings)
    _torch(needs, host, findings)
    _targets(needs, host, findings)
    loadable = needs.loadable(host.arch)
    reports = re.split(r"^@file \d+\n", trace, flags=re.MULTILINE)[1:]
    if len(reports) == len(loadable):
        for binary, report in zip(loadable, reports, strict=True):
            _python(binary, host, findings)
            _loader(binary, report, needs, root, findings)
    else:
        findings.unchecked.append("needed libraries and symbols, since the host has no ldd")
    return Findings(list(dict.fromkeys(findings.problems)), list(dict.fromkeys(findings.unchecked)))


def _machines(needs: Needs, host: Platform, findings: Findings) -> None:
    """A tree may carry lib/x86_64/a.so beside lib/aarch64/a.so."""
    paths = {each.path for each in needs.binaries if each.machine == host.arch}
    for each in needs.binaries:
        if (
            each.machine not in (None, host.arch)
            and each.path.replace(each.machine or "", host.arch) not in paths
        ):
            findings.problems.append(f"{each.path} is built for {each.machine}, and the host is {host.arch}")


def _python(binary: Binary, host: Platform, findings: Findings) -> None:
    tag = _EXTENSION.search(binary.path)
    if tag and host.python and host.python != f"{tag[1]}.{tag[2]}":
        findings.problems.append(
            f"{binary.path} is for Python {tag[1]}.{tag[2]}, and the host's is {host.python}"
        )


def _torch(needs: Needs, host: Platform, findings: Findings) -> None:
    users = [each for each in needs.loadable(host.arch) if each.torch]
    if not users:
        return
    if not host.torch:
        findings.unchecked.append("torch's version and C++ ABI: no torch was found; name its `python`")
        return
    for each in users:
        if each.cxx11_abi and each.cxx11_abi != host.cxx11_abi:
            findings.problems.append(
                f"{each.path} has the wrong C++ ABI: _GLIBCXX_USE_CXX11_ABI is {each.cxx11_abi} in it, "
                f"and {host.cxx11_abi} in the host's torch"
            )
    if not needs.torch:
        findings.unchecked.append("the torch version that it was built against; state it as `compat.torch`")
    elif any(each.torch_cxx for each in users):
        # The local part counts where it is given: one version's CUDA builds have differed in ABI.
        if needs.torch not in (host.torch, host.torch.partition("+")[0]):
            findings.problems.append(
                f"it is built against torch {needs.torch}, and the host has {host.torch}"
            )
    elif _minor(host.torch) < _minor(needs.torch):
        findings.problems.append(
            f"it is built on the stable ABI of torch {needs.torch}, and the host has the older {host.torch}"
        )


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)[:2]]


def _family(target: str) -> str:
    return re.split(r"[^a-z]", target)[0].replace("compute", "sm")


def _targets(needs: Needs, host: Platform, findings: Findings) -> None:
    # An Ascend kernel is one file for each SoC, and a CUDA or HIP library holds all of its own.
    kernels = sorted({target for each in needs.binaries if each.machine is None for target in each.targets})
    offers = [(each.path, list(each.targets)) for each in needs.binaries if each.machine and each.targets]
    for what, targets in [*offers, *([("the artifact", kernels)] if kernels else [])]:
        devices = [each for each in host.targets if _family(each) in map(_family, targets)]
        listed = ", ".join(targets)
        if "?" in listed:
            findings.unchecked.append(f"the device targets of {what}, which could not be read")
        elif not host.targets:
            findings.unchecked.append(
                f"device targets ({listed}): no device is known; the host label {TARGET_LABEL} names one"
            )
        elif lacking := [each for each in devices or host.targets if not _runs(each, targets)]:
            findings.problems.append(
                f"{what} has device code for {listed}, and none for {', '.join(lacking)}"
            )
    if not kernels and any(each.machine is None and not each.broken for each in needs.binaries):
        findings.unchecked.append("the targets of its separate device objects")


def _runs(device: str, targets: Sequence[str]) -> bool:
    if not (cuda := re.fullmatch(r"sm_([0-9]+)", device)):
        return device in targets
    have = int(cuda[1])
    return any(
        int(number) <= have and (kind == "compute" or int(number) // 10 == have // 10)
        for kind, number in re.findall(r"(sm|compute)_([0-9]+)", " ".join(targets))
    )


def _loader(binary: Binary, report: str, needs: Needs, root: str, findings: Findings) -> None:
    # An LD_LIBRARY_PATH that names `current` finds the old release's libraries, until the switch.
    into = root.rpartition("/releases/")[0]
    outgoing = re.findall(rf"^\s*(\S+) => {re.escape(into)}/current/", report, re.MULTILINE)
    missing = list(dict.fromkeys(_MISSING.findall(report) + outgoing))
    shipped = {PurePosixPath(each.path).name for each in needs.binaries}
    refused = []
    for library in missing:
        if _allowed(library, needs.allow_missing):
            findings.unchecked.append(f"{library} and its symbols: it is missing, which `compat` allows")
        else:
            refused.append(library + " (in the release, but not on its search path)" * (library in shipped))
    if refused:
        findings.problems.append(f"{binary.path} needs libraries that are not found: {', '.join(refused)}")
    versions = [f"{version} of {library}" for library, version in _VERSION.findall(report)]
    if versions:
        findings.problems.append(f"{binary.path} needs {_some(versions)}, which the host lacks")
    if missing or versions:
        return  # their symbols are undefined too
    if undefined := list(_undefined(report, needs, root, findings)):
        findings.problems.append(f"{binary.path} has undefined symbols: {_some(undefined)}")
    elif report.endswith("@failed\n"):
        reason = report.splitlines()[-2:][0].strip().replace(f"{root}/", "")
        findings.problems.append(f"the loader refuses {binary.path}: {reason}")


def _undefined(report: str, needs: Needs, root: str, findings: Findings) -> Iterator[str]:
    for symbol, owner in _UNDEFINED.findall(report):
        if not owner.startswith(root) or symbol.startswith(("Py", "_Py")):
            continue  # the host's own libraries are not on trial, and Python provides its own symbols
        if _allowed(symbol, needs.allow_undefined):
            findings.unchecked.append("undefined symbols that `compat` allows")
        else:
            yield symbol


def _allowed(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _some(names: Sequence[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:3]) + (f" and {len(unique) - 3} more" if unique[3:] else "")
