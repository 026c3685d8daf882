"""Reading any well-formed XML, and writing the narrow form that NCCL's own parser accepts."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.parsers import expat

from clusterctl.model.errors import InputError
from clusterctl.model.text import read_text
from clusterctl.model.units import format_size
from clusterctl.topology.element import Element
from clusterctl.topology.machine import Machine
from clusterctl.topology.smi_matrix import is_matrix, read_matrix

MAX_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_ELEMENTS = 16384
MAX_OF_KIND = {"cpu": 64, "gpu": 128, "net": 256, "pci": 2048}

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})
_ESCAPES.update({ord(char): f"&#{ord(char)};" for char in "\t\n\r"})
_TOLERATED = "NCCL's parser lets this pass, but may not read what you meant"
_HINTS = {
    expat.errors.XML_ERROR_DUPLICATE_ATTRIBUTE: f"keep one of the two; {_TOLERATED}",
    expat.errors.XML_ERROR_JUNK_AFTER_DOC_ELEMENT: f"keep one root element; {_TOLERATED}",
    expat.errors.XML_ERROR_INVALID_TOKEN: "look for a missing quote, a bare & or <, or -- inside a comment",
    expat.errors.XML_ERROR_NO_ELEMENTS: "the file is empty, or ends before its root element is closed",
    expat.errors.XML_ERROR_TAG_MISMATCH: "an element above this line is not closed",
}


def read_file(path: Path | str) -> str:
    return read_text(Path(path), "topology file", MAX_BYTES)


def load(path: Path | str) -> Machine:
    """The machine that an NCCL or RCCL topology file describes."""
    return from_xml(read_file(path), str(path))


def from_xml(text: str, source: str = "<topology>") -> Machine:
    return as_machine(parse(text, source), source)


def as_machine(root: Element, source: str) -> Machine:
    where = f"{source}:{root.line}"
    if root.tag == "graphs":
        hint = "give the file for NCCL_TOPO_FILE; `clusterctl topo lint` checks graph files"
        raise InputError("this is a graph file, not a topology", where=where, hint=hint)
    if root.tag != "system":
        hint = "`clusterctl topo discover` writes one, and so does NCCL_TOPO_DUMP_FILE"
        raise InputError(
            f"not an NCCL topology: the root is <{root.tag}>, not <system>", where=where, hint=hint
        )
    machine = Machine(root, source)
    for tree in (root, None):  # a skeleton grows when it is completed
        counts = Counter(each.tag for each, _ in (tree or machine.tree).walk())
        for tag, limit in MAX_OF_KIND.items():
            if counts[tag] > limit:
                raise InputError(
                    f"{counts[tag]} <{tag}> elements are over the limit of {limit}", where=source
                )
    return machine


def parse(text: str, source: str) -> Element:
    if len(text) > MAX_BYTES:
        raise InputError(f"the topology is over the size limit of {format_size(MAX_BYTES)}", where=source)
    if "<system" not in text and is_matrix(text):
        return read_matrix(text, source)
    return _XmlReader(source).read(text.removeprefix("\ufeff"))


class _XmlReader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._open = [Element("")]
        self._count = 0
        self._parser = expat.ParserCreate("utf-8")  # the text is decoded already, whatever its prolog says
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = lambda _: self._open.pop()
        self._parser.StartDoctypeDeclHandler = self._doctype

    def read(self, text: str) -> Element:
        try:
            self._parser.Parse(text.encode(errors="replace"), True)
        except expat.ExpatError as error:
            cause = expat.ErrorString(error.code)
            where = f"{self._source}:{error.lineno}"
            raise InputError(f"malformed XML: {cause}", where=where, hint=_HINTS.get(cause)) from None
        return self._open[0].children[0]

    def _refusal(self, message: str, hint: str | None = None) -> InputError:
        return InputError(message, where=f"{self._source}:{self._parser.CurrentLineNumber}", hint=hint)

    def _doctype(self, name: str, system_id: str | None, public_id: str | None, has_subset: bool) -> None:
        if has_subset or system_id or public_id:
            raise self._refusal(
                "entities and DTDs are refused", "remove the DOCTYPE; NCCL cannot read one either"
            )

    def _start(self, tag: str, attrs: dict[str, str]) -> None:
        self._count += 1
        if len(self._open) > MAX_DEPTH:
            raise self._refusal(f"elements nest past the depth limit of {MAX_DEPTH}")
        if self._count > MAX_ELEMENTS:
            raise self._refusal(f"the file is over the limit of {MAX_ELEMENTS} elements")
        for name, value in attrs.items():
            if "\ufffd" in value:
                raise self._refusal(f"the value of '{name}' is not UTF-8", "save the file as UTF-8")
        element = Element(tag, attrs, line=self._parser.CurrentLineNumber)
        self._open[-1].children.append(element)
        self._open.append(element)


def to_xml(machine: Machine) -> str:
    """What was read or discovered, without what was assumed: NCCL fills those gaps from the host.

    One line a tag, double quotes, spaces and no prolog, since NCCL's parser takes little else.
    """
    return "".join(_lines(machine.root, ""))


def _lines(element: Element, indent: str) -> Iterator[str]:
    attrs = "".join(f' {name}="{value.translate(_ESCAPES)}"' for name, value in element.attrs.items())
    if not element.children:
        yield f"{indent}<{element.tag}{attrs}/>\n"
        return
    yield f"{indent}<{element.tag}{attrs}>\n"
    for child in element.children:
        yield from _lines(child, indent + "  ")
    yield f"{indent}</{element.tag}>\n"
