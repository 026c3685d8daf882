import codecs
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from clusterctl.cli import main
from clusterctl.model.launch import Output
from clusterctl.model.records import Diagnosis, HostOutcome, HostRecord, PairRecord, Suspect
from clusterctl.store import Store
from tests.records import TOPOLOGY, result, run, step, stored
from tests.support import CLUSTERCTL, clusterctl, shared

LOG = """\
+ export HF_TOKEN=hf_abcdef123 db_password=hunter2x NCCL_DEBUG=WARN
# nThread 1 nGpus 1 minBytes 1024 maxBytes 2048 step: 2(factor) warmup iters: 5 iters: 20 validation: 1
#  Rank  0 Group  0 Pid     11 on         a1 device  0 [0x17] Made-up GPU
#  Rank  1 Group  0 Pid     12 on         a2 device  0 [0x17] Made-up GPU
#   size   count    type  redop  root   time  algbw  busbw #wrong   time  algbw  busbw #wrong
    1024     256   float    sum    -1  10.24   0.10   0.10      0  10.24   0.10   0.10      0
    2048     512   float    sum    -1  10.24   0.20   0.20      0  10.24   0.20   0.20      0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.15
"""


@pytest.fixture
def runs(monkeypatch, capsys):
    """`clusterctl runs` in this process. It gives stdout (parsed, with --json), or a failure's stderr."""

    def call(*args, expect=0):
        monkeypatch.setattr(sys, "argv", ["clusterctl", "runs", *map(str, args)])
        status = main.run()
        out, err = capsys.readouterr()
        assert status == expect, out + err
        return json.loads(out) if "--json" in args else err if expect else out

    return call


def log(run_id, index, *outputs):
    with Store().open_log(run_id, index) as writer:
        for each in outputs:
            writer.write(Output(*each))


def differences(document):
    found = document["differences"] + [each for step in document["steps"] for each in step["differences"]]
    return {(each["area"], each["name"]): (each["before"], each["after"]) for each in found}


@pytest.mark.parametrize(
    ("args", "status"),
    [
        *[(each, 0) for each in ("list", "baseline", "prune --keep 1", "repair")],
        *[(each, 2) for each in ("show", "logs", "compare", "report", "baseline last", "import nothing.log")],
    ],
)
def test_without_a_store_none_is_made(runs, home, args, status):
    runs(*args.split(), expect=status)
    assert not home.exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("show --csv --junit", "choose one"),
        ("show --step allredcue", "did you mean 'allreduce'"),
        ("show --playbook", "did not come from a playbook"),
        ("logs zzz", "there is no run 'zzz'"),
        ("compare", "has run only once"),
        ("compare last", "both runs are"),
        ("compare --baseline golden", "no baseline named 'golden'"),
        ("baseline last --remove", "holds no such baseline"),
        ("prune", "either name the runs"),
        ("prune last --keep 1", "either name the runs"),
        ("prune --older-than soon", "not a duration"),
        ("report -o no/such/folder.html", "cannot write the report"),
    ],
)
def test_bad_input(runs, args, message):
    stored(step())
    assert message in runs(*args.split(), expect=2)


def test_list_filters_and_gives_no_peak_for_an_invalid_result(runs):
    stored(step(), id="a")
    stored(step(result=result(verdict="invalid")), id="b", status="failed")
    stored(id="c", name="other", kind="tune")

    def listed(*args):
        return {each["run"]: each["peak_busbw"] for each in runs("list", *args, "--json")["runs"]}

    assert list(listed().items()) == [("c", None), ("b", None), ("a", 20.0)]
    for args in (("--playbook", "other"), ("--kind", "tune"), ("--limit", 1)):
        assert list(listed(*args)) == ["c"]
    assert list(listed("--status", "failed")) == ["b"]
    assert "1 invalid on cpu" in runs("list")


