"""Which tool a `bench` step runs, where it is on each host, and why."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field

from clusterctl.bench.formulas import canonical
from clusterctl.bench.lookup import Installed, Query, look
from clusterctl.bench.spec import BenchSpec, Program
from clusterctl.bench.tools import TOOLS
from clusterctl.bench.tools.base import DEVICES, Tool, option
from clusterctl.model.hosts import Host, fold
from clusterctl.model.launch import Rank
from clusterctl.plan.verb import Scope
from clusterctl.playbook.nodes import Node

_VENDOR_TOOLS = {"cuda": "nccl-tests", "rocm": "rccl-tests", "npu": "hccl_test"}
_DEVICE_WORDS = {"cuda": "NVIDIA GPUs", "rocm": "ROCm GPUs", "npu": "Ascend NPUs", "cpu": "no accelerator"}


@dataclass(frozen=True, slots=True)
class Choice:
    tool: Tool
    device: str
    why: str = ""  # only for `tool: auto`
    installed: Mapping[str, Installed] = field(default_factory=dict)  # by host
    fallback: bool = False  # host memory stands in for accelerators


def collective_at(path: str | None) -> str | None:
    """The collective of the program that `path` names, if it is named as the vendors name theirs."""
    name = posixpath.basename(path or "")
    return canonical(name) if name.startswith("osu_") or "_perf" in name or "_test" in name else None


def program_path(tool: Tool, collective: str, path: str | None) -> str:
    """`path` is the program when its last part is named like one, and otherwise the program's folder."""
    if not path:
        return tool.programs[collective]
    is_program = collective_at(path) or path.endswith(("_perf", ".sh", ".py"))
    return path if is_program else posixpath.join(path, tool.programs[collective])


