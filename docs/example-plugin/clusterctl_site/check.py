"""`health` fails a host on which $SCRATCH is set and cannot be written."""

import os
from collections.abc import Iterator

from clusterctl.checks.engine import Collected, HostCheck
from clusterctl.checks.host import LocalHost
from clusterctl.checks.policy import Policy
from clusterctl.model.health import HostFinding


def collect(host: LocalHost) -> tuple[str, bool] | None:
    folder = host.env.get("SCRATCH")
    return (folder, os.access(folder, os.W_OK)) if folder else None


def judge(found: tuple[str, bool], policy: Policy, collected: Collected) -> Iterator[HostFinding]:
    folder, writable = found
    if not writable:
        yield HostFinding("scratch", "error", f"{folder} cannot be written", action="inspect", fix="mount it")


SCRATCH = HostCheck(collect, judge)
