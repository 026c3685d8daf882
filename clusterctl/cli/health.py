"""health and inventory."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from clusterctl.checks import engine, health
from clusterctl.checks.policy import site_policy
from clusterctl.cli.options import DURATION, address_option, hosts_option, push_option, textfile_option
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.model.errors import InputError
from clusterctl.model.health import HostHealth, HostInventory
from clusterctl.model.paths import write_file

_local_option = click.option("--local", is_flag=True, help="This host alone, without Ray.")


@click.command("health")
@click.argument("files", nargs=-1, type=click.Path(path_type=Path, allow_dash=True))
@address_option
@hosts_option
@_local_option
@click.option("--from", "saved", is_flag=True, help="Judge the saved output in FILES, with no cluster.")
@click.option("--drain", is_flag=True, help="Drain the hosts that fail.")
@click.option("--mute", multiple=True, metavar="CHECK[:DEVICE]", help="Do not count this check.")
@click.option("--threshold", "thresholds", multiple=True, metavar="NAME=VALUE", help="Change a threshold.")
@click.option(
    "--deadline", "deadline_s", type=DURATION, help="How long a vendor's tool may take. Default: 20s."
)
@push_option
@textfile_option
@json_option
def health_command(
    files: tuple[Path, ...],
    address: str | None,
    hosts: str | None,
    local: bool,
    saved: bool,
    drain: bool,
    mute: tuple[str, ...],
    thresholds: tuple[str, ...],
    deadline_s: float | None,
    push: str | None,
    textfile: Path | None,
    as_json: bool,
) -> int:
    """Find hardware faults, and the least repair that works. Exits 1 if a host failed or is unknown.

    It reads GPUs and NPUs, RDMA ports and the kernel log, and compares like hosts. With --from, it judges
    the saved output of nvidia-smi -q, dmesg, journalctl, ibstat, amd-smi, rocm-smi or npu-smi.

    \b
    Examples:
      clusterctl health --hosts 'gpu[01-16]' --drain
      clusterctl health --local --mute pcie:0000:3b:00.0
      clusterctl health --from nvidia-smi.xml dmesg.txt
    """
    _check_flags(bool(files), local, saved, bool(address or hosts is not None or drain))
    changed = dict(each.partition("=")[::2] for each in thresholds)
    policy = health.check_mutes(site_policy(changed, mute, deadline_s))
    terminal, after = Terminal(stderr=as_json), list[str]()
    if saved:
        from clusterctl.checks.files import judge_files

        found = judge_files(files, policy)
    elif local:
        found = health.check_here(policy, remember=True)
    else:
        from clusterctl.checks.steps import check_cluster
        from clusterctl.export.outputs import Exports

        exports = Exports(push, textfile)
        exports.check()
        found = check_cluster(address, hosts, policy, drain, after.append)
        after += exports.publish()
    if as_json:
        print_json({"hosts": found})
    else:
        _print_health(terminal, found)
    for line in after:
        terminal.line(line)
    return int(any(map(health.is_bad, found)))


def _check_flags(has_files: bool, local: bool, saved: bool, needs_cluster: bool) -> None:
    if saved != has_files:
        raise InputError("give saved output as `--from FILE...`, and hosts as `--hosts HOSTS`")
    if local and saved:
        raise InputError("give either --local or --from")
    if (local or saved) and needs_cluster:
        raise InputError("--local and --from use no cluster, so leave out --hosts, --address and --drain")
    sources = map(click.get_current_context().get_parameter_source, ("push", "textfile"))
    if (local or saved) and click.core.ParameterSource.COMMANDLINE in sources:
        raise InputError("--local and --from store no run, so there are no metrics for --push or --textfile")


def _print_health(terminal: Terminal, hosts: Sequence[HostHealth]) -> None:
    remarks: dict[tuple[str, str], list[str]] = defaultdict(list)
    by_status: dict[str, list[str]] = defaultdict(list)
    for each in hosts:
        by_status[each.status].append(each.host)
        for why, names in health.unread_by_reason(each).items():
            remarks["not read", f"{', '.join(names)}: {why}"].append(each.host)
        for note in each.notes:
            remarks["note", note].append(each.host)
    for finding, names in health.folded_findings(hosts).items():
        text = f": {engine.describe(finding)} "
        terminal.line(
            status(finding.severity),
            ": ",
            (engine.fold_names(names), "bold"),
            text,
            (f"[{finding.check}]", "dim"),
        )
        terminal.line((f"  {finding.action}: ", "dim"), engine.advice(finding))
    for (kind, text), names in remarks.items():
        terminal.line(
            f"{kind}: {engine.fold_names(names)}: {text}", style="dim" if kind == "note" else "yellow"
        )
    for word in (word for word in ("ok", "warning") if word in by_status):
        terminal.line(status(word), f": {engine.fold_names(by_status[word])}")
    for line in health.bad_hosts(hosts):
        terminal.line(line, style="red")


@click.command("inventory")
@address_option
@hosts_option
@_local_option
@click.option(
    "--csv",
    "csv_file",
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write a row for each part, with its serial number. Without FILE, print them.",
)
@json_option
def inventory_command(
    address: str | None, hosts: str | None, local: bool, csv_file: str | None, as_json: bool
) -> int:
    """List each host's CPUs, memory, accelerators, disks and NICs. Exits 1 if something was not read.

    \b
    Examples:
      clusterctl inventory
      clusterctl inventory --hosts rack=a --csv rack-a.csv
    """
    from clusterctl.checks import inventory

    if local and (address or hosts is not None):
        raise InputError("--local lists this host alone, so it takes neither --hosts nor --address")
    if as_json and csv_file == "-":
        raise InputError("--json and --csv cannot both print; give --csv a file")
    found = inventory.inventory_here() if local else inventory.inventory_of_cluster(address, hosts)
    if csv_file:
        from clusterctl.export.csv import table_to_csv

        text = table_to_csv(inventory.COLUMNS, inventory.rows(found))
        click.echo(text, nl=False) if csv_file == "-" else write_file(Path(csv_file), text)
    if as_json:
        print_json({"hosts": found})
    elif csv_file != "-":
        _print_inventory(Terminal(), found)
    return int(any(each.why_unread for each in found))


def _print_inventory(terminal: Terminal, hosts: Sequence[HostInventory]) -> None:
    from clusterctl.checks.inventory import like_hosts

    for names, counts in like_hosts(hosts):
        terminal.line(engine.fold_names(names), style="bold")
        rows = [
            [
                text or "-"
                for text in (each.kind, str(count), each.model, each.size, each.driver, each.firmware)
            ]
            for each, count in counts.items()
        ]
        terminal.table(("part", ">count", "model", "size", "driver", "firmware"), rows, indent=2)
    for each in hosts:
        for name, why in each.why_unread.items():
            terminal.line(f"not read: {each.host}: {name}: {why}", style="yellow")
    terminal.line("--csv and --json list each part with its serial number.", style="dim")
