"""`rollout`: make an artifact the live release of each host, in gated waves, always able to go back."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from clusterctl.deploy.hostwork import Asker, Prober, own_keys, read_each
from clusterctl.deploy.rollout import releases
from clusterctl.deploy.rollout.execution import Rollout, lock_destinations
from clusterctl.deploy.rollout.gate import Wave
from clusterctl.deploy.rollout.origin import FromBuild, FromPath, Target
from clusterctl.deploy.rollout.spec import RolloutSpec, split
from clusterctl.model import paths
from clusterctl.model.errors import ClusterctlError
from clusterctl.model.hosts import fold
from clusterctl.model.launch import Rank
from clusterctl.plan.verb import ByHost, Done, Runner, Scope, Verb
from clusterctl.playbook.nodes import Node

_SAME_EVERYWHERE = ("artifact", "waves", "soak", "compare", "on_failure", "keep")


class RolloutAction:
    ranks: Sequence[Rank] = ()

    def __init__(self, node: Node, scope: Scope) -> None:
        self._node, self._scope = node, scope
        keys, everyone = own_keys(node, "gate"), [host.name for host in scope.hosts]
        # The `rollout` namespace is made from the other keys, and these three may read it.
        self._specs = read_each(keys.without("python", "compat", "compare"), scope, RolloutSpec, same=())
        self.intos = {host: Path(spec.into) for host, spec in self._specs.items()}
        if scope.fleet and (home := {h: (s.into,) for h, s in self._specs.items() if s.into[0] == "~"}):
            self.intos |= Asker(scope.fleet)(paths.expand, home)
        whole = self._narrow(everyone, 1, 1)
        self._specs = read_each(keys, whole, RolloutSpec, same=_SAME_EVERYWHERE)
        self._spec = self._specs[everyone[0]]
        self._origin = (FromPath if self._spec.artifact is None else FromBuild)(node, scope, self._specs)
        self._prober = Prober(whole)
        self._done = self._up_to_date()
        self._waves = self._plan_waves([host for host in everyone if host not in self._done])
        # The gate is checked and shown even when no host needs it today.
        self._gate = [cell for wave in self._waves or self._plan_waves(everyone) for cell in wave.cells]

    def describe(self) -> Mapping[str, Any]:
        spec = self._spec
        return {
            **({"from": spec.from_} if spec.artifact is None else {"artifact": spec.artifact}),
            **({"version": spec.version} if spec.version else {}),
            "into": spec.into,
            **({"up_to_date": fold(self._done)} if self._done else {}),
            "waves": [fold(wave.hosts) for wave in self._waves],
            "soak_s": spec.soak,
            "on_failure": spec.on_failure,
            "compare": [rule.model_dump(exclude_defaults=True) for rule in spec.compare],
            "gate": self._gate,
        }

    def execute(self, runner: Runner) -> Done:
        with ExitStack() as stack:
            runner.progress("reading the artifact")
            ask = Asker(runner.fleet, runner.cancel)
            artifacts = self._origin.open(ask, self._prober, stack, planning=False)
            targets = {
                host: Target(self.intos[host], artifacts[host], self._origin.python(host), spec)
                for host, spec in self._specs.items()
            }
            stack.enter_context(lock_destinations(ask, self.intos, runner.say))
            # The check comes before the switch, and must see `current` as it will be after it.
            moves = {
                host: ([f"{each.spec.into}/current", f"{each.into}/current"], each.folder)
                for host, each in targets.items()
            }
            rollout = Rollout(runner, self._spec, targets)
            done = rollout.run(self._waves_for(rollout.ungated, runner), self._prober.moved(moves))
            if done.status == "ok" and any(
                each.manifest.has(releases.ENV_SCRIPT) for each in artifacts.values()
            ):
                runner.say(f"the artifact has its own {releases.ENV_SCRIPT}, so none was written")
            return done

    def _up_to_date(self) -> list[str]:
        """The hosts that need no wave. None does when the release cannot be known yet, as before a build."""
        earlier = (cell.action for cell in self._scope.earlier if isinstance(cell.action, RolloutAction))
        if not self._scope.fleet or any(each.intos.items() & self.intos.items() for each in earlier):
            return []
        ask, args = Asker(self._scope.fleet), {host: (into,) for host, into in self.intos.items()}
        with suppress(ClusterctlError), ExitStack() as stack:  # `execute` meets it again, and reports it
            live = {host: each.release for host, each in ask(releases.inspect, args, False).items()}
            if any(live.values()):
                artifacts = self._origin.open(ask, self._prober, stack, planning=True)
                same = {host: args[host] for host in args if live[host] == artifacts[host].manifest.release}
                return [host for host, found in ask(releases.inspect, same).items() if found.gated]
        return []

    def _waves_for(self, hosts: Sequence[str], runner: Runner) -> list[Wave]:
        """The planned waves. They differ only if something changed the hosts after the plan was made."""
        wanted, done = set(hosts), set(self._done)
        waves = [wave for planned in self._waves if (wave := planned.only(wanted))]
        if late := [host for host in hosts if host in done]:
            runner.warn(f"the files or the release on {fold(late)} changed after planning; adding waves")
        return waves + self._plan_waves(late, len(self._waves))

    def _plan_waves(self, hosts: Sequence[str], earlier: int = 0) -> list[Wave]:
        groups = split(hosts, self._spec.waves)
        count = earlier + len(groups)
        return [
            Wave(
                f"wave {number} of {count}",
                self._node,
                self._narrow(group, number, count),
                self._spec.compare,
            )
            for number, group in enumerate(groups, earlier + 1)
        ]

    def _narrow(self, hosts: Sequence[str], wave: int, waves: int) -> Scope:
        """The step on these hosts, with the template namespace `rollout`."""
        spaces = {
            host: {
                "name": self._specs[host].artifact
                or (self._scope.folder / str(self._specs[host].from_)).name,
                "version": self._specs[host].version or "",
                "into": str(self.intos[host]),
                "current": f"{self.intos[host]}/current",
                "wave": wave,
                "waves": waves,
                "hosts": hosts,
            }
            for host in hosts
        }
        return self._scope.narrow(
            [host for host in self._scope.hosts if host.name in spaces], rollout=ByHost(spaces)
        )


VERB = Verb(RolloutSpec, RolloutAction, "Make an artifact the live release of each host, in gated waves.")
