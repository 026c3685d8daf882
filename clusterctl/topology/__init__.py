"""A host's topology as NCCL and RCCL see it.

Each name is imported when it is first used, and networkx only when a graph is: `topo exec` starts
once for every rank.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "bind": "binding",
    "discover": "discovery",
    "draw": "drawing",
    "Ceiling": "limits",
    "ceiling": "limits",
    "Finding": "lint",
    "lint_machine": "lint",
    "Gpu": "machine",
    "Machine": "machine",
    "Nic": "machine",
    "combine": "discovery",
    "graph": "links",
    "Paths": "paths",
    "from_xml": "xmlfile",
    "load": "xmlfile",
    "to_xml": "xmlfile",
}

if TYPE_CHECKING:
    from clusterctl.topology.binding import bind as bind
    from clusterctl.topology.discovery import combine as combine
    from clusterctl.topology.discovery import discover as discover
    from clusterctl.topology.drawing import draw as draw
    from clusterctl.topology.limits import Ceiling as Ceiling
    from clusterctl.topology.limits import ceiling as ceiling
    from clusterctl.topology.links import graph as graph
    from clusterctl.topology.lint import Finding as Finding
    from clusterctl.topology.lint import lint_machine as lint_machine
    from clusterctl.topology.machine import Gpu as Gpu
    from clusterctl.topology.machine import Machine as Machine
    from clusterctl.topology.machine import Nic as Nic
    from clusterctl.topology.paths import Paths as Paths
    from clusterctl.topology.xmlfile import from_xml as from_xml
    from clusterctl.topology.xmlfile import load as load
    from clusterctl.topology.xmlfile import to_xml as to_xml
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
