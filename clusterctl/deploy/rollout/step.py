"""`rollout`: make an artifact the live release of each host, in gated waves, always able to go back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from clusterctl.deploy.hostwork import Setting, holding, own_keys, read_each
from clusterctl.deploy.rollout import envscript, releases, waves
from clusterctl.deploy.rollout.execution import Rollout
from clusterctl.deploy.rollout.gate import Gate
from clusterctl.deploy.rollout.origin import FromBuild, FromPath, Origin
from clusterctl.deploy.rollout.spec import RolloutSpec
from clusterctl.deploy.rollout.staging import Target
from clusterctl.fleet.files.transfer import on_hosts
from clusterctl.model import paths
from clusterctl.model.hosts import fold
from clusterctl.model.launch import LEASE_S, Rank
from clusterctl.plan.verb import Done, Runner, Scope, Verb
from clusterctl.playbook.nodes import Node

LOCK_WAIT_S = LEASE_S + 5  # long enough for the locks of a killed controller to lapse
_SAME_EVERYWHERE = ("artifact", "waves", "soak", "compare", "on_failure", "keep")


class RolloutAction:
    ranks: Sequence[Rank] = ()

    def __init__(self, node: Node, scope: Scope) -> None:
        self._node, self._scope = node, scope
        self._specs = read_each(own_keys(node, "gate"), scope, RolloutSpec, same=_SAME_EVERYWHERE)
        self._spec = next(iter(self._specs.values()))
        self._origin: Origin = (FromPath if self._spec.artifact is None else FromBuild)(
            node, scope, self._specs
        )
        self._setting = Setting(scope)
        self._waves = waves.split(list(self._specs), self._spec.waves)
        self._gates = [self._gate(hosts, ()) for hosts in self._waves]

    def _gate(self, hosts: Sequence[str], measurable: Sequence[str]) -> Gate:
        return Gate(self._node, self._scope, self._spec.compare, hosts, measurable)

    def describe(self) -> Mapping[str, Any]:
        spec = self._spec
        return {
            **({"from": spec.from_} if spec.artifact is None else {"artifact": spec.artifact}),
            "into": spec.into,
            "waves": [fold(hosts) for hosts in self._waves],
            "soak_s": spec.soak,
            "on_failure": spec.on_failure,
            "compare": [rule.model_dump(exclude_defaults=True) for rule in spec.compare],
            "gate": [cell for gate in self._gates for cell in gate.cells],
        }

    def execute(self, runner: Runner) -> Done:
        with ExitStack() as stack:
            artifacts = self._origin.open(runner, self._setting, stack)
            intos = on_hosts(
                runner.fleet, paths.expand, {host: (spec.into,) for host, spec in self._specs.items()}
            )
            targets = {
                host: Target(intos[host], artifacts[host], self._origin.python(host), spec.compat)
                for host, spec in self._specs.items()
            }
            by_lock = defaultdict(list)
            names = on_hosts(
                runner.fleet, releases.lock_name, {host: (each.into,) for host, each in targets.items()}
            )
            for host, name in names.items():
                by_lock[name].append(host)
            for name, hosts in sorted(by_lock.items()):
                what = f"another rollout into {targets[hosts[0]].into}"
                stack.enter_context(holding(runner, hosts, name, LOCK_WAIT_S, what))
            # The check comes before the switch, and must see `current` as it will be after it.
            setting = self._setting.moved(
                {
                    host: ([f"{self._specs[host].into}/current", f"{each.into}/current"], each.folder)
                    for host, each in targets.items()
                }
            )
            done = Rollout(runner, self._spec, targets).run(setting, self._gate)
            if done.status == "ok" and any(each.manifest.has(envscript.NAME) for each in artifacts.values()):
                runner.say(f"the artifact has its own {envscript.NAME}, so none was written")
            return done


VERB = Verb(RolloutSpec, RolloutAction, "Make an artifact the live release of each host, in gated waves.")
