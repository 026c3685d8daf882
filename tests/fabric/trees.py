"""Made-up InfiniBand fabrics, written as ibnetdiscover prints them, which ibsim also loads."""

import re
from collections import defaultdict

from clusterctl.fabric.lint import lint
from clusterctl.fabric.sources import parse_fabric


class FatTree:
    """Groups of hosts with a leaf for each rail. `cables` maps a lower end to its upper end and its rate.

    With several pods, each has its own spines, under two cores.
    """

    def __init__(self, groups=3, size=6, rails=2, spines=2, parallel=2, pods=1):
        self.cables = {}
        ports = defaultdict(int)

        def up(lower, port, upper):
            ports[upper] += 1
            self.cables[lower, port] = upper, ports[upper], "4xHDR"

        for group in range(groups):
            pod = group * pods // groups
            for rail in range(rails):
                leaf = f"leaf{group}-{rail}"
                for index in range(size):
                    up(f"node{group * size + index} mlx5_{rail}", 1, leaf)
                for index in range(spines * parallel):
                    up(leaf, size + 3 + index, f"spine{pod * spines + index // parallel}")
        for spine in range(pods * spines if pods > 1 else 0):
            for core in range(2):
                up(f"spine{spine}", ports[f"spine{spine}"] + 1 + core, f"core{core}")
        self._numbers = {}
        self.text()

    def swap(self, first, second):
        self.cables[first], self.cables[second] = self.cables[second], self.cables[first]
        return self

    def unplug(self, *ends):
        for end in ends:
            del self.cables[end]
        return self

    def slow(self, end, rate):
        self.cables[end] = *self.cables[end][:2], rate
        return self

    def plug(self, lower, upper, rate="4xHDR"):
        self.cables[lower] = *upper, rate
        return self

    def guid(self, name):
        return 0xA0B0C00000000000 + 16 * self._numbers.setdefault(name, len(self._numbers) + 1)

    def text(self, describe=lambda name: name):
        ports = defaultdict(dict)
        for (lower, port), (upper, upper_port, rate) in self.cables.items():
            ports[lower][port], ports[upper][upper_port] = (upper, upper_port, rate), (lower, port, rate)

        def node(name):
            return f'"{"H" if " " in name else "S"}-{self.guid(name):016x}"'

        def port_guid(name, port):
            return f"({self.guid(name) + port:x}) " * (" " in name)

        lines = ["#", "# Topology file: made up", "#"]
        for name in sorted(ports, key=lambda name: " " in name):
            kind, key, count = ("Ca", "ca", 1) if " " in name else ("Switch", "switch", 36)
            lines += ["", "vendid=0x2c9", "devid=0x1", f"{key}guid={self.guid(name):#x}"]
            lines.append(f'{kind}\t{max(count, *ports[name])} {node(name)}\t\t# "{describe(name)}"')
            lines += [
                f"[{port}]{port_guid(name, port)}\t{node(peer)}[{at}]{port_guid(peer, at)}\t\t"
                f'# {"lid 0 lmc 0 " * (" " in name)}"{describe(peer)}" lid 0 {rate}'
                for port, (peer, at, rate) in sorted(ports[name].items())
            ]
        return "\n".join([*lines, ""])

    def fabric(self, **options):
        return parse_fabric(self.text(**options), "made-up")


def nic(host, rail):
    return f"node{host} mlx5_{rail}", 1


def found(fabric, older=None):
    """Such as "error slow-link node1 leaf0-0"."""
    return {" ".join([each.severity, each.rule, *each.parts]) for each in lint(fabric, older)}


def faulty():
    tree = FatTree().swap(nic(1, 0), nic(1, 1)).unplug(nic(8, 1), ("leaf2-0", 10))
    return tree.slow(nic(14, 0), "1xHDR").slow(("leaf1-1", 12), "4xEDR")


FAULTS = {
    "error crossed-rails node1 leaf0-1 leaf0-0",
    "error missing-link node8 leaf1-1",
    "error uneven-uplinks leaf2-0 spine0",
    "error slow-link node14 leaf2-0",
    "error slow-link leaf1-1 spine1",
}


def example():
    """The dump of docs/fabric.svg. To draw it again:

    python -m tests.fabric.trees > fabric.txt && clusterctl fabric draw fabric.txt -o docs/fabric.svg
    """
    tree = FatTree(groups=2, size=20, rails=4, spines=4).swap(nic(5, 1), nic(5, 2))
    tree.slow(nic(33, 0), "1xHDR").unplug(("leaf1-2", 27))
    return tree.text(lambda name: re.sub(r"node(\d+)", lambda host: f"gpu{int(host[1]) + 1:02}", name))


if __name__ == "__main__":
    print(example(), end="")
