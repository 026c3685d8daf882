"""The verbs. A new one is a module that exports VERB, and a line here."""

import importlib
from typing import Any

from clusterctl.plan.verb import Verb

MODULES = {
    "run": "clusterctl.plan.run",
    "shell": "clusterctl.plan.shell",
    "bench": "clusterctl.bench.step",
    "build": "clusterctl.deploy.build.step",
    "rollout": "clusterctl.deploy.rollout.step",
}
NAMES = tuple(MODULES)


def verb(name: str) -> Verb:
    found: Verb = importlib.import_module(MODULES[name]).VERB
    return found


def _spec(name: str) -> Any:
    return lambda: verb(name).spec


SPECS = {name: _spec(name) for name in NAMES}
