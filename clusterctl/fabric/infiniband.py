"""What ibnetdiscover and iblinkinfo print. Both list a cable from each end, which shows if a file is cut."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from clusterctl.fabric.model import Cable, Fabric, NicPort, Rate, Switch
from clusterctl.model.errors import InputError
from clusterctl.model.units import plural


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_GUID, _NUMBER = "[0-9a-f]{1,16}", r"\d{1,6}"
_EXTERNAL = r"(?:\[ext \d+\])?"  # a chassis's own port number
_RECORD = _pattern(rf'(switch|ca|hca|rt)\s+\d+\s+"[SHR]-({_GUID})"(?:\s*#\s*"(.*)")?')
_LINK = _pattern(
    rf'\[({_NUMBER})\]{_EXTERNAL}\s*(?:\(({_GUID})\)\s*)?"[SHR]-({_GUID})"\[({_NUMBER})\]{_EXTERNAL}(.*)'
)
_RATE = _pattern(r"\b(\d{1,2})x\s*(FDR10|[SDQFEHNX]DR)\b")
_PORTS_END = rf"(SW|CA|RT)\s+\d+\s+({_NUMBER})\s+0x({_GUID})"
_PORTS_LINE = _pattern(rf"{_PORTS_END}\s+([^-']*)(?:- {_PORTS_END}\s+\( '(.*?)' - '(.*)' \)|'.*'|)$")
_HEADER = _pattern(rf"(?:switch:? 0x({_GUID})|ca:|router:)\s*(.*):$")
_PORT = rf"({_NUMBER})\s+({_NUMBER})\[[ \d]*\]"  # after its LID
_NEAR_END = _pattern(rf'(?:0x({_GUID})\s+(?:"(.*)"\s+)?)?{_PORT}\s*$')
_FAR_END = _pattern(rf'(?:0x({_GUID})\s+)?{_PORT}\s+"(.*)"\s*\((.*)\)$')
_LANE = _pattern(r"(\d{1,3}(?:\.\d+)?)\s+Gbps( \(FDR10\))?")
_SIGNALLING = {2: "SDR", 5: "DDR", 10: "QDR", 14: "FDR", 25: "EDR", 53: "HDR", 106: "NDR", 212: "XDR"}
_QUERY_FAILED = _pattern(r"bad status|timed out|failed|port not available")
_LONGEST_LINE = 1000

_MANAGED = _pattern(r"MF\d+;([^:]+):[^/]*(/[LS]\d+)?(?:/U1|(/U\d+))?")  # MF0;NAME:MODEL/L01/U1
_DEVICE = _pattern(r"HCA-\d+|(?:mlx\d|hfi1|mthca|qib|bnxt_re|irdma|ionic)_?\w+|(?:ib|roce)[a-z]*\d\w*")
_MODEL = _pattern(r"Mellanox|NVIDIA |ConnectX|InfiniHost|BlueField|QLogic|Voltaire|^MT\d{4}")
_INSIDE_A_SWITCH = _pattern(r"Aggregation Node")  # SHARP's
_LIKE_A_SWITCH = _pattern(r"^MF\d+;|switch|quantum|infiniscale|spine|leaf")
_USUAL_PORT_COUNTS = {12, 18, 24, 32, 36, 37, 40, 41, 64, 65, 72, 73, 80, 81, 128, 129, 144, 145}
_CUT = "the dump is cut short, or is a partial scan; save the whole output of ibnetdiscover or iblinkinfo"


class _End(NamedTuple):
    node: Hashable
    port: int


@dataclass(slots=True)
class _Seen:
    """A switch or an adapter."""

    description: str
    is_switch: bool
    guid: int | None = None


class _Dump:
    def __init__(self, source: str) -> None:
        self.source = source
        self.nodes: dict[Hashable, _Seen] = {}
        self.links: dict[_End, _End] = {}
        self.lines: dict[_End, int] = {}
        self.rates: dict[_End, Rate | None] = {}
        self.could_be: dict[_End, Rate] = {}
        self.inactive: set[_End] = set()
        self.port_guids: dict[_End, int] = {}
        self.failed_queries = 0

    def error(self, number: int, message: str, hint: str = _CUT) -> InputError:
        return InputError(message, where=f"{self.source}:{number}", hint=hint)

    def other_line(self, line: str) -> None:
        self.failed_queries += not line.startswith("#") and bool(_QUERY_FAILED.search(line))

    def link(self, number: int, near: _End, far: _End, rate: Rate | None) -> None:
        if self.links.setdefault(near, far) != far:
            raise self.error(number, "this port is listed twice, with two peers", "give one dump in a file")
        self.lines[near], self.rates[near] = number, rate

    def check_both_ends(self, ends: Iterable[_End]) -> None:
        for near in ends:
            if self.links.get(self.links[near]) != near:
                raise self.error(self.lines[near], "the other end of this cable is not in the file")

    def fabric(self) -> Fabric:
        switches = _switches({key: node for key, node in self.nodes.items() if node.is_switch})
        ends = {near: far for near, far in self.links.items() if near.node in switches}
        nics = self._nics([far for far in ends.values() if far.node not in switches])
        cables, done = [], set()
        for near, far in ends.items():
            if far not in done and (peer := switches.get(far.node) or nics.get(far)):
                done.add(near)
                rates = self.rates[near] or self.rates.get(far), self.could_be.get(near)
                active = self.inactive.isdisjoint((near, far))
                cables.append(Cable(switches[near.node], peer, str(near.port), str(far.port), *rates, active))
        if not cables:
            raise InputError("the dump has no cable to a switch", where=self.source, hint=_CUT)
        failed = "the dump reports queries that failed, so a switch or a NIC may be missing from it"
        return Fabric(self.source, cables, notes=(failed,) * bool(self.failed_queries))

    def _nics(self, ends: Sequence[_End]) -> dict[_End, NicPort]:
        """Hosts that share a name, such as an installer's default, cannot be told apart and get none."""
        ends = [end for end in ends if not _INSIDE_A_SWITCH.search(self.nodes[end.node].description)]
        ports = Counter((self.nodes[end.node].description, end.port) for end in ends)
        cabled = Counter(description for description, _ in ports)
        names = {description: _host_and_device(description) for description in cabled}
        ambiguous = {names[description][0] for (description, _), count in ports.items() if count > 1}
        nics = {}
        for index, end in enumerate(ends, 1):
            description, guid = self.nodes[end.node].description, self.port_guids.get(end)
            host, device = names[description]
            if host is None or host in ambiguous:
                nics[end] = NicPort(f"NIC {guid:#018x}" if guid else f"unnamed NIC {index}", None, guid)
            else:
                second = end.port > 1 and cabled[description] > 1
                nics[end] = NicPort(f"{device}:{end.port}" if second else device, host, guid)
        return nics