def test_show_in_each_form(runs):
    suspect = Suspect("nic", ("n2",), "mlx5_1", 0.4, True)
    cells = [step(matrix={"proto": each}) for each in ("LL", "Simple")]
    stored(*cells, playbook_text="version: 1\n", diagnosis=Diagnosis(2, (suspect,)))
    assert all(text in runs("show") for text in ("20.00 GB/s", "NIC mlx5_1", "40%"))
    chosen = runs("show", "--step", "allreduce [proto=LL]", "--json")
    assert [each["matrix"] for each in chosen["steps"]] == [{"proto": "LL"}]
    assert len(runs("show", "--csv").splitlines()) == 7
    assert 'tests="2"' in runs("show", "--junit")
    assert runs("show", "--playbook") == "version: 1\n"


def test_a_diagnosis_of_logs_is_listed_and_shown_with_its_findings(runs):
    failed, slow = (("n1", "n2"), ("n1", "n5")), ("n3", "n4")
    pairs = (*(PairRecord(hosts, 0, None) for hosts in failed), PairRecord(slow, 0, 1.0))
    found = Diagnosis(0, failed=failed, pairs=pairs, unexplained=(slow,))
    stored(kind="diagnose", status="failed", diagnosis=found)
    assert "2 failed pairs, 1 slow pair" in runs("list")
    assert "n3 + n4" in runs("show") and "0 steps" not in runs("show")


@pytest.mark.parametrize("args", ["list", "show", "logs", "compare", "baseline last", "prune --keep 0"])
def test_users_text_cannot_drive_the_terminal(runs, args):
    text = "a\x1b]0;title\x07\x1bc\x9b\udc80[red]"
    for version in "12":
        record = stored(step(text, error=text, matrix={text: text}), name=text, vars={text: text + version})
        log(record.id, 0, (text, 0, "stdout", b"\x1b[2J\x1bc\xff\n"))
    output = runs(*args.split())
    assert "[red]" in output
    assert not set(output) & set("\x1b\x07\x9b")


@pytest.mark.parametrize(
    ("args", "texts"),
    [
        ("", "a b c d e"),
        ("--step two", "e"),
        ("--host n2", "c"),
        ("--host n[2-3]", "c"),
        ("--rank 0", "a b e"),
        ("--stream stderr", "c d"),
        ("--tail 1", "d e"),
        ("--rank 7", ""),
    ],
)
def test_logs_filters(runs, args, texts):
    stored(step("one"), step("two"), id="a")
    log("a", 0, ("n1", 0, "stdout", b"a\nb\r\n"), ("n2", 1, "stderr", b"c"), ("n1", None, "stderr", b"d\n"))
    log("a", 1, ("n1", 0, "stdout", b"e\n"))
    assert [each["text"] for each in runs("logs", *args.split(), "--json")["lines"]] == texts.split()


def test_logs_name_each_lines_source_unless_raw(runs):
    stored(step(), id="a")
    log("a", 0, ("n1", 0, "stdout", b"a\nb\n"), ("n2", None, "stderr", b"c"))
    assert runs("logs").splitlines()[1:] == ["n1:0 | a", "n1:0 | b", "n2:launcher ! c"]
    assert runs("logs", "--raw") == "a\nb\nc"


def test_follow_prints_each_line_once_and_ends_with_the_run():
    with Store() as store:
        store.save_run(record := run(status="running"))
        store.save_step(record.id, 0, step(status="running"))
        log(record.id, 0, ("n1", 0, "stdout", b"one\n"))
        with subprocess.Popen(
            [*CLUSTERCTL, "runs", "logs", "-f", "--raw"], stdout=subprocess.PIPE
        ) as follower:
            try:
                assert follower.stdout.readline() == b"one\n"
                log(record.id, 0, ("n1", 0, "stdout", b"two\n"))
                log(record.id, 1, ("n1", 0, "stdout", b"three\n"))
            finally:
                store.add(replace(record, status="ok", steps=(step(), step("next"))))
            assert (follower.stdout.read(), follower.wait()) == (b"two\nthree\n", 0)


