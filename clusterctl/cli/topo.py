"""`clusterctl topo`: the topology manager."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from clusterctl import topology
from clusterctl.cli import topo_show
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.cli.topo_check import diff_command, lint_command
from clusterctl.model.binding import BindPolicy
from clusterctl.model.errors import InputError, WorkError
from clusterctl.model.paths import short_hostname
from clusterctl.topology.machine import MAX_RANKS, Machine
from clusterctl.topology.paths import View
from clusterctl.topology.summary import Summary, assumptions, bindings_document

_file_argument = click.argument("file", required=False, type=click.Path(path_type=Path))
_live_option = click.option("--live", is_flag=True, help="Fill FILE in from this host, as NCCL would.")
_output_option = click.option(
    "-o", "--output", type=click.Path(path_type=Path, dir_okay=False), help="Write here, not to stdout."
)
_RANKS = click.IntRange(1, MAX_RANKS)


def _policy_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--hide-gpus", is_flag=True, help="Show each rank its own GPU alone."),
        click.option(
            "--nics",
            metavar="PATTERNS",
            help="NICs to choose from, such as 'mlx5_*,^mlx5_2'; '' sets no NCCL_IB_HCA.",
        ),
        click.option(
            "--memory",
            type=click.Choice(["preferred", "bind", "none"]),
            default="preferred",
            show_default=True,
            help="Prefer the node's memory, insist on it, or set no policy.",
        ),
        click.option(
            "--cpus",
            type=click.Choice(["share", "node", "none"]),
            default="share",
            show_default=True,
            help="A rank's own share of its node's cores, the whole node, or no affinity.",
        ),
    ):
        command = option(command)
    return command


def _policy(nics: str | None, **choices: Any) -> BindPolicy:
    patterns = None if nics is None else tuple(filter(None, map(str.strip, nics.split(","))))
    return BindPolicy(nics=patterns, **choices)


def _machine(file: Path | None, live: bool = False) -> Machine:
    if file is None:
        return topology.discover()
    machine = topology.load(file)
    return topology.combine(machine, topology.discover()) if live else machine


def _emit(text: str, output: Path | None) -> None:
    if output is None or str(output) == "-":
        click.echo(text.encode(), nl=False)
        return
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write the file: {error.strerror}", where=str(output)) from None
    Terminal(stderr=True).line(f"wrote {output}")


@click.group("topo")
def topo_command() -> None:
    """Show, bind, lint, compare and draw a host's topology, as NCCL and RCCL see it.

    FILE is an NCCL or RCCL topology file, a full dump or a cloud skeleton. Without one, this host.

    \b
    Examples:
      clusterctl topo show
      clusterctl topo bind topology/nvlink-8gpu.xml
      mpirun -np 8 clusterctl topo exec -- ./all_reduce_perf -b 8 -e 1G -f 2
    """


topo_command.add_command(lint_command)
topo_command.add_command(diff_command)


@topo_command.command("show")
@_file_argument
@click.option(
    "--view",
    type=click.Choice(["raw", "effective", "pci"]),
    default="raw",
    show_default=True,
    help="Physical paths; those after P2P, GPUDirect and PXN rerouting; or PCIe alone.",
)
@_live_option
@json_option
def show_command(file: Path | None, view: View, live: bool, as_json: bool) -> None:
    """Print the tree, the paths and the all-reduce ceiling.

    \b
    Examples:
      clusterctl topo show
      clusterctl topo show topology/nvlink-8gpu.xml --view effective
    """
    summary = Summary(_machine(file, live), view)
    if as_json:
        print_json(summary.document())
    else:
        topo_show.print_summary(summary, Terminal())


@topo_command.command("bind")
@_file_argument
@click.option("--ranks", type=_RANKS, help="Ranks on the host. Default: one for each GPU; without any, two.")
@_policy_options
@_live_option
@json_option
def bind_command(file: Path | None, ranks: int | None, live: bool, as_json: bool, **policy: Any) -> None:
    """Print each rank's GPU, CPUs, memory and NICs, and why.

    \b
    Examples:
      clusterctl topo bind --ranks 2
      clusterctl topo bind topology/pcie-8gpu.xml --cpus node --memory bind
    """
    machine = _machine(file, live)
    bound = topology.bind(machine, ranks or len(machine.gpus) or 2, _policy(**policy))
    if as_json:
        print_json(bindings_document(machine, bound))
    else:
        topo_show.print_bindings(Terminal(), bound.bindings, assumptions(machine))
    for warning in bound.warnings:
        Terminal(stderr=True).warn(warning)


@topo_command.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--topology", "file", type=click.Path(path_type=Path), help="Lay this file over the host.")
@click.option("--ranks", type=_RANKS, help="Ranks on this host, where the launcher does not say.")
@_policy_options
@click.option("-v", "--verbose", is_flag=True, help="Print what the kernel granted, on stderr.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_command(
    file: Path | None, ranks: int | None, verbose: bool, command: tuple[str, ...], **policy: Any
) -> None:
    """Bind this rank and become COMMAND, under mpirun, srun or torchrun.

    \b
    Examples:
      mpirun -np 8 clusterctl topo exec -- ./all_reduce_perf -b 8 -e 1G -f 2
      srun --ntasks-per-node 8 clusterctl topo exec -v -- python train.py
      torchrun --nproc-per-node 8 --no-python clusterctl topo exec -- python train.py
    """
    from clusterctl.topology.wrapper import wrap

    wrapped = wrap(topology.load(file) if file else None, _policy(**policy), ranks)
    terminal = Terminal(stderr=True)
    for warning in wrapped.warnings:
        terminal.warn(warning)
    if verbose:
        terminal.line(f"{short_hostname()}: {wrapped.summary}")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores both, and that would outlive exec
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, wrapped.env)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot run '{command[0]}': {getattr(error, 'strerror', error)}") from None


@topo_command.command("draw")
@_file_argument
@_output_option
@click.option(
    "--ranks", type=click.IntRange(0, MAX_RANKS), help="Ranks to bind and draw. Default: one for each GPU."
)
@_policy_options
@_live_option
def draw_command(
    file: Path | None, output: Path | None, ranks: int | None, live: bool, **policy: Any
) -> None:
    """Draw NUMA nodes, switches, GPUs, NICs and bindings as an SVG.

    \b
    Examples:
      clusterctl topo draw -o host.svg
      clusterctl topo draw topology/xgmi-16gpu.xml --ranks 0 -o links.svg
    """
    machine = _machine(file, live)
    count = len(machine.gpus) if ranks is None else ranks
    bindings = topology.bind(machine, count, _policy(**policy)).bindings if count else ()
    _emit(topology.draw(machine, bindings), output)


@topo_command.command("discover")
@click.argument("skeleton", required=False, type=click.Path(path_type=Path))
@_output_option
@json_option
def discover_command(skeleton: Path | None, output: Path | None, as_json: bool) -> None:
    """Write this host's topology as XML for NCCL_TOPO_FILE, filling in SKELETON if given.

    \b
    Examples:
      clusterctl topo discover -o host.xml
      clusterctl topo discover topology/cloud-skeleton.xml -o host.xml
    """
    from clusterctl.topology.lint import as_document, lint_files

    machine = _machine(skeleton, live=True)
    assert machine.state
    text = topology.to_xml(machine)
    for finding in lint_files([as_document(text.encode(), "the topology")]):
        if finding.rule == "parser-limit":
            hint = "NCCL_TOPO_DUMP_FILE writes only the devices that a job uses"
            raise WorkError(
                f"{machine.library} could not load this host's topology: {finding.message}", hint=hint
            )
    warnings = (*machine.state.warnings, *machine.state.notes)
    for warning in warnings:
        Terminal(stderr=True).warn(warning)
    if not as_json or (output and str(output) != "-"):
        _emit(text, output)
    if as_json:
        print_json({**Summary(machine, "raw").document(), "xml": text})
