"""Six test-bed hosts under three leaves, with real lldpd. Neighbours by name are on different leaves."""

import subprocess

from tests.bed import Bed
from tests.support import need_program, wait_until

LEAVES = {"leaf1": ("n1", "n4"), "leaf2": ("n2", "n5"), "leaf3": ("n3", "n6")}
_STANDS_FOR = {"leaf1": "n7", "leaf2": "n8", "leaf3": "n9"}
_SHAPE = "root tbf rate {} burst 64kb latency 50ms"


class LeafBed(Bed):
    """Three more hosts become the leaves, with eth0 as their uplink. The bed's own bridge is the spine."""

    def __init__(self):
        need_program("lldpd", "lldpcli")
        super().__init__(9)

    def start(self):
        for leaf, hosts in LEAVES.items():
            script = f"hostname {leaf}; ip address flush eth0"
            script += "; ip link add br0 up type bridge; ip link set eth0 master br0"
            for port, host in enumerate(hosts, 1):
                self._on_switch(f"ip link set {host} netns {self._inits[_STANDS_FOR[leaf]]}")
                script += f"; ip link set {host} name swp{port}; ip link set swp{port} master br0 up"
            self.run(_STANDS_FOR[leaf], ["sh", "-ec", script])
        settings = self.folder / "lldpd.conf"
        settings.write_text("configure lldp tx-interval 1\n")
        for host in self.hosts:
            self.popen(host, ["lldpd", "-d", "-O", settings], stderr=subprocess.DEVNULL)
        members = [host for hosts in LEAVES.values() for host in hosts]
        self.up(members)
        for host in members:
            wait_until(lambda host=host: "leaf" in self.run(host, ["lldpcli", "show", "neighbors"]).stdout)
        return self

    def shape(self, hosts="100mbit", **rates):
        """Every host sends at one rate, since the cores must not be what is measured. Others are by name."""
        for leaf, members in LEAVES.items():
            shape = _SHAPE.format(rates.get(leaf, "10gbit"))
            self.run(_STANDS_FOR[leaf], ["sh", "-ec", f"tc qdisc replace dev eth0 {shape}"])
            self._on_switch(f"tc qdisc replace dev {_STANDS_FOR[leaf]} {shape}")
            for host in members:
                self.throttle(host, rates.get(host, hosts))

    def ring_busbw(self, order):
        """A real ring all-reduce over the six hosts."""
        playbook = self.folder / "ring.yaml"
        playbook.write_text(f"""version: 1
steps:
  - name: ring
    ranks: {{per_host: 1{", order: fabric" * (order == "fabric")}}}
    env: {{MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM: ring}}
    bench: {{tool: mpi, sizes: 1M, iters: 3, warmup: 1}}
""")
        return self.clusterctl_json("apply", playbook)["steps"][0]["result"]["rows"][0]["busbw"]