@pytest.mark.parametrize(
    ("spread", "words"),
    [
        (0.02, ["within noise", "slower", "faster"]),
        (None, ["cannot tell", "perhaps slower", "perhaps faster"]),
    ],
)
def test_compare_judges_each_size_against_the_noise(runs, spread, words):
    stored(step(result=result((1.0, 10.0, 20.0), spread=spread)))
    stored(name="another playbook")
    stored(step(result=result((1.005, 8.0, 25.0), spread=spread)))
    (found,) = runs("compare", "--json")["steps"]
    assert [each["judgement"] for each in found["changes"]] == words
    assert [each["change"] for each in found["changes"]] == pytest.approx([0.005, -0.2, 0.25])
    assert "-20.0%" in runs("compare")
    assert ("one sample cannot tell" in runs("compare")) == (spread is None)


def test_compare_shows_no_figure_beside_an_invalid_result(runs):
    stored(step())
    stored(step(result=result((777.0,), "invalid")), id="a")
    assert "after: the result is invalid" in runs("compare")
    assert runs("compare", "--json")["steps"][0]["changes"] == []


def test_compare_does_not_take_what_was_not_recorded_for_a_difference(runs):
    stored(step(), vars={"size": 1})
    stored(step(ranks=(), result=None), kind="import")
    document = runs("compare", "last~1", "--json")
    assert differences(document) == {}
    assert "recorded no ranks" in document["steps"][0]["cautions"][-1]


def test_compare_says_what_differed_and_nothing_else(runs):
    def variant(run_id, value, cpus, width):
        env = {"NCCL_ALGO": value, "MASTER_PORT": width, "OUT": f"/runs/{run_id}", "SAME": "1"}
        first, second = (replace(rank, env=env) for rank in step().ranks)
        hosts = (
            HostRecord("n1", versions={"driver": "550"}),
            HostRecord("n2", "", None, {"driver": value}, {}, width),
        )
        stored(
            step(ranks=(first, replace(second, cpus=cpus)), result=result(versions={"nccl": value})),
            step(f"only in {value}"),
            id=run_id,
            hosts=hosts,
            vars={"size": value},
            playbook_text=f"version: 1\nkey: {value}\n",
            topologies={width: TOPOLOGY.replace('width="16"', f'width="{width}"')},
        )

    variant("first", "550", "0-3", "16")
    variant("second", "560", "4-7", "8")
    document = runs("compare", "--json")
    assert differences(document) == {
        ("vars", "size"): ("550", "560"),
        ("run", "playbook line 2"): ("key: 550", "key: 560"),
        ("environment", "NCCL_ALGO"): ("550", "560"),
        ("versions", "nccl"): ("550", "560"),
        ("versions", "driver"): ("550", "550 (n1); 560 (n2)"),
        ("binding", "cpus"): ("0-3", "0-3 (rank 0); 4-7 (rank 1)"),
        ("topology", "fingerprint"): ("16 (n2)", "8 (n2)"),
        ("topology", "n2 GPU 0000:17:00.0 link_width"): ("16", "8"),
    }
    assert [document[side][0]["name"] for side in ("only_before", "only_after")] == [
        "only in 550",
        "only in 560",
    ]
    assert "environment NCCL_ALGO: 550 -> 560" in runs("compare")


