import base64
import re
import socket
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from clusterctl.bench.compare import merge
from clusterctl.export.report import to_html
from clusterctl.export.report.benchmarks import benchmarks
from clusterctl.export.report.chart import (
    BOTTOM,
    LEFT,
    RIGHT,
    TOP,
    Curve,
    bandwidth_chart,
    heat_map,
    latency_chart,
)
from clusterctl.model.records import (
    BuildRecord,
    Deployment,
    Diagnosis,
    HostRecord,
    PairRecord,
    RankRecord,
    Suspect,
)
from clusterctl.model.result import Check, Row
from clusterctl.store import Baseline
from tests.export.browser import chromium
from tests.records import TOPOLOGY, result, run, step

MARKUP = '"><img src=x onerror=alert(1)></title></svg></pre><script>alert(1)</script>\x1b[2J\x00\udc80'


def everything(text="plain"):
    """A run that fills every part of the page, with `text` wherever a user or a tool could put some."""
    measured = result(spread=0.05, notes=(text,), versions={text: text}, collective=text, tool=text)
    rank = RankRecord(0, 0, text, "0000:17:00.0", 0, "0-3", (text,), (text,), {text: text}, (text,), text)
    cell = step(text, matrix={text: text}, hosts=(text,), ranks=(rank,), result=measured, ceiling=25.0)
    steps = (
        replace(cell, checks=(Check("busbw", False, text),), warnings=(text,)),
        replace(cell, matrix={text: 2}, result=result((2.0, 8.0, 21.0), "unchecked")),
        replace(
            cell,
            matrix={text: 3},
            status="failed",
            error=text,
            result=result(verdict="invalid", reasons=(text,)),
        ),
        step("build", result=None, builds=(BuildRecord(text, text, text, text, (text,), False, 3.0),)),
        step("ship", result=None, deployments=(Deployment(text, text, text, "rolled_back", None, text),)),
    )
    record = run(
        *steps,
        name=text,
        status="failed",
        error=text,
        warnings=(text,),
        command=(text,),
        vars={text: text},
        playbook_text=text,
        hosts=(HostRecord(text, versions={text: text}, site_env={text: text}, topology="f"),),
        topologies={"f": TOPOLOGY},
    )
    before = replace(
        cell, result=replace(measured, rows=result((1.0, 14.0, 20.0), spread=0.02).rows), ranks=()
    )
    return record, [Baseline(text, text, "earlier", 0, 1.0, before)], [run(before)]


def diagnosed(text="n3"):
    pairs = [
        ("n1", "n2", 10.0),
        ("n2", "n10", 10.2),
        ("n1", "n10", 9.9),
        ("n1", text, 4.0),
        ("n2", text, None),
    ]
    diagnosis = Diagnosis(
        3,
        suspects=(Suspect("nic", (text,), text, 0.6, True, (text,)),),
        failed=(("n2", text),),
        pairs=(*(PairRecord((a, b), 0, busbw) for a, b, busbw in pairs), PairRecord((text, "n1"), 2, 8.0)),
        healthy=("n1", "n2", "n10"),
        notes=(text,),
    )
    return run(step(), kind="diagnose", diagnosis=diagnosis)


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, [name for name, _ in attributes]))
    parser.feed(page)
    return found


def test_users_text_adds_no_tag_or_attribute():
    assert tags(to_html(*everything(MARKUP))) == tags(to_html(*everything()))
    assert sorted(tags(to_html(diagnosed(MARKUP)))) == sorted(tags(to_html(diagnosed())))
    assert not re.search("[\x00\x1b\udc80]", to_html(*everything(MARKUP)))


FIGURES = result((777.0, 778.0, 779.0))


@pytest.mark.parametrize(
    ("doubtful", "words"),
    [
        (step(status="failed", result=replace(FIGURES, verdict="invalid")), "its figures are left out"),
        (step(status="running", result=merge([FIGURES], 3)), "is still running"),
        (step(result=replace(FIGURES, ranks=1)), "one rank measures no communication"),
    ],
)
def test_a_figure_that_cannot_be_trusted_is_nowhere_on_the_page(doubtful, words):
    assert "779" in to_html(run(step(result=FIGURES), id="a"))
    page = to_html(run(doubtful, id="a"), [Baseline("default", "sweep", "earlier", 0, 1.0, step())])
    assert not re.search(r"\b77[789]\b|<polyline", page)
    assert words in page


def test_the_repeats_of_a_tuned_setting_are_one_curve():
    trials = [
        step(matrix={"proto": name}, result=result((1.0, 2.0, top)))
        for name in ("LL", "Simple")
        for top in (7.0, 8.0, 30.0)
    ]
    (shown,) = benchmarks(run(*trials, kind="tune"), ())
    assert [(each.label, each.rows[-1].busbw) for each in shown.panels[0].curves] == [
        ("proto=LL", 8.0),
        ("proto=Simple", 8.0),
    ]


def test_ranks_are_drawn_on_their_hosts_topology():
    (picture,) = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', to_html(*everything()))
    assert all(word in base64.b64decode(picture).decode() for word in ("17:00.0", "rank 0"))


