"""`run`: a command as a list of words, with no shell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clusterctl.model.launch import Launch, Rank
from clusterctl.plan.failure import explain
from clusterctl.plan.verb import Command, Done, Runner, Scope, Verb
from clusterctl.playbook.fields import Argv
from clusterctl.playbook.nodes import Node


@dataclass(frozen=True, slots=True)
class RunAction:
    launch: Launch

    @property
    def ranks(self) -> Sequence[Rank]:
        return self.launch.ranks

    def describe(self) -> Mapping[str, Any]:
        return {"launcher": self.launch.launcher, "timeout_s": self.launch.timeout_s}

    def execute(self, runner: Runner) -> Done:
        error = explain(self.launch, runner.launch(self.launch))
        return Done("failed" if error else "ok", error)


def lower(node: Node, scope: Scope) -> RunAction:
    return RunAction(scope.launch(lambda bound: Command(scope.read(node, Argv, bound))))


VERB = Verb(Argv, lower, "A command as a list of words. No shell reads it.")
