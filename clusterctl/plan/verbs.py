"""The verbs, and the playbook's JSON Schema. A new verb is a module with a `Verb`, and a line here."""

from typing import Any

from pydantic import Field, create_model
from pydantic.json_schema import models_json_schema

from clusterctl.model.plugins import PluginTable
from clusterctl.plan.verb import Verb
from clusterctl.playbook.fields import STEP_LIST, Steps
from clusterctl.playbook.loading import GROUP, INCLUDE
from clusterctl.playbook.modifiers import Include, PlaybookKeys, StepKeys

VERBS = PluginTable[Verb](
    "clusterctl.verbs",
    {
        "run": "clusterctl.plan.run:RUN",
        "shell": "clusterctl.plan.run:SHELL",
        "script": "clusterctl.plan.files:SCRIPT",
        "copy": "clusterctl.plan.files:COPY",
        "fetch": "clusterctl.plan.files:FETCH",
        "bench": "clusterctl.bench.step:VERB",
        "health": "clusterctl.checks.steps:HEALTH",
        "inventory": "clusterctl.checks.steps:INVENTORY",
        "signoff": "clusterctl.checks.signoff:VERB",
        "burn": "clusterctl.checks.burn:VERB",
        "diagnose": "clusterctl.diagnose.step:VERB",
        "build": "clusterctl.deploy.build.step:VERB",
        "rollout": "clusterctl.deploy.rollout.step:VERB",
    },
)

_TEMPLATE = {"$ref": "#/$defs/Template"}


def typed_schema() -> dict[str, Any]:
    """As if there were no templates: what the reference is written from."""
    keys = {name: (verb.spec, verb.summary) for name, verb in VERBS.items()}
    keys[GROUP] = Steps, "A group of steps, which inherit its modifiers."
    keys[INCLUDE] = Include, "The steps of another file, as a group."
    fields: dict[str, Any] = {  # by alias, since a model has methods such as `copy`
        f"verb_{name}": (spec, Field(None, alias=name, description=summary))
        for name, (spec, summary) in keys.items()
    }
    step = create_model("Step", __base__=StepKeys, __doc__=StepKeys.__doc__, **fields)
    definitions = models_json_schema([(PlaybookKeys, "validation"), (step, "validation")])[1]["$defs"]
    definitions["Step"]["oneOf"] = [{"required": [name]} for name in keys]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **definitions.pop("PlaybookKeys"),
        "title": "clusterctl playbook",
        "$defs": definitions,
    }


def json_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _loosened(typed_schema())
    schema["$defs"]["Template"] = {"type": "string", "pattern": r"\{[{%]"}
    return schema


def _loosened(schema: Any) -> Any:
    """Let a template stand for any value, and give lists of steps their items."""
    if isinstance(schema, list):
        return [_loosened(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get(STEP_LIST):
        kept = {key: value for key, value in schema.items() if key != STEP_LIST}
        return kept | {"items": {"$ref": "#/$defs/Step"}, "minItems": 1}
    loose = {}
    for key, value in schema.items():
        if key == "properties":
            loose[key] = {name: _or_template(each) for name, each in value.items()}
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            loose[key] = _or_template(value)
        else:
            # Our tagged unions overlap once a template can be any member.
            loose["anyOf" if key == "oneOf" and "properties" not in schema else key] = _loosened(value)
    return loose


def _or_template(schema: dict[str, Any]) -> dict[str, Any]:
    loose: dict[str, Any] = _loosened(schema)
    if schema.get(STEP_LIST):
        return loose
    notes = {key: loose.pop(key) for key in ("description", "default") if key in loose}
    return notes | {"anyOf": [loose, _TEMPLATE]}
