"""Well-formed XML that the libraries' own parser refuses, or cannot hold."""

import re
from collections import Counter
from collections.abc import Iterator

from clusterctl.model.text import sniff_encoding
from clusterctl.topology.element import CHILDREN, Element
from clusterctl.topology.lint.rules import Fault

MAX_ATTRIBUTES = 16
MAX_TEXT = 253

_TOKEN = re.compile(
    r"""(?P<comment><!--.*?-->)|(?P<cdata><!\[CDATA\[.*?]]>)|(?P<prolog><\?.*?\?>|<![^>]*>)"""
    r"""|(?P<tag><(?:[^>"']++|"[^"]*+"|'[^']*+')*+>)|(?P<text>[^<]+)""",
    re.DOTALL,
)
_VALUE = re.compile(r""""[^"]*"|'[^']*'""")
_IN_TAG = (
    ("xml-tab", r"\t", "a tab inside a tag"),
    ("xml-line-break", r"\n", "a line break inside a tag"),
    ("xml-space", r" =|= ", "a space beside '='"),
    ("xml-space", r"^</[^ ]* ", "a space inside a closing tag"),
)


def check_bytes(data: bytes) -> Iterator[Fault]:
    codec = sniff_encoding(data)
    if not codec.startswith("utf-8"):
        yield "xml-encoding", 1, f"the file is {codec.upper()}"
    elif data.startswith(b"\xef\xbb\xbf"):
        yield "xml-encoding", 1, "the file starts with a byte-order mark"
    if (at := data.find(b"\x1b")) >= 0:
        yield "xml-text", data.count(b"\n", 0, at) + 1, "the file holds terminal colour codes"


def check_text(text: str, *, rccl: bool) -> Iterator[Fault]:
    """Each kind of fault once, at its first line: a file indented with tabs has one fault, not hundreds."""
    first: dict[tuple[str, str], int] = {}
    counts: Counter[tuple[str, str]] = Counter()
    line = 1
    for token in _TOKEN.finditer(text):
        for rule, at, message in _token_faults(token.lastgroup, token[0], rccl):
            first.setdefault((rule, message), line + token[0].count("\n", 0, at))
            counts[rule, message] += 1
        line += token[0].count("\n")
    for (rule, message), where in first.items():
        more = counts[rule, message] - 1
        yield rule, where, message + (f" (and {more} more)" if more else "")


def _token_faults(kind: str | None, token: str, rccl: bool) -> Iterator[tuple[str, int, str]]:
    if kind == "prolog":
        yield "xml-prolog", 0, "a DOCTYPE" if token[1] == "!" else "an <?xml ?> prolog or other instruction"
    elif kind == "comment":
        if re.match(r"<[^ >/\n]*=|<[^ >/\n]{255}", token):
            yield "xml-comment", 0, "a comment whose first word holds '=' or is very long"
    elif kind == "tag":
        bare = _VALUE.sub('""', token)
        yield from ((rule, 0, message) for rule, pattern, message in _IN_TAG if re.search(pattern, bare))
        if rccl and any(value[0] == "'" for value in _VALUE.findall(token)):
            yield "xml-quotes", 0, "a value in single quotes"
    else:
        if "\t" in token:
            yield "xml-tab", token.index("\t"), "a tab between tags"
        if stray := re.search(r"[^ \t\n]", token):
            yield "xml-text", stray.start(), "text outside any tag"


def read_elements(element: Element) -> Iterator[Element]:
    """Those that the parser keeps."""
    yield element
    for child in element.children:
        if child.tag in CHILDREN.get(element.tag, ()) and child.tag != "hccs":
            yield from read_elements(child)


def check_limits(root: Element, *, rccl: bool) -> Iterator[Fault]:
    library = "RCCL" if rccl else "NCCL"
    elements = list(read_elements(root))
    most = 8191 if rccl else 255
    if root.tag == "system" and len(elements) > most:
        yield "parser-limit", elements[most].line, f"{len(elements)} elements, and {library} takes {most}"
    if rccl and root.tag == "system":
        switches = [each for each in elements if each.tag == "pci" and each.first("pci")]
        kinds = {tag: [each for each in elements if each.tag == tag] for tag in ("cpu", "gpu", "nic", "net")}
        for kind, found in {**kinds, "switch": switches}.items():
            if len(found) > 64:
                yield "parser-limit", found[64].line, f"{len(found)} {kind} nodes, and RCCL takes 64"
    for element in elements:
        if len(element.attrs) > MAX_ATTRIBUTES:
            yield "parser-limit", element.line, f"{len(element.attrs)} attributes; {MAX_ATTRIBUTES} are read"
        if len(element.children) > (children := 512 if rccl else 640):
            yield (
                "parser-limit",
                element.line,
                f"{len(element.children)} children, and {library} takes {children}",
            )
        for name, value in element.attrs.items():
            if max(len(name.encode()), len(value.encode())) > MAX_TEXT:
                yield (
                    "parser-limit",
                    element.line,
                    f"'{name[:40]}' or its value is over {MAX_TEXT} bytes long",
                )
