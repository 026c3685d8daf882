"""The search, its statistics and its exports, on simulated runs."""

import subprocess
from statistics import fmean

import pytest

from clusterctl.bench.compare import critical, tail
from clusterctl.model.errors import WorkError
from clusterctl.model.result import Result
from clusterctl.tune.export import CellSetting, Workload, env_choice, env_file, tuner_csv
from clusterctl.tune.search import DEFAULTS, Gain, Range, Tuning, search
from tests.diagnose.simulation import Landscape, false_claims, tuning_trials

SIZES = (8, 64, 512, 4096)
JOB = Workload("all_reduce", 16)
GAIN = Gain(0.25, 0.2, 0.3, 0.01, 6)


def bench(times, noise=0.01):
    """A landscape with these times by setting; None where a setting does not run a size."""
    land = Landscape(0, noise)
    land.times = {
        setting: {size: time for size, time in zip(SIZES, row, strict=True) if time}
        for setting, row in {DEFAULTS: (10, 10, 10, 10), **times}.items()
    }
    return land.measure


def winners(found):
    return [(each.sizes, each.setting) for each in found.ranges]


@pytest.mark.parametrize(
    ("chance", "degrees", "t"),
    [(0.025, 1, 12.706), (0.005, 2, 9.925), (0.05, 3, 2.353), (0.001, 10, 4.144), (0.0005, 29, 3.659)],
)
def test_students_t_agrees_with_the_tables(chance, degrees, t):
    assert critical(chance, degrees) == pytest.approx(t, abs=0.001)
    assert tail(-t, degrees) == pytest.approx(1 - chance, abs=1e-4)


def test_in_simulation_it_nears_the_full_grid_in_half_its_runs():
    ours, defaults, runs = zip(*tuning_trials(30), strict=True)
    assert min(ours) >= 0.98 > fmean(defaults)
    assert max(runs) <= 0.5


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_identical_settings_seldom_give_a_claim(noise):
    ours, grid = false_claims(100, noise)
    assert ours <= 0.02 < 0.9 <= grid


def test_each_range_gets_its_winner_or_keeps_the_defaults():
    found = search([0, 1, 2], bench({0: (5, 5, None, None), 1: (20, 20, 11, 8), 2: (30, 30, 30, 30)}))
    assert winners(found) == [((8, 64), 0), ((512,), DEFAULTS), ((4096,), 1)]
    for each, gain in zip(found.ranges[::2], (1.0, 0.25), strict=True):
        assert each.gain.low < gain < each.gain.high
        assert each.gain.value == pytest.approx(gain, rel=0.1)


def test_clear_losers_run_once_and_repeats_are_interleaved():
    measure, calls = bench({0: (5,) * 4, 1: (30,) * 4}), []
    search([0, 1], lambda setting, phase: calls.append((phase, setting)) or measure(setting))
    assert calls.count(("search", 1)) == 1
    fresh = [setting for phase, setting in calls if phase == "confirm"]
    assert [sorted(fresh[at : at + 2]) for at in range(0, len(fresh), 2)] == [[DEFAULTS, 0]] * 6


def test_luck_in_the_search_is_no_gain():
    lucky, plain = bench({0: (5,) * 4}), bench({0: (10,) * 4})
    found = search([0], lambda setting, phase: (lucky if phase == "search" else plain)(setting))
    assert winners(found) == [(SIZES, DEFAULTS)]
    assert [each.setting for each in found.unconfirmed] == [0]


def test_a_gain_below_the_least_is_not_claimed():
    assert winners(search([0], bench({0: (9.7,) * 4}, noise=0.001), min_gain=0.05)) == [(SIZES, DEFAULTS)]


@pytest.mark.parametrize("when", ["search", "confirm"])
def test_a_setting_that_ever_fails_gives_way_to_the_next_best(when):
    measure = bench({0: (2,) * 4, 1: (8,) * 4})
    found = search(
        [0, 1], lambda setting, phase: "wrong data" if (setting, phase) == (0, when) else measure(setting)
    )
    assert (winners(found), found.rejected) == ([(SIZES, 1)], {0: "wrong data"})


def test_without_valid_defaults_it_stops_at_once():
    calls = []
    with pytest.raises(WorkError, match="nothing to beat: timed out"):
        search([0, 1], lambda setting, phase: calls.append(setting) or "timed out")
    assert calls == [DEFAULTS]


def test_a_run_of_the_defaults_that_was_cut_short_is_made_again():
    measure, short = bench({0: (5,) * 4}), iter([True])

    def once_short(setting, phase):
        times = measure(setting)
        return {8: times[8]} if (setting, phase) == (DEFAULTS, "confirm") and next(short, False) else times

    assert winners(search([0], once_short)) == [(SIZES, 0)]


def setting(beyond=(), **env):
    return CellSetting("x=1", {"x": 1}, env, {name: value for name, value in env.items() if value}, beyond)


def won(profile=None):
    return Tuning((Range(SIZES, 0, GAIN),), 20, profiles={0: profile or dict.fromkeys(SIZES, 0.25)})