def _host_and_device(description: str) -> tuple[str | None, str]:
    host, *rest = description.split() or ["(none)"]
    device = next(filter(_DEVICE.fullmatch, rest), None)
    generic = host.lower().partition(".")[0] in ("localhost", "(none)") or _DEVICE.fullmatch(host)
    if generic or (not device and (len(rest) > 1 or _MODEL.search(description))):
        return None, ""
    return host, device or "".join(rest) or "nic"


def _switches(nodes: dict[Hashable, _Seen]) -> dict[Hashable, Switch]:
    """Unmanaged switches all have their model for a name, and get their GUID after it."""
    names = {}
    for key, node in nodes.items():
        managed = _MANAGED.fullmatch(node.description)
        names[key] = (
            "".join(filter(None, managed.groups())) if managed else " ".join(node.description.split())
        )
    counts = Counter(names.values())
    for key, name in names.items():
        if counts[name] > 1 or not name:
            names[key] = f"{name} {nodes[key].guid or 0:#018x}".strip()
    return {key: Switch(name, nodes[key].guid) for key, name in names.items()}


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip()[:_LONGEST_LINE]:
            yield number, line


def _rate(text: str) -> Rate | None:
    found = _RATE.search(text)
    return Rate(int(found[1]), found[2].upper()) if found else None


def read_ibnetdiscover(text: str, source: str) -> Fabric:
    dump, guid = _Dump(source), None
    for number, line in _numbered(text):
        if guid is not None and (found := _LINK.match(line)):
            near = _End(guid, int(found[1]))
            dump.link(
                number, near, _End(int(found[3], 16), int(found[4])), _rate(found[5].rpartition('"')[2])
            )
            if found[2]:
                dump.port_guids[near] = int(found[2], 16)
        elif found := _RECORD.match(line):
            guid = int(found[2], 16)
            kind, description = found[1].lower(), (found[3] or "").strip()
            dump.nodes[guid] = _Seen(
                f"a router {description}" if kind == "rt" else description, kind == "switch", guid
            )
        elif re.match(r'\[\d+\]\s*["(\[]', line):
            raise dump.error(number, "this line of ibnetdiscover's output is incomplete")
        else:
            dump.other_line(line)
    dump.check_both_ends(dump.links)
    return dump.fabric()


def read_ports(text: str, source: str) -> Fabric:
    """`ibnetdiscover --ports`."""
    dump = _Dump(source)
    for number, line in _numbered(text):
        if not (found := _PORTS_LINE.match(line)):
            if re.match(r"(SW|CA)\s+\d", line):
                raise dump.error(number, "this line of ibnetdiscover's output is incomplete")
            dump.other_line(line)
        elif found[5]:
            guid = int(found[3], 16)
            near = _End(guid, int(found[2]))
            dump.nodes[guid] = _Seen(found[8].strip(), found[1].upper() == "SW", guid)
            dump.port_guids[near] = guid
            dump.link(number, near, _End(int(found[7], 16), int(found[6])), _rate(found[4]))
    dump.check_both_ends(dump.links)
    return dump.fabric()