def test_a_baseline_takes_the_sound_cells_and_can_be_compared_with_and_removed(runs, tmp_path):
    stored(
        step(matrix={"n": 1}, status="failed", result=result(verdict="invalid")),
        step(matrix={"n": 1}, status="failed"),  # the retry: sound figures that missed an expectation
        step(matrix={"n": 2}, result=result(verdict="invalid")),
        *(step("twice", groups=(group,)) for group in "ab"),
        id="old",
    )
    saved = runs("baseline", "old", "--name", "golden", "--json")
    assert [each["matrix"] for each in saved["baselines"]] == [{"n": 1}]
    assert ["invalid" in saved["left_out"][0], "several groups" in saved["left_out"][1]] == [True, True]
    stored(step(matrix={"n": 1}, result=result((2.0,))), vars={"new": 1})
    compared = runs("compare", "--baseline", "golden", "--json")
    assert (compared["steps"][0]["changes"][0]["change"], differences(compared)) == (
        1.0,
        {("vars", "new"): (None, "1")},
    )
    runs("report", "--baseline", "golden", "-o", page := tmp_path / "a.html")
    assert all(text in page.read_text("utf-8") for text in ("+100.0%", "Since the baseline"))
    assert "a named run was kept" in runs("prune", "old", expect=1)
    runs("baseline", "old", "--remove")
    assert runs("prune", "old", "--json")["removed"] == ["old"]


def test_an_invalid_run_leaves_the_baseline_as_it_was(runs):
    runs("baseline", stored(step(), id="good").id)
    stored(step(result=result(verdict="invalid")))
    assert "wrong data" in runs("baseline", "last", expect=1)
    assert [each["run"] for each in runs("baseline", "--json")["baselines"]] == ["good"]


def test_prune_by_age_and_its_dry_run(runs):
    for run_id, days in (("a", 50), ("b", 40), ("c", 1)):
        stored(id=run_id, started_at=time.time() - days * 86400)
    assert "would remove 2 runs" in runs("prune", "--older-than", "30d", "--dry-run")
    assert runs("prune", "--older-than", "30d", "--keep", 2, "--json")["removed"] == ["a"]
    assert [each.id for each in Store().runs()] == ["c", "b"]


@pytest.mark.parametrize(
    "data",
    [LOG.encode(), codecs.BOM_UTF8 + LOG.replace("\n", "\r\n").encode(), LOG.encode("utf-16")],
    ids=["plain", "crlf", "utf-16"],
)
def test_import_keeps_the_log_without_its_secrets(runs, home, tmp_path, data):
    (path := tmp_path / "a log.txt").write_bytes(data)
    document = runs("import", path, "--collective", "all_reduce", "--json")
    (found,) = document["steps"]
    assert (document["name"], found["name"], found["hosts"]) == ("a log", "all_reduce", ["a1", "a2"])
    assert (found["result"]["verdict"], len(found["result"]["rows"])) == ("valid", 2)
    assert runs("logs", "--raw") == LOG.replace("hf_abcdef123", "<redacted>").replace(
        "hunter2x", "<redacted>"
    )
    assert not any(b"hf_abcdef123" in each.read_bytes() for each in home.rglob("*") if each.is_file())


def test_import_reads_a_pipe_and_can_give_a_playbook_its_baseline(runs, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(LOG,), daemon=True).start()
    runs("import", pipe, "--name", "sweep", "--step", "allreduce")
    assert "Avg bus bandwidth" in runs("logs")
    runs("baseline", "last")
    assert Store().baseline("sweep", "allreduce", {}).result.peak.busbw == 0.2


def test_import_tells_a_logs_runs_apart_and_stores_invalid_ones(runs, tmp_path):
    (path := tmp_path / "a.log").write_text(LOG + LOG.replace("float", " half"))
    steps = runs("import", path, "--ranks", 4, "--json", expect=1)["steps"]
    assert [(each["matrix"], each["status"]) for each in steps] == [
        ({"dtype": "float"}, "failed"),
        ({"dtype": "half"}, "failed"),
    ]
    assert Store().get("last").status == "failed"


def test_two_vendors_logs_are_compared_with_a_caution(runs):
    for name in ("rccl_all_reduce_mi300x_2node.excerpt.txt", "nccl_all_reduce_tag_output_midrow.txt"):
        runs("import", shared(f"corpus/logs/{name}"), "--step", name)
    (found,) = runs("compare", "last~1", "last", "--json")["steps"]
    assert len(found["changes"]) == 32
    assert "did not measure the same thing" in found["cautions"][0]


