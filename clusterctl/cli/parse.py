"""`clusterctl parse`: judge benchmark logs from anywhere."""

from pathlib import Path

import click

from clusterctl.bench.logs import parse_log
from clusterctl.cli.output import Terminal, json_option, print_json
from clusterctl.cli.show import print_result
from clusterctl.export.documents import fields


@click.command("parse")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option("--collective", metavar="NAME", help="The collective of runs that do not name their own.")
@click.option(
    "--ranks",
    type=click.IntRange(1, 10**7),
    metavar="N",
    help="How many ranks should have taken part. hccl_test and OSU need it for a bus bandwidth.",
)
@json_option
def parse_command(logs: tuple[str, ...], collective: str | None, ranks: int | None, as_json: bool) -> int:
    """Read and judge the output of nccl-tests, rccl-tests, hccl_test, OSU, perftest or a built-in tool.

    Each run in a log gets a verdict: valid, unchecked (its data was not checked) or invalid, with the
    reasons. The exit status is 1 if any run is invalid. A LOG of - is standard input.

    \b
    Examples:
      clusterctl parse slurm-4711.out
      clusterctl parse hccl.log --collective all_reduce --ranks 8 --json
      zcat nightly.log.gz | clusterctl parse -
    """
    found = [
        (log, parse_log(Path("/dev/stdin" if log == "-" else log), collective=collective, ranks=ranks))
        for log in logs
    ]
    if as_json:
        print_json({"results": [fields(each) | {"log": log} for log, results in found for each in results]})
    else:
        terminal = Terminal()
        for log, results in found:
            for number, result in enumerate(results, 1):
                which = f"  run {number} of {len(results)}" if len(results) > 1 else ""
                terminal.line(("== ", "blue"), (log, "bold"), (which, "dim"))
                print_result(terminal, result)
    return int(any(result.verdict == "invalid" for _, results in found for result in results))