def read_iblinkinfo(text: str, source: str) -> Fabric:
    """With or without --line, --switches-only and --additional."""
    reader = _LinkInfo(source)
    for number, line in _numbered(text):
        if "==(" in line:
            reader.port(number, line)
        elif found := _HEADER.match(line):
            reader.header = _Seen(found[2].strip(), bool(found[1]), int(found[1], 16) if found[1] else None)
        else:
            reader.other_line(line)
    return reader.finish()


class _LinkInfo(_Dump):
    """A peer is known by its LID and description, or with --line by its GUID."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.header: _Seen | None = None
        self._peers: dict[Hashable, _Seen] = {}
        self._ports: Counter[Hashable] = Counter()  # how many each node lists, up or down

    def port(self, number: int, line: str) -> None:
        before, _, rest = line.partition("==(")
        state, _, after = rest.partition("==>")
        found = _NEAR_END.match(before)
        if not found or not after.endswith((")", '"')) or (found[2] is None and not self.header):
            raise self.error(number, "this line of iblinkinfo's output is incomplete")
        guid = int(found[1], 16) if found[1] else None
        node = self.header if self.header and found[2] is None else _Seen(found[2].strip(), False, guid)
        key = guid if found[2] is not None else (found[3], node.description)
        if self.nodes.setdefault(key, node).guid != node.guid:
            raise self.error(number, "two switches share a LID and a name", "use `iblinkinfo --line`")
        self._ports[key] += 1
        near = _End(key, int(found[4]))
        if guid:
            self.port_guids[near] = guid
        if not (peer := _FAR_END.match(after.strip())):
            self.other_line(after)
            return
        peer_guid, description = int(peer[1], 16) if peer[1] else None, peer[4].strip()
        far = _End(peer_guid or (peer[2], description), int(peer[3]))
        self._peers[far.node] = _Seen(description, False, peer_guid)
        if peer_guid:
            self.port_guids[far] = peer_guid
        self._rated(number, near, far, state, peer[5])

    def _rated(self, number: int, near: _End, far: _End, state: str, hint: str) -> None:
        """No adapter or switch of today has 12 lanes, so a hint of 12X is not believed."""
        lanes, speed = re.match(r"\s*(\d{1,2})X", state, re.IGNORECASE), _lane_speed(state)
        rate = Rate(int(lanes[1]), speed) if lanes and speed else None
        self.link(number, near, far, rate)
        if re.search(r"(?:Init\w*|Armed)/", state, re.IGNORECASE):
            self.inactive.add(near)
        wider = re.search(r"Could be ([248])X", hint, re.IGNORECASE)
        if rate and (wider or _lane_speed(hint)):
            self.could_be[near] = Rate(
                int(wider[1]) if wider else rate.lanes, _lane_speed(hint) or rate.speed
            )

    def finish(self) -> Fabric:
        for key, node in self.nodes.items():
            if isinstance(key, int):  # --line does not say what a node is
                node.is_switch = self._ports[key] > 2
        only_switches = all(node.is_switch for node in self.nodes.values())
        reached = Counter(far.node for far in self.links.values())

        def is_adapter(far: _End) -> bool:
            alone = reached[far.node] == 1 or (isinstance(far.node, tuple) and far.node[0] == "0")
            description = self._peers[far.node].description
            named = _DEVICE.search(description) or _INSIDE_A_SWITCH.search(description)
            return alone and far.port <= 2 and bool(named or not _LIKE_A_SWITCH.search(description))

        unlisted = {
            near
            for near, far in self.links.items()
            if far.node not in self.nodes and only_switches and is_adapter(far)
        }
        self.check_both_ends(near for near in self.links if near not in unlisted)
        *others, last = [self._ports[key] for key, node in self.nodes.items() if node.is_switch] or [0]
        ends_in_a_switch = any(node.is_switch for node in list(self.nodes.values())[-1:])
        if ends_in_a_switch and last not in _USUAL_PORT_COUNTS and last not in others:
            raise InputError(
                f"the last switch lists only {plural(last, 'port')}", where=self.source, hint=_CUT
            )
        self.nodes = self._peers | self.nodes
        fabric = self.fabric()
        alone = "the dump lists only one switch; if the fabric has more, the file is cut short"
        return replace(fabric, notes=(*fabric.notes, alone)) if only_switches and not others else fabric


def _lane_speed(text: str) -> str | None:
    found = _LANE.search(text)
    return found and ("FDR10" if found[2] else _SIGNALLING.get(int(float(found[1]))))
