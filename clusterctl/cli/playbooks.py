"""`clusterctl validate`, `schema` and `init`."""

from pathlib import Path

import click

from clusterctl.cli import options
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.model.units import plural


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
    from clusterctl.run.playbooks import validate

    found = validate(playbooks, settings)
    for each in found.playbooks:
        if each.error:
            Terminal(stderr=True).line("error: ", each.error, style="red")
        elif not as_json:
            unset = ", ".join(each.required_vars)
            rest = f" as far as can be told without --set for {unset}" if unset else ""
            Terminal().line(f"{each.path}: ", status("ok"), rest)
    if as_json:
        print_json(found)
    return found.exit_code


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
    from clusterctl.run.playbooks import write_examples

    done = write_examples(folder, force=force)
    terminal = Terminal(stderr=as_json)
    for name in done.kept:
        terminal.warn(f"kept {name}, which differs from the example; --force replaces it")
    first = folder / "playbooks/allreduce.yaml"
    terminal.line(f"wrote {plural(len(done.written), 'file')}; next: clusterctl apply {first}")
    if as_json:
        print_json(done)