@pytest.mark.parametrize(
    "wanted", ['s [v=["a", "b"]]', "s [v=['a', 'b']]", "s [v=[a,b]]", "s[v=[a, b]]", "g / s [v=[a, b]]"]
)
def test_a_cell_whose_value_is_a_list_is_chosen_however_it_is_quoted(runs, wanted):
    stored(*(step("s", groups=("g",), matrix={"v": each}) for each in (["a", "b"], ["a"], ["a b"])))
    assert [each["matrix"] for each in runs("show", "--step", wanted, "--json")["steps"]] == [
        {"v": ["a", "b"]}
    ]


def test_every_heading_selects_its_own_cell(runs):
    values = [[1, 2], {"k": True}, None, True, "true", "a b", 1.5]
    stored(*(step("s", matrix={"v": each}) for each in values))
    headings = [line[3:].split("  ")[0] for line in runs("show").splitlines() if line.startswith("== ")]
    for heading, value in zip(headings, values, strict=True):
        assert {"v": value} in [each["matrix"] for each in runs("show", "--step", heading, "--json")["steps"]]


def test_bindings_are_shown_only_on_request(runs):
    stored(step())
    assert ("local rank" in runs("show"), "local rank" in runs("show", "-v")) == (False, True)


def test_a_running_run_says_when_it_started(runs):
    with Store() as store:
        store.save_run(record := run(status="running", started_at=time.time() - 200, ended_at=None))
        store.save_step(record.id, 0, step(status="running", result=None))
    assert "running: sweep, 1 step (1 running), started 3 min 2" in runs("show")


def test_one_rank_has_words_where_its_figure_would_be(runs):
    for _ in range(2):
        stored(step(result=result((777.0,), ranks=1)))
    for command in ("show", "list", "compare"):
        assert "one rank measures no communication" in runs(command)
        assert "777.0" not in runs(command)
    assert "one rank" in runs("baseline", "last", expect=1)


@pytest.mark.parametrize("spread", [None, 0.01])
def test_unlike_runs_are_never_called_faster(runs, spread):
    stored(step(result=result((1.0,), spread=spread)))
    stored(step(result=result((2.0,), spread=spread, ranks=4)))
    (change,) = runs("compare", "--json")["steps"][0]["changes"]
    assert (change["judgement"], change["exceeds_noise"]) == ("not comparable", False)
    assert "faster" not in runs("compare")


def days_ago(days):
    return time.time() - days * 86400


def test_list_by_age_date_and_host(runs):
    stored(id="old", started_at=days_ago(9))
    stored(id="new", started_at=days_ago(1), hosts=(HostRecord("gpu07"),))

    def listed(*args):
        return [each["run"] for each in runs("list", *args, "--json")["runs"]]

    date = time.strftime("%Y-%m-%d", time.localtime(days_ago(9)))
    assert (listed("--since", "7d"), listed("--since", date)) == (["new"], ["new", "old"])
    assert listed("--host", "n2") == ["old"]
    assert listed("--host", "GPU07.corp.example") == listed("--host", "gpu[05-09]") == ["new"]
    assert listed("--host", "n2", "--since", "7d") == []
    for wrong in ("7", "soon", "2026-13-01"):
        assert "is not an age or a date" in runs("list", "--since", wrong, expect=2)


def test_a_playbooks_run_is_named_by_its_age(runs):
    for run_id, days in (("a", 15), ("b", 8), ("c", 3), ("d", 1)):
        stored(step(), id=run_id, started_at=days_ago(days))
    stored(id="tuned", kind="tune", started_at=days_ago(7.5))
    stored(id="other", name="me@home")
    date = time.strftime("%Y-%m-%d", time.localtime(days_ago(3)))
    names = "sweep@7d", f"sweep@{date}", "sweep@last", "sweep@last~3", "me@home@last", "@last"
    assert [runs("show", name, "--json")["run"] for name in names] == ["b", "c", "d", "a", "other", "other"]
    (found,) = runs("compare", "sweep@7d", "--json")["steps"]
    assert (found["before"]["run"], found["after"]["run"]) == ("b", "d")
    assert "has no run as old as 30d" in runs("compare", "sweep@30d", expect=2)
    assert "did you mean 'sweep'" in runs("compare", "swep@7d", expect=2)


