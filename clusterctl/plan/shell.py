"""`shell`: bash text. It is never a template, so no value can become code; values reach it through `env`."""

import re

from clusterctl.plan.run import RunAction
from clusterctl.plan.verb import Command, Scope, Verb
from clusterctl.playbook.fields import Text
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.templates import as_text

_LIKE_A_TEMPLATE = re.compile(r"\{\{\s*(?:vars|matrix|host|rank|run|build)\.\w+\s*\}\}")


def lower(node: Node, scope: Scope) -> RunAction:
    script = as_text(node.value)
    if found := _LIKE_A_TEMPLATE.search(script):
        scope.warn(
            f"{node.where}: shell text is never rendered, so {found[0]} stays as written; pass it through env"
        )
    # Without -e and pipefail, a script whose first line failed would still be reported as a success.
    command = Command(("bash", "-e", "-o", "pipefail", "-c", script))
    return RunAction(scope.launch(lambda bound: command))


VERB = Verb(
    Text, lower, "Bash text, run with -e and pipefail. It is never a template: pass values through `env`."
)
