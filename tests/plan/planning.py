"""Playbook text to an offline plan, in this process."""

import textwrap

from clusterctl.plan.offline import plan_offline
from clusterctl.plan.records import rank_records
from clusterctl.run.run import load


def write(folder, text, name="playbook.yaml"):
    path = folder / name
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def plan(folder, text, *settings, hosts="a,b", topology=None):
    return plan_offline(load(write(folder, text), settings), hosts, topology).cells


def ranks(cell):
    return rank_records(cell.action.ranks)
