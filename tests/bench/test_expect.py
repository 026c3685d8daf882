"""Expectations, repeats and comparisons."""

import random
from dataclasses import replace

import pytest

from clusterctl.bench.compare import compare, merge
from clusterctl.bench.expect import References, between_hosts, evaluate
from clusterctl.bench.spec import Expect
from clusterctl.model.result import Device, Result, Row
from clusterctl.playbook.nodes import parse_yaml

M, G = 1 << 20, 1 << 30


def result(*speeds, sizes=(M, G), wrong=0, **fields):
    rows = tuple(
        Row(size, size / speed / 1e3 * 1.5, speed / 1.5, speed, wrong)
        for size, speed in zip(sizes, speeds, strict=True)
    )
    return replace(Result("nccl-tests", "cuda", "all_reduce", 4, "valid", rows=rows), **fields)


NOW = result(300.0, 200.0)
TYPES = replace(NOW, rows=(replace(NOW.rows[1], dtype="half"), replace(NOW.rows[1], busbw=90, dtype="int8")))
BASELINE = "busbw: {min: 95% of the baseline}"


def on(hosts):
    return tuple(Device(rank, host) for rank, host in enumerate(hosts))


@pytest.mark.parametrize(
    ("expect", "measured", "references", "passed", "words"),
    [
        ("busbw: {at: 1G, min: 200GB/s}", NOW, {}, True, "busbw at 1G: 200 GB/s (must be at least 200 GB/s)"),
        ("busbw: {min: 1601Gb/s}", NOW, {}, False, "at 1G: 200"),
        ("busbw: {at: 1M, max: 250GB/s}", NOW, {}, False, "at most 250"),
        ("busbw: {at: 2M, min: 1GB/s}", NOW, {}, False, "no row at 2M"),
        (
            "busbw: {at: 1G, min: 1GB/s}",
            result(9, sizes=[G - 16], collective="alltoall", ranks=3),
            {},
            True,
            ": 9 GB/s",
        ),
        ("busbw: {min: 100GB/s}", TYPES, {}, False, "(int8): 90"),
        ("busbw: {min: 1GB/s}", replace(NOW, verdict="invalid"), {}, False, "the result is invalid"),
        ("busbw: {min: 1GB/s}", replace(NOW, rows=(Row(M, 1, 1, None, 0),)), {}, False, "no busbw at 1M"),
        ("time: {at: 1M, max: 6us}", NOW, {}, True, "5.2429 us"),
        ("time: {max: 8ms}", NOW, {}, False, "at most 8000 us"),
        ("wrong: {max: 0}", NOW, {}, True, "data errors: 0 (limit 0)"),
        ("wrong: {max: 0}", result(1, 1, wrong=2, verdict="invalid"), {}, False, "data errors: 4"),
        ("wrong: {max: 0}", result(1, 1, wrong=None, verdict="unchecked"), {}, False, "not checked"),
        ("wrong: {max: 0}", replace(NOW, rows=(), verdict="invalid"), {}, False, "invalid"),
        (BASELINE, NOW, {"baseline": result(1, 210)}, True, "which is 199.5 GB/s"),
        (BASELINE, NOW, {"baseline": result(1, 211)}, False, "which is 200.45 GB/s"),
        (BASELINE, NOW, {}, False, "no baseline"),
        (BASELINE, NOW, {"baseline": result(1, sizes=[M])}, False, "the baseline has no row at 1G"),
        (BASELINE, NOW, {"baseline": result(1, 1, ranks=2)}, False, "ranks: 2, then 4"),
        (
            BASELINE,
            NOW,
            {"baseline": result(1, 1, tool="mpi", device="cpu")},
            False,
            "device: cpu, then cuda",
        ),
        (
            BASELINE,
            replace(NOW, devices=on("aaaa")),
            {"baseline": result(1, 1, devices=on("aabb"))},
            False,
            "hosts: 2",
        ),
        (BASELINE, TYPES, {"baseline": result(1, 1)}, False, "no such row for half"),
        ("time: {max: 110% of baseline}", NOW, {"baseline": result(1, 230)}, False, "110% of the baseline"),
        ("busbw: {min: 80% of the ceiling}", NOW, {"ceiling": 240}, True, "which is 192 GB/s"),
        ("algbw: {min: 90% of the ceiling}", NOW, {"ceiling": 240}, False, "which is 144 GB/s"),
        ("busbw: {min: 1% of the ceiling}", NOW, {}, False, "no ceiling"),
    ],
)
def test_bound(expect, measured, references, passed, words):
    bounds = Expect.model_validate(parse_yaml(expect, "x").plain()).bounds()
    [check] = evaluate(bounds, measured, References(**references))
    assert check.passed == passed
    assert words in check.message


