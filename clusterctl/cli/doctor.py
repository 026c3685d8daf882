"""doctor."""

import click

from clusterctl.checks.doctor import Examination, examine, examine_here
from clusterctl.cli.options import address_option, hosts_option
from clusterctl.cli.output import Terminal, json_option, print_json, status
from clusterctl.model.errors import InputError
from clusterctl.model.hosts import fold
from clusterctl.model.units import plural


@click.command("doctor")
@address_option
@hosts_option
@click.option("--local", is_flag=True, help="Check this process's host, limits and environment, without Ray.")
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@json_option
def doctor_command(address: str | None, hosts: str | None, local: bool, strict: bool, as_json: bool) -> int:
    """Find what would spoil a run, on every host, and say how to fix it. Exits 1 on errors.

    It checks the memlock and nofile limits that ranks inherit, /dev/shm, disk space, RDMA ports, NCCL's
    settings and nccl.conf, each accelerator's health, and that drivers, libraries and MPI match across hosts.
    It changes nothing. `health` also reads the kernel log and the ports' error counters.

    \b
    Examples:
      clusterctl doctor
      clusterctl doctor --hosts 'gpu[01-16]' --json
      clusterctl doctor --local
    """
    if local and (address or hosts):
        raise InputError("--local checks this host alone, so it takes neither --hosts nor --address")
    found = examine_here() if local else _examine_fleet(address, hosts)
    if as_json:
        print_json(found.document())
    else:
        _print(Terminal(), found)
    return int(bool(found.findings if strict else found.count("error")))


def _examine_fleet(address: str | None, hosts: str | None) -> Examination:
    from clusterctl.fleet.fleet import open_fleet
    from clusterctl.playbook.hosts import parse_hosts
    from clusterctl.store import new_run_id

    if hosts:
        parse_hosts(hosts)  # a mistake is reported before anything starts
    with open_fleet(address, run_id=new_run_id(), purpose="doctor") as fleet:
        return examine(fleet, hosts)


def _print(terminal: Terminal, found: Examination) -> None:
    for each in found.findings:
        terminal.line(
            status(each.severity),
            ": ",
            (fold(each.hosts), "bold"),
            f": {each.message} ",
            (f"[{each.rule}]", "dim"),
        )
        terminal.line(("  fix: ", "dim"), each.fix)
    errors, warnings = found.count("error"), found.count("warning")
    tally = (
        f"{plural(errors, 'error')}, {plural(warnings, 'warning')}"
        if found.findings
        else "nothing wrong found"
    )
    style = "red" if errors else "yellow" if warnings else "green"
    terminal.line(f"checked {fold(found.versions) or 'no host'}: ", (tally, style))
