"""Write the command and playbook references from the code: `make docs`."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from clusterctl.cli.main import cli
from clusterctl.plan.verbs import typed_schema

NOTICE = "<!-- Written by `make docs`. Change the code, not this file. -->"
_TYPE_WORDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "mapping"}


def pages() -> dict[str, str]:
    return {"commands.md": commands(), "playbook-reference.md": playbook_reference()}


def commands() -> str:
    lines = ["# Commands", "", NOTICE, ""]
    lines += [
        "Exit statuses, `--json` and the environment are in [Getting started](getting-started.md#scripting)."
    ]
    for context in _leaves(
        click.Context(cli, info_name="clusterctl", terminal_width=100, **cli.context_settings)
    ):
        text = context.get_help()
        kept = [line for line in text.splitlines() if "Show this message and exit" not in line]
        lines += ["", f"## {context.command_path.removeprefix('clusterctl ')}", "", "```text", *kept, "```"]
    return "\n".join(lines) + "\n"


def _leaves(context: click.Context) -> Iterator[click.Context]:
    group = context.command
    if not isinstance(group, click.Group):
        yield context
        return
    for name in group.list_commands(context):
        if (command := group.get_command(context, name)) and not command.hidden:
            yield from _leaves(click.Context(command, parent=context, info_name=name))


def playbook_reference() -> str:
    schema = typed_schema()
    definitions = schema.pop("$defs")
    lines = ["# Playbook reference", "", NOTICE, ""]
    lines += [
        "[Playbooks](playbooks.md) explains the language.",
        "Any value but a name, `shell` or an included file may be a template.",
    ]
    shared = schema["properties"].keys() & definitions["Step"]["properties"].keys() - {"name", "steps"}
    modifiers = {key: value for key, value in schema["properties"].items() if key in shared}
    sections = {
        "Playbook": _without(schema, shared),
        "Step": _without(definitions["Step"], shared),
        "Modifiers": {"description": "Keys of a playbook, a group or a step.", "properties": modifiers},
    }
    pending = list(sections.items())
    for title, model in pending:  # it grows, so that a mapping comes after the first that uses it
        lines += ["", f"## {_title(title)}", "", inspect.cleandoc(model.get("description", "")), ""]
        lines += ["| key | value | default | meaning |", "|---|---|---|---|"]
        for key, field in model["properties"].items():
            default = field.get("default")
            shown = "" if default in (None, [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
            cells = (
                f"`{key}`",
                _type(field, definitions),
                "required" if key in model.get("required", ()) else shown,
            )
            lines.append("| " + " | ".join((*cells, _meaning(field, definitions))) + " |")
            new = dict.fromkeys(name for name in _models(field, definitions) if name not in dict(pending))
            pending += [(name, definitions[name]) for name in new]
    return "\n".join(lines) + "\n"


def _meaning(field: dict[str, Any], definitions: dict[str, Any]) -> str:
    """Pydantic leaves out a description that repeats its model's."""
    described = (
        field
        if "description" in field or "$ref" not in field
        else definitions[field["$ref"].rpartition("/")[2]]
    )
    return str(described.get("description", "")).replace("|", "\\|")


def _without(model: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return model | {"properties": {key: each for key, each in model["properties"].items() if key not in keys}}


def _title(name: str) -> str:
    return name.removesuffix("Spec")


def _models(schema: Any, definitions: dict[str, Any]) -> Iterator[str]:
    if isinstance(schema, dict) and "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        yield from [name] if "properties" in definitions[name] else _models(definitions[name], definitions)
    elif isinstance(schema, dict | list):
        for each in schema.values() if isinstance(schema, dict) else schema:
            yield from _models(each, definitions)


def _type(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if "properties" not in definitions[name]:
            return _type(definitions[name], definitions)
        return f"[{_title(name)}](#{_title(name).lower()})"
    if schema.get("title", "").islower():  # our own field types; pydantic's titles are capitalised
        return str(schema["title"])
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(
            dict.fromkeys(_type(each, definitions) for each in members if each.get("type") != "null")
        )
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return ", ".join(f"`{each}`" for each in choices)
    if schema.get("type") == "array":
        return "list" + (f" of {_type(schema['items'], definitions)}" if schema.get("items") else "")
    if isinstance(values := schema.get("additionalProperties"), dict):
        keys = _type(schema["propertyNames"], definitions) if "propertyNames" in schema else "names"
        return f"mapping of {keys} to {_type(values, definitions)}"
    kinds = schema.get("type", "any value")
    return " or ".join(_TYPE_WORDS.get(each, each) for each in ([kinds] if isinstance(kinds, str) else kinds))


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
