"""`free_space: {path: /scratch}` gives each host the output `free_gb`."""

from pydantic import Field

from clusterctl.plan.run import RunAction
from clusterctl.plan.verb import BoundRank, Command, Scope, Verb
from clusterctl.playbook.fields import Spec, Text
from clusterctl.playbook.nodes import Node

SCRIPT = 'gb=$(df -BG --output=avail -- "$1" | tr -dc 0-9); echo "free_gb=$gb" > "$CLUSTERCTL_OUTPUT"'


class FreeSpace(Spec):
    path: Text = Field(description="A folder on the host.")


def lower(node: Node, scope: Scope) -> RunAction:
    def command(rank: BoundRank) -> Command:
        path = scope.read(node, FreeSpace, rank).path
        return Command(("bash", "-e", "-o", "pipefail", "-c", SCRIPT, "free_space", path))

    return RunAction(scope.launch(command))


FREE_SPACE = Verb(FreeSpace, lower, "Measure the free space of a folder.")