def test_the_env_file_keeps_text_as_text(tmp_path):
    value = "a b'\"$(touch made)`touch made`\n\\ 环"
    odd = CellSetting("x=\ntouch made", {}, {"ODD": value, "GONE": None, "a;touch${IFS}made": "1"})
    export = env_file(won(), [odd], JOB, 0)
    (tmp_path / "env").write_text(export.text, encoding="utf-8")
    script = 'GONE=1; . ./env; printf %s "$ODD${GONE-}"'
    assert subprocess.check_output(["sh", "-c", script], cwd=tmp_path).decode() == value
    assert not (tmp_path / "made").exists()
    assert "cannot set: a;touch" in export.warnings[0]


def test_the_env_file_holds_one_winner_and_says_what_it_costs():
    ranges = Range((8,), 0, GAIN), Range((64,), DEFAULTS), Range((512, 4096), 1, GAIN)
    found = Tuning(ranges, 40, profiles={0: {8: 0.25}, 1: {8: -0.2, 64: 0, 512: 0.3, 4096: 0.3}})
    assert [env_choice(found, size) for size in (None, 1, 100, 1 << 30)] == [1, 0, None, 1]
    settings = [setting(A="0"), setting(A="1", beyond=("binding",))]
    export = env_file(found, settings, JOB, 1)
    assert "export A=1\n" in export.text
    assert "cannot set: binding" in export.warnings[0]
    assert "at 8 x=1 measured 20% less" in export.warnings[1]
    assert "did not run 64 to 4K" in env_file(found, settings, JOB, 0).warnings[0]
    assert "export" not in env_file(found, settings, JOB, None).text


@pytest.mark.parametrize(
    ("version", "algorithm", "written", "warned"),
    [
        ("2.27.7+cuda12.8", "Tree", "allreduce:Tree", False),
        ("22403", "^Ring", "'allreduce:^Ring'", False),
        ("", "Tree", "allreduce:Tree", False),
        ("2.30.7", "ring;AllReduce:tree", "allreduce:tree", False),
        ("2.21.5", "Tree", "Tree", True),
        ("2708", "Tree", "Tree", True),
    ],
)
def test_the_env_file_leaves_other_collectives_alone(version, algorithm, written, warned):
    job = Workload.of(Result("nccl-tests", "cuda", "all_reduce", 16, "valid", versions={"nccl": version}))
    export = env_file(won(), [setting(NCCL_ALGO=algorithm)], job, 0)
    assert rows(export) == [f"export NCCL_ALGO={written}"]
    assert any("every collective" in each for each in export.warnings) == warned


@pytest.mark.parametrize(
    ("algorithm", "row"), [("ring;allreduce:tree", "tree,simple,32"), ("NVLS", "nvls,simple,0")]
)
def test_a_row_says_what_it_needs_beside_it(algorithm, row):
    channels = {"NCCL_MIN_NCHANNELS": "32", "NCCL_MAX_NCHANNELS": "32"}
    export = tuner_csv(won(), [setting(NCCL_ALGO=algorithm, NCCL_PROTO="allreduce:Simple", **channels)], JOB)
    assert rows(export) == [f"allreduce,8,4096,{row},-1,16,-1,-1"]
    assert "set NCCL_MIN_NCHANNELS=32" in export.warnings[0]


def rows(export):
    return [line for line in export.text.splitlines() if not line.startswith("#")]


def test_the_tuner_file_has_the_plugins_spellings_and_no_gaps():
    found = Tuning((Range((8, 64), 0, GAIN), Range((512,), 1, GAIN), Range((4096,), DEFAULTS)), 40)
    settings = [
        setting(NCCL_ALGO="NVLSTree", NCCL_PROTO="LL128"),
        setting(
            NCCL_ALGO="CollnetDirect", NCCL_PROTO="Simple", NCCL_MIN_NCHANNELS="8", NCCL_MAX_NCHANNELS="8"
        ),
    ]
    assert rows(tuner_csv(found, settings, Workload("reduce_scatter", 16))) == [
        "reducescatter,8,511,nvls_tree,ll128,0,-1,16,-1,-1",
        "reducescatter,512,4095,collnet_direct,simple,8,-1,16,-1,-1",
    ]


@pytest.mark.parametrize(
    ("winner", "job", "why"),
    [
        (setting(NCCL_PROTO="LL"), JOB, "NCCL_ALGO must be one of"),
        (setting(NCCL_ALGO="Ring,Tree", NCCL_PROTO="LL"), JOB, "and is Ring,Tree"),
        (setting(NCCL_ALGO="Ring", NCCL_PROTO="^LL"), JOB, "and is ^LL"),
        (setting(NCCL_ALGO="Ring", NCCL_PROTO="LL", NCCL_BUFFSIZE="1"), JOB, "cannot set NCCL_BUFFSIZE"),
        (setting(NCCL_ALGO="Ring", NCCL_PROTO="LL"), Workload("alltoall", 16), "and is alltoall"),
    ],
)
def test_the_tuner_file_has_no_row_that_the_plugin_would_misread(winner, job, why):
    export = tuner_csv(won(), [winner], job)
    assert rows(export) == []
    assert why in export.warnings[0]


def test_no_line_of_the_tuner_file_overflows_the_plugins_buffer():
    text = tuner_csv(won(), [CellSetting("名" * 300, {})], JOB).text
    assert max(len(line.encode()) for line in text.splitlines()) < 255