def test_logs_give_times_and_each_ranks_last_lines(runs):
    stored(step(), id="a")
    lines = [("n1", 0, b"a\nb\n", 1e9), ("n2", 1, b"c\n", 1e9 + 2), ("n1", 0, b"d\ne\n", 1e9 + 5.5)]
    log("a", 0, *((host, rank, "stdout", data, at) for host, rank, data, at in lines))
    found = runs("logs", "--last", 2, "--json")["lines"]
    assert [(each["text"], each["at"] - 1e9) for each in found] == [("d", 5.5), ("e", 5.5), ("c", 2)]
    assert runs("logs", "--times").splitlines()[-1].endswith(":45.500 n1:0 | e")


def test_raw_is_exact_or_says_that_it_is_not():
    stored(step(), step("secret"), id="a")
    log("a", 0, ("n1", 0, "stdout", data := bytes(range(256)) * 3))
    log("a", 1, ("n1", 0, "stdout", b"\xff TOKEN=<redacted>\n"))
    exact, changed = (
        subprocess.run([*CLUSTERCTL, "runs", "logs", "--raw", "--step", name], capture_output=True)
        for name in ("allreduce", "secret")
    )
    assert (exact.stdout, exact.stderr) == (data, b"")
    assert b"this output was changed: 1 value" in changed.stderr


def test_outputs_are_shown_and_compared_by_host_or_else_by_their_medians(runs):
    def disks(firmware, **speeds):
        outcomes = tuple(
            HostOutcome(host, "ok", None, {"gbps": str(gbps), "firmware": firmware}, {"gbps": gbps})
            for host, gbps in speeds.items()
        )
        stored(step("disks", verb="script", result=None, hosts=tuple(speeds), outcomes=outcomes))

    def changes(document):
        return [(each["host"], each["change"]) for each in document["steps"][0]["outputs"]]

    disks("v1", n1=4, n2=4)
    assert ["n[1-2]", "4", "v1"] in [line.split() for line in runs("show").splitlines()]
    disks("v2", n1=4, n2=3)
    document = runs("compare", "--json")
    assert changes(document) == [("n1", 0), ("n2", -0.25)]
    assert differences(document) == {("outputs", "firmware"): ("v1", "v2")}
    assert "-25.0%" in runs("compare")
    disks("v2", n8=7)
    assert changes(runs("compare", "--json")) == [(None, 1.0)]


@pytest.mark.parametrize("command", ["show", "attach"])
def test_the_pairs_of_a_diagnose_step_are_shown_only_on_request(command):
    record = stored(
        step("pairs", verb="diagnose", result=None),
        step("one pair", parent=0),
        step("next", messages=("said",)),
    )
    log(record.id, 1, ("n1", 0, "stdout", b"table\n"))
    brief, full = (clusterctl("runs", command, *flags).stdout for flags in ((), ("-v",)))
    assert ("one pair" in brief, "== next" in brief, "one pair" in full) == (False, True, True)
    assert brief.count("  said\n") == 1


def test_logs_know_a_host_by_its_other_names(runs):
    stored(step(), id="a", hosts=(HostRecord("n1", "10.0.0.1"), HostRecord("n2", "10.0.0.2")))
    log("a", 0, ("n1", 0, "stdout", b"one\n"), ("n2", 1, "stdout", b"two\n"))
    assert [runs("logs", "--raw", "--host", name) for name in ("N2.example.org", "10.0.0.2")] == ["two\n"] * 2