class Chooser:
    def __init__(
        self, node: Node, scope: Scope, spec: BenchSpec, firsts: Mapping[str, tuple[Rank, Program]]
    ) -> None:
        """`firsts` holds each host's first rank, which shows its folder and environment."""
        self.node, self.scope, self.spec, self.firsts = node, scope, spec, firsts
        self.devices = {host.name: DEVICES.get(self._accelerator(host) or "", "cpu") for host in scope.hosts}
        kinds = set(self.devices.values())
        self.device = kinds.pop() if len(kinds) == 1 else None
        # A container or a sourced script changes what a rank finds, and only running it shows how.
        self.can_look = scope.fleet is not None and not any(
            rank.wrap or rank.source for rank, _ in firsts.values()
        )

    def choose(self) -> Choice:
        if self.spec.tool != "auto":
            return self._named(TOOLS[self.spec.tool])
        program = next(iter(self.firsts.values()))[1]
        if self.device is None:
            return self._fall_back(f"the hosts' accelerators differ ({self._by_device()})")
        has = f"the hosts have {_DEVICE_WORDS[self.device]}"
        if program.path:
            return self._named(self._tool_at(program.path), f"{has}, and `path` is given")
        if program.python:
            return self._named(TOOLS["torch"], f"{has}, and `python` is given")
        if self.device == "cpu":
            offline = "no accelerator is known, in a plan without a cluster"
            return Choice(TOOLS["mpi"], "cpu", has if self.scope.fleet else offline)
        return self._for_accelerator(self.device, has)

    def _accelerator(self, host: Host) -> str | None:
        """A topology file says where to bind. It is taken for the hardware only when no host can be asked."""
        return host.accelerator or (None if self.scope.fleet else self.scope.machine(host).accelerator)

    def _by_device(self) -> str:
        return "; ".join(
            f"{fold(name for name, each in self.devices.items() if each == device)}: {_DEVICE_WORDS[device]}"
            for device in dict.fromkeys(self.devices.values())
        )

    def _tool_at(self, path: str) -> Tool:
        name, device = posixpath.basename(path), self.device or "cpu"
        if name.startswith("osu_") or "osu-micro-benchmarks" in path:
            return TOOLS["osu"]
        if device in _VENDOR_TOOLS:
            return TOOLS[_VENDOR_TOOLS[device]]
        raise (self.node.get("path") or self.node).error(
            "`tool: auto` cannot tell which tool this is, since no accelerator is known",
            "name it: tool: nccl-tests, rccl-tests, hccl_test or osu",
        )

    def _for_accelerator(self, device: str, has: str) -> Choice:
        vendor, torch = TOOLS[_VENDOR_TOOLS[device]], TOOLS["torch"]
        if not self.can_look:
            tool = vendor if self.spec.collective in vendor.programs else torch
            unseen = "behind `wrap` or `source`" if self.scope.fleet else "without a cluster"
            return self._named(tool, f"{has}, and what is installed cannot be seen {unseen}")
        lacking = f"{vendor.name} has no {self.spec.collective}"
        if self.spec.collective in vendor.programs:
            found = self._look(vendor, device)
            if not (missing := [name for name, each in found.items() if not each.program]):
                return Choice(vendor, device, f"{has} and {vendor.programs[self.spec.collective]}", found)
            lacking = f"{vendor.programs[self.spec.collective]} is not installed on {fold(missing)}"
        found = self._look(torch, device)
        if not (missing := [name for name, each in found.items() if not each.python]):
            return Choice(torch, device, f"{has} and a torch built for them, and {lacking}", found)
        return self._fall_back(
            f"{has}, but {lacking}, and no torch for {device} was found on {fold(missing)}"
        )

    def _fall_back(self, why: str) -> Choice:
        hint = "give `path` (the vendor's tests) or `python` (with torch), or say `tool: mpi` for host memory"
        if self.device is None:
            hint = "choose like hosts with `hosts`, or say `tool: mpi` for host memory"
        if self.spec.expect and self.spec.expect.bounds():
            raise self.node.error(f"{why}, and a step with `expect` never falls back to host memory", hint)
        self.scope.warn(f"MEASURING HOST MEMORY, NOT THE ACCELERATORS: {why}; {hint}")
        return Choice(TOOLS["mpi"], "cpu", why, fallback=True)

    def _named(self, tool: Tool, why: str = "") -> Choice:
        if self.spec.collective not in tool.programs:
            where = self.node.get("collective") or self.node
            raise where.error(
                f"{tool.name} has no {self.spec.collective}", "use tool: torch, which has them all"
            )
        device = tool.device or self._device_of(tool)
        if device is None:
            raise self.node.error(
                f"the hosts' accelerators differ ({self._by_device()})", "choose like hosts with `hosts`"
            )
        if tool.name == "mpi" or self.scope.fleet is None:
            return Choice(tool, device, why)
        found = self._look(tool, device)
        missing = [name for name, each in found.items() if not (each.program or each.python)]
        # An earlier step may build or install it.
        if missing and self.can_look and all(cell.verb == "bench" for cell in self.scope.earlier):
            program = self.firsts[missing[0]][1]
            if tool.builtin:
                what = f"{program.python or 'python3'} with a torch for {device}"
                hint = "name an interpreter that has it with `python`"
                hint += ", or measure host memory with args: [--backend, gloo]" * (device != "cpu")
            else:
                what = program_path(tool, self.spec.collective, program.path)
                hint = "`path` is the tool's folder on each host, absolute or relative to `cwd`"
            where = self.node.get("python" if tool.builtin else "path") or self.node
            raise where.error(f"there is no {what} on {fold(missing)}", hint)
        return Choice(tool, device, why, found if self.can_look else self._outside_path(found))

    def _device_of(self, tool: Tool) -> str | None:
        """torch measures the hosts' accelerator and OSU host memory, unless their own flags say otherwise."""
        args = next(iter(self.firsts.values()))[1].args
        if tool.name == "torch":
            return "cpu" if option(args, None, "--backend") == "gloo" else self.device
        asked = option(args, "-d", "--accelerator")
        return asked if asked in ("cuda", "rocm") else "cpu"

    def _outside_path(self, found: Mapping[str, Installed]) -> Mapping[str, Installed]:
        """Behind `source`, a program in its usual folder is still there. In a container, nothing need be."""
        return {
            name: Installed(each.program) for name, each in found.items() if not self.firsts[name][0].wrap
        }

    def _look(self, tool: Tool, device: str) -> dict[str, Installed]:
        assert self.scope.fleet is not None
        queries = {}
        for host in self.scope.hosts:
            rank, program = self.firsts[host.name]
            cwd = posixpath.join(host.run_dir(self.scope.run_id), rank.cwd)
            if tool.builtin:
                pythons = (program.python,) if program.python else ("python3", host.python)
                queries[host.name] = (Query((), pythons, device, dict(rank.env), cwd),)
            else:
                places = [program.path] if program.path else [None, *tool.folders]
                paths = [program_path(tool, self.spec.collective, each) for each in places]
                paths += [program.path] if program.path and "/" in program.path else []
                queries[host.name] = (Query(tuple(paths), (), device, dict(rank.env), cwd),)
        answers = self.scope.fleet.call(look, queries)
        for answer in answers.values():
            if not isinstance(answer, Installed):
                raise answer
        return {name: answer for name, answer in answers.items() if isinstance(answer, Installed)}
