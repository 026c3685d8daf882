"""`clusterctl validate`, `schema` and `init`."""

import shutil
from pathlib import Path
from typing import Any

import click

import clusterctl
from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.model.errors import InputError
from clusterctl.model.units import plural

EXAMPLE_FOLDERS = ("playbooks", "topology", "dashboards")


@click.command()
@click.argument("playbooks", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.set_option
@json_option
def validate_command(playbooks: tuple[Path, ...], settings: tuple[str, ...], as_json: bool) -> int:
    """Check playbooks for every mistake that shows without a cluster.

    \b
    Example:
      clusterctl validate playbooks/*.yaml
    """
    reports = [_validate(path, settings) for path in playbooks]
    for report in reports:
        if report["error"]:
            Terminal(stderr=True).line("error: ", report["error"], style="red")
        elif not as_json:
            unset = ", ".join(report["required_vars"])
            rest = f" as far as can be told without --set for {unset}" if unset else ""
            Terminal().line(f"{report['path']}: ", status("ok"), rest)
    if as_json:
        print_json({"playbooks": reports})
    return InputError.exit_code if any(report["error"] for report in reports) else 0


def _validate(path: Path, settings: tuple[str, ...]) -> dict[str, Any]:
    from clusterctl.run.apply import rehearse
    from clusterctl.run.run import load

    try:
        playbook = load(path, settings)
        if not playbook.unset_vars:
            rehearse(playbook)
    except InputError as error:
        return {"path": str(path), "ok": False, "error": str(error), "required_vars": []}
    return {"path": str(path), "ok": True, "error": None, "required_vars": playbook.unset_vars}


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="The schema is always JSON.")
def schema_command() -> None:
    """Print the playbook's JSON Schema, for completion and checking in an editor.

    \b
    Example:
      clusterctl schema > playbook.schema.json
    """
    from clusterctl.plan.verbs import json_schema

    print_json(json_schema())


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files that differ from the examples.")
@json_option
def init_command(folder: Path, force: bool, as_json: bool) -> None:
    """Write the example playbooks, topologies and dashboards into FOLDER (default: here).

    A file that is already there is kept.

    \b
    Example:
      clusterctl init my-cluster
    """
    package = Path(clusterctl.__file__).parent
    examples = (
        package / "examples" if (package / "examples").is_dir() else package.parent
    )  # a wheel, or a checkout
    written, kept = [], []
    for source in sorted(path for name in EXAMPLE_FOLDERS for path in (examples / name).rglob("*")):
        target = folder / source.relative_to(examples)
        if not source.is_file() or "__pycache__" in source.parts:
            continue
        if not target.exists() or (force and target.read_bytes() != source.read_bytes()):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
            written.append(str(target))
        elif target.read_bytes() != source.read_bytes():
            kept.append(str(target))
    terminal = Terminal(stderr=as_json)
    for name in kept:
        terminal.warn(f"kept {name}, which differs from the example; --force replaces it")
    terminal.line(
        f"wrote {plural(len(written), 'file')}; next: clusterctl apply {folder / 'playbooks/allreduce.yaml'}"
    )
    if as_json:
        print_json({"written": written, "kept": kept})
