"""Which tool a `bench` step runs, where it is on each host, and why."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from clusterctl.bench.formulas import canonical
from clusterctl.bench.spec import BenchSpec, Program
from clusterctl.bench.tools import TOOLS, Installed, ToolQuery, look
from clusterctl.bench.tools.base import DEVICES, Tool, option
from clusterctl.model.errors import suggest
from clusterctl.model.hosts import Host, fold
from clusterctl.model.launch import Rank
from clusterctl.plan.verb import Scope
from clusterctl.playbook.nodes import Node

LIBRARY_TOOLS = ("nccl", "hccl")
# On AMD and Ascend the built-in tool stays behind torch until it has run on that hardware.
_AUTO_ORDER = {
    "cuda": ("nccl-tests", "nccl", "torch"),
    "rocm": ("rccl-tests", "torch", "nccl"),
    "npu": ("hccl_test", "torch", "hccl"),
}
_DEVICE_WORDS = {"cuda": "NVIDIA GPUs", "rocm": "ROCm GPUs", "npu": "Ascend NPUs", "cpu": "no accelerator"}


@dataclass(frozen=True, slots=True)
class Choice:
    tool: Tool
    collective: str
    device: str
    why: str = ""  # only for `tool: auto`
    found: Mapping[str, str] = field(default_factory=dict)  # by host: the program, or a worker's interpreter
    fallback: bool = False  # host memory stands in for accelerators

    def start(self, host: Host, program: Program) -> tuple[str, ...]:
        """A rank's command, before its flags."""
        tool, found = self.tool, self.found.get(host.name)
        if tool.builtin:
            python = program.python or found or ("python3" if tool.probe else host.python)
            return python, f"{host.node_dir}/{tool.worker}"
        if not found or program.path not in (None, found):
            found = program_path(tool, self.collective, program.path)
        if tool.worker:
            return program.python or host.python, f"{host.node_dir}/{tool.worker}", f"--program={found}"
        return (found,)


def collective_at(path: str | None) -> str | None:
    """The collective of the program that `path` names, if it is named as the vendors name theirs."""
    name = posixpath.basename(path or "")
    return canonical(name) if name.startswith("osu_") or "_perf" in name or "_test" in name else None


def program_path(tool: Tool, collective: str, path: str | None) -> str:
    """`path` is the program when its last part is named like one, and otherwise the program's folder."""
    if path and (collective_at(path) or path.endswith(("_perf", "_bw", "_lat", ".sh", ".py"))):
        return path
    return posixpath.join(path or "", tool.programs[collective])