def test_a_topology_that_cannot_be_read_is_named_and_spoils_nothing_else():
    assert "the recorded topology cannot be read" in to_html(replace(everything()[0], topologies={"f": "<x"}))


@pytest.mark.parametrize(
    ("collective", "marked"), [("all_reduce", ["2.00", "10.0", "21.0"]), ("alltoall", [])]
)
def test_the_fastest_cell_is_marked_only_among_cells_that_do_the_same_work(collective, marked):
    other = step(matrix={"n": 2}, result=result((2.0, 8.0, 21.0), collective=collective))
    assert re.findall(r'"n fastest"[^>]*>([^<]+)', to_html(run(step(matrix={"n": 1}), other))) == marked


def test_every_cell_of_a_large_matrix_gets_a_curve():
    assert to_html(run(*(step(matrix={"n": n}) for n in range(20)))).count("<polyline") == 2 * 20


@pytest.mark.parametrize(
    "rows",
    [
        [(8, 5.0, 0.001)],
        [(0, 0.0, 0.0), (1, 0.02, 0.05), (1 << 36, 9e6, 812.5)],
        [(1000, 100.0, 10.0), (3000, 100.0, 10.0)],
        [(8, 20.0, None), (16, 21.0, 0.0), (32, 22.0, 0.01)],
    ],
)
def test_points_stay_inside_the_frame(rows):
    curve = Curve("a", tuple(Row(size, us, bw, bw, 0) for size, us, bw in rows), 0, "valid")
    for chart in (bandwidth_chart([curve], 1000.0), latency_chart([curve])):
        ((_, points),) = chart.lines
        assert points
        assert all(LEFT <= each.x <= RIGHT and TOP <= each.y <= BOTTOM for each in points)


def test_a_point_lies_on_the_ticks_that_name_it():
    curve = Curve("a", (Row(1 << 10, 10.0, 5.0, 5.0, 0), Row(1 << 14, 1000.0, 20.0, 20.0, 0)), 0, "valid")
    for chart, name in ((bandwidth_chart([curve], None), "20"), (latency_chart([curve]), "1 ms")):
        last = chart.lines[0][1][-1]
        assert (last.x, "16 KiB") in chart.x_ticks
        assert (last.y, name) in chart.y_ticks


def test_the_heat_map_shows_a_pairs_first_and_last_measurements():
    heat = heat_map(diagnosed().diagnosis)
    tiles = {(heat.hosts[each.row], heat.hosts[each.column]): (each.value, each.band) for each in heat.tiles}
    assert heat.hosts == ["n1", "n2", "n3", "n10"]
    assert [tiles[pair] for pair in (("n1", "n2"), ("n1", "n3"), ("n3", "n1"), ("n2", "n3"))] == [
        ("10.0", 0),
        ("4.00", 4),
        ("8.00", 2),
        ("fail", None),
    ]
    assert ("n3", "n10") not in tiles


def test_a_slow_pair_without_a_suspect_shows_in_the_headline_and_on_the_map():
    pairs = [
        ("n1", "n2", 10.0),
        ("n1", "n2", 4.0),
        ("n1", "n2", 10.0),
        ("n1", "n3", 10.0),
        ("n2", "n3", 10.0),
    ]
    records = tuple(PairRecord((a, b), 0, busbw) for a, b, busbw in pairs)
    found = Diagnosis(0, pairs=records, unexplained=(("n1", "n2"),))
    assert [each.value for each in heat_map(found).tiles if each.band] == ["4.00", "4.00"]
    page = to_html(run(kind="diagnose", diagnosis=found))
    assert "0 failed, 1 slow with no suspect" in page and "nothing explains: n1 and n2" in page


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "parts"),
    [
        (
            lambda: to_html(*everything()),
            ".curve.baseline, .ceiling, .spread, #bindings img, .drift, #builds, #rollouts",
        ),
        (lambda: to_html(*everything(MARKUP)), ".curve.valid"),
        (lambda: to_html(diagnosed()), ".heat .band4, .heat .suspect"),
        (lambda: to_html(run(hosts=(), status="running", ended_at=None)), "#reproduce"),
    ],
    ids=["everything", "markup", "diagnosis", "empty"],
)
def test_it_renders_offline_without_errors(browser, tmp_path, page, parts):
    (path := tmp_path / "report.html").write_bytes(page().encode())
    for width in (1200, 400):
        visit = browser.visit(path, width)
        assert (visit.errors, visit.requests) == ([], [])
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
    for part in parts.split(", "):
        box = browser.evaluate(f"document.querySelector('{part}').getBoundingClientRect().toJSON()")
        assert box["width"] + box["height"] > 0


@pytest.mark.slow
def test_the_browser_check_can_fail(browser, tmp_path):
    path = tmp_path / "bad.html"
    path.write_text(to_html(run(step())).replace('<polyline points="', '<polyline points="NaN,'), "utf-8")
    assert "polyline" in browser.visit(path).errors[0]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}/a.png"
        path.write_text(f'<img src="{address}">')
        assert address in browser.visit(path).requests
