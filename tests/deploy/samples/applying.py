"""Applying the example playbooks, and finding things in what they report."""

import json

from tests.support import ROOT

PLAYBOOKS = ROOT / "playbooks"


def flags(**settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def apply(bed, playbook, hosts, expect=0, **settings):
    """The run as JSON, and what was printed for people."""
    done = bed.clusterctl("apply", playbook, "--hosts", hosts, "--json", *flags(**settings), expect=expect)
    return json.loads(done.stdout), done.stderr


def named(run, name):
    (step,) = [each for each in run["steps"] if each["name"] == name]
    return step