class Chooser:
    def __init__(
        self, node: Node, scope: Scope, spec: BenchSpec, firsts: Mapping[str, tuple[Rank, Program]]
    ) -> None:
        """`firsts` holds each host's first rank, which shows its folder and environment."""
        self.node, self.scope, self.spec, self.firsts = node, scope, spec, firsts
        self.program = next(iter(firsts.values()))[1]
        self.devices = {host.name: DEVICES.get(self._accelerator(host) or "", "cpu") for host in scope.hosts}
        kinds = set(self.devices.values())
        self.device = kinds.pop() if len(kinds) == 1 else None
        # A container or a sourced script changes what a rank finds, and only running it shows how.
        self.can_look = scope.fleet is not None and not any(
            rank.wrap or rank.source for rank, _ in firsts.values()
        )

    def choose(self) -> Choice:
        if self.spec.tool != "auto":
            return self._named(self.spec.tool)
        if self.device is None:
            return self._fall_back(self._differing(), "choose like hosts with `hosts`")
        has = f"the hosts have {_DEVICE_WORDS[self.device]}"
        if self.program.path:
            return self._named(self._tool_at(self.program.path), f"{has}, and `path` is given")
        if library := self.program.library:
            is_hccl = self.device == "npu" or "hccl" in posixpath.basename(library)
            return self._named("hccl" if is_hccl else "nccl", f"{has}, and `library` is given")
        if self.program.python:
            return self._named("torch", f"{has}, and `python` is given")
        if kept := self._of_baseline():
            return kept
        if self.device == "cpu":
            offline = "no accelerator is known, in a plan without a cluster"
            return self._named("mpi", has if self.scope.fleet else offline)
        return self._for_accelerator(self.device, has)

    def _accelerator(self, host: Host) -> str | None:
        """A topology file says where to bind. It is taken for the hardware only when no host can be asked."""
        return host.accelerator or (None if self.scope.fleet else self.scope.machine(host).accelerator)

    def _differing(self) -> str:
        kinds = "; ".join(
            f"{fold(name for name, each in self.devices.items() if each == device)}: {_DEVICE_WORDS[device]}"
            for device in dict.fromkeys(self.devices.values())
        )
        return f"the hosts' accelerators differ ({kinds})"

    def _tool_at(self, path: str) -> str:
        if posixpath.basename(path).startswith("osu_") or "osu-micro-benchmarks" in path:
            return "osu"
        if posixpath.basename(path).startswith("ib_") or "perftest" in path:
            return "perftest"
        if self.device in _AUTO_ORDER:
            return _AUTO_ORDER[self.device][0]
        raise (self.node.get("path") or self.node).error(
            "`tool: auto` cannot tell which tool this is, since no accelerator is known",
            "name it: tool: nccl-tests, rccl-tests, hccl_test, osu or perftest",
        )

    def _of_baseline(self) -> Choice | None:
        """Figures of different tools cannot be compared, so a newly installed one must not take over."""
        saved = self.scope.baseline(self.spec.baseline)
        old = saved and saved.result
        if (
            not old
            or old.tool not in TOOLS
            or (old.device, old.collective) != (self.device, self.spec.collective)
        ):
            return None
        choice, lacking = self._look(TOOLS[old.tool], old.collective, old.device)
        if lacking:
            self.scope.warn(f"the baseline was measured with {old.tool}, but {lacking}")
        return None if lacking else replace(choice, why="the baseline was measured with it")

    def _for_accelerator(self, device: str, has: str) -> Choice:
        collective = self.spec.collective
        tools = [TOOLS[name] for name in _AUTO_ORDER[device] if collective in TOOLS[name].programs]
        if option(self.program.args, None, "--backend"):
            return self._named("torch", "`args` names a torch backend")
        if not self.can_look:
            unseen = "behind `wrap` or `source`" if self.scope.fleet else "without a cluster"
            return self._named(tools[0].name, f"{has}, and what is installed cannot be seen {unseen}")
        passed_over: list[str] = []
        for tool in tools:
            choice, lacking = self._look(tool, collective, device)
            if not lacking:
                why = f"{has} and {self._needed(tool, collective, device)}"
                return replace(choice, why=", and ".join([why, *passed_over]))
            passed_over.append(lacking)
        hint = "install the vendor's library, or give `library`, `path` (its tests) or `python` (with torch)"
        return self._fall_back(f"{has}, but {', and '.join(passed_over)}", hint)

    def _fall_back(self, why: str, hint: str) -> Choice:
        hint += ", or say `tool: mpi` for host memory"
        if self.spec.expect and self.spec.expect.bounds():
            raise self.node.error(f"{why}, and a step with `expect` never falls back to host memory", hint)
        self.scope.warn(f"MEASURING HOST MEMORY, NOT THE ACCELERATORS: {why}; {hint}")
        return Choice(TOOLS["mpi"], self.spec.collective, "cpu", why, fallback=True)

    def _named(self, name: str, why: str = "") -> Choice:
        tool, collective = TOOLS[name], str(self.spec.collective)
        if len(tool.programs) == 1 and "collective" not in self.spec.model_fields_set:
            [collective] = tool.programs
        if collective not in tool.programs:
            where = self.node.get("collective") or self.node
            raise where.error(f"{name} has no {collective}", suggest("", tool.programs))
        device = tool.device or self._device_of(tool)
        if device is None:
            raise self.node.error(self._differing(), "choose like hosts with `hosts`")
        choice, lacking = self._look(tool, collective, device)
        # An earlier step may build or install it.
        if lacking and all(cell.verb == "bench" for cell in self.scope.earlier):
            key, hint = "path", "`path` is the tool's folder on each host, absolute or relative to `cwd`"
            if name in LIBRARY_TOOLS:
                key, hint = "library", "install it on each host, or name its file or folder with `library`"
            elif name == "torch":
                key, hint = "python", "name an interpreter that has it with `python`"
                hint += ", or measure host memory with args: [--backend, gloo]" * (device != "cpu")
            raise (self.node.get(key) or self.node).error(lacking, hint)
        return replace(choice, why=why)

    def _device_of(self, tool: Tool) -> str | None:
        """A tool measures the hosts' accelerator, and OSU host memory, unless its flags say otherwise."""
        if tool.name == "osu":
            asked = option(self.program.args, "-d", "--accelerator")
            return asked if asked in ("cuda", "rocm") else "cpu"
        if tool.name == "perftest" and (self.device == "npu" or "--host-memory" in self.program.args):
            return "cpu"
        if tool.name == "nccl" and self.device == "npu":
            raise (self.node.get("tool") or self.node).error("the hosts have Ascend NPUs", "use tool: hccl")
        if tool.name == "nccl" and self.device == "cpu":  # a container may have GPUs and no PCI devices
            return "rocm" if "rccl" in (self.program.library or "") else "cuda"
        return "cpu" if option(self.program.args, None, "--backend") == "gloo" else self.device

    def _needed(self, tool: Tool, collective: str, device: str) -> str:
        if tool.probe:
            python = f"{self.program.python} with a " if self.program.python else ""
            return python + tool.probe("", device, None).needed
        return program_path(tool, collective, self.program.path)

    def _look(self, tool: Tool, collective: str, device: str) -> tuple[Choice, str]:
        """The tool as it is installed, and what some hosts certainly lack, in words."""
        if self.scope.fleet is None or (tool.builtin and not tool.probe):
            return Choice(tool, collective, device), ""
        # Behind `source`, a program in its usual folder is still there. In a container, nothing need be.
        hosts = [host for host in self.scope.hosts if not self.firsts[host.name][0].wrap]
        hosts = [] if tool.name == "torch" and not self.can_look else hosts
        queries = {host.name: (self._query(tool, collective, device, host),) for host in hosts}
        answers: Mapping[str, Installed] = self.scope.fleet.each(look, queries).all()
        found = {name: each.found for name, each in answers.items() if each.found}
        lacking = ""
        if self.can_look and (missing := [name for name in queries if name not in found]):
            lacking = f"there is no {self._needed(tool, collective, device)} on {fold(missing)}"
            lacking += f" ({problem})" if (problem := answers[missing[0]].problem) else ""
        return Choice(tool, collective, device, found=found), lacking

    def _query(self, tool: Tool, collective: str, device: str, host: Host) -> ToolQuery:
        rank, program = self.firsts[host.name]
        cwd = posixpath.join(host.run_dir(self.scope.run_id), rank.cwd)
        if tool.probe:
            pythons = ("python3", host.python) if tool.name == "torch" else (host.python, "python3")
            library = program.library
            if library and "/" in library and not library.startswith("/"):
                library = posixpath.normpath(posixpath.join(cwd, library))
            probe = tool.probe(f"{host.node_dir}/{tool.worker}", device, library)
            return ToolQuery((program.python,) if program.python else pythons, probe, dict(rank.env), cwd)
        places = [program.path] if program.path else [None, *tool.folders]
        paths = [program_path(tool, collective, each) for each in places]
        paths += [program.path] if program.path and "/" in program.path else []
        return ToolQuery(tuple(paths), None, dict(rank.env), cwd)
