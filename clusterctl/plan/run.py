"""`run` and `shell`. Shell text is never a template, so no value can become code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clusterctl.model.launch import LEASE_S, Launch, Rank, Stop
from clusterctl.model.units import format_duration
from clusterctl.plan.failure import explain
from clusterctl.plan.verb import Command, Done, Runner, Scope, Verb
from clusterctl.playbook.fields import Argv, Text
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.templates import as_text

_LIKE_A_TEMPLATE = re.compile(r"\{\{\s*(?:vars|matrix|host|rank|run|build)\.\w+\s*\}\}")


@dataclass(frozen=True, slots=True)
class RunAction:
    launch: Launch

    @property
    def ranks(self) -> Sequence[Rank]:
        return self.launch.ranks

    def describe(self) -> Mapping[str, Any]:
        launch, stop = self.launch, self.launch.stop
        unusual = (
            {"stop": f"SIG{stop.signal}, then SIGKILL after {format_duration(stop.grace_s)}"}
            if stop != Stop()
            else {}
        )
        lease = {"lease_s": launch.lease_s} if launch.lease_s != LEASE_S else {}
        return {"launcher": launch.launcher, "timeout_s": launch.timeout_s, **unusual, **lease}

    def execute(self, runner: Runner) -> Done:
        error = explain(self.launch, runner.launch(self.launch))
        return Done("failed" if error else "ok", error)


def _run(node: Node, scope: Scope) -> RunAction:
    return RunAction(scope.launch(lambda bound: Command(scope.read(node, Argv, bound))))


def _shell(node: Node, scope: Scope) -> RunAction:
    script = as_text(node.value)
    if found := _LIKE_A_TEMPLATE.search(script):
        scope.warn(
            f"{node.where}: shell text is never rendered, so {found[0]} stays as written; pass it through env"
        )
    # Without -e and pipefail, a script whose first line failed would still be reported as a success.
    command = Command(("bash", "-e", "-o", "pipefail", "-c", script))
    return RunAction(scope.launch(lambda bound: command))


RUN = Verb(Argv, _run, "A command as a list of words. No shell reads it.")
SHELL = Verb(
    Text, _shell, "Bash text, run with -e and pipefail. It is never a template: pass values through `env`."
)