def repeated(*speeds):
    return merge([result(speed, sizes=[G]) for speed in speeds], len(speeds))


def test_repeats_give_the_median_and_keep_every_figure():
    [row] = repeated(10, 90, 12).rows
    assert (row.busbw, row.algbw, row.busbw_samples) == (12, 8, (10, 90, 12))


def test_a_median_hides_neither_a_bad_run_nor_a_missing_one():
    bad = merge([NOW, NOW, replace(NOW, verdict="invalid", reasons=("wrong data",))], 3)
    assert (bad.verdict, bad.reasons) == ("invalid", ("run 3 of 3: wrong data",))
    assert merge([NOW, NOW], 3).verdict == "invalid"
    assert merge([NOW, replace(NOW, verdict="unchecked")], 2).verdict == "unchecked"


@pytest.mark.parametrize(
    ("before", "after", "change", "measured", "exceeds"),
    [
        (repeated(99.9, 100, 100.1), repeated(96.9, 97, 97.1), -0.03, True, True),
        (repeated(80, 100, 120), repeated(70, 90, 110), -0.1, True, False),
        (repeated(100), repeated(97), -0.03, False, False),
        (repeated(100), repeated(130), 0.3, False, True),
        (repeated(100), replace(repeated(50), verdict="invalid"), None, False, False),
        (
            replace(NOW, rows=(Row(8, 10, 0, 0, 0),)),
            replace(NOW, rows=(Row(8, 20, 0, 0, 0),)),
            -0.5,
            False,
            True,
        ),
    ],
)
def test_change(before, after, change, measured, exceeds):
    [found] = compare(before, after)
    assert (found.change, found.noise_measured, found.exceeds_noise) == (
        pytest.approx(change),
        measured,
        exceeds,
    )


def test_sizes_on_one_side_only_are_listed_without_a_change():
    changes = compare(NOW, result(300.0, 7, sizes=(M, 2 * M)))
    assert [(each.size_bytes, each.change) for each in changes] == [(M, 0), (2 * M, None), (G, None)]


def test_noise_alone_is_seldom_flagged_and_a_real_loss_mostly_is():
    chance = random.Random(1)

    def run(mean):
        return repeated(*(chance.gauss(mean, 2) for _ in range(5)))

    assert sum(compare(run(100), run(100))[0].exceeds_noise for _ in range(500)) <= 12
    assert sum(compare(run(100), run(90))[0].exceeds_noise for _ in range(500)) >= 480


def test_a_bound_on_the_median_host_is_handed_to_the_runner_or_fails_for_want_of_a_figure():
    text = "{busbw: {at: 1M, min: 90% of the median host}, wrong: {max: 0}}"
    bounds = Expect.model_validate(parse_yaml(text, "x").plain()).bounds()
    figures, (bound,) = between_hosts(bounds, NOW)
    assert (figures, str(bound)) == ({"busbw at 1M": 300}, "at least 90% of the median host")
    assert [check.metric for check in evaluate(bounds, NOW, References())] == ["wrong"]
    short = result(200.0, sizes=[G])
    assert between_hosts(bounds, short) == ({}, ())
    assert not evaluate(bounds, short, References())[-1].passed
