"""Playbooks run in this process: the real planner, runner, store, agents and ranks, and no Ray."""

import threading
from types import SimpleNamespace

import pytest

from clusterctl.plan.hosts import LiveInventory
from clusterctl.playbook.hosts import parse_hosts
from clusterctl.run.execution import Execution
from clusterctl.run.listener import Listener
from clusterctl.run.run import Options, Run, _new_record, known_secrets, load
from clusterctl.store import Store
from tests.fleet.local import LocalAgents
from tests.plan.planning import write


class Heard(Listener):
    def __init__(self):
        self.lines = []
        self.say = self.warn = self.lines.append


@pytest.fixture
def agents():
    agents = LocalAgents()
    yield agents
    agents.close()


@pytest.fixture
def play(agents, tmp_path):
    """Shell text sees its host's name as $HOST, and the test's folder as $DIR."""

    def play(text, hosts="n[1-3]", *, cancel=None, dead=(), skip_unreachable=False):
        path = write(tmp_path, text)
        path.write_text(f'env: {{HOST: "{{{{ host.name }}}}", DIR: {tmp_path}}}\n' + path.read_text())
        playbook, heard = load(path), Heard()
        record = _new_record(playbook, "apply")
        fleet = agents.fleet("n1", "n2", "n3", "n4", "n5", run_id=record.id, dead=dead)
        inventory = LiveInventory(fleet, hosts and parse_hosts(hosts), skip_unreachable=skip_unreachable)
        with Store() as store:
            secrets = known_secrets(playbook)
            execution = Execution(fleet, store, record.id, heard, secrets, cancel or threading.Event())
            with Run(record, playbook, Options(), inventory, execution) as run:
                plan = run.planner.plan()
                run.run(plan.cells)
                run.finish("ok")
            steps = store.get(record.id).steps
        return SimpleNamespace(
            steps=steps, said="\n".join((*plan.warnings, *heard.lines)), brief=brief(steps)
        )

    return play


def brief(steps):
    return [f"{step.name} {step.status} {','.join(step.hosts)}".strip() for step in steps]
