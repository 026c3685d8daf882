import pickle
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.model.errors import InputError
from clusterctl.topology import Machine, bind, draw, from_xml, load, to_xml
from clusterctl.topology.compare import group
from clusterctl.topology.element import Element, format_mask, parse_mask
from clusterctl.topology.lint import as_document, lint_files
from clusterctl.topology.summary import Summary
from tests.topology.machines import SAMPLES, cpu, gpu, link, machine, nic, pci, system, tag

CLEAN = system(cpu(0, pci(2, gpu(0, link(1)), nic(0))), cpu(1, gpu(1, link(0), link())))
LAUGHS = '<!DOCTYPE system [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]>\n<system name="&b;"/>'

words = st.sampled_from(["system", "cpu", "pci", "gpu", "nic", "net", "nvlink", "busid", "dev", "other"])
values = st.text(
    st.characters(exclude_categories=["Cs", "Cc", "Cn"], exclude_characters="\ufffd")
    | st.sampled_from("\t\n\r")
)
elements = st.recursive(
    st.builds(Element, words, st.dictionaries(words, values, max_size=3)),
    lambda inner: st.builds(
        Element, words, st.dictionaries(words, values, max_size=3), st.lists(inner, max_size=3)
    ),
    max_leaves=12,
)


@settings(max_examples=50)
@given(st.lists(elements, max_size=3))
def test_writing_then_reading_changes_nothing(children):
    written = Machine(Element("system", {"version": "1"}, children))
    assert from_xml(to_xml(written)) == written


@given(st.sets(st.integers(0, 1023)))
def test_masks_survive(cpus):
    assert set(parse_mask(format_mask(cpus))) == cpus


def exercise(data):
    """Everything that we do with a file, which may be refused but must not crash."""
    try:
        document = as_document(data, "file")
        lint_files([document], gpus=2)
        if model := document.machine:
            assert from_xml(to_xml(model)) == model
            assert len(group({"a": model, "b": from_xml(to_xml(model))})) == 1
            Summary(model, "effective").document()
            ElementTree.fromstring(draw(model, bind(model, 3).bindings))
    except InputError as error:
        assert error.where


ODD = st.sampled_from(
    ["", "0", "-1", "1", "0x", "9" * 30, "0x03", "0x020000", "0000:10:00.0", "a&lt;b", "0-3", None]
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, CLEAN.count("=") - 1), ODD), max_size=6))
def test_any_odd_or_missing_attribute_has_an_outcome(edits):
    changes, places = dict(edits), iter(range(len(CLEAN)))

    def edit(match):
        value = changes.get(next(places), match[2])
        return "" if value is None else f' {match[1]}="{value}"'

    exercise(re.sub(r' (\w+)="([^"]*)"', edit, CLEAN).encode())


@given(st.integers(0, len(CLEAN)), st.integers(0, 40), st.binary(max_size=4))
def test_damaged_bytes_are_read_or_refused(at, cut, noise):
    exercise(CLEAN.encode()[:at] + noise + CLEAN.encode()[at + cut :])


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\t").encode(),
        CLEAN.replace('"', "'").replace(" class", "\n class").encode(),
        ('<?xml version="1.0" encoding="GBK"?><!DOCTYPE system><!-- 拓扑 -->' + CLEAN).encode("gbk"),
    ],
    ids=["bom", "utf-16", "crlf and tabs", "quotes and breaks", "prolog and a legacy comment"],
)
def test_files_as_people_save_them(tmp_path, data):
    (path := tmp_path / "a file.xml").write_bytes(data)
    assert load(path) == from_xml(CLEAN)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("<system>\n<cpu>\n</system>", 3, "mismatched tag"),
        ("", 1, "no element found"),
        ('<system version="1" version="2"/>', 1, "duplicate attribute"),
        ("<system/>\n<system/>", 2, "junk after"),
        (LAUGHS, 1, "entities"),
        ('<!DOCTYPE system SYSTEM "other.dtd"><system/>', 1, "entities"),
        ("<system>" + "<pci>" * 1000, 1, "depth limit of 64"),
        ("<system>" + "<a/>" * 20000, 1, "limit of 16384 elements"),
        ("<system>" + " " * (4 << 20), None, "size limit of 4M"),
        (system(cpu(0, *(pci(bus, class_="0x03") for bus in range(129)))), None, "129 <gpu> elements"),
        ("<topology/>", 1, "not an NCCL topology"),
        ("<graphs/>", 1, "graph file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals(text, line, message):
    with pytest.raises(InputError, match=message) as caught:
        from_xml(text, "file")
    assert caught.value.where == (f"file:{line}" if line else "file")


def test_a_skeleton_is_completed_and_says_how():
    model = machine(
        tag("cpu", pci(9, class_="0x030200"), pci(8, class_="0x030200"), pci(7, class_="0x020000"))
    )
    assert [(each.busid, each.dev, each.numa) for each in model.gpus] == [
        ("0000:08:00.0", 0, 0),
        ("0000:09:00.0", 1, 0),
    ]
    assert [(each.name, each.verbs) for each in model.nics] == [("nic@0000:07:00.0", False)]
    assert {"cpu.numaid=0", "gpu.dev in bus-id order", "net.speed=400000"} < set(model.assumed)
    assert "<gpu" not in to_xml(model)


def test_like_hosts_have_one_fingerprint():
    one = machine(cpu(0, gpu(0), nic(0, guid="0x1"), host_hash="0x1"))
    assert one.fingerprint == machine(cpu(0, nic(0, guid="0x2"), gpu(0), host_hash="0x2")).fingerprint
    assert one.fingerprint != machine(cpu(0, gpu(0), nic(0, speed=1000))).fingerprint
    assert pickle.loads(pickle.dumps(one)).bind_key == one.bind_key


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.xml")), ids=lambda path: path.stem)
def test_the_samples_are_faultless(path):
    assert not lint_files([as_document(path.read_bytes(), path.name)])
