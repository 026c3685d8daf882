"""Connect this process to a Ray cluster, or to one of its own. Nothing else initialises Ray.

For those who build on it:
- Import ray only inside `connect`'s block. The job's namespace is fixed, so named actors are
  found again by the next run.
- Nodes offer no CPUs: give an actor `num_cpus=0` and a NodeAffinitySchedulingStrategy on
  `Member.node_id`. Give it no `runtime_env`: our nodes have no helper to set one up.
- In an agent, `fleet.agent.environment.user_environ()` is what ranks start from: what the user had at `up`
  or `join`, or in the embedded controller, without any RAY_ or CLUSTERCTL_ variable or the token.
  `paths.home()` and `paths.runtime_dir()` are there what they were for that command.
- Ray's processes have a session of their own, so Ctrl-C reaches only us, and our signal handlers stay.
  When a node stops, whatever descends from it has five seconds to end, and is then killed.
"""

from clusterctl.fleet.cluster.connection import Cluster, connect, shared_state
from clusterctl.fleet.cluster.members import Member

__all__ = ["Cluster", "Member", "connect", "shared_state"]
